"""Float32 arithmetic on sizes, as in `floor(height * scale)`, held in fixed point so that it is integer.

A plan, a kernel and an export must agree on a size to the last bit, so the same operations are
written here three times: in Python, in TIR and in C.
"""

from typing import Any

import numpy as np

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic.lazy_tvm import tirx

ONE = 2**36
"""The fixed-point form of 1. Every float32 of at least 2**-13 is a whole multiple of 1 / ONE."""
EXACT_DIVISORS = (1, 2, 4, 8, 16)
"""Denominators for which float32 holds every fraction below a million exactly, so nothing is rounded."""


def _int64(n: int) -> int:
    if abs(n) >= 2**63:
        raise UnsupportedError(f"a size that is computed in floating point must stay below {2**63 // ONE:,}")
    return n


def rounded(a: int, b: int, divides: bool | None) -> int:
    """One float32 operation on fixed-point numbers: `a / b`, `a * b`, or if `divides` is None `sqrt(a)`."""
    x, y = np.array([_int64(a), _int64(b)]).astype(np.float32)
    if divides is None:
        return int(np.sqrt(abs(x)) * np.float32(ONE**0.5))
    return _int64(int(x / (y or np.float32(1)) * np.float32(ONE) if divides else x * (y / np.float32(ONE))))


def expression(a: Any, b: Any, divides: bool | None) -> Any:
    """`rounded` in TIR, of two int64 expressions."""
    x, y = a.astype("float32"), b.astype("float32")
    if divides is None:  # a GPU's square root may be inexact even for a perfect square
        root = tirx.sqrt(tirx.abs(x) * (1 / ONE))
        whole = tirx.round(root)
        return (tirx.Select(tirx.EQ(whole * whole * float(ONE), x), whole, root) * float(ONE)).astype("int64")
    result = _quotient(x, tirx.Select(b == 0, 1.0, y)) * float(ONE) if divides else x * (y * (1 / ONE))
    return result.astype("int64")


def _quotient(x: Any, y: Any) -> Any:
    """`x / y`, correctly rounded, by integer division of the mantissas. A GPU's own division is not exact."""
    x, y = tirx.reinterpret("uint32", x), tirx.reinterpret("uint32", y)
    # The exponent's mask includes the sign.
    fraction, implicit_bit, exponent, inverse = (
        tirx.const(bits, "uint32") for bits in (0x007FFFFF, 0x00800000, 0xFF800000, 0x7F000000)
    )
    dividend, divisor = (((bits & fraction) | implicit_bit).astype("int64") for bits in (x, y))
    # Floor plus ceiling is odd if the division is inexact. That sticky bit prevents double rounding.
    twice = tirx.truncdiv(dividend * 2**26, divisor) + tirx.truncdiv(dividend * 2**26 + divisor - 1, divisor)
    power = tirx.reinterpret("float32", x & exponent) * tirx.reinterpret("float32", inverse - (y & exponent))
    return twice.astype("float32") * 2.0**-27 * power


C_FUNCTION = f"""\
static inline int64_t rounded(int64_t a, int64_t b, int divides) {{
  float x = (float)a, y = (float)b;
  if (divides < 0) return (int64_t)(__builtin_sqrtf(__builtin_fabsf(x)) * {ONE**0.5}f);
  return (int64_t)(divides ? x / (b ? y : 1.0f) * {ONE}.0f : x * (y / {ONE}.0f));
}}
"""
