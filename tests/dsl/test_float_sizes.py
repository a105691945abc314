"""Sizes that come from floats: as ONNX Runtime rounds them in a model, and as PyTorch does in `resize`."""

import io
import math

import numpy as np
import pytest
import torch
from comparing import assert_close
from depth import first_of, thorough
from onnx_models import assert_matches_onnxruntime, model, random, reference, run
from torch.nn import functional as F

import tilery as ty
from tilery.dsl.symbolic import dims

ROW = "(float[1,1,1,W] x) => (float[?,?,?,?] y)"
SCALES = [1333 / 1200, 800 / 427, 0.7, 0.29, 0.58, 1.1, 1.15, 2.3, 1 / 3, 2 / 3, 1 / 49, 2**0.5, 1.5, 1e-4]


def width_at(graph, width):
    """By the formula that a kernel for open sizes would use."""
    return dims.evaluate(graph["y"].shape[-1], {graph["x"].axes[-1]: width})


def widths_for(scale):
    """Those whose product is nearest to a whole number, where rounding decides, and some others."""
    widths = np.arange(4 + math.ceil(1 / scale), 6000 + math.ceil(4 / scale))
    misses = np.abs(widths * scale - np.round(widths * scale))
    return sorted({*widths[np.argsort(misses, kind="stable")[:40]].tolist(), *widths[::997].tolist()})


def assert_same_widths(source, widths):
    graph = ty.from_onnx(source)
    wanted = [reference(source, {"x": np.zeros((1, 1, 1, n), np.float32)})["y"].shape[-1] for n in widths]
    assert [width_at(graph, n) for n in widths] == wanted


def generic(graph, target="llvm", widths=(1200, 40)):
    session = ty.compile(graph, target=target, modes=["RESIZE_CHECK"])
    for width in widths:
        session.resize({"x": (1, 1, 1, width)})
    session.set_mode("RESIZE_FIX")
    return session


@pytest.mark.parametrize("scale", SCALES)
def test_resize_gives_onnxruntimes_size(scale):
    source = model(f"{ROW} {{ y = Resize(x, , scales) }}", scales=np.float32([1, 1, 1, scale]))
    assert_same_widths(source, widths_for(scale))


@pytest.mark.parametrize(("opset", "operator"), [(9, "Upsample"), (10, "Resize")])
def test_old_operators_give_onnxruntimes_size(opset, operator):
    for old, new in np.sort(np.random.default_rng(0).integers(2, 2000, (100, 2))).tolist():
        scales = np.float32([1, 1, 1, new / old])
        assert_same_widths(model(f"{ROW} {{ y = {operator}(x, scales) }}", opset, scales=scales), [old])


def sized_by(chain, scale):
    """`chain` computes the float `m` from the width `n`."""
    text = f"""{ROW} {{ width = Shape<start=3>(x) n = Cast<to=1>(width) {chain} new = Cast<to=7>(m)
        sizes = Concat<axis=0>(ones, new) y = Resize<mode="linear">(x, , , sizes) }}"""
    return model(text, s=np.float32([scale]), k=np.float32([800]), ones=[1, 1, 1])


CHAINS = [
    "a = Mul(n, s) m = Floor(a)",
    "m = Mul(s, n)",
    "a = Mul(n, s) m = Ceil(a)",
    "a = Div(n, s) m = Floor(a)",
    "a = Div(k, n) m = Mul(a, n)",
    "a = Mul(n, s) m = Div(a, s)",
    "a = Add(n, s) b = Mul(a, s) c = Mul(s, s) d = Sub(b, c) m = Ceil(d)",
]


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("scale", [0.7, 0.58, 1.15, 1333 / 1200])
def test_size_arithmetic_rounds_as_float32(chain, scale):
    assert_same_widths(sized_by(chain, scale), [*widths_for(scale), *widths_for(1 / scale)])


@pytest.mark.parametrize("chain", CHAINS[::4])
def test_kernels_for_open_sizes_round_alike(chain, target):
    source = sized_by(chain, 0.58)
    with generic(ty.from_onnx(source), target) as session:
        for width in (50, 100, 150, 11, 22, 91, 47):
            x = {"x": random(1, 1, 1, width)}
            assert_close(session.run(x)["y"], reference(source, x)["y"], 1e-4)


@pytest.mark.parametrize("chain", CHAINS[::4])
@thorough
def test_a_saved_and_exported_model_rounds_alike(chain, tmp_path):
    source = sized_by(chain, 0.58)
    ty.from_onnx(source).save(tmp_path / "m.tilery")
    with generic(ty.Graph.load(tmp_path / "m.tilery")) as session:
        session.export(tmp_path / "m.so")
    with ty.load(tmp_path / "m.so") as loaded:
        for width in range(4, 200):
            x = {"x": random(1, 1, 1, width)}
            assert_close(loaded.run(x)["y"], reference(source, x)["y"], 1e-4)


