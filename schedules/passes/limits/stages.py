"""A stage: one stored result, the dropped results that it is computed from, and the ways to tile them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.filters.reduction import Reduce
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.limits.grids import Axis, Option, Tiler, Track
from tilery.schedules.passes.limits.locality import Links, links
from tilery.schedules.passes.limits.tasks import (
    BYTE_COST,
    CALL_COST,
    Task,
    Tasks,
    bytes_in_use,
    cost_of,
    live_bytes,
)
from tilery.schedules.passes.tensor import Id, Tensor

MOST_AXES = 3
"""The most axes along which a stage is tiled. The grids to try multiply with each."""
LEAST_REDUCED = 16
"""A reduction is tiled only if its input is this many times its result, of which each tile keeps a copy."""


@dataclass(frozen=True, eq=False)
class Stage:
    """Tasks that run together.

    Attributes:
        tasks: In order. Only the last one's result is stored.
        whole: The stage as one task, which reads only stored tensors.
        options: From the fastest to the smallest. Their bytes are those besides the stored tensors.
    """

    tasks: Sequence[Task]
    whole: Task
    options: Sequence[Option]


class Stages:
    """Makes the stages of one graph."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks, self._graph = tasks, tasks.graph
        self._links: dict[tuple[Id, int], Links] = {}
        self._made: dict[tuple[Id, ...], Stage] = {}

    def links(self, tensor: Tensor, axis: int) -> Links:
        if (key := (tensor.id, axis)) not in self._links:
            sources = self._graph.sources(tensor)
            found: Links = ()
            if tensor.op and tensor.id not in self._tasks.data_dependent:
                found = links(
                    tensor.op, axis, tensor.shape, [s.shape for s in sources], self._tasks.budget.sizes
                )
            # A tile of a product's weight would have to be packed in every turn.
            pairs = zip(found, sources, strict=False)
            repacks = tensor.is_heavy and any(link and self._graph.facts[s.id].static for link, s in pairs)
            self._links[key] = () if repacks else found
        return self._links[key]

    def stage(self, tasks: Sequence[Task]) -> Stage:
        if (key := tuple(task.result for task in tasks)) not in self._made:
            self._made[key] = self._stage(tasks)
        return self._made[key]

    def _stage(self, tasks: Sequence[Task]) -> Stage:
        *dropped, last = tasks
        inner = {task.result for task in dropped}
        reads = tuple(dict.fromkeys(id for task in tasks for id in task.reads if id not in inner))
        whole = last._replace(reads=reads, overwrites=(), is_concat=False) if dropped else last
        plain = Option(
            max(bytes_in_use([*dropped, last._replace(nbytes=0, is_concat=False)])), cost_of(tasks)
        )
        options = [plain, *self._tilings(tasks, reads, last.result)]
        if reduction := self.reduction(last, inner):
            options += self._tilings(tasks, reads, reduction.sources[0], reduction)
        front: list[Option] = []
        for option in sorted(options, key=lambda option: (option.cost, option.nbytes)):
            if not front or option.nbytes < front[-1].nbytes:
                front.append(option)
        return Stage(tasks, whole, front)

    def batch_axis(self, tasks: Sequence[Task], batch: int) -> Axis | None:
        """The last result's first axis, if all the tasks can be split along it with no halo."""
        subject = tasks[-1].result
        if not (shape := self._tasks.shape(subject)) or shape[0] % batch:
            return None
        axis = self._axis(self.members(tasks, None), subject, 0)
        return axis if axis and not any(axis.halos) and all(t.result in axis.tracks for t in tasks) else None

    def is_opaque(self, task: Task) -> bool:
        """Whether a task cannot be tiled, since it needs its inputs whole along every axis."""
        last = self._graph[task.result]
        members = self.members([task], None)
        is_local = any(self._followed(members, last.id, axis) for axis in range(len(last.shape)))
        return not is_local and not self.reduction(task, set())

    def reduction(self, task: Task, dropped: set[Id]) -> Tensor | None:
        """The task's reduction, if each tile can do a share of it and nothing after it reads the tiles."""
        graph, members = self._graph, task.region.members
        anchor = graph.anchor(members)
        if anchor is None or type(anchor.op) not in (Reduce, InstanceStatistics):
            return None
        position = members.index(anchor.id)
        others = {
            *anchor.sources[1:],
            *(id for later in members[position + 1 :] for id in graph[later].sources),
        }
        feeds = {id for earlier in members[: position + 1] for id in graph[earlier].sources}
        is_apart = others.isdisjoint([*dropped, *members[:position]]) and feeds.issuperset(members[:position])
        is_small = LEAST_REDUCED * self._tasks.nbytes(anchor.id) <= self._tasks.nbytes(anchor.sources[0])
        return anchor if is_apart and is_small and anchor.id not in self._tasks.data_dependent else None

    def members(self, tasks: Sequence[Task], reduction: Tensor | None) -> list[Tensor]:
        """The tensors that are computed for each tile."""
        ids = [id for task in tasks for id in task.region.members]
        return [self._graph[id] for id in (ids[: ids.index(reduction.id)] if reduction else ids)]

    def _tilings(
        self, tasks: Sequence[Task], reads: Sequence[Id], subject: Id, reduction: Tensor | None = None
    ) -> list[Option]:
        axes = self._axes(tasks, subject, reduction)
        if not axes:
            return []
        last, nbytes = tasks[-1], self._tasks.nbytes
        taken = [id for id in reads if any(id in axis.tracks for axis in axes)]
        tile = last._replace(nbytes=0 if reduction else nbytes(last.result), outlives_run=False)
        body = list(self._with_takes([*tasks[:-1], tile], taken))
        growing = max(held + task.scratch.growing for held, task in zip(live_bytes(body), body, strict=True))
        constant = max(task.scratch.constant for task in tasks)
        work = sum(task.cost for task in tasks) + 2 * BYTE_COST * sum(map(nbytes, (*taken, last.result)))
        overhead = sum(task.overhead for task in tasks) + CALL_COST
        row = nbytes(reduction.id) if reduction else 0
        return Tiler(subject, axes, growing, constant, row, work, overhead).options()

    def _with_takes(self, tasks: Sequence[Task], taken: Sequence[Id]) -> Iterator[Task]:
        """The tasks, with a copy of each stored input's tile just before its first use."""
        waiting = set(taken)
        for task in tasks:
            for id in [id for id in task.reads if id in waiting]:
                waiting.remove(id)
                nbytes = self._tasks.nbytes(id)
                yield task._replace(
                    result=id, reads=(), nbytes=nbytes, overwrites=(), is_concat=False, outlives_run=False
                )
            yield task

    def _axes(self, tasks: Sequence[Task], subject: Id, reduction: Tensor | None) -> list[Axis]:
        members, shape = self.members(tasks, reduction), self._tasks.shape(subject)
        wanted: Sequence[int] = range(len(shape))
        if reduction:
            wanted = reduction.op.axes if isinstance(reduction.op, Reduce) else wanted[2:]
        dropped, found = [task.result for task in tasks[:-1]], list[Axis]()
        is_image = len(shape) > 2 and any(tensor.op and tensor.op.spatial for tensor in members)
        for number in sorted(wanted, key=lambda n: (n != 0, -shape[n])):
            # Channels fill the vectors.
            if len(found) == MOST_AXES or shape[number] < 2 or (is_image and number == 1):
                continue
            axis = self._axis(members, subject, number)
            if axis and all(id in axis.tracks for id in dropped) and all(_are_apart(axis, a) for a in found):
                found.append(axis)
        return found

    def _followed(
        self, members: Sequence[Tensor], subject: Id, number: int
    ) -> tuple[dict[Id, Track], list[tuple[Tensor, Links]]] | None:
        """One axis of the subject, traced back to the stored tensors, if every member is local along it.

        Returns each tensor's track, and each member's links.
        """
        scales: dict[Id, tuple[int, Fraction] | None] = {subject: (number, Fraction(1))}
        followed: list[tuple[Tensor, Links]] = []
        for tensor in reversed(members):
            own = scales.get(tensor.id)
            found = self.links(tensor, own[0]) if own else (None,) * len(tensor.sources)
            if own and not found:
                return None
            for id, link in zip(tensor.sources, found, strict=True):
                wanted = (link.axis, own[1] * link.ratio) if link and own else None
                if scales.setdefault(id, wanted) != wanted:
                    return None
            followed.append((tensor, found))
        unit = math.lcm(*(own[1].denominator for own in scales.values() if own))
        return {id: Track(own[0], int(own[1] * unit)) for id, own in scales.items() if own}, followed[::-1]

    def _axis(self, members: Sequence[Tensor], subject: Id, number: int) -> Axis | None:
        """The subject's axis `number` as a direction to tile in, or None if it allows no cut."""
        if not (path := self._followed(members, subject, number)):
            return None
        tracks, followed = path
        halos, least = dict.fromkeys(tracks, (0, 0)), dict.fromkeys(tracks, 1)
        for tensor, found in followed:
            for id, link in zip(tensor.sources, found, strict=True):
                if link:
                    (a, b), (c, d) = halos[tensor.id], link.margins(*halos[id])
                    halos[tensor.id], least[id] = (max(a, c), max(b, d)), max(least[id], link.least)
        shape = self._tasks.shape
        most = min((shape(id)[t.axis] - sum(halos[id]) - least[id]) // t.unit for id, t in tracks.items())
        opens = {isinstance(self._graph[id].shape[t.axis], dims.Dim) for id, t in tracks.items()}
        if len(opens) > 1:  # one would shrink with the input, and another would not
            return None
        (is_open,) = opens
        axis = Axis(tracks, shape(subject)[number], tracks[subject].unit, halos[subject], most, is_open)
        return axis if len(axis.cuts()) > 1 else None


def _are_apart(a: Axis, b: Axis) -> bool:
    """Whether two directions lie along different axes in every tensor, so that no reshape merges them."""
    return all(id not in b.tracks or b.tracks[id].axis != track.axis for id, track in a.tracks.items())
