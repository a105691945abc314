"""Linear quantization, as ONNX defines it: an 8-bit *code* `q` stands for `(q - zero_point) * scale`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import ArgumentError, DTypeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply, filter_function
from tilery.dsl.nodes import ConstantNode, ImageNode, Operand
from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr

CODE_RANGES = {"uint8": (0, 255), "int8": (-128, 127)}


def clamped(value: Expr, dtype: str, *zero_point: Expr) -> Expr:
    """Within the range of the type's codes less the zero point. NaN becomes the lowest."""
    low, high = (_centred(tensors.constant(end), *zero_point) for end in CODE_RANGES[dtype])
    return tirx.Min(tirx.Max(value, low), high)


def saturated(value: Expr, dtype: str, *zero_point: Expr) -> Expr:
    """The code: rounded half to even, shifted, and clamped to the type."""
    nearest = tirx.reinterpret("int32", clamped(value, dtype, *zero_point) + tensors.ROUNDER)
    return sum((zero.astype("int32") for zero in zero_point), nearest).astype(dtype)


def _centred(code: Expr, *zero_point: Expr) -> Expr:
    value = code.astype("float32")
    return value - zero_point[0].astype("float32") if zero_point else value


def _check_types(codes: str, allowed: tuple[str, ...], scale: str, *zero_point: str) -> None:
    if codes not in allowed:
        raise DTypeError(f"the codes must be {' or '.join(allowed)}, and are {codes}")
    if scale != "float32":
        raise DTypeError(f"the scale must be floating-point, and is {scale}")
    if zero_point not in ((), (codes,)):
        raise DTypeError(f"the zero point must be {codes}, as the codes are, and is {zero_point[0]}")


@dataclass(frozen=True)
class Quantize(Pointwise, stored_as="QuantizeLinear"):
    """From values, a scale and perhaps a zero point."""

    to: str

    def dtype(self, *dtypes: str) -> str:
        if dtypes[0] != "float32":
            raise DTypeError(f"needs floating-point values, and got {dtypes[0]}")
        _check_types(self.to, (*CODE_RANGES,), *dtypes[1:])
        return self.to

    def scalar(self, *values: Expr) -> Expr:
        return saturated(tensors.ratio(*values[:2]), self.to, *values[2:])


class Dequantize(Pointwise, stored_as="DequantizeLinear"):
    """From codes, a scale and perhaps a zero point."""

    cheap = True

    def dtype(self, *dtypes: str) -> str:
        _check_types(dtypes[0], (*CODE_RANGES, "int32"), *dtypes[1:])
        return "float32"

    def scalar(self, *values: Expr) -> Expr:
        return _centred(values[0], *values[2:]) * values[1]


class Centre(Pointwise, stored_as="Centre"):
    """Codes less their zero point, if they have one, as floats. A product of two can use integers."""

    cheap = True

    def dtype(self, *dtypes: str) -> str:
        _check_types(dtypes[0], (*CODE_RANGES,), "float32", *dtypes[1:])
        return "float32"

    def scalar(self, *values: Expr) -> Expr:
        return _centred(*values)


def _node(values: Operand, dtype: str) -> ImageNode:
    return values if isinstance(values, ImageNode) else ConstantNode(formats.frozen_array(values, dtype))


def _settings(scale: Operand, zero_point: Operand, dtype: str) -> list[ImageNode]:
    """The scale, and the zero point unless it is known to be zero."""
    # In ONNX the zero point's type decides the codes', so a mismatch counts even if it is zero.
    if (given := str(getattr(zero_point, "dtype", ""))) in CODE_RANGES:
        _check_types(dtype, (dtype,), "float32", given)
    scales, zeros = _node(scale, "float32"), _node(zero_point, dtype)
    if isinstance(scales, ConstantNode) and not (np.isfinite(scales.value) & (scales.value != 0)).all():
        raise ArgumentError("every scale must be finite, and not zero")
    return [scales] if isinstance(zeros, ConstantNode) and not zeros.value.any() else [scales, zeros]


@filter_function
def quantize_linear(
    x: ImageNode, scale: Operand, zero_point: Operand = 0, dtype: Any = "uint8", *, name: str | None = None
) -> ImageNode:
    """The 8-bit codes `round(x / scale) + zero_point`, rounded half to even and clamped to `dtype`.

    `dtype` is uint8 or int8. The scale and the zero point broadcast, so they may differ by channel.

    Example:
        >>> codes = ty.quantize_linear(ty.image("x", channels=3), 0.02, 128)
    """
    dtype = formats.checked_dtype(dtype)
    _check_types(dtype, (*CODE_RANGES,), "float32")
    return apply(Quantize(dtype), arguments.node(x), *_settings(scale, zero_point, dtype), name=name)


@filter_function
def dequantize_linear(
    codes: ImageNode, scale: Operand, zero_point: Operand = 0, *, name: str | None = None
) -> ImageNode:
    """The values `(codes - zero_point) * scale`. A layer whose input and weight are both this uses integers.

    Example:
        >>> codes = ty.quantize_linear(ty.image("x", channels=3), 0.02, 128)
        >>> values = ty.dequantize_linear(codes, 0.02, 128)
    """
    return apply(Dequantize(), codes, *_settings(scale, zero_point, arguments.node(codes).dtype), name=name)
