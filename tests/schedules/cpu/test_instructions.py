"""Every product rule with each instruction set's narrow microkernels, against float64, with guard bands.

What this CPU lacks runs under qemu if that can emulate it, and is otherwise checked by its assembly alone.
"""

import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from c_programs import QEMU_ARM
from comparing import relative_rms
from depth import first_of
from guarded import run_guarded

import tilery as ty
from tilery.dsl.snapshot import take_snapshot
from tilery.schedules.cpu.machine import describe, why_not_runnable
from tilery.schedules.known_values import assuming
from tilery.schedules.lowering import lower


def x86(cpu):
    return {"mtriple": "x86_64-linux-gnu", "mcpu": cpu}


def arm(*features):
    return {"mtriple": "aarch64-linux-gnu", "mcpu": "generic", "mattr": [f"+{name}" for name in features]}


# The target, and its instruction for 16 bits and for 8.
SETS = {
    "AVX-512 with bfloat16": (x86("cooperlake"), "vdpbf16ps", "vpdpbusd"),
    "AVX2": (x86("haswell"), "vpmaddwd", "vpmaddwd"),
    "Arm with bfloat16": (arm("bf16", "dotprod"), "bfdot", "sdot"),
    "Arm with float16": (arm("fp16fml", "dotprod"), "fmlal2", "sdot"),
    "AVX-512 with VNNI": (x86("cascadelake"), "vpdpwssd", "vpdpbusd"),
    "AVX-512": (x86("skylake-avx512"), "vpmaddwd", "vpmaddwd"),
    "AVX-VNNI": ({**x86("haswell"), "mattr": ["+avxvnni"]}, "vpdpwssd", "vpdpbusd"),
    "SSE4": (x86("x86-64-v2"), "pmaddwd", "pmaddwd"),
}
BFLOAT16_ERROR = 2.3e-3
SEEDS = 4


def machine_of(name):
    """Its small cache makes small layers prefetch and block."""
    return describe({"kind": "llvm", **SETS[name][0]}, threads=2, cache_bytes=16384)


@pytest.fixture(params=first_of(list(SETS), 3))
def run(request):
    machine, emulator = machine_of(request.param), None
    if reason := why_not_runnable(machine):
        if machine.architecture != "aarch64" or not shutil.which(QEMU_ARM[0]):
            pytest.skip(reason)
        emulator = [*QEMU_ARM, "-cpu", "max"]

    def run(result, inputs, precision=None, generic=False, **knobs):
        choice = tuple(sorted(knobs.items()))
        found = run_guarded(ty.Graph(result), inputs, machine, generic, emulator, lambda _: choice, precision)
        return found[0][result.handle], " | ".join(found[1])

    run.name = request.param
    return run


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def codes(dtype, *shape):
    """Half of them at the ends of the range, where a saturating instruction would show."""
    limits, random = np.iinfo(dtype), np.random.default_rng(shape)
    values = random.integers(limits.min - 128, limits.max + 128, shape)
    return values.clip(limits.min, limits.max).astype(dtype)


def exact(array):
    return torch.tensor(array).double()


@pytest.mark.parametrize("name", SETS)
def test_each_set_uses_its_instructions(name):
    def assembly(result, shape, precision):
        snapshot, arrays, _ = take_snapshot(ty.Graph(result))
        machine = machine_of(name)
        program = lower(assuming(snapshot, arrays, precision), {"x": shape}, machine, True)
        return "".join(machine.listing(step.code, frozenset()) for step in program.steps)

    _, sixteen, eight = SETS[name]
    assert sixteen in assembly(ty.dense(ty.tensor("x", (16, 256)), 512), (16, 256), "16bit")
    x = ty.dequantize_linear(ty.tensor("x", (16, 64), "uint8"), 0.5, 3)
    weight = ty.dequantize_linear(ty.constant(codes("int8", 64, 64)), 0.25)
    text = assembly(ty.dense(x, weight=weight, bias=False), (16, 64), "float32")
    assert eight in text
    assert "pmaddubsw" not in text


