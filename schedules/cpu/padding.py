"""Padding of the axis that lies in memory. A row's middle is copied in vectors, and its ends apart."""

import dataclasses
from functools import partial

from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.reshaping import Crop
from tilery.dsl.symbolic import dims
from tilery.schedules.common.kernel import Declined, Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu.generic import Grain, emit_stage
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    last, output = definition.stages[-1], definition.output
    if definition.anchor or not isinstance(last.op, Pad) or 0 in output.shape or not output.long_axes:
        raise Declined("it does not end in padding")
    axis = output.long_axes[-1]
    ends, length = dims.fixed(last.op.pads[axis]), definition.shape_at(last.sources[0])[axis]
    if ends is None or min(ends) < 0 or max(ends) == 0 or dims.below(length, machine.lanes):
        raise Declined("it does not add to the ends of long rows")
    return Schedule("padding", partial(_emit, last.op, axis))


def _emit(pad: Pad, axis: int, kernel: Kernel) -> None:
    x, padded = kernel.tensors[kernel.definition.stages[-1].sources[0]], kernel.tensors[-1]
    (before, after), length = pad.pads[axis], x.shape[axis]
    others = dataclasses.replace(pad, pads=(*pad.pads[:axis], (0, 0), *pad.pads[axis + 1 :]))
    ends = [Crop(axis, start, count) for start, count in ((0, before), (before + length, after)) if count]
    for op, source, start in [(others, x, before), *((crop, padded, crop.start) for crop in ends)]:
        shape = op.shape(source.shape)
        part = Operand(kernel.output.buffer, kernel.output.storage.part(axis, start, shape))
        emit_stage(kernel, Grain(), op.define(shape, source).te.op, part)
