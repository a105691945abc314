"""Rematerialization: the backward pass redoes cheap forward ops as it reads, and so need not keep them."""

from dataclasses import replace

from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.norms.coefficients import Normalize
from tilery.dsl.filters.padding import Pad
from tilery.dsl.nodes import TrainingPhase
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.tensor import Id, Tensor

MAX_REDONE = 4
"""The most consecutive activations that the backward pass computes again."""


def recompute(graph: Graph) -> Graph:
    """Give each reader in the backward pass its own copy of the cheap ops before it, to fuse with."""
    if not any(tensor.phase is TrainingPhase.BACKWARD for tensor in graph):
        return graph
    maker, tensors = Maker(graph), list[Tensor]()

    def redone(id: Id) -> Id:
        tensor, facts = graph[id], graph.facts[id]
        if facts.phase is not TrainingPhase.FORWARD or facts.static or not _is_cheaper_to_redo(graph, tensor):
            return id
        sources = (redone(tensor.sources[0]), *tensor.sources[1:])
        again = replace(
            tensor, id=maker.new_id(), sources=sources, origin=tensor.handle, phase=TrainingPhase.BACKWARD
        )
        tensors.append(again)
        return again.id

    for tensor in graph:
        if tensor.phase is TrainingPhase.BACKWARD:
            tensor = replace(tensor, sources=tuple(map(redone, tensor.sources)))
        tensors.append(tensor)
    return graph.having(tensors)


def _is_cheaper_to_redo(graph: Graph, tensor: Tensor, depth: int = 0) -> bool:
    """True for padding, upsampling, a norm, whose input is kept anyway, and activations after those."""
    if tensor.op is None or not tensor.op.cheap or tensor.materialized or depth > MAX_REDONE:
        return False
    if isinstance(tensor.op, Pad | Upsample | Normalize):
        return True
    return len(tensor.sources) == 1 and _is_cheaper_to_redo(graph, graph[tensor.sources[0]], depth + 1)
