"""A hash-consed expression tree for analysis. Equal terms are one object, and indices are affine sums."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size
from tilery.schedules.common.expressions import LARGEST_INDEX

Bounds: TypeAlias = tuple[Size, Size]
"""The least and the greatest value."""

COMPARISONS = ("LT", "LE", "GT", "GE", "EQ", "NE")
_BINARY = ("Add", "Sub", "Mul", "Min", "Max", "Div", "Mod", "FloorDiv", "FloorMod", *COMPARISONS)


@dataclass(frozen=True, eq=False)
class Term:
    """One node of an expression. Make it with the functions of this module, which share equal ones.

    Attributes:
        kind: The name of TIR's class, or "axis", "affine", "constant", "call", "load", "fold" or "given".
        detail: An axis's extent, an affine sum's factors and offset, a constant's text, a function's name,
            what a load reads, or a fold's `Folding`.
    """

    kind: str
    dtype: str
    operands: tuple["Term", ...] = ()
    detail: Any = None
    number: int = field(default_factory=itertools.count().__next__)
    axes: frozenset["Term"] = field(init=False, repr=False)
    """The loop variables that it depends on."""
    is_data: bool = field(init=False)
    """Whether it depends on the values of arrays, and not just on axes and sizes."""

    def __post_init__(self) -> None:
        axes = frozenset([self] if self.kind == "axis" else ()).union(*(term.axes for term in self.operands))
        is_own_data = self.kind in ("load", "fold", "given") or (self.kind, self.dtype) == (
            "constant",
            "int64",
        )
        vars(self).update(
            axes=axes - {*self.detail.steps} if self.kind == "fold" else axes,
            is_data=is_own_data or any(term.is_data for term in self.operands),
        )

    @property
    def is_index(self) -> bool:
        return self.dtype == "int64" and not self.is_data

    @property
    def extent(self) -> Size:
        """The extent of an axis."""
        extent: Size = self.detail
        return extent

    @cached_property
    def bounds(self) -> Bounds | None:
        """The least and the greatest value of an index, if they are known."""
        if self.kind == "axis":
            return 0, self.extent - 1
        if self.kind == "affine":
            return affine_of(self).bounds
        if self.kind not in _BINARY or not self.is_index:
            return None
        (a, b), divisor = (term.bounds for term in self.operands), self.divisor
        if self.kind == "FloorMod" and divisor:
            return 0, divisor - 1
        if self.kind == "FloorDiv" and divisor and a:
            return a[0] // divisor, a[1] // divisor
        if self.kind in ("Min", "Max") and a and b:
            choose = dims.minimum if self.kind == "Min" else dims.maximum
            return choose(a[0], b[0]), choose(a[1], b[1])
        return None

    @property
    def divisor(self) -> int | None:
        """The divisor, if this is the floor quotient or remainder of an index by a positive constant."""
        if self.kind not in ("FloorDiv", "FloorMod") or not self.is_index:
            return None
        value = size_in(self.operands[1])
        return value if isinstance(value, int) and value > 0 else None


class Folding(NamedTuple):
    """How a fold reduces its first operand. Its other operands are how far each of `steps` runs."""

    combiner: Term
    """The new total, as a term over `given("total")` and `given("new")`."""
    start: Term
    steps: tuple[Term, ...]


_shared = weakref.WeakValueDictionary[Any, Term]()


def _node(kind: str, dtype: str, operands: tuple[Term, ...] = (), detail: Any = None) -> Term:
    key = kind, dtype, tuple(term.number for term in operands), detail
    return _shared.get(key) or _shared.setdefault(key, Term(kind, dtype, operands, detail))


def axis(extent: Size) -> Term:
    """A new loop variable."""
    return Term("axis", "int64", detail=extent)


def given(name: str | int, dtype: str) -> Term:
    """A placeholder for a value that whoever evaluates the term supplies."""
    return _node("given", dtype, detail=name)


def constant(value: float, dtype: str) -> Term:
    if dtype in ("int64", "int32") and abs(value) < LARGEST_INDEX:
        return make("Cast", dtype, index(int(value)))
    return _node("constant", dtype, detail=repr(value if dtype.startswith("float") else int(value)))


def truth(value: bool) -> Term:
    return constant(value, "bool")


@dataclass(frozen=True)
class Affine:
    """An offset plus multiples of *atoms*: axes, or other indices that are not themselves sums."""

    factors: Mapping[Term, int]
    offset: Size = 0

    def __add__(self, other: "Affine | Size") -> "Affine":
        if not isinstance(other, Affine):
            return Affine(self.factors, self.offset + other)
        both = {**self.factors, **{atom: self.factors.get(atom, 0) + n for atom, n in other.factors.items()}}
        return Affine({atom: n for atom, n in both.items() if n}, self.offset + other.offset)

    def __mul__(self, factor: int) -> "Affine":
        return Affine({atom: n * factor for atom, n in self.factors.items() if factor}, self.offset * factor)

    def __sub__(self, other: "Affine | Size") -> "Affine":
        return self + other * -1

    @property
    def term(self) -> Term:
        atoms = tuple(sorted(self.factors, key=lambda atom: atom.number))
        factors = tuple(self.factors[atom] for atom in atoms)
        return (
            atoms[0]
            if (factors, self.offset) == ((1,), 0)
            else _node("affine", "int64", atoms, (factors, self.offset))
        )

    @property
    def bounds(self) -> Bounds | None:
        low = high = self.offset
        for atom, factor in self.factors.items():
            if atom.bounds is None:
                return None
            low, high = low + factor * atom.bounds[factor < 0], high + factor * atom.bounds[factor > 0]
        return low, high

    @property
    def is_never_negative(self) -> bool:
        bounds = self.bounds
        return bounds is not None and dims.never_negative(bounds[0])

    def atoms_along(self, along: Term) -> list[Term]:
        """The atoms that depend on an axis."""
        return [atom for atom in self.factors if along in atom.axes]


def affine_of(term: Term) -> Affine:
    if term.kind != "affine":
        return Affine({term: 1})
    return Affine(dict(zip(term.operands, term.detail[0], strict=True)), term.detail[1])


def index(size: Size) -> Term:
    """A size as a term."""
    return Affine({}, size).term


def size_in(term: Term) -> Size | None:
    """The inverse of `index`: the term's value if it depends on no axis, and otherwise None."""
    return affine_of(term).offset if term.kind == "affine" and not term.operands else None


