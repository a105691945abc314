"""ONNX operators that work element by element."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from tilery.dsl import filters
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.bits import Reinterpret
from tilery.dsl.filters.logic import RoundToBfloat16
from tilery.dsl.filters.neurons import Bound, Rectify
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx import files, torch_metadata
from tilery.dsl.onnx.call import Call, Operator, Outputs
from tilery.dsl.onnx.scope import computed_type


def _plain(function: Callable[..., ImageNode], **defaults: Any) -> Operator:
    """An operator whose inputs and then attributes are the function's arguments."""

    def convert(call: Call) -> ImageNode:
        return function(*call.inputs(), *(call.attribute(name, value) for name, value in defaults.items()))

    return Operator(convert, function.__name__)


def _variadic(function: Callable[[ImageNode, ImageNode], ImageNode]) -> Operator:
    def convert(call: Call) -> ImageNode:
        return functools.reduce(function, call.inputs()) if call.has(1) else filters.identity(call[0])

    return Operator(convert, function.__name__)


def _bounded(x: ImageNode, limit: ImageNode, lower: bool) -> ImageNode:
    """As in PyTorch, a limit that is one number is a clamp's, and an array shares a tie's gradient."""
    if x.dtype == "float32" and not limit.shape:
        return apply(Bound(lower), x, limit)
    return (filters.maximum if lower else filters.minimum)(x, limit)


def _extreme(function: Callable[[ImageNode, ImageNode], ImageNode], lower: bool) -> Operator:
    plain = _variadic(function)

    def convert(call: Call) -> Outputs:
        if torch_metadata.function(call.proto).startswith("clamp") and len(call.inputs()) == 2:
            return _bounded(call[0], call[1], lower)
        return plain.convert(call)

    return dataclasses.replace(plain, convert=convert)


def _clip(call: Call) -> ImageNode:
    x = call[0]
    if call.opset < 11:
        return filters.clip(x, call.attribute("min", None), call.attribute("max", None))
    limits = {position: call.number(position) for position in (1, 2) if call.has(position)}
    if x.dtype == "float32" and None not in limits.values():
        return filters.clip(x, limits.get(1), limits.get(2))
    x = _bounded(x, call[1], lower=True) if call.has(1) else x
    return _bounded(x, call[2], lower=False) if call.has(2) else filters.identity(x)


def _power(call: Call) -> ImageNode:
    exponent = call.number(1)
    if exponent is None and call[0].dtype != "float32":
        raise UnsupportedError(f"a base of {call[0].dtype} is supported only with one constant exponent")
    if exponent is not None and len(call.shape(1)) <= len(call[0].shape):
        return filters.power(call[0], exponent)
    return filters.power(call[0], call[1] if call[1].dtype == "float32" else filters.cast(call[1], "float32"))


def _cast(call: Call) -> ImageNode:
    call.ignore("saturate", "round_mode")  # which apply only to 8-bit floats
    if call.proto.op_type == "Cast":
        dtype = files.numpy_type(call.attribute("to"))
    else:
        dtype = call.scope.type_of(call.proto.input[1])
    y = filters.cast(call[0], computed_type(dtype))
    if dtype == np.float16:
        y.format = "float16"
    elif dtype == np.float64:
        call.scope.float_types[call.output_name] = "float64"
    return apply(RoundToBfloat16(), y) if gives_bfloat16(call) else y


def gives_bfloat16(call: Call) -> bool:
    """Whether ONNX holds the node's floating-point results as bfloat16."""
    node = call.proto
    if node.op_type == "Cast":
        return bool(call.attribute("to") == TensorProto.BFLOAT16)
    given = any(attribute.t.data_type == TensorProto.BFLOAT16 for attribute in node.attribute)
    return given or bool(call.scope.bfloat16s.intersection(node.input[node.op_type == "CastLike" :]))


def _is_infinite(call: Call) -> ImageNode:
    up = call.attribute("detect_positive", 1)
    down = call.attribute("detect_negative", 1)
    x = filters.absolute(call[0]) if up and down else call[0]
    return filters.equal(x, math.inf if up else -math.inf if down else math.nan)


def _celu(call: Call) -> ImageNode:
    alpha = call.attribute("alpha", 1.0)
    if alpha > 0:
        return filters.elu(call[0] / alpha, scale=alpha)
    return filters.relu(call[0]) + filters.minimum((filters.exp(call[0] / alpha) - 1) * alpha, 0)


def _swish(call: Call) -> ImageNode:
    alpha = call.attribute("alpha", 1.0)
    return filters.silu(call[0]) if alpha == 1 else call[0] * filters.sigmoid(call[0] * alpha)


