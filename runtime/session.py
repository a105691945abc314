"""A compiled graph, ready to run."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilery.dsl import dims
from tilery.dsl.errors import ArgumentError, DTypeError, SessionError, UnknownNameError
from tilery.dsl.modes import DEFAULT_MODES, SessionMode, checked_mode, switched
from tilery.dsl.snapshot import Role
from tilery.runtime.execution import Callback, Execution
from tilery.runtime.feeding import accept
from tilery.runtime.inspection import Profile, StepInfo, StepProfile, describe_steps
from tilery.runtime.plan import Plan
from tilery.runtime.resizing import checked_shapes
from tilery.runtime.turns import Turns
from tilery.runtime.workspaces import WorkspaceManager

if TYPE_CHECKING:
    from tilery.runtime.engine import Engine

LEARNING_RATE = "learning_rate"


class Session:
    """What `ty.compile` returns. It is a context manager, and threads that call it take turns."""

    def __init__(self, engine: "Engine") -> None:
        self._open: Engine | None = engine
        self._turns = Turns()
        self._compiled_before_closing = 0

    @property
    def _engine(self) -> "Engine":
        if self._open is None:
            raise SessionError("the session is closed")
        return self._open

    def _inspected(self) -> Execution:
        """The present plan, for properties, which a callback may read."""
        with self._turns.lock:
            execution = self._engine.execution
            return execution if execution and self._turns.busy else self._engine.current()

    def _require_debug(self, what: str) -> None:
        if SessionMode.RELEASE in self._engine.modes:
            raise SessionError(
                f"{what} needs the mode DEBUG; under RELEASE a session keeps no step information"
            )

    def run(
        self,
        inputs: Any = None,
        *,
        out: Any = None,
        before: Callback | None = None,
        after: Callback | None = None,
    ) -> dict[str, Any]:
        """Run the graph, and return its results and then its exports, by handle.

        Args:
            inputs: Arrays by handle. A lone array serves for a lone input. With None, the slots that
                `input` gives are used as they are.
            out: Arrays to write some outputs into, by handle.
            before: Called with each step's inputs by handle and its `StepInfo`. False skips the step.
            after: Called likewise with its outputs. False ends the run with `RunStopped`.
        """
        with self._turns:
            watched = before is not None or after is not None
            if watched:
                self._require_debug("a callback")
                if not all(callback is None or callable(callback) for callback in (before, after)):
                    raise DTypeError("before and after must be functions of (arrays, info)")
            execution, checked = accept(self._engine, inputs)
            destinations = execution.bind(checked, out, watched)
            if watched:
                execution.run_with_callbacks(checked, destinations, self._engine.manager, before, after)
            else:
                execution.table.run(0, execution.table.count)
            return execution.results(destinations)

    def input(self, handle: str) -> np.ndarray:
        """An input's slot, to fill before `run()`. It serves until a resize or a change of mode."""
        with self._turns:
            if handle not in self._engine.feeds:
                raise UnknownNameError.among("input", handle, self._engine.feeds)
            if SessionMode.INPUT_USER in self._engine.modes:
                raise SessionError("under INPUT_USER inputs have no slots; pass the array to run")
            execution = self._engine.current()
            slot = execution.inputs[handle].inside
            assert slot is not None
            if handle not in execution.filled and execution.inputs[handle].allocator is None:
                slot[...] = 0
            execution.filled.add(handle)
            execution.lent.add(handle)
            return slot.view()

    def resize(self, shapes: Any = None) -> None:
        """Plan for other input shapes. If that fails, the session goes on at its old ones.

        Inputs that are left out keep their shapes, so `resize()` plans for those given to `compile`.
        """
        with self._turns:
            engine = self._engine
            wanted = {**engine.shapes, **checked_shapes(shapes, engine.snapshot)}
            if wanted != engine.shapes or engine.execution is None:
                engine.arrange(wanted, engine.modes, engine.sizing)

    def set_mode(self, mode: SessionMode | int | str) -> None:
        """Switch to a mode from its opposite, or give the command RESIZE_CHECK or RESIZE_FIX."""
        with self._turns:
            engine, chosen = self._engine, checked_mode(mode)
            if chosen is SessionMode.RESIZE_CHECK:
                engine.sizing = engine.sizing.checking(engine.shapes if engine.execution else None)
            elif chosen is SessionMode.RESIZE_FIX:
                engine.switch(engine.modes, engine.sizing.fixed())
            elif chosen not in engine.modes:
                engine.switch(switched(engine.modes, chosen), engine.sizing)

    def peek(self, handle: str, inputs: Any = None) -> Any:
        """The value of any node, exported or not. The session is left as it was."""
        with self._turns:
            engine = self._engine
            fusion = (
                SessionMode.CODEGEN_ENABLE
                if SessionMode.CODEGEN_ENABLE in engine.modes
                else SessionMode.CODEGEN_DISABLE
            )
            side = dataclasses.replace(
                engine,
                snapshot=engine.snapshot.peeking_at(handle),
                manager=WorkspaceManager(),
                modes=switched(DEFAULT_MODES, fusion, SessionMode.BACKEND_AUTO),
                sizing=engine.sizing.checking(None),
                execution=None,
                libraries={},
                known={},
            )
            if inputs is None and (execution := engine.execution):
                inputs = {h: port.inside for h, port in execution.inputs.items() if h in execution.filled}
            if isinstance(inputs, Mapping):  # the node may come before the loss
                inputs = {h: value for h, value in inputs.items() if h in side.feeds or h not in engine.feeds}
            with Session(side) as session:
                return session.run(inputs)[handle]

    def profile(self, inputs: Any = None, *, runs: int = 5) -> Profile:
        """Each step's median time over some runs, after one to warm up. It changes no parameter."""
        from tilery.runtime.peaks import measure_peaks  # which imports TVM

        with self._turns:
            self._require_debug("profile")
            if not isinstance(runs, int) or runs < 1:
                raise ArgumentError(f"runs must be a positive integer, and got {runs!r}")
            execution, checked = accept(self._engine, inputs)
            destinations = execution.bind(checked, None)
            seconds = np.zeros((runs + 1, execution.table.count))
            kept = self._engine.parameters
            self._engine.use_parameters(kept.detached())  # profiling must not train
            try:
                for row in seconds:
                    execution.table.run(0, len(row), row)
            finally:
                self._engine.use_parameters(kept)
            del destinations  # the table pointed at them until here
            steps = zip(describe_steps(execution.planned), np.median(seconds[1:], axis=0), strict=True)
            peaks = measure_peaks(self._engine.machine)
            timed = (StepProfile(**vars(step), seconds=float(time), peaks=peaks) for step, time in steps)
            return Profile(tuple(timed), peaks)

    def reload(self, mapping: "Mapping[str, Any] | Session | None" = None) -> None:
        """Replace parameters without compiling. If any is refused, none changes.

        Args:
            mapping: Arrays by parameter name; or, by filter name, a new data source, a `GammaAndBeta`
                or an `InstanceNormState`. With None, every data source is read again. Another session,
                such as a trainer, gives the parameters that both have.
        """
        if isinstance(mapping, Session):
            theirs, ours = mapping.parameters, self.parameters
            mapping = {name: theirs[name] for name in ours if name in theirs}
            if not mapping:
                raise ArgumentError("the two sessions have no parameter name in common")
        with self._turns:
            self._engine.use_parameters(self._engine.parameters.reloaded(mapping))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph with this session's values: a checkpoint, which `Graph.load` reads."""
        self._engine.graph.save(path, values=self.variables)

    def clone(self) -> "Session":
        """A session for another thread. It has its own arenas, and shares kernels and parameters.

        A `reload` on either side does not reach the other.
        """
        with self._turns:
            return Session(self._engine.twin())

    def close(self) -> None:
        """Give back the memory and the threads. Arrays that the session has returned stay valid."""
        with self._turns:
            if self._open:
                self._compiled_before_closing = self._open.kernels_compiled
                self._open.memory.release()
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise DTypeError(
            "a session holds native code and cannot be pickled or copied; use clone, or compile again"
        )

    @property
    def plan(self) -> Plan:
        """Where every byte of a run lives, and for which steps."""
        return self._inspected().planned.plan

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """The parameters by name, as read-only arrays."""
        with self._turns.lock:
            return self._engine.parameters.having(Role.PARAMETER)

    @property
    def variables(self) -> dict[str, np.ndarray]:
        """The parameters, and all else that `reload` takes: epsilons, and an optimizer's state and rate."""
        with self._turns.lock:
            return self._engine.parameters.having(Role.PARAMETER, Role.SETTING)

    @property
    def learning_rate(self) -> float:
        """A training session's rate. Setting it compiles nothing."""
        return float(str(self._engine.parameters.setting(LEARNING_RATE)))

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._engine.parameters.setting(LEARNING_RATE)
        self.reload({LEARNING_RATE: rate})

    @property
    def workspaces(self) -> WorkspaceManager:
        """The session's allocator, which callbacks and other code can draw on too."""
        return self._engine.manager

    @property
    def modes(self) -> frozenset[SessionMode]:
        """The mode in force of each pair, the two commands apart."""
        return self._engine.modes

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The input shapes that are known, by handle."""
        return dict(self._engine.shapes)

    @property
    def feeds(self) -> tuple[str, ...]:
        """The handles that a run must be given: the graph's inputs, and then its labels."""
        return tuple(dict.fromkeys([*self._engine.snapshot.inputs, *self._engine.feeds]))

    @property
    def threads(self) -> int:
        """How many threads a run uses, the caller's included."""
        return self._engine.threads

    @property
    def reserved_bytes(self) -> int:
        """The arena bytes held now."""
        engine = self._open
        return engine.memory.reserved_bytes if engine else 0

    @property
    def kernels_compiled(self) -> int:
        """How many kernels this session has had to compile, because the cache lacked them."""
        engine = self._open
        return engine.kernels_compiled if engine else self._compiled_before_closing

    @property
    def target(self) -> str:
        """The target in use."""
        return str(self._engine.machine)

    @property
    def target_reason(self) -> str:
        """Why it is that target, which matters under BACKEND_AUTO."""
        return self._engine.reason

    @property
    def flops(self) -> int:
        """The operations in one run, by the plain algorithms."""
        planned = self._inspected().planned
        return sum(dims.evaluate(step.definition.flops, planned.sizes) for step in planned.program.steps)

    @property
    def kernels(self) -> list[StepInfo]:
        """Each step's nodes, schedule and source."""
        self._require_debug("kernels")
        return describe_steps(self._inspected().planned)

    @property
    def ir(self) -> Any:
        """The program as a `tvm.IRModule`. Its `main` takes the inputs, and has the weights built in."""
        from tilery.schedules.lowering import with_weights  # which imports TVM

        execution = self._inspected()
        return with_weights(execution.planned.program, execution.weights)

    def __repr__(self) -> str:
        engine = self._open
        if engine is None:
            return "<Session, closed>"
        return f"<Session on {engine.machine}, {engine.threads} thread(s), shapes {dict(engine.shapes)}>"
