"""ONNX files as exporters write them, and files that are wrong."""

import io
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from comparing import assert_close
from depth import first_of, one_in
from onnx_models import assert_matches_onnxruntime, model, random, reference, run, sample_file
from torch import nn
from torch.nn import functional as F

import tilery as ty
from benchmarks.light_models import light_models, seeded
from tilery import checking

CONV = "(float[N,3,H,W] x) => (float[N,4,A,B] y) { h = Conv(x, w, b) y = Relu(h) }"


def conv_model(dtype=np.float32):
    text = CONV.replace("float", "float16") if dtype == np.float16 else CONV
    return model(text, w=random(4, 3, 3, 3).astype(dtype), b=random(4).astype(dtype))


def kinds(graph):
    return [node.filter.kind for node in graph.nodes() if isinstance(node, ty.ImageNode) and node.filter]


def test_describing_a_graph_imports_neither_onnx_nor_tvm():
    code = (
        "import sys, tilery; tilery.exp(tilery.image('x') + 1); assert not {'onnx', 'tvm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_names_become_handles_and_parameters(tmp_path):
    onnx.save(conv_model(), tmp_path / "m.onnx")
    for source in (conv_model(), conv_model().SerializeToString(), tmp_path / "m.onnx", f"{tmp_path}/m.onnx"):
        graph = ty.from_onnx(source)
        assert (set(graph), list(graph.parameters)) == ({"x", "w", "b", "h", "y"}, ["w", "b"])


def test_initializers_reload_through_their_aliases():
    text = "(float[2] x) => (float[2] y) { same = Identity(w) h = Mul(x, w) y = Add(h, same) }"
    with ty.compile(ty.from_onnx(model(text, w=np.float32([1, 2])))) as session:
        session.reload({"w": np.float32([3, 4])})
        assert session.run(np.float32([1, 2]))["y"].tolist() == [6, 12]


def test_an_initializer_that_is_built_into_a_filter_is_not_a_parameter():
    text = "(float[2] x) => (float[2] y) { h = Clip(x, , six) y = Div(h, six) }"
    assert not ty.from_onnx(model(text, six=np.float32(6))).parameters


def test_several_inputs_and_outputs_keep_their_order():
    source = model(
        """(float[2] b, float[2] unused, float[2] a, float[2] w) => (float[2] z, float[2] y, float[2] a,
        int64[1] size, float[2] c) { y = Sub(a, b) z = Mul(y, w) size = Shape(z)
        c = Constant<value_floats=[1.0, 2.0]>() }""",
        w=random(2),
    )
    assert [node.handle for node in ty.from_onnx(source).inputs] == ["b", "unused", "a"]
    assert_matches_onnxruntime(source, {"a": random(2, seed=1), "b": random(2, seed=2), "unused": random(2)})


def test_symbolic_negative_and_missing_sizes_are_open():
    source = model("(float[N,3,?,5] x) => (float[?,?,?,?] y) { y = Relu(x) }")
    source.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1
    assert [isinstance(n, int) for n in ty.from_onnx(source)["x"].shape] == [False, True, False, False]


def test_shapes_override_declared_sizes_through_shape_arithmetic():
    text = """(float[1,2,4,4] x) => (float[?,?] y) { s = Shape(x) n = Gather(s, first)
        t = Concat<axis=0>(n, rest) y = Reshape(x, t) }"""
    graph, x = ty.from_onnx(model(text, first=[0], rest=[-1])), random(3, 2, 5, 6)
    assert_close(run(graph, {"x": x})["y"], x.reshape(3, -1))


def test_an_override_is_refused_where_the_import_relied_on_a_size():
    graph = ty.from_onnx(model("(float[1,3] x) => (float[3] y) { y = Squeeze(x) }"))
    assert run(graph, {"x": random(1, 5)})["y"].shape == (5,)
    with pytest.raises(ty.ShapeError, match="Squeeze 'y' works only at the declared"):
        ty.compile(graph, {"x": (1, 1)})


def test_the_shape_of_a_broadcast_follows_whichever_side_is_larger():
    source = model("(float[A] a, float[B] b) => (int64[1] y) { c = Add(a, b) y = Shape(c) }")
    assert_matches_onnxruntime(source, {"a": random(1), "b": random(4)}, {"a": random(4), "b": random(1)})


def test_a_large_constant_is_not_folded():
    text = "(float[1] x) => (float[?,?] y) { c = ConstantOfShape(size) y = Add(x, c) }"
    assert kinds(ty.from_onnx(model(text, size=[10**6, 10**6]))) == ["expand", "add"]


def test_a_setting_may_come_from_any_constant_operator():
    text = "(float[1,1,2,2] x) => (float[?,?,?,?] y) { scales = Relu(raw) y = Resize(x, , scales) }"
    assert_matches_onnxruntime(model(text, raw=np.float32([1, 1, 2, 3])), {"x": random(1, 1, 2, 2)})


@pytest.mark.parametrize(
    ("opset", "body", "initializers"),
    [
        (7, 'y = Upsample<scales=[1.0, 1.0, 2.0, 1.5], mode="linear">(x)', {}),
        (9, "y = Upsample(x, s)", {"s": np.float32([1, 1, 2.5, 2])}),
        (10, "y = Resize(x, s)", {"s": np.float32([1, 1, 0.6, 1.5])}),
        (
            11,
            'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, e, s)',
            {"e": np.float32([]), "s": np.float32([1, 1, 0.6, 1.5])},
        ),
        (13, 'y = Resize<mode="linear">(x, , s)', {"s": np.float32([1, 1, 0.7, 1 / 3])}),
        (13, 'y = Resize<mode="cubic">(x, , , s)', {"s": [2, 4, 7, 11]}),
        (9, "y = Slice<starts=[1, -4], ends=[1000, -1], axes=[2, 3]>(x)", {}),
        (13, "y = Slice(x, a, b, c, d)", {"a": [-1], "b": [-(2**63)], "c": [3], "d": [-2]}),
        (9, "y = Pad<pads=[0, 0, 1, -1, 0, 0, 2, 3], value=2.0>(x)", {}),
        (13, "y = Slice(x, a, b, c, d)", {"a": [-9], "b": [-(2**63)], "c": [3], "d": [-1]}),
        (9, "y = Clip<min=-0.5>(x)", {}),
        (9, "y = Softmax(x)", {}),
        (11, "y = LogSoftmax<axis=2>(x)", {}),
        (11, "h = Unsqueeze<axes=[0, -1]>(x) y = Squeeze<axes=[0, 5]>(h)", {}),
        (11, "a, y = Split<axis=2, split=[3, 7]>(x)", {}),
        (11, "y = ReduceSum<axes=[1, -1]>(x)", {}),
        (7, "y = BatchNormalization<spatial=0>(x, g, g, g, g)", {"g": np.abs(random(4, 10, 6))}),
        (9, "y = PRelu(x, s)", {"s": random(4, 1, 1)}),
        (11, 'y = Conv<auto_pad="SAME_LOWER", strides=[2, 2], group=2>(x, w)', {"w": random(6, 2, 3, 2)}),
        (11, "y = ConvTranspose<output_shape=[20, 12], strides=[2, 2]>(x, w)", {"w": random(4, 2, 3, 3)}),
        (13, "y = MatMul(x, w)", {"w": random(6, 5)}),
        (13, "y = LRN<size=3, beta=0.6, alpha=0.5>(x)", {}),
    ],
)
def test_operators_across_opsets(opset, body, initializers):
    source = model(f"(float[2,4,10,6] x) => (float[?,?,?,?] y) {{ {body} }}", opset, **initializers)
    assert_matches_onnxruntime(source, {"x": random(2, 4, 10, 6)})


@pytest.mark.parametrize("batch", [0, 1])
def test_gather_nd_follows_open_sizes(batch):
    source = model(
        f"(float[2, h, w, 3] x, int64[2, n, 2] i) => (float[] y) {{ y = GatherND<batch_dims={batch}>(x, i) }}"
    )
    picks = np.random.default_rng(0).integers(-2, 2, (2, 5, 2))
    feeds = [{"x": random(2, 4, 3, 3), "i": picks}, {"x": random(2, 2, 7, 3), "i": picks[:, :1]}]
    assert_matches_onnxruntime(source, *feeds)


def test_gather_nd_refuses_a_coordinate_that_would_spill_into_the_next_row():
    spilling = np.array([[0, 3]])
    with pytest.raises(ty.ShapeError, match="out of range"):
        ty.from_onnx(model("(float[2, 3] x) => (float[] y) { y = GatherND(x, i) }", i=spilling))
    fed = ty.from_onnx(model("(float[2, 3] x, int64[1, 2] i) => (float[] y) { y = GatherND(x, i) }"))
    with pytest.raises(ty.TileryError, match="holds the index 3"):
        run(fed, {"x": random(2, 3), "i": spilling})


def test_group_normalization_in_opset_18_has_parameters_for_each_group():
    text = "(float[2,6,3] x) => (float[2,6,3] y) { y = GroupNormalization<num_groups=2>(x, g, b) }"
    x, g, b = random(2, 6, 3), random(2), random(2, seed=1)
    expected = F.group_norm(torch.tensor(x), 2, torch.tensor(g.repeat(3)), torch.tensor(b.repeat(3)))
    assert_close(run(ty.from_onnx(model(text, 18, g=g, b=b)), {"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("body", "row", "expected"),
    [
        (
            "AveragePool<kernel_shape=[1,2], strides=[1,2], ceil_mode=1, count_include_pad=1>(x)",
            [1, 2, 3],
            [1.5, 3],
        ),
        (
            "AveragePool<kernel_shape=[1,2], strides=[1,2], ceil_mode=1, pads=[0,1,0,1]>(x)",
            [1, 2, 3],
            [1, 2.5],
        ),
        (
            "MaxPool<kernel_shape=[1,2], strides=[1,2], ceil_mode=1, pads=[0,1,0,1]>(x)",
            [-1, -2, -3],
            [-1, -2],
        ),
        ('Resize<mode="linear">(x, , little)', [0, 1, 2], [0, 0.5, 7 / 6, 11 / 6]),
        ("Resize(x, , much)", [0, 1, 2], [0, 0, 0, 1, 1, 2, 2]),
        ("ConvTranspose<strides=[1,2], pads=[0,1,0,1], output_padding=[0,1]>(x, w)", [1, 2], [2, 5, 4, 6]),
        ('ConvTranspose<strides=[1,2], auto_pad="SAME_UPPER">(x, w)', [1, 2], [1, 2, 5, 4]),
    ],
)
def test_edges_that_other_engines_got_wrong(body, row, expected):
    arrays = {"w": [[[[1, 2, 3]]]], "little": [1, 1, 1, 1.5], "much": [1, 1, 1, 2.5]}
    text = f"(float[1,1,1,W] x) => (float[1,1,1,?] y) {{ y = {body} }}"
    graph = ty.from_onnx(model(text, **{name: np.float32(values) for name, values in arrays.items()}))
    assert_close(run(graph, {"x": np.float32([[[row]]])})["y"], np.float32([[[expected]]]))


class Style(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.ReflectionPad2d(1),
            nn.Conv2d(3, 4, 3),
            nn.InstanceNorm2d(4, affine=True),
            nn.ReLU6(),
            nn.Upsample(scale_factor=2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(4, 5),
        )


class Shapely(nn.Module):
    """Everything in it is sized by the input."""

    def __init__(self):
        super().__init__()
        self.conv, self.group, self.layer = nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.LayerNorm(8)

    def forward(self, x):
        h = F.hardswish(self.group(self.conv(x)))
        n, c, height, width = h.shape
        h = h.view(n, 2, c // 2, height, width).transpose(1, 2).reshape(n, -1, height, width)
        tokens = F.gelu(self.layer(h.flatten(2).transpose(1, 2)))
        tokens = (tokens @ tokens.transpose(1, 2) / (height * width)).softmax(-1) @ tokens
        h = tokens.transpose(1, 2).reshape(n, c, height, width) + torch.arange(width)
        a, b = F.silu(h).chunk(2, 1)
        h = F.pad(a * b.mean((2, 3), keepdim=True).expand(-1, -1, height, width), [0, x.shape[3] - width])
        return F.interpolate(h, x.shape[2:], mode="bilinear"), F.pixel_shuffle(a, 2)[..., 1 : width - 1]


def exported(module, dynamo, **options):
    x = torch.zeros(2, 3, 12, 16)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            sizes = [dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)]
            return torch.onnx.export(module.eval(), (x,), input_names=["x"], dynamic_shapes=sizes).model_proto
        file, axes = io.BytesIO(), {"x": {0: "n", 2: "h", 3: "w"}}
        torch.onnx.export(
            module.eval(), (x,), file, input_names=["x"], dynamic_axes=axes, dynamo=False, **options
        )
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("network", [Style, Shapely])
@one_in(3)
def test_both_pytorch_exporters_follow_a_resize(network, dynamo):
    torch.manual_seed(0)
    module = network()
    graph = ty.from_onnx(exported(module, dynamo))
    with ty.compile(graph, {"x": (2, 3, 12, 16)}) as session:
        for x in (random(2, 3, 12, 16), random(3, 3, 9, 11)):
            expected = module.double()(torch.tensor(x).double())
            expected = expected if isinstance(expected, tuple) else [expected]
            for found, wanted in zip(session.run({"x": x}).values(), expected, strict=True):
                assert_close(found, wanted.detach(), 1e-4)


@pytest.mark.parametrize("opset", [9, 11, 17])
def test_padding_upsampling_and_dense_take_their_fast_forms(opset):
    found = kinds(ty.from_onnx(exported(Style(), dynamo=False, opset_version=opset)))
    assert found == ["pad", "conv", "instance_norm", "clip", "upsample", "reduce_mean", "flatten", "dense"]


def test_float16_model():
    x = random(1, 3, 6, 6).astype(np.float16)
    assert_matches_onnxruntime(conv_model(np.float16), {"x": x}, tolerance=2e-3)


def test_a_cast_to_float16_rounds():
    source = model("(float[9] x) => (float[9] y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }")
    x = random(9)
    np.testing.assert_array_equal(run(ty.from_onnx(source), {"x": x})["y"], x.astype(np.float16))


def test_mnist_matches_onnxruntime():
    assert_matches_onnxruntime(sample_file("mnist.onnx"), {"Input3": random(1, 1, 28, 28)})


def test_candy_matches_onnxruntime():
    photo = np.random.default_rng(0).uniform(0, 255, (1, 3, 720, 720)).astype(np.float32)
    assert_matches_onnxruntime(sample_file("candy.onnx"), {"inputImage": photo}, tolerance=1e-4)


@pytest.mark.parametrize("name", first_of(["squeezenet", "shufflenet", "inception_v1"], 1))
def test_light_networks_match_onnxruntime(name):
    assert name in light_models()
    source = seeded(name)
    assert_matches_onnxruntime(source, {source.graph.input[0].name: random(1, 3, 224, 224)}, tolerance=1e-4)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder" / "m.onnx"
    path.parent.mkdir()
    onnx.save(conv_model(), path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


def test_external_data(external):
    x = {"x": random(1, 3, 5, 5)}
    assert_close(run(ty.from_onnx(external), x)["y"], reference(conv_model(), x)["y"])
    with pytest.raises(ty.FileError, match="pass the model's path"):
        ty.from_onnx(onnx.load(external, load_external_data=False))


def test_external_data_that_is_short_or_missing(external):
    data = external.with_name("m.data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ty.FileError, match=r"'m\.data', is truncated"):
        ty.from_onnx(external)
    data.unlink()
    with pytest.raises(ty.FileError, match=r"'m\.data', is missing"):
        ty.from_onnx(external)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, how):
    outside = external.with_name("m.data").rename(tmp_path / "m.data")
    external.with_name("link").symlink_to(outside)
    source = onnx.load(external, load_external_data=False)
    location = {"relative": "../m.data", "absolute": str(outside), "link": "link"}[how]
    source.graph.initializer[0].external_data[0].value = location
    external.write_bytes(source.SerializeToString())
    with pytest.raises(ty.FileError, match="outside the model's folder"):
        ty.from_onnx(external)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (conv_model().SerializeToString()[:200], "is truncated"),
        (b"", "not an ONNX model: it is empty"),
        (b"hello, world", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=["truncated", "empty", "text", "pointer"],
)
def test_files_that_are_not_models(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(ty.GraphError, match=message):
        ty.from_onnx(tmp_path / "m.onnx")


def test_a_missing_file(tmp_path):
    with pytest.raises(ty.FileError, match="no such file"):
        ty.from_onnx(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (
            "a = Det(x) b = my.Relu(a) c = Det(b) y = Hardmax(c)",
            ty.UnsupportedError,
            r"Det \(at 'a', 'c'\), my.Relu \(at 'b'\). Supply",
        ),
        ("y = Relu<slope=1.0>(x)", ty.UnsupportedError, "Relu 'y': the attribute 'slope'"),
        ("y = Affine<gamma=1.0>(x)", ty.UnsupportedError, "the attribute 'gamma'"),
        ('y = DepthToSpace<blocksize=2, mode="odd">(x)', ty.UnsupportedError, "mode='odd'"),
        ("y = Cast<to=14>(x)", ty.UnsupportedError, "tensors of complex64"),
        ("s = Cast<to=7>(x) y = Reshape(x, s)", ty.UnsupportedError, "'s' must be a constant"),
        ("a = Add(x, y) y = Relu(a)", ty.GraphError, "cycle: '.' -> '.' -> '.'"),
        ("y = Relu(z)", ty.GraphError, "reads 'z', which nothing defines"),
        ("y = Relu(x) y = Tanh(x)", ty.GraphError, "'y' is defined twice"),
        ("y = Add(x)", ty.GraphError, "cannot take 1 inputs"),
        ("y = Concat(x, x)", ty.GraphError, "lacks the attribute 'axis'"),
        ("y = Softmax<axis=1.0>(x)", ty.GraphError, "wrong type"),
        ("y = MatMul(x, x)", ty.ShapeError, "MatMul 'y': cannot multiply"),
    ],
)
def test_refusals_name_the_cause(body, error, message):
    with pytest.raises(error, match=message):
        ty.from_onnx(model(f"(float[2,3] x) => (float[2,3] y) {{ {body} }}"))


@pytest.mark.parametrize("opset", [5, 1000])
def test_an_unknown_opset_is_refused(opset):
    with pytest.raises(ty.UnsupportedError, match=f"opset {opset}"):
        ty.from_onnx(model("(float[2] x) => (float[2] y) { y = Relu(x) }", opset))


def test_check_passes_a_right_model():
    report = ty.check(conv_model(), random(1, 3, 6, 6))
    assert report and [node.handle for node in report.nodes] == ["h", "y"]
    assert "All 2 values match" in repr(report)


def test_check_names_the_first_node_to_differ(monkeypatch):
    text = "(float[9] x) => (float[9] y) { a = Neg(x) b = Relu(a) y = Exp(b) }"
    wrong = model(text.replace("Relu", "Abs"))
    monkeypatch.setattr(checking, "from_onnx", lambda _: ty.from_onnx(wrong))
    report = ty.check(model(text), {"x": random(9)})
    assert not report and report.first_difference.handle == "b"
    assert "first node to differ from ONNX Runtime is Relu 'b'" in repr(report)


def test_check_without_onnxruntime_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ty.ToolchainError, match="pip install onnxruntime"):
        ty.check(conv_model(), random(1, 3, 6, 6))