def surplus(kind: str, a: Term, b: Term) -> Affine:
    """A sum that is at least 0 exactly if the comparison `kind` holds, or if Min or Max gives `a`."""
    difference = affine_of(a) - affine_of(b)
    return (difference if kind in ("GE", "GT", "Max") else difference * -1) - int(kind in ("GT", "LT"))


def make(kind: str, dtype: str, *operands: Term, detail: Any = None) -> Term:
    """The term, with its arithmetic on indices and on truth values simplified. Floats are left alone."""
    if kind == "affine":
        return _sum_of(operands, *detail)
    simpler = None
    if kind == "Cast":
        (x,) = operands
        simpler = x if x.dtype == dtype else _widened(x) if dtype == "int64" else None
    elif kind in _BINARY and all(term.is_index for term in operands):
        simpler = _on_indices(kind, *operands)
    elif kind in _BINARY and all(wide := list(map(_widened, operands))):
        result = make(kind, dtype if kind in COMPARISONS else "int64", *filter(None, wide))
        simpler = make("Cast", dtype, result)
    elif kind in ("Select", "And", "Or", "Not"):
        simpler = _on_truth(kind, operands)
    return simpler or _node(kind, dtype, operands, detail)


def _sum_of(atoms: Iterable[Term], factors: Iterable[int], offset: Size) -> Term:
    """An affine sum rebuilt over new atoms. One may now come from data, and that stays out of affine sums."""
    total = index(offset)
    for atom, factor in zip(atoms, factors, strict=True):
        total = make(
            "Add", "int64", total, atom if factor == 1 else make("Mul", "int64", atom, index(factor))
        )
    return total


def _widened(term: Term) -> Term | None:
    """The int64 index that `term` casts to int32, if it certainly fits. TE's reduce axes are often int32."""
    if (term.kind, term.dtype) != ("Cast", "int32") or not (inner := term.operands[0]).is_index:
        return None
    limits = dims.fixed(inner.bounds) if inner.bounds else None
    return inner if limits and max(map(abs, limits)) < LARGEST_INDEX else None


