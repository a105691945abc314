"""Products of two computed matrices. Neither can be packed ahead, so each task stages its own blocks."""

from functools import partial

from tvm import tirx

from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Size, ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.loops import Span
from tilery.schedules.common.stages import lies_along
from tilery.schedules.cpu.blocking import block_of, skewed
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.panels import Panels, Rows
from tilery.schedules.cpu.tile import Tile, choose_tile
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

DEPTH = 160
"""The right operand's block, with this many rows, stays in the second cache."""
SIDE = 400
"""The most rows and columns in a task. Each operand is staged again for each block of the other."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, Matmul | Dense):
        raise Declined("it is no matrix product")
    a, b = map(definition.shape_at, anchor.sources[:2])
    if min(len(a), len(b)) < 2 or 0 in (*a, *b):
        raise Declined("an operand is a vector or is empty")
    if definition.dtype_at(definition.heavy[-1]) != "float32":
        raise Declined("it is over integers")
    *batch, rows, columns = anchor.shape
    microkernel = microkernel_for(definition.arithmetic, machine)
    if 1 in (rows, columns) and not dims.below(a[-1], machine.lanes) and not knobs.insists:
        raise Declined("an operand is one row or column, so nothing that is staged would be used twice")
    tile = choose_tile(knobs, microkernel, dims.typical(rows), dims.typical(columns))
    side = knobs.pick("side", SIDE, (64, 128, 256, 512))
    height, width = block_of(rows, side, tile.rows), block_of(columns, side, tile.width)
    tasks = dims.typical(dims.volume((*batch, ceil_div(rows, height), ceil_div(columns, width))), 0)
    if tasks % machine.threads and tasks < 2 * machine.threads:  # cut the longer side, for even shares
        if height > width:
            height = block_of(rows, ceil_div(height, machine.threads), tile.rows)
        else:
            width = block_of(columns, ceil_div(width, machine.threads), tile.width)
    block = (
        height,
        width,
        block_of(
            a[-1], knobs.pick("depth", DEPTH, (64, 128, 256, 512)), microkernel.lanes * microkernel.depth
        ),
    )
    return Schedule(f"batched product, {tile}, block {height}×{width}", partial(_emit, tile, block, a[-1]))


def _emit(tile: Tile, block: tuple[int, int, int], total_depth: Size, kernel: Kernel) -> None:
    anchor, microkernel = kernel.definition.anchor, tile.microkernel
    assert anchor is not None
    a, b, (height, width, deepest) = kernel.source(0), kernel.source(1), block
    flip = -1 if isinstance(anchor.op, Dense) else 1  # a weight's rows are the columns
    *batch, total_rows, total_columns = anchor.shape
    counts = [*batch, ceil_div(total_rows, height), ceil_div(total_columns, width)]
    pitch, totals_pitch = skewed(deepest), skewed(width)
    # An open depth may be 0, and then one empty block sets the totals.
    rounds = dims.maximum(ceil_div(total_depth, deepest), 1)
    with kernel.parallel_loop(counts, kernel.definition.flops) as (*matrix, down, across):
        left = Rows(tile, kernel.scratch(height * pitch, "left", microkernel.inputs.dtype), 0, pitch)
        staged = kernel.scratch(Panels.size(tile, deepest, width), "right", microkernel.weights.dtype)
        right, totals = (
            Panels(tile, staged, 0, deepest),
            kernel.scratch((tile.rows if rounds == 1 else height) * totals_pitch, "totals"),
        )
        rows, columns = Span.of(down, height, total_rows), Span.of(across, width, total_columns)

        def read(x: tensors.Tensor, i: Expr, j: Expr) -> Expr:
            return kernel.read(x, x.broadcast_index((*matrix, i, j)))

        def write_rows(first: Expr, start: Expr) -> None:
            with loops.serial(tirx.min(tensors.size(rows.count) - first, tile.rows), "row") as row:

                def write(j: Expr) -> None:
                    total = loops.load(totals, start + row * totals_pitch + j)
                    kernel.finish((*matrix, rows.start + first + row, columns.start + j), total)

                columns.each_lane(tile.lanes, write)

        with loops.serial(rounds, "round") as number:
            depth = Span.of(number, deepest, total_depth)
            left.fill(rows, depth, partial(read, a), lies_along(kernel, a, -2))
            is_transposed = lies_along(kernel, b, -2 if flip == 1 else -1)
            right.fill(depth, columns, lambda *at: read(b, *at[::flip]), is_transposed)
            with loops.serial(loops.blocks_in(rows.count, tile.rows), "tile") as step:
                first = step * tile.rows
                start = first * totals_pitch if rounds != 1 else tensors.size(0)

                def multiply(column: Expr, channels: int) -> None:
                    sums = right.product(left, first, depth.count, column, channels)
                    keep = partial(sums.copy_to, totals, start + column, pitch=totals_pitch)
                    loops.branch(number < 1, keep, partial(keep, adding=True))

                with loops.apart():
                    right.each(columns, multiply)
                loops.branch(number + 1 >= tensors.size(rounds), partial(write_rows, first, start))
