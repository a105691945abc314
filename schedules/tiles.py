"""The ops of a loop over tiles. Each takes the loop's *turn*, the number of the iteration, as an input.

All tiles have one shape, so they share their kernels. The last along an axis is moved back until it ends
where the tensor does. A tile at an edge therefore meets the real border, and ordinary padding is right there.
At its other edges that padding spoils a margin, the halo, and so a tile *owns* only what lies between those.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

from tilery.dsl.filters.norms.coefficients import ROWS, pick_row
from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.filters.reduction import Reduce, reduced
from tilery.dsl.filters.resizing import Resize
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


class TileAxis(NamedTuple):
    """How tiles move along one axis of a tensor.

    Attributes:
        axis: None if the tensor is the same for all of them.
        unit: The elements in the least move that keeps every stride of the loop's layers in step.
        cut: The units by which a tile is shorter than the tensor.
        stride: The units from one tile to the next.
        halo: The spoilt elements at a tile's start.
    """

    axis: int | None
    unit: int
    cut: Size
    stride: int
    halo: int = 0

    @property
    def tiles(self) -> Size:
        return dims.ceil_div(self.cut, self.stride) + 1


class Extent(NamedTuple):
    """One tile along one axis: its `start` in the tensor, and the range of its own positions that it owns."""

    start: Expr
    first: Expr
    end: Expr


@dataclass(frozen=True)
class TileOp(Op, stored_as="TileOp"):
    """The base of the ops on one tile. Their inputs are the turn and then a tensor."""

    slides: tuple[TileAxis, ...]
    sequential = True

    @property
    def tiles(self) -> Size:
        return dims.volume(tuple(slide.tiles for slide in self.slides))

    def dtype(self, *dtypes: str) -> str:
        return dtypes[1]

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 0

    def extents(self, turn: Expr, tile: Shape) -> dict[int, Extent]:
        """This turn's extent along each tiled axis.

        The parts that tiles own cover the tensor, and do not overlap.
        """
        found = {}
        numbers = tensors.unravel(turn, [slide.tiles for slide in self.slides])
        for slide, number in zip(self.slides, numbers, strict=True):
            if slide.axis is not None:
                step = slide.stride * slide.unit
                start = tirx.min(number * step, tensors.size(slide.cut * slide.unit))
                first = number * step + slide.halo - start
                is_last = number + 1 == tensors.size(slide.tiles)
                end = tensors.select(is_last, tensors.size(tile[slide.axis]), first + step)
                found[slide.axis] = Extent(start, tensors.select(number > 0, first, 0), end)
        return found

    def owns(self, turn: Tensor, tile: Shape, index: Index) -> Expr:
        """The condition that this turn's tile owns its element at `index`."""
        extents = self.extents(turn[()], tile).items()
        return tensors.every([tirx.all(e.first <= index[axis], index[axis] < e.end) for axis, e in extents])

    def resized(self, shape: Shape, sign: int) -> Shape:
        """A tile's shape from the tensor's if `sign` is -1, and the other way round if it is 1."""
        cuts = {slide.axis: slide.cut * slide.unit for slide in self.slides}
        return tuple(size + sign * cuts.get(axis, 0) for axis, size in enumerate(shape))


class TakeTile(TileOp, stored_as="TakeTile"):
    """This turn's tile of a tensor, with its halo."""

    def shape(self, *shapes: Shape) -> Shape:
        return self.resized(shapes[1], -1)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        turn, x = inputs

        def element(index: Index) -> Expr:
            extents = self.extents(turn[()], shape)
            return x[tensors.replaced(index, [*extents], [index[a] + e.start for a, e in extents.items()])]

        return tensors.compute(shape, element)


class PlaceTile(TileOp, stored_as="PlaceTile"):
    """The tensor that a loop's tiles make up. Each turn writes only the part that its tile owns."""

    def shape(self, *shapes: Shape) -> Shape:
        return self.resized(shapes[1], 1)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        turn, tile = inputs

        def element(index: Index) -> Expr:
            extents = self.extents(turn[()], tile.shape)
            inside = [tensors.clamp(index[a] - e.start, tile.shape[a]) for a, e in extents.items()]
            return tile[tensors.replaced(index, [*extents], inside)]

        return tensors.compute(shape, element)


