"""Bringing a PrimFunc that a pass made or edited into the form that Tilery's own kernels have.

That form takes the inputs, the open sizes and the outputs, in this order. Its body declares a flat view of
each tensor, allocates its scratch, and then has one loop for each phase.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import s_tir, te, tirx

from tilery.dsl.errors import GraphError, UnsupportedError
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Symbol
from tilery.schedules.common import loops
from tilery.schedules.common.foreign import SERIAL, find_all, substituted
from tilery.schedules.common.loops import is_scratch
from tilery.schedules.machine import Machine
from tilery.schedules.module.dataflow import RelaxType

_NEEDS_RUNTIME = ("tvm_call_", "call_packed", "call_cpacked", "TVMBackend", "tvm_throw", "tvm_stack_")


def copying(source: RelaxType, result: RelaxType) -> Any:
    """A PrimFunc that copies a tensor's elements, in order, into one of any shape."""
    given = te.placeholder(tuple(map(tensors.size, source.shape)), source.dtype, "source")

    def element(*index: Any) -> Any:
        if source.shape == result.shape:
            return given(*index)
        return given(*tensors.unravel(tensors.ravel(index, result.shape), source.shape))

    return te.create_prim_func([given, te.compute(tuple(map(tensors.size, result.shape)), element, "copy")])


def conformed(
    function: Any, operands: Sequence[Any], output_count: int, machine: Machine
) -> tuple[Any, tuple[Symbol, ...]]:
    """The function in Tilery's form, and the open sizes that it takes.

    Args:
        operands: For each parameter, the `RelaxType` or the scalar that the call gives it.
    """
    with tensors.size_variables() as sizes:
        function = _specialized(function, operands)
    buffers = list(function.params)
    inputs, outputs = buffers[:-output_count], buffers[-output_count:]
    function = tirx.PrimFunc([*inputs, *sizes.values(), *outputs], function.body, attrs=function.attrs)
    function = _flat(_without_blocks(_parallelized(function, machine)))
    if undefined := tirx.analysis.undefined_vars(function.body, list(function.params)):
        raise GraphError(f"it uses the variable {undefined[0].name!r}, which nothing defines")
    _require_self_contained(function.body)
    views, statements = _views_and_rest(function)
    _require_read_only(views[: len(inputs)], loops.sequence_of(statements))
    body = loops.sequence_of([*views, *_in_phases(statements, machine)])
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    return tirx.PrimFunc(function.params, root, attrs=function.attrs), tuple(sizes)


def _specialized(function: Any, operands: Sequence[Any]) -> Any:
    """The function with the call's values for its scalar parameters, and for its buffers' sizes."""
    pairs = list(zip(function.params, operands, strict=True))
    known = [(parameter, given) for parameter, given in pairs if not isinstance(given, RelaxType)]
    buffers = [(parameter, given) for parameter, given in pairs if isinstance(given, RelaxType)]
    known += [pair for buffer, given in buffers for pair in zip(buffer.shape, given.shape, strict=False)]
    values = {}
    for variable, value in known:
        if isinstance(variable, tirx.Var) and variable.id_ not in values:
            dtype = tensors.dtype_of(variable)
            is_open = isinstance(value, dims.Dim)
            values[variable.id_] = tensors.size(value).astype(dtype) if is_open else tirx.const(value, dtype)
    bare = tirx.PrimFunc([buffer for buffer, _ in buffers], function.body, attrs=function.attrs)
    return substituted(bare, values)


def _parallelized(function: Any, machine: Machine) -> Any:
    """The function with the outer loops of each unscheduled block made parallel, where TVM finds it safe."""
    blocks = find_all(function.body, s_tir.SBlock)
    if not any(block.iter_vars for block in blocks) or any(
        loop.kind != SERIAL for loop in find_all(function.body, tirx.For)
    ):
        return function
    schedule = s_tir.Schedule(function, error_render_level="none")
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        axes = schedule.get(block).iter_vars
        spatial = len(list(itertools.takewhile(lambda axis: axis.iter_type == axis.DataPar, axes)))
        outer = list(schedule.get_loops(block))[:spatial]
        if machine.vectorizes_loops and len(outer) == len(axes) > 1:
            outer.pop()  # for the compiler to vectorize
        if outer:
            with contextlib.suppress(s_tir.ScheduleError):
                schedule.parallel(schedule.fuse(*outer))
    return schedule.mod["main"]


