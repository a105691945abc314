"""How a session gets from one set of shapes and modes to another.

All that changes is one immutable `State`. A change works out the next in full and then assigns it, so
one that fails or is interrupted changes nothing.
"""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilery.dsl.errors import SessionError, SlowPathWarning, UnsupportedError, warn
from tilery.dsl.layers import Layers
from tilery.dsl.modes import SessionMode, switched
from tilery.dsl.snapshot import Role, Snapshot
from tilery.dsl.symbolic.dims import Shape
from tilery.runtime.building.backend import Backend, Resources
from tilery.runtime.compiler.backend_choice import choose_backend
from tilery.runtime.compiler.programs import Lowering
from tilery.runtime.compiler.state import CachedPlan, State, StateHolder
from tilery.runtime.config import SessionConfig
from tilery.runtime.cpu.library import preparing_library
from tilery.runtime.execution import Execution
from tilery.runtime.feeding.allocators import allocated_inputs
from tilery.runtime.feeding.indices import IndexCheck, index_checks
from tilery.runtime.memory.session_memory import SessionMemory
from tilery.runtime.parameters import Parameters
from tilery.runtime.planning.planned import Planned, plan_program, require_sane
from tilery.runtime.resizing import Shapes, Sizing
from tilery.runtime.selection import Selection, fallback
from tilery.runtime.system.native import Pool
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.cpu.machine import host
from tilery.schedules.known_values import revised
from tilery.schedules.machine import Machine
from tilery.schedules.program import Program
from tilery.schedules.slow_paths import slow_paths
from tilery.schedules.tuning import records

_PORT_MODES = frozenset({SessionMode.INPUT_USER, SessionMode.OUTPUT_USER})


