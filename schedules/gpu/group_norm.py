"""A group norm with its statistics and the pointwise ops after it, in two dispatches or in one.

A norm has too few groups to fill a GPU. So the values of each are divided into *bands*, and a threadgroup
takes one band of a few groups, with a team of threads for each. The first dispatch finds the bands' moments.
In the second a team merges those of its group, and normalizes its band.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.filters.norms.group import GroupNorm, PooledStatistics
from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.combining import Team
from tilery.schedules.gpu.kernel import THREADS, Kernel, quad_width
from tilery.schedules.gpu.limits import as_gpu
from tilery.schedules.machine import Machine
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor

LINE_FLOATS = 16
"""The floats in a cache line. A threadgroup takes enough groups to read so many channels of a pixel."""
LOADS, MOST_BANDS = 16, 256
"""The loads that a thread makes, unless the GPU would then not be full, and the most bands."""


def join(graph: Graph, statistics: Sequence[Tensor], readers: Sequence[Tensor]) -> bool:
    """Whether one region is a group norm's statistics, and the next applies them with only pointwise ops."""
    if [type(tensor.op) for tensor in statistics] != [InstanceStatistics, PooledStatistics]:
        return False
    x, norm = graph[statistics[0].sources[0]], graph.readers[statistics[1].id][0]
    result = graph.storage[readers[-1].id]
    return (
        isinstance(norm.op, GroupNorm)
        and norm.sources[0] == x.id
        and all(t.is_pointwise and t.shape == x.shape for t in readers)
        and result.long_axes == graph.storage[x.id].long_axes
        and 0 not in x.shape
    )


