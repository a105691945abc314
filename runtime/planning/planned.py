"""A program made ready for one set of shapes and modes, short of the memory to run in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tilery.dsl.display import exact_bytes, show_bytes
from tilery.dsl.errors import MemoryLimitError, ShapeError
from tilery.dsl.limits import MAX_TENSOR_BYTES
from tilery.dsl.modes import SessionMode
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.runtime.cpu.library import Library
from tilery.runtime.memory.blocks import require_memory
from tilery.runtime.memory.plan import Plan
from tilery.runtime.metal.library import GpuLibrary
from tilery.runtime.planning.needs import Needs, find_needs
from tilery.runtime.planning.placement import make_plan
from tilery.runtime.system.native import Argument, Steps
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.program import Program


@dataclass(frozen=True, eq=False)
class Planned:
    """Immutable, so clones and the cache of plans share it.

    The table's bases are zero, then the plan's buffers, then the homes outside the plan.
    """

    program: Program
    library: "Library | GpuLibrary"
    shapes: Mapping[str, tuple[int, ...]]
    sizes: Mapping[Symbol, int]
    modes: frozenset[SessionMode]
    revision: int
    """The workspace manager's, when this was planned."""
    needs: Needs
    plan: Plan
    steps: Steps
    bases: int


def require_sane(snapshot: Snapshot, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Check every node's shape, before any time goes into kernels."""
    for handle, shape in snapshot.infer(shapes).items():
        if any(dims.below(size, 0) for size in shape):
            raise ShapeError(f"node {handle!r} would have shape {shape}")
        # An empty tensor's other axes count too, since its strides are their products.
        nbytes = dims.typical_volume(tuple(size or 1 for size in shape)) * np.dtype(np.float32).itemsize
        if nbytes > MAX_TENSOR_BYTES:
            raise MemoryLimitError(
                f"node {handle!r}, of shape {shape}, needs {exact_bytes(nbytes)}, "
                f"and the limit for one tensor is {show_bytes(MAX_TENSOR_BYTES)}"
            )


def require_assumed(
    program: Program, sizes: Mapping[Symbol, int], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    for a, b in program.assumptions:
        if dims.evaluate(a, sizes) != dims.evaluate(b, sizes):
            raise ShapeError(
                f"the kernels that RESIZE_FIX built need {a} to equal {b}, which shapes {dict(shapes)} "
                "do not give; RESIZE_CHECK thaws them"
            )


def plan_memory(
    program: Program,
    snapshot: Snapshot,
    sizes: Mapping[Symbol, int],
    modes: frozenset[SessionMode],
    manager: WorkspaceManager,
    parameter_bytes: int,
) -> tuple[Needs, Plan]:
    needs = find_needs(program, sizes, modes, manager)
    output_bytes = {h: dims.evaluate(slot.storage.nbytes, sizes) for h, slot in program.outputs.items()}
    return needs, make_plan(
        needs.requests,
        manager,
        step_names=[step.output.name for step in program.steps] if SessionMode.DEBUG in modes else [],
        parameter_bytes=parameter_bytes,
        exports={handle: output_bytes[handle] for handle in snapshot.exports},
        natural_last_step={handle: needs.last_read[handle] for handle in snapshot.exports},
    )


def plan_program(
    program: Program,
    snapshot: Snapshot,
    shapes: Mapping[str, tuple[int, ...]],
    sizes: Mapping[Symbol, int],
    modes: frozenset[SessionMode],
    manager: WorkspaceManager,
    parameter_bytes: int,
    held_bytes: int,
    load: Callable[[], "Library | GpuLibrary"],
) -> Planned:
    """Plan first and `load` the kernels after, so that a plan too large is refused at once."""
    require_assumed(program, sizes, shapes)
    revision = manager.revision
    needs, plan = plan_memory(program, snapshot, sizes, modes, manager, parameter_bytes)
    outside = (slot for slot in program.outputs.values() if needs.homes[slot].request is None)
    returned = sum(dims.evaluate(slot.storage.nbytes, sizes) for slot in outside)
    require_memory(plan.total_bytes + returned, f"a run with input shapes {dict(shapes)}", held=held_bytes)

    bases = 1 + len(needs.requests)
    for home in dict.fromkeys(needs.homes.values()):
        home.base = bases if home.request is None else 1 + home.request
        bases += home.request is None
    library, calls = load(), []
    for number, step in enumerate(program.steps):
        if isinstance(library, GpuLibrary):  # its dispatches name buffers, which do not exist yet
            break
        arguments: list[Argument] = [(needs.homes[slot].base, 0) for slot in step.inputs]
        arguments += [(0, sizes[symbol]) for symbol in step.code.symbols]
        arguments += [(needs.homes[slot].base, 0) for slot in step.outputs]
        request, offsets = needs.scratch.get(number, (-1, [0] * (len(step.code.shared_scratch) + 1)))
        calls.append((library.addresses[step.code], [*arguments, *((1 + request, at) for at in offsets)]))
    return Planned(program, library, shapes, sizes, modes, revision, needs, plan, Steps(calls), bases)
