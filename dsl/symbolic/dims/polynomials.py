"""Sizes as integer polynomials, whose atoms are symbols, quotients, maxima and float32 results."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias, overload

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.limits import MAX_SIZE_DEPTH, MAX_SIZE_LETTERS, MAX_SIZE_TERMS
from tilery.dsl.stored import Stored
from tilery.dsl.symbolic import float_sizes

TOO_INVOLVED = "an open size is too involved to follow; declare the input's sizes, or do without RESIZE_FIX"
_LONG_LETTERS, _LONG_DEPTH = MAX_SIZE_LETTERS // 25, MAX_SIZE_DEPTH // 3
"""From here on a formula is abridged, which leaves the next shape rule room below the limits."""


@dataclass(frozen=True)
class Symbol(Stored, stored_as="size.Symbol"):
    """A variable for one axis of one input. `declared` is its size unless `compile` overrides it."""

    name: str
    declared: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Counted(Symbol, stored_as="size.Counted"):
    """A data-dependent size, such as the length of NonZero's result, which a run writes to memory.

    It lies between 0 and `most`, a bound that is known once the inputs' sizes are.
    """

    most: "Size | None" = None


@dataclass(frozen=True)
class Quotient(Stored, stored_as="size.Quotient"):
    """`a // b`."""

    a: "Size"
    b: "Size"

    def __str__(self) -> str:
        return f"({self.a})//({self.b})" if isinstance(self.b, Dim) else f"(({self.a})//{self.b})"


@dataclass(frozen=True)
class Maximum(Stored, stored_as="size.Maximum"):
    """`max(a, b)`."""

    a: "Size"
    b: "Size"

    def __str__(self) -> str:
        return f"max({self.a}, {self.b})"


@dataclass(frozen=True)
class Rounded(Stored, stored_as="size.Rounded"):
    """A float32 product, quotient or square root of fixed-point sizes; see `float_sizes.rounded`."""

    a: "Size"
    b: "Size"
    divides: bool | None

    def __str__(self) -> str:
        if self.divides is None:
            return f"sqrt({self.a})"
        return f"float32(({self.a}){'/' if self.divides else '*'}({self.b}))"


Atom: TypeAlias = Symbol | Counted | Quotient | Maximum | Rounded
Product: TypeAlias = tuple[Atom, ...]
"""A monomial: the product of these atoms. The empty one is 1."""


@dataclass(frozen=True, repr=False)
class Dim(Stored, stored_as="size.Dim"):
    """An open size: a polynomial in atoms. Arithmetic gives a plain int whenever the symbols cancel.

    Attributes:
        terms: Each monomial and its coefficient, in a canonical order with the highest degree first.
    """

    terms: tuple[tuple[Product, int], ...]

    def __post_init__(self) -> None:
        if len(self._text) > MAX_SIZE_LETTERS or self._depth > MAX_SIZE_DEPTH:
            raise UnsupportedError(TOO_INVOLVED)

    @staticmethod
    def of(atom: Atom) -> "Dim":
        return Dim((((atom,), 1),))

    def __add__(self, other: "Size") -> "Size":
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        if len(self.terms) * len(_terms(other)) > MAX_SIZE_TERMS:
            raise UnsupportedError(TOO_INVOLVED)
        return _collect([(p + q, a * b) for p, a in self.terms for q, b in _terms(other)])

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        if isinstance(other, Dim):
            exact = _exact_quotient(self, other)
            return Dim.of(Quotient(self, other)) if exact is None else exact
        whole = _collect([(p, a // other) for p, a in self.terms if not p or a % other == 0])
        rest = self - whole * other
        return whole + (rest // other if isinstance(rest, int) else Dim.of(Quotient(rest, other)))

    def __rfloordiv__(self, other: int) -> "Size":
        return Dim.of(Quotient(other, self))

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Size":
        return other - other // self * self

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _depth(self) -> int:
        parts = (part for p, _ in self.terms for a in p if not isinstance(a, Symbol) for part in (a.a, a.b))
        return 1 + max((part._depth for part in parts if isinstance(part, Dim)), default=0)

    @cached_property
    def counts(self) -> tuple[Counted, ...]:
        """The data-dependent symbols that occur in it."""
        atoms = [atom for product, _ in self.terms for atom in product]
        inner = counted_in(part for a in atoms if not isinstance(a, Symbol) for part in (a.a, a.b))
        return tuple(dict.fromkeys([*(atom for atom in atoms if isinstance(atom, Counted)), *inner]))

    @cached_property
    def _text(self) -> str:
        terms = ["*".join(map(str, p if a == 1 and p else (a, *p))) for p, a in self.terms]
        return " + ".join(terms).replace("+ -", "- ")


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> tuple[tuple[Product, int], ...]:
    return size.terms if isinstance(size, Dim) else (((), int(size)),)


def _collect(terms: list[tuple[Product, int]]) -> Size:
    """The sum of the terms in canonical form, with like terms merged."""
    sums: Counter[Product] = Counter()
    for product, factor in terms:
        sums[tuple(sorted(product, key=str))] += factor
    kept = sorted(((p, a) for p, a in sums.items() if a), key=lambda t: (-len(t[0]), [*map(str, t[0])]))
    return Dim(tuple(kept)) if kept and kept[0][0] else sums[()]


def _exact_quotient(a: Dim, b: Dim) -> Size | None:
    """`a / b` by polynomial long division, or None if there is a remainder. It resolves a reshape's -1."""
    (lead, lead_factor), quotient, rest = b.terms[0], _collect([]), a + 0
    while rest != 0:
        product, factor = _terms(rest)[0]
        if factor % lead_factor or Counter(lead) - Counter(product):
            return None
        term = _collect([(tuple((Counter(product) - Counter(lead)).elements()), factor // lead_factor)])
        quotient, rest = quotient + term, rest - term * b
    return quotient


def is_long(size: Size, letters: int = _LONG_LETTERS) -> bool:
    """Whether the formula has at least `letters` characters, or is nested deeply enough to near the limit."""
    return isinstance(size, Dim) and (len(size._text) >= letters or size._depth >= _LONG_DEPTH)


def abridged(size: Size) -> Size:
    """The size itself, or a new symbol in place of a long formula.

    A chain of slices, say, would double the formula at each node. Nothing is lost unless a filter is built
    from the symbol, since a session infers every shape again.
    """
    if isinstance(size, int) or not is_long(size):
        return size
    return Dim.of(Symbol(f"size {hashlib.sha256(size._text.encode(errors='replace')).hexdigest()[:16]}"))


def maximum(a: Size, b: Size) -> Size:
    difference = a - b
    if isinstance(difference, int):
        return a if difference >= 0 else b
    return Dim.of(Maximum(a, b))


def minimum(a: Size, b: Size) -> Size:
    return -maximum(-a, -b)


def rounded(a: Size, b: Size, divides: bool | None = False) -> Size:
    """`float_sizes.rounded`, of sizes that may be open."""
    if isinstance(a, int) and isinstance(b, int):
        return float_sizes.rounded(a, b, divides)
    return Dim.of(Rounded(a, b, divides))


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Size, b: int) -> Size: ...
def ceil_div(a: Size, b: int) -> Size:
    return (a + (b - 1)) // b


def volume(shape: Shape) -> Size:
    """The number of elements."""
    total: Size = 1
    for size in shape:
        total = total * size
    return total


def substitute(size: Size, value_of: Callable[[Symbol], Size | None]) -> Size:
    """Replace each symbol for which `value_of` gives a size."""

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            value = value_of(atom)
            if value is None and isinstance(atom, Counted) and isinstance(atom.most, Dim):
                return Dim.of(Counted(atom.name, most=substitute(atom.most, value_of)))
            return Dim.of(atom) if value is None else value
        a, b = substitute(atom.a, value_of), substitute(atom.b, value_of)
        if isinstance(atom, Maximum):
            return maximum(a, b)
        if isinstance(atom, Rounded):
            return rounded(a, b, atom.divides)
        return 0 if b == 0 else a // b  # only an empty tensor divides by zero

    if isinstance(size, int):
        return size
    total: Size = 0
    for product, factor in size.terms:
        total = total + factor * volume(tuple(map(replace, product)))
    return total


def counted_in(sizes: Iterable[object]) -> list[Counted]:
    """The data-dependent symbols that occur in these sizes, each once."""
    return list(dict.fromkeys(symbol for size in sizes if isinstance(size, Dim) for symbol in size.counts))
