"""A depthwise convolution together with the 1×1 convolution or dense layer that widens its input.

The wide tensor between the two is the largest of a mobile network, and here it never reaches memory. A task
stages the narrow input under its block. It then computes and convolves a patch for each panel of channels.
"""

from dataclasses import replace
from functools import partial

from tvm import tirx

from tilery.dsl.filters.convolution import Conv
from tilery.dsl.filters.dense import Dense
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.loops import Span
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.depthwise.general import choose_strip, convolve, packing
from tilery.schedules.cpu.depthwise.patch import Patch, groups_per_task
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Operands
from tilery.schedules.cpu.product import channel_axis, is_plain_product
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import Tile, best_tiles, choose_splits, each_panel
from tilery.schedules.cpu.weights import Weights
from tilery.schedules.cpu.weights import packing as product_packing
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.passes.chains import path_to
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor

DEEPEST = 64
"""The most input channels. With more, the products in the blocks' overlap cost more than fusion saves."""
WIDEST_SPAN = 5
"""The widest window of the depthwise convolution, which sets that overlap."""
LEAST_VALUES = 2**18
"""The smallest tensor between the two layers that is worth fusing away.

A smaller one stays in cache anyway.
"""
USUAL_PIXELS = 1024
"""The pixels that a patch is taken to have. The register tile is chosen before the patch is."""
STAGING_COST = 0.3
"""The time to stage a block's input, as a share of one panel's time. Each split stages it again."""


def claim(graph: Graph, layer: Tensor, insists: bool = False) -> list[Tensor]:
    """The widening layer before a depthwise convolution, and what lies between them."""
    op, shape = layer.op, layer.shape
    if not isinstance(op, Conv) or len(shape) != 4 or 0 in shape or op.groups == 1:
        return []
    x = graph[layer.sources[0]]
    if not x.shape[1] == shape[1] == op.groups or not 1 < max(op.window.span) <= WIDEST_SPAN:
        return []
    if dims.below(dims.volume(x.shape), LEAST_VALUES) and not insists:
        return []

    def is_widening(tensor: Tensor, axis: int) -> bool:
        if channel_axis(tensor) != axis or not is_plain_product(graph, tensor):
            return False
        return dims.below(graph[tensor.sources[1]].shape[1], min(DEEPEST + 1, op.groups))

    return path_to(graph, x, 1, is_widening)


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer, widening = Layer.of(definition), definition.stage_at(definition.heavy[0])
    is_pair = len(definition.heavy) == 2 and layer.groups > 1
    if not is_pair or widening is None or not isinstance(widening.op, Conv | Dense):
        raise Declined("it is no depthwise convolution after a product")
    microkernel = microkernel_for(widening.arithmetic, machine, Operands.CODES)
    width = max(groups_per_task(layer, machine), 2 * machine.lanes)
    tile = best_tiles(microkernel, USUAL_PIXELS, width, whole=True)[0]
    layout = PixelLayout.of(microkernel, dims.typical(definition.shape_at(widening.sources[1])[1]))
    strip = choose_strip(layer, machine, knobs)
    budget = knobs.share_of("patch", machine.cache_bytes, 16) * width // (width + layout.pitch)
    patch = Patch.choose(layer, width, strip, budget)
    blocks = dims.typical(dims.volume(tuple(patch.blocks)))
    splits = choose_splits(knobs, machine, blocks, tile.panels(layer.groups), setup=STAGING_COST)
    panels, tables = product_packing(microkernel, widening.sources[1], PackPanels(width))
    return Schedule(
        f"widening and depthwise, {tile}, strip {strip}, block {patch.block[0]}×{patch.block[1]}",
        partial(_emit, patch, strip, layout, tile, splits),
        {**panels, definition.weight: packing(layer, machine)},
        tables,
    )


def _emit(patch: Patch, strip: int, layout: PixelLayout, tile: Tile, splits: int, kernel: Kernel) -> None:
    layer, definition, (height, width) = patch.layer, kernel.definition, patch.room
    position, widening = definition.heavy[0], definition.stage_at(definition.heavy[0])
    assert definition.anchor is not None and widening is not None and isinstance(widening.op, Conv | Dense)
    wide, axis = definition.anchor.sources[0], widening.op.channel_axis % len(widening.shape)
    x, packed = kernel.tensors[widening.sources[0]], Weights(kernel, tile.microkernel, widening)
    most = min(height, dims.typical(layer.source[0], height)) * min(
        width, dims.typical(layer.source[1], width)
    )

    with kernel.parallel_loop([*patch.blocks, splits], layer.flops) as (*block, split):
        placed = patch.at(kernel.scratch(patch.size, "patch"), *block)
        rows = kernel.scratch((most + tile.rows) * layout.pitch, "rows", layout.type.dtype)
        places = kernel.scratch(most, "places", "int64")
        layout = replace(layout, type=packed.input_type())
        first = loops.bind(tirx.max(-placed.left, 0), "first")
        end = tirx.min(tensors.size(layer.source[1]) - placed.left, width)
        columns = loops.bind(tirx.max(end - first, 0), "columns")

        def index_at(place: Expr, channel: Expr) -> Index:
            """In the widening layer's own axes."""
            y, column = tensors.divide(place, width)
            at = kernel.trace(
                position, wide, (placed.n, tensors.size(0), placed.top + y, placed.left + column)
            )
            return tensors.replaced(at, [axis], [channel])

        with loops.serial(placed.live_rows, "y") as y:
            start = loops.bind((placed.first_row + y) * width, "start")
            with loops.serial(columns, "x") as column:
                pixel, place = y * columns + column, start + first + column
                loops.store(places, pixel, place)
                layout.fill(rows, pixel * layout.pitch, lambda c: kernel.read(x, index_at(place, c)))
            with loops.serial(width - columns, "edge") as edge:  # the padding, which no panel overwrites
                at = (start + tensors.select(edge < first, edge, edge + columns)) * patch.groups
                loops.each_lane(
                    patch.groups,
                    tile.lanes,
                    lambda g: loops.store(placed.buffer, at + g, tensors.constant(0)),
                )
        pixels = loops.bind(placed.live_rows * columns, "pixels")

        def compute(panel: Expr, _: Expr, first_channel: Expr, channels: int) -> None:
            with loops.serial(loops.blocks_in(pixels, tile.rows), "tile") as step:
                origin = loops.bind(step * (tile.rows * layout.pitch), "origin")
                sums = packed.sums(tile, channels, panel)
                with tile.microkernel.each_step(layout.padded) as k:
                    starts = [origin + k + row * layout.pitch for row in range(tile.rows)]
                    sums.add(rows, starts, packed.panels, (panel * layout.padded + k) * tile.width)

                def write(pixel: Expr, channel: Expr, total: Expr) -> None:
                    place = loops.load(places, pixel)
                    value = kernel.carry(position, wide, index_at(place, first_channel + channel), total)[1]
                    loops.store(placed.buffer, place * patch.groups + channel, value)

                sums.finish(step * tile.rows, pixels, layout.padded, write)
            with loops.outlined():  # or the constants of two long activations displace the sums above
                convolve(kernel, placed, Span(first_channel, channels), strip)

        each_panel(tile, layer.groups, 1, split, splits, compute)
