"""What a session holds when it runs an export."""

import ctypes
import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from tilery.dsl import formats
from tilery.dsl.data_sources import ParameterSlot
from tilery.dsl.errors import DTypeError, SessionError, UnknownNameError
from tilery.dsl.interrupts import uninterrupted
from tilery.dsl.layers import Layers
from tilery.dsl.modes import DEFAULT_MODES, SessionMode, fusion_mode, switched
from tilery.dsl.snapshot import Labels, Role
from tilery.dsl.symbolic.dims import Symbol
from tilery.dsl.workspaces import ArrayType
from tilery.runtime.exported import manifest
from tilery.runtime.feeding.indices import IndexCheck
from tilery.runtime.feeding.ports import Port, Ports
from tilery.runtime.memory.blocks import allocate_block
from tilery.runtime.memory.plan import Block, Buffer, Plan
from tilery.runtime.memory.planner import aligned
from tilery.runtime.resizing import Shapes, require_rank

_SWITCHABLE = frozenset(map(SessionMode, range(SessionMode.INPUT_INSIDE, SessionMode.RESIZE_DEFER + 1)))


class Instance(Protocol):
    """An export with one session's memory.

    Attributes:
        extra_bytes: Scratch for threads beyond those that it was planned for.
    """

    manifest: dict[str, Any]
    target: str
    extra_bytes: int

    def another(self) -> "Instance": ...
    def resize(self, shapes: Shapes) -> None: ...
    def shape(self, kind: str, number: int) -> tuple[int, ...]: ...
    def flops(self) -> int: ...
    def run(self, addresses: "ctypes.Array[ctypes.c_int64]") -> None: ...
    def frozen(self, entry: Mapping[str, Any]) -> np.ndarray: ...
    def variable(self, number: int) -> np.ndarray: ...
    def set_variable(self, number: int, values: np.ndarray) -> None: ...


