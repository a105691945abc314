"""Which bytes a program needs, and for how long, under given modes. The planner then places them."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tilery.dsl.modes import SessionMode
from tilery.dsl.nodes import Allocator, TrainingPhase
from tilery.dsl.symbolic.dims import Symbol
from tilery.dsl.workspaces import ArrayType
from tilery.runtime.memory.planner import aligned
from tilery.runtime.planning.executable import Span, allocator_of, bytes_of, scratch_sizes
from tilery.runtime.planning.placement import Request
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.program import Program, Slot


@dataclass(eq=False)
class Home:
    """Bytes that one or more tensors live in: a tensor, its views, and results computed in place."""

    slots: list[Slot]
    first_step: int
    last_step: int
    request: int | None = None
    """Its place among the plan's buffers. None for weights, and for arrays that the user owns."""

    @property
    def allocator(self) -> Allocator:
        return allocator_of(self.slots)


@dataclass
class Needs:
    """What a program asks of the planner.

    Attributes:
        nbytes: Each tensor's size.
        scratch: For each step, where its allocations are in its request.
        last_read: For each output, the last step that needs it apart from returning it.
    """

    homes: dict[Slot, Home]
    nbytes: dict[Slot, int]
    requests: list[Request] = field(default_factory=list)
    scratch: list[list[Span]] = field(default_factory=list)
    last_read: dict[str, int] = field(default_factory=dict)


_SCRATCH = {
    TrainingPhase.FORWARD: ArrayType.FF_WORKING_MEM,
    TrainingPhase.BACKWARD: ArrayType.BP_WORKING_MEM,
    TrainingPhase.UPDATE: ArrayType.UPDATER_WORKING_MEM,
}


def array_type(slot: Slot, read_by_backward: bool = False) -> ArrayType:
    if slot.phase is TrainingPhase.FORWARD:
        return ArrayType.FF_CACHE if slot.is_state and read_by_backward else ArrayType.ACTIVATIONS
    return (
        ArrayType.ACTIVATION_GRAD if slot.phase is TrainingPhase.BACKWARD else ArrayType.UPDATER_WORKING_MEM
    )


def find_needs(
    program: Program, sizes: Mapping[Symbol, int], modes: frozenset[SessionMode], manager: WorkspaceManager
) -> Needs:
    is_host = program.machine.reads_host_memory
    in_place = program.machine.allows_aliasing and SessionMode.CODEGEN_ENABLE in modes
    homes = _share_homes(program, in_place, manager)
    needs = Needs(homes, _tensor_bytes(homes, sizes))
    needs.last_read = {handle: needs.homes[slot].last_step for handle, slot in program.outputs.items()}
    inputs, outputs, weights = (
        {needs.homes[slot] for slot in slots}
        for slots in (program.inputs.values(), program.outputs.values(), program.weights)
    )
    backward = [step for step in program.steps if step.output.phase is TrainingPhase.BACKWARD]
    kept = {needs.homes[slot] for step in backward for slot in step.inputs}
    end = max(len(program.steps) - 1, 0)
    for home in dict.fromkeys(needs.homes.values()):
        persistent = home.allocator == "persistent"
        is_callers = (home in inputs and SessionMode.INPUT_USER in modes) or (
            home in outputs and SessionMode.OUTPUT_USER in modes and not persistent
        )
        if home in weights or (is_host and (is_callers or callable(home.allocator))):
            continue
        home.request = len(needs.requests)
        named = next((slot for slot in home.slots if slot.pinned), home.slots[-1])
        needs.requests.append(
            Request(
                named.name,
                ArrayType.INPUT if home in inputs else array_type(home.slots[0], home in kept),
                needs.nbytes[named],
                0 if home in inputs or persistent else home.first_step,
                end if home in inputs or home in outputs or persistent else home.last_step,
                tuple(dict.fromkeys(slot.handle for slot in home.slots)),
                persistent,
            )
        )
    for number, step in enumerate(program.steps):
        lengths = scratch_sizes(step.code, sizes, program.machine.threads)
        offsets = list(itertools.accumulate(map(aligned, lengths[:-1]), initial=0))
        total = offsets[-1] + lengths[-1]
        buffer = len(needs.requests) if total else None
        needs.scratch.append([(buffer, at, length) for at, length in zip(offsets, lengths, strict=True)])
        if total:
            name = f"{step.output.name} scratch"
            is_convolution = is_host and bool(step.code.schedule.packing)
            request = Request(
                name, _SCRATCH[step.output.phase], total, number, number, convolution_scratch=is_convolution
            )
            needs.requests.append(request)
    return needs


