"""`floor(size * scale)` for an open size, rounded exactly as float32 or float64 arithmetic rounds it."""

import math
from fractions import Fraction

import numpy as np

from tilery.dsl.symbolic import float_sizes
from tilery.dsl.symbolic.dims.polynomials import Size, maximum, minimum, rounded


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
