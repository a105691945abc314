"""A layer with much arithmetic and no fast kernel is named in a warning, once."""

import warnings

import numpy as np
import pytest
from tvm import te

import tilery as ty
from tilery import zoo


def integer_product():
    return ty.Graph(
        ty.matmul(ty.tensor("a", (None, 64), "int32"), ty.tensor("b", (64, 64), "int32"), name="counts")
    )


def tangents():
    def definition(a, b):
        k = te.reduce_axis((0, 64))
        return te.compute(a.shape, lambda i, j: te.sum(te.tan(a[i, k] - b[k, j]), axis=k))

    return ty.Graph(
        ty.compute(definition, ty.tensor("a", (None, 64)), ty.tensor("b", (64, 64)), name="slopes")
    )


def test_the_warning_names_the_node_and_each_rules_reason():
    with pytest.warns(ty.SlowPathWarning, match=r"(?s)node 'slopes'.*pipeline: tan has no vector") as caught:
        session = ty.compile(tangents(), {"a": (64, 64)})
        session.resize({"a": (80, 64)})
        results = session.clone().run({"a": np.ones((96, 64), "f"), "b": np.zeros((64, 64), "f")})
    (warning,) = caught
    assert warning.filename == __file__
    np.testing.assert_allclose(results["slopes"], 64 * np.tan(1), rtol=1e-5)


def test_nothing_is_said_of_little_work_or_of_layers_that_have_rules():
    video = ty.conv_transpose(
        ty.max_pool(ty.conv(ty.tensor("x", (1, 8, 8, 16, 16)), 16, 3, groups=2), 3), 8, 2, stride=2
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", ty.SlowPathWarning)
        ty.compile(integer_product(), {"a": (64, 64)})
        ty.compile(tangents(), {"a": (1, 64)})
        ty.compile(ty.training_graph(ty.loss(video, "mse", labels=1.0), ty.SGD(0.1)))
        ty.compile(ty.Graph(ty.gram_matrix(ty.tensor("x", (1, 64, 32, 32)))))
        ty.compile(zoo.mobilenet_v2(), (1, 3, 64, 64))
