"""From a snapshot to a typed graph, with one tensor for each node that is needed."""

from collections.abc import Mapping
from dataclasses import replace

from tilery.dsl.filters.control import Enter, Repeat
from tilery.dsl.filters.counting import Check
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.snapshot import Role, Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.tensor_type import TensorType


def typed_graph(snapshot: Snapshot, input_shapes: Mapping[str, Shape]) -> Graph:
    shapes, sizes = snapshot.infer(input_shapes), snapshot.bind(input_shapes)
    records = snapshot.needed(input_shapes)
    ids = {record.handle: number for number, record in enumerate(records)}
    allocated = [record.handle for record in records if record.op and callable(record.allocator)]
    outputs = {handle: ids[handle] for handle in (*snapshot.outputs, *allocated)}
    tensors = {}
    for id, record in enumerate(records):
        handle, shape = record.handle, shapes[record.handle]
        op = record.op and record.op.with_sizes(sizes.get)
        tensors[id] = Tensor(
            id,
            handle,
            TensorType.of_format(shape, record.encoding)
            if record.rounds
            else TensorType(shape, record.dtype),
            op,
            tuple(ids[source] for source in record.sources),
            record,
            materialized=op is None or handle in outputs or record.allocator != "temporary",
            # An op that mentions an input's size changes with it, whatever it reads.
            varies=record.role is Role.INPUT
            or handle in snapshot.variables
            or op != record.op
            or isinstance(op, Enter),
            phase=record.phase if op else TrainingPhase.FORWARD,
            plain_sums=record.plain_sums,
        )
    inputs = {record.handle: ids[record.handle] for record in records if record.role is Role.INPUT}
    updates = {ids[old]: ids[new] for old, new in snapshot.updates.items()}
    return _with_checks(Graph(tensors, inputs, outputs, updates, precision=snapshot.precision))


def _with_checks(graph: Graph) -> Graph:
    """Insert a `Check` before each op whose shape rule assumed something of a size that depends on data.

    The check runs in each run, as it copies one of the op's inputs.
    """
    if not graph.counts:
        return graph
    maker, tensors, loops = Maker(graph), [], _loops_around(graph)
    for tensor in graph:
        sources = graph.sources(tensor)
        with dims.assumptions() as pairs:
            _ = tensor.op and tensor.op.shape(*(source.shape for source in sources))
        doubts = {a - b for a, b in pairs if dims.counted_in((a, b)) and dims.extremes(a - b) != (0, 0)}
        if tensor.op and doubts:
            # A copy of what no turn changes would go ahead of the loop, and be checked even with no turn.
            checked = min(
                sources, key=lambda t: (-len(loops[t.id]), not dims.counted_in(t.shape), len(t.shape))
            )
            refusal = f"{tensor.op.kind} {tensor.name!r} does not fit the sizes that this run has counted"
            check = maker.apply(
                f"{tensor.name}.check", Check(tuple(sorted(doubts, key=str)), refusal), checked
            )
            tensors.append(replace(check, origin=checked.handle, phase=tensor.phase))
            tensor = tensor.reading({checked.id: check.id})
        tensors.append(tensor)
    return graph.having(tensors)


def _loops_around(graph: Graph) -> dict[Id, set[Id]]:
    """For each tensor, the `Enter` of each loop with whose turns it changes."""
    loops: dict[Id, set[Id]] = {}
    for tensor in graph:
        counts = (graph.counts[symbol] for symbol in dims.counted_in(tensor.shape))
        loops[tensor.id] = {loop for id in (*tensor.sources, *counts) for loop in loops[id]}
        if isinstance(tensor.op, Enter):
            loops[tensor.id].add(tensor.id)
        elif isinstance(tensor.op, Repeat):
            loops[tensor.id].discard(tensor.sources[1])
    return loops


def remove_dead(graph: Graph) -> Graph:
    """Drop what no output or update depends on, such as a tensor that was wanted only for its shape."""
    wanted = set(graph.visible)
    for tensor in reversed(list(graph)):
        if tensor.id in wanted:
            wanted.update(tensor.sources)
    return graph if len(wanted) == len(graph.tensors) else graph.having(t for t in graph if t.id in wanted)
