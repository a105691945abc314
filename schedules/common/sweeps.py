"""Writing a `Sweep`, a scan or a reduction over tuples, for any target.

A task takes a few neighbours on the axes that are independent, one in each lane, through all the steps and
all the terms in order. So a combiner need not commute, and no result depends on the target or the threads.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tvm import tirx

from tilery.dsl.filters.sweeps import Sweep, from_words, places, to_words
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.formulas import Builder
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.contiguity import streaming_variables
from tilery.schedules.common.expressions import axes_of
from tilery.schedules.common.kernel import BaseKernel, Operand
from tilery.schedules.storage import Storage

EachTask: TypeAlias = Callable[[Shape, Callable[[Index], None]], None]
"""Writes a parallel loop over a box of tasks."""


@dataclass(frozen=True)
class _PackedMember(Operand):
    """One member of a sweep's tuple, within the output array that packs all members as words."""

    start: Size

    def _places(self, index: Index) -> list[Expr]:
        return places(self.start, self.storage.shape, self.storage.dtype, index)

    def load(self, index: Index) -> Expr:
        return from_words([loops.load(self.buffer, at) for at in self._places(index)], self.storage.dtype)

    def store(self, index: Index, value: Expr) -> None:
        words = to_words(loops.bind(value), str(self.buffer.dtype))
        for at, word in zip(self._places(index), words, strict=True):
            loops.store(self.buffer, at, word)


@dataclass(frozen=True)
class _MirroredState(Operand):
    """A scan's state in scratch. Each store also goes to the output, whose format rounds it."""

    output: Operand

    def store(self, index: Index, value: Expr) -> None:
        super().store(index, value := loops.bind(value))
        self.output.store(index, value)


def _unrounded_state(kernel: BaseKernel) -> Operand:
    """Where a scan keeps its state: in the output, unless that would round what later steps read."""
    out = kernel.output.storage
    if out.encoding == out.dtype:
        return kernel.output
    scratch = kernel.shared(dims.volume(out.shape), "state")
    return _MirroredState(scratch, Storage.dense(out.shape, out.dtype, out.dtype, out.order), kernel.output)


