"""Padding. In its gradient, each element gathers the copies that were made of it."""

import itertools
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints, apply, filter_function
from tilery.dsl.filters.window import spatial_rank
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Move, Op, Part
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box, Interval
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


@dataclass(frozen=True)
class Pad(Move, stored_as="Pad"):
    pads: tuple[tuple[Size, Size], ...]
    """(before, after) for every axis. Negative amounts crop, before anything is padded."""
    mode: str
    value: float = 0.0
    cheap = True

    def _kept(self, axis: int, size: Size) -> Size:
        return size + sum(dims.minimum(side, 0) for side in self.pads[axis])

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        for axis, (size, pad) in enumerate(zip(x, self.pads, strict=True)):
            kept, widest = self._kept(axis, size), dims.maximum(*pad)
            is_starved = self.mode != "constant" and dims.falls_short(kept, dims.minimum(widest, 1))
            if is_starved or dims.falls_short(size + sum(pad), 0):
                raise ShapeError(f"padding {pad} finds nothing to keep on axis {axis} of {dims.show(x)}")
            if self.mode == "reflect" and dims.falls_short(kept, widest + dims.minimum(widest, 1)):
                raise ShapeError(f"reflecting by {widest} needs more than {kept} values on axis {axis}")
        return tuple(size + before + after for size, (before, after) in zip(x, self.pads, strict=True))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (tuple(map(self._interval_read, range(len(box)), box, shapes[0])),)

    def _interval_read(self, axis: int, interval: Interval, size: Size) -> Interval:
        if self.pads[axis] == (0, 0):
            return interval
        before, kept = self.pads[axis][0], self._kept(axis, size)
        at = boxes.shifted(interval, -dims.maximum(before, 0))
        if self.mode == "constant":
            at = boxes.clipped(at, dims.maximum(kept, 0))
        elif self.mode == "reflect":
            first, last, end = at[0], at[1] - 1, kept - 1
            low = dims.minimum(dims.maximum(dims.maximum(first, -last), 0), 2 * end - last)
            high = dims.maximum(dims.minimum(dims.minimum(last, 2 * end - first), end), -first)
            at = low, high + 1
        else:
            at = boxes.remainders(at, kept) if self.mode == "wrap" else boxes.clamped(at, kept)
        return boxes.shifted(at, dims.minimum(dims.maximum(-before, 0), size))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if any(dims.below(self._kept(axis, size), 1) for axis, size in enumerate(x.shape)):
            return tensors.compute(shape, lambda _: tensors.constant(self.value, x.dtype))

        def element(index: Index) -> Expr:
            source, inside = list(index), []
            for axis, pad in enumerate(self.pads):
                if pad == (0, 0):
                    continue
                at = index[axis] - tensors.size(dims.maximum(pad[0], 0))
                kept = tensors.size(self._kept(axis, x.shape[axis]))
                inside.append(tensors.within(at, kept))
                if self.mode == "reflect":
                    at = tirx.min(tirx.max(at, -at), 2 * (kept - 1) - at)
                else:
                    at = at % kept if self.mode == "wrap" else tensors.clamp(at, kept)
                source[axis] = at + tensors.size(dims.maximum(-pad[0], 0))
            value = x[source]
            return (
                tensors.select(tensors.every(inside), value, self.value) if self.mode == "constant" else value
            )

        return tensors.compute(shape, element)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        undone = tuple((-before, -after) for before, after in self.pads)
        if self.mode == "constant":
            return emit(Pad(undone, "constant"), incoming)
        borders = tuple((dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in self.pads)
        if self.mode == "reflect":
            incoming = emit(ReflectGradient(borders), incoming)
        else:
            for axis, border in enumerate(borders):
                if border != (0, 0):
                    incoming = emit(BorderGradient(axis, *border, wraps=self.mode == "wrap"), incoming)
        crops = tuple((dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in undone)
        return emit(Pad(crops, "constant"), incoming) if any(crop != (0, 0) for crop in crops) else incoming


@dataclass(frozen=True)
class ReflectGradient(Move, stored_as="ReflectGradient"):
    borders: tuple[tuple[Size, Size], ...]

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(size - sum(border) for size, border in zip(shapes[0], self.borders, strict=True))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        padded = [axis for axis, border in enumerate(self.borders) if border != (0, 0)]
        return (boxes.whole_along(box, padded, shapes[0]),)

    def _copies(self, axis: int, at: Expr, size: Size) -> list[tuple[Expr, list[Expr]]]:
        """Where a position and its mirror images are, and the conditions for each to exist."""
        before, after = self.borders[axis]
        start, end = tensors.size(before), tensors.size(before + size - 1)
        copies: list[tuple[Expr, list[Expr]]] = [(at + start, [])]
        if before != 0:
            copies.append((tensors.clamp(start - at, before + 1), [tensors.within(at - 1, before)]))
        if after != 0:
            distance = tensors.size(size - 1) - at
            copies.append((end + tensors.clamp(distance, after + 1), [tensors.within(distance - 1, after)]))
        return copies

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(index: Index) -> Expr:
            terms = []
            for copy in itertools.product(*map(self._copies, range(len(shape)), index, shape)):
                value = inputs[0][[at for at, _ in copy]]
                exists = [c for _, part in copy for c in part]
                terms.append(tensors.select(tensors.every(exists), value, 0) if exists else value)
            return sum(terms[1:], terms[0])

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class BorderGradient(Op, stored_as="BorderGradient"):
    """Along one axis, for a border that repeats the edge or wraps around."""

    axis: int
    before: Size
    after: Size
    wraps: bool

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(n - self.before - self.after if a == self.axis else n for a, n in enumerate(shapes[0]))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (boxes.whole_along(box, [self.axis], shapes[0]),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        axis = self.axis
        before = tensors.size(self.before)
        size = tensors.size(shape[self.axis])

        def read(index: Index, at: Expr) -> Expr:
            return inputs[0][tensors.replaced(index, [axis], [at + before])]

        def term(index: Index, k: Index) -> Expr:
            at = tensors.select(k[0] < before, k[0], k[0] + size) - before
            original = at % size if self.wraps else tensors.clamp(at, size)
            return tensors.select(original == index[axis], read(index, at), 0)

        box = (self.before + self.after,)
        border = tensors.compute(shape, lambda i: tensors.sum_over(box, lambda k: term(i, k)))
        return tensors.compute(shape, lambda i: border[i] + read(i, i[axis]))


_PAD_MODES = {
    "constant": "constant",
    "zero": "constant",
    "reflect": "reflect",
    "edge": "edge",
    "replicate": "edge",
    "wrap": "wrap",
    "circular": "wrap",
}


@filter_function
def pad(
    x: ImageNode, padding: Ints, mode: str = "constant", value: float = 0.0, *, name: str | None = None
) -> ImageNode:
    """Add a border, as PyTorch's `pad`.

    Args:
        padding: One amount for every side of an image, or (left, right, top, bottom, ...) with the
            last axis first. A negative amount crops.
        mode: "constant" (or "zero") fills with `value`; "reflect" mirrors without repeating the
            edge; "edge" (or "replicate") repeats it; "wrap" (or "circular") takes the far side.
    """
    rank, items = len(arguments.node(x).shape), checks.listed(padding)
    amounts = [
        checks.integer("padding", n) for n in ([padding] * 2 * spatial_rank(x) if items is None else items)
    ]
    if len(amounts) % 2 or len(amounts) > 2 * rank:
        raise ArgumentError(f"padding needs two amounts for each of at most {rank} axes, and got {padding!r}")
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    op = Pad(
        ((0, 0),) * (rank - len(pairs)) + tuple(pairs),
        _PAD_MODES[checks.choice("mode", mode, list(_PAD_MODES))],
        checks.number("value", value),
    )
    return apply(op, x, name=name)
