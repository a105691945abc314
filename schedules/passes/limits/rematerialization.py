"""Rematerialization: dropping results that are live across the peak, and recomputing them after it.

A result that nothing has read yet is only postponed, which costs no time.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.limits.tasks import Task, Tasks, bytes_in_use, cost_of
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.savings import Savings

MOST_ROUNDS = 4
"""The most rounds of a search. Each lowers one peak, and repeats no task more than once."""
EFFORT = 2_000_000
"""The most tasks that a search visits, which takes some seconds. Unlike a time limit, it is repeatable."""
AIMS = (0.5, 0.85)
"""The goals of a search for the least memory, as shares of its best peak.

Each is repeated while it is met.
"""
LEAST_SHARE = 1 / 64
"""Results that are smaller than this share of the largest are not worth a trial."""


class _Trial(NamedTuple):
    """An order of tasks, with its time and its peak.

    `excess` is what the search lowers: the sum of the squared bytes above the room, over the places of the
    original order. Of the `dropped` results, those that are needed again are `repeated`.
    """

    excess: float
    cost: int
    peak: int
    order: Sequence[Task]
    dropped: frozenset[Id] = frozenset()
    repeated: frozenset[Id] = frozenset()


def rematerialized(tasks: Tasks) -> Graph:
    """The graph in the cheapest order that is found to fit or, with no room at all, in the smallest."""
    graph, search = tasks.graph, _Search(tasks)
    order, peak = tasks.all, max(bytes_in_use(tasks.all))
    best = _Trial(0, cost_of(order), peak, order)
    if tasks.room > 0:
        best = search.within(tasks.room)
    for share in () if tasks.room > 0 else AIMS:
        while (found := search.within(room := int(share * best.peak))).peak < best.peak:
            best = found
            if found.peak > room:
                break
    runs = Counter(task.region.results[0] for task in best.order)
    moved = (task.region.results[0] for task in best.order if task.result != task.region.results[0])
    savings = Savings(
        recomputed=tuple(dict.fromkeys(graph[id].handle for id, count in runs.items() if count > 1)),
        postponed=tuple(graph[id].handle for id in moved if runs[id] == 1),
        slowdown=best.cost / cost_of(order),
        peak_bytes=best.peak + tasks.held,
    )
    return replace(tasks.graph_of(_regions(graph, best.order, search.maker)), savings=savings)


class _Search:
    """A local search over which results to drop."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks, self.maker, self._effort = tasks, Maker(tasks.graph), 0

    def within(self, room: int) -> _Trial:
        order = self._tasks.all
        best = _Trial(0, cost_of(order), max(bytes_in_use(order)), order)
        for _ in range(MOST_ROUNDS):
            if best.peak <= room or (found := self._round(best.order, room)).peak >= best.peak:
                break
            best = found
        return best

    def _round(self, order: Sequence[Task], room: int) -> _Trial:
        """The best trial for the peak of `order`.

        Results are dropped greedily, by time added for each byte saved.
        """
        split = _SplitOrder(order, self._tasks.graph, self.maker)

        def tried(dropped: frozenset[Id]) -> _Trial:
            self._effort += len(order)
            return split.trial(dropped, room)

        def price(trial: _Trial) -> float:
            saved = best.excess - trial.excess
            return (trial.cost - best.cost) / saved if saved > 0 else float("inf")

        best, is_better = tried(split.unneeded), True
        while is_better and self._effort < EFFORT:
            before = best
            # To keep a result that nothing computes again would change nothing.
            idle = best.dropped - best.repeated
            choices = [choice for choice in split.choices if best.excess and not choice <= idle]
            trials = ((choice, tried(best.dropped ^ choice)) for choice in choices if self._effort < EFFORT)
            prices = {choice: price(trial) for choice, trial in trials if trial.excess < best.excess}
            # The cheapest bytes go first. One that has become much dearer meanwhile waits for the next pass.
            for choice in sorted(prices, key=prices.__getitem__):
                if best.excess and price(trial := tried(best.dropped ^ choice)) <= 2 * abs(prices[choice]):
                    best = trial
            for choice in split.choices if best is before or not best.excess else ():
                if choice <= best.repeated and self._effort < EFFORT:
                    trial = tried(best.dropped - choice)
                    best = trial if trial.excess <= best.excess and trial.cost < best.cost else best
            is_better = best is not before and bool(best.excess)
        return best


