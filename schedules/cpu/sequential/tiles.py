"""The copies that take a tile out of a tensor, and put one back."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Operand
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.storage import Storage
from tilery.schedules.tiles import PlaceTile, TakeTile

LONG_RUN = 256
"""Elements that are worth a task's index arithmetic."""


def copy_tile(op: TakeTile | PlaceTile, kernel: Kernel) -> None:
    (turn, source), out = kernel.source_operands(), kernel.output
    is_taken = isinstance(op, TakeTile)
    tile = (out if is_taken else source).storage.shape
    run = _run(tile, source.storage, out.storage)
    # Where the layouts differ, a task has both innermost axes, so that what it reads stays in cache.
    across = [axis for axis in source.storage.long_axes[-1:] if axis not in run]
    outer = [axis for axis in out.storage.order if axis not in (*run, *across)]
    with kernel.parallel_loop([tile[axis] for axis in outer] or [1], dims.volume(tile)) as task:
        extents = op.extents(loops.bind(turn.load(()), "turn"), tile)
        starts = {axis: loops.bind(extent.start, "start") for axis, extent in extents.items()}
        firsts = [tensors.size(0)] * len(tile)
        counts: list[Expr] = [size if isinstance(size, int) else tensors.size(size) for size in tile]
        for axis, extent in () if is_taken else extents.items():
            firsts[axis] = loops.bind(extent.first, "first")
            counts[axis] = loops.bind(extent.end - firsts[axis], "count")
        steps = dict(zip(outer, task, strict=False))
        with ExitStack() as nest:
            if owned := [steps[axis] < counts[axis] for axis in outer if not is_taken and axis in extents]:
                nest.enter_context(loops.only_if(tensors.every(owned)))
            steps |= {axis: nest.enter_context(loops.serial(counts[axis], "across")) for axis in across}
            index = [first + steps.get(axis, 0) for axis, first in enumerate(firsts)]
            read, written = (starts, {}) if is_taken else ({}, starts)
            origins = [
                loops.bind(operand.offset(_moved(index, by)), "origin")
                for operand, by in ((source, read), (out, written))
            ]
            pitches = [_pitch(operand, run) for operand in (source, out)]
            length = math.prod(counts[axis] for axis in run)

            def copy(at: Expr) -> None:
                value = loops.load(source.buffer, origins[0] + at * pitches[0])
                loops.store(out.buffer, origins[1] + at * pitches[1], value)

            loops.Span.whole(length).each_lane(kernel.machine.lanes, copy)


def _moved(index: Sequence[Expr], by: Mapping[int, Expr]) -> tuple[Expr, ...]:
    return tuple(at + by.get(axis, 0) for axis, at in enumerate(index))


def _run(tile: Shape, source: Storage, out: Storage) -> list[int]:
    """The output's innermost axis, and before it those that continue it evenly on both sides."""
    run = out.long_axes[-1:]
    while run and dims.typical_volume(tuple(tile[axis] for axis in run)) < LONG_RUN:
        longer = out.long_axes[-len(run) - 1 :]
        if longer == run or not all(
            storage.long_axes[-len(longer) :] == longer
            and storage.whole[run[0]] == tile[run[0]] == storage.shape[run[0]]
            and all(storage.step[axis] == 1 for axis in longer)
            for storage in (source, out)
        ):
            break
        run = longer
    return run


def _pitch(operand: Operand, run: Sequence[int]) -> Expr:
    """The elements in memory from one of the run's to the next."""
    if not run:
        return 1
    storage = operand.storage
    inner = storage.order[storage.order.index(run[-1]) + 1 :]
    return tensors.size(dims.volume(tuple(storage.whole[axis] for axis in inner)) * storage.step[run[-1]])
