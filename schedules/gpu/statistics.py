"""Instance and batch norm's statistics, in two dispatches that both spread over the GPU.

The pixels are dealt to bands. In the first dispatch a thread finds one band's mean, and its squared
distances from that mean. In the second a team merges a channel's bands. Nothing cancels on the way, so
float32 is enough.
"""

import operator
from collections.abc import Callable
from functools import partial

from tvm import tirx

from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.combining import Team
from tilery.schedules.gpu.kernel import Kernel, quad_width
from tilery.schedules.gpu.limits import FEWEST_THREADS, as_gpu
from tilery.schedules.machine import Machine

BAND_PIXELS, MOST_BANDS = 32, 2048
"""A band of that length has moments that take a sixteenth of its own memory."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, InstanceStatistics):
        raise Declined("it is not the statistics of a norm")
    shape = definition.shape_at(anchor.sources[0])
    if 0 in shape:
        raise Declined("it is empty")
    is_channels_last = 1 in definition.input_behind(anchor.sources[0]).long_axes[-1:]
    width = quad_width(shape[1:2]) if is_channels_last else 1
    pixels = dims.typical_volume((shape[0] if anchor.op.across_batch else 1, *shape[2:]))
    lines = max(dims.typical_volume(anchor.shape[1:3]) // width, 1)
    filling = dims.ceil_div(as_gpu(machine).busy_groups * FEWEST_THREADS, lines)
    wanted = min(max(pixels // BAND_PIXELS, filling), pixels // 8, MOST_BANDS)
    bands = knobs.pick("bands", max(wanted, 1), (16, 64, 256))
    return Schedule(
        f"statistics, {bands} bands",
        lambda kernel: _Statistics(kernel, anchor.op.across_batch, bands).emit(width, is_channels_last),
    )


class _Statistics:
    def __init__(self, kernel: Kernel, across_batch: bool, bands: int) -> None:
        self.kernel, self.bands, self.x = kernel, bands, kernel.source(0)
        batch, self.channels, *sizes = self.x.shape
        self.images, self.pooled = (1, (batch, *sizes)) if across_batch else (batch, (1, *sizes))
        self.pixels = tensors.size(dims.volume(self.pooled))
        count = self.images * self.channels * bands
        self.means, self.squares = kernel.shared(count, "means"), kernel.shared(count, "squares")

    def emit(self, width: int, is_channels_last: bool) -> None:
        order = slice(None, None, 1 if is_channels_last else -1)  # so that neighbours read neighbours
        box = (self.images, *(self.bands, self.channels // width)[order])

        def measure(position: Expr) -> None:
            image, *rest = (loops.bind(at, "at") for at in tensors.unravel(position, box))
            band, quad = rest[order]
            self._measure(image, band, quad, width)

        self.kernel.each(dims.volume(box), measure)
        self._merge()

    def _value(self, image: Expr, channel: Expr, pixel: Expr) -> Expr:
        other, *at = tensors.unravel(tensors.size(pixel), self.pooled)
        return self.kernel.read(self.x, (image + other, channel, *at))

    def _length(self, band: Expr) -> Expr:
        """Zero for a band beyond the pixels, which an open size may have."""
        return tensors.divide(self.pixels + (self.bands - 1) - band, self.bands)[0]

    def _slot(self, image: Expr, channel: Expr, band: Expr) -> Expr:
        return tensors.ravel((image, channel, band), (self.images, self.channels, self.bands))

    def _measure(self, image: Expr, band: Expr, quad: Expr, width: int) -> None:
        """Of the values less the channel's first, as in the op's definition."""
        first, means, squares = (loops.allocate(width, name) for name in ("first", "mean", "square"))
        length = loops.bind(self._length(band), "length")

        def add_up(totals: loops.Buffer, term: Callable[[Expr, Expr], Expr]) -> None:
            with loops.serial(length, "turn") as turn, loops.lanes(width) as lane:
                value = self._value(image, quad * width + lane, turn * self.bands + band)
                moved = loops.bind(value - loops.load(first, lane))
                loops.store(totals, lane, loops.load(totals, lane) + term(moved, lane))

        def square(moved: Expr, lane: Expr) -> Expr:
            centred = loops.bind(moved - loops.load(means, lane))
            return centred * centred

        with loops.lanes(width) as lane:
            loops.store(first, lane, self._value(image, quad * width + lane, 0))
            loops.store(means, lane, tensors.constant(0))
            loops.store(squares, lane, tensors.constant(0))
        add_up(means, lambda moved, _: moved)
        with loops.lanes(width) as lane:
            loops.store(means, lane, loops.load(means, lane) / tirx.max(length, 1).astype("float32"))
        add_up(squares, square)
        with loops.lanes(width) as lane:
            slot = self._slot(image, quad * width + lane, band)
            loops.store(self.means, slot, loops.load(means, lane))
            loops.store(self.squares, slot, loops.load(squares, lane))

    def _merge(self) -> None:
        kernel, box = self.kernel, (self.images, self.channels)
        size = min(1 << (self.bands.bit_length() - 1), FEWEST_THREADS)
        count, teams = dims.volume(box), FEWEST_THREADS // size
        with kernel.launch(dims.ceil_div(count, teams), FEWEST_THREADS) as (group, thread):
            team = Team(kernel.machine, thread, FEWEST_THREADS, size)
            number = loops.bind(group * teams + team.number, "number")
            exists = number < tensors.size(count)
            image, channel = (loops.bind(at, "at") for at in tensors.unravel(number, box))

            def average(term: Callable[[Expr, Expr], Expr]) -> Expr:
                total = loops.Variable(tensors.constant(0))
                with loops.serial(dims.ceil_div(self.bands, size), "turn") as turn:
                    band = loops.bind(turn * size + team.member, "band")
                    with loops.only_if(tirx.all(exists, band < self.bands)):
                        length = self._length(band).astype("float32")
                        total.set(total.now + term(self._slot(image, channel, band), length))
                return loops.bind(team.combined(total.now, operator.add) / self.pixels.astype("float32"))

            def squares(slot: Expr, length: Expr) -> Expr:
                apart = loops.bind(loops.load(self.means, slot) - offset)
                return loops.load(self.squares, slot) + length * apart * apart

            offset = average(lambda slot, length: length * loops.load(self.means, slot))
            variance = average(squares)
            loops.branch(
                tirx.all(exists, team.member == 0), partial(self._write, image, channel, offset, variance)
            )

    def _write(self, image: Expr, channel: Expr, offset: Expr, variance: Expr) -> None:
        kernel, ones = self.kernel, (tensors.size(0),) * (len(self.x.shape) - 2)
        gamma, beta = (kernel.read(kernel.source(number), (channel,)) for number in (1, 2))
        moments = self._value(image, channel, 0), offset, variance
        rows = InstanceStatistics.rows(*moments, gamma, beta, kernel.read(kernel.source(3), ()))
        for row, value in enumerate(rows):
            kernel.finish_anchor((tensors.size(row), image, channel, *ones), value)