class LoadedExecution(Ports):
    """An instance at its present shapes, with a block of its own for each slot that the modes ask for."""

    def __init__(self, instance: Instance, shapes: Shapes, modes: frozenset[SessionMode]) -> None:
        self._instance, described = instance, instance.manifest
        self.shapes, self.modes, self._flops = shapes, modes, instance.flops()
        self._slots: list[tuple[str, ArrayType, np.ndarray]] = []

        def ports(kind: str, first: int, mode: SessionMode, array_type: ArrayType) -> dict[str, Port]:
            made = {}
            for number, entry in enumerate(described[f"{kind}s"]):
                shape = instance.shape(kind, number)
                dtype = np.dtype(entry["dtype"])
                name = entry["name"]
                made[name] = Port(shape, dtype, first + number, None, None, manifest.unpacker(entry))
                if "counted_axes" in entry:
                    made[name].found = partial(instance.shape, kind, number)
                if mode in modes:
                    block = allocate_block(aligned(math.prod(shape) * dtype.itemsize), f"{kind} {name!r}")
                    made[name].inside = np.ndarray(shape, dtype, block)
                    self._slots.append((name, array_type, block))
            return made

        inputs = ports("input", 0, SessionMode.INPUT_INSIDE, ArrayType.INPUT)
        outputs = ports("output", len(inputs), SessionMode.OUTPUT_INSIDE, ArrayType.ACTIVATIONS)
        # A library checks its indices by itself, and a Metal export lists them.
        self.index_checks = tuple(map(IndexCheck.from_entry, described.get("indices", ())))
        bases = (ctypes.c_int64 * (len(inputs) + len(outputs)))()
        super().__init__(inputs, outputs, tuple(outputs), modes, bases, [block for *_, block in self._slots])

    def run(self) -> None:
        self._instance.run(self._bases)

    @property
    def flops(self) -> int:
        return self._flops

    @cached_property
    def plan(self) -> Plan:
        own = manifest.plan_in(self._instance.manifest)
        added: list[tuple[str, ArrayType, int, tuple[str, ...]]]
        added = [(name, kind, block.size, (name,)) for name, kind, block in self._slots]
        if self._instance.extra_bytes:
            added.append(("thread scratch", ArrayType.FF_WORKING_MEM, self._instance.extra_bytes, ()))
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

    def __init__(self, instance: Instance, threads: int) -> None:
        self.manifest, self.threads, self._instance = instance.manifest, threads, instance
        entries = {entry["name"]: entry for entry in self.manifest["inputs"]}
        self.target = instance.target
        self.feeds: dict[str, str] = {name: entry["format"] for name, entry in entries.items()}
        self.labels = {
            name: Labels(**entry["labels"]) for name, entry in entries.items() if "labels" in entry
        }
        shapes = {n: tuple(entry["shape"]) for n, entry in entries.items() if n not in self.labels}
        self.inputs = {n: tuple(Symbol(f"{n}[{a}]") for a in range(len(s))) for n, s in shapes.items()}
        fusion = fusion_mode(self.manifest["fused"])
        modes = switched(DEFAULT_MODES, SessionMode.RELEASE, SessionMode.MEMORY_CACHE, fusion)
        self.execution = LoadedExecution(instance, shapes, modes)
        self._instance_fits = True
        """Whether the instance has the execution's shapes. A resize that did not finish leaves it unsure."""
        self._variables = {entry["name"]: number for number, entry in enumerate(self.manifest["variables"])}
        self._frozen = {entry["name"]: entry for entry in self.manifest["frozen_parameters"]}
        stored = (*self.manifest["variables"], *self._frozen.values())
        self.layers = Layers.from_shapes({e["name"]: tuple(e["shape"]) for e in stored if e["is_parameter"]})

    @property
    def shapes(self) -> Shapes:
        return self.execution.shapes

    @property
    def modes(self) -> frozenset[SessionMode]:
        return self.execution.modes

    def current(self) -> LoadedExecution:
        if not self._instance_fits:
            self._instance.resize(self.shapes)
            self._instance_fits = True
        return self.execution

    @property
    def reserved_bytes(self) -> int:
        return self.execution.plan.total_bytes

    def release(self) -> None:
        """The instance goes when the engine does."""

    def resize(self, shapes: Shapes) -> LoadedExecution:
        shapes = {handle: shapes[handle] for handle in self.inputs}
        for handle, shape in shapes.items():
            require_rank(handle, shape, self.inputs[handle])
        return self._arrange(shapes, self.modes)

    def _arrange(self, shapes: Shapes, modes: frozenset[SessionMode]) -> LoadedExecution:
        self._instance_fits = False
        self._instance.resize(shapes)
        self.execution = LoadedExecution(self._instance, shapes, modes)
        self._instance_fits = True
        return self.execution

    def set_mode(self, mode: SessionMode) -> None:
        if mode in self.modes:
            return
        if mode not in _SWITCHABLE:
            raise SessionError(
                f"an exported library cannot take the mode {mode.name}: its kernels and plan are final; "
                "it can change the INPUT and OUTPUT modes, and RESIZE_DIRECT or RESIZE_DEFER"
            )
        self._arrange(self.shapes, switched(self.modes, mode))

    def twin(self) -> "LoadedEngine":
        twin = LoadedEngine(self._instance.another(), self.threads)
        twin._arrange(self.shapes, self.modes)
        for number in self._variables.values():
            twin._instance.set_variable(number, self._instance.variable(number))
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
        arrays = {name: self._instance.variable(self._variables[name]) for name in kept}
        arrays |= {name: self._instance.frozen(entry) for name, entry in self._frozen.items()}
        return {name: formats.read_only_copy(array) for name, array in arrays.items()}

    def setting(self, name: str) -> np.ndarray | None:
        return self._instance.variable(self._variables[name]).copy() if name in self._variables else None

    def reload(self, changes: Mapping[str, Any] | None) -> None:
        self._require_training()
        if not isinstance(changes, Mapping):
            raise DTypeError("an exported library has no data sources; give reload a dict of arrays")
        listed = {entry["name"]: entry for entry in self.manifest["variables"]}
        checked = {}
        for name, new in changes.items():
            if name in listed:
                checked[name] = ParameterSlot(
                    name, tuple(listed[name]["shape"]), not listed[name]["is_parameter"]
                ).checked(new)
            elif name not in self._frozen:
                raise UnknownNameError.among("parameter", name, listed)
            elif not np.array_equal(new, self._instance.frozen(self._frozen[name]), equal_nan=True):
                raise SessionError(f"{name!r} does not train, and so is folded into the library's weights")

        def write() -> None:
            for name, array in checked.items():
                self._instance.set_variable(self._variables[name], array)

        uninterrupted(write)
