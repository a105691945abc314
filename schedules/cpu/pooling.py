"""Max and average pooling, one axis after another. Lanes are channels, and no padding is read.

A task first reduces the rows under a run of outputs to one row, which overlapping windows then share.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from tilery.dsl.filters.pooling import AvgPool, MaxPool
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Slide, slides_of
from tilery.schedules.common.loops import Span
from tilery.schedules.cpu import functions
from tilery.schedules.cpu.blocking import block_of, even_block
from tilery.schedules.cpu.generic import LONG_SUM
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

CHANNELS, ROW_VALUES = 128, 4096
"""The most channels in a task, and the values in its row of scratch, which stays in L1."""
UNROLLED = 4
"""The most taps that are unrolled and combined in registers. More are combined in scratch, in a loop."""


@dataclass(frozen=True)
class Pooling:
    """A pooling's windows and its reduction.

    `start` is the identity element, which also stands for padding.
    """

    slides: list[Slide]
    combine: Callable[[Expr, Expr], Expr]
    start: float

    @staticmethod
    def of(definition: Definition) -> "Pooling":
        anchor = definition.anchor
        if anchor is None or not isinstance(anchor.op, MaxPool | AvgPool) or 0 in anchor.shape:
            raise Declined("it is no max or average pooling, or is empty")
        x, window = definition.shape_at(anchor.sources[0]), anchor.op.window
        if max(window.kernel[-1], math.prod(window.kernel[:-1])) >= LONG_SUM:
            raise Declined("its window is so long that its sums need float64")
        slides = slides_of(window, window.pads(x[2:]), x, anchor.shape)
        if isinstance(anchor.op, MaxPool):
            return Pooling(slides, functions.larger, -math.inf)
        return Pooling(slides, operator.add, 0.0)


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    pooling, count = Pooling.of(definition), definition.shape_at(definition.heavy[-1])[1]
    if dims.below(count, machine.lanes // 2) and math.prod(s.kernel for s in pooling.slides) <= UNROLLED**2:
        raise Declined("its few channels would leave most lanes empty")
    last, channels = pooling.slides[-1], block_of(count, CHANNELS, machine.lanes)
    columns = even_block(last.size, max(ROW_VALUES // channels // last.stride, last.span))
    return Schedule(f"pooling, block {columns}×{channels}", partial(_emit, pooling, (columns, channels)))


def _emit(pooling: Pooling, block: tuple[int, int], kernel: Kernel) -> None:
    (*outer, last), (width, pitch), x, lanes = pooling.slides, block, kernel.source(0), kernel.machine.lanes
    combine, start = pooling.combine, pooling.start
    room = (width - 1) * last.stride + last.span
    counts = [
        x.shape[0],
        *(slide.size for slide in outer),
        ceil_div(last.size, width),
        ceil_div(x.shape[1], pitch),
    ]
    with kernel.parallel_loop(counts, kernel.definition.flops) as (n, *outputs, across, part):
        row, columns = kernel.scratch(room * pitch, "row"), Span.of(across, width, last.size)
        channels = Span.of(part, pitch, x.shape[1])
        left = loops.bind(columns.start * last.stride - tensors.size(last.before), "left")
        first, end = (tensors.clamp(at, room + 1) for at in (-left, tensors.size(last.source) - left))
        first, count = loops.bind(first, "first"), loops.bind(end - first, "count")

        def each_column(
            number: Callable[[Expr], Expr], extent: Expr, value: Callable[[Expr, Expr, Expr], Expr]
        ) -> None:
            """Store `value(old value, column, channel)`."""
            with loops.serial(extent, "x") as step:
                column = number(step)

                def store(c: Expr) -> None:
                    at = column * pitch + c
                    loops.store(row, at, value(loops.load(row, at), left + column, channels.start + c))

                channels.each_lane(lanes, store)

        def tap(taps: Index) -> tuple[Index, Expr]:
            found = list(map(Slide.position, outer, outputs, taps))
            at = (
                loops.bind(tensors.clamp(i, slide.source), "at")
                for (i, _), slide in zip(found, outer, strict=True)
            )
            return tuple(at), tensors.every([condition for _, own in found for condition in own])

        kernels = [slide.kernel for slide in outer]
        if math.prod(kernels) <= UNROLLED:
            taps = [tap(tensors.unravel(tensors.size(k), kernels)) for k in range(math.prod(kernels))]

            def reduced(_: Expr, column: Expr, c: Expr) -> Expr:
                values = (
                    tensors.select(is_live, kernel.read(x, (n, c, *at, column)), start)
                    for at, is_live in taps
                )
                return reduce(lambda a, b: loops.bind(combine(a, b)), map(loops.bind, values))

            each_column(lambda step: first + step, count, reduced)
            each_column(
                lambda step: tensors.select(step < first, step, step + count),
                room - count,
                lambda *_: tensors.constant(start),
            )
        else:
            loops.fill(row, room * pitch, lanes, start)
            with loops.serial(math.prod(kernels), "tap") as number:
                at, is_live = tap(tensors.unravel(number, kernels))

                def added(old: Expr, column: Expr, c: Expr) -> Expr:
                    return combine(kernel.read(x, (n, c, *at, column)), old)

                loops.branch(is_live, lambda: each_column(lambda step: first + step, count, added))
        with loops.serial(columns.count, "x") as column:

            def finish(offset: Expr, used: int) -> None:
                total, origin = loops.allocate(lanes, "total"), column * (last.stride * pitch) + offset
                loops.each_lane(used, lanes, lambda c: loops.store(total, c, loops.load(row, origin + c)))
                loop = loops.unrolled if last.kernel <= UNROLLED else loops.serial
                with loop(last.kernel - 1, "kx") as kx, loops.lanes(used) as c:
                    value = loops.bind(loops.load(row, origin + (kx + 1) * (last.dilation * pitch) + c))
                    loops.store(total, c, combine(value, loops.load(total, c)))
                with loops.lanes(used) as c:
                    index = (n, channels.start + offset + c, *outputs, columns.start + column)
                    kernel.finish(index, loops.load(total, c))

            channels.in_vectors(lanes, finish)