def test_long_activations_leave_a_widening_tile_its_registers():
    wide = ty.silu(ty.batch_norm(ty.conv(ty.conv(ty.image("x", 64), 64, 1), 256, 1)))
    y = ty.conv(ty.silu(ty.batch_norm(ty.conv(wide, 256, 3, padding=1, groups=256))), 64, 1)
    machine = describe({"kind": "llvm", **x86("icelake-server")}, threads=1, cache_bytes=2**20)
    program = lower(take_snapshot(ty.Graph(y))[0], {"x": (1, 64, 64, 64)}, machine, True)
    (step,) = (step for step in program.steps if step.code.schedule.description.startswith("widening"))
    blocks = re.split(r"\n\.LBB\w+:|\n\tj\w+", machine.listing(step.code, frozenset()))
    products = [block for block in blocks if block.count("vfmadd231ps") >= 16 and "vmaxps" not in block]
    assert products and not any(re.search(r"%zmm\d+, -?\d*\(%rsp\)", block) for block in products)


# The algorithm, input and output channels, the window's side, and the rest.
LAYERS = {
    "matmul": ("matmul", 41, 37, 1, {}),
    "direct": ("direct", 5, 19, 3, {"stride": 2, "padding": 1}),
    "winograd": ("winograd", 23, 19, 3, {"padding": 1}),
    "matmul in groups": ("matmul", 7, 11, 1, {"groups": 2}),
    "matmul in place": ("matmul", 32, 11, 1, {"stride": 2}),
    "matmul unfolded": ("matmul", 3, 6, 2, {"dilation": 3, "padding": 1}),
    "direct in groups": ("direct", 9, 6, 2, {"groups": 3, "padding": 1}),
    "narrow": ("narrow", 35, 2, 3, {"padding": 1}),
    "taps": ("taps", 19, 7, 3, {"dilation": 4, "padding": 4}),
    "winograd in groups": ("winograd", 7, 11, 3, {"groups": 2, "padding": 1}),
    "winograd skipping zeros": ("winograd", 16, 5, 5, {"stride": 2}),
    "winograd with odd phases": ("winograd", 17, 5, 5, {"stride": 2}),
}


@pytest.mark.parametrize("name", first_of(list(LAYERS), 3))
def test_convolution_in_16_bits(name, run):
    algorithm, depth, channels, side, layer = LAYERS[name]
    groups = layer.get("groups", 1)
    x, weight = normal(2, depth * groups, 9, 10), normal(channels * groups, depth, side, side)
    y = ty.conv(ty.image("x", depth * groups), weight=weight, bias=False, **layer)
    found, schedules = run(y, {"x": x}, "16bit", name == "matmul", algorithm=algorithm, scaled=1)
    assert relative_rms(found, F.conv2d(exact(x), exact(weight), **layer)) < 1.15 * BFLOAT16_ERROR
    if name == "matmul" or (algorithm == "winograd" and "Arm" not in run.name):
        assert "16" in schedules.partition(" in ")[2]


@pytest.mark.parametrize("rank", first_of([2, 3], 1))
def test_strided_windows_are_scaled_where_there_is_no_bfloat16(rank, run):
    x, weight = normal(2, 33, *(4, 19, 22)[-rank:]), normal(70, 33, *[3] * rank)
    y = ty.conv(ty.tensor("x", x.shape), weight=weight, bias=False, stride=2, padding=1)
    found, schedules = run(y, {"x": x}, "16bit", algorithm="matmul")
    wanted = (F.conv2d if rank == 2 else F.conv3d)(exact(x), exact(weight), stride=2, padding=1)
    assert relative_rms(found, wanted) < 1.15 * BFLOAT16_ERROR
    assert "16" in schedules.partition(" in ")[2] or run.name == "Arm with float16"


