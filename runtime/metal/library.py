"""A program's kernels as Metal source, through the cache, and its steps as dispatches."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tilery.dsl.errors import ShapeError, compiling
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.dsl.symbolic.lazy_tvm import interruptible
from tilery.runtime.cpu.library import preparing_library
from tilery.runtime.metal import modules
from tilery.runtime.metal.device import Device, Held
from tilery.runtime.metal.driver import Binding, Dispatch
from tilery.runtime.system import cache
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.cpu.machine import host
from tilery.schedules.gpu import metal
from tilery.schedules.gpu.limits import INFINITY_BITS, MAX_OPEN_SIZE
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.program import Program, Step

Phases: TypeAlias = Sequence[Mapping[str, Any]]
"""As `metal.translate` gives them."""
Range: TypeAlias = tuple[int, int, int]
"""A buffer's number, an offset in it, and a size."""


def translated(source: KernelCode, in_place: frozenset[int], on_compiled: Callable[[], None]) -> Phases:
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


def functions_in(kernels: Sequence[Phases]) -> dict[str, modules.Function]:
    return {
        phase["name"]: modules.Function(
            len(phase["buffers"]),
            len(phase["buffers"]) + len(phase["sizes"]) + phase["wants_infinity"],
            modules.source_with([phase["text"]]).encode(),
        )
        for phases in kernels
        for phase in phases
    }


def dispatches_of(
    phases: Phases, launches: Sequence[tuple[int, int]], arguments: Sequence[Range | int]
) -> list[Dispatch]:
    """`arguments` are a kernel's inputs, sizes, output and scratch. An empty grid is left out."""
    dispatches = []
    for phase, (groups, threads) in zip(phases, launches, strict=True):
        ranges = {n: given for n in phase["buffers"] if isinstance(given := arguments[n], tuple)}
        sizes = [given for n in phase["sizes"] if isinstance(given := arguments[n], int)]
        if max(sizes, default=0) > MAX_OPEN_SIZE:
            raise ShapeError(f"on Metal an open size is at most {MAX_OPEN_SIZE}, and got {max(sizes)}")
        bindings = tuple(Binding(b, at, size, n in phase["written"]) for n, (b, at, size) in ranges.items())
        constants = (*sizes, INFINITY_BITS) if phase["wants_infinity"] else tuple(sizes)
        if groups:
            dispatches.append(Dispatch(phase["name"], groups, threads, bindings, constants))
    return dispatches


def step_dispatches(
    step: Step, phases: Phases, sizes: Mapping[Symbol, int], places: Sequence[tuple[int, int]]
) -> list[Dispatch]:
    """`places` has a buffer and an offset for each input, for the output, and for each scratch."""
    source, slots = step.code, (*step.inputs, *step.outputs)
    lengths = [*(slot.storage.nbytes for slot in slots), *source.shared_scratch]
    arguments: list[Range | int] = [
        (*at, dims.evaluate(n, sizes)) for at, n in zip(places, lengths, strict=False)
    ]
    arguments[len(step.inputs) : len(step.inputs)] = [sizes[symbol] for symbol in source.symbols]
    return dispatches_of(
        phases, [(dims.evaluate(n, sizes), threads) for n, threads in source.launches], arguments
    )


class GpuLibrary:
    """A program's kernels, loaded on a device.

    Attributes:
        host: The kernels that fold and pack its weights, on the CPU.
    """

    def __init__(self, program: Program, device: Device, on_compiled: Callable[[], None]) -> None:
        self.phases = translate_steps(program, on_compiled)
        self.module = Held(device, "load", modules.serialize(functions_in(list(self.phases.values()))))
        self.host = preparing_library(program, host(), on_compiled)