def _transformed(function: Any, *passes: Callable[[], Any]) -> Any:
    module = tvm.IRModule({"kernel": function})
    for make in passes:
        module = make()(module)
    return module["kernel"]


def _without_blocks(function: Any) -> Any:
    passes = s_tir.transform
    lowering = passes.LowerInitBlock, passes.ConvertBlocksToOpaque, passes.LowerMatchBuffer
    return _transformed(function, *lowering, passes.LowerOpaqueBlock)


def _flat(function: Any) -> Any:
    """The function with every access made by one index, and to a parameter only through a flat view."""
    parameters = {parameter.id_ for parameter in function.params}
    accessed = [load.source for load in find_all(function.body, tvm.ir.TensorLoad)]
    accessed += [
        statement.buffer for statement in find_all(function.body, (tirx.BufferStore, tirx.AllocBuffer))
    ]
    # Flattening what is flat already would disguise its vector indices as gathers.
    if any(buffer.id_ in parameters or len(buffer.shape) != 1 for buffer in accessed):
        return _transformed(function, tirx.transform.FlattenBuffer)
    return function


def _require_self_contained(body: Any) -> None:
    for call in find_all(body, tvm.ir.Call):
        if not isinstance(call.op, tvm.ir.Op):
            raise UnsupportedError("it calls another function, which must be inlined first")
        if any(word in call.op.name for word in _NEEDS_RUNTIME):
            raise UnsupportedError(f"it uses {call.op.name}, but a kernel cannot call TVM's runtime")
    if found := find_all(body, (tirx.AssertStmt, tirx.Return)):
        raise UnsupportedError(f"it has a {type(found[0]).__name__}, but a kernel cannot stop early")


def _views_and_rest(function: Any) -> tuple[list[Any], list[Any]]:
    """The declaration of one flat view for each tensor parameter, and the body's other statements."""
    rest, views, duplicates = loops.statements_of(function.body), [], dict[int, Any]()
    for parameter in filter(tirx.is_buffer_var, function.params):
        own = [
            statement
            for statement in rest
            if isinstance(statement, tirx.DeclBuffer)
            and tensors.identical(statement.data, parameter.data)
            and str(statement.buffer.dtype) == str(parameter.dtype)
            and tensors.identical(statement.buffer.elem_offset, parameter.elem_offset)
        ]
        unused = tirx.decl_buffer((1,), str(parameter.dtype), f"{parameter.name}_flat", layout=None)
        views.append(own[0] if own else tirx.DeclBuffer(unused, data=parameter.data))
        duplicates |= {statement.buffer.id_: own[0].buffer for statement in own[1:]}
        rest = [statement for statement in rest if not any(map(statement.same_as, own))]
    return views, [substituted(statement, duplicates) for statement in rest]


def _require_read_only(views: Sequence[Any], body: Any) -> None:
    inputs = {variable.id_ for view in views for variable in (view.buffer, *find_all(view.data, tirx.Var))}
    for view in find_all(body, tirx.DeclBuffer):
        if any(variable.id_ in inputs for variable in find_all(view.data, tirx.Var)):
            inputs.add(view.buffer.id_)
    for store in find_all(body, tirx.BufferStore):
        if store.buffer.id_ in inputs:
            raise GraphError(f"it writes to its input {store.buffer.name!r}, but call_tir must be pure")


def _in_phases(statements: list[Any], machine: Machine) -> list[Any]:
    """The allocations of shared scratch, and then one loop for each phase."""
    shared = [statement for statement in statements if is_scratch(statement)]
    work = [s for s in statements if not is_scratch(s) and not _does_nothing(s)]
    if any(isinstance(s, tirx.Bind | tirx.AllocBuffer | tirx.DeclBuffer) for s in work):
        work = [loops.sequence_of(work)]  # phases cannot share variables, so these all become one
    phases = [machine.foreign_phase(statement) for statement in work]
    return [*shared, *(s for scratch, _ in phases for s in scratch), *(loop for _, loop in phases)]


def _does_nothing(statement: Any) -> bool:
    return isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)
