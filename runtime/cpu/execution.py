"""A plan bound to the CPU's memory and weights, as a table for the C core."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from tilery.runtime.execution import Execution
from tilery.runtime.feeding.ports import Port
from tilery.runtime.system.native import Pool, Table, address_of
from tilery.schedules.program import Slot

if TYPE_CHECKING:
    from tilery.runtime.planning.planned import Planned

LONG_RUN_BYTES = 2**25
"""A plan of more than this may take a good part of a second."""


class CpuExecution(Execution):
    def __init__(
        self,
        planned: "Planned",
        views: list[np.ndarray],
        weights: list[np.ndarray],
        pool: Pool,
        returned: tuple[str, ...],
        input_arrays: Mapping[str, np.ndarray],
    ) -> None:
        self._views, self._pool = views, pool
        bases = [0, *map(address_of, views)]
        self.table = Table(planned.steps, bases + [0] * (planned.bases - len(bases)), pool)

        def port_for(slot: Slot) -> Port:
            home = planned.needs.homes[slot]
            port = self.port_for(planned, slot, home.base)
            if home.request is not None:
                port.inside = np.ndarray(port.shape, port.dtype, views[home.request])
            return port

        inputs = {handle: port_for(slot) for handle, slot in planned.program.inputs.items()}
        outputs = {handle: port_for(slot) for handle, slot in planned.program.outputs.items()}
        for handle, array in input_arrays.items():
            inputs[handle].inside = array
        # Buffers are slices of a few blocks, and overlap checks need only those.
        blocks = (view.base if isinstance(view.base, np.ndarray) else view for view in views)
        own = [*{id(block): block for block in blocks}.values(), *input_arrays.values()]
        super().__init__(planned, inputs, outputs, returned, self.table.bases, own)
        # Python sees an interrupt only between native calls. A training step must be whole, or not taken.
        steps = range(self.table.count)
        is_long = planned.plan.total_bytes > LONG_RUN_BYTES and not planned.program.trains
        self._stretches = [(step, step + 1) for step in steps] if is_long else [(0, len(steps))]
        self._use_weights(weights)

    def _use_weights(self, weights: list[np.ndarray]) -> None:
        bases = self.table.bases[:]
        for slot, array in zip(self.planned.program.weights, weights, strict=True):
            bases[self.planned.needs.homes[slot].base] = address_of(array)
        self.weights, self.table = weights, Table(self.planned.steps, bases, self._pool)
        self._bases = self.table.bases

    def run(self) -> None:
        for first, last in self._stretches:
            self.table.run(first, last)

    def run_steps(self, first: int, last: int) -> None:
        self.table.run(first, last)

    def time_steps(self, seconds: np.ndarray) -> None:
        self.table.run(0, len(seconds), seconds)

    def visiting(
        self, slots: Sequence[Slot], inputs: Mapping[str, np.ndarray], destinations: Mapping[str, np.ndarray]
    ) -> AbstractContextManager[dict[Slot, np.ndarray]]:
        program, homes = self.planned.program, self.planned.needs.homes
        memory = {homes[program.outputs[handle]]: array for handle, array in destinations.items()}
        for handle, port in self.inputs.items():
            array = memory[homes[program.inputs[handle]]] = (
                inputs[handle] if port.inside is None else port.inside
            ).view()
            array.flags.writeable &= port.inside is not None  # the caller's inputs are never written
        memory |= {homes[slot]: self._views[n] for slot in slots if (n := homes[slot].request) is not None}
        return nullcontext({slot: memory[homes[slot]] for slot in slots if homes[slot] in memory})
