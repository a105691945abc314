"""Transposing a square of vectors in registers, so that both the loads and the stores are whole vectors."""

import math
from collections.abc import Callable

from tvm import tirx

from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.loops import Span

LARGEST_SIDE = 8
"""The side of the largest square. A larger one would take more shuffles a value, and leave longer edges."""


def _transposed(vectors: list[Expr]) -> list[Expr]:
    """The transpose of a square of vectors.

    Each round swaps one bit of the lane's number with the vector's.
    """
    side, distance = len(vectors), 1
    while distance < side:
        for first in (n for n in range(side) if not n & distance):
            pair = [vectors[first], vectors[first + distance]]
            for number, shift in ((first, 0), (first + distance, distance)):
                picks = [lane + shift + (side - distance) * bool(lane & distance) for lane in range(side)]
                vectors[number] = loops.bind(tirx.Shuffle(pair, picks))
        distance *= 2
    return vectors


def copy_transposed(
    lanes: int,
    read_along: Span,
    written_along: Span,
    read: Callable[[Expr, Expr], Expr],
    write: Callable[[Expr, Expr, Expr], None],
) -> None:
    """Call `write(i, j, read(i, j))` for float32 values. Loads are vectors of `i`, and stores of `j`."""
    side = min(lanes, LARGEST_SIDE)

    def block(i: Expr, height: int, j: Expr, width: int) -> None:
        if min(height, width) < side:  # an edge, whose vectors lie along its longer side
            with loops.serial(min(height, width), "edge") as step, loops.lanes(max(height, width)) as lane:
                at = (i + lane, j + step) if height > width else (i + step, j + lane)
                write(*at, read(*at))
            return
        square = loops.allocate(side * side, "square")
        places = [loops.vector(number * side, side) for number in range(side)]
        with loops.unrolled(side, "j") as number, loops.lanes(side) as lane:
            loops.store(square, number * side + lane, read(i + lane, j + number))
        vectors = _transposed([loops.bind(loops.load(square, place)) for place in places])
        for place, vector in zip(places, vectors, strict=True):
            loops.store(square, place, vector)
        with loops.unrolled(side, "i") as number, loops.lanes(side) as lane:
            write(i + number, j + lane, loops.load(square, number * side + lane))

    # The longer side goes innermost, so that few rows are under way at once.
    if (read_along.block or math.inf) > (written_along.block or math.inf):
        written_along.in_vectors(side, lambda *j: read_along.in_vectors(side, lambda *i: block(*i, *j)))
    else:
        read_along.in_vectors(side, lambda *i: written_along.in_vectors(side, lambda *j: block(*i, *j)))
