"""One level of Strassen's algorithm, which takes seven products of half the size in place of eight.

The halves are a pair of neighbouring rows, the two halves of the depth, and a pair of neighbouring panels.
Four of the seven sums of weights are packed, and the rest derived from them, so they take no more room.

The algorithm adds one row to another, so a large row would drown a small one in rounding errors. Each row is
therefore first scaled by a power of two to about 1. That also keeps a row of zeros exact. A pair with an
infinity or a NaN takes plain sums.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.operation import Move
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import LINE_BYTES, Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.loops import Buffer, Span
from tilery.schedules.common.packing import FLOAT32, PackPanels
from tilery.schedules.cpu.blocking import even_block, skewed
from tilery.schedules.cpu.generic import folded
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.product import Product
from tilery.schedules.cpu.tile import INTERLEAVED, Sums, Tile, choose_splits, choose_tile, each_panel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES, Machine
from tilery.schedules.precision.weights import STRASSEN_SIDE

LEAST_PIXELS = 96
"""With fewer, adding up the weights takes what the eighth product would."""
PAIRS = 108
"""The pairs of rows that make deriving a panel's operands cheap. A block of short ones has twice that."""
UNROLLED = 4
"""The steps of a product between its prefetches."""
LINE_FLOATS = LINE_BYTES // FLOAT_BYTES

Terms = dict[int, int]
"""A sum, as the sign of each term. A matrix's quarters are numbered 0 and 1 above, and 2 and 3 below."""
LEFT: tuple[Terms, ...] = (
    {2: 1, 3: 1},
    {0: 1, 1: 1},
    {0: 1},
    {3: 1},
    {0: 1, 3: 1},
    {2: 1, 0: -1},
    {1: 1, 3: -1},
)
"""The left operand of each product, from the input's quarters."""
PACKED: tuple[Terms, ...] = ({0: 1}, {3: 1}, {1: 1, 3: -1}, {2: 1, 0: -1})
"""The right operands of the first four, from the weight's quarters."""
DERIVED: tuple[Terms, ...] = ({0: 1, 1: 1}, {0: 1, 1: 1, 2: 1}, {0: 1, 1: 1, 3: 1})
"""Those of the other three, from the first four."""
UNPACKED: tuple[Terms, ...] = ({0: 1}, {2: 1, 1: 1}, {3: 1, 0: 1}, {1: 1})
"""The weight's quarters again, from the first four."""
RESULT: tuple[Terms, ...] = ({4: 1, 3: 1, 1: -1, 6: 1}, {2: 1, 1: 1}, {0: 1, 3: 1}, {4: 1, 0: -1, 2: 1, 5: 1})
"""Each quarter of the result, from the seven products."""

_EXPONENT, _HUGE = 0x7F800000, 0x7F000000
"""The bits of a float's exponent, and of the least power of two whose inverse is no normal float."""


def _combined(terms: Terms, value: Callable[[int], Expr]) -> Expr:
    first, *others = terms
    total = value(first)
    for number in others:
        total = total + value(number) if terms[number] > 0 else total - value(number)
    return total


