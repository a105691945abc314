"""From a program to a verified executable."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilery.dsl.modes import SessionMode
from tilery.dsl.symbolic.dims import Symbol
from tilery.runtime.planning.executable import Executable, Span, arguments_of
from tilery.runtime.planning.needs import find_needs
from tilery.runtime.planning.placement import make_plan
from tilery.runtime.planning.verifier import verify_lifetimes
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.program import Program, Slot


def make_executable(
    program: Program,
    sizes: Mapping[Symbol, int],
    modes: frozenset[SessionMode],
    manager: WorkspaceManager,
    exports: Sequence[str] = (),
    parameter_bytes: int = 0,
) -> Executable:
    """Plan the memory, and put the arguments together. The plan reports `exports` and `parameter_bytes`."""
    needs = find_needs(program, sizes, modes, manager)
    plan = make_plan(
        needs.requests,
        manager,
        step_names=[step.output.name for step in program.steps] if SessionMode.DEBUG in modes else [],
        parameter_bytes=parameter_bytes,
        exports={handle: needs.nbytes[program.outputs[handle]] for handle in exports},
        natural_last_step={handle: needs.last_read[handle] for handle in exports},
    )
    if program.budget:
        plan = replace(plan, savings=program.savings.at(sizes))
    tensors: list[tuple[Slot, ...]] = [()] * len(plan.buffers)
    for home in dict.fromkeys(needs.homes.values()):
        if home.request is None:
            tensors.append(tuple(home.slots))
        else:
            tensors[home.request] = tuple(home.slots)
    buffer_of = {slot: buffer for buffer, slots in enumerate(tensors) for slot in slots}
    spans: dict[Slot, Span] = {slot: (n, 0, needs.nbytes[slot]) for slot, n in buffer_of.items()}
    counts: dict[Symbol, int] = {symbol: buffer_of[slot] for symbol, slot in program.counts.items()}
    arguments = tuple(
        arguments_of(
            step.code, [spans[s] for s in step.inputs], [spans[s] for s in step.outputs], own, sizes, counts
        )
        for step, own in zip(program.steps, needs.scratch, strict=True)
    )
    executable = Executable(program, sizes, plan, arguments, tuple(tensors), buffer_of)
    verify_lifetimes(executable)
    return executable
