"""NaN and integer overflow in Metal source, when its compiler takes every liberty that fast-math gives."""

import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from depth import thorough
from filter_cases import CASES, NEED_A_CPU
from networks import noise
from tvm import tirx

import tilery as ty
from tilery.runtime.metal import emulation

EMULATED = "metal-emulated"
SPECIAL = np.float32([math.nan, -math.nan, math.inf, -math.inf, 0, 1, -2, 0.5])
A, B = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))


@pytest.fixture(autouse=True)
def fast_math(monkeypatch):
    monkeypatch.setattr(emulation, "_KERNEL_OPTIONS", (*emulation._KERNEL_OPTIONS, "-O2", "-ffast-math"))


def assert_all_match(cases, **inputs):
    """`cases` has, by name, a function of the input nodes and its value."""
    nodes = [ty.tensor(name, array.shape, array.dtype.name) for name, array in inputs.items()]
    graph = ty.Graph(*(make(*nodes) for make, _ in cases.values()))
    found = dict(zip(cases, ty.compile(graph, target=EMULATED).run(inputs).values(), strict=True))
    for name, (_, wanted) in cases.items():
        if np.asarray(wanted).dtype.kind == "f":
            np.testing.assert_allclose(found[name], wanted, rtol=1e-5, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], wanted, name)


@np.errstate(all="ignore")
def test_comparisons_and_tests_for_nan():
    cases = {}
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
        ours, theirs = getattr(ty, name), getattr(np, name)
        cases[name] = ours, theirs(A, B)
        cases[f"{name} itself"] = lambda a, b, f=ours: f(a, a), theirs(A, A)
        cases[f"not {name}"] = lambda a, b, f=ours: ty.logical_not(f(a, 0.5)), ~theirs(A, 0.5)
        cases[f"{name} infinity"] = lambda a, b, f=ours: f(abs(a), math.inf), theirs(abs(A), math.inf)
        cases[f"where {name}"] = (
            lambda a, b, f=ours: ty.where(f(a, b), a, b),
            np.where(theirs(A, B), A, B),
        )
    for f in (operator.add, operator.sub, operator.mul, operator.truediv):
        cases[f"isnan of {f}"] = lambda a, b, f=f: ty.isnan(f(a, b)), np.isnan(f(A, B))
        cases[f"isnan of {f} itself"] = lambda a, b, f=f: ty.isnan(f(a, a)), np.isnan(f(A, A))
        cases[f"isnan of {f} zero"] = lambda a, b, f=f: ty.isnan(f(a, 0.0)), np.isnan(f(A, 0))
    cases["isnan"] = lambda a, b: ty.isnan(a), np.isnan(A)
    cases["isnan of a root"] = lambda a, b: ty.isnan(ty.sqrt(a)), np.isnan(np.sqrt(A))
    cases["isnan of a logarithm"] = lambda a, b: ty.isnan(ty.log(a)), np.isnan(np.log(A))
    cases["bool"] = lambda a, b: ty.cast(a, "bool"), A.astype(bool)
    assert_all_match(cases, a=A, b=B)


@np.errstate(all="ignore")
def test_functions_keep_a_nan():
    t = torch.tensor(A)
    cases = {
        "maximum": (ty.maximum, np.maximum(A, B)),
        "minimum": (ty.minimum, np.minimum(A, B)),
        "relu": (lambda a, b: ty.relu(a), F.relu(t)),
        "leaky_relu": (lambda a, b: ty.leaky_relu(a, 0.1), F.leaky_relu(t, 0.1)),
        "clip": (lambda a, b: ty.clip(a, -1, 0.75), np.clip(A, -1, 0.75)),
        "sign": (lambda a, b: ty.sign(a), np.sign(A)),
        "sigmoid": (lambda a, b: ty.sigmoid(a), t.sigmoid()),
        "erf": (lambda a, b: ty.erf(a), t.erf()),
        "tanh": (lambda a, b: ty.tanh(a), t.tanh()),
        "power": (operator.pow, A**B),
        "hypot": (lambda a, b: ty.elementwise(tirx.hypot, a, b), np.hypot(A, B)),
        "log1p": (lambda a, b: ty.elementwise(tirx.log1p, a), np.log1p(A)),
    }
    assert_all_match(cases, a=A, b=B)


