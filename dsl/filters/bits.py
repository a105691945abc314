"""Bitwise operations on integers."""

import operator
from dataclasses import dataclass

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import ArgumentError, DTypeError
from tilery.dsl.filters.arguments import apply, named_filter, operands
from tilery.dsl.filters.arithmetic import Binary
from tilery.dsl.filters.logic import BinaryFilter
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr

_OPERATIONS = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}


@dataclass(frozen=True)
class Bitwise(Binary, stored_as="Bitwise"):
    name: str

    @property
    def kind(self) -> str:
        return self.name

    def dtype(self, *dtypes: str) -> str:
        if self.name not in _OPERATIONS:
            raise ArgumentError(f"there is no operation {self.name!r}")
        if (dtype := super().dtype(*dtypes)) == "float32":
            raise DTypeError("needs integers, and got float32")
        return dtype

    def function(self, a: Expr, b: Expr) -> Expr:
        if self.name.startswith("bitwise"):
            return _OPERATIONS[self.name](a, b)
        # The processor would take the amount modulo the width.
        most = tensors.constant(np.iinfo(tensors.dtype_of(a)).bits - 1, tensors.dtype_of(a))
        fits = tirx.all(b >= 0, b <= most)
        shifted = _OPERATIONS[self.name](a, tensors.select(fits, b, most))
        keeps_sign = self.name == "shift_right" and tensors.dtype_of(a).startswith("int")
        return shifted if keeps_sign else tensors.select(fits, shifted, 0)


@dataclass(frozen=True)
class Reinterpret(Pointwise, stored_as="Reinterpret"):
    """The same bits, as another type of the same width."""

    to: str
    cheap = True

    def dtype(self, *dtypes: str) -> str:
        if (
            "bool" in (to := formats.checked_dtype(self.to), dtypes[0])
            or np.dtype(to).itemsize != np.dtype(dtypes[0]).itemsize
        ):
            raise DTypeError(f"the bits of {dtypes[0]} cannot be read as {to}")
        return to

    def scalar(self, *values: Expr) -> Expr:
        return tirx.reinterpret(self.to, values[0])


def _bitwise(kind: str, summary: str) -> BinaryFilter:
    def function(a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
        return apply(Bitwise(kind), *operands(a, b), name=name)

    return named_filter(function, kind, summary)


bitwise_and = _bitwise("bitwise_and", "The bits that both integers have.")
bitwise_or = _bitwise("bitwise_or", "The bits that either has.")
bitwise_xor = _bitwise("bitwise_xor", "The bits that just one has.")
shift_left = _bitwise("shift_left", "`a << b`. An amount that is negative or too large shifts every bit out.")
shift_right = _bitwise(
    "shift_right", "`a >> b`, which keeps the sign. An amount out of range shifts every bit out."
)
