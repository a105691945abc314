"""`ty.elementwise` and `ty.compute`."""

import math

import numpy as np
import pytest
from comparing import assert_close
from onnx_models import random, run
from tvm import te, tirx

import tilery as ty
from tilery.dsl.symbolic import formulas


def row_norms(x):
    k = te.reduce_axis((0, x.shape[1]))
    squares = te.compute(x.shape[:1], lambda i: te.sum(x[i, k] * x[i, k], axis=k))
    return te.compute(squares.shape, lambda i: te.sqrt(squares[i]))


def blur(x):
    k, width = te.reduce_axis((-1, 2)), x.shape[1]
    return te.compute(
        x.shape,
        lambda i, j: te.sum(te.if_then_else(te.all(j + k >= 0, j + k < width), x[i, j + k], 0.0), axis=k),
    )


def running_max(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape, lambda i, j: te.max(x[i, k], axis=k, where=k <= j))


def differences(x):
    return te.compute((x.shape[0], x.shape[1] - 1), lambda i, j: x[i, j + 1] - x[i, j])


def halved(x):
    return te.compute((x.shape[0], x.shape[1] // 2), lambda i, j: ty.maximum(x[i, 2 * j], x[i, 2 * j + 1]))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: a * ty.sigmoid(1.702 * b), lambda a, b: a / (1 + np.exp(-1.702 * b))),
        (lambda a, b: ty.where(a > b, ty.exp(a), 2), lambda a, b: np.where(a > b, np.exp(a), 2)),
        (lambda a, b: ty.where(a > b, 1, 0) - ty.maximum(a, 0), lambda a, b: (a > b) - np.maximum(a, 0)),
        (lambda a, b: te.if_then_else(a < 0, tirx.sin(b), b), lambda a, b: np.where(a < 0, np.sin(b), b)),
        (lambda a, b: -(a**2) / 3 + abs(b), lambda a, b: -(a**2) / 3 + abs(b)),
        (lambda a, b: a > b, np.greater),
    ],
)
def test_elementwise(function, expected, target):
    a, b = random(2, 3, 4, 9), random(9)
    y = ty.elementwise(function, ty.image("a", 3), ty.tensor("b", (9,)), name="y")
    assert_close(run(ty.Graph(y), {"a": a, "b": b}, target)["y"], expected(a.astype(float), b.astype(float)))


def test_integer_division_by_zero_does_not_trap(target):
    y = ty.elementwise(lambda a, b: a // b, *(ty.tensor(name, (3,), "int64") for name in "ab"), name="y")
    found = run(ty.Graph(y), {"a": np.int64([-7, 1, -(2**63)]), "b": np.int64([2, 0, -1])}, target)
    assert found["y"].tolist()[:2] == [-4, 0]


def test_elementwise_fuses_like_a_built_in():
    def steps(activation):
        graph = ty.Graph(activation(ty.conv(ty.image("x", 8), 8, 1)))
        with ty.compile(graph, {"x": (1, 8, 8, 8)}) as session:
            return len(session.kernels)

    assert steps(lambda h: ty.elementwise(lambda v: v * ty.tanh(v), h)) == steps(ty.relu)


def test_equal_functions_are_equal_filters():
    x = ty.image("x")
    a, b, c = (ty.elementwise(lambda v, k=k: v * k, x).filter.op for k in (2, 2, 3))
    assert a == b != c


@pytest.mark.parametrize("shape", [(5, 11), (None, None)])
@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        (row_norms, lambda x: np.linalg.norm(x, axis=1)),
        (blur, lambda x: np.array([np.convolve(row, np.ones(3), "same") for row in x])),
        (running_max, lambda x: np.maximum.accumulate(x, 1)),
        (differences, np.diff),
        (lambda x: te.compute(x.shape, lambda i, j: 2 ** x[i, j] + x[i, j] ** 2), lambda x: 2**x + x**2),
        (halved, lambda x: np.maximum(x[:, :-1:2], x[:, 1::2])),
        (lambda x: x, lambda x: x),
    ],
)
def test_compute(definition, expected, shape, tmp_path, target):
    ty.Graph(ty.compute(definition, ty.tensor("x", shape), name="y")).save(tmp_path / "g.tilery")
    x = random(5, 11)
    assert_close(run(ty.Graph.load(tmp_path / "g.tilery"), {"x": x}, target)["y"], expected(x.astype(float)))


def test_a_gradient_is_checked_and_kept():
    def gradient(dy, x):
        norms = row_norms(x)
        return te.compute(x.shape, lambda i, j: dy[i] * x[i, j] / norms[i])

    x = ty.tensor("x", (None, 4))
    assert len(ty.compute(row_norms, x, gradient=gradient).filter.op.gradients) == 1
    with pytest.raises(ty.ShapeError, match="gradient of input 0"):
        ty.compute(row_norms, x, gradient=lambda dy, x: dy)