class Engine(StateHolder):
    """The state machine behind a `Session`: it lowers, builds, plans and binds a graph as its state changes.

    Attributes:
        save_with: Writes the graph, as it was at `compile`, with the values that it is given.
    """

    def __init__(
        self,
        save_with: Callable[[str | os.PathLike[str], Mapping[str, np.ndarray]], None],
        snapshot: Snapshot,
        layers: Layers,
        config: SessionConfig,
        threads: int,
        manager: WorkspaceManager,
        parameters: Parameters,
        modes: frozenset[SessionMode],
        sizing: Sizing,
        shapes: Shapes,
    ) -> None:
        self.save_with, self.layers, self.config, self.threads = save_with, layers, config, threads
        self.tuning = records.read(config.records_path)
        """The records as of `compile`, so that a session goes on repeating its results."""
        self._warned_steps: set[str] = set()
        """The steps that have been warned of. Clones share it."""
        self._start(snapshot, manager)
        selection = choose_backend(config, threads, self.tuning, snapshot, modes, shapes)
        memory = self._memory_on(selection.backend)
        self.state = State(snapshot, parameters, modes, sizing, shapes, selection, memory)

    def _start(self, snapshot: Snapshot, manager: WorkspaceManager) -> None:
        """Set the attributes that copies of an engine do not share."""
        self.manager, self.kernels_compiled = manager, 0
        self.inputs, self.labels = snapshot.inputs, snapshot.labels
        fed = {r.handle: r.encoding for r in snapshot.needed() if r.role is Role.INPUT}
        self.feeds = {handle: fed[handle] for handle in (*self.inputs, *fed)}
        """The encoding of each input, and then of each of the labels that a run needs."""
        self._pool: Pool | None = None

    def _memory_on(self, backend: Backend) -> SessionMemory:
        return self.manager.session_memory(backend.allocate)

    def lowering(
        self, snapshot: Snapshot, shapes: Mapping[str, Shape], machine: Machine, modes: frozenset[SessionMode]
    ) -> Lowering:
        """A `Lowering` with the session's settings, tuning records and present weights."""
        weights = partial(self.weights_for, here=host(self.threads)) if self._passes_see_weights else None
        return Lowering(snapshot, shapes, machine, modes, self.config, self.tuning, weights)

    def weights_for(self, program: Program, here: Machine) -> list[np.ndarray]:
        """A program's weights, packed for its kernels. For any target, the packing runs on the CPU `here`."""
        return self.parameters.weights(
            program, preparing_library(program, here, self.count_kernel), self.pool
        )

    @property
    def _passes_see_weights(self) -> bool:
        """Whether the user's passes get the weights. Not in training, where each step changes them."""
        return bool(self.config.passes) and not self.snapshot.variables

    @property
    def host_machine(self) -> Machine:
        """The session's CPU, or this one if the session runs on another backend."""
        return self.machine if self.state.selection.is_host else host(self.threads)

    def release(self) -> None:
        """Give up the memory, the plans and the kernels."""
        empty = self._memory_on(self.backend)
        self.state = replace(self.state, memory=empty, execution=None, libraries={}, plans={})
        self.backend.collect()

    def settle(self) -> Parameters:
        """Copy back the variables that training has changed on a GPU, and return the parameters."""
        if self.execution:
            self.execution.settle()
        return self.parameters

    def values(self, *roles: Role) -> dict[str, np.ndarray]:
        return self.settle().having(*roles)

    def setting(self, name: str) -> np.ndarray | None:
        return self.parameters.setting(name)

    def reload(self, changes: Mapping[str, Any] | None) -> None:
        """Take new values for parameters, and compile again if the kernels relied on the old ones."""
        parameters = self.settle().reloaded(changes)
        changed = parameters.changed_since(self.parameters)
        snapshot = revised(
            self.snapshot, changed, parameters.having(Role.PARAMETER, Role.SETTING, Role.CONSTANT)
        )
        if snapshot is self.snapshot and not self._passes_see_weights:
            self.state = self._with_parameters(parameters)
            return
        # The kernels, or the user's passes, may have assumed something of a weight that no longer holds.
        draft = copy.copy(self)
        draft.state = replace(self._with_parameters(parameters), snapshot=snapshot, libraries={}, plans={})
        if draft.execution and draft._is_stale(draft.execution.planned.program, self.snapshot):
            draft.resize(self.shapes)
        self.state, self.kernels_compiled = draft.state, draft.kernels_compiled

    def _is_stale(self, program: Program, before: Snapshot) -> bool:
        """Whether a reload has outdated a program that was lowered from `before`."""
        shapes = self.sizing.kernel_shapes(self.shapes)
        return self.lowering(self.snapshot, shapes, self.machine, self.modes).outdates(program, before)

    def index_checks(self, shapes: Mapping[str, Shape]) -> tuple[IndexCheck, ...]:
        return index_checks(self.snapshot, self.parameters.having(Role.CONSTANT), shapes)

    def resize(self, shapes: Shapes) -> Execution:
        return self.arrange(shapes, self.modes, self.sizing)

    def set_mode(self, mode: SessionMode) -> None:
        if mode is SessionMode.RESIZE_CHECK:
            self.sizing = self.sizing.checking(self.shapes if self.execution else None)
        elif mode is SessionMode.RESIZE_FIX:
            self._switch_modes(self.modes, self.sizing.fixed())
        elif mode not in self.modes:
            self._switch_modes(switched(self.modes, mode), self.sizing)

    @property
    def pool(self) -> Pool:
        self._pool = self._pool or Pool(self.threads)
        return self._pool

    def current(self) -> Execution:
        """The present execution, planned again first if the workspaces have changed."""
        execution = self.state.execution
        if execution is None:
            deferred = SessionMode.RESIZE_DEFER in self.modes
            cause = (
                "under RESIZE_DEFER, call resize first" if deferred else "run it, or give resize the shapes"
            )
            raise SessionError(f"the session has no plan yet: {cause}")
        if execution.planned.revision != self.manager.revision:
            return self.resize(self.shapes)
        return execution

    def require_tunable(self) -> None:
        """Refuse a memory limit that needs tiles or smaller blocks, both of which the tuner would ignore."""
        self.check_shapes()
        lowering = self.lowering(self.snapshot, self.shapes, self.machine, self.modes)
        savings = lowering.program(self.manager, {}).savings
        if not savings.for_cache and (savings.tiled or savings.small_blocks):
            means = "tiles" if savings.tiled else "smaller blocks"
            raise UnsupportedError(
                f"tune= is not supported with a memory_limit that calls for {means}, "
                "since tuning runs whole layers with all the scratch that they want"
            )

    def check_shapes(self) -> None:
        require_sane(self.snapshot, self.shapes)

    def arrange(
        self,
        shapes: Shapes,
        modes: frozenset[SessionMode],
        sizing: Sizing,
        selection: Selection | None = None,
    ) -> Execution:
        """Compile, plan and bind for `shapes`. Under BACKEND_AUTO, it falls back from a GPU to the CPU."""
        sizing.require_allowed(shapes)
        shapes = {handle: shapes[handle] for handle in self.snapshot.inputs}
        selection = selection or self.state.selection
        self.settle()
        try:
            return self._arrange_on(selection, shapes, modes, sizing)
        except UnsupportedError as obstacle:
            if selection.is_host or SessionMode.BACKEND_AUTO not in modes:
                raise
            return self._arrange_on(
                fallback(self.config.target, self.threads, obstacle), shapes, modes, sizing
            )

    def _arrange_on(
        self, selection: Selection, shapes: Shapes, modes: frozenset[SessionMode], sizing: Sizing
    ) -> Execution:
        """As `arrange`, on one backend. It reuses the kernels and the plan if the state has them."""
        kernel_shapes = sizing.kernel_shapes(shapes)
        fused = SessionMode.CODEGEN_ENABLE in modes
        backend, limit = selection.backend, self.config.memory_limit
        # Under a limit the code also depends on what the plan must hold, which decides how much is tiled.
        held = None if limit is None else (modes & _PORT_MODES, self.manager.revision)
        code_key = (tuple(kernel_shapes.values()), fused, backend, held)
        plan_key = (code_key, tuple(shapes.values()), modes, self.manager.revision)
        old = self.state
        cached, same_backend = old.plans.get(plan_key), backend == old.selection.backend
        memory = copy.copy(old.memory) if same_backend else self._memory_on(backend)
        if cached is None:
            require_sane(self.snapshot, shapes)
            program, library = old.libraries.get(code_key) or (None, None)
            lowering = self.lowering(self.snapshot, kernel_shapes, backend.machine, modes)
            # With open sizes, one program serves up to the largest that have been seen.
            for planned_for in (sizing.largest_shapes(shapes), shapes):
                if program is None or not lowering.accepts(program, self.manager, sizing.sizes(shapes)):
                    program, library = lowering.program(self.manager, sizing.sizes(planned_for)), None
            assert program is not None
            planned = plan_program(
                program,
                self.snapshot,
                shapes,
                sizing.sizes(shapes),
                modes,
                self.manager,
                self.parameters.nbytes_with(program),
                memory.reserved_bytes,
                lambda: library or backend.build(program, self.count_kernel),
            )
            planned = self.parameters.accounted(planned)
            if library is None:
                self._warn_of_slow_paths(program)
            weights = self._weights(planned, self.parameters)
            cached = CachedPlan(planned, self.parameters, weights, self.index_checks(shapes))
        elif cached.parameters is not self.parameters:
            weights = self._weights(cached.planned, self.parameters)
            cached = replace(cached, parameters=self.parameters, weights=weights)
        planned, caching = cached.planned, SessionMode.MEMORY_CACHE in modes
        input_arrays = allocated_inputs(self.snapshot, shapes) if SessionMode.INPUT_INSIDE in modes else {}
        views = memory.reserve(planned.plan, keep_largest=caching, limit=limit)
        previous = old.execution if same_backend else None
        resources = Resources(views, cached.weights, self.pool, self.snapshot, input_arrays, previous)
        execution = backend.bind(planned, resources)
        execution.index_checks = cached.index_checks
        self.state = State(
            old.snapshot,
            old.parameters,
            modes,
            sizing.having_seen(shapes),
            shapes,
            selection,
            memory,
            execution,
            libraries={**(old.libraries if caching else {}), code_key: (planned.program, planned.library)},
            plans={**(old.plans if caching else {}), plan_key: cached},
        )
        return execution

    def _warn_of_slow_paths(self, program: Program) -> None:
        for name, message in slow_paths(program):
            if name not in self._warned_steps:
                self._warned_steps.add(name)
                warn(SlowPathWarning(message))

    def count_kernel(self) -> None:
        self.kernels_compiled += 1

    def _weights(self, planned: Planned, parameters: Parameters) -> list[np.ndarray]:
        return parameters.weights(planned.program, planned.library.host, self.pool)

    def _switch_modes(self, modes: frozenset[SessionMode], sizing: Sizing) -> None:
        """Change the modes and the sizing, and plan again if they call for it."""
        is_changed = (SessionMode.BACKEND_AUTO in modes) != (SessionMode.BACKEND_AUTO in self.modes)
        selection = self.state.selection
        if is_changed:
            selection = choose_backend(
                self.config, self.threads, self.tuning, self.snapshot, modes, self.shapes
            )
        if self.is_sized and (self.execution or SessionMode.RESIZE_DIRECT in modes):
            self.arrange(self.shapes, modes, sizing, selection)
        else:
            memory = self._memory_on(selection.backend)
            self.state = replace(self.state, modes=modes, sizing=sizing, selection=selection, memory=memory)

    def _with_parameters(self, parameters: Parameters) -> State:
        """The present state with other parameters. It shares the plan's memory, and so its inputs."""
        state = self.state
        if state.execution is None:
            return replace(state, parameters=parameters)
        planned = state.execution.planned
        current = CachedPlan(
            planned, parameters, self._weights(planned, parameters), state.execution.index_checks
        )
        return replace(
            state,
            parameters=parameters,
            execution=state.execution.with_weights(current.weights),
            plans={key: current if k.planned is planned else k for key, k in state.plans.items()},
        )

    def detached(self) -> State:
        """The present state with a copy of the variables, for a training step that may be discarded."""
        return self._with_parameters(self.settle().detached()) if self.snapshot.updates else self.state

    def _copy(self, snapshot: Snapshot, manager: WorkspaceManager, **changes: Any) -> "Engine":
        """A copy with memory and threads of its own, no plan yet, and `changes` to its state."""
        other = copy.copy(self)
        other._start(snapshot, manager)
        memory = other._memory_on(self.backend)
        other.state = replace(
            self.state, snapshot=snapshot, memory=memory, execution=None, plans={}, **changes
        )
        return other

    def twin(self) -> "Engine":
        """An engine with the same kernels and parameters, and memory of its own."""
        twin = self._copy(self.snapshot, self.manager.copy(), parameters=self.settle().detached())
        if self.execution:
            twin.resize(self.shapes)
        return twin

    def variant(
        self, snapshot: Snapshot, manager: WorkspaceManager, modes: frozenset[SessionMode]
    ) -> "Engine":
        """An engine for a changed copy of the graph, at any sizes. It shares the variables."""
        sizing = self.sizing.checking(None)
        return self._copy(
            snapshot, manager, parameters=self.settle(), modes=modes, sizing=sizing, libraries={}
        )
