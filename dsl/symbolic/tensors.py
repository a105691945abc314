"""The vocabulary of filter definitions: TVM's tensor expressions, over `Size`s and int64 indices."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilery.dsl.symbolic import float_sizes
from tilery.dsl.symbolic.dims import Atom, Dim, Quotient, Rounded, Shape, Size, Symbol
from tilery.dsl.symbolic.lazy_tvm import te, tirx, tvm_ffi

Expr: TypeAlias = Any
"""A TIR expression. TVM has no type annotations."""
Index: TypeAlias = tuple[Expr, ...]

MOST_UNROLLED = 16
"""A sum of up to this many terms is unrolled, so that it fuses with what reads it."""
_variables: ContextVar[dict[Symbol, Expr]] = ContextVar("variables")
_rounded: ContextVar[dict[Rounded, Expr]] = ContextVar("rounded")

ROUNDER = 1.5 * 2**23
"""Adding this leaves the nearest integer in the low bits of a float."""
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@contextmanager
def size_variables() -> Iterator[dict[Symbol, Expr]]:
    """Open the scope of one TIR function. The dict gains a variable for each symbol that is used in it."""
    token, other = _variables.set({}), _rounded.set({})
    try:
        yield _variables.get()
    finally:
        _variables.reset(token)
        _rounded.reset(other)


def variables_in_use() -> dict[Symbol, Expr]:
    return _variables.get()


def size(value: Size | Expr) -> Expr:
    """A size or an index as an int64 expression."""
    if isinstance(value, int):
        return tirx.IntImm("int64", value)
    if not isinstance(value, Dim):
        return value
    terms = (math.prod(map(_atom, product), start=size(factor)) for product, factor in value.terms)
    return sum(terms, size(0))


def _atom(atom: Atom) -> Expr:
    if isinstance(atom, Symbol):
        variables = _variables.get()
        if atom not in variables:
            variables[atom] = tirx.Var(f"size{len(variables)}", "int64")
        return variables[atom]
    a, b = size(atom.a), size(atom.b)
    if isinstance(atom, Rounded):
        return _rounded.get().setdefault(atom, float_sizes.expression(a, b, atom.divides))
    if isinstance(atom, Quotient):
        return tirx.floordiv(a, b if isinstance(atom.b, int) else tirx.max(b, size(1)))
    return tirx.max(a, b)


def rounded_size(value: Expr) -> Dim | None:
    """The inverse of `size` for an expression that is one `Rounded` atom. None for any other."""
    return next((Dim.of(atom) for atom, made in _rounded.get().items() if identical(made, value)), None)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A TE tensor that remembers its shape as `Size`s."""

    te: Any
    shape: Shape
    dtype: str

    def __getitem__(self, index: Sequence[Expr]) -> Expr:
        return self.te(*map(size, index))

    def broadcast(self, index: Index) -> Expr:
        """The element that NumPy's broadcasting pairs with `index` of a larger tensor."""
        return self[self.broadcast_index(index)]

    def broadcast_index(self, index: Index) -> Index:
        own = index[len(index) - len(self.shape) :]
        return tuple(0 if extent == 1 else i for i, extent in zip(own, self.shape, strict=True))


def placeholder(shape: Shape, dtype: str, name: str) -> Tensor:
    return Tensor(te.placeholder(tuple(map(size, shape)), dtype, name), shape, dtype)


def compute(shape: Shape, element: Callable[[Index], Expr]) -> Tensor:
    """The tensor whose value at each index is `element(index)`."""
    tensor = te.compute(tuple(map(size, shape)), lambda *index: element(index))
    return Tensor(tensor, shape, str(tensor.dtype))


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def constant(value: float, dtype: str = "float32") -> Expr:
    if dtype.startswith("float"):
        largest = _LARGEST_FLOAT32 if dtype == "float32" else math.inf
        return tirx.FloatImm(dtype, math.copysign(math.inf, value) if abs(value) > largest else value)
    return tirx.const(int(value), dtype)


def real(value: Size | Expr) -> Expr:
    """A count as a float32."""
    return size(value).astype("float32")


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """`then if condition else otherwise`, of which one may be a Python number.

    Both sides are evaluated, so both must read within bounds.
    """
    if isinstance(then, int | float):
        then = constant(then, dtype_of(otherwise))
    elif isinstance(otherwise, int | float):
        otherwise = constant(otherwise, dtype_of(then))
    return tirx.Select(condition, then, otherwise)


def every(conditions: Sequence[Expr]) -> Expr:
    return tirx.all(*conditions) if conditions else tirx.const(True, "bool")


def at_least(x: Expr, bound: float) -> Expr:
    """`max(x, bound)`. The operand order is the one that keeps a NaN."""
    return tirx.Max(constant(bound, dtype_of(x)), x)


def at_most(x: Expr, bound: float) -> Expr:
    return tirx.Min(constant(bound, dtype_of(x)), x)


def larger(a: Expr, b: Expr) -> Expr:
    """`max(a, b)`, and NaN if either is."""
    return select(tirx.isnan(a), a, tirx.Max(a, b)) if dtype_of(a).startswith("float") else tirx.Max(a, b)


def smaller(a: Expr, b: Expr) -> Expr:
    return select(tirx.isnan(a), a, tirx.Min(a, b)) if dtype_of(a).startswith("float") else tirx.Min(a, b)


def clamp(index: Expr, extent: Size | Expr) -> Expr:
    """The nearest index within `extent`."""
    return tirx.max(tirx.min(index, size(extent) - 1), size(0))


def within(index: Expr, extent: Size | Expr) -> Expr:
    return tirx.all(index >= 0, index < size(extent))


