"""Data sources: objects that supply a filter's parameters, and are read again on reload."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.dsl.checks import checked_epsilon
from tilery.dsl.errors import DTypeError
from tilery.dsl.nodes import Filter, ParameterNode, checked_parameter
from tilery.dsl.symbolic.dims import Shape


def read_role(source: object, role: str, required: bool = True) -> Any:
    """What `source` gives for a role such as "gamma": a method's result, or a plain attribute."""
    value = getattr(source, role, None)
    value = value() if callable(value) else value
    if value is None and required:
        raise DTypeError(f"the data source, a {type(source).__name__}, must have a method {role}()")
    return value


@dataclass(frozen=True)
class ParameterSlot:
    """One parameter that a source fills."""

    handle: str
    shape: Shape
    is_setting: bool

    def checked(self, values: Any) -> np.ndarray:
        role = self.handle.rpartition(".")[2]
        if self.is_setting and role in ("epsilon", "learning_rate"):  # an optimizer's state may be anything
            values = checked_epsilon(values, role)
        return checked_parameter(self.handle, values, self.shape)


@dataclass(frozen=True)
class DataSource:
    """A filter's source, which may be None, and its parameters by role."""

    source: object | None
    slots: Mapping[str, ParameterSlot]

    @staticmethod
    def of(owner: Filter) -> "DataSource":
        slots = {
            role: ParameterSlot(node.handle, node.shape, is_setting=not node.listed)
            for role, node in zip(owner.op.roles, owner.sources[1:], strict=False)
            if isinstance(node, ParameterNode)
        }
        return DataSource(owner.data_source, slots)

    def read(self, include_settings: bool = True) -> dict[str, np.ndarray]:
        """The source's present values, by handle. Settings are optional."""
        arrays = {}
        for role, slot in self.slots.items():
            if self.source is not None and (include_settings or not slot.is_setting):
                values = read_role(self.source, role, required=not slot.is_setting)
                if values is not None:
                    arrays[slot.handle] = slot.checked(values)
        return arrays
