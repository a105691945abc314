"""What a CPU computes in its own way: integers that wrap, and transcendental functions.

Those are polynomials, since libm's take one value at a time.
Each is within a few float32 roundings of the true value, and keeps NaN and the infinite limits.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from tilery.dsl.symbolic.tensors import ROUNDER, Expr, at_least, at_most, constant, dtype_of, select
from tilery.schedules.common.loops import bind

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
"""The high part has so few bits that its product with an exponent is exact."""
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS, _ONE_BITS, _INFINITY_BITS = 0x3F3504F3, 0x3F800000, 0x7F800000
_EXP_SERIES = (
    1.0,
    *map(
        float,
        Chebyshev.interpolate(lambda r: np.expm1(r) / r, 5, (-0.35, 0.35)).convert(kind=Polynomial).coef,
    ),
)
"""For `exp` within half of log 2 of zero. At zero it is exactly 1."""
_ERF_ABOVE = (
    1.12837911,
    0.207125112,
    0.0515248664,
    0.00399056962,
    1.47286686e-4,
    -1.94232052e-6,
    1.91110221e-8,
)
_ERF_BELOW = (1.0, 0.516891122, 0.11797069, 0.0149580603, 0.0010211129)
"""`erf(x) / x` as a ratio of polynomials in x², fitted for the least relative error up to 4."""
_TANH_ABOVE = (1.0, 0.133775009, 0.00349129185, 2.05341186e-5, 1.32429016e-8)
_TANH_BELOW = (1.0, 0.467108212, 0.0258609196, 3.27842344e-4, 7.73247997e-7)
"""The same for `tanh(x) / x`, up to 9.1."""
_TWICE_AS_WIDE = {"int32": "int64", "int64": "int128"}


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients start with the constant term.

    Estrin's scheme takes them in pairs, which halves the chain of dependent operations. An epilogue has
    too few vectors under way to hide a long one.
    """
    terms = list(map(constant, coefficients))
    while len(terms) > 1:
        pairs = [terms[n + 1] * x + terms[n] for n in range(0, len(terms) - 1, 2)]
        terms, x = pairs + terms[2 * len(pairs) :], bind(x * x)
    return terms[0]


def _power_of_two(exponent: Expr) -> Expr:
    """Only the exponent's low nine bits count."""
    return tirx.reinterpret("float32", (exponent << 23) + _ONE_BITS)


def _split(x: Expr, ln2_parts: Sequence[float] = (math.log(2),)) -> tuple[Expr, Expr]:
    """`exp(x)` as a number near 1, and the bits of `ROUNDER + n` for the power of two that it lacks."""
    bits = bind(tirx.reinterpret("int32", x * (1 / math.log(2)) + ROUNDER))
    n = bind((bits - _ROUNDER_BITS).astype("float32"))  # as floats, TVM would cancel the rounding
    for part in ln2_parts:
        x = bind(n * -part + x)
    return _polynomial(x, _EXP_SERIES), bits


def exp(x: Expr) -> Expr:
    near_one, bits = _split(bind(at_most(at_least(x, -104), 89)), (_LN2_HIGH, _LN2_LOW))
    # Two factors reach both overflow and underflow, which one exponent field cannot.
    half = bind(bits >> 1)
    return near_one * _power_of_two(half) * _power_of_two(bits - half)


def _modest_exp(x: Expr) -> Expr:
    """Cheaper, for callers to whom 1e-38 is as good as 0, and 1e38 as infinity."""
    near_one, bits = _split(bind(at_most(at_least(x, -87), 88)))
    return near_one * _power_of_two(bits)


def exp_of_negative(x: Expr) -> Expr:
    """Cheaper still, for `x <= 0`. Below -87.7 it is exactly 0."""
    near_one, bits = _split(bind(at_least(x, -88)))
    return near_one * _power_of_two(bits)


def log(x: Expr) -> Expr:
    bits = bind(tirx.reinterpret("int32", tirx.abs(x)))
    exponent = bind((bits - _SQRT_HALF_BITS) >> 23)
    mantissa = bind(tirx.reinterpret("float32", bits - (exponent << 23)))
    ratio = bind((mantissa - 1) / (mantissa + 1))
    n = bind(exponent.astype("float32"))
    series = ratio * _polynomial(bind(ratio * ratio), [2 / k for k in (1, 3, 5, 7, 9)])
    finite = select(
        x > 0, n * _LN2_HIGH + (n * _LN2_LOW + series), select(x < 0, constant(math.nan), -math.inf)
    )
    return select(x < constant(math.inf), finite, x)


def isnan(x: Expr) -> Expr:
    """By its bits: TVM cannot vectorize its own test, and would simplify `x == x` away."""
    return tirx.reinterpret("int32", tirx.abs(x)) > _INFINITY_BITS


def larger(a: Expr, b: Expr) -> Expr:
    """`max(a, b)`, and NaN if either is."""
    return select(isnan(a := bind(a)), a, tirx.Max(a, b))


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + _modest_exp(x * -1))


def tanh(x: Expr) -> Expr:
    return _saturating(x, 10, _TANH_ABOVE, _TANH_BELOW)


def atanh(x: Expr) -> Expr:
    """Its series near zero, where TVM's formula would lose every digit."""
    series = x * _polynomial(bind(x * x), [1 / k for k in (1, 3, 5, 7, 9)])
    return select(tirx.abs(x) < 0.2, series, log(bind((1 + x) / (1 - x))) * 0.5)


def erf(x: Expr) -> Expr:
    return _saturating(x, 5, _ERF_ABOVE, _ERF_BELOW)


def _saturating(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """An odd function from -1 to 1, as a ratio that passes 1 soon after the true value rounds to it."""
    near = bind(at_most(at_least(x, -limit), limit))
    square = bind(near * near)
    ratio = bind(near * _polynomial(square, above) / _polynomial(square, below))
    return at_most(at_least(ratio, -1), 1)


def _wrapping(operation: type, a: Expr, b: Expr) -> Expr:
    """TVM promises LLVM that integers never overflow, which holds in twice the bits. LLVM narrows them."""
    dtype = dtype_of(a)
    # Two byte swaps, which LLVM cancels, keep TVM from folding constants and from reasoning about ranges.
    for _ in range(2):
        a = tirx.call_llvm_pure_intrin(dtype, "llvm.bswap", a)
    return tirx.Cast(dtype, operation(*(tirx.Cast(_TWICE_AS_WIDE[dtype], operand) for operand in (a, b))))


INTEGER_FORMS: dict[str, Callable[..., Expr]] = {
    "add": partial(_wrapping, tirx.Add),
    "subtract": partial(_wrapping, tirx.Sub),
    "multiply": partial(_wrapping, tirx.Mul),
}
FORMS = INTEGER_FORMS | {f.__name__: f for f in (exp, log, sigmoid, tanh, atanh, erf, isnan)}
