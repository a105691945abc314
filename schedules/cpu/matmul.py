"""Dense layers and 1×1 convolutions: a matrix of pixels by channels, times the weights.

A convolution whose taps lie far apart is one too, once each pixel's window is unfolded into a row (im2col).
So is a strided one with scaled operands, since a scale belongs to a whole row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tilery.dsl.filters.reshaping import Reshape
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.contiguity import lies_along
from tilery.schedules.common.kernel import Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.loops import Span
from tilery.schedules.common.packing import FLOAT32, PackPanels
from tilery.schedules.cpu import scaling
from tilery.schedules.cpu.blocking import even_block, skewed
from tilery.schedules.cpu.image import Image
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Operands
from tilery.schedules.cpu.panels import Rows
from tilery.schedules.cpu.product import Product, scaled_unfolding
from tilery.schedules.cpu.slabs import PausedSums, choose_slabs, slabs_note
from tilery.schedules.cpu.staging import PixelLayout, readable_in_place
from tilery.schedules.cpu.tile import (
    COLD_PIXELS,
    Tile,
    choose_splits,
    choose_tile,
    each_panel,
    prefetch_next,
    rows_from,
)
from tilery.schedules.cpu.weights import Weights, packing
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

STREAMED_PIXELS = 200
"""Rows stream from the last cache faster than weights do from memory, so a block may outgrow the second."""
LEAST_STREAMED = 32768
"""Bytes. Weights that few pixels use are read about once, and so come from memory however well they fit."""
SLAB_COUNTS = (1, 2, 4, 8, 16, 32, 64)
THINNEST_SLAB = 256
"""With less depth than this, pausing the sums takes a noticeable part of a slab's time."""


