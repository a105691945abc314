"""Instance and batch norm's statistics, in one pass over a channels-last image.

Values are measured from the image's first pixel and summed in float64, so neither a large mean nor
a large image loses precision. The bands are fixed, so the result does not depend on the threads.
"""

from functools import partial

from tvm import tirx

from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

BANDS = 16
RUN = 8
"""Pixels summed in registers before the totals in memory are touched."""
LEAST_FUSED_PIXELS = 1024
"""With fewer pixels to a mean, the partial sums would add several percent to a convolution's memory."""


def claims(producer: Op, shape: Shape, statistics: Op) -> bool:
    """Whether the kernel of the heavy op `producer` should compute `statistics` of its result too."""
    if not isinstance(statistics, InstanceStatistics) or not isinstance(producer, Conv | ConvTranspose):
        return False
    if len(shape) != 4 or not isinstance(shape[1], int) or 0 in shape:
        return False
    if isinstance(producer, ConvTranspose) and 1 < producer.groups == shape[1]:
        return False  # only the generic rule takes it
    pixels = dims.volume(shape[2:]) * (shape[0] if statistics.across_batch else 1)
    return not dims.below(pixels, LEAST_FUSED_PIXELS)


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, InstanceStatistics):
        raise Declined("it is not the statistics of a norm")
    x = definition.inputs[anchor.sources[0]]
    if not isinstance(x.shape[1], int) or 0 in x.shape or not x.is_contiguous_along(1):
        raise Declined("its channels do not lie side by side")
    return Schedule(f"statistics, {BANDS} bands", partial(_emit, x.shape[1], anchor.op.across_batch))


def _emit(channels: int, across_batch: bool, kernel: Kernel) -> None:
    x, gamma, beta, epsilon = map(kernel.source, range(4))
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
            moved = [
                loops.bind((value(n, channel, start + i) - origin).astype("float64")) for i in range(run)
            ]
            for power, terms in enumerate((moved, [d * d for d in moved])):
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
            variance = tensors.at_least(square - mean * mean, 0)
            rows = InstanceStatistics.rows(
                value(n, channel, 0),
                loops.bind(mean.astype("float32")),
                loops.bind(variance.astype("float32")),
                kernel.read(gamma, (channel,)),
                kernel.read(beta, (channel,)),
                kernel.read(epsilon, ()),
            )
            for row, coefficient in enumerate(rows):
                kernel.output.store((row, n, channel, *(0,) * len(sizes)), coefficient)

        loops.each_lane(channels, width, finish)
