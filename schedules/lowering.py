"""From a snapshot to a program: the passes, a kernel for each group, and the module that calls them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilery.dsl.errors import compiling
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.snapshot import Role, Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import interruptible
from tilery.schedules.calls import Call, Listing
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.common.knobs import Choice
from tilery.schedules.cpu.machine import host
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.module import program_of
from tilery.schedules.passes.building import build_values
from tilery.schedules.passes.fusion import Group, fuse
from tilery.schedules.passes.layout import choose_layouts, find_views, write_into_concatenations
from tilery.schedules.passes.ordering import order_for_training
from tilery.schedules.passes.values import Value, derive
from tilery.schedules.program import Program, Slot, describe_nodes
from tilery.schedules.rules import schedule_kernel
from tilery.schedules.storage import Storage


def lower(
    snapshot: Snapshot,
    input_shapes: Mapping[str, Shape],
    machine: Machine,
    fused: bool,
    tuned: Callable[[Definition], Choice] = lambda _: (),
) -> Program:
    """`tuned` gives the knobs to set for a kernel."""
    with compiling(), interruptible():
        return _lower(snapshot, input_shapes, machine, fused, tuned)


def _lower(
    snapshot: Snapshot,
    input_shapes: Mapping[str, Shape],
    machine: Machine,
    fused: bool,
    tuned: Callable[[Definition], Choice],
) -> Program:
    with dims.assumptions() as assumed:
        graph = build_values(snapshot, input_shapes, fused)
    groups = fuse(graph.values, fused)
    if any(value.phase is not TrainingPhase.FORWARD for value in graph.values):
        groups = order_for_training(groups, graph.updates)
    storage = choose_layouts(graph.values, groups)
    idle: set[Group] = set()
    views: set[Group] = set()
    if fused:
        groups, idle = write_into_concatenations(groups, storage)
        taken = {v for group in idle for v in (group.result, *group.inputs)}
        views = find_views(groups, storage, {*taken, *graph.updates, *graph.updates.values()})

    def write(definition: Definition, static: bool) -> KernelCode:
        if static and machine.is_gpu:  # weights are folded and packed here, and then uploaded
            return schedule_kernel(definition, host())
        return schedule_kernel(definition, machine, tuned(definition))

    calls = _schedule(groups, views, idle, storage, write)

    arrays = [v for v in graph.values if v.op is None and v.is_weight]
    before = [call for call in calls if call.group.result.static]
    during = [call for call in calls if not call.group.result.static]
    read = [v for call in during for v in call.arguments if v.static or (v.op is None and v.is_weight)]
    weights = list(dict.fromkeys([*read, *graph.updates]))
    slots = {
        value: Slot(
            value.name, value.handle, storage[value], value.record, value.pinned, value.phase, value.is_state
        )
        for value in storage
    }

    def listed(call: _Call) -> Call:
        group, output = call.group, slots[call.group.result]
        records = [value.record for value in group.members if value.record and value.original is None]
        kinds = [r.op.kind for r in records if r.op and r.role is Role.IMAGE]
        return Call(
            call.source,
            call.definition,
            tuple(slots[value] for value in call.arguments),
            (output,),
            tuple(record.handle for record in records),
            tuple(kinds or [stage.op.kind for stage in call.definition.stages]),
            tuple(slots[v] for v in group.overwritable() if slots[v].storage == output.storage),
            call.idle,
        )

    listing = Listing(
        arrays={value.name: slots[value] for value in arrays},
        prepare=tuple(map(listed, before)),
        weights=tuple(slots[value] for value in weights),
        inputs={handle: slots[value] for handle, value in graph.inputs.items()},
        main=tuple(map(listed, during)),
        outputs={handle: slots[value] for handle, value in graph.outputs.items()},
        updates={slots[old]: slots[new] for old, new in graph.updates.items()},
        assumptions=frozenset(assumed),
    )
    return program_of(listing, machine)


@dataclass
class _Call:
    group: Group
    definition: Definition
    source: KernelCode | None
    arguments: list[Value]
    idle: bool = False


def _schedule(
    groups: list[Group],
    views: set[Group],
    idle: set[Group],
    storage: dict[Value, Storage],
    write: Callable[[Definition, bool], KernelCode],
) -> list[_Call]:
    """A call for each group, after the calls that pack its weight."""
    calls: list[_Call] = []
    packed: dict[tuple[Value, object], Value] = {}

    def add(group: Group) -> None:
        definition = Definition.of(group, storage)
        if group in views:
            calls.append(_Call(group, definition, None, group.inputs))
            return
        with compiling(describe_nodes(value.name for value in group.members)), interruptible():
            source, inputs = write(definition, group.result.static), group.inputs
        arguments = [inputs[number] for number in source.inputs]
        for position, ops in source.schedule.packing.items():
            weight = inputs[position]
            for op in ops:
                if (weight, op) not in packed:
                    value = packed[weight, op] = derive(f"{weight.name}.packed", op, weight)
                    storage[value] = Storage.dense(value.shape, value.dtype, value.encoding)
                    value.phase, value.is_weight = group.result.phase, True
                    feeder = calls.pop() if calls and _only_feeds(calls[-1], weight, group) else None
                    add(Group([*(feeder.group.members if feeder else ()), value]))
                weight = packed[weight, op]
            arguments.append(weight)
        calls.append(_Call(group, definition, source, arguments, group in idle))

    for group in groups:
        add(group)
    return calls


def _only_feeds(call: _Call, weight: Value, reader: Group) -> bool:
    """Whether `call` just rearranges a weight for `reader`, so that packing can do it on the way."""
    uses = sum(value.sources.count(weight) for value in reader.members)
    is_plain = call.group.anchor is None and not weight.stored and weight.encoding == weight.dtype
    return call.group.result is weight and is_plain and len(weight.readers) == uses == 1
