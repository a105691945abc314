"""A module's PrimFuncs as kernels. Their parameters, scratch and launches are read from the TIR itself."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import tirx

from tilery.dsl.errors import GraphError, UnsupportedError, about
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Dim, Size
from tilery.schedules.common import loops
from tilery.schedules.common.expressions import size_of
from tilery.schedules.common.kernel import KernelCode, Schedule, line_bytes
from tilery.schedules.common.loops import is_scratch
from tilery.schedules.machine import Machine
from tilery.schedules.module import foreign
from tilery.schedules.module.dataflow import Operation, RelaxType, Value
from tilery.schedules.module.notes import KernelNote
from tilery.schedules.module.sizes import same_shape, size_scope, symbol_of
from tilery.schedules.program import Origin


@functools.lru_cache(maxsize=1024)
def fingerprint(function: Any) -> int:
    """A hash of a kernel's code. Names and attributes, which many passes touch, do not count."""
    return int(tvm_ffi.structural_hash(tirx.PrimFunc(function.params, function.body)))


@dataclass(frozen=True)
class CalledKernel:
    """A PrimFunc as one call uses it.

    Attributes:
        is_as_written: Whether it is the code that the call was written with, so that the call's note holds.
        is_added: Whether a pass brought it.
        origin: How it was scheduled, unless a pass made or edited it.
    """

    code: KernelCode
    flops: Size
    is_as_written: bool
    is_added: bool
    origin: Origin | None


class KernelReader:
    """Reads each PrimFunc once for each way in which it is called."""

    def __init__(
        self, module: Any, notes: Sequence[KernelNote], origins: Sequence[Origin], roundings: Sequence[Dim]
    ) -> None:
        self._module, self._notes, self._origins, self._roundings = module, notes, origins, roundings
        self._numbers = {note.fingerprint: number for number, note in enumerate(notes)}
        self._by_name = {note.name: note for note in notes}
        self._known: dict[object, CalledKernel] = {}

    def called_by(self, operation: Operation, written_with: int | None, machine: Machine) -> CalledKernel:
        """The kernel of a call, or one that copies for a reshape. Ask inside the caller's `size_scope`."""
        given = operation.arguments + operation.outputs
        operands = [argument.type if isinstance(argument, Value) else _scalar(argument) for argument in given]
        key = operation.callee, written_with, id(machine), *operands
        if (kernel := self._known.get(key)) is None:
            with about(f"kernel {operation.callee or 'copy'!r}"):
                kernel = self._known[key] = self._read(operation, operands, written_with, machine)
        return kernel

    def _read(
        self, operation: Operation, operands: Sequence[Any], written_with: int | None, machine: Machine
    ) -> CalledKernel:
        function = self._module[operation.callee] if operation.callee else foreign.copying(*operands)
        if not isinstance(function, tirx.PrimFunc):
            raise UnsupportedError("it is not a PrimFunc")
        _require_arity(function, operands)
        found = fingerprint(function)
        is_as_written = written_with is not None and self._notes[written_with].fingerprint == found
        unedited = written_with if is_as_written else self._numbers.get(found)
        note = self._by_name.get(operation.callee or "") if unedited is None else self._notes[unedited]
        scalars = [symbol_of(operand) for operand in operands if not isinstance(operand, RelaxType)]
        symbols = tuple(dict.fromkeys(symbol for symbol in scalars if symbol))
        if unedited is None or len(symbols) != len(scalars):
            function, symbols = foreign.conformed(function, operands, len(operation.outputs), machine)
        origin = self._origins[unedited] if self._origins and unedited is not None else None
        schedule = origin.schedule if origin else _schedule(note, is_edited=unedited is None)
        code = KernelCode(function, schedule, note.inputs if note else (), symbols, (), 0, ())
        types = [operand for operand in operands if isinstance(operand, RelaxType)]
        return CalledKernel(
            self._measured(code, types), note.flops if note else 0, is_as_written, not note, origin
        )

    def _measured(self, code: KernelCode, types: Sequence[RelaxType]) -> KernelCode:
        """`code` with the scratch and launches that its TIR has. It raises unless its buffers fit `types`."""
        parameters = list(code.function.params)
        sizes = [parameter for parameter in parameters if not tirx.is_buffer_var(parameter)]
        with size_scope(dict(zip(code.symbols, sizes, strict=True)), self._roundings):
            for buffer, given in zip(filter(tirx.is_buffer_var, parameters), types, strict=True):
                own = RelaxType(tuple(map(size_of, buffer.shape)), str(buffer.dtype))
                if own.dtype != given.dtype or not same_shape(own.shape, given.shape):
                    raise GraphError(f"its parameter {buffer.name!r} is {own}, and is given {given}")
            statements = loops.statements_of(code.function.body.block.body)
            phases = [statement for statement in statements if isinstance(statement, tirx.For)]
            by_task = (sum(map(dims.typical, _scratch(loops.statements_of(loop.body)))) for loop in phases)
            grids = (loop for loop in phases if loop.kind == tirx.ForKind.THREAD_BINDING)
            return dataclasses.replace(
                code,
                shared_scratch=_scratch(statements),
                worker_scratch=max(by_task, default=0),
                launches=tuple((size_of(loop.extent), int(loop.body.extent)) for loop in grids),
            )


def _scratch(statements: Sequence[Any]) -> tuple[Size, ...]:
    buffers = (statement.buffer for statement in statements if is_scratch(statement))
    return tuple(line_bytes(size_of(buffer.shape[0]), str(buffer.dtype)) for buffer in buffers)


def _scalar(argument: Any) -> Size | float:
    if isinstance(argument, list):
        raise UnsupportedError("a kernel takes tensors and scalars, and is given a tuple")
    return float(argument.value) if isinstance(argument, tirx.FloatImm) else size_of(argument)


def _require_arity(function: Any, operands: Sequence[Any]) -> None:
    own = ["tensor" if tirx.is_buffer_var(parameter) else "scalar" for parameter in function.params]
    given = ["tensor" if isinstance(operand, RelaxType) else "scalar" for operand in operands]
    if own != given:
        raise GraphError(f"it takes ({', '.join(own)}), and its call has ({', '.join(given)})")


def _schedule(note: KernelNote | None, is_edited: bool) -> Schedule:
    """What the notes say of a kernel's schedule. It cannot write the kernel again."""
    if note is None:
        return Schedule("added by a pass", _cannot_emit)
    description = note.description + ("; edited by a pass" if is_edited else "")
    return Schedule(description, _cannot_emit, dict.fromkeys(note.packed, ()), choice=note.choice)


def _cannot_emit(_: Any) -> None:
    raise UnsupportedError("a kernel that was read from a module cannot be scheduled again")
