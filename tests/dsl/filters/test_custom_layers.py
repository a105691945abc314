"""Derived gradients, several results, reductions over tuples and scans in `ty.compute`, against PyTorch."""

import dataclasses
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from depth import thorough
from onnx_models import random, run
from tvm import te, tirx

import tilery as ty
from tilery.dsl.saving.vetting import vet


def clamp(i, size):
    return te.max(te.min(i, size - 1), 0)


def over(*extents):
    return [te.reduce_axis((0, extent)) for extent in extents]


def product(a, b):
    (k,) = over(a.shape[1])
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))


def convolution(stride, dilation=1):
    def definition(x, w):
        c, k = over(*w.shape[1:])
        count = (x.shape[1] + 2 - dilation * (w.shape[2] - 1) - 1) // stride + 1

        def element(o, i):
            at = i * stride + k * dilation - 1
            padded = te.if_then_else(te.all(at >= 0, at < x.shape[1]), x[c, at], 0.0)
            return te.sum(padded * w[o, c, k], axis=[c, k])

        return te.compute((w.shape[0], count), element)

    return definition, lambda x, w: F.conv1d(x, w, None, stride, 1, dilation), (2, 11), (3, 2, 3)


def clamped_window(x, w):
    (height, width), (p, q) = x.shape, over(*w.shape)
    return te.compute(
        x.shape,
        lambda i, j: te.sum(x[clamp(i + p - 2, height), clamp(j + q - 1, width)] * w[p, q], axis=[p, q]),
    )


def laplacian(x):
    def at(i, j):
        return x[clamp(i, x.shape[0]), clamp(j, x.shape[1])]

    return te.compute(
        x.shape, lambda i, j: at(i - 1, j) + at(i + 1, j) + at(i, j - 1) * at(i, j + 1) - x[i, j]
    )


def torch_laplacian(x):
    p = F.pad(x[None], (1, 1, 1, 1), "replicate")[0]
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] * p[1:-1, 2:] - x


def mirrored(x):
    def element(i, j):
        at = te.max(j - 2, 2 - j)
        return x[i, te.min(at, 2 * x.shape[1] - 2 - at)]

    return te.compute((x.shape[0], x.shape[1] + 4), element)


def reduced(how, term=lambda v: v):
    def definition(x):
        (k,) = over(x.shape[1])
        return te.compute(x.shape[:1], lambda i: how(term(x[i, k]), axis=k))

    return definition


def pooled(x):
    p, q = over(2, 2)
    shape = x.shape[0] // 2, x.shape[1] // 2
    return te.compute(shape, lambda i, j: te.max(x[2 * i + p, 2 * j + q], axis=[p, q]))


def softmax(x):
    top = reduced(te.max)(x)
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - top[i]))
    total = reduced(te.sum)(powers)
    return te.compute(x.shape, lambda i, j: powers[i, j] / total[i])


def warped(x, flow):
    def element(c, i):
        at = i.astype("float32") + flow[i]
        left, share = te.floor(at).astype("int64"), at - te.floor(at)
        return x[c, left] * (1 - share) + x[c, left + 1] * share

    return te.compute(x.shape, element)


def torch_warped(x, flow):
    at = torch.arange(len(flow)) + flow
    left, share = at.floor().long(), at - at.floor()
    return x[:, left.clamp(0, len(flow) - 1)] * (1 - share) + x[:, (left + 1).clamp(0, len(flow) - 1)] * share


def iterated(v, tanh):
    for _ in range(9):
        v = tanh(v) * v + 0.5
    return v


def mapped(element, shape=lambda *sizes: sizes):
    return lambda x: te.compute(shape(*x.shape), lambda *index: element(x, *index))


prod = te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t))
hypot = te.comm_reducer(lambda a, b: te.sqrt(a * a + b * b), lambda t: tirx.const(0, t))
first_largest = te.comm_reducer(
    lambda a, b: (tirx.Select(b[1] > a[1], b[0], a[0]), tirx.Select(b[1] > a[1], b[1], a[1])),
    lambda index, value: (tirx.const(-1, index), te.min_value(value)),
)


