"""Algebra on the index formulas of a stage, by way of polynomials in its axes and sizes.

A leaf such as ("axis", 2) becomes a symbol of `dims`, so that sums cancel and quotients simplify. A
*variable* is any such symbol but a size.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Atom, Dim, Quotient, Shape, Size, Symbol
from tilery.dsl.symbolic.formulas import COMPARISONS, DIVISIONS, Formula, dtype_of, rewritten

Extents: TypeAlias = Mapping[Dim, Size]
"""The extent of each variable, which runs from 0 up to that."""

TRUE: Formula = ("constant", "bool", "1")
FALSE: Formula = ("constant", "bool", "0")
_LARGE_SIZE = 2**15
"""What an open size is taken for, in judging whether a product may overflow."""


def symbol(kind: str, number: int) -> Dim:
    """The symbol for the leaf `(kind, number)`."""
    return Dim.of(Symbol(f"{kind} {number}"))


def extents_of(shape: Shape) -> dict[Dim, Size]:
    """The extents of the axes of a loop nest of that shape."""
    return {symbol("axis", axis): extent for axis, extent in enumerate(shape)}


def axes(count: int) -> tuple[Formula, ...]:
    """The leaves for the first `count` axes."""
    return tuple(("axis", axis) for axis in range(count))


def variables(size: Size) -> set[Dim]:
    """The variables that occur in a polynomial."""
    found: set[Dim] = set()
    for atom in (atom for product, _ in (size.terms if isinstance(size, Dim) else ()) for atom in product):
        if not isinstance(atom, Symbol):
            found |= variables(atom.a) | variables(atom.b)
        elif not atom.name.startswith("size"):
            found.add(Dim.of(atom))
    return found


def replaced(size: Size, values: Mapping[Dim, Size]) -> Size:
    """The polynomial with these values substituted for symbols."""
    return dims.substitute(size, lambda atom: values.get(Dim.of(atom)))


def typical(size: Size, stand_in: int = dims.TYPICAL_SIZE) -> int:
    """Its value if every open size is `stand_in`."""
    return dims.typical(dims.substitute(size, lambda _: stand_in))


def coefficient(size: Size, variable: Dim) -> Size:
    """The factor of `variable`, or 0 unless `size` is linear in it."""
    factor = replaced(size, {variable: 1}) - replaced(size, {variable: 0})
    return 0 if variables(factor) or variable in variables(size - factor * variable) else factor


def formula_of(size: Size) -> Formula:
    """The inverse of `polynomial`, in int64."""
    if isinstance(size, int):
        return ("constant", "int64", str(size))
    total: Formula = ()
    for product, factor in sorted(size.terms, key=lambda term: term[1] < 0):
        factors = [*map(_atom, product), *([formula_of(abs(factor))] * (abs(factor) != 1 or not product))]
        term = functools.reduce(lambda a, b: ("Mul", a, b), factors)
        if factor < 0:
            total = ("Sub", total or formula_of(0), term)
        else:
            total = ("Add", total, term) if total else term
    return total


def _atom(atom: Atom) -> Formula:
    if isinstance(atom, Symbol):
        kind, number = atom.name.split()
        return (kind, int(number))
    return ("FloorDiv" if isinstance(atom, Quotient) else "Max", formula_of(atom.a), formula_of(atom.b))


def polynomial(
    formula: Formula, extents: Extents, divide: Callable[[Size, Size], Size] = operator.floordiv
) -> Size | None:
    """An integer formula as a quasi-affine polynomial in the axes, whose coefficients may be open sizes.

    It is None if the formula reads data, branches on an axis, multiplies two axes or may overflow.

    Args:
        divide: Gives the floor of a quotient.
    """
    match formula:
        case ("constant", "int64" | "int32", text):
            return int(text)
        case ("axis" | "size" as kind, number):
            return symbol(kind, number)
        case ("cast", "int64" | "int32", x):
            return polynomial(x, extents, divide)
        case ("Add" | "Sub" | "Mul" | "Min" | "Max" | "Div" | "Mod" | "FloorDiv" | "FloorMod" as kind, x, y):
            if (a := polynomial(x, extents, divide)) is None or (b := polynomial(y, extents, divide)) is None:
                return None
            if kind in ("Add", "Sub"):
                return a + b if kind == "Add" else a - b
            if kind == "Mul":
                return None if variables(a) and variables(b) else _unless_overflowing(a * b, formula, extents)
            if variables(b) or (kind not in DIVISIONS and variables(a)):
                return None
            if kind not in DIVISIONS:
                return dims.minimum(a, b) if kind == "Min" else dims.maximum(a, b)
            rounds_down = kind.startswith("Floor") or dims.never_negative(interval(a, extents)[0])
            if b == 0 or not dims.never_negative(b) or not rounds_down:
                return None
            whole = divide(a, b)
            return whole if kind.endswith("Div") else a - whole * b
    return None


def _unless_overflowing(product: Size, formula: Formula, extents: Extents) -> Size | None:
    limit = 2**31 if dtype_of(formula, ()) == "int32" else 2**63
    return (
        product if all(abs(typical(end, _LARGE_SIZE)) < limit for end in interval(product, extents)) else None
    )


def interval(size: Size, extents: Extents) -> tuple[Size, Size]:
    """The least and the greatest value of a polynomial that `polynomial` gave."""
    if isinstance(size, int):
        return size, size
    low: Size = 0
    high: Size = 0
    for product, number in size.terms:
        factor = number * dims.volume(tuple(Dim.of(a) for a in product if not variables(Dim.of(a))))
        ends: Sequence[Size] = (1, 1)
        for atom in (atom for atom in product if variables(Dim.of(atom))):
            if isinstance(atom, Symbol):
                ends = (0, extents[Dim.of(atom)] - 1)
            else:
                ends = [end // atom.b for end in interval(atom.a, extents)]
        a, b = (end * factor for end in ends)
        if dims.never_negative(factor) or dims.never_negative(-factor):
            a, b = (a, b) if dims.never_negative(factor) else (b, a)
        else:
            a, b = dims.minimum(a, b), dims.maximum(a, b)
        low, high = low + a, high + b
    return low, high


def _decided(kind: str, difference: Size, extents: Extents) -> Formula | None:
    """TRUE or FALSE if comparing `difference` with zero by `kind` gives that everywhere, and else None."""
    low, high = interval(difference, extents)
    signs = {-1, 0, 1}
    for sign, margin in ((-1, low), (1, -high)):
        signs -= {sign} if dims.never_negative(margin) else set()
        signs -= {0} if dims.never_negative(margin - 1) else set()
    answers = {getattr(operator, kind.lower())(sign, 0) for sign in signs}
    return None if len(answers) > 1 else TRUE if True in answers else FALSE


def simplified(formula: Formula, extents: Extents) -> Formula:
    """The formula with its indices in normal form, and without the conditions that the extents decide."""

    def normal(part: Formula) -> Formula | None:
        if (found := polynomial(part, extents)) is not None:
            dtype = dtype_of(part, ())
            return formula_of(found) if dtype == "int64" else ("cast", dtype, formula_of(found))
        kind = part[0]
        if kind in COMPARISONS:
            a, b = (polynomial(side, extents) for side in part[1:])
            if a is not None and b is not None:
                return _decided(kind, a - b, extents) or (kind, formula_of(a), formula_of(b))
        if kind not in ("select", "Not", "And", "Or"):
            return None
        first, *rest = (simplified(operand, extents) for operand in part[1:])
        if kind in ("And", "Or"):
            first, rest = (rest[0], [first]) if rest[0] in (TRUE, FALSE) else (first, rest)
            if first in (TRUE, FALSE):
                return rest[0] if (first == TRUE) == (kind == "And") else first
        elif first in (TRUE, FALSE):
            true, false = rest or (FALSE, TRUE)
            return true if first == TRUE else false
        return (kind, first, *rest)

    return rewritten(formula, normal)


def all_of(conditions: Sequence[Formula]) -> Formula:
    return functools.reduce(lambda a, b: ("And", a, b), conditions) if conditions else TRUE
