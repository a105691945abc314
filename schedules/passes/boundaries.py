"""Copies at the graph's boundary, where the user's arrays cannot serve the kernels as they are."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilery.dsl.filters.norms.batch import BatchNorm
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.tensor import Id, Tensor

GATHER_CHANNELS = 8
"""The fewest channels for which a copy to NHWC pays. With fewer, kernels read NCHW images directly."""


def copy_to_channels_last(graph: Graph, planar: Sequence[Callable[[Graph, Tensor], bool]] = ()) -> Graph:
    """Copy each graph input or output that a spatial op reads. Those are NCHW, and a copy may be NHWC.

    A layer from an input to an output needs none, if the target claims it as `planar`.
    """

    def stays_planar(layer: Tensor) -> bool:
        is_at_boundary = layer.sources[0] in graph.inputs.values() and _ends_in_an_output(graph, layer)
        return is_at_boundary and any(claim(graph, layer) for claim in planar)

    read = {t.sources[0] for t in graph if t.op and t.op.spatial and not stays_planar(t)}
    wanted = {id for id in read if _is_worth_transposing(graph[id])}
    maker, inputs, copies, tensors = Maker(graph), set(graph.inputs.values()), dict[Id, Id](), []
    for tensor in graph:
        tensor = tensor.reading(copies)
        tensors.append(tensor)
        if tensor.id in wanted and tensor.id in inputs:
            tensors.append(maker.copy(f"{tensor.name}.channels_last", tensor))
            copies[tensor.id] = tensors[-1].id
    return _with_outputs_copied(graph.having(tensors), wanted - inputs)


def _ends_in_an_output(graph: Graph, layer: Tensor) -> bool:
    """Whether the layer is read only by ops of its epilogue, and those end in one graph output."""
    reached, waiting, ends = {layer.id}, [layer], list[Id]()
    while waiting:
        tensor = waiting.pop()
        readers = graph.readers[tensor.id]
        ends += [tensor.id] * (tensor.id in graph.visible or tensor.materialized or not readers)
        for reader in readers:
            if not (reader.is_pointwise or isinstance(reader.op, BatchNorm)) or reader.shape != layer.shape:
                return False
            waiting += [reader] * (reader.id not in reached)
            reached.add(reader.id)
    return len(ends) == 1 and ends[0] in graph.visible


def _is_worth_transposing(tensor: Tensor) -> bool:
    shape = tensor.shape
    return len(shape) > 2 and not dims.below(shape[1], GATHER_CHANNELS) and dims.volume(shape[2:]) != 1


def copy_outputs(graph: Graph) -> Graph:
    """Copy each output or update that no kernel would write in every run, or that is also another's array."""
    facts, updated = graph.facts, set(graph.updates.values())
    unfit = {id for id in graph.outputs.values() if not graph[id].op or facts[id].static or id in updated}
    graph = _with_outputs_copied(graph, unfit)
    if not graph.updates:
        return graph
    maker, tensors, updates, taken = Maker(graph), dict(graph.tensors), dict[Id, Id](), set[Id]()
    for variable, id in graph.updates.items():
        new = graph[id]
        if new.op is None or facts[id].static or id in taken:
            new = maker.copy(f"{graph[variable].name}.next", new)
        tensors[new.id] = replace(new, materialized=True, phase=TrainingPhase.UPDATE, encoding=new.dtype)
        updates[variable] = new.id
        taken.add(new.id)
    return replace(graph, tensors=tensors, updates=updates)


def _with_outputs_copied(graph: Graph, ids: set[Id]) -> Graph:
    """Each output among `ids` becomes a copy, which takes over its node's allocator."""
    if not (ids := ids & {*graph.outputs.values()}):
        return graph
    maker, copies, tensors = Maker(graph), dict[Id, Id](), []
    for tensor in graph:
        if tensor.id not in ids:
            tensors.append(tensor)
            continue
        record = tensor.record
        assert record is not None
        copy = maker.copy(tensor.name, tensor, record.encoding)
        if tensor.op:
            tensor = replace(tensor, record=replace(record, allocator="temporary"))
            copy = replace(copy, record=record)
        tensors += [tensor, copy]
        copies[tensor.id] = copy.id
    return replace(graph.having(tensors), outputs={h: copies.get(id, id) for h, id in graph.outputs.items()})
