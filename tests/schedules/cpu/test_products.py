"""Strassen's algorithm, norms inside products, and products of open sizes, against float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from convolutions import random_knobs, random_machine
from depth import first_of
from guarded import run_guarded

import tilery as ty

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((272, 256), np.float32) / 16
X = RANDOM.standard_normal((1, 120, 256), np.float32)


def dense(weight=WEIGHT):
    return ty.dense(ty.tensor("x", X.shape), weight=weight, bias=False, name="y")


def uses_strassen(session):
    return any(step.schedule.startswith("Strassen") for step in session.kernels)


@pytest.mark.parametrize("seed", first_of(range(12), 4))
def test_strassen_at_any_size(seed):
    random = np.random.default_rng(seed)
    rows, depth, features = (
        int(random.choice(n)) for n in ([1, 7, 97, 250], [256, 258, 390, 1536], [256, 267, 300])
    )
    x, skip = (random.standard_normal((1, rows, n), np.float32) for n in (depth, features))
    weight, node = random.standard_normal((features, depth), np.float32), ty.tensor("x", (1, None, depth))
    h, wanted = node, torch.tensor(x).double()
    if seed % 2:
        h, wanted = ty.layer_norm(h), F.layer_norm(wanted, (depth,))
    y = ty.dense(h, weight=weight, bias=False) + ty.tensor("skip", (1, None, features))
    machine = random_machine(seed, random)
    tuned = random_knobs(machine, random, algorithm="strassen")
    outputs, (schedule,) = run_guarded(
        ty.Graph(y), {"x": x, "skip": skip}, machine, generic=seed % 3 == 2, tuned=tuned
    )
    assert schedule.startswith("Strassen")
    assert_close(outputs[y.handle], wanted.numpy() @ weight.T + skip, 5e-6)


def test_strassen_keeps_each_row_to_itself():
    x = X.copy()
    x[0, 0], x[0, 2], x[0, 4], x[0, 6] = 0, x[0, 2] * 1e30, x[0, 4] * 1e-30, x[0, 6] * 1e-3
    x[0, 8, 3], x[0, 11, 200], x[0, 12, 0] = np.nan, np.inf, 3e38
    session = ty.compile(ty.Graph(dense()))
    assert uses_strassen(session)
    for found, wanted in zip(session.run(x)["y"][0], x[0].astype(np.float64) @ WEIGHT.T, strict=True):
        assert_close(found, wanted, 5e-6, nans=True)


UNFIT = {
    "a faint output": WEIGHT * np.float32([[1e-4], *[[1]] * 271]),
    "a faint input": WEIGHT * np.float32([1e-4, *[1] * 255]),
    "one sign": np.abs(WEIGHT),
    "a selection": np.eye(272, 256, dtype=np.float32),
    "an infinity": np.where(np.arange(256) == 3, np.float32(np.inf), WEIGHT),
}


@pytest.mark.parametrize("name", UNFIT)
def test_weights_that_need_plain_sums_get_them_also_after_a_reload(name):
    assert not uses_strassen(ty.compile(ty.Graph(dense(UNFIT[name]))))
    session = ty.compile(ty.Graph(dense()))
    session.reload({"y.weight": UNFIT[name]})
    assert not uses_strassen(session)


def test_strict_and_what_magnifies_noise_get_plain_sums():
    assert not uses_strassen(ty.compile(ty.Graph(dense()), precision="strict"))
    assert not uses_strassen(ty.compile(ty.Graph(dense() > 0)))
    assert uses_strassen(ty.compile(ty.Graph(ty.layer_norm(dense()))))


def rms_norm(x):
    return x * (ty.reduce_mean(x * x, -1, keepdims=True) + 1e-5) ** -0.5


@pytest.mark.parametrize("seed", first_of(range(8), 4))
def test_a_norm_is_applied_as_a_product_reads_it(seed):
    random = np.random.default_rng(seed)
    depth, node = (length := int(random.choice([5, 32, 100]))), ty.tensor("x", (2, None, 6, length))
    x, weight = (random.standard_normal(s, np.float32) for s in ((2, 5, 6, depth), (19, depth)))
    ours, theirs = (ty.layer_norm, F.layer_norm) if seed % 2 else (rms_norm, F.rms_norm)
    y = ty.dense(ty.transpose(ty.relu(ours(node)), (0, 2, 1, 3)), weight=weight, bias=False)
    outputs, schedules = run_guarded(
        ty.Graph(y), {"x": x + 3}, random_machine(seed, random), generic=seed % 3 == 2
    )
    assert len(schedules) == 1
    wanted = theirs(torch.tensor(x + 3).double(), (depth,), eps=1e-5).relu().transpose(1, 2)
    assert_close(outputs[y.handle], wanted.numpy() @ weight.T)


@pytest.mark.parametrize("seed", first_of(range(16), 8))
def test_computed_matrices_of_any_size_and_order(seed):
    random, is_open = np.random.default_rng(seed), seed % 3 == 2
    rows, depth, columns = (int(n) for n in random.choice([2, 9, 64, 300, 530], 3))
    operands, inputs = [], {}
    for name, shape, is_swapped in (("a", (rows, depth), seed & 1), ("b", (depth, columns), seed & 2)):
        inputs[name] = random.standard_normal((2, *shape[:: -1 if is_swapped else 1]), np.float32)
        node = ty.tensor(name, (2, None, None))
        operands.append(
            (ty.transpose(node, (0, 2, 1)), inputs[name].mT) if is_swapped else (node, inputs[name])
        )
    (a, left), (b, right) = operands
    y, machine = ty.matmul(a, b), random_machine(seed // 2, random)
    outputs, schedules = run_guarded(
        ty.Graph(y), inputs, machine, generic=is_open, tuned=random_knobs(machine, random)
    )
    assert [text.partition(",")[0] for text in schedules] == ["batched product"]
    assert_close(outputs[y.handle], left.astype(np.float64) @ right)


@pytest.mark.parametrize("is_swapped", [False, True])
def test_open_rows_that_turn_out_few(is_swapped):
    a, b = ty.tensor("a", (2, None, 331)), ty.tensor("b", (2, None, 331) if is_swapped else (2, 331, None))
    y = ty.matmul(a, ty.transpose(b, (0, 2, 1)) if is_swapped else b)
    least = {"a": (2, 1, 331), "b": (2, 1, 331) if is_swapped else (2, 331, 1)}
    session = ty.compile(ty.Graph(y), least, max_shapes={"a": (2, 9, 331), "b": (2, 331, 331)})
    for rows, columns in [(1, 1), (1, 70), (3, 23), (4, 23), (9, 16)]:
        left, right = (RANDOM.standard_normal(s, np.float32) for s in ((2, rows, 331), (2, 331, columns)))
        found = session.run({"a": left, "b": right.mT.copy() if is_swapped else right})[y.handle]
        assert_close(found, left.astype(np.float64) @ right)


def test_strassen_on_open_rows_that_turn_out_few():
    y = ty.dense(ty.tensor("x", (1, None, 256)), weight=WEIGHT, bias=False, name="y")
    session = ty.compile(ty.Graph(y), (1, 1, 256), max_shapes={"x": X.shape})
    assert uses_strassen(session)
    x = X.copy()
    x[0, 2], x[0, 4, 7] = x[0, 2] * 1e20, np.inf
    for rows in (1, 2, 5, 8, 9, 24, 25):
        found, wanted = session.run(x[:, :rows])["y"][0], x[0, :rows].astype(np.float64) @ WEIGHT.T
        for own, right in zip(found, wanted, strict=True):
            assert_close(own, right, 5e-6, nans=True)


def test_an_open_depth_may_be_zero():
    y = ty.matmul(ty.tensor("a", (7, None)), ty.tensor("b", (None, 9)))
    inputs = {"a": np.zeros((7, 0), np.float32), "b": np.zeros((0, 9), np.float32)}
    outputs, _ = run_guarded(ty.Graph(y), inputs, random_machine(0, RANDOM), generic=True)
    assert_close(outputs[y.handle], np.zeros((7, 9)))