@dataclass(frozen=True, kw_only=True)
class TileResize(Resize, stored_as="TileResize"):
    """A resize of a tile whose samples fall differently in each, as with `align_corners`.

    It is a resize to the rules, so its image comes first and the turn second. Its sizes are the whole's.
    """

    source: TakeTile
    result: TakeTile

    @property
    def kind(self) -> str:
        return "resize"

    @classmethod
    def of(cls, resize: Resize, source: TakeTile, result: TakeTile) -> "TileResize":
        return cls(**{f.name: getattr(resize, f.name) for f in fields(resize)}, source=source, result=result)

    def shape(self, *shapes: Shape) -> Shape:
        return self.result.resized(super().shape(self.source.resized(shapes[0], 1)), -1)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return Op.input_box(self, box, *shapes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, turn = inputs
        old, new = self.source.extents(turn[()], x.shape), self.result.extents(turn[()], shape)
        wholes = self.source.resized(x.shape, 1), self.result.resized(shape, 1)
        return self.define_part(shape, x, wholes, {axis: (old[axis].start, new[axis].start) for axis in new})


@dataclass(frozen=True)
class TileReduce(TileOp, stored_as="TileReduce"):
    """A tile's share of a reduction over the tiled axes, as one row. Reducing the rows completes it."""

    reduce: Reduce

    @property
    def of_rows(self) -> Reduce:
        return Reduce("sum" if self.reduce.how == "mean" else self.reduce.how, (0,), keepdims=False)

    def shape(self, *shapes: Shape) -> Shape:
        return (1, *self.reduce.shape(shapes[1]))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (turn, x), how, axes = inputs, self.of_rows.how, self.reduce.axes
        nothing = tensors.identity_of(how, x.dtype)
        owned = tensors.compute(x.shape, lambda i: tensors.select(self.owns(turn, x.shape, i), x[i], nothing))
        total = Reduce(how, axes, self.reduce.keepdims).define(shape[1:], owned)
        if self.reduce.how != "mean":
            return tensors.compute(shape, lambda i: total[i[1:]])
        count = dims.volume(tuple(self.resized(x.shape, 1)[axis] for axis in axes))
        return tensors.compute(shape, lambda i: total[i[1:]] / tensors.real(count))


MOMENTS = ("count", "first", "offset", "squares")
"""A tile's pixel count, its first value, its mean less that, and its sum of squared deviations."""


class TileMoments(TileOp, stored_as="TileMoments"):
    """The `MOMENTS` of each image and channel over what a tile owns, as one row."""

    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        x = shapes[1]
        return (1, len(MOMENTS), *x[:2], *(1,) * (len(x) - 2))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        turn, x = inputs
        pixels = tuple(range(2, len(x.shape)))

        def count() -> Expr:
            lengths = {axis: e.end - e.first for axis, e in self.extents(turn[()], x.shape).items()}
            sides: list[Expr] = [lengths.get(axis, tensors.size(x.shape[axis])) for axis in pixels]
            return tensors.real(math.prod(sides))

        def corner(index: Index) -> Expr:
            extents = self.extents(turn[()], x.shape)
            return x[(*index[:2], *(extents[axis].first if axis in extents else 0 for axis in pixels))]

        def total(term: Tensor) -> Tensor:
            owned = tensors.compute(
                x.shape, lambda i: tensors.select(self.owns(turn, x.shape, i), term[i], 0)
            )
            # Row by row first, which gives the threads something to share.
            rows = reduced(owned, pixels[1:], tensors.sum_over) if pixels[1:] else owned
            return reduced(rows, pixels[:1], tensors.sum_over)

        first = tensors.stored(shape[2:], corner)
        moved = tensors.compute(x.shape, lambda i: x[i] - first.broadcast(i))
        sums = total(moved)
        offset = tensors.stored(shape[2:], lambda i: sums[i] / count())
        centred = tensors.compute(x.shape, lambda i: moved[i] - offset.broadcast(i))
        squares = total(tensors.compute(x.shape, lambda i: centred[i] * centred[i]))
        return tensors.compute(
            shape, lambda i: pick_row(i[1], [count(), first[i[2:]], offset[i[2:]], squares[i[2:]]])
        )


class MergedStatistics(Op, stored_as="MergedStatistics"):
    """An instance norm's table of coefficients, from every tile's moments and gamma, beta and epsilon."""

    def shape(self, *shapes: Shape) -> Shape:
        return (len(ROWS), *shapes[0][2:])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        moments, gamma, beta, epsilon = inputs

        def moment(name: str, tile: Expr, at: Index) -> Expr:
            return moments[(tile, MOMENTS.index(name), *at)]

        def mean(tile: Expr, at: Index) -> Expr:
            """Less the first pixel of all, so that a large mean costs the variance no digits."""
            return moment("first", tile, at) - moment("first", 0, at) + moment("offset", tile, at)

        def squares(tile: Expr, at: Index) -> Expr:
            apart = mean(tile, at) - sums[at] / count[at]
            return moment("squares", tile, at) + moment("count", tile, at) * apart * apart

        def over_tiles(term: Callable[[Expr, Index], Expr]) -> Tensor:
            tiles = moments.shape[:1]
            return tensors.compute(shape[1:], lambda at: tensors.sum_over(tiles, lambda k: term(k[0], at)))

        def element(index: Index) -> Expr:
            at, channel = index[1:], index[2:3]
            merged = moment("first", 0, at), sums[at] / count[at], spread[at] / count[at]
            rows = InstanceStatistics.rows(*merged, gamma[channel], beta[channel], epsilon[()])
            return pick_row(index[0], rows)

        count = over_tiles(lambda tile, at: moment("count", tile, at))
        sums = over_tiles(lambda tile, at: moment("count", tile, at) * mean(tile, at))
        spread = over_tiles(squares)
        return tensors.compute(shape, element)
