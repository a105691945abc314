"""A program's kernels as Metal source, through the cache."""

import json
from collections.abc import Callable

from tilery.dsl.errors import compiling
from tilery.dsl.symbolic.lazy_tvm import interruptible
from tilery.runtime.cpu.library import preparing_library
from tilery.runtime.metal import modules
from tilery.runtime.metal.device import Device, DeviceObject
from tilery.runtime.metal.dispatches import Phases, functions_in
from tilery.runtime.system import cache
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.cpu.machine import host
from tilery.schedules.gpu import metal
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.program import Program, Step


def translated(source: KernelCode, in_place: frozenset[int], on_compiled: Callable[[], None]) -> Phases:
    """A kernel's Metal functions. `in_place` has the inputs that it updates."""

    def translate() -> bytes:
        content = json.dumps(metal.translate(source, in_place, METAL)).encode()
        on_compiled()
        return content

    return list(json.loads(cache.remembered("metal", [metal.name_for(source, in_place, METAL)], translate)))


def translate_steps(program: Program, on_compiled: Callable[[], None]) -> dict[Step, Phases]:
    phases = {}
    for step in program.steps:
        with compiling(step.subject), interruptible():
            phases[step] = translated(step.code, program.updated_inputs(step), on_compiled)
    return phases


class GpuLibrary:
    """A program's kernels, loaded on a device.

    Attributes:
        host: The kernels that fold and pack its weights, on the CPU.
    """

    def __init__(self, program: Program, device: Device, on_compiled: Callable[[], None]) -> None:
        self.phases = translate_steps(program, on_compiled)
        self.module = DeviceObject(
            device, "load", modules.serialize(functions_in(list(self.phases.values())))
        )
        self.host = preparing_library(program, host(), on_compiled)
