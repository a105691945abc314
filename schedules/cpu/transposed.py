"""Transposed convolution, by polyphase decomposition: one small direct convolution for each output phase.

An output's phase is its position modulo the stride. Output `q * stride + phase` reads input
`q + (phase + crop - tap * dilation) / stride`, for just the taps that make this a whole number.
No zeros are inserted, and none are multiplied.
"""

from functools import partial

from tvm import tirx

from tilery.dsl.filters.convolution import ConvTranspose
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.blocking import choose_patch_tiling
from tilery.schedules.cpu.image import Image
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import microkernel_for
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import Sums, Tile, each_panel, rows_from
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine


def _reach(layer: Layer) -> list[int]:
    """The halo: the extra input pixels that a block reads on each axis."""
    return [
        ceil_div(span - 1, stride)
        for span, stride in zip(layer.window.span, layer.window.stride, strict=True)
    ]


def _grid(layer: Layer) -> Shape:
    """The outputs of one phase on each axis, which `q` counts."""
    return tuple(map(ceil_div, layer.size, layer.window.stride))


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition, ConvTranspose)
    if layer.groups > 1 and layer.channels == 1:
        raise Declined("its groups are single channels, which would use one lane")
    reach, grid = _reach(layer), _grid(layer)
    microkernel = microkernel_for(machine)
    layout = PixelLayout.of(microkernel, layer.depth, layer.groups)
    is_cold = machine.outgrows_cache(microkernel.packed_bytes(layer.weight_bytes))
    budget = knobs.share_of("patch", machine.cache_bytes, 32 if is_cold else 4)

    def fits(rows: int, columns: int) -> bool:
        pixels = (rows + reach[0]) * (columns + reach[1])
        return pixels * layout.pitch * layout.type.bytes <= budget

    block, tile, splits = choose_patch_tiling(knobs, machine, microkernel, layer, grid, fits)
    return Schedule(
        f"transposed, {tile}, block {block[0]}×{block[1]}",
        partial(_emit, layer, layout, tile, block, splits),
        {definition.weight: microkernel.panel_packing(PackPanels(tile.width, layer.groups, transposed=True))},
    )


def _emit(
    layer: Layer, layout: PixelLayout, tile: Tile, block: tuple[int, int], splits: int, kernel: Kernel
) -> None:
    window, pitch, depth = layer.window, layout.pitch, layout.padded
    panels = kernel.weights_as(tile.microkernel.weights)
    reach, grid = _reach(layer), _grid(layer)
    axes = list(zip(layer.before, window.span, window.stride, strict=True))
    # Where the first input is from `q`, and what is left of the crop after that.
    origin = [ceil_div(crop - span + 1, stride) for crop, span, stride in axes]
    shift = [
        tensors.size(crop - first * stride) for (crop, _, stride), first in zip(axes, origin, strict=True)
    ]
    patch_width = block[1] + reach[1]

    counts = [splits, layer.batch, *map(ceil_div, grid, block)]
    with kernel.parallel_loop(counts, layer.flops) as (split, n, *cell):
        patch = kernel.scratch((block[0] + reach[0]) * patch_width * pitch, "patch", layout.type.dtype)
        starts = [i * size for i, size in zip(cell, block, strict=True)]
        rows, columns = map(loops.block_extent, starts, block, grid)
        corner = [start + tensors.size(first) for start, first in zip(starts, origin, strict=True)]
        Image(kernel).stage(layout, patch, n, corner[0], corner[1], (rows + reach[0], patch_width))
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
                sums = Sums(tile, channels)
                with loops.serial(window.kernel[0], "ky") as ky, loops.serial(window.kernel[1], "kx") as kx:
                    down, off_y = tensors.divide(
                        phase_y + shift[0] - ky * window.dilation[0], window.stride[0]
                    )
                    along, off_x = tensors.divide(
                        phase_x + shift[1] - kx * window.dilation[1], window.stride[1]
                    )

                    def add_tap() -> None:
                        with tile.microkernel.each_step(depth) as k:
                            offset = k + (down * patch_width + along) * pitch
                            row = ((panel * window.kernel[0] + ky) * window.kernel[1] + kx) * depth + k
                            sums.add(patch, [o + offset for o in origins], panels, row * tile.width)

                    loops.branch(tirx.all(off_y == 0, off_x == 0), add_tap)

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
                        (n, first_channel + channel, *place(pixel)), total
                    ),
                    lambda pixel: tirx.all(
                        *(i < tensors.size(size) for i, size in zip(place(pixel), layer.size, strict=True))
                    ),
                )

        each_panel(tile, layer.channels, layer.groups, split, splits, multiply)
