"""Rectangular regions of a tensor, and the interval arithmetic that `Op.input_box` is written in."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size

Interval: TypeAlias = tuple[Size, Size]
"""(start, stop): the indices from `start` up to, but not including, `stop`."""
Box: TypeAlias = tuple[Interval, ...]
"""An interval for each axis. The box is empty if any of them is."""


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def replaced(box: Box, axis: int, interval: Interval) -> Box:
    return (*box[:axis], interval, *box[axis + 1 :])


def whole_along(box: Box, axes: Collection[int], shape: Shape) -> Box:
    """`box`, widened to all of `shape` on `axes`."""
    return tuple((0, shape[axis]) if axis in axes else interval for axis, interval in enumerate(box))


def broadcast(box: Box, shape: Shape) -> Box:
    """The part of a tensor of `shape` that NumPy's broadcasting pairs with `box` of a larger one."""
    own = box[len(box) - len(shape) :]
    return tuple((0, 1) if size == 1 else interval for interval, size in zip(own, shape, strict=True))


def shifted(interval: Interval, offset: Size) -> Interval:
    return interval[0] + offset, interval[1] + offset


def scaled(interval: Interval, factor: Size) -> Interval:
    """The elements that an interval of blocks covers, if each block has `factor` of them."""
    return interval[0] * factor, interval[1] * factor


def clipped(interval: Interval, size: Size) -> Interval:
    """The intersection with an axis of that size. It may be empty."""
    start, stop = (dims.minimum(dims.maximum(end, 0), size) for end in interval)
    return start, stop


def clamped(interval: Interval, size: Size) -> Interval:
    """The interval of `tensors.clamp(i, size)` for `i` in `interval`. It is never empty."""
    start, stop = interval
    return dims.minimum(dims.maximum(start, 0), size - 1), dims.minimum(dims.maximum(stop, 1), size)


def quotients(interval: Interval, divisor: Size) -> Interval:
    """The interval of `i // divisor` for `i` in `interval`."""
    return interval[0] // divisor, -(-interval[1] // divisor)


def remainders(interval: Interval, divisor: Size) -> Interval:
    """The smallest interval that holds the values of `i % divisor`."""
    start, stop = interval
    if start == 0:
        return 0, dims.minimum(stop, divisor)
    first, end = quotients(interval, divisor)
    return dims.maximum(start - (end - 1) * divisor, 0), dims.minimum(stop - first * divisor, divisor)


def ravel(box: Sequence[Interval], shape: Shape) -> Interval:
    """The smallest interval that holds the row-major positions of the box."""
    first: Size = 0
    last: Size = 0
    for (start, stop), size in zip(box, shape, strict=True):
        first, last = first * size + start, last * size + stop - 1
    return first, last + 1


def unravel(interval: Interval, shape: Shape) -> Box:
    """The smallest box that holds an interval of row-major positions."""
    if interval == (0, dims.volume(shape)):
        return whole(shape)
    rows = [quotients(interval, dims.volume(shape[axis + 1 :])) for axis in range(len(shape))]
    return (*rows[:1], *map(remainders, rows[1:], shape[1:]))
