"""A kernel as a plain C function, and its object file.

    int kernel(const int64_t *args, int64_t phase, int64_t first, int64_t last,
               int64_t worker, int64_t *tasks)

runs the tasks of a phase from `first` up to `last`. With `first` negative it runs none, and writes
the phase's task count to `tasks` if there is such a phase. `args` holds the function's parameters,
then each shared scratch, then the scratch of worker 0. It allocates nothing and checks nothing.
"""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.tensors import Expr, dtype_of, size
from tilery.schedules.common import loops
from tilery.schedules.common.expressions import DIVISIONS
from tilery.schedules.common.kernel import line_bytes
from tilery.schedules.machine import Machine

CONVENTION = 4
"""Part of every kernel's name. Raise it when this file changes the code that a function becomes."""


@functools.lru_cache(maxsize=1024)
def symbol_for(function: Any, machine: Machine) -> str:
    """A kernel's symbol and its key in the cache: a SHA-256 of all that decides the object file."""
    facts = json.dumps([CONVENTION, tvm.__version__, machine.target]) + tvm.ir.save_json(function)
    return "k" + hashlib.sha256(facts.encode()).hexdigest()


def _declared_at(buffer: Any, address: Expr) -> Any:
    return tirx.DeclBuffer(buffer, data=tirx.reinterpret(loops.pointer_to(buffer.dtype), address))


def _through_memory(variable: Any, value: Expr) -> list[Any]:
    """Statements that bind `variable` by way of a stack slot, which hides its value until LLVM removes it."""
    slot = tirx.decl_buffer((1,), variable.ty, "slot", scope="local", layout=None)
    stored = tirx.AllocBuffer(slot), tirx.BufferStore(slot, value, [0])
    return [*stored, tirx.Bind(variable, tirx.BufferLoad(slot, [0]))]


def _with_float_sizes_hoisted(statements: list[Any], parameters: list[Any]) -> tuple[list[Any], list[Any]]:
    """Hoist the open sizes that are rounded from floats, such as a resize's, out of the loops.

    Returns the statements that compute them, and `statements` using their results.

    Their formulas are long, and TVM's analyzer would take minutes over the indices that hold them.
    """
    sizes = {parameter for parameter in parameters if not tirx.is_buffer_var(parameter)}
    variables: dict[Any, Any] = {}
    hoisted: list[Any] = []

    def hoist(value: Expr) -> Expr:
        is_rounded = isinstance(value, tirx.Cast) and dtype_of(value.value) == "float32"
        if dtype_of(value) != "int64" or not (is_rounded or variables):
            return value
        if isinstance(value, tirx.FloorDiv) and not isinstance(value.b, tirx.IntImm):  # which could trap
            return value
        read: set[Any] = set()
        tvm_ffi.structural_walk(value, (tirx.Var, read.add))
        if not read or not read <= {*sizes, *variables.values()} or (read <= sizes and not is_rounded):
            return value
        key = tvm_ffi.StructuralKey(value)
        if key not in variables:
            variables[key] = tirx.Var(f"scaled{len(variables)}", "int64")
            hoisted.extend(_through_memory(variables[key], value))
        return variables[key]

    kinds = (tirx.Cast, tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.FloorDiv)
    return hoisted, [
        tvm_ffi.structural_map(s, (kinds, hoist)) if sizes and isinstance(s, tirx.For) else s
        for s in statements
    ]


