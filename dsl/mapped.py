"""Large read-only arrays, each in a private file that is mapped, so that they take memory only while read.

A session runs on packed weights, and needs their sources only to pack again, to save, and to show them.
The file has no name, so nothing can change it, and the system deletes it with its last mapping.
Where no disk will do, an array stays in ordinary memory.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

LEAST_BYTES = 256 << 10
"""Smaller arrays add up to little, and are not worth a file."""
MOST_MAPPINGS = 16384
"""A quarter of what Linux allows a process."""
SPARE_DISK_BYTES = 1 << 30
"""What is left free for others."""
IN_MEMORY = "memory"
"""The value of TILERY_WEIGHTS_DIR that keeps weights off the disk."""
_UNFIT = ("tmpfs", "ramfs", "devtmpfs", "nfs", "cifs", "smb", "fuse", "ceph", "lustre")
"""File systems that are memory themselves, or that can fail under a mapping, which would kill the process."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Mapping:
    """The base of a mapped array. Python's `mmap` would keep a file descriptor open for each."""

    def __init__(self, descriptor: int, like: np.ndarray) -> None:
        # Writable to the system, since PyTorch ignores NumPy's flag, and a fault would kill the process.
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address = _libc.mmap(None, like.nbytes, access, mmap.MAP_SHARED, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), "cannot map a weight")
        self.nbytes = like.nbytes
        # At exit a daemon thread may still be reading it.
        weakref.finalize(self, _libc.munmap, self.address, self.nbytes).atexit = False
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": like.shape,
            "typestr": like.dtype.str,
            "data": (self.address, True),
        }
        _mappings.add(self)


_mappings = weakref.WeakSet[_Mapping]()


def _mapping_of(array: np.ndarray) -> _Mapping | None:
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, _Mapping) else None


def is_mapped(array: np.ndarray) -> bool:
    return _mapping_of(array) is not None


def mapped_copy(array: np.ndarray, dtype: str | np.dtype[Any]) -> np.ndarray | None:
    """A read-only, contiguous array with the same values, or None if it should be an ordinary one."""
    if array.size * np.dtype(dtype).itemsize < LEAST_BYTES:
        return None
    own = _mapping_of(array)
    if own and array.dtype == dtype and array.flags.c_contiguous and array.nbytes == own.nbytes:
        return array.view()  # it can never change
    if len(_mappings) >= MOST_MAPPINGS:
        return None
    for folder in _folders():
        with contextlib.suppress(OSError):  # it is missing, read-only or full
            if _is_on_disk(folder) and shutil.disk_usage(folder).free >= array.nbytes + SPARE_DISK_BYTES:
                return _written(np.ascontiguousarray(array, dtype), folder)
    return None


def _written(array: np.ndarray, folder: str) -> np.ndarray:
    # Not through the mapping, where a full disk would be a signal rather than an error.
    with tempfile.TemporaryFile(prefix="tilery-", dir=folder) as file:
        file.write(array.data)
        file.flush()
        return np.asarray(_Mapping(file.fileno(), array))


def _folders() -> list[str]:
    if chosen := os.environ.get("TILERY_WEIGHTS_DIR"):
        return [] if chosen == IN_MEMORY else [os.path.expanduser(chosen)]
    return [os.environ.get("TMPDIR") or "/tmp", "/var/tmp"]


@functools.cache
def _is_on_disk(folder: str) -> bool:
    if sys.platform != "linux":
        return True
    path, kind, longest = Path(folder).resolve(), "", 0
    for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines():
        _, place, system, *_ = line.split(" ")
        mount = Path(place.replace("\\040", " "))
        if path.is_relative_to(mount) and len(mount.parts) >= longest:
            kind, longest = system, len(mount.parts)
    return not kind.startswith(_UNFIT)


def evict(arrays: Iterable[np.ndarray]) -> None:
    """Give up the memory of those that are mapped. Reading one brings it back, in any thread at any time."""
    for mapping in filter(None, map(_mapping_of, arrays)):
        _libc.madvise(mapping.address, mapping.nbytes, mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Give freed memory back to the system. The GNU C library would keep most of it."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
