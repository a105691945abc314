"""Quantized graphs: what is stored, and that the integer form gives just what the float definitions do."""

import os

import numpy as np
import pytest
from depth import first_of, one_in, thorough
from random_graphs import pick

import tilery as ty
from tilery import SessionMode as Mode

SEEDS = int(os.environ.get("TILERY_RANDOM_GRAPHS", "24"))


class Builder:
    """Every scale is a power of two, so all arithmetic is exact, and ties are common."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.kinds = [
            (ty.constant(np.float32(scale)), ty.constant(np.array(zero, dtype)), dtype)
            for scale, zero, dtype in [
                (1 / 16, 127, "uint8"),
                (1 / 8, -3, "int8"),
                (1 / 32, 0, "uint8"),
                (1 / 4, 0, "int8"),
            ]
        ]

    def rounded(self, x, kind=None):
        scale, zero, dtype = kind or pick(self.random, self.kinds)
        return ty.dequantize_linear(ty.quantize_linear(x, scale, zero, dtype), scale, zero)

    def weight(self, *shape, axis=0):
        dtype, zero = pick(self.random, [("int8", 0), ("int8", 0), ("int8", 5), ("uint8", 128)])
        codes = self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)
        sizes = [n if a == axis and self.random.random() < 0.7 else 1 for a, n in enumerate(shape)]
        return ty.dequantize_linear(ty.constant(codes), 2.0 ** -self.random.integers(8, 11, sizes), zero)

    def conv(self, x, channels, side, groups=1, **layer):
        bias = self.random.integers(-64, 64, channels) / 64 if self.random.random() < 0.7 else False
        weight = self.weight(channels, x.shape[1] // groups, side, side)
        return ty.conv(x, weight=weight, bias=bias, groups=groups, **layer)

    def dense(self, x, features):
        rows, channels = ty.transpose(x, (0, 2, 3, 1)), x.shape[1]
        weight = (
            self.weight(features, channels)
            if features % 2
            else ty.transpose(self.weight(channels, features, axis=1))
        )
        return ty.transpose(ty.dense(rows, weight=weight, bias=False), (0, 3, 1, 2))

    def grow(self, nodes):
        random, a = self.random, pick(self.random, nodes[-3:])
        channels, width = a.shape[1], pick(random, [3, 8, 16, 19])
        b = pick(random, [node for node in nodes if node.shape[1] == channels])
        makers = [
            lambda: self.conv(a, width, 3, padding=1),
            lambda: ty.relu(self.conv(a, width, 1)),
            lambda: self.conv(ty.pad(a, 1, pick(random, ["reflect", "edge", "constant"])), width, 3),
            lambda: self.conv(self.rounded(self.conv(a, 32, 1)), 32, 3, groups=32, padding=1),
            lambda: self.conv(ty.upsample(a), width, 3, stride=2, padding=1),
            lambda: ty.max_pool(
                ty.conv_transpose(a, weight=self.weight(channels, width, 2, 2, axis=1), bias=False, stride=2),
                2,
            ),
            lambda: self.dense(a, width),
            lambda: ty.max_pool(a, 3, 1, 1),
            lambda: a + b,
            lambda: (
                self.rounded(self.conv(a, channels, 1)) + self.rounded(self.conv(b, channels, 3, padding=1))
            ),
            lambda: ty.concat([a, pick(random, nodes)][: 1 + (channels < 30)]),
            lambda: ty.split(ty.concat([a, b]), 2)[1],
            lambda: ty.reshape(self.rounded(ty.flatten(a)), a.shape),
            lambda: (
                a
                @ ty.transpose(ty.dequantize_linear(ty.cast(a > 0, "int8"), 2.0**-6), (0, 1, 3, 2))
                @ ty.cast(b > 0, "float32")
            ),
        ]
        return self.rounded(pick(random, makers)())


def draw_graph(seed):
    build = Builder(seed)
    nodes = [build.rounded(ty.image("x", pick(build.random, [3, 8])))]
    for _ in range(build.random.integers(3, 8)):
        nodes.append(build.grow(nodes))
    graph = ty.Graph(build.conv(nodes[-1], 5, 1))
    for node in graph.nodes():
        node.export = isinstance(node, ty.ImageNode) and build.random.random() < 0.03
    return graph


@pytest.mark.parametrize(
    ("seed", "target"),
    first_of([(n, "llvm") for n in range(SEEDS)], 4)
    + first_of([(n, "metal-emulated") for n in range(SEEDS // 6)], 1),
)
@one_in(4)
def test_random_graphs_give_what_their_definitions_do(seed, target, tmp_path):
    graph = draw_graph(seed)
    plain = ty.compile(graph, modes=[Mode.CODEGEN_DISABLE], precision="strict")
    graph.save(tmp_path / "graph.tilery")
    session = ty.compile(
        ty.Graph.load(tmp_path / "graph.tilery"), target=target, modes=[Mode.RESIZE_CHECK], precision="strict"
    )
    for number, (batch, *size) in enumerate([(1, 12, 9), (2, 7, 18), (3, 5, 11)][: 1 + seed % 2 * 2]):
        if number == 2:
            session.set_mode(Mode.RESIZE_FIX)
        x = np.random.default_rng(seed).integers(
            -200, 200, (batch, graph.inputs[0].shape[1], *size)
        ) / np.float32(64)
        wanted = plain.run(x)
        for handle, value in session.run(x).items():
            np.testing.assert_array_equal(value, wanted[handle], err_msg=handle, strict=True)
    if target == "llvm" and seed % 4 == 0:
        session.export(tmp_path / "model.so")
        for handle, value in ty.load(tmp_path / "model.so").run(x).items():
            np.testing.assert_array_equal(value, wanted[handle], strict=True)


def block():
    build = Builder(0)
    kind = build.kinds[1]
    x = build.rounded(ty.image("x", 16))
    first = build.rounded(ty.relu(build.conv(x, 16, 3, padding=1)))
    total = build.rounded(build.rounded(build.conv(first, 16, 1)) + build.rounded(build.conv(x, 16, 1)))
    left, right = build.rounded(ty.max_pool(total, 2), kind), build.rounded(build.conv(total, 8, 2, stride=2))
    return ty.Graph(build.conv(build.rounded(ty.concat([left, right]), kind), 4, 1))


def test_activations_stay_in_8_bits_and_all_else_fuses():
    session = ty.compile(block(), (1, 16, 16, 16))
    assert [step.filters.count("conv") for step in session.kernels].count(0) == 2  # the input's, and the pool
    stored = [b.size for b in session.plan.buffers if b.name != "x" and not b.name.endswith("scratch")]
    assert max(stored) == 16 * 16 * 16


def test_a_sum_too_long_for_32_bits_is_taken_in_floats():
    terms = 70_000
    x = ty.dequantize_linear(ty.tensor("x", (2, terms), "uint8"), 1.0)
    y = ty.dense(
        x, weight=ty.dequantize_linear(ty.constant(np.full((3, terms), -128, np.int8)), 1.0), bias=False
    )
    (found,) = ty.compile(ty.Graph(y)).run(np.full((2, terms), 255, np.uint8)).values()
    np.testing.assert_allclose(found, -128 * 255 * terms, 1e-3)


@pytest.mark.parametrize("target", ["llvm", "metal-emulated"])
def test_rounding_and_saturation(target):
    x = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 126.4, 1e30, -np.inf, np.inf, -129.5])
    graph = ty.Graph(ty.quantize_linear(ty.tensor("x", x.shape), 1.0, 1, "int8"))
    (found,) = ty.compile(graph, target=target).run(x).values()
    np.testing.assert_array_equal(found, np.int8([1, 3, 3, 1, -1, 127, 127, -128, 127, -128]), strict=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0.0,), ty.ArgumentError, "finite, and not zero"),
        ((1.0, 256), ty.DTypeError, "uint8 cannot hold 256"),
        ((1.0, 0, "int32"), ty.DTypeError, "must be uint8 or int8"),
        ((np.ones(5),), ty.ShapeError, "cannot broadcast"),
    ],
)
def test_bad_settings_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ty.quantize_linear(ty.tensor("x", (2, 3)), *arguments)


@thorough
def test_tuning_checks_integer_kernels(tmp_path):
    report = ty.tune(block(), (1, 16, 16, 16), budget_s=60, max_trials=12, records=tmp_path / "records.jsonl")
    assert report.trials and not report.failures


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(3), ty.constant(np.zeros((), np.int8))])
def test_a_signed_zero_point_needs_signed_codes(zero):
    with pytest.raises(ty.DTypeError, match="the zero point must be uint8, as the codes are, and is int8"):
        ty.quantize_linear(ty.tensor("x", (4,)), 0.5, zero)
