"""`node[...]`: NumPy's basic indexing, composed of slices, gathers and reshapes."""

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

from tilery.dsl.errors import ArgumentError, ShapeError, UnsupportedError
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape

Tensor = TypeVar("Tensor")


def subscripted(
    x: Tensor, shape: Shape, key: object, filters: Callable[[str], Callable[..., Tensor]]
) -> Tensor:
    """`x[key]`. `filters` gives the public filter function of a name."""
    items = _spelled_out(key, shape)
    ranges: dict[int, slice] = {}
    gathered: dict[int, int] = {}
    squeezed: list[int] = []
    for axis, item in enumerate(item for item in items if item is not None):
        size = shape[axis]
        if isinstance(item, slice):
            ranges |= {} if item == slice(None) else {axis: item}
        elif not isinstance(
            size, int
        ):  # a slice would clamp the index, and a gather checks it at each resize
            gathered[axis] = item
        elif -size <= item < size:
            ranges[axis] = slice(item, item + 1 or None)
            squeezed.append(axis)
        else:
            raise ShapeError(f"index {item} is out of range for axis {axis} of {dims.show(shape)}")
    if ranges:
        starts, stops = [r.start for r in ranges.values()], [r.stop for r in ranges.values()]
        steps = [1 if r.step is None else r.step for r in ranges.values()]
        x = filters("strided_slice")(x, starts, stops, list(ranges), steps)
    for axis in sorted([*gathered, *squeezed], reverse=True):
        x = filters("gather")(x, gathered[axis], axis) if axis in gathered else filters("squeeze")(x, axis)
    kept = [item for item in items if not isinstance(item, int)]
    added = [axis for axis, item in enumerate(kept) if item is None]
    return filters("unsqueeze")(x, added) if added else x


def _spelled_out(key: Any, shape: Shape) -> list[int | slice | None]:
    """An int or a slice for every axis, and None for each new one."""
    items = [_checked(item) for item in (key if isinstance(key, tuple) else [key])]
    if items.count(...) > 1:
        raise ArgumentError("an index can have only one `...`")
    count = sum(isinstance(item, int | slice) for item in items)
    if count > len(shape):
        raise ShapeError(f"{count} indices are too many for shape {dims.show(shape)}")
    place = items.index(...) if ... in items else len(items)
    return [*items[:place], *[slice(None)] * (len(shape) - count), *items[place + 1 :]]


def _checked(item: object) -> Any:
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    if item is None or item is ... or isinstance(item, slice):
        return item
    raise UnsupportedError(
        f"an index must be an integer, a slice, None or `...`, and got {type(item).__name__}; "
        "write ty.gather(node, indices, axis) for indices, or ty.compress(node, mask, axis) for a mask"
    )
