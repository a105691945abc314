"""From a snapshot to one IRModule, and from that module to the steps of a run.

The module is pure dataflow, and runs on the Relax VM as it is. Which results may share bytes is
kept beside it, as notes for the planner.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tilery.dsl.errors import GraphError, TileryError
from tilery.dsl.snapshot import Phase, Role, Snapshot
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import interruptible
from tilery.schedules.common.kernel import Source
from tilery.schedules.common.knobs import Choice
from tilery.schedules.cpu.machine import Machine, host
from tilery.schedules.definition import Definition, element_type
from tilery.schedules.passes.fusion import Group, fuse
from tilery.schedules.passes.layout import choose_layouts, find_views, write_into_concatenations
from tilery.schedules.passes.ordering import order_for_training
from tilery.schedules.passes.values import Value, build_values, derive
from tilery.schedules.program import Program, Slot, Step
from tilery.schedules.rules import schedule_kernel
from tilery.schedules.storage import Storage


@dataclass
class _Call:
    """A group, with its kernel or else as a view."""

    group: Group
    definition: Definition
    source: Source | None
    arguments: list[Value]
    idle: bool = False
    """Its arguments are parts of its result, so it has nothing to do once they share its bytes."""


def lower(
    snapshot: Snapshot,
    input_shapes: Mapping[str, Shape],
    machine: Machine,
    fused: bool,
    tuned: Callable[[Definition], Choice] = lambda _: (),
) -> Program:
    """`tuned` gives the knobs to set for a kernel."""
    try:
        with interruptible():
            return _lower(snapshot, input_shapes, machine, fused, tuned)
    except TileryError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RuntimeError) as error:
        raise GraphError(
            f"the graph cannot be lowered ({type(error).__name__}: {error}). Either it comes from a "
            "damaged graph file, or this is a fault in Tilery"
        ) from error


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
    if any(value.phase is not Phase.FORWARD for value in graph.values):
        groups = order_for_training(groups, graph.updates)
    storage = choose_layouts(graph.values, groups)
    idle: set[Group] = set()
    views: set[Group] = set()
    if fused:
        groups, idle = write_into_concatenations(groups, storage)
        taken = {v for group in idle for v in (group.result, *group.inputs)}
        views = find_views(groups, storage, {*taken, *graph.updates, *graph.updates.values()})

    def write(definition: Definition, static: bool) -> Source:
        if static and machine.is_gpu:  # weights are folded and packed here, and then uploaded
            return schedule_kernel(definition, host())
        return schedule_kernel(definition, machine, tuned(definition))

    calls = _schedule(groups, views, idle, storage, write)

    arrays = [v for v in graph.values if v.op is None and v.is_weight]
    before = [call for call in calls if call.group.result.static]
    during = [call for call in calls if not call.group.result.static]
    read = [v for call in during for v in call.arguments if v.static or (v.op is None and v.is_weight)]
    weights = list(dict.fromkeys([*read, *graph.updates]))
    writer = _Writer(storage)
    writer.write("prepare", arrays, before, weights)
    writer.write(
        "main", [*graph.inputs.values(), *weights], during, [*graph.outputs.values(), *graph.updates.values()]
    )
    module = writer.builder.get()

    slots = {
        value: Slot(
            value.name, value.handle, storage[value], value.record, value.pinned, value.phase, value.is_state
        )
        for value in storage
    }
    prepare, _ = writer.read(module["prepare"], slots)
    steps, aliases = writer.read(module["main"], slots)
    return Program(
        module=module,
        machine=machine,
        arrays={value.name: slots[value] for value in arrays},
        prepare=tuple(prepare),
        weights=tuple(slots[value] for value in weights),
        inputs={handle: slots[value] for handle, value in graph.inputs.items()},
        steps=tuple(steps),
        outputs={handle: slots[value] for handle, value in graph.outputs.items()},
        aliases=(*aliases, *((slots[old], slots[new]) for old, new in graph.updates.items())),
        assumptions=frozenset(assumed),
    )


def _schedule(
    groups: list[Group],
    views: set[Group],
    idle: set[Group],
    storage: dict[Value, Storage],
    write: Callable[[Definition, bool], Source],
) -> list[_Call]:
    """A call for each group, after the calls that pack its weight."""
    calls: list[_Call] = []
    packed: dict[tuple[Value, object], Value] = {}

    def add(group: Group) -> None:
        definition = Definition.of(group, storage)
        if group in views:
            calls.append(_Call(group, definition, None, group.inputs))
            return
        source, inputs = write(definition, group.result.static), group.inputs
        arguments = [inputs[number] for number in source.inputs]
        if source.schedule.packing:
            assert group.anchor is not None
            weight = group.anchor.sources[1]
            for op in source.schedule.packing:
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


def _tensor_type(storage: Storage) -> Any:
    return relax.TensorType([tensors.size(n) for n in storage.array_shape], element_type(storage.encoding))


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


@dataclass
class _Writer:
    """Writes calls as Relax functions, and remembers what each variable and kernel stands for."""

    storage: dict[Value, Storage]
    builder: Any = field(default_factory=relax.BlockBuilder)
    kernels: dict[Source, Any] = field(default_factory=dict)
    values: dict[Any, Value] = field(default_factory=dict)
    calls: dict[Value, _Call] = field(default_factory=dict)

    def write(self, name: str, parameters: list[Value], calls: list[_Call], results: list[Value]) -> None:
        with tensors.size_variables():
            variables = {v: relax.Var(_identifier(v.name), _tensor_type(self.storage[v])) for v in parameters}
            with self.builder.function(name, list(variables.values())):
                with self.builder.dataflow():
                    for call in calls:
                        result = call.group.result
                        expression = self._expression(call, [variables[v] for v in call.arguments])
                        variables[result] = self.builder.emit(expression, _identifier(result.name))
                        self.calls[result] = call
                    returned = [variables[value] for value in results]
                    lone = name == "main" and len(returned) == 1
                    output = self.builder.emit_output(returned[0] if lone else relax.Tuple(returned))
                self.builder.emit_func_output(output)
        self.values.update({variable: value for value, variable in variables.items()})

    def _expression(self, call: _Call, arguments: list[Any]) -> Any:
        result = _tensor_type(call.definition.output)
        if call.source is None:
            return relax.op.reshape(arguments[0], result.shape)
        if call.source not in self.kernels:
            name = "_".join(dict.fromkeys(stage.op.kind for stage in call.definition.stages))[:48]
            self.kernels[call.source] = self.builder.add_func(call.source.function, _identifier(name))
        sizes = [tensors.size(dims.Dim.of(symbol)) for symbol in call.source.symbols]
        return relax.call_tir(self.kernels[call.source], [*arguments, *sizes], result)

    def read(self, function: Any, slots: Mapping[Value, Slot]) -> tuple[list[Step], list[tuple[Slot, Slot]]]:
        """A function's kernel calls in order, and the pairs of tensors that are the same bytes."""
        steps, aliases = [], []
        for binding in (binding for block in function.body.blocks for binding in block.bindings):
            if binding.var not in self.values:  # the results
                continue
            value = self.values[binding.var]
            call, operands = self.calls[value], binding.value.args
            is_kernel = binding.value.op.name == "relax.call_tir"
            passed = list(operands[1].fields) if is_kernel else operands[:1]
            inputs = tuple(slots[self.values[argument]] for argument in passed[: len(call.arguments)])
            if call.source is None or call.idle:
                aliases += [(slot, slots[value]) for slot in inputs]
            else:
                steps.append(_step(call, call.source, inputs, slots, binding))
        return steps, aliases


def _step(
    call: _Call, source: Source, inputs: tuple[Slot, ...], slots: Mapping[Value, Slot], binding: Any
) -> Step:
    group, output = call.group, slots[call.group.result]
    records = [value.record for value in group.members if value.record and value.original is None]
    kinds = [r.op.kind for r in records if r.op and r.role is Role.IMAGE]
    return Step(
        source=source,
        inputs=inputs,
        output=output,
        definition=call.definition,
        nodes=tuple(record.handle for record in records),
        filters=tuple(kinds or [stage.op.kind for stage in call.definition.stages]),
        overwritable=tuple(slots[v] for v in group.overwritable() if slots[v].storage == output.storage),
        binding=binding,
    )


def with_weights(program: Program, weights: Sequence[np.ndarray]) -> Any:
    """The module with `weights` bound as constants, so that `main` takes just the inputs."""
    module = program.module.clone()
    main = module["main"]
    stored = (array.view(np.uint8) if array.dtype == bool else array for array in weights)
    constants = [relax.const(tvm.runtime.tensor(np.array(array))) for array in stored]
    module["main"] = main.bind_params(
        dict(zip(list(main.params)[len(program.inputs) :], constants, strict=True))
    )
    return module
