"""TVM's Metal runtime, behind calls of plain data, so that they can also come from another machine."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.dsl.errors import MemoryLimitError
from tilery.dsl.symbolic.lazy_tvm import tvm

_SMALLEST_BUFFER = 4
"""In bytes. An empty tensor still needs a buffer to bind."""


@dataclass(frozen=True)
class Binding:
    """The bytes of a buffer that one argument may touch."""

    buffer: int
    offset: int
    size: int
    written: bool


@dataclass(frozen=True)
class Dispatch:
    """One launch of a function, over `groups` threadgroups of `threads` each.

    Its scalar arguments are the bindings' offsets, and then its constants.
    """

    function: str
    groups: int
    threads: int
    bindings: tuple[Binding, ...]
    constants: tuple[int, ...]


@dataclass(frozen=True)
class Counts:
    """What the emulator saw one dispatch do.

    Attributes:
        bytes_read: From device memory, counting every load.
        matrix_multiply_adds: Those of SIMD-group matrices, including what a tile's edge wastes.
        coalescing: Of the 64-byte lines that a SIMD group's loads touch, the share of bytes that it uses.
    """

    bytes_read: int
    bytes_written: int
    matrix_multiply_adds: int
    coalescing: float | None


class Driver:
    """The operations on one GPU. It holds buffers, modules and lists of dispatches, each under a number."""

    def __init__(self, device: Any, load_module: Callable[[bytes], Any]) -> None:
        self._device, self._load_module = device, load_module
        self._held: dict[int, Any] = {}
        self._numbers = itertools.count(1)

    def _hold(self, thing: object) -> int:
        number = next(self._numbers)
        self._held[number] = thing
        return number

    def free(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._held.pop(number, None)

    def allocate(self, size: int) -> int:
        try:
            return self._hold(tvm.runtime.empty((max(size, _SMALLEST_BUFFER),), "uint8", self._device))
        except (RuntimeError, MemoryError):
            raise MemoryLimitError(f"the GPU refused a buffer of {size} bytes") from None

    def _view(self, buffer: int, offset: int, size: int) -> Any:
        return self._held[buffer]._create_view((size,), "uint8", offset)

    def write(self, buffer: int, offset: int, content: np.ndarray) -> None:
        self._view(buffer, offset, content.size).copyfrom(content)

    def read(self, buffer: int, offset: int, size: int) -> np.ndarray:
        content: np.ndarray = self._view(buffer, offset, size).numpy()
        return content

    def copy(self, source: int, source_offset: int, buffer: int, offset: int, size: int) -> None:
        self._view(source, source_offset, size).copyto(self._view(buffer, offset, size))

    def load(self, serialized: bytes) -> int:
        return self._hold(functools.cache(self._load_module(serialized).get_function))

    def prepare(self, module: int, dispatches: Sequence[Dispatch]) -> int:
        """Bind the dispatches' arguments for `launch`. The caller keeps the module and the buffers alive."""
        return self._hold([self._bound_call(self._held[module](d.function), d) for d in dispatches])

    def _bound_call(self, function: Callable[..., Any], dispatch: Dispatch) -> Callable[[], Any]:
        buffers = (ctypes.c_void_p(self._held[binding.buffer].data_ptr()) for binding in dispatch.bindings)
        offsets = (binding.offset for binding in dispatch.bindings)
        return functools.partial(
            function, *buffers, *offsets, *dispatch.constants, dispatch.groups, dispatch.threads
        )

    def launch(self, prepared: int, first: int, last: int) -> None:
        """Queue the dispatches. Nothing waits for them."""
        for call in self._held[prepared][first:last]:
            call()

    def wait(self) -> None:
        self._device.sync()
