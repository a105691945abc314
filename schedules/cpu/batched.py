"""Products of two computed matrices. Neither can be packed ahead, so each task stages its own parts."""

from functools import partial

from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu.blocking import even_block
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import microkernel_for
from tilery.schedules.cpu.staging import PixelLayout, pad_panel
from tilery.schedules.cpu.tile import Sums, Tile, choose_splits, choose_tile, each_panel, rows_from
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, Matmul):
        raise Declined("it is no matrix product")
    a, b = map(definition.shape_at, anchor.sources)
    sizes = dims.fixed(b[-2:])
    if min(len(a), len(b)) < 2 or sizes is None or 0 in (*a, *b):
        raise Declined("an operand is a vector or is empty, or the second has an open size")
    if definition.inputs[anchor.sources[0]].dtype != "float32":
        raise Declined("it is over integers")
    (depth, columns), rows = sizes, dims.typical(a[-2])
    microkernel = microkernel_for(machine)
    tile = choose_tile(knobs, microkernel, rows, columns)
    if depth * tile.width * microkernel.weights.bytes > machine.cache_bytes:
        raise Declined("one panel of it would not stay in cache")
    tiles = ceil_div(rows, tile.rows)
    block = even_block(
        tiles,
        knobs.share_of("rows", machine.cache_bytes, 16) // (depth * tile.rows * microkernel.inputs.bytes),
    )
    blocks = dims.typical(dims.volume(anchor.shape[:-2]), 1) * ceil_div(tiles, block)
    splits = choose_splits(knobs, machine, blocks, tile.panels(columns), setup=0.5)
    emit = partial(_emit, tile, block * tile.rows, splits, depth, columns)
    return Schedule(f"batched product, {tile}, block {block * tile.rows}", emit)


def _emit(tile: Tile, block: int, splits: int, depth: int, columns: int, kernel: Kernel) -> None:
    a, b = kernel.source(0), kernel.source(1)
    microkernel, layout = tile.microkernel, PixelLayout.of(tile.microkernel, depth)
    *batch, height, _ = kernel.definition.output.shape
    counts = [*batch, ceil_div(height, block), splits]
    with kernel.parallel_loop(counts, kernel.definition.flops) as (*matrix, number, split):
        left = kernel.scratch(block * layout.pitch, "left", microkernel.inputs.dtype)
        right = kernel.scratch(layout.pitch * tile.width, "right", microkernel.weights.dtype)
        first = number * block
        count = loops.block_extent(first, block, height)

        def read(x: tensors.Tensor, i: Expr, j: Expr) -> Expr:
            return kernel.read(x, x.broadcast_index((*matrix, i, j)))

        with loops.serial(count, "row") as row:
            layout.fill(left, row * layout.pitch, lambda k: read(a, first + row, k))

        def multiply(_: Expr, __: Expr, start: Expr, channels: int) -> None:
            # The lanes past a last panel's end hold stale scratch, and their sums are never read.
            with loops.serial(depth, "k") as k:

                def copy(j: Expr) -> None:
                    at = microkernel.panel_offset(k, j, tile.width)
                    microkernel.weights.store(right, at, read(b, k, start + j))

                loops.each_lane(channels, tile.lanes, copy)
            pad_panel(microkernel, microkernel.weights, right, 0, depth, tile.width)
            with loops.serial(loops.blocks_in(count, tile.rows), "tile") as step:
                origins = [
                    loops.bind(i * layout.pitch, "origin") for i in rows_from(tile, step * tile.rows, count)
                ]
                sums = Sums(tile, channels)
                with microkernel.each_step(depth) as k:
                    sums.add(left, [origin + k for origin in origins], right, k * tile.width)
                sums.finish(
                    step * tile.rows,
                    count,
                    depth,
                    lambda i, j, total: kernel.finish((*matrix, first + i, start + j), total),
                )

        each_panel(tile, columns, 1, split, splits, multiply)
