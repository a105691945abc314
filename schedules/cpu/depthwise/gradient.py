"""The weight gradient for thin groups.

A run of taps keeps its sums in registers while it passes over a block.
"""

from functools import partial

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer, Plane
from tilery.schedules.common.loops import Buffer, Span
from tilery.schedules.cpu.depthwise.patch import Patch, PlacedPatch, groups_per_task, require_thin
from tilery.schedules.cpu.image import each_live_plane
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

CHAINS = 8
"""Sums that are added to side by side, to hide the latency of each addition."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of_weight_gradient(definition)
    require_thin(layer, machine, knobs.insists)
    patch = Patch.choose(
        layer, groups_per_task(layer, machine), 1, knobs.share_of("patch", machine.cache_bytes, 2)
    )
    return Schedule(
        f"depthwise weight gradient, block {patch.block[0]}×{patch.block[1]}", partial(_emit, patch)
    )


def _emit(patch: Patch, kernel: Kernel) -> None:
    layer, lanes, (height, width) = patch.layer, kernel.machine.lanes, patch.block
    weights = (layer.channels, layer.depth, layer.planes, *layer.window.kernel)
    with kernel.parallel_loop([ceil_div(layer.groups, patch.groups)], layer.flops) as (part,):
        buffer, groups = kernel.scratch(patch.size, "patch"), Span.of(part, patch.groups, layer.groups)
        incoming = kernel.scratch(height * width * patch.groups, "incoming")
        totals = kernel.scratch(size := dims.typical_volume(weights) * patch.groups, "totals")
        loops.fill(totals, size, lanes, 0)
        with loops.serial(dims.volume(tuple(patch.blocks)), "block") as number:
            placed = patch.at(buffer, *tensors.unravel(number, patch.blocks))
            placed.stage(kernel, groups)
            with loops.serial(layer.channels, "output") as output:
                with loops.serial(placed.rows.count, "y") as y, loops.serial(placed.columns.count, "x") as x:

                    def copy(g: Expr) -> None:
                        channel = (groups.start + g) * layer.channels + output
                        index = layer.output_index(
                            placed.n, channel, placed.rows.start + y, placed.columns.start + x
                        )
                        loops.store(
                            incoming, (y * width + x) * patch.groups + g, kernel.read(kernel.source(1), index)
                        )

                    groups.each_lane(lanes, copy)
                each_live_plane(layer, placed.n, partial(_add_plane, placed, lanes, incoming, totals, output))
        with loops.serial(dims.volume(weights), "weight") as number:
            output, channel, *tap = tensors.unravel(number, weights)

            def write(g: Expr) -> None:
                index = ((groups.start + g) * layer.channels + output, channel, *layer.tap_index(*tap))
                kernel.finish(index, loops.load(totals, number * patch.groups + g))

            groups.each_lane(lanes, write)


def _add_plane(
    placed: PlacedPatch, lanes: int, incoming: Buffer, totals: Buffer, output: Expr, kz: Expr, _: Plane
) -> None:
    """Add one block's share for one plane of taps to `totals`.

    Lanes past the last group hold stale scratch.
    """
    patch, layer = placed.patch, placed.patch.layer
    (height, width), run, vectors = layer.window.kernel, patch.run, patch.groups // lanes
    together = max(n for n in range(1, vectors + 1) if vectors % n == 0 and (n == 1 or n * run <= CHAINS))
    with (
        loops.serial(layer.depth, "channel") as channel,
        loops.serial(vectors // together, "vector") as vector,
        loops.serial(height, "ky") as ky,
        loops.serial(width // run, "run") as number,
    ):
        starts = [(vector * together + n) * lanes for n in range(together)]
        sums = [[loops.Register(lanes) for _ in range(run)] for _ in starts]
        with loops.serial(placed.rows.count, "y") as y:
            row = y * patch.step[0] + ky * layer.window.dilation[0]

            def add_row() -> None:
                with loops.serial(placed.columns.count, "x") as x:
                    for start, own in zip(starts, sums, strict=True):
                        at = (y * patch.block[1] + x) * patch.groups + start
                        gradient = loops.bind(loops.load(incoming, loops.vector(at, lanes)))
                        for tap, total in enumerate(own):
                            column = x * patch.step[1] + (number * run + tap) * layer.window.dilation[1]
                            at = patch.offset(kz, channel, row, column) + start
                            total.add(gradient * loops.load(placed.buffer, loops.vector(at, lanes)))

            loops.branch(placed.has_row(row), add_row)
        first = (((output * layer.depth + channel) * layer.planes + kz) * height + ky) * width + number * run
        for start, own in zip(starts, sums, strict=True):
            for tap, total in enumerate(own):
                at = loops.vector((first + tap) * patch.groups + start, lanes)
                loops.store(totals, at, total.total() + loops.load(totals, at))
