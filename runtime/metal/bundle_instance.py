"""A Metal export, loaded on a device."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilery.dsl.errors import ShapeError, UnsupportedError
from tilery.dsl.interrupts import uninterrupted
from tilery.runtime.metal import bundle_files, modules
from tilery.runtime.metal.device import Device, DeviceMemory, DeviceObject, DispatchList
from tilery.runtime.metal.driver import Binding, Dispatch
from tilery.runtime.metal.probe import has_simd_groups
from tilery.runtime.resizing import Shapes
from tilery.runtime.system.native import bytes_at

Entry = Mapping[str, Any]
"""One item of a list in the manifest, such as an input or a dispatch."""


class Bundle:
    """The files of an export, read and checked."""

    def __init__(self, path: Path, emulated: bool) -> None:
        paths = bundle_files.BundlePaths.beside(path)
        self.manifest = bundle_files.read_manifest(paths.manifest)
        self.weights = np.frombuffer(bundle_files.read_weights(paths.weights, self.manifest), np.uint8)
        is_compiled = path != paths.source
        code = bundle_files.read_library(path) if is_compiled else b""
        if emulated or not is_compiled:  # the emulator cannot run Apple's binary form
            code, is_compiled = bundle_files.read_source(paths.source, self.manifest), False
        self._code, self._is_compiled = code, is_compiled

    def dispatches_for(self, device: Device) -> Sequence[Entry]:
        """The manifest's dispatches, in the form that the device can run: with SIMD-group matrices or
        without.
        """
        key = "dispatches" if has_simd_groups(device) else "basic_dispatches"
        if key not in self.manifest and (self._is_compiled or b"simd" in self._code):
            raise UnsupportedError(
                "this GPU has no SIMD-group matrices, and the export has no other kernels, since it is old "
                "or a pass edited them; export it again"
            )
        return list(self.manifest.get(key, self.manifest["dispatches"]))

    def module_for(self, dispatches: Sequence[Entry]) -> bytes:
        """The serialized module of their functions. Each has only its own source, which compiles faster."""
        own = {} if self._is_compiled else bundle_files.function_sources(self._code)
        functions = {
            entry["function"]: modules.Function(
                len(entry["bindings"]),
                len(entry["bindings"]) + len(entry["constants"]),
                own.get(entry["function"], self._code),
            )
            for entry in dispatches
        }
        return modules.serialize(functions, self._is_compiled)


def _nbytes(entry: Entry) -> int:
    return math.prod(entry["shape"]) * np.dtype(entry.get("dtype", "float32")).itemsize


class BundleInstance:
    """A bundle as an `Instance`, with one session's buffers. Its shapes are fixed at those of the export."""

    extra_bytes = 0

    def __init__(self, bundle: Bundle, device: Device, module: DeviceObject | None = None) -> None:
        self._bundle = bundle
        self._device = device
        self.manifest = bundle.manifest
        self.target = str(device)
        entries = bundle.dispatches_for(device)
        self._module = module or DeviceObject(device, "load", bundle.module_for(entries))
        self._arena = device.allocate(self.manifest["arena_bytes"], "the arena")
        self._weights = device.upload(bundle.weights, "the weights")
        buffers = {"arena": self._arena.buffer.number, "weights": self._weights.buffer.number}
        dispatches = [
            Dispatch(
                entry["function"],
                entry["groups"],
                entry["threads"],
                tuple(
                    Binding(**binding | {"buffer": buffers[binding["buffer"]]})
                    for binding in entry["bindings"]
                ),
                tuple(entry["constants"]),
            )
            for entry in entries
        ]
        self._dispatches = DispatchList(self._module, dispatches, (self._arena, self._weights))

    def another(self) -> "BundleInstance":
        return BundleInstance(self._bundle, self._device, self._module)

    def resize(self, shapes: Shapes) -> None:
        own = {entry["name"]: tuple(entry["shape"]) for entry in self.manifest["inputs"]}
        for handle, shape in shapes.items():
            if shape != own[handle]:
                raise ShapeError(
                    f"input {handle!r} got shape {shape}, and the Metal export is for {own[handle]}"
                )

    def shape(self, kind: str, number: int) -> tuple[int, ...]:
        return tuple(self.manifest[f"{kind}s"][number]["shape"])

    def flops(self) -> int:
        return int(self.manifest["flops"])

    def run(self, addresses: "ctypes.Array[ctypes.c_int64]") -> None:
        inputs, outputs = self.manifest["inputs"], self.manifest["outputs"]
        for entry, address in zip(inputs, addresses, strict=False):
            self._arena[entry["offset"] :].write(bytes_at(address, _nbytes(entry)))
        if self.manifest["variables"]:  # a training step must be whole, or not taken
            uninterrupted(self._dispatches.launch)
        else:
            self._dispatches.launch()
        self._device.call("wait")
        for entry, address in zip(outputs, addresses[len(inputs) :], strict=True):
            bytes_at(address, _nbytes(entry))[:] = self._arena[entry["offset"] :].read(_nbytes(entry))

    def _stored(self, entry: Entry) -> DeviceMemory:
        return self._weights[entry["offset"] :]

    def frozen(self, entry: Entry) -> np.ndarray:
        return self._stored(entry).read(_nbytes(entry)).view(np.float32).reshape(entry["shape"])

    def variable(self, number: int) -> np.ndarray:
        return self.frozen(self.manifest["variables"][number])

    def set_variable(self, number: int, values: np.ndarray) -> None:
        self._stored(self.manifest["variables"][number]).write(values)
