"""An immutable copy of a graph, so that later edits to its nodes do not reach a session."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tilery.dsl.data_sources import DataSource
from tilery.dsl.errors import UnknownNameError, UnsupportedError, about
from tilery.dsl.filters.backward import Backward
from tilery.dsl.filters.control import Choose
from tilery.dsl.filters.counting import Measure
from tilery.dsl.filters.losses import ClassLoss, Loss
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.graph import Graph
from tilery.dsl.module_state import ModuleState
from tilery.dsl.nodes import (
    Allocator,
    ConstantNode,
    Filter,
    ImageNode,
    InputNode,
    LabelsNode,
    Node,
    ParameterNode,
    TrainingPhase,
    is_listed,
)
from tilery.dsl.operation import Op
from tilery.dsl.symbolic.dims import TOO_INVOLVED, Counted, Dim, Shape, Size, Symbol, counted_in


class Role(enum.Enum):
    INPUT = enum.auto()
    PARAMETER = enum.auto()
    SETTING = enum.auto()
    """Reloads like a parameter, but is not listed among them."""
    CONSTANT = enum.auto()
    IMAGE = enum.auto()
    STATE = enum.auto()


@dataclass(frozen=True)
class Labels:
    """An input that has another node's shape, and so takes no part in resizing."""

    like: str
    takes_classes: bool = False
    """Whether integers with no channel axis are class numbers."""
    takes_probabilities: bool = True
    ignore_index: int | None = None
    """A number that every loss ignores, and that may therefore lie outside the classes."""
    marks_classes: bool = False
    """Whether a loss must tell classes from probabilities: the zeros of a class's row are then -0."""


@dataclass(frozen=True)
class Record:
    """One node as it was at compile time."""

    handle: str
    role: Role
    dtype: str
    encoding: str
    """How it is stored: a format if it is floating-point, else its dtype."""
    rounds: bool = False
    """Whether the format was set on the node itself, and so applies even if it is fused away."""
    allocator: Allocator = "temporary"
    op: Op | None = None
    sources: tuple[str, ...] = ()
    counts: tuple[str, ...] = ()
    """The nodes that find those of its op's sizes which depend on data."""
    filter: Filter | None = None
    name: str = ""
    """The filter's name."""
    phase: TrainingPhase = TrainingPhase.FORWARD
    synchronize: bool = False
    plain_sums: str = ""
    """Why each output of a convolution must be a plain sum of its own inputs, if it must."""
    number: float | None = None
    """The value of a one-element float32 constant or parameter, where rewrites may assume it."""
    paired_axes: tuple[int, ...] = ()
    """For an int8 constant, those of its first two axes along which every pair of codes has a small sum."""


