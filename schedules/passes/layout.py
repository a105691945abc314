"""Choosing the storage of each tensor that reaches memory."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.norms.layer import LayerNorm, Standardize
from tilery.dsl.filters.sampling import WeightedRows
from tilery.dsl.nodes import TrainingPhase
from tilery.schedules.definition import is_scheduled
from tilery.schedules.passes.graph import Graph, Region
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.permutations import Order, follow_order, is_permutation
from tilery.schedules.storage import Storage, channels_last


def choose_layouts(graph: Graph) -> Graph:
    """Give each tensor the order of axes in which it is cheapest to write, unless a reader needs another.

    Spatial ops write and read channels-last, and products write rows. Other ops keep the order of their
    inputs, so that a transposition only renames the axes.
    """
    facts = graph.facts
    storage = {t.id: Storage.dense(t.shape, t.dtype, facts[t.id].encoding) for t in graph if t.op is None}
    images = {id for region in graph.regions for id in _images_read_by(graph, region)}
    for region in graph.regions:
        orders = {id: storage[id].order for id in graph.inputs_of(region) if id in storage}
        leading = set[Id]()  # what follows from a heavy op, and is written as that produces it
        for tensor in map(graph.__getitem__, region.members):
            orders[tensor.id] = _natural_order(graph, tensor, orders, leading)
            if tensor.is_heavy or leading.intersection(tensor.sources):
                leading.add(tensor.id)
        for tensor in map(graph.__getitem__, region.results):
            own, rank = facts[tensor.id], len(tensor.shape)
            if tensor.id in graph.visible or own.static or own.is_weight or _updates_a_weight(graph, tensor):
                order = tuple(range(rank))
            elif any(
                is_scheduled(t.op)
                for t in (*graph.readers[tensor.id], graph.anchor(region.members) or tensor)
            ):
                order = tuple(range(rank))  # which is what the user's loops were written for
            elif tensor.id in images:
                order = channels_last(rank)
            elif not leading and _is_read_in_rows(graph, tensor):
                order = (*(axis for axis in orders[tensor.id] if axis != rank - 1), rank - 1)
            else:
                order = orders[tensor.id]
            storage[tensor.id] = Storage.dense(tensor.shape, tensor.dtype, own.encoding, order)
    return replace(graph, storage=storage)


def _images_read_by(graph: Graph, region: Region) -> Iterator[Id]:
    """The inputs whose axes are those of the images of a spatial op in the region."""
    members = list(
        itertools.takewhile(lambda t: not is_permutation(t.op), map(graph.__getitem__, region.members))
    )
    ranks = {len(graph[t.sources[0]].shape) for t in members if t.op and t.op.spatial}
    return (
        source.id for t in members for source in graph.sources(t) if len(source.shape) in ranks - {0, 1, 2}
    )


def _updates_a_weight(graph: Graph, tensor: Tensor) -> bool:
    return any(graph.facts[reader.id].phase is TrainingPhase.UPDATE for reader in graph.readers[tensor.id])


def _is_read_in_rows(graph: Graph, tensor: Tensor) -> bool:
    last = (len(tensor.shape) - 1,)
    return any(
        reader.sources[0] == tensor.id
        and (
            isinstance(reader.op, Dense | WeightedRows)
            or (isinstance(reader.op, LayerNorm | Standardize) and reader.op.axes == last)
        )
        for reader in graph.readers[tensor.id]
    )


def _natural_order(graph: Graph, tensor: Tensor, orders: Mapping[Id, Order], leading: set[Id]) -> Order:
    """The order of axes in which a tensor is cheapest to write, given the `orders` of its sources.

    `leading` are the tensors that follow from the region's heavy op, whose order wins over the others'.
    """
    op, rank = tensor.op, len(tensor.shape)
    row_major = tuple(range(rank))
    if is_permutation(op):
        (source,) = graph.sources(tensor)
        order = follow_order(op, orders[source.id], source.shape, tensor.shape)[0]
        # Axes of size 1 may stand anywhere, so equal layouts get the same, usual order.
        long = [axis for axis in order if tensor.shape[axis] != 1]
        usual = (row_major, channels_last(rank))
        return next((other for other in usual if [axis for axis in other if axis in long] == long), order)
    peers = [source for source in graph.sources(tensor) if len(source.shape) == rank and source.id in orders]
    if op is None or not peers or isinstance(op, Dense | Matmul | WeightedRows):
        return row_major
    if op.spatial:
        return channels_last(rank)
    peers.sort(key=lambda t: (t.id not in leading, orders[t.id] == row_major, t.shape != tensor.shape))
    return orders[peers[0].id]
