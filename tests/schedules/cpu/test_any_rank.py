"""Convolutions, pooling and their gradients in 1, 2 and 3 dimensions, against float64, with guard bands."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from convolutions import random_knobs, random_machine
from depth import first_of, one_in
from guarded import run_guarded

import tilery as ty
from tilery.dsl.training.gradients import passed_back

TOLERANCE = 2e-5
THIN = [(16, 1, 1), (37, 1, 1), (9, 1, 2), (7, 3, 1), (20, 2, 2)]
WIDE = [(1, 3, 9), (1, 19, 27), (2, 16, 8), (1, 40, 70)]
"""Groups, and the inputs and outputs of each."""
RULES = {
    "direct": ("direct", WIDE),
    "winograd": ("Winograd", WIDE),
    "taps": ("tap by tap", [*WIDE, (1, 300, 5)]),
    "matmul": ("matrix product", [(1, 3, 9), (1, 19, 27)]),
    "narrow": ("narrow", [(1, 29, 2), (1, 16, 1)]),
    "thin groups": ("depthwise by patches", THIN),
    "transposed": ("transposed", WIDE),
    "transposed winograd": ("Winograd", WIDE),
    "transposed thin groups": ("depthwise by patches", THIN),
}


def draw(kind, rank, random):
    """A layer's arguments, its input and its weight. Each axis has a window of its own."""

    def each(*options):
        return tuple(int(n) for n in random.choice(options, rank))

    shapes = RULES[kind][1]
    groups, depth, channels = shapes[random.integers(len(shapes))]
    kernel = (*each(1, 2, 3, 5)[1:], int(random.choice([3, 4, 9 if "thin" in kind else 5])))
    layer = {"stride": each(1, 1, 2, 3), "dilation": each(1, 1, 2, 5), "groups": groups}
    if "winograd" in kind:
        kernel, layer["stride"], layer["dilation"] = (*kernel[:-1], 4), each(1, 2), each(1)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, layer["dilation"], strict=True)]
    sizes = each(*{1: (9, 70, 301), 2: (3, 10, 23), 3: (1, 4, 7)}[rank])
    sizes = (*sizes[:-1], sizes[-1] + 5)  # or the window might be trimmed to one tap
    # Some windows are wider than the input, so that whole taps lie in the padding.
    layer["padding"] = tuple(
        max(int(random.integers(s // 2 + 1)), (s - n + 1) // 2) for s, n in zip(spans, sizes, strict=True)
    )
    front = (channels * groups, depth)
    if "transposed" in kind:
        front, layer["stride"] = (depth * groups, channels), (*layer["stride"][:-1], 2)
        layer["padding"] = tuple(int(random.integers((s + 1) // 2)) for s in spans)
        layer["output_padding"] = tuple(int(random.integers(s)) for s in layer["stride"])
    x = random.standard_normal((int(random.integers(1, 3)), depth * groups, *sizes), np.float32)
    return layer, x, random.standard_normal((*front, *kernel), np.float32)


def image_like(name, values):
    return ty.tensor(name, (None, values.shape[1], *[None] * (values.ndim - 2)))


def double(values):
    return torch.tensor(values).double()


@pytest.mark.parametrize("seed", first_of(range(9), 3))
@pytest.mark.parametrize("kind", RULES)
@one_in(2)
def test_convolution(kind, seed):
    random, rank = np.random.default_rng([seed, list(RULES).index(kind)]), 3 - seed % 3
    (layer, x, weight), machine = draw(kind, rank, random), random_machine(seed, random)
    h, wanted = image_like("x", x), double(x)
    if random.random() < 0.5:
        h, wanted = ty.relu(h + 0.5), F.relu(wanted + 0.5)
    if "transposed" in kind:
        y = ty.conv_transpose(h, weight=weight, bias=False, **layer)
        wanted = getattr(F, f"conv_transpose{rank}d")(wanted, double(weight), **layer)
    else:
        y = ty.conv(h, weight=weight, bias=False, **layer)
        wanted = getattr(F, f"conv{rank}d")(wanted, double(weight), **layer)
    tuned = random_knobs(machine, random, algorithm=kind.removeprefix("transposed "))
    outputs, schedules = run_guarded(ty.Graph(y), {"x": x}, machine, generic=seed % 4 == 1, tuned=tuned)
    assert any(schedule.startswith(RULES[kind][0]) for schedule in schedules), schedules
    assert_close(outputs[y.handle], wanted.numpy(), TOLERANCE)


@pytest.mark.parametrize("seed", first_of(range(6), 2))
@pytest.mark.parametrize("kind", ["direct", "thin groups", "transposed", "transposed thin groups"])
def test_gradients(kind, seed):
    random, rank = np.random.default_rng([seed, len(kind)]), 3 - seed % 3
    (layer, x, weight), machine = draw(kind, rank, random), random_machine(seed, random)
    name = "conv_transpose" if "transposed" in kind else "conv"
    leaves = [double(x).requires_grad_(), double(weight).requires_grad_()]
    result = getattr(F, f"{name}{rank}d")(*leaves, **layer)
    incoming = random.standard_normal(result.shape, np.float32)
    forward = getattr(ty, name)(image_like("x", x), weight=weight, bias=False, **layer).filter
    node = image_like("incoming", incoming)
    graph = ty.Graph(*(gradients := [passed_back(forward, source, node) for source in range(2)]))
    outputs, schedules = run_guarded(graph, {"x": x, "incoming": incoming}, machine, generic=seed % 2)
    assert any("weight gradient" in schedule for schedule in schedules), schedules
    for found, wanted in zip(gradients, torch.autograd.grad(result, leaves, double(incoming)), strict=True):
        assert_close(outputs[found.handle], wanted.numpy(), TOLERANCE)


def test_winograd_gives_the_weight_gradient_of_a_video_layer():
    random = np.random.default_rng(0)
    x, incoming = (random.standard_normal((2, n, 3, 9, 14), np.float32) for n in (9, 17))
    forward = ty.conv(image_like("x", x), 17, 3, padding=1).filter
    y = passed_back(forward, 1, image_like("incoming", incoming))
    outputs, schedules = run_guarded(ty.Graph(y), {"x": x, "incoming": incoming}, random_machine(0, random))
    assert any("weight gradient, Winograd" in schedule for schedule in schedules), schedules
    wanted = torch.nn.grad.conv3d_weight(double(x), (17, 9, 3, 3, 3), double(incoming), padding=1)
    assert_close(outputs[y.handle], wanted.numpy(), TOLERANCE)


@pytest.mark.parametrize("seed", first_of(range(18), 6))
def test_pooling(seed):
    random, rank, how = np.random.default_rng(seed), 1 + seed % 3, ("max", "avg")[seed % 2]
    kernel, stride = (
        tuple(int(n) for n in random.choice(options, rank)) for options in ([1, 2, 3, 5], [1, 2, 3])
    )
    window = {"stride": stride, "padding": tuple(int(random.integers(k // 2 + 1)) for k in kernel)}
    window |= {"ceil_mode": bool(random.integers(2))}
    window |= (
        {"count_include_pad": bool(random.integers(2))}
        if how == "avg"
        else {"dilation": int(random.integers(1, 3))}
    )
    x = random.standard_normal(
        (2, int(random.choice([8, 19, 150])), *[[0, 90, 13, 9][rank]] * rank), np.float32
    )
    x.flat[random.integers(x.size, size=3)] = [np.nan, -np.inf, np.nan]
    y = getattr(ty, f"{how}_pool")(image_like("x", x), kernel, **window)
    choice = (("algorithm", "pooling"),)
    outputs, schedules = run_guarded(
        ty.Graph(y), {"x": x}, random_machine(seed, random), generic=seed % 5 == 1, tuned=lambda _: choice
    )
    assert any(schedule.startswith("pooling") for schedule in schedules), schedules
    assert_close(
        outputs[y.handle], getattr(F, f"{how}_pool{rank}d")(double(x), kernel, **window).numpy(), nans=True
    )


@pytest.mark.parametrize("seed", first_of(range(8), 4))
def test_a_widening_layer_shares_the_depthwise_kernel(seed):
    random = np.random.default_rng(seed)
    depth, wide, kernel = (int(random.choice(options)) for options in ([3, 16, 21], [70, 96], [3, 5]))
    x = random.standard_normal((2, depth, 41, 150 if seed % 2 else 47), np.float32)
    first, second = (
        random.standard_normal(s, np.float32) for s in ((wide, depth), (wide, 1, kernel, kernel))
    )
    bias, node = random.standard_normal(wide, np.float32), image_like("x", x)
    if seed % 4 < 2:
        h = ty.conv(node, weight=first[..., None, None], bias=bias)
    else:  # as a transformer's feed-forward block has it
        tokens = ty.transpose(ty.flatten(node, 2), (0, 2, 1))
        h = ty.transpose(ty.dense(tokens, weight=first, bias=bias), (0, 2, 1))
        h = ty.reshape(h, (None, wide, *node.shape[2:]))
    layer = {"stride": int(random.integers(1, 3)), "padding": int(random.integers(3)), "groups": wide}
    y = ty.tanh(ty.conv(ty.sigmoid(h), weight=second, bias=False, **layer))
    machine = random_machine(seed, random)
    tuned = random_knobs(machine, random)
    outputs, schedules = run_guarded(ty.Graph(y), {"x": x}, machine, generic=seed % 3 == 2, tuned=tuned)
    assert any(schedule.startswith("widening and depthwise") for schedule in schedules), schedules
    h = torch.sigmoid(F.conv2d(double(x), double(first)[..., None, None], double(bias)))
    assert_close(outputs[y.handle], torch.tanh(F.conv2d(h, double(second), **layer)).numpy(), TOLERANCE)


@pytest.mark.parametrize("seed", first_of(range(8), 3))
def test_a_depthwise_layer_shares_the_kernel_of_the_product_after_it(seed):
    random = np.random.default_rng(seed)
    depth, channels, stride = (int(random.choice(options)) for options in ([32, 45], [5, 16, 70], [1, 2]))
    x = random.standard_normal((2, depth, 61 * stride, 77 * stride), np.float32)
    first, second = (
        random.standard_normal(s, np.float32) for s in ((depth, 1, 3, 3), (channels, depth, 1, 1))
    )
    bias, node, wanted = random.standard_normal(depth, np.float32), image_like("x", x), double(x)
    if seed % 2:
        node, wanted = ty.pad(node, 1, "reflect"), F.pad(wanted, (1,) * 4, "reflect")
    layer = {"stride": stride, "padding": int(random.integers(2)), "groups": depth}
    y = ty.relu(ty.conv(ty.tanh(ty.conv(node, weight=first, bias=bias, **layer)), weight=second, bias=False))
    machine = random_machine(seed, random)
    tuned = random_knobs(machine, random)
    outputs, schedules = run_guarded(ty.Graph(y), {"x": x}, machine, generic=seed % 3 == 2, tuned=tuned)
    assert any(schedule.startswith("depthwise and 1×1") for schedule in schedules), schedules
    h = torch.tanh(F.conv2d(wanted, double(first), double(bias), **layer))
    assert_close(outputs[y.handle], F.conv2d(h, double(second)).relu().numpy(), TOLERANCE)


def test_taps_that_only_read_padding_are_not_even_packed():
    y = ty.conv(ty.tensor("x", (1, 32, 8, 8)), 32, 3, padding=12, dilation=12, bias=False)
    session = ty.compile(ty.Graph(y), modes=["INPUT_USER"])
    assert session.kernels[-1].schedule.startswith("matrix product")
    x, weight = (
        np.random.default_rng(0).standard_normal((1, 32, 8, 8), np.float32),
        y.filter.parameters["weight"].value,
    )
    assert_close(
        session.run(x)[y.handle], np.einsum("oc,nchw->nohw", weight[:, :, 1, 1], x.astype(np.float64))
    )
