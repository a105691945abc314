"""Float32 arithmetic on sizes, as in `floor(height * scale)`, held in fixed point so that it is integer.

A plan, a kernel and an export must agree on a size to the last bit, so the same two operations are
written here three times: in Python, in TIR and in C. The quotient is a long division, since a GPU's own
is not rounded correctly.
"""

from typing import Any

import numpy as np

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic.lazy_tvm import tirx

ONE = 2**36
"""A float32 of at least 2**-13 is a whole number of 1 / ONE."""
_STEPS, _BASE = 8, 32
_DIGITS = _BASE**_STEPS
"""A quotient is taken to 1 / _DIGITS, and made odd if it is inexact, so that rounding it again is right."""
_LIMIT = 2**63 // _BASE


def _int64(n: int) -> int:
    if abs(n) >= 2**63:
        raise UnsupportedError(f"a size that is computed in floating point must stay below {_LIMIT // ONE:,}")
    return n


def _single(n: int) -> np.float32:
    return np.int64(_int64(n)).astype(np.float32)


def rounded(a: int, b: int, divides: bool) -> int:
    """`a * b` or `a / b` as float32 rounds it. All three are counts of 1 / ONE."""
    if not divides:
        return _int64(int(_single(a) * (_single(b) * np.float32(1 / ONE))))
    _int64(b * _BASE)  # which a remainder reaches in a kernel
    whole, rest = divmod(_int64(a) * _DIGITS, b or 1)
    return int(_single(whole | bool(rest)) * np.float32(ONE / _DIGITS))


def expression(a: Any, b: Any, divides: bool) -> Any:
    """`rounded` of two int64 expressions."""
    if not divides:
        return (a.astype("float32") * (b.astype("float32") * (1 / ONE))).astype("int64")
    b = tirx.Select(b == 0, tirx.IntImm("int64", 1), b)
    whole, rest = tirx.floordiv(a, b), tirx.floormod(a, b)
    for _ in range(_STEPS):
        whole, rest = whole * _BASE + tirx.floordiv(rest * _BASE, b), tirx.floormod(rest * _BASE, b)
    odd = tirx.Select(rest == 0, whole, tirx.floordiv(whole, 2) * 2 + 1)
    return (odd.astype("float32") * (ONE / _DIGITS)).astype("int64")


C_FUNCTION = f"""\
static inline int64_t rounded(int64_t a, int64_t b, int divides) {{
  if (!divides) return (int64_t)((float)a * ((float)b / {ONE}.0f));
  b += b == 0;
  int64_t whole = quotient(a, b), rest = a - whole * b;
  for (int step = 0; step < {_STEPS}; step++) {{
    int64_t digit = quotient(rest * {_BASE}, b);
    whole = whole * {_BASE} + digit, rest = rest * {_BASE} - digit * b;
  }}
  return (int64_t)((float)(whole | (rest != 0)) / {_DIGITS // ONE}.0f);
}}
"""
