"""Sizes that may be open: integer polynomials over symbols, quotients, maxima and float32 results.

Shape rules are written once, over `Size`. They run on symbols when a node is made, on integers
when a session is sized, and on a mixture for kernels that are generic in batch, height or width.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, reduce
from typing import TypeAlias, overload

import numpy as np

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.limits import MAX_SIZE_DEPTH, MAX_SIZE_LETTERS, MAX_SIZE_TERMS
from tilery.dsl.stored import Stored
from tilery.dsl.symbolic import float_sizes

TOO_INVOLVED = "an open size is too involved to follow; declare the input's sizes, or do without RESIZE_FIX"


@dataclass(frozen=True)
class Symbol(Stored, stored_as="size.Symbol"):
    """One axis of one input. `declared` is its size unless `compile` overrides it."""

    name: str
    declared: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Counted(Symbol, stored_as="size.Counted"):
    """A size that each run finds in its data, from 0 to `most`. That is known once the inputs' sizes are."""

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
    """`float_sizes.rounded` of two sizes."""

    a: "Size"
    b: "Size"
    divides: bool | None

    def __str__(self) -> str:
        if self.divides is None:
            return f"sqrt({self.a})"
        return f"float32(({self.a}){'/' if self.divides else '*'}({self.b}))"


Atom: TypeAlias = Symbol | Counted | Quotient | Maximum | Rounded
Product: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True, repr=False)
class Dim(Stored, stored_as="size.Dim"):
    """A size that is not known yet. Arithmetic gives a plain int whenever the symbols cancel."""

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
    def _counted(self) -> tuple[Counted, ...]:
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
    sums: Counter[Product] = Counter()
    for product, factor in terms:
        sums[tuple(sorted(product, key=str))] += factor
    kept = sorted(((p, a) for p, a in sums.items() if a), key=lambda t: (-len(t[0]), [*map(str, t[0])]))
    return Dim(tuple(kept)) if kept and kept[0][0] else sums[()]


