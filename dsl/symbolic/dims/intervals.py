"""What can be proved about the range of an open size, and its value once the inputs' sizes are known."""

from collections.abc import Mapping
from functools import reduce

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic.dims.polynomials import (
    TOO_INVOLVED,
    Atom,
    Counted,
    Dim,
    Maximum,
    Product,
    Rounded,
    Shape,
    Size,
    Symbol,
    counted_in,
    maximum,
    minimum,
    rounded,
    substitute,
)


def below(size: Size, limit: Size) -> bool:
    """Whether `size < limit` is certain."""
    difference = size - limit
    return isinstance(difference, int) and difference < 0


def never_negative(size: Size) -> bool:
    """Whether `size >= 0` can be proved, given that no symbol is negative."""

    def holds(product: Product, factor: int) -> bool:
        if factor < 0:  # min(a, b) is written as -max(-a, -b)
            atom = product[0] if len(product) == 1 else None
            return isinstance(atom, Maximum) and never_negative(-atom.a) and never_negative(-atom.b)
        return all(
            isinstance(a, Symbol) or (any if isinstance(a, Maximum) else all)(map(never_negative, (a.a, a.b)))
            for a in product
        )

    return size >= 0 if isinstance(size, int) else all(holds(*term) for term in size.terms)


def extremes(size: Size) -> tuple[Size, Size]:
    """A lower and an upper bound over all values of the data-dependent symbols, by interval arithmetic."""
    if isinstance(size, int) or not size.counts:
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
        corners = [divided(x, y) for x in a for y in divisors]
        if isinstance(atom.b, Dim):  # it may be zero, and then so is the quotient
            corners.append(0)
    return reduce(minimum, corners), reduce(maximum, corners)


def largest(size: Size) -> Size:
    """An upper bound over all values of the data-dependent symbols."""
    return extremes(size)[1]


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    """The size's value. A data-dependent symbol that is not among `values` is taken at its bound."""
    result = largest(substitute(size, values.get))
    if not isinstance(result, int):
        raise UnsupportedError(TOO_INVOLVED)
    return result


def evaluate_shape(shape: Shape, values: Mapping[Symbol, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, values) for size in shape)


def counted(symbol: Counted, stored: int, values: Mapping[Symbol, int]) -> int:
    """A data-dependent size as read from memory, clamped: it is garbage if its step was skipped."""
    return min(max(stored, 0), evaluate(Dim.of(symbol), values))
