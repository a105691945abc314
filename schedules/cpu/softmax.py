"""Softmax along contiguous rows. A row's exponentials stay in cache, so each is computed once."""

import functools
import math
import operator
from collections.abc import Callable
from functools import partial

from tvm import tirx

from tilery.dsl.filters.reduction import Softmax
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu import functions
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

LONGEST_ROW = 8192
"""It fits the first cache, and a lane's sum stays short enough for float32."""
TASK_VALUES = 4096
"""Enough to hide a task's index arithmetic."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, Softmax) or anchor.op.log or len(anchor.op.axes) != 1:
        raise Declined("it is no softmax along one axis")
    (axis,), x = anchor.op.axes, definition.inputs[anchor.sources[0]]
    length = x.shape[axis]
    if not isinstance(length, int) or not 2 * machine.lanes <= length <= LONGEST_ROW or 0 in x.shape:
        raise Declined("its rows are short, very long, or of an open length")
    if not (x.is_contiguous_along(axis) and definition.output.is_contiguous_along(axis)):
        raise Declined("its rows do not lie side by side")
    return Schedule("softmax", partial(_emit, axis, length))


def _emit(axis: int, length: int, kernel: Kernel) -> None:
    x, lanes, block = kernel.source(0), kernel.machine.lanes, ceil_div(TASK_VALUES, length)
    others = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    rows = dims.volume(others)

    def folded(combine: Callable[[Expr, Expr], Expr], start: float, term: Callable[[Expr], Expr]) -> Expr:
        totals = loops.allocate(lanes, "totals")
        with loops.lanes(lanes) as lane:
            loops.store(totals, lane, tensors.constant(start))

        def add(first: Expr, count: int) -> None:
            with loops.lanes(count) as lane:
                loops.store(totals, lane, combine(term(first + lane), loops.load(totals, lane)))

        loops.in_vectors(length, lanes, add)
        return loops.bind(functools.reduce(combine, (loops.load(totals, lane) for lane in range(lanes))))

    with kernel.parallel_loop([ceil_div(rows, block)], 16 * dims.volume(x.shape)) as (task,):
        powers = kernel.scratch(length, "powers")
        with loops.serial(loops.block_extent(task * block, block, rows), "row") as row:
            start = [loops.bind(i, "at") for i in tensors.unravel(task * block + row, others)]

            def index(position: Expr) -> Index:
                return tensors.replaced(start, [axis], [position])

            def power(position: Expr) -> Expr:
                value = loops.bind(functions.exp(loops.bind(kernel.read(x, index(position)) - largest)))
                loops.store(powers, position, value)
                return value

            # A NaN that the maximum drops still reaches the sum.
            largest = folded(tirx.Max, -math.inf, lambda position: kernel.read(x, index(position)))
            scale = loops.bind(1 / folded(operator.add, 0, power))
            loops.each_lane(
                length, lanes, lambda i: kernel.finish_anchor(index(i), loops.load(powers, i) * scale)
            )
