"""RoI align and its gradient. Each sample's four taps are worked out once, for all the channels."""

import math

from tvm import tirx

from tilery.dsl.filters.detection import RoiAlign, RoiAlignGradient
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.roi_align import Roi
from tilery.schedules.cpu.generic import Grain, emit_stage
from tilery.schedules.cpu.kernel import Kernel

SAMPLE_WORK = 32
"""The operations for one output, roughly: four samples of four taps."""
CHANNEL_BLOCK = 64
"""The channels in a task of the gradient."""


def align(op: RoiAlign, kernel: Kernel) -> None:
    x, boxes, images = kernel.source_operands()
    out, lanes = kernel.output, kernel.machine.lanes
    count, channels, rows, columns = out.storage.shape
    is_mean, block = op.how == "mean", min(dims.typical(channels), 8 * CHANNEL_BLOCK)
    tasks = [count, dims.ceil_div(channels, block), rows]
    with kernel.parallel_loop(tasks, SAMPLE_WORK * dims.volume(out.storage.shape)) as (number, part, row):
        totals, span = kernel.scratch(block, "totals"), loops.Span.of(part, block, channels)
        region = Roi(op, boxes, images, number, x.storage.shape)
        with loops.sequential(columns, "column") as column:
            loops.fill(totals, block, lanes, 0 if is_mean else -math.inf)
            with region.each_sample(row, column) as taps:

                def add(c: Expr) -> None:
                    total = loops.load(totals, c)
                    for pixel, weight in taps:
                        term = weight * x.load((region.image, span.start + c, *pixel))
                        total = total + term if is_mean else tirx.Max(total, term)
                    loops.store(totals, c, total)

                span.each_lane(lanes, add)

            def finish(c: Expr) -> None:
                total = loops.load(totals, c)
                value = total * region.share if is_mean else tensors.select(region.samples > 0, total, 0)
                out.store((number, span.start + c, row, column), value)

            span.each_lane(lanes, finish)


def align_gradient(op: RoiAlignGradient, kernel: Kernel) -> None:
    """Regions overlap, so threads share out the channels."""
    incoming, boxes, images = kernel.source_operands()
    out, (count, channels, *bins) = kernel.output, incoming.storage.shape
    emit_stage(kernel, Grain(), tensors.compute(op.target, lambda _: tensors.constant(0)).te.op, out)
    work = SAMPLE_WORK * dims.volume(incoming.storage.shape)
    with kernel.parallel_loop([dims.ceil_div(channels, CHANNEL_BLOCK)], work) as (part,):
        span = loops.Span.of(part, CHANNEL_BLOCK, channels)
        with loops.sequential(count, "region") as number:
            region = Roi(op.forward, boxes, images, number, op.target)
            with loops.nest(bins) as place, region.each_sample(*place) as taps:

                def spread(c: Expr) -> None:
                    share = loops.bind(incoming.load((number, span.start + c, *place)) * region.share)
                    for pixel, weight in taps:
                        index = (region.image, span.start + c, *pixel)
                        out.store(index, out.load(index) + weight * share)

                span.each_lane(kernel.machine.lanes, spread)
