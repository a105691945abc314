"""Filters on tensors with no elements, forwards and backwards, against PyTorch."""

import numpy as np
import pytest
import torch
from comparing import assert_close
from torch.nn import functional as F

import tilery as ty

CASES = {
    "concat": (lambda x: ty.concat([x, x], 3), lambda x: torch.cat([x, x], 3)),
    "concat across": (lambda x: ty.concat([x, x * 2], 1), lambda x: torch.cat([x, x * 2], 1)),
    "pad": (lambda x: ty.pad(x, 1, value=2), lambda x: F.pad(x, [1] * 4, value=2)),
    "tile": (lambda x: ty.tile(x, (2, 1, 1, 2)), lambda x: x.repeat(2, 1, 1, 2)),
    "upsample": (ty.upsample, lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3)),
    "flatten": (ty.flatten, lambda x: x.flatten(1)),
    "transpose": (lambda x: ty.transpose(x, (3, 1, 0, 2)), lambda x: x.permute(3, 1, 0, 2)),
    "slice": (lambda x: ty.strided_slice(x, [1], [None], [3], [2]), lambda x: x[..., 1::2]),
    "gather": (lambda x: ty.gather(x, [1, 0, 1], 2), lambda x: x[:, :, [1, 0, 1]]),
    "sum": (lambda x: ty.reduce_sum(x, (0, 3)), lambda x: x.sum((0, 3))),
    "product": (lambda x: ty.reduce_prod(x, 3), lambda x: x.prod(3)),
    "maximum": (lambda x: ty.reduce_max(x, 2), lambda x: x.amax(2)),
    "softmax": (lambda x: ty.softmax(x, 3), lambda x: x.softmax(3)),
    "matmul": (lambda x: x @ ty.transpose(x, (0, 1, 3, 2)), lambda x: x @ x.mT),
    "depth_to_space": (lambda x: ty.depth_to_space(x, 2), lambda x: F.pixel_shuffle(x, 2)),
    "layer_norm": (lambda x: ty.layer_norm(x, False, False), lambda x: F.layer_norm(x, x.shape[3:])),
}


@pytest.mark.parametrize("shape", [(0, 4, 2, 3), (2, 4, 2, 0)])
@pytest.mark.parametrize("name", CASES)
def test_a_filter_takes_an_empty_tensor(name, shape):
    ours, theirs = CASES[name]
    y = ty.identity(ours(ty.tensor("x", shape) * ty.parameter("gain", 1.0)), name="y")
    y.export = True
    with ty.compile(ty.training_graph(ty.reduce_sum(y))) as session:
        found = session.run(np.zeros(shape, np.float32))
    assert_close(found["y"], theirs(torch.zeros(shape)))
    assert found["gain.grad"] == 0
