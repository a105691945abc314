"""Float32 arithmetic on sizes, as in `floor(height * scale)`, held in fixed point so that it is integer.

A plan, a kernel and an export must agree on a size to the last bit, so the same operations are
written here three times: in Python, in TIR and in C.
"""

from typing import Any

import numpy as np

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic.lazy_tvm import tirx

ONE = 2**36
"""A float32 of at least 2**-13 is a whole number of 1 / ONE."""
EXACT_DIVISORS = (1, 2, 4, 8, 16)
"""Float32 holds any number below a million exactly, if it is a whole number over one of these."""


def _int64(n: int) -> int:
    if abs(n) >= 2**63:
        raise UnsupportedError(f"a size that is computed in floating point must stay below {2**63 // ONE:,}")
    return n


def rounded(a: int, b: int, divides: bool | None) -> int:
    """`a * b`, `a / b` or with None the root of `a`, as float32 rounds it. All are counts of 1 / ONE."""
    x, y = np.array([_int64(a), _int64(b)]).astype(np.float32)
    if divides is None:
        return int(np.sqrt(abs(x)) * np.float32(ONE**0.5))
    return _int64(int(x / (y or np.float32(1)) * np.float32(ONE) if divides else x * (y / np.float32(ONE))))


def expression(a: Any, b: Any, divides: bool | None) -> Any:
    """`rounded` of two int64 expressions."""
    x, y = a.astype("float32"), b.astype("float32")
    if divides is None:  # a GPU's own root of a square need not be whole
        root = tirx.sqrt(tirx.abs(x) * (1 / ONE))
        whole = tirx.round(root)
        return (tirx.Select(tirx.EQ(whole * whole * float(ONE), x), whole, root) * float(ONE)).astype("int64")
    result = _quotient(x, tirx.Select(b == 0, 1.0, y)) * float(ONE) if divides else x * (y * (1 / ONE))
    return result.astype("int64")


def _quotient(x: Any, y: Any) -> Any:
    """`x / y` from their mantissas as integers, since a GPU's own division is not rounded correctly."""
    x, y = tirx.reinterpret("uint32", x), tirx.reinterpret("uint32", y)
    fraction, hidden, scale, inverse = (
        tirx.const(bits, "uint32") for bits in (0x007FFFFF, 0x00800000, 0xFF800000, 0x7F000000)
    )
    above, below = (((bits & fraction) | hidden).astype("int64") for bits in (x, y))
    # The floor plus the ceiling is odd where they differ, so that rounding it again is right.
    twice = tirx.truncdiv(above * 2**26, below) + tirx.truncdiv(above * 2**26 + below - 1, below)
    power = tirx.reinterpret("float32", x & scale) * tirx.reinterpret("float32", inverse - (y & scale))
    return twice.astype("float32") * 2.0**-27 * power


C_FUNCTION = f"""\
static inline int64_t rounded(int64_t a, int64_t b, int divides) {{
  float x = (float)a, y = (float)b;
  if (divides < 0) return (int64_t)(__builtin_sqrtf(__builtin_fabsf(x)) * {ONE**0.5}f);
  return (int64_t)(divides ? x / (b ? y : 1.0f) * {ONE}.0f : x * (y / {ONE}.0f));
}}
"""
