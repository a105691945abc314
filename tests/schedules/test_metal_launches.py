"""The schedules that spread small layers, norms and attention over a GPU."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from depth import first_of, thorough
from guarded import as_choices
from networks import noise

import tilery as ty
from tilery import zoo
from tilery.dsl.snapshot import take_snapshot
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.lowering import lower
from tilery.schedules.tuning import records

EMULATED, BASIC = "metal-emulated", {"kind": "metal-emulated", "thread_warp_size": 1}


def run(nodes, inputs, target=EMULATED, open_sizes=False):
    session = ty.compile(ty.Graph(*nodes), target=target, workspaces=ty.WorkspaceManager.no_workspaces())
    if open_sizes:
        axes = session._engine.sizing
        session._engine.sizing = dataclasses.replace(axes, frozen=dict(axes.declared))
    return list(session.run(inputs).values()), [step.schedule for step in session.kernels]


def launches(graph, shape, gpu=METAL):
    steps = lower(take_snapshot(graph)[0], {"x": shape}, gpu, fused=True).steps
    return [launch for step in steps for launch in step.code.launches]


def double(array):
    return torch.tensor(array).double()


@pytest.mark.parametrize("name", first_of(zoo.NETWORKS, 1))
def test_the_zoo_fills_a_gpu(name):
    found = launches(zoo.NETWORKS[name].build(), zoo.NETWORKS[name].shape)
    assert np.mean([groups >= 64 and threads >= 64 for groups, threads in found]) >= 0.85


def test_a_larger_gpu_gets_more_threadgroups():
    graph = ty.Graph(ty.conv(ty.image("x", 256), 256, 3, padding=1))
    for cores in (8, 32):
        found = launches(graph, (1, 256, 14, 14), dataclasses.replace(METAL, cores=cores))
        assert 8 * cores <= min(groups for groups, _ in found) < 32 * cores


def test_a_split_depth_gives_the_same_bits_in_every_run():
    x, w = noise(1, 256, 5, 5), noise(36, 256, 3, 3, seed=1)
    y = ty.relu(ty.conv(ty.image("x", 256), weight=w, padding=1, bias=False))
    (first,), schedules = run([y], x)
    assert any("splits" in text for text in schedules)
    assert_close(first, F.conv2d(double(x), double(w), padding=1).relu())
    np.testing.assert_array_equal(run([y], x)[0][0], first)


@pytest.mark.parametrize(
    ("shape", "open_sizes"), first_of([((5, 300), False), ((2, 7, 13), True), ((70, 3), False)], 2)
)
def test_a_norm_or_a_softmax_of_rows_is_one_dispatch(shape, open_sizes):
    values, gamma = noise(*shape) + 3, noise(shape[-1], seed=1)
    x = ty.tensor("x", [None] * (len(shape) - 1) + [shape[-1]])
    nodes = ty.layer_norm(x, gamma, False), ty.softmax(x, -1), ty.log_softmax(x, -1)
    found, schedules = run(nodes, values, open_sizes=open_sizes)
    t = double(values)
    wanted = F.layer_norm(t, shape[-1:], double(gamma)), t.softmax(-1), t.log_softmax(-1)
    for got, value in zip(found, wanted, strict=True):
        assert_close(got, value)
    assert all(text.startswith("rows") for text in schedules)
    assert len(launches(ty.Graph(*nodes), shape)) == 3
    np.testing.assert_equal(run(nodes, values, BASIC, open_sizes)[0], found)


@pytest.mark.parametrize(
    ("shape", "open_sizes"),
    first_of(
        [((2, 12, 19, 23), False), ((2, 8, 3, 2), True), ((1, 3, 1, 1), False), ((3, 5, 301), False)], 2
    ),
)
def test_statistics_survive_a_large_mean(shape, open_sizes):
    values = noise(*shape) + 1000
    x = ty.tensor("x", (None, shape[1], *[None] * (len(shape) - 2)))
    (found,), schedules = run([ty.instance_norm(x)], values, open_sizes=open_sizes)
    centred = double(values).flatten(2) - double(values).flatten(2).mean(2, keepdim=True)
    assert_close(found, (centred / (centred.square().mean(2, keepdim=True) + 1e-5).sqrt()).reshape(shape))
    assert any(text.startswith("statistics") for text in schedules)


def attention(queries, keys, depth, width, heads=2, guarded=False):
    """The graph's result, its inputs, and float64's answer. The first query sees no key if `guarded`."""
    mask = np.where(noise(queries, keys, seed=3) > 1, -np.inf, 0).astype(np.float32)
    mask[:, -1], mask[1, :-1] = 0, -np.inf
    mask[0] = -np.inf if guarded else 0
    inputs = {
        "q": noise(heads, queries, depth) * 3,
        "k": noise(heads, keys, depth, seed=1),
        "v": noise(heads, keys, width, seed=2),
        "mask": mask,
    }
    q, k, v, bias = (
        ty.tensor(name, (None, None) if name == "mask" else (heads, None, array.shape[2]))
        for name, array in inputs.items()
    )
    weights = ty.softmax(q @ ty.transpose(k, (0, 2, 1)) * 0.3 + bias, -1)
    weights = ty.where(ty.isnan(weights), 0.0, weights) if guarded else weights
    q64, k64, v64, mask64 = map(double, inputs.values())
    return ty.relu(weights @ v), inputs, ((q64 @ k64.mT * 0.3 + mask64).softmax(-1).nan_to_num() @ v64).relu()


@pytest.mark.parametrize(
    ("sizes", "target", "open_sizes"),
    first_of(
        [
            ((37, 70, 24, 20, 2, True), EMULATED, False),
            ((5, 33, 7, 3, 1, False), BASIC, True),
            ((33, 40, 16, 128, 32, True), BASIC, False),
            ((33, 64, 64, 128, 32, False), EMULATED, False),
        ],
        2,
    ),
)
def test_attention_is_one_kernel(sizes, target, open_sizes):
    y, inputs, wanted = attention(*sizes)
    (found,), schedules = run([y], inputs, target, open_sizes)
    assert [text.partition(",")[0] for text in schedules] == ["attention"]
    assert_close(found, wanted)


def test_attention_keeps_a_nan_in_its_own_row():
    y, inputs, wanted = attention(37, 70, 24, 20)
    inputs["q"][0, 5, 0], inputs["mask"][7] = np.nan, -np.inf
    wanted[0, 5] = wanted[:, 7] = np.nan
    np.testing.assert_allclose(run([y], inputs)[0][0], wanted, atol=1e-5)


def test_attention_with_wide_heads_stays_three_kernels():
    y, inputs, wanted = attention(9, 12, 8, 132)
    (found,), schedules = run([y], inputs)
    assert not any(text.startswith(("attention", "generic")) for text in schedules)
    assert_close(found, wanted)


@pytest.mark.parametrize(
    ("shape", "groups", "open_sizes"),
    first_of([((2, 24, 9, 11), 4, False), ((1, 8, 3, 2), 8, True), ((1, 600, 2, 2), 2, False)], 1),
)
def test_a_group_norms_statistics_are_one_kernel(shape, groups, open_sizes):
    values = noise(*shape) + noise(1, shape[1], 1, 1, seed=1) + 10
    (found,), schedules = run([ty.group_norm(ty.image("x", shape[1]), groups)], values, open_sizes=open_sizes)
    assert_close(found, F.group_norm(double(values), groups))
    assert len(launches(ty.Graph(ty.group_norm(ty.image("x", shape[1]), groups)), shape)) <= 5
    assert sum(text.startswith("statistics") for text in schedules) == 1


@pytest.mark.parametrize(
    ("shape", "groups", "target", "open_sizes"),
    first_of(
        [
            ((2, 16, 19, 23), 4, EMULATED, False),
            ((1, 30, 9, 11), 6, BASIC, True),
            ((2, 8, 3, 2), 8, EMULATED, True),
            ((1, 64, 2, 2), 2, BASIC, False),
            ((1, 4, 150, 131), 4, EMULATED, False),
        ],
        1,
    ),
)
def test_a_group_norm_merges_its_statistics_as_it_normalizes(shape, groups, target, open_sizes):
    values, gamma = noise(*shape) + noise(1, shape[1], 1, 1, seed=1) + 30, noise(shape[1], seed=2)
    y = ty.max_pool(ty.silu(ty.group_norm(ty.max_pool(ty.image("x", shape[1]), 1), groups, gamma)), 2)
    (found,), schedules = run([y], values, target, open_sizes)
    assert_close(found, F.max_pool2d(F.silu(F.group_norm(double(values), groups, double(gamma))), 2))
    assert sum(text.startswith("group norm") for text in schedules) == 1
    assert not any(text.startswith("statistics") for text in schedules)


def gate(channels, hidden):
    """A squeeze-and-excite block, and its two weights."""
    x = ty.max_pool(ty.image("x", channels), 1)
    a, b = noise(hidden, channels, 1, 1, seed=1) / 4, noise(channels, hidden, 1, 1, seed=2) / 4
    squeezed = ty.silu(ty.conv(ty.global_avg_pool(x), weight=a, bias=np.ones(hidden)))
    return ty.Graph(x * ty.sigmoid(ty.conv(squeezed, weight=b, bias=False))), a, b


@pytest.mark.parametrize(
    ("shape", "hidden", "target", "precision"),
    first_of(
        [
            ((2, 20, 17, 19), 6, EMULATED, "float32"),
            ((1, 490, 5, 5), 21, EMULATED, "16bit"),
            ((3, 300, 9, 9), 3, BASIC, "16bit"),
            ((1, 490, 14, 14), 21, BASIC, "float32"),
        ],
        1,
    ),
)
def test_a_gate_is_one_kernel(shape, hidden, target, precision):
    (graph, a, b), x = gate(shape[1], hidden), noise(*shape) + noise(*shape[:2], 1, 1, seed=3)
    session = ty.compile(graph, shape, target=target, precision=precision)
    squeezed = F.silu(F.conv2d(double(x).mean((2, 3), keepdim=True), double(a)) + 1)
    wanted = double(x) * F.conv2d(squeezed, double(b)).sigmoid()
    assert_close(*session.run(x).values(), wanted, 1e-2 if precision == "16bit" else 1e-5)
    (step,) = (step for step in session.kernels if step.schedule.startswith("bottleneck"))
    assert step.metal_source.count("kernel void") == (3 if hidden > 20 else 2)
    assert ("halves" in step.schedule) == (precision == "16bit")


@thorough
def test_joined_kernels_can_be_shown_for_a_cpu():
    norm = ty.Graph(ty.max_pool(ty.group_norm(ty.max_pool(ty.image("x", 64), 1), 4), 2))
    for graph in (gate(64, 16)[0], norm):
        session = ty.compile(graph, (1, 64, 8, 8), target=EMULATED)
        assert all("ret" in step.assembly for step in session.kernels)


@pytest.mark.parametrize(
    ("shape", "padding", "splits"),
    first_of([((2, 12, 7, 10), 1, 1), ((1, 40, 3, 9), 0, 2), ((1, 4, 1, 1), 2, 1)], 1),
)
def test_winograd_matches_float64(shape, padding, splits, monkeypatch):
    choice = (("algorithm", "winograd"), ("splits", splits))
    monkeypatch.setattr(records, "chooser", lambda _: as_choices(lambda _: choice))
    x, w, bias = noise(*shape), noise(20, shape[1], 3, 3, seed=1), noise(20, seed=2)
    y = ty.relu(ty.conv(ty.image("x", shape[1]) + 1, weight=w, bias=bias, padding=padding))
    (found,), schedules = run([y], x)
    assert any(text.startswith("winograd") for text in schedules)
    assert_close(found, F.conv2d(double(x) + 1, double(w), double(bias), padding=padding).relu())


@pytest.mark.parametrize(
    ("size", "precision", "wanted"), [(64, "float32", True), (32, "float32", False), (64, "strict", False)]
)
def test_only_large_layers_get_winograd(size, precision, wanted):
    graph = ty.Graph(ty.conv(ty.image("x", 128), 128, 3, padding=1))
    session = ty.compile(graph, (1, 128, size, size), target=EMULATED, precision=precision)
    assert any(step.schedule.startswith("winograd") for step in session.kernels) is wanted
