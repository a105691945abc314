"""Extending epilogues through reshapes and transpositions, so that a kernel writes where its readers read."""

from collections.abc import Callable
from dataclasses import replace

from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.norms.layer import LayerNorm, Standardize
from tilery.dsl.filters.reshaping import Concat
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.operation import Access
from tilery.schedules.passes.fusion import MAX_MEMBERS
from tilery.schedules.passes.graph import Graph, Region
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.passes.views import order_after
from tilery.schedules.permutations import follow_axis, is_permutation
from tilery.schedules.storage import channels_last


def fuse_permutations(graph: Graph, pays: Callable[[Graph, Tensor], bool]) -> Graph:
    """Merge into each kernel the regions of permutations and pointwise ops after it.

    A kernel writes vectors along one axis, so only regions that keep that axis whole are merged.
    """
    readers, position = graph.reading_regions, graph.positions
    merged: dict[Region, Region | None] = {}
    for region in graph.regions:
        axis, chain, kept = _vector_axis(graph, region), [region], 1
        while axis is not None and len(following := readers[last := chain[-1].results[0]]) == 1:
            chain += following
            added = sum(len(part.members) for part in chain[1:])
            if added > MAX_MEMBERS or chain[-1] in merged:
                break
            axis, rank = _axis_after(graph, chain[-1], last, axis), len(graph[chain[-1].results[0]].shape)
            # Rows and channels-last images are what the next kernels will want.
            if axis == rank - 1 or (axis == 1 and rank > 3):
                kept = len(chain)
        members = sorted((id for part in chain[:kept] for id in part.members), key=position.__getitem__)
        if kept > 1 and not _is_view(graph, chain[:kept]) and pays(graph, graph[members[-1]]):
            merged |= dict.fromkeys(chain[:kept]) | {chain[kept - 1]: Region.of(*members)}
    return replace(graph, regions=tuple(filter(None, (merged.get(r, r) for r in graph.regions))))


def _is_view(graph: Graph, chain: list[Region]) -> bool:
    """Whether the regions after the first would cost nothing anyway, since they keep the order in memory."""
    first, last = (graph[region.results[0]] for region in (chain[0], chain[-1]))
    is_spatial = any((op := graph[id].op) and op.spatial for id in chain[0].members)
    order = channels_last(len(first.shape)) if is_spatial else tuple(range(len(first.shape)))
    is_placed = last.materialized or any(isinstance(reader.op, Concat) for reader in graph.readers[last.id])
    members = [graph[id] for region in chain[1:] for id in region.members]
    is_chain = all(len(tensor.sources) == 1 for tensor in members)
    return is_chain and not is_placed and order_after(members, order, first.shape) is not None


def _vector_axis(graph: Graph, region: Region) -> int | None:
    """The axis along which a region's kernel writes its vectors, or None if it takes no permutations."""
    anchor, facts = graph.anchor(region.members), graph.facts[region.results[0]]
    if anchor is None or len(region.results) > 1 or facts.static or facts.is_weight:
        return None
    if not anchor.shape or 0 in anchor.shape:
        return None
    last = len(anchor.shape) - 1
    if isinstance(anchor.op, Weighted):
        return anchor.op.channel_axis % len(anchor.shape)
    is_row_norm = isinstance(anchor.op, LayerNorm | Standardize) and anchor.op.axes == (last,)
    return last if is_row_norm or isinstance(anchor.op, Matmul) else None


def _axis_after(graph: Graph, region: Region, source: Id, axis: int) -> int | None:
    """The axis of a region's result that `axis` of its input `source` becomes.

    It is None unless the region only permutes `source` and applies pointwise ops to it.
    """
    facts, result = graph.facts, region.results[0]
    if (
        graph[source].materialized
        or graph.anchor(region.members)
        or facts[source].phase != facts[result].phase
    ):
        return None
    # Once a permutation is applied, the values before it are gone.
    reached, current = {source}, {source}
    for tensor in map(graph.__getitem__, region.members):
        if not (own := reached.intersection(tensor.sources)):
            continue
        if tensor.op is None or not own <= current:
            return None
        if is_permutation(tensor.op):
            followed = follow_axis(tensor.op, axis, graph[tensor.sources[0]].shape, tensor.shape)
            if followed is None:
                return None
            axis, current = followed, set()
        elif tensor.op.access is not Access.POINTWISE or any(graph[id].shape != tensor.shape for id in own):
            return None
        reached.add(tensor.id)
        current.add(tensor.id)
    return axis
