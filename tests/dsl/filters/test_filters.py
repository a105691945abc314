"""Every filter and its gradients against PyTorch in float64, from one table."""

import contextlib
import inspect
import math

import numpy as np
import pytest
from depth import one_in
from filter_cases import CASES, NEED_A_CPU, G, W, check_gradients, check_values
from onnx_models import run

import tilery as ty
from tilery.dsl import filters
from tilery.dsl.graph import Graph
from tilery.dsl.symbolic import dims

every_case = pytest.mark.parametrize("row", CASES, ids=lambda row: row.filter.__name__)


def expectation(row, target):
    is_refused = row.filter in NEED_A_CPU and target != "llvm"
    return pytest.raises(ty.UnsupportedError, match="need a CPU") if is_refused else contextlib.nullcontext()


@every_case
def test_values(row, target):
    with expectation(row, target):
        check_values(row, target)


def has_gradient(row):
    """Dropout is another function in training, and has tests of its own."""
    graph = row.graph()
    floats = graph.results[-1].dtype == graph.inputs[0].dtype == "float32"
    has_labels = not dims.counted_in(graph.results[-1].shape)
    return floats and has_labels and row.filter is not ty.dropout and not np.isnan(row.inputs()["x0"]).any()


@pytest.mark.parametrize("row", [*filter(has_gradient, CASES)], ids=lambda row: row.filter.__name__)
@one_in(3)
def test_gradients(row, target):
    with expectation(row, target):
        check_gradients(row, target)


def unnamed(symbol):
    return 7 if isinstance(symbol, dims.Counted) else None


@every_case
def test_survives_the_graph_file(row, tmp_path):
    graph = row.graph()
    graph.save(tmp_path / "graph.tilery")
    for before, after in zip(graph.nodes(), Graph.load(tmp_path / "graph.tilery").nodes(), strict=True):
        assert repr(before) == repr(after)
        assert before.filter is None or before.filter.op.with_sizes(unnamed) == after.filter.op.with_sizes(
            unnamed
        )


def test_every_filter_has_a_case():
    functions = {name for name in filters.__all__ if inspect.isfunction(getattr(filters, name))}
    others = {"image", "tensor", "parameter", "constant", "elementwise", "compute", "loss"}
    assert functions - others == {row.filter.__name__ for row in CASES}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: ty.max_pool(x, 2, name="p"), ty.ShapeError, "'p': a window of 2×2 does not fit .* 1×4"),
        (lambda x: ty.conv(x, weight=W[:, :5], name="c"), ty.ShapeError, "'c'.*takes 5 channels.* has 6"),
        (lambda x: x + ty.tensor("y", (3,)), ty.ShapeError, r"cannot broadcast \(1, 6, 1, 4\) with \(3\)"),
        (lambda x: ty.relu(np.zeros(3)), ty.DTypeError, "expected an image node"),
        (lambda x: ty.exp(ty.argmax(x)), ty.DTypeError, "floating-point inputs, and got int64"),
        (lambda x: ty.where(x, x, x), ty.DTypeError, "condition must be bool"),
        (lambda x: ty.logical_and(x, x), ty.DTypeError, "needs bool inputs"),
        (lambda x: ty.cast(x, "float64"), ty.DTypeError, "dtype must be one of"),
        (lambda x: ty.reshape(x, (5, -1)), ty.ShapeError, "cannot reshape"),
        (lambda x: ty.squeeze(x, 1), ty.ShapeError, "axis 1 .* must have size 1"),
        (lambda x: ty.transpose(x, (0, 1)), ty.ShapeError, "must name each axis"),
        (lambda x: ty.reduce_sum(x, (1, -3)), ty.ArgumentError, "one axis twice"),
        (lambda x: ty.softmax(x, 4), ty.ShapeError, "axis 4 is out of range"),
        (lambda x: ty.split(x, [1, 2]), ty.ShapeError, "cannot split 6 values"),
        (lambda x: ty.strided_slice(x, [0], [1], steps=0), ty.ArgumentError, "step cannot be 0"),
        (lambda x: ty.gather(x, [6], 1), ty.ShapeError, "out of range for axis 1"),
        (lambda x: ty.depth_to_space(x, 2), ty.ShapeError, r"multiples of \(4, 1, 1\)"),
        (lambda x: ty.pad(x, 1, "reflect"), ty.ShapeError, "reflecting by 1"),
        (lambda x: ty.group_norm(x, 4, name="g"), ty.ShapeError, "'g'.*6 channels cannot be split into 4"),
        (lambda x: ty.layer_norm(x, G[0]), ty.ShapeError, "cannot broadcast"),
        (lambda x: ty.resize(x), ty.ArgumentError, "either a size or a scale"),
        (lambda x: ty.resize(x, scale=0.5), ty.ShapeError, "cannot resize"),
        (lambda x: ty.resize(x, scale=math.inf), ty.ArgumentError, "must be finite"),
        (lambda x: ty.resize(x, 3, mode="area"), ty.ArgumentError, "mode must be one of"),
        (lambda x: ty.logarithm(x, 1), ty.ArgumentError, "base must be positive and not 1"),
        (lambda x: ty.dropout(x, 1), ty.ArgumentError, "rate must be"),
    ],
)
def test_errors_say_what_is_wrong(make, error, message):
    with pytest.raises(error, match=message):
        make(ty.tensor("x", (1, 6, 1, 4)))


def test_an_error_that_needs_sizes_names_the_node_at_compile():
    graph = Graph(ty.space_to_depth(ty.image("x", 3), 2, name="blocks"))
    with pytest.raises(ty.ShapeError, match=r"'blocks'.*\(1, 3, 4, 5\)"):
        ty.compile(graph, {"x": (1, 3, 4, 5)})


def test_indices_computed_in_a_run_cannot_read_out_of_bounds():
    y = ty.gather(
        ty.tensor("x", (3,)), ty.tensor("at", (4,), "int64") * ty.tensor("by", (), "int64"), name="y"
    )
    at = np.int64([-1, 2**62, -(2**62), 1])
    found = run(Graph(y), {"x": np.float32([1, 2, 3]), "at": at, "by": np.int64(1)})
    assert found["y"].tolist() == [3, 3, 1, 2]
