"""Copies that the generic loops would gather value by value, recast so that they load whole vectors."""

import dataclasses
from functools import partial

from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.reshaping import Crop, Reshaping
from tilery.dsl.symbolic import dims
from tilery.schedules.common.kernel import Declined, Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu.generic import Grain, emit_stage
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.permutations import follow_order
from tilery.schedules.storage import Storage


def padding(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    """The rule for padding of the contiguous axis.

    A row's middle is copied in vectors, and its ends apart.
    """
    last, output = definition.stages[-1], definition.output
    if definition.anchor or not isinstance(last.op, Pad) or 0 in output.shape or not output.long_axes:
        raise Declined("it does not end in padding")
    axis = output.long_axes[-1]
    ends, length = dims.fixed(last.op.pads[axis]), definition.shape_at(last.sources[0])[axis]
    if ends is None or min(ends) < 0 or max(ends) == 0 or dims.below(length, machine.lanes):
        raise Declined("it does not add to the ends of long rows")
    return Schedule("padding", partial(_pad, last.op, axis))


def _pad(pad: Pad, axis: int, kernel: Kernel) -> None:
    x, padded = kernel.tensors[kernel.definition.stages[-1].sources[0]], kernel.tensors[-1]
    (before, after), length = pad.pads[axis], x.shape[axis]
    others = dataclasses.replace(pad, pads=(*pad.pads[:axis], (0, 0), *pad.pads[axis + 1 :]))
    ends = [Crop(axis, start, count) for start, count in ((0, before), (before + length, after)) if count]
    for op, source, start in [(others, x, before), *((crop, padded, crop.start) for crop in ends)]:
        shape = op.shape(source.shape)
        part = Operand(kernel.output.buffer, kernel.output.storage.part(axis, start, shape))
        emit_stage(kernel, Grain(), op.define(shape, source).te.op, part)


def shuffle(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    """The rule for moves that end in merging axes, as a channel shuffle does.

    The loops run over the axes before they are merged, so that no index is divided.
    """
    last, output = definition.stages[-1], definition.output
    if definition.anchor or not isinstance(last.op, Reshaping) or not output.is_whole or 0 in output.shape:
        raise Declined("it does not end in a reshape of a whole array")
    shape = definition.shape_at(last.sources[0])
    order, is_exact = follow_order(last.op, output.order, output.shape, shape)
    if not is_exact or not definition.stage_at(last.sources[0]) or len(shape) <= len(output.shape):
        raise Declined("its reshape does not merge the axes of another move")
    unmerged = Storage.dense(shape, output.dtype, output.encoding, order)

    def emit(kernel: Kernel) -> None:
        source = kernel.tensors[last.sources[0]].te.op
        emit_stage(kernel, Grain(), source, Operand(kernel.output.buffer, unmerged))

    return Schedule("shuffle", emit)
