"""From a snapshot to the program that a session's settings call for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.modes import SessionMode
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Symbol
from tilery.runtime.compiler.limiting import plan_bytes, within_limit
from tilery.runtime.config import SessionConfig
from tilery.runtime.tuning.checking import check_schedules
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.known_values import is_outdated
from tilery.schedules.lowering import lower
from tilery.schedules.machine import Machine
from tilery.schedules.module.user_passes import after_passes, same_module
from tilery.schedules.precision import mixes_values
from tilery.schedules.program import Program
from tilery.schedules.savings import Budget, Cache
from tilery.schedules.tuning import records
from tilery.schedules.tuning.choices import Choices


@dataclass(frozen=True)
class Lowering:
    """Everything needed to lower a graph: its shapes, the machine, the modes and the settings.

    Attributes:
        weights: Gives a program's packed weights. None if the user's passes may not see them.
    """

    snapshot: Snapshot
    shapes: Mapping[str, Shape]
    machine: Machine
    modes: frozenset[SessionMode]
    config: SessionConfig
    tuning: Sequence[records.Record]
    weights: Callable[[Program], list[np.ndarray]] | None

    def program(self, manager: WorkspaceManager, sizes: Mapping[Symbol, int]) -> Program:
        """The fastest program whose plan is within any `memory_limit` when the open sizes are `sizes`."""
        fastest, tuned = self.lowered(self._cache()), self._tuned
        if fastest.savings.for_cache and tuned.by_workload:
            # Tuning records are for untiled layers, and a measured gain outweighs an estimated one.
            whole = self.lowered()
            fastest = whole if any(tuned(step.definition) for step in whole.steps) else fastest
        if self.config.memory_limit is None or self.accepts(fastest, manager, sizes):
            return fastest
        whole = self.lowered() if fastest.savings.for_cache else fastest
        why_no_tiles = "with passes=" if self.config.passes else ""
        if not self.machine.follows_data and not self.machine.counts_turns:
            why_no_tiles = f"on {self.machine.target_name}"
        return within_limit(
            self.config.memory_limit, whole, self.lowered, sizes, self.modes, manager, why_no_tiles
        )

    def lowered(self, budget: Budget | Cache | None = None) -> Program:
        """One lowering under `budget`, with the tuned knobs and then the user's passes."""
        fused = SessionMode.CODEGEN_ENABLE in self.modes
        check_schedules(self.snapshot, self.shapes)
        program = lower(self.snapshot, self.shapes, self.machine, fused, self._tuned, budget)
        if not self.config.passes:
            return program
        if program.follows_data:
            raise UnsupportedError(
                "passes= is not supported with loops, branches or sizes that depend on data"
            )
        weights = self.weights(program) if self.weights else None
        changed = after_passes(program, self.config.passes, self.snapshot.records, weights)
        return replace(changed, budget=budget, savings=program.savings)

    def accepts(self, program: Program, manager: WorkspaceManager, sizes: Mapping[Symbol, int]) -> bool:
        """Whether a program, perhaps from other modes or open sizes, suits these modes and the limit."""
        if program.savings.for_cache and SessionMode.DEBUG in self.modes:
            return False
        limit = self.config.memory_limit
        return limit is None or plan_bytes(program, sizes, self.modes, manager) <= limit

    def outdates(self, program: Program, before: Snapshot) -> bool:
        """Whether the present weights invalidate a program that was lowered from the snapshot `before`."""
        if self.weights:
            return not same_module(program, self.lowered(program.budget))
        mixes = any(mixes_values(step.code.schedule.choice) for step in program.steps)
        return bool(program.steps) and is_outdated(before, self.snapshot, mixes)

    @cached_property
    def _tuned(self) -> Choices:
        return records.chooser(records.choices(self.tuning, self.machine))

    def _cache(self) -> Cache | None:
        """The cache to tile for, or None if layers must stay whole for callbacks, profiles or passes."""
        is_allowed = {
            SessionMode.RELEASE,
            SessionMode.CODEGEN_ENABLE,
        } <= self.modes and not self.config.passes
        is_fixed = all(dims.fixed(shape) is not None for shape in self.shapes.values())
        if not (is_allowed and is_fixed and self.machine.follows_data) or self.snapshot.updates:
            return None
        return Cache(self.machine.cache_bytes, self.machine.threads)
