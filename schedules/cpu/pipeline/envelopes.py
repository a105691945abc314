"""Bounds inference: which part of an array one tile of a later stage needs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from typing import TypeAlias

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.cpu.pipeline import terms
from tilery.schedules.cpu.pipeline.stages import likely
from tilery.schedules.cpu.pipeline.terms import Term

_ZERO = Fraction(0)


@dataclass(frozen=True)
class Envelope:
    """Affine bounds on an index, in terms of a tile's range along one axis.

    While `axis` runs from a to b, the index stays between `scale * a + low` and `scale * b + high`.

    The scale is positive, or else there is no axis and the bounds are constants.
    """

    axis: Term | None
    scale: Fraction
    low: Fraction
    high: Fraction

    @staticmethod
    def following(axis: Term) -> "Envelope":
        """The envelope of the axis itself."""
        return Envelope(axis, Fraction(1), _ZERO, _ZERO)

    @staticmethod
    def between(low: Size, high: Size) -> "Envelope | None":
        """Constant bounds, or None if one of them is open."""
        is_fixed = isinstance(low, int) and isinstance(high, int)
        return (
            Envelope(None, _ZERO, Fraction(dims.typical(low)), Fraction(dims.typical(high)))
            if is_fixed
            else None
        )

    def for_any_tile(self) -> "Envelope | None":
        """Constant bounds that hold wherever the tile lies, or None if the axis is open."""
        if self.axis is None or not isinstance(self.axis.extent, int):
            return None if self.axis else self
        return Envelope(None, _ZERO, self.low, self.scale * (self.axis.extent - 1) + self.high)

    def count(self, tile: Mapping[Term, int]) -> int:
        """The most indices that it covers for a tile of these sizes."""
        span = self.scale * (tile[self.axis] - 1) if self.axis else 0
        return math.floor(span + self.high - self.low) + 1

    def range(self, box: Mapping[Term, tuple[Expr, Expr]]) -> tuple[Expr, Expr]:
        """The start and the stop of its indices, given those of the tile."""
        if self.axis is None:
            return tensors.size(math.ceil(self.low)), tensors.size(math.floor(self.high) + 1)
        unit = math.lcm(self.scale.denominator, self.low.denominator, self.high.denominator)
        scale, low, high = (int(part * unit) for part in (self.scale, self.low, self.high))
        start, stop = box[self.axis]
        first, last = start * scale + (low + unit - 1), (stop - 1) * scale + high
        return tirx.floordiv(first, tensors.size(unit)), tirx.floordiv(last, tensors.size(unit)) + 1


Reach: TypeAlias = Envelope | None
"""The part of an array's axis that a tile needs. None stands for the whole axis."""


def union(a: Reach, b: Reach) -> Reach:
    if a and b and (a.axis, a.scale) != (b.axis, b.scale):
        a, b = a.for_any_tile(), b.for_any_tile()
    return replace(a, low=min(a.low, b.low), high=max(a.high, b.high)) if a and b else None


def _sum(a: Reach, b: Reach) -> Reach:
    if a and b and a.axis and b.axis and a.axis is not b.axis:  # it follows the longer axis
        a, b = (
            (a, b.for_any_tile()) if likely(a.axis.extent) >= likely(b.axis.extent) else (a.for_any_tile(), b)
        )
    return Envelope(a.axis or b.axis, a.scale + b.scale, a.low + b.low, a.high + b.high) if a and b else None


def _times(a: Reach, factor: int) -> Reach:
    if factor < 0:
        a = a and a.for_any_tile()
        return a and Envelope(None, _ZERO, a.high * factor, a.low * factor)
    return a and Envelope(a.axis, a.scale * factor, a.low * factor, a.high * factor)


def _at_most(a: Envelope, limit: Size) -> Reach:
    """The reach of `min(index, limit)`.

    At the axis's end the limit may lie below `a`, which then widens to it.
    """
    unit = a.scale.denominator
    room = limit * unit - (a.axis.extent - 1 if a.axis else 0) * a.scale.numerator
    if isinstance(room, int):
        return replace(a, low=min(a.low, Fraction(room, unit)))
    return a if dims.never_negative(room - math.ceil(a.low * unit)) else None


def reach_of(term: Term, known: Mapping[Term, Reach]) -> Reach:
    """The reach of an index, given that of each axis which follows the tile."""
    if not term.is_index:
        return None
    if term.kind == "affine":
        affine = terms.affine_of(term)
        parts = (_times(reach_of(atom, known), factor) for atom, factor in affine.factors.items())
        return reduce(_sum, parts, Envelope.between(affine.offset, affine.offset))
    found = known.get(term)
    if term.kind == "FloorDiv" and (n := term.divisor) and (a := reach_of(term.operands[0], known)):
        found = Envelope(a.axis, a.scale / n, (a.low - n + 1) / n, a.high / n)
    elif term.kind == "Select":
        found = union(*(_reach_of_side(term, holds, known) for holds in (True, False)))
    elif term.kind in ("Min", "Max"):
        moving, other = sorted(term.operands, key=lambda side: not side.axes)
        a, limit = reach_of(moving, known), terms.size_in(other)
        if a and limit is not None and term.kind == "Min":
            found = _at_most(a, limit)
        elif a and isinstance(limit, int):
            found = replace(a, high=max(a.high, Fraction(limit)))
    return found or (Envelope.between(*term.bounds) if term.bounds else None)


def _reach_of_side(choice: Term, holds: bool, known: Mapping[Term, Reach]) -> Reach:
    """The reach of one arm of a `Select`.

    In a mirrored border the index runs backwards, but never strays further than it overshoots the edge.
    """
    condition, side = choice.operands[0], choice.operands[1 if holds else 2]
    plain = reach_of(side, known)
    if (plain and plain.axis) or condition.kind not in ("LT", "LE", "GT", "GE"):
        return plain
    if not all(operand.is_index for operand in condition.operands):
        return plain
    margin = terms.surplus(condition.kind, *condition.operands)
    overshoot = margin if holds else margin * -1 - 1
    if overshoot.bounds and isinstance(most := overshoot.bounds[1], int):
        for sign in (2, -2):
            unmirrored = reach_of((terms.affine_of(side) - overshoot * sign).term, known)
            if unmirrored and unmirrored.axis:
                return _sum(unmirrored, Envelope.between(min(sign * most, 0), max(sign * most, 0)))
    return plain


def reach_of_loads(loads: Iterable[tuple[Term, Mapping[Term, Reach]]]) -> list[Reach]:
    """The reach on each axis of one array, given its loads and the reach of the stage that holds each."""
    each = ([reach_of(at, known) for at in load.operands] for load, known in loads)
    return [reduce(union, reaches) for reaches in zip(*each, strict=True)]
