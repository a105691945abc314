"""What a session holds, and how it gets from one set of shapes and modes to another.

Each change is worked out in full before anything is replaced, so one that fails changes nothing.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import SessionError, UnsupportedError
from tilery.dsl.modes import SessionMode, switched
from tilery.dsl.snapshot import Role, Snapshot
from tilery.runtime.backend import Backend, choose_backend, fallback
from tilery.runtime.config import SessionConfig
from tilery.runtime.cpu_execution import CpuExecution
from tilery.runtime.execution import Execution
from tilery.runtime.feeding import arrays
from tilery.runtime.kernels.library import Library
from tilery.runtime.kernels.native import Pool
from tilery.runtime.memory.blocks import allocate_block
from tilery.runtime.memory.session_memory import SessionMemory
from tilery.runtime.metal.execution import GpuExecution
from tilery.runtime.metal.library import GpuLibrary
from tilery.runtime.parameters import Parameters
from tilery.runtime.planned import Planned, plan_program, require_sane
from tilery.runtime.resizing import Shapes, Sizing
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.common.knobs import Choice
from tilery.schedules.cpu.machine import host
from tilery.schedules.lowering import lower
from tilery.schedules.machine import Machine
from tilery.schedules.program import Program
from tilery.schedules.tuning import records


@dataclass
class _Known:
    """A plan that was made, and its weights as of some parameters."""

    planned: Planned
    parameters: Parameters
    weights: list[np.ndarray]


@dataclass
class Engine:
    save_with: Callable[[str | os.PathLike[str], Mapping[str, np.ndarray]], None]
    """Writes the graph, as it was at `compile`, with given values."""
    snapshot: Snapshot
    config: SessionConfig
    threads: int
    manager: WorkspaceManager
    parameters: Parameters
    modes: frozenset[SessionMode]
    sizing: Sizing
    shapes: Shapes
    """The present shapes, or before the first plan those that are known."""
    execution: Execution | None = None
    kernels_compiled: int = 0
    libraries: dict[Hashable, tuple[Program, Library | GpuLibrary]] = field(default_factory=dict)
    known: dict[Hashable, _Known] = field(default_factory=dict)
    tuning: tuple[records.Record, ...] | None = None
    """The records as of `compile`, so that a session goes on repeating its results."""
    chosen: Backend | None = None
    """What `backend` gives. A copy of the engine takes it over, and does not choose again."""

    def __post_init__(self) -> None:
        if self.tuning is None:
            self.tuning = records.read(self.config.records_path)
        self.chosen = self.chosen or self._choose(self.modes)
        self.memory = self._memory_on(self.backend)
        self.inputs, self.labels = self.snapshot.inputs, self.snapshot.labels
        fed = {r.handle: r.encoding for r in self.snapshot.needed() if r.role is Role.INPUT}
        self.feeds = {handle: fed[handle] for handle in (*self.inputs, *fed)}
        """The encoding of each input, and then of each of the labels that a run needs."""

    def _choose(self, modes: frozenset[SessionMode]) -> Backend:
        config, is_free = self.config, SessionMode.BACKEND_AUTO in modes
        backend = choose_backend(config.target, self.threads, is_free, config.remote)
        if is_free and backend.device and self.is_sized:
            machines = backend.machine, host(self.threads)
            gpu, cpu = (
                records.run_seconds(self.tuning or (), self.snapshot, self.shapes, m) for m in machines
            )
            if gpu and cpu:
                reason = (
                    f"tuning timed a run at {gpu * 1e3:.3g} ms on Metal, and {cpu * 1e3:.3g} ms on the CPU"
                )
                return (
                    Backend(backend.machine, reason, backend.device)
                    if gpu <= cpu
                    else Backend(machines[1], reason)
                )
        return backend

    def _memory_on(self, backend: Backend) -> SessionMemory:
        return self.manager.session_memory(backend.device.allocate if backend.device else allocate_block)

    def choices_for(self, machine: Machine) -> dict[str, Choice]:
        """The tuned knobs by workload."""
        return records.choices(self.tuning or (), machine)

    @property
    def backend(self) -> Backend:
        assert self.chosen is not None
        return self.chosen

    @property
    def machine(self) -> Machine:
        return self.backend.machine

    @property
    def target(self) -> str:
        return str(self.backend)

    @property
    def reason(self) -> str:
        return self.backend.reason

    @property
    def reserved_bytes(self) -> int:
        return self.memory.reserved_bytes

    def release(self) -> None:
        self.memory.release()
        self.execution, self.known, self.libraries = None, {}, {}
        if self.backend.device:
            with contextlib.suppress(SessionError):  # a device that is lost holds nothing
                self.backend.device.collect()

    def settle(self) -> Parameters:
        """The parameters, with what training on a GPU has made of them."""
        if self.execution:
            self.execution.settle()
        return self.parameters

    def values(self, *roles: Role) -> dict[str, np.ndarray]:
        return self.settle().having(*roles)

    def setting(self, name: str) -> np.ndarray | None:
        return self.parameters.setting(name)

    def reload(self, changes: Mapping[str, Any] | None) -> None:
        self.use_parameters(self.settle().reloaded(changes))

    def resize(self, shapes: Shapes) -> Execution:
        return self.arrange(shapes, self.modes, self.sizing)

    def set_mode(self, mode: SessionMode) -> None:
        if mode is SessionMode.RESIZE_CHECK:
            self.sizing = self.sizing.checking(self.shapes if self.execution else None)
        elif mode is SessionMode.RESIZE_FIX:
            self.switch(self.modes, self.sizing.fixed())
        elif mode not in self.modes:
            self.switch(switched(self.modes, mode), self.sizing)

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.threads)

    @property
    def is_sized(self) -> bool:
        return len(self.shapes) == len(self.snapshot.inputs)

    def current(self) -> Execution:
        """The present plan, made again first if the workspaces have changed."""
        if self.execution is None:
            deferred = SessionMode.RESIZE_DEFER in self.modes
            cause = (
                "under RESIZE_DEFER, call resize first" if deferred else "run it, or give resize the shapes"
            )
            raise SessionError(f"the session has no plan yet: {cause}")
        if self.execution.planned.revision != self.manager.revision:
            return self.arrange(self.shapes, self.modes, self.sizing)
        return self.execution

    def check_shapes(self) -> None:
        require_sane(self.snapshot, self.shapes)

    def arrange(
        self, shapes: Shapes, modes: frozenset[SessionMode], sizing: Sizing, backend: Backend | None = None
    ) -> Execution:
        """Become ready to run at `shapes`."""
        sizing.require_allowed(shapes)
        shapes = {handle: shapes[handle] for handle in self.snapshot.inputs}
        backend = backend or self.backend
        self.settle()
        try:
            return self._arrange_on(backend, shapes, modes, sizing)
        except UnsupportedError as obstacle:
            if not backend.device or SessionMode.BACKEND_AUTO not in modes:
                raise
            return self._arrange_on(
                fallback(self.config.target, self.threads, obstacle), shapes, modes, sizing
            )

    def _arrange_on(
        self, backend: Backend, shapes: Shapes, modes: frozenset[SessionMode], sizing: Sizing
    ) -> Execution:
        kernel_shapes = sizing.kernel_shapes(shapes)
        fused = SessionMode.CODEGEN_ENABLE in modes
        machine = backend.machine
        code = (tuple(kernel_shapes.values()), fused, backend)
        key = (code, tuple(shapes.values()), modes, self.manager.revision)
        known, stays = self.known.get(key), backend == self.backend
        memory = self.memory if stays else self._memory_on(backend)
        if known is None:
            require_sane(self.snapshot, shapes)
            program, library = self.libraries.get(code) or (
                lower(
                    self.snapshot, kernel_shapes, machine, fused, records.chooser(self.choices_for(machine))
                ),
                None,
            )
            planned = plan_program(
                program,
                self.snapshot,
                shapes,
                sizing.sizes(shapes),
                modes,
                self.manager,
                self.parameters.nbytes_with(program),
                memory.reserved_bytes,
                lambda: library or self._load(program, backend),
            )
            known = _Known(planned, self.parameters, self._weights(planned, self.parameters))
        elif known.parameters is not self.parameters:
            known = _Known(known.planned, self.parameters, self._weights(known.planned, self.parameters))
        planned, caching = known.planned, SessionMode.MEMORY_CACHE in modes
        input_arrays = self._allocate_inputs(shapes) if SessionMode.INPUT_INSIDE in modes else {}
        views, old = memory.reserve(planned.plan, keep_largest=caching), self.execution
        if backend.device:
            uploads = old.uploads if stays and isinstance(old, GpuExecution) else {}
            self.execution = GpuExecution(planned, views, known.weights, self.snapshot, input_arrays, uploads)
        else:
            self.execution = CpuExecution(
                planned, views, known.weights, self.pool, self.snapshot.outputs, input_arrays
            )
        self.shapes, self.modes, self.sizing = shapes, modes, sizing.having_seen(shapes)
        self.chosen, self.memory = backend, memory
        self.known = (self.known if caching else {}) | {key: known}
        self.libraries = (self.libraries if caching else {}) | {code: (planned.program, planned.library)}
        return self.execution

    def _load(self, program: Program, backend: Backend) -> Library | GpuLibrary:
        if backend.device:
            return GpuLibrary(program, backend.device, self.count_kernel)
        return Library(program, self.count_kernel)

    def count_kernel(self) -> None:
        self.kernels_compiled += 1

    def _weights(self, planned: Planned, parameters: Parameters) -> list[np.ndarray]:
        library = planned.library.host if isinstance(planned.library, GpuLibrary) else planned.library
        return parameters.weights(planned.program, library, self.pool)

    def _allocate_inputs(self, shapes: Shapes) -> dict[str, np.ndarray]:
        """Slots for the inputs that have an allocator function."""
        made: dict[str, np.ndarray] = {}
        for handle, shape in shapes.items():
            record, what = self.snapshot.records[handle], f"the array from the allocator of {handle!r}"
            if callable(record.allocator):
                dtype = formats.array_dtype(record.encoding)
                array = record.allocator(shape, dtype)
                arrays.require_destination(what, array, shape, dtype)
                arrays.require_apart(what, array, [(f"input {h!r}", other) for h, other in made.items()])
                made[handle] = array
        return made

    def switch(self, modes: frozenset[SessionMode], sizing: Sizing) -> None:
        """Take other modes, and plan again if they call for it."""
        is_changed = (SessionMode.BACKEND_AUTO in modes) != (SessionMode.BACKEND_AUTO in self.modes)
        backend = self._choose(modes) if is_changed else self.backend
        if self.is_sized and (self.execution or SessionMode.RESIZE_DIRECT in modes):
            self.arrange(self.shapes, modes, sizing, backend)
        else:
            self.modes, self.sizing, self.memory = modes, sizing, self._memory_on(backend)
            self.chosen = backend

    def use_parameters(self, parameters: Parameters) -> None:
        if self.execution:
            planned = self.execution.planned
            weights = self._weights(planned, parameters)
            self.execution.use_weights(weights)
            current = _Known(planned, parameters, weights)
            self.known = {key: current if k.planned is planned else k for key, k in self.known.items()}
        self.parameters = parameters

    def twin(self) -> "Engine":
        """An engine with the same kernels and parameters, and memory of its own."""
        manager = self.manager.copy()
        twin = dataclasses.replace(
            self,
            manager=manager,
            parameters=self.settle().detached(),
            execution=None,
            kernels_compiled=0,
            known={},
        )
        if self.execution:
            twin.arrange(self.shapes, self.modes, self.sizing)
        return twin
