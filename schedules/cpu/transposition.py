"""Kernels that change the contiguous axis, such as from NCHW to NHWC. They transpose squares of vectors."""

import dataclasses
from collections.abc import Callable
from functools import partial

from tilery.dsl.filters.indexing import Transpose
from tilery.dsl.filters.reshaping import Reshaping
from tilery.dsl.operation import Access
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common.kernel import Declined, Operand, Rule, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.loops import Span
from tilery.schedules.cpu.blocking import block_of
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.squares import LARGEST_SIDE, copy_transposed
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.permutations import Order, follow_order
from tilery.schedules.storage import Storage, channels_last

LONG_SIDE, SHORT_SIDE = 256, 32
"""The sides of a task's block.

The shorter axis has the larger stride, and many such rows would evict each other.
"""
LEAST_VALUES = 4096
"""The smallest result that is worth a transposition.

A smaller one stays in L1, where scattered stores cost little.
"""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    output, volume = definition.output, dims.volume(definition.output.shape)
    orders = {n: s.order for n, s in enumerate(definition.inputs) if dims.volume(s.shape) == volume}
    for position, stage in enumerate(definition.stages, len(definition.inputs)):
        source = next((n for n in stage.sources if n in orders), None)
        if not isinstance(stage.op, Transpose | Reshaping) and stage.op.access is not Access.POINTWISE:
            raise Declined("it is not made of transpositions, reshapes and pointwise ops")
        if source is not None and isinstance(stage.op, Transpose | Reshaping):
            orders[position] = follow_order(
                stage.op, orders[source], definition.shape_at(source), stage.shape
            )[0]
        elif source is not None and definition.shape_at(source) == stage.shape:
            orders[position] = orders[source]
    order = orders.get(definition.results[0], output.order)
    if output.dtype not in ("float32", "int8", "uint8") or not _is_transposed(order, output):
        raise Declined("it keeps the axis that lies in memory, or that is short")
    return Schedule("transposition", partial(_emit_result, order))


def _runs(order: Order, output: Storage) -> tuple[list[int], list[int]]:
    """The innermost axes of an input in `order`, and those of the output.

    Each is the longest run of axes that are adjacent in both, and so can be one loop.
    """
    read, written = ([axis for axis in own if output.shape[axis] != 1] for own in (order, output.order))

    def run(own: list[int], other: list[int]) -> list[int]:
        end, count = other.index(own[-1]) + 1, 1
        while count < end and own[-count - 1 :] == other[end - count - 1 : end]:
            count += 1
        return own[-count:]

    return (run(read, written), run(written, read)) if read else ([], [])


def _is_transposed(order: Order, output: Storage) -> bool:
    """Whether the contiguous axes of `order` and of the output differ, and both can fill a square."""
    read, written = _runs(order, output)
    sizes = (dims.volume(tuple(output.shape[axis] for axis in run)) for run in (read, written))
    is_short = any(dims.below(size, LARGEST_SIDE) for size in sizes)
    return read != written and not is_short and 0 not in output.shape


def _emit_result(order: Order, kernel: Kernel) -> None:
    _emit(kernel, order, lambda index: kernel.evaluator().element(kernel.result, index))


def _emit(kernel: Kernel, order: Order, read: Callable[[Index], Expr]) -> None:
    """The parallel loop that stores `read(index)` to the output, with loads contiguous in `order`."""
    output, shape = kernel.output, kernel.output.storage.shape
    runs = _runs(order, output.storage)
    outer = [axis for axis in output.storage.order if axis not in (*runs[0], *runs[1])]
    sizes = [tuple(shape[axis] for axis in run) for run in runs]
    totals = [dims.volume(run) for run in sizes]
    way = 1 if dims.typical(totals[0], LONG_SIDE**2) >= dims.typical(totals[1], LONG_SIDE**2) else -1
    blocks = [
        block_of(total, most, 2 * LARGEST_SIDE)
        for total, most in zip(totals, (LONG_SIDE, SHORT_SIDE)[::way], strict=True)
    ]
    counts = [*(shape[axis] for axis in outer), *list(map(ceil_div, totals, blocks))[::way]]
    with kernel.parallel_loop(counts, dims.volume(shape)) as (*position, first, second):
        rows, columns = map(Span.of, (first, second)[::way], blocks, totals)

        def index(i: Expr, j: Expr) -> Index:
            at = (
                *position,
                *tensors.unravel(rows.start + i, sizes[0]),
                *tensors.unravel(columns.start + j, sizes[1]),
            )
            return tensors.replaced((0,) * len(shape), [*outer, *runs[0], *runs[1]], at)

        copy_transposed(
            kernel.machine.lanes,
            rows,
            columns,
            lambda *at: read(index(*at)).astype("float32"),
            lambda i, j, v: output.store(index(i, j), v.astype(output.storage.dtype)),
        )


def by_way_of_channels_last(
    spatial_rule: Rule,
    definition: Definition,
    machine: Machine,
    knobs: Knobs,
) -> Schedule:
    """The schedule of `spatial_rule`. For a large NCHW result it writes NHWC scratch, and transposes that."""
    anchor, output = definition.anchor, definition.output
    order = channels_last(len(output.shape))
    is_image = (
        anchor is not None
        and anchor.op.spatial
        and anchor.shape == output.shape
        and output.dtype == "float32"
    )
    is_permuted = is_image and bool(
        definition.permutations_between(definition.heavy[-1], definition.results[0])
    )
    is_small = dims.below(dims.volume(output.shape), LEAST_VALUES)
    if (
        not is_image
        or is_permuted
        or is_small
        or len(definition.outputs) > 1
        or not _is_transposed(order, output)
    ):
        return spatial_rule(definition, machine, knobs)
    storage = Storage.dense(output.shape, "float32", "float32", order)
    schedule = spatial_rule(dataclasses.replace(definition, outputs=(storage,)), machine, knobs)

    def emit(kernel: Kernel) -> None:
        result, staged = kernel.output, Operand(kernel.shared(dims.volume(output.shape), "image"), storage)
        kernel.outputs = [staged]
        schedule.emit(kernel)
        kernel.outputs = [result]
        _emit(kernel, order, staged.load)

    return dataclasses.replace(schedule, emit=emit)
