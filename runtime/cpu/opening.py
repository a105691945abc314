"""An exported library: checking it, only then loading it, and calling its C interface."""

import ctypes
import math
import mmap
import shutil
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilery.dsl.errors import (
    ArgumentError,
    GraphError,
    MemoryLimitError,
    SessionError,
    ShapeError,
    UnsupportedError,
)
from tilery.dsl.files import require_readable
from tilery.dsl.interrupts import stoppable
from tilery.runtime.cpu import binaries
from tilery.runtime.exported import payload
from tilery.runtime.memory.blocks import require_memory
from tilery.runtime.resizing import Shapes
from tilery.runtime.system import cache, native, toolchain
from tilery.runtime.system.native import bytes_at

_POINTER, _INT, _NUMBER = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "manifest": (_POINTER,),
    "error": (ctypes.c_char_p, _INT),
    "create": (_INT, _INT, _POINTER),
    "destroy": (None, _POINTER),
    "run": (_INT, _POINTER, _POINTER, _POINTER),
    "stop": (None, _POINTER),
    "resize": (_INT, _POINTER, _POINTER),
    "refusal": (ctypes.c_char_p, _POINTER),
    "input_shape": (_INT, _POINTER, _INT, _POINTER),
    "output_shape": (_INT, _POINTER, _INT, _POINTER),
    "flops": (_NUMBER, _POINTER),
    "variable": (_INT, _POINTER, _INT, _POINTER, _POINTER, _POINTER),
}
_BAD_SHAPE, _NO_MEMORY, _UNSUPPORTED_CPU, _OUT_OF_RANGE = 4, 7, 8, 9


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
                self._library = native.open_file(folder / "library")
                names = (name for name in _SIGNATURES if name != "stop" or self.manifest.get("has_loops"))
                self.functions = {name: self._function(name) for name in names}
            except (OSError, ValueError) as error:
                raise GraphError(f"the system cannot load {path}: {error}") from None

    def _function(self, name: str) -> Any:
        address = native.symbol_address(self._library, f"{self.manifest['prefix']}_{name}")
        return ctypes.CFUNCTYPE(*_SIGNATURES[name])(address)

    def check(self, status: int) -> None:
        if status == _UNSUPPORTED_CPU:
            raise UnsupportedError(
                f"{self.path} is for {self.manifest['target']}, and this CPU lacks one of "
                f"{', '.join(self.manifest['cpu_features'])}; export it for an older target"
            )
        if status:
            kind = MemoryLimitError if status == _NO_MEMORY else SessionError
            raise kind(f"{self.path}: {self.functions['error'](status).decode()}")


class LibraryInstance:
    """A C session, destroyed when this is dropped."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        self.manifest = artifact.manifest
        self.target = str(artifact.manifest["target"])
        pointer = _POINTER()
        beyond_plan = threads > self.manifest["planned_threads"]
        self.extra_bytes: int = threads * self.manifest["worker_scratch_bytes"] if beyond_plan else 0
        needed = self.manifest["arena_bytes"] + self.manifest["variable_bytes"] + self.extra_bytes
        require_memory(needed, str(artifact.path))
        artifact.check(artifact.functions["create"](threads, ctypes.byref(pointer)))
        self._artifact, self._threads, self._pointer = artifact, threads, pointer.value
        weakref.finalize(self, _destroy, artifact, self._pointer).atexit = False

    def _call(self, function: str, *arguments: Any) -> Any:
        return self._artifact.functions[function](self._pointer, *arguments)

    def another(self) -> "LibraryInstance":
        return LibraryInstance(self._artifact, self._threads)

    def resize(self, shapes: Shapes) -> None:
        rows = [(_NUMBER * len(shape))(*(min(n, 2**62) for n in shape)) for shape in shapes.values()]
        if self._call("resize", (_POINTER * len(rows))(*map(ctypes.addressof, rows))):
            raise ShapeError(f"got shapes {dict(shapes)}, but {self._call('refusal').decode()}")

    def shape(self, kind: str, number: int) -> tuple[int, ...]:
        sizes = (_NUMBER * len(self.manifest[f"{kind}s"][number]["shape"]))()
        self._artifact.check(self._call(f"{kind}_shape", number, sizes))
        return tuple(sizes)

    def flops(self) -> int:
        return int(self._call("flops"))

    def run(self, addresses: "ctypes.Array[ctypes.c_int64]") -> None:
        outputs = ctypes.byref(addresses, len(self.manifest["inputs"]) * ctypes.sizeof(_NUMBER))
        if "stop" in self._artifact.functions and not self.manifest["variables"]:
            status = stoppable(lambda: self._call("run", addresses, outputs), lambda: self._call("stop"))
        else:
            status = self._call("run", addresses, outputs)
        if status in (_OUT_OF_RANGE, _BAD_SHAPE):
            raise (ShapeError if status == _BAD_SHAPE else ArgumentError)(self._call("refusal").decode())
        self._artifact.check(status)

    def frozen(self, entry: Mapping[str, Any]) -> np.ndarray:
        """Like `variable`, a view that is valid only while this lives."""
        text = self._artifact.functions["manifest"]()
        start = text - payload.MANIFEST_OFFSET + payload.weights_offset(len(ctypes.string_at(text)))
        return _floats_at(start + entry["offset"], entry["shape"])

    def variable(self, number: int) -> np.ndarray:
        name, values, count = (_NUMBER() for _ in range(3))
        self._artifact.check(self._call("variable", number, *map(ctypes.byref, (name, values, count))))
        return _floats_at(values.value, self.manifest["variables"][number]["shape"])

    def set_variable(self, number: int, values: np.ndarray) -> None:
        self.variable(number)[...] = values


def _destroy(artifact: Artifact, pointer: int | None) -> None:
    artifact.functions["destroy"](pointer)


def _floats_at(address: int, shape: list[int]) -> np.ndarray:
    return bytes_at(address, 4 * math.prod(shape)).view(np.float32).reshape(shape)


def _checked_copy(path: Path, copy: Path) -> dict[str, Any]:
    """Copy a library that is whole, Tilery's, and for this machine, and return its manifest."""
    with require_readable(path).open("rb") as original:
        binaries.require_library(original.read(4), path)  # before anything large is copied
    shutil.copyfile(path, copy)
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