@dataclass(frozen=True)
class _Plan:
    """The shape of the work. The norm has `groups` of `members` channels each.

    A threadgroup takes `span` groups, and a load takes `width` channels.
    """

    groups: int
    members: int
    span: int
    width: int
    is_channels_last: bool
    threads: int
    bands: int


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    pooled, gpu = definition.anchor, as_gpu(machine)
    is_applied = any(isinstance(stage.op, GroupNorm) for stage in definition.stages)
    if pooled is None or not isinstance(pooled.op, PooledStatistics) or not is_applied:
        raise Declined("it is no group norm with its statistics")
    shape, groups = definition.output.shape, pooled.op.groups
    members, is_channels_last = dims.typical(shape[1]) // groups, 1 in definition.output.long_axes[-1:]
    span, width = 1, quad_width((members,)) if is_channels_last else 1
    while is_channels_last and span * members < LINE_FLOATS and groups % (2 * span) == 0:
        span *= 2
    spans = dims.typical(shape[0]) * groups // span
    loads = span * members * dims.typical_volume(shape[2:]) // width
    threads = gpu.threads_for(spans * loads // LOADS, THREADS)
    wanted = max(dims.ceil_div(gpu.busy_groups, spans), loads // (threads * LOADS))
    bands = knobs.pick("bands", min(wanted, dims.ceil_div(loads, threads), MOST_BANDS), (1, 16, 64, 256))
    plan = _Plan(groups, members, span, width, is_channels_last, threads, bands)
    return Schedule(f"group norm, {bands} bands", partial(_emit, plan))


def _emit(plan: _Plan, kernel: Kernel) -> None:
    images = kernel.definition.output.shape[0]
    grid = (images, plan.bands, plan.groups // plan.span)
    if plan.bands == 1:
        with kernel.launch(dims.volume(grid), plan.threads) as (group, thread):
            band = _Band(kernel, plan, tensors.unravel(group, grid), thread)
            band.normalize(*band.moments()[1:])
        return
    slots = images * plan.groups * plan.bands
    moments = [kernel.shared(slots, name) for name in ("counts", "means", "squares")]
    with kernel.launch(dims.volume(grid), plan.threads) as (group, thread):
        band = _Band(kernel, plan, tensors.unravel(group, grid), thread)
        found = band.moments()
        with loops.only_if(band.team.member == 0):
            for buffer, value in zip(moments, found, strict=True):
                loops.store(buffer, band.slot(band.number), value)
    with kernel.launch(dims.volume(grid), plan.threads) as (group, thread):
        band = _Band(kernel, plan, tensors.unravel(group, grid), thread)
        band.normalize(*band.merged(*moments))


class _Band:
    """One team's work. Means are those of the values less the group's first, so that nothing cancels."""

    def __init__(self, kernel: Kernel, plan: _Plan, place: Index, thread: Expr) -> None:
        self.kernel, self.plan, self.shape = kernel, plan, kernel.definition.output.shape
        self.team = Team(kernel.machine, thread, plan.threads, plan.threads // plan.span, interleaved=True)
        self.image, self.number, first = (loops.bind(at, "at") for at in place)
        self.group = loops.bind(first * plan.span + self.team.number, "own")
        self.x = kernel.tensors[kernel.definition.stages[0].sources[0]]
        corner = (tensors.size(0) for _ in self.shape[2:])
        self.origin = loops.bind(kernel.read(self.x, (self.image, self.group * plan.members, *corner)))
        self.values = tensors.real(plan.members * dims.volume(self.shape[2:]))

    def slot(self, band: Expr) -> Expr:
        return (self.image * self.plan.groups + self.group) * self.plan.bands + band

    def _each_value(self, visit: Callable[[Index], None]) -> None:
        plan, team, pixels = self.plan, self.team, self.shape[2:]
        quads = plan.members // plan.width
        box = (*pixels, quads) if plan.is_channels_last else (quads, *pixels)
        with loops.serial(dims.ceil_div(dims.volume(box), plan.bands * team.size), "turn") as turn:
            position = loops.bind((turn * plan.bands + self.number) * team.size + team.member, "position")
            with loops.only_if(position < tensors.size(dims.volume(box))):
                at = [loops.bind(at, "at") for at in tensors.unravel(position, box)]
                quad = at.pop(-1 if plan.is_channels_last else 0)
                with loops.lanes(plan.width) as lane:
                    visit((self.image, (self.group * quads + quad) * plan.width + lane, *at))

    def _sum(self, each: Callable[[Callable[..., None]], None], term: Callable[..., Expr]) -> Expr:
        total = loops.Variable(tensors.constant(0))
        each(lambda at: total.set(total.now + term(at)))
        return self.team.combined(total.now, operator.add)

    def moments(self) -> tuple[Expr, Expr, Expr]:
        """The count of the band's values, their mean, and the sum of their squared distances from that."""

        def shifted(index: Index) -> Expr:
            return self.kernel.read(self.x, index) - self.origin

        count = self._sum(self._each_value, lambda _: tensors.constant(1))
        mean = loops.bind(self._sum(self._each_value, shifted) / tirx.Max(count, tensors.constant(1)))
        return count, mean, self._sum(self._each_value, lambda index: _square(shifted(index) - mean))

    def merged(self, counts: loops.Buffer, means: loops.Buffer, squares: loops.Buffer) -> tuple[Expr, Expr]:
        """The whole group's mean and sum of squared distances, from the moments of all its bands."""

        def each_band(visit: Callable[[Expr], None]) -> None:
            with loops.serial(dims.ceil_div(self.plan.bands, self.team.size), "turn") as turn:
                band = loops.bind(turn * self.team.size + self.team.member, "band")
                loops.branch(band < self.plan.bands, lambda: visit(self.slot(band)))

        def spread(at: Expr) -> Expr:
            return loops.load(squares, at) + loops.load(counts, at) * _square(loops.load(means, at) - mean)

        total = self._sum(each_band, lambda at: loops.load(counts, at) * loops.load(means, at))
        mean = loops.bind(total / self.values)
        return mean, self._sum(each_band, spread)

    def normalize(self, mean: Expr, squares: Expr) -> None:
        kernel = self.kernel
        inv_std = 1 / tirx.sqrt(squares / self.values + kernel.read(kernel.source(1), ()))
        rows = loops.bind(self.origin + mean), loops.bind(inv_std)
        table = kernel.tensors[kernel.definition.heavy[-1]]
        kernel.read_as(table.te.op, lambda index: tensors.select(index[0] == 0, *rows))
        self._each_value(
            lambda index: kernel.store_result(index, kernel.evaluator().element(kernel.result, index))
        )


def _square(value: Expr) -> Expr:
    value = loops.bind(value)
    return value * value
