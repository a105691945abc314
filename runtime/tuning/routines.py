"""Building a kernel or a whole network into a routine. A candidate may hang LLVM, so a worker does it."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from tilery.dsl.modes import DEFAULT_MODES, fusion_mode, switched
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.runtime import backends
from tilery.runtime.building.backend import Backend
from tilery.runtime.inspection.steps import caption_of
from tilery.runtime.planning.assembly import make_executable
from tilery.runtime.planning.executable import Span, arguments_of, core_arguments, scratch_sizes
from tilery.runtime.resizing import Shapes
from tilery.runtime.workers.jobs import Call, Routine, RoutineBuffer
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.common.knobs import Choice
from tilery.schedules.cpu.entry import symbol_for
from tilery.schedules.definition import Definition, Stage
from tilery.schedules.lowering import fusion_sites, lower
from tilery.schedules.machine import Machine
from tilery.schedules.program import Step
from tilery.schedules.rules import schedule_kernel
from tilery.schedules.storage import Storage
from tilery.schedules.tuning import records
from tilery.schedules.tuning.fusions import Site

NETWORK_NOISE = 0.02
"""The standard deviation of the noise that stands in for a network's weights while it is timed."""


@dataclass(frozen=True)
class Use:
    """How a network uses one kernel.

    Attributes:
        names: The result of each step that calls it.
        schedule: The description of its schedule.
        calls: For each of those steps, the numbers of its call and of those that pack its weight within a
            run.
        weights: Which of its inputs are weights.
        captions: For each step, the nodes that it computes, as one line.
    """

    names: tuple[str, ...]
    schedule: str
    calls: tuple[tuple[int, ...], ...]
    weights: frozenset[int]
    captions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Network:
    """A whole run as a routine, with its kernels and the sites at which fusion could go the other way."""

    routine: Routine
    uses: dict[Definition, Use]
    sites: tuple[Site, ...] = ()


def _buffer(storage: Storage, seed: int | None = None, scale: float = 1, cold: bool = False) -> RoutineBuffer:
    return RoutineBuffer(dims.evaluate(storage.nbytes, {}), storage.encoding, seed, scale, cold)


def _backend(machine: Machine) -> type[Backend]:
    return backends.for_target(machine.target_name).backend()


def _objects(kernels: Iterable[KernelCode], machine: Machine) -> dict[str, bytes]:
    unique = {symbol_for(code.function, machine): code for code in kernels}
    return _backend(machine).routine_objects(unique, machine)


def build_kernel(
    definition: Definition, machine: Machine, choice: Choice | None, weights: frozenset[int], links: bool
) -> Routine:
    """A routine that packs one kernel's weights and runs it on noise.

    Args:
        choice: The knobs of its schedule. None gives the generic rule's kernel, which is the reference.
        weights: Which of its inputs are weights.
        links: Whether it will run on this system. The builders, which are many, then link it for the runner.
    """
    code = schedule_kernel(definition, machine, (("algorithm", "generic"),) if choice is None else choice)
    anchor, scales = definition.anchor, {}
    if anchor and len(anchor.sources) > 1:
        # Sums stay near 1, so that a fused sigmoid does not saturate and hide a wrong one.
        flops = anchor.op.flops(anchor.shape, *map(definition.shape_at, anchor.sources))
        terms = dims.typical(flops) / max(2 * dims.typical_volume(anchor.shape), 1)
        scales[anchor.sources[1]] = 1 / math.sqrt(max(terms, 1))
    buffers = [_buffer(s, n, scales.get(n, 1), n in weights) for n, s in enumerate(definition.inputs)]
    for stage in definition.stages:
        if stage.arithmetic.has_whole_weights and (weight := stage.sources[1]) < len(buffers):
            buffers[weight] = dataclasses.replace(buffers[weight], scale=1, whole=True)
    is_narrow = any(stage.arithmetic is not Arithmetic.FLOAT32 for stage in definition.stages)
    kernels: list[KernelCode] = []
    calls: list[Call] = []

    def span(number: int) -> Span:
        return number, 0, buffers[number].nbytes

    def new(buffer: RoutineBuffer) -> Span:
        buffers.append(buffer)
        return span(len(buffers) - 1)

    def add(kernel: KernelCode, inputs: list[int], *outputs: RoutineBuffer) -> int:
        """Append a call, and return its first output. That is the last buffer, which a trial checks."""
        scratch = [new(RoutineBuffer(size)) for size in scratch_sizes(kernel, {}, machine.threads)]
        written = [new(output) for output in reversed(outputs)][::-1]
        arguments = arguments_of(kernel, map(span, inputs), written, scratch, {})
        kernels.append(kernel)
        calls.append((symbol_for(kernel.function, machine), core_arguments(arguments)))
        return len(buffers) - 1

    inputs = list(code.inputs)
    for weight, ops in code.schedule.packed:
        storage = definition.inputs[weight]
        if not definition.repacks and weight not in inputs:
            buffers[weight] = dataclasses.replace(buffers[weight], cold=False)  # no run reads it
        for op in ops:
            dtype = op.dtype(storage.dtype)
            packed = Storage.dense(op.shape(storage.shape), dtype, dtype)
            packer = schedule_kernel(
                Definition((storage,), (Stage(op, (0,), packed.shape),), (packed,), (1,)), machine
            )
            weight = add(packer, [weight], _buffer(packed, cold=not definition.repacks))
            storage = packed
        inputs.append(weight)
    add(code, inputs, *(dataclasses.replace(_buffer(s), narrow=is_narrow) for s in definition.outputs))
    setup_count = 0 if definition.repacks else len(calls) - 1
    objects = _objects(kernels, machine)
    library = _backend(machine).link_routine(objects) if links else None
    return Routine(
        objects,
        tuple(buffers),
        tuple(calls[:setup_count]),
        tuple(calls[setup_count:]),
        library,
        machine.target_name,
    )


