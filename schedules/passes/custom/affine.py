"""Index formulas as affine functions of a stage's axes, for matching products and convolutions.

Unlike the polynomials of `dsl/symbolic/indices.py`, these have only small constant coefficients and no
quotients, and they need no extents.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilery.dsl.symbolic import formulas
from tilery.dsl.symbolic.dims import Size
from tilery.dsl.symbolic.formulas import Formula, parts_of, rewritten
from tilery.dsl.symbolic.indices import formula_of

_LARGEST_COEFFICIENT = 255
"""A larger one is taken for a hash function's, whose int32 arithmetic wraps around."""

LinearForm: TypeAlias = tuple[tuple[int, int], ...]
"""A sum of multiples of axes: each axis and its coefficient, sorted by axis."""


class Affine(NamedTuple):
    """A linear form, plus an offset that depends only on sizes."""

    form: LinearForm
    offset: Formula


def affine_of(formula: Formula) -> Affine | None:
    """The formula as an affine function of the axes, or None if it is not one."""
    match formula:
        case ("axis", axis):
            return Affine(((axis, 1),), formula_of(0))
        case ("size", _) | ("constant", "int64" | "int32", _):
            return Affine((), formula_of(int(formula[2])) if formula[0] == "constant" else formula)
        case ("cast", "int64" | "int32", x):
            return affine_of(x)
        case ("Add" | "Sub" | "Mul" as kind, x, y) if (a := affine_of(x)) and (b := affine_of(y)):
            if kind != "Mul":
                sign, factors = (1 if kind == "Add" else -1), dict(a.form)
                factors |= {axis: factors.get(axis, 0) + sign * n for axis, n in b.form}
                return Affine(
                    tuple(sorted(pair for pair in factors.items() if pair[1])), (kind, a.offset, b.offset)
                )
            a, b = (a, b) if a.form else (b, a)
            if not b.form and not any(part[0] == "size" for part in parts_of(b.offset)):
                factor = formulas.size_of(b.offset, ())
                if isinstance(factor, int) and 0 < abs(factor) <= _LARGEST_COEFFICIENT:
                    return Affine(tuple((axis, n * factor) for axis, n in a.form), (kind, a.offset, b.offset))
    return None


def forms_in(formula: Formula) -> set[LinearForm]:
    """The linear forms of the formula's maximal affine subformulas, each with its sign normalized."""
    found: set[LinearForm] = set()

    def note(part: Formula) -> Formula | None:
        if own := affine_of(part):
            found.update([_sign_normalized(own.form)[0]] if own.form else ())
        return own and part

    rewritten(formula, note)
    return found


def _sign_normalized(form: LinearForm) -> tuple[LinearForm, int]:
    """The form or its negation, whichever has a positive first coefficient, and the sign taken out."""
    sign = 1 if form[0][1] > 0 else -1
    return tuple((axis, n * sign) for axis, n in form), sign


def with_forms_as_axes(formula: Formula, forms: Sequence[LinearForm]) -> Formula:
    """The formula after a change of variables in which `forms[n]` becomes axis `n`."""

    def replace(part: Formula) -> Formula | None:
        if not (own := affine_of(part)) or not own.form:
            return None
        form, sign = _sign_normalized(own.form)
        index = ("Add" if sign > 0 else "Sub", own.offset, ("axis", forms.index(form)))
        return ("cast", "int32", index) if formulas.dtype_of(part, ()) == "int32" else index

    return rewritten(formula, replace)


def bounds_in(condition: Formula, sizes: Sequence[Size]) -> list[tuple[LinearForm, Size, bool]] | None:
    """A conjunction of affine inequalities as bounds on linear forms, or None if it is not one.

    `(form, limit, True)` says that `form >= limit`, and `(form, limit, False)` that `form < limit`.
    """
    if condition[0] == "And":
        a, b = (bounds_in(side, sizes) for side in condition[1:])
        return None if a is None or b is None else a + b
    difference = affine_of(("Sub", *condition[1:])) if condition[0] in ("LT", "LE", "GT", "GE") else None
    if not difference or not difference.form:
        return None
    (form, sign), kind = _sign_normalized(difference.form), condition[0]
    is_lower = (kind in ("GT", "GE")) == (sign > 0)
    is_strict = kind in ("GT", "LT")
    return [(form, formulas.size_of(difference.offset, sizes) * -sign + (is_strict == is_lower), is_lower)]
