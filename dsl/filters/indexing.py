"""Filters that pick and reorder elements: transposing, slicing, gathering and tiling."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError, DTypeError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints, apply, filter_function
from tilery.dsl.filters.padding import Pad
from tilery.dsl.nodes import ConstantNode, ImageNode, Operand
from tilery.dsl.operation import Emit, Indexing, Move, Op, Part, broadcast
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


@dataclass(frozen=True)
class Transpose(Move, stored_as="Transpose"):
    order: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(shapes[0][axis] for axis in self.order)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (tuple(box[self.order.index(axis)] for axis in range(len(box))),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda index: inputs[0][tensors.replaced(index, self.order, index)])

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(Transpose(tuple(map(self.order.index, range(len(self.order))))), incoming)


@filter_function
def transpose(x: ImageNode, order: Sequence[int] | None = None, *, name: str | None = None) -> ImageNode:
    """Reorder the axes: axis `i` of the result is axis `order[i]` of `x`. By default they are reversed."""
    axes = arguments.axes_of(x, order)
    if len(axes) != len(x.shape):
        raise ShapeError(f"order {order} must name each axis of {dims.show(x.shape)} once")
    return apply(Transpose(axes[::-1] if order is None else axes), x, name=name)


def _clamped(size: Size, low: Size, high: Size) -> Size:
    return dims.minimum(
        size if dims.counted_in([size]) and dims.never_negative(size - low) else dims.maximum(size, low), high
    )


def _from_front(position: Size, size: Size) -> Size:
    """A position that counts from the end if it is negative."""
    return position if dims.never_negative(position) else position + size * _clamped(-position, 0, 1)


@dataclass(frozen=True)
class Slice(Move, stored_as="Slice"):
    ranges: tuple[tuple[Size | None, Size | None, int], ...]
    """(start, stop, step) for every axis, as in a Python slice."""

    def first_and_count(self, axis: int, size: Size) -> tuple[Size, Size]:
        start, stop, step = self.ranges[axis]
        low, high = (0, size) if step > 0 else (-1, size - 1)
        first, end = (low, high) if step > 0 else (high, low)
        if start is not None:
            first = 0 if start == 0 and step > 0 else _clamped(_from_front(start, size), low, high)
        if stop is not None:
            end = _clamped(_from_front(stop, size), low, high)
        span = end - first if step > 0 else first - end
        return first, dims.ceil_div(span if span == size else dims.maximum(span, 0), abs(step))

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(self.first_and_count(axis, size)[1] for axis, size in enumerate(shapes[0]))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        needed = []
        for axis, ((start, stop), size) in enumerate(zip(box, shapes[0], strict=True)):
            first, step = self.first_and_count(axis, size)[0], self.ranges[axis][2]
            low, high = (start, stop - 1) if step > 0 else (stop - 1, start)
            needed.append((first + low * step, first + high * step + 1))
        return (tuple(needed),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        firsts = [tensors.size(self.first_and_count(axis, size)[0]) for axis, size in enumerate(x.shape)]
        return tensors.compute(
            shape, lambda index: x[[a + i * r[2] for a, i, r in zip(firsts, index, self.ranges, strict=True)]]
        )

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        shape = inputs[0].shape
        firsts = tuple(self.first_and_count(axis, size)[0] for axis, size in enumerate(shape))
        return emit(SliceGradient(shape, firsts, tuple(step for *_, step in self.ranges)), incoming)


@dataclass(frozen=True)
class SliceGradient(Move, stored_as="SliceGradient"):
    """Puts a slice back among zeros."""

    target: Shape
    firsts: Shape
    steps: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        return self.target

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        needed = []
        for (start, stop), first, step, size in zip(box, self.firsts, self.steps, shapes[0], strict=True):
            distances = (start - first, stop - first) if step > 0 else (first - stop + 1, first - start + 1)
            low, high = (dims.ceil_div(distance, abs(step)) for distance in distances)
            needed.append(boxes.clipped((low, high), size))
        return (tuple(needed),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs

        def element(index: Index) -> Expr:
            source, taken = list(index), []
            for axis, (first, step) in enumerate(zip(self.firsts, self.steps, strict=True)):
                if (first, step, x.shape[axis]) != (0, 1, shape[axis]):
                    distance = (index[axis] - tensors.size(first)) * (1 if step > 0 else -1)
                    taken += [distance % abs(step) == 0, tensors.within(distance // abs(step), x.shape[axis])]
                    source[axis] = tensors.clamp(distance // abs(step), x.shape[axis])
            return tensors.select(tensors.every(taken), x[source], 0)

        return tensors.compute(shape, (lambda _: tensors.constant(0)) if 0 in x.shape else element)


@filter_function
def strided_slice(
    x: ImageNode,
    starts: Sequence[Size | None],
    stops: Sequence[Size | None],
    axes: Ints | None = None,
    steps: Ints = 1,
    *,
    name: str | None = None,
) -> ImageNode:
    """`x[start:stop:step]` on each of `axes`, by default the first few, with Python's rules."""
    bounds = [checks.listed(starts), checks.listed(stops)]
    count = len(bounds[0] or ())
    chosen = arguments.axes_of(x, range(count) if axes is None else axes)
    if any(items is None or len(items) != len(chosen) for items in bounds):
        raise ArgumentError(
            f"needs a start and a stop for each of {len(chosen)} axes, and got {starts}, {stops}"
        )
    ranges: list[tuple[Size | None, Size | None, int]] = [(None, None, 1)] * len(x.shape)
    strides = arguments.per_axis("steps", steps, count, least=-(2**63))
    for axis, *ends, step in zip(chosen, starts, stops, strides, strict=True):
        if step == 0:
            raise ArgumentError("a step cannot be 0")
        start, stop = (None if n is None else arguments.sizes("a bound", [n], None)[0] for n in ends)
        ranges[axis] = (start, stop, step)
    return apply(Slice(tuple(ranges)), x, name=name)


