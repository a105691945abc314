"""Replaying a trace from MetaSchedule, for a kernel that only the generic rule takes.

MetaSchedule sees only the reductions, over the arrays as they lie in memory. Its loops are then written
again as a kernel's phases and scratch, and the generic rule finishes with the stages that follow.
"""

import itertools
import json
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
from tvm import s_tir, te, tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common import loops
from tilery.schedules.common.evaluator import Evaluator, Readers
from tilery.schedules.common.expressions import (
    TeTensor,
    axes_of,
    body_of,
    size_of,
)
from tilery.schedules.common.kernel import Declined, Operand, Schedule
from tilery.schedules.common.knobs import TRACED, Choice, is_traced
from tilery.schedules.common.stages import reductions_under, scratch_for
from tilery.schedules.cpu import generic
from tilery.schedules.cpu.functions import INTEGER_FORMS
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.rewriting import Array, Rewriter, without_blocks
from tilery.schedules.definition import Definition
from tilery.schedules.encodings import decode, element_type
from tilery.schedules.storage import Storage

MOST_INLINED = 20_000
"""The most operations in a reduction's term, once the stages that it reads are inlined."""


class _Inliner(Evaluator):
    """An evaluator that binds nothing, and so gives one pure expression, as TE needs."""

    def __init__(self, readers: Readers, calls: set[str]) -> None:
        super().__init__(readers, calls, INTEGER_FORMS)
        self._guarded, self._operations = True, itertools.count()

    def _operation(self, e: Expr, operands: list[Any]) -> Any:
        if next(self._operations) > MOST_INLINED:
            raise Declined("values that are used twice make its expression too large")
        return super()._operation(e, operands)


@dataclass(frozen=True)
class Workload:
    """The IRModule that MetaSchedule schedules: a kernel's reductions, and the storage of each.

    Its parameters are `input0` and so on, and then `reduced0` and so on. `calls` are the intrinsics in it.
    """

    module: Any
    reduced: tuple[Storage, ...]
    calls: set[str]


def _element(array: Any, storage: Storage, index: Index) -> Expr:
    at = storage.in_array(index)
    value = array(*(at[axis] for axis in storage.order))
    return decode(value, storage.encoding, storage.dtype).astype(storage.dtype)


def _reduce(stage: TeTensor, storage: Storage, inliner: Evaluator, name: str) -> Any:
    """A reduction as a TE stage over arrays in their memory order, with its producers inlined."""
    reduce = body_of(stage)
    combiner, dtype = reduce.combiner, storage.encoding
    steps = [te.reduce_axis((tensors.size(0), tensors.size(size_of(a.dom.extent)))) for a in reduce.axis]

    def combine(a: Expr, b: Expr) -> Expr:
        if dtype != storage.dtype:
            return a + b
        return inliner.expression(combiner.result[0], {combiner.lhs[0]: a, combiner.rhs[0]: b}, are_data=True)

    def element(*at: Expr) -> Expr:
        variables = {axes_of(stage)[axis]: i for axis, i in zip(storage.order, at, strict=True)}
        for axis, step in zip(reduce.axis, steps, strict=True):
            variables[axis.var] = (step.var + axis.dom.min).astype(tensors.dtype_of(axis.var))
        identity = combiner.identity_element[0].astype(dtype)
        term = inliner.expression(reduce.source[0], variables).astype(dtype)
        if not isinstance(reduce.condition, tirx.IntImm) or not reduce.condition.value:
            term = tirx.Select(inliner.expression(reduce.condition, variables), term, identity)
        return te.comm_reducer(combine, lambda _: identity)(term, axis=steps)

    return te.compute(tuple(map(tensors.size, storage.array_shape)), element, name=name)


