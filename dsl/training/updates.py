"""The nodes whose values parameters take at the end of a step."""

import math
from dataclasses import dataclass

import numpy as np

from tilery.dsl import formats
from tilery.dsl.filters.arguments import apply
from tilery.dsl.nodes import ImageNode, ParameterNode, TrainingPhase
from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr
from tilery.dsl.training.gradients import Namer

_LARGEST_COUNT = 2**24
"""A float32 stops counting here."""


class Update(Pointwise, stored_as="Update"):
    """Reads the old value, its own inputs, and last the loss. Unless that is finite, nothing changes."""

    def next(self, old: Expr, *values: Expr) -> Expr:
        raise NotImplementedError

    def scalar(self, *values: Expr) -> Expr:
        old, *others, loss = values
        return tensors.select(tirx.abs(loss) < tensors.constant(math.inf), self.next(old, *others), old)


@dataclass(frozen=True)
class CountSteps(Update, stored_as="CountSteps"):
    wraps: bool

    def next(self, old: Expr, *values: Expr) -> Expr:
        return tensors.select(old < _LARGEST_COUNT, old + 1, 0) if self.wraps else old + 1


@dataclass(frozen=True)
class Average(Update, stored_as="Average"):
    """Moves by a `share` of the way to a new value, or to its square."""

    share: float
    squared: bool = False

    def next(self, old: Expr, *values: Expr) -> Expr:
        (new,) = values
        return old * (1 - self.share) + (new * new if self.squared else new) * self.share


class Updates:
    """Collects a step's updates.

    Attributes:
        next: The node whose value each parameter takes.
    """

    def __init__(self, loss: ImageNode, namer: Namer) -> None:
        self.next: dict[ImageNode, ImageNode] = {}
        self._loss, self._namer = loss, namer

    def named(self, node: ImageNode, name: str) -> ImageNode:
        return self._namer(node, name, TrainingPhase.UPDATE)

    @staticmethod
    def setting(handle: str, shape: Shape, value: float = 0.0) -> ParameterNode:
        """A parameter that is not among the weights."""
        sizes = dims.evaluate_shape(shape, {})
        node = ParameterNode(
            lambda _: formats.frozen_array(np.full(sizes, value, np.float32)), shape, handle=handle
        )
        node.listed = False
        return node

    def assign(self, parameter: ImageNode, op: Update, *sources: ImageNode) -> ImageNode:
        """The parameter's next value. A second update of one parameter follows on from the first."""
        old = self.next.get(parameter, parameter)
        self.next[parameter] = self.named(apply(op, old, *sources, self._loss), f"{old.handle}.next")
        return self.next[parameter]

    def state(self, parameter: ImageNode, role: str, op: Update, *sources: ImageNode) -> ImageNode:
        """The next value of a new array that is shaped like `parameter`, and starts at zero."""
        return self.assign(self.setting(f"{parameter.handle}.{role}", parameter.shape), op, *sources)
