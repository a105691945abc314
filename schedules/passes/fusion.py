"""Fusion: which tensors share a kernel.

A region starts from at most one heavy op, its anchor. Pointwise ops after the anchor are its epilogue, and
are applied as it writes. Cheap ops before it, such as padding or a norm, are its prologue, and are applied
as it reads. A backend's rules may claim further heavy ops: producers, which then never reach memory, and
readers, whose results the kernel writes too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.convolution import ConvWeightGradient
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.filters.norms.layer import LayerNorm, Standardize
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.pooling import Pool
from tilery.dsl.filters.reduction import Reduce, Softmax
from tilery.dsl.filters.reshaping import Concat, Reshaping
from tilery.dsl.filters.resizing import Resize
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.operation import Access, Op, StateOp
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape
from tilery.schedules.passes.chains import is_private, light_chain
from tilery.schedules.passes.codes import DECODERS
from tilery.schedules.passes.graph import Graph, Region
from tilery.schedules.passes.tensor import Id, Tensor

ProducerClaim: TypeAlias = Callable[[Graph, Tensor], Sequence[Tensor]]
"""A function that gives the tensors before a heavy one which its kernel should compute too.

Nothing else may read them.
"""
ReaderClaim: TypeAlias = Callable[[Op, Shape, Op], bool]
"""Whether the kernel of an anchor, whose result has some shape, can also compute an op that reads that."""

MAX_MEMBERS = 24
"""The most tensors in a region. It bounds a kernel's arguments, and the depth of its expression."""
MAX_MOVES = 4
"""The most moves in a region. Index arithmetic nests with each, and would soon cost more than a copy."""
_READS_CODES = (Weighted, Matmul, Pool, Reduce, Resize, Softmax, LayerNorm, Standardize, InstanceStatistics)
"""The heavy ops whose rules can decode 8-bit codes as they read."""


def separate(graph: Graph) -> Graph:
    """A region for each op."""
    return replace(graph, regions=tuple(Region.of(tensor.id) for tensor in graph if tensor.op))


def fuse(graph: Graph, claims: Sequence[ProducerClaim] = ()) -> Graph:
    """Grow each region upstream from its result: first its epilogue and anchor, and then its prologue."""
    computed = [tensor for tensor in graph if tensor.op]
    members_of: dict[Id, list[Id]] = {}

    def sole_reader(tensor: Tensor) -> list[Id] | None:
        """The one region that reads `tensor`, if that may take it in."""
        results = {members_of[reader.id][-1] for reader in graph.readers[tensor.id]}
        if tensor.materialized or len(results) != 1:
            return None
        (result,) = results
        is_alike = graph.facts[result].static == graph.facts[tensor.id].static
        return members_of[result] if is_alike and len(members_of[result]) < MAX_MEMBERS else None

    position = {tensor.id: number for number, tensor in enumerate(computed)}
    decoded: set[Id] = set()
    anchors: dict[Id, int] = {}  # the position of the last heavy op that reaches it through pointwise ops
    for tensor in computed:
        inherited = (anchors.get(id, -1) for id in tensor.sources if tensor.is_pointwise)
        anchors[tensor.id] = position[tensor.id] if tensor.is_heavy else max(inherited, default=-1)

    def is_stored_as_codes(tensor: Tensor, members: list[Id]) -> bool:
        """If its reader's region could not reach back to its anchor, floats would be stored in its place."""
        is_codes = any(isinstance(reader.op, DECODERS) for reader in graph.readers[tensor.id])
        return is_codes and (tensor.id in decoded or anchors[tensor.id] != anchors[members[-1]])

    for tensor in reversed(computed):
        if tensor.id not in members_of:
            members = sole_reader(tensor)
            if (
                not members
                or is_stored_as_codes(tensor, members)
                or not _joins_epilogue(graph, tensor, members)
            ):
                members = []
            own = [tensor, *claimed_by(graph, tensor, claims)]
            own += [decoder for heavy in own if heavy.is_heavy for decoder in decoders(graph, heavy)]
            decoded.update(t.sources[0] for t in own if isinstance(t.op, DECODERS) and own[1:])
            new = [producer.id for producer in own]
            members[:] = sorted({*new, *members}, key=position.__getitem__)
            members_of.update(dict.fromkeys(new, members))
    for tensor in reversed(computed):
        early, reader = members_of[tensor.id], sole_reader(tensor)
        if reader and reader is not early and _joins_prologue(graph, early, reader):
            reader[:] = sorted(early + reader, key=position.__getitem__)
            members_of.update(dict.fromkeys(early, reader))
    regions = (Region.of(*members_of[t.id]) for t in computed if members_of[t.id][-1] == t.id)
    return replace(graph, regions=tuple(regions))


def claimed_by(graph: Graph, tensor: Tensor, claims: Sequence[ProducerClaim]) -> Sequence[Tensor]:
    """The producers that the first willing claim adds to a heavy tensor's kernel."""
    if not tensor.is_heavy or graph.facts[tensor.id].static:
        return ()
    return next(filter(None, (claim(graph, tensor) for claim in claims)), ())


