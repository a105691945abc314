"""Writing the loops of groups and of their stages."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, size
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Operand
from tilery.schedules.cpu.generic import folded
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.pipeline import costs, terms
from tilery.schedules.cpu.pipeline.elements import Elements, Position, TileScratch
from tilery.schedules.cpu.pipeline.groups import Group
from tilery.schedules.cpu.pipeline.nests import CHAINS, Nest
from tilery.schedules.cpu.pipeline.packing import CONFLICTING_STRIDE
from tilery.schedules.cpu.pipeline.stages import Stage
from tilery.schedules.cpu.pipeline.terms import Term
from tilery.schedules.encodings import element_type
from tilery.schedules.storage import Storage

Box = Mapping[Term, tuple[Expr, Expr]]
"""The start and the stop on each axis."""


def write_groups(inputs: Sequence[Stage], groups: Sequence[Group], kernel: Kernel) -> None:
    given = (kernel.operands[tensor.te.op] for tensor in kernel.tensors[: len(inputs)])
    elements = Elements(kernel, dict(zip(inputs, given, strict=True)))
    for group in groups:
        root = group.root
        if root.storage:
            elements.places[root] = kernel.output
        else:
            storage = _storage(root, _never_negative(root))
            buffer = kernel.shared(dims.volume(storage.shape), "stage", element_type(root.dtype))
            elements.places[root] = Operand(buffer, storage)
        _write_group(elements, group)


def _never_negative(stage: Stage) -> Shape:
    """A stage's shape, with each open size that may be negative clamped to 0."""
    return tuple(n if dims.never_negative(n) else dims.maximum(n, 0) for n in stage.shape)


def _storage(stage: Stage, shape: Shape) -> Storage:
    return Storage.dense(shape, stage.dtype, stage.dtype, tuple(map(stage.axes.index, stage.order)))


def _spaced(stage: Stage, box: Mapping[Term, int], lanes: int) -> Shape:
    """The shape of a tile's scratch, whose rows are aligned and do not conflict in the cache."""
    sizes, stride = dict(box), 1
    for axis in reversed([axis for axis in stage.order if box[axis] > 1][1:]):
        unit = lanes if stride == 1 and box[axis] >= lanes else 1
        sizes[axis] = dims.ceil_div(box[axis], unit) * unit
        sizes[axis] += unit * (stride * sizes[axis] % CONFLICTING_STRIDE == 0)
        stride *= sizes[axis]
    return tuple(sizes.values())


def _write_group(elements: Elements, group: Group) -> None:
    kernel, (*members, last), tile = elements.kernel, group.nests, group.tile
    extents = dict(zip(group.root.axes, _never_negative(group.root), strict=True))
    counts = [dims.ceil_div(extents[axis], tile[axis]) for axis in group.root.order]
    with kernel.parallel_loop(counts, int(group.cost) * kernel.machine.lanes) as numbers:
        box = {}
        for axis, number, count in zip(group.root.order, numbers, counts, strict=True):
            start, extent = number * tile[axis], size(extents[axis])
            if axis is last.axis and count != 1:  # the last tile is moved back until it fills a vector
                start = loops.bind(tirx.max(tirx.min(start, extent - last.lanes), size(0)), "start")
            box[axis] = (
                start,
                extent if count == 1 else loops.bind(tirx.min(start + tile[axis], extent), "stop"),
            )
        for nest in members:
            stage, own = nest.stage, {}
            for axis, reach in group.reaches[stage].items():
                start, stop = reach.range(box) if reach else (size(0), size(axis.extent))
                start, stop = tirx.max(start, size(0)), tirx.min(stop, size(axis.extent))
                own[axis] = loops.bind(start, "start"), loops.bind(stop, "stop")
            storage = _storage(stage, _spaced(stage, group.box(stage, tile), nest.lanes))
            buffer = kernel.scratch(dims.typical_volume(storage.shape), "tile", element_type(stage.dtype))
            elements.places[stage] = TileScratch(buffer, storage, tuple(start for start, _ in own.values()))
            _StageWriter(elements, nest, own).write(fills_a_vector=False)
        _StageWriter(elements, last, box).write(fills_a_vector=True)


