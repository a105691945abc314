"""Filters that keep the elements in order: reshaping, joining, and taking one piece back out."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints, apply, filter_function
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Move, Op, Part, Pointwise, same_dtype
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box, Interval
from tilery.dsl.symbolic.dims import Dim, Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


class Identity(Pointwise, stored_as="Identity"):
    cheap = True

    def dtype(self, *dtypes: str) -> str:
        return dtypes[0]

    def scalar(self, *values: Expr) -> Expr:
        return values[0]

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 0


@filter_function
def identity(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """The same values as a new node, with its own handle and properties."""
    return apply(Identity(), x, name=name)


class Reshaping(Move, stored_as="Reshaping"):
    """Keeps the elements in row-major order, and so is often just a view."""

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if 0 in shape:
            return tensors.compute(shape, lambda _: tensors.constant(0, x.dtype))

        def element(index: Index) -> Expr:
            source: list[Expr] = []
            for old, new in matching_runs(x.shape, shape):
                source += tensors.unravel(tensors.ravel(index[new], shape[new]), x.shape[old])
            return x[source]

        return tensors.compute(shape, element)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        (x,), shape = shapes, self.shape(*shapes)
        needed: list[Interval] = []
        for old, new in matching_runs(x, shape):
            needed += boxes.unravel(boxes.ravel(box[new], shape[new]), x[old])
        return (tuple(needed),)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return reshaped(emit, incoming, inputs[0].shape)


def matching_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Partition both shapes into runs of axes of equal volume. Indices mix only within a run."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        ends = range(cuts[-1][1], len(new) + 1)
        cuts += [(i, j) for j in ends if dims.volume(old[:i]) == dims.volume(new[:j])][:1]
    cuts.append((len(old), len(new)))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


@dataclass(frozen=True)
class Reshape(Reshaping, stored_as="Reshape"):
    target: tuple[Size | None, ...]
    """None keeps the input's size on that axis, and -1 takes what is left."""

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        if None in self.target[len(x) :]:
            raise ShapeError(f"cannot keep an axis that shape {dims.show(x)} does not have")
        sizes = tuple(x[axis] if size is None else size for axis, size in enumerate(self.target))
        result = sizes
        if sizes.count(-1) == 1:
            # Axes that both shapes begin with cancel, which keeps an empty batch unambiguous.
            shared = next((a for a, (m, n) in enumerate(zip(x, sizes, strict=False)) if m != n), len(x))
            known = -dims.volume(sizes[shared:])
            rest = dims.volume(x[shared:]) // known if known != 0 else -1
            result = tuple(rest if size == -1 else size for size in sizes)
        if (
            any(dims.falls_short(n, 0) for n in result)
            or dims.unify(dims.volume(x), dims.volume(result)) is None
        ):
            raise ShapeError(f"cannot reshape {dims.show(x)} to {dims.show(sizes)}")
        return result


def reshaped(emit: Emit, part: Part, shape: Shape) -> Part:
    return part if part.shape == shape else emit(Reshape(shape), part)


@filter_function
def reshape(x: ImageNode, shape: Sequence[Size | None], *, name: str | None = None) -> ImageNode:
    """The same elements in another shape.

    One size may be -1, for what is left. None keeps the input's size on that axis, and open sizes
    from `node.shape` can be used and multiplied.
    """
    items = checks.listed(shape)
    if items is None:
        raise ArgumentError(f"shape must be a sequence of sizes, and got {shape!r}")
    sizes = [n if n is None or isinstance(n, Dim) else checks.integer("a size", n, -1) for n in items]
    return apply(Reshape(tuple(sizes)), x, name=name)


@dataclass(frozen=True)
class Flatten(Reshaping, stored_as="Flatten"):
    runs: tuple[int, ...]
    """How many of the input's axes each output axis takes."""

    def shape(self, *shapes: Shape) -> Shape:
        starts = [sum(self.runs[:axis]) for axis in range(len(self.runs))]
        return tuple(dims.volume(shapes[0][s : s + n]) for s, n in zip(starts, self.runs, strict=True))


@filter_function
def flatten(x: ImageNode, start: int = 1, end: int = -1, *, name: str | None = None) -> ImageNode:
    """Merge the axes from `start` to `end`, inclusive. By default each image becomes a row."""
    first, last = arguments.axis_of(x, start), arguments.axis_of(x, end)
    if first > last:
        raise ArgumentError(f"start, {start}, comes after end, {end}")
    return apply(Flatten((1,) * first + (last - first + 1,) + (1,) * (len(x.shape) - 1 - last)), x, name=name)


