"""PyTorch's reductions, scans and sorts."""

import math
from collections.abc import Callable
from typing import Any

from tilery.dsl import filters
from tilery.dsl.filters.arguments import apply, axes_of, axis_of
from tilery.dsl.filters.composite import number
from tilery.dsl.filters.reduction import FirstExtreme
from tilery.dsl.nodes import ImageNode
from tilery.dsl.pytorch.call import Call, Converter, as_node
from tilery.dsl.symbolic import dims

Function = Callable[..., ImageNode]


def _axes(x: ImageNode, axes: Any) -> tuple[int, ...]:
    return axes_of(x, None if axes in (None, []) or not x.shape else axes)


def _reduction(function: Function) -> Converter:
    def convert(call: Call, x: ImageNode, axes: Any = None, keepdim: bool = False, **_: Any) -> ImageNode:
        values = as_node(as_node(x, call.dtype), "uint8" if call.dtype == "bool" else call.dtype)
        return as_node(function(values, _axes(x, axes), keepdim), call.dtype)

    return convert


def _position(function: Function) -> Converter:
    def convert(call: Call, x: ImageNode, axis: int | None, keepdim: bool) -> ImageNode:
        x = as_node(x, "uint8") if x.dtype == "bool" else x
        if axis is not None:
            return function(x, axis, keepdim)
        return filters.reshape(function(filters.reshape(x, [-1]), 0), [1] * len(x.shape) * keepdim)

    return convert


def _extreme(how: str) -> Converter:
    def convert(call: Call, x: ImageNode, axis: int, keepdim: bool) -> list[ImageNode]:
        values = as_node(x, "uint8") if x.dtype == "bool" else x
        best = apply(FirstExtreme(how, (axis_of(x, axis),), keepdim), values)
        return [
            as_node(best, x.dtype),
            (filters.argmax if how == "max" else filters.argmin)(values, axis, keepdim),
        ]

    return convert


def _variance(call: Call, x: ImageNode, axes: Any, correction: Any, keepdim: bool) -> list[ImageNode]:
    chosen, lost = _axes(x, axes), 1 if correction is None else correction
    centred = x - filters.reduce_mean(x, chosen, True)
    variance = filters.reduce_mean(centred * centred, chosen, keepdim)
    count = number(dims.volume(tuple(x.shape[axis] for axis in chosen)), "float32")
    return [
        variance * (count / filters.relu(count - lost)) if lost else variance,
        filters.reduce_mean(x, chosen, keepdim),
    ]


def _norm(call: Call, x: ImageNode, order: float, axes: Any, keepdim: bool, **_: Any) -> ImageNode:
    chosen = _axes(x, axes)
    if math.isinf(order):
        return (filters.reduce_max if order > 0 else filters.reduce_min)(abs(x), chosen, keepdim)
    if order == 2:
        return filters.sqrt(filters.reduce_sum(x * x, chosen, keepdim))
    terms = filters.power(abs(x), order) if order else as_node(filters.not_equal(x, 0), "float32")
    return filters.power(filters.reduce_sum(terms, chosen, keepdim), 1 / (order or 1))


def _sort(call: Call, x: ImageNode, axis: int = -1, descending: bool = False) -> list[ImageNode]:
    order = filters.argsort(x, axis, descending)
    return [filters.gather_elements(x, order, axis), order]


def _unique(call: Call, x: ImageNode, *_: Any) -> list[ImageNode | None]:
    values, _firsts, inverse, counts = filters.unique(x)
    return [
        values,
        filters.reshape(inverse, x.shape) if call.wants(1) else None,
        counts if call.wants(2) else None,
    ]


CONVERTERS: dict[str, Converter] = {
    "_log_softmax": lambda call, x, axis, _: filters.log_softmax(x, axis),
    "_softmax": lambda call, x, axis, _: filters.softmax(x, axis),
    "_unique2": _unique,
    "amax": _reduction(filters.reduce_max),
    "amin": _reduction(filters.reduce_min),
    "any": _reduction(filters.reduce_max),
    "argmax": _position(filters.argmax),
    "argmin": _position(filters.argmin),
    "cumprod": lambda call, x, axis, **_: filters.cumprod(call.one(x), axis),
    "cumsum": lambda call, x, axis, **_: filters.cumsum(call.one(x), axis),
    "linalg_vector_norm": _norm,
    "logcumsumexp": lambda call, x, axis: filters.log_cumsum_exp(x, axis),
    "logsumexp": _reduction(filters.reduce_log_sum_exp),
    "max.default": _reduction(filters.reduce_max),
    "max.dim": _extreme("max"),
    "mean": _reduction(filters.reduce_mean),
    "min.default": _reduction(filters.reduce_min),
    "min.dim": _extreme("min"),
    "prod": _reduction(filters.reduce_prod),
    "sort.default": _sort,
    "sort.stable": lambda call, x, stable, dim, descending: _sort(call, x, dim, descending),
    "sum": _reduction(filters.reduce_sum),
    "topk": lambda call, x, k, axis, largest, _: filters.top_k(x, k, axis, largest),
    "var.correction": lambda call, x, axes, **options: _variance(call, x, axes, **options)[0],
    "var_mean.correction": _variance,
}
