"""A compiled graph, ready to run."""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilery.dsl import habits, module_state
from tilery.dsl.checks import integer
from tilery.dsl.display import Viewable
from tilery.dsl.errors import DTypeError, RunStopped, SessionError, UnknownNameError, brief_when_interrupted
from tilery.dsl.modes import DEFAULT_MODES, SessionMode, checked_mode, fusion_mode, switched
from tilery.dsl.readers import is_torch_module
from tilery.dsl.snapshot import Role
from tilery.dsl.training.optimizers import LEARNING_RATE
from tilery.runtime.execution import Callback, Execution
from tilery.runtime.exported.loaded import LoadedEngine
from tilery.runtime.feeding.inputs import accept, called_with
from tilery.runtime.feeding.ports import Ports
from tilery.runtime.inspection.profile import Profile, StepProfile, noise_for, rated
from tilery.runtime.inspection.steps import StepInfo, describe_steps
from tilery.runtime.memory.plan import Plan
from tilery.runtime.resizing import checked_shapes
from tilery.runtime.transfer import given_out, in_common, under_our_names
from tilery.runtime.turns import Turns, in_turn
from tilery.runtime.workspaces.manager import WorkspaceManager

if TYPE_CHECKING:
    from tilery.runtime.compiler.engine import Engine


