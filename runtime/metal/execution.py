"""A plan bound to a GPU's memory and weights."""

import contextlib
import ctypes
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilery.dsl.interrupts import uninterrupted
from tilery.dsl.modes import SessionMode
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.runtime.execution import Execution
from tilery.runtime.feeding.ports import Port
from tilery.runtime.feeding.results import Results
from tilery.runtime.memory.blocks import aligned_empty
from tilery.runtime.metal.device import DeviceMemory, DeviceObject, DispatchList
from tilery.runtime.metal.device_array import DeviceArray
from tilery.runtime.metal.dispatches import Phases, step_dispatches
from tilery.runtime.metal.profile import DispatchProfile, describe_step
from tilery.runtime.metal.unrolling import StepCursor, unrolled
from tilery.runtime.planning.executable import bytes_of
from tilery.runtime.planning.planned import Planned
from tilery.runtime.system.native import bytes_at
from tilery.schedules.program import Slot, Step
from tilery.schedules.tiles import PlaceTile

Uploads = dict[int, tuple[np.ndarray, DeviceMemory]]
"""Each weight and its copy on the device, by the weight's `id`."""


class GpuExecution(Execution):
    """An `Execution` on a Metal device.

    Inputs and outputs have buffers on the device in every mode. The INSIDE modes add arrays on the host.
    """

    def __init__(
        self,
        planned: Planned,
        module: DeviceObject,
        phases: Mapping[Step, Phases],
        views: Sequence[DeviceMemory],
        weights: list[np.ndarray],
        snapshot: Snapshot,
        input_arrays: Mapping[str, np.ndarray],
        uploads: Uploads,
    ) -> None:
        self._module, self._phases, self.device, self.uploads = module, phases, module.device, uploads
        program, self._buffers, self._is_host_stale = planned.program, views, False
        self._variables = [n for n, slot in enumerate(program.weights) if slot.name in snapshot.variables]
        self._unsynchronized = [
            handle for handle in snapshot.exports if not snapshot.records[handle].synchronize
        ]
        self._left_on_device: list[str] = []
        self._stretches = unrolled(program, planned.executable.sizes)
        self._cursor = StepCursor(program, planned.executable.sizes)
        numbers = itertools.count()

        def ports(slots: Mapping[str, Slot], inside: SessionMode) -> dict[str, Port]:
            made = {
                handle: self.port_for(planned.executable, slot, next(numbers))
                for handle, slot in slots.items()
            }
            for handle, port in made.items():
                if inside in planned.modes and port.allocator is None:
                    port.inside = aligned_empty(port.shape, port.dtype)
                elif inside is SessionMode.INPUT_INSIDE:
                    port.inside = input_arrays.get(handle)
            return made

        inputs = ports(program.inputs, SessionMode.INPUT_INSIDE)
        outputs = ports(program.outputs, SessionMode.OUTPUT_INSIDE)
        own = [port.inside for port in (*inputs.values(), *outputs.values()) if port.inside is not None]
        bases = (ctypes.c_int64 * next(numbers))()
        super().__init__(planned, inputs, outputs, snapshot.outputs, bases, own)
        self._use_weights(weights)

    def _use_weights(self, weights: list[np.ndarray]) -> None:
        """Prepare the dispatches. Only new weights are uploaded, so a trained variable keeps its value."""
        executable, uploads = self.executable, {}
        memory = dict(enumerate(self._buffers))
        for slot, array in zip(executable.program.weights, weights, strict=True):
            known = self.uploads.get(id(array))
            uploads[id(array)] = known or (array, self.device.upload(array, f"weight {slot.name!r}"))
            memory[executable.buffer_of[slot]] = uploads[id(array)][1]
        addresses = {buffer: (part.buffer.number, part.offset) for buffer, part in memory.items()}
        steps = [
            step_dispatches(step, self._phases[step], arguments, executable.sizes, addresses)
            for step, arguments in executable.calls()
        ]
        self.queue = DispatchList(self._module, [*itertools.chain(*steps)], memory)
        self._starts = [0, *itertools.accumulate(map(len, steps))]
        self.weights, self.uploads = weights, uploads

    def settle(self) -> None:
        """Copy the variables back to the host, if a run may have changed them."""
        if self._is_host_stale:
            for array in (self.weights[number] for number in self._variables):
                array[...] = (
                    self.uploads[id(array)][1].read(array.nbytes).view(array.dtype).reshape(array.shape)
                )
            self._is_host_stale = False

    def _slot(self, slot: Slot) -> DeviceMemory:
        return self._buffers[self.executable.buffer_of[slot]]

    def _host(self, port: Port) -> np.ndarray:
        return bytes_at(self._bases[port.base], port.nbytes)

    def bind(self, inputs: Mapping[str, np.ndarray], out: Any, clear: bool = False) -> dict[str, np.ndarray]:
        destinations = super().bind(inputs, out, clear)
        asked_for = () if out is None else self._checked_out(out)
        self._left_on_device = [
            h for h in self._unsynchronized if h not in asked_for and self.outputs[h].allocator is None
        ]
        return destinations

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        program = self.planned.program
        self._cursor.restart()
        for handle, port in self.inputs.items():
            self._slot(program.inputs[handle]).write(self._host(port))
        yield
        self.device.call("wait")
        for handle, port in self.outputs.items():
            if handle not in self._left_on_device:
                self._host(port)[:] = self._slot(program.outputs[handle]).read(port.nbytes)

    def _launch(self, *stretches: range) -> None:
        self._is_host_stale = True
        for steps in stretches:
            self.queue.launch(self._starts[steps.start], self._starts[steps.stop])

    def run_steps(self, first: int, last: int) -> int:
        while (number := first) < last:
            self._launch(range(number, number + 1))
            if (first := self._cursor.after(number)) != number + 1:
                break
        return first

    def run(self) -> None:
        with self.running():
            if self._variables:  # a training step must be whole, or not taken
                uninterrupted(lambda: self._launch(*self._stretches))
            else:
                self._launch(*self._stretches)

    def time_steps(self, seconds: np.ndarray) -> None:
        if self.device.emulated:  # whose times say nothing about a GPU
            seconds[:] = np.nan
            return
        seconds[:] = 0
        with self.running():
            for number in itertools.chain(*self._stretches):
                self.device.call("wait")
                start = time.perf_counter()
                self._launch(range(number, number + 1))
                self.device.call("wait")
                seconds[number] += time.perf_counter() - start

    def describe_dispatches(self) -> list[DispatchProfile]:
        """A profile of each dispatch, repeated for each turn of its loop. The emulator runs once to count."""
        order, executable = list(itertools.chain(*self._stretches)), self.executable
        own = [self.queue.dispatches[self._starts[number] : self._starts[number + 1]] for number in order]
        dispatches = list(itertools.chain(*own))
        counts = [None] * len(dispatches)
        if self.device.emulated:
            with self.running():
                counts = self.device.call("count", self._module.number, dispatches)
        described, runs, counted, steps = [], Counter(order), iter(counts), executable.program.steps
        tiled = {  # whose flops are those of all their tiles
            number
            for first, last in executable.program.loops
            if any(isinstance(step.definition.stages[-1].op, PlaceTile) for step in steps[first:last])
            for number in range(first, last)
        }
        for number, launched in zip(order, own, strict=True):
            step, found = steps[number], [next(counted) for _ in launched]
            flops = dims.evaluate(step.flops, executable.sizes) // (runs[number] if number in tiled else 1)
            described += describe_step(step.output.name, flops, self._phases[step], launched, found)
        return described

    def results(self, destinations: dict[str, np.ndarray]) -> dict[str, Any]:
        results = super().results(
            {h: array for h, array in destinations.items() if h not in self._left_on_device}
        )
        for handle in self._left_on_device:
            port = self.outputs[handle]
            memory = self._slot(self.planned.program.outputs[handle])
            if port.inside is None:  # the caller's own, which the next run must not change
                slot, memory = memory, self.device.allocate(port.nbytes, f"export {handle!r}")
                memory[:] = slot
            results[handle] = DeviceArray(memory, port.shape, port.dtype, port.unpack)
        return Results({handle: results[handle] for handle in self._returned})

    @contextlib.contextmanager
    def visiting(
        self, slots: Sequence[Slot], *_: Mapping[str, np.ndarray]
    ) -> Iterator[dict[Slot, np.ndarray]]:
        executable = self.executable
        buffers = {s: n for s in slots if executable.is_planned(n := executable.buffer_of[s])}
        lengths = {buffer: bytes_of(slot.storage, executable.sizes) for slot, buffer in buffers.items()}
        copies = {buffer: self._buffers[buffer].read(length) for buffer, length in lengths.items()}
        yield {slot: copies[buffer] for slot, buffer in buffers.items()}
        for buffer, content in copies.items():
            self._buffers[buffer].write(content)
