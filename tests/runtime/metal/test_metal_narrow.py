"""Sixteen bits and quantized weights on Metal."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close, relative_rms
from depth import first_of, thorough
from guarded import as_choices
from networks import noise

import tilery as ty
from tilery.schedules.tuning import records

EMULATED, BASIC = "metal-emulated", {"kind": "metal-emulated", "thread_warp_size": 1}
LAYERS = {
    "conv": ((1, 12, 6, 7), (18, 6, 3, 3), ty.conv, F.conv2d, {"groups": 2, "padding": 1}),
    "one row": ((1, 70), (9, 70), ty.dense, F.linear, {}),
    "dense": ((9, 200), (20, 200), ty.dense, F.linear, {}),
    "transposed": ((1, 8, 4, 5), (8, 12, 3, 3), ty.conv_transpose, F.conv_transpose2d, {"stride": 2}),
    "depthwise": ((1, 8, 6, 7), (8, 1, 3, 3), ty.conv, F.conv2d, {"groups": 8}),
}
"""The input's shape and the weight's, the filter and PyTorch's, and their options."""


def double(array):
    return torch.tensor(array).double()


def along_outputs(kind, values):
    """For each output channel of a layer's weight."""
    shape, axis = LAYERS[kind][1], int(kind == "transposed")
    return np.resize(values, shape[axis]).reshape([-1 if a == axis else 1 for a in range(len(shape))])


@pytest.mark.parametrize(
    ("kind", "target"),
    first_of([(kind, target) for target in (EMULATED, BASIC) for kind in [*LAYERS][:4]], 2),
)
def test_a_layer_in_halves_beats_bfloat16_far_outside_their_range(kind, target):
    shape, weight_shape, ours, theirs, options = LAYERS[kind]
    w = noise(*weight_shape, seed=1) * along_outputs(kind, np.float32([1, 1e9, 1e-12]))
    y = ours(ty.tensor("x", shape), weight=w, bias=False, name="y", **options)
    session = ty.compile(ty.Graph(y), target=target, precision="16bit")
    assert any("weights in halves" in step.schedule for step in session.kernels)
    for size in (1, 1e12, 1e-12):
        x = noise(*shape) * np.float32(size)
        found, wanted = session.run(x)["y"], theirs(double(x), double(w), **options).numpy()
        errors = [relative_rms(found[:, first::3], wanted[:, first::3]) for first in range(3)]
        assert 1e-5 < min(errors) <= max(errors) < 1e-3


@thorough
def test_winograd_takes_halves(monkeypatch):
    monkeypatch.setattr(records, "chooser", lambda _: as_choices(lambda _: (("algorithm", "winograd"),)))
    x, w = noise(1, 12, 7, 10), noise(20, 12, 3, 3, seed=1) * 1e6
    graph = ty.Graph(ty.conv(ty.image("x", 12), weight=w, bias=False, name="y"))
    session = ty.compile(graph, x.shape, target=EMULATED, precision="16bit")
    assert any(s.schedule.startswith("winograd") and "halves" in s.schedule for s in session.kernels)
    assert relative_rms(session.run(x)["y"], F.conv2d(double(x), double(w)).numpy()) < 1e-3


def network():
    hidden = ty.relu(ty.conv(ty.image("x", 4), 64, 3, padding=1, name="first"), name="hidden")
    return ty.Graph(ty.conv(hidden, 4, 3, padding=1, name="y"))


def test_a_network_takes_half_the_bytes_and_exports(tmp_path):
    x = noise(1, 4, 6, 6) * 1e6
    full, half = (ty.compile(network(), x.shape, target=EMULATED, precision=p) for p in ("float32", "16bit"))
    found = half.run(x)["y"]
    assert relative_rms(found, full.run(x)["y"]) < 3e-3
    assert "simdgroup_half8x8" in half.kernels[0].metal_source
    sizes = []
    for session in (full, half):
        session.export(tmp_path / "m.metal")
        weights = json.loads((tmp_path / "m.json").read_text())["weight_bytes"]
        sizes.append([weights, *(buffer.size for buffer in session.plan.buffers if buffer.name == "hidden")])
    assert (np.divide(*sizes) > 1.7).all()
    np.testing.assert_array_equal(ty.load(tmp_path / "m.metal", target=EMULATED).run(x)["y"], found)


