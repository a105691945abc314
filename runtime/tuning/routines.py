"""Building a kernel or a whole network into a routine. A candidate may hang LLVM, so a worker does it."""

import dataclasses
import itertools
import json
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from tilery.dsl.modes import DEFAULT_MODES, fusion_mode, switched
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.runtime.cpu.library import write_objects
from tilery.runtime.metal.library import translated
from tilery.runtime.planning.needs import Home, find_needs
from tilery.runtime.planning.placement import make_plan
from tilery.runtime.resizing import Shapes
from tilery.runtime.system import cache
from tilery.runtime.tuning.measurement import link
from tilery.runtime.workers.jobs import Buffer, Call, Routine
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.common.knobs import Choice
from tilery.schedules.cpu.entry import symbol_for
from tilery.schedules.definition import Definition, Stage
from tilery.schedules.gpu.machine import Gpu
from tilery.schedules.lowering import lower
from tilery.schedules.machine import Machine
from tilery.schedules.program import Step
from tilery.schedules.rules import schedule_kernel
from tilery.schedules.storage import Storage
from tilery.schedules.tuning import records

NETWORK_NOISE = 0.02
"""The deviation of the weights that a network is timed with. Its own parameters are never touched."""


@dataclass(frozen=True)
class Use:
    """A kernel's part in a network.

    Attributes:
        names: What it writes, once for each step that calls it.
        calls: For each of those, its call and the ones that pack its weight within a run.
        weights: Which of its inputs are weights.
    """

    names: tuple[str, ...]
    schedule: str
    calls: tuple[tuple[int, ...], ...]
    weights: frozenset[int]


@dataclass(frozen=True)
class Network:
    routine: Routine
    uses: dict[Definition, Use]


def _buffer(storage: Storage, seed: int | None = None, scale: float = 1, cold: bool = False) -> Buffer:
    return Buffer(dims.evaluate(storage.nbytes, {}), storage.encoding, seed, scale, cold)


def _device(machine: Machine) -> str | None:
    if not isinstance(machine, Gpu):
        return None
    return "metal-emulated" if machine.emulated else "metal"


def _gpu_object(source: KernelCode) -> bytes:
    phases = translated(source, frozenset(), lambda: None)
    return json.dumps({"phases": phases, "launches": source.launches}).encode()


def _objects(sources: Iterable[KernelCode], machine: Machine) -> dict[str, bytes]:
    unique = {symbol_for(source.function, machine): source for source in sources}
    if machine.is_gpu:
        return {symbol: _gpu_object(source) for symbol, source in unique.items()}
    with cache.working_folder() as folder:
        names = write_objects(unique, machine, folder, lambda: None)
        return {symbol: (folder / name).read_bytes() for symbol, name in zip(unique, names, strict=True)}


def build_kernel(
    definition: Definition, machine: Machine, choice: Choice | None, weights: frozenset[int], links: bool
) -> Routine:
    """One kernel on noise, with the packing of its weight. With no choice, it is the generic rule's.

    Args:
        links: Whether it is to run on this system. Builders are many, so they then spare the runner the link.
    """
    if choice is None:
        source = schedule_kernel(definition, machine, (("algorithm", "generic"),))
    else:
        source = schedule_kernel(definition, machine, choice)
    anchor, scales = definition.anchor, {}
    if anchor and len(anchor.sources) > 1:
        # Sums stay near 1, so that a fused sigmoid does not saturate and hide a wrong one.
        flops = anchor.op.flops(anchor.shape, *map(definition.shape_at, anchor.sources))
        terms = dims.typical(flops) / max(2 * dims.typical_volume(anchor.shape), 1)
        scales[anchor.sources[1]] = 1 / math.sqrt(max(terms, 1))
    buffers = [_buffer(s, n, scales.get(n, 1), n in weights) for n, s in enumerate(definition.inputs)]
    sources: list[KernelCode] = []
    calls: list[Call] = []

    def add(kernel: KernelCode, inputs: list[int], *outputs: Buffer) -> int:
        """The first output becomes the last buffer, which is the one that a trial checks."""
        sizes = [*kernel.shared_scratch, kernel.worker_scratch * machine.threads]
        scratch = range(len(buffers), len(buffers) + len(sizes))
        buffers.extend([*(Buffer(dims.evaluate(size, {})) for size in sizes), *reversed(outputs)])
        written = range(len(buffers) - 1, len(buffers) - 1 - len(outputs), -1)
        arguments = tuple((1 + number, 0) for number in (*inputs, *written, *scratch))
        sources.append(kernel)
        calls.append((symbol_for(kernel.function, machine), arguments))
        return len(buffers) - 1

    inputs = list(source.inputs)
    for weight, ops in source.schedule.packing.items():
        storage = definition.inputs[weight]
        if not definition.repacks and weight not in inputs:
            buffers[weight] = dataclasses.replace(buffers[weight], cold=False)  # no run reads it
        for op in ops:
            packed = Storage.dense(op.shape(storage.shape), "float32", "float32")
            packer = schedule_kernel(
                Definition((storage,), (Stage(op, (0,), packed.shape),), (packed,), (1,)), machine
            )
            weight = add(packer, [weight], _buffer(packed, cold=not definition.repacks))
            storage = packed
        inputs.append(weight)
    add(source, inputs, *map(_buffer, definition.outputs))
    once = 0 if definition.repacks else len(calls) - 1
    objects = _objects(sources, machine)
    library = link(objects) if links and not machine.is_gpu else None
    return Routine(
        objects, tuple(buffers), tuple(calls[:once]), tuple(calls[once:]), library, _device(machine)
    )


def build_network(
    snapshot: Snapshot, shapes: Shapes, machine: Machine, fused: bool, choices: dict[str, Choice]
) -> Network:
    """A run as a session would plan it, on noise. The first buffer is the arena."""
    program = lower(snapshot, shapes, machine, fused, records.chooser(choices))
    manager = WorkspaceManager()
    modes = switched(DEFAULT_MODES, fusion_mode(fused))
    needs = find_needs(program, {}, modes, manager)
    plan = make_plan(needs.requests, manager, step_names=(), parameter_bytes=0, exports={})
    buffers = [Buffer(max((b.offset + b.size for b in plan.buffers), default=0), seed=0)]
    given = {needs.homes[slot] for slot in program.inputs.values()}
    places: dict[Home, tuple[int, int]] = {}
    for home in dict.fromkeys(needs.homes.values()):
        if home.request is None or home in given:
            slot = home.slots[0]  # seeded by name, so that variants of a network share what they can
            buffers.append(_buffer(slot.storage, zlib.crc32(slot.name.encode()), NETWORK_NOISE))
            places[home] = len(buffers), 0
        else:
            places[home] = 1, plan.buffers[home.request].offset
    calls = []
    for number, step in enumerate(program.steps):
        arguments = [places[needs.homes[slot]] for slot in (*step.inputs, *step.outputs)]
        if number in needs.scratch:
            request, offsets = needs.scratch[number]
            arguments += [(1, plan.buffers[request].offset + offset) for offset in offsets]
        else:
            arguments += [(0, 0)] * (len(step.code.shared_scratch) + 1)
        calls.append((symbol_for(step.code.function, machine), tuple(arguments)))
    objects = _objects((step.code for step in program.steps), machine)
    uses = _uses(program.steps, {slot.name for slot in program.weights})
    return Network(Routine(objects, tuple(buffers), (), tuple(calls), None, _device(machine)), uses)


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
        )
    return dict(reversed(uses.items()))
