"""Further seeds, networks and slow runs, which a quick run leaves out. `--thorough` runs them too."""

import pytest

thorough = pytest.mark.thorough
one_in = pytest.mark.one_in
"""`@one_in(3)`: a quick run takes every third case of the test."""


def first_of(cases, count):
    """Parameters, of which a quick run takes the first `count`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=[thorough] * (number >= count)) for number, row in enumerate(rows)]
