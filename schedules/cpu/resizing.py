"""Separable resizing. Where each output reads, and with what weights, is worked out once for each axis."""

import itertools
from functools import partial

from tilery.dsl.filters.resizing import Resize
from tilery.dsl.symbolic import dims
from tilery.schedules.common.expressions import TeTensor, dtype_of, is_reduction, shape_of
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import emit_stages, reductions_under, store_stage
from tilery.schedules.cpu.generic import CHAINS, Grain, emit_stage
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.storage import Storage


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, Resize) or dims.volume(anchor.shape) == 0:
        raise Declined("it is no resize, or is empty")
    return Schedule("separable resize", _emit)


def _emit(kernel: Kernel) -> None:
    emit, output = partial(emit_stage, kernel, Grain(CHAINS)), kernel.output.storage

    def store(tensor: TeTensor, order: tuple[int, ...] = ()) -> None:
        dtype = dtype_of(tensor)
        store_stage(kernel, emit, tensor, Storage.dense(shape_of(tensor), dtype, dtype, order))

    # Each axis is a stage, which reads the one before it and that axis's tables.
    stages = [kernel.unrounded(kernel.definition.heavy[-1])]
    while image := [t.op for t in stages[0].input_tensors if _reads_image(kernel, t.op)]:
        stages.insert(0, image[0])
    tables = (t.op for stage in stages[1:] for t in stage.input_tensors if not _reads_image(kernel, t.op))
    for table in tables:
        for tensor in dict.fromkeys([*reductions_under(table, kernel.operands), table]):
            store(tensor)
    # Resampling the axis that lies in memory is a gather. Its result is kept, and the rest is then vectors.
    # What it reads is kept too, or each tap would gather once for every tap before it.
    lengths = ([shape_of(stage)[axis] for axis in output.long_axes[-1:]] for stage in stages)
    gathers = [old != new for old, new in itertools.pairwise(lengths)]
    for number, stage in enumerate(stages[1:-2]):
        if any(gathers[number : number + 2]) or is_reduction(stage):
            store(stage, output.order)
    emit_stages(kernel, emit)


def _reads_image(kernel: Kernel, tensor: TeTensor) -> bool:
    """Whether `tensor` depends on the image. A table of positions or weights does not."""
    return tensor.same_as(kernel.source(0).te.op) or any(
        _reads_image(kernel, t.op) for t in tensor.input_tensors
    )
