"""`ty.compare`."""

import numpy as np
import pytest
from networks import noise, small_graph

import tilery as ty

X = noise(1, 3, 16, 16)


def test_it_finds_the_layer_where_error_enters():
    graph = small_graph()
    exact = ty.compile(graph, X.shape)
    graph["norm1"].format = "float16"
    rounded = ty.compile(graph, X.shape)
    comparison = ty.compare({"exact": exact, "<b>half": rounded}, X)
    first, second = comparison.rows
    wanted, found = exact.run(X)["y"], rounded.run(X)["y"]
    assert (first.error, first.error_enters, first.plan_bytes) == (0, None, exact.plan.total_bytes)
    assert second.error == pytest.approx(np.abs(found - wanted).max() / np.abs(wanted).max())
    assert second.error_enters == "norm1" and second.seconds > 0
    assert "&lt;b&gt;half" in comparison._repr_html_() and "norm1" in repr(comparison)
    assert ty.compare([exact, rounded], X, locate=False).rows[1].error_enters is None


def test_it_does_not_train():
    trainer = ty.compile(ty.training_graph(ty.loss(small_graph()["y"], "mse", labels="t"), ty.SGD(0.1)))
    before = {name: array.copy() for name, array in trainer.parameters.items()}
    assert ty.compare([trainer, trainer], {"x": X, "t": X}).rows[1].error == 0
    np.testing.assert_equal(trainer.parameters, before)


def test_errors():
    with pytest.raises(ty.DTypeError, match="list or a dict of sessions"):
        ty.compare([small_graph()], X)
    with pytest.raises(ty.ArgumentError, match="at least one"):
        ty.compare([], X)
    other = ty.compile(ty.Graph(ty.relu(ty.image("x", 3), name="z")))
    with pytest.raises(ty.ArgumentError, match="name their outputs alike"):
        ty.compare([ty.compile(small_graph()), other], X)