class Session(Viewable, habits.Advising):
    """What `ty.compile` and `ty.load` return. It is a context manager, and calling threads take turns."""

    _advice = habits.SESSION

    def __init__(self, engine: "Engine | LoadedEngine") -> None:
        self._open: Engine | LoadedEngine | None = engine
        self._turns = Turns()
        self._compiled_before_closing = 0

    @property
    def _engine(self) -> "Engine | LoadedEngine":
        if self._open is None:
            raise SessionError("the session is closed")
        return self._open

    def _compiled(self, what: str) -> "Engine":
        """The engine, for something that needs the graph."""
        engine = self._engine
        if isinstance(engine, LoadedEngine):
            raise SessionError(
                f"{what} needs the graph, and an exported library holds only kernels, weights and a plan; "
                "use ty.compile"
            )
        return engine

    def _debugged(self, what: str) -> "Engine":
        engine = self._compiled(what)
        if SessionMode.RELEASE in engine.modes:
            raise SessionError(
                f"{what} needs the mode DEBUG; under RELEASE a session keeps no step information"
            )
        return engine

    def _inspected(self) -> Ports:
        """The present plan, for properties, which a callback may read."""
        with self._turns.lock:
            execution = self._engine.execution
            return execution if execution and self._turns.busy else self._engine.current()

    def _steps(self) -> Execution:
        execution = self._inspected()
        assert isinstance(execution, Execution)
        return execution

    @brief_when_interrupted
    @in_turn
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
        if before is not None or after is not None:
            return self._run_watched(inputs, out, before, after)
        execution, checked = accept(self._engine, inputs)
        destinations = execution.bind(checked, out)
        execution.run()
        return execution.results(destinations)

    def __call__(self, /, *lone: Any, **inputs: Any) -> Any:
        """`run` as a PyTorch module is called. It returns the lone output, or else a tuple of them all."""
        outputs = tuple(self.run(called_with(lone, inputs, self.feeds)).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def _run_watched(
        self, inputs: Any, out: Any, before: Callback | None, after: Callback | None
    ) -> dict[str, Any]:
        engine = self._debugged("a callback")
        if not all(callback is None or callable(callback) for callback in (before, after)):
            raise DTypeError("before and after must be functions of (arrays, info)")
        checked = accept(engine, inputs)[1]
        kept = engine.state
        try:
            engine.state = engine.detached()
            execution = self._steps()
            destinations = execution.bind(checked, out, clear=True)
            execution.run_with_callbacks(checked, destinations, engine.manager, before, after)
        except RunStopped:
            raise
        except BaseException:  # Python runs between the kernels, so a training step can end half way
            engine.state = kept
            raise
        return execution.results(destinations)

    @in_turn
    def input(self, handle: str) -> np.ndarray:
        """An input's slot, to fill before `run()`. It serves until a resize or a change of mode."""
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

    @brief_when_interrupted
    @in_turn
    def resize(self, shapes: Any = None) -> None:
        """Plan for other input shapes. If that fails, the session goes on at its old ones.

        Inputs that are left out keep their shapes, so `resize()` plans for those given to `compile`.
        """
        engine = self._engine
        wanted = {**engine.shapes, **checked_shapes(shapes, engine)}
        if wanted != engine.shapes or engine.execution is None:
            engine.resize(wanted)

    @in_turn
    def set_mode(self, mode: SessionMode | int | str) -> None:
        """Switch to a mode from its opposite, or give the command RESIZE_CHECK or RESIZE_FIX."""
        self._engine.set_mode(checked_mode(mode))

    @brief_when_interrupted
    @in_turn
    def peek(self, handle: str, inputs: Any = None) -> Any:
        """The value of any node, exported or not. The session is left as it was."""
        engine = self._compiled("peek")
        modes = switched(DEFAULT_MODES, fusion_mode(SessionMode.CODEGEN_ENABLE in engine.modes))
        if engine.config.memory_limit is not None:  # which a copy of the inputs might break
            modes = switched(modes, *engine.modes & {SessionMode.INPUT_USER})
        side = engine.variant(engine.snapshot.peeking_at(handle), WorkspaceManager(), modes)
        if inputs is None and (execution := engine.execution):
            inputs = {h: port.inside for h, port in execution.inputs.items() if h in execution.filled}
        if isinstance(inputs, Mapping):  # the node may come before the loss
            inputs = {h: value for h, value in inputs.items() if h in side.feeds or h not in engine.feeds}
        with Session(side) as session:
            return session.run(inputs)[handle]

    @brief_when_interrupted
    @in_turn
    def profile(self, inputs: Any = None, *, runs: int = 5) -> Profile:
        """Each step's median time over some runs, after one to warm up. It changes no parameter."""
        engine = self._debugged("profile")
        runs = integer("runs", runs, 1)
        checked = accept(engine, inputs)[1]
        execution = engine.detached().execution  # profiling must not train
        assert execution is not None
        destinations = execution.bind(checked, None)
        seconds = np.zeros((runs + 1, len(execution.executable.arguments)))
        for row in seconds:
            execution.time_steps(row)
        steps = zip(describe_steps(execution.executable), np.median(seconds[1:], axis=0), strict=True)
        peaks = engine.backend.peaks()
        timed = tuple(rated(step, float(time), peaks) for step, time in steps)
        profile = engine.backend.completed(Profile(timed, peaks), execution)
        del destinations  # the table pointed at them until here
        return profile

    def reload(self, mapping: Any = None) -> None:
        """Replace parameters without compiling. If any is refused, none changes.

        Args:
            mapping: Arrays by parameter name; or, by filter name, a new data source, a `GammaAndBeta`
                or an `InstanceNormState`. With None, every data source is read again. Another session,
                such as a trainer, gives the parameters that both have. Unnamed layers are matched by
                their nodes or their place in the graph, and refused where that leaves a doubt. For a graph
                from `from_torch`, the module or its `state_dict` serves too.
        """
        if isinstance(mapping, Session):
            mapping = in_common(
                self.parameters, self._engine.layers, mapping.parameters, mapping._engine.layers
            )
        elif isinstance(mapping, Mapping) or is_torch_module(mapping):
            engine = self._engine
            entries = mapping if isinstance(mapping, Mapping) else module_state.entries_of(mapping)
            states = () if isinstance(engine, LoadedEngine) else engine.snapshot.module_states
            mapping = under_our_names(module_state.parameters_among(entries, states), engine.layers)
        self._reload(mapping)

    @in_turn
    def _reload(self, changes: Mapping[str, Any] | None) -> None:
        self._engine.reload(changes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph with this session's values: a checkpoint, which `Graph.load` reads."""
        with self._turns.lock:
            engine = self._compiled("save")
            values = engine.values(Role.PARAMETER, Role.SETTING, Role.CONSTANT)
        engine.save_with(path, values)

    @in_turn
    def export(
        self,
        path: str | os.PathLike[str],
        *,
        target: str | Mapping[str, Any] | None = None,
        max_shapes: Any = None,
        prefix: str = "tilery",
    ) -> None:
        """Write one library with the kernels, the present weights and the plan, and a C header beside it.

        It needs neither Python nor TVM, and `ty.load` opens it. A failure leaves the old files whole.

        Args:
            path: A `.so`, or for macOS a `.dylib`. A `.metal` or `.metallib` is for a GPU, and gets a
                manifest and the weights beside it.
            target: "x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64", "apple-m1" or a TVM target dict.
                By default it is the session's. For a GPU, "metal" or "metal-ios".
            max_shapes: After RESIZE_FIX, the largest input shapes to plan for. By default, the largest seen.
            prefix: What the C names start with. Two models in one program need two.
        """
        engine = self._compiled("export")
        from tilery.runtime.compiler.exporting import export  # which imports TVM

        export(engine, path, target, max_shapes, prefix)

    @in_turn
    def clone(self) -> "Session":
        """A session for another thread. It has its own arenas, and shares kernels and parameters.

        A `reload` on either side does not reach the other.
        """
        return Session(self._engine.twin())

    @in_turn
    def close(self) -> None:
        """Give back the memory and the threads. Arrays that the session has returned stay valid."""
        if engine := self._open:
            self._compiled_before_closing, self._open = engine.kernels_compiled, None
            engine.release()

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
        return self._inspected().plan

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """The parameters by name, as read-only arrays."""
        with self._turns.lock:
            return given_out(self._engine.values(Role.PARAMETER), self._engine.layers)

    @property
    def variables(self) -> dict[str, np.ndarray]:
        """The parameters, and all else that `reload` takes: epsilons, and an optimizer's state and rate."""
        with self._turns.lock:
            return given_out(self._engine.values(Role.PARAMETER, Role.SETTING), self._engine.layers)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the parameters by name, which a PyTorch module's `load_state_dict` takes as they are.

        For a graph from `from_torch`, it has every entry of the module's own, and then any other parameters.
        """
        with self._turns.lock:
            engine = self._compiled("state_dict")
            arrays, values = engine.values(Role.PARAMETER), engine.values(Role.PARAMETER, Role.SETTING)
            states, trained = engine.snapshot.module_states, engine.snapshot.updates
        return module_state.state_dict(states, arrays, values, trained)

    @property
    def learning_rate(self) -> float:
        """A training session's rate. Setting it compiles nothing."""
        return float(str(self._rate()))

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._rate()
        self.reload({LEARNING_RATE: rate})

    def _rate(self) -> np.ndarray:
        with self._turns.lock:
            rate = self._engine.setting(LEARNING_RATE)
        if rate is None:
            raise SessionError(f"the session has no {LEARNING_RATE}: its graph was made with no optimizer")
        return rate

    @property
    def workspaces(self) -> WorkspaceManager:
        """The session's allocator, which callbacks and other code can draw on too."""
        return self._compiled("workspaces").manager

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
        return tuple(self._engine.feeds)

    @property
    def threads(self) -> int:
        """How many threads a run uses, the caller's included."""
        return self._engine.threads

    @property
    def reserved_bytes(self) -> int:
        """The arena bytes held now."""
        engine = self._open
        return engine.reserved_bytes if engine else 0

    @property
    def kernels_compiled(self) -> int:
        """How many kernels this session has had to compile, because the cache lacked them."""
        engine = self._open
        return engine.kernels_compiled if engine else self._compiled_before_closing

    @property
    def target(self) -> str:
        """The target in use."""
        return self._engine.target

    @property
    def target_reason(self) -> str:
        """Why it is that target, which matters under BACKEND_AUTO."""
        return self._engine.reason

    @property
    def flops(self) -> int:
        """The operations in one run, by the plain algorithms."""
        return self._inspected().flops

    @property
    def kernels(self) -> list[StepInfo]:
        """Each step's nodes, rule, loops and source. `print` one, or what its `explain()` returns."""
        engine, executable = self._debugged("kernels"), self._steps().executable
        shapes = dict(engine.shapes)

        @functools.cache
        def timed() -> dict[str, StepProfile]:
            if executable.program.follows_data and engine.config.memory_limit is None:
                raise SessionError("its times depend on the data; use session.profile(inputs).steps")
            inputs = {h: noise_for(shapes[h], engine.snapshot.records[h].dtype) for h in engine.feeds}
            with self.clone() as copy:
                return {step.name: step for step in copy.profile(inputs).steps}

        return describe_steps(executable, lambda name: timed()[name])

    @property
    def stages(self) -> dict[str, str]:
        """The compiler's typed graph as text, after each of its passes, by the pass's name and in order."""
        engine = self._compiled("stages")
        from tilery.schedules.lowering import graph_texts  # which imports TVM
        from tilery.schedules.tuning import records

        with self._turns.lock:
            budget, fused = self._steps().planned.program.budget, SessionMode.CODEGEN_ENABLE in engine.modes
            shapes = engine.sizing.kernel_shapes(engine.shapes)
            tuned = records.chooser(records.choices(engine.tuning, engine.machine))
            return graph_texts(engine.snapshot, shapes, engine.machine, fused, budget, tuned)

    @property
    def ir(self) -> Any:
        """The program as a `tvm.IRModule`. Its `main` takes the inputs, and has the weights built in."""
        engine = self._compiled("ir")
        from tilery.schedules.module.user_passes import with_weights  # which imports TVM

        with self._turns.lock:  # or another thread's training step would change the weights meanwhile
            execution = self._steps()
            execution.settle()
            if execution.planned.program.savings.for_cache:  # stock TVM cannot run its loops
                whole = engine.lowering(
                    engine.snapshot, engine.shapes, engine.machine, engine.modes
                ).lowered()
                return with_weights(whole, engine.weights_for(whole, engine.host_machine))
            return with_weights(execution.planned.program, execution.weights)

    def __repr__(self) -> str:
        engine = self._open
        if engine is None:
            return "<Session, closed>"
        return f"<Session on {engine.target}, {engine.threads} thread(s), shapes {dict(engine.shapes)}>"
