"""A routine's calls on a Metal device, in the form that the tuner times. The emulator gives estimates."""

import functools
import json
import time
from collections.abc import Sequence

import numpy as np

from tilery.runtime.metal import modules
from tilery.runtime.metal.device import Device, DeviceMemory, DeviceObject, DispatchList
from tilery.runtime.metal.dispatches import BufferRange, dispatches_of, functions_in
from tilery.runtime.metal.roofline import RANKED_FOR, ROOFLINES
from tilery.runtime.workers.jobs import Call, Routine

REPEATS = 8
"""How often each call is launched between two waits, since a wait takes longer than many kernels do."""


class GpuRoutine:
    """A `LoadedRoutine` with copies of the blocks on a device."""

    def __init__(self, routine: Routine, device: Device, blocks: Sequence[np.ndarray], guard: int) -> None:
        self._device, self._guard = device, guard
        self._kernels = {symbol: json.loads(content) for symbol, content in routine.objects.items()}
        functions = functions_in([kernel["phases"] for kernel in self._kernels.values()])
        self._module = DeviceObject(self._device, "load", modules.serialize(functions))
        self._memory: list[DeviceMemory] = [self._device.upload(block, "a measurement") for block in blocks]
        for call in routine.setup:
            self._dispatch_list(call).launch()
        self._calls = [self._dispatch_list(call) for call in routine.calls]

    def _range(self, base: int, offset: int) -> BufferRange:
        memory = self._memory[base - 1]
        return memory.buffer.number, self._guard + offset, memory.size - 2 * self._guard - offset

    def _dispatch_list(self, call: Call) -> DispatchList:
        kernel = self._kernels[call[0]]
        arguments = [self._range(*argument) for argument in call[1]]
        return DispatchList(
            self._module, dispatches_of(kernel["phases"], kernel["launches"], arguments), self._memory
        )

    def repeat(self, count: int) -> None:
        """Nothing to do, since `run` repeats each call anyway."""

    @functools.cached_property
    def _estimates(self) -> list[float]:
        """Each call's roofline time, from the emulator's counts. Without matrices, only bytes count."""
        estimates, gpu = [], ROOFLINES[RANKED_FOR]
        for call in self._calls:
            counts = self._device.call("count", self._module.number, call.dispatches)
            estimates.append(
                sum(
                    gpu.seconds(d.groups, d.threads, c.matrix_multiply_adds, c.bytes_read + c.bytes_written)
                    for d, c in zip(call.dispatches, counts, strict=True)
                )
            )
        return estimates

    def run(self) -> np.ndarray:
        if self._device.emulated:
            return np.array([self._estimates], float)
        seconds = []
        for call in self._calls:
            self._device.call("wait")
            start = time.perf_counter()
            for _ in range(REPEATS):
                call.launch()
            self._device.call("wait")
            seconds.append((time.perf_counter() - start) / REPEATS)
        return np.array([seconds])

    def blocks(self) -> list[np.ndarray]:
        return [memory.read(memory.size) for memory in self._memory]
