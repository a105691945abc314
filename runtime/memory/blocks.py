"""Aligned memory from the system, and the refusal of more than the system can give."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from tilery.dsl.display import exact_bytes
from tilery.dsl.errors import MemoryLimitError
from tilery.runtime.memory.planner import ALIGNMENT
from tilery.runtime.system.allowance import available_bytes

_HUGE_PAGE = 2 << 20
_MAP_FROM = 64 << 10  # smaller blocks would waste much of a page each, and the process's count of mappings
_CHECK_FROM = 32 << 20  # reading the limits costs more than a small allocation, which no machine refuses


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, and aligned to ALIGNMENT."""
    dtype = np.dtype(dtype)
    nbytes = math.prod(map(int, shape)) * dtype.itemsize
    if nbytes >= _CHECK_FROM:
        require_memory(nbytes, f"an array of shape {tuple(shape)}")
    try:
        # Not a fresh mapping: malloc hands a run's outputs the pages that the last run's gave up.
        raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise _refused(f"an array of shape {tuple(shape)}", nbytes) from error
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def allocate_block(nbytes: int, what: str) -> np.ndarray:
    """Aligned, zeroed bytes that go back to the system when the last view of them dies."""
    if nbytes < _MAP_FROM:
        block = aligned_empty((nbytes,), np.uint8)
        block.fill(0)
        return block
    huge = nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        # Python's default is a shared mapping, through which a forked child would write to its parent.
        mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE * huge, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise _refused(what, nbytes) from error
    raw = np.frombuffer(mapping, np.uint8)
    start = -raw.ctypes.data % _HUGE_PAGE if huge else 0
    if huge:
        with contextlib.suppress(OSError):  # a kernel without huge pages
            # Whole huge pages only, so that no more is resident than was asked for.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return raw[start : start + nbytes]


def require_memory(nbytes: int, what: str, *, held: int = 0) -> None:
    """Raise MemoryLimitError unless the machine can give `nbytes`, of which the caller has `held`.

    The system grants any mapping and kills the process when the pages are touched, so ask first.
    """
    if nbytes - held < _CHECK_FROM:
        return
    available = available_bytes() + held
    if nbytes > available:
        raise MemoryLimitError(
            f"{what} needs {exact_bytes(nbytes)}, and this machine can give {exact_bytes(available)}"
        )


def _refused(what: str, nbytes: int) -> MemoryLimitError:
    return MemoryLimitError(f"{what} needs {exact_bytes(nbytes)}, and the system refused them")
