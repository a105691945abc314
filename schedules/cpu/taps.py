"""Convolution one tap at a time, for windows that lie largely in the padding, as dilated ones do.

For each tap, a task gathers just the pixels of its block at which that tap reads an input. It multiplies them
by the tap's weights, and adds the products to those pixels' totals. No padding is ever multiplied.
"""

import math
from dataclasses import replace
from functools import partial

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer, Slide, live_share
from tilery.schedules.common.loops import Span
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.blocking import block_of, skewed
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Operands
from tilery.schedules.cpu.panels import Rows
from tilery.schedules.cpu.staging import PixelLayout, readable_in_place
from tilery.schedules.cpu.tile import Tile, choose_tile, prefetch_next, rows_from
from tilery.schedules.cpu.weights import Weights, packing
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

LEAST_DEPTH = 16
"""The fewest input channels. With fewer, adding to the totals costs more than the products do."""
MOST_LIVE = 0.8
"""The largest share of taps that read an input. Above it, gathering costs more than skipping saves."""
DEPTH, PIXELS, CHANNELS = 256, 192, 256
"""The most input channels, pixels and output channels in a block.

A panel then stays in L1, and the totals in L2.
"""


def pays(layer: Layer) -> bool:
    """Whether enough of a layer's taps read padding, or lie far enough apart, for this rule to be faster."""
    is_wasteful = layer.is_sparse or live_share(layer.tiled) < MOST_LIVE
    return is_wasteful and not layer.is_transposed and layer.depth >= LEAST_DEPTH and layer.taps > 1


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer, microkernel = Layer.of(definition), microkernel_for(definition.arithmetic, machine, Operands.CODES)
    if not pays(layer) and not (knobs.insists and layer.taps > 1):
        raise Declined("few of its taps lie in the padding, or it has few channels")
    pixels = dims.volume((layer.batch, *layer.size))
    tile = choose_tile(knobs, microkernel, dims.typical(pixels, PIXELS), layer.channels)
    rows = block_of(pixels, knobs.pick("block", PIXELS, (48, 96, 192, 384)), tile.rows)
    tasks = layer.groups * dims.typical(ceil_div(pixels, rows))
    parts = machine.threads if tasks % machine.threads and tasks < 4 * machine.threads else 1
    columns = block_of(layer.channels, min(CHANNELS, ceil_div(layer.channels, parts)), tile.width)
    # The zero point is taken off once for each tap, so a block of codes holds every input channel.
    deepest = layer.depth if microkernel.operands is Operands.CODES else DEPTH
    block = rows, columns, block_of(layer.depth, deepest, microkernel.lanes * microkernel.depth)
    # Each tap starts at a whole step of the microkernel, as the packed weights do.
    panels = PackPanels(tile.width, layer.groups)
    return Schedule(
        f"tap by tap, {tile}, block {rows}×{columns}",
        partial(_emit, layer, tile, block),
        *packing(microkernel, definition.weight, *layer.trimming, panels, parted=len(layer.slides)),
        peak_ratio=microkernel.peak_ratio,
    )


def _emit(layer: Layer, tile: Tile, block: tuple[int, int, int], kernel: Kernel) -> None:
    (height, width, deepest), microkernel, x = block, tile.microkernel, kernel.source(0)
    shape, kernels = (layer.image_count, *(s.size for s in layer.slides)), [s.kernel for s in layer.slides]
    packed = Weights(kernel, microkernel)
    padded = microkernel.padded(layer.depth)
    pitch = skewed(width)
    tasks = [layer.groups, ceil_div(layer.channels, width), ceil_div(dims.volume(shape), height)]
    with kernel.parallel_loop(tasks, layer.flops) as (group, across, down):
        pixels, channels = Span.of(down, height, dims.volume(shape)), Span.of(across, width, layer.channels)
        row_pitch = skewed(deepest)
        stored = readable_in_place(kernel, PixelLayout.of(microkernel, layer.depth), 1)
        rows = (
            stored.buffer if stored else kernel.scratch(height * row_pitch, "rows", microkernel.inputs.dtype)
        )
        converting = replace(tile, microkernel=replace(microkernel, inputs=packed.input_type()))
        staged, origins = Rows(converting, rows, 0, row_pitch), kernel.scratch(height, "origins", "int64")
        # A last tile's spare rows are added to a spare row of the totals.
        totals = kernel.scratch((height + 1) * pitch, "totals")
        slots = kernel.scratch(height + tile.rows, "slots", "int64")
        loops.fill(totals, (height + 1) * pitch, tile.lanes, 0)
        with (
            loops.serial(math.prod(kernels), "tap") as tap,
            loops.serial(ceil_div(layer.depth, deepest), "round") as number,
        ):
            depth, found = Span.of(number, deepest, layer.depth), loops.allocate(1, "found", "int64")
            loops.store(found, 0, tensors.size(0))
            with loops.serial(pixels.count, "pixel") as pixel:
                image, *outputs = tensors.unravel(pixels.start + pixel, shape)
                at, conditions = zip(
                    *map(Slide.position, layer.slides, outputs, tensors.unravel(tap, kernels)), strict=True
                )

                def gather() -> None:
                    row, first = loops.bind(loops.load(found, 0)), group * layer.depth + depth.start
                    if stored:
                        loops.store(origins, row, stored.offset((image, first, *at)))
                    else:
                        depth.each_lane(
                            tile.lanes,
                            lambda k: staged.store(row, k, kernel.read(x, (image, first + k, *at))),
                        )
                        staged.pad(row, depth.count)
                        loops.store(origins, row, row * staged.pitch)
                    loops.store(slots, row, pixel * pitch)
                    loops.store(found, 0, row + 1)

                loops.branch(tensors.every([c for own in conditions for c in own]), gather)
            count = loops.bind(loops.load(found, 0))
            with loops.serial(tile.rows, "spare") as spare:
                loops.store(slots, count + spare, tensors.size(height * pitch))
            with (
                loops.outlined(),
                loops.serial(loops.blocks_in(channels.count, tile.width), "panel") as column,
                loops.serial(loops.blocks_in(count, tile.rows), "tile") as step,
            ):
                panel = group * tile.panels(layer.channels) + across * (width // tile.width) + column
                size = math.prod(kernels) * padded * tile.width
                start = loops.bind(panel * size + (tap * padded + depth.start) * tile.width, "start")
                starts = [
                    loops.bind(loops.load(origins, row)) for row in rows_from(tile, step * tile.rows, count)
                ]
                sums = packed.sums(tile, tile.width, panel * math.prod(kernels) + tap)
                with microkernel.each_step(depth.count) as k:
                    sums.add(staged.buffer, [at + k for at in starts], packed.panels, start + k * tile.width)
                    sharers = max(height // tile.rows // 4, 1)
                    prefetch_next(tile, packed.panels, start + size, step * depth.count + k, sharers)
                places = [loops.bind(loops.load(slots, step * tile.rows + row)) for row in range(tile.rows)]
                sums.write_rows(totals, [place + column * tile.width for place in places], adding=True)
        with loops.serial(pixels.count, "pixel") as pixel:
            image, *outputs = tensors.unravel(pixels.start + pixel, shape)
            first = group * layer.channels + channels.start

            def write(j: Expr) -> None:
                kernel.finish((image, first + j, *outputs), loops.load(totals, pixel * pitch + j))

            channels.each_lane(tile.lanes, write)
