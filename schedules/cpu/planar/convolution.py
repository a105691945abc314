"""Convolution on NCHW planes. A register tile's rows are output channels, and its vectors are pixels."""

import math
from functools import partial

from tilery.dsl.filters.convolution import Conv
from tilery.dsl.filters.window import Window
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.loops import Span
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.planar.patch import (
    Block,
    Patch,
    near_values,
    require_planes,
    useful_share,
    usual_sizes,
)
from tilery.schedules.cpu.tile import Sums, Tile, choose_splits, choose_tile
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES, Machine

LEAST_PIXELS = 256
"""The fewest pixels in a block. Shorter runs of each channel would defeat the prefetcher."""
LANES = 16
"""The vector width that `pays` assumes, so that the choice of layout is the same for every CPU."""
TRANSPOSE_CYCLES, COPY_CYCLES, ROW_CYCLES = 0.7, 0.15, 3
"""The cycles to transpose a value, to copy one, and to start on a row."""
WINOGRAD_GAIN = 2.5
"""About how many times faster a channels-last rule is where it can use Winograd's algorithm."""


def pays(window: Window, groups: int, x: Shape, out: Shape) -> bool:
    """Whether it beats two transpositions and a channels-last rule, by the cycles for one group's pixel."""
    if (counts := dims.fixed((x[1], out[1]))) is None or 0 in (*x, *out):
        return False
    (depth, channels), sizes = (count // groups for count in counts), usual_sizes(window, out[2:])
    taps, strides = math.prod(window.kernel), math.prod(window.stride)
    row = math.prod(sizes) if taps * strides == 1 else sizes[-1]
    products = depth * taps / (2 * LANES)
    # With few output channels, the loads set the pace.
    planar = products * max(channels, 2) / useful_share(window, sizes, LANES)
    planar += (depth * min(taps, strides) + channels) * (COPY_CYCLES + ROW_CYCLES / row)
    gain = WINOGRAD_GAIN if taps > 2 * strides and min(depth, channels) >= LANES // 2 else 1
    return planar < products * channels / gain + (depth * strides + channels) * TRANSPOSE_CYCLES


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer, anchor = Layer.of(definition), definition.anchor
    assert anchor is not None and isinstance(anchor.op, Conv)
    require_planes(definition)
    if definition.arithmetic is not Arithmetic.FLOAT32:
        raise Declined("it may use narrow arithmetic")
    x = definition.shape_at(anchor.sources[0])
    if not knobs.insists and not pays(anchor.op.window, layer.groups, x, anchor.shape):
        raise Declined("it is faster with channels in the lanes")
    phases = math.prod(min(slide.kernel, slide.stride) for slide in layer.slides)
    fitting = machine.cache_bytes // 4 // FLOAT_BYTES // layer.depth
    least = LEAST_PIXELS * phases * (1 if layer.taps == 1 else 4)
    patch = Patch.of(
        layer.slides, max(near_values(anchor.shape[2:]) // layer.depth, min(least, fitting)), machine.lanes
    )
    pixels = math.prod(patch.block)
    tile = choose_tile(knobs, microkernel_for(Arithmetic.FLOAT32, machine), layer.channels, pixels)
    usual = math.prod(usual_sizes(anchor.op.window, anchor.shape[2:]))
    groups = patch.planes_in_task(layer.groups, usual, machine.threads)
    blocks = dims.typical_volume((*patch.counts, ceil_div(layer.groups, groups))) * dims.typical(x[0], 1)
    splits = choose_splits(knobs, machine, blocks, ceil_div(layer.channels, tile.rows), setup=1)
    return Schedule(
        f"planar convolution, {tile}, {patch}",
        partial(_emit, layer, patch, tile, groups, splits),
        {definition.weight: (*layer.trimming, PackPanels(tile.rows, layer.groups))},
    )


def _emit(layer: Layer, patch: Patch, tile: Tile, task_groups: int, splits: int, kernel: Kernel) -> None:
    panels, taps = ceil_div(layer.channels, tile.rows), layer.planes * layer.taps
    counts = [layer.image_count, ceil_div(layer.groups, task_groups), *patch.counts, splits]
    with kernel.parallel_loop(counts, layer.flops) as (image, part, *numbers, split):
        staged = kernel.scratch(layer.depth * patch.size, "patch")
        done = kernel.scratch(tile.rows * patch.phase_size, "done")
        block, groups = Block(kernel, patch, tuple(numbers)), Span.of(part, task_groups, layer.groups)
        own = Span.of(split, ceil_div(panels, splits), panels)
        block.pad(staged, layer.depth, 0)

        def multiply(matrix: Expr, first: Expr, width: int) -> None:
            sums = Sums(tile, width)
            with loops.serial(layer.depth, "k") as k, block.each_tap() as (tap, offset):
                weights = ((matrix * taps + tap) * layer.depth + k) * tile.rows
                rows = [weights + row for row in range(tile.rows)]
                sums.add(kernel.weights, rows, staged, k * patch.size + first + offset)
            sums.copy_to(done, first, pitch=patch.phase_size)

        with loops.serial(groups.count, "group") as step:
            group = groups.start + step
            with loops.serial(layer.depth, "k") as k:
                block.stage(staged, k * patch.size, image, group * layer.depth + k)
            with loops.serial(own.count, "panel") as number:
                panel = own.start + number
                with loops.outlined():
                    tile.across(block.length, partial(multiply, group * panels + panel))
                channels = Span.of(panel, tile.rows, layer.channels)
                with loops.serial(channels.count, "channel") as row:
                    start = tensors.size(row * patch.phase_size)
                    channel = group * layer.channels + channels.start + row
                    block.finish(image, channel, lambda place: loops.load(done, start + place))
