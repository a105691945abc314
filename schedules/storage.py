"""How a tensor lies in memory."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from tilery.dsl import formats
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size, Symbol
from tilery.dsl.symbolic.tensors import Index


def channels_last(rank: int) -> tuple[int, ...]:
    """The order NHWC, for any number of spatial axes."""
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


@dataclass(frozen=True)
class Storage:
    """A tensor as an offset and strides within a dense array, which it may share with others.

    Element `i` of an axis lies at `start + i * step` along that axis of the array.
    """

    shape: Shape
    dtype: str
    encoding: str
    order: tuple[int, ...]
    """The axes from outermost to innermost."""
    whole: Shape
    """The array's shape, with its axes in the tensor's order."""
    start: Shape
    step: tuple[int, ...]

    @staticmethod
    def dense(shape: Shape, dtype: str, encoding: str, order: tuple[int, ...] = ()) -> "Storage":
        """A tensor that fills its own array. By default it is row-major."""
        order = order or tuple(range(len(shape)))
        return Storage(shape, dtype, encoding, order, shape, (0,) * len(shape), (1,) * len(shape))

    @property
    def array_shape(self) -> Shape:
        """The array's shape in memory order."""
        return tuple(self.whole[axis] for axis in self.order)

    @property
    def nbytes(self) -> Size:
        return dims.volume(self.whole) * formats.array_dtype(self.encoding).itemsize

    @property
    def long_axes(self) -> list[int]:
        """`order` without the axes of size 1, whose place in it makes no difference."""
        return [axis for axis in self.order if self.whole[axis] != 1]

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its array, and not reversed along any axis."""
        return self.shape == self.whole and set(self.step) <= {1}

    @property
    def is_row_major(self) -> bool:
        return self.is_whole and self.long_axes == sorted(self.long_axes)

    def part(self, axis: int, offset: Size, shape: Shape, step: int = 1) -> "Storage":
        """The view of that shape which takes every `step`th element of an axis, from `offset` on."""
        start, steps = list(self.start), list(self.step)
        start[axis] += offset * steps[axis]
        steps[axis] *= step
        return dataclasses.replace(self, shape=shape, start=tuple(start), step=tuple(steps))

    def transposed(self, axes: tuple[int, ...]) -> "Storage":
        """The view whose axis `i` is this one's `axes[i]`."""
        shape, whole, start = (
            tuple(sizes[a] for a in axes) for sizes in (self.shape, self.whole, self.start)
        )
        order, step = tuple(map(axes.index, self.order)), tuple(self.step[a] for a in axes)
        return Storage(shape, self.dtype, self.encoding, order, whole, start, step)

    def in_array(self, index: Index) -> Index:
        """Where an element is in the array, with the axes still in the tensor's order."""
        axes = zip(index, self.start, self.step, strict=True)
        return tuple(tensors.size(i) * step + tensors.size(start) for i, start, step in axes)

    def is_contiguous_along(self, axis: int) -> bool:
        return self.whole[axis] == 1 or (self.long_axes[-1] == axis and self.step[axis] == 1)

    def view(self, memory: np.ndarray, sizes: Mapping[Symbol, int]) -> np.ndarray:
        """The tensor in the graph's layout, over the bytes that hold it. Its steps must be 1."""
        dtype = formats.array_dtype(self.encoding)
        shape = dims.evaluate_shape(self.array_shape, sizes)
        array = np.ndarray(shape, dtype, memory).transpose(np.argsort(self.order))
        box = zip(dims.evaluate_shape(self.start, sizes), dims.evaluate_shape(self.shape, sizes), strict=True)
        where: tuple[slice | EllipsisType, ...] = (*(slice(at, at + size) for at, size in box), ...)
        return array[where]

    def __str__(self) -> str:
        order = "".join(map(str, self.order))
        names = {channels_last(4): "NHWC", tuple(sorted(self.order)): "row-major"}
        layout = names.get(self.order, f"axes {order}")
        place = "" if self.is_whole else f", from {self.start} of {self.whole}"
        steps = "" if set(self.step) <= {1} else f" in steps of {self.step}"
        return f"{self.encoding}, {layout}{place}{steps}"
