"""How a tensor lies in memory."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from tilery.dsl import formats
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size, Symbol

CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class Storage:
    """A tensor as a box within a dense array, which is larger if it is part of a concatenation."""

    shape: Shape
    dtype: str
    encoding: str
    order: tuple[int, ...]
    """The axes from outermost to innermost."""
    whole: Shape
    start: Shape

    @staticmethod
    def dense(shape: Shape, dtype: str, encoding: str, channels_last: bool = False) -> "Storage":
        order = CHANNELS_LAST if channels_last else tuple(range(len(shape)))
        return Storage(shape, dtype, encoding, order, shape, (0,) * len(shape))

    @property
    def array_shape(self) -> Shape:
        return tuple(self.whole[axis] for axis in self.order)

    @property
    def nbytes(self) -> Size:
        return dims.volume(self.whole) * formats.array_dtype(self.encoding).itemsize

    @property
    def long_axes(self) -> list[int]:
        """`order` without the axes of size 1, whose place in it makes no difference."""
        return [axis for axis in self.order if self.whole[axis] != 1]

    @property
    def is_row_major(self) -> bool:
        return self.shape == self.whole and self.long_axes == sorted(self.long_axes)

    def part(self, axis: int, offset: Size, shape: Shape) -> "Storage":
        """The box of that shape which begins `offset` further along an axis."""
        start = tuple(at + offset if a == axis else at for a, at in enumerate(self.start))
        return dataclasses.replace(self, shape=shape, start=start)

    def is_contiguous_along(self, axis: int) -> bool:
        return self.whole[axis] == 1 or self.long_axes[-1] == axis

    def view(self, memory: np.ndarray, sizes: Mapping[Symbol, int]) -> np.ndarray:
        """The tensor in the graph's layout, over the bytes that hold it."""
        dtype = formats.array_dtype(self.encoding)
        shape = dims.evaluate_shape(self.array_shape, sizes)
        array = np.ndarray(shape, dtype, memory).transpose(np.argsort(self.order))
        box = zip(dims.evaluate_shape(self.start, sizes), dims.evaluate_shape(self.shape, sizes), strict=True)
        where: tuple[slice | EllipsisType, ...] = (*(slice(at, at + size) for at, size in box), ...)
        return array[where]
