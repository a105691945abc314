"""Horizontal fusion of the dense layers that give attention its queries, keys and values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tilery.dsl.filters.arithmetic import Add
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.reshaping import Concat, Crop
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.fusion import ProducerClaim, claimed_by
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.tensor import Id, Tensor


def merge_projections(graph: Graph, claims: Sequence[ProducerClaim]) -> Graph:
    """Dense layers of one input, which one claimed region reads, become slices of a wider layer.

    The region reads the slices in place, and the weights are joined ahead of the runs.
    """
    maker, changed = Maker(graph), dict[Id, list[Tensor]]()
    for last in graph:
        claimed = claimed_by(graph, last, claims) if isinstance(last.op, Matmul) else ()
        siblings: dict[Id, list[Tensor]] = defaultdict(list)
        read = {id for tensor in (*claimed, last) for id in tensor.sources} if claimed else set()
        for layer in map(graph.__getitem__, sorted(read, key=graph.positions.__getitem__)):
            if _is_projection(graph, layer):
                siblings[layer.sources[0]].append(layer)
        for layers in siblings.values():
            if len(layers) > 1:
                changed |= _merged(graph, layers, maker)
    if not changed:
        return graph
    # A product stands where its first layer did, so the other layers' weights must come earlier.
    ordered = sorted(graph, key=lambda tensor: not graph.facts[tensor.id].static)
    return graph.having(new for tensor in ordered for new in changed.get(tensor.id, [tensor]))


def _is_projection(graph: Graph, layer: Tensor) -> bool:
    if not isinstance(layer.op, Dense) or not layer.can_be_elided or len(graph.readers[layer.id]) > 1:
        return False
    is_static = [graph.facts[id].static for id in layer.sources[:2]]
    return is_static == [False, True] and dims.fixed(graph[layer.sources[1]].shape) is not None


def _merged(graph: Graph, layers: list[Tensor], maker: Maker) -> dict[Id, list[Tensor]]:
    """For each layer, the tensors that replace it. Those of the first include the wide product."""
    first, axis = layers[0], len(layers[0].shape) - 1
    weights = maker.apply(f"{first.name}.weights", Concat(0), *(graph[layer.sources[1]] for layer in layers))
    product = maker.apply(f"{first.name}.projections", Dense(), graph[first.sources[0]], weights)
    product = replace(product, plain_sums=max(layer.plain_sums for layer in layers), phase=first.phase)
    changed, start = dict[Id, list[Tensor]](), 0
    for layer in layers:
        crop, bias = Crop(axis, start, layer.shape[-1]), layer.sources[2:]
        parts = [maker.apply(f"{layer.name}.slice", crop, product)] if bias else []
        op, sources = (Add(), (parts[0].id, *bias)) if bias else (crop, (product.id,))
        changed[layer.id] = [*parts, replace(layer, op=op, sources=sources, plain_sums="")]
        start += dims.typical(layer.shape[-1])
    changed[layers[0].id][:0] = [weights, product]
    return changed
