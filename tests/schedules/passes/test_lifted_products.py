"""Products and convolutions in custom kernels become the built-in ones."""

from functools import partial

import numpy as np
import pytest
import torch
from comparing import assert_close
from depth import first_of
from random_kernels import TE, bordered, evaluated

import tilery as ty


def compiled(definition, x, weight, is_open=False, is_fed=False, **options):
    """The result, and the session."""
    shape = [None if is_open and n in (19, 22, 70) else n for n in x.shape]
    given = ty.tensor("w", weight.shape) if is_fed else ty.parameter("w", weight)
    graph = ty.Graph(ty.compute(partial(definition, TE), ty.tensor("x", shape), given, name="y"))
    inputs = {"x": x, "w": weight} if is_fed else {"x": x}
    if is_open:
        options["max_shapes"] = {
            "x": [n + 5 * (size is None) for n, size in zip(x.shape, shape, strict=True)]
        }
    session = ty.compile(graph, {name: array.shape for name, array in inputs.items()}, **options)
    return session.run(inputs)["y"], session


def operands(random, *shapes):
    return [random.standard_normal(shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("seed", first_of(range(16), 4))
def test_a_product_in_any_order_of_axes(seed):
    random = np.random.default_rng(seed)
    sizes = {"b": 2, "i": 70, "h": 1, "j": 9, "m": 4, "k": 8, "l": 5}
    batch = "b" * (seed % 2)
    left, right, out = (
        "".join(random.permutation([*axes])) for axes in (batch + "ihkl", batch + "jmkl", batch + "ijm")
    )

    def definition(lang, a, b):
        size = dict(zip(left + right, (*a.shape, *b.shape), strict=True))

        def term(*at):
            index = dict(zip(out + "kl", at, strict=True)) | {"h": 0}
            x, w = a(*map(index.get, left)), b(*map(index.get, right))
            return [x * w, w * x, lang.tanh(x) * 0.5 * (w + 1.0)][seed % 3]

        sums = lang.fold("sum", [size[axis] for axis in out], [size["k"], size["l"]], term)
        return lang.stage(sums.shape, lambda *at: lang.maximum(sums(*at), 0.0)) if seed % 4 < 2 else sums

    arrays = operands(random, *([sizes[axis] for axis in axes] for axes in (left, right)))
    result, session = compiled(definition, *arrays, is_open=seed % 5 == 0, is_fed=seed % 7 == 3)
    assert_close(result, evaluated(definition, *arrays))
    assert any(f"= {op}(" in session.stages["lift_products"] for op in ("dense", "matmul"))


def convolution(border="zero", stride=1, dilation=1, pad=1, channels_last=False, guards_product=False):
    def definition(lang, image, weight):
        x = image
        if channels_last:
            x = lang.stage([image.shape[axis] for axis in (0, 3, 1, 2)], lambda n, c, i, j: image(n, i, j, c))
        (batch, _, height, width), wide = x.shape, bordered(lang, x, border)
        shape = (
            batch,
            weight.shape[0],
            *((n + 2 * pad - 2 * abs(dilation) - 1) // stride + 1 for n in (height, width)),
        )

        def term(n, o, i, j, c, r, s):
            row, column = (
                at * stride + k * dilation - pad - 2 * min(dilation, 0) for at, k in ((i, r), (j, s))
            )
            if guards_product:
                is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                return lang.where(is_inside, x(n, c, row, column) * weight(o, c, r, s), 0.0)
            return wide(n, c, row, column) * weight(o, c, r, s)

        sums = lang.fold("sum", shape, weight.shape[1:], term)
        return lang.stage(
            shape, lambda n, o, i, j: sums(n, o, i, j) + weight(o, 0, 0, 0) + lang.real(i * pad)
        )

    return definition


@pytest.mark.parametrize("seed", first_of(range(20), 4))
def test_a_convolution_with_any_window_and_border(seed):
    random = np.random.default_rng(seed)
    border, channels_last = random.choice(["zero", "zero", "edge", "mirror"]), seed % 4 == 1
    window = (int(random.choice(options)) for options in ([1, 1, 2], [1, 1, 2, -1], [0, 1, 2]))
    definition = convolution(border, *window, channels_last, guards_product=seed % 5 == 2)
    arrays = operands(random, (2, 19, 22, 12) if channels_last else (2, 12, 19, 22), (10, 12, 3, 3))
    result, session = compiled(definition, *arrays, is_open=seed % 3 == 2, is_fed=seed % 7 == 3)
    assert_close(result, evaluated(definition, *arrays))
    assert "= conv(" in session.stages["lift_products"]


@pytest.mark.parametrize("case", ["ordinary", "strict", "mask"])
def test_winograd_is_used_only_where_a_built_in_layer_would_use_it(case):
    x, weight = operands(np.random.default_rng(0), (1, 32, 24, 24), (32, 32, 3, 3))
    weight = np.abs(weight) if case == "mask" else weight
    _, session = compiled(convolution(), x, weight, precision="strict" if case == "strict" else "float32")
    assert any("Winograd" in step.schedule for step in session.kernels) == (case == "ordinary")


def test_a_mask_keeps_out_a_nan():
    def causal(lang, a, b):
        return lang.fold("sum", (64, 64), [64], lambda i, j, k: lang.where(k <= i, a(i, k) * b(k, j), 0.0))

    a, b = operands(np.random.default_rng(0), (64, 64), (64, 64))
    b[-1] = np.nan
    assert_close(compiled(causal, a, b)[0], evaluated(causal, a, b), nans=True)


def test_a_pointwise_kernel_fuses_with_the_layer_before_it():
    def scaled(lang, x, gain):
        return lang.stage(x.shape, lambda n, c, i, j: lang.tanh(x(n, c, i, j)) * gain(c))

    x, gain = operands(np.random.default_rng(0), (1, 4, 6, 6), (4,))
    pooled = ty.avg_pool(ty.tensor("x", x.shape), 2)
    session = ty.compile(
        ty.Graph(ty.compute(partial(scaled, TE), pooled, ty.parameter("gain", gain), name="y"))
    )
    assert_close(session.run(x)["y"], evaluated(scaled, x.reshape(1, 4, 3, 2, 3, 2).mean((3, 5)), gain))
    assert len(session.kernels) == 1


def test_metal_takes_a_lifted_convolution():
    arrays = operands(np.random.default_rng(0), (1, 12, 9, 9), (10, 12, 3, 3))
    result, session = compiled(convolution("edge"), *arrays, target="metal-emulated")
    assert_close(result, evaluated(convolution("edge"), *arrays))
    assert "= conv(" in session.stages["lift_products"]


@pytest.mark.parametrize("stride", first_of([1, 2], 1))
def test_the_derived_gradients_of_a_convolution(stride):
    def definition(x, weight):
        wide = bordered(TE, x, "zero")
        shape = x.shape[0], weight.shape[0], *((n - 1) // stride + 1 for n in x.shape[2:])
        return TE.fold(
            "sum",
            shape,
            weight.shape[1:],
            lambda n, o, i, j, c, r, s: (
                wide(n, c, i * stride + r - 1, j * stride + s - 1) * weight(o, c, r, s)
            ),
        )

    arrays = operands(np.random.default_rng(0), (2, 12, 19, 22), (10, 12, 3, 3))
    nodes = ty.parameter("x", arrays[0]), ty.parameter("w", arrays[1])
    loss = ty.loss(ty.compute(definition, *nodes), "mse", labels=0.0)
    session = ty.compile(ty.training_graph(loss))
    x, weight = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays)
    torch.conv2d(x, weight, stride=stride, padding=1).square().mean().backward()
    for found, wanted in zip(
        map(session.run({}).get, ("x.grad", "w.grad")), (x.grad, weight.grad), strict=True
    ):
        assert_close(found, wanted)
    assert session.stages["lift_products"].count("= conv(") == (2 if stride == 1 else 1)
    assert "= conv_weight_gradient(" in session.stages["lift_products"]
