"""Dense layers and 1×1 convolutions: a matrix of pixels by channels, times the weights.

A convolution whose taps lie far apart is one too, once each pixel's window is unfolded into a row (im2col).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tilery.dsl.filters.dense import Dense
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.blocking import even_block
from tilery.schedules.cpu.image import Image
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import microkernel_for
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import (
    COLD_PIXELS,
    Sums,
    Tile,
    choose_splits,
    choose_tile,
    each_panel,
    prefetch_next,
    rows_from,
)
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES, Machine


@dataclass(frozen=True)
class Product:
    """A layer as a matrix product.

    Attributes:
        axis: The axis of the input and of the output along which channels lie.
        depth: The input channels of one group.
        channels: The output channels of one group.
        unfolded: The convolution, if its windows must be unfolded into rows first.
    """

    pixels: Shape
    axis: int
    stride: tuple[int, ...]
    groups: int
    depth: int
    channels: int
    unfolded: Layer | None = None

    @staticmethod
    def of(definition: Definition, insists: bool) -> "Product":
        anchor = definition.anchor
        if anchor and isinstance(anchor.op, Dense):
            weight = dims.fixed(definition.shape_at(anchor.sources[1]))
            rows = anchor.shape[:-1]
            if weight is None or 0 in (*weight, *rows):
                raise Declined("it is empty, or its weight has an open size")
            return Product(rows, len(rows), (1,) * len(rows), 1, weight[1], weight[0])
        layer = Layer.of(definition)
        unpadded = all(pad == (0, 0) for pad in layer.window.pads(layer.source))
        pixels, stride = (layer.batch, *layer.size), (1, *layer.window.stride)
        if layer.taps == 1 and unpadded:
            return Product(pixels, 1, stride, layer.groups, layer.depth, layer.channels)
        if layer.is_sparse or (insists and layer.groups == 1):
            return Product(pixels, 1, stride, 1, layer.depth, layer.channels, layer)
        raise Declined("its windows overlap, so that unfolding them would copy much twice")

    def output_index(self, pixel: Expr, channel: Expr) -> Index:
        at = tensors.unravel(pixel, self.pixels)
        return (*at[: self.axis], channel, *at[self.axis :])

    def input_index(self, pixel: Expr, channel: Expr) -> Index:
        at = [i * stride for i, stride in zip(tensors.unravel(pixel, self.pixels), self.stride, strict=True)]
        return (*at[: self.axis], channel, *at[self.axis :])

    @property
    def taps(self) -> int:
        return self.unfolded.taps if self.unfolded else 1

    @property
    def weight_bytes(self) -> int:
        return self.groups * self.taps * self.depth * self.channels * FLOAT_BYTES


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    product = Product.of(definition, knobs.insists)
    pixels = dims.typical(dims.volume(product.pixels), 48 if product.axis == len(product.pixels) else 4096)
    microkernel = microkernel_for(machine)
    layout = PixelLayout.of(microkernel, product.depth, product.groups)
    tile = choose_tile(knobs, microkernel, pixels, product.channels)
    tiles = ceil_div(pixels, tile.rows)
    is_cold = machine.outgrows_cache(microkernel.packed_bytes(product.weight_bytes))
    fitting = machine.cache_bytes // 2 // (product.taps * layout.pitch * layout.type.bytes * tile.rows)
    # If the weights stay in cache, small blocks are best: the output is then written in order.
    options = [even_block(tiles, most) for most in (1, 2, 4, 8, 16, 32, 64)]
    block = knobs.pick(
        "block", even_block(tiles, max(fitting, COLD_PIXELS // tile.rows) if is_cold else 2), options
    )
    splits = choose_splits(
        knobs, machine, ceil_div(tiles, block), tile.panels(product.channels) * product.groups, setup=0.5
    )
    return Schedule(
        f"matrix product, {tile}, block {block * tile.rows}",
        partial(
            _emit,
            product,
            layout,
            tile,
            block * tile.rows,
            splits,
            knobs.flag("prefetch", is_cold and block > 1),
        ),
        {definition.weight: microkernel.panel_packing(PackPanels(tile.width, product.groups))},
    )


def _rows(
    product: Product, layout: PixelLayout, kernel: Kernel, block: int, first: Expr, count: Expr
) -> tuple[loops.Buffer, Callable[[Expr], Expr]]:
    """A buffer in which each of a block's pixels has its channels side by side, and where each begins."""
    source, pitch = kernel.source(0), product.taps * layout.pitch
    stored = None if product.unfolded or layout.has_padding else kernel.operands.get(source.te.op)
    if (
        stored
        and stored.storage.encoding == layout.type.name
        and stored.storage.is_contiguous_along(product.axis)
    ):
        return stored.buffer, lambda pixel: stored.offset(product.input_index(first + pixel, tensors.size(0)))
    rows = kernel.scratch(block * pitch, "rows", layout.type.dtype)
    with loops.serial(count, "pixel") as pixel:
        if product.unfolded:
            Image(kernel).unfold(
                product.unfolded, layout, rows, pixel * pitch, *tensors.unravel(first + pixel, product.pixels)
            )
        else:
            layout.fill(
                rows, pixel * pitch, lambda c: kernel.read(source, product.input_index(first + pixel, c))
            )
    return rows, lambda pixel: pixel * pitch


def _emit(
    product: Product, layout: PixelLayout, tile: Tile, block: int, splits: int, is_cold: bool, kernel: Kernel
) -> None:
    pixels, depth = dims.volume(product.pixels), product.taps * layout.padded
    panels = kernel.weights_as(tile.microkernel.weights)
    with kernel.parallel_loop([splits, ceil_div(pixels, block)], kernel.definition.flops) as (split, number):
        first = number * block
        count = loops.block_extent(first, block, pixels)
        inputs, start_of = _rows(product, layout, kernel, block, first, count)

        def multiply(panel: Expr, group: Expr, first_channel: Expr, channels: int) -> None:
            weights = panel * depth * tile.width
            with loops.serial(loops.blocks_in(count, tile.rows), "tile") as step:
                rows = rows_from(tile, step * tile.rows, count)
                origins = [loops.bind(start_of(pixel) + group * depth, "origin") for pixel in rows]
                sums = Sums(tile, channels)
                with tile.microkernel.each_step(depth) as k:
                    sums.add(inputs, [origin + k for origin in origins], panels, weights + k * tile.width)
                    if is_cold:
                        following = weights + depth * tile.width
                        prefetch_next(tile, panels, following, step * depth + k, block // tile.rows)

                def write(pixel: Expr, channel: Expr, total: Expr) -> None:
                    kernel.finish(product.output_index(first + pixel, first_channel + channel), total)

                sums.finish(step * tile.rows, count, depth, write)

        each_panel(tile, product.channels, product.groups, split, splits, multiply)