def test_reductions_and_pooling_find_a_nan():
    x = noise(1, 4, 6, 600)
    x[0, 0, 0, 0] = x[0, 1, 3, 301] = x[0, 2, 5, 599] = math.nan
    cases = {
        "max": (lambda x: ty.reduce_max(x, 3), x.max(3)),
        "min": (lambda x: ty.reduce_min(x, 1), x.min(1)),
        "argmax": (lambda x: ty.argmax(x, 3), x.argmax(3)),
        "argmin": (lambda x: ty.argmin(x, 2), x.argmin(2)),
        "pool": (lambda x: ty.max_pool(x, 2), F.max_pool2d(torch.tensor(x), 2)),
        "softmax": (lambda x: ty.softmax(x, 3), torch.tensor(x).softmax(3)),
    }
    assert_all_match(cases, x=x)


@thorough
@pytest.mark.parametrize(
    "row", [r for r in CASES if r.filter not in NEED_A_CPU], ids=lambda r: r.filter.__name__
)
def test_every_filter_has_its_nans_where_the_cpu_has(row):
    inputs = row.inputs()
    if inputs["x0"].dtype.kind == "f":
        inputs["x0"].flat[inputs["x0"].size // 3] = -math.nan
    gpu, cpu = (ty.compile(row.graph(), target=target).run(inputs) for target in (EMULATED, "llvm"))
    for found, wanted in zip(gpu.values(), cpu.values(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("encoding", "one"), [("unorm8", 255), ("unorm16", 65535)])
def test_a_unorm_format_stores_nan_as_zero(encoding, one):
    y = ty.tensor("x", SPECIAL.shape) * 0.5
    y.format = encoding
    (codes,) = ty.compile(ty.Graph(y), target=EMULATED).run(SPECIAL).values()
    np.testing.assert_array_equal(codes, np.rint(np.array([0, 0, 1, 0, 0, 0.5, 0, 0.25]) * one))


@pytest.mark.parametrize("optimizer", [ty.SGD(0.1, momentum=0.9), ty.Adam(0.1)], ids=["SGD", "Adam"])
def test_a_loss_that_is_not_finite_updates_nothing(optimizer):
    loss = ty.loss(ty.dense(ty.tensor("x", (2, 3)), 2), "mse", labels=1.0, name="loss")
    session = ty.compile(ty.training_graph(loss, optimizer), target=EMULATED)
    before = {name: array.copy() for name, array in session.parameters.items()}
    for special in (math.nan, math.inf, 1e30):
        assert not np.isfinite(session.run(np.float32([[special, 1, 2], [3, 4, 5]]))["loss"])
        np.testing.assert_equal(dict(session.parameters), before)
    session.run(noise(2, 3))
    assert all(np.isfinite(a).all() and (a != before[name]).any() for name, a in session.parameters.items())


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@np.errstate(all="ignore")
def test_integers_wrap(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([most, most - 2, least, least + 1, most // 2 + 1, 5, -7, 0], dtype)
    cases = {
        "add": (lambda x: ty.greater(x + 4, x), x + 4 > x),
        "subtract": (lambda x: ty.less(x - 4, x), x - 4 < x),
        "multiply": (lambda x: ty.greater(x * 2, 0), x * 2 > 0),
        "square": (lambda x: ty.less(x * (x + 2) + x * x, 0), x * (x + 2) + x * x < 0),
        "negate": (lambda x: ty.less(-x, 0), -x < 0),
        "absolute": (lambda x: ty.less(abs(x), 0), abs(x) < 0),
        "halved": (lambda x: ty.divide(x * 2, 2), x * 2 // 2),
        "by minus one": (lambda x: ty.divide(x, -1), -x),
        "widened": (lambda x: ty.cast(x + 4, "float32"), (x + 4).astype(np.float32)),
        "extremes": (lambda x: ty.maximum(x + least, x + most), np.maximum(x + least, x + most)),
        "sum": (lambda x: ty.reduce_sum(x * 3 + most, 0), (x * 3 + most).sum(dtype=dtype)),
    }
    assert_all_match(cases, x=x)