@dataclass(frozen=True)
class Squeeze(Reshaping, stored_as="Squeeze"):
    axes: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        for axis in self.axes:
            if dims.unify(x[axis], 1) is None:
                raise ShapeError(f"axis {axis} of {dims.show(x)} must have size 1")
        return tuple(size for axis, size in enumerate(x) if axis not in self.axes)


@filter_function
def squeeze(x: ImageNode, axes: Ints | None = None, *, name: str | None = None) -> ImageNode:
    """Remove axes of size 1: those given, or else all."""
    if axes is None:
        if dims.fixed(arguments.node(x).shape) is None:
            raise ShapeError(f"cannot tell which sizes of {dims.show(x.shape)} are 1; give the axes")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return apply(Squeeze(arguments.axes_of(x, axes)), x, name=name)


@dataclass(frozen=True)
class Unsqueeze(Reshaping, stored_as="Unsqueeze"):
    axes: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        sizes = iter(shapes[0])
        return tuple(1 if a in self.axes else next(sizes) for a in range(len(shapes[0]) + len(self.axes)))


@filter_function
def unsqueeze(x: ImageNode, axes: Ints, *, name: str | None = None) -> ImageNode:
    """Add axes of size 1. `axes` are their places in the result."""
    items = checks.listed(axes)
    return apply(Unsqueeze(arguments.axes_of(x, axes, 1 if items is None else len(items))), x, name=name)


@dataclass(frozen=True)
class Crop(Move, stored_as="Crop"):
    """A run along one axis. Unlike a slice it clamps nothing, so an open length stays as it is given."""

    axis: int
    start: Size
    length: Size

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][: self.axis], self.length, *shapes[0][self.axis + 1 :])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (boxes.replaced(box, self.axis, boxes.shifted(box[self.axis], self.start)),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        axis, start = self.axis, tensors.size(self.start)
        return tensors.compute(shape, lambda i: inputs[0][tensors.replaced(i, [axis], [i[axis] + start])])


@dataclass(frozen=True)
class Row(Move, stored_as="Row"):
    """One entry of the first axis."""

    row: int

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0][1:]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (((self.row, self.row + 1), *box),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda index: inputs[0][(self.row, *index)])


@dataclass(frozen=True)
class Concat(Op, stored_as="Concat"):
    axis: int

    def dtype(self, *dtypes: str) -> str:
        return same_dtype(*dtypes)

    def shape(self, *shapes: Shape) -> Shape:
        result = list(shapes[0])
        for shape in shapes[1:]:
            pairs = enumerate(zip(result, shape, strict=False))
            merged = [a + b if axis == self.axis else dims.unify(a, b) for axis, (a, b) in pairs]
            if len(shape) != len(result) or None in merged:
                raise ShapeError(
                    f"shapes {' and '.join(map(dims.show, shapes))} must agree except on axis {self.axis}"
                )
            result = [size for size in merged if size is not None]
        return tuple(result)

    def starts(self, *shapes: Shape) -> list[Size]:
        """Where each input begins along the axis."""
        starts: list[Size] = [0]
        for shape in shapes[:-1]:
            starts.append(starts[-1] + shape[self.axis])
        return starts

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        axis, pieces = self.axis, zip(shapes, self.starts(*shapes), strict=True)
        return tuple(
            boxes.replaced(box, axis, boxes.clipped(boxes.shifted(box[axis], -start), x[axis]))
            for x, start in pieces
        )

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        pieces = zip(inputs, self.starts(*(x.shape for x in inputs)), strict=True)
        filled = [(x, start) for x, start in pieces if x.shape[self.axis] != 0]
        if not filled:
            return tensors.compute(shape, lambda _: tensors.constant(0, inputs[0].dtype))

        def element(index: Index) -> Expr:
            value = None
            for x, start in filled:
                at = index[self.axis] - tensors.size(start)
                piece = x[tensors.replaced(index, [self.axis], [tensors.clamp(at, x.shape[self.axis])])]
                value = piece if value is None else tensors.select(at >= 0, piece, value)
            return value

        return tensors.compute(shape, element)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 0

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        start = self.starts(*(x.shape for x in inputs))[source]
        return emit(Crop(self.axis, start, inputs[source].shape[self.axis]), incoming)


@filter_function
def concat(nodes: Sequence[ImageNode], axis: int = 1, *, name: str | None = None) -> ImageNode:
    """Join nodes along an axis, by default the channels. Channels are not padded."""
    items = checks.listed(nodes)
    if not items:
        raise ArgumentError(f"needs a list of nodes, as in concat([a, b]), and got {nodes!r}")
    return apply(Concat(arguments.axis_of(items[0], axis)), *items, name=name)