@dataclass(frozen=True)
class Snapshot:
    records: Mapping[str, Record]
    """By handle, in topological order."""
    inputs: Mapping[str, tuple[Symbol, ...]]
    outputs: tuple[str, ...]
    """Results first, and then exports."""
    exports: tuple[str, ...]
    array_shapes: Mapping[str, Shape]
    """The shape of each parameter and constant."""
    labels: Mapping[str, Labels] = field(default_factory=dict)
    """Their records have the role INPUT, and come after the node that they are shaped like."""
    updates: Mapping[str, str] = field(default_factory=dict)
    """For each parameter that a run changes, the node whose value it takes."""
    variables: frozenset[str] = frozenset()
    """The parameters that some run changes. A peek keeps these, and drops `updates`."""
    format: str = "float32"
    """The graph's default."""
    precision: str = "float32"
    module_states: tuple[ModuleState, ...] = ()

    def peeking_at(self, handle: str) -> "Snapshot":
        """The same graph with `handle` as its only output, and every node temporary."""
        if not isinstance(handle, str) or handle not in self.records:
            raise UnknownNameError.among("node", handle, self.records)
        records = {
            h: dataclasses.replace(r, allocator="temporary", rounds=r.rounds or h in self.outputs)
            for h, r in self.records.items()
        }
        return dataclasses.replace(self, records=records, outputs=(handle,), exports=(), updates={})

    def having(self, changed: Iterable[Record]) -> "Snapshot":
        """With these records in place of those with their handles."""
        return dataclasses.replace(self, records={**self.records, **{r.handle: r for r in changed}})

    def without_user_objects(self) -> "Snapshot":
        """For lowering it elsewhere: filters may not pickle, and allocator functions must not be called."""
        return dataclasses.replace(self, module_states=()).having(
            dataclasses.replace(r, filter=None, allocator=np.empty if callable(r.allocator) else r.allocator)
            for r in self.records.values()
        )

    def needed(self, input_shapes: Mapping[str, Shape] | None = None) -> list[Record]:
        """The inputs, and the records that an output depends on. `input_shapes` may decide some branches."""
        wanted, found = {*self.inputs, *self.outputs, *self.updates, *self.updates.values()}, []
        sizes = {} if input_shapes is None else self._input_sizes(input_shapes)
        for record in reversed(list(self.records.values())):
            if record.handle not in wanted:
                continue
            if isinstance(record.op, Choose) and (taken := record.op.with_sizes(sizes.get).decision):
                record = dataclasses.replace(
                    record, op=Identity(), sources=(record.sources[taken],), counts=()
                )
            found.append(record)
            wanted.update(record.sources, record.counts)
            wanted.update([self.labels[record.handle].like] if record.handle in self.labels else [])
        return found[::-1]

    def _input_sizes(self, shapes: Mapping[str, Shape]) -> dict[Symbol, Size]:
        return {s: n for h, axes in self.inputs.items() for s, n in zip(axes, shapes[h], strict=True)}

    def bind(self, shapes: Mapping[str, Shape]) -> dict[Symbol, Size]:
        """The size that the input `shapes` give each symbol. One that depends on data gets its bound."""
        has_counts = any(record.counts for record in self.records.values())
        return self._inferred(shapes)[1] if has_counts else self._input_sizes(shapes)

    def infer(self, input_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shape of each needed node, or a `ShapeError` that names the first that does not fit."""
        return self._inferred(input_shapes)[0]

    def _inferred(self, input_shapes: Mapping[str, Shape]) -> tuple[dict[str, Shape], dict[Symbol, Size]]:
        sizes, shapes = self._input_sizes(input_shapes), {**self.array_shapes, **input_shapes}

        def size_of(symbol: Symbol) -> Size:
            if symbol not in sizes:
                raise UnsupportedError(f"uses a size that no input gives, or {TOO_INVOLVED}")
            return sizes[symbol]

        for record in self.needed(input_shapes):
            if record.handle in self.labels:
                shapes[record.handle] = shapes[self.labels[record.handle].like]
            elif record.op is not None:
                with about(f"{record.op.kind} {record.handle!r}"):
                    given = [shapes[source] for source in record.sources]
                    if isinstance(record.op, Measure):
                        sizes[record.op.symbol] = record.op.bounded(size_of, *given)
                    shapes[record.handle] = record.op.with_sizes(size_of).shape(*given)
        return shapes, sizes


def take_snapshot(graph: Graph) -> tuple[Snapshot, dict[str, np.ndarray], dict[str, DataSource]]:
    """The graph's structure, its arrays by handle, and a reader for each filter with parameters."""
    nodes = graph.by_handle()
    arrays = {h: node.value for h, node in nodes.items() if isinstance(node, ParameterNode | ConstantNode)}
    filters = [node.filter for node in nodes.values() if isinstance(node, ImageNode) and node.filter]
    sources = {f.name: DataSource.of(f) for f in filters if f.parameters}
    for source in sources.values():
        arrays.update(source.read(include_settings=False))
    results = [node.handle for node in graph.results]
    exports = [handle for handle, node in nodes.items() if node.export and handle not in results]
    records = {
        handle: dataclasses.replace(_record(node, graph), synchronize=node.synchronize)
        for handle, node in nodes.items()
    }
    _add_gradients_to_states(records)
    _name_counts(records)
    updates = {old.handle: new.handle for old, new in graph.training.updates.items()}
    classes = {node.handle for node in graph.nodes() if isinstance(node, LabelsNode) and node.takes_classes}
    snapshot = Snapshot(
        records=records,
        inputs={node.handle: node.axes for node in graph.inputs},
        outputs=(*results, *exports),
        exports=tuple(exports),
        array_shapes={handle: array.shape for handle, array in arrays.items()},
        labels={node.handle: _labels(node, records, node.handle in classes) for node in graph.labels},
        updates=updates,
        variables=frozenset(updates),
        format=graph.format,
        module_states=tuple(graph.module_states()),
    )
    return snapshot, arrays, sources


def _labels(node: LabelsNode, records: Mapping[str, Record], takes_classes: bool) -> Labels:
    """What a run may give under its handle, which must suit every loss that reads it."""
    losses = [r.op for r in records.values() if isinstance(r.op, Loss) and r.sources[1] == node.handle]
    ignored = {loss.ignore_index if isinstance(loss, ClassLoss) else None for loss in losses}
    forms = {loss.labels for loss in losses if isinstance(loss, ClassLoss)}
    return Labels(
        node.like.handle,
        takes_classes,
        takes_probabilities="classes" not in forms,
        ignore_index=ignored.pop() if len(ignored) == 1 else None,
        marks_classes="either" in forms,
    )


def _name_counts(records: dict[str, Record]) -> None:
    """Each counted size is named after its node, and no longer keeps that node alive."""
    names: dict[Symbol, Size] = {}
    for handle, record in records.items():
        if isinstance(record.op, Measure):
            names[record.op.symbol] = Dim.of(Counted(handle))
        if names and record.op and counted_in(record.op.open_sizes()):
            op = record.op.with_sizes(names.get)
            read = (symbol.name for symbol in counted_in(op.open_sizes()))
            records[handle] = dataclasses.replace(record, op=op, counts=tuple(read))


def _add_gradients_to_states(records: dict[str, Record]) -> None:
    """A state that also reports gradients moves to the end, after the backward pass."""
    incoming = {r.sources[1]: r.sources[0] for r in records.values() if isinstance(r.op, Backward)}
    for record in list(records.values()):
        if record.role is Role.STATE and record.filter and record.filter.result.handle in incoming:
            op = record.filter.op.state_after_gradient()
            gradient = incoming[record.filter.result.handle]
            if op is not None:
                del records[record.handle]
                records[record.handle] = dataclasses.replace(
                    record, op=op, sources=(gradient, *record.sources), phase=TrainingPhase.BACKWARD
                )


def _record(node: Node, graph: Graph) -> Record:
    maker = graph.training.variants.get(node, node.filter)
    sources = tuple(source.handle for source in maker.sources) if maker else ()
    if not isinstance(node, ImageNode):
        op = maker.op.state() if maker else None
        assert maker is not None and op is not None
        dtype = op.dtype(*(source.dtype for source in maker.sources))
        return Record(
            node.handle, Role.STATE, dtype, dtype, op=op, sources=sources, filter=maker, name=maker.name
        )
    if is_listed(node):
        return Record(node.handle, Role.PARAMETER, node.dtype, node.dtype)
    if isinstance(node, ParameterNode):
        return Record(node.handle, Role.SETTING, node.dtype, node.dtype)
    if isinstance(node, ConstantNode):
        return Record(node.handle, Role.CONSTANT, node.dtype, node.dtype)
    phase = maker.phase if maker else TrainingPhase.FORWARD
    # Gradients, labels and optimizer state have neither the range nor the precision of an image.
    is_image = phase is TrainingPhase.FORWARD and not isinstance(node, LabelsNode)
    default_format = graph.format if is_image else "float32"
    return Record(
        node.handle,
        Role.INPUT if isinstance(node, InputNode | LabelsNode) else Role.IMAGE,
        node.dtype,
        encoding=(node.format or default_format) if node.dtype == "float32" else node.dtype,
        rounds=node.format is not None,
        allocator=node.allocator,
        op=maker.op if maker else None,
        sources=sources,
        filter=node.filter,
        name=node.filter.name if node.filter else "",
        phase=phase,
    )
