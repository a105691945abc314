"""Matrix products in tiles.

A threadgroup stages a slab of each factor in its memory, through the ops fused before the product.
Its threads multiply those, and keep float32 sums in registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.kernel import QUAD, Kernel, barrier, quad_width, spread
from tilery.schedules.gpu.limits import SIMD_WIDTH
from tilery.schedules.gpu.products import Factor, Product, product_of
from tilery.schedules.gpu.sums import SIDE, MatrixSums, Sums, ThreadSums, Tiling
from tilery.schedules.machine import FLOAT_BYTES, Machine

TILES = ((64, 64), (32, 64), (64, 32), (32, 32), (128, 16), (128, 8), (16, 128), (8, 128), (32, 8))
"""Rows and columns. A SIMD group has registers for 16 matrices of sums."""
BUSY_GROUPS, LONG_DEPTH = 64, 8192
"""A product with fewer tiles and at least this depth is split along its depth."""
OPEN_SIZE = 4096
"""Assumed of a side whose size is open."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    product = product_of(definition)
    rows, columns, depth = (
        dims.typical(dims.volume(box), OPEN_SIZE) for box in (product.rows, product.columns, product.depth)
    )
    if (rows < SIDE // 2 or rows * columns < 2 * SIDE) and not knobs.insists:
        raise Declined("it has too few rows or columns for 8×8 matrices, and a reduction serves it better")

    def cost(tile: tuple[int, int]) -> float:
        """Multiplications and staging, counting what is wasted at the edges."""
        return (
            ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]) * (tile[0] * tile[1] + 2 * SIDE * sum(tile))
        )

    tiles = {f"{m}x{n}": (m, n) for m, n in sorted(TILES, key=cost)[:4]}
    m, n = tiles[knobs.pick("tile", next(iter(tiles)), tiles)]
    groups = dims.typical_volume(product.batch) * ceil_div(rows, m) * ceil_div(columns, n)
    is_long = depth >= LONG_DEPTH or dims.fixed(product.depth) is None
    splits = knobs.pick("splits", max(min(BUSY_GROUPS // groups, 16), 1) if is_long else 1, (1, 2, 4, 8, 16))
    steps = [k for k in (8, 16, 32) if Tiling(m, n, k, 1).floats * FLOAT_BYTES <= machine.cache_bytes]
    tiling = Tiling(m, n, knobs.pick("depth", 16 if depth > SIDE else SIDE, steps), splits)
    sums = MatrixSums if machine.lanes == SIMD_WIDTH else ThreadSums
    split = f", {splits} splits" if splits > 1 else ""
    return Schedule(
        f"{sums.method}, tile {m}×{n}×{tiling.depth}{split}",
        partial(_emit, product, tiling, sums),
        {definition.weight: product.packing} if product.packing else {},
    )


def _cover(
    tiling: Tiling,
    thread: Expr,
    axes: Sequence[tuple[Expr, int, Shape]],
    inside: Callable[[Index, Callable[[Expr], Index], Expr, Expr, int], None],
    outside: Callable[[Expr, Expr, int], None] | None = None,
) -> None:
    """Share a block of a matrix among the threads, a quad of the second axis at a time.

    Each of the two `axes` has the block's number, its extent, and the matrix's box on that axis.
    `inside` gets the first index, the second by lane, the place in the block, and the quad's width.
    """
    corner, extents, boxes = zip(*axes, strict=True)
    width = quad_width(boxes[1])
    quads = extents[0] * extents[1] // width
    with (loops.unrolled if width == QUAD else loops.serial)(ceil_div(quads, tiling.threads), "turn") as turn:
        number = turn * tiling.threads + thread
        line, quad = (loops.bind(at, "at") for at in tensors.divide(number, extents[1] // width))
        first = loops.bind(corner[0] * extents[0] + line, "first")
        second = loops.bind(corner[1] * (extents[1] // width) + quad, "second")
        limits = (
            (first, dims.volume(boxes[0]), extents[0]),
            (second, dims.volume(boxes[1]) // width, extents[1] // width),
        )
        exists = [at < tensors.size(total) for at, total, block in limits if total % block != 0]

        def visit() -> None:
            loops.branch(
                tensors.every(exists),
                lambda: inside(
                    tensors.unravel(first, boxes[0]),
                    spread(second, boxes[1], width),
                    line,
                    quad * width,
                    width,
                ),
                outside and (lambda: outside(line, quad * width, width)),
            )

        loops.branch(quads % tiling.threads == 0 or number < quads, visit)


@dataclass
class _Block:
    """One threadgroup's work."""

    product: Product
    tiling: Tiling
    kernel: Kernel
    thread: Expr
    batch: Index
    row: Expr
    column: Expr
    sums: Sums

    def stage(
        self, factor: Factor, tile: Expr, size: int, step: Expr, slot: Callable[[Expr, Expr], Expr]
    ) -> None:
        """Copy a slab to where `slot(row or column, position in the depth)` says."""
        order = slice(None, None, 1 if factor.along_depth else -1)

        def fill(line: Expr, start: Expr, width: int, value: Callable[[Expr], Expr]) -> None:
            with loops.lanes(width) as lane:
                loops.store(self.sums.memory, slot(*(line, start + lane)[order]), value(lane))

        def clear(line: Expr, start: Expr, width: int) -> None:
            fill(line, start, width, lambda _: tensors.constant(0))

        def copy(first: Index, second: Callable[[Expr], Index], line: Expr, start: Expr, width: int) -> None:
            def locate(lane: Expr) -> tuple[list[Expr], Index]:
                return factor.locate(self.batch, *(first, second(lane))[order])

            loops.branch(
                tensors.every(locate(tensors.size(0))[0]),
                lambda: fill(line, start, width, lambda lane: factor.read(self.kernel, locate(lane)[1])),
                lambda: clear(line, start, width),
            )

        axes = [(tile, size, factor.outer), (step, self.tiling.depth, self.product.depth)]
        _cover(self.tiling, self.thread, axes[order], copy, clear)

    def multiply(self, step: Expr) -> None:
        tiling = self.tiling
        self.stage(self.product.left, self.row, tiling.rows, step, tiling.left_slot)
        self.stage(self.product.right, self.column, tiling.columns, step, tiling.right_slot)
        barrier()
        self.sums.add_product()
        barrier()

    def unload(
        self, write: Callable[[Index, Index, Expr], None], wanted: Callable[[Index, Index], Expr]
    ) -> None:
        """Call `write(row, column, sum)` for each `wanted` element, in the order of the output's memory."""
        product, tiling = self.product, self.tiling
        self.sums.store()
        barrier()
        order = slice(None, None, 1 if product.along_columns else -1)

        def inside(
            first: Index, second: Callable[[Expr], Index], line: Expr, start: Expr, width: int
        ) -> None:
            def write_lane(lane: Expr) -> None:
                row, column = (first, second(lane))[order]
                m, n = (line, start + lane)[order]
                write(row, column, loops.load(self.sums.memory, tiling.sum_slot(m, n)))

            def write_quad() -> None:
                with loops.lanes(width) as lane:
                    write_lane(lane)

            if product.along_columns:  # they are channels, so all of a quad is wanted or none
                loops.branch(wanted(first, second(tensors.size(0))), write_quad)
                return
            with loops.serial(width, "lane") as lane:
                loops.branch(wanted(second(lane), first), lambda: write_lane(lane))

        axes = [(self.row, tiling.rows, product.rows), (self.column, tiling.columns, product.columns)]
        _cover(tiling, self.thread, axes[order], inside)


def _emit(product: Product, tiling: Tiling, sums: type[Sums], kernel: Kernel) -> None:
    rows, columns = dims.volume(product.rows), dims.volume(product.columns)
    grid = (
        tiling.splits,
        *product.batch,
        ceil_div(rows, tiling.rows),
        ceil_div(columns, tiling.columns),
    )
    steps = ceil_div(dims.volume(product.depth), tiling.depth)
    whole = (*product.batch, *product.rows, *product.columns)
    outputs: Size = dims.volume(whole)
    partial_sums = kernel.shared(tiling.splits * outputs, "partial") if tiling.splits > 1 else None

    with kernel.launch(dims.volume(grid), tiling.threads) as (group, thread):
        split, *batch, row, column = (loops.bind(at, "tile") for at in tensors.unravel(group, grid))
        block = _Block(product, tiling, kernel, thread, tuple(batch), row, column, sums(tiling, thread))
        share = (
            steps
            if partial_sums is None
            else tensors.divide(tensors.size(steps + tiling.splits - 1) - split, tiling.splits)[0]
        )
        with loops.serial(share, "step") as step:
            block.multiply(step * tiling.splits + split)

        def write(row: Index, column: Index, total: Expr) -> None:
            if partial_sums is None:
                kernel.finish(product.place(block.batch, row, column)[1], total)
            else:
                loops.store(
                    partial_sums,
                    tensors.ravel((split, *batch, *row, *column), (tiling.splits, *whole)),
                    total,
                )

        block.unload(write, lambda row, column: tensors.every(product.place(block.batch, row, column)[0]))

    def gather(position: Expr) -> None:
        at = tensors.unravel(position, whole)
        first_row = len(product.batch)
        first_column = len(whole) - len(product.columns)
        conditions, index = product.place(at[:first_row], at[first_row:first_column], at[first_column:])
        terms = [loops.load(partial_sums, position + tensors.size(outputs * n)) for n in range(tiling.splits)]
        loops.branch(tensors.every(conditions), lambda: kernel.finish(index, sum(terms[1:], terms[0])))

    if partial_sums is not None:
        kernel.each(outputs, gather)
