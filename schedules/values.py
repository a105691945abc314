"""The working form of a graph: sized values, with the norms split into parts that fuse."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilery.dsl import dims
from tilery.dsl.dims import Shape
from tilery.dsl.filters.layout import Identity
from tilery.dsl.filters.normalization import (
    BatchNorm,
    InstanceNorm,
    InstanceStatistics,
    Normalize,
    RunningStatistics,
)
from tilery.dsl.operation import Op
from tilery.dsl.snapshot import Record, Role, Snapshot

GATHER_CHANNELS = 8
"""Below this many channels, kernels read NCHW images directly. From it on, a copy to NHWC pays."""


@dataclass(eq=False)
class Value:
    name: str
    shape: Shape
    dtype: str
    encoding: str
    op: Op | None = None
    sources: tuple["Value", ...] = ()
    record: Record | None = None
    """The node that it is, if it is one."""
    original: "Value | None" = None
    """What it is a copy of."""
    static: bool = False
    """It depends on parameters and constants alone, and so is computed before any run."""
    stored: bool = False
    """It is never fused away."""
    visible: bool = False
    """The user sees its bytes, so it has the graph's layout."""
    readers: list["Value"] = field(default_factory=list, repr=False)

    @property
    def handle(self) -> str:
        """What the user knows it by."""
        return self.original.handle if self.original else self.name

    @property
    def pinned(self) -> bool:
        """Whether its bytes must stay its own."""
        persistent = self.record is not None and self.record.allocator != "temporary"
        return self.visible or self.static or persistent


@dataclass
class ValueGraph:
    values: list[Value]
    """Each after its sources."""
    inputs: dict[str, Value]
    outputs: dict[str, Value]


def derive(name: str, op: Op, *sources: Value) -> Value:
    """A value that is no node of the user's."""
    shape, dtype = op.shape(*(s.shape for s in sources)), op.dtype(*(s.dtype for s in sources))
    return Value(name, shape, dtype, dtype, op, sources, static=all(s.static for s in sources))


def copy_of(source: Value, name: str) -> Value:
    """A stored copy, made in every run."""
    return Value(
        name, source.shape, source.dtype, source.encoding, Identity(), (source,), None, source, stored=True
    )


def link_readers(values: list[Value]) -> None:
    for value in values:
        value.readers = []
        for source in dict.fromkeys(value.sources):
            source.readers.append(value)


def build_values(snapshot: Snapshot, input_shapes: Mapping[str, Shape], fuse: bool) -> ValueGraph:
    shapes, sizes = snapshot.infer(input_shapes), snapshot.bind(input_shapes)
    records = snapshot.needed()
    read_by_spatial = {r.sources[0] for r in records if r.op and r.op.spatial}
    graph = ValueGraph([], {}, {})
    readable: dict[str, Value] = {}
    tables: dict[tuple[Value, ...], Value] = {}

    def add(value: Value) -> Value:
        graph.values.append(value)
        return value

    for record in records:
        handle, shape = record.handle, shapes[record.handle]
        value = Value(handle, shape, record.dtype, record.encoding, record=record)
        value.sources = tuple(readable[source] for source in record.sources)
        value.op = record.op.with_sizes(sizes.get) if record.op else None
        value.static = (
            record.role is not Role.INPUT
            and all(source.static for source in value.sources)
            and dims.fixed(shape) is not None
            and value.op == record.op  # an op that mentions an input's size changes with it
        )
        if value.static and not record.rounds:
            value.encoding = value.dtype  # the graph's format is for images, and not for weights
        if isinstance(value.op, BatchNorm):
            table = derive(f"{handle}.coefficients", RunningStatistics(len(shape)), *value.sources[1:])
            table.stored = True
            value.op, value.sources = Normalize(), (value.sources[0], add(table))
        elif fuse and isinstance(value.op, InstanceNorm | InstanceStatistics):
            if value.sources not in tables:
                tables[value.sources] = add(
                    derive(f"{record.name}.statistics", InstanceStatistics(), *value.sources)
                )
            table = tables[value.sources]
            is_norm = isinstance(value.op, InstanceNorm)
            value.op, value.sources = (
                (Normalize(), (value.sources[0], table)) if is_norm else (Identity(), (table,))
            )
        readable[handle] = add(value)
        wants_nhwc = fuse and handle in read_by_spatial and _worth_transposing(shape)
        visible = handle in snapshot.outputs or (callable(record.allocator) and value.op is not None)
        value.stored = visible or value.op is None or record.allocator != "temporary"
        if record.role is Role.INPUT:
            graph.inputs[handle], value.visible = value, True
            if wants_nhwc:
                readable[handle] = add(copy_of(value, f"{handle}.channels_last"))
        if visible:
            if value.op is None or value.static or wants_nhwc:
                if record.role is not Role.INPUT:
                    value.record = dataclasses.replace(record, allocator="temporary")
                value = add(copy_of(value, handle))
                value.encoding = record.encoding
                value.record = None if record.role is Role.INPUT else record
            graph.outputs[handle], value.visible = value, True
    graph.outputs = {handle: graph.outputs[handle] for handle in (*snapshot.outputs, *graph.outputs)}
    link_readers(graph.values)
    return graph


def _worth_transposing(shape: Shape) -> bool:
    return len(shape) == 4 and not dims.below(shape[1], GATHER_CHANNELS) and dims.volume(shape[2:]) != 1
