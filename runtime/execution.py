"""A plan bound to memory and weights: the thing that runs."""

import abc
import copy
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import RunStopped, SessionError
from tilery.dsl.operation import StateOp
from tilery.dsl.snapshot import Role
from tilery.dsl.symbolic import dims
from tilery.dsl.workspaces import ArrayType
from tilery.runtime.feeding.ports import Port, Ports
from tilery.runtime.inspection.steps import StepInfo, describe_steps
from tilery.runtime.memory.plan import Plan
from tilery.runtime.planning.executable import Executable
from tilery.runtime.planning.needs import array_type
from tilery.runtime.planning.planned import Planned
from tilery.runtime.workspaces.arrays import WorkspaceArray
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.program import Slot

Callback = Callable[[dict[str, WorkspaceArray], StepInfo], bool | None]


class Execution(Ports):
    """A planned program on some device."""

    weights: list[np.ndarray]

    def __init__(
        self,
        planned: Planned,
        inputs: dict[str, Port],
        outputs: dict[str, Port],
        returned: tuple[str, ...],
        bases: "ctypes.Array[ctypes.c_int64]",
        own: list[np.ndarray],
    ) -> None:
        self.planned, self.executable = planned, planned.executable
        super().__init__(inputs, outputs, returned, planned.modes, bases, own)

    @staticmethod
    def port_for(executable: Executable, slot: Slot, base: int) -> Port:
        """With no slot yet."""
        allocator, record = executable.allocator(slot), slot.record
        shape = dims.evaluate_shape(slot.storage.shape, executable.sizes)
        dtype = formats.array_dtype(slot.storage.encoding)
        port = Port(shape, dtype, base, None, allocator if callable(allocator) else None)
        if record and record.role is Role.STATE:
            assert isinstance(record.op, StateOp)
            port.unpack = functools.partial(record.op.unpack, owner=record.filter)
        return port

    @property
    def plan(self) -> Plan:
        return self.executable.plan

    @property
    def flops(self) -> int:
        return dims.evaluate(self.executable.program.flops, self.executable.sizes)

    def with_weights(self, weights: list[np.ndarray]) -> Self:
        """A copy that runs in the same memory, on other weights."""
        other = copy.copy(self)
        other._use_weights(weights)
        return other

    @abc.abstractmethod
    def _use_weights(self, weights: list[np.ndarray]) -> None:
        """It replaces attributes and edits none, since a copy shares them."""

    @abc.abstractmethod
    def run_steps(self, first: int, last: int) -> int:
        """Within `running`. It returns the step to go on from, which a jump may make another than `last`."""

    def number_in(self, slot: Slot) -> int:
        """A flag or a count, between two steps."""
        raise NotImplementedError

    @abc.abstractmethod
    def time_steps(self, seconds: np.ndarray) -> None:
        """Run once, and write each step's time."""

    @abc.abstractmethod
    def visiting(
        self, slots: Sequence[Slot], inputs: Mapping[str, np.ndarray], destinations: Mapping[str, np.ndarray]
    ) -> AbstractContextManager[dict[Slot, np.ndarray]]:
        """The bytes of those slots that are no weights, to read and write between two steps."""

    def running(self) -> AbstractContextManager[None]:
        """Brings the inputs to the kernels, and afterwards the outputs to the caller."""
        return nullcontext()

    def settle(self) -> None:
        """Bring what training has made of the variables into their arrays."""

    def run_with_callbacks(
        self,
        inputs: Mapping[str, np.ndarray],
        destinations: Mapping[str, np.ndarray],
        manager: WorkspaceManager,
        before: Callback | None,
        after: Callback | None,
    ) -> None:
        program, buffer_of = self.executable.program, self.executable.buffer_of
        counts = set(program.counts.values())
        input_buffers = {buffer_of[slot] for slot in program.inputs.values()}

        def goes_on(callback: Callback | None, slots: tuple[Slot, ...], info: StepInfo) -> bool:
            if callback is None:
                return True
            with self.visiting(slots, inputs, destinations) as memories, manager.lend() as lend:
                shown, widened, sizes = {}, [], dict(self.executable.sizes)
                for symbol, slot in program.counts.items():
                    sizes[symbol] = dims.counted(symbol, self.number_in(slot), sizes)
                for slot, memory in memories.items():
                    kind = ArrayType.INPUT if buffer_of[slot] in input_buffers else array_type(slot)
                    array = stored = slot.storage.view(memory, sizes)
                    if slot.storage.encoding == formats.BFLOAT16:  # which NumPy lacks
                        array = formats.from_bfloat16(stored)
                        widened.append((stored, array))
                    shown[slot.handle] = lend(kind, array)
                found = list(map(self.number_in, program.counts.values()))
                verdict = callback(shown, info)
                if counts.intersection(slots) and found != [*map(self.number_in, program.counts.values())]:
                    raise SessionError("a callback cannot change a count")
                for stored, array in widened:
                    stored[...] = formats.to_bfloat16(array)
            return not (isinstance(verdict, bool | np.bool_) and not verdict)

        following, described = 0, describe_steps(self.executable)
        with self.running():
            while (number := following) < len(program.steps):
                step, info, following = program.steps[number], described[number], number + 1
                only_if, unless = step.control[:2]
                if not all(map(self.number_in, only_if)) or any(map(self.number_in, unless)):
                    continue
                if goes_on(before, step.inputs, info):
                    following = self.run_steps(number, number + 1)
                elif program.follows_data:
                    raise SessionError("no step can be skipped where data decides sizes, loops or branches")
                if not goes_on(after, step.outputs, info):
                    raise RunStopped(f"the `after` callback stopped the run at step {info.name!r}")
