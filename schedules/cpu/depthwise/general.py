"""Thin groups under any window, forward or transposed, over a padded patch of the input.

A *strip* is a few neighbouring outputs of a row, whose sums stay in registers and which share their loads.
"""

from functools import partial

from tvm import tirx

from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.filters.reshaping import Reshape
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer, Plane
from tilery.schedules.common.loops import Span
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.depthwise.patch import Patch, PlacedPatch, groups_per_task, pick_strip, require_thin
from tilery.schedules.cpu.image import each_live_plane
from tilery.schedules.cpu.instructions import offered
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Operands
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition, Conv, ConvTranspose)
    require_thin(layer, machine, knobs.insists)
    dots = offered(definition.arithmetic, machine, Operands.CODES)
    if dots and min(layer.depth, layer.channels) >= dots[0].depth and not knobs.insists:
        raise Declined("its groups are wide enough for a dot product of bytes")
    strip = choose_strip(layer, machine, knobs)
    patch = Patch.choose(
        layer, groups_per_task(layer, machine), strip, knobs.share_of("patch", machine.cache_bytes, 2)
    )
    return Schedule(
        f"depthwise by patches, strip {strip}, block {patch.block[0]}×{patch.block[1]}",
        partial(_emit, patch, strip),
        {definition.weight: packing(layer, machine)},
    )


def choose_strip(layer: Layer, machine: Machine, knobs: Knobs) -> int:
    shape = Patch(layer, (1, 1), 1)
    return pick_strip(knobs, shape.grid[1], machine.registers - shape.run - 1)


def packing(layer: Layer, machine: Machine) -> tuple[Op, ...]:
    """The ops that pack the weight as (vectors of groups, all of a group's weights, lanes)."""
    flattening = [Reshape((layer.groups, -1))] * (layer.depth * layer.channels > 1)
    return (*layer.trimming, *flattening, PackPanels(machine.lanes))


def _emit(patch: Patch, strip: int, kernel: Kernel) -> None:
    layer = patch.layer
    with kernel.parallel_loop([*patch.blocks, ceil_div(layer.groups, patch.groups)], layer.flops) as (
        *block,
        part,
    ):
        placed = patch.at(kernel.scratch(patch.size, "patch"), *block)
        groups = Span.of(part, patch.groups, layer.groups)
        placed.stage(kernel, groups)
        convolve(kernel, placed, groups, strip)


def convolve(kernel: Kernel, placed: PlacedPatch, groups: Span, strip: int) -> None:
    """Compute and store a block's outputs from its patch."""
    patch, layer, lanes = placed.patch, placed.patch.layer, kernel.machine.lanes
    with (
        loops.serial(placed.rows.count, "y") as y,
        loops.serial(patch.phases[0], "phase_y") as phase_y,
        loops.serial(loops.blocks_in(placed.columns.count, strip), "strip") as number,
        loops.serial(patch.phases[1], "phase_x") as phase_x,
        loops.serial(layer.channels, "output") as output,
    ):
        first = number * strip

        def compute(start: Expr, count: int) -> None:
            sums = _strip(kernel, placed, groups.start, start, output, (y, first), (phase_y, phase_x), strip)
            done = loops.allocate(strip * lanes, "done")
            for x, total in enumerate(sums):
                loops.store(done, loops.vector(x * lanes, lanes), total.total())
            top = (placed.rows.start + y) * patch.phases[0] + phase_y
            with loops.unrolled(strip, "x") as x:
                left = (placed.columns.start + first + x) * patch.phases[1] + phase_x

                def write() -> None:
                    # Memory is visited a line at a time for each pixel, which hardware does not prefetch.
                    following = (groups.start + start + patch.groups) * layer.channels
                    kernel.prefetch_result(layer.output_index(placed.n, following, top, left))
                    with loops.lanes(count) as lane:
                        channel = (groups.start + start + lane) * layer.channels + output
                        kernel.finish(
                            layer.output_index(placed.n, channel, top, left),
                            loops.load(done, x * lanes + lane),
                        )

                edges = zip((top, left), layer.size, (patch.phases[0], strip * patch.phases[1]), strict=True)
                loops.branch(
                    tensors.every([at < tensors.size(n) for at, n, unit in edges if n % unit != 0]), write
                )

        groups.in_vectors(lanes, compute)


def _strip(
    kernel: Kernel,
    placed: PlacedPatch,
    first_group: Expr,
    vector: Expr,
    output: Expr,
    at: tuple[Expr, Expr],
    phase: tuple[Expr, Expr],
    strip: int,
) -> list[loops.Register]:
    """The sums for one output channel of a vector of groups. Lanes past the last group hold stale scratch."""
    patch, layer, lanes = placed.patch, placed.patch.layer, kernel.machine.lanes
    (height, width), run = layer.window.kernel, patch.run
    readers = {x: [(x, 0)] for x in range(strip)} if layer.is_transposed else layer.readers(strip, run)
    sums = [loops.Register(lanes) for _ in range(strip)]

    def add_plane(kz: Expr, _: Plane) -> None:
        with (
            loops.serial(layer.depth, "channel") as channel,
            loops.serial(height, "ky") as ky,
            loops.serial(width // run, "run") as number,
        ):
            (down, is_row), (along, is_column) = map(patch.tap, (0, 1), phase, (ky, number * run))
            y = at[0] * patch.step[0] + down
            pair = (
                channel * layer.channels + output if layer.is_transposed else output * layer.depth + channel
            )
            tap = ((pair * layer.planes + kz) * height + ky) * width + number * run
            start = (first_group + vector) * (
                layer.channels * layer.depth * layer.planes * layer.taps
            ) + tap * lanes

            def add_run() -> None:
                weights = [
                    loops.bind(loops.load(kernel.weights, loops.vector(start + t * lanes, lanes)))
                    for t in range(run)
                ]
                origin = loops.bind(
                    patch.offset(kz, channel, y, at[1] * patch.step[1] + along) + vector, "origin"
                )
                for column in sorted(readers):
                    x = loops.bind(
                        loops.load(placed.buffer, loops.vector(origin + column * patch.groups, lanes))
                    )
                    for reader, own in readers[column]:
                        sums[reader].add(x * weights[own])

            loops.branch(tirx.all(placed.has_row(y), is_row, is_column), add_run)

    each_live_plane(layer, placed.n, add_plane)
    return sums