class SweepWriter:
    """Writes the loops of a `Sweep`. The target supplies the parallel loop over its tasks."""

    def __init__(self, op: Sweep, kernel: BaseKernel, lanes: int, vectors: int) -> None:
        """A task works on `vectors` of `lanes` elements side by side."""
        self.op, self.kernel, self.lanes, self.width = op, kernel, lanes, lanes * vectors
        anchor = kernel.definition.anchor
        assert anchor is not None
        given = [kernel.tensors[position] for position in anchor.sources]
        self.outputs: list[Operand] = []
        for shape, dtype, start in zip(op.targets, op.dtypes, op.starts, strict=False):
            packed = _PackedMember(kernel.output.buffer, Storage.dense(shape, dtype, dtype), start)
            self.outputs.append(packed if op.is_packed else _unrounded_state(kernel))
            given.append(tensors.placeholder(shape, dtype, "member"))
            kernel.operands[given[-1].te.op] = self.outputs[-1]
        shapes = [x.shape for x in given]
        self.terms = [terms.define(terms.shape(*shapes), *given) for terms, *_ in op.members]

    def emit(self, each_task: EachTask) -> None:
        op, shape, count = self.op, self.op.targets[0], len(self.op.members)
        across = self._vector_axis(0)
        counts = tuple(dims.ceil_div(shape[a], self.width) if a == across else shape[a] for a in op.apart)

        def task(position: Index) -> None:
            spans = {
                axis: loops.Span.of(at, self.width, shape[axis]) if axis == across else loops.Span(at, 1)
                for axis, at in zip(op.apart, (loops.bind(at, "at") for at in position), strict=True)
            }
            if not op.direction:
                self._compute(range(count), spans)
                return
            with loops.sequential(shape[0], "step") as step:
                spans[0] = loops.Span(step if op.direction > 0 else tensors.size(shape[0] - 1) - step, 1)
                for member in (member for member in range(count) if 0 not in op.targets[member]):
                    self._compute([member], spans)

        each_task(counts, task)

    def _vector_axis(self, member: int) -> int | None:
        """The axis in the lanes: for a reduction the input's contiguous one, and for a scan the state's."""
        axes = [axis for axis in self.outputs[member].storage.long_axes if axis or not self.op.direction]
        if not self.op.direction:
            terms = [(x.te.op, streaming_variables(self.kernel, x.te.op)) for x in self.terms]
            axes += [axis for axis in axes if any(axes_of(x)[axis] in streaming for x, streaming in terms)]
        return axes[-1] if axes else None

    def _compute(self, members: Sequence[int], given: dict[int, loops.Span]) -> None:
        """Compute a task's elements of these members, which have one shape. `given` has the task's spans."""
        shape, across = self.op.targets[members[0]], self._vector_axis(members[0])
        spans = [given.get(axis) or loops.Span.whole(size) for axis, size in enumerate(shape)]
        with ExitStack() as nest:
            index = [
                span.start + (0 if axis == across else nest.enter_context(loops.serial(span.count, "i")))
                for axis, span in enumerate(spans)
            ]

            def strip(offset: Expr, count: int) -> None:
                def index_at(lane: Expr) -> Index:
                    return tuple(
                        at + offset + lane if axis == across else at for axis, at in enumerate(index)
                    )

                self._strip(members, count, index_at)

            if across is None:
                strip(tensors.size(0), 1)
            elif self.width == 1:
                strip(nest.enter_context(loops.serial(spans[across].count, "i")), 1)
            else:
                spans[across].in_vectors(self.width, strip)

    def _strip(self, members: Sequence[int], count: int, index_at: Callable[[Expr], Index]) -> None:
        """Compute `count` neighbouring elements, by their reduction if the members have a combiner."""
        op, kernel, first = self.op, self.kernel, members[0]
        each = partial(loops.each_lane, count, self.lanes, loop=loops.unrolled)
        if not op.members[first][1]:
            each(
                lambda i: self.outputs[first].store(index_at(i), kernel.read(self.terms[first], index_at(i)))
            )
            return
        dtypes = [op.dtypes[member] for member in members]
        totals = [loops.allocate(count, "totals", _held_as(dtype)) for dtype in dtypes]
        operands = [tirx.Var(f"x{n}", dtype) for n, dtype in enumerate(dtypes * 2)]
        combiners = list(map(Builder(operands), (op.members[member][1] for member in members)))

        def held(slot: Expr) -> list[Expr]:
            pairs = zip(totals, dtypes, strict=True)
            return [tensors.converted(loops.bind(loops.load(total, slot)), dtype) for total, dtype in pairs]

        def hold(slot: Expr, values: Sequence[Expr]) -> None:
            bound = [loops.bind(tensors.converted(v, _held_as(tensors.dtype_of(v)))) for v in values]
            for total, value in zip(totals, bound, strict=True):
                loops.store(total, slot, value)

        def add(k: Index, slot: Expr) -> None:
            evaluator = kernel.evaluator()
            terms = [evaluator.element(self.terms[member].te.op, (*index_at(slot), *k)) for member in members]
            values = dict(zip(operands, (*held(slot), *terms), strict=True))
            hold(slot, [evaluator.expression(combiner, values, are_data=True) for combiner in combiners])

        def finish(slot: Expr) -> None:
            for member, value in zip(members, held(slot), strict=True):
                self.outputs[member].store(index_at(slot), value)

        each(lambda slot: hold(slot, [Builder()(op.members[member][2]) for member in members]))
        with loops.nest(self.terms[first].shape[len(op.targets[first]) :]) as k:
            each(partial(add, k))
        each(finish)


def _held_as(dtype: str) -> str:
    """The type of an accumulator. Booleans are held as int32, since TVM cannot bind a vector of them."""
    return "int32" if dtype == "bool" else dtype
