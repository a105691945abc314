"""Values that are known at import: constants, and arrays of sizes that follow the inputs' shapes."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from tilery.dsl.filters.scaling import simplest_fraction
from tilery.dsl.symbolic import dims, float_sizes
from tilery.dsl.symbolic.dims import Dim, Size, never_negative


@dataclass(frozen=True)
class Ratio:
    """A size after it was cast to a float, and perhaps scaled."""

    numerator: Size
    denominator: Size = 1
    rounded: Size | None = None
    """What float32 makes of it, in counts of `1 / float_sizes.ONE`, if that could change a size."""

    @staticmethod
    def of(value: "Element") -> "Ratio":
        if isinstance(value, Ratio):
            return value
        return Ratio(*simplest_fraction(value)) if isinstance(value, float) else Ratio(value)

    def __add__(self, other: "Ratio") -> "Ratio":
        return Ratio(
            self.numerator * other.denominator + other.numerator * self.denominator,
            self.denominator * other.denominator,
        )

    def __sub__(self, other: "Ratio") -> "Ratio":
        return self + -other

    def __neg__(self) -> "Ratio":
        return Ratio(-self.numerator, self.denominator, None if self.rounded is None else -self.rounded)

    def __mul__(self, other: "Ratio") -> "Ratio":
        return Ratio(self.numerator * other.numerator, self.denominator * other.denominator)

    def __truediv__(self, other: "Ratio") -> "Ratio":
        return self * Ratio(other.denominator, other.numerator)

    @property
    def _is_exact(self) -> bool:
        return self.rounded is None and self.denominator in float_sizes.EXACT_DIVISORS

    def _counts(self) -> Size:
        """Its float32 value, as `rounded` holds one."""
        one = float_sizes.ONE
        if self.rounded is not None:
            return self.rounded
        if self._is_exact:
            return self.numerator * one // self.denominator
        if isinstance(self.numerator, int) and isinstance(self.denominator, int):
            return int(float(np.float32(self.numerator / self.denominator)) * one)
        return dims.rounded(self.numerator, self.denominator, divides=True)

    def in_float32(self, operation: Callable[["Ratio", "Ratio"], "Ratio"], other: "Ratio") -> "Ratio":
        """A sum, difference, product or quotient, with its rounding."""
        # Counts are large, so the exact fraction is kept only while it is that of plain sizes.
        is_exact = float_sizes.ONE not in (self.denominator, other.denominator)
        result = operation(self, other)
        # Rounding one quotient of exact numbers never carries it over a whole number.
        if self._is_exact and other._is_exact and (result._is_exact or operation is operator.truediv):
            return result
        a, b = self._counts(), other._counts()
        if operation in (operator.add, operator.sub):
            a, b = a + b if operation is operator.add else a - b, float_sizes.ONE
        counts = dims.rounded(a, b, operation is operator.truediv)
        return Ratio(result.numerator, result.denominator, counts) if is_exact else Ratio.of_counts(counts)

    @staticmethod
    def of_counts(counts: Size) -> "Ratio":
        return Ratio(counts, float_sizes.ONE, counts)

    def root(self) -> "Ratio":
        return Ratio.of_counts(dims.rounded(self._counts(), 0, divides=None))

    def extreme(self, pick: Callable[[Size, Size], Size], other: "Ratio") -> "Ratio":
        """The larger or the smaller, as `pick` is."""
        if (
            self.rounded is None is other.rounded
            and self.denominator == other.denominator
            and never_negative(self.denominator)
        ):
            return Ratio(pick(self.numerator, other.numerator), self.denominator)
        return Ratio.of_counts(pick(self._counts(), other._counts()))

    def excess(self, other: "Ratio") -> Size:
        """A size with the sign of `self - other`."""
        return (
            self.numerator - other.numerator
            if self.denominator == other.denominator == 1 and self.rounded is None is other.rounded
            else self._counts() - other._counts()
        )

    def as_float32(self) -> "Ratio":
        """The exact fraction that its float32 value is."""
        counts = self._counts()
        if isinstance(counts, int):
            return Ratio(*Fraction(counts, float_sizes.ONE).as_integer_ratio())
        return self if self._is_exact else Ratio(counts, float_sizes.ONE)

    def reduced(self) -> "Ratio":
        """In its lowest terms, which keeps a kernel's products within 64 bits."""
        terms = (n.terms if isinstance(n, Dim) else [((), n)] for n in (self.numerator, self.denominator))
        common = math.gcd(*(factor for part in terms for _, factor in part)) or 1
        return Ratio(self.numerator // common, self.denominator // common, self.rounded)

    def floor(self) -> Size:
        if self.rounded is not None:
            return self.rounded // float_sizes.ONE
        return (
            -self.numerator // -self.denominator
            if dims.below(self.denominator, 0)
            else self.numerator // self.denominator
        )

    def truncated(self) -> Size:
        """Rounded towards zero, as a cast and an integer division do."""
        if (self.denominator == 1 and self.rounded is None) or (
            never_negative(self.numerator) and never_negative(self.denominator)
        ):
            return self.floor()
        return dims.maximum(self.floor(), 0) + dims.minimum(-(-self).floor(), 0)


Element: TypeAlias = int | float | Dim | Ratio


@dataclass(frozen=True, eq=False)
class Known:
    """An array of `dtype`, or of objects if some of its elements are a `Dim` or a `Ratio`."""

    array: np.ndarray
    dtype: np.dtype[Any]

    @staticmethod
    def of(values: Any, dtype: Any = None) -> "Known":
        array = np.asarray(values)
        if array.dtype == object:
            array = each(_settled, array)
            if any(isinstance(item, Dim | Ratio) for item in array.flat):
                return Known(array, np.dtype(dtype))
        array = array.astype(dtype or array.dtype, copy=False)
        return Known(array, array.dtype)

    @property
    def is_open(self) -> bool:
        return bool(self.array.dtype == object)


def _settled(item: Element) -> Element:
    if isinstance(item, Ratio) and item.denominator != 0 and not isinstance(item.rounded, Dim):
        if item.rounded is not None:
            return item.rounded / float_sizes.ONE
        whole = item.floor()
        if isinstance(item.numerator, int) and isinstance(item.denominator, int):
            return item.numerator / item.denominator
        if whole * item.denominator == item.numerator:
            return float(whole) if isinstance(whole, int) else Ratio(whole)
    return item.item() if isinstance(item, np.generic) else item


def each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """`function` of each element, as an array of objects."""
    mapped = np.frompyfunc(function, len(arrays), 1)(*(array.astype(object) for array in arrays))
    return np.asarray(mapped, dtype=object)
