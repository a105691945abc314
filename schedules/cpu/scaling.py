"""Scaled operands: floats as 16-bit numbers, with scales that make overflow impossible.

Each row of the input and each column of the weights is scaled to the length `NORM`. By the Cauchy-Schwarz
inequality, no sum of their products then passes `NORM²`, which fits 32 bits. Before that, each input channel
is multiplied by a *gain*, its largest weight, and its weights are divided by it. A channel whose values are
small and whose weights are large so keeps its share of the bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common import loops
from tilery.schedules.cpu.generic import folded

NORM = 32000
"""The Euclidean length of a scaled row or column. It leaves room below 2¹⁵ for rounding."""
MOST_ERROR = 2e-3
"""The largest relative RMS error that scaling may add. Rounding both operands to bfloat16 gives 2.3e-3."""
CYCLES, ROW_CYCLES = 3.0, 6.0
"""The cycles that scaling takes for each vector of inputs, and for each row."""
_SAFE_SQUARES = 1e-24, 1e36
"""A float32 sum of squares outside this range may have lost terms, or overflowed."""
_LEAST_STEP = 1e-37
"""The smallest scale whose reciprocal is sure to be finite. A row with a smaller one becomes zeros."""


def error(depth: int) -> float:
    """The relative RMS error of a scaled product whose reduction has that length."""
    return math.sqrt(2 * depth / 12) / NORM


def _unless_zero(divisor: Expr) -> Expr:
    return tensors.select(divisor > 0, divisor, 1)


@dataclass(frozen=True)
class _OfPanels(Op, stored_as="of_panels"):
    """The base of the ops that scale packed weights, of the shape (groups, panels, *points, channels, width).

    `groups` counts the layer's groups. The panels within one share their inputs, and so their gains.
    """

    groups: int

    def gains(self, panels: Tensor) -> Tensor:
        """The largest magnitude among the weights of each input channel."""
        own, count, *middle, width = panels.shape
        own //= self.groups

        def element(index: Index) -> Expr:
            first = index[0] * tensors.size(own)
            return tensors.fold(
                tirx.Max,
                0,
                (own, count, width),
                lambda k: tirx.abs(panels[(first + k[0], k[1], *index[1:], k[2])]),
            )

        return tensors.compute((self.groups, *middle), element)

    def balanced(self, panels: Tensor) -> Tensor:
        """The weights, divided by their input channel's gain."""
        gains, own = self.gains(panels), panels.shape[0] // self.groups
        return tensors.compute(
            panels.shape, lambda i: panels[i] / _unless_zero(gains[(tensors.divide(i[0], own)[0], *i[2:-1])])
        )

    def steps(self, balanced: Tensor) -> Tensor:
        """Each column's quantization step: its Euclidean length over `NORM`."""
        *outer, depth, width = balanced.shape

        def square(index: Index, k: Index) -> Expr:
            value = balanced[(*index[:-1], *k, index[-1])].astype("float64")
            return value * value

        squares = tensors.compute(
            (*outer, width), lambda i: tensors.sum_over((depth,), lambda k: square(i, k))
        )
        return tensors.compute(squares.shape, lambda i: tirx.sqrt(squares[i]).astype("float32") / NORM)


class ChannelGains(_OfPanels, stored_as="channel_gains"):
    """The table of gains, by which a kernel multiplies its input channels."""

    def shape(self, *shapes: Shape) -> Shape:
        return (self.groups, *shapes[0][2:-1])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return self.gains(inputs[0])


class ColumnSteps(_OfPanels, stored_as="column_steps"):
    """The table of each column's quantization step: the value that 1 stands for."""

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-2], shapes[0][-1])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return self.steps(self.balanced(inputs[0]))


class ScaledColumns(_OfPanels, stored_as="scaled_columns"):
    """The weights divided by their gains and steps, and so ready to be rounded to 16 bits."""

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        balanced = self.balanced(inputs[0])
        steps = self.steps(balanced)
        return tensors.compute(shape, lambda i: balanced[i] / _unless_zero(steps[(*i[:-2], i[-1])]))


