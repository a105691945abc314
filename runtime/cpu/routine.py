"""A routine's calls as a table for the C core, in the form that the tuner times."""

import ctypes
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from tilery.runtime.memory.blocks import allocate_block
from tilery.runtime.system import cache, native, toolchain
from tilery.runtime.workers.jobs import Call, Routine

_pool = functools.cache(native.Pool)


def link(objects: Mapping[str, bytes]) -> bytes:
    with cache.working_folder() as folder:
        for symbol, content in objects.items():
            (folder / f"{symbol}.o").write_bytes(content)
        return toolchain.link([f"{symbol}.o" for symbol in objects], folder)


@functools.lru_cache(maxsize=64)
def _library(objects: tuple[tuple[str, bytes], ...], linked: bytes | None) -> ctypes.CDLL:
    return native.open_library(linked or link(dict(objects)))


def _copy(array: np.ndarray) -> np.ndarray:
    copy = allocate_block(len(array), "a measurement")
    copy[:] = array
    return copy


class CpuRoutine:
    """A `LoadedRoutine` that runs in the blocks that it is given."""

    def __init__(self, routine: Routine, blocks: Sequence[np.ndarray], guard: int, threads: int) -> None:
        self._routine, self._blocks, self._pool = routine, blocks, _pool(threads)
        self._library = _library(tuple(routine.objects.items()), routine.library)
        self._sets = [[block[guard:-guard] for block in blocks]]
        if routine.setup:
            self._tabulate(routine.setup).run(0, len(routine.setup))
        self._table = self._tabulate(routine.calls)

    def _tabulate(self, calls: tuple[Call, ...]) -> native.Table:
        rows = []
        for arrays in self._sets:
            bases = [0, *map(native.address_of, arrays)]
            for symbol, arguments in calls:
                kernel = native.symbol_address(self._library, symbol)
                rows.append((kernel, [(0, bases[base] + offset) for base, offset in arguments]))
        return native.Table(native.Steps(rows), [0], self._pool)

    def repeat(self, count: int) -> None:
        for _ in range(count):
            pairs = zip(self._routine.buffers, self._sets[0], strict=True)
            self._sets.append([_copy(array) if buffer.cold else array for buffer, array in pairs])
        self._table = self._tabulate(self._routine.calls)

    def run(self) -> np.ndarray:
        seconds = np.zeros(self._table.count)
        self._table.run(0, len(seconds), seconds)
        return seconds.reshape(len(self._sets), -1)

    def blocks(self) -> Sequence[np.ndarray]:
        return self._blocks
