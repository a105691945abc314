"""Moving a part of a fold's term into a stage of its own, which is laid out for the fold's vectors.

This one step packs the transposed operand of a product, pads the input of a window, and tabulates weights
that depend only on the tap.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilery.dsl.symbolic.dims import Size
from tilery.schedules.cpu.pipeline import costs, terms
from tilery.schedules.cpu.pipeline.stages import Stage, length_of, likely
from tilery.schedules.cpu.pipeline.terms import Affine, Term

LEAST_REUSE = 3.5
"""How often each value must be read to repay storing it."""
MUCH_REUSE, MANY_ROWS = 32, 32
"""An operand is packed just to avoid cache conflicts if it is read so often, from so many distant rows."""
CONFLICTING_STRIDE = 128
"""A stride in elements. Rows that lie a multiple of it apart can use only an eighth of L1."""


@dataclass(frozen=True)
class IndexSum:
    """A sum of indices through which a part depends on the loops, such as a position plus a tap.

    Each becomes one axis of the packed stage, which has `extent` values from `low` on.
    """

    sum: Term
    low: Size
    extent: Size


@dataclass(frozen=True)
class Packable:
    """A part of a term that can be a stage of its own, and how often each of its values is read.

    The index sum that holds the vector axis comes last.
    """

    part: Term
    index_sums: tuple[IndexSum, ...]
    reuse: float


def _is_plain_sum(term: Term) -> bool:
    """Whether it is made of axes and of their quotients and remainders, with no clamp."""
    if not term.is_index or not term.axes:
        return False
    atoms = terms.affine_of(term).factors
    return all(atom.kind == "axis" or (atom.divisor and _is_plain_sum(atom.operands[0])) for atom in atoms)


def _split(term: Term) -> tuple[Term, int, Size]:
    """A sum as `(base, sign, offset)`. Sums that differ only in sign and offset get the same base."""
    affine = terms.affine_of(term)
    sign = 1 if next(iter(affine.factors.values())) > 0 else -1
    return (Affine(affine.factors) * sign).term, sign, affine.offset


def _sums_in(part: Term) -> list[Term]:
    return list(filter(_is_plain_sum, terms.parts_of(part, enters=lambda term: not _is_plain_sum(term))))


def _packable(part: Term, vector: Term | None, reads: int) -> Packable | None:
    index_sums = []
    for own in dict.fromkeys(_split(term)[0] for term in _sums_in(part)):
        if own.bounds is None:
            return None
        index_sums.append(IndexSum(own, own.bounds[0], own.bounds[1] - own.bounds[0] + 1))
    reuse = reads / math.prod(likely(index_sum.extent) for index_sum in index_sums)
    if reuse < LEAST_REUSE or sum(vector in index_sum.sum.axes for index_sum in index_sums) > 1:
        return None
    return Packable(
        part, tuple(sorted(index_sums, key=lambda index_sum: vector in index_sum.sum.axes)), reuse
    )


def packables(stage: Stage, vector: Term | None, lanes: int) -> list[Packable]:
    """The largest parts of a stage's folds that are worth storing."""
    found: dict[Term, Packable] = {}
    for fold in stage.folds:

        def enters(part: Term, fold: Term = fold) -> bool:
            reads, steps = stage.volume * length_of(fold), fold.detail.steps
            if part.dtype != "float32" or not part.operands or not part.axes:
                return part.is_data
            if not (packable := _packable(part, vector, reads)):
                return True
            parts = terms.parts_of(part)
            has_border = any(p.kind in ("Min", "Max", "Select") and vector in p.axes for p in parts)
            is_costly = costs.of_parts(parts, vector, lanes) > _cost_once_packed(packable, vector, lanes)
            if (
                has_border
                or is_costly
                or (packable.reuse >= MUCH_REUSE and _strides_far(part, vector, steps))
            ):
                found[part] = packable
            return False

        terms.parts_of(fold.operands[0], enters=enters)
    return list(found.values())


def _strides_far(part: Term, vector: Term | None, steps: Sequence[Term]) -> bool:
    """Whether it loads vectors from many distant rows, which would fall into the same sets of the cache."""
    if part.kind != "load" or vector not in part.axes or part.detail.storage is None:
        return False
    long = {step for step in steps if likely(step.extent) >= MANY_ROWS}
    strides = (part.detail.stride(number) for number, at in enumerate(part.operands) if at.axes & long)
    return any(stride is None or stride % CONFLICTING_STRIDE == 0 for stride in strides)


def _stand_in(packable: Packable) -> tuple[Stage, Term]:
    """An empty stage for the part, and the load of it that replaces the part."""
    axes = tuple(terms.axis(index_sum.extent) for index_sum in packable.index_sums)
    stage = Stage(axes, packable.part.dtype, order=axes)
    return stage, stage.at(
        [(terms.affine_of(index_sum.sum) - index_sum.low).term for index_sum in packable.index_sums]
    )


def _cost_once_packed(packable: Packable, vector: Term | None, lanes: int) -> float:
    return costs.of_part(_stand_in(packable)[1], vector, lanes)


def packed(stage: Stage, vector: Term | None, lanes: int) -> tuple[list[Stage], Term]:
    """The packed stages for vectors along `vector`, and the stage's value in terms of them.

    The stage itself is left as it is.
    """
    new, loads = [], {}
    for packable in packables(stage, vector, lanes):
        own, loads[packable.part] = _stand_in(packable)
        places = {
            f.sum: Affine({axis: 1}, f.low) for f, axis in zip(packable.index_sums, own.axes, strict=True)
        }
        sums = {term: _split(term) for term in _sums_in(packable.part)}
        moved = {
            term: (places[index_sum] * sign + offset).term for term, (index_sum, sign, offset) in sums.items()
        }
        own.value = terms.rewritten(packable.part, moved, _within_bounds)
        extents = (axis.extent for axis in sorted(packable.part.axes, key=lambda axis: axis.number))
        own.needs = tuple(dict.fromkeys(size for size in extents if not isinstance(size, int)))
        new.append(own)

    def revise(part: Term) -> Term:
        if part.kind != "fold":
            return part
        inner = terms.rewritten(part.operands[0], loads)
        return terms.make("fold", part.dtype, inner, *part.operands[1:], detail=part.detail)

    return new, terms.rewritten(stage.term, {}, revise) if new else stage.term


def _within_bounds(part: Term) -> Term:
    """A load with its indices clamped.

    The packed stage is a box, and may have corners that the fold never reads.
    """
    if part.kind != "load":
        return part
    source: Stage = part.detail
    return source.at(list(map(terms.clamped, part.operands, source.shape)))
