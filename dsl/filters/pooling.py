"""Pooling over windows and over whole images."""

import math
import operator
from dataclasses import dataclass

import numpy as np

from tilery.dsl.checks import number
from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters.arguments import Ints, apply, filter_function
from tilery.dsl.filters.mathematics import raised
from tilery.dsl.filters.reduction import FirstExtreme, Reduce
from tilery.dsl.filters.window import Padding, Window, spatial_rank, window_of
from tilery.dsl.nodes import Filter, ImageNode
from tilery.dsl.operation import Access, Emit, Op, Part, StateOp, pointwise
from tilery.dsl.symbolic import derivatives, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import MOST_UNROLLED, Expr, Index, Tensor


@dataclass(frozen=True)
class Pool(Op, stored_as="Pool"):
    window: Window
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        for span, pad in zip(self.window.span, self.window.pads(x[2:]), strict=True):
            if any(dims.falls_short(span - 1, side) for side in pad):
                raise ShapeError(f"padding {pad} leaves a window of {span} wholly outside the input")
        return (*x[:2], *self.window.output(x[2:]))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return ((*box[:2], *self.window.receptive_field(shapes[0][2:], box[2:])),)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return dims.volume(shape) * math.prod(self.window.kernel)


@dataclass(frozen=True)
class Unpool(Op, stored_as="Unpool"):
    """Gives each input pixel the sum over the windows that cover it.

    With `MaxTaps` as a second input, a window counts only for the tap that won it.
    """

    window: Window
    sizes: Shape
    spatial = True

    @staticmethod
    def of(window: Window, x: Part) -> "Unpool":
        return (UnrolledUnpool if math.prod(window.overlap) <= MOST_UNROLLED else Unpool)(window, x.shape[2:])

    def dtype(self, *dtypes: str) -> str:
        return dtypes[0]

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:2], *self.sizes)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        windows = self.window.windows_over(box[2:], self.window.pads(self.sizes), shapes[0][2:])
        return ((*box[:2], *windows),) * len(shapes)

    def _term(self, inputs: tuple[Tensor, ...], index: Index, back: Index) -> Expr:
        incoming, *taps = inputs
        at, tap, conditions = self.window.covering(self.sizes, index[2:], back)
        for winners in taps:
            number = tensors.ravel(tap, self.window.kernel).astype("int32")
            conditions.append(winners[(*index[:2], *at)].astype("int32") == number)
        return tensors.select(tensors.every(conditions), incoming[(*index[:2], *at)], 0)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        box = self.window.overlap
        return tensors.compute(shape, lambda i: tensors.sum_over(box, lambda k: self._term(inputs, i, k)))


class UnrolledUnpool(Unpool, stored_as="UnrolledUnpool"):
    access = Access.MOVE

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        box = self.window.overlap
        return tensors.compute(
            shape, lambda i: tensors.unrolled(operator.add, box, lambda k: self._term(inputs, i, k))
        )


class MaxPool(Pool, stored_as="MaxPool"):
    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        window, (x,) = self.window, inputs
        # Without gaps the nearest element is in the window anyway, which saves a select.
        outside = None if max(window.dilation) == 1 else -math.inf
        return tensors.compute(
            shape,
            lambda i: tensors.max_over(window.kernel, lambda k: window.read(x, i[:2], i[2:], k, outside)),
        )

    def state(self) -> StateOp:
        return MaxPositions(self.window)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(Unpool.of(self.window, *inputs), incoming, emit(MaxTaps(self.window), *inputs))


class MaxTaps(Pool, StateOp, stored_as="MaxTaps"):
    """Which tap of each window holds its first maximum. It is all that the gradient keeps."""

    def dtype(self, *dtypes: str) -> str:
        return "uint8" if math.prod(self.window.kernel) < 256 else "int32"

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        window, (x,) = self.window, inputs
        sizes, count = x.shape[2:], math.prod(window.kernel)

        def value(i: Index, k: Index) -> Expr:
            return window.read(x, i[:2], i[2:], k, -math.inf)

        def number(i: Index, k: Index) -> Expr:
            inside = map(tensors.within, window.positions(sizes, i[2:], k), sizes)
            wins = tensors.every([*inside, tirx.any(value(i, k) == largest[i], tirx.isnan(value(i, k)))])
            return tensors.select(wins, tensors.ravel(k, window.kernel).astype("int32"), count)

        def first(i: Index) -> Expr:
            if count > MOST_UNROLLED:
                return tensors.fold(tirx.Min, count, window.kernel, lambda k: number(i, k))
            return tensors.unrolled(tirx.Min, window.kernel, lambda k: number(i, k))

        if count > MOST_UNROLLED:
            largest = MaxPool(window).define(shape, x)
        else:
            largest = tensors.compute(
                shape, lambda i: tensors.unrolled(tensors.larger, window.kernel, lambda k: value(i, k))
            )
        taps = tensors.compute(shape, first)
        return tensors.compute(shape, lambda i: taps[i].astype(self.dtype()))


@dataclass(frozen=True)
class MaxPoolState:
    """Max pooling's state.

    Attributes:
        positions: For each output, where its first maximum is in the flattened input plane.
    """

    positions: np.ndarray


