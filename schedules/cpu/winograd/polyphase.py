"""Polyphase decomposition: any convolution as one with stride 1 and a small kernel, as Winograd needs.

A *phase* is the set of pixels that have the same position modulo the stride. A convolution of stride s
is a sum of s² convolutions of stride 1, one for each input phase, with kernels s times shorter. Stacking
the phases as extra input channels makes that a single convolution. A transposed convolution has output
phases instead, which become extra output channels. A *form* is one such decomposition.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.padding import Pad
from tilery.dsl.operation import Move
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.packing import group_channels
from tilery.schedules.definition import Definition

MAX_TAPS = 5
"""Longer kernels leave too few outputs in a cell, and are cut into blocks."""
MAX_PHASES = 6
"""On one axis. More would make the transformed input outgrow the cache."""


@dataclass(frozen=True)
class Axis:
    """Output `outputs * j + q` is a sum over input phases `p` and `i` below `taps`.

    Its terms read input `stride * (j + i) + offset(p)`, counted in steps of `spacing` from `-before`.

    Attributes:
        kernel: The taps of the layer's own weight.
        rule: `(a, b, c)`: output phase `q` weighs the input `d` further on by tap `a * q + b * d + c`.
        blocks: Into how many pieces the kernel is cut. Each has input phases of its own.
        lattices: A dilated layer is this many undilated ones, interleaved.
        doubled: The input is upsampled by 2, so that one pixel stands for two and their taps add up.
    """

    kernel: int
    taps: int
    before: Size
    rule: tuple[int, int, int] = (0, 1, 0)
    outputs: int = 1
    stride: int = 1
    blocks: int = 1
    lattices: int = 1
    doubled: bool = False

    @property
    def inputs(self) -> int:
        return self.stride * self.blocks

    @property
    def spacing(self) -> int:
        return 2 if self.doubled else self.lattices

    def offset(self, phase: Expr) -> Expr:
        return phase // self.stride * (self.stride * self.taps) + phase % self.stride

    def taps_for(self, output: Expr, phase: Expr, tap: Expr) -> list[Expr]:
        """The taps of the layer's weight that add up to one of these. They may lie outside it."""
        a, b, c = self.rule
        first = a * output + b * (self.offset(phase) + self.stride * tap) + c
        return [first + extra for extra in range(1 + self.doubled)]

    def is_zero(self, output: int, phase: int, tap: int) -> bool:
        return not any(0 <= own < self.kernel for own in self.taps_for(output, phase, tap))


Form = tuple[Axis, Axis]


def phases(form: Form) -> tuple[int, int]:
    """How many input phases, and how many output phases."""
    return math.prod(axis.inputs for axis in form), math.prod(axis.outputs for axis in form)


def forms_of(definition: Definition, layer: Layer) -> dict[str, Form]:
    """The decompositions of a layer, by name."""
    choices = [dict(_axes(definition, layer, number)) for number in range(2)]
    return {
        y if x == y else f"{y}, {x}": (choices[0][y], choices[1][x])
        for y, x in itertools.product(*choices)
        # Axes with the same options are treated alike, which keeps the options few.
        if (x == y or choices[0].keys() != choices[1].keys())
        and max(choices[0][y].taps, choices[1][x].taps) > 1
    }


def _axes(definition: Definition, layer: Layer, number: int) -> Iterator[tuple[str, Axis]]:
    window, before = layer.window, layer.before[number]
    kernel, stride, dilation = window.kernel[number], window.stride[number], window.dilation[number]
    if stride > MAX_PHASES or (dilation > 1 and (stride > 1 or layer.is_transposed)):
        return
    if layer.is_transposed:
        if isinstance(before, int):
            first = ceil_div(before - kernel + 1, stride)
            last = (before + stride - 1) // stride
            assert isinstance(first, int)
            if (taps := last - first + 1) <= MAX_TAPS:
                rule = (1, -stride, before - stride * first)
                yield f"{taps} taps", Axis(kernel, taps, -first, rule, outputs=stride)
        return
    for outputs in (1, 2) if stride == dilation == 1 < kernel else (1,):
        step = stride * outputs
        reach = ceil_div(kernel + outputs - 1, step)
        for taps in {ceil_div(reach, blocks) for blocks in range(1, 4)}:
            blocks = ceil_div(reach, taps)
            if taps <= MAX_TAPS and step * blocks <= MAX_PHASES and (blocks == 1 or taps > 2):
                axis = Axis(kernel, taps, before, (-1, 1, 0), outputs, step, blocks, dilation)
                yield f"{taps} taps in pairs" if outputs > 1 else f"{taps} taps", axis
    if (kernel, stride, dilation) == (3, 1, 1) and _is_doubled(definition, layer, number):
        yield "sub-pixel", Axis(kernel, 3, before, (-1, 2, -1), outputs=2, doubled=True)


def _is_doubled(definition: Definition, layer: Layer, number: int) -> bool:
    """Whether the input is upsampled by 2 on this axis, and then padded by one pixel on each side."""
    assert definition.anchor is not None
    stage = definition.stage_at(definition.anchor.sources[0])
    pads = [layer.window.pads(layer.source)[number]]
    if stage and isinstance(stage.op, Pad):
        pads.append(stage.op.pads[number - 2])
        stage = definition.stage_at(stage.sources[0])
    return (
        stage is not None
        and isinstance(stage.op, Upsample)
        and stage.op.factors[number - 2] == 2
        and not layer.trimming
        and all(side in ((1,), (0, 1), (1, 0)) for side in zip(*pads, strict=True))
    )


@dataclass(frozen=True)
class Regroup(Move, stored_as="regroup"):
    """A weight for a form: (groups × output phases × channels, input phases × planes × depth, taps, taps)."""

    form: Form
    transposed: bool
    groups: int = 1

    def shape(self, *shapes: Shape) -> Shape:
        channels, depth = group_channels(shapes[0], self.groups, self.transposed)
        inputs, outputs = phases(self.form)
        depth *= dims.volume(shapes[0][2:-2])
        return (self.groups * outputs * channels, inputs * depth, *(axis.taps for axis in self.form))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,), (down, along) = inputs, self.form
        channels, depth = group_channels(weight.shape, self.groups, self.transposed)

        outer, rank = weight.shape[2:-2], len(weight.shape) - 2

        def element(index: Index) -> Expr:
            group, *outputs, out = tensors.unravel(
                index[0], (self.groups, down.outputs, along.outputs, channels)
            )
            *sources, plane, channel = tensors.unravel(
                index[1], (down.inputs, along.inputs, dims.volume(outer), depth)
            )
            front = (group * depth + channel, out) if self.transposed else (group * channels + out, channel)

            def read(y: Expr, x: Expr) -> Expr:
                at = (
                    *tensors.unravel(plane, outer),
                    tensors.clamp(y, down.kernel),
                    tensors.clamp(x, along.kernel),
                )
                return weight[(*front, *at[-rank:])]

            terms = [
                tensors.select(
                    tensors.every([tensors.within(y, down.kernel), tensors.within(x, along.kernel)]),
                    read(y, x),
                    0,
                )
                for y, x in itertools.product(*map(Axis.taps_for, self.form, outputs, sources, index[2:]))
            ]
            return sum(terms[1:], terms[0])

        return tensors.compute(shape, element)
