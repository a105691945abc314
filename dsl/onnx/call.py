"""One ONNX node as its converter sees it."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from tilery.dsl.errors import GraphError, UnsupportedError
from tilery.dsl.nodes import ImageNode
from tilery.dsl.onnx.known import Known
from tilery.dsl.onnx.scope import Scope, Value
from tilery.dsl.symbolic.dims import Shape, Size

REQUIRED: Any = object()


class Call:
    """It remembers which attributes were read, so that any other can be refused."""

    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.proto, self.scope, self.opset = proto, scope, scope.opset
        self.output_name = str(next((name for name in proto.output if name), proto.name))
        self.title = f"{proto.op_type} {self.output_name!r}"
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.unread = set(self._attributes)

    def attribute(self, name: str, default: Any = REQUIRED) -> Any:
        self.unread.discard(name)
        if name not in self._attributes:
            if default is REQUIRED:
                raise GraphError(f"lacks the attribute {name!r}")
            return default
        value = onnx.helper.get_attribute_value(self._attributes[name])
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def option(self, name: str, options: Sequence[Any]) -> Any:
        """An attribute with a few supported values, the first of which is its default."""
        value = self.attribute(name, options[0])
        if value not in options:
            raise UnsupportedError(f"{name}={value!r} is not supported, only {', '.join(map(repr, options))}")
        return value

    def ignore(self, *names: str) -> None:
        """Accept attributes that cannot change the result."""
        self.unread -= set(names)

    def has(self, position: int) -> bool:
        return position < len(self.proto.input) and bool(self.proto.input[position])

    def wants(self, position: int) -> bool:
        """Whether the node names this optional output."""
        return position < len(self.proto.output) and bool(self.proto.output[position])

    def _name(self, position: int) -> str:
        if not self.has(position):
            raise GraphError(f"lacks input {position}")
        return str(self.proto.input[position])

    def __getitem__(self, position: int) -> ImageNode:
        return self.scope.node(self._name(position))

    def inputs(self) -> list[ImageNode]:
        return [self[position] for position in range(len(self.proto.input))]

    def value(self, position: int) -> ImageNode | Known:
        return self.scope.tensor(self.scope.values[self._name(position)])

    def varies(self, position: int) -> bool:
        return self._name(position) in self.scope.varying

    def shape(self, position: int) -> Shape:
        """An input's shape, in sizes that follow a resize."""
        value = self.value(position)
        return value.array.shape if isinstance(value, Known) else self.scope.open_shape(value)

    def known(self, position: int) -> Known:
        value = self.value(position)
        if not isinstance(value, Known):
            raise UnsupportedError(
                f"the input {self._name(position)!r} must be a constant or follow from shapes, "
                "and is computed in each run"
            )
        return value

    def array(self, position: int) -> np.ndarray:
        """An input that must be fixed numbers."""
        return self.scope.pinned(self.known(position), self.title)

    def fixed(self, size: Size) -> int:
        """A size that must be a fixed number."""
        return int(self.scope.pinned(Known.of(np.array(size, dtype=object), np.int64), self.title).item())

    def number(self, position: int) -> float | None:
        """An input's value if it is one constant number."""
        value = self.value(position)
        is_number = isinstance(value, Known) and not value.is_open and value.array.size == 1
        return self.array(position).item() if is_number else None

    def sizes(self, position: int, attribute: str = "", default: Any = REQUIRED) -> list[Size]:
        """Integers that may be open, from an input or from the attribute that older opsets had."""
        if self.has(position) or (not attribute and default is REQUIRED):
            return list(self.known(position).array.reshape(-1).tolist())
        found: list[Size] = self.attribute(attribute, default)
        return found

    def integers(self, position: int, attribute: str = "", default: Any = None) -> Any:
        """As `sizes`, but fixed, and None by default."""
        return (
            self.array(position).reshape(-1).tolist()
            if self.has(position)
            else self.attribute(attribute, default)
        )


Outputs: TypeAlias = Value | Sequence[Value]


@dataclass(frozen=True)
class Operator:
    convert: Callable[[Call], Outputs]
    filters: str
    """The DSL functions that do the same, for the manual."""
    settings: Container[int] = ()
    """The inputs that are built into the filter. What they are computed from is not a parameter."""