@dataclass(frozen=True)
class Split(Move, stored_as="Split"):
    """One of the pieces."""

    axis: int
    shares: int | tuple[Size, ...]
    piece: int

    def bounds(self, size: Size) -> tuple[Size, Size]:
        if isinstance(self.shares, int):
            each = dims.ceil_div(size, self.shares)
            sizes = (each,) * (self.shares - 1) + (size - each * (self.shares - 1),)
        else:
            sizes = self.shares
        if dims.unify(sum(sizes), size) is None or any(dims.falls_short(n, 0) for n in sizes):
            raise ShapeError(f"cannot split {size} values on axis {self.axis} into {self.shares}")
        return sum(sizes[: self.piece]), sizes[self.piece]

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        return (*x[: self.axis], self.bounds(x[self.axis])[1], *x[self.axis + 1 :])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        first = self.bounds(shapes[0][self.axis])[0]
        return (boxes.replaced(box, self.axis, boxes.shifted(box[self.axis], first)),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        first = tensors.size(self.bounds(x.shape[self.axis])[0])
        return tensors.compute(shape, lambda i: x[tensors.replaced(i, [self.axis], [i[self.axis] + first])])

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        shape = inputs[0].shape
        first, length = self.bounds(shape[self.axis])
        pads = ((first, n - first - length) if axis == self.axis else (0, 0) for axis, n in enumerate(shape))
        return emit(Pad(tuple(pads), "constant"), incoming)


@filter_function
def split(
    x: ImageNode, parts: int | Sequence[Size], axis: int = 1, *, name: str | None = None
) -> list[ImageNode]:
    """Cut an axis into pieces of the given sizes, or into `parts` equal ones, of which the last may be short.

    The pieces are named `<name>.0`, `<name>.1` and so on.
    """
    how = (
        checks.integer("parts", parts, 1) if checks.listed(parts) is None else arguments.sizes("parts", parts)
    )
    pieces = range(how if isinstance(how, int) else len(how))
    return [apply(Split(arguments.axis_of(x, axis), how, i), x, name=name and f"{name}.{i}") for i in pieces]


def require_indices(dtype: str) -> None:
    if dtype not in ("int32", "int64"):
        raise DTypeError(f"indices must be int32 or int64, and are {dtype}")


def entry(index: Expr, size: Size) -> Expr:
    """The position that an index reads. A negative one counts from the end."""
    at = index.astype("int64")
    return tensors.clamp(tensors.select(at < 0, at + tensors.size(size), at), size)


@dataclass(frozen=True)
class Gather(Move, stored_as="Gather"):
    axis: int
    reach: int = 0
    """The size that the axis needs, if the indices are constant."""

    def dtype(self, *dtypes: str) -> str:
        require_indices(dtypes[1])
        return dtypes[0]

    def shape(self, *shapes: Shape) -> Shape:
        x, indices = shapes
        least = dims.minimum(dims.volume(indices), 1) if dims.counted_in(indices) else max(self.reach, 1)
        if 0 not in indices and dims.falls_short(x[self.axis], least):
            raise ShapeError(f"an index is out of range for axis {self.axis} of {dims.show(x)}")
        return (*x[: self.axis], *indices, *x[self.axis + 1 :])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        x, indices = shapes
        end = self.axis + len(indices)
        return (*box[: self.axis], (0, x[self.axis]), *box[end:]), box[self.axis : end]

    def indexing(self, *shapes: Shape) -> Sequence[Indexing]:
        return [Indexing(1, shapes[0][self.axis])]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, indices = inputs
        end = self.axis + len(indices.shape)

        def element(index: Index) -> Expr:
            at = entry(indices[index[self.axis : end]], x.shape[self.axis])
            return x[(*index[: self.axis], at, *index[end:])]

        return tensors.compute(shape, element)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(GatherGradient(self.axis, inputs[0].shape), incoming, inputs[1])


@dataclass(frozen=True)
class GatherGradient(Op, stored_as="GatherGradient"):
    """A scatter-add written as a gather: each element scans all the indices, so it needs no atomics."""

    axis: int
    target: Shape
    sequential = True

    def dtype(self, *dtypes: str) -> str:
        return dtypes[0]

    def shape(self, *shapes: Shape) -> Shape:
        return self.target

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        indices = boxes.whole(shapes[1])
        return (*box[: self.axis], *indices, *box[self.axis + 1 :]), indices

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x, indices), axis = inputs, self.axis

        def term(i: Index, k: Index) -> Expr:
            return tensors.select(
                entry(indices[k], shape[axis]) == i[axis], x[(*i[:axis], *k, *i[axis + 1 :])], 0
            )

        return tensors.compute(shape, lambda i: tensors.sum_over(indices.shape, lambda k: term(i, k)))


