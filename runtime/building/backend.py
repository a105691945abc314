"""What the compiler, the tuner and a profile ask of a backend."""

import abc
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic.dims import Symbol
from tilery.runtime.building.layout import ExportLayout
from tilery.runtime.execution import Execution
from tilery.runtime.inspection.profile import Peaks, Profile
from tilery.runtime.planning.planned import Kernels, Planned
from tilery.runtime.system.native import Pool
from tilery.runtime.targets import Server, Target
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.machine import Machine
from tilery.schedules.program import Program


@dataclass(frozen=True)
class Resources:
    """What a session runs a plan on.

    Attributes:
        views: For each of the plan's buffers, a slice of a block from `Backend.allocate`.
        input_arrays: The arrays that the inputs' allocator functions gave.
        previous: The session's last execution, if it was on the same backend.
    """

    views: list[Any]
    weights: list[np.ndarray]
    pool: Pool
    snapshot: Snapshot
    input_arrays: Mapping[str, np.ndarray]
    previous: Execution | None


@dataclass(frozen=True)
class Export:
    """An export that is ready to be written.

    Attributes:
        manifest: The entries that the exports of all backends have.
        first_sizes: The open sizes that it starts at.
        prefix: What its C names start with.
    """

    layout: ExportLayout
    manifest: Mapping[str, Any]
    first_sizes: Mapping[Symbol, int]
    path: Path
    target: Target | None
    prefix: str
    on_compiled: Callable[[], None]


class Backend(Hashable, Protocol):
    """A kind of processor. An instance is one device, and `str` gives a session's `target`.

    Instances key a session's caches, so two for the same machine and device must be equal. Static methods
    need no device, since exports and tuning may be for another computer.

    Attributes:
        machine_type: The class of its machines, which holds its rules.
        exports_open_sizes: Whether an export can be resized.
        opens_after_fork: Whether a forked process can open it.
    """

    machine_type: ClassVar[type[Machine]]
    exports_open_sizes: ClassVar[bool]
    opens_after_fork: ClassVar[bool]

    @classmethod
    @abc.abstractmethod
    def open(cls, target: Target, threads: int, server: Server | None, automatic: bool) -> Self:
        """The device for a target, or `UnsupportedError`. `automatic` is set under BACKEND_AUTO."""

    @property
    @abc.abstractmethod
    def machine(self) -> Machine:
        """What to schedule kernels for."""

    @property
    def caveat(self) -> str | None:
        """What the device lacks, for `session.target_reason`."""
        return None

    @abc.abstractmethod
    def build(self, program: Program, on_compiled: Callable[[], None]) -> Kernels:
        """Compile and load the kernels. `on_compiled` is called for each that the cache lacked."""

    @abc.abstractmethod
    def allocate(self, nbytes: int, what: str) -> Any:
        """A block of bytes that has a `size`, and can be sliced and assigned to."""

    def collect(self) -> None:
        """Give back now the memory that has been dropped."""
        return

    @abc.abstractmethod
    def bind(self, planned: Planned, resources: Resources) -> Execution:
        """Map the executable's buffers to addresses, and return what runs it."""

    def peaks(self) -> Peaks | None:
        """The measured limits against which a profile rates each step."""
        return None

    def completed(self, profile: Profile, execution: Execution) -> Profile:
        """The profile, with what only this backend knows. The execution is still bound to its inputs."""
        return profile

    @staticmethod
    @abc.abstractmethod
    def export_machine(path: Path, target: Target | None, has_max_shapes: bool, own: Machine) -> Machine:
        """What an export is for, or `ArgumentError`. `own` is the session's CPU, or this one."""

    @staticmethod
    @abc.abstractmethod
    def export(export: Export) -> None:
        """Write its files. A failure must leave the old ones whole."""

    @staticmethod
    @abc.abstractmethod
    def routine_objects(kernels: Mapping[str, KernelCode], machine: Machine) -> dict[str, bytes]:
        """For the tuner: by symbol, each kernel in the form that the backend's loader takes."""

    @staticmethod
    def link_routine(objects: Mapping[str, bytes]) -> bytes | None:
        """The objects linked for this system, if loading would otherwise have to do that."""
        return None
