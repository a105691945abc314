"""What every node has: a handle, a producer and the flags for export."""

import enum
from typing import TYPE_CHECKING

from tilery.dsl.display import Viewable
from tilery.dsl.errors import ArgumentError
from tilery.dsl.names import Name

if TYPE_CHECKING:
    from tilery.dsl.nodes.filter import Filter


class TrainingPhase(enum.IntEnum):
    """The part of a training step that a node belongs to."""

    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a name must be a string that is not empty, and got {name!r}")
    return name


class Node(Viewable):
    """A value in a graph.

    Attributes:
        filter: The filter that made it. None for inputs, parameters and constants.
        export: Whether a run keeps the value and returns it.
        synchronize: Whether a GPU copies the export to the host within the run. No effect on a CPU.
    """

    __slots__ = ("_handle", "export", "filter", "synchronize")

    def __init__(self, producer: "Filter | None", handle: str | None = None) -> None:
        self.filter = producer
        self.export = False
        self.synchronize = False
        self._handle: Name | None = None if handle is None else checked_name(handle)

    @property
    def handle(self) -> str:
        """Its key in a graph, and in a run's inputs and results."""
        return str(self.naming)

    @handle.setter
    def handle(self, handle: str) -> None:
        self._handle = checked_name(handle)

    @property
    def naming(self) -> Name:
        """What its handle is made from."""
        return self._handle or self._default_naming()

    @naming.setter
    def naming(self, name: Name) -> None:
        self._handle = name

    def _default_naming(self) -> Name:
        assert self.filter is not None
        return self.filter.naming
