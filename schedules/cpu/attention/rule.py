"""Attention with an online softmax, so that the matrix of scores is never stored whole.

A task takes a block of queries past one block of keys after another. Each row keeps the largest score so far,
and the sums of its exponentials and of the values weighted by them. When the largest grows, both sums are
scaled down. Keys and values are packed into panels: by the task, if it has many queries or all of a head's,
and otherwise by a parallel loop before it.
"""

import math
import operator
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.common import loops
from tilery.schedules.common.attention import LOWEST, Attention, attention_stages
from tilery.schedules.common.contiguity import lies_along
from tilery.schedules.common.kernel import Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.loops import Buffer, Span
from tilery.schedules.cpu import functions
from tilery.schedules.cpu.blocking import block_of, skewed
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.panels import Panels, Rows
from tilery.schedules.cpu.rows import reduce_span
from tilery.schedules.cpu.tile import Tile, best_tiles
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES, Machine

QUERIES = 96
"""The queries in a task by default. They share each block of keys and values while that is in cache."""
MANY_QUERIES = 384
"""So many queries repay a task's packing the keys and values for itself, which keeps them in cache."""
MOST_KEYS = 512
"""The most keys in a block. One tile's scores then stay in L1."""
USUAL_TOKENS = 192
"""What an open number of queries or keys is taken to be, to choose the tile."""


@dataclass(frozen=True)
class Blocking:
    """The tile of both products, the queries in a task, and the keys in a block."""

    tile: Tile
    queries: int
    keys: int


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    stages = attention_stages(definition)
    # The exponentials are no whole numbers, whatever the keys are.
    is_narrow = all(stage.arithmetic is Arithmetic.HALF for stage in stages[::2])
    microkernel = microkernel_for(Arithmetic.HALF if is_narrow else Arithmetic.FLOAT32, machine)
    *batch, queries, keys = stages[0].shape
    depth = dims.typical(definition.shape_at(stages[0].sources[0])[-1])
    width = dims.typical(stages[2].shape[-1])
    rows = dims.typical(queries, USUAL_TOKENS)
    columns = dims.typical(keys, USUAL_TOKENS)

    def cycles(tile: Tile) -> float:
        return tile.cycles(rows, columns) * depth + tile.cycles(rows, width) * columns

    candidates = dict.fromkeys(
        [*best_tiles(microkernel, rows, columns), *best_tiles(microkernel, rows, width)]
    )
    tiles = {f"{tile.rows}x{tile.vectors}": tile for tile in sorted(candidates, key=cycles)}
    tile = tiles[knobs.pick("tile", next(iter(tiles)), tiles)]
    fitting = knobs.share_of("keys", machine.cache_bytes, 8) // ((depth + width) * FLOAT_BYTES)
    matrices = dims.typical(dims.volume(tuple(batch)), 1)
    is_even = matrices % machine.threads == 0 or matrices >= 4 * machine.threads
    if is_even and dims.typical(queries, 0) <= MANY_QUERIES:
        most = MANY_QUERIES
    else:
        most = min(QUERIES, ceil_div(rows * matrices, 2 * machine.threads))
    blocking = Blocking(
        tile,
        block_of(queries, knobs.pick("queries", most, (24, 48, QUERIES, 192, MANY_QUERIES)), tile.rows),
        block_of(keys, min(fitting, MOST_KEYS), math.lcm(tile.width, microkernel.depth)),
    )
    description = f"attention, {tile}, block {blocking.queries}×{blocking.keys}"
    return Schedule(
        description, lambda kernel: _Writer(kernel, blocking).emit(), peak_ratio=microkernel.peak_ratio
    )


