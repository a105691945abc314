"""The cost model: about how many cycles one vector of a term takes. It only has to rank the choices."""

from collections.abc import Iterable
from fractions import Fraction

from tilery.schedules.cpu.functions import FORMS
from tilery.schedules.cpu.pipeline import terms
from tilery.schedules.cpu.pipeline.stages import Stage, length_of
from tilery.schedules.cpu.pipeline.terms import Term

LOAD, STORE, OPERATION, DIVISION, POLYNOMIAL, LIBRARY_CALL = 1.0, 2.0, 0.4, 6.0, 10.0, 200.0
"""The cycles for one vector of each kind of operation."""
LONGEST_PITCH = 4
"""The largest stride at which loading whole vectors and shuffling them beats loading each element."""
_INSTRUCTIONS = {"fabs", "floor", "ceil", "trunc", "round", "isnan", "reinterpret"}


def pitch_of(load: Term, axis: Term) -> int | Fraction | None:
    """A load's stride in memory along an axis, or None if that is irregular or above `LONGEST_PITCH`.

    It is a fraction if neighbouring positions read the same element.
    """
    moving = [number for number, at in enumerate(load.operands) if axis in at.axes]
    if not moving:
        return 0
    at, stride = terms.affine_of(load.operands[moving[0]]), load.detail.stride(moving[0])
    atoms = at.atoms_along(axis)
    if len(moving) > 1 or len(atoms) > 1 or stride is None:
        return None
    (atom,), pitch = atoms, int(at.factors[atoms[0]] * stride)
    if atom is axis:
        return pitch if abs(pitch) <= LONGEST_PITCH else None
    if atom.kind == "FloorDiv" and pitch == 1 and (divisor := atom.divisor) in (2, 4):
        dividend = terms.affine_of(atom.operands[0])
        if dividend.atoms_along(axis) == [axis] and dividend.factors[axis] == 1:
            return Fraction(1, divisor)
    return None


def of_part(part: Term, axis: Term | None = None, lanes: int = 1) -> float:
    """The cost of one node without its operands, in vectors along `axis`.

    With no axis, loads count as contiguous.
    """
    if part.kind == "load":
        pitch = pitch_of(part, axis) if axis else 1
        return LOAD * (lanes if pitch is None else 2 if 0 < pitch < 1 else max(abs(int(pitch)), 0.5))
    if part.kind == "call":
        name = part.detail.rpartition(".")[2]
        slow = DIVISION if name == "sqrt" else POLYNOMIAL if name in FORMS else LIBRARY_CALL
        return OPERATION if name in _INSTRUCTIONS else slow
    is_padding = part.kind == "Select" and not part.operands[0].is_data
    if not part.operands or is_padding or not (part.is_data or part.dtype == "float32"):
        return 0
    return DIVISION if part.kind.endswith(("Div", "Mod")) else OPERATION


def library_call_in(term: Term) -> str | None:
    """The name of a function in `term` that has no vector form, if there is one."""
    calls = (part for part in terms.parts_of(term) if part.kind == "call" and of_part(part) == LIBRARY_CALL)
    return next((str(call.detail).rpartition(".")[2] for call in calls), None)


def of_parts(parts: Iterable[Term], axis: Term | None = None, lanes: int = 1) -> float:
    return sum(of_part(part, axis, lanes) for part in parts)


def by_shared_loop(folds: Iterable[Term]) -> list[list[Term]]:
    """The folds, grouped so that those with the same loops are together."""
    nests: dict[object, list[Term]] = {}
    for fold in folds:
        nests.setdefault((fold.detail.steps, fold.operands[1:]), []).append(fold)
    return list(nests.values())


def inside(folds: Iterable[Term]) -> list[Term]:
    """All parts of the terms that these folds reduce."""
    return terms.parts_of(*(fold.operands[0] for fold in folds))


def of_stage(stage: Stage, term: Term) -> float:
    """The cost of all the elements of a stage, if `term` were its value."""
    outer = terms.outside_folds(term)
    nests = by_shared_loop(part for part in outer if part.kind == "fold")
    inner = sum(length_of(folds[0]) * (of_parts(inside(folds)) + OPERATION * len(folds)) for folds in nests)
    return stage.volume * (of_parts(outer) + inner + STORE)