def as_c_function(function: Any, worker_scratch: int) -> Any:
    """A kernel's PrimFunc with the signature above. Its scratch comes from `args`."""
    address = tirx.Var("args", loops.pointer_to("int64"))
    reply = tirx.Var("tasks", loops.pointer_to("int64"))
    phase, first, last, worker = (tirx.Var(name, "int64") for name in ("phase", "first", "last", "worker"))
    statements = loops.statements_of(function.body.block.body)
    given = [*function.params, *(statement.buffer for statement in statements if loops.is_scratch(statement))]
    args = tirx.decl_buffer((len(given) + 1,), "int64", "args", layout=None)
    answer = tirx.decl_buffer((1,), "int64", "answer", layout=None)
    body = [tirx.DeclBuffer(args, data=address), tirx.DeclBuffer(answer, data=reply)]
    body += [tirx.Bind(size_, args[i]) for i, size_ in enumerate(given) if not tirx.is_buffer_var(size_)]
    hoisted, statements = _with_float_sizes_hoisted(statements, given)
    body += hoisted
    body += [_declared_at(buffer, args[i]) for i, buffer in enumerate(given) if tirx.is_buffer_var(buffer)]
    body += [statement for statement in statements if isinstance(statement, tirx.DeclBuffer)]
    for number, loop in enumerate(statement for statement in statements if isinstance(statement, tirx.For)):
        task, offset = [], 0
        for statement in loops.statements_of(loop.body):
            if loops.is_scratch(statement):
                buffer = statement.buffer
                statement = _declared_at(buffer, args[len(given)] + worker * worker_scratch + offset)
                offset += dims.typical(line_bytes(int(buffer.shape[0]), str(buffer.dtype)))
            task.append(statement)
        shared = loop.kind == tirx.ForKind.PARALLEL
        start, count = (first, last - first) if shared else (size(0), loop.extent)
        tasks = tirx.For(loop.loop_var, start, count, tirx.ForKind.SERIAL, loops.sequence_of(task))
        count_tasks = tirx.BufferStore(answer, loop.extent if shared else size(1), [0])
        body.append(
            tirx.IfThenElse(
                tirx.EQ(phase, size(number)), tirx.IfThenElse(first >= 0, tasks, count_tasks), None
            )
        )
    return tirx.PrimFunc(
        [address, phase, first, last, worker, reply], tirx.SeqStmt(body), tvm.ir.PrimType("int32")
    )


def _with_values_hidden(body: Any) -> Any:
    """`body` with each bound value, other than an index, passed through a stack slot that LLVM removes.

    TVM's analyzer substitutes every bound value into its uses. That takes exponential time in a chain of
    values that are each used twice, and fails on some vectors of floats. It cannot see through memory.
    """

    def hidden(bind: Any) -> Any:
        variable = bind.var
        if not isinstance(variable.ty, tvm.ir.PrimType) or loops.is_index(variable):
            return bind
        return tirx.SeqStmt(_through_memory(variable, bind.value))

    return tvm_ffi.structural_map(body, (tirx.Bind, hidden))


def _with_dividing_branches_scalar(function: Any) -> Any:
    """The function's body, with a prefetch in each scalar branch that divides by an open size.

    LLVM 22 vectorizes a loop around such a branch wrongly: it divides only if the first lane takes the
    branch. It leaves a loop alone that prefetches, as it does one that already has vectors.
    """
    prefetch = tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", function.params[0], 0, 3, 1))

    def marked(arm: Any) -> Any:
        found: list[Any] = []
        tvm_ffi.structural_walk(arm, ((*DIVISIONS, tirx.Ramp), found.append))
        if any(isinstance(e, tirx.Ramp) for e in found):
            return arm
        divides = any(dtype_of(e) == "int64" and not isinstance(e.b, tirx.IntImm) for e in found)
        return tirx.SeqStmt([prefetch, arm]) if divides else arm

    def guarded(branch: Any) -> Any:
        otherwise = None if branch.else_case is None else marked(branch.else_case)
        return tirx.IfThenElse(branch.condition, marked(branch.then_case), otherwise)

    return tvm_ffi.structural_map(function.body, (tirx.IfThenElse, guarded))


def compiled(function: Any, worker_scratch: int, symbol: str, machine: Machine) -> Any:
    """A kernel's LLVM module. Its loops are final, so few of TVM's passes are needed."""
    target = machine.tvm_target
    attributes = {"global_symbol": symbol, "calling_conv": -1, "target": target}
    module = tvm.IRModule({symbol: as_c_function(function, worker_scratch).with_attrs(attributes)})
    passes = tirx.transform
    # Buffers are flat already. FlattenBuffer would disguise their vector indices as gathers.
    module = passes.VectorizeLoop()(module)
    module[symbol] = module[symbol].with_body(
        _with_values_hidden(_with_dividing_branches_scalar(module[symbol]))
    )
    module = passes.LowerIntrin()(passes.UnrollLoop()(module))
    return tvm.get_global_func("target.build.llvm")(module, target)


def write_object(function: Any, worker_scratch: int, symbol: str, machine: Machine, path: Path) -> None:
    compiled(function, worker_scratch, symbol, machine).write_to_file(str(path), "o")