class MaxPositions(Pool, StateOp, stored_as="MaxPositions"):
    def dtype(self, *dtypes: str) -> str:
        return "int64"

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        window, (x,) = self.window, inputs
        sizes, largest, nowhere = x.shape[2:], MaxPool(window).define(shape, x), 2**62

        def position(i: Index, k: Index) -> Expr:
            at = window.positions(sizes, i[2:], k)
            value = window.read(x, i[:2], i[2:], k, None)
            inside = [tensors.within(p, size) for p, size in zip(at, sizes, strict=True)]
            found = tensors.every([*inside, tirx.any(value == largest[i], tirx.isnan(value))])
            return tensors.select(found, tensors.ravel(at, sizes), nowhere)

        return tensors.compute(
            shape, lambda i: tensors.fold(tirx.Min, nowhere, window.kernel, lambda k: position(i, k))
        )

    @staticmethod
    def unpack(array: np.ndarray, owner: Filter | None) -> MaxPoolState:
        return MaxPoolState(array)


@dataclass(frozen=True)
class AvgPool(Pool, stored_as="AvgPool"):
    count_include_pad: bool

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        window, (x,) = self.window, inputs
        sums = tensors.compute(
            shape, lambda i: tensors.sum_over(window.kernel, lambda k: window.read(x, i[:2], i[2:], k, 0))
        )
        return tensors.compute(shape, lambda i: sums[i] / tensors.real(self.count(x.shape[2:], i[2:])))

    def count(self, sizes: Shape, at: Index) -> Expr:
        """The taps that count. What a last window overhangs beyond the padding never does."""
        window, count = self.window, tensors.size(1)
        starts = window.positions(sizes, at, (0,) * len(at))
        axes = zip(starts, sizes, window.pads(sizes), window.kernel, window.dilation, strict=True)
        for start, size, (before, after), kernel, dilation in axes:
            low, high = (-before, size + after) if self.count_include_pad else (0, size)
            first = tirx.max(tirx.ceildiv(tensors.size(low) - start, dilation), 0)
            count *= tirx.min(tirx.ceildiv(tensors.size(high) - start, dilation), kernel) - first
        return count

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        (x,) = inputs
        return emit(Unpool.of(self.window, x), emit(PerTap(self, x.shape[2:]), incoming))


@dataclass(frozen=True)
class PerTap(Op, stored_as="PerTap"):
    """Divides each window's value by the number of taps that count in it."""

    pool: AvgPool
    sizes: Shape
    access = Access.POINTWISE
    cheap = True

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (box,)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(
            shape, lambda i: inputs[0][i] / tensors.real(self.pool.count(self.sizes, i[2:]))
        )


@filter_function
def max_pool(
    x: ImageNode,
    kernel: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    *,
    ceil_mode: bool = False,
    name: str | None = None,
) -> ImageNode:
    """The largest value in each window, as PyTorch's `MaxPool2d`. The stride defaults to the kernel.

    Padding is written as for `conv`, and never wins. The filter's state is a `MaxPoolState`.
    """
    window = window_of(x, kernel, kernel if stride is None else stride, dilation, padding, ceil_mode)
    return apply(MaxPool(window), x, name=name)


@filter_function
def avg_pool(
    x: ImageNode,
    kernel: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    name: str | None = None,
) -> ImageNode:
    """The mean of each window, as PyTorch's `AvgPool2d`. The stride defaults to the kernel."""
    window = window_of(x, kernel, kernel if stride is None else stride, dilation, padding, ceil_mode)
    return apply(AvgPool(window, bool(count_include_pad)), x, name=name)


@filter_function
def global_avg_pool(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """The mean of each channel: (batch, channels, height, width) becomes (batch, channels, 1, 1)."""
    return apply(Reduce("mean", tuple(range(2, 2 + spatial_rank(x))), keepdims=True), x, name=name)


@filter_function
def global_max_pool(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """The largest value of each channel, with shape (batch, channels, 1, 1)."""
    return apply(FirstExtreme("max", tuple(range(2, 2 + spatial_rank(x))), keepdims=True), x, name=name)


@dataclass(frozen=True)
class MaxIndices(MaxPositions, stored_as="MaxIndices"):
    """Where each maximum is in the whole flattened input, as ONNX counts."""

    column_major: bool

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        positions, sizes = super().define(shape, *inputs), inputs[0].shape[2:]

        def element(index: Index) -> Expr:
            at = positions[index]
            if self.column_major:
                at = tensors.ravel(tensors.unravel(at, sizes)[::-1], sizes[::-1])
            return tensors.ravel(index[:2], shape[:2]) * tensors.size(dims.volume(sizes)) + at

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class LpPool(Pool, stored_as="LpPool"):
    p: float

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        window, (x,) = self.window, inputs
        powers = tensors.compute(x.shape, lambda i: raised(tirx.abs(x[i]), self.p))
        sums = tensors.compute(
            shape,
            lambda i: tensors.sum_over(window.kernel, lambda k: window.read(powers, i[:2], i[2:], k, 0)),
        )
        return tensors.compute(shape, lambda i: raised(sums[i], 1 / self.p))

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        def slope(x: Expr, spread: Expr) -> Expr:
            return tensors.select(x == 0, 0, derivatives.sign(x) * raised(tirx.abs(x), self.p - 1) * spread)

        shares = pointwise(
            emit, lambda g, y: tensors.select(y == 0, 0, g * raised(y, 1 - self.p)), incoming, result
        )
        return pointwise(emit, slope, *inputs, emit(Unpool.of(self.window, *inputs), shares))


@filter_function
def l2_pool(
    x: ImageNode,
    kernel: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    p: float = 2.0,
    name: str | None = None,
) -> ImageNode:
    """`sqrt(Σ x²)` over each window, or with another `p` its p-norm. The stride defaults to the kernel."""
    if not 0 < number("p", p) < math.inf:
        raise ArgumentError(f"p must be positive and finite, and got {p}")
    window = window_of(x, kernel, kernel if stride is None else stride, dilation, padding, ceil_mode)
    return apply(LpPool(window, float(p)), x, name=name)