@pytest.mark.parametrize(("inputs", "zero"), [("uint8", 37), ("int8", -128)])
@pytest.mark.parametrize("name", first_of([name for name in LAYERS if "winograd" not in name], 2))
def test_convolution_of_codes_is_exact(name, inputs, zero, run):
    algorithm, depth, channels, side, layer = LAYERS[name]
    groups = layer.get("groups", 1)
    x, weight = codes(inputs, 2, depth * groups, 9, 10), codes("int8", channels * groups, depth, side, side)
    values = ty.dequantize_linear(ty.tensor("x", x.shape, inputs), 0.5, zero)
    y = ty.conv(values, weight=ty.dequantize_linear(ty.constant(weight), 0.25), bias=False, **layer)
    found, schedules = run(y, {"x": x}, algorithm=algorithm)
    np.testing.assert_array_equal(found, F.conv2d(exact(x) - zero, exact(weight), **layer) / 8)
    assert "in int" in schedules or ("Arm" in run.name and algorithm == "narrow")


def paired(*shape):
    """Weights whose pairs along the second axis have sums of at most ±128, and many just that."""
    weight = codes("int8", *shape).astype(int)
    first = weight[:, :-1:2]
    weight[:, 1::2] = (first + weight[:, 1::2]).clip(-128, 128) - first
    return weight.astype(np.int8)


@pytest.mark.parametrize("name", first_of([name for name in LAYERS if "winograd" not in name], 2))
def test_small_pairs_are_multiplied_as_bytes(name, run):
    algorithm, depth, channels, side, layer = LAYERS[name]
    groups = layer.get("groups", 1)
    x, weight = codes("uint8", 2, depth * groups, 9, 10), paired(channels * groups, depth, side, side)
    values = ty.dequantize_linear(ty.tensor("x", x.shape, "uint8"), 1.0, 37)
    y = ty.conv(values, weight=ty.dequantize_linear(ty.constant(weight), 1.0), bias=False, **layer)
    found, schedules = run(y, {"x": x}, "float32", algorithm=algorithm)
    np.testing.assert_array_equal(found, F.conv2d(exact(x) - 37, exact(weight), **layer))
    assert "in int8" in schedules or algorithm == "narrow"


def test_groups_of_four_are_multiplied_as_bytes(run):
    x, weight = codes("uint8", 2, 128, 9, 10), paired(128, 4, 3, 3)
    values = ty.dequantize_linear(ty.tensor("x", x.shape, "uint8"), 1.0, 37)
    stored = ty.dequantize_linear(ty.constant(weight), 1.0)
    y = ty.conv(values, weight=stored, bias=False, groups=32, padding=1)
    found, schedules = run(y, {"x": x}, "float32")
    np.testing.assert_array_equal(found, F.conv2d(exact(x) - 37, exact(weight), groups=32, padding=1))
    assert "in int8" in schedules


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("pair", [(127, 1), (127, 2), (-128, 0), (-65, -64)])
def test_one_large_pair_does_not_saturate(pair, is_swapped, run):
    """The pairs along the other axis are all small, and must not count."""
    x, weight = np.full((5, 40), 255, np.uint8), np.zeros((20, 40), np.int8)
    weight[19, 38:] = pair
    stored = ty.dequantize_linear(ty.constant(weight.T if is_swapped else weight), 1.0)
    values = ty.dequantize_linear(ty.tensor("x", x.shape, "uint8"), 1.0)
    y = ty.dense(values, weight=ty.transpose(stored, (1, 0)) if is_swapped else stored, bias=False)
    found, schedules = run(y, {"x": x}, "float32")
    np.testing.assert_array_equal(found, x.astype(int) @ weight.T)
    assert ("in int8" in schedules) == (abs(sum(pair)) <= 128 or "madd" not in SETS[run.name][2])


