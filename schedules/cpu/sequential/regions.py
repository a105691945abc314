"""RoI align and its gradient. Each sample's four taps are worked out once, for all the channels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from tilery.dsl.filters.detection import RoiAlign, RoiAlignGradient
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Operand
from tilery.schedules.cpu.generic import Grain, emit_stage
from tilery.schedules.cpu.kernel import Kernel

Tap = tuple[Index, Expr]
"""A pixel, and its weight."""

SAMPLE_WORK = 32
CHANNEL_BLOCK = 64
MOST_SAMPLES = 2**24


def _whole(value: Expr, most: Size | Expr) -> Expr:
    """A float as an index from 0 to `most`. NaN becomes 0."""
    safe = tensors.select(value > 0, tensors.at_most(value, MOST_SAMPLES), 0)
    return loops.bind(tirx.min(safe.astype("int64"), tensors.size(most)))


class _Axis:
    """A region's bins along one axis of the image."""

    def __init__(self, op: RoiAlign, low: Expr, high: Expr, bins: int, size: Size) -> None:
        self._size, self._is_adaptive = size, op.samples == 0
        self._start = loops.bind(low * op.scale - 0.5 * op.aligned)
        length = high * op.scale - 0.5 * op.aligned - self._start
        self._bin = loops.bind((length if op.aligned else tensors.at_least(length, 1)) / bins)
        self.samples = tensors.size(op.samples) if op.samples else _whole(tirx.ceil(self._bin), MOST_SAMPLES)

    @contextmanager
    def each_sample(self, number: Expr) -> Iterator[list[tuple[Expr, Expr]]]:
        start = loops.bind(self._start + tensors.real(number) * self._bin)
        first, count = tensors.size(0), self.samples
        if self._is_adaptive:  # they are over half a pixel apart, so only so many can meet the image
            first = _whole((-1 - start) / self._bin * tensors.real(count) - 2, count - 1)
            first = tirx.max(first, tensors.size(0))
            count = loops.bind(tirx.min(count - first, tensors.size(2 * self._size + 12)))
        with loops.sequential(count, "sample") as k:
            at = loops.bind(start + (tensors.real(first + k) + 0.5) * self._bin / tensors.real(self.samples))
            inside = tensors.converted(tirx.all(at >= -1, at <= tensors.real(self._size)), "float32")
            low = _whole(at, self._size - 1)
            high = loops.bind(tirx.min(low + 1, tensors.size(self._size - 1)))
            beyond = loops.bind(tensors.select(tirx.all(at > 0, low < high), at - tensors.real(low), 0))
            yield [(low, loops.bind((1 - beyond) * inside)), (high, loops.bind(beyond * inside))]


class _Region:
    def __init__(self, op: RoiAlign, boxes: Operand, images: Operand, number: Expr, x: Shape) -> None:
        left, top, right, bottom = (loops.bind(boxes.load((number, n))) for n in range(4))
        self.image = loops.bind(tensors.clamp(images.load((number,)).astype("int64"), x[0]))
        self._axes = _Axis(op, top, bottom, op.bins[0], x[2]), _Axis(op, left, right, op.bins[1], x[3])
        self.samples = loops.bind(self._axes[0].samples * self._axes[1].samples)
        self.share = loops.bind(1 / tensors.real(tirx.max(self.samples, tensors.size(1))))

    @contextmanager
    def each_sample(self, row: Expr, column: Expr) -> Iterator[Sequence[Tap]]:
        with self._axes[0].each_sample(row) as down, self._axes[1].each_sample(column) as across:
            yield [((y, x), loops.bind(a * b)) for (y, a), (x, b) in itertools.product(down, across)]


def align(op: RoiAlign, kernel: Kernel) -> None:
    x, boxes, images = kernel.source_operands()
    out, lanes = kernel.output, kernel.machine.lanes
    count, channels, rows, columns = out.storage.shape
    is_mean, block = op.how == "mean", min(dims.typical(channels), 8 * CHANNEL_BLOCK)
    tasks = [count, dims.ceil_div(channels, block), rows]
    with kernel.parallel_loop(tasks, SAMPLE_WORK * dims.volume(out.storage.shape)) as (number, part, row):
        totals, span = kernel.scratch(block, "totals"), loops.Span.of(part, block, channels)
        region = _Region(op, boxes, images, number, x.storage.shape)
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
            region = _Region(op.forward, boxes, images, number, op.target)
            with loops.nest(bins) as place, region.each_sample(*place) as taps:

                def spread(c: Expr) -> None:
                    share = loops.bind(incoming.load((number, span.start + c, *place)) * region.share)
                    for pixel, weight in taps:
                        index = (region.image, span.start + c, *pixel)
                        out.store(index, out.load(index) + weight * share)

                span.each_lane(kernel.machine.lanes, spread)
