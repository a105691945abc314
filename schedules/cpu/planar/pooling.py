"""Max and average pooling on NCHW planes, one axis after another."""

import math
from collections.abc import Callable
from functools import partial

from tilery.dsl.filters.pooling import Pool
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.loops import Buffer, Span
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.planar.patch import UNROLLED, Block, Patch, near_values, require_planes, usual_sizes
from tilery.schedules.cpu.pooling import Pooling
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

LEAST_ROW = 7
"""The shortest row of outputs. A shorter one leaves too many lanes empty."""
MOST_PHASES = 16
"""The most phases, each of which is staged by code of its own."""


def pays(op: Pool, out: Shape) -> bool:
    """Whether pooling on NCHW beats two transpositions and the channels-last rule."""
    return usual_sizes(op.window, out[2:])[-1] >= LEAST_ROW and math.prod(op.window.stride) <= MOST_PHASES


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    pooling, anchor = Pooling.of(definition), definition.anchor
    assert anchor is not None and isinstance(anchor.op, Pool)
    require_planes(definition)
    if not knobs.insists and not pays(anchor.op, anchor.shape):
        raise Declined("its rows are short, or its stride is long")
    patch = Patch.of(pooling.slides, near_values(anchor.shape[2:]), machine.lanes)
    pixels = math.prod(usual_sizes(anchor.op.window, anchor.shape[2:]))
    channels = patch.planes_in_task(anchor.shape[1], pixels, machine.threads)
    return Schedule(f"planar pooling, {patch}", partial(_emit, pooling, patch, channels))


def _emit(pooling: Pooling, patch: Patch, most: int, kernel: Kernel) -> None:
    batch, total = kernel.source(0).shape[:2]
    counts = [batch, ceil_div(total, most), *patch.counts]
    with kernel.parallel_loop(counts, kernel.definition.flops) as (image, part, *numbers):
        staged, reduced = (kernel.scratch(patch.size, name) for name in ("patch", "reduced"))
        block, channels = Block(kernel, patch, tuple(numbers)), Span.of(part, most, total)
        block.pad(staged, 1, pooling.start)
        with loops.serial(channels.count, "channel") as channel:
            block.stage(staged, tensors.size(0), image, channels.start + channel)
            for axis in range(len(patch.slides)):
                _reduce(block, axis, pooling.combine, reduced if axis else staged, reduced)
            block.finish(image, channels.start + channel, partial(loops.load, reduced))


def _reduce(
    block: Block, axis: int, combine: Callable[[Expr, Expr], Expr], source: Buffer, target: Buffer
) -> None:
    """Reduce the window along one axis, for each phase of the later ones.

    Taps lie ahead of their output, so `source` and `target` may be the same buffer.
    """
    lanes, size, taps = block.patch.lanes, block.patch.phase_size, block.patch.slides[axis].kernel
    with (
        loops.serial(block.phase_step(axis) // size, "phase") as phase,
        loops.serial(loops.blocks_in(block.length + block.reach(axis + 1), lanes), "vector") as number,
    ):
        start, total = phase * size + number * lanes, loops.allocate(lanes, "total")
        loops.each_lane(lanes, lanes, lambda i: loops.store(total, i, loops.load(source, start + i)))
        with (loops.unrolled if taps <= UNROLLED else loops.serial)(taps - 1, "tap") as tap:
            at = loops.bind(start + block.offset(axis, tap + 1), "at")
            with loops.lanes(lanes) as i:
                loops.store(total, i, combine(loops.bind(loops.load(source, at + i)), loops.load(total, i)))
        loops.each_lane(lanes, lanes, lambda i: loops.store(target, start + i, loops.load(total, i)))
