"""Files from ONNX Runtime's quantizer, and the integer operators, against ONNX Runtime and NumPy."""

import numpy as np
import onnx
import pytest
from comparing import relative_rms
from depth import first_of, one_in
from onnx_models import model, random, run

import tilery as ty

NETWORK = """(float[N,3,16,16] x) => (float[N,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(a)
    d = Conv<pads=[1,1,1,1], group=16>(r, w2)  g = Sigmoid(d)  m = Mul(d, g)
    c = Conv(m, w3, b1)  s = Add(c, r)  k = LeakyRelu<alpha=0.1>(s)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(k)
    q = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,0,0], count_include_pad=1>(s)
    j = Concat<axis=1>(p, q)  t = ConvTranspose<strides=[2,2]>(j, w4)
    o = GlobalAveragePool(t)  f = Flatten(o)  h = MatMul(f, w5)  e = Softmax(h)
    y = Gemm<transB=1>(e, w6, b6)
}"""
"""The average is of nine codes, since one of four often lies halfway between two, and may take either."""
SHAPES = {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1), "w4": (32, 8, 2, 2)}
SHAPES |= {"w5": (8, 12), "w6": (10, 12), "b6": (10,)}


def by_definition(path, inputs):
    """Unoptimized, so that it has no kernel that saturates."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options).run(None, inputs)[0]


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    first_of(
        [
            ("QDQ", "QInt8", "QInt8", True),
            ("QOperator", "QUInt8", "QUInt8", False),
            ("dynamic", "QUInt8", "QUInt8", False),
            ("QDQ", "QUInt8", "QInt8", False),
            ("QDQ", "QUInt8", "QUInt8", True),
            ("QOperator", "QInt8", "QInt8", True),
        ],
        3,
    ),
)
@one_in(3)
def test_files_from_onnx_runtimes_quantizer(form, activations, weights, per_channel, tmp_path):
    from onnxruntime import quantization as q

    source, path, x = (
        model(NETWORK, **{k: random(*s) / 3 for k, s in SHAPES.items()}),
        tmp_path / "q.onnx",
        random(4, 3, 16, 16),
    )
    del source.opset_import[1]

    class Reader(q.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    if form == "dynamic":
        q.quantize_dynamic(source, path, weight_type=q.QuantType[weights])
    else:
        types = {"activation_type": q.QuantType[activations], "weight_type": q.QuantType[weights]}
        q.quantize_static(source, path, Reader(), q.QuantFormat[form], per_channel=per_channel, **types)
    with ty.compile(ty.from_onnx(path), x.shape) as session:
        assert relative_rms(session.run(x)["y"], by_definition(path, {"x": x})) < 5e-3
        assert sum(" in int" in step.schedule for step in session.kernels) >= 3
    assert ty.check(path, {"x": x})


@pytest.mark.parametrize("depth", [200, 5000, 30000])
@pytest.mark.parametrize("is_constant", [True, False])
def test_integer_products_are_exact_to_the_last_bit(depth, is_constant):
    generator = np.random.default_rng(depth)
    a, b = (
        generator.integers(200, 256, (3, depth), np.uint8),
        generator.integers(-128, -90, (depth, 5), np.int8),
    )
    zeros = {"az": np.uint8([0, 1, 2]), "bz": np.int8([127, 0, 3, -128, 100])}
    inputs = f"uint8[3,{depth}] a" + ("" if is_constant else f", int8[{depth},5] b")
    text = f"({inputs}) => (int32[3,5] y) {{ y = MatMulInteger(a, b, az, bz) }}"
    given = {"b": b} if is_constant else {}
    feeds = {"a": a} if is_constant else {"a": a, "b": b}
    found = run(ty.from_onnx(model(text, **zeros, **given)), feeds)["y"]
    wanted = (a.astype(int) - zeros["az"][:, None]) @ (b.astype(int) - zeros["bz"])
    np.testing.assert_array_equal(found, wanted.astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"s": np.float32(1), "z": np.int64(0)}, ty.UnsupportedError, "codes of int64 are not supported"),
        ({"s": np.ones(5, np.float32), "z": np.zeros(5, np.uint8)}, ty.ShapeError, "cannot broadcast"),
        ({"s": np.ones((4, 2, 3), np.float32), "z": np.uint8(0)}, ty.ShapeError, "does not fit an input"),
        (
            {"s": np.float32(1), "z": onnx.helper.tensor_dtype_to_np_dtype(22).type(0)},
            ty.UnsupportedError,
            "int4",
        ),
    ],
)
def test_other_codes_and_bad_scales_are_refused_by_name(settings, error, message):
    text = "(float[2,3] x) => (float[2,3] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    with pytest.raises(error, match=message):
        ty.from_onnx(model(text, 21, **settings))
