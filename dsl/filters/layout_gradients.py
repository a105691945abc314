"""The gradients of padding and upsampling: each element gathers the copies that were made of it."""

import itertools
import math
import operator
from dataclasses import dataclass

from tilery.dsl.operation import Access, Move, Op
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

MOST_UNROLLED = 16
"""A sum of up to this many terms is spelled out, so that it fuses with what reads it."""


@dataclass(frozen=True)
class ReflectGradient(Move):
    borders: tuple[tuple[Size, Size], ...]

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(size - sum(border) for size, border in zip(shapes[0], self.borders, strict=True))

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
                value, exists = inputs[0][[at for at, _ in copy]], [c for _, part in copy for c in part]
                terms.append(tensors.select(tensors.every(exists), value, 0) if exists else value)
            return sum(terms[1:], terms[0])

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class BorderGradient(Op):
    """Along one axis, for a border that repeats the edge or wraps around."""

    axis: int
    before: Size
    after: Size
    wraps: bool

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(n - self.before - self.after if a == self.axis else n for a, n in enumerate(shapes[0]))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        axis, before, size = self.axis, tensors.size(self.before), tensors.size(shape[self.axis])

        def read(index: Index, at: Expr) -> Expr:
            return inputs[0][tensors.replaced(index, [axis], [at + before])]

        def term(index: Index, k: Index) -> Expr:
            at = tensors.select(k[0] < before, k[0], k[0] + size) - before
            original = at % size if self.wraps else tensors.clamp(at, size)
            return tensors.select(original == index[axis], read(index, at), 0)

        box = (self.before + self.after,)
        border = tensors.compute(shape, lambda i: tensors.sum_over(box, lambda k: term(i, k)))
        return tensors.compute(shape, lambda i: border[i] + read(i, i[axis]))


@dataclass(frozen=True)
class BlockSums(Op):
    factors: tuple[int, ...]

    @staticmethod
    def of(factors: tuple[int, ...]) -> "BlockSums":
        return (UnrolledBlockSums if math.prod(factors) <= MOST_UNROLLED else BlockSums)(factors)

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(size // factor for size, factor in zip(shapes[0], self.factors, strict=True))

    def _term(self, x: Tensor, block: Index, cell: Index) -> Expr:
        return x[[i if f == 1 else i * f + k for i, k, f in zip(block, cell, self.factors, strict=True)]]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return tensors.compute(shape, lambda i: tensors.sum_over(self.factors, lambda k: self._term(x, i, k)))


class UnrolledBlockSums(BlockSums):
    access = Access.MOVE

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return tensors.compute(
            shape, lambda i: tensors.unrolled(operator.add, self.factors, lambda k: self._term(x, i, k))
        )