def merge_moments(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    return count, a[1] + gap * b[0] / count, a[2] + b[2] + gap * gap * a[0] * b[0] / count


welford = te.comm_reducer(merge_moments, lambda *types: tuple(tirx.const(0, t) for t in types))


def argmax(x):
    (k,) = over(x.shape[1])
    return te.compute(x.shape[:1], lambda i: first_largest((k, x[i, k]), axis=k))


def moments(x):
    p, q = over(*x.shape[:2])
    one, zero = tirx.const(1, "float32"), tirx.const(0, "float32")
    count, mean, squares = te.compute(x.shape[2:], lambda c: welford((one, x[p, q, c], zero), axis=[p, q]))
    return mean, te.compute(mean.shape, lambda c: squares[c] / count[c])


def standardized(x):
    total = reduced(te.sum)(x)
    mean = te.compute(total.shape, lambda i: total[i] / x.shape[1].astype("float32"))
    return [mean, te.compute(x.shape, lambda i, j: x[i, j] - mean[i])]


def decaying(x, a):
    state = te.placeholder(x.shape)
    init = te.compute((1, x.shape[1]), lambda _, i: x[0, i])
    return te.scan(init, te.compute(x.shape, lambda t, i: a[t, i] * state[t - 1, i] + x[t, i]), state)


def stepped(step, *first):
    def reference(*inputs):
        states = [start(*inputs) for start in first]
        for t in range(len(first), len(inputs[0])):
            states.append(step(states, t, *inputs))
        return torch.stack(states)

    return reference


def recurrent(x, w):
    state, (k,) = te.placeholder(x.shape), over(w.shape[0])
    init = te.compute((1, *x.shape[1:]), lambda _, b, i: x[0, b, i])
    mixed = te.compute(x.shape, lambda t, b, i: te.sum(state[t - 1, b, k] * w[k, i], axis=k))
    return te.scan(init, te.compute(x.shape, lambda t, b, i: te.tanh(mixed[t, b, i] + x[t, b, i])), state)


def second_order_along_rows(x):
    shape = x.shape[1], x.shape[0]
    s, init = te.placeholder(shape), te.compute((2, shape[1]), lambda t, i: x[i, t])
    y = te.scan(init, te.compute(shape, lambda t, i: x[i, t] + 0.5 * s[t - 1, i] - 0.25 * s[t - 2, i]), s)
    return te.compute(x.shape, lambda i, t: y[t, i])


def seams(x):
    s, init = te.placeholder(x.shape), te.compute((1, x.shape[1]), lambda _, i: x[0, i])

    def element(t, i):
        left, middle, right = (s[t - 1, clamp(i + d, x.shape[1])] for d in (-1, 0, 1))
        return x[t, i] + te.min(te.min(left, middle), right)

    return te.scan(init, te.compute(x.shape, element), s)


def best_paths(x, w):
    s, (k,) = te.placeholder(x.shape), over(w.shape[0])
    best = te.compute(x.shape, lambda t, i: te.max(s[t - 1, k] + w[k, i], axis=k))
    init = te.compute((1, x.shape[1]), lambda _, i: x[0, i])
    return te.scan(init, te.compute(x.shape, lambda t, i: best[t, i] + x[t, i]), s)


def running_argmax(x):
    best, where = te.placeholder(x.shape), te.placeholder(x.shape, "int64")
    inits = [te.compute((1, x.shape[1]), f) for f in (lambda _, i: x[0, i], lambda t, _: t.astype("int64"))]
    new_best = te.compute(x.shape, lambda t, i: te.max(best[t - 1, i], x[t, i]))
    new_where = te.compute(x.shape, lambda t, i: tirx.Select(x[t, i] > best[t - 1, i], t, where[t - 1, i]))
    return te.scan(inits, [new_best, new_where], [best, where])


def first_row(x, *_):
    return x[0]


M = (5, 11)
QUICK = {
    "strided": convolution(2),
    "clamped": (
        clamped_window,
        lambda x, w: F.conv2d(
            F.pad(x[None], (1, w.shape[1] - 2, 2, w.shape[0] - 3), "replicate"), w[None, None]
        )[0],
        M,
        (5, 3),
    ),
    "warped": (warped, torch_warped, M, (11,)),
    "argmax": (argmax, lambda x: x.max(1)[::-1], (37, 6)),
    "decaying": (decaying, stepped(lambda s, t, x, a: a[t] * s[-1] + x[t], first_row), (6, 37), (6, 37)),
}
LAYERS = QUICK | {
    "product": (product, torch.matmul, M, (11, 4)),
    "convolution": convolution(1),
    "dilated": convolution(3, 2),
    "laplacian": (laplacian, torch_laplacian, M),
    "one_pixel": (laplacian, torch_laplacian, (1, 1)),
    "mirrored": (mirrored, lambda x: F.pad(x, (2, 2), "reflect"), M),
    "rolled": (mapped(lambda x, i, j: x[i, (j - 3) % x.shape[1]]), lambda x: x.roll(3, 1), M),
    "flipped": (mapped(lambda x, i, j: x[x.shape[0] - 1 - i, j] * x[0, j]), lambda x: x.flip(0) * x[0], M),
    "upsampled": (
        mapped(lambda x, i, j: x[i, j // 3], lambda m, n: (m, 3 * n)),
        lambda x: x.repeat_interleave(3, 1),
        M,
    ),
    "flattened": (
        mapped(lambda x, i: x[i // x.shape[1], i % x.shape[1]], lambda m, n: (m * n,)),
        torch.flatten,
        M,
    ),
    "diagonal": (mapped(lambda x, i: x[i, i], lambda m, n: (m,)), torch.diagonal, M),
    "every_other": (mapped(lambda x, i: x[1, 2 * i + 1], lambda m, n: (n // 2,)), lambda x: x[1, 1::2], M),
    "squares": (mapped(lambda x, i, j: x[i, j * j], lambda m, n: (m, 4)), lambda x: x[:, [0, 1, 4, 9]], M),
    "chosen": (
        mapped(lambda x, i, j: x[i, tirx.Select(x[i, j] > 0, j + 1, j - 1)]),
        lambda x: x.gather(1, (torch.arange(x.shape[1]) + x.sign().long()).clamp(0, x.shape[1] - 1)),
        M,
    ),
    "long": (mapped(lambda x, i, j: iterated(x[i, j], te.tanh)), lambda x: iterated(x, torch.tanh), M),
    "pooled": (pooled, lambda x: F.max_pool2d(x[None], 2)[0], M),
    "least": (reduced(te.min, lambda v: v * v + v), lambda x: (x * x + x).amin(1), M),
    "total": (
        lambda x: te.compute((), lambda: reduced(te.sum)(x)[1] * x[0, 0]),
        lambda x: x[1].sum() * x[0, 0],
        M,
    ),
    "wide": (
        mapped(
            lambda x, i, j: sum(
                x[clamp(i + p, x.shape[0]), clamp(j + q, x.shape[1])] * (p - 0.3 * q)
                for p in range(-3, 4)
                for q in range(-3, 4)
            )
        ),
        lambda x: F.conv2d(
            F.pad(x[None], (3,) * 4, "replicate"),
            (torch.arange(-3.0, 4)[:, None] - 0.3 * torch.arange(-3.0, 4)).to(x)[None, None],
        )[0],
        M,
    ),
    "viterbi": (
        best_paths,
        stepped(lambda s, t, x, w: (s[-1][:, None] + w).amax(0) + x[t], first_row),
        M,
        (11, 11),
    ),
    "softmax": (softmax, lambda x: x.softmax(1), M),
    "own_combiner": (reduced(hypot), lambda x: x.norm(dim=1), M),
    "standardized": (standardized, lambda x: (x.mean(1), x - x.mean(1, True)), M),
    "moments": (moments, lambda x: torch.var_mean(x, (0, 1), correction=0)[::-1], (3, 4, 19)),
    "recurrent": (
        recurrent,
        stepped(lambda s, t, x, w: torch.tanh(s[-1] @ w + x[t]), first_row),
        (4, 2, 9),
        (9, 9),
    ),
    "one_step": (decaying, lambda x, a: x + 0 * a, (1, 3), (1, 3)),
    "second_order": (
        second_order_along_rows,
        lambda x: (
            stepped(lambda s, t, x: x[t] + 0.5 * s[-1] - 0.25 * s[-2], first_row, lambda x: x[1])(x.T).T
        ),
        M,
    ),
    "seams": (seams, stepped(lambda s, t, x: x[t] - F.max_pool1d(-s[-1][None], 3, 1, 1)[0], first_row), M),
    "running_argmax": (running_argmax, lambda x: tuple(x.cummax(0)), M),
}


def check(definition, reference, arrays, path, is_open=False, **options):
    """The results, and the gradients of a weighted sum of them, through a file."""
    feeds = {f"x{number}": array for number, array in enumerate(arrays)}
    nodes = [ty.tensor(handle, (None,) * a.ndim if is_open else a.shape) for handle, a in feeds.items()]
    found = ty.compute(definition, *nodes, gradient=options.pop("gradient", None), name="y")
    leaves = [torch.tensor(array).double().requires_grad_() for array in arrays]
    expected = reference(*leaves)
    pairs = list(zip(found, expected, strict=True)) if isinstance(found, tuple) else [(found, expected)]
    loss, torch_loss = ty.constant(0.0), 0
    for number, (node, value) in enumerate(pair for pair in pairs if pair[0].dtype == "float32"):
        weights = feeds[f"dy{number}"] = random(*value.shape, seed=7 + number)
        loss = loss + ty.reduce_sum(
            node * ty.tensor(f"dy{number}", (None,) * value.ndim if is_open else value.shape)
        )
        torch_loss = torch_loss + (value * torch.tensor(weights)).sum()
    torch_loss.backward()
    trained = ty.training_graph(loss)
    ty.Graph(*(node for node, _ in pairs), *(trained[f"{x.handle}.grad"] for x in nodes)).save(
        path / "g.tilery"
    )
    shapes = {handle: array.shape for handle, array in feeds.items()}
    if is_open:  # one set of kernels for all sizes
        larger = [torch.zeros([n + 1 for n in array.shape]) for array in arrays]
        more = reference(*larger)
        larger += [y for y in (more if isinstance(found, tuple) else [more]) if y.is_floating_point()]
        options["max_shapes"] = {handle: tuple(x.shape) for handle, x in zip(feeds, larger, strict=True)}
    with ty.compile(ty.Graph.load(path / "g.tilery"), shapes, **options) as session:
        results = session.run(feeds)
    for node, value in pairs:
        assert_close(results[node.handle], value.detach().numpy())
    for node, leaf in zip(nodes, leaves, strict=True):
        assert_close(results[f"{node.handle}.grad"], leaf.grad, 1e-4)


def check_layer(name, path, **options):
    definition, reference, *shapes = LAYERS[name]
    check(definition, reference, [random(*s, seed=n) for n, s in enumerate(shapes)], path, **options)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=thorough) for name in LAYERS]
)
def test_layers(name, tmp_path, target):
    check_layer(name, tmp_path, target=target)


@pytest.mark.parametrize(
    "name", [name if name == "seams" else pytest.param(name, marks=thorough) for name in LAYERS]
)
def test_layers_with_open_sizes(name, tmp_path):
    check_layer(name, tmp_path, is_open=True)


@pytest.mark.parametrize(
    ("definition", "reference"),
    [(reduced(te.max), lambda x: x.amax(1)), (reduced(prod), lambda x: x.prod(1))],
    ids=["max", "prod"],
)
def test_ties_and_zeros(definition, reference, tmp_path):
    check(definition, reference, [np.float32([[2, 0, 2, 1], [0, 0, -1, 0], [1, 2, 3, 4]])], tmp_path)


def pieces(y, handle):
    """The ops that the gradient of an input becomes."""
    found = []

    def emit(op, *sources):
        found.append(op)
        return types.SimpleNamespace(shape=op.shape(*(x.shape for x in sources)), dtype="float32")

    maker = ty.training_graph(y, source_gradient="dy")[f"{handle}.grad"].filter
    maker.op.parts(emit, *maker.sources)
    return found


def test_the_gradient_of_a_product_is_a_product():
    a, b, dy = ty.tensor("a", (5, 7)), ty.tensor("b", (7, 3)), ty.tensor("dy", (5, 3))

    def by_hand(b, dy):
        k = te.reduce_axis((tirx.const(0, "int64"), b.shape[1]))
        return te.compute((dy.shape[0], b.shape[0]), lambda i, j: te.sum(dy[i, k] * b[j, k], axis=k))

    (derived,) = pieces(ty.compute(product, a, b), "a")
    assert derived.stages == ty.compute(by_hand, b, dy).filter.op.stages


@pytest.mark.parametrize("size", [64, None])
@pytest.mark.parametrize(
    ("definition", "shapes", "turns"),
    [
        (convolution(1)[0], lambda n: [(4, n), (8, 4, 3)], [[8, 3]]),
        (convolution(2)[0], lambda n: [(4, n), (8, 4, 3)], [[8, 2]]),
        (clamped_window, lambda n: [(n, n), (5, 3)], [[5, 3], [2], [2]]),
        (laplacian, lambda n: [(n, n)], []),
        (mirrored, lambda n: [(n, n)], []),
        (LAYERS["rolled"][0], lambda n: [(n, 16)], []),
        (LAYERS["flattened"][0], lambda n: [(n, n)], []),
        (LAYERS["upsampled"][0], lambda n: [(n, n)], [[3]]),
    ],
)
def test_a_gradient_is_a_gather_with_no_needless_loop(definition, shapes, turns, size):
    y = ty.compute(definition, *(ty.tensor(f"x{n}", shape) for n, shape in enumerate(shapes(size))))
    bodies = [body for op in pieces(y, "x0") for _, body in op.stages]
    assert [[int(n[2]) for n in body[3]] for body in bodies if body[0] == "reduce"] == turns


@pytest.mark.parametrize("is_open", [False, pytest.param(True, marks=thorough)])
def test_a_given_gradient_takes_those_of_all_results_at_once(is_open, tmp_path):
    def definition(x):
        return (*argmax(x), te.compute(x.shape, lambda i, j: x[i, j] * 2))

    def gradient(d_place, d_top, d_twice, x):
        return te.compute(x.shape, lambda i, j: d_place[i] + d_top[i] * d_twice[i, j])

    class Reference(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (*x.max(1)[::-1], x * 2))
        backward = staticmethod(lambda _, __, d_top, d_twice: d_top[:, None] * d_twice)

    check(definition, Reference.apply, [random(*M)], tmp_path, is_open, gradient=gradient)


@thorough
def test_a_given_gradient_may_be_a_scan(tmp_path):
    def running_sum(x):
        return decaying(x, te.compute(x.shape, lambda *_: 1.0))

    def gradient(dy, x):
        flip = mapped(lambda x, t, i: x[x.shape[0] - 1 - t, i])
        return flip(running_sum(flip(dy)))

    check(running_sum, lambda x: x.cumsum(0), [random(*M)], tmp_path, gradient=gradient)


def test_results_share_their_stages():
    x = ty.tensor("x", (3, 4, 19))
    mean, variance = ty.compute(moments, x, name="y")
    assert (mean.handle, variance.handle) == ("y.0", "y.1")
    session = ty.compile(ty.Graph(mean, variance))
    assert [kernel.schedule for kernel in session.kernels].count("one pass in order") == 1
    session = ty.compile(ty.Graph(*ty.compute(standardized, ty.tensor("x", M))))
    assert sum(kernel.flops for kernel in session.kernels) < 3 * M[0] * M[1]


@thorough
def test_members_keep_every_bit_of_their_types(target):
    extremes = te.comm_reducer(
        lambda a, b: (te.max(a[0], b[0]), a[1] | b[1], te.min(a[2], b[2])),
        lambda wide, flag, byte: (te.min_value(wide), tirx.const(False, flag), te.max_value(byte)),
    )

    def definition(x, y):
        (k,) = over(x.shape[0])
        return te.compute(x.shape[1:], lambda i: extremes((x[k, i], x[k, i] > 0, y[k, i]), axis=k))

    x = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, (2, 21))
    y = x.astype(np.uint8)
    nodes = ty.compute(definition, ty.tensor("x", x.shape, "int64"), ty.tensor("y", y.shape, "uint8"))
    found = run(ty.Graph(*nodes), {"x": x, "y": y}, target)
    for node, expected in zip(nodes, (x.max(0), (x > 0).any(0), y.min(0)), strict=True):
        np.testing.assert_array_equal(found[node.handle], expected)


@thorough
def test_an_export_follows_the_sizes(tmp_path):
    y = ty.compute(lambda x: argmax(decaying(x, x)), ty.tensor("x", (None, None)), name="y")
    with ty.compile(ty.Graph(*y), {"x": (4, 9)}, max_shapes={"x": (9, 40)}) as session:
        session.export(tmp_path / "y.so")
    library = ty.load(tmp_path / "y.so")
    for shape in (9, 37), (1, 2), (3, 1):
        x = torch.tensor(random(*shape))
        values, places = LAYERS["decaying"][1](x, x).max(1)
        found = library.run({"x": x.numpy()})
        assert_close(found["y.1"], values)
        assert found["y.0"].tolist() == places.tolist()


@thorough
def test_a_format_rounds_a_scan_and_not_its_state(target):
    x = np.float32([[2048], [1], [1], [1], [1]])
    y = ty.compute(decaying, ty.tensor("x", x.shape), np.ones_like(x), name="y")
    y.format = "float16"
    assert run(ty.Graph(y), {"x": x}, target)["y"][-1, 0] == 2052


@thorough
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_tuple_reductions(shape, target):
    y = ty.compute(argmax, ty.tensor("x", shape), name="y")
    found = run(ty.Graph(y[0]), {"x": np.zeros(shape, np.float32)}, target)
    assert found["y.0"].tolist() == [-1] * shape[0]


@thorough
def test_a_sweep_over_a_counted_size():
    x = ty.tensor("x", M)
    rows = ty.compress(x, ty.greater(ty.reduce_sum(x, 1), 0), 0)
    y = ty.compute(lambda x: argmax(seams(x)), rows, name="y")
    values = torch.tensor(random(*M))
    expected = LAYERS["seams"][1](values[values.sum(1) > 0]).amax(1)
    assert_close(run(ty.Graph(y[1]), {"x": values.numpy()})["y.1"], expected)


@thorough
@pytest.mark.parametrize("modes", [[], ["CODEGEN_DISABLE"]])
def test_training_through_a_scan_between_convolutions(modes):
    def downwards(x, decay):
        shape = x.shape[2], x.shape[0], x.shape[1], x.shape[3]
        s, init = te.placeholder(shape), te.compute((1, *shape[1:]), lambda _, n, c, j: x[n, c, 0, j])
        update = te.compute(shape, lambda t, n, c, j: decay[c] * s[t - 1, n, c, j] + x[n, c, t, j])
        y = te.scan(init, update, s)
        return te.compute(x.shape, lambda n, c, t, j: y[t, n, c, j])

    arrays = {"w": random(8, 3, 3, 3), "decay": random(8, seed=1) / 3, "v": random(2, 8, 1, 1, seed=2)}
    x, nodes = random(2, 3, 6, 7), {name: ty.parameter(name, array) for name, array in arrays.items()}
    h = ty.compute(downwards, ty.conv(ty.tensor("x", x.shape), weight=nodes["w"], bias=False), nodes["decay"])
    loss = ty.reduce_sum(ty.tanh(ty.conv(h, weight=nodes["v"], bias=False) * 0.1))
    session = ty.compile(ty.training_graph(loss, ty.SGD(1.0)), modes=modes)
    session.run(x)
    w, decay, v = leaves = [torch.tensor(array).double().requires_grad_() for array in arrays.values()]
    rows = F.conv2d(torch.tensor(x).double(), w).movedim(2, 0)
    h = stepped(lambda s, t, x: decay[:, None] * s[-1] + x[t], first_row)(rows).movedim(0, 2)
    torch.tanh(F.conv2d(h, v) * 0.1).sum().backward()
    for name, leaf in zip(arrays, leaves, strict=True):
        assert_close(session.parameters[name], (leaf - leaf.grad).detach(), 1e-4)


def test_an_index_from_data_is_clamped(target):
    def lookup(table, at, real):
        return list(map(mapped(lambda x, i: table[x[i].astype("int64") + 1]), (at, real)))

    y = ty.compute(
        lookup, np.float32([5, 6, 7]), ty.tensor("at", (5,), "int64"), ty.tensor("real", (5,)), name="y"
    )
    feeds = {"at": np.int64([2**40, 0, -9, -1, 2]), "real": np.float32([9, 0.5, -9, np.nan, np.inf])}
    found = run(ty.Graph(*y), feeds, target)
    assert found["y.0"].tolist() == [7, 6, 5, 5, 7]
    assert found["y.1"].tolist()[:3] == [7, 6, 5] and set(found["y.1"].tolist()) <= {5, 6, 7}


def scanning(element):
    def definition(x):
        s, init = te.placeholder(x.shape), te.compute((1, x.shape[1]), lambda _, i: x[0, i])
        return te.scan(init, te.compute(x.shape, lambda t, i: element(x, s, t, i)), s)

    return definition


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda x, s, t, i: s[t, i], "only earlier steps"),
        (lambda x, s, t, i: s[t // 2, i], "a constant number of steps back"),
        (lambda x, s, t, i: s[t - 2, i], "out of bounds"),
        (lambda x, s, t, i: argmax(s)[1][t], "cannot hold another scan or a reduction over tuples"),
        (
            lambda x, s, t, i: mapped(lambda s, t, i: s[t - 1, i])(s)[t - 1, i],
            "only its state at another step",
        ),
        (lambda x, s, t, i: t, "must have one type"),
        (lambda x, s, t, i: s[t - 1, x[t, i].astype("int32")], "has no gradient: a scan reads its state at"),
    ],
)
def test_scans_that_are_refused(element, message):
    with pytest.raises(ty.TileryError, match=f"'mine'.*{message}"):
        y = ty.compute(scanning(element), ty.parameter("x", random(*M)), name="mine")
        ty.training_graph(ty.reduce_sum(y))


def test_a_file_cannot_hold_stages_that_no_definition_gives():
    op = ty.compute(argmax, ty.tensor("x", M))[0].filter.op
    first, (shape, body) = op.stages
    vet(op, [M])
    for change in (
        {"position": 2},
        {"results": (0, 1)},
        {"stages": (first,)},
        {"stages": (first, ((("constant", "int64", "9"),), body))},
        {"stages": (first, (shape, (*body[:4], ("load", 2, ("axis", 0)), body[5])))},
    ):
        with pytest.raises(ty.GraphError, match="no filter gives"):
            vet(dataclasses.replace(op, **change), [M])
