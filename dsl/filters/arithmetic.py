"""Arithmetic between nodes, numbers and arrays, with NumPy's broadcasting."""

from dataclasses import dataclass

import numpy as np

from tilery.dsl.filters.arguments import apply, filter_function, operands
from tilery.dsl.nodes import Filter, ImageNode, Operand
from tilery.dsl.operation import Pointwise, StateOp, same_number_type
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.formulas import Builder, Recorder
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


class Binary(Pointwise, stored_as="Binary"):
    """A function of two numbers of one type."""

    cheap = True

    def function(self, a: Expr, b: Expr) -> Expr:
        raise NotImplementedError

    def scalar(self, *values: Expr) -> Expr:
        return self.function(*values)

    def dtype(self, *dtypes: str) -> str:
        return same_number_type(*dtypes)


@dataclass(frozen=True)
class BinaryState:
    """The state of `a + b`, `a - b`, `a * b` or `a / b`. Both arrays have the result's shape.

    Attributes:
        primary_slope: The derivative of each element of the result along `a`.
        secondary_slope: The same along `b`.
    """

    primary_slope: np.ndarray
    secondary_slope: np.ndarray


@dataclass(frozen=True)
class Slopes(StateOp, stored_as="Slopes"):
    forward: Pointwise
    binary = True

    def shape(self, *shapes: Shape) -> Shape:
        return (2, *self.forward.shape(*shapes))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return self.forward.input_box(box[1:], *shapes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        values = [tirx.Var(name, "float32") for name in "ab"]
        record = Recorder([(value, ("value", n)) for n, value in enumerate(values)])
        result, one = self.forward.scalar(*values), tensors.constant(1)
        slopes = [record(self.forward.derivative(n, one, result, *values)) for n in (0, 1)]

        def slope(index: Index) -> Expr:
            build = Builder([x.broadcast(index[1:]) for x in inputs])
            return tensors.select(index[0] == 0, *map(build, slopes))

        return tensors.compute(shape, slope)

    @staticmethod
    def unpack(array: np.ndarray, owner: Filter | None) -> BinaryState:
        return BinaryState(array[0, ...], array[1, ...])


class Arithmetic(Binary, stored_as="Arithmetic"):
    def state(self) -> StateOp:
        return Slopes(self)


class Add(Arithmetic, stored_as="Add"):
    def function(self, a: Expr, b: Expr) -> Expr:
        return a + b


@filter_function
def add(a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
    """`a + b`."""
    return apply(Add(), *operands(a, b), name=name)


class Subtract(Arithmetic, stored_as="Subtract"):
    def function(self, a: Expr, b: Expr) -> Expr:
        return a - b


@filter_function
def subtract(a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
    """`a - b`."""
    return apply(Subtract(), *operands(a, b), name=name)


class Multiply(Arithmetic, stored_as="Multiply"):
    def function(self, a: Expr, b: Expr) -> Expr:
        return a * b


@filter_function
def multiply(a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
    """`a * b`."""
    return apply(Multiply(), *operands(a, b), name=name)


class Divide(Arithmetic, stored_as="Divide"):
    def function(self, a: Expr, b: Expr) -> Expr:
        dtype = tensors.dtype_of(a)
        if dtype == "float32":
            return a / b
        if dtype == "uint64":
            return tensors.select(b == 0, 0, tirx.truncdiv(a, tensors.select(b == 0, 1, b)))
        # The processor traps on a zero divisor, and on the lowest integer divided by -1.
        a, b = a.astype("int64"), b.astype("int64")
        traps = tirx.any(b == 0, b == -1)
        return tensors.select(traps, a * b, tirx.truncdiv(a, tensors.select(traps, 1, b))).astype(dtype)


@filter_function
def divide(a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
    """`a / b`. Integers round towards zero, and give 0 when `b` is 0."""
    return apply(Divide(), *operands(a, b), name=name)


@dataclass(frozen=True)
class Remainder(Binary, stored_as="Remainder"):
    truncated: bool
    cheap = False

    def function(self, a: Expr, b: Expr) -> Expr:
        is_real = tensors.dtype_of(a) == "float32"
        rest = tirx.Mod(a, b) if is_real else a - Divide().function(a, b) * b
        if self.truncated:
            return rest
        wraps = tirx.any(tirx.all(rest < 0, b > 0), tirx.all(rest > 0, b < 0))
        return tensors.select(wraps, rest + b, rest)


@filter_function
def remainder(a: Operand, b: Operand, *, truncated: bool = False, name: str | None = None) -> ImageNode:
    """`a % b`, with the sign of `b` as in Python, or if `truncated` with that of `a` as in C."""
    return apply(Remainder(bool(truncated)), *operands(a, b), name=name)


class Maximum(Binary, stored_as="Maximum"):
    def function(self, a: Expr, b: Expr) -> Expr:
        return tensors.larger(a, b)


@filter_function
def maximum(a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
    """The larger of two values, and NaN if either is."""
    return apply(Maximum(), *operands(a, b), name=name)


class Minimum(Binary, stored_as="Minimum"):
    def function(self, a: Expr, b: Expr) -> Expr:
        return tensors.smaller(a, b)


@filter_function
def minimum(a: Operand, b: Operand, *, name: str | None = None) -> ImageNode:
    """The smaller of two values, and NaN if either is."""
    return apply(Minimum(), *operands(a, b), name=name)
