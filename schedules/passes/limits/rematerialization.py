"""Dropping a result that waits across the peak, and computing it again just before its next use.

A result that nothing has read yet is only postponed, which costs no time.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.limits.tasks import Task, Tasks, cost_of, loads
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.savings import Savings

MOST_SLOWDOWN = 3
LONGEST_CHAIN = 24
"""The tasks that are run again for one result."""
TRIALS = 16
"""The most promising moves that are tried at a peak before it is taken to stand."""
EFFORT = 3_000_000
"""Tasks visited in all, which takes a few seconds."""


class _Move(NamedTuple):
    """The tasks at `chain` run just before the one at `use`. Those in `postponed` no longer run earlier."""

    price: float
    chain: list[int]
    postponed: set[int]
    use: int


def rematerialized(tasks: Tasks) -> Graph:
    """Greedily, until the peak fits or nothing lowers it."""
    maker, order, plain = Maker(tasks.graph), tasks.all, cost_of(tasks.all)
    load, postponed, effort = loads(order), set[Id](), 0
    while max(load) > tasks.room and effort < EFFORT:
        peak = max(load)
        for move in sorted(_Schedule(tasks, order).moves(load.index(peak)), key=lambda m: m.price)[:TRIALS]:
            after = _applied(order, move, maker)
            new, effort = loads(after), effort + 4 * len(after)
            if (max(new), new.count(peak)) < (peak, load.count(peak)) and cost_of(
                after
            ) <= MOST_SLOWDOWN * plain:
                postponed.update(order[number].result for number in move.postponed)
                order, load = after, new
                break
        else:
            break
    graph = tasks.graph
    again = (task.region.results[0] for task in order if task.result != task.region.results[0])
    savings = Savings(
        recomputed=tuple(dict.fromkeys(graph[id].handle for id in again)),
        postponed=tuple(graph[id].handle for id in sorted(postponed) if id in graph.tensors),
        slowdown=cost_of(order) / plain,
        peak_bytes=max(load) + tasks.held,
    )
    return replace(tasks.graph_of(_regions(graph, order, maker)), savings=savings)


class _Schedule:
    """Where each tensor is written and read in an order of tasks."""

    def __init__(self, tasks: Tasks, order: Sequence[Task]) -> None:
        self._order, self._steered = order, tasks.steered
        self._written = {task.result: number for number, task in enumerate(order)}
        self._uses: dict[Id, list[int]] = defaultdict(list)
        for number, task in enumerate(order):
            for id in task.reads:
                self._uses[id].append(number)
        self._overwritten = {old: self._written[new] for old, new in tasks.graph.updates.items()}

    def moves(self, peak: int) -> Iterator[_Move]:
        for number, task in enumerate(self._order[:peak]):
            uses = self._uses[task.result]
            later = bisect.bisect_left(uses, peak)
            if later == len(uses) or uses[later] == peak or self._order[uses[later]].rides:
                continue
            use = uses[later]
            if (found := self._chain(number, peak, use)) and (gain := task.nbytes - found[1]) > 0:
                chain, postponed = found[0], set[int]() if later else {number}
                for earlier in reversed(chain[:-1]):
                    if postponed.issuperset(self._uses[self._order[earlier].result]):
                        postponed.add(earlier)
                cost = cost_of(self._order[n] for n in chain if n not in postponed)
                # What is dropped for longer lowers more peaks, and leaves later layers their checkpoints.
                idle = use - (uses[later - 1] if later else number)
                yield _Move(cost / (gain * idle), chain, postponed, use)

    def _chain(self, number: int, peak: int, use: int) -> tuple[list[int], int] | None:
        """The tasks to run for a result at `use`, and the bytes that must then be kept across the peak."""
        if not self._can_run(self._order[number], use):
            return None
        chain, seen, kept = [number], set[Id](), 0
        for position in chain:
            for id in self._order[position].reads:
                if id in seen or id not in self._written:
                    continue
                seen.add(id)
                source = self._order[self._written[id]]
                if source.outlasts or self._uses[id][-1] >= peak:
                    continue
                is_small = 2 * (kept + source.nbytes) <= self._order[number].nbytes
                if is_small or len(chain) >= LONGEST_CHAIN or not self._can_run(source, use):
                    kept += source.nbytes
                else:
                    chain.append(self._written[id])
        return sorted(chain), kept

    def _can_run(self, task: Task, use: int) -> bool:
        """Training overwrites a parameter in place, and its old value is then gone."""
        is_intact = all(self._overwritten.get(id, use) >= use for id in task.reads)
        return task.is_free and not task.rides and is_intact


def _applied(order: Sequence[Task], move: _Move, maker: Maker) -> list[Task]:
    renamed: dict[Id, Id] = {}

    def reading_new(task: Task) -> Task:
        if renamed.keys().isdisjoint(task.reads):
            return task
        return replace(task, reads=tuple(renamed.get(id, id) for id in task.reads))

    inserted = []
    for number in move.chain:
        task = reading_new(order[number])
        if number not in move.postponed:
            renamed[task.result] = maker.new_id()
            task = replace(task, result=renamed[task.result])
        inserted.append(task)
    before = (task for number, task in enumerate(order[: move.use]) if number not in move.postponed)
    return [*before, *inserted, *map(reading_new, order[move.use :])]


def _regions(graph: Graph, order: Sequence[Task], maker: Maker) -> list[tuple[list[Tensor], bool]]:
    """A repeat belongs to the part of a training step that needs it."""
    made, phase = [], None
    for task in reversed(order):
        ids = dict(zip(graph.inputs_of(task.region), task.reads, strict=True))
        members = [graph[id] for id in task.region.members]
        if task.result == members[-1].id:
            phase = graph.facts[task.result].phase
            members = [replace(t, phase=graph.facts[t.id].phase) for t in members]
        else:
            ids |= {tensor.id: maker.new_id() for tensor in members} | {members[-1].id: task.result}
            members = [
                replace(t, id=ids[t.id], origin=t.handle, phase=phase, encoding=graph.facts[t.id].encoding)
                for t in members
            ]
        members = [replace(t, sources=tuple(ids.get(id, id) for id in t.sources)) for t in members]
        made.append((members, task.rides))
    return made[::-1]