@pytest.mark.parametrize("seed", first_of(range(SEEDS), 2))
@pytest.mark.parametrize(
    ("algorithm", "rank"),
    first_of(
        [
            ("direct", 3),
            ("transposed", 2),
            ("taps", 2),
            ("direct", 1),
            ("transposed", 3),
            ("taps", 1),
            ("taps", 3),
        ],
        5,
    ),
)
def test_skipped_taps_leave_the_zero_point_out(algorithm, rank, seed, run):
    """Kernels skip taps in the padding and those of other phases, which then add no zero point."""
    is_transposed = algorithm == "transposed"
    random = np.random.default_rng([seed, rank, list(SETS).index(run.name)])

    def sizes(least, most):
        return tuple(random.integers(least, most + 1, rank).tolist())

    groups, depth, channels = random.integers(1, 3), random.integers(5, 20), random.integers(9, 40)
    layer = {
        "stride": sizes(1 + is_transposed, 3),
        "padding": sizes(1, 1),
        "dilation": sizes(1, 2),
        "groups": int(groups),
    }
    front = (groups * depth, channels) if is_transposed else (groups * channels, depth)
    x, shape = codes("uint8", 2, groups * depth, *sizes(5, 7)), (*front, *sizes(1 + (algorithm == "taps"), 3))
    weight = codes("int8", *shape) if seed % 2 else paired(*shape)
    if is_transposed and not seed % 2:
        weight = paired(front[1], front[0], *shape[2:]).swapaxes(0, 1)
    is_open = seed % 3 == 1
    declared = (None, x.shape[1], *[None] * rank) if is_open else x.shape
    values = ty.dequantize_linear(ty.tensor("x", declared, "uint8"), 1.0, 37)
    kind, name = (ty.conv_transpose, "conv_transpose") if is_transposed else (ty.conv, "conv")
    y = kind(values, weight=ty.dequantize_linear(ty.constant(weight), 1.0), bias=False, **layer)
    found, schedules = run(y, {"x": x}, "float32", is_open, algorithm=algorithm)
    np.testing.assert_array_equal(found, getattr(F, f"{name}{rank}d")(exact(x) - 37, exact(weight), **layer))
    assert " in int" in schedules


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_codes_are_transposed_in_registers(dtype, run):
    x = codes(dtype, 2, 37, 45)
    found, schedules = run(ty.transpose(ty.tensor("x", x.shape, dtype), (0, 2, 1)), {"x": x})
    np.testing.assert_array_equal(found, x.transpose(0, 2, 1))
    assert schedules == "transposition"


@pytest.mark.parametrize("precision", ["float32", "16bit", "codes"])
def test_slabs_of_a_deep_product_give_the_same_bits(precision, run):
    x, weight = codes("uint8", 21, 1103), paired(37, 1103)
    values = ty.dequantize_linear(ty.tensor("x", (None, 1103), "uint8"), 1.0, 37)
    stored = ty.dequantize_linear(ty.constant(weight), 1.0) if precision == "codes" else normal(37, 1103)
    y, precision = ty.dense(values, weight=stored, bias=False), precision.replace("codes", "float32")
    (cut, schedules), (whole, _) = (
        run(y, {"x": x}, precision, True, algorithm="matmul", slabs=count) for count in (4, 1)
    )
    assert "4 slabs" in schedules
    np.testing.assert_array_equal(cut, whole)
    wanted = (x - 37.0) @ (stored if isinstance(stored, np.ndarray) else weight).T
    assert relative_rms(cut, wanted) < (2 * BFLOAT16_ERROR if precision == "16bit" else 1e-6)


def test_weights_with_a_zero_point_are_exact(run):
    x, weight, zeros = codes("uint8", 11, 45), codes("uint8", 19, 45), codes("uint8", 19, 1)
    values = ty.dequantize_linear(ty.tensor("x", x.shape, "uint8"), 1.0, 255)
    y = ty.dense(values, weight=ty.dequantize_linear(ty.constant(weight), 1.0, zeros), bias=False)
    np.testing.assert_array_equal(run(y, {"x": x})[0], (x - 255.0) @ (weight - zeros.astype(float)).T)


