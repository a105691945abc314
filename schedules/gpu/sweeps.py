"""Scans and reductions over tuples on a GPU: a thread for each position on the independent axes."""

from collections.abc import Callable

from tilery.dsl.filters.sweeps import Sweep
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Index
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.sweeps import SweepWriter
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.kernel import Kernel
from tilery.schedules.machine import Machine


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    op = definition.stages[-1].op
    if not isinstance(op, Sweep) or 0 in definition.output.shape:
        raise Declined("it is no scan or reduction over tuples")

    def emit(kernel: Kernel) -> None:
        def each_task(counts: Shape, task: Callable[[Index], None]) -> None:
            kernel.each(dims.volume(counts), lambda position: task(tensors.unravel(position, counts)))

        SweepWriter(op, kernel, 1, 1).emit(each_task)

    return Schedule("one pass in order", emit)
