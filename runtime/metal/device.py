"""A Metal device, and handles to its buffers, modules and dispatches, each freed when it is dropped."""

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
"""The largest buffer, since kernels take offsets of 32 bits."""
_ERROR_LETTERS = 2000


def _tail(error: RuntimeError) -> str:
    return str(error).strip()[-_ERROR_LETTERS:]


def session_error(error: RuntimeError) -> SessionError:
    """Tilery's error for one that TVM's runtime raised."""
    return SessionError(f"Metal failed: {_tail(error)}")


class Device:
    """A GPU, here or on another machine. A lock lets one thread at a time use it.

    Args:
        call: Calls a method of a `Driver` by name, wherever that is.
        where: The server that has it, if it is remote.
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
                raise session_error(error) from error

    def drop(self, number: int) -> None:
        """Have the next call free an object. Finalizers call this at any moment, so it takes no lock."""
        self._dropped.append(number)

    def collect(self) -> None:
        """Free the dropped objects now."""
        self.call("free", [])

    def allocate(self, size: int, what: str) -> "DeviceMemory":
        if size > MAX_BUFFER_BYTES:
            raise MemoryLimitError(
                f"{what} needs {exact_bytes(size)}, and a Metal buffer must be under 2 GiB"
            )
        return DeviceMemory(DeviceObject(self, "allocate", size), 0, size)

    def upload(self, array: np.ndarray, what: str) -> "DeviceMemory":
        memory = self.allocate(array.nbytes, what)
        memory.write(array)
        return memory

    def __str__(self) -> str:
        name = "metal (emulated on the CPU)" if self.emulated else "metal"
        return f"{name} through {self._where}" if self._where else name


class DeviceObject:
    """A handle to a buffer, a module or a list of dispatches, which the driver's `method` creates."""

    def __init__(self, device: Device, method: str, *arguments: Any) -> None:
        self.device = device
        self.number: int = device.call(method, *arguments)
        weakref.finalize(self, device.drop, self.number).atexit = False


class DeviceMemory:
    """A range of a buffer. Like an array of bytes, it can be sliced and assigned to."""

    def __init__(self, buffer: DeviceObject, offset: int, size: int) -> None:
        self.buffer, self.offset, self.size = buffer, offset, size

    def __getitem__(self, part: slice) -> "DeviceMemory":
        start, stop, _ = part.indices(self.size)
        return DeviceMemory(self.buffer, self.offset + start, stop - start)

    def __setitem__(self, part: slice, source: "DeviceMemory") -> None:
        target = self[part]
        if target.size:
            ends = source.buffer.number, source.offset, target.buffer.number, target.offset
            self.buffer.device.call("copy", *ends, target.size)

    def write(self, array: np.ndarray) -> None:
        if array.nbytes:
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            self.buffer.device.call("write", self.buffer.number, self.offset, content)

    def read(self, size: int) -> np.ndarray:
        """Its first `size` bytes, once everything that was launched has run."""
        if not size:
            return np.empty(0, np.uint8)
        content: np.ndarray = self.buffer.device.call("read", self.buffer.number, self.offset, size)
        return content


class DispatchList:
    """Dispatches that are ready to launch. It keeps their module and their memory alive."""

    def __init__(self, module: DeviceObject, dispatches: Sequence[Dispatch], memory: object) -> None:
        self._kept, self.dispatches = (module, memory), dispatches
        self._prepared = DeviceObject(module.device, "prepare", module.number, dispatches)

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
        raise UnsupportedError(f"Metal does not start: {_tail(error)}") from None
    if not exists:
        raise UnsupportedError("this machine has no Metal device")
    return Driver(tvm.metal(), load)


@functools.cache
def local_device(emulated: bool) -> Device:
    """Raises `UnsupportedError` if there is none."""
    driver = open_driver(emulated)
    return Device(lambda method, *arguments: getattr(driver, method)(*arguments), emulated)
