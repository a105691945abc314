"""The pass that splits a batch where that is faster, because a few images' activations stay in the cache.

Only the batch is split. Tiles of an image that are small enough for a cache lose more to their halos.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilery.dsl.operation import Move
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.limits.grids import MOST_TILES, Cut
from tilery.schedules.passes.limits.stages import Stages
from tilery.schedules.passes.limits.tasks import BYTE_COST, CALL_COST, Task, Tasks
from tilery.schedules.passes.limits.tiling import TileLoop, tiled
from tilery.schedules.savings import Budget, Cache, Savings

REACH = 4
"""A working set within this many L2 caches counts as cached. That allows for a core's share of L3."""
LOOP_GAIN = 0.10
"""The share of its layers' time that a loop must be expected to save."""
RUN_GAIN = 0.05
"""The share of the whole run that all loops together must be expected to save."""
LONGEST = 64
"""The most tasks in a loop, which keeps the search linear in the size of the graph."""


class _Span(NamedTuple):
    """The tasks from `first` up to `end`, in a loop of so many `tiles` that saves `gain`."""

    first: int
    end: int
    tiles: int
    gain: float


def tile_for_cache(graph: Graph, cache: Cache) -> Graph:
    """The graph with loops over parts of its batch, if those are expected to be clearly faster."""
    batch = max(
        (dims.evaluate(n, {}) for id in graph.inputs.values() for n in graph[id].shape[:1]), default=1
    )
    if batch < 2 or graph.counts:
        return graph
    tasks = Tasks(graph, Budget(0, {}, {}, holds_inputs=False, holds_outputs=True, may_loop=True))
    if tasks.data_dependent or not tasks.is_inference:
        return graph
    costs, stages = _Costs(tasks, cache, batch), Stages(tasks)
    if not costs.may_gain():
        return graph
    loops, gain = {}, 0.0
    for span in costs.best_spans([stages.batch_axis([task], batch) is not None for task in tasks.all]):
        body = tasks.all[span.first : span.end]
        if axis := stages.batch_axis(body, batch):
            units = axis.size // axis.unit
            if units % span.tiles == 0:
                cut = Cut(units - units // span.tiles, units // span.tiles)
                loops[span.first], gain = TileLoop(body, body[-1].result, [(axis, cut)]), gain + span.gain
    if gain <= RUN_GAIN * costs.total:
        return graph
    order, done = list[TileLoop](), 0
    while done < len(tasks.all):
        order.append(loops.get(done) or TileLoop(tasks.all[done : done + 1]))
        done += len(order[-1].tasks)
    return tiled(tasks, order, Savings(slowdown=1 - gain / costs.total, for_cache=True))


class _Costs:
    """Each task's time, whole and for each count of equal tiles. Only bytes that miss the cache cost any."""

    def __init__(self, tasks: Tasks, cache: Cache, batch: int) -> None:
        self._tasks, self._threads = tasks, cache.threads
        self._reach = REACH * cache.nbytes * cache.threads
        self._counts = [count for count in range(2, min(batch, MOST_TILES) + 1) if batch % count == 0]
        self._whole = [self._time(task, 1) for task in tasks.all]
        self._gains = [
            [whole - self._time(task, count) for count in self._counts]
            for task, whole in zip(tasks.all, self._whole, strict=True)
        ]
        self.total = sum(self._whole)

    def _time(self, task: Task, count: int) -> float:
        """A task's time in `count` tiles, each of which calls the kernel and reads its weights again.

        Moves and concatenations are taken to be views, which miss no cache.
        """
        graph = self._tasks.graph
        moves_nothing = task.is_concat or all(isinstance(graph[id].op, Move) for id in task.region.members)
        missed = 0 if moves_nothing else max(task.moved - count * self._reach, 0)
        calls = count * (task.overhead + CALL_COST * (self._threads - 1))
        return task.cost + BYTE_COST * (missed - task.moved) + calls

    def may_gain(self) -> bool:
        """Whether it would pay if every task had the tiles that suit it, and nothing were copied."""
        return sum(max([0, *gains]) for gains in self._gains) > RUN_GAIN * self.total

    def best_spans(self, is_local: Sequence[bool]) -> list[_Span]:
        """The loops that gain most together, by dynamic programming over where each ends."""
        tasks = self._tasks.all
        last_read = {id: number for number, task in enumerate(tasks) for id in task.reads}
        best: list[tuple[float, list[_Span]]] = [(0.0, [])]
        for end in range(1, len(tasks) + 1):
            best.append(best[-1])
            if end < len(tasks) and tasks[end].is_second_result:
                continue
            gains, whole, copied = [0.0] * len(self._counts), 0.0, {tasks[end - 1].result}
            for first in reversed(range(max(end - LONGEST, 0), end)):
                task, is_inner = tasks[first], first < end - 1
                escapes = not task.is_droppable or last_read.get(task.result, end) >= end
                if not is_local[first] or (is_inner and escapes):
                    break
                gains = [a + b for a, b in zip(gains, self._gains[first], strict=True)]
                whole += self._whole[first]
                copied -= {task.result} if is_inner else set()
                copied |= {id for id in task.reads if not self._tasks.graph.facts[id].is_weight}
                gain = max(gains) - 2 * BYTE_COST * sum(map(self._tasks.nbytes, copied))
                if (
                    not task.is_second_result
                    and gain > LOOP_GAIN * whole
                    and best[first][0] + gain > best[end][0]
                ):
                    span = _Span(first, end, self._counts[gains.index(max(gains))], gain)
                    best[end] = best[first][0] + gain, [*best[first][1], span]
        return best[-1][1]