@dataclass(frozen=True)
class PackOperands(Move, stored_as="PackOperands"):
    """From panels to (pairs of panels, `PACKED`, half the depth, width). A last panel's partner is zero."""

    def shape(self, *shapes: Shape) -> Shape:
        _, panels, *_, depth, width = shapes[0]
        return ceil_div(panels, 2), len(PACKED), depth // 2, width

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (panels,), count = inputs, inputs[0].shape[1]

        def element(index: Index) -> Expr:
            pair, operand, k, column = index

            def quarter(number: int) -> Expr:
                panel, row = pair * 2 + number % 2, k + tensors.size(number // 2 * shape[2])
                value = panels[(0, tensors.clamp(panel, count), *[0] * (len(panels.shape) - 4), row, column)]
                return tensors.select(panel < tensors.size(count), value, 0)

            value, *others = (_combined(terms, quarter) for terms in PACKED)
            for number, other in enumerate(others, start=1):
                value = tensors.select(operand == number, other, value)
            return value

        return tensors.compute(shape, element)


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
    tile = choose_tile(knobs, microkernel, pairs, ceil_div(product.channels, 2))
    tiles = ceil_div(pairs, tile.rows)
    fitting = 4 * machine.cache_bytes // (len(LEFT) * product.depth // 2 * FLOAT_BYTES)
    default = even_block(tiles, min(max(fitting, PAIRS), 2 * PAIRS) // tile.rows)
    block = knobs.pick("block", default, (even_block(tiles, most) for most in (6, 9, 12, 18, 24, 36)))
    splits = choose_splits(
        knobs, machine, ceil_div(tiles, block), ceil_div(product.channels, 2 * tile.width), setup=1
    )
    return Schedule(
        f"Strassen product, {tile}, block {2 * block * tile.rows}",
        partial(_emit, product, tile, block * tile.rows, splits),
        {definition.weight: (PackPanels(tile.width), PackOperands())},
    )


def _emit(product: Product, tile: Tile, block: int, splits: int, kernel: Kernel) -> None:
    pairs, half = ceil_div(dims.volume(product.pixels), 2), product.depth // 2
    with kernel.parallel_loop([splits, ceil_div(pairs, block)], kernel.definition.flops) as (split, number):
        task = _Task(
            kernel,
            product,
            tile,
            Span.of(number, block, pairs),
            rows=kernel.scratch(2 * product.depth, "rows"),
            scales=kernel.scratch(2 * block, "scales"),
            left=kernel.scratch(len(LEFT) * block * skewed(half), "left"),
            right=kernel.scratch(len(DERIVED) * half * tile.width, "right"),
            products=kernel.scratch(block * len(LEFT) * tile.width, "products"),
        )
        with loops.serial(task.pairs.count, "pair") as pair:
            task.stage(pair)

        def multiply(panel: Expr) -> None:
            with loops.apart():
                task.multiply(panel)

        def finish(panel: Expr, _: Expr, first_channel: Expr, channels: int) -> None:
            with loops.serial(task.pairs.count, "pair") as pair:
                task.finish(pair, panel, first_channel, channels)

        double = Tile(tile.rows, 2 * tile.vectors, tile.microkernel)
        each_panel(double, product.channels, 1, split, splits, finish, before=multiply)


@dataclass(frozen=True)
class _Task:
    """A block of pairs of rows, and its scratch.

    Attributes:
        rows: One pair as it is read.
        scales: What each row was divided by. It is negative for a pair that takes plain sums.
        left: For each product, its sum of quarters for every pair. A plain pair has just its quarters.
        right: The derived operands, for the present panels.
        products: For each pair, all seven, for the present panel.
    """

    kernel: Kernel
    product: Product
    tile: Tile
    pairs: Span
    rows: Buffer
    scales: Buffer
    left: Buffer
    right: Buffer
    products: Buffer

    @property
    def _half(self) -> int:
        return self.product.depth // 2

    def _left_at(self, number: Expr, pair: Expr) -> Expr:
        return (number * self.pairs.block + pair) * skewed(self._half)

    def _pixel(self, pair: Expr, row: Expr) -> Expr:
        return (self.pairs.start + pair) * 2 + row

    def stage(self, pair: Expr) -> None:
        lanes, depth, half = self.tile.lanes, self.product.depth, self._half
        exponents = loops.allocate(2, "exponents", "int32")
        with loops.serial(2, "row") as row:
            # A last row with no partner is paired with itself.
            pixel = loops.bind(
                tensors.clamp(self._pixel(pair, row), dims.volume(self.product.pixels)), "pixel"
            )
            largest = loops.allocate(lanes, "largest", "int32")
            with loops.lanes(lanes) as lane:
                loops.store(largest, lane, tensors.constant(0, "int32"))
            with self.product.row(self.kernel, pixel) as read:

                def copy(start: Expr, count: int) -> None:
                    with loops.lanes(count) as lane:
                        value = loops.bind(read(start + lane))
                        loops.store(self.rows, row * depth + start + lane, value)
                        bits = tirx.reinterpret("int32", value) & _EXPONENT
                        loops.store(largest, lane, tirx.Max(bits, loops.load(largest, lane)))

                loops.in_vectors(depth, lanes, copy)
            loops.store(exponents, row, folded(largest, lanes, lanes, tirx.Max))
        bits = [loops.bind(loops.load(exponents, row)) for row in range(2)]

        def write(sums: tuple[Terms, ...], scales: list[Expr], inverses: list[Expr]) -> None:
            def add_up(k: Expr) -> None:
                quarters = [
                    loops.bind(loops.load(self.rows, n * half + k) * inverses[n // 2]) for n in range(4)
                ]
                for number, terms in enumerate(sums):
                    loops.store(
                        self.left, self._left_at(number, pair) + k, _combined(terms, quarters.__getitem__)
                    )

            loops.each_lane(half, lanes, add_up)
            for row, scale in enumerate(scales):
                loops.store(self.scales, pair * 2 + row, scale)

        scales, inverses = (
            [tirx.reinterpret("float32", b) for b in own] for own in (bits, [_HUGE - b for b in bits])
        )
        loops.branch(
            tirx.Max(*bits) < _HUGE,
            lambda: write(LEFT, scales, inverses),
            lambda: write(
                tuple({n: 1} for n in range(4)), [tensors.constant(-1)] * 2, [tensors.constant(1)] * 2
            ),
        )

    def _packed(self, panel: Expr, offset: Expr) -> Callable[[int], Expr]:
        """Loads the same element of each packed operand."""
        size = self._half * self.tile.width
        return lambda number: loops.load(self.kernel.weights, (panel * len(PACKED) + number) * size + offset)

    def multiply(self, panel: Expr) -> None:
        """The seven products for a pair of panels. Pairs of rows past the block's end hold stale scratch."""
        tile, size = self.tile, self._half * self.tile.width
        tiles = loops.blocks_in(self.pairs.count, tile.rows)

        def derive(i: Expr) -> None:
            packed = [loops.bind(self._packed(panel, i)(number)) for number in range(len(PACKED))]
            for number, terms in enumerate(DERIVED):
                loops.store(self.right, number * size + i, _combined(terms, packed.__getitem__))

        loops.each_lane(size, tile.lanes, derive)
        with loops.serial(len(DERIVED), "product") as number, loops.serial(tiles, "tile") as step:
            self._multiply_tile(number + len(PACKED), step, self.right, number * size, None)
        with loops.serial(len(PACKED), "product") as number, loops.serial(tiles, "tile") as step:
            # The results are stored all at once, with no arithmetic to hide their cache misses behind.
            with loops.serial(ceil_div(2 * tile.rows, len(PACKED)), "row") as row:
                pixel = self._pixel(step * tile.rows, row * len(PACKED) + number)
                for column in range(0, 2 * tile.width, LINE_FLOATS):
                    self.kernel.prefetch_result(
                        self.product.output_index(pixel, panel * 2 * tile.width + column)
                    )
            start = (panel * len(PACKED) + number) * size
            self._multiply_tile(number, step, self.kernel.weights, start, start + len(PACKED) * size)

    def _multiply_tile(self, number: Expr, step: Expr, right: Buffer, start: Expr, upcoming: Expr) -> None:
        """It prefetches the next tile's rows and, if there is one, its share of an `upcoming` operand."""
        tile, half, pitch = self.tile, self._half, skewed(self._half)
        share, sums = ceil_div(tile.width * tile.rows, self.pairs.block), Sums(tile, tile.width)
        origin = loops.bind(self._left_at(number, step * tile.rows), "origin")

        def add_steps(first: Expr, count: int) -> None:
            for k in (first + n for n in range(count)):
                sums.add(
                    self.left,
                    [origin + k + row * pitch for row in range(tile.rows)],
                    right,
                    start + k * tile.width,
                )
            for line in range(0, count * tile.rows, LINE_FLOATS):
                loops.prefetch(self.left, origin + tile.rows * pitch + first * tile.rows + line)
            for line in range(0, count * share * (upcoming is not None), LINE_FLOATS):
                loops.prefetch(right, upcoming + (step * half + first) * share + line)

        loops.in_vectors(half, UNROLLED, add_steps)
        row_size = len(LEFT) * tile.width
        sums.copy_to(self.products, step * tile.rows * row_size + number * tile.width, pitch=row_size)

    def finish(self, pair: Expr, panel: Expr, first_channel: Expr, channels: int) -> None:
        lanes, width, half = self.tile.lanes, self.tile.width, self._half
        done = loops.allocate(4 * width, "done")
        scales = [loops.bind(loops.load(self.scales, pair * 2 + row)) for row in range(2)]

        def combine(j: Expr) -> None:
            products = [
                loops.bind(loops.load(self.products, (pair * len(LEFT) + n) * width + j))
                for n in range(len(LEFT))
            ]
            for quarter, terms in enumerate(RESULT):
                loops.store(
                    done, quarter * width + j, _combined(terms, products.__getitem__) * scales[quarter // 2]
                )

        def sum_plainly() -> None:
            loops.fill(done, 4 * width, lanes, 0)
            with loops.serial(2, "row") as row, loops.serial(half, "k") as k:

                def add(j: Expr) -> None:
                    for quarter, terms in enumerate(UNPACKED):
                        x = loops.load(self.left, self._left_at(row * 2 + quarter // 2, pair) + k)
                        at, weight = (row * 2 + quarter % 2) * width + j, self._packed(panel, k * width + j)
                        loops.store(done, at, x * _combined(terms, weight) + loops.load(done, at))

                loops.each_lane(width, lanes, add)

        loops.branch(
            scales[0] < 0, sum_plainly, lambda: loops.each_lane(width, lanes, combine, loops.unrolled)
        )
        total = tensors.size(dims.volume(self.product.pixels))
        with loops.serial(tirx.min(total - self._pixel(pair, 0), 2), "row") as row:

            def write(j: Expr) -> None:
                index = self.product.output_index(self._pixel(pair, row), first_channel + j)
                self.kernel.finish(index, loops.load(done, row * (2 * width) + j))

            loops.each_lane(channels, INTERLEAVED * lanes, write, loops.unrolled)
