"""Choosing which results to store whole. Each of the others is computed again by every stage that needs it.

The search starts from storing all results below some size, and then changes one choice at a time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilery.schedules.passes.limits.grids import Option
from tilery.schedules.passes.limits.stages import Stage, Stages
from tilery.schedules.passes.limits.tasks import Task, Tasks, live_bytes
from tilery.schedules.passes.tensor import Id

EFFORT = 1_500_000
"""The most tasks that a search visits, which takes a few seconds. Unlike a time limit, it is repeatable."""
NEW_STAGE_EFFORT = 40
"""The effort of a task in a stage that has not been seen, against 1 in one that has."""
STARTS = 3
"""The number of starting points from which the search for the fastest goes on."""
THRESHOLDS = 16
"""About how many size thresholds are tried for starting points."""
SHARING_COST = 1.15
"""How much slower a stage may be for having the same tiles as another."""
SHRINK = 0.85
"""The goal of each round of the search for the smallest, as a share of the least peak so far."""


class Outcome(NamedTuple):
    """A set of stored results, and the option that each stage takes.

    `rank` is the bytes by which its stages exceed the room, and then its time. Lower is better.
    """

    rank: tuple[int, float]
    peak: int
    stored: frozenset[Id]
    stages: list[tuple[Stage, Option]]


class Search:
    """A hill climb over the set of stored results."""

    def __init__(self, tasks: Tasks, stages: Stages) -> None:
        self._all, self._stages = tasks.all, stages
        self._numbers = {task.result: number for number, task in enumerate(tasks.all)}
        self._known: dict[tuple[int, ...], Stage] = {}
        self._effort = 0
        needed = {task.result for task in tasks.all if not task.is_droppable}
        for task in tasks.all:
            if task.result in tasks.data_dependent or stages.is_opaque(task):
                needed.update((task.result, *task.reads))
        self._free = [task.result for task in tasks.all if task.result not in needed]
        self._needed = frozenset(needed)

    def starts_within(self, room: float) -> bool:
        """Whether some starting point, with its smallest tiles, fits."""
        return any(self._outcome(stored, 0).peak <= room for stored in self._starts())

    def fastest(self, room: int) -> Outcome:
        """The fastest that fits, or else the nearest to fitting."""
        self._effort = 0
        starts = sorted((self._outcome(stored, room) for stored in self._starts()), key=lambda o: o.rank)
        fitting = [start for start in starts if not start.rank[0]]
        # One that nearly fits may be much faster than one that does, once a few results are dropped.
        chosen = [*fitting[:1], *starts[len(fitting) :]][:STARTS]
        return _with_shared_tiles(min((self._improved(o, room) for o in chosen), key=lambda o: o.rank), room)

    def relaxed(self, small: Outcome, room: int) -> Outcome:
        """The fastest that fits, searching from `small`, which does."""
        return _with_shared_tiles(self._improved(self._outcome(small.stored, room), room), room)

    def smallest(self) -> Outcome:
        """The outcome with the least peak that is found."""
        self._effort = 0
        # Within a residual block, small results would all wait for its end.
        kept = self._needed.union(_cut_points(self._all))
        starts = [*self._starts(), *(stored & kept for stored in self._starts())]
        best = min((self._outcome(stored, 0) for stored in starts), key=lambda o: (o.peak, o.rank[1]))
        while True:
            room = int(best.peak * SHRINK)
            found = self._improved(self._outcome(best.stored, room), room)
            if found.peak >= best.peak:
                return self.relaxed(best, best.peak)
            best = found

    def _starts(self) -> Iterator[frozenset[Id]]:
        """The starting points: for each of some sizes, all results up to that size are stored."""
        sizes = {id: self._all[self._numbers[id]].nbytes for id in self._free}
        bounds = sorted(set(sizes.values()), reverse=True)
        for bound in dict.fromkeys([*bounds[:: len(bounds) // THRESHOLDS + 1], *bounds[-1:], -1]):
            yield self._needed.union(id for id, size in sizes.items() if size <= bound)

    def _improved(self, best: Outcome, room: int) -> Outcome:
        """`best` after storing or dropping one result at a time, for as long as that improves its rank."""
        is_better = True
        while is_better:
            is_better = False
            for id in self._free:
                if self._effort > EFFORT:
                    return best
                if (found := self._outcome(best.stored ^ {id}, room)).rank < best.rank:
                    best, is_better = found, True
        return best

    def _outcome(self, stored: frozenset[Id], room: int) -> Outcome:
        stages = [self._stage(n, stored) for n, task in enumerate(self._all) if task.result in stored]
        chosen, peak, excess, cost = [], 0, 0, 0.0
        for stage, held in zip(stages, live_bytes([stage.whole for stage in stages]), strict=True):
            option = next((o for o in stage.options if held + o.nbytes <= room), stage.options[-1])
            chosen.append((stage, option))
            peak, cost = max(peak, held + option.nbytes), cost + option.cost
            excess += max(held + option.nbytes - room, 0)
        return Outcome((excess, cost), peak, stored, chosen)

    def _stage(self, number: int, stored: frozenset[Id]) -> Stage:
        """The stage of the task `number`: itself, and the tasks of all dropped results that it needs."""
        found, seen = [number], {number}
        for reader in found:
            for id in self._all[reader].reads:
                if id not in stored and id in self._numbers and self._numbers[id] not in seen:
                    seen.add(self._numbers[id])
                    found.append(self._numbers[id])
        key = tuple(sorted(found))
        self._effort += len(key)
        if key not in self._known:
            self._effort += NEW_STAGE_EFFORT * (len(key) + 2)
            self._known[key] = self._stages.stage([self._all[n] for n in key])
        return self._known[key]


def _cut_points(tasks: Sequence[Task]) -> list[Id]:
    """The results after which no earlier one is read, such as the ends of residual blocks."""
    last_read = {id: number for number, task in enumerate(tasks) for id in task.reads}
    waists, reach = [], 0
    for number, task in enumerate(tasks):
        waists += [task.result] * (reach <= number)
        reach = max(reach, last_read.get(task.result, 0))
    return waists


def _with_shared_tiles(outcome: Outcome, room: int) -> Outcome:
    """The outcome with one tile shape for stages that run the same layers, which then share kernels."""
    stages, shapes = list(outcome.stages), list[Option]()
    held = live_bytes([stage.whole for stage, _ in stages])
    for number in sorted(range(len(stages)), key=lambda n: -stages[n][1].cost):
        stage, own = stages[number]
        if own.tiler:
            alike = filter(None, map(own.tiler.like, shapes if len(stage.tasks) > 1 else ()))
            fitting = (
                o for o in alike if held[number] + o.nbytes <= room and o.cost <= SHARING_COST * own.cost
            )
            if shared := min(fitting, key=lambda option: option.cost, default=None):
                stages[number] = stage, shared
            else:
                shapes.append(own)
    peak = max(nbytes + option.nbytes for nbytes, (_, option) in zip(held, stages, strict=True))
    return Outcome((outcome.rank[0], sum(option.cost for _, option in stages)), peak, outcome.stored, stages)
