"""Beyond plain layers: sizes in floats, recurrent layers, old opsets, and unknown operators."""

import io

import numpy as np
import onnx
import pytest
import torch
from comparing import assert_close
from depth import first_of
from onnx_models import assert_matches_onnxruntime, model, random, run
from torch import nn
from torch.nn import functional as F

import tilery as ty
from tilery.dsl.onnx.registry import SUPPLIED


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def same_padding(x):
    down, across = (
        (((torch.as_tensor(n) / 2).ceil() - 1) * 2 + 3 - n).clamp(min=0).long() for n in x.shape[2:]
    )
    return F.avg_pool2d(F.pad(x, (across // 2, across - across // 2, down // 2, down - down // 2)), 3, 2)


def shortest_side(x):
    sides = torch.stack([torch.as_tensor(n) for n in x.shape[2:]]).float()
    scale = torch.min(10 / sides.min(), 16 / sides.max())
    return F.adaptive_avg_pool2d(x, 1).expand(-1, -1, *(sides * scale).round().long().unbind())


def square(x):
    side = torch.as_tensor(x.shape[2] * x.shape[3]).float().sqrt().long()
    return x.flatten(2)[..., : side * side].reshape(x.shape[0], 3, side, side)


def assigned(x):
    y = x.sigmoid()
    y[..., :2] = y[..., :2] * 2 - 0.5
    return y


def squeezed(x):
    return x.mean((2, 3), keepdim=True).squeeze(3).squeeze(2) @ torch.ones(3, 2)


def exported(function):
    file, axes = io.BytesIO(), {"x": {0: "n", 2: "h", 3: "w"}}
    example = (torch.zeros(2, 3, 9, 12),)
    torch.onnx.export(
        Function(function),
        example,
        file,
        dynamo=False,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes=axes,
    )
    return file.getvalue()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", first_of([same_padding, square, squeezed, assigned], 2))
def test_computed_sizes_follow_every_resize(function, tmp_path):
    session = ty.compile(ty.from_onnx(exported(function)), (2, 3, 9, 12), modes=["RESIZE_CHECK"])
    inputs = [random(*shape) for shape in [(3, 3, 16, 16), (1, 3, 7, 14), (2, 3, 12, 12)]]
    assert_close(session.run(inputs[0])["y"], function(torch.tensor(inputs[0])))
    session.set_mode("RESIZE_FIX")
    session.export(tmp_path / "m.so")
    for one in (session, ty.load(tmp_path / "m.so")):
        for x in inputs[1:]:
            assert_close(one.run(x)["y"], function(torch.tensor(x)))


@pytest.mark.filterwarnings("ignore")
def test_a_size_too_involved_for_generic_kernels_is_refused_and_still_resizes():
    session = ty.compile(ty.from_onnx(exported(shortest_side)), (2, 3, 9, 12), modes=["RESIZE_CHECK"])
    session.resize((3, 3, 16, 16))
    with pytest.raises(ty.UnsupportedError, match=r"node 'y': .* do without RESIZE_FIX"):
        session.set_mode("RESIZE_FIX")
    for x in (random(3, 3, 16, 16), random(1, 3, 7, 14)):
        assert_close(session.run(x)["y"], shortest_side(torch.tensor(x)))


@pytest.mark.filterwarnings("ignore")
def test_shapes_fix_what_the_import_would_guess():
    source, x = exported(lambda x: x.mean((2, 3), keepdim=True).squeeze()), random(1, 3, 4, 4)
    assert run(ty.from_onnx(source), {"x": random(2, 3, 4, 4)})["y"].shape == (2, 3)
    with pytest.raises(ty.ShapeError, match=r"Squeeze .* Import the model again"):
        run(ty.from_onnx(source), {"x": x})
    graph = ty.from_onnx(source, (1, 3, None, None))
    assert_close(run(graph, {"x": x})["y"], x.mean((0, 2, 3)))
    with pytest.raises(ty.ShapeError, match="must have size 1"):
        run(graph, {"x": random(2, 3, 4, 4)})
    for shapes, error in [({"z": (1,)}, ty.UnknownNameError), ((1, 3), ty.ShapeError), (3, ty.ArgumentError)]:
        with pytest.raises(error):
            ty.from_onnx(source, shapes)


def test_a_long_chain_of_slices_keeps_its_sizes():
    steps = " ".join(f"x{n + 1} = Slice(x{n}, one, end)" for n in range(40))
    text = f"(float[N] x0) => (float[?] y) {{ {steps} size = Shape(x40) y = Expand(half, size) }}"
    source = model(text, one=np.int64([1]), end=np.int64([-1]), half=np.float32(0.5))
    assert_matches_onnxruntime(source, {"x0": random(90)}, {"x0": random(85)})


@pytest.mark.parametrize(
    ("node", "gates"),
    first_of(
        [
            (
                'y, h, c = LSTM<hidden_size = 4, direction = "bidirectional", clip = 0.8>'
                "(x, w, r, b, n, h0, h0, p)",
                4,
            ),
            ('y, h = GRU<hidden_size = 4, direction = "bidirectional">(x, w, r, b, n, h0) c = Neg(h)', 3),
            (
                'y, h = RNN<hidden_size = 4, direction = "bidirectional",'
                ' activations = ["Softsign", "LeakyRelu"],'
                " activation_alpha = [0.2]>(x, w, r, b, n) c = Neg(h)",
                1,
            ),
        ],
        1,
    ),
)
def test_recurrent_layers(node, gates):
    shapes = {
        "w": (2, 4 * gates, 5),
        "r": (2, 4 * gates, 4),
        "b": (2, 8 * gates),
        "h0": (2, 3, 4),
        "p": (2, 12),
    }
    outputs = "float[T, 2, 3, 4] y, float[2, 3, 4] h, float[2, 3, 4] c"
    text = f"(float[T, 3, 5] x, int32[3] n) => ({outputs}) {{ {node} }}"
    source = model(text, **{name: random(*shape) / 2 for name, shape in shapes.items()})
    assert_matches_onnxruntime(source, {"x": random(6, 3, 5), "n": np.int32([6, 2, 4])})


def test_opset_6_broadcasts_from_an_axis():
    text = (
        "(float[2, 3, 3] x) => (float[2, 3, 3] y) { h = Add<broadcast = 1, axis = 1>(x, b) y = PRelu(h, b) }"
    )
    x, b = random(2, 3, 3), random(3)
    h = x + b[:, None]
    assert_close(run(ty.from_onnx(model(text, 6, b=b)), {"x": x})["y"], np.where(h > 0, h, h * b[:, None]))


def test_float64_warns_and_refuses_what_float32_cannot_hold():
    with pytest.warns(UserWarning, match="float64 values"):
        graph = ty.from_onnx(model("(double[2] x) => (double[2] y) { y = Sqrt(x) }"))
    np.testing.assert_allclose(
        run(graph, {"x": np.float64([2, 9])})["y"], np.sqrt([2.0, 9.0]), 1e-7, strict=True
    )
    with pytest.raises(ty.DTypeError, match="beyond the range of float32"):
        run(graph, {"x": np.float64([2, 1e200])})


def test_an_unknown_operator_is_cut_off_or_supplied(monkeypatch):
    source = model(
        "(float[4] x) => (float[4] y) { h = Relu(x) y = my.Wave<alpha = 2.0, terms = [1, 2]>(h, , x) }"
    )
    x = random(4)
    with pytest.raises(ty.UnsupportedError, match=r"my.Wave \(at 'y'\).*onnx_operator.*outputs=\['h'\]"):
        ty.from_onnx(source)
    assert_close(run(ty.from_onnx(source, outputs=["h"]), {"x": x})["h"], np.maximum(x, 0))
    monkeypatch.setitem(SUPPLIED, "my.Wave", None)  # so that it is taken out again

    @ty.onnx_operator("Wave", domain="my")
    def wave(a, absent, b, alpha, terms):
        assert absent is None
        return ty.elementwise(lambda v: ty.sin(v * alpha), a) + b * sum(terms)

    assert_close(run(ty.from_onnx(source), {"x": x})["y"], np.sin(np.maximum(x, 0) * 2) + 3 * x)
    ty.onnx_operator("Wave", "my")(lambda *_, **__: 3)
    with pytest.raises(ty.DTypeError, match="must return nodes"):
        ty.from_onnx(onnx.ModelProto.FromString(source.SerializeToString()))
