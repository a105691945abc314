"""Every convolution schedule against float64 PyTorch, over odd sizes and with guard bands."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from c_programs import QEMU_ARM, needs_arm
from comparing import assert_close
from convolutions import VECTOR_UNITS, draw_case, draw_layer, random_knobs, random_machine
from depth import first_of, one_in
from guarded import run_guarded

import tilery as ty
from tilery.dsl.snapshot import take_snapshot
from tilery.dsl.symbolic.dims import Dim
from tilery.dsl.training.gradients import passed_back
from tilery.runtime.cpu.library import write_objects
from tilery.schedules import rules
from tilery.schedules.cpu.entry import symbol_for
from tilery.schedules.cpu.machine import describe, host
from tilery.schedules.lowering import lower

TOLERANCE = 2e-5


RULES = {
    "direct": "direct",
    "matmul": "matrix product",
    "unfolded": "matrix product",
    "depthwise": "depthwise",
    "narrow": "narrow",
    "transposed": "transposed",
    "winograd2": "Winograd F(2,3)",
    "winograd4": "Winograd F(4,3)",
    "winograd6": "Winograd F(6,3)",
    "generic": "generic",
    "polyphase": "Winograd",
    "polyphase dilated": "Winograd",
    "polyphase transposed": "Winograd",
}


@pytest.mark.parametrize("seed", first_of(range(12), len(VECTOR_UNITS)))
@pytest.mark.parametrize("kind", RULES)
@one_in(2)
def test_schedule_matches_float64(kind, seed):
    random = np.random.default_rng([seed, list(RULES).index(kind)])
    machine = random_machine(seed, random)
    result, inputs, wanted = draw_case(kind, random)
    settled = {"algorithm": "winograd" if "polyphase" in kind else kind.replace("unfolded", "matmul")}
    if "winograd" in kind:
        settled = {"algorithm": "winograd", "form": "3 taps", "side": int(kind[-1]) + 2}
    tuned = random_knobs(machine, random, **settled)
    outputs, schedules = run_guarded(ty.Graph(result), inputs, machine, generic=seed % 3 == 2, tuned=tuned)
    assert any(schedule.startswith(RULES[kind]) for schedule in schedules)
    assert_close(outputs[result.handle], wanted, TOLERANCE)


@pytest.mark.parametrize("rank", [2, 3])
def test_slabs_of_deep_weights_give_the_same_bits(rank):
    values = np.random.default_rng(0).standard_normal((2, 38, 4, 5, 9)[: 2 + rank]).astype(np.float32)
    graph = ty.Graph(ty.relu(ty.conv(ty.tensor("x", values.shape), 70, 3, padding=1, groups=2), name="y"))
    machine, results = dataclasses.replace(host(2), cache_bytes=4096), {}
    for knobs in ((), (("slabs", 1),)):
        choice = (("algorithm", "direct"), *knobs)
        outputs, schedules = run_guarded(graph, {"x": values}, machine, tuned=lambda _, own=choice: own)
        results[any(f"{3 ** (rank - 1)} slabs" in schedule for schedule in schedules)] = outputs["y"]
    np.testing.assert_array_equal(results[True], results[False])


@pytest.mark.parametrize(
    ("mode", "scale", "side", "depth", "channels"),
    [
        ("reflect", (2, 2), 8, 16, 19),
        ("replicate", (2, 1), 6, 19, 3),
        ("circular", (2, 2), 4, 5, 8),
        ("constant", (3, 2), 8, 16, 8),
        (None, (2, 2), 6, 32, 2),
    ],
)
def test_upsampling_becomes_sub_pixel_taps(mode, scale, side, depth, channels):
    values = np.random.default_rng(0).standard_normal((2, depth, 19, 7 + side)).astype(np.float32)
    h = ty.upsample(ty.image("x", depth), scale)
    wanted = F.interpolate(torch.tensor(values).double(), scale_factor=scale)
    if mode:
        h, wanted = ty.pad(h, (1,) * 4, mode), F.pad(wanted, (1,) * 4, mode)
    h = ty.conv(h, channels, 3, padding=0 if mode else 1, bias=False)
    weight = torch.tensor(h.filter.parameters["weight"].value).double()
    wanted = F.conv2d(wanted, weight, padding=0 if mode else 1)
    form = ", ".join(dict.fromkeys("sub-pixel" if factor == 2 else "3 taps" for factor in scale))
    choice = (("algorithm", "winograd"), ("form", form), ("side", side))
    outputs, (schedule,) = run_guarded(
        ty.Graph(h), {"x": values}, host(2), generic=side == 6, tuned=lambda _: choice
    )
    assert f"on 1→{2 ** scale.count(2)} phases" in schedule
    assert_close(outputs[h.handle], wanted.numpy(), TOLERANCE)


@pytest.mark.parametrize("size", [(1, 1, 1), (1, 2, 3), (3, 5, 1), (0, 4, 4)])
def test_generic_kernels_take_maps_narrower_than_a_tile(size):
    random = np.random.default_rng(0)
    values = random.standard_normal((size[0], 16, *size[1:])).astype(np.float32)
    h, wanted = ty.image("x", 16), torch.tensor(values).double()
    for channels, kernel, groups in [
        (32, 3, 1),
        (32, 3, 32),
        (32, 3, 32),
        (16, 1, 1),
        (16, 1, 1),
        (16, 5, 1),
        (16, 5, 2),
        (16, 5, 8),
        (3, 1, 1),
        (16, 3, 1),
        (2, 3, 1),
    ]:
        h = ty.conv(h, channels, kernel, padding=kernel // 2, groups=groups, bias=False)
        wanted = F.conv2d(
            wanted, torch.tensor(h.filter.parameters["weight"].value).double(), None, 1, "same", 1, groups
        )
    outputs, schedules = run_guarded(ty.Graph(h), {"x": values}, host(2), generic=True)
    assert {"Winograd", "depthwise,", "matrix", "direct,", "narrow,"} <= {
        text.split()[0] for text in schedules
    }
    assert any(text.startswith("depthwise and 1×1") for text in schedules)
    np.testing.assert_allclose(outputs[h.handle], wanted.numpy(), atol=2e-6)


@pytest.mark.parametrize(
    ("left", "right"), [((2, 3, 37, 19), (3, 19, 29)), ((1, 5), (4, 5, 1)), ((130, 70), (2, 70, 64))]
)
def test_batched_product(left, right):
    random = np.random.default_rng(0)
    inputs = {h: random.standard_normal(shape).astype(np.float32) for h, shape in (("a", left), ("b", right))}
    y = ty.relu(ty.matmul(ty.tensor("a", left), ty.tensor("b", right)))
    outputs, (schedule,) = run_guarded(ty.Graph(y), inputs, dataclasses.replace(host(2), cache_bytes=32768))
    assert schedule.startswith("batched")
    assert_close(outputs[y.handle], np.maximum(inputs["a"].astype(np.float64) @ inputs["b"], 0), TOLERANCE)


@pytest.mark.parametrize("seed", first_of(range(6), 3))
@pytest.mark.parametrize("kind", ["direct", "winograd4", "matmul", "depthwise", "transposed"])
@one_in(2)
def test_convolution_gradients_match_float64(kind, seed):
    random = np.random.default_rng([seed, len(kind)])
    layer, depth, channels = draw_layer(kind, random)
    shape = (int(random.integers(1, 4)), depth, *(int(n) for n in random.choice([13, 16, 23], 2)))
    inputs = {"x": random.standard_normal(shape).astype(np.float32)}
    convolve = ty.conv_transpose if kind == "transposed" else ty.conv
    forward = convolve(ty.image("x", depth), channels, **layer).filter

    leaves = [
        torch.tensor(a).double().requires_grad_()
        for a in (inputs["x"], *(p.value for p in forward.sources[1:]))
    ]
    (top, bottom), (left, right) = layer.pop("padding")
    del layer["kernel"]
    if kind == "transposed":
        y = F.pad(F.conv_transpose2d(*leaves, **layer), (-left, -right, -top, -bottom))
    else:
        y = F.conv2d(F.pad(leaves[0], (left, right, top, bottom)), *leaves[1:], **layer)
    inputs["incoming"] = random.standard_normal(y.shape).astype(np.float32)
    y.backward(torch.tensor(inputs["incoming"]).double())

    lanes, registers = VECTOR_UNITS[seed % len(VECTOR_UNITS)]
    cache_bytes = int(random.choice([4096, 2**19]))
    machine = dataclasses.replace(
        host(1 + seed % 3), lanes=lanes, registers=registers, cache_bytes=cache_bytes
    )
    incoming = ty.image("incoming", channels)
    graph = ty.Graph(*(passed_back(forward, source, incoming) for source in range(3)))
    outputs, schedules = run_guarded(
        graph, inputs, machine, generic=seed == 5, tuned=random_knobs(machine, random)
    )
    assert any(text.startswith(("weight gradient", "depthwise weight gradient")) for text in schedules)
    for result, leaf in zip(graph.results, leaves, strict=True):
        assert_close(outputs[result.handle], leaf.grad.numpy(), TOLERANCE)


@pytest.mark.parametrize(("lanes", "registers"), VECTOR_UNITS[:3])
def test_softmax_along_rows_matches_float64(lanes, registers):
    machine = dataclasses.replace(host(2), lanes=lanes, registers=registers)
    values = np.random.default_rng(lanes).standard_normal((3, 41, 101)).astype(np.float32) * 3 + 200
    values[0, 0, ::2], values[0, 1], values[0, 2, 7], values[0, 3, 100] = -np.inf, -np.inf, np.inf, np.nan
    x = ty.tensor("x", (None, None, 101))
    rounded = ty.softmax(x, -1)
    rounded.format = "unorm8"
    graph = ty.Graph(ty.softmax(x, -1, name="plain"), ty.linear(rounded, 255, name="codes"))
    outputs, schedules = run_guarded(graph, {"x": values}, machine, generic=lanes == 4)
    wanted = torch.tensor(values).double().softmax(-1).numpy()
    assert schedules == ["softmax"] * 2
    np.testing.assert_allclose(outputs["plain"], wanted, rtol=2e-6, atol=1e-30)
    np.testing.assert_allclose(outputs["codes"], np.rint(np.nan_to_num(wanted) * 255), atol=1e-4)


@pytest.mark.parametrize(("lanes", "registers"), VECTOR_UNITS[:3])
def test_log_softmax_along_rows_keeps_small_results(lanes, registers):
    machine = dataclasses.replace(host(2), lanes=lanes, registers=registers)
    values = np.random.default_rng(lanes).standard_normal((9, 101)).astype(np.float32) * 3
    values[0, ::2], values[1], values[2, 7], values[3, 100] = -np.inf, -np.inf, np.inf, np.nan
    values[4, 5], values[5, 3:6], values[6] = 32, 30, 1  # one clear winner, three, and nothing but ties
    graph = ty.Graph(ty.log_softmax(ty.tensor("x", (None, 101)), -1, name="y"))
    outputs, schedules = run_guarded(graph, {"x": values}, machine, generic=lanes == 4)
    assert schedules == ["softmax"]
    np.testing.assert_allclose(outputs["y"], torch.tensor(values).double().log_softmax(-1), rtol=1e-4)


@pytest.mark.parametrize("is_open", [False, True])
def test_gathers_and_broadcasts_run_over_whole_planes(is_open):
    random = np.random.default_rng(0)
    values, shifts = (random.standard_normal(shape, np.float32) for shape in [(2, 5, 7, 3), (2, 5, 1, 1)])
    x, shift = ty.tensor("x", (2, 5, None, None)), ty.tensor("shift", shifts.shape)
    picks = np.array([[2, 0], [-1, 1]])
    gathered = [ty.gather(x * shift, picks[:, 1:] if axis == 0 else picks, axis) for axis in range(4)]
    graph = ty.Graph(*(ty.identity(node, name=f"y{n}") for n, node in enumerate([*gathered, x + shift])))
    outputs, _ = run_guarded(graph, {"x": values, "shift": shifts}, host(2), generic=is_open)
    wanted = [np.take(values * shifts, picks[:, 1:] if axis == 0 else picks, axis) for axis in range(4)]
    for number, array in enumerate([*wanted, values + shifts]):
        np.testing.assert_array_equal(outputs[f"y{number}"], array)


def one_of_each():
    random = np.random.default_rng(7)
    kinds = ["direct", "matmul", "depthwise", "narrow", "transposed"]
    cases = [draw_case(kind, random, kind) for kind in kinds]
    values = random.standard_normal((1, 19, 21, 22)).astype(np.float32)
    h = ty.conv(ty.image("x", 19), 35, 3, padding=1, bias=False)
    wanted = F.conv2d(
        torch.tensor(values).double(), torch.tensor(h.filter.parameters["weight"].value).double(), padding=1
    )
    cases.append((ty.tanh(ty.instance_norm(h)), {"x": values}, torch.tanh(F.instance_norm(wanted)).numpy()))
    inputs = {handle: array for _, given, _ in cases for handle, array in given.items()}
    return ty.Graph(*(case[0] for case in cases)), inputs, [case[2] for case in cases]


@needs_arm
def test_neon_kernels_under_qemu():
    machine = describe({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"}, threads=2)
    assert (machine.lanes, machine.registers) == (4, 32)
    graph, inputs, wanted = one_of_each()
    outputs, schedules = run_guarded(
        graph, inputs, machine, emulator=QEMU_ARM, tuned=lambda _: (("side", 6),)
    )
    assert any(text.startswith("Winograd") for text in schedules)
    for result, value in zip(graph.results, wanted, strict=True):
        assert_close(outputs[result.handle], value, TOLERANCE)


@needs_arm
@pytest.mark.parametrize("kind", ["winograd6", "polyphase", "polyphase transposed"])
def test_neon_kernels_of_the_largest_winograd_cells(kind):
    machine = describe({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"})
    result, inputs, wanted = draw_case(kind, np.random.default_rng(1))
    choice = (("algorithm", "winograd"), ("side", 8))
    outputs, schedules = run_guarded(
        ty.Graph(result), inputs, machine, emulator=QEMU_ARM, tuned=lambda _: choice
    )
    assert any(text.startswith("Winograd") for text in schedules)
    assert_close(outputs[result.handle], wanted, TOLERANCE)


def test_avx512_kernels_build(tmp_path):
    machine = describe({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"})
    assert (machine.lanes, machine.registers) == (16, 32)
    graph, inputs, _ = one_of_each()
    program = lower(take_snapshot(graph)[0], {h: a.shape for h, a in inputs.items()}, machine, fused=True)
    sources = {symbol_for(step.code.function, machine): step.code for step in program.steps}
    for name in write_objects(sources, machine, tmp_path, lambda: None):
        assert (tmp_path / name).read_bytes().startswith(b"\x7fELF")


def test_a_widely_dilated_layer_needs_little_scratch():
    graph = ty.Graph(ty.conv(ty.image("x", 256), 32, 3, padding=36, dilation=36))
    (step,) = lower(take_snapshot(graph)[0], {"x": (1, 256, 40, 40)}, host(), fused=False).steps
    assert step.code.worker_scratch < 2**20


def test_rules_say_why_they_decline():
    graph = ty.Graph(ty.conv(ty.image("x", 16), 128, 3, stride=2, groups=8))
    step = lower(take_snapshot(graph)[0], {"x": (1, 16, 9, 9)}, host(), fused=False).steps[0]
    schedule, declined = rules.choose_schedule(step.definition, host())
    assert schedule.description.startswith("direct")
    assert "groups" in declined["winograd"]


@pytest.mark.parametrize(
    ("depth", "side", "stride", "groups", "wanted"),
    [(128, 56, 1, 2, "Winograd F(6,3)"), (512, 28, 1, 1, "Winograd F(4,3)"), (512, 14, 2, 1, "direct")],
)
def test_default_rules_weigh_groups_and_the_rereading_of_weights(depth, side, stride, groups, wanted):
    graph = ty.Graph(ty.conv(ty.image("x", depth), depth, 3, stride, 1, groups=groups))
    machine = describe({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"})
    program = lower(take_snapshot(graph)[0], {"x": (1, depth, side, side)}, machine, fused=True)
    assert any(step.code.schedule.description.startswith(wanted) for step in program.steps)


@pytest.mark.parametrize(("channels", "size", "wanted"), [(512, 7, "direct"), (256, 8, "Winograd F(2,3)")])
def test_an_open_batch_takes_large_winograd_weights_only_if_one_image_repays_them(channels, size, wanted):
    snapshot = take_snapshot(ty.Graph(ty.conv(ty.image("x", channels), channels, 3, padding=1)))[0]
    machine = describe({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "icelake-server"}, 1, 2**20)
    shape = (Dim.of(snapshot.inputs["x"][0]), channels, size, size)
    steps = lower(snapshot, {"x": shape}, machine, True).steps
    assert any(step.code.schedule.description.startswith(wanted) for step in steps)
