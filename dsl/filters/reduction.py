"""Reductions along axes, and softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilery.dsl import dims, tensors
from tilery.dsl.dims import Shape, Size
from tilery.dsl.errors import DTypeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply, filter_function
from tilery.dsl.lazy_tvm import tirx
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Op
from tilery.dsl.tensors import Expr, Index, Tensor


def reduced(
    x: Tensor, axes: tuple[int, ...], over: Callable[[Shape, Callable[[Index], Expr]], Expr]
) -> Tensor:
    """`x` reduced along `axes`, which stay as axes of size 1."""
    box = tuple(x.shape[axis] for axis in axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return tensors.compute(shape, lambda i: over(box, lambda k: x[tensors.replaced(i, axes, k)]))


def _limits(dtype: str) -> tuple[float, float]:
    return (-math.inf, math.inf) if dtype == "float32" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@dataclass(frozen=True)
class Reduce(Op):
    how: str
    """One of sum, mean, prod, max and min."""
    axes: tuple[int, ...]
    keepdims: bool

    @property
    def kind(self) -> str:
        return f"reduce_{self.how}"

    def dtype(self, *dtypes: str) -> str:
        if dtypes[0] == "bool":
            raise DTypeError("needs numbers, and got bool")
        return super().dtype(*dtypes) if self.how == "mean" else dtypes[0]

    def shape(self, *shapes: Shape) -> Shape:
        sizes = enumerate(shapes[0])
        return tuple(1 if a in self.axes else n for a, n in sizes if self.keepdims or a not in self.axes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        lowest, highest = _limits(x.dtype)
        combine, start = {
            "prod": (lambda a, b: a * b, 1),
            "max": (tensors.larger, lowest),
            "min": (tensors.smaller, highest),
        }.get(self.how, (lambda a, b: a + b, 0))
        box = tuple(x.shape[axis] for axis in self.axes)
        kept = [axis for axis in range(len(x.shape)) if self.keepdims or axis not in self.axes]

        def term(i: Index, k: Index) -> Expr:
            return x[tensors.replaced(tensors.replaced((0,) * len(x.shape), kept, i), self.axes, k)]

        total = tensors.compute(shape, lambda i: tensors.fold(combine, start, box, lambda k: term(i, k)))
        if self.how != "mean":
            return total
        return tensors.compute(shape, lambda i: tensors.ratio(total[i], tensors.real(dims.volume(box))))

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return dims.volume(shapes[0])


@dataclass(frozen=True)
class Softmax(Op):
    axes: tuple[int, ...]
    log: bool = False

    @property
    def kind(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        largest = reduced(x, self.axes, tensors.max_over)
        shifted = tensors.compute(shape, lambda i: x[i] - largest.broadcast(i))
        powers = tensors.compute(shape, lambda i: tirx.exp(shifted[i]))
        total = reduced(powers, self.axes, tensors.sum_over)
        if self.log:
            return tensors.compute(shape, lambda i: shifted[i] - tirx.log(total.broadcast(i)))
        return tensors.compute(shape, lambda i: powers[i] / total.broadcast(i))


@filter_function
def softmax(x: ImageNode, axis: int = 1, *, name: str | None = None) -> ImageNode:
    """`exp(x) / Σ exp(x)` along an axis, by default the channels. Large inputs do not overflow."""
    return apply(Softmax((arguments.axis_of(x, axis),)), x, name=name)
