"""A copy of a session to ask questions of: other plans, any node's value, and each step's time."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilery.dsl.errors import UnknownNameError
from tilery.dsl.graph import require_default_format
from tilery.dsl.modes import SessionMode, switched
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.snapshot import Role, Snapshot
from tilery.runtime.feeding import arrays
from tilery.runtime.feeding.inputs import accept
from tilery.runtime.inspection.steps import StepInfo
from tilery.runtime.memory.plan import Plan
from tilery.runtime.planning.assembly import make_executable
from tilery.runtime.planning.planned import require_sane
from tilery.runtime.session import Session
from tilery.schedules.known_values import assuming
from tilery.schedules.program import Program

PROGRAMS_KEPT = 16


class Sandbox:
    def __init__(self, session: Session, inputs: Any) -> None:
        session._compiled("explore")
        clone = session.clone()._compiled("explore")
        self.modes, self.format = clone.modes, clone.snapshot.format
        self.precision, self.precisions = clone.config.precision, clone.machine.precisions
        self.memory_limit = clone.config.memory_limit
        modes = switched(clone.modes, SessionMode.DEBUG, SessionMode.INPUT_INSIDE, SessionMode.RESIZE_DIRECT)
        self._engine = engine = clone.variant(clone.snapshot.without_user_objects(), clone.manager, modes)
        self._session = Session(engine)
        given = arrays.by_handle(inputs, engine.feeds, "input")
        self._inputs = {handle: np.array(arrays.as_array(handle, value)) for handle, value in given.items()}
        accept(engine, self._inputs)
        self._programs: dict[object, tuple[Snapshot, Program]] = {}

    @functools.cached_property
    def trains(self) -> bool:
        return any(
            record.phase is TrainingPhase.BACKWARD for record in self._engine.snapshot.records.values()
        )

    def images(self) -> list[str]:
        """The nodes of the forward pass, with the inputs last."""
        forward = [r for r in self._engine.snapshot.records.values() if r.phase is TrainingPhase.FORWARD]
        return [
            r.handle for role in (Role.IMAGE, Role.INPUT, Role.PARAMETER) for r in forward if r.role is role
        ]

    def _results(self) -> list[str]:
        snapshot = self._engine.snapshot
        return [handle for handle in snapshot.outputs if handle not in snapshot.exports]

    def exports(self) -> list[str]:
        return list(self._engine.snapshot.exports)

    def exportable(self) -> list[str]:
        snapshot, results = self._engine.snapshot, self._results()
        forward = (
            r.handle
            for r in snapshot.records.values()
            if r.role is Role.IMAGE and r.phase is TrainingPhase.FORWARD
        )
        return [handle for handle in dict.fromkeys([*snapshot.exports, *forward]) if handle not in results]

    def image_size(self) -> dict[str, int]:
        """The batch, height and width of the first image among the inputs."""
        shape = next((shape for shape in self._engine.shapes.values() if len(shape) == 4), None)
        return {} if shape is None else {"batch": shape[0], "height": shape[2], "width": shape[3]}

    def plan(
        self,
        modes: Sequence[SessionMode],
        storage: str,
        exports: Sequence[str],
        size: Mapping[str, int],
        precision: str,
        memory_limit: int | None,
    ) -> Plan:
        """The plan that a session would have. No kernel of its run is compiled, and no arena is taken."""
        require_default_format(storage, self.trains)
        engine, chosen = copy.copy(self._engine), switched(self._engine.modes, *modes)
        engine.config = dataclasses.replace(engine.config, memory_limit=memory_limit)
        fused = SessionMode.CODEGEN_ENABLE in chosen
        old = tuple(self.image_size().values())
        shapes = {
            handle: (size["batch"], shape[1], size["height"], size["width"])
            if len(shape) == 4 and (shape[0], *shape[2:]) == old
            else shape
            for handle, shape in engine.shapes.items()
        }
        limited_by = SessionMode.RELEASE in chosen if memory_limit is None else (memory_limit, chosen)
        key = fused, storage, tuple(exports), tuple(shapes.values()), precision, limited_by
        if key not in self._programs:
            snapshot = self._changed(storage, exports)
            if precision != self.precision:
                unmarked = (dataclasses.replace(r, plain_sums="") for r in snapshot.records.values())
                weights = engine.values(Role.PARAMETER, Role.SETTING, Role.CONSTANT)
                snapshot = assuming(snapshot.having(unmarked), weights, precision)
            require_sane(snapshot, shapes)
            self._programs = dict(list(self._programs.items())[1 - PROGRAMS_KEPT :])
            program = engine.lowering(snapshot, shapes, engine.machine, chosen).program(engine.manager, {})
            self._programs[key] = snapshot, program
        snapshot, program = self._programs[key]
        parameter_bytes = engine.parameters.nbytes_with(program)
        return make_executable(program, {}, chosen, engine.manager, snapshot.exports, parameter_bytes).plan

    def _changed(self, storage: str, exports: Sequence[str]) -> Snapshot:
        snapshot = self._engine.snapshot
        stored = snapshot.having(
            dataclasses.replace(record, encoding=storage)
            for handle, record in snapshot.records.items()
            if record.role in (Role.IMAGE, Role.INPUT)
            and (record.phase, record.dtype, record.rounds) == (TrainingPhase.FORWARD, "float32", False)
            and handle not in snapshot.labels
        )
        outputs = (*self._results(), *exports)
        return dataclasses.replace(stored, outputs=outputs, exports=tuple(exports))

    def value(self, handle: str) -> np.ndarray:
        return np.asarray(self._session.peek(handle, self._inputs))

    def gradient(self, handle: str) -> np.ndarray:
        records = self._engine.snapshot.records
        if f"{handle}.grad" not in records:
            cause = "nothing that is trained comes before it, or the loss does not depend on it"
            if records[handle].role is Role.PARAMETER:
                cause = "the optimizer does not train it. It is frozen, or a running statistic"
            raise UnknownNameError(f"{handle!r} has no gradient: {cause}")
        return self.value(f"{handle}.grad")

    def steps(self) -> Sequence[StepInfo]:
        return self._session.kernels

    def timed_steps(self) -> Sequence[StepInfo]:
        """With their times, unless they are an emulator's."""
        if self._engine.machine.is_emulated:
            return self.steps()
        return self._session.profile(self._inputs).steps
