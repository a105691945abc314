"""All that can change in a session, as one immutable value."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tilery.dsl.modes import SessionMode
from tilery.dsl.snapshot import Snapshot
from tilery.runtime.building.backend import Backend
from tilery.runtime.execution import Execution
from tilery.runtime.feeding.indices import IndexCheck
from tilery.runtime.memory.session_memory import SessionMemory
from tilery.runtime.parameters import Parameters
from tilery.runtime.planning.planned import Kernels, Planned
from tilery.runtime.resizing import Shapes, Sizing
from tilery.runtime.selection import Selection
from tilery.schedules.machine import Machine
from tilery.schedules.program import Program


@dataclass(frozen=True)
class CachedPlan:
    """A memory plan for one set of shapes and modes, and its packed weights as of `parameters`."""

    planned: Planned
    parameters: Parameters
    weights: list[np.ndarray]
    index_checks: tuple[IndexCheck, ...]


@dataclass(frozen=True)
class State:
    """Everything that a resize, a change of mode or a reload replaces."""

    snapshot: Snapshot
    parameters: Parameters
    modes: frozenset[SessionMode]
    sizing: Sizing
    shapes: Shapes
    """The present shapes, or before the first plan those that are known."""
    selection: Selection
    memory: SessionMemory
    execution: Execution | None = None
    """The present plan, bound to its memory. None before the first plan and after a release."""
    libraries: Mapping[Hashable, tuple[Program, Kernels]] = field(default_factory=dict)
    """Programs and their kernels, by all that decides the code. Only MEMORY_CACHE keeps earlier ones."""
    plans: Mapping[Hashable, CachedPlan] = field(default_factory=dict)
    """Likewise the plans, by the code and all else that decides a plan."""


class StateHolder:
    """A base class that exposes the fields of its `state` as properties."""

    state: State

    @property
    def snapshot(self) -> Snapshot:
        return self.state.snapshot

    @property
    def parameters(self) -> Parameters:
        return self.state.parameters

    @property
    def modes(self) -> frozenset[SessionMode]:
        return self.state.modes

    @property
    def sizing(self) -> Sizing:
        return self.state.sizing

    @sizing.setter
    def sizing(self, sizing: Sizing) -> None:
        self.state = replace(self.state, sizing=sizing)

    @property
    def shapes(self) -> Shapes:
        return self.state.shapes

    @property
    def execution(self) -> Execution | None:
        return self.state.execution

    @property
    def backend(self) -> Backend:
        return self.state.selection.backend

    @property
    def machine(self) -> Machine:
        return self.backend.machine

    @property
    def target(self) -> str:
        return str(self.backend)

    @property
    def reason(self) -> str:
        return self.state.selection.reason

    @property
    def reserved_bytes(self) -> int:
        return self.state.memory.reserved_bytes

    @property
    def is_sized(self) -> bool:
        return len(self.shapes) == len(self.snapshot.inputs)
