"""Fusion and layout as knobs: at each site, records may overrule what a target claims by default."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape
from tilery.schedules.common.knobs import Choice
from tilery.schedules.machine import Claims, OptionalClaim
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor
from tilery.schedules.tuning import keys

FUSED: Choice = (("fused", 1),)
APART: Choice = (("fused", 0),)


@dataclass(frozen=True)
class Site:
    """Neighbours that could share a kernel or a layout. Equal ones, in any network, are one site.

    Attributes:
        shape: Of the tensor between them.
    """

    key: str
    claim: str
    shape: tuple[int, ...]
    choice: Choice

    @property
    def flipped(self) -> Choice:
        return APART if self.choice == FUSED else FUSED


def tuned_claims(
    claims: Claims, by_workload: Mapping[str, Choice], on_site: Callable[[Site], None] | None = None
) -> Claims:
    """`claims`, as the records decide them. `on_site` is told of each site that fusion comes to."""
    if not on_site and not {FUSED, APART}.intersection(by_workload.values()):
        return claims

    def is_taken(claim: OptionalClaim, by_default: bool, shape: Shape, facts: Any) -> bool:
        key = keys.site_of(claim.name, facts)
        choice = by_workload.get(key)
        choice = choice if choice in (FUSED, APART) else FUSED if by_default else APART
        if on_site and (fixed := dims.fixed(shape)):
            on_site(Site(key, claim.name, fixed, choice))
        return choice == FUSED

    def producers(claim: OptionalClaim, graph: Graph, layer: Tensor) -> Sequence[Tensor]:
        usual = claim.default(graph, layer)
        if not (possible := usual or claim.eager(graph, layer)):
            return ()
        facts = [[t.op, t.arithmetic.value, [s.shape for s in graph.sources(t)]] for t in (layer, *possible)]
        return possible if is_taken(claim, bool(usual), graph[layer.sources[0]].shape, facts) else ()

    def reader(claim: OptionalClaim, producer: Op, shape: Shape, op: Op) -> bool:
        facts = producer, shape, op
        return bool(claim.eager(*facts)) and is_taken(claim, claim.default(*facts), shape, facts)

    def avoids_copy(claim: OptionalClaim, graph: Graph, move: Tensor) -> bool:
        around = (move, *graph.sources(move), *graph.readers[move.id])
        facts = [[t.op, t.arithmetic.value, t.shape] for t in around]
        return is_taken(claim, claim.default(graph, move), move.shape, facts)

    optional, layout = {claim.default: claim for claim in claims.optional}, claims.avoids_copy
    return replace(
        claims,
        producers=tuple(partial(producers, optional[c]) if c in optional else c for c in claims.producers),
        readers=tuple(partial(reader, optional[c]) if c in optional else c for c in claims.readers),
        avoids_copy=partial(avoids_copy, optional[layout]) if layout in optional else layout,
    )