def _scale_image(call: Call) -> ImageNode:
    bias = np.array(call.attribute("bias", [0]), np.float32).reshape(-1, 1, 1)
    return call[0] * float(call.attribute("scale", 1.0)) + bias


def _for_last_digits(function: Callable[..., ImageNode]) -> Operator:
    def convert(call: Call) -> ImageNode:
        if call.scope.type_of(call.proto.input[0]) == np.float64:
            raise UnsupportedError("is for the last digits of a float64, which is computed in float32")
        return function(call[0])

    return Operator(convert, function.__name__)


def _bit_cast(call: Call) -> ImageNode:
    old, new = call.scope.type_of(call.proto.input[0]), files.numpy_type(call.attribute("to"))
    if (
        {old.name, new.name} & {"float16", "float64"}
        or call.attribute("to") == TensorProto.BFLOAT16
        or gives_bfloat16(call)
    ):
        raise UnsupportedError("the bits of a float are supported only for float32")
    return apply(
        Reinterpret(computed_type(new)), filters.cast(call[0], "uint8") if old.kind == "b" else call[0]
    )


def _shift(call: Call) -> ImageNode:
    is_left = call.option("direction", ("LEFT", "RIGHT")) == "LEFT"
    return (filters.shift_left if is_left else filters.shift_right)(call[0], call[1])


def _invert(call: Call) -> ImageNode:
    x = call[0]
    return filters.logical_not(x) if x.dtype == "bool" else filters.bitwise_xor(x, ~np.zeros((), x.dtype))


_SAME_NAME = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh"),
    *("Ceil", "Floor", "Erf", "Exp", "Log", "Sqrt", "Reciprocal", "Sign", "IsNaN"),
    *("Add", "Equal", "Greater", "Less", "Where", "Mish", "Relu", "Sigmoid", "Softplus", "Softsign"),
)

OPERATORS = {
    **{name: _plain(getattr(filters, name.lower())) for name in _SAME_NAME},
    "Abs": Operator(
        lambda call: (filters.identity if call[0].dtype.startswith("u") else filters.absolute)(call[0]),
        "absolute",
    ),
    "Affine": _plain(filters.linear, alpha=1.0, beta=0.0),
    "And": _plain(filters.logical_and),
    "BitCast": Operator(_bit_cast, "cast"),
    "BitShift": Operator(_shift, "shift_left shift_right"),
    "BitwiseAnd": _plain(filters.bitwise_and),
    "BitwiseNot": Operator(_invert, "bitwise_xor"),
    "BitwiseOr": _plain(filters.bitwise_or),
    "BitwiseXor": _plain(filters.bitwise_xor),
    "Cast": Operator(_cast, "cast"),
    "CastLike": Operator(_cast, "cast"),
    "Celu": Operator(_celu, "elu"),
    "Clip": Operator(_clip, "clip", (1, 2)),
    "Div": _plain(filters.divide),
    "Elu": _plain(filters.elu, alpha=1.0),
    "Expm1": _for_last_digits(filters.expm1),
    "Log1p": _for_last_digits(filters.log1p),
    "Gelu": _plain(filters.gelu, approximate="none"),
    "GreaterOrEqual": _plain(filters.greater_equal),
    "HardSigmoid": _plain(filters.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _plain(filters.hard_swish),
    "ImageScaler": Operator(_scale_image, "multiply add"),
    "IsInf": Operator(_is_infinite, "equal"),
    "LeakyRelu": _plain(filters.leaky_relu, alpha=0.01),
    "LessOrEqual": _plain(filters.less_equal),
    "Max": _extreme(filters.maximum, lower=True),
    "Mean": Operator(
        lambda call: functools.reduce(filters.add, call.inputs()) / len(call.inputs()), "add divide"
    ),
    "Min": _extreme(filters.minimum, lower=False),
    "Mod": Operator(
        lambda call: filters.remainder(call[0], call[1], truncated=call.attribute("fmod", 0)), "remainder"
    ),
    "Mul": _plain(filters.multiply),
    "Neg": _plain(filters.negative),
    "Not": _plain(filters.logical_not),
    "Or": _plain(filters.logical_or),
    "Pow": Operator(_power, "power", (1,)),
    "PRelu": Operator(lambda call: apply(Rectify(), call[0], call[1]), "prelu"),
    "Round": _plain(filters.rint),
    "Selu": _plain(filters.elu, alpha=1.6732632423543772, gamma=1.0507009873554805),
    "Sub": _plain(filters.subtract),
    "Sum": _variadic(filters.add),
    "Swish": Operator(_swish, "silu"),
    "ThresholdedRelu": Operator(
        lambda call: filters.where(filters.greater(call[0], call.attribute("alpha", 1.0)), call[0], 0),
        "where",
    ),
    "Xor": _plain(filters.logical_xor),
}
