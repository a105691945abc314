"""The steps that steer a memory limit's loop over tiles.

The host knows how many tiles there are, and queues the loop's dispatches that often. The number of the turn
is on the device, so every turn has the same functions and arguments.
"""

from functools import partial

from tilery.dsl.filters.control import Gate, Repeat
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.kernel import Kernel, quad_width, spread
from tilery.schedules.machine import Machine
from tilery.schedules.tiles import PlaceTile


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    match definition.stages[-1].op:
        case Gate():
            return Schedule("start of a turn", lambda _: None)
        case Repeat():
            return Schedule("end of a turn", _count_turn)
        case PlaceTile() as op if 0 not in definition.output.shape:
            return Schedule("copy from a tile", partial(_place, op))
    raise Declined("it is no part of a loop over tiles")


def _count_turn(kernel: Kernel) -> None:
    turn = kernel.source_operands()[1]
    kernel.each(1, lambda _: turn.store((), turn.load(()) + 1), threads=1)


def _place(op: PlaceTile, kernel: Kernel) -> None:
    """A thread for each element of the tile, which copies it if the tile owns it."""
    (turn, tile), out = kernel.source_operands(), kernel.output
    shape, order = tile.storage.shape, out.storage.order
    sizes = tuple(shape[axis] for axis in order)
    width = 1 if any(slide.axis == order[-1] for slide in op.slides) else quad_width(sizes)

    def copy(position: Expr) -> None:
        extents = op.extents(loops.bind(turn.load(()), "turn"), shape)
        starts = {axis: loops.bind(extent.start, "start") for axis, extent in extents.items()}
        at = spread(position, sizes, width)
        corner = tensors.replaced(at(0), order, at(0))
        owned = [c for a, e in extents.items() for c in (e.first <= corner[a], corner[a] < e.end)]
        with loops.only_if(tensors.every(owned)), loops.lanes(width) as lane:
            index = tensors.replaced(corner, order, at(lane))
            moved = tuple(i + starts.get(axis, 0) for axis, i in enumerate(index))
            loops.store(out.buffer, out.offset(moved), loops.load(tile.buffer, tile.offset(index)))

    kernel.each(dims.volume(sizes) // width, copy)
