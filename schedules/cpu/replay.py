"""A kernel with no template, scheduled by a trace that MetaSchedule found.

MetaSchedule sees only the reductions, over the arrays as they lie in memory. Its loops are then written
again as a kernel's phases and scratch, and the generic rule finishes with the stages that follow.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tvm
import tvm_ffi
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
from tilery.schedules.cpu.kernel import PARALLEL_WORK, Kernel
from tilery.schedules.definition import Definition, decode, element_type
from tilery.schedules.storage import Storage

STACK_ELEMENTS = 256
"""A tile this small goes on the stack, where LLVM can keep it in registers."""
MOST_INLINED = 20_000
"""Operations in the term of a reduction."""


class _Inliner(Evaluator):
    """Gives one expression, with no statement before it, as TE needs."""

    def __init__(self, readers: Readers, calls: set[str]) -> None:
        super().__init__(readers, calls, INTEGER_FORMS)
        self._guarded, self._operations = True, itertools.count()

    def _operation(self, e: Expr, operands: list[Any]) -> Any:
        if next(self._operations) > MOST_INLINED:
            raise Declined("values that are used twice make its expression too large")
        return super()._operation(e, operands)


@dataclass(frozen=True)
class Workload:
    """What MetaSchedule schedules. Its parameters are `input0` and so on, and then `reduced0` and so on."""

    module: Any
    reduced: tuple[Storage, ...]
    calls: set[str]


def _element(array: Any, storage: Storage, index: Index) -> Expr:
    at = storage.in_array(index)
    value = array(*(at[axis] for axis in storage.order))
    return decode(value, storage.encoding, storage.dtype).astype(storage.dtype)


def _reduce(stage: TeTensor, storage: Storage, inliner: Evaluator, name: str) -> Any:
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
    """None if the kernel has no reduction or a huge one, several results, or sizes that are open or zero."""
    shapes = [*(s.whole for s in definition.inputs), *(stage.shape for stage in definition.stages)]
    if len(definition.results) > 1 or any(dims.fixed(shape) is None or 0 in shape for shape in shapes):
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
    trace = json.dumps(scheduled.trace.as_json(), default=lambda number: number.value, separators=(",", ":"))
    return TRACED, ("trace", trace)


def replayed(work: Workload, choice: Choice) -> Any:
    scheduled = s_tir.Schedule(work.module, seed=1, error_render_level="none")
    s_tir.Trace.apply_json_to_schedule(json.loads(str(dict(choice).get("trace"))), scheduled)
    return scheduled


def schedule_from(definition: Definition, choice: Choice) -> Schedule | None:
    """None unless `choice` holds a trace that applies to this kernel."""
    if not is_traced(choice) or (work := workload(definition)) is None:
        return None
    try:
        module, passes = replayed(work, choice).mod, s_tir.transform
        for step in (
            passes.CanonicalizeLoop(),
            passes.LowerInitBlock(),
            passes.PlanAndUpdateBufferAllocationLocation(),
            passes.ConvertBlocksToOpaque(),
            passes.CompactBufferAllocation(),
            passes.LowerOpaqueBlock(),
            tirx.transform.FlattenBuffer(),
        ):
            module = step(module)
    except (RuntimeError, ValueError, TypeError, LookupError):  # the trace is damaged, or is another's
        return None
    return Schedule("MetaSchedule", partial(_emit, work, module["main"].body), choice=choice)


@dataclass(frozen=True)
class _Narrowed(Operand):
    """A sum that may be held in float64."""

    def load(self, index: Index) -> Expr:
        return super().load(index).astype(self.storage.dtype)


def _emit(work: Workload, body: Any, kernel: Kernel) -> None:
    inputs: list[Tensor] = kernel.tensors[: len(kernel.definition.inputs)]
    buffers = {f"input{n}": kernel.operands[tensor.te.op].buffer for n, tensor in enumerate(inputs)}
    result = kernel.result
    for n, (stage, storage) in enumerate(zip(reductions_under(result), work.reduced, strict=True)):
        buffer = kernel.shared(dims.volume(storage.shape), "reduced", element_type(storage.encoding))
        buffers[f"reduced{n}"] = buffer
        kernel.operands[stage] = _Narrowed(buffer, storage)
    kernel.calls |= work.calls
    _Rewriter(kernel, buffers).phases(body)
    generic.emit_stage(kernel, generic.Grain(), result, kernel.output)


def _steps(statement: Any) -> int:
    """How many statements it comes to once it is unrolled."""
    if isinstance(statement, tirx.For):
        is_one = statement.kind == tirx.ForKind.VECTORIZED
        return _steps(statement.body) * (1 if is_one else int(getattr(statement.extent, "value", 2**30)))
    if isinstance(statement, tirx.SeqStmt):
        return sum(map(_steps, statement.seq))
    return _steps(statement.then_case) if isinstance(statement, tirx.IfThenElse) else 1


@dataclass
class _Rewriter:
    """Writes lowered statements again with the kernel's builder. Buffers are known by their names."""

    kernel: Kernel
    buffers: dict[str, loops.Buffer]
    variables: dict[Expr, Expr] = field(default_factory=dict)
    unroll_limit: int = 0

    def _expression(self, expression: Expr) -> Expr:
        def replace(variable: Expr) -> Expr:
            return self.buffers[variable.name] if tirx.is_buffer_var(variable) else self.variables[variable]

        return tvm_ffi.structural_map(expression, (tirx.Var, replace))

    def _each(self, statement: Any) -> Iterator[Any]:
        """The statements of a sequence, with the unroll limit in force for each."""
        if isinstance(statement, tirx.SeqStmt):
            for part in statement.seq:
                yield from self._each(part)
        elif isinstance(statement, tirx.AttrStmt):
            outer = self.unroll_limit
            if statement.attr_key == "pragma_auto_unroll_max_step":
                self.unroll_limit = int(statement.value)
            yield from self._each(statement.body)
            self.unroll_limit = outer
        elif not isinstance(statement, tirx.DeclBuffer):
            yield statement

    def phases(self, body: Any) -> None:
        for statement in self._each(body):
            if isinstance(statement, tirx.AllocBuffer):
                self.buffers[statement.buffer.name] = self.kernel.shared(*_allocation(statement))
                continue
            is_shared = isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL
            tasks = int(statement.extent) if is_shared else 1
            work = self.kernel.definition.flops if is_shared else PARALLEL_WORK - 1
            with self.kernel.parallel_loop([tasks], work) as (task,):
                tvm_ffi.structural_walk(statement, (tirx.AllocBuffer, self._reserve))
                if is_shared:
                    self.variables[statement.loop_var] = task.astype(tensors.dtype_of(statement.loop_var))
                self._write(statement.body if is_shared else statement)

    def _reserve(self, statement: Any) -> None:
        count, name, dtype = _allocation(statement)
        allocate = self.kernel.scratch if count > STACK_ELEMENTS else loops.allocate
        self.buffers[name] = allocate(count, name, dtype)

    def _write(self, body: Any) -> None:
        for statement in self._each(body):
            if isinstance(statement, tirx.For):
                with self._loop(statement) as variable:
                    self.variables[statement.loop_var] = variable.astype(tensors.dtype_of(statement.loop_var))
                    self._write(statement.body)
            elif isinstance(statement, tirx.IfThenElse) and statement.else_case is None:
                loops.branch(self._expression(statement.condition), partial(self._write, statement.then_case))
            elif isinstance(statement, tirx.BufferStore):
                index, value = map(self._expression, (statement.indices[0], statement.value))
                loops.store(self.buffers[statement.buffer.name], index.astype("int64"), value)
            elif not isinstance(statement, tirx.AllocBuffer):
                raise NotImplementedError(f"a kernel cannot hold MetaSchedule's {type(statement).__name__}")

    def _loop(self, loop: Any) -> contextlib.AbstractContextManager[Expr]:
        if loop.kind == tirx.ForKind.VECTORIZED:
            return loops.lanes(int(loop.extent))
        unrolls = loop.kind == tirx.ForKind.UNROLLED or _steps(loop) <= self.unroll_limit
        frame: contextlib.AbstractContextManager[Expr]
        frame = (loops.unrolled if unrolls else loops.serial)(int(loop.extent), "step")
        return frame


def _allocation(statement: Any) -> tuple[int, str, str]:
    buffer = statement.buffer
    return int(buffer.shape[0]), str(buffer.name), str(buffer.dtype)
