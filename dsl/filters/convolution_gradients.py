"""The ops that the gradients of convolutions and dense layers are made of."""

import dataclasses
from dataclasses import dataclass

from tilery.dsl.filters.indexing import Transpose
from tilery.dsl.filters.layout import Flatten
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.window import Window
from tilery.dsl.operation import Emit, Move, Op, Part, expect_shape
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


@dataclass(frozen=True)
class ReversedWeight(Move):
    """A convolution's weight for going backwards: taps mirrored, and inputs and outputs swapped."""

    groups: int

    def shape(self, *shapes: Shape) -> Shape:
        outputs, depth, *taps = shapes[0]
        return (depth * self.groups, outputs // self.groups, *taps)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,) = inputs

        def element(index: Index) -> Expr:
            group, channel = tensors.unravel(index[0], (self.groups, weight.shape[1]))
            taps = [tensors.size(size - 1) - tap for tap, size in zip(index[2:], shape[2:], strict=True)]
            return weight[(group * tensors.size(shape[1]) + index[1], channel, *taps)]

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class ConvWeightGradient(Op):
    """From a convolution's input and its result's gradient: their products, summed over all pixels."""

    window: Window
    groups: int
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        x, incoming = shapes
        depths = (size // self.groups * self.groups for size in (x[1], incoming[1]))
        expect_shape("the channels, in whole groups,", tuple(depths), (x[1], incoming[1]))
        expect_shape("the incoming gradient", incoming, (x[0], incoming[1], *self.window.output(x[2:])))
        return (incoming[1], x[1] // self.groups, *self.window.kernel)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, incoming = inputs

        def term(index: Index, k: Index) -> Expr:
            out, channel, *tap = index
            group = tensors.unravel(out, (self.groups, shape[0] // self.groups))[0]
            value = self.window.read(
                x, (k[0], group * tensors.size(shape[1]) + channel), k[1:], tuple(tap), 0
            )
            return value * incoming[(k[0], out, *k[1:])]

        pixels = (incoming.shape[0], *incoming.shape[2:])
        return tensors.compute(shape, lambda index: tensors.sum_over(pixels, lambda k: term(index, k)))

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 2 * dims.volume(shapes[1]) * dims.volume(shape[1:])


class DenseWeightGradient(Op):
    """From a dense layer's input and its result's gradient."""

    def shape(self, *shapes: Shape) -> Shape:
        x, incoming = shapes
        expect_shape("the incoming gradient", incoming, (*x[:-1], incoming[-1]))
        return (incoming[-1], x[-1])

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        x, incoming = (emit(Flatten((len(part.shape) - 1, 1)), part) for part in inputs)
        return emit(Matmul(), emit(Transpose((1, 0)), incoming), x)


def with_pads(window: Window, pads: list[tuple[Size, Size]]) -> Window:
    return dataclasses.replace(window, padding=tuple(pads))
