"""Conditions on open sizes that shape rules cannot decide. They are assumed, and each resize checks them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilery.dsl.symbolic.dims.polynomials import Size, maximum

_assumed: ContextVar[set[tuple[Size, Size]] | None] = ContextVar("assumed", default=None)


def unify(a: Size, b: Size) -> Size | None:
    """The size that `a` and `b` must share, or None if they certainly differ.

    If that cannot be decided, `a == b` is recorded as an assumption.
    """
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
    """Collect the pairs of sizes that shape rules assume to be equal within this context.

    A kernel that was compiled for open sizes is right only at values for which they are.
    """
    pairs: set[tuple[Size, Size]] = set()
    token = _assumed.set(pairs)
    try:
        yield pairs
    finally:
        _assumed.reset(token)
