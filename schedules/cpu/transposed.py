"""Transposed convolution, as one small direct convolution for each position within the stride.

Output `q * stride + phase`, before cropping, reads input `q - (tap * dilation) // stride` for just
the taps with `(tap * dilation) % stride == phase`. No zeros are inserted, and none are multiplied.
"""

from functools import partial

from tvm import tirx

from tilery.dsl import dims, tensors
from tilery.dsl.dims import Shape
from tilery.dsl.filters.convolution import ConvTranspose
from tilery.dsl.tensors import Expr
from tilery.schedules.cpu import loops
from tilery.schedules.cpu.convolution import Image, Layer, choose_block
from tilery.schedules.cpu.kernel import Declined, Kernel, Schedule
from tilery.schedules.cpu.knobs import Knobs
from tilery.schedules.cpu.machine import FLOAT_BYTES, Machine
from tilery.schedules.cpu.packing import PackPanels
from tilery.schedules.cpu.tile import Sums, Tile, choose_splits, choose_tile, each_panel, rows_from
from tilery.schedules.definition import Definition


def _reach(layer: Layer) -> list[int]:
    """How far before `q` the taps read."""
    return [(span - 1) // stride for span, stride in zip(layer.window.span, layer.window.stride, strict=True)]


def _grid(layer: Layer) -> tuple[Shape, Shape]:
    """The first `q` that reaches the cropped output on each axis, and how many do."""
    axes = list(zip(layer.size, layer.before, layer.window.stride, strict=True))
    return tuple(b // s for _, b, s in axes), tuple(dims.ceil_div(n + b, s) - b // s for n, b, s in axes)


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition, ConvTranspose)
    if layer.groups > 1 and layer.channels == 1:
        raise Declined("its groups are single channels, which would use one lane")
    reach, grid = _reach(layer), _grid(layer)[1]
    budget = knobs.share_of("patch", machine.cache_bytes, 4)

    def fits(rows: int, columns: int) -> bool:
        pixels = (rows + reach[0]) * (columns + reach[1])
        return pixels * layer.depth * layer.groups * FLOAT_BYTES <= budget

    block = choose_block(grid, layer.images, machine, fits)
    tile = choose_tile(knobs, machine, block[0] * block[1], layer.channels)
    blocks = layer.images * dims.typical_volume(tuple(map(dims.ceil_div, grid, block)))
    splits = choose_splits(knobs, machine, blocks, tile.panels(layer.channels) * layer.groups, setup=0.2)
    return Schedule(
        f"transposed, {tile}, block {block[0]}×{block[1]}",
        partial(_emit, layer, tile, block, splits),
        (PackPanels(tile.width, layer.groups, transposed=True),),
    )


def _emit(layer: Layer, tile: Tile, block: tuple[int, int], splits: int, kernel: Kernel) -> None:
    window, pitch, depth = layer.window, layer.depth * layer.groups, layer.depth
    reach, (origin, grid) = _reach(layer), _grid(layer)
    patch_width = block[1] + reach[1]

    with kernel.phase([splits, layer.batch, *map(dims.ceil_div, grid, block)], layer.flops) as (
        split,
        n,
        *cell,
    ):
        patch = kernel.scratch((block[0] + reach[0]) * patch_width * pitch, "patch")
        starts = [i * size for i, size in zip(cell, block, strict=True)]
        rows, columns = map(loops.block_extent, starts, block, grid)
        corner = [start + tensors.size(first) for start, first in zip(starts, origin, strict=True)]
        Image(kernel).stage(
            patch, n, corner[0] - reach[0], corner[1] - reach[1], (rows + reach[0], patch_width), pitch
        )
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
                    at = (y + reach[0]) * patch_width + x + reach[1]
                    origins.append(loops.bind(at * pitch + group * depth, "origin"))
                sums = Sums(tile, channels)
                with loops.serial(window.kernel[0], "ky") as ky, loops.serial(window.kernel[1], "kx") as kx:
                    up, lands_y = tensors.divide(ky * window.dilation[0], window.stride[0])
                    back, lands_x = tensors.divide(kx * window.dilation[1], window.stride[1])

                    def add_tap() -> None:
                        with loops.serial(depth, "k") as k:
                            offset = k - (up * patch_width + back) * pitch
                            step = ((panel * window.kernel[0] + ky) * window.kernel[1] + kx) * depth + k
                            sums.add(patch, [o + offset for o in origins], kernel.weights, step * tile.width)

                    loops.branch(tirx.all(lands_y == phase_y, lands_x == phase_x), add_tap)

                def place(pixel: Expr) -> list[Expr]:
                    axes = zip(
                        tensors.divide(pixel, columns),
                        corner,
                        window.stride,
                        (phase_y, phase_x),
                        layer.before,
                        strict=True,
                    )
                    return [
                        (i + first) * stride + phase - tensors.size(crop)
                        for i, first, stride, phase, crop in axes
                    ]

                sums.finish(
                    number * tile.rows,
                    pixels,
                    depth,
                    lambda pixel, channel, total: kernel.finish(
                        (n, first_channel + channel, *place(pixel)), total
                    ),
                    lambda pixel: tirx.all(*map(tensors.within, place(pixel), layer.size)),
                )

        each_panel(tile, layer.channels, layer.groups, split, splits, multiply)
