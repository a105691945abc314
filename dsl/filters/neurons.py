"""Activation functions."""

import math
from dataclasses import dataclass

from tilery.dsl import tensors
from tilery.dsl.filters.arguments import apply, filter_function, number
from tilery.dsl.lazy_tvm import tirx
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Pointwise
from tilery.dsl.tensors import Expr


class Neuron(Pointwise):
    """A function of one floating-point value."""

    def function(self, x: Expr) -> Expr:
        raise NotImplementedError

    def scalar(self, *values: Expr) -> Expr:
        return self.function(*values)


class Relu(Neuron):
    cheap = True

    def function(self, x: Expr) -> Expr:
        return tensors.at_least(x, 0)


@filter_function
def relu(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """`max(x, 0)`. NaN stays NaN."""
    return apply(Relu(), x, name=name)


@dataclass(frozen=True)
class Clip(Neuron):
    low: float
    high: float
    cheap = True

    def function(self, x: Expr) -> Expr:
        return tensors.at_most(tensors.at_least(x, self.low), self.high)


@filter_function
def clip(
    x: ImageNode, min: float | None = None, max: float | None = None, *, name: str | None = None
) -> ImageNode:
    """`x` limited to the range from `min` to `max`, either of which may be None."""
    low = -math.inf if min is None else number("min", min)
    return apply(Clip(low, math.inf if max is None else number("max", max)), x, name=name)


class Sigmoid(Neuron):
    def function(self, x: Expr) -> Expr:
        return tirx.sigmoid(x)


@filter_function
def sigmoid(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """`1 / (1 + exp(-x))`."""
    return apply(Sigmoid(), x, name=name)


class Tanh(Neuron):
    def function(self, x: Expr) -> Expr:
        return tirx.tanh(x)


@filter_function
def tanh(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """The hyperbolic tangent."""
    return apply(Tanh(), x, name=name)