@dataclass
class _StageWriter:
    """Writes the loops of one stage over a box."""

    elements: Elements
    nest: Nest
    box: Box

    def write(self, fills_a_vector: bool) -> None:
        """Write the loops.

        `fills_a_vector` promises that the box is no narrower than a vector, unless the axis is.
        """
        nest, needs = self.nest, [size(extent) > 0 for extent in self.nest.stage.needs]
        with loops.only_if(tensors.every(needs)) if needs else nullcontext(), ExitStack() as outer:
            at = {}
            for axis in sorted(nest.stage.order, key=lambda axis: axis is nest.row_axis):
                start, stop = self.box[axis]
                if axis is not nest.axis:
                    step = nest.rows if axis is nest.row_axis else 1
                    number = outer.enter_context(_loop(loops.blocks_in(stop - start, step)))
                    at[axis] = start + number * step
            if nest.lanes_reduce:
                self._reduce_in_lanes(at)
            elif nest.axis is None:
                self._register_tile(nest.term, at, lambda _: size(0), 1, 1)
            else:
                self._row(at, nest.axis, fills_a_vector)

    def _row(self, at: Position, axis: Term, fills_a_vector: bool) -> None:
        """One row: vectors over the interior, the last moved back to end with it, and then scalar borders."""
        nest, interior, (start, stop) = self.nest, self.nest.interior, self.box[axis]
        low = loops.bind(tirx.max(start, size(interior.start)), "low")
        high = loops.bind(tirx.min(stop, size(interior.stop)), "high")
        is_fixed = isinstance(axis.extent, int)
        widths = (
            [nest.lanes] if is_fixed or nest.lanes <= loops.SHORT_VECTOR else [nest.lanes, loops.SHORT_VECTOR]
        )

        def strips(lanes: int) -> None:
            with _loop(loops.blocks_in(high - low, lanes * nest.vectors)) as strip:

                def column(vector: Expr) -> Expr:
                    return tirx.min(low + (strip * nest.vectors + vector) * lanes, high - lanes)

                self._register_tile(interior.term, at, column, nest.vectors, lanes)

        if fills_a_vector and is_fixed and (interior.start, interior.stop) == (0, axis.extent):
            strips(nest.lanes)
            return
        narrower = partial(loops.branch, high - low >= widths[-1], partial(strips, widths[-1]))
        loops.branch(high - low >= widths[0], partial(strips, widths[0]), narrower if widths[1:] else None)
        done = loops.bind(tensors.select(high - low >= widths[-1], high - low, 0), "done")
        with _loop(stop - start - done) as step:
            column = loops.bind(start + step + tensors.select(start + step >= low, done, 0), "column")
            self._register_tile(nest.term, at, lambda _: column, 1, 1)

    def _register_tile(
        self, term: Term, at: Position, column: Callable[[Expr], Expr], vectors: int, lanes: int
    ) -> None:
        """Compute and store one register tile. `column` gives each vector's start.

        Rows beyond the box repeat its last one.
        """
        nest, outer = self.nest, terms.outside_folds(term)
        count = nest.rows * vectors * lanes

        def each(loop: loops.Loop, body: Callable[[Position, Expr], None]) -> None:
            with loop(nest.rows, "row") as row, loop(vectors, "vector") as vector:
                own = {**at, nest.axis: column(vector)} if nest.axis else dict(at)
                if nest.row_axis:
                    own[nest.row_axis] = tirx.min(at[nest.row_axis] + row, self.box[nest.row_axis][1] - 1)
                body(own, (row * vectors + vector) * lanes)

        totals: dict[Term, loops.Buffer] = {}
        for folds in costs.by_shared_loop(part for part in outer if part.kind == "fold"):
            totals |= (own := {fold: self._totals(fold, count, lanes) for fold in folds})
            with ExitStack() as stack:
                steps = {
                    step: stack.enter_context(_loop(n)) for step, n in self._counts(folds[0], at).items()
                }
                each(loops.unrolled, partial(self._accumulate, own, steps, lanes))
        if is_large := count > CHAINS * lanes:  # a loop then saves code, but cannot index registers
            totals = {fold: _copy(buffer, count, lanes) for fold, buffer in totals.items()}

        def finish(own: Position, slot: Expr) -> None:
            with self.elements.vector(outer, own, nest.axis, lanes) as (lane, position, known):
                sums = {fold: loops.load(b, slot + lane).astype(fold.dtype) for fold, b in totals.items()}
                self._store(term, position, known | sums)

        each(loops.serial if is_large else loops.unrolled, finish)

    def _reduce_in_lanes(self, at: Position) -> None:
        """Compute and store one element, with the terms of its folds spread over the lanes."""
        nest, axis, folds = self.nest, self.nest.axis, self.nest.stage.folds
        assert axis is not None
        width, counts = nest.lanes * nest.vectors, self._counts(folds[0], at)
        totals = {fold: self._totals(fold, width, nest.lanes) for fold in folds}
        with ExitStack() as stack:
            steps = {step: stack.enter_context(_loop(n)) for step, n in counts.items() if step is not axis}

            def add(start: Expr, count: int) -> None:
                def vector(slot: Expr, lanes: int) -> None:
                    self._accumulate(totals, steps, lanes, {**at, axis: start + slot}, slot)

                loops.in_vectors(count, nest.lanes, vector, loops.unrolled)

            length = counts[axis]
            loops.Span(size(0), length.value if isinstance(length, tirx.IntImm) else length).in_vectors(
                width, add
            )
        sums = {
            fold: loops.bind(
                folded(buffer, width, nest.lanes, partial(self._combine, fold)).astype(fold.dtype)
            )
            for fold, buffer in totals.items()
        }
        self._store(nest.term, at, sums)

    def _counts(self, fold: Term, at: Position) -> dict[Term, Expr]:
        """The trip count of each of a fold's loops."""
        return dict(zip(fold.detail.steps, self.elements.values(fold.operands[1:], at, {}), strict=True))

    def _totals(self, fold: Term, count: int, lanes: int) -> loops.Buffer:
        dtype = self.nest.total_type(fold)
        buffer = loops.allocate(count, "totals", dtype)
        start = self.elements.values([fold.detail.start], {}, {})[0].astype(dtype)
        loops.each_lane(count, lanes, lambda slot: loops.store(buffer, slot, start), loops.unrolled)
        return buffer

    def _step(self, fold: Term, total: Term, new: Term) -> Term:
        if total.dtype != fold.dtype:
            return terms.make("Add", total.dtype, total, terms.make("Cast", total.dtype, new))
        return terms.combined(fold.detail, total, new)

    def _combine(self, fold: Term, a: Expr, b: Expr) -> Expr:
        total, new = (terms.given(number, tensors.dtype_of(a)) for number in range(2))
        return self.elements.values([self._step(fold, total, new)], {}, {total: a, new: b})[0]

    def _accumulate(
        self, totals: Mapping[Term, loops.Buffer], steps: Position, lanes: int, at: Position, slot: Expr
    ) -> None:
        """One step of the folds, for one vector."""
        befores = [terms.given(number, self.nest.total_type(fold)) for number, fold in enumerate(totals)]
        afters = [
            self._step(fold, total, fold.operands[0]) for fold, total in zip(totals, befores, strict=True)
        ]
        parts, buffers = costs.inside(totals), list(totals.values())
        with self.elements.vector(parts, {**at, **steps}, self.nest.axis, lanes) as (lane, position, known):
            known |= {total: loops.load(b, slot + lane) for total, b in zip(befores, buffers, strict=True)}
            for buffer, value in zip(buffers, self.elements.values(afters, position, known), strict=True):
                loops.store(buffer, slot + lane, value)

    def _store(self, term: Term, at: Position, known: Mapping[Term, Expr]) -> None:
        stage = self.nest.stage
        (value,) = self.elements.values([term], at, known)
        self.elements.places[stage].store(tuple(at[axis] for axis in stage.axes), value)


def _loop(count: Expr | int) -> AbstractContextManager[Expr]:
    return loops.serial(count.value if isinstance(count, tirx.IntImm) else count, "i")


def _copy(source: loops.Buffer, count: int, lanes: int) -> loops.Buffer:
    copy = loops.allocate(count, "sums", str(source.dtype))
    loops.each_lane(count, lanes, lambda i: loops.store(copy, i, loops.load(source, i)), loops.unrolled)
    return copy
