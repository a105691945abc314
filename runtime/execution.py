"""A plan bound to memory and weights: the thing that runs."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from tilery.dsl import dims, formats
from tilery.dsl.errors import RunStopped
from tilery.dsl.operation import StateOp
from tilery.dsl.snapshot import Role
from tilery.dsl.workspaces import ArrayType
from tilery.runtime.buffers import array_type
from tilery.runtime.inspection import StepInfo, describe_steps
from tilery.runtime.native import Pool, Table, address_of
from tilery.runtime.plan_report import Plan
from tilery.runtime.ports import Port, Ports
from tilery.runtime.workspace_arrays import WorkspaceArray
from tilery.runtime.workspaces import WorkspaceManager
from tilery.schedules.program import Slot

if TYPE_CHECKING:
    from tilery.runtime.planned import Planned

Callback = Callable[[dict[str, WorkspaceArray], StepInfo], bool | None]


class Execution(Ports):
    def __init__(
        self,
        planned: "Planned",
        views: list[np.ndarray],
        weights: list[np.ndarray],
        pool: Pool,
        returned: tuple[str, ...],
        input_arrays: Mapping[str, np.ndarray],
    ) -> None:
        self.planned, self.weights, self._views = planned, weights, views
        bases = [0, *map(address_of, views)]
        self.table = Table(planned.steps, bases + [0] * (planned.bases - len(bases)), pool)
        inputs = {handle: self._port(slot) for handle, slot in planned.program.inputs.items()}
        outputs = {handle: self._port(slot) for handle, slot in planned.program.outputs.items()}
        for handle, array in input_arrays.items():
            inputs[handle].inside = array
        # Buffers are slices of a few blocks, and overlap checks need only those.
        blocks = (view.base if isinstance(view.base, np.ndarray) else view for view in views)
        own = [*{id(block): block for block in blocks}.values(), *input_arrays.values()]
        super().__init__(inputs, outputs, returned, planned.modes, self.table.bases, own)
        self.use_weights(weights)

    def _port(self, slot: Slot) -> Port:
        home, record = self.planned.needs.homes[slot], slot.record
        shape = dims.evaluate_shape(slot.storage.shape, self.planned.sizes)
        dtype = formats.array_dtype(slot.storage.encoding)
        inside = None if home.request is None else np.ndarray(shape, dtype, self._views[home.request])
        port = Port(shape, dtype, home.base, inside, home.allocator if callable(home.allocator) else None)
        if record and record.role is Role.STATE:
            assert isinstance(record.op, StateOp)
            port.unpack = functools.partial(record.op.unpack, owner=record.filter)
        return port

    def run(self) -> None:
        self.table.run(0, self.table.count)

    @property
    def plan(self) -> Plan:
        return self.planned.plan

    @property
    def flops(self) -> int:
        return dims.evaluate(self.planned.program.flops, self.planned.sizes)

    def use_weights(self, weights: list[np.ndarray]) -> None:
        before, self.weights = self.weights, weights
        for slot, array in zip(self.planned.program.weights, weights, strict=True):
            self.table.bases[self.planned.needs.homes[slot].base] = address_of(array)
        del before  # only now, so that the table never points at freed memory

    def run_with_callbacks(
        self,
        inputs: Mapping[str, np.ndarray],
        destinations: Mapping[str, np.ndarray],
        manager: WorkspaceManager,
        before: Callback | None,
        after: Callback | None,
    ) -> None:
        program, homes = self.planned.program, self.planned.needs.homes
        outside = {homes[program.outputs[handle]]: array for handle, array in destinations.items()}
        for handle, port in self.inputs.items():
            array = (inputs[handle] if port.inside is None else port.inside).view()
            array.flags.writeable &= port.inside is not None  # the caller's inputs are never written
            outside[homes[program.inputs[handle]]] = array
        input_homes = {homes[slot] for slot in program.inputs.values()}

        def goes_on(callback: Callback | None, slots: tuple[Slot, ...], info: StepInfo) -> bool:
            if callback is None:
                return True
            with manager.lend() as lend:
                shown = {}
                for slot in slots:
                    home = homes[slot]
                    memory = outside.get(home) if home.request is None else self._views[home.request]
                    if memory is not None:  # or it is a weight
                        kind = ArrayType.INPUT if home in input_homes else array_type(slot)
                        shown[slot.handle] = lend(kind, slot.storage.view(memory, self.planned.sizes))
                verdict = callback(shown, info)
            return not (isinstance(verdict, bool | np.bool_) and not verdict)

        for number, (step, info) in enumerate(zip(program.steps, describe_steps(self.planned), strict=True)):
            if goes_on(before, step.inputs, info):
                self.table.run(number, number + 1)
            if not goes_on(after, (step.output,), info):
                raise RunStopped(f"the `after` callback stopped the run at step {info.name!r}")