def decoders(graph: Graph, heavy: Tensor) -> list[Tensor]:
    """The tensors that turn 8-bit codes into a heavy op's inputs.

    They join its kernel, so only codes are stored.
    """
    if not isinstance(heavy.op, _READS_CODES):
        return []
    moves = (Pad, Upsample) if isinstance(heavy.op, Weighted) else ()
    found = []
    for source in graph.sources(heavy)[: 2 if isinstance(heavy.op, Matmul) else 1]:
        chain = light_chain(graph, source, lambda op: isinstance(op, moves) and _repeats_cheaply(op))
        first = graph[chain[-1].sources[0]] if chain else source
        if (
            isinstance(first.op, DECODERS)
            and is_private(graph, first)
            and graph[first.sources[0]].shape == first.shape
        ):
            found += [*chain, first]
    return found


def _joins_epilogue(graph: Graph, tensor: Tensor, members: list[Id]) -> bool:
    """Whether `tensor` can join, as a pointwise op or as the anchor, the region `members` that reads it."""
    if tensor.shape != graph[members[-1]].shape or not all(t.is_pointwise for t in graph.readers[tensor.id]):
        return False
    if tensor.is_heavy:
        if tensor.op and tensor.op.sequential:
            return False
        # A weight's gradient is written out of order, which is no way to stream an update.
        return not graph.anchor(members) and not isinstance(tensor.op, Concat | StateOp | ConvWeightGradient)
    return tensor.is_pointwise


def _joins_prologue(graph: Graph, own: list[Id], reader: list[Id]) -> bool:
    """Whether the region `own` should be inlined into the region `reader`, which alone reads it."""
    ops = [op for id in own if (op := graph[id].op)]
    moves = [op for id in own + reader if (op := graph[id].op) and op.access is Access.MOVE]
    if graph.anchor(own) or len(own) + len(reader) > MAX_MEMBERS or len(moves) > MAX_MOVES:
        return False
    if anchor := graph.anchor(reader):
        return (
            isinstance(anchor.op, Weighted | ConvWeightGradient | Pool | Reduce)
            and sum(graph[id].is_heavy for id in reader) == 1  # a claim has taken all that it wants
            and own[-1] not in anchor.sources[1:]
            and all(map(_repeats_cheaply, ops))
        )
    others = [op for op in moves if not isinstance(op, Reshaping) and not op.cheap]
    if len(others) > 1:  # each may read several elements, and the counts would multiply
        return False
    if any(isinstance(op, Reshaping) for op in moves) and not others:
        return False  # a reshape alone is usually a view, which is free
    if all(op.cheap or isinstance(op, Reshaping) for op in ops):
        return True
    read_once = all(graph[id].is_pointwise or isinstance(graph[id].op, Reshaping) for id in reader)
    return read_once and dims.volume(graph[own[-1]].shape) == dims.volume(graph[reader[-1]].shape)


def _repeats_cheaply(op: Op) -> bool:
    """Whether an op is cheap to recompute at each read, and keeps channels contiguous."""
    if isinstance(op, Pad):
        return all(pad == (0, 0) for pad in op.pads[:2])
    if isinstance(op, Upsample):
        return all(factor == 1 for factor in op.factors[:2])
    return op.cheap and op.access is Access.POINTWISE


def claim_readers(graph: Graph, claims: Sequence[ReaderClaim]) -> Graph:
    """Move each heavy op that a rule claims into the region that writes its first input."""
    if not claims:
        return graph
    regions: dict[Id, Region] = {}  # by their first result
    for region in graph.regions:
        reader = graph[region.members[0]]
        producer = regions.get(reader.sources[0]) if reader.sources and len(region.members) == 1 else None
        if producer and _takes_reader(graph, producer, reader, claims):
            regions[reader.sources[0]] = Region(
                (*producer.members, reader.id), (*producer.results, reader.id)
            )
        else:
            regions[region.results[0]] = region
    return replace(graph, regions=tuple(regions.values()))


def _takes_reader(graph: Graph, producer: Region, reader: Tensor, claims: Sequence[ReaderClaim]) -> bool:
    """Whether `reader`, whose first input is the producer's result, can be a second result of its kernel."""
    facts, (source, *others) = graph.facts, reader.sources
    heavy = [op for id in producer.members if graph[id].is_heavy and (op := graph[id].op)]
    if len(heavy) != 1 or reader.op is None or source in graph.visible:
        return False
    # It moves up to the producer, so all else that it reads must be there from the start.
    is_ready = all(graph[id].op is None or facts[id].static for id in others)
    is_alike = facts[source].phase is facts[reader.id].phase and not facts[source].static
    return is_ready and is_alike and any(claim(heavy[0], graph[source].shape, reader.op) for claim in claims)