def build_network(
    snapshot: Snapshot, shapes: Shapes, machine: Machine, fused: bool, choices: dict[str, Choice]
) -> Network:
    """One run of the graph as a routine on noise, planned as in a session. The first buffer is the arena."""
    program = lower(snapshot, shapes, machine, fused, records.chooser(choices))
    modes = switched(DEFAULT_MODES, fusion_mode(fused))
    executable = make_executable(program, {}, modes, WorkspaceManager())
    planned = executable.plan.buffers
    buffers = [RoutineBuffer(max((b.offset + b.size for b in planned), default=0), seed=0)]
    given = {executable.buffer_of[slot] for slot in program.inputs.values()}
    starts = [(0, 0)]  # where each of the executable's bases is in the routine
    for number, slots in enumerate(executable.tensors):
        if executable.is_planned(number) and number not in given:
            starts.append((1, planned[number].offset))
        else:  # seeded by name, so that variants of a network share what they can
            buffers.append(_buffer(slots[0].storage, zlib.crc32(slots[0].name.encode()), NETWORK_NOISE))
            starts.append((len(buffers), 0))
    calls, timed = [], [(step, own) for step, own in executable.calls() if _can_be_tuned(step)]
    for step, own in timed:
        arguments = tuple((starts[base][0], starts[base][1] + at) for base, at in core_arguments(own))
        calls.append((symbol_for(step.code.function, machine), arguments))
    objects = _objects((step.code for step, _ in timed), machine)
    uses = _uses(tuple(step for step, _ in timed), {slot.name for slot in program.weights})
    routine = Routine(objects, tuple(buffers), (), tuple(calls), None, machine.target_name)
    return Network(routine, uses, fusion_sites(snapshot, shapes, machine, fused, records.chooser(choices)))


def _can_be_tuned(step: Step) -> bool:
    """Whether a step's time is independent of its data, so that noise can stand in for that."""
    shapes = (size for slot in (*step.inputs, *step.outputs) for size in slot.storage.whole)
    is_counted = dims.counted_in(shapes) or any(isinstance(s, dims.Counted) for s in step.code.symbols)
    return not is_counted and not any(stage.op.sequential for stage in step.definition.stages)


def _uses(steps: tuple[Step, ...], weights: set[str]) -> dict[Definition, Use]:
    writers = {step.output: number for number, step in enumerate(steps)}
    uses: dict[Definition, Use] = {}
    packers: set[int] = set()
    for number, step in reversed(list(enumerate(steps))):
        if number in packers:
            continue
        own, reader = [number], step
        for _ in itertools.chain(*step.code.schedule.packing.values()):
            packer = writers.get(reader.inputs[-1])
            if packer is not None and packer not in packers:
                own.append(packer)
                packers.add(packer)
                reader = steps[packer]
        cold = {n for n, slot in zip(step.code.inputs, step.inputs, strict=False) if slot.name in weights}
        later = uses.pop(step.definition, Use((), "", (), frozenset()))
        uses[step.definition] = Use(
            (step.output.name, *later.names),
            step.code.schedule.description,
            (tuple(own), *later.calls),
            frozenset(cold),
            (caption_of(step.output.name, step.nodes), *later.captions),
        )
    return dict(reversed(uses.items()))
