"""Choosing the storage of each tensor that reaches memory."""

from dataclasses import replace

from tilery.dsl.filters.reshaping import Concat
from tilery.schedules.passes.graph import Graph, Maker, Region, Role
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.storage import CHANNELS_LAST, Storage


def choose_layouts(graph: Graph) -> Graph:
    """Images that spatial ops write or read are channels-last, and so is what follows from them."""
    facts = graph.facts
    storage = {t.id: Storage.dense(t.shape, t.dtype, facts[t.id].encoding) for t in graph if t.op is None}
    inputs = {region: graph.inputs_of(region) for region in graph.regions}
    spatial = {r for r in graph.regions if any((op := graph[id].op) and op.spatial for id in r.members)}
    wanted = {id for region in spatial for id in inputs[region]}
    for region in graph.regions:
        inherits = any(id in storage and storage[id].order == CHANNELS_LAST for id in inputs[region])
        for tensor in map(graph.__getitem__, region.results):
            own = facts[tensor.id]
            is_free = len(tensor.shape) == 4 and not (
                tensor.id in graph.visible or own.static or own.is_weight
            )
            channels_last = is_free and (region in spatial or inherits or tensor.id in wanted)
            storage[tensor.id] = Storage.dense(tensor.shape, tensor.dtype, own.encoding, channels_last)
    return replace(graph, storage=storage)


def concatenate_in_place(graph: Graph) -> Graph:
    """Place the inputs of each concatenation inside its result. An input that cannot move is copied there."""
    maker, storage, regions = Maker(graph), dict(graph.storage), list[Region]()
    placed: set[Id] = set()
    changed: dict[Id, list[Tensor]] = {}

    def can_move(piece: Id, joined: Id) -> bool:
        is_alike = (storage[piece].encoding, storage[piece].order) == (
            storage[joined].encoding,
            storage[joined].order,
        )
        return is_alike and piece not in placed and not graph.is_pinned(piece)

    for region in reversed(graph.regions):  # outer concatenations first, so that inner ones nest in them
        joined = graph[region.results[0]]
        outer = storage[joined.id]
        if (
            not isinstance(joined.op, Concat)
            or graph.is_pinned(joined.id)
            or any(storage[piece].encoding not in (outer.encoding, "float32") for piece in joined.sources)
            or not any(can_move(piece, joined.id) for piece in joined.sources)
        ):
            regions.append(region)
            continue
        regions.append(replace(region, role=Role.IN_PLACE_CONCAT))
        sources, pieces, copies = graph.sources(joined), list[Id](), list[Tensor]()
        for piece, start in zip(sources, joined.op.starts(*(piece.shape for piece in sources)), strict=True):
            if not can_move(piece.id, joined.id):
                piece = maker.copy(f"{joined.name}.part{len(pieces)}", piece, outer.encoding)
                copies.append(piece)
                regions.append(Region.of(piece.id))
            storage[piece.id] = outer.part(joined.op.axis, start, piece.shape)
            placed.add(piece.id)
            pieces.append(piece.id)
        changed[joined.id] = [*copies, replace(joined, sources=tuple(pieces))]
    if not changed:
        return graph
    tensors = (new for tensor in graph for new in changed.get(tensor.id, [tensor]))
    return replace(graph.having(tensors), regions=tuple(reversed(regions)), storage=storage)
