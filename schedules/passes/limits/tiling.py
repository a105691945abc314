"""Writing stages as regions: a loop over tiles for each stage that does not fit whole."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilery.dsl.filters.control import Enter, Gate, Repeat
from tilery.dsl.filters.reduction import Reduce
from tilery.dsl.filters.resizing import Resize
from tilery.dsl.filters.sizes import Sizes
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.limits.grids import Axis, Cut
from tilery.schedules.passes.limits.locality import for_tile, is_periodic
from tilery.schedules.passes.limits.tasks import Task, Tasks
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.savings import Savings, Tiling
from tilery.schedules.tiles import (
    MergedStatistics,
    PlaceTile,
    TakeTile,
    TileAxis,
    TileMoments,
    TileReduce,
    TileResize,
)


class TileLoop(NamedTuple):
    """Tasks of which only the last one's result is stored. With no subject they run once, on whole tensors.

    Attributes:
        subject: The last tensor that is computed tile by tile.
    """

    tasks: Sequence[Task]
    subject: Id | None = None
    cuts: Sequence[tuple[Axis, Cut]] = ()


def tiled(tasks: Tasks, loops: Sequence[TileLoop], estimates: Savings) -> Graph:
    """The graph that runs these loops. Its savings are `estimates`, with what was tiled and recomputed."""
    graph, maker = tasks.graph, Maker(tasks.graph)
    writers = [_StageWriter(tasks, maker, loop) for loop in loops]
    runs = Counter(task.result for loop in loops for task in loop.tasks)
    made = tasks.graph_of([region for writer in writers for region in writer.regions])
    savings = replace(
        estimates,
        tiled=tuple(writer.tiling for writer in writers if writer.tiling),
        recomputed=tuple(dict.fromkeys(graph[id].handle for id, count in runs.items() if count > 1)),
    )
    return replace(made, savings=savings)


class _StageWriter:
    """Makes the `regions` of one stage, in the form that `Tasks.graph_of` takes."""

    def __init__(self, tasks: Tasks, maker: Maker, stage: TileLoop) -> None:
        self._tasks, self._graph, self._maker = tasks, tasks.graph, maker
        self._subject = stage.subject
        self._cuts = [(axis, self._length(axis, cut), cut.stride) for axis, cut in stage.cuts if cut.length]
        self.regions: list[tuple[Sequence[Tensor], bool]] = []
        self.tiling: Tiling | None = None
        self._own: dict[Id, Tensor] = {}
        """This stage's version of each tensor: a tile of it, or a repeat."""
        *dropped, last = stage.tasks
        self._name = self._graph[last.result].name
        if self._subject is None:
            for task in dropped:
                self._repeat(task.region.members, task.is_second_result)
            self._finish([self._graph[id] for id in last.region.members], last.is_second_result)
        else:
            self._loop(stage.tasks, self._graph[self._subject])

    def _loop(self, tasks: Sequence[Task], subject: Tensor) -> None:
        graph, (*dropped, last) = self._graph, tasks
        slides = self._slides(subject.id)
        tiles = PlaceTile(slides).tiles
        count = self._add("tiles", Sizes((tiles,), ()), varies=True)
        self._turn = turn = self._add("tile", Enter(self._name), count)
        gate = self._add("gate", Gate(), turn, count)
        for task in dropped:
            self._repeat(task.region.members, task.is_second_result)
        members = last.region.members
        if subject.id == last.result:
            self._repeat(members, last.is_second_result)
            placed = replace(
                graph[last.result], op=PlaceTile(slides), sources=(turn.id, self._own[subject.id].id)
            )
            self.regions.append(
                ([replace(placed, varies=True, encoding=graph.facts[placed.id].encoding)], False)
            )
            self._add("next", Repeat(), gate, turn, placed, placed)
        else:
            reduction = graph.anchor(members)
            assert reduction is not None
            position = members.index(reduction.id)
            self._repeat(members[:position], is_second_result=False)
            op = TileReduce(slides, reduction.op) if isinstance(reduction.op, Reduce) else TileMoments(slides)
            row = self._add("share", op, turn, self._version(subject.id))
            rows = self._add("shares", PlaceTile((TileAxis(0, 1, tiles - 1, 1),)), turn, row)
            self._add("next", Repeat(), gate, turn, rows, rows)
            merge = op.of_rows if isinstance(op, TileReduce) else MergedStatistics()
            merged = replace(reduction, op=merge, sources=(rows.id, *reduction.sources[1:]))
            self.regions.append(([merged, *(graph[id] for id in members[position + 1 :])], False))
        nodes = (t.handle for t in self._own.values() if t.record and not t.origin)
        self.tiling = Tiling(self._name, tuple(dict.fromkeys(nodes)), tiles, self._own[subject.id].shape)

    def _slides(self, id: Id) -> tuple[TileAxis, ...]:
        slides, is_subject = [], id == self._subject
        for axis, length, stride in self._cuts:
            own, unit = axis.tracks.get(id, (None, 0))
            slides.append(TileAxis(own, unit, length, stride, axis.halos[0] if is_subject else 0))
        return tuple(slides)

    def _take(self, id: Id) -> TakeTile:
        return TakeTile(tuple(slide._replace(halo=0) for slide in self._slides(id)))

    def _length(self, axis: Axis, cut: Cut) -> Size:
        """A cut's length at any size. It grows with an open size, so that no tile is longer than planned."""

        def growth(id: Id) -> Size:
            own, unit = axis.tracks[id]
            return dims.ceil_div(self._graph[id].shape[own] - self._tasks.shape(id)[own], unit)

        assert self._subject is not None
        coarse = growth(self._subject)
        fine = growth(max(axis.tracks, key=lambda id: (axis.tracks[id].unit, -id)))
        # A finer tensor may be a unit ahead. More would leave the subject's tiles too short to meet.
        return dims.maximum(coarse + dims.minimum(dims.maximum(fine - coarse, 0), 1) + cut.length, 0)

    def _add(self, role: str, op: Op, *sources: Tensor, varies: bool = False) -> Tensor:
        tensor = self._maker.apply(f"{self._name}.{role}", op, *sources)
        tensor = replace(tensor, varies=tensor.varies or varies)
        self.regions.append(([tensor], False))
        return tensor

    def _version(self, id: Id) -> Tensor:
        """This stage's version of a tensor. A stored tensor's tile is copied out at its first use."""
        stored, op = self._graph[id], self._take(id)
        if id not in self._own and any(slide.axis is not None for slide in op.slides):
            tile = self._maker.apply(f"{stored.name}.tile", op, self._turn, stored)
            self._own[id] = replace(tile, origin=stored.handle, encoding=self._graph.facts[id].encoding)
            self.regions.append(([self._own[id]], False))
        return self._own.get(id, stored)

    def _repeat(self, ids: Sequence[Id], is_second_result: bool) -> None:
        """Add a region with this stage's own copy of each tensor, in the shape of a tile."""
        members = []
        for tensor in map(self._graph.__getitem__, ids):
            shape = self._take(tensor.id).resized(tensor.shape, -1)
            op = self._op_for(tensor, shape)
            sources = [
                *map(self._version, tensor.sources),
                *([self._turn] if isinstance(op, TileResize) else []),
            ]
            self._own[tensor.id] = replace(
                tensor,
                id=self._maker.new_id(),
                type=replace(tensor.type, shape=shape),
                op=op,
                sources=tuple(source.id for source in sources),
                record=tensor.record and replace(tensor.record, allocator="temporary"),
                encoding=self._graph.facts[tensor.id].encoding,
            )
            members.append(self._own[tensor.id])
        if members:
            self.regions.append((members, is_second_result))

    def _op_for(self, tensor: Tensor, tile: Shape) -> Op:
        op, whole = tensor.op, tensor.shape
        assert op is not None
        if isinstance(op, Resize):
            x, sizes = self._graph[tensor.sources[0]], self._tasks.budget.sizes
            cut = (axis for axis in range(2, len(tile)) if tile[axis] != whole[axis])
            if not all(is_periodic(op, axis, whole[axis], x.shape[axis], sizes) for axis in cut):
                return TileResize.of(op, self._take(x.id), self._take(tensor.id))
        return op if tile == whole else for_tile(op, whole, tile)

    def _finish(self, members: Sequence[Tensor], is_second_result: bool) -> None:
        """Add the last region of a stage that is not tiled, reading this stage's versions."""
        read = (replace(t, sources=tuple(self._version(id).id for id in t.sources)) for t in members)
        self.regions.append((list(read), is_second_result))
