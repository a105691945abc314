"""Instance, batch and group norm's statistics, in two dispatches that both spread over the GPU.

The pixels are divided into interleaved *bands*. In the first dispatch a thread finds one band's mean, and its
squared distances from that mean. In the second a team merges the bands of a channel, or of a group of them.
Nothing cancels on the way, so float32 is enough.
"""

import operator
from collections.abc import Callable

from tvm import tirx

from tilery.dsl.filters.norms.group import GroupNorm, PooledStatistics
from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.definition import Definition, Stage
from tilery.schedules.gpu.combining import Team, power_of_two_within
from tilery.schedules.gpu.kernel import QUAD, THREADS, Kernel, quad_width
from tilery.schedules.gpu.limits import FEWEST_THREADS, as_gpu
from tilery.schedules.machine import Machine
from tilery.schedules.passes.chains import is_private
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor

BAND_PIXELS, SHORTEST_BAND, MOST_BANDS = 32, 8, 2048
"""The usual and the fewest pixels in a band, and the most bands.

The moments of the shortest band take a quarter as much memory as its pixels.
"""


def claim(graph: Graph, pooled: Tensor) -> list[Tensor]:
    """The statistics of each channel, if they serve only to be pooled into those of a group norm."""
    if not isinstance(pooled.op, PooledStatistics):
        return []
    table = graph[pooled.sources[0]]
    is_fixed = isinstance(table.shape[2], int) and 0 not in table.shape
    return [table] if type(table.op) is InstanceStatistics and is_fixed and is_private(graph, table) else []


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    first, *others = [definition.stage_at(position) for position in definition.heavy] or [None]
    if first is None or not isinstance(first.op, InstanceStatistics):
        raise Declined("it is not the statistics of a norm")
    is_pooled = all(stage and isinstance(stage.op, PooledStatistics) for stage in others)
    shape = definition.shape_at(first.sources[0])
    is_applied = any(isinstance(stage.op, GroupNorm) for stage in definition.stages)
    if 0 in shape or not is_pooled or len(definition.results) > 1 or is_applied:
        raise Declined("it is empty, or computes more than statistics")
    is_channels_last = 1 in definition.input_behind(first.sources[0]).long_axes[-1:]
    pixels = dims.typical_volume((shape[0] if first.op.across_batch else 1, *shape[2:]))
    lines, busy = max(dims.typical_volume(first.shape[1:3]), 1), as_gpu(machine).busy_groups * FEWEST_THREADS
    most = max(min(pixels // SHORTEST_BAND, MOST_BANDS), 1)
    width = quad_width(shape[1:2]) if is_channels_last and not busy <= lines * most < busy * QUAD else 1
    wanted = max(pixels // BAND_PIXELS, dims.ceil_div(busy * width, lines))
    bands = knobs.pick("bands", min(wanted, most), (16, 64, 256))
    return Schedule(
        f"statistics, {bands} bands",
        lambda kernel: _Statistics(kernel, first, bands).emit(width, is_channels_last),
    )


class _Statistics:
    def __init__(self, kernel: Kernel, stage: Stage, bands: int) -> None:
        assert isinstance(stage.op, InstanceStatistics) and kernel.definition.anchor is not None
        self.kernel, self.bands, self.x = kernel, bands, kernel.tensors[stage.sources[0]]
        batch, self.channels, sizes = self.x.shape[0], self.x.shape[1], self.x.shape[2:]
        self.images: dims.Size = 1 if stage.op.across_batch else batch
        self.pooled: dims.Shape = (batch if stage.op.across_batch else 1, *sizes)
        self.pixels = tensors.size(dims.volume(self.pooled))
        last = kernel.definition.anchor.op
        self.is_grouped = isinstance(last, PooledStatistics)
        self.members = dims.typical(self.channels) // last.groups if isinstance(last, PooledStatistics) else 1
        count = self.images * self.channels * bands
        self.means, self.squares = kernel.shared(count, "means"), kernel.shared(count, "squares")

    def emit(self, width: int, is_channels_last: bool) -> None:
        order = slice(None, None, 1 if is_channels_last else -1)  # so that neighbours read neighbours
        inner: dims.Shape = (self.bands, self.channels // width)
        box = (self.images, *inner[order])

        def measure(position: Expr) -> None:
            image, *rest = (loops.bind(at, "at") for at in tensors.unravel(position, box))
            band, quad = rest[order]
            self._measure(image, band, quad, width)

        self.kernel.each(dims.volume(box), measure)
        self._merge()

    def _value(self, image: Expr, channel: Expr, pixel: Expr) -> Expr:
        other, *at = tensors.unravel(tensors.size(pixel), self.pooled)
        return self.kernel.read(self.x, (image + other, channel, *at))

    def _origin(self, image: Expr, channel: Expr) -> Expr:
        """The first value of the channel or of its group. It is subtracted from all the others."""
        first = tensors.divide(channel, self.members)[0] * self.members if self.members > 1 else channel
        return self._value(image, first, 0)

    def _length(self, band: Expr) -> Expr:
        """The pixels in a band. It is zero for a band beyond the pixels, which an open size may have."""
        return tensors.divide(self.pixels + (self.bands - 1) - band, self.bands)[0]

    def _slot(self, image: Expr, channel: Expr, band: Expr) -> Expr:
        return tensors.ravel((image, channel, band), (self.images, self.channels, self.bands))

    def _measure(self, image: Expr, band: Expr, quad: Expr, width: int) -> None:
        first, means, squares = (loops.allocate(width, name) for name in ("first", "mean", "square"))
        length = loops.bind(self._length(band), "length")

        def add_up(totals: loops.Buffer, term: Callable[[Expr, Expr], Expr]) -> None:
            with loops.serial(length, "turn") as turn, loops.lanes(width) as lane:
                value = self._value(image, quad * width + lane, turn * self.bands + band)
                shifted = loops.bind(value - loops.load(first, lane))
                loops.store(totals, lane, loops.load(totals, lane) + term(shifted, lane))

        def square(shifted: Expr, lane: Expr) -> Expr:
            centred = loops.bind(shifted - loops.load(means, lane))
            return centred * centred

        with loops.lanes(width) as lane:
            loops.store(first, lane, self._origin(image, quad * width + lane))
            loops.store(means, lane, tensors.constant(0))
            loops.store(squares, lane, tensors.constant(0))
        add_up(means, lambda shifted, _: shifted)
        with loops.lanes(width) as lane:
            loops.store(means, lane, loops.load(means, lane) / tirx.max(length, 1).astype("float32"))
        add_up(squares, square)
        with loops.lanes(width) as lane:
            slot = self._slot(image, quad * width + lane, band)
            loops.store(self.means, slot, loops.load(means, lane))
            loops.store(self.squares, slot, loops.load(squares, lane))

    def _merge(self) -> None:
        kernel, box = self.kernel, (self.images, self.channels // self.members)
        slots = self.members * self.bands
        size = min(power_of_two_within(slots), THREADS if self.is_grouped else FEWEST_THREADS)
        threads = max(size, FEWEST_THREADS)
        count, teams = dims.volume(box), threads // size
        with kernel.launch(dims.ceil_div(count, teams), threads) as (group, thread):
            team = Team(kernel.machine, thread, threads, size)
            number = loops.bind(group * teams + team.number, "number")
            exists = number < tensors.size(count)
            image, own = (loops.bind(at, "at") for at in tensors.unravel(number, box))
            values = (self.pixels * self.members).astype("float32")

            def average(term: Callable[[Expr, Expr], Expr]) -> Expr:
                total = loops.Variable(tensors.constant(0))
                with loops.serial(dims.ceil_div(slots, size), "turn") as turn:
                    slot = loops.bind(turn * size + team.member, "slot")
                    with loops.only_if(tirx.all(exists, slot < slots)):
                        length = self._length(tensors.divide(slot, self.bands)[1]).astype("float32")
                        total.set(total.now + term(number * slots + slot, length))
                return loops.bind(team.combined(total.now, operator.add) / values)

            def squares(slot: Expr, length: Expr) -> Expr:
                apart = loops.bind(loops.load(self.means, slot) - offset)
                return loops.load(self.squares, slot) + length * apart * apart

            offset = average(lambda slot, length: length * loops.load(self.means, slot))
            variance = average(squares)
            with loops.serial(dims.ceil_div(self.members, size), "turn") as turn:
                member = loops.bind(turn * size + team.member, "member")
                with loops.only_if(tirx.all(exists, member < self.members)):
                    self._write(image, own * self.members + member, offset, variance)

    def _write(self, image: Expr, channel: Expr, offset: Expr, variance: Expr) -> None:
        kernel, ones = self.kernel, (tensors.size(0),) * (len(self.x.shape) - 2)
        origin = self._origin(image, channel)
        if self.is_grouped:
            rows = [origin + offset, 1 / tirx.sqrt(variance + kernel.read(kernel.source(1), ()))]
        else:
            gamma, beta = (kernel.read(kernel.source(number), (channel,)) for number in (1, 2))
            epsilon = kernel.read(kernel.source(3), ())
            rows = InstanceStatistics.rows(origin, offset, variance, gamma, beta, epsilon)
        for row, value in enumerate(rows):
            kernel.finish_anchor((tensors.size(row), image, channel, *ones), value)
