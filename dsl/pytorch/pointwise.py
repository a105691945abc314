"""PyTorch's operators that work element by element."""

import math
from collections.abc import Callable
from typing import Any

from tilery.dsl import filters
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.neurons import Bound, Rectify
from tilery.dsl.nodes import ImageNode
from tilery.dsl.pytorch.call import Call, Converter, as_node

Function = Callable[..., ImageNode]


def _plain(function: Function) -> Converter:
    return lambda call, *values: function(*call.typed(*values))


def _or_logical(function: Function, logical: Function) -> Converter:
    return lambda call, *values: (logical if call.dtype == "bool" else function)(*call.typed(*values))


def _rounding(function: Function) -> Converter:
    return lambda call, x: function(x) if x.dtype == "float32" else x


def _comparison(function: Function) -> Converter:
    return lambda call, a, b: function(*(as_node(value, call.compared_type()) for value in (a, b)))


def _sum(function: Function) -> Converter:
    def convert(call: Call, a: Any, b: Any, alpha: Any = 1) -> ImageNode:
        a, b, scale = call.typed(a, b, alpha)
        return (
            filters.logical_or(a, b) if call.dtype == "bool" else function(a, b if alpha == 1 else b * scale)
        )

    return convert


def _divide(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> ImageNode:
    a, b = call.typed(a, b)
    if rounding_mode is None:
        return filters.divide(a, b)
    whole = (a - filters.remainder(a, b, truncated=rounding_mode == "trunc")) / b
    return filters.rint(whole) if call.dtype == "float32" else whole


def _truncate(x: ImageNode) -> ImageNode:
    return filters.where(x < 0, filters.ceil(x), filters.floor(x))


def _power(call: Call, x: Any, exponent: Any) -> ImageNode:
    return filters.power(
        call.one(x), exponent if isinstance(exponent, int | float) else as_node(exponent, call.dtype)
    )


def _clamp(call: Call, x: Any, low: Any = None, high: Any = None) -> ImageNode:
    (y,) = call.typed(x)
    if call.dtype == "float32" and all(
        limit is None or isinstance(limit, int | float) for limit in (low, high)
    ):
        return filters.clip(y, low, high)
    for limit, is_lower in ((low, True), (high, False)):
        if limit is not None and call.dtype == "float32":
            y = apply(Bound(is_lower), y, call.one(limit))
        elif limit is not None:
            y = (filters.maximum if is_lower else filters.minimum)(y, call.one(limit))
    return y


def _hardtanh(call: Call, x: ImageNode, low: float, high: float) -> ImageNode:
    return filters.capped_relu(x, high) if low == 0 and x.dtype == "float32" else _clamp(call, x, low, high)


def _elu(call: Call, x: ImageNode, alpha: float, scale: float, input_scale: float) -> ImageNode:
    if input_scale == 1:
        return filters.elu(x, alpha, scale)
    return filters.where(
        x > 0, x * scale, filters.expm1(filters.minimum(x, 0) * input_scale) * (alpha * scale)
    )


def _softplus(call: Call, x: ImageNode, beta: float, threshold: float) -> ImageNode:
    y = filters.softplus(x) if beta == 1 else filters.softplus(x * beta) / beta
    return y if threshold >= 20 else filters.where(x * beta > threshold, x, y)


def _atan2(y: ImageNode, x: ImageNode) -> ImageNode:
    """Each quotient is at most 1, and so has a finite slope."""
    is_steep = abs(y) > abs(x)
    above, below = filters.where(is_steep, x, y), filters.where(is_steep, y, x)
    angle = filters.atan(above / filters.where(filters.equal(below, 0), 1, below))
    up = filters.where((y < 0) | (1 / y < 0), filters.constant(-math.pi), math.pi)
    return filters.where(is_steep, up / 2 - angle, filters.where((x < 0) | (1 / x < 0), angle + up, angle))


def _dropout(call: Call, x: ImageNode, rate: float, is_training: bool | None) -> list[ImageNode]:
    if (is_training and rate) or call.wants(1):
        raise UnsupportedError("draws a random mask even for inference; call module.eval() first")
    return [x if call.is_frozen or not 0 < rate < 1 else filters.dropout(x, rate)]


def _detach(call: Call, x: ImageNode) -> ImageNode:
    y = filters.identity(x)
    y.stop_gradient = True
    return y


_SAME_NAME = (
    "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh erf exp expm1 log log1p sqrt reciprocal"
)
_SAME_NAME += " sigmoid silu mish sign maximum minimum"
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}

CONVERTERS: dict[str, Converter] = {
    **{name: _plain(getattr(filters, name)) for name in _SAME_NAME.split()},
    **{name: _comparison(getattr(filters, own)) for name, own in _COMPARISONS.items()},
    **{
        f"logical_{name}": _plain(getattr(filters, f"logical_{name}")) for name in ("and", "or", "xor", "not")
    },
    **{
        f"bitwise_{name}": _or_logical(
            getattr(filters, f"bitwise_{name}"), getattr(filters, f"logical_{name}")
        )
        for name in ("and", "or", "xor")
    },
    "_prelu_kernel": lambda call, x, slopes: apply(Rectify(), x, slopes),
    "abs": _plain(filters.absolute),
    "add": _sum(filters.add),
    "atan2": _plain(_atan2),
    "bitwise_not": _or_logical(
        lambda x: -1 - x if x.dtype.startswith("int") else 255 - x, filters.logical_not
    ),
    "ceil": _rounding(filters.ceil),
    "clamp": _clamp,
    "detach": _detach,
    "div": _divide,
    "elu": _elu,
    "floor": _rounding(filters.floor),
    "fmod": _plain(lambda a, b: filters.remainder(a, b, truncated=True)),
    "gelu": lambda call, x, approximate: filters.gelu(x, approximate),
    "hardsigmoid": lambda call, x: filters.hard_sigmoid(x, 1 / 6, 0.5),
    "hardswish": _plain(filters.hard_swish),
    "hardtanh": _hardtanh,
    "isinf": lambda call, x: filters.equal(abs(as_node(x, "float32")), math.inf),
    "isnan": lambda call, x: filters.isnan(as_node(x, "float32")),
    "leaky_relu": lambda call, x, slope: filters.leaky_relu(x, slope),
    "log10": _plain(lambda x: filters.log(x) / math.log(10)),
    "log2": _plain(lambda x: filters.log(x) / math.log(2)),
    "mul": _or_logical(filters.multiply, filters.logical_and),
    "native_dropout": _dropout,
    "neg": _plain(filters.negative),
    "pow": _power,
    "relu": lambda call, x: filters.relu(x) if x.dtype == "float32" else filters.maximum(x, 0),
    "remainder": _plain(filters.remainder),
    "round.default": _rounding(filters.rint),
    "rsqrt": _plain(lambda x: 1 / filters.sqrt(x)),
    "softplus": _softplus,
    "sub": _sum(filters.subtract),
    "trunc": _rounding(_truncate),
    "where.self": lambda call, condition, a, b: filters.where(condition, *call.typed(a, b)),
}
