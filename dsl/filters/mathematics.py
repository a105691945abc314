"""The usual functions of one number, and powers."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tilery.dsl.checks import number
from tilery.dsl.errors import ArgumentError, DTypeError
from tilery.dsl.filters.arguments import apply, filter_function, named_filter, operands
from tilery.dsl.filters.neurons import Neuron, linear
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import derivatives, tensors
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr

_MOST_MULTIPLICATIONS = 8
"""Up to this exponent, multiplying beats a call to `pow` and rounds no worse than a few ulps."""


def _expm1(x: Expr) -> Expr:
    half = tirx.tanh(tensors.at_most(x, 1) * 0.5)
    return tensors.select(tirx.abs(x) < 0.5, 2 * half / (1 - half), tirx.exp(x) - 1)


def _log1p(x: Expr) -> Expr:
    return tensors.select(tirx.abs(x) < 0.5, 2 * tirx.atanh(x / (2 + x)), tirx.log(1 + x))


_SPELLED_OUT: dict[str, Callable[[Expr], Expr]] = {
    "absolute": lambda x: tirx.abs(x),
    "negative": lambda x: x * -1,
    "reciprocal": lambda x: tensors.ratio(tensors.constant(1), x),
    "rint": lambda x: tirx.round(x),  # TVM's rounds halves to even
    "sign": derivatives.sign,
    "expm1": _expm1,
    "log1p": _log1p,
}
_INTRINSIC = {
    *("exp", "log", "sqrt", "erf", "floor", "ceil"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
}


@dataclass(frozen=True)
class Function(Neuron, stored_as="Function"):
    name: str

    @property
    def kind(self) -> str:
        return self.name

    def dtype(self, *dtypes: str) -> str:
        if self.name not in _SPELLED_OUT and self.name not in _INTRINSIC:
            raise ArgumentError(f"there is no function {self.name!r}")
        takes_integers = self.name in ("absolute", "negative", "sign")
        return dtypes[0] if takes_integers and dtypes[0].startswith("int") else super().dtype(*dtypes)

    def function(self, x: Expr) -> Expr:
        return (_SPELLED_OUT.get(self.name) or getattr(tirx, self.name))(x)

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        if self.name == "sign":
            return tensors.constant(0)
        return (
            incoming * result if self.name == "exp" else super().derivative(source, incoming, result, *values)
        )


class UnaryFilter(Protocol):
    def __call__(self, x: ImageNode, *, name: str | None = None) -> ImageNode: ...


def _function(kind: str, summary: str) -> UnaryFilter:
    def function(x: ImageNode, *, name: str | None = None) -> ImageNode:
        return apply(Function(kind), x, name=name)

    return named_filter(function, kind, summary)


expm1 = _function("expm1", "`exp(x) - 1`, with all its digits near zero.")
log1p = _function("log1p", "`log(1 + x)`, with all its digits near zero.")
absolute = _function("absolute", "The absolute value.")
negative = _function("negative", "`-x`.")
reciprocal = _function("reciprocal", "`1 / x`.")
sign = _function("sign", "-1, 0 or 1. NaN stays NaN.")
floor = _function("floor", "The nearest whole number that is not larger.")
ceil = _function("ceil", "The nearest whole number that is not smaller.")
rint = _function("rint", "The nearest whole number. Halves go to the even one.")
sqrt = _function("sqrt", "The square root.")
exp = _function("exp", "`e ** x`.")
log = _function("log", "The natural logarithm.")
erf = _function("erf", "The error function.")
sin = _function("sin", "The sine.")
cos = _function("cos", "The cosine.")
tan = _function("tan", "The tangent.")
asin = _function("asin", "The inverse sine.")
acos = _function("acos", "The inverse cosine.")
atan = _function("atan", "The inverse tangent.")
sinh = _function("sinh", "The hyperbolic sine.")
cosh = _function("cosh", "The hyperbolic cosine.")
asinh = _function("asinh", "The inverse hyperbolic sine.")
acosh = _function("acosh", "The inverse hyperbolic cosine.")
atanh = _function("atanh", "The inverse hyperbolic tangent.")


def raised(x: Expr, exponent: float) -> Expr:
    """`x ** exponent` in operations that vectorize, which `pow` does not."""
    if not math.isfinite(exponent):
        return tirx.pow(x, tensors.constant(exponent))
    if exponent < 0:
        return tensors.ratio(tensors.constant(1), raised(x, -exponent))
    whole, part = int(exponent), exponent % 1
    if whole > _MOST_MULTIPLICATIONS:
        return tirx.pow(x, tensors.constant(exponent))
    if part and exponent != 0.5:  # as in `pow`; PyTorch takes only this one for a root
        x = tensors.select(x == tensors.constant(-math.inf), math.inf, x)
    if part % 0.25:
        return tirx.exp(tirx.log(x) * exponent)
    roots = [tirx.sqrt(x)] if part >= 0.5 else []
    if part in (0.25, 0.75):
        roots.append(tirx.sqrt(tirx.sqrt(x)))
    return math.prod([x] * whole + roots, start=tensors.constant(1, tensors.dtype_of(x)))


@dataclass(frozen=True)
class FixedPower(Neuron, stored_as="FixedPower"):
    exponent: float

    @property
    def kind(self) -> str:
        return "power"

    def dtype(self, *dtypes: str) -> str:
        if dtypes[0] in ("int32", "int64") and self.exponent not in range(_MOST_MULTIPLICATIONS + 1):
            raise DTypeError(f"integers take the exponents 0 to {_MOST_MULTIPLICATIONS}, not {self.exponent}")
        return dtypes[0] if dtypes[0] in ("int32", "int64") else super().dtype(*dtypes)

    def function(self, x: Expr) -> Expr:
        return raised(x, self.exponent)

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        if self.exponent == 0:
            return tensors.constant(0)
        return incoming * raised(values[0], self.exponent - 1) * self.exponent


class Power(Pointwise, stored_as="Power"):
    def scalar(self, *values: Expr) -> Expr:
        return tirx.pow(*values)


def _scaled(x: ImageNode, scale: float, shift: float) -> ImageNode:
    return x if (scale, shift) == (1, 0) else linear(x, scale, shift)


@filter_function
def power(
    x: Operand, exponent: Operand, *, scale: float = 1.0, shift: float = 0.0, name: str | None = None
) -> ImageNode:
    """`(scale * x + shift) ** exponent`. The exponent is a number, an array or a node."""
    if isinstance(exponent, numbers.Real):
        return apply(FixedPower(float(exponent)), _scaled(operands(x)[0], scale, shift), name=name)
    base, exponent = operands(x, exponent)
    return apply(Power(), _scaled(base, scale, shift), exponent, name=name)


def _log_of(base: float) -> float:
    if not number("base", base) > 0 or base == 1:
        raise ArgumentError(f"base must be positive and not 1, and got {base}")
    return math.log(base)


@filter_function
def exponential(
    x: ImageNode, base: float = math.e, *, scale: float = 1.0, shift: float = 0.0, name: str | None = None
) -> ImageNode:
    """`base ** (scale * x + shift)`."""
    factor = _log_of(base)
    return exp(_scaled(x, number("scale", scale) * factor, number("shift", shift) * factor), name=name)


@filter_function
def logarithm(
    x: ImageNode, base: float = math.e, *, scale: float = 1.0, shift: float = 0.0, name: str | None = None
) -> ImageNode:
    """The logarithm of `scale * x + shift` to a base."""
    return linear(log(_scaled(x, scale, shift)), 1 / _log_of(base), name=name)
