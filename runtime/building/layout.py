"""Where everything lies in an exported library's memory."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tilery.dsl.modes import SessionMode, fusion_mode
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.dsl.training.optimizers import LEARNING_RATE
from tilery.runtime.feeding.indices import IndexCheck
from tilery.runtime.memory.plan import Plan
from tilery.runtime.memory.planner import aligned
from tilery.runtime.planning.needs import Home, Needs, find_needs
from tilery.runtime.planning.placement import make_plan
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.program import Program, Slot, Step

Argument = tuple[str, int]
"""A base, as C names it, and an offset."""


@dataclass
class Shelf:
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


class Layout:
    """A program planned for its largest sizes. On a CPU its inputs and outputs are the caller's arrays.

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
        modes = {SessionMode.INPUT_USER, SessionMode.OUTPUT_USER, fusion_mode(fused)}
        self.needs: Needs = find_needs(program, limits, frozenset(modes), WorkspaceManager())
        self.weights = Shelf()
        self.variables = Shelf()
        self.variable_offsets = dict[str, int]()

        homes = self.needs.homes
        self._places: dict[Home, Argument] = {
            home: ("BASE_ARENA", self._offset(home.request))
            for home in homes.values()
            if home.request is not None
        }
        for number, slot in enumerate(self.ports):
            if not program.machine.is_gpu:  # there they are in the arena
                self._places[homes[slot]] = f"BASE_PORTS + {number}", 0
        folded = {slot for step in program.prepare for slot in step.inputs}
        handles = {slot: handle for handle, slot in program.arrays.items() if slot not in folded}
        for slot, array in zip(program.weights, arrays, strict=True):
            if (handle := handles.get(slot)) in snapshot.variables or handle == LEARNING_RATE:
                self.variable_offsets[slot.name] = self.variables.add(array)
                self._places[homes[slot]] = "BASE_VARIABLES", self.variable_offsets[slot.name]
            else:
                self._places[homes[slot]] = "BASE_WEIGHTS", self.weights.add(array)

    @property
    def ports(self) -> list[Slot]:
        return [*self.inputs.values(), *self.outputs.values()]

    @property
    def worker_scratch_bytes(self) -> int:
        return max((step.code.worker_scratch for step in self.program.steps), default=0)

    @cached_property
    def plan(self) -> Plan:
        exports = {
            h: dims.evaluate(self.outputs[h].storage.nbytes, self.limits) for h in self.snapshot.exports
        }
        names = [step.output.name for step in self.program.steps]
        return make_plan(
            self.needs.requests, WorkspaceManager(), step_names=names, parameter_bytes=0, exports=exports
        )

    @cached_property
    def _block_offsets(self) -> dict[str, int]:
        starts = itertools.accumulate((block.size for block in self.plan.blocks), initial=0)
        return {block.name: start for block, start in zip(self.plan.blocks, starts, strict=False)}

    def _offset(self, request: int) -> int:
        buffer = self.plan.buffers[request]
        return self._block_offsets[buffer.workspace] + buffer.offset

    def stored_arrays(self) -> list[tuple[int, np.ndarray]]:
        """The weights and then the variables, by offset, and an empty array at the end."""
        variables = [(self.weights.size + at, array) for at, array in self.variables.arrays]
        return [*self.weights.arrays, *variables, (self.weights.size + self.variables.size, np.empty(0))]

    def place(self, slot: Slot) -> Argument:
        return self._places[self.needs.homes[slot]]

    def places(self, number: int, step: Step) -> list[Argument]:
        """Of a step's inputs, its output, its shared scratch and its threads' own."""
        places = [self.place(slot) for slot in (*step.inputs, *step.outputs)]
        if number not in self.needs.scratch:
            return places + [("BASE_ZERO", 0)] * (len(step.code.shared_scratch) + 1)
        request, (*shared, own) = self.needs.scratch[number]
        start = self._offset(request)
        return [*places, *(("BASE_ARENA", start + at) for at in shared), ("BASE_WORKER_SCRATCH", start + own)]

    def arguments(self, number: int, step: Step) -> list[Argument]:
        """A CPU step's arguments, in the order in which its kernel reads them."""
        sizes = [size for slot in self.inputs.values() for size in slot.storage.shape]
        bases = (len(self.ports) + sizes.index(dims.Dim.of(symbol)) for symbol in step.code.symbols)
        places, count = self.places(number, step), len(step.inputs)
        return [*places[:count], *((f"BASE_PORTS + {base}", 0) for base in bases), *places[count:]]

    def planned_sizes(self) -> Iterator[tuple[str, dims.Size]]:
        """The bytes of each buffer and scratch, which the plan has room for as of the limits."""
        for home in dict.fromkeys(self.needs.homes.values()):
            if home.request is not None:
                yield from ((slot.name, slot.storage.nbytes) for slot in home.slots)
        for step in self.program.steps:
            yield from ((step.output.name, size) for size in step.code.shared_scratch)
