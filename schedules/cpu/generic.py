"""The schedule for any definition: threaded, and vectorized along the contiguous axis."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.expressions import TeTensor, axes_of, body_of, dtype_of, size_of
from tilery.schedules.common.kernel import Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import Reduction, emit_stages, ignores_axes, streaming_variables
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
    """The vectors handled side by side, and the operations in a task."""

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
        loops.store(loops.allocate(1, "unused"), 0, tensors.constant(0))


def total_type(reduction: TeTensor) -> str:
    """The type that a reduction is accumulated in."""
    reduce, dtype = body_of(reduction), dtype_of(reduction)
    terms = dims.volume(tuple(size_of(axis.dom.extent) for axis in reduce.axis))
    is_sum = dtype == "float32" and isinstance(reduce.combiner.result[0], tirx.Add)
    return "float64" if is_sum and not dims.below(terms, LONG_SUM) else dtype


class _Reduction(Reduction):
    """How a CPU accumulates."""

    kernel: Kernel

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype = total_type(self.tensor)

    def totals(self, count: int) -> loops.Buffer:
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

    def along(self, axis: int, index: Index, finish: Callable[[Index, Expr], None]) -> None:
        """Reduce one output, with the lanes spread along a reduced axis and combined at the end."""
        extent, lanes = self.extents[axis], self.kernel.machine.lanes
        width = lanes if dims.below(extent, 4 * CHAINS * lanes) else CHAINS * lanes
        totals = self.totals(width)
        with ExitStack() as nest:
            others = [extent for number, extent in enumerate(self.extents) if number != axis]
            steps = [nest.enter_context(loops.serial(other, "k")) for other in others]

            def strip(start: Expr, count: int) -> None:
                self._each(
                    count,
                    lambda s: self.add_term(totals, s, index, [*steps[:axis], start + s, *steps[axis:]]),
                )

            _in_strips(tensors.size(0), extent, width, strip)
        total = self.totals(1)
        with loops.serial(width, "slot") as slot:
            loops.store(total, 0, self.combine(loops.load(total, 0), loops.load(totals, slot)))
        finish(index, loops.load(total, 0).astype(self.result_type))


def _in_strips(start: Expr, extent: dims.Size | Expr, width: int, body: Callable[[Expr, int], None]) -> None:
    """Call `body(position, count)` over a range: strips of `width`, and then what is left."""
    if isinstance(extent, int):
        loops.in_vectors(extent, width, lambda offset, count: body(start + offset, count))
        return
    whole, rest = tensors.divide(extent, width)
    with loops.serial(whole, "strip") as strip:
        body(start + strip * width, width)
    with loops.serial(rest, "rest") as step:
        body(start + whole * width + step, 1)


def emit_stage(
    kernel: Kernel, grain: Grain, tensor: TeTensor, out: Operand, reduce: TeTensor | None = None
) -> None:
    """One parallel loop that stores `tensor`, which may read the reduction `reduce` element for element."""
    shape, lanes = out.storage.shape, kernel.machine.lanes
    reduction = None if reduce is None else _Reduction(kernel, reduce)
    looped = tensor if reduce is None else reduce
    streaming = streaming_variables(kernel, looped)
    axes = [axis for axis in out.storage.order if shape[axis] != 1]
    streamed = [axis for axis in axes if streaming and axes_of(looped)[axis] in streaming]
    reduced_axis = None
    if reduction and not streamed:
        long = [n for n, extent in enumerate(reduction.extents) if not dims.below(extent, lanes)]
        reduced_axis = next((n for n in reversed(long) if reduction.variables[n] in streaming), None)
    # A reduction follows its input, which is the larger. A map follows its output, unless that is too short.
    if streamed and (reduction or dims.below(shape[axes[-1]], lanes // 2)):
        axes.append(axes.pop(axes.index(streamed[-1])))
    elif streamed and streamed[-1] != axes[-1]:
        axes.insert(-1, axes.pop(axes.index(streamed[-1])))  # a transposition: keep both sides in cache
    is_flat = tensor.same_as(kernel.result) and ignores_axes(kernel.definition)
    sizes = [shape[axis] for axis in axes]
    extents = [1, 1, *([dims.volume(shape)] if is_flat else sizes)]
    *outer, rows, columns = extents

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
            at = tensors.unravel(column, sizes) if is_flat else [*position, row, column][2:]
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
                    reduction.along(reduced_axis, index_of(first_row + row, start), finish)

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
