"""Filters over blocks of pixels: repeating each pixel, and trading channels for pixels."""

import math
import operator
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints, apply, filter_function
from tilery.dsl.filters.window import spatial_rank
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Access, Emit, Move, Op, Part
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import MOST_UNROLLED, Expr, Index, Tensor


@dataclass(frozen=True)
class Upsample(Move, stored_as="Upsample"):
    factors: tuple[int, ...]
    """For every axis."""
    cheap = True

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(size * factor for size, factor in zip(shapes[0], self.factors, strict=True))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (tuple(map(boxes.quotients, box, self.factors)),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(
            shape, lambda index: inputs[0][[i // f for i, f in zip(index, self.factors, strict=True)]]
        )

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(BlockSums.of(self.factors), incoming)


@dataclass(frozen=True)
class BlockSums(Op, stored_as="BlockSums"):
    factors: tuple[int, ...]

    @staticmethod
    def of(factors: tuple[int, ...]) -> "BlockSums":
        return (UnrolledBlockSums if math.prod(factors) <= MOST_UNROLLED else BlockSums)(factors)

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(size // factor for size, factor in zip(shapes[0], self.factors, strict=True))

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (tuple(map(boxes.scaled, box, self.factors)),)

    def _term(self, x: Tensor, block: Index, cell: Index) -> Expr:
        return x[[i if f == 1 else i * f + k for i, k, f in zip(block, cell, self.factors, strict=True)]]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return tensors.compute(shape, lambda i: tensors.sum_over(self.factors, lambda k: self._term(x, i, k)))


class UnrolledBlockSums(BlockSums, stored_as="UnrolledBlockSums"):
    access = Access.MOVE

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return tensors.compute(
            shape, lambda i: tensors.unrolled(operator.add, self.factors, lambda k: self._term(x, i, k))
        )


@filter_function
def upsample(x: ImageNode, scale: Ints = 2, *, name: str | None = None) -> ImageNode:
    """Nearest-neighbour upsampling: each pixel is repeated `scale` times down and across."""
    return apply(Upsample((1, 1, *arguments.per_axis("scale", scale, spatial_rank(x)))), x, name=name)


@dataclass(frozen=True)
class Blocks(Move, stored_as="Blocks"):
    """Trades channels for square blocks of pixels."""

    block: int
    channels_first: bool
    """Whether the channels of one block are adjacent."""

    def _check(self, x: Shape, multiples: tuple[int, int, int]) -> None:
        if len(x) != 4 or any(dims.unify(n % m, 0) is None for n, m in zip(x[1:], multiples, strict=True)):
            raise ShapeError(
                f"needs an image whose channels, height and width are multiples of {multiples}, "
                f"and got {dims.show(x)}"
            )


class DepthToSpace(Blocks, stored_as="DepthToSpace"):
    def shape(self, *shapes: Shape) -> Shape:
        self._check(shapes[0], (self.block**2, 1, 1))
        n, channels, height, width = shapes[0]
        return (n, channels // self.block**2, height * self.block, width * self.block)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        block, (images, channels, *pixels) = self.block, box
        cells = boxes.ravel([boxes.remainders(side, block) for side in pixels], (block, block))
        if self.channels_first:
            depth = boxes.ravel((channels, cells), (shapes[0][1] // block**2, block**2))
        else:
            depth = boxes.ravel((cells, channels), (block**2, shapes[0][1] // block**2))
        return ((images, depth, *(boxes.quotients(side, block) for side in pixels)),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(index: Index) -> Expr:
            (y, row), (x, column) = (tensors.divide(i, self.block) for i in index[2:])
            cell = row * self.block + column
            first = self.channels_first
            channel = index[1] * self.block**2 + cell if first else cell * tensors.size(shape[1]) + index[1]
            return inputs[0][index[0], channel, y, x]

        return tensors.compute(shape, element)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(SpaceToDepth(self.block, self.channels_first), incoming)


class SpaceToDepth(Blocks, stored_as="SpaceToDepth"):
    def shape(self, *shapes: Shape) -> Shape:
        self._check(shapes[0], (1, self.block, self.block))
        n, channels, height, width = shapes[0]
        return (n, channels * self.block**2, height // self.block, width // self.block)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        block, (_, depth, *sizes) = self.block, shapes[0]
        if self.channels_first:
            channels, *cells = boxes.unravel(box[1], (depth, block, block))
        else:
            *cells, channels = boxes.unravel(box[1], (block, block, depth))
        axes = zip(box[2:], cells, sizes, strict=True)
        return (
            (box[0], channels, *(boxes.ravel((side, cell), (n // block, block)) for side, cell, n in axes)),
        )

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(index: Index) -> Expr:
            if self.channels_first:
                channel, cell = tensors.divide(index[1], self.block**2)
            else:
                cell, channel = tensors.divide(index[1], inputs[0].shape[1])
            row, column = tensors.divide(cell, self.block)
            return inputs[0][index[0], channel, index[2] * self.block + row, index[3] * self.block + column]

        return tensors.compute(shape, element)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(DepthToSpace(self.block, self.channels_first), incoming)


def _blocks(block: int, mode: str) -> tuple[int, bool]:
    return checks.integer("block", block, 1), checks.choice("mode", mode, ("CRD", "DCR")) == "CRD"


@filter_function
def depth_to_space(x: ImageNode, block: int, mode: str = "CRD", *, name: str | None = None) -> ImageNode:
    """Spread channels over blocks of pixels.

    Mode "CRD" is PyTorch's `pixel_shuffle`, and "DCR" is TensorFlow's order.
    """
    return apply(DepthToSpace(*_blocks(block, mode)), x, name=name)


@filter_function
def space_to_depth(x: ImageNode, block: int, mode: str = "CRD", *, name: str | None = None) -> ImageNode:
    """The inverse of `depth_to_space`."""
    return apply(SpaceToDepth(*_blocks(block, mode)), x, name=name)
