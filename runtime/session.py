"""A compiled graph, ready to run."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilery.dsl import dims, formats
from tilery.dsl.errors import ArgumentError, DTypeError, SessionError, UnknownNameError
from tilery.dsl.modes import DEFAULT_MODES, SessionMode, checked_mode, switched
from tilery.runtime import arrays
from tilery.runtime.execution import Callback, Execution
from tilery.runtime.inspection import Profile, StepInfo, StepProfile, describe_steps
from tilery.runtime.plan import Plan
from tilery.runtime.resizing import checked_shapes
from tilery.runtime.turns import Turns
from tilery.runtime.workspaces import WorkspaceManager

if TYPE_CHECKING:
    from tilery.runtime.engine import Engine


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

    def _planned(self) -> Execution:
        """The present plan, made again first if the workspaces have changed."""
        engine = self._engine
        if engine.execution is None:
            deferred = SessionMode.RESIZE_DEFER in engine.modes
            cause = (
                "under RESIZE_DEFER, call resize first" if deferred else "run it, or give resize the shapes"
            )
            raise SessionError(f"the session has no plan yet: {cause}")
        if engine.execution.planned.revision != engine.manager.revision:
            return engine.arrange(engine.shapes, engine.modes, engine.sizing)
        return engine.execution

    def _inspected(self) -> Execution:
        """As `_planned`, for properties, which a callback may read."""
        with self._turns.lock:
            execution = self._engine.execution
            return execution if execution and self._turns.busy else self._planned()

    def _require_debug(self, what: str) -> None:
        if SessionMode.RELEASE in self._engine.modes:
            raise SessionError(
                f"{what} needs the mode DEBUG; under RELEASE a session keeps no step information"
            )

    def _accept(self, inputs: Any) -> tuple[Execution, dict[str, np.ndarray]]:
        """Check a run's inputs, and resize for them if need be."""
        engine, checked, resized = self._engine, {}, False
        records, modes = engine.snapshot.records, engine.modes
        inside = SessionMode.INPUT_INSIDE in modes
        for handle, value in arrays.by_handle(
            {} if inputs is None else inputs, engine.snapshot.inputs, "input"
        ).items():
            encoding = records[handle].encoding
            if not inside:
                fix = "; INPUT_USER reads it in place, and INPUT_INSIDE would copy it"
                array = arrays.as_array(handle, value) if hasattr(value, "__dlpack__") else value
                arrays.require_direct(f"input {handle!r}", array, formats.array_dtype(encoding), False, fix)
            else:
                array = value if type(value) is np.ndarray else arrays.as_array(handle, value)
                if array.dtype != formats.array_dtype(encoding):
                    array = arrays.castable(handle, array, encoding)
            checked[handle] = array
            resized |= array.shape != engine.shapes.get(handle)
        if len(checked) < len(engine.snapshot.inputs):
            self._require_filled(checked, resized)
        if not resized and (engine.execution or SessionMode.RESIZE_DEFER in modes):
            return self._planned(), checked
        shapes = {**engine.shapes, **{handle: array.shape for handle, array in checked.items()}}
        if SessionMode.RESIZE_DEFER in modes:
            self._planned()
            raise SessionError(
                f"the session is sized for {dict(engine.shapes)}, and got {shapes}; "
                "under RESIZE_DEFER, call resize first"
            )
        return engine.arrange(shapes, modes, engine.sizing), checked

    def _require_filled(self, given: Mapping[str, np.ndarray], resized: bool) -> None:
        engine = self._engine
        ready: set[str] = set()
        if not resized and (engine.execution or SessionMode.RESIZE_DEFER in engine.modes):
            # An input left out of a dict is more likely forgotten than meant to repeat.
            ready = self._planned().lent if given else self._planned().filled
        if missing := [
            handle for handle in engine.snapshot.inputs if handle not in given and handle not in ready
        ]:
            inside = SessionMode.INPUT_INSIDE in engine.modes
            hint = ", or fill session.input(handle) after the last resize or change of mode" if inside else ""
            raise ArgumentError(f"no value for input {', '.join(map(repr, missing))}; pass it{hint}")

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
            execution, checked = self._accept(inputs)
            destinations = execution.bind(checked, out, watched)
            if watched:
                execution.run_with_callbacks(checked, destinations, self._engine.manager, before, after)
            else:
                execution.table.run(0, execution.table.count)
            return execution.results(destinations)

    def input(self, handle: str) -> np.ndarray:
        """An input's slot, to fill before `run()`. It serves until a resize or a change of mode."""
        with self._turns:
            if handle not in self._engine.snapshot.inputs:
                raise UnknownNameError.among("input", handle, self._engine.snapshot.inputs)
            if SessionMode.INPUT_USER in self._engine.modes:
                raise SessionError("under INPUT_USER inputs have no slots; pass the array to run")
            execution = self._planned()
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
            wanted = {**engine.shapes, **checked_shapes(shapes, engine.snapshot.inputs)}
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
            with Session(side) as session:
                return session.run(inputs)[handle]

    def profile(self, inputs: Any = None, *, runs: int = 5) -> Profile:
        """Each step's median time over some runs, after one to warm up."""
        with self._turns:
            self._require_debug("profile")
            if not isinstance(runs, int) or runs < 1:
                raise ArgumentError(f"runs must be a positive integer, and got {runs!r}")
            execution, checked = self._accept(inputs)
            destinations = execution.bind(checked, None)
            seconds = np.zeros((runs + 1, execution.table.count))
            for row in seconds:
                execution.table.run(0, len(row), row)
            del destinations  # the table pointed at them until here
            steps = zip(describe_steps(execution.planned), np.median(seconds[1:], axis=0), strict=True)
            return Profile(tuple(StepProfile(**vars(step), seconds=float(time)) for step, time in steps))

    def reload(self, mapping: Mapping[str, Any] | None = None) -> None:
        """Replace parameters without compiling. If any is refused, none changes.

        Args:
            mapping: Arrays by parameter name; or, by filter name, a new data source, a `GammaAndBeta`
                or an `InstanceNormState`. With None, every data source is read again.
        """
        with self._turns:
            self._engine.use_parameters(self._engine.parameters.reloaded(mapping))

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
        return self._engine.parameters.listed()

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
