"""Nodes that hold an array: constants and parameters."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import ShapeError, about
from tilery.dsl.module_state import Entry
from tilery.dsl.names import AutomaticName, Name, derived
from tilery.dsl.nodes.base import Node
from tilery.dsl.nodes.images import ImageNode
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape

if TYPE_CHECKING:
    from tilery.dsl.nodes.filter import Filter


class ConstantNode(ImageNode):
    """A fixed array that is part of the graph. Setting `trainable` makes a parameter of it."""

    __slots__ = ("label", "trainable", "value")

    def __init__(self, value: np.ndarray, handle: str | None = None) -> None:
        super().__init__(None, value.shape, value.dtype.name, handle)
        self.value = value
        self.trainable = False
        self.label = AutomaticName("constant")
        """Its handle if it was given none. `Graph` makes these unique."""

    def _default_naming(self) -> Name:
        return self.label


class ParameterNode(ImageNode):
    """An array that a session can replace without compiling.

    Attributes:
        owner: The filter that created it, after which it is named.
        role: What it is to that filter, such as "weight".
        listed: False for settings such as epsilon, which reload but are not among the weights.
        trainable: Whether training may change it.
        entry: Its place in the `state_dict` of the PyTorch module that it comes from.
    """

    __slots__ = ("_seeded_by", "_value", "entry", "listed", "owner", "role", "trainable")

    def __init__(
        self,
        value: np.ndarray | Callable[[str], np.ndarray],
        shape: Shape,
        role: str = "",
        handle: str | None = None,
    ) -> None:
        super().__init__(None, shape, "float32", handle)
        self.owner: Filter | None = None
        self.role = role
        self.listed = True
        self.entry: Entry | None = None
        self.trainable = True
        self._value = value
        self._seeded_by: str | None = None

    @property
    def value(self) -> np.ndarray:
        """A read-only array. Assigning another of the same shape changes later compiles."""
        return self._drawn(self.handle)  # late, so that a graph has settled the name that seeds it

    @value.setter
    def value(self, values: Any) -> None:
        self._value = checked_parameter(self.handle, values, self.shape)

    def _drawn(self, seed: str) -> np.ndarray:
        value = self._value
        if callable(value):
            value = value(seed)
            self._value, self._seeded_by = value, seed
        return value

    def differ_from(self, twin: "ParameterNode") -> None:
        """Keep two randomly initialized parameters from getting the same values.

        A parameter's name is its seed. If `twin` was initialized under this one's name and then renamed,
        this one is seeded with the twin's new name.
        """
        if twin._seeded_by == self.handle:
            self._drawn(twin.handle)

    def _default_naming(self) -> Name:
        return derived(self.owner.naming, f".{self.role}") if self.owner else self.role


def is_listed(node: Node) -> TypeGuard[ParameterNode | ConstantNode]:
    """Whether it is one of `graph.parameters`, and not a setting or a fixed constant."""
    if isinstance(node, ConstantNode):
        return node.trainable and node.dtype == "float32"
    return isinstance(node, ParameterNode) and node.listed


def checked_parameter(name: str, values: Any, shape: Shape) -> np.ndarray:
    with about(f"parameter {name!r}"):
        array = formats.frozen_array(values, "float32")
        if array.shape != shape:
            raise ShapeError(f"must have shape {dims.show(shape)}, and got {array.shape}")
    return array
