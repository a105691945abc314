"""Instance and batch norm's statistics: as a kernel of their own, or fused into a convolution's.

Both sum values and their squares in float64, with partial sums for each of a fixed number of bands, so
that the result does not depend on which thread runs what. A variance from such sums cancels badly when the
mean is large and the spread small. The separate kernel therefore subtracts the first pixel from every value.
The fused one has no first pixel yet, so it sums the values as they are, and afterwards reads again just
the channels in which too much cancelled.
"""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial

from tvm import tirx

from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Rule, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu.generic import folded
from tilery.schedules.cpu.kernel import Kernel, OutputReduction
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

BANDS = 16
"""The number of *bands*: fixed parts of the pixels, each with partial sums of its own."""
RUN = 8
"""Pixels summed in registers before the totals in memory are touched."""
LEAST_FUSED_PIXELS = 1024
"""The fewest pixels in a mean for fusion.

With fewer, the partial sums would add several percent to a convolution's memory.
"""
BANDS_PER_THREAD = 4
"""The fewest bands for each thread of a fused kernel, so that others can take work from a slow one."""
MOST_CANCELLED = 2.0**12
"""The largest ratio of squared mean to variance at which unshifted sums are trusted.

Float64 has 29 bits more than float32. This spends 12, and leaves the rest for the rounding of long sums.
"""


def claims(producer: Op, shape: Shape, statistics: Op, insists: bool = False) -> bool:
    """Whether the kernel of the heavy op `producer` should compute `statistics` of its result too."""
    if not isinstance(statistics, InstanceStatistics) or not isinstance(producer, Conv | ConvTranspose):
        return False
    if not isinstance(shape[1], int) or 0 in shape:
        return False
    pixels = dims.volume(shape[2:]) * (shape[0] if statistics.across_batch else 1)
    return insists or not dims.below(pixels, LEAST_FUSED_PIXELS)


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, InstanceStatistics):
        raise Declined("it is not the statistics of a norm")
    x = definition.input_behind(anchor.sources[0])
    if x.is_row_major and 0 not in x.shape and not dims.below(dims.volume(x.shape[2:]), machine.lanes):
        return Schedule("statistics of planes", partial(_emit_planes, anchor.op.across_batch))
    if not isinstance(x.shape[1], int) or 0 in x.shape or not x.is_contiguous_along(1):
        raise Declined("its channels do not lie side by side")
    return Schedule(f"statistics, {BANDS} bands", partial(_emit, x.shape[1], anchor.op.across_batch))


def _emit(channels: int, across_batch: bool, kernel: Kernel) -> None:
    """The separate kernel for NHWC. Lanes are channels, and a second parallel loop adds up the bands."""
    x = kernel.source(0)
    batch, sizes, width = x.shape[0], x.shape[2:], kernel.machine.lanes
    batch, pooled = (1, (batch, *sizes)) if across_batch else (batch, (1, *sizes))
    pixels, zero = dims.volume(pooled), tensors.constant(0, "float64")
    band_pixels = dims.ceil_div(pixels, BANDS)
    partial_sums = kernel.shared(batch * BANDS * 2 * channels, "partial_sums", "float64")

    def value(n: Expr, channel: Expr, pixel: Expr) -> Expr:
        image, *at = tensors.unravel(tensors.size(pixel), pooled)
        return kernel.read(x, (n + image, channel, *at))

    def slot(n: Expr, band: Expr, power: int, channel: Expr) -> Expr:
        return ((n * BANDS + band) * 2 + power) * channels + channel

    with kernel.parallel_loop([batch, BANDS], dims.volume(x.shape)) as (n, band):
        first = band * tensors.size(band_pixels)
        count = tirx.max(tirx.min(tensors.size(pixels) - first, tensors.size(band_pixels)), 0)
        loops.each_lane(2 * channels, width, lambda i: loops.store(partial_sums, slot(n, band, 0, i), zero))

        def add(start: Expr, run: int, channel: Expr) -> None:
            origin = value(n, channel, 0)
            shifted = [
                loops.bind((value(n, channel, start + i) - origin).astype("float64")) for i in range(run)
            ]
            for power, terms in enumerate((shifted, [d * d for d in shifted])):
                at = slot(n, band, power, channel)
                loops.store(partial_sums, at, sum(terms[1:], terms[0]) + loops.load(partial_sums, at))

        runs, rest = tensors.divide(loops.bind(count, "count"), RUN)
        with loops.serial(runs, "run") as run:
            loops.each_lane(channels, width, partial(add, first + run * RUN, RUN))
        with loops.serial(rest, "pixel") as pixel:
            loops.each_lane(channels, width, partial(add, first + runs * RUN + pixel, 1))

    with kernel.parallel_loop([batch], batch * BANDS * channels) as (n,):

        def finish(channel: Expr) -> None:
            mean, square = (
                loops.bind(
                    sum(
                        (loops.load(partial_sums, slot(n, band, power, channel)) for band in range(BANDS)),
                        zero,
                    )
                    / tensors.size(pixels).astype("float64")
                )
                for power in range(2)
            )
            _store_table(kernel, n, channel, value(n, channel, 0), mean, square - mean * mean)

        loops.each_lane(channels, width, finish)