@filter_function
def gather(x: ImageNode, indices: Operand, axis: int = 0, *, name: str | None = None) -> ImageNode:
    """The entries at `indices` along an axis, as NumPy's `take`.

    Negative indices count from the end. An index out of range is an error if it is constant or fed
    by the caller. One that the graph computes reads the nearest entry.
    """
    (chosen,), reach = arguments.operands(indices), 0
    if isinstance(chosen, ConstantNode) and chosen.value.size and chosen.value.dtype.kind == "i":
        reach = max(int(chosen.value.max()) + 1, -int(chosen.value.min()))
    return apply(Gather(arguments.axis_of(x, axis), reach), x, chosen, name=name)


@dataclass(frozen=True)
class Expand(Move, stored_as="Expand"):
    target: Shape
    cheap = True
    broadcasts = True

    def shape(self, *shapes: Shape) -> Shape:
        if any(dims.falls_short(size, 0) for size in self.target):
            raise ShapeError(f"cannot expand to {dims.show(self.target)}")
        return broadcast(shapes[0], self.target)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (boxes.broadcast(box, shapes[0]),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, inputs[0].broadcast)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return incoming


@filter_function
def expand(x: ImageNode, shape: Sequence[Size], *, name: str | None = None) -> ImageNode:
    """Broadcast `x` against a shape."""
    return apply(Expand(arguments.sizes("shape", shape)), x, name=name)


@dataclass(frozen=True)
class Tile(Move, stored_as="Tile"):
    repeats: Shape

    def shape(self, *shapes: Shape) -> Shape:
        if len(self.repeats) != len(shapes[0]) or any(dims.falls_short(n, 0) for n in self.repeats):
            raise ShapeError(f"needs a count for each axis of {dims.show(shapes[0])}, and got {self.repeats}")
        return tuple(size * count for size, count in zip(shapes[0], self.repeats, strict=True))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        axes = zip(box, shapes[0], self.repeats, strict=True)
        return (tuple(side if count == 1 else boxes.remainders(side, n) for side, n, count in axes),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs

        def element(index: Index) -> Expr:
            axes = zip(index, x.shape, self.repeats, strict=True)
            return x[[i if count == 1 or n == 0 else tensors.divide(i, n)[1] for i, n, count in axes]]

        return tensors.compute(shape, element)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(TileGradient(self.repeats, inputs[0].shape), incoming)


@dataclass(frozen=True)
class TileGradient(Op, stored_as="TileGradient"):
    repeats: Shape
    target: Shape

    def shape(self, *shapes: Shape) -> Shape:
        return self.target

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        if 0 in self.repeats:
            return super().input_box(box, *shapes)
        axes = zip(box, self.target, self.repeats, strict=True)
        return (tuple((start, stop + n * (count - 1)) for (start, stop), n, count in axes),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def term(index: Index, copy: Index) -> Expr:
            return inputs[0][[k * tensors.size(n) + i for i, k, n in zip(index, copy, shape, strict=True)]]

        return tensors.compute(shape, lambda i: tensors.sum_over(self.repeats, lambda k: term(i, k)))


@filter_function
def tile(x: ImageNode, repeats: Sequence[Size], *, name: str | None = None) -> ImageNode:
    """Lay copies of `x` side by side, `repeats[i]` of them along axis `i`."""
    return apply(Tile(arguments.sizes("repeats", repeats)), x, name=name)
