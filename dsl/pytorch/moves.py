"""PyTorch's operators that make, move or index tensors."""

from collections.abc import Sequence
from typing import Any

from tilery.dsl import filters
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arguments import apply, axis_of
from tilery.dsl.filters.composite import counting, number
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.sizes import Count
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx.known import Ratio
from tilery.dsl.operation import broadcast
from tilery.dsl.pytorch.call import Call, Converter, as_node
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Size

_ENDLESS = 2**62


def _full(call: Call, shape: Sequence[Size], value: Any = 0, **_: Any) -> ImageNode:
    return filters.expand(call.one(value), shape)


def _arange(call: Call, start: Any, end: Any, step: Any = 1, **_: Any) -> ImageNode:
    if all(isinstance(value, int | float) for value in (start, end, step)):
        length: Size = int(call.traced.meta["val"].shape[0])
    else:
        length = -((Ratio.of(start) - Ratio.of(end)) / Ratio.of(step)).floor()
    count, stride, first = call.typed(apply(Count(length)), step, start)
    return count * stride + first


def _expand(call: Call, x: ImageNode, shape: Sequence[Size], **_: Any) -> ImageNode:
    wanted = tuple(1 if size == -1 else size for size in shape)
    return x if broadcast(x.shape, wanted) == x.shape else filters.expand(x, wanted)


def _squeeze(call: Call, x: ImageNode, axes: Any = None) -> ImageNode:
    chosen = range(len(x.shape)) if axes is None or not x.shape else [axes] if isinstance(axes, int) else axes
    return filters.squeeze(x, [axis for axis in chosen if x.shape[axis] == 1])


def _slice(call: Call, x: ImageNode, axis: int, start: Any, end: Any, step: int) -> ImageNode:
    end = None if isinstance(end, int) and end >= _ENDLESS else end
    return (
        x if (start or 0, end, step) == (0, None, 1) else filters.strided_slice(x, [start], [end], axis, step)
    )


def _select(call: Call, x: ImageNode, axis: int, index: Size) -> ImageNode:
    if isinstance(index, int):
        return filters.squeeze(filters.strided_slice(x, [index], [index + 1 or None], axis), axis)
    return filters.gather(x, number(index), axis)


def _slice_scatter(
    call: Call, x: ImageNode, new: ImageNode, axis: int, start: Any, end: Any, step: int
) -> ImageNode:
    new, end = as_node(new, x.dtype), None if isinstance(end, int) and end >= _ENDLESS else end
    if step != 1 or 0 in new.shape:
        return filters.scatter(x, _slice(call, apply(Count(x.shape[axis])), 0, start, end, step), new, axis)
    before = [filters.strided_slice(x, [0], [start], axis)] if start else []
    after = [] if end is None else [filters.strided_slice(x, [end], [None], axis)]
    return filters.concat([*before, new, *after], axis) if before or after else new


def _select_scatter(call: Call, x: ImageNode, new: ImageNode, axis: int, index: Size) -> ImageNode:
    return filters.scatter(x, as_node(index, "int64"), as_node(new, x.dtype), axis)


def _concat(call: Call, nodes: Sequence[ImageNode], axis: int) -> ImageNode:
    return filters.concat(call.typed(*([node for node in nodes if node.shape != (0,)] or nodes)), axis)


def _repeat(call: Call, x: ImageNode, repeats: Sequence[Size]) -> ImageNode:
    return filters.tile(filters.unsqueeze(x, range(len(repeats) - len(x.shape))), repeats)


def _roll(call: Call, x: ImageNode, shifts: Sequence[Size], axes: Sequence[int]) -> ImageNode:
    y = x if axes else filters.reshape(x, [-1])
    for shift, axis in zip(shifts, axes or [0], strict=True):
        cut = -shift - -shift // dims.maximum(y.shape[axis], 1) * y.shape[axis]
        if cut != 0:
            y = filters.concat(
                [filters.strided_slice(y, [a], [b], axis) for a, b in ((cut, None), (0, cut))], axis
            )
    return y if axes else filters.reshape(y, x.shape)


def _pad(mode: str) -> Converter:
    def convert(call: Call, x: ImageNode, amounts: Sequence[Size], value: float = 0.0) -> ImageNode:
        pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
        return apply(Pad((*[(0, 0)] * (len(x.shape) - len(pairs)), *pairs), mode, float(value)), x)

    return convert


