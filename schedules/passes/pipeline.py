"""The graph passes, in order. Each is a function from a graph to a graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import TypeAlias

from tilery.schedules.machine import Claims
from tilery.schedules.passes import (
    boundaries,
    codes,
    convolutions,
    epilogues,
    fusion,
    integer_layers,
    layout,
    moves,
    narrowing,
    rewrites,
    views,
)
from tilery.schedules.passes.building import remove_dead
from tilery.schedules.passes.custom import lift_products
from tilery.schedules.passes.decomposition import decompose
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.joining import join_regions
from tilery.schedules.passes.limits import fit_to_budget
from tilery.schedules.passes.limits.caching import tile_for_cache
from tilery.schedules.passes.ordering import order_for_training
from tilery.schedules.passes.patterns import Rewrite, rewrite
from tilery.schedules.passes.projections import merge_projections
from tilery.schedules.passes.recomputation import recompute
from tilery.schedules.savings import Budget, Cache

Pass: TypeAlias = Callable[[Graph], Graph]


_NO_CLAIMS = Claims()


def pipeline(
    fused: bool, claims: Claims = _NO_CLAIMS, code_type: str = "uint8", budget: Budget | Cache | None = None
) -> dict[str, Pass]:
    """The passes by name. Without `fused`, the mode CODEGEN_DISABLE, each node stays a step of its own."""
    passes: list[tuple[str, Pass, bool]] = [
        ("copy_to_channels_last", partial(boundaries.copy_to_channels_last, planar=claims.planar), fused),
        ("decompose", partial(decompose, fused=fused), True),
        ("lift_products", lift_products, fused),
        ("recompute", recompute, fused),
        ("copy_outputs", boundaries.copy_outputs, True),
        ("remove_dead", remove_dead, True),
        ("rewrite_norms", _rewriting(rewrites.NORMS), fused),
        ("rewrite_activations", _rewriting(rewrites.ACTIVATIONS), fused),
        ("rewrite_convolutions", _rewriting(convolutions.CONVOLUTIONS), fused),
        ("rewrite_moves", _rewriting(moves.SPELLED_OUT, moves.CHAINS), fused),
        ("bypass_empty_reshapes", moves.bypass_empty_reshapes, fused),
        ("unify_signs", partial(codes.unify_signs, dtype=code_type), fused),
        ("move_codes", codes.move_codes, fused),
        (
            "scale_after_summing",
            partial(integer_layers.scale_after_summing, any_input=claims.coded_weights),
            fused,
        ),
        ("decode_for_each_reader", codes.decode_for_each_reader, fused),
        ("merge_projections", partial(merge_projections, claims=claims.producers), fused),
        (
            "choose_arithmetic",
            partial(narrowing.choose_arithmetic, fused=fused, any_input=claims.coded_weights),
            True,
        ),
        ("store_in_16_bits", narrowing.store_in_16_bits, True),
        ("fuse", partial(fusion.fuse, claims=claims.producers) if fused else fusion.separate, True),
        ("claim_readers", partial(fusion.claim_readers, claims=claims.readers), fused),
        (
            "fuse_permutations",
            partial(epilogues.fuse_permutations, pays=claims.avoids_copy)
            if claims.permutations
            else _unchanged,
            fused,
        ),
        ("skip_unstored_codes", integer_layers.skip_unstored_codes, fused),
        ("order_for_training", order_for_training, True),
        _fitting(budget),
        ("choose_layouts", layout.choose_layouts, True),
        ("concatenate_in_place", partial(views.concatenate_in_place, pays=claims.avoids_copy), fused),
        ("reshape_in_place", views.reshape_in_place, fused),
        ("read_through_strides", partial(views.read_through_strides, pays=claims.avoids_copy), fused),
        ("join_regions", partial(join_regions, joins=claims.joins), fused and bool(claims.joins)),
    ]
    return {name: run for name, run, applies in passes if applies}


def _fitting(budget: Budget | Cache | None) -> tuple[str, Pass, bool]:
    if isinstance(budget, Cache):
        return "tile_for_cache", partial(tile_for_cache, cache=budget), True
    return "fit_to_budget", partial(fit_to_budget, budget=budget) if budget else _unchanged, bool(budget)


def _rewriting(*tables: Sequence[Rewrite]) -> Pass:
    return lambda graph: reduce(lambda so_far, table: remove_dead(rewrite(so_far, table)), tables, graph)


def _unchanged(graph: Graph) -> Graph:
    return graph


def after_each(graph: Graph, passes: Mapping[str, Pass]) -> dict[str, Graph]:
    """The graph as it is built, under the name "build", and then after each pass."""
    stages = {"build": graph}
    for name, run in passes.items():
        graph = stages[name] = run(graph)
    return stages


def after_all(graph: Graph, passes: Mapping[str, Pass]) -> Graph:
    for run in passes.values():
        graph = run(graph)
    return graph
