"""Run-time packing of both operands of a matrix product, and the register tiles over those blocks."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.loops import Buffer, Span
from tilery.schedules.cpu.squares import LARGEST_SIDE, copy_transposed
from tilery.schedules.cpu.tile import Sums, Tile, rows_from

Element = Callable[[Expr, Expr], Expr]
"""A function from a row and a column to a matrix's value there."""


@dataclass(frozen=True)
class Rows:
    """A block of a product's left operand in scratch, from `start`, with its rows `pitch` apart."""

    tile: Tile
    buffer: Buffer
    start: Expr
    pitch: int

    def origins(self, row: Expr) -> list[Expr]:
        """Where each row of a tile begins. Rows past the end hold stale scratch."""
        origin = loops.bind(self.start + row * self.pitch, "origin")
        return [origin + number * self.pitch for number in range(self.tile.rows)]

    def store(self, row: Expr, k: Expr, value: Expr) -> None:
        self.tile.microkernel.inputs.store(self.buffer, self.start + row * self.pitch + k, value)

    def pad(self, row: Expr, depth: int | Expr) -> None:
        """Zero a row from `depth` up to a whole step of the microkernel."""
        microkernel = self.tile.microkernel
        if microkernel.depth > 1 and not (isinstance(depth, int) and depth % microkernel.depth == 0):
            with loops.serial(
                loops.blocks_in(depth, microkernel.depth) * microkernel.depth - depth, "k"
            ) as k:
                self.store(row, k + depth, tensors.constant(0))

    def fill(self, rows: Span, depth: Span, read: Element, is_transposed: bool) -> None:
        """Copy a block of the matrix `read(row, k)`. If it `is_transposed`, it is contiguous along `row`."""

        def value(row: Expr, k: Expr) -> Expr:
            return read(rows.start + row, depth.start + k)

        if is_transposed:
            copy_transposed(self.tile.lanes, rows, depth, value, self.store)
        with loops.serial(rows.count, "row") as row:
            if not is_transposed:
                depth.each_lane(self.tile.lanes, lambda k: self.store(row, k, value(row, k)))
            self.pad(row, depth.count)


@dataclass(frozen=True)
class StoredRows:
    """A block of a left operand that is read in place. `start_of` gives the offset of each of its rows."""

    tile: Tile
    buffer: Buffer
    start_of: Callable[[Expr], Expr]
    count: int | Expr

    def origins(self, row: Expr) -> list[Expr]:
        return [loops.bind(self.start_of(own), "origin") for own in rows_from(self.tile, row, self.count)]


@dataclass(frozen=True)
class Panels:
    """A block of a product's right operand in scratch, from `start`. A panel has room for `depth` rows.

    The lanes past a last panel's end hold stale scratch, and their sums must never be read.
    """

    tile: Tile
    buffer: Buffer
    start: Expr
    depth: int

    @staticmethod
    def size(tile: Tile, depth: int, columns: int) -> int:
        """The elements of scratch for a block of `depth` rows by `columns`."""
        return Panels._rows(tile, depth) * tile.panels(columns) * tile.width

    @staticmethod
    def _rows(tile: Tile, depth: int) -> int:
        """The rows allotted to a panel.

        Their steps are odd in number, so panels fall in different cache sets.
        """
        return (tile.microkernel.steps(depth) | 1) * tile.microkernel.depth

    def _panel(self, column: Expr) -> Expr:
        return self.start + column * self._rows(self.tile, self.depth)

    def fill(self, depth: Span, columns: Span, read: Element, is_transposed: bool) -> None:
        """Pack a block of the matrix `read(k, column)`. If it `is_transposed`, it is contiguous along `k`."""

        def store(k: Expr, column: Expr, value: Expr) -> None:
            loops.store(self.buffer, self._at(k, column), value)

        def value(k: Expr, column: Expr) -> Expr:
            return read(depth.start + k, columns.start + column)

        if self.tile.microkernel.depth > 1 and is_transposed:
            self._transpose_to_words(depth, columns, value)
        elif self.tile.microkernel.depth > 1:
            self._pack_words(tensors.size(0), depth.count, columns, value)
        elif is_transposed:
            copy_transposed(self.tile.lanes, depth, columns, value, store)
        else:
            with loops.serial(depth.count, "k") as k:
                columns.each_lane(self.tile.lanes, lambda column: store(k, column, value(k, column)))

    def _at(self, k: Expr, column: Expr) -> Expr:
        """The offset of a column's values for the step that begins at row `k`."""
        width = self.tile.width
        start, lane = loops.split_off_lane(column, width) or (column, 0)
        number, within = tensors.divide(start, width)
        return self._panel(number * width) + k * width + (within + lane) * self.tile.microkernel.depth

    def _pack_words(self, first: Expr, count: int | Expr, columns: Span, read: Element) -> None:
        """Convert and interleave `count` rows for a dot-product instruction, into the rows from `first` on.

        The rows that `read` takes start at 0.
        """
        microkernel = self.tile.microkernel
        with microkernel.each_step(count) as k:

            def pack(start: Expr, lanes: int) -> None:
                words = loops.allocate(lanes, "words", "int32")
                with loops.lanes(lanes) as lane:
                    word = microkernel.weights.word(k, count, lambda row: read(row, start + lane))
                    loops.store(words, lane, word)
                values = lanes * microkernel.depth
                loaded = loops.load(words, loops.vector(0, lanes) if lanes > 1 else 0)
                packed = tirx.reinterpret(f"{microkernel.weights.dtype}x{values}", loaded)
                loops.store(self.buffer, loops.vector(self._at(first + k, start), values), packed)

            columns.in_vectors(self.tile.lanes, pack)

    def _transpose_to_words(self, depth: Span, columns: Span, read: Element) -> None:
        """As `_pack_words` for a transposed operand. A few rows at a time are first transposed as floats."""
        pitch = columns.block or dims.typical(columns.count)
        with loops.serial(loops.blocks_in(depth.count, LARGEST_SIDE), "rows") as number:
            total = depth.count if isinstance(depth.count, int) else None
            first, floats = number * LARGEST_SIDE, loops.allocate(LARGEST_SIDE * pitch, "floats")
            left = loops.bind(tirx.min(tensors.size(depth.count) - first, LARGEST_SIDE), "count")
            rows = Span(first, left) if total is None else Span.of(number, LARGEST_SIDE, total)
            copy_transposed(
                self.tile.lanes,
                rows,
                columns,
                lambda k, column: read(first + k, column),
                lambda k, column, value: loops.store(floats, k * pitch + column, value),
            )
            self._pack_words(first, rows.count, columns, lambda k, j: loops.load(floats, k * pitch + j))

    def each(self, columns: Span, body: Callable[[Expr, int], None]) -> None:
        """Call `body(first column, width)` for each panel. An open length is rounded up to vectors."""
        if isinstance(columns.total, int):
            columns.in_vectors(self.tile.width, body)
        else:
            self.tile.across(columns.count, body)

    def product(
        self, left: Rows | StoredRows, row: Expr, depth: int | Expr, column: Expr, width: int
    ) -> Sums:
        """The sums of one register tile: the rows of `left` from `row` on, by the panel at `column`."""
        tile, sums, origins = self.tile, Sums(self.tile, width), left.origins(row)
        panel = loops.bind(self._at(tensors.size(0), column), "panel")
        with tile.microkernel.each_step(depth) as k:
            sums.add(left.buffer, [origin + k for origin in origins], self.buffer, panel + k * tile.width)
        return sums
