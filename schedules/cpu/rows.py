"""Layer norm, RMS norm and softmax along contiguous rows. A row stays in cache for all of its passes."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tvm import tirx

from tilery.dsl.filters.reduction import Softmax
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import reductions_under, row_axis
from tilery.schedules.cpu import functions
from tilery.schedules.cpu.generic import CpuReduction, folded
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.tile import INTERLEAVED
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

LONGEST_ROW = 8192
"""The longest row of a softmax. It fits L1, and a lane's sum stays short enough for float32."""
TASK_VALUES = 4096
"""The fewest values in a task, enough to hide its index arithmetic."""
USUAL_ROW = 256
"""What an open row length is taken to be, to size the tasks."""
VALUE_WORK = 8
"""About the operations for each value over all passes, to decide whether threads pay."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None or (axis := row_axis(anchor.op)) is None:
        raise Declined("it is no norm or softmax along one axis")
    x = definition.input_behind(anchor.sources[0])
    length = x.shape[axis]
    if dims.below(length, machine.lanes) or 0 in x.shape:
        raise Declined("its rows are shorter than a vector")
    if not x.is_contiguous_along(axis):
        raise Declined("its rows do not lie side by side")
    if isinstance(anchor.op, Softmax) and dims.below(length, LONGEST_ROW + 1):
        return Schedule("softmax", partial(_each_row, axis, _log_softmax if anchor.op.log else _softmax))
    return Schedule("rows", partial(_each_row, axis, _by_definition))


@contextmanager
def row_statistics(kernel: Kernel, position: int, index: Index) -> Iterator[None]:
    """A scope in which the reductions of one row are known, so that its elements can be read.

    The row is the one through `index`, of the norm or softmax at `position`.
    """
    stage = kernel.definition.stage_at(position)
    axis = row_axis(stage.op if stage else None)
    assert axis is not None
    start = tensors.replaced(index, [axis], [tensors.size(0)])
    with kernel.knowing() as known:
        for tensor in reductions_under(kernel.tensors[position].te.op, kernel.operands):
            known[tensor] = CpuReduction(kernel, tensor).along([0], start)
        yield


def _each_row(axis: int, emit_row: Callable[[Kernel, int, Index], None], kernel: Kernel) -> None:
    assert kernel.definition.anchor is not None
    x = kernel.definition.input_behind(kernel.definition.anchor.sources[0])
    outer = [other for other in x.order if other != axis]
    sizes = tuple(x.shape[other] for other in outer)
    rows, block = dims.volume(sizes), ceil_div(TASK_VALUES, dims.typical(x.shape[axis], USUAL_ROW))
    with (
        kernel.parallel_loop([ceil_div(rows, block)], VALUE_WORK * dims.volume(x.shape)) as (task,),
        loops.serial(loops.block_extent(task * block, block, rows), "row") as row,
    ):
        at = tensors.unravel(task * block + row, sizes)
        emit_row(kernel, axis, tensors.replaced((tensors.size(0),) * len(x.shape), outer, at))


def _by_definition(kernel: Kernel, axis: int, start: Index) -> None:
    """Write one row of any norm or softmax, by evaluating the op's own definition."""
    anchor = kernel.definition.heavy[-1]

    def write(position: Expr) -> None:
        index = tensors.replaced(start, [axis], [position])
        kernel.finish_anchor(index, kernel.evaluator().element(kernel.unrounded(anchor), index))

    with row_statistics(kernel, anchor, start):
        loops.Span.whole(kernel.source(0).shape[axis]).each_lane(kernel.machine.lanes, write)


def _softmax(kernel: Kernel, axis: int, start: Index) -> None:
    """Write one row of a softmax. The exponentials are kept on the stack, so each is computed once."""
    x, lanes = kernel.source(0), kernel.machine.lanes
    row = loops.Span.whole(x.shape[axis])
    powers = loops.allocate(row.count, "powers")

    def index(position: Expr) -> Index:
        return tensors.replaced(start, [axis], [position])

    def power(position: Expr) -> Expr:
        value = loops.bind(functions.exp_of_negative(loops.bind(kernel.read(x, index(position)) - largest)))
        loops.store(powers, position, value)
        return value

    # A NaN that the maximum drops still reaches the sum.
    largest = reduce_span(row, lanes, tirx.Max, -math.inf, lambda position: kernel.read(x, index(position)))
    scale = loops.bind(1 / reduce_span(row, lanes, operator.add, 0, power))
    row.each_lane(lanes, lambda i: kernel.finish_anchor(index(i), loops.load(powers, i) * scale))


def _log_softmax(kernel: Kernel, axis: int, start: Index) -> None:
    """Write one row of a log-softmax, as `x - max - log1p(Σ exp(x - max) - 1)`.

    Elements equal to the maximum are counted and not exponentiated, as in the op's definition. That keeps the
    digits of a result near zero.
    """
    x, lanes = kernel.source(0), kernel.machine.lanes
    row = loops.Span.whole(x.shape[axis])

    def index(position: Expr) -> Index:
        return tensors.replaced(start, [axis], [position])

    def shifted(position: Expr) -> Expr:
        return loops.bind(kernel.read(x, index(position)) - largest)

    def small_power(position: Expr) -> Expr:
        value = shifted(position)
        return loops.bind(tensors.select(value == 0, 0, functions.exp_of_negative(value)))

    largest = reduce_span(row, lanes, tirx.Max, -math.inf, lambda position: kernel.read(x, index(position)))
    peaks = reduce_span(row, lanes, operator.add, 0, lambda i: tensors.converted(shifted(i) == 0, "float32"))
    excess = loops.bind(peaks - 1 + reduce_span(row, lanes, operator.add, 0, small_power))
    log_total = loops.bind(kernel.evaluator().expression(tensors.log1p(excess), {}))
    row.each_lane(lanes, lambda i: kernel.finish_anchor(index(i), shifted(i) - log_total))


def reduce_span(
    span: loops.Span,
    lanes: int,
    combine: Callable[[Expr, Expr], Expr],
    start: float,
    term: Callable[[Expr], Expr],
) -> Expr:
    """Combine `term(offset)` over a span, a vector at a time."""
    width = lanes if isinstance(span.count, int) and span.count < 4 * lanes else INTERLEAVED * lanes
    totals = loops.allocate(width, "totals")
    loops.fill(totals, width, width, start)

    def add(first: Expr, count: int) -> None:
        with loops.lanes(count) as lane:
            loops.store(totals, lane, combine(term(first + lane), loops.load(totals, lane)))

    if isinstance(span.count, int) or isinstance(span.total, int):
        span.in_vectors(width, add)
    else:  # what is left of an open length may hold a whole vector
        with loops.serial(pairs := loops.bind(tensors.divide(span.count, width)[0], "whole"), "vector") as n:
            add(n * width, width)
        rest = loops.Span(pairs * width, span.count - pairs * width)
        rest.in_vectors(lanes, lambda first, count: add(rest.start + first, count))
    return loops.bind(folded(totals, width, lanes, combine))