@thorough
def test_open_sizes_reloads_and_what_is_not_finite():
    options = {"shapes": (1, 4, 5, 5), "max_shapes": (2, 4, 12, 12)}
    half, plain = ty.compile(network(), target=EMULATED, precision="16bit", **options), ty.compile(network())
    x = noise(2, 4, 7, 9)
    for session in (half, plain):
        session.reload({"first.weight": noise(64, 4, 3, 3) * 1e7})
    assert relative_rms(half.run(x)["y"], plain.run(x)["y"]) < 3e-3
    x[0, 0, 0, 0] = np.nan
    weight = noise(4, 64, 3, 3)
    weight[1, 0, 1, 1] = np.inf
    for session in (half, plain):
        session.reload({"y.weight": weight})
    wanted = np.ones((2, 4, 7, 9), bool)
    wanted[:, 1] = wanted[0, :, :3, :3] = False
    np.testing.assert_array_equal(np.isfinite(half.run(x)["y"]), wanted)


def quantized(kind, dtype, zero, weight_only=False):
    """The session, its input, and the exact result."""
    shape, weight_shape, ours, theirs, options = LAYERS[kind]
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    x, w = random.integers(0, 256, shape, np.uint8), random.integers(limits.min, limits.max + 1, weight_shape)
    w.flat[:2] = limits.min, limits.max
    scale = along_outputs(kind, np.float32([0.5, 0.25, 2]))
    weight = ty.dequantize_linear(ty.constant(w.astype(dtype)), scale, np.asarray(zero, dtype))
    values = ty.dequantize_linear(ty.tensor("x", shape, "uint8"), 0.125, 100)
    values = (ty.cast(ty.tensor("x", shape, "uint8"), "float32") - 100) / 8 if weight_only else values
    session = ty.compile(
        ty.Graph(ours(values, weight=weight, bias=False, name="y", **options)), target=EMULATED
    )
    return session, x, theirs((double(x) - 100) / 8, double((w - zero) * scale), **options)


@pytest.mark.parametrize(
    ("kind", "dtype"), first_of([(kind, dtype) for dtype in ("uint8", "int8") for kind in LAYERS], 2)
)
def test_quantized_weights_stay_bytes(kind, dtype, tmp_path):
    session, x, wanted = quantized(kind, dtype, along_outputs(kind, [0, 255, 77]) if dtype == "uint8" else 0)
    assert any("weights in bytes" in step.schedule for step in session.kernels)
    assert_close(session.run(x)["y"], wanted, 1e-6)
    session.export(tmp_path / "m.metal")
    assert (tmp_path / "m.weights").stat().st_size < 1.2 * np.prod(LAYERS[kind][1]) + 2048
    assert_close(ty.load(tmp_path / "m.metal", target=EMULATED).run(x)["y"], wanted, 1e-6)


@pytest.mark.parametrize("kind", first_of(LAYERS, 1))
def test_so_do_those_of_a_layer_whose_input_is_floats(kind):
    session, x, wanted = quantized(kind, "uint8", along_outputs(kind, [0, 255, 77]), weight_only=True)
    assert any("weights in bytes" in step.schedule for step in session.kernels)
    assert_close(session.run(x)["y"], wanted, 1e-6)
    assert all(step.assembly for step in session.kernels)


def test_zero_points_that_vary_along_the_sum_do_not_fit_a_byte():
    session, x, wanted = quantized("one row", "uint8", np.resize([255, 0], 70))
    assert not any("bytes" in step.schedule for step in session.kernels)
    assert_close(session.run(x)["y"], wanted, 1e-6)
