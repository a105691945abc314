"""A typed graph as text."""

from collections import Counter
from collections.abc import Iterator

from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Id


def show(graph: Graph) -> str:
    """One line for each tensor. From fusion on they stand in their regions, and later with their storage."""
    return "\n".join(_lines(graph))


def _lines(graph: Graph) -> Iterator[str]:
    seen, names = Counter[str](), dict[Id, str]()
    for tensor in graph:
        seen[tensor.name] += 1
        names[tensor.id] = tensor.name + "'" * (seen[tensor.name] - 1)

    def line(id: Id) -> str:
        tensor = graph[id]
        if tensor.op:
            source = f"{tensor.op.kind}({', '.join(names[source] for source in tensor.sources)})"
        else:
            source = tensor.record.role.name.lower() if tensor.record else ""
        stored = f"  # {graph.storage[id]}" if tensor.op and id in graph.storage else ""
        return f"{names[id]}: {tensor.type} = {source}{stored}"

    yield from (line(tensor.id) for tensor in graph if tensor.op is None or not graph.regions)
    for region in graph.regions:
        ahead = ", ahead of the runs" if graph.facts[region.results[0]].static else ""
        yield f"{region.role.value} -> {', '.join(names[id] for id in region.results)}{ahead}"
        yield from (f"  {line(id)}" for id in region.members)
    yield from (f"update {names[old]} = {names[new]}" for old, new in graph.updates.items())
    yield f"return {', '.join(names[id] for id in graph.outputs.values())}"
