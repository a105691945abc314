"""Matrix products in tiles.

A threadgroup stages a slab of each factor in its memory, through the ops fused before the product.
Its threads multiply those, and keep float32 sums in registers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Size, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.kernel import Kernel, barrier
from tilery.schedules.gpu.limits import as_gpu
from tilery.schedules.gpu.products import Place, Product, product_of
from tilery.schedules.gpu.slabs import Slabs, each_quad
from tilery.schedules.gpu.sums import SIDE, Sums, Tiling, sums_for
from tilery.schedules.gpu.tiles import FEWEST_ROWS, Work, choose_tiling
from tilery.schedules.gpu.weights import WeightType
from tilery.schedules.machine import Machine

OPEN_SIZE = 4096
"""What a product's rows, columns or depth are taken to be if they are open."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    product = product_of(definition)
    rows, columns, depth = (
        dims.typical(dims.volume(box), OPEN_SIZE) for box in (product.rows, product.columns, product.depth)
    )
    if (rows < FEWEST_ROWS or rows * columns < 2 * SIDE) and not knobs.insists:
        raise Declined("it has too few rows or columns for 8×8 matrices, and a reduction serves it better")

    gpu = as_gpu(machine)
    work = Work(dims.typical_volume(product.batch), rows, columns, depth)
    tiling, sums = choose_tiling(work, gpu, knobs), sums_for(gpu)
    split = f", {tiling.splits} splits" if tiling.splits > 1 else ""
    weight = product.weight
    note = weight.note if weight else ""
    return Schedule(
        f"{sums.method}, tile {tiling.rows}×{tiling.columns}×{tiling.depth}{split}{note}",
        lambda kernel: emit_product(product, tiling, kernel, kernel.finish),
        *((weight.packing, weight.tables) if weight else ()),
    )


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

    def multiply(self, step: Expr) -> None:
        slabs = Slabs(self.kernel, self.thread, self.batch, self.product.depth, self.sums)
        slabs.stage_left(self.product.left, self.row, step)
        slabs.stage_right(self.product.right, self.column, step)
        slabs.multiply()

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
        each_quad(tiling, self.thread, axes[order], inside)


def emit_product(
    product: Product, tiling: Tiling, kernel: Kernel, finish: Callable[[Index, Expr], None]
) -> None:
    """The dispatch of a tiled product, and one that adds up its splits if it has any.

    `finish` is given each sum, at the index where the product places it.
    """
    sums, weight = sums_for(kernel.machine), product.weight
    tiling = replace(tiling, halves=weight is not None and weight.type is WeightType.HALVES)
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
            if weight:
                total = weight.scaled(kernel, product.weight_column(block.batch, column), total)
            if partial_sums is None:
                finish(product.place(block.batch, row, column)[1], total)
            else:
                loops.store(
                    partial_sums,
                    tensors.ravel((split, *batch, *row, *column), (tiling.splits, *whole)),
                    total,
                )

        block.unload(write, lambda row, column: tensors.every(product.place(block.batch, row, column)[0]))

    first_row, first_column = len(product.batch), len(whole) - len(product.columns)

    def place(at: Index) -> Place:
        return product.place(at[:first_row], at[first_row:first_column], at[first_column:])

    def gather(at: Index) -> None:
        """Always in the order of the splits, so that a sum repeats bit for bit."""
        conditions, index = place(at)
        slots = (tensors.ravel((tensors.size(n), *at), (tiling.splits, *whole)) for n in range(tiling.splits))
        terms = [loops.load(partial_sums, slot) for slot in slots]
        loops.branch(tensors.every(conditions), lambda: finish(index, sum(terms[1:], terms[0])))

    if partial_sums is None:
        return
    if place(tuple(tensors.size(0) for _ in whole))[0]:  # some sums belong to no output
        kernel.each(outputs, lambda position: gather(tensors.unravel(position, whole)))
    else:
        kernel.each_element(whole, gather)