def _tensor_bytes(slots: Iterable[Slot], sizes: Mapping[Symbol, int]) -> dict[Slot, int]:
    """Most tensors share their shape with others, and evaluating one is much of what a resize costs."""
    keys = {slot: (slot.storage.whole, slot.storage.encoding) for slot in slots}
    examples = {key: slot.storage for slot, key in keys.items()}
    known = {key: bytes_of(storage, sizes) for key, storage in examples.items()}
    return {slot: known[key] for slot, key in keys.items()}


def _share_homes(program: Program, in_place: bool, manager: WorkspaceManager) -> dict[Slot, Home]:
    """Each tensor's home, with its lifetime. Aliases share one, and so may a result and its input."""
    homes = {slot: Home([slot], 0, 0) for slot in (*program.inputs.values(), *program.weights)}
    homes |= {slot: Home([slot], n, n) for n, step in enumerate(program.steps) for slot in step.outputs}
    for part, whole in program.aliases:
        home = homes[part]
        _merge(homes, home, homes.get(whole) or Home([whole], home.first_step, home.last_step))
    pinned = {home for home in homes.values() if any(slot.pinned for slot in home.slots)}
    _extend_lifetimes(program, homes, pinned)
    if in_place:
        _overwrite_inputs(program, homes, pinned, manager)
    return homes


def _merge(homes: dict[Slot, Home], home: Home, other: Home) -> None:
    home.slots += other.slots
    home.first_step = min(home.first_step, other.first_step)
    home.last_step = max(home.last_step, other.last_step)
    homes.update(dict.fromkeys(other.slots, home))


def _extend_lifetimes(program: Program, homes: dict[Slot, Home], pinned: set[Home]) -> None:
    """To the last reader, and over the whole of a loop that a home is used in and outside."""
    for number, step in enumerate(program.steps):
        for slot in step.inputs:
            homes[slot].last_step = max(homes[slot].last_step, number)
    for slot in program.counts.values():
        homes[slot].last_step = len(program.steps) - 1
    for first, last in program.loops:
        for home in homes.values():
            if home.first_step < first <= home.last_step:  # each turn reads it again
                home.last_step = max(home.last_step, last)
            elif first < home.first_step < last and (home.last_step > last or home in pinned):
                home.first_step = first  # each turn may write a part of it


def _overwrite_inputs(
    program: Program, homes: dict[Slot, Home], pinned: set[Home], manager: WorkspaceManager
) -> None:
    """In-place computation: a step's result takes the home of an input that nothing reads later."""

    def workspace_of(slot: Slot) -> str | None:
        return manager.get_workspace_name(array_type(slot))

    for number, step in enumerate(program.steps):
        new, storage = homes[step.output], step.output.storage
        if new in pinned or new.first_step != number or storage.whole != storage.shape:
            continue
        for slot in step.overwritable:
            old = homes[slot]
            read_otherwise = any(homes[other] is old and other is not slot for other in step.inputs)
            # Array types may differ, and one that is scoped out reuses nothing.
            together = workspace_of(slot) == workspace_of(step.output) is not None
            if old.last_step == number and old not in pinned and not read_otherwise and together:
                _merge(homes, old, new)
                break
