"""Transposed convolution, by polyphase decomposition: one small direct convolution for each output phase.

An output's phase is its position modulo the stride. Output `q * stride + phase` reads input
`q + (phase + crop - tap * dilation) / stride`, for just the taps that make this a whole number.
No zeros are inserted, and none are multiplied.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tvm import tirx

from tilery.dsl.filters.convolution import ConvTranspose
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, Size, ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer, Plane, Slide
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.blocking import choose_patch_tiling
from tilery.schedules.cpu.image import Image, each_live_plane
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Operands
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import Tile, each_panel, rows_from
from tilery.schedules.cpu.weights import Weights, packing
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine


def halo(slide: Slide) -> int:
    """The extra inputs that a block of one phase's outputs reads."""
    return ceil_div(slide.span - 1, slide.stride)


def phase_origin(slide: Slide) -> Size:
    """The first input that output `q` of any phase reads, counted from `q`."""
    return ceil_div(slide.before - (slide.span - 1), slide.stride)


def phase_tap(slide: Slide, phase: Expr, tap: Expr) -> tuple[Expr, Expr]:
    """The input that a tap reads, counted from `phase_origin`, and whether that phase has the tap at all."""
    shift = tensors.size(slide.before - phase_origin(slide) * slide.stride)
    offset, rest = tensors.divide(phase + shift - tap * slide.dilation, slide.stride)
    return offset, tirx.EQ(rest, tensors.size(0))


def _grid(layer: Layer) -> Shape:
    """The number of outputs in one phase along each axis, which is the range of `q`."""
    return tuple(map(ceil_div, layer.size, layer.window.stride))


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition, ConvTranspose)
    reach, grid = list(map(halo, layer.tiled)), _grid(layer)
    microkernel = microkernel_for(definition.arithmetic, machine, Operands.CODES)
    layout = PixelLayout.of(microkernel, layer.depth, layer.groups)
    is_cold = machine.outgrows_cache(microkernel.packed_bytes(layer.weight_bytes))
    budget = knobs.share_of("patch", machine.cache_bytes, 32 if is_cold else 4)

    def fits(rows: int, columns: int) -> bool:
        pixels = layer.planes * (rows + reach[0]) * (columns + reach[1])
        return pixels * layout.pitch * layout.type.bytes <= budget

    block, tile, splits = choose_patch_tiling(knobs, machine, microkernel, layer, grid, fits)
    panels = PackPanels(tile.width, layer.groups, transposed=True)
    return Schedule(
        f"transposed, {tile}, block {block[0]}×{block[1]}",
        partial(_emit, layer, layout, tile, block, splits),
        *packing(microkernel, definition.weight, panels, parted=len(layer.slides)),
        peak_ratio=microkernel.peak_ratio,
    )


def _emit(
    layer: Layer, layout: PixelLayout, tile: Tile, block: tuple[int, int], splits: int, kernel: Kernel
) -> None:
    window, pitch, depth = layer.window, layout.pitch, layout.padded
    packed = Weights(kernel, tile.microkernel)
    reach, grid = list(map(halo, layer.tiled)), _grid(layer)
    room = patch_height, patch_width = block[0] + reach[0], block[1] + reach[1]

    counts = [splits, layer.batch, *map(ceil_div, grid, block)]
    with kernel.parallel_loop(counts, layer.flops) as (split, n, *cell):
        patch = kernel.scratch(layer.planes * patch_height * patch_width * pitch, "patch", layout.type.dtype)
        starts = [i * size for i, size in zip(cell, block, strict=True)]
        rows, columns = map(loops.block_extent, starts, block, grid)
        corner = [
            start + tensors.size(phase_origin(slide))
            for start, slide in zip(starts, layer.tiled, strict=True)
        ]
        staged = replace(layout, type=packed.input_type())
        Image(kernel, layer).stage(staged, patch, n, (corner[0], corner[1]), rows + reach[0], room)
        pixels = rows * columns

        def multiply(panel: Expr, group: Expr, first_channel: Expr, channels: int) -> None:
            with (
                loops.serial(loops.blocks_in(pixels, tile.rows), "tile") as number,
                loops.serial(window.stride[0], "phase_y") as phase_y,
                loops.serial(window.stride[1], "phase_x") as phase_x,
            ):
                origins = []
                for pixel in rows_from(tile, number * tile.rows, pixels):
                    y, x = tensors.divide(pixel, columns)
                    at = y * patch_width + x
                    origins.append(loops.bind(at * pitch + group * depth, "origin"))

                def each_tap(body: Callable[[Expr, Expr], None]) -> None:
                    """Call `body(its number among all panels' taps, its input)` for each of this phase's."""

                    def in_plane(kz: Expr, _: Plane) -> None:
                        with (
                            loops.serial(window.kernel[0], "ky") as ky,
                            loops.serial(window.kernel[1], "kx") as kx,
                        ):
                            down, is_row = phase_tap(layer.tiled[0], phase_y, ky)
                            along, is_column = phase_tap(layer.tiled[1], phase_x, kx)
                            start = ((kz * patch_height + down) * patch_width + along) * pitch
                            tap = (panel * layer.planes + kz) * layer.taps + ky * window.kernel[1] + kx
                            loops.branch(tirx.all(is_row, is_column), lambda: body(tap, start))

                    each_live_plane(layer, n, in_plane)

                sums = packed.sums_of_parts(tile, channels, lambda add: each_tap(lambda tap, _: add(tap)))

                def add_tap(tap: Expr, start: Expr) -> None:
                    with tile.microkernel.each_step(depth) as k:
                        at = (tap * depth + k) * tile.width
                        sums.add(patch, [origin + start + k for origin in origins], packed.panels, at)

                each_tap(add_tap)

                def place(pixel: Expr) -> list[Expr]:
                    at = zip(
                        tensors.divide(pixel, columns), starts, window.stride, (phase_y, phase_x), strict=True
                    )
                    return [(i + start) * stride + phase for i, start, stride, phase in at]

                sums.finish(
                    number * tile.rows,
                    pixels,
                    depth,
                    lambda pixel, channel, total: kernel.finish(
                        layer.output_index(n, first_channel + channel, *place(pixel)), total
                    ),
                    lambda pixel: tirx.all(
                        *(i < tensors.size(size) for i, size in zip(place(pixel), layer.size, strict=True))
                    ),
                )

        each_panel(tile, layer.channels, layer.groups, split, splits, multiply)
