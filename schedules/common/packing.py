"""Weights rearranged into the order in which kernels read them."""

from dataclasses import dataclass

from tilery.dsl.operation import Move
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


def group_channels(weight: Shape, groups: int, transposed: bool) -> tuple[dims.Size, dims.Size]:
    """Outputs and inputs of one group."""
    split = weight[0] // groups
    return (weight[1], split) if transposed else (split, weight[1])


@dataclass(frozen=True)
class PackPanels(Move):
    """To (groups, panels, *taps, input channels, width): a panel holds `width` output channels.

    A group's last panel is filled up with zeros.
    """

    width: int
    groups: int = 1
    transposed: bool = False
    """Whether the weight starts with its input channels, as a transposed convolution's does."""

    def shape(self, *shapes: Shape) -> Shape:
        outputs, inputs = group_channels(shapes[0], self.groups, self.transposed)
        return (self.groups, dims.ceil_div(outputs, self.width), *shapes[0][2:], inputs, self.width)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,) = inputs
        outputs, depth = group_channels(weight.shape, self.groups, self.transposed)

        def element(index: Index) -> Expr:
            group, panel, *taps, channel, lane = index
            out = panel * self.width + lane
            ragged = outputs % self.width != 0
            at = tensors.clamp(out, outputs) if ragged else out
            front = (group * depth + channel, at) if self.transposed else (group * outputs + at, channel)
            value = weight[(*front, *taps)]
            return tensors.select(out < outputs, value, 0) if ragged else value

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class PackDepth(Move):
    """To (*taps, vectors, output channels, lanes): a vector holds input channels, filled up with zeros."""

    lanes: int

    def shape(self, *shapes: Shape) -> Shape:
        outputs, depth, *taps = shapes[0]
        return (*taps, dims.ceil_div(depth, self.lanes), outputs, self.lanes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,) = inputs

        def element(index: Index) -> Expr:
            *taps, vector, out, lane = index
            channel, depth = vector * self.lanes + lane, weight.shape[1]
            return tensors.select(channel < depth, weight[(out, tensors.clamp(channel, depth), *taps)], 0)

        return tensors.compute(shape, element)