def divide(index: Expr, extent: Size | Expr) -> tuple[Expr, Expr]:
    """Quotient and remainder of an index that is not negative."""
    divisor = _divisor(size(extent))
    return tirx.truncdiv(size(index), divisor), tirx.truncmod(size(index), divisor)


def _divisor(extent: Expr) -> Expr:
    """`max(extent, 1)`. An empty axis has no index to divide, but TVM refuses a divisor that is zero."""
    return tirx.max(extent, size(1))


def unravel(position: Expr, shape: Sequence[Size | Expr]) -> Index:
    """The row-major index of a flat position."""
    index = [size(0)] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if not (isinstance(extent, int) and extent == 1)]
    for axis in reversed(axes[1:]):
        position, index[axis] = divide(position, shape[axis])
    if axes:
        index[axes[0]] = position
    return tuple(index)


def identity(e: Expr) -> int:
    """The expression's address, as a key while it lives. TVM's own hash confuses constants of two types."""
    return int(e.__chandle__())


def identical(a: Expr, b: Expr) -> bool:
    """Whether two expressions are written alike, over the same variables."""
    return bool(a.same_as(b) or tvm_ffi.structural_equal(a, b))


def ravel(index: Sequence[Expr], shape: Sequence[Size | Expr]) -> Expr:
    """The flat position of a row-major index. It undoes `unravel` without dividing."""
    axes: list[tuple[Expr, Expr]] = []
    for part, extent in zip(map(size, index), map(size, shape), strict=True):
        if axes and _is_division(axes[-1][0], part, extent):
            part, extent = part.a, axes.pop()[1] * extent
        axes.append((part, extent))
    return functools.reduce(lambda position, axis: position * axis[1] + axis[0], axes, size(0))


def _is_division(quotient: Expr, remainder: Expr, extent: Expr) -> bool:
    return (
        isinstance(quotient, tirx.Div)
        and isinstance(remainder, tirx.Mod)
        and quotient.a.same_as(remainder.a)
        and all(identical(e.b, _divisor(extent)) for e in (quotient, remainder))
    )


def replaced(index: Sequence[Expr], axes: Sequence[int], values: Sequence[Expr]) -> Index:
    """`index` with other values on some axes."""
    new = dict(zip(axes, values, strict=True))
    return tuple(new.get(axis, i) for axis, i in enumerate(index))


def fold(
    combine: Callable[[Expr, Expr], Expr], start: float, extents: Shape, term: Callable[[Index], Expr]
) -> Expr:
    """Reduce `term` over a box of indices. It must be the whole body of a `compute`."""
    if 0 in extents:  # TVM would leave the result unwritten
        return constant(start, dtype_of(term((size(0),) * len(extents))))
    axes = [te.reduce_axis((size(0), size(extent)), f"k{i}") for i, extent in enumerate(extents or (1,))]
    reducer = te.comm_reducer(lambda a, b: combine(a, b), lambda dtype: constant(start, str(dtype)))
    return reducer(term(tuple(axis.var for axis in axes[: len(extents)])), axis=axes)


def identity_of(how: str, dtype: str) -> float:
    """The identity element of the reduction "sum", "prod", "max" or "min"."""
    limits: Any = (-math.inf, math.inf) if dtype == "float32" else (0, 1) if dtype == "bool" else None
    lowest, highest = limits or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    start: float = {"prod": 1, "max": lowest, "min": highest}.get(how, 0)
    return start


def unrolled(
    combine: Callable[[Expr, Expr], Expr], extents: Sequence[int], term: Callable[[Index], Expr]
) -> Expr:
    """As `fold`, but unrolled, so that it can be part of any expression. No extent may be zero."""
    terms = [term(tuple(map(size, k))) for k in itertools.product(*map(range, extents))]
    return functools.reduce(lambda total, new: combine(new, total), terms)


def stored(shape: Shape, element: Callable[[Index], Expr]) -> Tensor:
    """As `compute`, but never inlined: it is written as a one-term reduction, and those are stored."""
    return compute(shape, lambda index: sum_over((), lambda _: element(index)))


def sum_over(extents: Shape, term: Callable[[Index], Expr]) -> Expr:
    return fold(lambda a, b: a + b, 0, extents, term)


def max_over(extents: Shape, term: Callable[[Index], Expr]) -> Expr:
    return fold(larger, -math.inf, extents, term)


def ratio(a: Expr, b: Expr) -> Expr:
    """`a / b` for floats. TVM's own operator refuses a constant zero, where IEEE has an answer."""
    return tirx.Div(a, b)


def log1p(x: Expr) -> Expr:
    """`log(1 + x)`. Near zero the sum rounds `x` away, so three terms of the series stand in."""
    return select(tirx.abs(x) < 0.01, x * (1 - x * (0.5 - x * (1 / 3))), tirx.log(1 + x))


def differ(a: Expr, b: Expr) -> Expr:
    """`a != b` as in IEEE. TVM's own is false for NaN, and it rewrites `not a == b` to that."""
    return (
        tirx.any(tirx.NE(a, b), tirx.isnan(a), tirx.isnan(b)) if dtype_of(a) == "float32" else tirx.NE(a, b)
    )


def converted(x: Expr, dtype: str) -> Expr:
    """`x` as another type, by NumPy's rules."""
    x = tirx.convert(x)  # `a == b` is not an expression until it is converted
    found = dtype_of(x)
    if found != dtype and "bool" in (found, dtype):  # TVM's own cast fails on vectors of bool
        return select(x, constant(1, dtype), 0) if found == "bool" else differ(x, constant(0, found))
    if found == "float32" and dtype in ("uint8", "int8", "uint16", "int16"):
        x = x.astype("int32")  # so that it wraps around, where a direct cast is undefined
    return x.astype(dtype)