def _on_indices(kind: str, a: Term, b: Term) -> Term | None:
    """The simplified form of a binary operation on indices, or None if there is none."""
    left, right, first, second = affine_of(a), affine_of(b), size_in(a), size_in(b)
    if kind in ("Add", "Sub"):
        return (left + right if kind == "Add" else left - right).term
    if kind == "Mul":
        other, factor = (left, second) if isinstance(second, int) else (right, first)
        if isinstance(factor, int):
            product = other * factor
            largest = max(map(abs, [*product.factors.values(), dims.typical(product.offset)]))
            return product.term if largest < LARGEST_INDEX else None
        return None if first is None or second is None else index(first * second)
    if kind in ("EQ", "NE"):
        differs = (left - right - 1).is_never_negative or (right - left - 1).is_never_negative
        return truth(differs == (kind == "NE")) if differs or a is b else None
    if kind in ("Div", "Mod"):
        is_floor = left.is_never_negative and isinstance(second, int) and second > 0
        return make(f"Floor{kind}", "int64", a, b) if is_floor else None
    if kind in ("FloorDiv", "FloorMod"):
        return _divided(kind, left, second) if isinstance(second, int) and second > 0 else None
    margin, chooses = surplus(kind, a, b), kind in ("Min", "Max")
    if (holds := margin.is_never_negative) or (margin * -1 - int(not chooses)).is_never_negative:
        return (a if holds else b) if chooses else truth(holds)
    if chooses and first is not None and second is not None:
        return index((dims.minimum if kind == "Min" else dims.maximum)(first, second))
    return None


def _divided(kind: str, dividend: Affine, divisor: int) -> Term | None:
    """A simplified quotient or remainder, or None.

    Multiples of the divisor are taken out of the dividend, and so is a rest whose quotient is constant.
    """
    whole = Affine({atom: n // divisor for atom, n in dividend.factors.items() if n % divisor == 0})
    rest = dividend - whole * divisor
    if rest.bounds and (quotient := rest.bounds[0] // divisor) == rest.bounds[1] // divisor:
        return (whole + quotient if kind == "FloorDiv" else rest - quotient * divisor).term
    if not whole.factors:
        return None
    part = make(kind, "int64", rest.term, index(divisor))
    return (whole + affine_of(part)).term if kind == "FloorDiv" else part


def _on_truth(kind: str, operands: tuple[Term, ...]) -> Term | None:
    """The simplified form of a logical operation with a constant operand, or None."""
    if kind in ("And", "Or"):
        for known, other in (operands, operands[::-1]):
            if known.kind == "constant":
                return other if (known.detail == "1") == (kind == "And") else known
        return None
    if operands[0].kind != "constant":
        return None
    holds = operands[0].detail == "1"
    return truth(not holds) if kind == "Not" else operands[1 if holds else 2]


def clamped(term: Term, extent: Size) -> Term:
    return make("Max", "int64", make("Min", "int64", term, index(extent - 1)), index(0))


def parts_of(*terms: Term, enters: Callable[[Term], bool] = lambda _: True) -> list[Term]:
    """The terms and all that is nested in them, each once and after its operands."""
    parts: dict[Term, None] = {}
    waiting = [(term, False) for term in reversed(terms)]
    while waiting:
        term, is_ready = waiting.pop()
        if is_ready or not enters(term):
            parts[term] = None
        elif term not in parts:
            waiting += [(term, True), *((operand, False) for operand in reversed(term.operands))]
    return list(parts)


def outside_folds(term: Term) -> list[Term]:
    """The parts of a term, including its folds but not what is inside them."""
    return parts_of(term, enters=lambda part: part.kind != "fold")


def rewritten(
    term: Term, replacements: Mapping[Term, Term], revise: Callable[[Term], Term] = lambda part: part
) -> Term:
    """`term` with some parts replaced, and with each other part revised after its operands."""
    new = dict(replacements)
    for part in parts_of(term, enters=lambda part: part not in replacements):
        if part not in new:
            operands = tuple(new[operand] for operand in part.operands)
            same = operands == part.operands
            new[part] = revise(part if same else make(part.kind, part.dtype, *operands, detail=part.detail))
    return new[term]


def combined(folding: Folding, total: Term, new: Term) -> Term:
    """One step of a fold: its combiner applied to `total` and `new`."""
    return rewritten(folding.combiner, {given("total", new.dtype): total, given("new", new.dtype): new})
