"""Convolutions that become cheaper ones keep their values."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close

import tilery as ty

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("joined", [False, True])
def test_a_pointwise_layer_runs_before_its_input_is_enlarged(mode, joined, target):
    inputs = {"a": noise(2, 40, 3, 4), "b": noise(2, 5, 12, 16), "c": noise(2, 32, 6, 8)} if joined else {}
    inputs = inputs or {"a": noise(2, 40, 3, 4)}
    weight, bias = noise(24, sum(x.shape[1] for x in inputs.values()), 1, 1), noise(24)
    pieces = [ty.resize(ty.tensor(name, x.shape), (12, 16), mode=mode) for name, x in inputs.items()]
    y = ty.relu(
        ty.conv(ty.concat(pieces) if joined else pieces[0], weight=weight, bias=bias, name="c1"), name="y"
    )
    session = ty.compile(ty.Graph(y), target=target)
    assert session.flops < ty.compile(ty.Graph(y), modes=["CODEGEN_DISABLE"]).flops * 0.6
    large = torch.cat(
        [F.interpolate(torch.tensor(x).double(), (12, 16), mode=mode) for x in inputs.values()], 1
    )
    for scale in (1, -2):
        session.reload({"c1.weight": weight * scale})
        wanted = F.conv2d(large, torch.tensor(weight * scale).double(), torch.tensor(bias).double())
        assert_close(session.run(inputs)["y"], wanted.relu().numpy())


def test_an_onnx_resize_that_states_its_channels():
    x, weight = noise(1, 40, 3, 4), noise(24, 40, 1, 1)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        g (float[1, 40, 3, 4] x) => (float[1, 24, 9, 12] y) <int64[4] sizes = {1, 40, 9, 12}> {
            large = Resize<mode = "linear">(x, , , sizes)
            y = Conv(large, weight)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    wanted = F.conv2d(F.interpolate(torch.tensor(x), (9, 12), mode="bilinear"), torch.tensor(weight))
    assert_close(ty.compile(ty.from_onnx(model)).run(x)["y"], wanted.numpy())


@pytest.mark.parametrize("layer", [{"padding": 1}, {"padding": (4, 0), "dilation": (1, 2), "groups": 2}])
def test_a_transposed_layer_of_stride_1_is_a_plain_one(layer, target):
    x, weight = noise(1, 32, 9, 9), noise(32, 2, 3, 4)
    y = ty.conv_transpose(ty.tensor("x", x.shape), weight=weight, bias=False, name="y", **layer)
    session = ty.compile(ty.Graph(y), target=target)
    assert "conv_transpose" not in session.stages["rewrite_convolutions"]
    wanted = F.conv_transpose2d(torch.tensor(x).double(), torch.tensor(weight).double(), **layer)
    assert_close(session.run(x)["y"], wanted.numpy())
