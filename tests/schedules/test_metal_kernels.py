"""The GPU schedules in the emulator, which runs every dispatch in both thread orders."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from convolutions import draw_case, draw_layer, random_knobs
from depth import first_of, one_in, thorough
from guarded import as_choices
from networks import noise, too_many_buffers

import tilery as ty
from tilery import zoo
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.metal import device as devices
from tilery.runtime.metal.emulation import EmulatedDriver
from tilery.schedules.gpu import metal
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.lowering import lower
from tilery.schedules.tuning import records

EMULATED = "metal-emulated"


@pytest.fixture
def any_knobs(monkeypatch):
    def install(random, **settled):
        monkeypatch.setattr(records, "chooser", lambda _: as_choices(random_knobs(METAL, random, **settled)))

    return install


def emulated(graph, inputs, generic=False):
    """With no workspaces, so that each buffer is also an allocation of its own."""
    session = ty.compile(graph, target=EMULATED, workspaces=ty.WorkspaceManager.no_workspaces())
    if generic:
        axes = session._engine.sizing
        session._engine.sizing = dataclasses.replace(axes, frozen=dict(axes.declared))
    return session.run(inputs), [step.schedule for step in session.kernels]


@pytest.mark.parametrize("seed", first_of(range(6), 3))
@pytest.mark.parametrize("kind", ["direct", "matmul", "depthwise", "transposed", "generic"])
def test_convolutions_match_float64(kind, seed, any_knobs):
    random = np.random.default_rng([seed, len(kind)])
    algorithm = kind if kind in ("depthwise", "generic") else "tiled"
    any_knobs(random, algorithm=algorithm)
    result, inputs, wanted = draw_case(kind, random)
    outputs, schedules = emulated(ty.Graph(result), inputs, generic=seed % 3 == 2)
    assert any(text.startswith(algorithm.replace("tiled", "SIMD")) for text in schedules)
    assert_close(outputs[result.handle], wanted)


@pytest.mark.parametrize("seed", first_of(range(4), 2))
@pytest.mark.parametrize("kind", ["direct", "depthwise", "transposed"])
@one_in(3)
def test_convolution_gradients_match_the_cpus(kind, seed, any_knobs):
    random = np.random.default_rng([seed, 7])
    layer, depth, channels = draw_layer(kind, random)
    y = (ty.conv_transpose if kind == "transposed" else ty.conv)(ty.image("x", depth), channels, **layer)
    graph = ty.training_graph(ty.reduce_sum(y * y))
    graph["x.grad"].export = graph["x.grad"].synchronize = True
    inputs = {"x": noise(2, depth, 13, 16)}
    wanted = ty.compile(graph).run(inputs)
    any_knobs(random)
    for handle, array in emulated(graph, inputs, generic=seed == 3)[0].items():
        assert_close(array, wanted[handle], 1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_reductions_of_any_shape_match_float64(seed, any_knobs):
    random = np.random.default_rng(seed)
    shape = [int(n) for n in random.permutation([1 + seed % 2, 3, 20, 300])]
    x, values = ty.tensor("x", [None] * 4), noise(*shape)
    all_axes = [(0,), (3,), (1, 2), (0, 2, 3), (0, 1, 2, 3)]
    graph = ty.Graph(
        *(f(x, axes) for axes in all_axes for f in (ty.reduce_mean, ty.reduce_max)), ty.argmax(x, 3)
    )
    any_knobs(random)
    *found, places = emulated(graph, {"x": values}, generic=seed >= 6)[0].values()
    for got, (axes, f) in zip(found, [(a, f) for a in all_axes for f in (np.mean, np.max)], strict=True):
        np.testing.assert_allclose(got, f(values.astype(np.float64), axes), atol=1e-6)
    np.testing.assert_array_equal(places, values.argmax(3))


def test_products_of_computed_matrices_and_convolutions_of_other_ranks():
    a, b, line, volume = noise(2, 3, 37, 19), noise(3, 19, 28), noise(2, 8, 50), noise(1, 4, 6, 7, 8)
    inputs = {"a": a, "b": b, "line": line, "volume": volume}
    x = {name: ty.tensor(name, array.shape) for name, array in inputs.items()}
    w1, w3 = noise(12, 8, 3), noise(8, 4, 2, 3, 3)
    convolved = ty.conv(x["line"], weight=w1, bias=False), ty.conv(x["volume"], weight=w3, bias=False)
    outputs, schedules = emulated(ty.Graph(x["a"] @ x["b"], ty.gram_matrix(x["a"] + 1), *convolved), inputs)
    t = {name: torch.tensor(array).double() for name, array in (inputs | {"w1": w1, "w3": w3}).items()}
    rows = (t["a"] + 1).flatten(2)
    wanted = t["a"] @ t["b"], rows @ rows.mT, F.conv1d(t["line"], t["w1"]), F.conv3d(t["volume"], t["w3"])
    for got, value in zip(outputs.values(), wanted, strict=True):
        assert_close(got, value)
    assert sum(text.startswith("SIMD") for text in schedules) >= 3


def test_integers_and_constants_keep_every_bit():
    n, x = ty.tensor("n", (6,), "int64"), ty.tensor("x", (1,))
    values = np.array([-(2**40) - 3, -7, 0, 5, 2**31, 2**45 + 1])
    small = ty.cast(n, "int32")
    graph = ty.Graph(
        n * 1001 % 97, ty.cast(small, "int64") * 2**20, ty.maximum(n, -(2**62)), ty.clip(x, 16777217 / 3)
    )
    found = list(emulated(graph, {"n": values, "x": np.zeros(1)})[0].values())
    wanted = (
        values * 1001 % 97,
        values.astype(np.int32).astype(np.int64) * 2**20,
        values,
        np.float32([16777217 / 3]),
    )
    np.testing.assert_equal(found, list(wanted))


@pytest.mark.parametrize("name", first_of(zoo.NETWORKS, 1))
@thorough
def test_the_zoo_matches_the_cpu(name):
    graph, x = zoo.NETWORKS[name].build(), noise(1, 3, 64, 64)
    assert_close(ty.compile(graph, target=EMULATED).run(x)["y"], ty.compile(graph).run(x)["y"], 1e-4)


@thorough
def test_a_training_step_of_the_style_network_matches_the_cpu():
    graph = ty.training_graph(ty.loss(zoo.style()["y"], "mse", labels="t", name="loss"), ty.SGD(1e-3))
    gpu, cpu, batch = ty.compile(graph, target=EMULATED), ty.compile(graph), {"x": noise(1, 3, 64, 64)}
    batch["t"] = batch["x"][..., ::-1]
    assert_close(gpu.run(batch)["loss"], cpu.run(batch)["loss"], 1e-4)
    for name, array in cpu.parameters.items():
        scale = max(np.abs(array).max(), 1e-3)  # a bias before a norm holds only rounding errors
        np.testing.assert_allclose(gpu.parameters[name], array, rtol=0, atol=1e-4 * scale, equal_nan=False)


@thorough
def test_resnet18_takes_few_dispatches_and_reuses_what_it_loads(monkeypatch):
    driver = EmulatedDriver()
    device = devices.Device(lambda method, *arguments: getattr(driver, method)(*arguments), emulated=True)
    monkeypatch.setattr(devices, "local_device", lambda _: device)
    session = ty.compile(zoo.resnet18(), target=EMULATED)
    session.run(noise(1, 3, 224, 224))
    execution = session._engine.execution
    assert len(execution.queue.dispatches) <= 45
    ratios = []
    for step, phases in execution.planned.library.phases.items():
        anchor = step.definition.anchor
        if anchor.op.kind == "conv" and anchor.op.window.kernel == (3, 3):
            multiply_adds = anchor.op.flops(anchor.shape, *map(step.definition.shape_at, anchor.sources)) / 2
            ratios.append(multiply_adds / sum(driver.bytes_read[phase["name"]] / 4 for phase in phases))
    assert len(ratios) == 16 and min(ratios) >= 16


def source_of(node, shapes):
    steps = lower(take_snapshot(ty.Graph(node))[0], shapes, METAL, fused=True).steps
    return "".join(phase["text"] for phase in metal.translate(steps[-1].code, frozenset(), METAL))


def test_kernels_use_the_gpus_own_instructions_and_narrow_indices():
    x, shapes = ty.image("x", 32), {"x": (1, 32, 16, 16)}
    convolution = source_of(ty.conv(x, 32, 3, padding=1), shapes)
    for wanted in (
        "simdgroup_multiply_accumulate",
        "simdgroup_float8x8",
        "(device float4*)",
        "threadgroup float",
    ):
        assert wanted in convolution
    assert "long" not in convolution
    assert "(device float4*)" in source_of(ty.conv(x, 32, 3, groups=32), shapes)
    for node in (ty.instance_norm(x).filter.state, ty.softmax(x, 3), ty.global_avg_pool(x)):
        assert "simd_shuffle_xor" in source_of(node, shapes)


@pytest.mark.parametrize(
    ("body", "threads", "message"),
    [
        ("y[0] = log1p(x[0]);", 32, "calls log1p"),
        ("double d = 1;", 32, "the type double"),
        ("threadgroup float tile[8193];", 32, "32772 bytes of threadgroup memory"),
        ("", 2048, "2048 threads"),
    ],
)
def test_the_gate(body, threads, message):
    with pytest.raises(ty.UnsupportedError, match=message):
        metal.check(f"kernel void k(\n) {{\n  {body}\n}}", threads, METAL)


def test_empty_tensors():
    x = ty.tensor("x", (None, 3))
    outputs, _ = emulated(ty.Graph(x + 1, ty.reduce_sum(x, 0), ty.dense(x, 2)), {"x": np.zeros((0, 3))})
    assert [array.tolist() for array in outputs.values()] == [[], [0, 0, 0], []]


def test_a_kernel_with_too_many_buffers_is_refused_by_name():
    with pytest.raises(ty.UnsupportedError, match=r"step .* would take \d+ buffers, and Metal allows 31"):
        ty.compile(too_many_buffers(), target=EMULATED)


def test_a_long_concatenation_needs_few_buffers():
    x = ty.image("x", 2)
    outputs, _ = emulated(ty.Graph(ty.concat([x * n for n in range(40)], name="y")), {"x": noise(1, 2, 3, 3)})
    assert_close(outputs["y"], np.concatenate([noise(1, 2, 3, 3) * n for n in range(40)], 1))
