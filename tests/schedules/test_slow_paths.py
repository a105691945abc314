"""A layer with much arithmetic and no fast kernel is named in a warning, once."""

import warnings

import numpy as np
import pytest

import tilery as ty
from tilery import zoo


def integer_product():
    return ty.Graph(
        ty.matmul(ty.tensor("a", (None, 64), "int32"), ty.tensor("b", (64, 64), "int32"), name="counts")
    )


def test_the_warning_names_the_node_and_each_rules_reason():
    with pytest.warns(ty.SlowPathWarning, match=r"(?s)node 'counts'.*batched: it is over integers") as caught:
        session = ty.compile(integer_product(), {"a": (64, 64)})
        session.resize({"a": (80, 64)})
        results = session.clone().run({"a": np.ones((96, 64), np.int32), "b": np.ones((64, 64), np.int32)})
    (warning,) = caught
    assert warning.filename == __file__
    assert (results["counts"] == 64).all()


def test_nothing_is_said_of_little_work_or_of_layers_that_have_rules():
    video = ty.conv_transpose(
        ty.max_pool(ty.conv(ty.tensor("x", (1, 8, 8, 16, 16)), 16, 3, groups=2), 3), 8, 2, stride=2
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", ty.SlowPathWarning)
        ty.compile(integer_product(), {"a": (1, 64)})
        ty.compile(ty.training_graph(ty.loss(video, "mse", labels=1.0), ty.SGD(0.1)))
        ty.compile(ty.Graph(ty.gram_matrix(ty.tensor("x", (1, 64, 32, 32)))))
        ty.compile(zoo.mobilenet_v2(), (1, 3, 64, 64))
