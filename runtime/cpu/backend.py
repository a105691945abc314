"""The CPU as a `Backend`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from tilery.dsl.errors import UnsupportedError
from tilery.runtime.building.backend import Backend, Export, Resources
from tilery.runtime.cpu import routine
from tilery.runtime.cpu.execution import CpuExecution
from tilery.runtime.cpu.library import Library, write_objects
from tilery.runtime.cpu.peaks import measure_peaks
from tilery.runtime.cpu.shared_library import write_library
from tilery.runtime.cpu.targets import choose_target
from tilery.runtime.inspection.profile import Peaks
from tilery.runtime.memory.blocks import allocate_block
from tilery.runtime.planning.planned import Planned
from tilery.runtime.system import cache
from tilery.runtime.targets import Server, Target
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.cpu.machine import Cpu, describe, host, why_not_runnable
from tilery.schedules.machine import Machine
from tilery.schedules.program import Program


@dataclass(frozen=True)
class CpuBackend(Backend):
    cpu: Machine

    machine_type: ClassVar[type[Machine]] = Cpu
    exports_open_sizes: ClassVar[bool] = True
    opens_after_fork: ClassVar[bool] = True

    @classmethod
    def open(cls, target: Target, threads: int, server: Server | None, automatic: bool) -> Self:
        if isinstance(target, str):
            return cls(host(threads))
        machine = describe(target, threads, host().cache_bytes)
        if obstacle := why_not_runnable(machine):
            raise UnsupportedError(obstacle)
        return cls(machine)

    @property
    def machine(self) -> Machine:
        return self.cpu

    def build(self, program: Program, on_compiled: Callable[[], None]) -> Library:
        return Library(program, on_compiled)

    def allocate(self, nbytes: int, what: str) -> np.ndarray:
        return allocate_block(nbytes, what)

    def bind(self, planned: Planned, resources: Resources) -> CpuExecution:
        assert isinstance(planned.library, Library)
        return CpuExecution(
            planned,
            planned.library.steps_for(planned.executable),
            resources.views,
            resources.weights,
            resources.pool,
            resources.snapshot.outputs,
            resources.input_arrays,
        )

    def peaks(self) -> Peaks:
        return measure_peaks(self.cpu)

    @staticmethod
    def export_machine(path: Path, target: Target | None, has_max_shapes: bool, own: Machine) -> Machine:
        return choose_target(path, target, own)

    @staticmethod
    def export(export: Export) -> None:
        write_library(export)

    @staticmethod
    def routine_objects(kernels: Mapping[str, KernelCode], machine: Machine) -> dict[str, bytes]:
        with cache.working_folder() as folder:
            names = write_objects(dict(kernels), machine, folder, lambda: None)
            return {symbol: (folder / name).read_bytes() for symbol, name in zip(kernels, names, strict=True)}

    @staticmethod
    def link_routine(objects: Mapping[str, bytes]) -> bytes:
        return routine.link(objects)

    def __str__(self) -> str:
        return str(self.cpu)
