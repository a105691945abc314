"""The rule for Strassen's algorithm: when it applies, its blocking, and its parallel loop."""

import math
from collections.abc import Callable
from functools import partial

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.loops import Span
from tilery.schedules.common.packing import FLOAT32, PackPanels
from tilery.schedules.cpu.blocking import even_block, skewed
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Microkernel
from tilery.schedules.cpu.product import Product
from tilery.schedules.cpu.strassen.formulas import DERIVED, LEFT, PackOperands
from tilery.schedules.cpu.strassen.task import Task
from tilery.schedules.cpu.tile import (
    Tile,
    best_tiles,
    choose_splits,
    each_panel,
    fitting_tiles,
)
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES, KIB, Machine
from tilery.schedules.precision.weights import STRASSEN_SIDE

LEAST_PIXELS = 96
"""The fewest rows. With fewer, adding up the weights takes as long as the eighth product would."""
PAIRS = 108
"""The most pairs of rows in a task by default. So many repay deriving a panel's three other operands."""
SLAB_BYTES = 32 * KIB
"""The size of a slab of a right operand, which stays in L1 while all pairs of rows are multiplied by it."""
ROW_CYCLES = 0.3
"""The cycles that each step of a product waits for one row's value."""
FEW_PASSES = 4
"""The most passes for which deriving operands in registers beats storing them.

It matters only when an open number of rows turns out small.
"""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    product = Product.of(definition, False)
    microkernel = product.microkernel(definition, machine, Knobs())
    if definition.plain_sums:
        raise Declined(definition.plain_sums)
    if product.unfolded or product.groups > 1 or product.depth % 2 or product.trimming:
        raise Declined("it is no plain product of an even depth")
    if min(product.depth, product.channels) < STRASSEN_SIDE or definition.repacks:
        raise Declined("its weights are small, or change in each run")
    if microkernel.weights != FLOAT32 or definition.arithmetic.is_integer:
        raise Declined("sums of its operands would be rounded to a narrower type")
    if product.typical_pixels < LEAST_PIXELS and not knobs.insists:
        raise Declined("it has too few rows to repay adding up the weights")
    pairs = ceil_div(product.typical_pixels, 2)
    tile = _choose_tile(knobs, microkernel, pairs, ceil_div(product.channels, 2))
    tiles = ceil_div(pairs, tile.rows)
    default = even_block(tiles, PAIRS // tile.rows)
    block = knobs.pick("block", default, (even_block(tiles, most) for most in (6, 9, 12, 18, 24, 36)))
    splits = choose_splits(
        knobs, machine, ceil_div(tiles, block), ceil_div(product.channels, 2 * tile.width), setup=1
    )
    return Schedule(
        f"Strassen product, {tile}, block {2 * block * tile.rows}",
        partial(_emit, product, tile, block * tile.rows, splits, _slab(product.depth // 2, tile)),
        {definition.weight: (PackPanels(tile.width), PackOperands())},
    )


def _choose_tile(knobs: Knobs, microkernel: Microkernel, pairs: int, channels: int) -> Tile:
    """The cheapest register tile.

    Unlike in other products, a last panel is computed whole, and it is the rows and not the weights that
    stream from L2.
    """

    def cycles(tile: Tile) -> float:
        waiting = pairs * ROW_CYCLES
        return tile.panels(channels) * (tile.cycles(pairs, tile.width) + waiting)

    default = min((t for t in fitting_tiles(microkernel, channels) if t.rows >= t.vectors), key=cycles)
    tiles = {f"{t.rows}x{t.vectors}": t for t in (default, *best_tiles(microkernel, pairs, channels))}
    return tiles[knobs.pick("tile", next(iter(tiles)), tiles)]


def _slab(half: int, tile: Tile) -> int:
    """The steps in a slab: the divisor of `half` that brings a right operand nearest to `SLAB_BYTES`."""
    parts = (steps for steps in range(1, half + 1) if half % steps == 0)
    return min(parts, key=lambda steps: abs(math.log(steps * tile.width * FLOAT_BYTES / SLAB_BYTES)))


def _emit(product: Product, tile: Tile, block: int, splits: int, slab: int, kernel: Kernel) -> None:
    pairs, half = ceil_div(dims.volume(product.pixels), 2), product.depth // 2
    with kernel.parallel_loop([splits, ceil_div(pairs, block)], kernel.definition.flops) as (split, number):
        task = Task(
            kernel,
            product,
            tile,
            Span.of(number, block, pairs),
            slab,
            rows=kernel.scratch(2 * product.depth, "rows"),
            scales=kernel.scratch(2 * block, "scales"),
            left=kernel.scratch(len(LEFT) * block * (half // slab) * skewed(slab), "left"),
            right=kernel.scratch(len(DERIVED) * slab * tile.width, "right"),
            products=kernel.scratch(block * len(LEFT) * tile.width, "products"),
        )
        with loops.serial(task.pairs.count, "pair") as pair:
            task.stage(pair)

        def multiply(panel: Expr) -> None:
            def outlined(method: Callable[[Expr], None]) -> None:
                with loops.outlined():
                    method(panel)

            is_few = not isinstance(pairs, int) and task.pairs.count <= FEW_PASSES * task.pairs_in_registers
            loops.branch(is_few, partial(outlined, task.multiply_few), partial(outlined, task.multiply))

        def finish(panel: Expr, _: Expr, first_channel: Expr, channels: int) -> None:
            with loops.serial(task.pairs.count, "pair") as pair:
                task.finish(pair, panel, first_channel, channels)

        double = Tile(tile.rows, 2 * tile.vectors, tile.microkernel)
        each_panel(double, product.channels, 1, split, splits, finish, before=multiply)