def _exact_quotient(a: Dim, b: Dim) -> Size | None:
    """Long division, which is what resolves the -1 of a reshape."""
    (lead, lead_factor), quotient, rest = b.terms[0], _collect([]), a + 0
    while rest != 0:
        product, factor = _terms(rest)[0]
        if factor % lead_factor or Counter(lead) - Counter(product):
            return None
        term = _collect([(tuple((Counter(product) - Counter(lead)).elements()), factor // lead_factor)])
        quotient, rest = quotient + term, rest - term * b
    return quotient


def is_long(size: Size, letters: int = MAX_SIZE_LETTERS // 25) -> bool:
    return isinstance(size, Dim) and (len(size._text) >= letters or size._depth >= MAX_SIZE_DEPTH // 3)


def abridged(size: Size) -> Size:
    """A new symbol in place of a long formula, which a chain of slices, say, would double at each node.

    Nothing is lost unless a filter is built from it, since a session works every shape out again.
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
    if isinstance(a, int) and isinstance(b, int):
        return float_sizes.rounded(a, b, divides)
    return Dim.of(Rounded(a, b, divides))


def scaled_in_float32(size: Size, scale: float) -> Size:
    """`floor(float32(size) * float32(scale))`."""
    shift = 2**12  # which keeps every digit of a small scale
    one = float_sizes.ONE
    return rounded(size * (one // shift), int(float(np.float32(scale)) * one * shift)) // one


def scaled_in_float64(size: Size, scale: float) -> Size:
    """`math.floor(size * scale)`. That is 28 for 100 and 0.29, since that float is a hair below 29/100."""
    if isinstance(size, int):
        return math.floor(size * scale)
    meant = Fraction(scale).limit_denominator(2**24)
    if float(meant) != scale:
        meant = Fraction(scale).limit_denominator(2**31)
    whole, rest = size * meant.numerator // meant.denominator, size * meant.numerator % meant.denominator
    shortfall = meant - Fraction(scale)
    if float(meant) != scale or shortfall <= meant / 2**54:
        return whole
    # A product that should be whole is not, if it falls short by over half the gap to the float below.
    # That gap is 2**-29 of float32's, which a product with the last float32 before 1 reveals.
    one = float_sizes.ONE
    gap = whole * one - rounded(whole * one, one - one // 2**24)
    shortfall *= one * 2**30
    misses = minimum(maximum(size * shortfall.numerator - gap * shortfall.denominator, 0), 1)
    return whole - maximum(misses - rest, 0)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Size, b: int) -> Size: ...
def ceil_div(a: Size, b: int) -> Size:
    return (a + (b - 1)) // b


def volume(shape: Shape) -> Size:
    total: Size = 1
    for size in shape:
        total = total * size
    return total


def below(size: Size, limit: Size) -> bool:
    """Whether `size < limit` is certain."""
    difference = size - limit
    return isinstance(difference, int) and difference < 0


def typical(size: Size, stand_in: int = 64) -> int:
    """A number to size tiles by: the size itself, or a middling one if it is open."""
    return size if isinstance(size, int) else stand_in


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
    """The symbols among these sizes that depend on data."""
    return list(dict.fromkeys(symbol for size in sizes if isinstance(size, Dim) for symbol in size._counted))


def never_negative(size: Size) -> bool:
    """Whether that is certain, given that no input has a negative size."""

    def holds(product: Product, factor: int) -> bool:
        if factor < 0:  # as a minimum is written
            atom = product[0] if len(product) == 1 else None
            return isinstance(atom, Maximum) and never_negative(-atom.a) and never_negative(-atom.b)
        return all(
            isinstance(a, Symbol) or (any if isinstance(a, Maximum) else all)(map(never_negative, (a.a, a.b)))
            for a in product
        )

    return size >= 0 if isinstance(size, int) else all(holds(*term) for term in size.terms)


def extremes(size: Size) -> tuple[Size, Size]:
    """Bounds that hold whatever a run counts, by interval arithmetic."""
    if isinstance(size, int) or not size._counted:
        return size, size
    lowest: Size = 0
    highest: Size = 0
    for product, factor in size.terms:
        low, high = reduce(_interval_product, [(1, 1), *map(_atom_extremes, product)])
        lowest += factor * (low if factor > 0 else high)
        highest += factor * (high if factor > 0 else low)
    return lowest, highest


def _interval_product(a: tuple[Size, Size], b: tuple[Size, Size]) -> tuple[Size, Size]:
    if a == (1, 1):
        return b
    if never_negative(a[0]) and never_negative(b[0]):
        return a[0] * b[0], a[1] * b[1]
    corners = [x * y for x in a for y in b]
    return reduce(minimum, corners), reduce(maximum, corners)


def _atom_extremes(atom: Atom) -> tuple[Size, Size]:
    if isinstance(atom, Counted) and atom.most is not None:
        return 0, atom.most
    if isinstance(atom, Symbol) or not counted_in((atom.a, atom.b)):
        return Dim.of(atom), Dim.of(atom)
    a, b = extremes(atom.a), extremes(atom.b)
    if isinstance(atom, Maximum):
        return maximum(a[0], b[0]), maximum(a[1], b[1])
    if isinstance(atom, Rounded) and not atom.divides:
        corners = [rounded(x, y, atom.divides) for x in a for y in b]
    else:
        divisors = b if isinstance(atom.b, int) else [maximum(y, 1) for y in b]
        divided = (lambda x, y: rounded(x, y, True)) if isinstance(atom, Rounded) else (lambda x, y: x // y)
        corners = [divided(x, y) for x in a for y in divisors] + [0] * isinstance(atom.b, Dim)
    return reduce(minimum, corners), reduce(maximum, corners)


def largest(size: Size) -> Size:
    return extremes(size)[1]


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    """A size that depends on a count which is not among `values` is taken at its largest."""
    result = largest(substitute(size, values.get))
    if not isinstance(result, int):
        raise UnsupportedError(TOO_INVOLVED)
    return result


def counted(symbol: Counted, stored: int, values: Mapping[Symbol, int]) -> int:
    """A count as read from memory, which holds anything if its step was skipped."""
    return min(max(stored, 0), evaluate(Dim.of(symbol), values))


def evaluate_shape(shape: Shape, values: Mapping[Symbol, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, values) for size in shape)


def fixed(shape: Shape) -> tuple[int, ...] | None:
    """The shape as integers, or None if any of it is open."""
    sizes = tuple(size for size in shape if isinstance(size, int))
    return sizes if len(sizes) == len(shape) else None


def typical_volume(shape: Shape) -> int:
    return math.prod(map(typical, shape))


_assumed: ContextVar[set[tuple[Size, Size]] | None] = ContextVar("assumed", default=None)


def unify(a: Size, b: Size) -> Size | None:
    """Their common size, or None if they certainly differ. An open equality becomes an assumption."""
    difference = a - b
    if isinstance(difference, int):
        return None if difference else a
    if (pairs := _assumed.get()) is not None:
        pairs.add((a, b))
    return b if isinstance(b, int) else a


def falls_short(size: Size, least: Size) -> bool:
    """Whether `size < least` is certain. If it is open, `size >= least` is recorded as an assumption."""
    difference = size - least
    if isinstance(difference, int):
        return difference < 0
    if (pairs := _assumed.get()) is not None:
        pairs.add((maximum(-difference, 0), 0))
    return False


@contextmanager
def assumptions() -> Iterator[set[tuple[Size, Size]]]:
    """Collect the pairs that shape rules take to be equal: a generic kernel is right only if they are."""
    pairs: set[tuple[Size, Size]] = set()
    token = _assumed.set(pairs)
    try:
        yield pairs
    finally:
        _assumed.reset(token)


def show(shape: Shape) -> str:
    """A shape as error messages print it."""
    return "(" + ", ".join(str(size) if isinstance(size, int) else "?" for size in shape) + ")"
