"""Metal as a `Backend`."""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from tilery.dsl.errors import ArgumentError, SessionError, UnsupportedError
from tilery.runtime.building.backend import Backend, Export, Resources
from tilery.runtime.execution import Execution
from tilery.runtime.inspection.profile import Profile
from tilery.runtime.metal import bundle
from tilery.runtime.metal.device import Device, DeviceMemory
from tilery.runtime.metal.discovery import EMULATED, find_device
from tilery.runtime.metal.execution import GpuExecution
from tilery.runtime.metal.library import GpuLibrary, translated
from tilery.runtime.metal.probe import has_simd_groups
from tilery.runtime.metal.profile import GpuProfile
from tilery.runtime.planning.planned import Planned
from tilery.runtime.targets import Server, Target
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.gpu.machine import EMULATED_METAL, METAL, Gpu
from tilery.schedules.machine import Machine
from tilery.schedules.program import Program


@dataclass(frozen=True)
class MetalBackend(Backend):
    gpu: Gpu
    device: Device

    machine_type: ClassVar[type[Machine]] = Gpu
    exports_open_sizes: ClassVar[bool] = False
    opens_after_fork: ClassVar[bool] = False

    @classmethod
    def open(cls, target: Target, threads: int, server: Server | None, automatic: bool) -> Self:
        options = {"kind": target} if isinstance(target, str) else target
        emulated = options["kind"] == EMULATED
        if emulated and automatic:
            raise UnsupportedError("BACKEND_AUTO never chooses the emulator")
        device = find_device(emulated, server)
        gpu = EMULATED_METAL if device.emulated else METAL
        is_basic = not has_simd_groups(device) or options.get("thread_warp_size") == 1
        return cls(gpu.basic if is_basic else gpu, device)

    @property
    def machine(self) -> Machine:
        return self.gpu

    @property
    def caveat(self) -> str | None:
        if has_simd_groups(self.device):
            return None
        return "this GPU has no SIMD-group matrices, and gets the basic kernels"

    def build(self, program: Program, on_compiled: Callable[[], None]) -> GpuLibrary:
        return GpuLibrary(program, self.device, on_compiled)

    def allocate(self, nbytes: int, what: str) -> DeviceMemory:
        return self.device.allocate(nbytes, what)

    def collect(self) -> None:
        with contextlib.suppress(SessionError):  # a device that is lost holds nothing
            self.device.collect()

    def bind(self, planned: Planned, resources: Resources) -> GpuExecution:
        library, previous = planned.library, resources.previous
        assert isinstance(library, GpuLibrary)
        return GpuExecution(
            planned,
            library.module,
            library.phases,
            resources.views,
            resources.weights,
            resources.snapshot,
            resources.input_arrays,
            previous.uploads if isinstance(previous, GpuExecution) else {},
        )

    def completed(self, profile: Profile, execution: Execution) -> GpuProfile:
        assert isinstance(execution, GpuExecution)
        dispatches = tuple(execution.describe_dispatches())
        return GpuProfile(profile.steps, profile.peaks, dispatches, is_timed=not self.device.emulated)

    @staticmethod
    def export_machine(path: Path, target: Target | None, has_max_shapes: bool, own: Machine) -> Machine:
        if target not in (None, *bundle.SDKS) or has_max_shapes:
            raise ArgumentError("a Metal export takes target 'metal' or 'metal-ios', and no max_shapes")
        return METAL

    @staticmethod
    def export(export: Export) -> None:
        target = str(export.target or "metal")
        bundle.write_bundle(export.layout, export.manifest, export.path, target, export.on_compiled)

    @staticmethod
    def routine_objects(kernels: Mapping[str, KernelCode], machine: Machine) -> dict[str, bytes]:
        """In place of object code, the JSON of each kernel's Metal functions and their grids."""
        return {
            symbol: json.dumps(
                {"phases": translated(code, frozenset(), lambda: None), "launches": code.launches}
            ).encode()
            for symbol, code in kernels.items()
        }

    def __str__(self) -> str:
        return str(self.device)
