"""A plan bound to memory and weights: the thing that runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilery.dsl import dims, formats
from tilery.dsl.errors import ArgumentError, MemoryLimitError, RunStopped, SessionError
from tilery.dsl.modes import SessionMode
from tilery.dsl.operation import StateOp
from tilery.dsl.snapshot import Record, Role
from tilery.dsl.workspaces import ArrayType
from tilery.runtime import arrays
from tilery.runtime.buffers import array_type
from tilery.runtime.inspection import StepInfo, describe_steps
from tilery.runtime.native import Pool, Table, address_of
from tilery.runtime.workspace_arrays import WorkspaceArray
from tilery.runtime.workspaces import WorkspaceManager
from tilery.schedules.program import Slot

if TYPE_CHECKING:
    from tilery.runtime.planned import Planned

Callback = Callable[[dict[str, WorkspaceArray], StepInfo], bool | None]


@dataclass(slots=True)
class Port:
    """An input or an output."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    base: int
    allocator: Callable[..., np.ndarray] | None
    state: Record | None
    inside: np.ndarray | None
    """Its slot, if the session holds one."""


class Execution:
    def __init__(
        self,
        planned: "Planned",
        views: list[np.ndarray],
        weights: list[np.ndarray],
        pool: Pool,
        returned: tuple[str, ...],
        input_arrays: Mapping[str, np.ndarray],
    ) -> None:
        self.planned, self.shapes = planned, planned.shapes
        self._views, self._returned = views, returned
        self._inputs_inside = SessionMode.INPUT_INSIDE in planned.modes
        self._outputs_inside = SessionMode.OUTPUT_INSIDE in planned.modes
        bases = [0, *map(address_of, views)]
        self.table = Table(planned.steps, bases + [0] * (planned.bases - len(bases)), pool)
        self.inputs = {handle: self._port(slot) for handle, slot in planned.program.inputs.items()}
        self.outputs = {handle: self._port(slot) for handle, slot in planned.program.outputs.items()}
        for handle, array in input_arrays.items():
            self.inputs[handle].inside = array
            self.table.bases[self.inputs[handle].base] = address_of(array)
        # Buffers are slices of a few blocks, and overlap checks need only those.
        blocks = {
            id(block): block
            for view in views
            for block in [view if not isinstance(view.base, np.ndarray) else view.base]
        }
        self._own = [
            ("the session's own memory", block) for block in (*blocks.values(), *input_arrays.values())
        ]
        self.filled: set[str] = set()
        """The inputs whose slots hold a value."""
        self.lent: set[str] = set()
        """Those that the caller fills by itself."""
        self.weights = weights
        self.use_weights(weights)

    def _port(self, slot: Slot) -> Port:
        home, sizes = self.planned.needs.homes[slot], self.planned.sizes
        shape, dtype = (
            dims.evaluate_shape(slot.storage.shape, sizes),
            formats.array_dtype(slot.storage.encoding),
        )
        inside = None if home.request is None else np.ndarray(shape, dtype, self._views[home.request])
        state = slot.record if slot.record and slot.record.role is Role.STATE else None
        return Port(
            shape, dtype, home.base, home.allocator if callable(home.allocator) else None, state, inside
        )

    def use_weights(self, weights: list[np.ndarray]) -> None:
        before, self.weights = self.weights, weights
        for slot, array in zip(self.planned.program.weights, weights, strict=True):
            self.table.bases[self.planned.needs.homes[slot].base] = address_of(array)
        del before  # only now, so that the table never points at freed memory

    def bind(self, inputs: Mapping[str, np.ndarray], out: Any, clear: bool = False) -> dict[str, np.ndarray]:
        """Point the table at a run's arrays, and return the destination of each output.

        Nothing is written until every array has passed its checks.
        """
        bases, destinations = self.table.bases, {}
        given = {} if out is None else self._checked_out(out)
        in_use = self._own
        if not self._inputs_inside:
            for handle, array in inputs.items():
                if in_use:
                    arrays.require_apart(f"input {handle!r}, under INPUT_USER,", array, in_use)
                bases[self.inputs[handle].base] = address_of(array)
            in_use = [*in_use, *((f"input {handle!r}", array) for handle, array in inputs.items())]
        for handle, port in self.outputs.items():
            if handle in given or port.allocator:
                what = (
                    f"out[{handle!r}]" if handle in given else f"the array from the allocator of {handle!r}"
                )
                array = (
                    given[handle]
                    if handle in given or not port.allocator
                    else port.allocator(port.shape, port.dtype)
                )
                arrays.require_destination(what, array, port.shape, port.dtype)
                arrays.require_apart(what, array, in_use)
                in_use = [*in_use, (what, array)]
            elif port.inside is not None and self._outputs_inside:
                array = port.inside.view()
                array.flags.writeable = False
            else:
                try:
                    array = (np.zeros if clear else np.empty)(port.shape, port.dtype)
                except MemoryError as error:
                    raise MemoryLimitError(f"no memory is left for output {handle!r}: {error}") from None
            if port.inside is None:
                bases[port.base] = address_of(array)
            destinations[handle] = array
        if self._inputs_inside:
            self._copy_in(inputs)
        return destinations

    def _checked_out(self, out: Any) -> Mapping[str, Any]:
        if self._outputs_inside:
            raise SessionError("out= needs the mode OUTPUT_USER; under OUTPUT_INSIDE, results are views")
        given = arrays.by_handle(out, dict.fromkeys(self._returned), "output")
        for handle in given:
            if self.outputs[handle].state:
                raise ArgumentError(f"out= takes arrays for images, and {handle!r} is a state")
        return given

    def _copy_in(self, inputs: Mapping[str, np.ndarray]) -> None:
        if len(inputs) > 1:  # one may be a view of the slot that another is about to fill
            aliased = [
                h for h, a in inputs.items() if any(np.may_share_memory(a, own) for _, own in self._own)
            ]
            inputs = {**inputs, **{handle: inputs[handle].copy() for handle in aliased}}
        for handle, array in inputs.items():
            slot = self.inputs[handle].inside
            assert slot is not None
            slot[...] = array
            self.filled.add(handle)

    def results(self, destinations: dict[str, np.ndarray]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for handle in self._returned:
            port = self.outputs[handle]
            array = results[handle] = destinations[handle]
            if port.inside is not None and not self._outputs_inside:  # a persistent node
                array[...] = port.inside
            if port.state:
                assert isinstance(port.state.op, StateOp) and port.state.filter is not None
                results[handle] = port.state.op.unpack(array, port.state.filter)
        return results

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
