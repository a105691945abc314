"""Winograd convolution, for 3×3 kernels with stride 1.

The output is cut into cells of m×m pixels. A task takes a block of cells from input transform,
through (m + 2)² matrix products, to output transform, while all of it stays in cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl import dims, tensors
from tilery.dsl.dims import Shape
from tilery.dsl.tensors import Expr
from tilery.schedules.cpu import loops
from tilery.schedules.cpu.convolution import Image, Layer, even_block
from tilery.schedules.cpu.kernel import Declined, Kernel, Schedule
from tilery.schedules.cpu.knobs import Knobs
from tilery.schedules.cpu.loops import Buffer
from tilery.schedules.cpu.machine import FLOAT_BYTES, Machine
from tilery.schedules.cpu.packing import PackPanels
from tilery.schedules.cpu.tile import (
    Sums,
    Tile,
    best_tiles,
    choose_splits,
    choose_tile,
    each_panel,
    prefetch_next,
)
from tilery.schedules.cpu.winograd_transforms import TransformWeights, transform_data, transform_result
from tilery.schedules.definition import Definition

SIZES = (2, 4, 6)
"""Beyond 6, rounding errors grow faster than the savings."""
TRANSFORM_CYCLES = 3.5
"""To transform one vector of one point, in or out."""
MEMORY_BYTES_PER_CYCLE = 5
"""At which weights arrive when a run first needs them."""
SKEW = 16
"""Values between the points of the scratch, so that a power of two does not put them in one cache set."""


@dataclass(frozen=True)
class Tiling:
    m: int
    tile: Tile
    block: int
    splits: int
    prefetch: bool

    @property
    def points(self) -> int:
        return (self.m + 2) ** 2


def cell_grid(layer: Layer, m: int) -> Shape:
    return (layer.batch, *(dims.ceil_div(size, m) for size in layer.size))


def choose_tiling(knobs: Knobs, layer: Layer, machine: Machine, m: int) -> Tiling:
    cells = dims.typical(dims.volume(cell_grid(layer, m)), 240)
    tile = choose_tile(knobs, machine, cells, layer.channels)
    cell_bytes = (m + 2) ** 2 * (layer.depth + tile.width) * FLOAT_BYTES
    # Weights that outgrow the cache are read again for each block, so larger blocks then pay.
    is_cold = layer.weight_bytes * (m + 2) ** 2 // 9 > machine.cache_bytes // 2
    fitting = machine.cache_bytes // (1 if is_cold else 4) // (cell_bytes * tile.rows)
    tiles = -(-cells // tile.rows)
    default = even_block(tiles, min(max(fitting, 4 if is_cold else 1), 6))
    block = knobs.pick("block", default, (even_block(tiles, most) for most in (1, 2, 3, 4, 6, 9, 12)))
    setup = 2 * TRANSFORM_CYCLES / tile.width
    splits = choose_splits(knobs, machine, -(-tiles // block), tile.panels(layer.channels), setup)
    return Tiling(m, tile, block * tile.rows, splits, knobs.flag("prefetch", is_cold))


def _overlapped(arithmetic: float, weight_bytes: float) -> float:
    memory = weight_bytes / MEMORY_BYTES_PER_CYCLE
    return max(arithmetic, memory) + min(arithmetic, memory) / 4


def _cycles(layer: Layer, tiling: Tiling) -> float:
    cells = dims.typical(dims.volume(cell_grid(layer, tiling.m)), 48**2 // tiling.m**2)
    products = tiling.points * layer.depth * tiling.tile.cycles(cells, layer.channels)
    vectors = sum(-(-count // tiling.tile.lanes) for count in (layer.depth, layer.channels))
    transforms = cells * tiling.points * vectors * TRANSFORM_CYCLES
    weight_bytes = layer.weight_bytes * tiling.points / 9
    repacking = weight_bytes / MEMORY_BYTES_PER_CYCLE if layer.repacks else 0
    return _overlapped(products, weight_bytes) + transforms + repacking


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition)
    if not layer.suits_winograd:
        raise Declined("it is not 3×3 with stride 1, no dilation, one group and enough channels")
    cycles = {m: _cycles(layer, choose_tiling(Knobs(), layer, machine, m)) for m in SIZES}
    pixels = dims.typical(dims.volume(cell_grid(layer, 1)), 48**2)
    direct = 9 * layer.depth * best_tiles(machine, pixels, layer.channels)[0].cycles(pixels, layer.channels)
    if _overlapped(direct, layer.weight_bytes) < min(cycles.values()) and not knobs.insists:
        raise Declined("the direct algorithm is faster on so few pixels")
    tiling = choose_tiling(knobs, layer, machine, knobs.pick("m", min(SIZES, key=cycles.__getitem__), SIZES))
    return Schedule(
        f"Winograd F({tiling.m},3), {tiling.tile}, block {tiling.block}",
        partial(_emit, layer, tiling),
        (PackPanels(tiling.tile.width), TransformWeights(tiling.m)),
    )


def _emit(layer: Layer, tiling: Tiling, kernel: Kernel) -> None:
    m, tile, block, depth = tiling.m, tiling.tile, tiling.block, layer.depth
    grid = cell_grid(layer, m)
    cells = dims.volume(grid)
    data_step, product_step = block * depth + SKEW, block * tile.width + SKEW

    def locate(cell: Expr) -> list[Expr]:
        n, y, x = tensors.unravel(cell, grid)
        return [loops.bind(n, "n"), loops.bind(y * m, "top"), loops.bind(x * m, "left")]

    with kernel.phase([tiling.splits, dims.ceil_div(cells, block)], layer.flops) as (split, number):
        data = kernel.scratch(tiling.points * data_step, "data")
        products = kernel.scratch(tiling.points * product_step, "products")
        first = number * block
        count = loops.block_extent(first, block, cells)
        with loops.serial(count, "cell") as cell:
            transform_cell(kernel, layer, m, locate(first + cell), data, cell * depth, data_step)

        def multiply(panel: Expr, _: Expr, first_channel: Expr, channels: int) -> None:
            # The rows of a last tile that lie past `count` hold stale scratch, and are never read back.
            with loops.serial(tiling.points, "point") as point:
                weights = (panel * tiling.points + point) * depth * tile.width
                with loops.serial(loops.blocks_in(count, tile.rows), "tile") as step:
                    origin = loops.bind(point * data_step + step * tile.rows * depth, "origin")
                    sums = Sums(tile, channels)
                    with loops.serial(depth, "k") as k:
                        rows = [origin + k + row * depth for row in range(tile.rows)]
                        sums.add(data, rows, kernel.weights, weights + k * tile.width)
                        if tiling.prefetch:
                            following = weights + depth * tile.width
                            prefetch_next(
                                tile, kernel.weights, following, step * depth + k, block // tile.rows
                            )
                    sums.copy_to(products, point * product_step + step * tile.rows * tile.width)
            with loops.serial(count, "cell") as cell:
                where = locate(first + cell)

                def finish(start: Expr, lanes: int) -> None:
                    at = cell * tile.width + start
                    _finish_cell(
                        kernel, layer, m, where, first_channel + start, lanes, products, at, product_step
                    )

                loops.in_vectors(channels, tile.lanes, finish)

        each_panel(tile, layer.channels, 1, split, tiling.splits, multiply)


def transform_cell(
    kernel: Kernel, layer: Layer, m: int, where: list[Expr], data: Buffer, at: Expr, step: int
) -> None:
    """Transform the input under one cell, down its columns and then along its rows."""
    side, width, image = m + 2, kernel.machine.lanes, Image(kernel)
    n, (top, left) = where[0], layer.corner(*where[1:])

    def transform(read: Callable[[Expr, Expr, Expr, Expr], Expr], start: Expr, lanes: int) -> None:
        half = loops.allocate(side * side * width, "half")
        with loops.serial(side, "x") as x, loops.lanes(lanes) as lane:
            column = [loops.bind(read(n, start + lane, top + y, left + x)) for y in range(side)]
            for y, value in enumerate(transform_data(m, column)):
                loops.store(half, (x + y * side) * width + lane, value)
        with loops.serial(side, "y") as y, loops.lanes(lanes) as lane:
            row = [loops.bind(loops.load(half, (y * side + x) * width + lane)) for x in range(side)]
            for x, value in enumerate(transform_data(m, row)):
                loops.store(data, (y * side + x) * step + at + start + lane, value)

    loops.branch(
        image.is_interior(top, left, side, side),
        lambda: loops.in_vectors(layer.depth, width, partial(transform, image.interior)),
        lambda: loops.in_vectors(layer.depth, width, partial(transform, image.anywhere)),
    )


def _finish_cell(
    kernel: Kernel,
    layer: Layer,
    m: int,
    where: list[Expr],
    channel: Expr,
    lanes: int,
    products: Buffer,
    at: Expr,
    step: int,
) -> None:
    """Transform one vector of one cell back, and store the pixels that lie inside the output."""
    side, width, (n, top, left) = m + 2, kernel.machine.lanes, where
    half = loops.allocate(m * side * width, "half")
    with loops.serial(side, "x") as x, loops.lanes(lanes) as lane:
        column = [loops.bind(loops.load(products, (x + y * side) * step + at + lane)) for y in range(side)]
        for y, value in enumerate(transform_result(m, column)):
            loops.store(half, (x + y * side) * width + lane, value)
    with loops.serial(loops.block_extent(top, m, layer.size[0]), "y") as y:
        pixels = loops.allocate(m * width, "pixels")
        with loops.lanes(lanes) as lane:
            row = [loops.bind(loops.load(half, (y * side + x) * width + lane)) for x in range(side)]
            for x, value in enumerate(transform_result(m, row)):
                loops.store(pixels, lane + x * width, value)
        with loops.unrolled(m, "x") as x:

            def write() -> None:
                with loops.lanes(lanes) as lane:
                    kernel.finish(
                        (n, channel + lane, top + y, left + x), loops.load(pixels, x * width + lane)
                    )

            loops.branch(layer.size[1] % m == 0 or tirx.LT(left + x, tensors.size(layer.size[1])), write)