@pytest.mark.parametrize("mode", first_of(["linear", "cubic"], 1))
def test_a_ratio_of_sizes_resamples_as_onnxruntime(mode, target):
    text = f'{ROW} {{ y = Resize<mode="{mode}">(x, , scales) }}'
    source = model(text, scales=np.float32([1, 1, 1, 1333 / 1200]))
    assert_matches_onnxruntime(source, {"x": random(1, 1, 1, 1200)}, tolerance=1e-3)
    with generic(ty.from_onnx(source), target) as session:
        for width in (1200, 2400, 8, 9, 10):  # of which 8 and 9 stay as they are, and are copied
            x = {"x": random(1, 1, 1, width)}
            assert_close(session.run(x)["y"], reference(source, x)["y"], 1e-3)


@pytest.mark.parametrize(("start", "step"), [(0, 0.7), (0.1, 0.3), (-1, 0.1), (0, 1 / 3), (0.5, 1)])
def test_a_float_range_has_onnxruntimes_length(start, step):
    text = f"""{ROW} {{ width = Shape<start=3>(x) one = Squeeze(width) n = Cast<to=1>(one)
        r = Range(start, n, step) y = Unsqueeze(r, axes) }}"""
    source = model(text, start=np.float32(start), step=np.float32(step), axes=[0, 1, 2])
    assert_same_widths(source, [*range(1, 30), 700, 7000])


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_a_kept_aspect_ratio_gives_onnxruntimes_size(policy):
    for height, width, wanted in np.random.default_rng(0).integers(4, 40, (150, 3)).tolist():
        wanted = 2 * wanted + 1  # so that the other size is often a whole number and a half
        text = f"""(float[1,1,{4 * height},{2 * height * (width % 4 * 2 + 1)}] x) => (float[?,?,?,?] y) {{
            y = Resize<axes=[2,3], keep_aspect_ratio_policy="{policy}">(x, , , sizes) }}"""
        source = model(text, 18, sizes=[wanted, 1000 if policy == "not_larger" else 1])
        graph = ty.from_onnx(source)
        assert graph["y"].shape == reference(source, {"x": random(*graph["x"].shape)})["y"].shape


@pytest.mark.filterwarnings("ignore")
def test_a_recomputed_scale_factor_follows_a_resize():
    file, layer = io.BytesIO(), torch.nn.Upsample(scale_factor=(1, 0.58), recompute_scale_factor=True)
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {3: "width"}}}
    torch.onnx.export(layer, (torch.zeros(1, 1, 1, 9),), file, dynamo=False, **names)
    assert_same_widths(file.getvalue(), widths_for(0.58))


@pytest.mark.parametrize("scale", SCALES)
def test_the_filter_gives_pytorchs_size(scale):
    graph = ty.Graph(ty.resize(ty.image("x", 1, 1), scale=(1, scale), name="y"))
    for width in widths_for(scale):
        wanted = F.interpolate(torch.zeros(1, 1, 1, width), scale_factor=(1, scale)).shape[3]
        assert ty.resize(ty.image("x", 1, 1, width), scale=(1, scale)).shape[3] == wanted
        assert width_at(graph, width) == wanted


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_the_filter_treats_an_axis_that_keeps_its_size_as_pytorch(mode, antialias):
    x, options = random(1, 2, 8, 25), {"mode": mode, "antialias": antialias and mode != "nearest"}
    found = run(ty.Graph(ty.resize(ty.image("x", 2), scale=(1.1, 1.16), name="y", **options)), {"x": x})["y"]
    assert_close(found, F.interpolate(torch.tensor(x).double(), scale_factor=(1.1, 1.16), **options))


def test_the_filter_repeats_an_axis_that_doubles_as_pytorch():
    x, y = random(1, 2, 9, 10), ty.resize(ty.image("x", 2), scale=2.1, mode="nearest", name="y")
    assert_close(run(ty.Graph(y), {"x": x})["y"], F.interpolate(torch.tensor(x), scale_factor=2.1))


@thorough
def test_the_filters_gradient_follows_its_size():
    y = ty.resize(ty.image("x", 1, 1) * ty.parameter("gain", 1.0), scale=(1, 0.29), name="y")
    graph = ty.training_graph(ty.reduce_sum(y * y))
    graph["x.grad"].export = True
    with generic(graph) as session:
        for width in (100, 200, 300, 31):
            x = torch.tensor(random(1, 1, 1, width), dtype=torch.float64, requires_grad=True)
            F.interpolate(x, scale_factor=(1, 0.29), mode="bilinear").square().sum().backward()
            assert_close(session.run(random(1, 1, 1, width))["x.grad"], x.grad)
