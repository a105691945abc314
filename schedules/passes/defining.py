"""A region as a `Definition`, which is what a rule sees of it."""

from collections.abc import Callable, Mapping, Sequence

from tilery.dsl.filters.custom import Compute
from tilery.dsl.filters.weighted import Weighted
from tilery.schedules.definition import Definition, Stage
from tilery.schedules.passes.graph import Graph, Region
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.storage import Storage


def definition_of(graph: Graph, region: Region) -> Definition:
    members = [graph[id] for id in region.members]
    return define(members, region.results, graph.storage, lambda id: graph.facts[id].static)[0]


def define(
    members: Sequence[Tensor],
    results: Sequence[Id],
    storage: Mapping[Id, Storage],
    is_static: Callable[[Id], bool],
) -> tuple[Definition, list[Id]]:
    """The definition of a region with these members, and the id of each of its inputs."""
    own = [tensor.id for tensor in members]
    inputs = [id for id in dict.fromkeys(id for tensor in members for id in tensor.sources) if id not in own]
    position = {id: number for number, id in enumerate(inputs + own)}
    stages = []
    for tensor in members:
        assert tensor.op is not None
        rounding = None if tensor.id in results else tensor.type.rounding
        sources = tuple(position[id] for id in tensor.sources)
        stages.append(Stage(tensor.op, sources, tensor.shape, rounding, tensor.arithmetic))
    anchor = next((tensor for tensor in members[own.index(results[0]) :: -1] if tensor.is_heavy), None)
    definition = Definition(
        tuple(storage[id] for id in inputs),
        tuple(stages),
        tuple(storage[id] for id in results),
        tuple(position[id] for id in results),
        repacks=anchor is not None and isinstance(anchor.op, Weighted) and not is_static(anchor.sources[1]),
        plain_sums=anchor.plain_sums if anchor and not isinstance(anchor.op, Compute) else "",
    )
    return definition, inputs
