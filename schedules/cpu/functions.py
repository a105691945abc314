"""The CPU's own code for transcendental functions, and for integer arithmetic that wraps around.

The functions are polynomial or rational approximations, which vectorize, whereas libm's take one value at a
time. Each is within a few float32 roundings of the true value, and keeps NaN and the infinite limits.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from tilery.dsl.symbolic.tensors import ROUNDER, Expr, at_least, at_most, constant, dtype_of, select
from tilery.schedules.common.loops import bind

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
"""Cody and Waite's split of log 2.

The high part has so few bits that its product with an exponent is exact.
"""
_ROUNDER_BITS = 0x4B400000
_DOUBLE_ROUNDER = 1.5 * 2**52
"""As `ROUNDER` for float64: adding it leaves the nearest integer in the sum's low bits."""
_SQRT_HALF_BITS, _ONE_BITS, _INFINITY_BITS = 0x3F3504F3, 0x3F800000, 0x7F800000


def _fitted(function: Callable[[Any], Any], degree: int, domain: tuple[float, float]) -> list[float]:
    """The coefficients of the Chebyshev interpolant of `function`, from the constant term on."""
    return list(map(float, Chebyshev.interpolate(function, degree, domain).convert(kind=Polynomial).coef))


_EXP_SERIES = (1.0, *_fitted(lambda r: np.expm1(r) / r, 5, (-0.35, 0.35)))
"""`exp(r)` for `abs(r)` up to half of log 2. At zero it is exactly 1."""
_EXP_RANGE = -104, 89
"""Outside it, `exp` rounds to 0 or to infinity in float32."""
_ERF_NUMERATOR = (
    1.12837911,
    0.207125112,
    0.0515248664,
    0.00399056962,
    1.47286686e-4,
    -1.94232052e-6,
    1.91110221e-8,
)
_ERF_DENOMINATOR = (1.0, 0.516891122, 0.11797069, 0.0149580603, 0.0010211129)
"""`erf(x) / x` as a ratio of polynomials in x², fitted for the least relative error up to 4."""
_TANH_NUMERATOR = (1.0, 0.133775009, 0.00349129185, 2.05341186e-5, 1.32429016e-8)
_TANH_DENOMINATOR = (1.0, 0.467108212, 0.0258609196, 3.27842344e-4, 7.73247997e-7)
"""The same for `tanh(x) / x`, up to 9.1."""
_LOG2_SERIES = [2 / k / math.log(2) for k in range(1, 15, 2)]
_ATAN_SERIES = (1.0, *_fitted(lambda s: (np.arctan(s**0.5) / s**0.5 - 1) / s, 8, (0, 1)))
"""`atan(x) / x` as a polynomial in x², for x up to 1."""
_INVERSE_TURN_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410
_INVERSE_TURN = [(_INVERSE_TURN_BITS >> (192 - end) & (2**28 - 1)) / 2**end for end in range(28, 192, 28)]
_INVERSE_TURN.append(_INVERSE_TURN_BITS % 2**24 / 2**192)
"""1/2π in pieces of 28 bits, far enough for the largest float32."""
_TWICE_AS_WIDE = {"int32": "int64", "int64": "int128"}


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """A polynomial in `x`, whose coefficients start with the constant term.

    Estrin's scheme takes them in pairs, which halves the chain of dependent operations. An epilogue has
    too few vectors under way to hide a long one.
    """
    terms = [constant(coefficient, dtype_of(x)) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [terms[n + 1] * x + terms[n] for n in range(0, len(terms) - 1, 2)]
        terms, x = pairs + terms[2 * len(pairs) :], bind(x * x)
    return terms[0]


def _power_of_two(exponent: Expr) -> Expr:
    """`2**exponent`, built from its bits. Only the exponent's low nine bits count."""
    return tirx.reinterpret("float32", (exponent << 23) + _ONE_BITS)


def _range_reduced(x: Expr, ln2_parts: Sequence[float] = (math.log(2),)) -> tuple[Expr, Expr]:
    """`exp(x)` as `p * 2**n`. Returns `p`, which is near 1, and the bits of `ROUNDER + n`."""
    bits = bind(tirx.reinterpret("int32", x * (1 / math.log(2)) + ROUNDER))
    n = bind((bits - _ROUNDER_BITS).astype("float32"))  # as floats, TVM would cancel the rounding
    for part in ln2_parts:
        x = bind(n * -part + x)
    return _polynomial(x, _EXP_SERIES), bits


def exp(x: Expr) -> Expr:
    near_one, bits = _range_reduced(
        bind(at_most(at_least(x, _EXP_RANGE[0]), _EXP_RANGE[1])), (_LN2_HIGH, _LN2_LOW)
    )
    # Two factors reach both overflow and underflow, which one exponent field cannot.
    half = bind(bits >> 1)
    return near_one * _power_of_two(half) * _power_of_two(bits - half)


def _clamped_exp(x: Expr) -> Expr:
    """A cheaper `exp`, whose result is clamped to about 1e-38 and 1e38."""
    near_one, bits = _range_reduced(bind(at_most(at_least(x, -87), 88)))
    return near_one * _power_of_two(bits)


def exp_of_negative(x: Expr) -> Expr:
    """The cheapest `exp`, for `x <= 0`. Below -87.7 it is exactly 0."""
    near_one, bits = _range_reduced(bind(at_least(x, -88)))
    return near_one * _power_of_two(bits)


def _log_parts(x: Expr, dtype: str) -> tuple[Expr, Expr]:
    """`n` and `r` such that `log(abs(x))` is `n * log(2) + 2 * atanh(r)`, with `r` small."""
    bits = bind(tirx.reinterpret("int32", tirx.abs(x)))
    exponent = bind((bits - _SQRT_HALF_BITS) >> 23)
    mantissa = bind(tirx.reinterpret("float32", bits - (exponent << 23)).astype(dtype))
    ratio = bind((mantissa - 1) / (mantissa + 1))
    return bind(exponent.astype(dtype)), ratio


def log(x: Expr) -> Expr:
    n, ratio = _log_parts(x, "float32")
    series = ratio * _polynomial(bind(ratio * ratio), [2 / k for k in (1, 3, 5, 7, 9)])
    return _logarithm_of(x, n * _LN2_HIGH + (n * _LN2_LOW + series))


def log2(x: Expr) -> Expr:
    n, ratio = _log_parts(x, "float32")
    return _logarithm_of(x, ratio * _polynomial(bind(ratio * ratio), _LOG2_SERIES[:5]) + n)


def _logarithm_of(x: Expr, if_positive: Expr) -> Expr:
    """A logarithm's special cases: `if_positive`, unless `x` is zero, negative, infinite or NaN."""
    finite = select(x > 0, if_positive, select(x < 0, constant(math.nan), -math.inf))
    return select(x < constant(math.inf), finite, x)


def rsqrt(x: Expr) -> Expr:
    return tirx.Div(constant(1), tirx.sqrt(x))


def _double(value: float) -> Expr:
    return constant(value, "float64")


def _with_sign(magnitude: Expr, sign: Expr) -> Expr:
    """`magnitude`, negated if the int32 `sign` is negative."""
    return tirx.reinterpret("float32", tirx.reinterpret("int32", magnitude) ^ (sign & -(2**31)))


def power(x: Expr, y: Expr) -> Expr:
    """`x**y`, as `2**(y * log2(x))` in float64, so that a power which is a float32 comes out exactly."""
    (n, ratio), size = _log_parts(x, "float64"), bind(tirx.abs(x))
    series = ratio * _polynomial(bind(ratio * ratio), _LOG2_SERIES)
    logarithm = select(size > 0, select(size < constant(math.inf), n + series, math.inf), -math.inf)
    exponent = bind(at_most(at_least(bind(logarithm * y.astype("float64")), -200), 200))
    whole = bind(tirx.reinterpret("int64", exponent + _double(_DOUBLE_ROUNDER)).astype("int32"))
    rest = bind(exponent - whole.astype("float64"))
    near_one = _polynomial(rest, [math.log(2) ** k / math.factorial(k) for k in range(10)])
    scale = tirx.reinterpret("float64", ((whole & 2047) + 1023).astype("int64") << 52)
    magnitude = bind(select(size == 1, 1, (near_one * tirx.abs(scale)).astype("float32")))
    half = bind(y * 0.5)
    signed = select(tirx.trunc(half) == half, magnitude, _with_sign(magnitude, tirx.reinterpret("int32", x)))
    off_integers = select(tirx.all(x < 0, size < constant(math.inf)), constant(math.nan), magnitude)
    return select(y == 0, 1, select(isnan(x), x, select(tirx.trunc(y) == y, signed, off_integers)))


def _sine(x: Expr, turns: float) -> Expr:
    """`sin(x + 2π * turns)`, with Payne and Hanek's range reduction.

    The product of `x` with each piece of 1/2π is exact in float64, and so is dropping its whole turns.
    """
    wide = bind(x.astype("float64"))
    parts = (bind(wide * _double(piece)) for piece in _INVERSE_TURN)
    halves = bind(sum((part - tirx.trunc(part) for part in parts), _double(turns)) * 2)
    whole = bind(tirx.reinterpret("int64", halves + _double(_DOUBLE_ROUNDER)).astype("int32"))
    angle = bind((halves - whole.astype("float64")) * _double(math.pi))
    series = _polynomial(bind(angle * angle), [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    return _with_sign((angle * series).astype("float32"), whole << 31)


def sin(x: Expr) -> Expr:
    return select(x == 0, x, _sine(x, 0))


def cos(x: Expr) -> Expr:
    return _sine(x, 0.25)


def atan2(y: Expr, x: Expr) -> Expr:
    across, down = bind(tirx.abs(x)), bind(tirx.abs(y))
    slope = tirx.Div(tirx.Min(across, down), tirx.Max(across, down))
    slope = bind(select(across == down, select(down == 0, constant(0), 1), slope))
    low = bind(slope * _polynomial(bind(slope * slope), _ATAN_SERIES))
    acute = bind(select(down > across, math.pi / 2 - low, low))
    angle = select(tirx.reinterpret("int32", x) < 0, math.pi - acute, acute)
    return select(tirx.any(isnan(x), isnan(y)), x + y, _with_sign(angle, tirx.reinterpret("int32", y)))


def atan(x: Expr) -> Expr:
    return atan2(x, constant(1))


def isnan(x: Expr) -> Expr:
    """Whether `x` is NaN, by its bits.

    TVM cannot vectorize its own test, and would simplify `x == x` away.
    """
    return tirx.reinterpret("int32", tirx.abs(x)) > _INFINITY_BITS


def larger(a: Expr, b: Expr) -> Expr:
    """`max(a, b)`, and NaN if either is."""
    return select(isnan(a := bind(a)), a, tirx.Max(a, b))


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + _clamped_exp(x * -1))


def tanh(x: Expr) -> Expr:
    return _saturating(x, 10, _TANH_NUMERATOR, _TANH_DENOMINATOR)


def atanh(x: Expr) -> Expr:
    """By its series near zero, where the formula with a logarithm would lose every digit."""
    series = x * _polynomial(bind(x * x), [1 / k for k in (1, 3, 5, 7, 9)])
    return select(tirx.abs(x) < 0.2, series, log(bind((1 + x) / (1 - x))) * 0.5)


def erf(x: Expr) -> Expr:
    return _saturating(x, 5, _ERF_NUMERATOR, _ERF_DENOMINATOR)


def _saturating(x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    """An odd function from -1 to 1, as `x * P(x²) / Q(x²)` clamped to that range.

    The ratio passes 1 soon after the true value rounds to it, and before `limit`.
    """
    near = bind(at_most(at_least(x, -limit), limit))
    square = bind(near * near)
    ratio = bind(near * _polynomial(square, numerator) / _polynomial(square, denominator))
    return at_most(at_least(ratio, -1), 1)


def _wrapping(operation: type, a: Expr, b: Expr) -> Expr:
    """An integer operation that wraps around on overflow.

    TVM promises LLVM that integers never overflow, so it is done in twice the bits, where that holds. LLVM
    narrows it again.
    """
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
_FUNCTIONS: tuple[Callable[..., Expr], ...] = (
    exp,
    log,
    sigmoid,
    tanh,
    atanh,
    erf,
    sin,
    cos,
    atan,
    atan2,
    isnan,
    log2,
    rsqrt,
)
FORMS = INTEGER_FORMS | {"pow": power} | {function.__name__: function for function in _FUNCTIONS}
"""What the evaluator emits on a CPU in place of TVM's own, by name."""
