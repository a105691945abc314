"""Loop partitioning: the range of an axis in which a term's clamps and paddings have no effect."""

from dataclasses import dataclass

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size
from tilery.schedules.cpu.pipeline import terms
from tilery.schedules.cpu.pipeline.stages import likely
from tilery.schedules.cpu.pipeline.terms import Affine, Term


@dataclass(frozen=True)
class Interior:
    """The range of an axis that has no border, and the simpler `term` that holds there.

    It holds for all values of the other axes.
    """

    start: Size
    stop: Size
    term: Term

    @property
    def length(self) -> int:
        return likely(self.stop - self.start)


def interior_of(term: Term, axis: Term) -> Interior:
    """The interior of `axis`. Each clamp, comparison or wrap-around that is dropped narrows it."""
    start: Size = 0
    stop = axis.extent

    def assume(*margins: Affine) -> bool:
        """Narrow the interior to where none of them is negative, unless that would lose half the axis."""
        nonlocal start, stop
        low, high = start, stop
        for margin in margins:
            if (where := _where_not_negative(margin, axis)) is None:
                return False
            low, high = dims.maximum(low, where[0]), dims.minimum(high, where[1])
        if 2 * likely(high - low) <= likely(axis.extent):
            return False
        start, stop = low, high
        return True

    def revise(part: Term) -> Term:
        if axis not in part.axes or len(part.operands) != 2 or not all(x.is_index for x in part.operands):
            return part
        a, b = part.operands
        difference = terms.affine_of(a) - terms.affine_of(b)
        if part.kind in ("EQ", "NE") and (assume(difference - 1) or assume(difference * -1 - 1)):
            return terms.truth(part.kind == "NE")
        if part.kind in ("Min", "Max", "LT", "LE", "GT", "GE"):
            margin, chooses = terms.surplus(part.kind, a, b), part.dtype != "bool"
            if (holds := assume(margin)) or assume(margin * -1 - int(not chooses)):
                return (a if holds else b) if chooses else terms.truth(holds)
        if part.kind == "FloorMod" and (period := part.divisor):  # a border that wraps around
            for rest in (terms.affine_of(a), difference):
                if assume(rest, rest * -1 + (period - 1)):
                    return rest.term
        return part

    simpler = terms.rewritten(term, {}, revise)
    return Interior(start, stop, simpler)


def _where_not_negative(margin: Affine, axis: Term) -> tuple[Size, Size] | None:
    """A range of `axis` in which `margin` is not negative whatever the other axes are, if one is known."""
    atoms = margin.atoms_along(axis)
    if len(atoms) != 1:
        return None
    (atom,), factor = atoms, margin.factors[atoms[0]]
    if (rest := (margin - Affine({atom: factor})).bounds) is None:
        return None
    limit = dims.ceil_div(-rest[0], factor) if factor > 0 else rest[0] // -factor
    if atom is axis:
        return (limit, axis.extent) if factor > 0 else (0, limit + 1)
    if atom.kind != "FloorDiv" or not (divisor := atom.divisor):
        return None
    beyond = terms.affine_of(atom.operands[0]) - limit * divisor
    return _where_not_negative(beyond if factor > 0 else beyond * -1 + (divisor - 1), axis)
