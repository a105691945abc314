"""A Metal device, and the things on it, each freed when it is dropped."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilery.dsl.display import exact_bytes
from tilery.dsl.errors import MemoryLimitError, SessionError, TileryError, UnsupportedError
from tilery.dsl.symbolic.lazy_tvm import tvm
from tilery.runtime.metal.driver import Dispatch, Driver

MAX_BUFFER_BYTES = 2**31 - 1
"""Kernels take offsets of 32 bits."""


def failure(error: RuntimeError) -> SessionError:
    """For what TVM's runtime raised."""
    return SessionError(f"Metal failed: {str(error).strip()[-2000:]}")


class Device:
    """A GPU, here or elsewhere, which threads take turns on.

    Args:
        call: Calls a method of a `Driver` by name, wherever that is.
    """

    def __init__(self, call: Callable[..., Any], emulated: bool, where: str = "") -> None:
        self.emulated, self._where, self._call = emulated, where, call
        self._dropped: list[int] = []
        self._lock, self._process = threading.RLock(), os.getpid()  # TVM's queue is for one thread at a time

    def call(self, method: str, *arguments: Any) -> Any:
        if os.getpid() != self._process:
            if not self.emulated or self._where:
                raise SessionError("a Metal device cannot be used after a fork; use the spawn start method")
            self._lock, self._process = threading.RLock(), os.getpid()
        with self._lock:
            try:
                if self._dropped:
                    self._call("free", [self._dropped.pop() for _ in range(len(self._dropped))])
                return self._call(method, *arguments)
            except TileryError:
                raise
            except RuntimeError as error:
                raise failure(error) from error

    def drop(self, number: int) -> None:
        """For a finalizer, which may come at any moment, and so must not wait for anything."""
        self._dropped.append(number)

    def collect(self) -> None:
        """Give back now what has been dropped."""
        self.call("free", [])

    def allocate(self, size: int, what: str) -> "Memory":
        if size > MAX_BUFFER_BYTES:
            raise MemoryLimitError(
                f"{what} needs {exact_bytes(size)}, and a Metal buffer must be under 2 GiB"
            )
        return Memory(Held(self, "allocate", size), 0, size)

    def upload(self, array: np.ndarray, what: str) -> "Memory":
        memory = self.allocate(array.nbytes, what)
        memory.write(array)
        return memory

    def __str__(self) -> str:
        name = "metal (emulated on the CPU)" if self.emulated else "metal"
        return f"{name} through {self._where}" if self._where else name


class Held:
    """A buffer, a module or a list of dispatches."""

    def __init__(self, device: Device, method: str, *arguments: Any) -> None:
        self.device = device
        self.number: int = device.call(method, *arguments)
        weakref.finalize(self, device.drop, self.number).atexit = False


class Memory:
    """A range of a buffer. Like an array of bytes, it can be sliced and assigned to."""

    def __init__(self, buffer: Held, offset: int, size: int) -> None:
        self.buffer, self.offset, self.size = buffer, offset, size

    def __getitem__(self, part: slice) -> "Memory":
        start, stop, _ = part.indices(self.size)
        return Memory(self.buffer, self.offset + start, stop - start)

    def __setitem__(self, part: slice, source: "Memory") -> None:
        target = self[part]
        if target.size:
            ends = source.buffer.number, source.offset, target.buffer.number, target.offset
            self.buffer.device.call("copy", *ends, target.size)

    def write(self, array: np.ndarray) -> None:
        if array.nbytes:
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            self.buffer.device.call("write", self.buffer.number, self.offset, content)

    def read(self, size: int) -> np.ndarray:
        """Its first bytes, once the queue has run."""
        if not size:
            return np.empty(0, np.uint8)
        content: np.ndarray = self.buffer.device.call("read", self.buffer.number, self.offset, size)
        return content


class Queue:
    """Dispatches that are ready to launch. It keeps their module and memory."""

    def __init__(self, module: Held, dispatches: Sequence[Dispatch], memory: object) -> None:
        self._kept, self.dispatches = (module, memory), dispatches
        self._prepared = Held(module.device, "prepare", module.number, dispatches)

    def launch(self, first: int = 0, last: int | None = None) -> None:
        self._prepared.device.call(
            "launch", self._prepared.number, first, len(self.dispatches) if last is None else last
        )


def open_driver(emulated: bool) -> Driver:
    if emulated:
        from tilery.runtime.metal.emulation import EmulatedDriver  # slow to import

        return EmulatedDriver()
    load = tvm.get_global_func("ffi.Module.load_from_bytes.metal", allow_missing=True)
    try:
        exists = load is not None and tvm.metal().exist
    except RuntimeError as error:  # TVM compiles a kernel on each GPU that it finds
        raise UnsupportedError(f"Metal does not start: {str(error).strip()[-2000:]}") from None
    if not exists:
        raise UnsupportedError("this machine has no Metal device")
    return Driver(tvm.metal(), load)


@functools.cache
def local_device(emulated: bool) -> Device:
    """Raises `UnsupportedError` if there is none."""
    driver = open_driver(emulated)
    return Device(lambda method, *arguments: getattr(driver, method)(*arguments), emulated)
