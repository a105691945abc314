"""Direct convolution of any kernel, stride, dilation and groups.

A task copies the input under a block of outputs into a patch that stays in cache, applying the
padding and any fused ops on the way. Register tiles then run over the block's pixels in row-major order.
"""

from dataclasses import replace
from functools import partial

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer, Plane
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.blocking import choose_patch_tiling
from tilery.schedules.cpu.image import Image, each_live_plane
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Operands
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import (
    COLD_PIXELS,
    Tile,
    each_panel,
    prefetch_next,
    rows_from,
)
from tilery.schedules.cpu.weights import Weights, packing
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition)
    if layer.is_sparse and layer.groups == 1 and not knobs.insists:
        raise Declined("its taps lie too far apart for a patch")
    microkernel = microkernel_for(definition.arithmetic, machine, Operands.CODES)
    layout = PixelLayout.of(microkernel, layer.depth, layer.groups)
    # Weights that outgrow the cache are read again for each block, so larger blocks then pay.
    is_cold = machine.outgrows_cache(microkernel.packed_bytes(layer.weight_bytes))
    budget = knobs.share_of("patch", machine.cache_bytes, 32 if is_cold else 4 if layer.groups == 1 else 8)

    def fits(rows: int, columns: int) -> bool:
        height, width = layer.patch_size(rows, columns)
        is_small = is_cold and rows * columns <= COLD_PIXELS
        return is_small or layer.planes * height * width * layout.pitch * layout.type.bytes <= budget

    block, tile, splits = choose_patch_tiling(knobs, machine, microkernel, layer, layer.size, fits)
    return Schedule(
        f"direct, {tile}, block {block[0]}×{block[1]}",
        partial(_emit, layer, layout, tile, block, splits, knobs.flag("prefetch", is_cold)),
        *packing(microkernel, definition.weight, *layer.trimming, PackPanels(tile.width, layer.groups)),
    )


def _emit(
    layer: Layer,
    layout: PixelLayout,
    tile: Tile,
    block: tuple[int, int],
    splits: int,
    is_cold: bool,
    kernel: Kernel,
) -> None:
    window, pitch, microkernel = layer.window, layout.pitch, tile.microkernel
    packed = Weights(kernel, microkernel)
    panels = packed.panels
    room = patch_height, patch_width = layer.patch_size(*block)
    depth = layer.planes * layer.taps * layout.padded
    # Where a window's row is contiguous in the patch, one loop covers its taps and channels.
    is_contiguous = layer.groups == 1 and window.dilation[1] == 1
    taps_across, run = (1, window.kernel[1] * pitch) if is_contiguous else (window.kernel[1], layout.padded)
    counts = [splits, layer.batch, *map(dims.ceil_div, layer.size, block)]

    with kernel.parallel_loop(counts, layer.flops) as (split, n, band, column):
        patch = kernel.scratch(layer.planes * patch_height * patch_width * pitch, "patch", layout.type.dtype)
        top, left = band * block[0], column * block[1]
        rows, columns = map(loops.block_extent, (top, left), block, layer.size)
        needed = (rows - 1) * window.stride[0] + window.span[0]
        Image(kernel, layer).stage(
            replace(layout, type=packed.input_type()), patch, n, layer.corner(top, left), needed, room
        )
        pixels = rows * columns

        def multiply(panel: Expr, group: Expr, first_channel: Expr, channels: int) -> None:
            weights = panel * depth * tile.width
            with loops.serial(loops.blocks_in(pixels, tile.rows), "tile") as number:
                origins = []
                for pixel in rows_from(tile, number * tile.rows, pixels):
                    y, x = tensors.divide(pixel, columns)
                    at = y * window.stride[0] * patch_width + x * window.stride[1]
                    origins.append(loops.bind(at * pitch + group * layout.padded, "origin"))
                sums = packed.sums(tile, channels, panel)

                def add_plane(kz: Expr, _: Plane) -> None:
                    with (
                        loops.serial(window.kernel[0], "ky") as ky,
                        loops.serial(taps_across, "kx") as kx,
                        microkernel.each_step(run) as k,
                    ):
                        row = ((kz * window.kernel[0] + ky) * taps_across + kx) * run + k
                        offset = (
                            (kz * patch_height + ky * window.dilation[0]) * patch_width
                            + kx * window.dilation[1]
                        ) * pitch + k
                        sums.add(
                            patch, [origin + offset for origin in origins], panels, weights + row * tile.width
                        )
                        if is_cold:
                            passes = -(-block[0] * block[1] // tile.rows)
                            prefetch_next(
                                tile, panels, weights + depth * tile.width, number * depth + row, passes
                            )

                each_live_plane(layer, n, add_plane)

                def write(pixel: Expr, channel: Expr, total: Expr) -> None:
                    y, x = tensors.divide(pixel, columns)
                    kernel.finish(layer.output_index(n, first_channel + channel, top + y, left + x), total)

                sums.finish(number * tile.rows, pixels, depth, write)

        each_panel(tile, layer.channels, layer.groups, split, splits, multiply)
