"""Cutting an output into blocks that stay in cache, and that threads share evenly."""

from collections.abc import Callable

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size, ceil_div
from tilery.schedules.common.kernel import LINE_BYTES
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.cpu.microkernel import Microkernel
from tilery.schedules.cpu.tile import Tile, choose_splits, choose_tile
from tilery.schedules.machine import FLOAT_BYTES, Machine

LINE_FLOATS = LINE_BYTES // FLOAT_BYTES


def even_block(total: Size, largest: int) -> int:
    """A block size up to `largest` that cuts `total` into nearly equal parts."""
    largest = max(largest, 1)
    return ceil_div(total, ceil_div(total, largest)) if isinstance(total, int) else largest


def block_of(total: Size, largest: int, unit: int) -> int:
    """The same in whole units, such as tiles or vectors."""
    return even_block(ceil_div(total, unit), ceil_div(largest, unit)) * unit


def skewed(pitch: int) -> int:
    """A distance between rows of scratch that does not put them all in a few sets of the cache."""
    return pitch + LINE_FLOATS * (pitch % 128 == 0)


def choose_block(
    size: Shape, images: int, machine: Machine, fits: Callable[[int, int], bool]
) -> tuple[int, int]:
    """Rows and columns of a block of outputs: as large as `fits`, and shared evenly by the threads."""
    height, width = size
    least_rows = 1 if height == 1 else 2
    columns = even_block(width, (64 if isinstance(width, int) else 24) * (4 if height == 1 else 1))
    while columns > 1 and not fits(least_rows, columns):
        columns = even_block(width, columns // 2)
    rows = max((r for r in range(1, min(dims.typical(height, 12), 32) + 1) if fits(r, columns)), default=1)
    if not isinstance(height, int):
        return rows, columns
    others = images * ceil_div(dims.typical(width), columns)
    bands = ceil_div(height, rows)
    while others * bands > 1 and others * bands % machine.threads and bands < height:
        bands += 1
    return ceil_div(height, bands), columns


def choose_patch_tiling(
    knobs: Knobs,
    machine: Machine,
    microkernel: Microkernel,
    layer: Layer,
    size: Shape,
    fits: Callable[[int, int], bool],
) -> tuple[tuple[int, int], Tile, int]:
    """For register tiles that run over a patch: the block, the tile, and the tasks per block."""
    block = choose_block(size, layer.images, machine, fits)
    tile = choose_tile(knobs, microkernel, block[0] * block[1], layer.channels)
    blocks = layer.images * dims.typical_volume(tuple(map(ceil_div, size, block)))
    panels = tile.panels(layer.channels) * layer.groups
    return block, tile, choose_splits(knobs, machine, blocks, panels, setup=0.2)
