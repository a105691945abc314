"""Joining neighbouring regions into one kernel, for a target on which a small step costs a whole launch.

It comes after the memory limit's pass and the layouts, which so see only the usual regions.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilery.schedules.passes.fusion import MAX_MEMBERS
from tilery.schedules.passes.graph import Graph, Region, RegionRole
from tilery.schedules.passes.tensor import Tensor

Join: TypeAlias = Callable[[Graph, Sequence[Tensor], Sequence[Tensor]], bool]
"""A predicate: whether a rule takes the members of one region together with those of the next."""


def join_regions(graph: Graph, joins: Sequence[Join]) -> Graph:
    """Merge each region into the next one that runs, if that alone reads it and one of `joins` holds."""
    regions: list[Region] = []  # in reverse order
    following = None  # the index in `regions` of the next one that is not static
    for region in reversed(graph.regions):
        if graph.facts[region.results[0]].static:
            regions.append(region)
        elif following is not None and _can_join(graph, region, reader := regions[following], joins):
            regions[following] = replace(reader, members=(*region.members, *reader.members))
        else:
            following = len(regions)
            regions.append(region)
    return replace(graph, regions=tuple(reversed(regions)))


def _can_join(graph: Graph, first: Region, second: Region, joins: Sequence[Join]) -> bool:
    if any(region.role is not RegionRole.KERNEL or len(region.results) > 1 for region in (first, second)):
        return False
    result, inputs = graph[first.results[0]], {*graph.inputs_of(first), *graph.inputs_of(second)}
    readers = graph.readers.get(result.id, ())
    if result.materialized or len(readers) != 1 or readers[0].id not in second.members:
        return False
    if graph.facts[result.id].phase is not graph.facts[second.results[0]].phase:
        return False
    members = [[graph[id] for id in region.members] for region in (first, second)]
    is_small = max(len(inputs), sum(map(len, members))) <= MAX_MEMBERS
    return is_small and any(join(graph, *members) for join in joins)
