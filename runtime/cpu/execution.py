"""A plan bound to the CPU's memory and weights, as a table for the C core."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from tilery.runtime.execution import Execution
from tilery.runtime.feeding.ports import Port
from tilery.runtime.planning.planned import Planned
from tilery.runtime.system.native import Pool, Steps, Table, address_of
from tilery.schedules.program import Slot

LONG_RUN_BYTES = 2**25
"""A plan of more than this may take a good part of a second."""


class CpuExecution(Execution):
    def __init__(
        self,
        planned: Planned,
        steps: Steps,
        views: list[np.ndarray],
        weights: list[np.ndarray],
        pool: Pool,
        returned: tuple[str, ...],
        input_arrays: Mapping[str, np.ndarray],
    ) -> None:
        self._steps, self._views, self._pool = steps, views, pool
        executable = planned.executable
        outside = [0] * (len(executable.tensors) - len(views))
        self.table = Table(steps, [0, *map(address_of, views), *outside], pool)

        def port_for(slot: Slot) -> Port:
            buffer = executable.buffer_of[slot]
            port = self.port_for(executable, slot, 1 + buffer)
            if executable.is_planned(buffer):
                port.inside = np.ndarray(port.shape, port.dtype, views[buffer])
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
        count = self.table.count
        is_long = planned.plan.total_bytes > LONG_RUN_BYTES and not planned.program.trains
        self._stretches = [(step, step + 1) for step in range(count)] if is_long else [(0, count)]
        self._use_weights(weights)

    def _use_weights(self, weights: list[np.ndarray]) -> None:
        bases = self.table.bases[:]
        for slot, array in zip(self.planned.program.weights, weights, strict=True):
            bases[1 + self.executable.buffer_of[slot]] = address_of(array)
        self.weights, self.table = weights, Table(self._steps, bases, self._pool)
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
        program, buffer_of = self.planned.program, self.executable.buffer_of
        memory = {buffer_of[program.outputs[handle]]: array for handle, array in destinations.items()}
        for handle, port in self.inputs.items():
            array = memory[buffer_of[program.inputs[handle]]] = (
                inputs[handle] if port.inside is None else port.inside
            ).view()
            array.flags.writeable &= port.inside is not None  # the caller's inputs are never written
        memory |= {n: self._views[n] for slot in slots if self.executable.is_planned(n := buffer_of[slot])}
        return nullcontext({slot: memory[buffer_of[slot]] for slot in slots if buffer_of[slot] in memory})