def workload(definition: Definition) -> Workload | None:
    """A kernel's workload, or None if MetaSchedule cannot take it.

    That is so if it has no reduction or a huge one, several results, a manual schedule, or sizes that are
    open or zero.
    """
    shapes = [*(s.whole for s in definition.inputs), *(stage.shape for stage in definition.stages)]
    if len(definition.results) > 1 or any(dims.fixed(shape) is None or 0 in shape for shape in shapes):
        return None
    if definition.has_manual_schedule:
        return None
    made, calls = definition.tensors(), set[str]()
    arrays, readers, reduced = [], {}, list[Storage]()
    for number, storage in enumerate(definition.inputs):
        shape = tuple(map(tensors.size, storage.array_shape))
        arrays.append(te.placeholder(shape, element_type(storage.encoding), f"input{number}"))
        readers[made[number].te.op] = partial(_element, arrays[-1], storage)
    for stage in reductions_under(made[-1].te.op):
        storage = scratch_for(definition, stage, generic.total_type(stage))
        try:
            arrays.append(_reduce(stage, storage, _Inliner(readers, calls), f"reduced{len(reduced)}"))
        except Declined:
            return None
        readers[stage] = partial(_element, arrays[-1], storage)
        reduced.append(storage)
    if not reduced:
        return None
    return Workload(tvm.IRModule({"main": te.create_prim_func(arrays)}), tuple(reduced), calls)


def choice_of(scheduled: Any) -> Choice:
    """A TVM schedule's trace, as a `Choice` that tuning records can hold."""
    trace = json.dumps(scheduled.trace.as_json(), default=lambda number: number.value, separators=(",", ":"))
    return TRACED, ("trace", trace)


def replayed(work: Workload, choice: Choice) -> Any:
    """The TVM schedule that the trace in `choice` makes of the workload."""
    scheduled = s_tir.Schedule(work.module, seed=1, error_render_level="none")
    s_tir.Trace.apply_json_to_schedule(json.loads(str(dict(choice).get("trace"))), scheduled)
    return scheduled


def schedule_from(definition: Definition, choice: Choice) -> Schedule | None:
    """The schedule for the trace in `choice`, or None if it holds none that applies to this kernel."""
    if not is_traced(choice) or (work := workload(definition)) is None:
        return None
    try:
        function = without_blocks(replayed(work, choice).mod["main"])
    except (RuntimeError, ValueError, TypeError, LookupError):  # the trace is damaged, or is another's
        return None
    return Schedule("MetaSchedule", partial(_emit, work, function), choice=choice)


@dataclass(frozen=True)
class _Narrowed(Operand):
    """A reduction's result, which may be stored in float64 and is converted to its own type as it is read."""

    def load(self, index: Index) -> Expr:
        return super().load(index).astype(self.storage.dtype)


@dataclass(frozen=True)
class _Raw:
    """An array as it lies in memory. The workload decodes its elements."""

    buffer: loops.Buffer
    shape: tuple[Expr, ...]

    def load(self, index: Index) -> Expr:
        return loops.load(self.buffer, tensors.ravel(index, self.shape))

    def store(self, index: Index, value: Expr) -> None:
        loops.store(self.buffer, tensors.ravel(index, self.shape), value)


def _emit(work: Workload, function: Any, kernel: Kernel) -> None:
    inputs: list[Tensor] = kernel.tensors[: len(kernel.definition.inputs)]
    memory = [kernel.operands[tensor.te.op].buffer for tensor in inputs]
    result = kernel.result
    for stage, storage in zip(reductions_under(result), work.reduced, strict=True):
        memory.append(kernel.shared(dims.volume(storage.shape), "reduced", element_type(storage.encoding)))
        kernel.operands[stage] = _Narrowed(memory[-1], storage)
    kernel.calls |= work.calls
    arrays: dict[int, Array] = {
        p.id_: _Raw(m, tuple(p.shape)) for p, m in zip(function.params, memory, strict=True)
    }
    Rewriter(kernel, arrays, evaluates=False).write(function.body)
    generic.emit_stage(kernel, generic.Grain(), result, kernel.output)
