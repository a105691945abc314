"""From a snapshot to sized values, with composite ops split into parts that fuse."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from tilery.dsl.errors import compiling
from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.norms.coefficients import Normalize
from tilery.dsl.filters.norms.instance import InstanceNorm, InstanceStatistics
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.operation import Op, StateOp
from tilery.dsl.snapshot import Record, Role, Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import interruptible
from tilery.schedules.passes.group_norms import with_group_norms
from tilery.schedules.passes.layer_norms import replace_layer_norms
from tilery.schedules.passes.values import Value, copy_of, derive, link_readers

MAX_REDONE = 4
"""Activations in a row that the backward pass computes again."""
GATHER_CHANNELS = 8
"""Below this many channels, kernels read NCHW images directly. From it on, a copy to NHWC pays."""


@dataclass
class ValueGraph:
    values: list[Value]
    """Each after its sources."""
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    updates: dict[Value, Value]
    """Each variable, and what it becomes."""


def build_values(snapshot: Snapshot, input_shapes: Mapping[str, Shape], fuse: bool) -> ValueGraph:
    shapes, sizes = snapshot.infer(input_shapes), snapshot.bind(input_shapes)
    records = snapshot.needed()
    read_by_spatial = {r.sources[0] for r in records if r.op and r.op.spatial}
    maker, graph = _Maker(fuse), ValueGraph([], {}, {}, {})
    readable: dict[str, Value] = {}
    for record in records:
        handle, shape = record.handle, shapes[record.handle]
        if record.op is None:
            value = maker.add(Value(handle, shape, record.dtype, record.dtype))
            value.static = record.role is not Role.INPUT and handle not in snapshot.variables
            value.visible, value.is_weight = not value.static, record.role is not Role.INPUT
        else:
            op = record.op.with_sizes(sizes.get)
            # An op that mentions an input's size changes with it, whatever it reads.
            with compiling(f"{op.kind} {handle!r}"), interruptible():
                value = maker.node(record, op, tuple(readable[h] for h in record.sources), op == record.op)
        value.name, value.shape, value.record = handle, shape, record
        # The graph's format is for images, and not for weights or gradients.
        is_image = not value.static and record.phase is TrainingPhase.FORWARD and not value.is_weight
        value.encoding = record.encoding if is_image or record.rounds else record.dtype
        visible = handle in snapshot.outputs or (callable(record.allocator) and value.op is not None)
        value.stored = visible or value.op is None or record.allocator != "temporary"
        readable[handle] = value
        wants_nhwc = fuse and handle in read_by_spatial and _worth_transposing(shape)
        if record.role is Role.INPUT:
            graph.inputs[handle] = value
            if wants_nhwc:
                readable[handle] = maker.add(copy_of(value, f"{handle}.channels_last"))
        if visible:
            if value.op is None or value.static or wants_nhwc or handle in snapshot.updates.values():
                if value.op is not None:
                    value.record = dataclasses.replace(record, allocator="temporary")
                value = maker.add(copy_of(value, handle))
                value.encoding = record.encoding
                value.record = None if record.op is None else record
            graph.outputs[handle], value.visible = value, True
    for variable, handle in snapshot.updates.items():
        new = readable[handle]
        if new.op is None or new.static or new in graph.updates.values():
            new = maker.add(copy_of(new, f"{variable}.next"))
        new.stored = new.visible = True
        new.phase, new.encoding = TrainingPhase.UPDATE, new.dtype
        graph.updates[readable[variable]] = new
    graph.outputs = {handle: graph.outputs[handle] for handle in (*snapshot.outputs, *graph.outputs)}
    if fuse:
        replace_layer_norms(maker.values)
        maker.values = with_group_norms(_needed(maker.values, graph))
    graph.values = _needed(maker.values, graph)
    link_readers(graph.values)
    return graph


class _Maker:
    """Makes values, with ops that have parts replaced by them."""

    def __init__(self, fuse: bool) -> None:
        self.values: list[Value] = []
        self._fuse = fuse
        self._parts: dict[tuple[Op, tuple[Value, ...]], Value] = {}

    def add(self, value: Value) -> Value:
        self.values.append(value)
        return value

    def node(self, record: Record, op: Op, sources: tuple[Value, ...], may_be_static: bool) -> Value:
        """A value of its own for a node. Its other parts may be shared with other nodes."""
        made: list[tuple[Op, tuple[Value, ...]]] = []

        def emit(op: Op, *sources: Value) -> Value:
            if (op, sources) in self._parts:
                return self._parts[op, sources]
            if self._fuse and isinstance(op, InstanceNorm):
                return emit(Normalize(), sources[0], emit(InstanceStatistics(), *sources))
            if isinstance(whole := op.parts(emit, *sources), Value):
                return whole
            made.append((op, sources))
            part = self._parts[op, sources] = self._value(record, op, sources, may_be_static)
            return part

        value = emit(op, *sources)
        is_shared_state = self._fuse and value.is_state
        if made and self._parts[made[-1]] is value and not is_shared_state:
            return self._parts.pop(made[-1])
        return self._value(record, Identity(), (value,), may_be_static)

    def _value(self, record: Record, op: Op, sources: tuple[Value, ...], may_be_static: bool) -> Value:
        # A state is taken in the forward pass, so that what it is taken from need not be kept.
        is_state = isinstance(op, StateOp) and all(
            source.phase is TrainingPhase.FORWARD for source in sources
        )
        phase = TrainingPhase.FORWARD if is_state else record.phase
        if self._fuse and phase is TrainingPhase.BACKWARD:
            sources = tuple(map(self._recomputed, sources))
        suffix = "statistics" if isinstance(op, InstanceStatistics) else op.kind
        value = derive(f"{record.name}.{suffix}", op, *sources)
        value.static &= may_be_static and dims.fixed(value.shape) is not None
        value.phase, value.plain_sums = phase, record.plain_sums
        return self.add(value)

    def _recomputed(self, value: Value) -> Value:
        """A backward reader's own copy of cheap forward steps, which it fuses instead of keeping them."""
        if value.phase is not TrainingPhase.FORWARD or value.static or not _is_cheaper_to_redo(value):
            return value
        sources = (self._recomputed(value.sources[0]), *value.sources[1:])
        return self.add(
            dataclasses.replace(value, sources=sources, original=value, phase=TrainingPhase.BACKWARD)
        )


def _is_cheaper_to_redo(value: Value, depth: int = 0) -> bool:
    """True for padding, upsampling, a norm, whose input is kept anyway, and activations after those."""
    if value.op is None or not value.op.cheap or value.stored or depth > MAX_REDONE:
        return False
    if isinstance(value.op, Pad | Upsample | Normalize):
        return True
    return len(value.sources) == 1 and _is_cheaper_to_redo(value.sources[0], depth + 1)


def _needed(values: list[Value], graph: ValueGraph) -> list[Value]:
    """Without those that were wanted only for their shape."""
    wanted = {*graph.inputs.values(), *graph.outputs.values(), *graph.updates, *graph.updates.values()}
    for value in reversed(values):
        if value in wanted:
            wanted.update(value.sources)
    return [value for value in values if value in wanted]


def _worth_transposing(shape: Shape) -> bool:
    return len(shape) == 4 and not dims.below(shape[1], GATHER_CHANNELS) and dims.volume(shape[2:]) != 1