def test_transposed_convolution(run):
    x, weight = normal(1, 14, 5, 7), normal(14, 5, 3, 3)
    y = ty.conv_transpose(ty.image("x", 14), weight=weight, bias=False, stride=2, groups=2)
    wanted = F.conv_transpose2d(exact(x), exact(weight), stride=2, groups=2)
    for algorithm in ("transposed", "winograd"):
        assert relative_rms(run(y, {"x": x}, "16bit", algorithm=algorithm, scaled=1)[0], wanted) < 2.7e-3


@pytest.mark.parametrize("is_open", [False, True])
def test_products_of_computed_matrices(is_open, run):
    a, b = codes("uint8", 2, 13, 37), codes("int8", 2, 21, 37)
    sizes = (2, None, None) if is_open else None
    x = ty.dequantize_linear(ty.tensor("a", sizes or a.shape, "uint8"), 1.0, 7)
    w = ty.dequantize_linear(ty.tensor("b", sizes or b.shape, "int8"), 1.0, -3)
    found, _ = run(x @ ty.transpose(w, (0, 2, 1)), {"a": a, "b": b}, generic=is_open)
    np.testing.assert_array_equal(found, (a - 7.0) @ (b + 3.0).transpose(0, 2, 1))


@pytest.mark.parametrize("is_open", [False, True])
def test_attention(is_open, run):
    given = {"q": normal(2, 13, 9) / 3, "k": normal(2, 35, 9), "v": normal(2, 35, 21)}
    q, k, v = (ty.tensor(h, (2, None if is_open else x.shape[1], x.shape[2])) for h, x in given.items())
    found, schedules = run(ty.softmax(q @ ty.transpose(k, (0, 2, 1)), -1) @ v, given, "16bit", is_open)
    wanted = F.scaled_dot_product_attention(*map(exact, given.values()), scale=1)
    assert schedules.startswith("attention")
    assert relative_rms(found, wanted) < 2 * BFLOAT16_ERROR


def test_no_input_overflows_and_no_row_harms_another(run):
    x, weight = normal(12, 300), normal(40, 300)
    x[0], x[1], x[2] = np.sign(weight[0]), weight[1], 0  # the largest sums that rows of their size can give
    x *= np.float32([1, 1, 1, 1e30, 1e-30, 1e18, 1e-15, 1, 1, 1, 1, 1])[:, None]
    x[7, 5], x[8, 6], x[9, 7] = np.nan, np.inf, -np.inf
    found, _ = run(ty.dense(ty.tensor("x", x.shape), weight=weight, bias=False), {"x": x}, "16bit", scaled=1)
    assert not found[2].any()
    assert not np.isfinite(found[7:10]).any()
    for row in (0, 1, 3, 4, 5, 6, 10, 11):
        assert relative_rms(found[row], x[row].astype(float) @ weight.T) < 1.5 * BFLOAT16_ERROR


@pytest.mark.parametrize(("side", "algorithm"), [(1, "matmul"), (3, "winograd")])
def test_channels_of_very_different_sizes_keep_their_bits(side, algorithm, run):
    sizes = np.float32(10) ** np.linspace(-6, 6, 32, dtype=np.float32)[:, None, None]
    x, weight = normal(1, 32, 8, 8) * sizes, normal(32, 32, side, side) / sizes * sizes[:, None]
    y = ty.conv(ty.image("x", 32), weight=weight, bias=False)
    found, _ = run(y, {"x": x}, "16bit", algorithm=algorithm, scaled=1)
    assert relative_rms(found / sizes, F.conv2d(exact(x), exact(weight)).numpy() / sizes) < 2.7e-3
