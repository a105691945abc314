"""Values that are known at import: constants, and arrays of sizes that follow the inputs' shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilery.dsl.filters.resizing import simplest_fraction
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Dim, Size


@dataclass(frozen=True)
class Ratio:
    """A size after it was cast to a float, and perhaps scaled."""

    above: Size
    below: Size = 1

    @staticmethod
    def of(value: "Element") -> "Ratio":
        if isinstance(value, Ratio):
            return value
        return Ratio(*simplest_fraction(value)) if isinstance(value, float) else Ratio(value)

    def __add__(self, other: "Ratio") -> "Ratio":
        return Ratio(self.above * other.below + other.above * self.below, self.below * other.below)

    def __sub__(self, other: "Ratio") -> "Ratio":
        return self + -other

    def __neg__(self) -> "Ratio":
        return Ratio(-self.above, self.below)

    def __mul__(self, other: "Ratio") -> "Ratio":
        return Ratio(self.above * other.above, self.below * other.below)

    def __truediv__(self, other: "Ratio") -> "Ratio":
        return self * Ratio(other.below, other.above)

    def floor(self) -> Size:
        return -self.above // -self.below if dims.below(self.below, 0) else self.above // self.below

    def truncated(self) -> Size:
        """Rounded towards zero, as a cast and an integer division do."""
        if self.below == 1 or (never_negative(self.above) and never_negative(self.below)):
            return self.floor()
        return dims.maximum(self.floor(), 0) + dims.minimum(-(-self).floor(), 0)


Element: TypeAlias = int | float | Dim | Ratio


def never_negative(size: Size) -> bool:
    """Whether that is certain, given that no input has a negative size."""

    def holds(atom: dims.Atom) -> bool:
        if isinstance(atom, dims.Symbol):
            return True
        return (any if isinstance(atom, dims.Maximum) else all)(map(never_negative, (atom.a, atom.b)))

    if isinstance(size, int):
        return size >= 0
    return all(factor > 0 and all(map(holds, product)) for product, factor in size.terms)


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
    if isinstance(item, Ratio) and item.below != 0:
        whole = item.floor()
        if isinstance(item.above, int) and isinstance(item.below, int):
            return item.above / item.below
        if whole * item.below == item.above:
            return float(whole) if isinstance(whole, int) else Ratio(whole)
    return item.item() if isinstance(item, np.generic) else item


def each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """`function` of each element, as an array of objects."""
    mapped = np.frompyfunc(function, len(arrays), 1)(*(array.astype(object) for array in arrays))
    return np.asarray(mapped, dtype=object)