def _lane_totals(vectors: list[Expr]) -> Expr:
    """A vector whose lane `n` is the total of all lanes of `vectors[n]`."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = [[vectors[n], vectors[n + 1]] for n in range(0, len(vectors), 2)]
        even, odd = (list(range(first, 2 * lanes, 2)) for first in (0, 1))
        vectors = [loops.bind(tirx.Shuffle(pair, even) + tirx.Shuffle(pair, odd)) for pair in pairs]
    return vectors[0]


def _sum_of_squares(depth: int, lanes: int, read: Callable[[Expr], Expr], dtype: str) -> loops.Buffer:
    """The sum of the squares of `depth` values, as one partial sum in each lane."""
    totals = loops.allocate(lanes, "squares", dtype)
    loops.each_lane(lanes, lanes, lambda lane: loops.store(totals, lane, tensors.constant(0, dtype)))

    def add(start: Expr, count: int) -> None:
        with loops.lanes(count) as lane:
            value = loops.bind(read(start + lane).astype(dtype))
            loops.store(totals, lane, value * value + loops.load(totals, lane))

    loops.in_vectors(depth, lanes, add)
    return totals


def scale_rows(
    lanes: int,
    count: int | Expr,
    depth: int,
    read: Callable[[Expr, Expr], Expr],
    write: Callable[[Expr, Expr, Expr], None],
    keep_step: Callable[[Expr, Expr], None],
) -> None:
    """Scale up to `lanes` rows to the length `NORM`. Their totals, roots and quotients share vectors.

    Args:
        read: The value at a row and a position.
        write: Takes a row, a position and the scaled value.
        keep_step: Takes a row and the value that 1 stands for in it. It is NaN unless the row is finite.
    """
    partials = loops.allocate(lanes * lanes, "partials")
    if not isinstance(count, int) or count < lanes:
        loops.fill(partials, lanes * lanes, lanes, 1)
    with loops.serial(count, "row") as row:
        totals = _sum_of_squares(depth, lanes, lambda k: read(row, k), "float32")
        loops.store(partials, loops.vector(row * lanes, lanes), loops.load(totals, loops.vector(0, lanes)))
    squares, steps, factors, unsafe = (
        loops.allocate(lanes, name) for name in ("sum", "step", "by", "unsafe")
    )
    rows = [loops.bind(loops.load(partials, loops.vector(n * lanes, lanes))) for n in range(lanes)]
    loops.store(squares, loops.vector(0, lanes), _lane_totals(rows))

    def is_safe(row: Expr) -> Expr:
        square = loops.load(squares, row)
        return tirx.all(square > _SAFE_SQUARES[0], square < _SAFE_SQUARES[1])

    with loops.lanes(lanes) as lane:
        loops.store(steps, lane, tirx.sqrt(loops.load(squares, lane)) * (1 / NORM))
        loops.store(unsafe, lane, tensors.select(is_safe(lane), tensors.constant(0), 1))

    def measure_in_float64(row: Expr) -> None:
        totals = _sum_of_squares(depth, lanes, lambda k: read(row, k), "float64")
        step = loops.bind((tirx.sqrt(folded(totals, lanes, lanes, tirx.Add)) / NORM).astype("float32"))
        loops.store(steps, row, tensors.select(step < math.inf, step, math.nan))

    def measure_again() -> None:
        with loops.serial(count, "row") as row:
            loops.branch(is_safe(row), loops.nothing, lambda: measure_in_float64(row))

    loops.branch(folded(unsafe, lanes, lanes, tirx.Add) > 0, measure_again)
    with loops.lanes(lanes) as lane:
        step = loops.bind(loops.load(steps, lane))
        loops.store(factors, lane, tensors.select(step > _LEAST_STEP, 1 / step, 0))
    with loops.serial(count, "row") as row:
        factor = loops.bind(loops.load(factors, row))
        keep_step(row, loops.load(steps, row))
        loops.each_lane(depth, lanes, lambda k: write(row, k, read(row, k) * factor))


def each_group(count: int | Expr, lanes: int, body: Callable[[Expr, int | Expr], None]) -> None:
    """Call `body(first row, rows)` for the groups of rows that `scale_rows` takes at once."""
    with loops.serial(loops.blocks_in(count, lanes), "rows") as number:
        first = number * lanes
        is_even = isinstance(count, int) and (count < lanes or count % lanes == 0)
        size = dims.typical(count) if is_even else 0
        body(first, min(size, lanes) or loops.bind(tirx.min(tensors.size(count) - first, lanes), "count"))
