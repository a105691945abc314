"""Descriptions of memory: what an array is for, and how the workspace that holds it behaves."""

import enum
import math
import numbers
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from tilery.dsl.errors import ArgumentError, about
from tilery.dsl.nodes import checked_name

Spill: TypeAlias = Literal["external", "reallocate", "fail"]

CONVOLUTION_WORKSPACE_KEY = "convolution"
"""The helper key under which a caller supplies the buffer that convolutions use for scratch."""


class ArrayType(enum.Enum):
    """What an array is for. A workspace manager chooses a workspace for each."""

    INPUT = enum.auto()
    """The inputs of a run."""
    ACTIVATIONS = enum.auto()
    """The results of forward filters."""
    ACTIVATION_GRAD = enum.auto()
    """The gradients of activations."""
    FF_WORKING_MEM = enum.auto()
    """Scratch within one forward step."""
    BP_WORKING_MEM = enum.auto()
    """Scratch within one backward step."""
    FF_CACHE = enum.auto()
    """States that the forward pass keeps for the backward pass."""
    UPDATER_WORKING_MEM = enum.auto()
    """Scratch of the optimizer."""


def checked_array_type(array_type: object) -> ArrayType:
    """An array type from itself, or its name in any case."""
    if isinstance(array_type, ArrayType):
        return array_type
    if isinstance(array_type, str) and array_type.upper() in ArrayType.__members__:
        return ArrayType[array_type.upper()]
    raise ArgumentError(f"{array_type!r} is not an array type; they are {', '.join(ArrayType.__members__)}")


@dataclass(frozen=True)
class Workspace:
    """The name and configuration of an arena.

    Attributes:
        name: Array types whose workspaces have one name share an arena.
        initial_bytes: The arena is at least this large.
        max_bytes: The size at which `spill` applies. None sets no limit.
        overallocation: Spare room, as a fraction of what is needed. It never passes `max_bytes`.
        spill: What happens to an array that does not fit: "external" gives it a block of its own,
            "reallocate" grows the arena, even past `max_bytes`, and "fail" raises.
    """

    name: str
    initial_bytes: int = 0
    max_bytes: int | None = None
    overallocation: float = 0.0
    spill: Spill = "external"

    def __post_init__(self) -> None:
        with about(f"workspace {checked_name(self.name)!r}"):
            object.__setattr__(self, "initial_bytes", _byte_count("initial_bytes", self.initial_bytes))
            if self.max_bytes is not None:
                object.__setattr__(self, "max_bytes", _byte_count("max_bytes", self.max_bytes))
                if self.initial_bytes > self.max_bytes:
                    raise ArgumentError(
                        f"initial_bytes ({self.initial_bytes}) is more than max_bytes ({self.max_bytes})"
                    )
            spare: object = self.overallocation
            if not isinstance(spare, numbers.Real) or not 0 <= float(spare) < math.inf:
                raise ArgumentError(f"overallocation must be a fraction of 0 or more, and got {spare!r}")
            if self.spill not in get_args(Spill):
                raise ArgumentError(f"spill must be one of {get_args(Spill)}, and got {self.spill!r}")

    def size_for(self, needed: int) -> int:
        """The size of an arena that has to hold `needed` bytes."""
        wanted = max(needed + math.ceil(needed * self.overallocation), self.initial_bytes)
        return wanted if self.max_bytes is None else max(needed, min(wanted, self.max_bytes))


def _byte_count(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise ArgumentError(f"{what} must be a whole number of 0 or more, and got {value!r}")
    return int(value)
