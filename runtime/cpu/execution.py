"""A plan bound to the CPU's memory and weights, as a table for the C core."""

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from tilery.dsl.errors import ShapeError
from tilery.dsl.symbolic import dims
from tilery.runtime.execution import Execution
from tilery.runtime.feeding.ports import Port
from tilery.runtime.planning.planned import Planned
from tilery.runtime.system.native import Pool, Steps, Table, address_of
from tilery.schedules.program import Slot

LONG_RUN_BYTES = 2**25
"""A plan of more than this may take a good part of a second."""


def _found_shape(
    shape: dims.Shape, sizes: Mapping[dims.Symbol, int], cells: Mapping[dims.Counted, np.ndarray]
) -> tuple[int, ...]:
    counts: dict[dims.Symbol, int] = {
        symbol: dims.counted(symbol, int(cell[:8].view(np.int64)[0]), sizes) for symbol, cell in cells.items()
    }
    return dims.evaluate_shape(shape, {**sizes, **counts})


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
            if symbols := dims.counted_in(slot.storage.shape):
                cells = {
                    symbol: views[executable.buffer_of[planned.program.counts[symbol]]] for symbol in symbols
                }
                port.found = partial(_found_shape, slot.storage.shape, executable.sizes, cells)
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
        self._stops = list(range(1, count + 1)) if is_long else [count] * count
        for first, last in planned.program.loops:
            self._stops[first:last] = [self._stops[last]] * (last - first)
        self._use_weights(weights)

    def _use_weights(self, weights: list[np.ndarray]) -> None:
        bases = self.table.bases[:]
        for slot, array in zip(self.planned.program.weights, weights, strict=True):
            bases[1 + self.executable.buffer_of[slot]] = address_of(array)
        self.weights, self.table = (
            weights,
            Table(self._steps, bases, self._pool, not self.planned.program.trains),
        )
        self._bases = self.table.bases

    def run(self) -> None:
        step = 0
        while step < len(self._stops):
            step = self.run_steps(step, self._stops[step])

    def run_steps(self, first: int, last: int, seconds: np.ndarray | None = None) -> int:
        if (following := self.table.run(first, last, seconds)) < 0:
            raise ShapeError(self.planned.program.steps[-1 - following].control.refusal)
        return following

    def time_steps(self, seconds: np.ndarray) -> None:
        step = 0
        while step < len(seconds):
            step = self.run_steps(step, len(seconds), seconds)

    def number_in(self, slot: Slot) -> int:
        return ctypes.c_int64.from_address(self.table.bases[1 + self.executable.buffer_of[slot]]).value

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
