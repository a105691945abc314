"""One task of a Strassen product: it stages a block of rows, multiplies it and combines the seven products.

The algorithm adds one row to another, so a large row would drown a small one in rounding errors. Each row is
therefore first scaled by a power of two to about 1. That also keeps a row of zeros exact. A pair with an
infinity or a NaN takes plain sums.
"""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.loops import Buffer, Span
from tilery.schedules.cpu.blocking import LINE_FLOATS, skewed
from tilery.schedules.cpu.generic import folded
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.product import Product
from tilery.schedules.cpu.strassen.formulas import (
    DERIVED,
    LEFT,
    PACKED,
    RESULT,
    UNPACKED,
    Terms,
    signed_sum,
)
from tilery.schedules.cpu.tile import (
    INTERLEAVED,
    Sums,
    Tile,
    rows_from,
)

UNROLLED = 4
"""The steps of a product's reduction that are unrolled between two prefetches."""


_EXPONENT, _HUGE = 0x7F800000, 0x7F000000
"""The bits of a float's exponent, and of the least power of two whose inverse is no normal float."""


@dataclass(frozen=True)
class Task:
    """A block of pairs of rows, and its scratch.

    Attributes:
        slab: The steps that the products take at a time.
        rows: One pair as it is read.
        scales: What each row was divided by. It is negative for a pair that takes plain sums.
        left: For each slab and product, every pair's sum of quarters. A plain pair has just its quarters.
        right: The derived operands, for the present panels and slab.
        products: For each pair, all seven, for the present panel.
    """

    kernel: Kernel
    product: Product
    tile: Tile
    pairs: Span
    slab: int
    rows: Buffer
    scales: Buffer
    left: Buffer
    right: Buffer
    products: Buffer

    @property
    def _half(self) -> int:
        return self.product.depth // 2

    def _each_slab(self) -> AbstractContextManager[Expr]:
        return loops.serial(self._half // self.slab, "slab")

    def _left_at(self, part: Expr, number: Expr, pair: Expr) -> Expr:
        return ((part * len(LEFT) + number) * self.pairs.block + pair) * skewed(self.slab)

    def _pixel(self, pair: Expr, row: Expr) -> Expr:
        return (self.pairs.start + pair) * 2 + row

    def stage(self, pair: Expr) -> None:
        """Read a pair of rows, scale each by a power of two, and store the seven left operands."""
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
            def add_up(part: Expr, k: Expr) -> None:
                quarters = [
                    loops.bind(loops.load(self.rows, n * half + part * self.slab + k) * inverses[n // 2])
                    for n in range(4)
                ]
                for number, terms in enumerate(sums):
                    loops.store(
                        self.left,
                        self._left_at(part, number, pair) + k,
                        signed_sum(terms, quarters.__getitem__),
                    )

            with self._each_slab() as part:
                loops.each_lane(self.slab, lanes, partial(add_up, part))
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
        """A function that loads the element at `offset` of a packed operand, given the operand's number."""
        size = self._half * self.tile.width
        return lambda number: loops.load(self.kernel.weights, (panel * len(PACKED) + number) * size + offset)

    def multiply(self, panel: Expr) -> None:
        """The seven products for a pair of panels. Pairs of rows past the block's end hold stale scratch."""
        with self._each_slab() as part:
            self._multiply_slab(panel, part)

    def _multiply_slab(self, panel: Expr, part: Expr) -> None:
        tile, size, whole = self.tile, self.slab * self.tile.width, self._half * self.tile.width
        tiles, is_last = loops.blocks_in(self.pairs.count, tile.rows), part + 1 >= self._half // self.slab
        ahead = loops.bind(
            tensors.select(is_last, (len(PACKED) - 1) * whole, tensors.size(0)) + size, "ahead"
        )

        def derive(i: Expr) -> None:
            packed = [
                loops.bind(self._packed(panel, part * size + i)(number)) for number in range(len(PACKED))
            ]
            for number, terms in enumerate(DERIVED):
                loops.store(self.right, number * size + i, signed_sum(terms, packed.__getitem__))

        loops.each_lane(size, tile.lanes, derive)
        with loops.serial(len(DERIVED), "product") as number, loops.serial(tiles, "tile") as step:
            self._multiply_tile(part, number + len(PACKED), step, self.right, number * size, None)
        with loops.serial(len(PACKED), "product") as number, loops.serial(tiles, "tile") as step:
            # The results are stored all at once, with no arithmetic to hide their cache misses behind.
            with loops.only_if(is_last), loops.serial(ceil_div(2 * tile.rows, len(PACKED)), "row") as row:
                pixel = self._pixel(step * tile.rows, row * len(PACKED) + number)
                for column in range(0, 2 * tile.width, LINE_FLOATS):
                    self.kernel.prefetch_result(
                        self.product.output_index(pixel, panel * 2 * tile.width + column)
                    )
            start = (panel * len(PACKED) + number) * whole + part * size
            self._multiply_tile(part, number, step, self.kernel.weights, start, start + ahead)

    @property
    def pairs_in_registers(self) -> int:
        """How many pairs' seven sums fit in registers, beside seven operands and a row's value."""
        return (self.tile.microkernel.registers - 1) // len(LEFT) - 1

    def multiply_few(self, panel: Expr) -> None:
        """The same as `multiply`, with all seven products under way at once for one vector of a few pairs."""
        tile, microkernel, most = self.tile, self.tile.microkernel, self.pairs_in_registers
        size = self._half * tile.width
        with (
            loops.serial(loops.blocks_in(self.pairs.count, most), "pass") as step,
            loops.serial(tile.vectors, "vector") as vector,
        ):
            own = rows_from(Tile(most, 1, microkernel), step * most, self.pairs.count)
            pairs = [loops.bind(pair, "pair") for pair in own]
            sums = [[microkernel.accumulator() for _ in LEFT] for _ in pairs]
            with self._each_slab() as part, microkernel.each_step(self.slab) as own_k:
                k = part * self.slab + own_k
                start = panel * len(PACKED) * size + k * tile.width + vector * tile.lanes
                right = [
                    loops.bind(microkernel.load(self.kernel.weights, start + n * size))
                    for n in range(len(PACKED))
                ]
                right += [loops.bind(signed_sum(terms, right.__getitem__)) for terms in DERIVED]
                for (pair, totals), n in itertools.product(zip(pairs, sums, strict=True), range(len(LEFT))):
                    x = microkernel.broadcast(self.left, self._left_at(part, n, pair) + own_k)
                    microkernel.accumulate(totals[n], loops.bind(x), right[n])
                upcoming = ((panel + 1) * size + (vector * self._half + k) * tile.lanes) * len(PACKED)
                for line in range(0, len(PACKED) * tile.lanes, LINE_FLOATS):
                    loops.prefetch(self.kernel.weights, upcoming + line)
            for (pair, totals), n in itertools.product(zip(pairs, sums, strict=True), range(len(LEFT))):
                at = (pair * len(LEFT) + n) * tile.width + vector * tile.lanes
                loops.store(self.products, loops.vector(at, tile.lanes), totals[n].total())

    def _multiply_tile(
        self, part: Expr, number: Expr, step: Expr, right: Buffer, start: Expr, upcoming: Expr
    ) -> None:
        """One register tile of the product `number`, over the slab `part`.

        It prefetches the next tile's rows and, unless `upcoming` is None, its share of the right operand that
        starts there.
        """
        tile, slab, pitch = self.tile, self.slab, skewed(self.slab)
        share, sums = ceil_div(tile.width * tile.rows, self.pairs.block), Sums(tile, tile.width)
        origin = loops.bind(self._left_at(part, number, step * tile.rows), "origin")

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
                loops.prefetch(right, upcoming + (step * slab + first) * share + line)

        loops.in_vectors(slab, UNROLLED, add_steps)
        row_size = len(LEFT) * tile.width
        keep = partial(
            sums.copy_to, self.products, step * tile.rows * row_size + number * tile.width, pitch=row_size
        )
        loops.branch(part < 1, keep, partial(keep, adding=True))

    def finish(self, pair: Expr, panel: Expr, first_channel: Expr, channels: int) -> None:
        """Combine a pair's seven products into two rows of the result, and store them with their scales."""
        lanes, width = self.tile.lanes, self.tile.width
        done = loops.allocate(4 * width, "done")
        scales = [loops.bind(loops.load(self.scales, pair * 2 + row)) for row in range(2)]

        def combine(j: Expr) -> None:
            products = [
                loops.bind(loops.load(self.products, (pair * len(LEFT) + n) * width + j))
                for n in range(len(LEFT))
            ]
            for quarter, terms in enumerate(RESULT):
                loops.store(
                    done, quarter * width + j, signed_sum(terms, products.__getitem__) * scales[quarter // 2]
                )

        def sum_plainly() -> None:
            loops.fill(done, 4 * width, lanes, 0)
            with loops.serial(2, "row") as row, self._each_slab() as part, loops.serial(self.slab, "k") as k:
                offset = (part * self.slab + k) * width

                def add(j: Expr) -> None:
                    for quarter, terms in enumerate(UNPACKED):
                        x = loops.load(self.left, self._left_at(part, row * 2 + quarter // 2, pair) + k)
                        at, weight = (row * 2 + quarter % 2) * width + j, self._packed(panel, offset + j)
                        loops.store(done, at, x * signed_sum(terms, weight) + loops.load(done, at))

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
