"""Checking an exported library, and only then loading it."""

import _ctypes
import ctypes
import math
import mmap
import os
import shutil
import weakref
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from tilery.dsl.errors import FileError, GraphError, MemoryLimitError, SessionError, UnsupportedError
from tilery.runtime import cache, toolchain
from tilery.runtime.export import binaries, payload
from tilery.runtime.native import bytes_at

_POINTER, _INT, _NUMBER = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "manifest": (_POINTER,),
    "error": (ctypes.c_char_p, _INT),
    "create": (_INT, _INT, _POINTER),
    "destroy": (None, _POINTER),
    "run": (_INT, _POINTER, _POINTER, _POINTER),
    "resize": (_INT, _POINTER, _POINTER),
    "refusal": (ctypes.c_char_p, _POINTER),
    "input_shape": (_INT, _POINTER, _INT, _POINTER),
    "output_shape": (_INT, _POINTER, _INT, _POINTER),
    "flops": (_NUMBER, _POINTER),
    "variable": (_INT, _POINTER, _INT, _POINTER, _POINTER, _POINTER),
}
_NO_MEMORY, _UNSUPPORTED_CPU = 7, 8


class Artifact:
    """An exported library, loaded for as long as this lives.

    Attributes:
        functions: Its C interface, by name without the prefix.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # A private copy is safe from the next export to that path, and the loader takes it for new.
        with cache.working_folder() as folder:
            self.manifest = _checked_copy(path, folder / "library")
            try:
                library = ctypes.CDLL(str(folder / "library"))
                weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
                symbols = {
                    n: ctypes.c_char.in_dll(library, f"{self.manifest['prefix']}_{n}") for n in _SIGNATURES
                }
            except (OSError, ValueError) as error:
                raise GraphError(f"the system cannot load {path}: {error}") from None
        self.functions = {
            name: ctypes.CFUNCTYPE(*_SIGNATURES[name])(ctypes.addressof(symbol))
            for name, symbol in symbols.items()
        }

    def check(self, status: int) -> None:
        if status == _UNSUPPORTED_CPU:
            raise UnsupportedError(
                f"{self.path} is for {self.manifest['target']}, and this CPU lacks one of "
                f"{', '.join(self.manifest['cpu_features'])}; export it for an older target"
            )
        if status:
            kind = MemoryLimitError if status == _NO_MEMORY else SessionError
            raise kind(f"{self.path}: {self.functions['error'](status).decode()}")

    def weight(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        """A float32 array among the weights. It is valid only while the library is loaded."""
        text = self.functions["manifest"]()
        start = text - payload.MANIFEST_OFFSET + payload.weights_offset(len(ctypes.string_at(text)))
        return floats_at(start + offset, shape)


def floats_at(address: int, shape: tuple[int, ...]) -> np.ndarray:
    return bytes_at(address, 4 * math.prod(shape)).view(np.float32).reshape(shape)


def _checked_copy(path: Path, copy: Path) -> dict[str, Any]:
    """Copy a library that is whole, Tilery's, and for this machine, and return its manifest."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        problem = (
            "it is not a plain file that may be read" if os.path.exists(path) else "there is no such file"
        )
        raise FileError(f"cannot read {path}: {problem}")
    shutil.copyfile(path, copy)
    if not copy.stat().st_size:
        raise GraphError(f"{path} is empty")
    with copy.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        system, architecture = binaries.platform_of(content, path)
        manifest, weights, checksum = payload.read_manifest(content, path)
        if (architecture, system) != toolchain.host_platform():
            here = " ".join(toolchain.host_platform())
            raise UnsupportedError(f"{path} is for {architecture} {system}, and this machine is {here}")
        with memoryview(content) as view:
            if zlib.crc32(view[weights]) != checksum:
                raise GraphError(f"{path} is damaged: its weights fail their checksum")
    return manifest
