"""Which stages run together tile by tile, and how large a tile is.

From the output backwards, a stage joins the group of its readers if the memory traffic that this saves
outweighs computing the tiles' overlap twice.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tilery.dsl import formats
from tilery.dsl.symbolic import dims
from tilery.schedules.cpu.pipeline.envelopes import Envelope, Reach, reach_of_loads
from tilery.schedules.cpu.pipeline.nests import Nest
from tilery.schedules.cpu.pipeline.stages import Stage, likely
from tilery.schedules.cpu.pipeline.terms import Term
from tilery.schedules.machine import FLOAT_BYTES

MOST_MEMBERS = 24
"""The most stages in a group."""
BYTE_CYCLES, RUN_CYCLES, ROW_CYCLES, TASK_CYCLES = 0.15, 100.0, 8.0, 300.0
"""Cycles: for a byte from beyond the cache, to start on a run of them, for a row's loop, and for a task."""
LEAST_GAIN = 0.995
"""A tile keeps growing while each doubling brings the cost below this share of what it was."""
SMALL_TASK = 10_000
"""The cycles of the shortest task that is worth making for the threads' sake."""

TileSizes = Mapping[Term, int]
MOST_OVERFLOW = 4
"""A group is ruled out if its scratch is more than this many times a tile's share of the cache."""


@dataclass(frozen=True)
class TileLimits:
    """The bounds on a tile's size."""

    cache_bytes: int
    """The most bytes that a tile may touch."""
    tasks: int
    """The fewest tiles with which threads share the work evenly."""


@dataclass(frozen=True)
class Group:
    """Stages that one parallel loop computes.

    Attributes:
        nests: In the order in which they run. The last is the root, which is stored whole. Each other one
            is kept in a thread's scratch, just as far as the root's tile needs it.
        tile: Its size along each of the root's axes.
    """

    nests: tuple[Nest, ...]
    tile: TileSizes = field(default_factory=dict)
    cost: float = math.inf

    @property
    def root(self) -> Stage:
        return self.nests[-1].stage

    @cached_property
    def reaches(self) -> dict[Stage, dict[Term, Reach]]:
        """For each stage that it computes or reads, the part of each axis that one tile of the root needs."""
        found: dict[Stage, dict[Term, Reach]] = {
            self.root: {axis: Envelope.following(axis) for axis in self.root.axes}
        }
        loads: dict[Stage, list[tuple[Term, dict[Term, Reach]]]] = {}

        def settle(stage: Stage) -> dict[Term, Reach]:
            if stage not in found:
                found[stage] = dict(zip(stage.axes, reach_of_loads(loads[stage]), strict=True))
            return found[stage]

        for nest in reversed(self.nests):
            own = settle(nest.stage)
            for load in nest.stage.loads:
                loads.setdefault(load.detail, []).append((load, own))
        for stage in loads:
            settle(stage)
        return found

    def box(self, stage: Stage, tile: TileSizes) -> dict[Term, int]:
        """The largest part of a stage that a tile needs, by axis. An open axis counts as its likely size."""
        return {
            axis: min(reach.count(tile), dims.typical(axis.extent, 2**30)) if reach else likely(axis.extent)
            for axis, reach in self.reaches[stage].items()
        }

    @property
    def is_bounded(self) -> bool:
        """Whether the scratch has a fixed size."""
        members = (self.reaches[nest.stage] for nest in self.nests[:-1])
        return all(reach or isinstance(axis.extent, int) for own in members for axis, reach in own.items())

    def tasks(self, tile: TileSizes) -> int:
        return math.prod(math.ceil(likely(axis.extent) / size) for axis, size in tile.items())

    def measured(self, tile: TileSizes) -> tuple[float, int]:
        """The cycles of one tile, and the bytes that it touches."""
        cycles, touched = TASK_CYCLES, 0
        inner = {nest.stage for nest in self.nests[:-1]}
        boxes = {stage: self.box(stage, tile) for stage in self.reaches}
        for stage, box in boxes.items():
            count, size = math.prod(box.values()), formats.array_dtype(stage.dtype).itemsize
            touched += count * size
            if stage not in inner:
                cycles += count * size * BYTE_CYCLES + count / _contiguous_length(stage, box) * RUN_CYCLES
        for nest in self.nests:
            box = dict(boxes[nest.stage])
            for axis, block in ((nest.axis, nest.lanes * nest.vectors), (nest.row_axis, nest.rows)):
                if axis in box and box[axis] < likely(axis.extent):
                    box[axis] = math.ceil(box[axis] / block) * block
            count = math.prod(box.values())
            cycles += count * nest.cost + count / (box.get(nest.axis, 1) if nest.axis else 1) * ROW_CYCLES
        return cycles, touched


