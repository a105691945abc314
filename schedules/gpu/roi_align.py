"""RoI align and its gradient."""

import math
from functools import partial

from tvm import tirx

from tilery.dsl.filters.detection import RoiAlign, RoiAlignGradient
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.roi_align import Roi
from tilery.schedules.definition import Definition
from tilery.schedules.gpu import generic
from tilery.schedules.gpu.kernel import Kernel
from tilery.schedules.machine import Machine


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    match definition.stages[-1].op:
        case RoiAlign() as op if 0 not in definition.output.shape:
            return Schedule("bins of each region", partial(_align, op))
        case RoiAlignGradient() as op if 0 not in definition.output.shape:
            return Schedule("bins of each region", partial(_align_gradient, op))
    raise Declined("it is no RoI align, or is empty")


def _align(op: RoiAlign, kernel: Kernel) -> None:
    """A thread for each output. Neighbours take neighbouring channels, and so the same samples."""
    (x, boxes, images), out = kernel.source_operands(), kernel.output
    count, channels, *bins = out.storage.shape
    box, is_mean = (count, *bins, channels), op.how == "mean"

    def compute(position: Expr) -> None:
        number, row, column, channel = (loops.bind(at, "at") for at in tensors.unravel(position, box))
        region = Roi(op, boxes, images, number, x.storage.shape)
        total = loops.Variable(tensors.constant(0 if is_mean else -math.inf))
        with region.each_sample(row, column) as taps:
            for pixel, weight in taps:
                term = loops.bind(weight * x.load((region.image, channel, *pixel)))
                total.set(total.now + term if is_mean else tirx.Max(total.now, term))
        value = total.now * region.share if is_mean else tensors.select(region.samples > 0, total.now, 0)
        out.store((number, channel, row, column), value)

    kernel.each(dims.volume(box), compute)


def _align_gradient(op: RoiAlignGradient, kernel: Kernel) -> None:
    """Regions overlap and there are no atomics, so a thread takes all of them for one channel."""
    (incoming, boxes, images), out = kernel.source_operands(), kernel.output
    count, channels, *bins = incoming.storage.shape
    zeros = tensors.compute(op.target, lambda _: tensors.constant(0)).te.op
    generic.emit_stage(kernel, generic.Grain(), zeros, out, None)

    def spread(channel: Expr) -> None:
        with loops.serial(count, "region") as number:
            region = Roi(op.forward, boxes, images, number, op.target)
            with loops.nest(bins) as place, region.each_sample(*place) as taps:
                share = loops.bind(incoming.load((number, channel, *place)) * region.share)
                for pixel, weight in taps:
                    index = (region.image, channel, *pixel)
                    out.store(index, out.load(index) + weight * share)

    kernel.each(channels, spread)