def _emit_planes(across_batch: bool, kernel: Kernel) -> None:
    """The separate kernel for NCHW. A task is a channel, and lanes are its pixels."""
    x, lanes = kernel.source(0), kernel.machine.lanes
    (batch, channels), sizes = x.shape[:2], x.shape[2:]
    batch, images = (1, batch) if across_batch else (batch, 1)
    with kernel.parallel_loop([batch, channels], dims.volume(x.shape)) as (n, channel):
        first = loops.bind(kernel.read(x, (n, channel, *(0,) * len(sizes))))
        totals = [loops.allocate(lanes, "totals", "float64") for _ in range(2)]
        for own in totals:
            with loops.lanes(lanes) as lane:
                loops.store(own, lane, tensors.constant(0, "float64"))
        with loops.serial(images, "image") as image:

            def add(start: Expr, count: int) -> None:
                with loops.lanes(count) as lane:
                    value = kernel.read(x, (n + image, channel, *tensors.unravel(start + lane, sizes)))
                    shifted = loops.bind((value - first).astype("float64"))
                    for own, term in zip(totals, (shifted, shifted * shifted), strict=True):
                        loops.store(own, lane, term + loops.load(own, lane))

            loops.Span.whole(dims.volume(sizes)).in_vectors(lanes, add)
        pixels = tensors.size(images * dims.volume(sizes)).astype("float64")
        mean, square = (loops.bind(folded(own, lanes, lanes, operator.add) / pixels) for own in totals)
        _store_table(kernel, n, channel, first, mean, square - mean * mean)


def _store_table(kernel: Kernel, n: Expr, channel: Expr, first: Expr, offset: Expr, variance: Expr) -> None:
    """Store the coefficients of one channel, whose mean is `first + offset`. The table is the last result."""
    gamma, beta, epsilon = (kernel.tensors[source] for source in kernel.definition.stages[-1].sources[1:])
    rows = InstanceStatistics.rows(
        first,
        loops.bind(offset.astype("float32")),
        loops.bind(tensors.at_least(variance, 0).astype("float32")),
        kernel.read(gamma, (channel,)),
        kernel.read(beta, (channel,)),
        kernel.read(epsilon, ()),
    )
    table = kernel.outputs[-1]
    for row, coefficient in enumerate(rows):
        table.store((row, n, channel, *(0,) * (len(table.storage.shape) - 3)), coefficient)


def fused_into(
    convolution_rule: Rule,
    definition: Definition,
    machine: Machine,
    knobs: Knobs,
) -> Schedule:
    """The schedule for two results: a convolution's, by `convolution_rule`, and the statistics of that."""
    anchor, last = definition.anchor, definition.stages[-1]
    positions = last.sources[0], len(definition.inputs) + len(definition.stages) - 1
    if not isinstance(last.op, InstanceStatistics) or definition.results != positions:
        raise Declined("it has several results, and they are not a tensor and its statistics")
    if anchor is None or not isinstance(anchor.op, Conv | ConvTranspose):
        raise Declined("its statistics are not of a convolution, whose vectors are known to hold channels")
    if any(map(definition.stage_at, last.sources[1:])):
        raise Declined("it computes the norm's gamma, beta or epsilon too")
    schedule = convolution_rule(definition, machine, knobs)
    return dataclasses.replace(
        schedule,
        description=f"{schedule.description}, with statistics",
        emit=partial(_emit_fused, schedule.emit, last.op.across_batch),
    )


