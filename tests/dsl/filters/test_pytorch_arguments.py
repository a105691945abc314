"""A filter refuses what PyTorch's order of arguments would put in the place of something else."""

import numpy as np
import pytest

import tilery as ty

IMAGE = (2, 3, 4, 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: ty.elu(x, 1.0, False), "scale must be a number.*inplace"),
        (lambda x: ty.hard_sigmoid(x, True), "scale must be a number.*inplace"),
        (lambda x: ty.capped_relu(x, True), "cap must be a number.*inplace"),
        (lambda x: ty.reduce_sum(x, 2, 3), "keepdims must be True or False, and got 3"),
        (lambda x: ty.argmax(x, 1, "last"), "keepdims must be True or False"),
        (lambda x: ty.layer_norm(x, 5), "normalized_shape"),
        (lambda x: ty.layer_norm(x, [5], np.ones(5)), "normalized_shape"),
        (lambda x: ty.layer_norm(ty.image("open", 3), (5,)), "normalized_shape"),
        (lambda x: ty.layer_norm(x, x.shape[1:]), "normalized_shape"),
        (lambda x: ty.batch_norm(x, 3), "gamma must have shape"),
        (lambda x: ty.instance_norm(x, 3), "gamma must have shape"),
        (lambda x: ty.group_norm(x, 1, 3), "gamma must have shape"),
        (lambda x: ty.prelu(x, 3), "weight must have shape"),
        (lambda x: ty.dense(x, 5, 8), "bias must have shape"),
        (lambda x: ty.conv(x, np.ones((2, 3, 1, 1)), np.ones(2)), "must be"),
        (lambda x: ty.max_pool(x, 2, 2, 0, True), "dilation must be an integer"),
    ],
)
def test_misplaced_arguments_are_refused(make, message):
    with pytest.raises(ty.TileryError, match=message):
        make(ty.tensor("x", IMAGE))


@pytest.mark.parametrize("gamma", [2.0, 3, [2, 2], [2.0]])
def test_a_gamma_that_is_no_shape_is_taken(gamma):
    x = ty.tensor("x", (2, 2))
    np.testing.assert_array_equal(ty.layer_norm(x, gamma).filter.parameters["gamma"].value, gamma)
