"""Direct convolution of any kernel, stride, dilation and groups.

A task copies the input under a block of outputs into a patch that stays in cache, applying the
padding and any fused ops on the way. Register tiles then run over the block's pixels in row-major order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.blocking import choose_patch_tiling
from tilery.schedules.cpu.image import Image, each_live_plane
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Operands
from tilery.schedules.cpu.slabs import PausedSums, choose_slabs, slabs_note
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import (
    COLD_PIXELS,
    Sums,
    Tile,
    each_panel,
    prefetch_next,
    rows_from,
)
from tilery.schedules.cpu.weights import Weights, packing
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine


@dataclass(frozen=True)
class Tiling:
    """How a layer is cut.

    Attributes:
        block: The rows and columns of a task's outputs.
        splits: The tasks that share a block's panels.
        slabs: The parts of a panel, each some rows of the window.
    """

    tile: Tile
    block: tuple[int, int]
    splits: int
    slabs: int
    prefetch: bool


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition)
    if layer.is_sparse and layer.groups == 1 and not knobs.insists:
        raise Declined("its taps lie too far apart for a patch")
    microkernel = microkernel_for(definition.arithmetic, machine, Operands.CODES)
    layout = PixelLayout.of(microkernel, layer.depth, layer.groups)
    # Weights that outgrow the cache are read again for each block, so larger blocks then pay.
    is_cold = machine.outgrows_cache(microkernel.packed_bytes(layer.weight_bytes))
    budget = knobs.share_of("patch", machine.cache_bytes, 16 if is_cold else 4 if layer.groups == 1 else 8)

    def fits(rows: int, columns: int) -> bool:
        height, width = layer.patch_size(rows, columns)
        is_small = is_cold and rows * columns <= COLD_PIXELS
        return is_small or layer.planes * height * width * layout.pitch * layout.type.bytes <= budget

    block, tile, splits = choose_patch_tiling(knobs, machine, microkernel, layer, layer.size, fits)
    rows = layer.planes * layer.window.kernel[0]
    divisors = [count for count in range(1, rows + 1) if rows % count == 0]
    slabs = choose_slabs(knobs, machine, tile, layer.planes * layer.taps * layout.padded, divisors)
    tiling = Tiling(tile, block, splits, slabs, knobs.flag("prefetch", is_cold))
    panels = PackPanels(tile.width, layer.groups)
    return Schedule(
        f"direct, {tile}, block {block[0]}×{block[1]}{slabs_note(slabs)}",
        partial(_emit, layer, layout, tiling),
        *packing(microkernel, definition.weight, *layer.trimming, panels, parted=len(layer.slides[:-2])),
        peak_ratio=microkernel.peak_ratio,
    )


def _emit(layer: Layer, layout: PixelLayout, tiling: Tiling, kernel: Kernel) -> None:
    tile, block, slabs = tiling.tile, tiling.block, tiling.slabs
    window, pitch, microkernel = layer.window, layout.pitch, tile.microkernel
    packed = Weights(kernel, microkernel)
    room = patch_height, patch_width = layer.patch_size(*block)
    depth = layer.planes * layer.taps * layout.padded
    slab_rows, slab_depth = layer.planes * window.kernel[0] // slabs, depth // slabs
    # Where a window's row is contiguous in the patch, one loop covers its taps and channels.
    is_contiguous = layer.groups == 1 and window.dilation[1] == 1
    taps_across, run = (1, window.kernel[1] * pitch) if is_contiguous else (window.kernel[1], layout.padded)
    counts = [tiling.splits, layer.batch, *map(dims.ceil_div, layer.size, block)]
    tiles = dims.ceil_div(block[0] * block[1], tile.rows)

    with kernel.parallel_loop(counts, layer.flops) as (split, n, band, column):
        patch = kernel.scratch(layer.planes * patch_height * patch_width * pitch, "patch", layout.type.dtype)
        paused = PausedSums(kernel, tile, tiles, slabs)
        top, left = band * block[0], column * block[1]
        rows, columns = map(loops.block_extent, (top, left), block, layer.size)
        needed = (rows - 1) * window.stride[0] + window.span[0]
        Image(kernel, layer).stage(
            replace(layout, type=packed.input_type()), patch, n, layer.corner(top, left), needed, room
        )
        pixels = rows * columns

        def origin(pixel: Expr, group: Expr) -> Expr:
            y, x = tensors.divide(pixel, columns)
            at = y * window.stride[0] * patch_width + x * window.stride[1]
            return loops.bind(at * pitch + group * layout.padded, "origin")

        def add_slab(sums: Sums, origins: list[Expr], weights: Expr, slab: Expr, number: Expr) -> None:
            with loops.serial(slab_rows, "ky") as row:
                kz, ky = tensors.unravel(slab * slab_rows + row, (layer.planes, window.kernel[0]))

                def add_row() -> None:
                    with loops.serial(taps_across, "kx") as kx, microkernel.each_step(run) as k:
                        step = (row * taps_across + kx) * run + k
                        y, x = kz * patch_height + ky * window.dilation[0], kx * window.dilation[1]
                        inputs = [origin + ((y * patch_width + x) * pitch + k) for origin in origins]
                        sums.add(patch, inputs, packed.panels, weights + step * tile.width)
                        if tiling.prefetch:
                            following = weights + slab_depth * tile.width
                            prefetch_next(tile, packed.panels, following, number * slab_depth + step, tiles)

                loops.branch(layer.plane(n, kz).is_live, add_row)

        def multiply(panel: Expr, group: Expr, first_channel: Expr, channels: int) -> None:
            def write(pixel: Expr, channel: Expr, total: Expr) -> None:
                y, x = tensors.divide(pixel, columns)
                kernel.finish(layer.output_index(n, first_channel + channel, top + y, left + x), total)

            def each_part(body: Callable[[Expr], None]) -> None:
                each_live_plane(layer, n, lambda kz, _: body(panel * layer.planes + kz))

            with (
                loops.serial(slabs, "slab") as slab,
                loops.serial(loops.blocks_in(pixels, tile.rows), "tile") as number,
            ):
                origins = [origin(pixel, group) for pixel in rows_from(tile, number * tile.rows, pixels)]
                sums = packed.sums_of_parts(tile, channels, each_part)
                weights = (panel * depth + slab * slab_depth) * tile.width
                paused.around(
                    sums,
                    number,
                    slab,
                    partial(add_slab, sums, origins, weights, slab, number),
                    partial(sums.finish, number * tile.rows, pixels, depth, write),
                )

        each_panel(tile, layer.channels, layer.groups, split, tiling.splits, multiply)
