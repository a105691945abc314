"""The rule for a custom kernel whose user gave it a schedule."""

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.filters import scheduling
from tilery.dsl.filters.custom import Compute
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common.foreign import substituted
from tilery.schedules.common.kernel import Declined, Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu import generic
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.rewriting import Array, Rewriter, without_blocks
from tilery.schedules.definition import Definition
from tilery.schedules.encodings import element_type
from tilery.schedules.machine import Machine
from tilery.schedules.storage import Storage


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, Compute) or not anchor.op.schedule:
        raise Declined("it was given no schedule=")
    if any(0 in shape for shape in (anchor.shape, *map(definition.shape_at, anchor.sources))):
        raise Declined("it has an empty array")
    return Schedule("manual schedule", partial(_emit, anchor.op))


@dataclass(frozen=True)
class _Input:
    """An input of the user's loops, which is read through the kernel's prologue."""

    kernel: Kernel
    tensor: Tensor

    def load(self, index: Index) -> Expr:
        return self.kernel.read(self.tensor, index)

    def store(self, index: Index, value: Expr) -> None:
        raise AssertionError("no schedule primitive writes to an input")


def _emit(op: Compute, kernel: Kernel) -> None:
    definition, function = kernel.definition, scheduling.replayed(op, op.schedule).mod["main"]
    sources = [kernel.source(number) for number in range(len(op.inputs))]
    sizes: dict[int, Expr] = {}
    for buffer, source in zip(function.params, sources, strict=False):
        for variable, size in zip(buffer.shape, source.shape, strict=True):
            if isinstance(variable, tirx.Var):
                sizes.setdefault(variable.id_, tensors.size(size))
    function = without_blocks(substituted(function, sizes))

    # A reduction reads its result back, so that must be stored as it is, with nothing fused after it.
    position, result = definition.heavy[-1], kernel.output
    is_last = position == definition.results[0] and result.storage.encoding == result.storage.dtype
    if not is_last:
        shape, dtype = definition.shape_at(position), definition.dtype_at(position)
        memory = kernel.shared(dims.volume(shape), "result", element_type(dtype))
        result = Operand(memory, Storage.dense(shape, dtype, dtype))
    arrays: list[Array] = [*(_Input(kernel, source) for source in sources), result]
    given = {buffer.id_: array for buffer, array in zip(function.params, arrays, strict=True)}
    Rewriter(kernel, given, evaluates=True).write(function.body)
    if not is_last:
        kernel.operands[kernel.unrounded(position)] = result
        generic.emit_stage(kernel, generic.Grain(), kernel.result, kernel.output)
