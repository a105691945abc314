"""ONNX's quantized operators, and ONNX Runtime's. Most are a float operator between the two conversions."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from tilery.dsl import filters, formats
from tilery.dsl.errors import GraphError, ShapeError, UnsupportedError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.convolution import Conv
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.quantization import CODE_RANGES, Centre, Dequantize, Quantize
from tilery.dsl.filters.reshaping import Crop, Reshape
from tilery.dsl.nodes import ConstantNode, ImageNode
from tilery.dsl.onnx import files, layers
from tilery.dsl.onnx.call import Call, Operator, Outputs
from tilery.dsl.onnx.known import Known
from tilery.dsl.onnx.scope import computed_type
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size

EXACT_IN_FLOAT32 = 2**24
"""A float32 holds every integer up to this."""


def _setting(call: Call, position: int, rank: int, axis: int | None) -> ImageNode:
    """A scale or a zero point, shaped to broadcast. A vector of them lies along `axis`."""
    value = call.value(position)
    shape = value.array.shape if isinstance(value, Known) else value.shape
    if dims.volume(shape) == 1:
        shape = ()
    elif len(shape) == 1 and axis is not None:
        if not -rank <= axis < rank:
            raise ShapeError(f"has no axis {axis}, since its input has {rank}")
        shape = (*shape, *(1,) * (rank - 1 - axis % rank))
    if not isinstance(value, Known) or value.is_open:
        return call[position] if call[position].shape == shape else apply(Reshape(shape), call[position])
    array = formats.frozen_array(
        value.array.reshape(dims.evaluate_shape(shape, {})), computed_type(value.dtype)
    )
    # Equal ones share a node, which tells the compiler that two conversions cancel.
    return call.scope.constants.setdefault(
        (array.dtype.name, array.shape, array.tobytes()), ConstantNode(array)
    )


def _zero_point(call: Call, position: int, rank: int, axis: int | None) -> list[ImageNode]:
    """No node, if it is absent or known to be zero."""
    if not call.has(position):
        return []
    zero = _setting(call, position, rank, axis)
    return [] if isinstance(zero, ConstantNode) and not zero.value.any() else [zero]


def _settings(call: Call, position: int, x: ImageNode, axis: int | None = None) -> list[ImageNode]:
    """The scale at `position`, and the zero point after it."""
    rank = len(x.shape)
    return [_setting(call, position, rank, axis), *_zero_point(call, position + 1, rank, axis)]


def _fitted(x: ImageNode, result: ImageNode) -> ImageNode:
    if len(x.shape) != len(result.shape) or any(
        a == 1 != b for a, b in zip(x.shape, result.shape, strict=True)
    ):
        raise ShapeError(f"its scale or zero point does not fit an input of {dims.show(x.shape)}")
    return result


def _blocked_settings(call: Call, x: ImageNode) -> list[ImageNode]:
    axis, block = call.attribute("axis", 1), call.attribute("block_size", 0)
    if block < 0:
        raise GraphError(f"block_size must not be negative, and is {block}")

    def repeated(setting: ImageNode) -> ImageNode:
        if not setting.shape:
            return setting
        own = range(len(x.shape))[axis]
        factors = tuple(block if number == own else 1 for number in range(len(x.shape)))
        return apply(Crop(own, 0, x.shape[own]), apply(Upsample(factors), setting))

    return list(map(repeated, _settings(call, 1, x))) if block else _settings(call, 1, x, axis)


def _code_type(call: Call, position: int, default: str = "uint8") -> str:
    """That of the zero point at `position`."""
    name = np.dtype(call.value(position).dtype).name if call.has(position) else default
    if name not in CODE_RANGES:
        raise UnsupportedError(f"codes of {name} are not supported, only uint8 and int8")
    return name


def _quantize_linear(call: Call) -> ImageNode:
    call.ignore("saturate")  # which applies only to 8-bit floats
    call.option("precision", (0, 1))
    asked = call.attribute("output_dtype", 0)
    x = call[0] if call[0].dtype == "float32" else filters.cast(call[0], "float32")
    dtype = np.dtype(
        call.value(2).dtype if call.has(2) else files.numpy_type(asked) if asked else np.uint8
    ).name
    if dtype in ("int16", "uint16"):  # no kernel multiplies these
        scale, *zero = _blocked_settings(call, x)
        steps = filters.rint(x / scale) + (filters.cast(zero[0], "float32") if zero else 0)
        return _fitted(x, filters.cast(filters.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype))
    dtype = _code_type(call, 2, dtype)
    return _fitted(x, apply(Quantize(dtype), x, *_blocked_settings(call, x)))


def _dequantize_linear(call: Call) -> ImageNode:
    asked = call.attribute("output_dtype", 0)
    codes, (scale, *zero) = call[0], _blocked_settings(call, call[0])
    if codes.dtype in (*CODE_RANGES, "int32"):
        y = _fitted(codes, apply(Dequantize(), codes, scale, *zero))
    else:
        y = _fitted(
            codes, reduce(filters.subtract, (filters.cast(n, "float32") for n in (codes, *zero))) * scale
        )
    if asked and files.numpy_type(asked) == np.float16:
        y.format = "float16"
    return y


def _dynamic_quantize_linear(call: Call) -> Outputs:
    below = filters.maximum(-filters.reduce_min(call[0]), 0)
    span = filters.maximum(filters.reduce_max(call[0]), 0) + below
    scale = filters.where(filters.equal(span, 0), 1.0, span / 255)
    zero = apply(Quantize("uint8"), below, scale)
    return apply(Quantize("uint8"), call[0], scale, zero), scale, zero


def _values(call: Call, position: int, axis: int | None = None) -> ImageNode:
    """The codes at `position`, dequantized by the two inputs after them."""
    codes = call[position]
    return _fitted(codes, apply(Dequantize(), codes, *_settings(call, position + 1, codes, axis)))


def _codes(call: Call, position: int, y: ImageNode, default: str = "uint8") -> ImageNode:
    return apply(Quantize(_code_type(call, position + 1, default)), y, *_settings(call, position, y))


def _bias(call: Call, position: int, scales: tuple[int, int]) -> list[ImageNode]:
    """It is in units of the sums."""
    if not call.has(position):
        return []
    return [
        apply(Dequantize(), call[position], _setting(call, scales[0], 1, 0) * _setting(call, scales[1], 1, 0))
    ]


def _qlinear_conv(call: Call) -> ImageNode:
    conv = Conv(*layers.sliding(call, 3))
    return _codes(call, 6, apply(conv, _values(call, 0), _values(call, 3, 0), *_bias(call, 8, (1, 4))))


def _product(call: Call, position: int, a: ImageNode, b: ImageNode) -> ImageNode:
    """`a @ b`, where `b` comes from the input at `position`."""
    return apply(Dense(), a, filters.transpose(b)) if layers.is_matrix_weight(call, position) else a @ b


def _qlinear_matmul(call: Call) -> ImageNode:
    return _codes(call, 6, _product(call, 3, _values(call, 0, -2), _values(call, 3, -1)))


def _qgemm(call: Call) -> ImageNode:
    a, by_rows = _values(call, 0), call.attribute("transB", 0)
    b = _values(call, 3, 0 if by_rows else 1)
    a = filters.transpose(a) if call.attribute("transA", 0) else a
    y = sum(_bias(call, 6, (1, 4)), apply(Dense(), a, b if by_rows else filters.transpose(b)))
    y = y if (alpha := call.attribute("alpha", 1.0)) == 1 else y * alpha
    return _codes(call, 7, y, call[0].dtype) if call.has(7) else y


def _centred(call: Call, position: int, axis: int | None) -> ImageNode:
    codes = call[position]
    return _fitted(codes, apply(Centre(), codes, *_zero_point(call, position + 2, len(codes.shape), axis)))


def _exact_sums(
    call: Call, product: Callable[[ImageNode], ImageNode], weight: ImageNode, terms: Size
) -> ImageNode:
    """A product is a float32. Where its last bits could show, it is taken digit by digit of the weights."""
    count = dims.typical(terms, EXACT_IN_FLOAT32 // 255)
    bits = int(math.log2(EXACT_IN_FLOAT32 // (255 * max(count, 1)) + 1))
    if bits >= 8 or call.proto.output[0] in call.scope.only_cast_to_float:
        return filters.cast(product(weight), "int32")
    if not bits:
        raise UnsupportedError(f"exact sums of {count} products are not supported, and would overflow int32")
    parts: list[ImageNode] = []
    for shift in range(0, 9, bits):
        rest = filters.floor(weight / 2**bits)
        digit = weight - rest * 2**bits if shift + bits < 9 else weight
        parts.append(filters.cast(product(digit), "int32") * 2**shift)
        weight = rest
    return reduce(filters.add, parts)


def _conv_integer(call: Call) -> ImageNode:
    product = partial(apply, Conv(*layers.sliding(call, 1)), _centred(call, 0, None))
    return _exact_sums(call, product, _centred(call, 1, 0), dims.volume(call[1].shape[1:]))


def _matmul_integer(call: Call) -> ImageNode:
    product = partial(_product, call, 1, _centred(call, 0, -2))
    return _exact_sums(call, product, _centred(call, 1, -1), call[0].shape[-1])


def _unary(function: Callable[[Call, ImageNode], ImageNode], names: str) -> Operator:
    def convert(call: Call) -> ImageNode:
        call.option("channels_last", (0,))
        return _codes(call, 3, function(call, _values(call, 0)), call[0].dtype)

    return Operator(convert, f"{_BOTH} {names}", (1, 2, 3, 4))


def _binary(function: Callable[[ImageNode, ImageNode], ImageNode], names: str) -> Operator:
    def convert(call: Call) -> ImageNode:
        return _codes(call, 6, function(_values(call, 0), _values(call, 3)), call[0].dtype)

    return Operator(convert, f"{_BOTH} {names}", _AROUND_TWO)


def _qlinear_concat(call: Call) -> ImageNode:
    pieces = [_values(call, position) for position in range(2, len(call.proto.input), 3)]
    return _codes(call, 0, filters.concat(pieces, call.attribute("axis")))


def _softmax(call: Call, x: ImageNode) -> ImageNode:
    axis = range(len(x.shape))[call.attribute("axis", -1)]
    if call.attribute("opset") < 13 and axis != len(x.shape) - 1:
        raise UnsupportedError("a softmax over several axes, as before opset 13, is not supported")
    return filters.softmax(x, axis)


class _ExceptEachThird:
    """The positions of QLinearConcat's scales and zero points."""

    def __contains__(self, position: object) -> bool:
        return isinstance(position, int) and position % 3 != 2


