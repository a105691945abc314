"""Splits, slices and transpositions that their readers can follow copy nothing, and compute the same."""

import numpy as np
import pytest
from comparing import assert_close
from networks import noise

import tilery as ty

SHAPE = (2, 16, 6, 10)
MOVES = {"split", "slice", "transpose", "reshape", "flatten"}


def halves(h):
    first, second = ty.split(h, [5, 11])
    return ty.conv(first, 8, 3, padding=1) + ty.conv(second, 8, 1)


def attention(h):
    tokens = ty.dense(ty.reshape(ty.global_avg_pool(h), (None, 4, 4)), 24)
    q, k = (ty.reshape(ty.dense(tokens, 24), (None, 4, 3, 8)) for _ in range(2))
    return ty.transpose(q, (0, 2, 1, 3)) @ ty.transpose(k, (0, 2, 3, 1))


NETWORKS = {
    "split": halves,
    "gate": lambda h: ty.max_pool(ty.split(h, 2)[1], 2),
    "every other pixel, backwards": lambda h: ty.conv(
        ty.strided_slice(h, [-1, 1], [None] * 2, (2, 3), (-2, 3)), 8, 1
    ),
    "channels last": lambda h: ty.dense(ty.transpose(h, (0, 2, 3, 1)), 7),
    "gram": lambda h: ty.transpose(h, (0, 1, 3, 2)) @ h,
    "heads": attention,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_no_kernel_moves_anything(name, target):
    graph = ty.Graph(ty.identity(NETWORKS[name](ty.conv(ty.image("x", 16), 16, 1)), name="y"))
    session, x = ty.compile(graph, SHAPE, target=target), noise(*SHAPE)
    assert_close(session.run(x)["y"], ty.compile(graph, modes=["CODEGEN_DISABLE"]).run(x)["y"])
    assert not [step.filters for step in session.kernels if MOVES & {*step.filters}]


@pytest.mark.parametrize("name", ["split", "every other pixel, backwards", "gram"])
def test_with_open_sizes_and_in_an_export(name, tmp_path):
    graph = ty.Graph(ty.identity(NETWORKS[name](ty.conv(ty.image("x", 16), 16, 1)), name="y"))
    session, x = ty.compile(graph, (3, 16, 7, 12), modes=["RESIZE_CHECK"]), noise(*SHAPE)
    session.resize(SHAPE)
    session.set_mode("RESIZE_FIX")
    session.export(tmp_path / "m.so")
    wanted = ty.compile(graph, modes=["CODEGEN_DISABLE"]).run(x)["y"]
    for runner in (session, ty.load(tmp_path / "m.so")):
        assert_close(runner.run(x)["y"], wanted)


def test_a_result_does_not_overwrite_what_a_view_still_reads():
    h = ty.exp(ty.tensor("x", (40, 40)))
    swapped = ty.transpose(h)
    y = ty.reduce_sum(swapped @ h + h, 0, name="y")
    x = noise(40, 40)
    e = np.exp(x.astype(float))
    assert_close(ty.compile(ty.Graph(y)).run(x)["y"], (e.T @ e + e).sum(0))


def test_training_through_views():
    loss = ty.reduce_sum(halves(ty.conv(ty.image("x", 16), 16, 1)) ** 2)
    graph, x = ty.training_graph(loss), noise(*SHAPE)
    found, wanted = (ty.compile(graph, modes=[mode]).run(x) for mode in ("CODEGEN_ENABLE", "CODEGEN_DISABLE"))
    for handle in wanted:
        assert_close(found[handle], wanted[handle], 1e-4)