class _Writer(Attention):
    """Writes the kernel.

    A matrix of the batch is known by its number, since reshapes may lie between the products.
    """

    def __init__(self, kernel: Kernel, blocking: Blocking) -> None:
        super().__init__(kernel)
        self.kernel, self.blocking, self.tile = kernel, blocking, blocking.tile
        # Reshapes may lie between the products, so a matrix is known by its number.
        self.score_batch, self.result_batch = self.score_shape[:-2], self.result_shape[:-2]
        self.key_blocks = ceil_div(self.key_count, blocking.keys)
        self.key_size = Panels.size(self.tile, self.depth, blocking.keys)
        self.block_size = self.key_size + Panels.size(self.tile, blocking.keys, self.width)
        self.packs_in_task = blocking.queries >= min(
            dims.typical(self.query_count, MANY_QUERIES), MANY_QUERIES
        )
        self.score_pitch = skewed(blocking.keys)
        self.result_pitch = self.tile.panels(self.width) * self.tile.width

    def emit(self) -> None:
        kernel, matrices = self.kernel, dims.volume(self.score_batch)
        size, dtype = matrices * self.key_blocks * self.block_size, self.tile.microkernel.weights.dtype
        if not self.packs_in_task:
            packed = kernel.shared(size, "packed", dtype)
            with kernel.parallel_loop([matrices, self.key_blocks], size) as (matrix, number):
                self._pack(*self._panels(packed, matrix, number), matrix, number)
        tasks = [matrices, ceil_div(self.query_count, self.blocking.queries)]
        with kernel.parallel_loop(tasks, kernel.definition.flops) as (matrix, number):
            if self.packs_in_task:
                packed = kernel.scratch(self.block_size, "packed", dtype)
            self._attend(packed, matrix, Span.of(number, self.blocking.queries, self.query_count))

    def _pack(self, keys: Panels, values: Panels, matrix: Expr, number: Expr) -> None:
        """Pack the keys and the values of the block `number` of one matrix."""
        span = Span.of(number, self.blocking.keys, self.key_count)
        read_key = partial(self._read, self.k, self._batch(matrix, self.score_batch))
        keys.fill(Span.whole(self.depth), span, read_key, lies_along(self.kernel, self.k, -2))
        read_value = partial(self._read, self.v, self._batch(matrix, self.result_batch))
        values.fill(span, Span.whole(self.width), read_value, lies_along(self.kernel, self.v, -2))

    @staticmethod
    def _batch(matrix: Expr, shape: Shape) -> Index:
        return tuple(loops.bind(i, "matrix") for i in tensors.unravel(matrix, shape))

    def _read(self, x: Tensor, batch: Index, row: Expr, column: Expr) -> Expr:
        return self.kernel.read(x, x.broadcast_index((*batch, row, column)))

    def _panels(self, packed: Buffer, matrix: Expr, number: Expr) -> tuple[Panels, Panels]:
        """Where one block's packed keys lie, and its packed values."""
        block = 0 if self.packs_in_task else matrix * tensors.size(self.key_blocks) + number
        start = loops.bind(block * self.block_size, "block")
        return (
            Panels(self.tile, packed, start, self.depth),
            Panels(self.tile, packed, start + self.key_size, self.blocking.keys),
        )

    def _attend(self, packed: Buffer, matrix: Expr, queries: Span) -> None:
        """One task: a block of queries against every block of keys."""
        kernel, tile, microkernel, most = self.kernel, self.tile, self.tile.microkernel, self.blocking.queries
        dtype, pitch = microkernel.inputs.dtype, skewed(microkernel.padded(self.depth))
        staged = Rows(tile, kernel.scratch(most * pitch, "queries", dtype), 0, pitch)
        powers = Rows(
            tile, kernel.scratch(tile.rows * self.score_pitch, "powers", dtype), 0, self.score_pitch
        )
        scores = kernel.scratch(tile.rows * self.score_pitch, "scores")
        state = _State(
            *map(kernel.scratch, (most, most, most * self.result_pitch), ("largest", "totals", "sums"))
        )
        batch = self._batch(matrix, self.score_batch)
        staged.fill(
            queries,
            Span.whole(self.depth),
            partial(self._read, self.q, batch),
            lies_along(kernel, self.q, -2),
        )
        loops.fill(state.largest, most, tile.lanes, LOWEST)
        loops.fill(state.totals, most, tile.lanes, 0)
        tiles, zero = loops.blocks_in(queries.count, tile.rows), tensors.constant(0)
        with loops.serial(tiles * tile.rows, "row") as row:
            at = row * self.result_pitch
            loops.each_lane(self.result_pitch, tile.lanes, lambda j: loops.store(state.sums, at + j, zero))

        def attend(keys: Panels, values: Panels, span: Span, first: Expr) -> None:
            def score(column: Expr, width: int) -> None:
                sums = keys.product(staged, first, self.depth, column, width)
                sums.copy_to(scores, column, pitch=self.score_pitch)

            def weigh(column: Expr, width: int) -> None:
                sums = values.product(powers, 0, span.count, column, width)
                sums.copy_to(state.sums, first * self.result_pitch + column, True, self.result_pitch)

            with loops.outlined():
                keys.each(span, score)
            with loops.serial(tirx.min(tensors.size(queries.count) - first, tile.rows), "row") as row:
                index = (*batch, queries.start + first + row)
                self._exponentiate(scores, powers, row, index, span, state, first + row)
            with loops.outlined():
                values.each(Span.whole(self.width), weigh)

        with loops.serial(self.key_blocks, "round") as number:
            panels = self._panels(packed, matrix, number)
            if self.packs_in_task:
                self._pack(*panels, matrix, number)
            with loops.serial(tiles, "tile") as step:
                attend(*panels, Span.of(number, self.blocking.keys, self.key_count), step * tile.rows)
        batch = self._batch(matrix, self.result_batch)
        with loops.serial(queries.count, "row") as row:
            self._finish((*batch, queries.start + row), state, row)

    def _exponentiate(
        self, scores: Buffer, powers: Rows, row: Expr, index: Index, keys: Span, state: "_State", own: Expr
    ) -> None:
        """One step of the online softmax, for one row of a tile's scores.

        It stores their exponentials in `powers`, and updates the row `own` of `state`.
        """
        lanes, start = self.tile.lanes, row * self.score_pitch

        def stored_logit(j: Expr) -> Expr:
            score = loops.load(scores, start + j)
            value = loops.bind(self.logit((*index, keys.start + j), score))
            loops.store(scores, start + j, value)
            return value

        def power(j: Expr) -> Expr:
            value = loops.bind(functions.exp_of_negative(loops.bind(loops.load(scores, start + j) - largest)))
            powers.store(row, j, value)
            return value

        # A NaN that the maximum drops still reaches the total.
        before = loops.bind(loops.load(state.largest, own))
        largest = loops.bind(tirx.Max(reduce_span(keys, lanes, tirx.Max, LOWEST, stored_logit), before))
        total = reduce_span(keys, lanes, operator.add, 0, power)
        powers.pad(row, keys.count)
        if self.key_blocks != 1:
            decay = loops.bind(functions.exp_of_negative(loops.bind(before - largest)))
            total += loops.load(state.totals, own) * decay
            loops.store(state.largest, own, largest)
            at = own * self.result_pitch
            loops.each_lane(
                self.result_pitch,
                lanes,
                lambda j: loops.store(state.sums, at + j, loops.load(state.sums, at + j) * decay),
            )
        loops.store(state.totals, own, total)

    def _finish(self, index: Index, state: "_State", row: Expr) -> None:
        """Divide one query's weighted values by its total, and store them."""
        kernel, lanes, at = self.kernel, self.tile.lanes, row * self.result_pitch

        def weigh_undefined() -> None:
            """A softmax with no positive total is NaN throughout, which a guard after it may replace."""
            loops.each_lane(self.width, lanes, lambda j: loops.store(state.sums, at + j, tensors.constant(0)))
            with loops.serial(self.key_count, "key") as key:
                weight = self.undefined_weight((*index, key))

                def add(j: Expr) -> None:
                    term = weight * self._read(self.v, index[:-1], key, j)
                    loops.store(state.sums, at + j, term + loops.load(state.sums, at + j))

                loops.each_lane(self.width, lanes, add)
            loops.store(state.totals, row, tensors.constant(1))

        loops.branch(loops.load(state.totals, row) > 0, loops.nothing, weigh_undefined)
        scale = loops.bind(1 / loops.load(state.totals, row))
        loops.each_lane(
            self.width, lanes, lambda j: kernel.finish((*index, j), loops.load(state.sums, at + j) * scale)
        )


@dataclass(frozen=True)
class _State:
    """For each of a task's queries: its largest score, its total of exponentials, and its weighted values."""

    largest: Buffer
    totals: Buffer
    sums: Buffer
