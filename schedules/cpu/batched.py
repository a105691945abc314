"""Products of two computed matrices, as in attention.

Neither can be packed ahead, so each task packs its own blocks.
"""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from tvm import tirx

from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Size, ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.contiguity import lies_along
from tilery.schedules.common.kernel import Declined, Operand, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.loops import Buffer, Span
from tilery.schedules.common.packing import FLOAT32
from tilery.schedules.cpu.blocking import LINE_FLOATS, block_of, skewed
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.panels import Element, Panels, Rows, StoredRows
from tilery.schedules.cpu.rows import reduce_span
from tilery.schedules.cpu.tile import Tile, choose_tile
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES, Machine

DEPTHS = (160, 256)
"""The default depth of a block: the second if the right operand's block then fits half of L2."""
SIDE = 400
"""The most rows and columns in a task. Each operand is staged again for each block of the other."""
FEW_ROWS = 3
"""If an open number of rows turns out no larger, reading the right operand for each row beats staging it."""
UNROLLED_STEPS = 8
"""On that path, the steps of the reduction that are summed before the totals in memory are updated."""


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
    has_room = DEPTHS[1] * SIDE * FLOAT_BYTES <= machine.cache_bytes // 2
    depth = knobs.pick("depth", DEPTHS[has_room], (64, 128, *DEPTHS, 512))
    block = height, width, block_of(a[-1], depth, microkernel.lanes * microkernel.depth)
    return Schedule(
        f"batched product, {tile}, block {height}×{width}",
        partial(_emit, tile, block, a[-1]),
        peak_ratio=microkernel.peak_ratio,
    )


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
    writes_at_once = rounds == 1 and isinstance(total_columns, int)
    # Otherwise rows are stored in bursts, with no arithmetic to hide cache misses, so large ones prefetch.
    is_small = dims.below(dims.volume(anchor.shape) * FLOAT_BYTES, kernel.machine.cache_bytes // 2)
    is_transposed = lies_along(kernel, b, -2 if flip == 1 else -1)
    with kernel.parallel_loop(counts, kernel.definition.flops) as (*matrix, down, across):
        stored = _stored_rows(kernel, tile)
        copied = None if stored else kernel.scratch(height * pitch, "left", microkernel.inputs.dtype)
        staged = kernel.scratch(Panels.size(tile, deepest, width), "right", microkernel.weights.dtype)
        right = Panels(tile, staged, 0, deepest)
        totals = kernel.scratch((tile.rows if rounds == 1 else height) * totals_pitch, "totals")
        rows, columns = Span.of(down, height, total_rows), Span.of(across, width, total_columns)

        def read(x: tensors.Tensor, i: Expr, j: Expr) -> Expr:
            return kernel.read(x, x.broadcast_index((*matrix, i, j)))

        def read_right(k: Expr, column: Expr) -> Expr:
            return read(b, *(k, column)[::flip])

        def write(row: Expr, column: Expr, total: Expr) -> None:
            kernel.finish((*matrix, rows.start + row, columns.start + column), total)

        def write_row(row: Expr, start: Expr) -> None:
            columns.each_lane(tile.lanes, lambda j: write(row, j, loops.load(totals, start + j)))

        def write_rows(first: Expr, start: Expr) -> None:
            with loops.serial(tirx.min(tensors.size(rows.count) - first, tile.rows), "row") as row:
                write_row(first + row, start + row * totals_pitch)

        def left_block(depth: Span) -> Rows | StoredRows:
            if stored:

                def start_of(row: Expr) -> Expr:
                    return stored.offset(a.broadcast_index((*matrix, rows.start + row, depth.start)))

                return StoredRows(tile, stored.buffer, start_of, rows.count)
            left = Rows(tile, copied, 0, pitch)
            left.fill(rows, depth, partial(read, a), lies_along(kernel, a, -2))
            return left

        def by_tiles() -> None:
            with loops.serial(rounds, "round") as number:
                depth = Span.of(number, deepest, total_depth)
                left = left_block(depth)
                right.fill(depth, columns, read_right, is_transposed)
                with loops.serial(loops.blocks_in(rows.count, tile.rows), "tile") as step:
                    first = step * tile.rows
                    start = first * totals_pitch if rounds != 1 else tensors.size(0)

                    def multiply(column: Expr, channels: int) -> None:
                        if not (writes_at_once or is_small):
                            with loops.serial(tile.rows, "row") as row:
                                for line in range(0, channels, LINE_FLOATS):
                                    at = (rows.start + first + row, columns.start + column + line)
                                    kernel.prefetch_result((*matrix, *at))
                        sums = right.product(left, first, depth.count, column, channels)
                        if writes_at_once:
                            sums.finish(first, rows.count, deepest, lambda i, j, v: write(i, column + j, v))
                            return
                        keep = partial(sums.copy_to, totals, start + column, pitch=totals_pitch)
                        loops.branch(number < 1, keep, partial(keep, adding=True))

                    with nullcontext() if writes_at_once else loops.outlined():
                        right.each(columns, multiply)
                    if not writes_at_once:
                        loops.branch(number + 1 >= tensors.size(rounds), partial(write_rows, first, start))

        def row_by_row() -> None:
            with loops.serial(rows.count, "row") as row:
                columns.each_lane(tile.lanes, lambda j: loops.store(totals, j, tensors.constant(0)))
                with loops.serial(rounds, "round") as number:
                    (_add_dots if is_transposed else _add_multiples)(
                        totals,
                        tile.lanes,
                        Span.of(number, deepest, total_depth),
                        columns,
                        partial(read, a, rows.start + row),
                        read_right,
                    )
                write_row(row, tensors.size(0))

        is_open = not isinstance(total_rows, int) and microkernel.inputs == FLOAT32
        loops.branch(is_open and rows.count <= FEW_ROWS, row_by_row, by_tiles)


def _stored_rows(kernel: Kernel, tile: Tile) -> Operand | None:
    """The left operand if tiles can read it in place, or None if it must be staged."""
    a = kernel.source(0)
    stored = kernel.operands.get(a.te.op)
    if not stored or not stored.storage.encoding == tile.microkernel.inputs.name == "float32":
        return None
    return stored if stored.storage.is_contiguous_along(len(a.shape) - 1) else None


def _add_multiples(
    totals: Buffer, lanes: int, depth: Span, columns: Span, left: Callable[[Expr], Expr], right: Element
) -> None:
    """Add one row's product to `totals`, as multiples of the right operand's contiguous rows (axpy)."""

    def add(first: Expr, steps: int) -> None:
        places = [depth.start + first + step for step in range(steps)]
        factors = [loops.bind(left(k)) for k in places]

        def add_column(j: Expr) -> None:
            terms = [x * right(k, columns.start + j) for x, k in zip(factors, places, strict=True)]
            loops.store(totals, j, sum(terms[1:], terms[0]) + loops.load(totals, j))

        columns.each_lane(lanes, add_column)

    depth.in_vectors(UNROLLED_STEPS, add)


def _add_dots(
    totals: Buffer, lanes: int, depth: Span, columns: Span, left: Callable[[Expr], Expr], right: Element
) -> None:
    """Add one row's product to `totals`, as dot products with the right operand's contiguous columns."""
    with loops.serial(columns.count, "column") as j:
        dot = reduce_span(
            depth,
            lanes,
            operator.add,
            0,
            lambda k: left(depth.start + k) * right(depth.start + k, columns.start + j),
        )
        loops.store(totals, j, dot + loops.load(totals, j))
