"""Reductions along axes, and softmax."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tilery.dsl.checks import flag
from tilery.dsl.errors import ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints, apply, filter_function, named_filter
from tilery.dsl.filters.indexing import Expand
from tilery.dsl.filters.reshaping import reshaped
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Access, Emit, Op, Part, divided, pointwise, same_number_type
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


def reduced(
    x: Tensor, axes: tuple[int, ...], over: Callable[[Shape, Callable[[Index], Expr]], Expr]
) -> Tensor:
    """`x` reduced along `axes`, which stay as axes of size 1."""
    box = tuple(x.shape[axis] for axis in axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return tensors.compute(shape, lambda i: over(box, lambda k: x[tensors.replaced(i, axes, k)]))


@dataclass(frozen=True)
class Reduce(Op, stored_as="Reduce"):
    how: str
    """One of sum, mean, prod, max and min."""
    axes: tuple[int, ...]
    keepdims: bool

    @property
    def kind(self) -> str:
        return f"reduce_{self.how}"

    def dtype(self, *dtypes: str) -> str:
        dtype = same_number_type(*dtypes)
        return super().dtype(dtype) if self.how == "mean" else dtype

    def shape(self, *shapes: Shape) -> Shape:
        sizes = enumerate(shapes[0])
        return tuple(1 if a in self.axes else n for a, n in sizes if self.keepdims or a not in self.axes)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        (x,) = shapes
        if self.keepdims:
            return (boxes.whole_along(box, self.axes, x),)
        kept = iter(box)
        return (tuple((0, size) if axis in self.axes else next(kept) for axis, size in enumerate(x)),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        combine = {"prod": operator.mul, "max": tensors.larger, "min": tensors.smaller}.get(
            self.how, operator.add
        )
        start = tensors.identity_of(self.how, x.dtype)
        box = tuple(x.shape[axis] for axis in self.axes)
        kept = [axis for axis in range(len(x.shape)) if self.keepdims or axis not in self.axes]

        def term(i: Index, k: Index) -> Expr:
            return x[tensors.replaced(tensors.replaced((0,) * len(x.shape), kept, i), self.axes, k)]

        total = tensors.compute(shape, lambda i: tensors.fold(combine, start, box, lambda k: term(i, k)))
        if self.how != "mean":
            return total
        return tensors.compute(shape, lambda i: tensors.ratio(total[i], tensors.real(dims.volume(box))))

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return dims.volume(shapes[0])

    def _kept(self, emit: Emit, part: Part, x: Part) -> Part:
        """A part of the result's shape, with the reduced axes back in place."""
        return reshaped(emit, part, Reduce(self.how, self.axes, True).shape(x.shape))

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        (x,), total = inputs, Reduce("sum", self.axes, True)
        incoming = self._kept(emit, incoming, x)
        if self.how in ("sum", "mean"):
            count = dims.volume(tuple(x.shape[axis] for axis in self.axes)) if self.how == "mean" else 1
            return emit(Expand(x.shape), divided(emit, incoming, count))
        if self.how == "prod":
            # The product of the others is found without dividing by a zero.
            zeros = emit(total, pointwise(emit, lambda v: tensors.converted(v == 0, "float32"), x))
            rest = emit(Reduce("prod", self.axes, True), pointwise(emit, _one_for_zero, x))
            return pointwise(emit, _product_gradient, x, incoming, rest, zeros)
        # Ties share the gradient. The result may have been rounded to a format, so it is found again.
        extreme = emit(Reduce(self.how, self.axes, True), x)
        ties = emit(total, pointwise(emit, lambda v, y: tensors.converted(v == y, "float32"), x, extreme))
        return pointwise(
            emit, lambda v, y, g, n: tensors.select(v == y, g / n, 0), x, extreme, incoming, ties
        )


class FirstExtreme(Reduce, stored_as="FirstExtreme"):
    """A maximum or minimum whose gradient goes whole to the first of its ties, as a pool's does."""

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return emit(Reduce(self.how, self.axes, self.keepdims), *inputs)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        (x,) = inputs
        places = emit(TiedPlaces(self.axes), x, emit(Reduce(self.how, self.axes, True), x))
        first = emit(Reduce("min", self.axes, True), places)
        incoming = self._kept(emit, incoming, x)
        return pointwise(emit, lambda at, won, g: tensors.select(at == won, g, 0), places, first, incoming)


