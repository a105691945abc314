"""The order of a training step's regions: safe for updates in place, and quick to free gradients."""

from collections import defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import TypeAlias

from tilery.dsl.nodes import TrainingPhase
from tilery.schedules.passes.graph import Graph, Maker, Region

Dependencies: TypeAlias = dict[Region, list[Region]]
JUST_AFTER = 1e-3
"""Added to a position in the order, it gives a place between that region and the next."""


def order_for_training(graph: Graph) -> Graph:
    """Order the regions: the forward pass as it is, then each gradient and update as early as possible."""
    if all(facts.phase is TrainingPhase.FORWARD for facts in graph.facts.values()):
        return graph
    graph, needs = _with_safe_updates(graph)
    depth: dict[Region, int] = {}
    for region in TopologicalSorter(needs).static_order():
        depth[region] = 1 + max((depth[needed] for needed in needs[region]), default=0)
    # A state is made when a gradient asks for it, but runs right after what it is taken from.
    forward: dict[Region, float] = {}
    for number, region in enumerate(graph.regions):
        if graph.facts[region.results[0]].phase is TrainingPhase.FORWARD:
            latest = max((forward.get(needed, number) for needed in needs[region]), default=number)
            forward[region] = (
                min(number, latest + JUST_AFTER) if graph[region.results[0]].is_state else number
            )
    needed_by_some = {needed for region in needs for needed in needs[region]}
    last = sorted((region for region in needs if region not in needed_by_some), key=depth.__getitem__)

    ordered: dict[Region, None] = {}
    stack = [(region, False) for region in reversed([*sorted(forward, key=forward.__getitem__), *last])]
    while stack:
        region, ready = stack.pop()
        if ready:
            ordered[region] = None
        elif region not in ordered:
            stack.append((region, True))
            # Shallow needs go first, except that a weight is rearranged just before its use.
            pending = sorted(
                needs[region], key=lambda r: (_rearranges_weight(graph, r), depth[r]), reverse=True
            )
            stack += [(needed, False) for needed in pending]
    return replace(graph, regions=tuple(ordered))


def _rearranges_weight(graph: Graph, region: Region) -> bool:
    facts = graph.facts[region.results[0]]
    return facts.is_weight and facts.phase is TrainingPhase.BACKWARD and not graph.anchor(region.members)


def _with_safe_updates(graph: Graph) -> tuple[Graph, Dependencies]:
    """The graph, and the regions that each region waits for.

    An update also waits for all readers of the value that it overwrites.

    Where that would be a cycle, the update is computed elsewhere, and a copy overwrites the parameter.
    """
    writers = {id: region for region in graph.regions for id in region.results}
    needs: Dependencies = {}
    readers = graph.reading_regions
    followers: Dependencies = defaultdict(list)
    for region in graph.regions:
        needs[region] = [writers[id] for id in graph.inputs_of(region) if id in writers]
        for earlier in needs[region]:
            followers[earlier].append(region)
    maker, tensors, updates = Maker(graph), dict(graph.tensors), dict(graph.updates)
    for variable, new in graph.updates.items():
        writer = writers[new]
        others = [region for region in readers[variable] if region is not writer]
        later, seen = [writer], {writer}
        for region in later:
            later += [follower for follower in followers[region] if follower not in seen]
            seen.update(followers[region])
        reads_elsewhere = writer in readers[variable] and variable not in graph.overwritable(writer)
        if seen.intersection(others) or reads_elsewhere:
            copy = maker.copy(f"{graph[variable].name}.next", graph[new])
            tensors[copy.id], updates[variable] = copy, copy.id
            others, writer = [*others, writer], Region.of(copy.id)
            needs[writer] = []
        needs[writer] += others
        for region in others:
            followers[region].append(writer)
    return (
        graph if len(tensors) == len(graph.tensors) else replace(graph, tensors=tensors, updates=updates)
    ), needs