def _emit_fused(emit_convolution: Callable[[Kernel], None], across_batch: bool, kernel: Kernel) -> None:
    """The convolution with sums over what it stores, and then a parallel loop that adds up the bands."""
    y, threads, width = kernel.output, kernel.machine.threads, kernel.machine.lanes
    batch, channels, sizes = y.storage.shape[0], dims.typical(y.storage.shape[1]), y.storage.shape[2:]
    batch, pooled = (1, (batch, *sizes)) if across_batch else (batch, (1, *sizes))
    pixels = dims.volume(pooled)
    bands = threads * max(dims.ceil_div(BANDS, threads), BANDS_PER_THREAD)
    partial_sums = kernel.shared(bands * batch * 2 * channels, "partial_sums", "float64")

    def sums_of(band: Expr, n: Expr) -> _Sums:
        return _Sums(partial_sums, (band * tensors.size(batch) + n) * (2 * channels), channels)

    def start(band: Expr) -> None:
        with loops.serial(batch, "n") as n:
            loops.each_lane(channels, width, sums_of(band, n).clear)

    def add(band: Expr, index: Index, value: Expr) -> None:
        sums_of(band, 0 if across_batch else index[0]).add_value(index[1], value.astype("float64"))

    with kernel.reducing_output(OutputReduction(bands, start, add)):
        emit_convolution(kernel)

    def finish(n: Expr, first_channel: Expr, count: int) -> None:
        """Combine the bands for one vector of channels."""
        sums = _Sums(loops.allocate(2 * width, "sums", "float64"), 0, width)

        def value(lane: Expr, pixel: Expr) -> Expr:
            image, *at = tensors.unravel(tensors.size(pixel), pooled)
            return y.load((n + image, first_channel + lane, *at))

        def store(is_shifted: bool) -> None:
            with loops.lanes(count) as lane:
                first, (mean, variance) = value(lane, 0), sums.moments(lane, pixels)
                offset = mean if is_shifted else mean - first.astype("float64")
                _store_table(kernel, n, first_channel + lane, first, offset, variance)

        def read_again() -> None:
            loops.each_lane(count, width, sums.clear)
            with loops.serial(pixels, "pixel") as pixel, loops.lanes(count) as lane:
                sums.add_value(lane, value(lane, pixel).astype("float64") - value(lane, 0).astype("float64"))
            store(is_shifted=True)

        loops.each_lane(count, width, sums.clear)
        with loops.serial(bands, "band") as band, loops.lanes(count) as lane:
            sums.add(lane, *sums_of(band, n).load(first_channel + lane))
        cancelled = loops.allocate(1, "cancelled", "int32")
        loops.store(cancelled, 0, tensors.constant(0, "int32"))
        with loops.serial(count, "channel") as channel:
            mean, variance = sums.moments(channel, pixels)
            loops.branch(
                variance * MOST_CANCELLED < mean * mean,
                lambda: loops.store(cancelled, 0, tensors.constant(1, "int32")),
            )
        loops.branch(loops.load(cancelled, 0) > 0, read_again, partial(store, is_shifted=False))

    whole, rest = divmod(channels, width)
    with kernel.parallel_loop([batch, whole + bool(rest)], dims.volume(y.storage.shape)) as (n, vector):
        loops.branch(
            vector < whole if whole and rest else not rest,
            lambda: finish(n, vector * width, width),
            lambda: finish(n, vector * width, rest),
        )
    kernel.operands[kernel.results[1]] = kernel.outputs[1]


@dataclasses.dataclass(frozen=True)
class _Sums:
    """Float64 accumulators from `start`: each channel's sum, and then each channel's sum of squares."""

    buffer: loops.Buffer
    start: Expr
    channels: int

    def _slots(self, channel: Expr) -> tuple[Expr, Expr]:
        return self.start + channel, self.start + self.channels + channel

    def load(self, channel: Expr) -> list[Expr]:
        return [loops.load(self.buffer, at) for at in self._slots(channel)]

    def clear(self, channel: Expr) -> None:
        for at in self._slots(channel):
            loops.store(self.buffer, at, tensors.constant(0, "float64"))

    def add(self, channel: Expr, *terms: Expr) -> None:
        for at, term in zip(self._slots(channel), terms, strict=True):
            loops.store(self.buffer, at, term + loops.load(self.buffer, at))

    def add_value(self, channel: Expr, value: Expr) -> None:
        value = loops.bind(value)
        self.add(channel, value, value * value)

    def moments(self, channel: Expr, count: Size) -> tuple[Expr, Expr]:
        """The mean and the variance of `count` values."""
        mean, square = (
            loops.bind(total / tensors.size(count).astype("float64")) for total in self.load(channel)
        )
        return mean, square - mean * mean