def _strided(
    call: Call, x: ImageNode, shape: Sequence[Size], strides: Sequence[Size], offset: Any
) -> ImageNode:
    if not (traced := call.traced.args[0].meta["val"]).is_contiguous() or traced.storage_offset() != 0:
        raise UnsupportedError("is supported only on a contiguous tensor")
    if (
        tuple(shape) == x.shape
        and all(
            n == 1 or s == dims.volume(x.shape[a + 1 :])
            for a, (n, s) in enumerate(zip(shape, strides, strict=True))
        )
        and not offset
    ):
        return x
    places = sum((counting(tuple(shape), a) * number(s) for a, s in enumerate(strides)), number(offset or 0))
    return filters.gather(filters.reshape(x, [-1]), places)


def _windows(call: Call, x: ImageNode, axis: int, size: int, step: int) -> ImageNode:
    axis = axis_of(x, axis)
    shape = ((x.shape[axis] - size) // step + 1, size)
    y = filters.gather(x, counting(shape, 0) * step + counting(shape, 1), axis)
    return filters.transpose(y, [*(a for a in range(len(y.shape)) if a != axis + 1), axis + 1])


def _diagonal(call: Call, x: ImageNode, offset: int, down: int, across: int) -> ImageNode:
    down, across = axis_of(x, down), axis_of(x, across)
    rows, columns = x.shape[down], x.shape[across]
    y = filters.transpose(x, [*(a for a in range(len(x.shape)) if a not in (down, across)), down, across])
    count = apply(Count(dims.minimum(rows + min(offset, 0), columns - max(offset, 0))))
    return filters.gather(
        filters.flatten(y, -2),
        count * number(columns + 1) + number(offset if offset > 0 else -offset * columns),
        -1,
    )


class _Indexed:
    """NumPy's advanced indexing, as a gather from the leading axes of `x` in another order."""

    def __init__(self, x: ImageNode, indices: Sequence[ImageNode | None]) -> None:
        by_axis: list[ImageNode | None] = []
        for index in indices:
            if index is None or index.dtype not in ("bool", "uint8"):
                by_axis.append(index)
            else:
                places = filters.nonzero(index)
                by_axis += [filters.gather(places, column, 1) for column in range(len(index.shape))]
        self.given = {axis: index for axis, index in enumerate(by_axis) if index is not None}
        self.order = [*self.given, *(axis for axis in range(len(x.shape)) if axis not in self.given)]
        shape = broadcast(*(index.shape for index in self.given.values()))
        columns = (filters.expand(as_node(index, "int64"), shape) for index in self.given.values())
        self.coordinates = filters.concat([filters.unsqueeze(column, -1) for column in columns], -1)
        first, rank = min(self.given), len(shape)
        before = first if max(self.given) - first < len(self.given) else 0  # neighbours keep their place
        total = len(x.shape) - len(self.given) + rank
        self.result_order = [*range(rank, rank + before), *range(rank), *range(rank + before, total)]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _index(call: Call, x: ImageNode, indices: Sequence[ImageNode | None]) -> ImageNode:
    indexed = _Indexed(x, indices)
    if len(indexed.given) == 1:
        ((axis, index),) = indexed.given.items()
        return filters.gather(x, index, axis)
    return filters.transpose(
        filters.gather_nd(filters.transpose(x, indexed.order), indexed.coordinates), indexed.result_order
    )


def _index_put(
    call: Call, x: ImageNode, indices: Sequence[ImageNode | None], new: ImageNode, accumulate: bool
) -> ImageNode:
    (new,), mask = call.typed(new), indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == "bool" and dims.volume(new.shape) == 1:
        new, mask = filters.reshape(new, ()), filters.unsqueeze(mask, range(len(mask.shape), len(x.shape)))
        return filters.where(mask, x + new if accumulate else new, x)
    indexed = _Indexed(x, indices)
    new = filters.unsqueeze(new, range(max(len(indexed.result_order) - len(new.shape), 0)))
    new = filters.transpose(
        filters.squeeze(new, range(len(new.shape) - len(indexed.result_order))),
        _inverse(indexed.result_order),
    )
    y = filters.scatter_nd(
        filters.transpose(x, indexed.order), indexed.coordinates, new, "sum" if accumulate else "replace"
    )
    return filters.transpose(y, _inverse(indexed.order))


def _scatter(
    call: Call, x: ImageNode, axis: int, indices: ImageNode, new: Any, reduce: str | None = None
) -> ImageNode:
    how = {None: "replace", "add": "sum", "multiply": "prod"}[reduce]
    return filters.scatter_elements(x, indices, call.one(new), axis, how)


def _scatter_reduce(
    call: Call, x: ImageNode, axis: int, indices: ImageNode, new: ImageNode, how: str, include_self: bool
) -> ImageNode:
    own = {"amax": "max", "amin": "min", "mean": "sum"}.get(how, how)
    start = (
        x
        if include_self
        else filters.scatter_elements(x, indices, call.one(tensors.identity_of(own, x.dtype)), axis)
    )
    total = filters.scatter_elements(start, indices, new, axis, own)
    if how != "mean":
        return total
    counts = filters.scatter_elements(
        _full(call, x.shape, int(include_self)), indices, call.one(1), axis, "sum"
    )
    counts = filters.maximum(counts, 1)
    return total / counts if x.dtype == "float32" else (total - total % counts) / counts


def _copy(call: Call, old: ImageNode, new: ImageNode, *_: Any) -> ImageNode:
    return _expand(call, call.one(new), old.shape)


def _embedding(
    call: Call, table: ImageNode, indices: ImageNode, padding: int, by_frequency: bool, _: bool
) -> ImageNode:
    """The padding's row gets no gradient."""
    if by_frequency:
        raise UnsupportedError("scale_grad_by_freq is not supported")
    rows = filters.gather(table, indices)
    if padding < 0:
        return rows
    constant = filters.gather(table, padding)
    constant.stop_gradient = True
    return filters.where(filters.unsqueeze(filters.equal(indices, padding), -1), constant, rows)


CONVERTERS: dict[str, Converter] = {
    **{
        f"{name}_pad{rank}d": _pad(mode)
        for name, mode in (("reflection", "reflect"), ("replication", "edge"))
        for rank in (1, 2, 3)
    },
    **dict.fromkeys(("alias", "clone", "lift_fresh_copy", "_to_copy"), lambda call, x, **_: call.typed(x)[0]),
    **dict.fromkeys(("view.default", "_unsafe_view"), lambda call, x, shape: filters.reshape(x, shape)),
    "arange.start_step": _arange,
    "as_strided": _strided,
    "cat": _concat,
    "col2im": lambda call, x, size, *window: (
        filters.fold(x, size, *window)
        if len(x.shape) == 3
        else filters.squeeze(filters.fold(filters.unsqueeze(x, 0), size, *window), 0)
    ),
    "constant_pad_nd": _pad("constant"),
    "copy": _copy,
    "diagonal": _diagonal,
    "embedding": _embedding,
    "empty": _full,
    "empty_permuted": lambda call, shape, *_, **__: _full(call, shape),
    "empty_strided": lambda call, shape, *_, **__: _full(call, shape),
    "expand": _expand,
    "flip": lambda call, x, axes: filters.strided_slice(x, [None] * len(axes), [None] * len(axes), axes, -1),
    "full": _full,
    "full_like": lambda call, x, value, **_: _full(call, x.shape, value),
    "gather": lambda call, x, axis, indices, **_: filters.gather_elements(x, indices, axis),
    "im2col": lambda call, x, *window: (
        filters.unfold(x, *window)
        if len(x.shape) == 4
        else filters.squeeze(filters.unfold(filters.unsqueeze(x, 0), *window), 0)
    ),
    "index.Tensor": _index,
    "index_put": _index_put,
    "index_select": lambda call, x, axis, indices: filters.gather(x, filters.reshape(indices, [-1]), axis),
    "masked_select": lambda call, x, mask: filters.compress(
        filters.expand(x, mask.shape), filters.expand(mask, x.shape), None
    ),
    "nonzero": lambda call, x: filters.nonzero(x),
    "permute": lambda call, x, order: filters.transpose(x, order),
    "repeat": _repeat,
    "roll": _roll,
    "scalar_tensor": lambda call, value, **_: _full(call, (), value),
    "scatter": _scatter,
    "scatter_add": lambda call, x, axis, indices, new: _scatter(call, x, axis, indices, new, "add"),
    "scatter_reduce": _scatter_reduce,
    "select.int": _select,
    "select_scatter": _select_scatter,
    "slice.Tensor": _slice,
    "slice_scatter": _slice_scatter,
    "split_with_sizes": lambda call, x, sizes, axis: filters.split(x, sizes, axis),
    "squeeze": _squeeze,
    "tril": lambda call, x, diagonal: filters.tril(x, as_node(diagonal, "int64")),
    "triu": lambda call, x, diagonal: filters.triu(x, as_node(diagonal, "int64")),
    "unfold": _windows,
    "unsqueeze": lambda call, x, axis: filters.unsqueeze(x, axis),
}
