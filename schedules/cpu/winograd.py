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
from tilery.schedules.cpu.loops import Buffer
from tilery.schedules.cpu.machine import FLOAT_BYTES, Machine
from tilery.schedules.cpu.packing import PackPanels
from tilery.schedules.cpu.tile import Sums, Tile, choose_splits, choose_tile, each_panel, prefetch_next
from tilery.schedules.cpu.winograd_transforms import TransformWeights, transform_data, transform_result
from tilery.schedules.definition import Definition

SIZES = (2, 4)
"""The m that the rule chooses from. F(6, 3) is little faster, and has three times the error."""
TRANSFORM_CYCLES = 3.5
"""To transform one vector of one point, in or out."""
MEMORY_BYTES_PER_CYCLE = 5
"""At which weights arrive when a run first needs them."""
SKEW = 16
"""Values between the points of the scratch, so that a power of two does not put them in one cache set."""


@dataclass(frozen=True)
class Knobs:
    m: int
    tile: Tile
    block: int
    splits: int

    @property
    def points(self) -> int:
        return (self.m + 2) ** 2


def _grid(layer: Layer, m: int) -> Shape:
    return (layer.batch, *(dims.ceil_div(size, m) for size in layer.size))


def choose_knobs(layer: Layer, machine: Machine, m: int) -> Knobs:
    cells = dims.typical(dims.volume(_grid(layer, m)), 240)
    tile = choose_tile(machine, cells, layer.channels)
    cell_bytes = (m + 2) ** 2 * (layer.depth + tile.width) * FLOAT_BYTES
    # Weights that outgrow the cache are read again for each block, so larger blocks then pay.
    is_cold = layer.weight_bytes * (m + 2) ** 2 // 9 > machine.cache_bytes // 2
    fitting = machine.cache_bytes // (1 if is_cold else 4) // (cell_bytes * tile.rows)
    tiles = -(-cells // tile.rows)
    block = even_block(tiles, min(max(fitting, 4 if is_cold else 1), 6))
    setup = 2 * TRANSFORM_CYCLES / tile.width
    splits = choose_splits(machine, -(-tiles // block), tile.panels(layer.channels), setup)
    return Knobs(m, tile, block * tile.rows, splits)


def _overlapped(arithmetic: float, weight_bytes: float) -> float:
    memory = weight_bytes / MEMORY_BYTES_PER_CYCLE
    return max(arithmetic, memory) + min(arithmetic, memory) / 4


def _cycles(layer: Layer, knobs: Knobs) -> float:
    cells = dims.typical(dims.volume(_grid(layer, knobs.m)), 4096 // knobs.m**2)
    products = knobs.points * layer.depth * knobs.tile.cycles(cells, layer.channels)
    vectors = sum(-(-count // knobs.tile.lanes) for count in (layer.depth, layer.channels))
    transforms = cells * knobs.points * vectors * TRANSFORM_CYCLES
    return _overlapped(products, layer.weight_bytes * knobs.points / 9) + transforms


def rule(definition: Definition, machine: Machine) -> Schedule:
    layer = Layer.of(definition)
    window = layer.window
    if (window.kernel, window.stride, window.dilation, layer.groups) != ((3, 3), (1, 1), (1, 1), 1):
        raise Declined("it is not 3×3 with stride 1, no dilation and one group")
    if min(layer.depth, layer.channels) < 8:
        raise Declined("it has too few channels to repay the transforms")
    knobs = min((choose_knobs(layer, machine, m) for m in SIZES), key=partial(_cycles, layer))
    pixels = dims.typical(dims.volume(_grid(layer, 1)), 4096)
    direct = 9 * layer.depth * choose_tile(machine, pixels, layer.channels).cycles(pixels, layer.channels)
    if _overlapped(direct, layer.weight_bytes) < _cycles(layer, knobs):
        raise Declined("the direct algorithm is faster on so few pixels")
    return schedule(layer, knobs)


def schedule(layer: Layer, knobs: Knobs) -> Schedule:
    return Schedule(
        f"Winograd F({knobs.m},3), {knobs.tile}, block {knobs.block}",
        partial(_emit, layer, knobs),
        (PackPanels(knobs.tile.width), TransformWeights(knobs.m)),
    )


def _emit(layer: Layer, knobs: Knobs, kernel: Kernel) -> None:
    m, tile, block, depth = knobs.m, knobs.tile, knobs.block, layer.depth
    grid = _grid(layer, m)
    cells = dims.volume(grid)
    data_step, product_step = block * depth + SKEW, block * tile.width + SKEW
    is_cold = layer.weight_bytes * knobs.points // 9 > kernel.machine.cache_bytes // 2

    def locate(cell: Expr) -> list[Expr]:
        n, y, x = tensors.unravel(cell, grid)
        return [loops.bind(n, "n"), loops.bind(y * m, "top"), loops.bind(x * m, "left")]

    with kernel.phase([knobs.splits, dims.ceil_div(cells, block)], layer.flops) as (split, number):
        data = kernel.scratch(knobs.points * data_step, "data")
        products = kernel.scratch(knobs.points * product_step, "products")
        first = number * block
        count = loops.block_extent(first, block, cells)
        with loops.serial(count, "cell") as cell:
            _transform_cell(kernel, layer, m, locate(first + cell), data, cell * depth, data_step)

        def multiply(panel: Expr, _: Expr, first_channel: Expr, channels: int) -> None:
            # The rows of a last tile that lie past `count` hold stale scratch, and are never read back.
            with loops.serial(knobs.points, "point") as point:
                weights = (panel * knobs.points + point) * depth * tile.width
                with loops.serial(loops.blocks_in(count, tile.rows), "tile") as step:
                    origin = loops.bind(point * data_step + step * tile.rows * depth, "origin")
                    sums = Sums(tile, channels)
                    with loops.serial(depth, "k") as k:
                        rows = [origin + k + row * depth for row in range(tile.rows)]
                        sums.add(data, rows, kernel.weights, weights + k * tile.width)
                        if is_cold:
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

        each_panel(tile, layer.channels, 1, split, knobs.splits, multiply)


def _transform_cell(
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
