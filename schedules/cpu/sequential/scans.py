"""Kernels that walk along one axis: running totals, and scattering."""

from collections.abc import Callable

from tilery.dsl.filters.indexing import GatherGradient, entry
from tilery.dsl.filters.scanning import Cumulative
from tilery.dsl.filters.scattering import Scatter, position_of
from tilery.dsl.filters.sweeps import Sweep
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Operand
from tilery.schedules.common.sweeps import SweepWriter
from tilery.schedules.cpu.generic import Grain, emit_stage
from tilery.schedules.cpu.kernel import Kernel

SWEPT_VECTORS = 4
"""Side by side in a sweep, to hide the latency of each step behind the others."""


def cumulative(op: Cumulative, kernel: Kernel) -> None:
    (x,), axis = kernel.source_operands(), op.axis
    shape, dtype = x.storage.shape, x.storage.dtype
    wide = "float64" if dtype == "float32" and op.how != "log_sum_exp" else dtype
    with kernel.parallel_loop([*shape[:axis], *shape[axis + 1 :]], dims.volume(shape)) as others:
        total = loops.Variable(tensors.constant(op.start, wide))
        with loops.sequential(shape[axis], "k") as k:
            index = (*others[:axis], tensors.size(shape[axis] - 1) - k if op.reverse else k, *others[axis:])
            before = total.get()
            total.set(op.combine(before, loops.bind(x.load(index).astype(wide))))
            kernel.output.store(index, (before if op.exclusive else total.get()).astype(dtype))


def sweep(op: Sweep, kernel: Kernel) -> None:
    def each_task(counts: dims.Shape, task: Callable[[Index], None]) -> None:
        with kernel.parallel_loop(counts, kernel.definition.flops) as position:
            task(position)

    SweepWriter(op, kernel, kernel.machine.lanes, SWEPT_VECTORS).emit(each_task)


def scatter(op: Scatter, kernel: Kernel) -> None:
    _, indices, updates = kernel.source_operands()
    _scatter(kernel, op, kernel.source(0), indices, updates, position_of)


def gather_gradient(op: GatherGradient, kernel: Kernel) -> None:
    updates, indices = kernel.source_operands()
    zeros = tensors.compute(op.target, lambda _: tensors.constant(0))
    _scatter(kernel, Scatter(op.axis, "sum"), zeros, indices, updates, entry)


def _scatter(
    kernel: Kernel,
    op: Scatter,
    x: Tensor,
    indices: Operand,
    updates: Operand,
    position: Callable[[Expr, dims.Size], Expr],
) -> None:
    """One thread takes all the indices of a row in order, so that repeated ones give the same bits."""
    out, axis = kernel.output, op.axis
    emit_stage(kernel, Grain(), tensors.compute(x.shape, x.__getitem__).te.op, out)
    with (
        kernel.parallel_loop(x.shape[:axis], dims.volume(updates.storage.shape)) as outer,
        loops.nest(indices.storage.shape) as k,
    ):
        at = loops.bind(position(loops.bind(indices.load(k)), x.shape[axis]))
        with loops.only_if(tensors.within(at, x.shape[axis])), loops.nest(x.shape[axis + 1 :]) as inner:
            old, new = out.load((*outer, at, *inner)), updates.load((*outer, *k, *inner))
            out.store((*outer, at, *inner), op.combine(loops.bind(old), loops.bind(new)))
