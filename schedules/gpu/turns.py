"""The steps that control a loop whose *turns*, or iterations, follow from shapes, such as an RNN's.

The host knows how many turns there are, and queues the loop's dispatches that often. The number of the turn
is on the device, so every turn has the same functions and arguments.
"""

from collections.abc import Sequence
from functools import partial, reduce

from tilery.dsl.filters.control import Gate, Repeat
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.definition import Definition
from tilery.schedules.encodings import element_type
from tilery.schedules.gpu.kernel import Kernel, quad_index, quad_width
from tilery.schedules.machine import Machine
from tilery.schedules.storage import Storage
from tilery.schedules.tiles import PlaceTile


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    match definition.stages[-1].op:
        case Gate():
            return Schedule("start of a turn", lambda _: None)
        case Repeat() as op:
            return Schedule("end of a turn", partial(_repeat, op))
        case PlaceTile() as op if 0 not in definition.output.shape:
            return Schedule("copy from a tile", partial(_place, op))
    raise Declined("it is no part of a loop")


def _repeat(op: Repeat, kernel: Kernel) -> None:
    """The end of a turn: update the loop's carried values and stacked results, and count the turn.

    A carried value goes by way of scratch, since a new one may be a view of another old one.
    """
    _, turn, *operands = kernel.source_operands()
    pairs = zip(operands[::2], operands[1::2], strict=True)
    changed = [(old, new) for old, new in pairs if old is not new and 0 not in old.storage.shape]
    rows = [(old, new) for old, new in changed if len(old.storage.shape) > len(new.storage.shape)]
    carried = [(old, new) for old, new in changed if len(old.storage.shape) == len(new.storage.shape)]
    kept = [_scratch_like(kernel, old.storage) for old, _ in carried]

    def copy(position: Expr, copies: Sequence[tuple[Operand, Index, Operand]]) -> None:
        """Each has a destination, the leading indices there, and a source."""
        for to, front, source in copies:
            shape, order = source.storage.shape, source.storage.order
            with loops.only_if(position < tensors.size(dims.volume(shape))):
                at = tensors.unravel(position, [shape[axis] for axis in order])
                index = tensors.replaced(at, order, at)
                to.store((*front, *index), source.load(index))

    def set_aside(position: Expr) -> None:
        copy(position, [(to, (), new) for to, (_, new) in zip(kept, carried, strict=True)])
        for old, new in rows:
            count, taken = old.storage.shape[0], loops.bind(turn.load(()))
            row = tensors.size(count) - 1 - taken if op.backwards else taken
            with loops.only_if(tensors.within(row, count)):
                copy(position, [(old, (row,), new)])

    def carry(position: Expr) -> None:
        copy(position, [(old, (), source) for source, (old, _) in zip(kept, carried, strict=True)])
        loops.branch(position == 0, lambda: turn.store((), turn.load(()) + 1))

    for copied, body in ((changed, set_aside), (carried, carry))[0 if changed else 1 :]:
        sizes = [1, *(dims.volume(new.storage.shape) for _, new in copied)]
        kernel.each(reduce(dims.maximum, sizes), body)


def _scratch_like(kernel: Kernel, storage: Storage) -> Operand:
    buffer = kernel.shared(dims.volume(storage.shape), "next", element_type(storage.encoding))
    return Operand(buffer, Storage.dense(storage.shape, storage.dtype, storage.encoding, storage.order))


def _place(op: PlaceTile, kernel: Kernel) -> None:
    """A thread for each element of the tile, which copies it if the tile owns it."""
    (turn, tile), out = kernel.source_operands(), kernel.output
    shape, order = tile.storage.shape, out.storage.order
    sizes = tuple(shape[axis] for axis in order)
    width = 1 if any(slide.axis == order[-1] for slide in op.slides) else quad_width(sizes)

    def copy(position: Expr) -> None:
        extents = op.extents(loops.bind(turn.load(()), "turn"), shape)
        starts = {axis: loops.bind(extent.start, "start") for axis, extent in extents.items()}
        at = quad_index(position, sizes, width)
        corner = tensors.replaced(at(0), order, at(0))
        owned = [c for a, e in extents.items() for c in (e.first <= corner[a], corner[a] < e.end)]
        with loops.only_if(tensors.every(owned)), loops.lanes(width) as lane:
            index = tensors.replaced(corner, order, at(lane))
            moved = tuple(i + starts.get(axis, 0) for axis, i in enumerate(index))
            loops.store(out.buffer, out.offset(moved), loops.load(tile.buffer, tile.offset(index)))

    kernel.each(dims.volume(sizes) // width, copy)