@pytest.mark.parametrize(
    ("element", "error", "message"),
    [
        (lambda x, i: x[i + 1], ty.ShapeError, "out of bounds: the index on axis 0 runs from 1 to 8"),
        (lambda x, i: te.if_then_else(i > 0, x[i - 2], 0.0), ty.ShapeError, "runs from -1 to 5"),
        (lambda x, i: x[8 // (i - 3)], ty.ShapeError, "is not bounded"),
        (lambda x, i: te.placeholder((8,), name="z")[i], ty.UnsupportedError, "'z', which is not one of its"),
        (lambda x, i: x[tirx.Var("n", "int64")], ty.UnsupportedError, "the variable n"),
        (lambda x, i: tirx.call_extern("float32", "rand"), ty.UnsupportedError, "cannot call call_extern"),
        (lambda x, i: x[i].astype("float64"), ty.DTypeError, "computes in float64"),
        (lambda x, i: x[i] if x[i] > 0 else 0.0, ty.ArgumentError, "use ty.where"),
    ],
)
def test_unsafe_definitions_are_refused(element, error, message):
    with pytest.raises(error, match=f"'mine'.*{message}"):
        ty.compute(lambda x: te.compute(x.shape, lambda i: element(x, i)), ty.tensor("x", (8,)), name="mine")


def test_a_clamped_index_may_come_from_data():
    def lookup(table, at):
        return te.compute(at.shape, lambda i: table[te.max(te.min(at[i], 2), 0)])

    y = ty.compute(lookup, np.float32([5, 6, 7]), ty.tensor("at", (3,), "int64"), name="y")
    assert run(ty.Graph(y), {"at": np.int64([9, 1, -9])})["y"].tolist() == [7, 6, 5]


def test_bounds_are_checked_again_once_sizes_are_known():
    y = ty.compute(lambda x: te.compute((4,), lambda i: x[i]), ty.tensor("x", (None,)), name="y")
    with pytest.raises(ty.ShapeError, match=r"'y'.*out of bounds"):
        ty.compile(ty.Graph(y), {"x": (3,)})


def test_every_function_that_a_kernel_may_call(target):
    unlike_numpy = {
        "exp10": lambda v: 10**v,
        "rsqrt": lambda v: v**-0.5,
        "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
        "erf": np.vectorize(math.erf),
        "nearbyint": np.rint,
    }
    a, b = np.float32([1e-4, 0.3, 0.5, 0.9]), np.float32([-2.5, 0, 1, 3])
    inputs, nodes, wanted = {"a": a, "above_one": a + 1.5, "b": b}, [], {}
    x = {handle: ty.tensor(handle, (4,)) for handle in inputs}
    for name in formulas.FUNCTIONS:
        ours, theirs = getattr(tirx, name.replace("fabs", "abs")), unlike_numpy.get(name) or getattr(np, name)
        operands = {"acosh": ["above_one"]}.get(name, ["a", "b"][: getattr(theirs, "nin", 1)])
        nodes.append(ty.elementwise(ours, *(x[handle] for handle in operands), name=name))
        wanted[name] = theirs(*(inputs[handle].astype(np.float64) for handle in operands))
    for name, found in ty.compile(ty.Graph(*nodes), target=target).run(inputs).items():
        np.testing.assert_allclose(found, wanted[name], rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda x, i, j: x[i, j] * j.astype("float32"), lambda x, i, j: x * j),
        (lambda x, i, j: (j.astype("float32") + 0.5) / (x[i, j] + 9), lambda x, i, j: (j + 0.5) / (x + 9)),
        (lambda x, i, j: (x[i, j] > 0) ^ (j > i), lambda x, i, j: (x > 0) ^ (j > i)),
        (
            lambda x, i, j: ((x[i, j] > 0) == (j > i)).equal(j > 3),
            lambda x, i, j: ((x > 0) == (j > i)) == (j > 3),
        ),
    ],
)
def test_values_mix_with_indices(element, expected, target):
    x = random(5, 37)
    y = ty.compute(
        lambda x: te.compute(x.shape, lambda i, j: element(x, i, j)), ty.tensor("x", x.shape), name="y"
    )
    assert_close(run(ty.Graph(y), {"x": x}, target)["y"], expected(x, *np.indices(x.shape)))


def test_arithmetic_on_truth_values_is_refused():
    with pytest.raises(ty.DTypeError, match="truth values"):
        ty.elementwise(lambda a: (a > 0) + (a > 1), ty.tensor("x", (4,)))


@pytest.mark.parametrize(("length", "wanted"), [(2, 3), (4, 4), (9, 6)])
def test_a_size_that_truncates_rounds_towards_zero(length, wanted):
    def ones(x):
        return te.compute((tirx.truncdiv(x.shape[0] - 5, 2) + 4,), lambda i: x[0] + 1, name="y")

    graph = ty.Graph(ty.compute(ones, ty.tensor("x", (None,)), name="y"))
    np.testing.assert_array_equal(ty.compile(graph).run(np.zeros(length, np.float32))["y"], np.ones(wanted))
