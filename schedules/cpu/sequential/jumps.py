"""The kernels that steer a run."""

from functools import partial

from tvm import tirx

from tilery.dsl.filters.control import Gate, Repeat
from tilery.dsl.filters.counting import Check
from tilery.dsl.symbolic import dims, tensors
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Operand
from tilery.schedules.common.stages import emit_stages
from tilery.schedules.cpu.generic import Grain, emit_stage
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.encodings import element_type
from tilery.schedules.storage import Storage


def check(op: Check, kernel: Kernel) -> None:
    kernel.jump_if(tirx.any(*(tirx.NE(tensors.size(excess), tensors.size(0)) for excess in op.excesses)))
    emit_stages(kernel, partial(emit_stage, kernel, Grain()))


def gate(op: Gate, kernel: Kernel) -> None:
    turn, turns, *conditions = (operand.load(()) for operand in kernel.source_operands())
    kernel.jump_if(tirx.any(turn >= turns, *map(tirx.Not, conditions)))


def repeat(op: Repeat, kernel: Kernel) -> None:
    _, turn, *operands = kernel.source_operands()
    copy = partial(emit_stage, kernel, Grain())
    waiting = []
    for number, (old, new) in enumerate(zip(operands[::2], operands[1::2], strict=True)):
        source = kernel.source(3 + 2 * number)
        if old is new or 0 in old.storage.shape:
            continue
        if len(old.storage.shape) > len(source.shape):
            _write_row(kernel, old, turn, new, op.backwards)
        else:  # by way of scratch, since a new value may be a view of another old one
            storage = Storage.dense(source.shape, source.dtype, old.storage.encoding, old.storage.order)
            kept = kernel.shared(dims.volume(source.shape), "next", element_type(storage.encoding))
            copy(tensors.compute(source.shape, source.__getitem__).te.op, Operand(kept, storage))
            stand_in = tensors.placeholder(source.shape, source.dtype, f"next{number}")
            kernel.operands[stand_in.te.op] = Operand(kept, storage)
            waiting.append((tensors.compute(source.shape, stand_in.__getitem__).te.op, old))
    for tensor, old in waiting:
        copy(tensor, old)
    with kernel.parallel_loop([1], 0):
        turn.store((), turn.load(()) + 1)
    kernel.jump_if(tirx.const(True, "bool"))


def _write_row(kernel: Kernel, rows: Operand, turn: Operand, new: Operand, backwards: bool) -> None:
    count, *shape = rows.storage.shape
    with kernel.parallel_loop([1], 0):
        taken = loops.bind(turn.load(()))
        row = tensors.size(count) - 1 - taken if backwards else taken
        with loops.only_if(tensors.within(row, count)), loops.nest(shape) as index:
            rows.store((row, *index), new.load(index))
