"""Formulas as sums of multiples of their axes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilery.dsl.symbolic import formulas
from tilery.dsl.symbolic.dims import Size
from tilery.dsl.symbolic.formulas import Formula, parts_of, rewritten

Form: TypeAlias = tuple[tuple[int, int], ...]
"""Axes and their factors, sorted by axis."""


class Sum(NamedTuple):
    form: Form
    offset: Formula


def number(value: int) -> Formula:
    return "constant", "int64", str(value)


def at(formula: Formula, axes: Mapping[int, Formula] | Sequence[Formula]) -> Formula:
    """With other indices for some of its axes."""
    new = axes if isinstance(axes, Mapping) else dict(enumerate(axes))
    return rewritten(formula, lambda part: new.get(part[1]) if part[0] == "axis" else None)


def sum_in(formula: Formula) -> Sum | None:
    """None unless it is an index that is affine in the axes."""
    match formula:
        case ("axis", axis):
            return Sum(((axis, 1),), number(0))
        case ("size", _) | ("constant", "int64" | "int32", _):
            return Sum((), number(int(formula[2])) if formula[0] == "constant" else formula)
        case ("cast", "int64" | "int32", x):
            return sum_in(x)
        case ("Add" | "Sub" | "Mul" as kind, x, y) if (a := sum_in(x)) and (b := sum_in(y)):
            if kind != "Mul":
                sign, factors = (1 if kind == "Add" else -1), dict(a.form)
                factors |= {axis: factors.get(axis, 0) + sign * n for axis, n in b.form}
                return Sum(
                    tuple(sorted(pair for pair in factors.items() if pair[1])), (kind, a.offset, b.offset)
                )
            a, b = (a, b) if a.form else (b, a)
            if not b.form and not any(part[0] == "size" for part in parts_of(b.offset)):
                factor = formulas.size_of(b.offset, ())
                # A large factor is a hash's, whose int32 arithmetic wraps around.
                if isinstance(factor, int) and 0 < abs(factor) < 256:
                    return Sum(tuple((axis, n * factor) for axis, n in a.form), (kind, a.offset, b.offset))
    return None


def forms_in(formula: Formula) -> set[Form]:
    """The largest sums through which it depends on the axes. Each starts with a positive factor."""
    found: set[Form] = set()

    def note(part: Formula) -> Formula | None:
        if own := sum_in(part):
            found.update([upright(own.form)[0]] if own.form else ())
        return own and part

    rewritten(formula, note)
    return found


def upright(form: Form) -> tuple[Form, int]:
    sign = 1 if form[0][1] > 0 else -1
    return tuple((axis, n * sign) for axis, n in form), sign


def over(formula: Formula, forms: Sequence[Form]) -> Formula:
    """With an axis for each of its forms, in this order."""

    def replace(part: Formula) -> Formula | None:
        if not (own := sum_in(part)) or not own.form:
            return None
        form, sign = upright(own.form)
        index = ("Add" if sign > 0 else "Sub", own.offset, ("axis", forms.index(form)))
        return ("cast", "int32", index) if formulas.dtype_of(part, ()) == "int32" else index

    return rewritten(formula, replace)


def range_where(condition: Formula, sizes: Sequence[Size]) -> list[tuple[Form, Size, bool]] | None:
    """As limits that must all hold: a form, a size, and whether the form is at least that, or below it."""
    if condition[0] == "And":
        a, b = (range_where(side, sizes) for side in condition[1:])
        return None if a is None or b is None else a + b
    difference = sum_in(("Sub", *condition[1:])) if condition[0] in ("LT", "LE", "GT", "GE") else None
    if not difference or not difference.form:
        return None
    (form, sign), kind = upright(difference.form), condition[0]
    is_lower = (kind in ("GT", "GE")) == (sign > 0)
    is_strict = kind in ("GT", "LT")
    return [(form, formulas.size_of(difference.offset, sizes) * -sign + (is_strict == is_lower), is_lower)]