class _SplitOrder:
    """An order of tasks, cut at its peak.

    Attributes:
        unneeded: The results before the peak that nothing reads after it. To keep one makes it a checkpoint.
        choices: The sets of results that are dropped or kept together.
    """

    def __init__(self, order: Sequence[Task], graph: Graph, maker: Maker) -> None:
        load = bytes_in_use(order)
        self._order, self._peak = order, load.index(max(load))
        self._own = {
            task.result: task
            for task in order[: self._peak]
            if task.is_droppable and not task.is_second_result
        }
        for id in order[self._peak].reads:
            self._own.pop(id, None)
        self._repeat_ids = {id: maker.new_id() for id in self._own}
        written = {task.result: number for number, task in enumerate(order)}
        self._overwritten = {old: written[new] for old, new in graph.updates.items()}
        later = {id for task in order[self._peak :] for id in task.reads}
        self.unneeded = frozenset(self._own.keys() - later)
        # A concatenation's bytes are free only once its parts are too.
        concats = (
            later & self._own.keys() & {id, *task.reads} for id, task in self._own.items() if task.is_concat
        )
        least = max((task.nbytes for task in self._own.values()), default=0) * LEAST_SHARE
        alone = ({id} for id, task in self._own.items() if task.nbytes >= least)
        self.choices = list(dict.fromkeys(map(frozenset, [*alone, *filter(None, concats)])))

    def trial(self, dropped: frozenset[Id], room: int) -> _Trial:
        """The order in which each of `dropped` is computed again just before its first use after the peak."""
        order, places = list(self._order[: self._peak]), list(range(self._peak))
        renamed: dict[Id, Id] = {}

        def is_missing(id: Id, place: int) -> bool:
            """Training overwrites a parameter in place, and what was made from it must then be kept."""
            if id not in dropped or id in renamed:
                return False
            return all(self._overwritten.get(read, place) >= place for read in self._own[id].reads)

        for place, wanted in enumerate(self._order[self._peak :], self._peak):
            stack = [wanted]
            while stack:
                task = stack[-1]
                if (id := next((id for id in task.reads if is_missing(id, place)), None)) is not None:
                    stack.append(self._own[id])
                    continue
                stack.pop()
                if stack or not renamed.keys().isdisjoint(task.reads):
                    result = (
                        renamed.setdefault(task.result, self._repeat_ids[task.result])
                        if stack
                        else task.result
                    )
                    task = task.with_tensors(result, tuple(renamed.get(id, id) for id in task.reads))
                order.append(task)
                places.append(place)
        read: set[Id] = set()
        kept = []
        for task, place in zip(reversed(order), reversed(places), strict=True):
            if task.result in read or task.result not in renamed:
                read.update(task.reads)
                kept.append((task, place))
        order = [task for task, _ in reversed(kept)]
        load, above = bytes_in_use(order), dict[int, int]()
        for nbytes, (_, place) in zip(load, reversed(kept), strict=True):
            if nbytes > room:
                above[place] = max(above.get(place, 0), nbytes - room)
        excess = sum(float(nbytes) ** 2 for nbytes in above.values())
        return _Trial(excess, cost_of(order), max(load), order, dropped, frozenset(renamed))


def _regions(graph: Graph, order: Sequence[Task], maker: Maker) -> list[tuple[list[Tensor], bool]]:
    """The members of each task in `order`, with new ids for repeats, as `Tasks.graph_of` takes them.

    A repeat belongs to the phase of training that needs it.
    """
    made, phase = [], None
    firsts = {task.region: task for task in reversed(order)}
    for task in reversed(order):
        ids = dict(zip(graph.inputs_of(task.region), task.reads, strict=True))
        members = [graph[id] for id in task.region.members]
        if task.result == members[-1].id:
            phase = graph.facts[task.result].phase
            members = [replace(t, phase=graph.facts[t.id].phase) for t in members]
        else:
            ids |= {tensor.id: maker.new_id() for tensor in members} | {members[-1].id: task.result}
            members = [replace(t, id=ids[t.id], encoding=graph.facts[t.id].encoding) for t in members]
            if firsts[task.region] is not task:
                members = [replace(t, origin=t.handle, phase=phase) for t in members]
        members = [t.reading(ids) for t in members]
        made.append((members, task.is_second_result))
    return made[::-1]
