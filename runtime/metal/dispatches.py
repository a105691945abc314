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
from tilery.schedules.program import Program, Step
from tilery.schedules.tiles import PlaceTile

Phases: TypeAlias = Sequence[Mapping[str, Any]]
"""As the translation to Metal gives them."""
Range: TypeAlias = tuple[int, int, int]
"""A buffer's number, an offset in it, and a size."""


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


def tile_loops(program: Program, sizes: Mapping[Symbol, int]) -> dict[range, int]:
    """The steps of each loop over tiles, which are the only loops on a GPU, and its turns."""
    turns = {}
    for first, last in sorted(program.loops):
        ops = (step.definition.stages[-1].op for step in program.steps[first:last])
        tiles = next(op.tiles for op in ops if isinstance(op, PlaceTile))
        turns[range(first, last + 1)] = dims.evaluate(tiles, sizes)
    return turns


def unrolled(program: Program, sizes: Mapping[Symbol, int]) -> list[range]:
    """The steps of one run, in stretches. A loop's stretch comes once for each tile."""
    stretches, start = [], 0
    for steps, turns in tile_loops(program, sizes).items():
        stretches += [range(start, steps.start), *[steps] * turns]
        start = steps.stop
    return [*stretches, range(start, len(program.steps))]


def step_dispatches(
    step: Step,
    phases: Phases,
    arguments: Arguments,
    sizes: Mapping[Symbol, int],
    addresses: Mapping[int, tuple[int, int]],
) -> list[Dispatch]:
    """`addresses` has, for each of the executable's buffers, a device buffer's number and an offset."""
    buffers = (place.buffer for place in arguments if isinstance(place, Place))
    spare = next(buffer for buffer in buffers if buffer is not None)  # even empty scratch must be bound

    def located(argument: Place | OpenSize | Count) -> Range | int:
        assert not isinstance(argument, Count)
        if isinstance(argument, OpenSize):
            return argument.value
        number, start = addresses[spare if argument.buffer is None else argument.buffer]
        return number, start + argument.offset, argument.nbytes

    launches = [(dims.evaluate(groups, sizes), threads) for groups, threads in step.code.launches]
    return dispatches_of(phases, launches, list(map(located, arguments)))
