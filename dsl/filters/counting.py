"""Sizes that depend on data. A node is computed at its bound, counted, and then trimmed to the count."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilery.dsl.errors import DTypeError, ShapeError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.padding import Pad
from tilery.dsl.nodes import Filter, ImageNode
from tilery.dsl.operation import Emit, Move, Op, Part, expect_shape
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Counted, Dim, Shape, Size, Symbol
from tilery.dsl.symbolic.tensors import Tensor

_serial = itertools.count(1)


@dataclass(frozen=True)
class Measure(Op, stored_as="Measure"):
    """Gives `size` the value of its first input, in each run.

    That is clamped to a bound: the largest of `most` and of the other inputs' sizes on `axis`.
    """

    size: Size
    most: Size = 0
    axis: int = 0
    sequential = True

    @property
    def symbol(self) -> Counted:
        return dims.counted_in([self.size])[0]

    def dtype(self, *dtypes: str) -> str:
        if dtypes[0] != "int64":
            raise DTypeError(f"a count must be int64, and is {dtypes[0]}")
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        expect_shape("a count", shapes[0], ())
        return (1,)

    def bounded(self, size_of: Callable[[Symbol], Size | None], *shapes: Shape) -> Size:
        """`size`, with its bound."""
        bounds = dims.substitute(self.most, size_of), *(shape[self.axis] for shape in shapes[1:])
        most = functools.reduce(dims.maximum, map(dims.largest, bounds))
        return Dim.of(Counted(self.symbol.name, most=most))

    def parts(self, emit: Emit, *inputs: Part) -> Part | None:
        return emit(Measure(self.size), inputs[0]) if inputs[1:] or self.most != 0 else None

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda _: tensors.clamp(inputs[0][()], dims.largest(self.size) + 1))

    def applied(
        self, sources: Sequence[ImageNode], name: str | None = None, declared: int | None = None
    ) -> tuple[Filter, Size]:
        """A filter that measures a new size, and that size. Whatever mentions it follows the filter."""
        symbol = Counted(f"count{next(_serial)}", declared)
        made = Filter(replace(self, size=Dim.of(symbol)), sources, name)
        object.__setattr__(symbol, "node", made.result)
        return made, Dim.of(symbol)


class SizeOf(Measure, stored_as="SizeOf"):
    """Gives `size` the size of an axis of its input, in place of a formula that has grown too long."""

    def dtype(self, *dtypes: str) -> str:
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        return (1,)

    def bounded(self, size_of: Callable[[Symbol], Size | None], *shapes: Shape) -> Size:
        return shapes[0][self.axis]


def measured(count: ImageNode, *bounds: ImageNode, axis: int = 0, most: Size = 0) -> Size:
    """The size that `count` holds."""
    return Measure(0, most, axis).applied([count, *bounds])[1]


@dataclass(frozen=True)
class Trim(Move, stored_as="Trim"):
    """The first entries of an axis, as many as a run has counted."""

    axis: int
    length: Size

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        is_bounded = all(symbol.most is not None for symbol in dims.counted_in([self.length]))
        if is_bounded and dims.falls_short(dims.largest(x[self.axis]), dims.largest(self.length)):
            raise ShapeError(f"axis {self.axis} of {dims.show(x)} may be shorter than its count")
        return (*x[: self.axis], self.length, *x[self.axis + 1 :])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, inputs[0].__getitem__)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        pads = tuple((0, old - new) for old, new in zip(inputs[0].shape, incoming.shape, strict=True))
        return emit(Pad(pads, "constant"), incoming)


def trimmed(x: ImageNode, count: ImageNode, axis: int = 0, name: str | None = None) -> ImageNode:
    return apply(Trim(axis, measured(count, x, axis=axis)), x, name=name)


@dataclass(frozen=True)
class Check(Op, stored_as="Check"):
    """A copy, which ends the run with `refusal` unless each of `excesses` is zero."""

    excesses: Shape
    refusal: str
    sequential = True

    def dtype(self, *dtypes: str) -> str:
        return dtypes[0]

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, inputs[0].__getitem__)