@dataclass(frozen=True)
class TiedPlaces(Op, stored_as="TiedPlaces"):
    """The flat position along `axes` of each value that ties with the second input. Others come last."""

    axes: tuple[int, ...]
    access = Access.POINTWISE
    cheap = True

    def dtype(self, *dtypes: str) -> str:
        return "int32"

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return tuple(boxes.broadcast(box, shape) for shape in shapes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, extreme = inputs

        def element(i: Index) -> Expr:
            place = tensors.ravel([i[axis] for axis in self.axes], [shape[axis] for axis in self.axes])
            is_tied = tirx.any(x[i] == extreme.broadcast(i), tirx.isnan(x[i]))
            return tensors.select(is_tied, place.astype("int32"), 2**31 - 1)

        return tensors.compute(shape, element)


def _one_for_zero(x: Expr) -> Expr:
    return tensors.select(x == 0, 1, x)


def _product_gradient(x: Expr, incoming: Expr, rest: Expr, zeros: Expr) -> Expr:
    return tensors.select(
        zeros == tensors.converted(x == 0, "float32"), incoming * rest / _one_for_zero(x), 0
    )


def summed_to(emit: Emit, part: Part, shape: Shape) -> Part:
    """The sum over the axes along which `shape` was broadcast."""
    padded = (1,) * (len(part.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1 and part.shape[axis] != 1)
    return reshaped(emit, emit(Reduce("sum", axes, True), part) if axes else part, shape)


@dataclass(frozen=True)
class Softmax(Op, stored_as="Softmax"):
    axes: tuple[int, ...]
    log: bool = False

    @property
    def kind(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (boxes.whole_along(box, self.axes, shapes[0]),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        largest = reduced(x, self.axes, tensors.max_over)
        shifted = tensors.compute(shape, lambda i: x[i] - largest.broadcast(i))
        powers = tensors.compute(shape, lambda i: tirx.exp(shifted[i]))
        if self.log:
            # The maxima are counted apart: their ones would round away a small sum of the others.
            ones = tensors.compute(shape, lambda i: tensors.select(shifted[i] == 0, powers[i], 0))
            small = tensors.compute(shape, lambda i: tensors.select(shifted[i] == 0, 0, powers[i]))
            peaks, rest = (reduced(part, self.axes, tensors.sum_over) for part in (ones, small))
            return tensors.compute(
                shape, lambda i: shifted[i] - tensors.log1p(peaks.broadcast(i) - 1 + rest.broadcast(i))
            )
        total = reduced(powers, self.axes, tensors.sum_over)
        return tensors.compute(shape, lambda i: powers[i] / total.broadcast(i))

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        total = Reduce("sum", self.axes, True)
        if self.log:
            return pointwise(
                emit, lambda g, y, s: g - tirx.exp(y) * s, incoming, result, emit(total, incoming)
            )
        overlap = emit(total, pointwise(emit, lambda g, y: g * y, incoming, result))
        return pointwise(emit, lambda g, y, s: y * (g - s), incoming, result, overlap)


@filter_function
def softmax(x: ImageNode, axis: int = 1, *, name: str | None = None) -> ImageNode:
    """`exp(x) / Σ exp(x)` along an axis, by default the channels. Large inputs do not overflow."""
    return apply(Softmax((arguments.axis_of(x, axis),)), x, name=name)


@filter_function
def log_softmax(x: ImageNode, axis: int = 1, *, name: str | None = None) -> ImageNode:
    """The logarithm of `softmax`, without its underflow."""
    return apply(Softmax((arguments.axis_of(x, axis),), log=True), x, name=name)


class ReducingFilter(Protocol):
    def __call__(
        self, x: ImageNode, axes: Ints | None = None, keepdims: bool = False, *, name: str | None = None
    ) -> ImageNode: ...


def _reducing(how: str, summary: str) -> ReducingFilter:
    def function(
        x: ImageNode, axes: Ints | None = None, keepdims: bool = False, *, name: str | None = None
    ) -> ImageNode:
        chosen = tuple(sorted(arguments.axes_of(x, axes)))
        op = Reduce(how, chosen, flag("keepdims", keepdims))
        if how == "log_sum_exp":
            op = LogSumExp("sum", chosen, flag("keepdims", keepdims))
        return apply(op, x, name=name)

    doc = f"{summary} along `axes`, by default all. With `keepdims` they stay, with size 1."
    return named_filter(function, f"reduce_{how}", doc)


class LogSumExp(Reduce, stored_as="LogSumExp"):
    @property
    def kind(self) -> str:
        return "reduce_log_sum_exp"

    def dtype(self, *dtypes: str) -> str:
        return Op.dtype(self, *dtypes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        largest = reduced(x, self.axes, tensors.max_over)
        # An infinite shift would turn infinite inputs into NaN.
        shift = tensors.compute(
            largest.shape, lambda i: tensors.select(tirx.abs(largest[i]) < math.inf, largest[i], 0)
        )
        total = super().define(shape, tensors.compute(x.shape, lambda i: tirx.exp(x[i] - shift.broadcast(i))))
        kept = [axis for axis in range(len(x.shape)) if self.keepdims or axis not in self.axes]
        origin = (0,) * len(x.shape)
        return tensors.compute(shape, lambda i: tirx.log(total[i]) + shift[tensors.replaced(origin, kept, i)])

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        shares = emit(Softmax(self.axes), *inputs)
        return pointwise(emit, lambda p, g: p * g, shares, self._kept(emit, incoming, shares))


reduce_sum = _reducing("sum", "The sum")
reduce_mean = _reducing("mean", "The mean")
reduce_prod = _reducing("prod", "The product")
reduce_max = _reducing("max", "The largest value")
reduce_min = _reducing("min", "The smallest value")
reduce_log_sum_exp = _reducing("log_sum_exp", "`log(Σ exp(x))`, without overflow,")


@dataclass(frozen=True)
class Position(Op, stored_as="Position"):
    """Where along an axis the largest or smallest value is."""

    how: str
    axis: int
    keepdims: bool
    last: bool

    @property
    def kind(self) -> str:
        return f"arg{self.how}"

    @property
    def _extreme(self) -> Reduce:
        return Reduce(self.how, (self.axis,), self.keepdims)

    def dtype(self, *dtypes: str) -> str:
        self._extreme.dtype(*dtypes)
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        if dims.falls_short(shapes[0][self.axis], 1):
            raise ShapeError(f"axis {self.axis} of {dims.show(shapes[0])} is empty")
        return self._extreme.shape(*shapes)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return self._extreme.input_box(box, *shapes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        extreme = self._extreme.define(shape, x)
        combine, nowhere = (tirx.Max, -1) if self.last else (tirx.Min, 2**62)

        def position(i: Index, k: Index) -> Expr:
            value = x[(*i[: self.axis], *k, *i[self.axis + self.keepdims :])]
            return tensors.select(tirx.any(value == extreme[i], tirx.isnan(value)), k[0], nowhere)

        box = (x.shape[self.axis],)
        return tensors.compute(shape, lambda i: tensors.fold(combine, nowhere, box, lambda k: position(i, k)))

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return dims.volume(shapes[0])


@filter_function
def argmax(
    x: ImageNode, axis: int = 1, keepdims: bool = False, *, last: bool = False, name: str | None = None
) -> ImageNode:
    """The int64 position of the first largest value along an axis, or of the `last`. NaN wins."""
    return apply(
        Position("max", arguments.axis_of(x, axis), flag("keepdims", keepdims), bool(last)), x, name=name
    )


@filter_function
def argmin(
    x: ImageNode, axis: int = 1, keepdims: bool = False, *, last: bool = False, name: str | None = None
) -> ImageNode:
    """The int64 position of the first smallest value along an axis, or of the `last`. NaN wins."""
    return apply(
        Position("min", arguments.axis_of(x, axis), flag("keepdims", keepdims), bool(last)), x, name=name
    )
