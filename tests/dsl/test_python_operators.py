"""Python's comparisons, subscripts and truth values, on nodes and on a custom kernel's symbolic values."""

import operator
from functools import partial

import numpy as np
import pytest
from tvm import te, tirx

import tilery as ty

COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def test_comparisons_and_logic_build_nodes(target, tmp_path):
    a, b = np.float32([0, 2, np.nan, -1]), np.float32([0, 1, np.nan, 3])
    formulas = [
        *(lambda a, b, f=f: f(a, b) for f in COMPARISONS),
        *(lambda a, b, f=f: f(a, 0) for f in COMPARISONS),
        *(lambda a, b, f=f: f(np.float32([1, 2, 3, -4]), a) for f in COMPARISONS),
        lambda a, b: (a == 0) | ~(b > 1) & (a != 2) ^ (b == 3),
    ]
    nodes = ty.tensor("a", (None,)), ty.tensor("b", (None,))
    ty.Graph(*(formula(*nodes) for formula in formulas)).save(tmp_path / "g.tilery")
    found = ty.compile(ty.Graph.load(tmp_path / "g.tilery"), target=target).run({"a": a, "b": b})
    assert [array.tolist() for array in found.values()] == [formula(a, b).tolist() for formula in formulas]


@pytest.mark.parametrize("shape", [(3, 4, 5), (None, 4, None)])
def test_subscripts_follow_numpy(shape, tmp_path):
    s = np.s_
    keys = [
        s[-1],
        s[1, -2, np.int64(3)],
        s[:, 1:],
        s[..., ::-2],
        s[None, 0, ..., None, 1:-1],
        s[2, :, None, -5],
    ]
    x, node = np.arange(60, dtype=np.float32).reshape(3, 4, 5), ty.tensor("x", shape)
    ty.Graph(*(node[key] for key in keys)).save(tmp_path / "g.tilery")
    session = ty.compile(ty.Graph.load(tmp_path / "g.tilery"))
    assert [found.tolist() for found in session(x)] == [x[key].tolist() for key in keys]
    if None in shape:
        with pytest.raises(ty.ShapeError, match="out of range"):
            session(x[:2])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (np.s_[:, 4], "index 4 is out of range for axis 1"),
        (np.s_[0, 0, 0], "too many"),
        (np.s_[..., ...], "only one"),
        (np.s_[::0], "step cannot be 0"),
        ([0, 1], "ty.gather"),
        (True, "ty.compress"),
    ],
)
def test_subscripts_that_are_refused(key, message):
    with pytest.raises(ty.TileryError, match=message):
        ty.tensor("x", (None, 4))[key]


def test_a_node_is_not_iterable():
    with pytest.raises(TypeError, match="not iterable"):
        iter(ty.tensor("x", (None,)))


def test_nodes_are_found_by_identity_in_containers():
    v, longer, whole = ty.tensor("v", (4,)), ty.tensor("w", (5,)), ty.tensor("i", (4,), "int32")
    items = [v + 1, longer, whole, 0, 1.5, "v", None, (1, 2), v]
    assert v in items and v not in items[:-1] and items.index(v) == 8 and items.count(whole) == 1
    assert items.index(1.5) == 4 and [v, longer] == [v, longer] != [longer, v]
    assert {v: 1, longer: 2}[longer] == 2 and len({v, v, longer}) == 2
    assert v == v and v != longer and v and not operator.eq(v, None)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda v: (v == 0) or (v == 1),
        lambda v: (v != 0) and (v != 1),
        lambda v: bool(v == 0),
        lambda v: 0 < v < 1,
        lambda v: max(v, v * 2),
    ],
)
def test_a_comparison_of_values_is_no_truth_value(mistake):
    with pytest.raises(ty.DTypeError, match=r"use ty\.where"):
        mistake(ty.tensor("v", (4,)))


def test_a_comparison_that_does_not_fit_raises_where_it_is_used():
    a, b = ty.tensor("a", (4,)), ty.tensor("b", (5,))
    for use in (lambda: ty.where(a == b, a, 0), lambda: ty.Graph(a != b), lambda: a < b):
        with pytest.raises(ty.ShapeError, match=r"cannot broadcast \(4\) with \(5\)"):
            use()


@pytest.mark.parametrize(
    "element",
    [
        lambda x, i, j: 1.0 if x[i, j] == 0 else x[i, j],
        lambda x, i, j: x[i, j] if x[i, j] != x[i, j] else 0.0,
        lambda x, i, j: te.if_then_else(i == 0 or j == 0, 0.0, x[i, j]),
        lambda x, i, j: te.if_then_else(i != 0 and j != 0, 0.0, x[i, j]),
        lambda x, i, j: te.if_then_else(not i == j, 0.0, x[i, j]),  # noqa: SIM201
        lambda x, i, j: x[i, j] if i in (0, 1) else 0.0,
        lambda x, i, j: x[i, j] if i in {0, 1} else 0.0,
        lambda x, i, j: x[i, j] * float(np.where(i == j, 1, 2)),
        lambda x, i, j: x[i, j] * (2 if x.shape[0] == 1 else 3),
        lambda x, i, j: max(x[i, j], 0),
    ],
)
def test_python_logic_in_a_definition_is_refused(element):
    with pytest.raises(ty.ArgumentError, match=r"'mine'.*use ty\.where"):
        ty.compute(lambda x: te.compute(x.shape, partial(element, x)), ty.tensor("x", (None, 2)), name="mine")


def test_python_logic_in_a_function_of_scalars_is_refused():
    for function in (lambda a: 1.0 if a == 0 else a, lambda a: a if a == a else 0.0, lambda a: a or 1.0):
        with pytest.raises(ty.ArgumentError, match=r"use ty\.where"):
            ty.elementwise(function, ty.tensor("v", (1,)))
    variable = tirx.Var("v", "float32")
    assert variable == variable and variable not in {0, 1}  # TVM is left as it was


def test_the_forms_that_the_refusal_offers_work(target):
    def border(x):
        assert x.shape[1] == 3 and x.shape[0] == x.shape[0]  # these are known while tracing
        return te.compute(x.shape, lambda i, j: ty.where((i == 0) | ~(j != 0) & (i < 2), 0.0, x[i, j]))

    sinc = ty.elementwise(lambda a: ty.where(a == 0, 1.0, ty.sin(a) / a), ty.tensor("v", (2,)), name="sinc")
    graph = ty.Graph(sinc, ty.compute(border, ty.tensor("m", (None, 3)), name="border"))
    found = ty.compile(graph, target=target).run({"v": [0, 1], "m": np.ones((3, 3))})
    np.testing.assert_allclose(found["sinc"], [1, np.sin(1)], rtol=1e-6)
    assert found["border"].tolist() == [[0, 0, 0], [0, 1, 1], [1, 1, 1]]
