"""Comparisons, truth values, selection and conversion."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tilery.dsl import formats
from tilery.dsl.checks import number
from tilery.dsl.errors import ArgumentError, DTypeError
from tilery.dsl.filters.arguments import apply, filter_function, is_scalar, named_filter, operands
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import Pointwise, same_dtype
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr

_RELATIONS: dict[str, Callable[..., Expr]] = {
    "equal": lambda a, b: tirx.EQ(a, b),
    "not_equal": tensors.differ,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": lambda a, b: tirx.And(a, b),
    "logical_or": lambda a, b: tirx.Or(a, b),
    "logical_xor": tensors.differ,
    "logical_not": lambda x: tirx.Not(x),
    "isnan": lambda x: tirx.isnan(x),
}


@dataclass(frozen=True)
class Relation(Pointwise, stored_as="Relation"):
    name: str
    cheap = True

    @property
    def kind(self) -> str:
        return self.name

    def dtype(self, *dtypes: str) -> str:
        if self.name not in _RELATIONS:
            raise ArgumentError(f"there is no relation {self.name!r}")
        if same_dtype(*dtypes) != "bool" and self.name.startswith("logical"):
            raise DTypeError(f"needs bool inputs, and got {dtypes[0]}")
        return "bool"

    def scalar(self, *values: Expr) -> Expr:
        if tensors.dtype_of(values[0]) == "bool" and self.name not in (
            "logical_and",
            "logical_or",
            "logical_not",
        ):
            values = tuple(tensors.converted(value, "int32") for value in values)
        return _RELATIONS[self.name](*values)


class RoundToBfloat16(Pointwise, stored_as="RoundToBfloat16"):
    """To the nearest float32 whose low 16 bits are zero, and to the even one on a tie."""

    cheap = True

    def scalar(self, *values: Expr) -> Expr:
        bits = tirx.reinterpret("uint32", values[0])
        nearest = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16 << 16
        return tensors.select(tirx.isnan(values[0]), values[0], tirx.reinterpret("float32", nearest))

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        return incoming


class BinaryFilter(Protocol):
    def __call__(self, a: Operand, b: Operand, *, name: str | None = None) -> ImageNode: ...


def _relation(kind: str, summary: str) -> BinaryFilter:
    def function(a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
        return apply(Relation(kind), *operands(a, b), name=name)

    return named_filter(function, kind, summary)


equal = _relation("equal", "`a == b`, as bool.")
not_equal = _relation("not_equal", "`a != b`, as bool.")
less = _relation("less", "`a < b`, as bool.")
less_equal = _relation("less_equal", "`a <= b`, as bool.")
greater = _relation("greater", "`a > b`, as bool.")
greater_equal = _relation("greater_equal", "`a >= b`, as bool.")
logical_and = _relation("logical_and", "Whether both are true.")
logical_or = _relation("logical_or", "Whether either is true.")
logical_xor = _relation("logical_xor", "Whether just one is true.")


@filter_function
def logical_not(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """Whether it is false."""
    return apply(Relation("logical_not"), x, name=name)


@filter_function
def isnan(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """Whether it is NaN."""
    return apply(Relation("isnan"), x, name=name)


class Where(Pointwise, stored_as="Where"):
    cheap = True

    def dtype(self, *dtypes: str) -> str:
        if dtypes[0] != "bool":
            raise DTypeError(f"the condition must be bool, and is {dtypes[0]}")
        return same_dtype(*dtypes[1:])

    def scalar(self, *values: Expr) -> Expr:
        return tensors.select(*values)


@filter_function
def where(condition: Operand, a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
    """`a` where `condition` is true, and `b` elsewhere."""
    if is_scalar(condition) and not (is_scalar(a) or is_scalar(b)):
        a = tensors.constant(number("a", a))
    return apply(Where(), *operands(condition), *operands(a, b), name=name)


@dataclass(frozen=True)
class Cast(Pointwise, stored_as="Cast"):
    to: str
    cheap = True

    def dtype(self, *dtypes: str) -> str:
        return formats.checked_dtype(self.to)

    def scalar(self, *values: Expr) -> Expr:
        return tensors.converted(values[0], self.to)


@filter_function
def cast(x: ImageNode, dtype: Any, *, name: str | None = None) -> ImageNode:
    """The values as float32, bool, or integers of 8 to 64 bits. Floats round towards zero."""
    return apply(Cast(formats.checked_dtype(dtype)), x, name=name)
