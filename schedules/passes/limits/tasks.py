"""A graph's regions as tasks, with estimates of their time and of the bytes alive at each."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilery.dsl import formats
from tilery.dsl.filters.control import Choose, Enter
from tilery.dsl.filters.counting import Measure
from tilery.dsl.filters.reshaping import Concat
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.graph import Graph, Region
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.permutations import is_permutation
from tilery.schedules.savings import Budget, Scratch

BYTE_COST = 6
"""The time to move a byte to or from memory. All times here are counted in arithmetic operations."""
CALL_COST = 200_000
"""The time that each call of a kernel loses to its threads' wake-up and to the idle lanes at its edges."""


class Task(NamedTuple):
    """A region with one result.

    Attributes:
        reads: Its inputs: the region's own, or recomputed copies of them in the same order.
        nbytes: The size of its result, or 0 if the plan does not hold that.
        cost: The part of its time that grows with its tensors.
        moved: The bytes that it reads and writes, not counting weights.
        overhead: The part of its time that each call pays again, such as reading the weights.
        is_droppable: Its result may be dropped and computed again, or never be held whole.
        outlives_run: Its result is kept until the run ends.
        overwrites: The positions in `reads` whose bytes the result may take.
        is_concat: It is a concatenation, whose inputs may be written straight into it.
        is_second_result: It is a norm's statistics, which the kernel of the task before it computes too.
    """

    region: Region
    result: Id
    reads: tuple[Id, ...]
    nbytes: int
    scratch: Scratch
    cost: int
    moved: int
    overhead: int
    is_droppable: bool
    outlives_run: bool
    overwrites: tuple[int, ...]
    is_concat: bool
    is_second_result: bool

    def with_tensors(self, result: Id, reads: tuple[Id, ...]) -> "Task":
        """The same work on other tensors."""
        return Task(self.region, result, reads, *self[3:])


class Tasks:
    """The tasks of a graph's runs, in order.

    Attributes:
        room: The budget, less what is held throughout a run.
        data_dependent: The tensors that follow a loop, a branch or a count. Their tasks stay as they are.
    """

    def __init__(self, graph: Graph, budget: Budget) -> None:
        self.graph, self.budget, self._shapes = graph, budget, dict[Id, tuple[int, ...]]()
        self.data_dependent: set[Id] = set()
        for tensor in graph:
            is_control = isinstance(tensor.op, Choose | Enter | Measure) or dims.counted_in(tensor.shape)
            if is_control or self.data_dependent.intersection(tensor.sources):
                self.data_dependent.add(tensor.id)
        self.static = [region for region in graph.regions if graph.facts[region.results[0]].static]
        running = (region for region in graph.regions if not graph.facts[region.results[0]].static)
        self.all = [
            self._task(part, is_second_result=n > 0) for r in running for n, part in enumerate(_split(r))
        ]
        self.held = sum(map(self.nbytes, graph.inputs.values())) if budget.holds_inputs else 0
        self.room = budget.nbytes - self.held

    @property
    def is_inference(self) -> bool:
        phases = {facts.phase for facts in self.graph.facts.values()}
        return not self.graph.updates and phases == {TrainingPhase.FORWARD}

    def shape(self, id: Id) -> tuple[int, ...]:
        if id not in self._shapes:
            self._shapes[id] = dims.evaluate_shape(self.graph[id].shape, self.budget.sizes)
        return self._shapes[id]

    def nbytes(self, id: Id) -> int:
        return math.prod(self.shape(id)) * formats.array_dtype(self.graph.facts[id].encoding).itemsize

    def _task(self, region: Region, is_second_result: bool) -> Task:
        graph, result = self.graph, region.results[0]
        reads, members = tuple(graph.inputs_of(region)), [graph[id] for id in region.members]
        weights = sum(self.nbytes(id) for id in reads if graph.facts[id].is_weight)
        moved = sum(map(self.nbytes, (result, *reads))) - weights
        flops = sum(t.op.flops(t.shape, *(s.shape for s in graph.sources(t))) for t in members if t.op)
        is_held = self.budget.holds_outputs or result not in graph.outputs.values()
        is_pinned = graph.is_pinned(result)
        renames = len(reads) == 1 and all(is_permutation(tensor.op) for tensor in members)
        return Task(
            region,
            result,
            reads,
            self.nbytes(result) if is_held and result not in graph.updates.values() else 0,
            self.budget.scratch.get(graph[result].name, Scratch()),
            dims.evaluate(flops, self.budget.sizes) + BYTE_COST * moved,
            moved,
            CALL_COST + BYTE_COST * weights,
            is_droppable=not is_pinned and result not in self.data_dependent,
            outlives_run=is_pinned,
            overwrites=(0,) if renames else tuple(map(reads.index, graph.overwritable(region))),
            is_concat=isinstance(graph[result].op, Concat) and not is_pinned,
            is_second_result=is_second_result,
        )

    def graph_of(self, made: Iterable[tuple[Sequence[Tensor], bool]]) -> Graph:
        """The graph whose runs have these regions. Each is given as its members and `is_second_result`."""
        graph, regions = self.graph, list(self.static)
        tensors = [tensor for tensor in graph if tensor.op is None]
        tensors += [graph[id] for region in regions for id in region.members]
        for members, is_second_result in made:
            tensors += members
            ids = tuple(tensor.id for tensor in members)
            if is_second_result and regions[-1].results == members[0].sources[:1]:
                regions[-1] = Region((*regions[-1].members, *ids), (*regions[-1].results, ids[-1]))
            else:
                regions.append(Region.of(*ids))
        return replace(graph.having(tensors), regions=tuple(regions))


def _split(region: Region) -> list[Region]:
    return [Region.of(*region.leading), *map(Region.of, region.results[1:])]


def cost_of(tasks: Iterable[Task]) -> int:
    return sum(task.cost + task.overhead for task in tasks)


def live_bytes(tasks: Sequence[Task]) -> list[int]:
    """The bytes of results that are live at each task, as the planner will share them, without scratch."""
    own = {task.result: task for task in tasks}
    homes: dict[Id, Id] = {}
    for task in reversed(tasks):
        for piece in task.reads if task.is_concat else ():
            if piece in own and not own[piece].outlives_run:
                homes.setdefault(piece, homes.get(task.result, task.result))
    first: dict[Id, int] = {}
    last: dict[Id, int] = {}
    for number, task in enumerate(tasks):
        first.setdefault(homes.get(task.result, task.result), number)
        for id in (task.result, *task.reads):
            last[homes.get(id, id)] = number
    changes = [0] * (len(tasks) + 1)
    for home, born in first.items():
        task = own[home]
        if not task.outlives_run and tasks[born] is task:
            olds = (own.get(task.reads[position]) for position in task.overwrites)
            born += any(
                old and not old.outlives_run and old.nbytes == task.nbytes and last.get(old.result) == born
                for old in olds
            )
        changes[born] += task.nbytes
        changes[len(tasks) if task.outlives_run else last[home] + 1] -= task.nbytes
    return list(itertools.accumulate(changes[:-1]))


def bytes_in_use(tasks: Sequence[Task]) -> list[int]:
    """The bytes of live results and of scratch at each task."""
    return [held + sum(task.scratch) for held, task in zip(live_bytes(tasks), tasks, strict=True)]