_BOTH = "quantize_linear dequantize_linear"
_AROUND_TWO = (1, 2, 4, 5, 6, 7)

OPERATORS = {
    "ConvInteger": Operator(_conv_integer, "conv cast", (2, 3)),
    "DequantizeLinear": Operator(_dequantize_linear, "dequantize_linear", (1, 2)),
    "DynamicQuantizeLinear": Operator(_dynamic_quantize_linear, "quantize_linear reduce_min reduce_max"),
    "MatMulInteger": Operator(_matmul_integer, "dense matmul cast", (2, 3)),
    "QLinearConv": Operator(_qlinear_conv, f"{_BOTH} conv", _AROUND_TWO),
    "QLinearMatMul": Operator(_qlinear_matmul, f"{_BOTH} dense matmul", _AROUND_TWO),
    "QuantizeLinear": Operator(_quantize_linear, "quantize_linear", (1, 2)),
    "com.microsoft.QGemm": Operator(_qgemm, f"{_BOTH} dense", (1, 2, 4, 5, 7, 8)),
    "com.microsoft.QLinearAdd": _binary(filters.add, "add"),
    "com.microsoft.QLinearAveragePool": _unary(layers.average_pool, "avg_pool"),
    "com.microsoft.QLinearConcat": Operator(_qlinear_concat, f"{_BOTH} concat", _ExceptEachThird()),
    "com.microsoft.QLinearGlobalAveragePool": _unary(
        lambda _, x: filters.global_avg_pool(x), "global_avg_pool"
    ),
    "com.microsoft.QLinearLeakyRelu": _unary(
        lambda call, x: filters.leaky_relu(x, call.attribute("alpha", 0.01)), "leaky_relu"
    ),
    "com.microsoft.QLinearMul": _binary(filters.multiply, "multiply"),
    "com.microsoft.QLinearSigmoid": _unary(lambda _, x: filters.sigmoid(x), "sigmoid"),
    "com.microsoft.QLinearSoftmax": _unary(_softmax, "softmax"),
}
