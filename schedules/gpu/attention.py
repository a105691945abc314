"""Attention as one dispatch, with an online softmax, so that no matrix of scores reaches device memory.

A threadgroup takes a block of queries past one block of keys after another, with a tiled product for the
scores and another for the weighted values. A team of threads has each query's row. It keeps the largest
score so far, the total of the exponentials and the weighted values. When the largest grows, both sums shrink.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common import loops
from tilery.schedules.common.attention import LOWEST, Attention, attention_stages
from tilery.schedules.common.contiguity import lies_along
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.combining import Team
from tilery.schedules.gpu.kernel import Kernel, barrier
from tilery.schedules.gpu.limits import as_gpu
from tilery.schedules.gpu.products import Factor
from tilery.schedules.gpu.slabs import Slabs
from tilery.schedules.gpu.sums import SIDE, Tiling, sums_for
from tilery.schedules.machine import Machine
from tilery.schedules.passes import attention as any_attention
from tilery.schedules.passes import graph as graphs
from tilery.schedules.passes import tensor as typed

KEYS = 32
"""The keys in a block."""
WIDEST_HEAD = 128
"""The longest value. A block of such values and the slabs of the scores just fit in threadgroup memory."""
FEWEST_QUERIES, MOST_QUERIES = 16, 32
"""The queries in a threadgroup. The smaller block is for when the larger would not fill the GPU."""
USUAL_QUERIES = 256
"""What an open number of queries is taken to be."""


def claim(graph: graphs.Graph, last: typed.Tensor) -> list[typed.Tensor]:
    """What a CPU claims as attention, if its heads are narrow enough."""
    claimed = any_attention.claim(graph, last)
    return claimed if claimed and dims.below(last.shape[-1], WIDEST_HEAD + 1) else []


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    stages = attention_stages(definition)
    if not dims.below(stages[2].shape[-1], WIDEST_HEAD + 1):
        raise Declined("its heads are too wide for threadgroup memory")
    *batch, queries, _ = stages[0].shape
    groups = dims.typical_volume(tuple(batch)) * ceil_div(dims.typical(queries, USUAL_QUERIES), MOST_QUERIES)
    default = MOST_QUERIES if groups >= as_gpu(machine).busy_groups else FEWEST_QUERIES
    rows = knobs.pick("queries", default, (FEWEST_QUERIES, MOST_QUERIES))
    return Schedule(f"attention, block {rows}×{KEYS}", partial(_emit, rows))


def _emit(rows: int, kernel: Kernel) -> None:
    scores = kernel.definition.shape_at(kernel.definition.heavy[0])
    grid = dims.volume(scores[:-2]), ceil_div(scores[-2], rows)
    with kernel.launch(dims.volume(grid), Tiling.threads) as (group, thread):
        matrix, block = (loops.bind(at, "tile") for at in tensors.unravel(group, grid))
        _Queries(kernel, rows, thread, matrix, block).attend()


class _Queries(Attention):
    """One threadgroup's work, and what each of its threads keeps of its own query's row."""

    def __init__(self, kernel: Kernel, rows: int, thread: Expr, matrix: Expr, block: Expr) -> None:
        super().__init__(kernel)
        self.kernel, self.thread, self.block = kernel, thread, block
        # Reshapes may lie between the products, so a matrix is known by its number.
        self.score_batch, self.result_batch = (
            tuple(loops.bind(at, "matrix") for at in tensors.unravel(matrix, shape[:-2]))
            for shape in (self.score_shape, self.result_shape)
        )
        self.scoring = Tiling(rows, KEYS, 2 * SIDE, 1)
        self.weighing = Tiling(rows, max(1 << (self.width - 1).bit_length(), 2 * SIDE), KEYS, 1)
        self.team = Team(kernel.machine, thread, Tiling.threads, Tiling.threads // rows)
        self.query = loops.bind(block * rows + self.team.number, "query")
        self.exists = self.query < tensors.size(self.query_count)
        self.largest, self.total = (loops.Variable(tensors.constant(start)) for start in (LOWEST, 0))
        self.sums = loops.allocate(ceil_div(self.width, self.team.size), "weighted")

    def attend(self) -> None:
        self._each_column(lambda slot, _: loops.store(self.sums, slot, tensors.constant(0)))
        with loops.serial(ceil_div(self.key_count, KEYS), "round") as number:
            logits = self._logits(number)
            values = self._slabs(self.weighing, self.result_batch, self.key_count)
            decay = self._exponentiate(logits, values)
            values.stage_right(self._factor(self.v, -1), tensors.size(0), number)
            values.multiply()
            values.sums.store()
            barrier()

            def add(slot: Expr, column: Expr) -> None:
                term = loops.load(values.sums.memory, self.weighing.sum_slot(self.team.number, column))
                loops.store(self.sums, slot, loops.load(self.sums, slot) * decay + term)

            self._each_column(add)
        loops.branch(self.exists, self._finish)

    def _slabs(self, tiling: Tiling, batch: Index, depth: dims.Size) -> Slabs:
        return Slabs(
            self.kernel, self.thread, batch, (depth,), sums_for(self.kernel.machine)(tiling, self.thread)
        )

    def _read(self, x: Tensor, index: Index) -> Expr:
        return self.kernel.read(x, x.broadcast_index(index))

    def _factor(self, x: Tensor, outer: int) -> Factor:
        """An operand as one side of a tiled product. `outer` is the axis of `x` that is not summed over."""
        order = slice(None, None, 1 if outer == -2 else -1)
        return Factor(
            (x.shape[outer],),
            lambda batch, line, k: ([], (*batch, *(*line, *k)[order])),
            lambda _, index: self._read(x, index),
            along_depth=lies_along(self.kernel, x, -2) == (outer == -1),
        )

    def _each_column(self, visit: Callable[[Expr, Expr], None]) -> None:
        """Call `visit(slot, column)` for this thread's part of its row of the result."""
        with loops.serial(ceil_div(self.width, self.team.size), "slot") as slot:
            column = loops.bind(slot * self.team.size + self.team.member, "column")
            loops.branch(self.width % self.team.size == 0 or column < self.width, lambda: visit(slot, column))

    def _logits(self, number: Expr) -> loops.Buffer:
        """This thread's logits in the block `number` of keys.

        They are minus infinity where there is no key.
        """
        scores, team = self._slabs(self.scoring, self.score_batch, self.depth), self.team
        with loops.serial(ceil_div(self.depth, self.scoring.depth), "step") as step:
            scores.stage_left(self._factor(self.q, -2), self.block, step)
            scores.stage_right(self._factor(self.k, -1), number, step)
            scores.multiply()
        scores.sums.store()
        barrier()
        logits = loops.allocate(KEYS // team.size, "logits")
        with loops.serial(KEYS // team.size, "slot") as slot:
            column = loops.bind(slot * team.size + team.member, "column")
            key = loops.bind(number * KEYS + column, "key")
            loops.store(logits, slot, tensors.constant(-math.inf))
            with loops.only_if(tirx.all(self.exists, key < tensors.size(self.key_count))):
                score = loops.load(scores.sums.memory, self.scoring.sum_slot(team.number, column))
                index = (*self.score_batch, self.query, key)
                loops.store(logits, slot, self.logit(index, score))
        return logits

    def _exponentiate(self, logits: loops.Buffer, values: Slabs) -> Expr:
        """Make the exponentials the left slab of `values`. Returns what the earlier sums shrink by."""
        team, before = self.team, self.largest.get()
        with loops.serial(KEYS // team.size, "slot") as slot:
            self.largest.set(tirx.Max(self.largest.now, loops.load(logits, slot)))
        largest = team.combined(self.largest.now, tirx.Max)
        self.largest.set(largest)
        total = loops.Variable(tensors.constant(0))
        with loops.serial(KEYS // team.size, "slot") as slot:
            power = loops.bind(tirx.exp(loops.load(logits, slot) - largest))
            at = self.weighing.left_slot(team.number, slot * team.size + team.member)
            loops.store(values.sums.memory, at, power)
            total.set(total.now + power)
        decay, added = loops.bind(tirx.exp(before - largest)), team.combined(total.now, operator.add)
        self.total.set(self.total.now * decay + added)
        return decay

    def _finish(self) -> None:
        kernel, index = self.kernel, (*self.result_batch, self.query)

        def weigh_undefined() -> None:
            """A softmax with no positive total is NaN throughout, which a guard after it may replace."""
            self._each_column(lambda slot, _: loops.store(self.sums, slot, tensors.constant(0)))
            with loops.serial(self.key_count, "key") as key:
                weight = self.undefined_weight((*index, key))

                def add(slot: Expr, column: Expr) -> None:
                    term = weight * self._read(self.v, (*self.result_batch, key, column))
                    loops.store(self.sums, slot, loops.load(self.sums, slot) + term)

                self._each_column(add)
            self.total.set(tensors.constant(1))

        loops.branch(tirx.Not(self.total.now > 0), weigh_undefined)
        total = self.total.get()
        self._each_column(
            lambda slot, column: kernel.finish((*index, column), loops.load(self.sums, slot) / total)
        )
