"""The schedule for any definition: threaded, and vectorized along the contiguous axis."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.filters.indexing import Gather
from tilery.dsl.filters.reduction import Reduce
from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.contiguity import ignores_axes, lie_together, streaming_variables, walks_as_one
from tilery.schedules.common.expressions import TeTensor, axes_of, body_of, dtype_of, size_of
from tilery.schedules.common.kernel import Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import Reduction, emit_stages
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

TASK_WORK = 8192
"""Operations in a task: enough to hide its index arithmetic, and few enough to share out evenly."""
LONG_SUM = 512
"""Sums of more terms than this are kept in float64, so that their error does not grow with the image."""
CHAINS = 4
"""Vectors reduced side by side, to hide the latency of each addition."""


@dataclass(frozen=True)
class Grain:
    """The granularity of the generic loops: the vectors under way at once, and a task's operations."""

    chains: int = 1
    task_work: int = TASK_WORK


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    if len(definition.outputs) == 1 and dims.volume(definition.output.shape) == 0:
        return Schedule("empty", _emit_nothing)
    reduces = definition.anchor is not None
    chains = knobs.pick("chains", CHAINS if reduces else 1, (1, 2, 4, 8))
    grain = Grain(chains, knobs.pick("task", TASK_WORK, (1024, 8192, 65536)))
    return Schedule("generic", lambda kernel: emit_stages(kernel, partial(emit_stage, kernel, grain)))


def _emit_nothing(kernel: Kernel) -> None:
    with kernel.parallel_loop([1], 0):
        loops.dummy_store()


def total_type(reduction: TeTensor) -> str:
    """The type that a reduction is accumulated in."""
    reduce, dtype = body_of(reduction), dtype_of(reduction)
    terms = dims.volume(tuple(size_of(axis.dom.extent) for axis in reduce.axis))
    is_sum = dtype == "float32" and isinstance(reduce.combiner.result[0], tirx.Add)
    return "float64" if is_sum and not dims.below(terms, LONG_SUM) else dtype


class CpuReduction(Reduction):
    """A reduction on a CPU. It is vectorized `across` neighbouring outputs, or `along` its own terms."""

    kernel: Kernel

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype = total_type(self.tensor)

    def totals(self, count: int) -> loops.Buffer:
        """A buffer of `count` accumulators, each set to the identity element."""
        totals = loops.allocate(count, "totals", self.dtype)
        self._each(count, lambda slot: loops.store(totals, slot, self.start()))
        return totals

    def _each(self, count: int, body: Callable[[Expr], None]) -> None:
        loops.each_lane(count, self.kernel.machine.lanes, body, loops.unrolled)

    def across(
        self, count: int, index_at: Callable[[Expr], Index], finish: Callable[[Index, Expr], None]
    ) -> None:
        """Reduce `count` neighbouring outputs at once, one in each lane."""
        totals = self.totals(count)
        with ExitStack() as nest:
            steps = [nest.enter_context(loops.serial(extent, "k")) for extent in self.extents]
            self._each(count, lambda slot: self.add_term(totals, slot, index_at(slot), steps))
        self._each(
            count, lambda slot: finish(index_at(slot), loops.load(totals, slot).astype(self.result_type))
        )

    def along(self, axes: Sequence[int], index: Index) -> Expr:
        """Reduce one output, with the lanes spread along reduced axes that lie together in memory."""
        sizes, lanes = tuple(self.extents[axis] for axis in axes), self.kernel.machine.lanes
        extent = dims.volume(sizes)
        width = lanes if dims.below(extent, 2 * CHAINS * lanes) else CHAINS * lanes
        if dims.below(self.terms, LONG_SUM * min(width, dims.typical(extent))):  # each lane's sum is short
            self.dtype = self.result_type
        totals = self.totals(width)
        with ExitStack() as nest:
            others = [number for number in range(len(self.extents)) if number not in axes]
            outer = [nest.enter_context(loops.serial(self.extents[other], "k")) for other in others]

            def add(start: Expr, slot: Expr) -> None:
                steps = tensors.replaced(
                    self.extents, [*others, *axes], [*outer, *tensors.unravel(start + slot, sizes)]
                )
                self.add_term(totals, slot, index, list(steps))

            loops.Span.whole(extent).in_vectors(
                width, lambda start, count: self._each(count, partial(add, start))
            )
        return loops.bind(folded(totals, width, lanes, self.combine).astype(self.result_type))


