"""Python's handles on native code: shared libraries, the thread pool, and a table of steps."""

import _ctypes
import ctypes
import functools
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilery.dsl.errors import MemoryLimitError
from tilery.runtime.system import cache, toolchain

Argument = tuple[int, int]
"""The number of a base address, and an offset from it. Base 0 is zero."""


def address_of(array: np.ndarray) -> int:
    try:  # which is several times quicker than `array.ctypes`
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # it is read-only, empty or not contiguous
        return array.ctypes.data


def bytes_at(address: int, size: int) -> np.ndarray:
    """Memory that something else owns."""
    return (
        np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
        if size
        else np.empty(0, np.uint8)
    )


def open_library(content: bytes) -> ctypes.CDLL:
    """Load a private copy, which nothing that happens to the cache can harm. Dropping it unloads it."""
    with cache.working_folder() as folder:
        (folder / "library.so").write_bytes(content)
        return open_file(folder / "library.so")


def open_file(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def symbol_address(library: ctypes.CDLL, symbol: str) -> int:
    """Unlike a function object, this makes no reference cycle to keep the library loaded."""
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))


_cores: list[ctypes.CDLL] = []
"""Threads that ask at once each load the core. No copy may be unloaded, since workers run in it."""


@functools.cache
def core() -> ctypes.CDLL:
    def link() -> bytes:
        with cache.working_folder() as folder:
            return toolchain.link(toolchain.core_sources(), folder)

    texts = [path.read_text("utf-8") for path in sorted(toolchain.CORE.glob("*.[ch]"))]
    library = open_library(cache.remembered("core", [toolchain.identity(), *texts], link))
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.tilery_pool_create.restype = pointer
    library.tilery_pool_destroy.argtypes, library.tilery_pool_destroy.restype = [pointer], None
    library.tilery_walk.argtypes = [pointer, pointer, number, number, pointer]
    library.tilery_walk.restype = number
    _cores.append(library)
    return library


class Pool:
    """Worker threads, which stop when it is dropped."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.pointer: int = core().tilery_pool_create(threads)
        if not self.pointer:
            raise MemoryLimitError(f"no memory is left for a pool of {threads} threads")
        # At exit a daemon thread may still be running on it.
        weakref.finalize(self, core().tilery_pool_destroy, self.pointer).atexit = False


class Steps:
    """Kernel addresses and their arguments, laid out as core.h says. Clones share one."""

    def __init__(
        self, calls: Sequence[tuple[int, Sequence[Argument]]], controls: Sequence[tuple[int, int, int]] = ()
    ) -> None:
        rows, arguments = [], list[Argument]()
        for (kernel, own), control in zip(calls, controls or [(0, 0, -1)] * len(calls), strict=True):
            rows.append((kernel, len(arguments), len(own), *control))
            arguments += own
        self.rows = np.array(rows, np.int64)
        self.arguments = np.array(arguments, np.int64)


class Table:
    """Steps with the addresses that they work on. The caller keeps the code and the memory alive."""

    def __init__(self, steps: Steps, bases: Sequence[int], pool: Pool, pauses: bool = False) -> None:
        self._steps, self._pool, self._walk = steps, pool, core().tilery_walk
        self.count = len(steps.rows)
        self.bases = (ctypes.c_int64 * len(bases))(*bases)
        parts = address_of(steps.rows), address_of(steps.arguments), ctypes.addressof(self.bases), pauses
        self._struct = (ctypes.c_int64 * len(parts))(*parts)
        self._pointer = ctypes.addressof(self._struct)

    def run(self, first: int, last: int, seconds: np.ndarray | None = None) -> int:
        """The step to go on from, or `-1 - n` if step `n` refused."""
        if seconds is not None and first == 0:
            seconds[:last] = 0
        times = None if seconds is None else address_of(seconds)
        following: int = self._walk(self._pool.pointer, self._pointer, first, last, times)
        return following
