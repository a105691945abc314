"""Translated kernels as Metal functions, and their calls as dispatches."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tilery.dsl.errors import ShapeError
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.runtime.metal import modules
from tilery.runtime.metal.driver import Binding, Dispatch
from tilery.runtime.planning.executable import Arguments, Count, OpenSize, Place
from tilery.schedules.gpu.limits import INFINITY_BITS, MAX_OPEN_SIZE
from tilery.schedules.program import Step

Phases: TypeAlias = Sequence[Mapping[str, Any]]
"""A kernel in Metal: one function for each of its parallel loops, as `gpu.metal.translate` describes it."""
BufferRange: TypeAlias = tuple[int, int, int]
"""A buffer's number, an offset in it, and a size."""


def functions_in(kernels: Sequence[Phases]) -> dict[str, modules.Function]:
    """The functions of these kernels, by name."""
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
    phases: Phases, launches: Sequence[tuple[int, int]], arguments: Sequence[BufferRange | int]
) -> list[Dispatch]:
    """The dispatches of one call of a kernel. One whose grid is empty is left out.

    Args:
        launches: For each function, its threadgroups and the threads in each.
        arguments: The kernel's inputs, sizes, outputs and scratch.
    """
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
    step: Step,
    phases: Phases,
    arguments: Arguments,
    sizes: Mapping[Symbol, int],
    addresses: Mapping[int, tuple[int, int]],
) -> list[Dispatch]:
    """The dispatches of one step of an executable.

    Args:
        addresses: For each of the executable's buffers, a device buffer's number and an offset in it.
    """
    buffers = (place.buffer for place in arguments if isinstance(place, Place))
    spare = next(buffer for buffer in buffers if buffer is not None)  # even empty scratch must be bound

    def located(argument: Place | OpenSize | Count) -> BufferRange | int:
        assert not isinstance(argument, Count)
        if isinstance(argument, OpenSize):
            return argument.value
        number, start = addresses[spare if argument.buffer is None else argument.buffer]
        return number, start + argument.offset, argument.nbytes

    launches = [(dims.evaluate(groups, sizes), threads) for groups, threads in step.code.launches]
    return dispatches_of(phases, launches, list(map(located, arguments)))