def _contiguous_length(stage: Stage, box: Mapping[Term, int]) -> int:
    """How many elements of a box lie together in memory."""
    length = 1
    for axis in reversed(stage.order):
        length *= box[axis]
        if box[axis] < likely(axis.extent):
            break
    return max(length, 1)


def _least_tile(group: Group) -> dict[Term, int]:
    """The smallest tile in which each stage fills its register tile."""
    tile = dict.fromkeys(group.root.axes, 1)
    for nest in group.nests:
        for axis, block in ((nest.axis, nest.lanes * nest.vectors), (nest.row_axis, nest.rows)):
            reach = group.reaches[nest.stage].get(axis) if axis else None
            if reach and reach.axis:
                tile[reach.axis] = max(tile[reach.axis], math.ceil(block / reach.scale))
    return {axis: min(size, dims.typical(axis.extent, size)) for axis, size in tile.items()}


def _with_tile(group: Group, limits: TileLimits) -> Group:
    """The group with its tile and cost.

    The tile is doubled along the axis that gains most, while it fits the cache.
    """
    least = tile = _least_tile(group)

    def cost(tile: TileSizes) -> float:
        return group.measured(tile)[0] * group.tasks(tile)

    def fits(tile: TileSizes) -> bool:
        cycles, touched = group.measured(tile)
        return touched <= room and (group.tasks(tile) >= limits.tasks or cycles <= SMALL_TASK)

    def doubled(axis: Term) -> dict[Term, int]:
        if not isinstance(axis.extent, int):
            return tile | {axis: 2 * tile[axis]}
        even = math.ceil(axis.extent / math.ceil(axis.extent / (2 * tile[axis])) / least[axis]) * least[axis]
        return tile | {axis: min(even, axis.extent)}

    room = max(limits.cache_bytes, 2 * group.measured(tile)[1])
    while larger := [new for new in map(doubled, tile) if new != tile and fits(new)]:
        best = min(larger, key=cost)
        if cost(best) > LEAST_GAIN * cost(tile):
            break
        tile = best
    members = sum(math.prod(group.box(nest.stage, tile).values()) for nest in group.nests[:-1])
    is_spilled = members * FLOAT_BYTES > MOST_OVERFLOW * limits.cache_bytes
    return replace(group, tile=tile, cost=math.inf if is_spilled else cost(tile))


def group_stages(nests: list[Nest], limits: TileLimits, fuses: bool) -> list[Group]:
    """The stages as groups, in the order in which they run. Unless it `fuses`, each is a group of its own."""
    groups: list[Group] = []
    for nest in reversed(nests):
        alone = _with_tile(Group((nest,)), limits)
        reading = [n for n, group in enumerate(groups) if nest.stage in group.reaches]
        if fuses and len(reading) == 1 and len((group := groups[reading[0]]).nests) < MOST_MEMBERS:
            joined = Group((nest, *group.nests))
            if joined.is_bounded and (joined := _with_tile(joined, limits)).cost <= group.cost + alone.cost:
                groups[reading[0]] = joined
                continue
        if reading or not groups:
            groups.append(alone)
    return groups[::-1]
