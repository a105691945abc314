"""Finding a program whose plan is within `memory_limit`.

The graph passes only estimate the bytes, since scratch and fragmentation are known only after planning. So
each program is planned, and the passes run again with the budget corrected by the estimate's error.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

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
"""The most lowerings in one search. If none has fitted, the last asks for the smallest program."""
SCRATCH_SHARE = 0.25
"""If the threads' scratch takes more of the limit than this, kernels work in smaller blocks."""
WELL_USED = 0.85
"""A plan below this share of the limit may have been estimated too large, and a faster one may fit."""
NEGLIGIBLE_SLOWDOWN = 1.15
"""An estimated slowdown below this is not worth another lowering."""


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
    """A program whose plan is within `limit`: `unlimited` if that fits, or else one from `lower`.

    If none fits, the `MemoryLimitError` names a limit that is sure to be met.

    Args:
        why_no_tiles: If the program may have no loops, the end of the sentence "nothing is tiled ...".
    """
    measure = cache(partial(plan_bytes, sizes=sizes, modes=modes, manager=manager))
    if (least := measure(unlimited)) <= limit:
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
    scratch = (
        max((step.code.worker_scratch for step in unlimited.steps), default=0) * unlimited.machine.threads
    )
    has_large_scratch = is_host and scratch > SCRATCH_SHARE * limit
    program = unlimited if has_large_scratch else _fastest(limit, budget, lower, measure)
    if measure(program) > limit and is_host and scratch:
        program = lower(replace(budget, nbytes=2 * least, small_blocks=True))
        if measure(program) > limit:
            least = min(least, measure(program))
            budget = replace(budget, scratch=_scratch_of(program, sizes), small_blocks=True)
            program = _fastest(limit, budget, lower, measure)
    if (total := measure(program)) <= limit:
        return program
    least = min(least, total)
    refusal = MemoryLimitError(
        f"memory_limit is {exact_bytes(limit)}, and the least that can be reached is "
        f"{exact_bytes(least)}{_remedy(unlimited, budget, why_no_tiles)}"
    )
    refusal.least_bytes = least
    raise refusal


def _fastest(
    limit: int, budget: Budget, lower: Callable[[Budget], Program], measure: Callable[[Program], int]
) -> Program:
    """Search over budgets for the fastest program that fits. If none does, return the smallest."""
    fastest: Program | None = None
    for attempt in range(1, ATTEMPTS + 1):
        program = lower(budget if fastest or attempt < ATTEMPTS else replace(budget, nbytes=0))
        total, savings = measure(program), program.savings
        if fastest and (total > limit or savings.slowdown >= fastest.savings.slowdown):
            break
        if total <= limit:
            fastest = program
            if total > WELL_USED * limit or savings.slowdown < NEGLIGIBLE_SLOWDOWN:
                break
            budget = replace(budget, nbytes=savings.peak_bytes + int(WELL_USED * (limit - total)))
        elif savings.peak_bytes > budget.nbytes:  # the passes can save no more
            break
        else:
            budget = replace(budget, nbytes=savings.peak_bytes - attempt * (total - limit))
    return fastest or program


def _scratch_of(program: Program, sizes: Mapping[Symbol, int]) -> dict[str, Scratch]:
    """Each step's scratch, by the name of its result. It includes weights that are packed within the run."""
    found, weights = {}, set(program.weights)
    for step in program.steps:
        *shared, own = scratch_sizes(step.code, sizes, program.machine.threads)
        packed = (slot for slot in step.inputs[len(step.code.inputs) :] if slot not in weights)
        found[step.output.name] = Scratch(sum(shared), own + sum(bytes_of(s.storage, sizes) for s in packed))
    return found


def _remedy(program: Program, budget: Budget, why_no_tiles: str) -> str:
    """The end of a refusal's message: what would let the plan be smaller."""
    remedies = [f"nothing is tiled {why_no_tiles}"] if why_no_tiles else []
    if budget.holds_inputs and program.machine.reads_host_memory:
        remedies.append("the mode INPUT_USER would keep the inputs out of the plan")
    return "".join(f"; {remedy}" for remedy in remedies)
