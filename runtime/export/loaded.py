"""What a session holds when it runs an exported library. It goes through the library's C interface."""

import ctypes
import dataclasses
import math
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tilery.dsl import formats
from tilery.dsl.data_sources import Slot
from tilery.dsl.dims import Symbol
from tilery.dsl.errors import DTypeError, SessionError, ShapeError, UnknownNameError
from tilery.dsl.modes import DEFAULT_MODES, SessionMode, switched
from tilery.dsl.snapshot import Labels, Role
from tilery.dsl.workspaces import ArrayType
from tilery.runtime.blocks import allocate_block, require_memory
from tilery.runtime.export import manifest
from tilery.runtime.export.opening import Artifact, floats_at
from tilery.runtime.plan_report import Block, Buffer, Plan
from tilery.runtime.planner import aligned
from tilery.runtime.ports import Port, Ports
from tilery.runtime.resizing import Shapes, require_rank

_SWITCHABLE = frozenset(map(SessionMode, range(SessionMode.INPUT_INSIDE, SessionMode.RESIZE_DEFER + 1)))


class _Handle:
    """A C session, destroyed when this is dropped."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        described, pointer = artifact.manifest, ctypes.c_void_p()
        beyond_plan = threads > described["planned_threads"]
        self.extra_bytes: int = threads * described["worker_scratch_bytes"] * beyond_plan
        require_memory(
            described["arena_bytes"] + described["variable_bytes"] + self.extra_bytes, str(artifact.path)
        )
        artifact.check(artifact.functions["create"](threads, ctypes.byref(pointer)))
        self.artifact, self.pointer = artifact, pointer.value
        weakref.finalize(self, _destroy, artifact, self.pointer).atexit = False

    def call(self, function: str, *arguments: Any) -> Any:
        return self.artifact.functions[function](self.pointer, *arguments)

    def resize(self, shapes: Shapes) -> None:
        rows = [(ctypes.c_int64 * len(shape))(*(min(n, 2**62) for n in shape)) for shape in shapes.values()]
        if self.call("resize", (ctypes.c_void_p * len(rows))(*map(ctypes.addressof, rows))):
            raise ShapeError(f"got shapes {dict(shapes)}, but {self.call('refusal').decode()}")

    def shape(self, kind: str, number: int) -> tuple[int, ...]:
        sizes = (ctypes.c_int64 * len(self.artifact.manifest[f"{kind}s"][number]["shape"]))()
        self.artifact.check(self.call(f"{kind}_shape", number, sizes))
        return tuple(sizes)

    def variable(self, number: int, shape: tuple[int, ...]) -> np.ndarray:
        name, values, count = (ctypes.c_int64() for _ in range(3))
        self.artifact.check(self.call("variable", number, *map(ctypes.byref, (name, values, count))))
        return floats_at(values.value, shape)


def _destroy(artifact: Artifact, pointer: int | None) -> None:
    artifact.functions["destroy"](pointer)


class LoadedExecution(Ports):
    """The C session at its present shapes, with a block of its own for each slot that the modes ask for."""

    def __init__(self, handle: _Handle, modes: frozenset[SessionMode]) -> None:
        self._handle, described = handle, handle.artifact.manifest
        self._slots: list[tuple[str, ArrayType, np.ndarray]] = []

        def ports(kind: str, first: int, mode: SessionMode, array_type: ArrayType) -> dict[str, Port]:
            made = {}
            for number, entry in enumerate(described[f"{kind}s"]):
                shape, dtype, name = handle.shape(kind, number), np.dtype(entry["dtype"]), entry["name"]
                made[name] = Port(shape, dtype, first + number, None, None, manifest.unpacker(entry))
                if mode in modes:
                    block = allocate_block(aligned(math.prod(shape) * dtype.itemsize), f"{kind} {name!r}")
                    made[name].inside = np.ndarray(shape, dtype, block)
                    self._slots.append((name, array_type, block))
            return made

        inputs = ports("input", 0, SessionMode.INPUT_INSIDE, ArrayType.INPUT)
        outputs = ports("output", len(inputs), SessionMode.OUTPUT_INSIDE, ArrayType.ACTIVATIONS)
        bases = (ctypes.c_int64 * (len(inputs) + len(outputs)))()
        super().__init__(inputs, outputs, tuple(outputs), modes, bases, [block for *_, block in self._slots])
        self._arrays = (
            ctypes.addressof(bases),
            ctypes.addressof(bases) + len(inputs) * ctypes.sizeof(ctypes.c_int64),
        )

    def run(self) -> None:
        self._handle.artifact.check(self._handle.call("run", *self._arrays))

    @property
    def flops(self) -> int:
        return int(self._handle.call("flops"))

    @cached_property
    def plan(self) -> Plan:
        own = manifest.plan_in(self._handle.artifact.manifest)
        added: list[tuple[str, ArrayType, int, tuple[str, ...]]]
        added = [(name, kind, block.size, (name,)) for name, kind, block in self._slots]
        if self._handle.extra_bytes:
            added.append(("thread scratch", ArrayType.FF_WORKING_MEM, self._handle.extra_bytes, ()))
        end = max(len(own.step_names) - 1, 0)
        buffers = [
            Buffer(name, kind, f"slot {number}: {name}", 0, size, 0, end, handles)
            for number, (name, kind, size, handles) in enumerate(added)
        ]
        extra = sum(buffer.size for buffer in buffers)
        return dataclasses.replace(
            own,
            total_bytes=own.total_bytes + extra,
            lower_bound_bytes=own.lower_bound_bytes + extra,
            buffers=(*own.buffers, *buffers),
            blocks=(*own.blocks, *(Block(b.workspace, "persistent", b.size) for b in buffers)),
            exports={
                h: math.prod(self.outputs[h].shape) * self.outputs[h].dtype.itemsize for h in own.exports
            },
        )


class LoadedEngine:
    """It answers as `Engine` does, for all that a library can do."""

    kernels_compiled = 0
    reason = "it is the target that the library was exported for"

    def __init__(self, artifact: Artifact, threads: int) -> None:
        self.manifest, self.threads, self._handle = artifact.manifest, threads, _Handle(artifact, threads)
        entries = {entry["name"]: entry for entry in self.manifest["inputs"]}
        self.target: str = self.manifest["target"]
        self.feeds: dict[str, str] = {name: entry["format"] for name, entry in entries.items()}
        self.labels = {
            name: Labels(**entry["labels"]) for name, entry in entries.items() if "labels" in entry
        }
        self.shapes: Shapes = {
            n: tuple(entry["shape"]) for n, entry in entries.items() if n not in self.labels
        }
        self.inputs = {
            n: tuple(Symbol(f"{n}[{a}]") for a in range(len(shape))) for n, shape in self.shapes.items()
        }
        fusion = SessionMode.CODEGEN_ENABLE if self.manifest["fused"] else SessionMode.CODEGEN_DISABLE
        self.modes = switched(DEFAULT_MODES, SessionMode.RELEASE, SessionMode.MEMORY_CACHE, fusion)
        self.execution = LoadedExecution(self._handle, self.modes)
        self._variables = {
            entry["name"]: self._handle.variable(number, tuple(entry["shape"]))
            for number, entry in enumerate(self.manifest["variables"])
        }
        self._frozen = {
            entry["name"]: artifact.weight(entry["offset"], tuple(entry["shape"]))
            for entry in self.manifest["frozen_parameters"]
        }

    def current(self) -> LoadedExecution:
        return self.execution

    @property
    def reserved_bytes(self) -> int:
        return self.execution.plan.total_bytes

    def release(self) -> None:
        """The C session goes when the engine does."""

    def resize(self, shapes: Shapes) -> LoadedExecution:
        shapes = {handle: shapes[handle] for handle in self.inputs}
        for handle, shape in shapes.items():
            require_rank(handle, shape, self.inputs[handle])
        try:
            self._handle.resize(shapes)
            self.execution, self.shapes = LoadedExecution(self._handle, self.modes), shapes
        finally:
            self._handle.resize(self.shapes)  # after an interrupt too, the kernels must fit the slots
        return self.execution

    def set_mode(self, mode: SessionMode) -> None:
        if mode in self.modes:
            return
        if mode not in _SWITCHABLE:
            raise SessionError(
                f"an exported library cannot take the mode {mode.name}: its kernels and plan are final; "
                "it can change the INPUT and OUTPUT modes, and RESIZE_DIRECT or RESIZE_DEFER"
            )
        modes = switched(self.modes, mode)
        self.execution, self.modes = LoadedExecution(self._handle, modes), modes

    def twin(self) -> "LoadedEngine":
        twin = LoadedEngine(self._handle.artifact, self.threads)
        twin.modes = self.modes
        twin.resize(self.shapes)
        for name, array in self._variables.items():
            twin._variables[name][...] = array
        return twin

    def _require_training(self) -> None:
        if not self._variables and not self._frozen:
            raise SessionError(
                "a library that was exported for inference holds its weights folded and packed, so its "
                "parameters can be neither read nor replaced; do that in the session, and export again"
            )

    def values(self, *roles: Role) -> dict[str, np.ndarray]:
        self._require_training()
        kept = (e["name"] for e in self.manifest["variables"] if e["is_parameter"] or Role.SETTING in roles)
        arrays = {name: self._variables[name] for name in kept}
        return {name: formats.frozen_array(array) for name, array in (arrays | self._frozen).items()}

    def setting(self, name: str) -> np.ndarray | None:
        return self._variables[name].copy() if name in self._variables else None

    def reload(self, changes: Mapping[str, Any] | None) -> None:
        self._require_training()
        if not isinstance(changes, Mapping):
            raise DTypeError("an exported library has no data sources; give reload a dict of arrays")
        listed = {entry["name"]: entry["is_parameter"] for entry in self.manifest["variables"]}
        checked = {}
        for name, new in changes.items():
            if name in listed:
                checked[name] = Slot(name, self._variables[name].shape, not listed[name]).checked(new)
            elif name not in self._frozen:
                raise UnknownNameError.among("parameter", name, listed)
            elif not np.array_equal(new, self._frozen[name], equal_nan=True):
                raise SessionError(f"{name!r} does not train, and so is folded into the library's weights")
        for name, array in checked.items():
            self._variables[name][...] = array
