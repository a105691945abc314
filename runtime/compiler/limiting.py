"""Finding a program whose plan is within `memory_limit`.

The graph passes only estimate the bytes, since scratch and gaps are known last. So each program is
planned, and if it is too large the passes are asked again for that much less.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from tilery.dsl.display import exact_bytes
from tilery.dsl.errors import MemoryLimitError
from tilery.dsl.modes import SessionMode
from tilery.dsl.symbolic.dims import Symbol
from tilery.runtime.planning.assembly import make_executable
from tilery.runtime.planning.executable import bytes_of, scratch_sizes
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.program import Program
from tilery.schedules.savings import Budget, Scratch

ATTEMPTS = 6


def plan_bytes(
    program: Program, sizes: Mapping[Symbol, int], modes: frozenset[SessionMode], manager: WorkspaceManager
) -> int:
    return make_executable(program, sizes, modes, manager).plan.total_bytes


def within_limit(
    limit: int,
    unlimited: Program,
    lower: Callable[[Budget], Program],
    sizes: Mapping[Symbol, int],
    modes: frozenset[SessionMode],
    manager: WorkspaceManager,
    why_no_tiles: str = "",
) -> Program:
    """`unlimited` if it fits. A refusal names a limit that this function is sure to meet."""
    if (least := plan_bytes(unlimited, sizes, modes, manager)) <= limit:
        return unlimited
    is_host = unlimited.machine.reads_host_memory
    budget = Budget(
        limit,
        sizes,
        _scratch_of(unlimited, sizes),
        holds_inputs=SessionMode.INPUT_USER not in modes or not is_host,
        holds_outputs=SessionMode.OUTPUT_USER not in modes or not is_host,
        may_loop=not why_no_tiles,
    )
    for attempt in range(1, ATTEMPTS + 1):
        program = lower(budget if attempt < ATTEMPTS else replace(budget, nbytes=0))
        if (total := plan_bytes(program, sizes, modes, manager)) <= limit:
            return program
        if (estimate := program.savings.peak_bytes) > budget.nbytes:  # the smallest that there is
            break
        budget = replace(budget, nbytes=estimate - attempt * (total - limit))
    raise MemoryLimitError(
        f"memory_limit is {exact_bytes(limit)}, and the least that can be reached is "
        f"{exact_bytes(min(least, total))}{_remedy(unlimited, budget, why_no_tiles)}"
    )


def _scratch_of(program: Program, sizes: Mapping[Symbol, int]) -> dict[str, Scratch]:
    """A weight that is packed within the run counts as scratch of the kernel that reads it."""
    found, weights = {}, set(program.weights)
    for step in program.steps:
        *shared, own = scratch_sizes(step.code, sizes, program.machine.threads)
        packed = (slot for slot in step.inputs[len(step.code.inputs) :] if slot not in weights)
        found[step.output.name] = Scratch(sum(shared), own + sum(bytes_of(s.storage, sizes) for s in packed))
    return found


def _remedy(program: Program, budget: Budget, why_no_tiles: str) -> str:
    remedies = [f"nothing is tiled {why_no_tiles}"] if why_no_tiles else []
    if budget.holds_inputs and program.machine.reads_host_memory:
        remedies.append("the mode INPUT_USER would keep the inputs out of the plan")
    return "".join(f"; {remedy}" for remedy in remedies)