def folded(totals: loops.Buffer, count: int, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """A horizontal reduction of `totals`, by combining its halves until one value is left.

    `count` is a power of two. The buffer is overwritten.
    """

    def halve(half: int, slot: Expr) -> None:
        loops.store(totals, slot, combine(loops.load(totals, slot), loops.load(totals, slot + half)))

    while count := count // 2:
        loops.each_lane(count, lanes, partial(halve, count), loops.unrolled)
    return loops.load(totals, 0)


def _in_strips(start: Expr, extent: dims.Size | Expr, width: int, body: Callable[[Expr, int], None]) -> None:
    """Call `body(position, count)` over a range: strips of `width`, and then what is left."""
    span = loops.Span(start, extent if isinstance(extent, int) else tensors.size(extent))
    span.in_vectors(width, lambda offset, count: body(start + offset, count))


def _lying_together(kernel: Kernel, axis: int) -> list[int]:
    """The reduced axes that one vector loop can cover: those innermost in the input, or else just `axis`.

    Axes are numbered among the reduced ones. Only a `Reduce` of a whole stored array has several.
    """
    anchor = kernel.definition.anchor
    stored = anchor and isinstance(anchor.op, Reduce) and kernel.operands.get(kernel.source(0).te.op)
    if not anchor or not isinstance(anchor.op, Reduce) or not stored or not stored.storage.is_whole:
        return [axis]
    inner = itertools.takewhile(anchor.op.axes.__contains__, reversed(stored.storage.long_axes))
    return [anchor.op.axes.index(own) for own in inner][::-1] or [axis]


def _merged_count(kernel: Kernel, tensor: TeTensor, out: Operand, axes: list[int]) -> int:
    """How many of the last `axes` are fused into the innermost loop, so short rows leave no lanes idle."""
    if tensor.same_as(kernel.result) and ignores_axes(kernel.definition):
        return len(axes)
    # Any other op may compute with an index, and a merged one would be divided in every lane.
    if not all(isinstance(stage.op, Pointwise | Gather) for stage in kernel.definition.stages):
        return min(len(axes), 1)
    runs = (axes[first:] for first in range(len(axes) - 1))
    merged = (run for run in runs if lie_together(out.storage, run) and walks_as_one(kernel, tensor, run))
    return len(next(merged, axes[-1:]))


def emit_stage(
    kernel: Kernel, grain: Grain, tensor: TeTensor, out: Operand, reduce: TeTensor | None = None
) -> None:
    """One parallel loop that stores `tensor`, which may read the reduction `reduce` element for element."""
    shape, lanes = out.storage.shape, kernel.machine.lanes
    reduction = None if reduce is None else CpuReduction(kernel, reduce)
    looped = tensor if reduce is None else reduce
    streaming = streaming_variables(kernel, looped)
    axes = [axis for axis in out.storage.order if shape[axis] != 1]
    streamed = [axis for axis in axes if streaming and axes_of(looped)[axis] in streaming]
    reduced_axis = None
    if reduction and not streamed:
        runs = (_lying_together(kernel, n) for n in range(len(reduction.extents)))
        lengths = (dims.volume(tuple(reduction.extents[n] for n in run)) for run in runs)
        long = [n for n, length in enumerate(lengths) if not dims.below(length, lanes)]
        reduced_axis = next((n for n in reversed(long) if reduction.variables[n] in streaming), None)
    # A reduction follows its input, which is the larger. A map follows its output, unless that is too short.
    if streamed and (reduction or dims.below(shape[axes[-1]], lanes // 2)):
        axes.append(axes.pop(axes.index(streamed[-1])))
    elif streamed and streamed[-1] != axes[-1]:
        axes.insert(-1, axes.pop(axes.index(streamed[-1])))  # a transposition: keep both sides in cache
    sizes, inner = [shape[axis] for axis in axes], len(axes) - _merged_count(kernel, tensor, out, axes)
    leading: list[dims.Size] = [1, 1, *sizes[:inner]]
    *outer, rows = leading
    columns = dims.volume(tuple(sizes[inner:]))

    terms = reduction.terms if reduction else 1
    width = 1 if reduced_axis is not None else grain.chains * lanes
    column_block = (
        max(grain.task_work // dims.typical(terms, TASK_WORK) // width if terms != 0 else 1, 1) * width
    )
    row_block = max(column_block // max(dims.typical(columns), 1), 1)
    counts = [*outer, dims.ceil_div(rows, row_block), dims.ceil_div(columns, column_block)]

    def finish(index: Index, total: Expr = None) -> None:
        out.store(index, kernel.evaluator({} if reduce is None else {reduce: total}).element(tensor, index))

    with kernel.parallel_loop(counts, dims.volume(shape) * terms) as (*position, row_task, column_task):
        first_row, first_column = row_task * row_block, column_task * column_block

        def index_of(row: Expr, column: Expr) -> Index:
            at = [*[*position, row][2:], *tensors.unravel(column, sizes[inner:])]
            return tensors.replaced((tensors.size(0),) * len(shape), axes, at)

        with loops.serial(loops.block_extent(first_row, row_block, rows), "row") as row:

            def strip(start: Expr, count: int) -> None:
                if reduction is None:
                    loops.each_lane(
                        count, lanes, lambda i: finish(index_of(first_row + row, start + i)), loops.unrolled
                    )
                elif reduced_axis is None:
                    reduction.across(count, lambda lane: index_of(first_row + row, start + lane), finish)
                else:
                    index = index_of(first_row + row, start)
                    finish(index, reduction.along(_lying_together(kernel, reduced_axis), index))

            if isinstance(columns, int) and columns > column_block and columns % column_block:
                loops.branch(
                    first_column + column_block <= columns,
                    lambda: _in_strips(first_column, column_block, width, strip),
                    lambda: _in_strips(first_column, dims.typical(columns) % column_block, width, strip),
                )
            else:
                _in_strips(
                    first_column, loops.block_extent(first_column, column_block, columns), width, strip
                )
