"""Where everything lies in an exported library's memory."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilery.dsl.modes import SessionMode, fusion_mode
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.dsl.training.optimizers import LEARNING_RATE
from tilery.runtime.feeding.indices import IndexCheck
from tilery.runtime.memory.planner import aligned
from tilery.runtime.planning.assembly import make_executable
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.program import Program, Slot

Address = tuple[str, int]
"""A base, as C names it, and an offset."""


def library_modes(fused: bool) -> frozenset[SessionMode]:
    """Those by which a library's memory is planned."""
    return frozenset({SessionMode.INPUT_USER, SessionMode.OUTPUT_USER, SessionMode.DEBUG, fusion_mode(fused)})


@dataclass
class PackedArrays:
    """Arrays one after another. One that is added twice is stored once."""

    arrays: list[tuple[int, np.ndarray]] = field(default_factory=list)
    size: int = 0
    _offsets: dict[tuple[int, int], int] = field(default_factory=dict)

    def add(self, array: np.ndarray) -> int:
        key = array.ctypes.data, array.nbytes
        if key not in self._offsets:
            self._offsets[key] = self.size
            self.arrays.append((self.size, array))
            self.size += aligned(array.nbytes)
        return self._offsets[key]


class ExportLayout:
    """An executable for the largest sizes, and the address of each of its buffers.

    Inputs and outputs are the caller's arrays if kernels can reach those, and otherwise are in the arena.

    Attributes:
        weights: What sessions share.
        variables: The first values of what each session has its own copy of.
        variable_offsets: By handle.
    """

    def __init__(
        self,
        program: Program,
        snapshot: Snapshot,
        feeds: Sequence[str],
        limits: Mapping[Symbol, int],
        fused: bool,
        arrays: Sequence[np.ndarray],
        index_checks: Sequence[IndexCheck],
    ) -> None:
        self.program, self.snapshot, self.limits = program, snapshot, limits
        self.index_checks = index_checks
        self.inputs = {handle: program.inputs[handle] for handle in feeds}
        self.outputs = {handle: program.outputs[handle] for handle in snapshot.outputs}
        self.executable = make_executable(
            program, limits, library_modes(fused), WorkspaceManager(), snapshot.exports
        )
        self.plan = plan = self.executable.plan
        self.weights = PackedArrays()
        self.variables = PackedArrays()
        self.variable_offsets = dict[str, int]()

        buffer_of = self.executable.buffer_of
        starts = itertools.accumulate((block.size for block in plan.blocks), initial=0)
        blocks = {block.name: start for block, start in zip(plan.blocks, starts, strict=False)}
        self.addresses = {
            number: ("BASE_ARENA", blocks[buffer.workspace] + buffer.offset)
            for number, buffer in enumerate(plan.buffers)
        }
        if program.machine.reads_host_memory:
            for number, slot in enumerate(self.ports):
                self.addresses[buffer_of[slot]] = f"BASE_PORTS + {number}", 0
        folded = {slot for step in program.prepare for slot in step.inputs}
        handles = {slot: handle for handle, slot in program.arrays.items() if slot not in folded}
        for slot, array in zip(program.weights, arrays, strict=True):
            if (handle := handles.get(slot)) in snapshot.variables or handle == LEARNING_RATE:
                self.variable_offsets[slot.name] = self.variables.add(array)
                self.addresses[buffer_of[slot]] = "BASE_VARIABLES", self.variable_offsets[slot.name]
            else:
                self.addresses[buffer_of[slot]] = "BASE_WEIGHTS", self.weights.add(array)

    @property
    def ports(self) -> list[Slot]:
        return [*self.inputs.values(), *self.outputs.values()]

    @property
    def worker_scratch_bytes(self) -> int:
        return max((step.code.worker_scratch for step in self.program.steps), default=0)

    def stored_arrays(self) -> list[tuple[int, np.ndarray]]:
        """The weights and then the variables, by offset, and an empty array at the end."""
        variables = [(self.weights.size + at, array) for at, array in self.variables.arrays]
        return [*self.weights.arrays, *variables, (self.weights.size + self.variables.size, np.empty(0))]

    def address(self, slot: Slot) -> Address:
        return self.addresses[self.executable.buffer_of[slot]]

    def planned_sizes(self) -> Iterator[tuple[str, dims.Size]]:
        """The bytes of each buffer and scratch, which the plan has room for as of the limits."""
        for slots in self.executable.tensors[: len(self.plan.buffers)]:
            yield from ((slot.name, slot.storage.nbytes) for slot in slots)
        for step in self.program.steps:
            yield from ((step.output.name, size) for size in step.code.shared_scratch)