@dataclass(frozen=True)
class Tiling:
    """How a product is cut.

    Attributes:
        block: The rows of a task.
        splits: The tasks that share a block's panels.
        depth: That of a panel, over all taps and with any padding.
    """

    tile: Tile
    block: int
    splits: int
    depth: int
    slabs: int
    prefetch: bool


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    product = Product.of(definition, knobs.insists or scaled_unfolding(definition, machine) is not None)
    pixels, microkernel = product.typical_pixels, product.microkernel(definition, machine, knobs)
    layout = PixelLayout.of(microkernel, product.depth, product.groups)
    tile = choose_tile(knobs, microkernel, pixels, product.channels)
    tiles = ceil_div(pixels, tile.rows)
    weight_bytes = microkernel.packed_bytes(product.weight_bytes)
    is_cold = machine.outgrows_cache(weight_bytes) or (
        pixels <= STREAMED_PIXELS and weight_bytes >= LEAST_STREAMED
    )
    fitting = machine.cache_bytes // 2 // (product.taps * layout.pitch * layout.type.bytes * tile.rows)
    # If the weights stay in cache, small blocks are best: the output is then written in order.
    options = [even_block(tiles, most) for most in (1, 2, 4, 8, 16, 32, 64)]
    block = knobs.pick(
        "block",
        even_block(
            tiles,
            max(fitting, (COLD_PIXELS if product.unfolded else STREAMED_PIXELS) // tile.rows)
            if is_cold
            else 2,
        ),
        options,
    )
    splits = choose_splits(
        knobs, machine, ceil_div(tiles, block), tile.panels(product.channels) * product.groups, setup=0.5
    )
    prefetches = knobs.flag("prefetch", is_cold and block > 1)
    to_panels: list[Op] = [*product.trimming, PackPanels(tile.width, product.groups)]
    if product.unfolded and microkernel.operands is Operands.SCALED:
        layout = PixelLayout.of(microkernel, product.taps * product.depth)
        to_panels.append(Reshape((1, tile.panels(product.channels), layout.depth, tile.width)))
    depth = layout.padded * (1 if microkernel.operands is Operands.SCALED else product.taps)
    counts = [n for n in SLAB_COUNTS if n == 1 or (block > 1 and depth >= n * THINNEST_SLAB)]
    slabs = choose_slabs(knobs, machine, tile, depth, counts)
    return Schedule(
        f"matrix product, {tile}, block {block * tile.rows}{slabs_note(slabs)}",
        partial(_emit, product, layout, Tiling(tile, block * tile.rows, splits, depth, slabs, prefetches)),
        *packing(microkernel, definition.weight, *to_panels),
        peak_ratio=microkernel.peak_ratio,
    )


def _rows(
    product: Product, layout: PixelLayout, tile: Tile, kernel: Kernel, pixels: Span
) -> tuple[loops.Buffer, Callable[[Expr], Expr]]:
    """A buffer in which each of a block's pixels has its channels side by side, and where each begins."""
    source, pitch, first = kernel.source(0), skewed(product.taps * layout.pitch), pixels.start
    if not product.unfolded and (stored := readable_in_place(kernel, layout, product.axis)):
        return stored.buffer, lambda pixel: stored.offset(product.input_index(first + pixel, tensors.size(0)))
    rows = kernel.scratch(pixels.block * pitch, "rows", layout.type.dtype)
    is_dense = (
        len(kernel.definition.heavy) == 1 and product.axis == len(product.pixels) > 0 and layout.groups == 1
    )
    if (
        is_dense
        and tile.microkernel.operands is Operands.VALUES
        and lies_along(kernel, source, product.axis - 1)
    ):
        staged, depth = Rows(tile, rows, 0, pitch), Span.whole(layout.depth)
        staged.fill(
            pixels, depth, lambda *at: kernel.read(source, product.input_index(*at)), is_transposed=True
        )
        return rows, lambda pixel: pixel * pitch
    with loops.serial(pixels.count, "pixel") as pixel:
        if layer := product.unfolded:
            at = tensors.unravel(first + pixel, (layer.batch, *layer.size))
            Image(kernel, layer).unfold(layout, rows, pixel * pitch, *at)
        else:
            with product.row(kernel, first + pixel) as read:
                layout.fill(rows, pixel * pitch, read)
    return rows, lambda pixel: pixel * pitch


def _scaled_rows(
    product: Product, layout: PixelLayout, packed: Weights, kernel: Kernel, pixels: Span, steps: loops.Buffer
) -> tuple[loops.Buffer, Callable[[Expr], Expr]]:
    """The same for scaled inputs, with a `layout` of all taps. `steps` gets what 1 stands for in a row."""
    pitch, lanes = skewed(layout.pitch), layout.lanes
    rows = kernel.scratch(pixels.block * pitch, "rows", layout.type.dtype)
    floats = kernel.scratch(lanes * pitch, "floats")

    def copy(pixel: Expr, start: Expr) -> None:
        def balance(read: Callable[[Expr], Expr]) -> None:
            loops.each_lane(
                layout.depth, lanes, lambda k: loops.store(floats, start + k, read(k) * packed.gain(k))
            )

        if layer := product.unfolded:
            at = tensors.unravel(pixel, (layer.batch, *layer.size))
            Image(kernel, layer).unfold(
                PixelLayout(FLOAT32, lanes, 1, layer.depth, layer.depth), floats, start, *at
            )
            balance(lambda k: loops.load(floats, start + k))
        else:
            with product.row(kernel, pixel) as read:
                balance(read)

    def scale(first: Expr, count: int | Expr) -> None:
        with loops.serial(count, "row") as row:
            copy(pixels.start + first + row, row * pitch)
            layout.pad(rows, (first + row) * pitch)
        scaling.scale_rows(
            lanes,
            count,
            layout.depth,
            lambda row, k: loops.load(floats, row * pitch + k),
            lambda row, k, value: layout.type.store(rows, (first + row) * pitch + k, value),
            lambda row, step: loops.store(steps, first + row, step),
        )

    scaling.each_group(pixels.count, lanes, scale)
    return rows, lambda pixel: pixel * pitch


def _emit(product: Product, layout: PixelLayout, tiling: Tiling, kernel: Kernel) -> None:
    tile, block, splits, depth = tiling.tile, tiling.block, tiling.splits, tiling.depth
    is_scaled = tile.microkernel.operands is Operands.SCALED
    total, tiles = dims.volume(product.pixels), block // tile.rows
    slab_depth = tile.microkernel.padded(ceil_div(depth, tiling.slabs))
    slabs = ceil_div(depth, slab_depth)
    packed = Weights(kernel, tile.microkernel)
    panels = packed.panels
    with kernel.parallel_loop([splits, ceil_div(total, block)], kernel.definition.flops) as (split, number):
        pixels = Span.of(number, block, total)
        steps = kernel.scratch(block, "steps") if is_scaled else None
        paused = PausedSums(kernel, tile, tiles, slabs)
        if steps is None:
            inputs, start_of = _rows(product, replace(layout, type=packed.input_type()), tile, kernel, pixels)
        else:
            inputs, start_of = _scaled_rows(product, layout, packed, kernel, pixels, steps)

        def multiply(panel: Expr, group: Expr, first_channel: Expr, channels: int) -> None:
            def write(pixel: Expr, channel: Expr, total: Expr) -> None:
                kernel.finish(product.output_index(pixels.start + pixel, first_channel + channel), total)

            with (
                loops.serial(slabs, "slab") as slab,
                loops.serial(loops.blocks_in(pixels.count, tile.rows), "tile") as step,
            ):
                part, rows = Span.of(slab, slab_depth, depth), rows_from(tile, step * tile.rows, pixels.count)
                weights = (panel * depth + part.start) * tile.width
                origins = [loops.bind(start_of(row) + group * depth + part.start, "origin") for row in rows]
                sums = packed.sums(tile, channels, panel, lambda row: loops.load(steps, rows[row]))

                def add() -> None:
                    with tile.microkernel.each_step(part.count) as k:
                        sums.add(inputs, [origin + k for origin in origins], panels, weights + k * tile.width)
                        if tiling.prefetch:
                            following = weights + slab_depth * tile.width
                            prefetch_next(tile, panels, following, step * slab_depth + k, tiles)

                finish = partial(sums.finish, step * tile.rows, pixels.count, depth, write)
                paused.around(sums, step, slab, add, finish)

        each_panel(tile, product.channels, product.groups, split, splits, multiply)
