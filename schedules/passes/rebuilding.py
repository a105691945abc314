"""Rebuilding a graph tensor by tensor, for passes whose rules must see what earlier tensors have become."""

from collections.abc import Callable
from dataclasses import replace

from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.operation import Op
from tilery.schedules.passes.building import remove_dead
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.tensor import Id, Tensor


class Rebuilder:
    """Copies a graph tensor by tensor. A rule may add tensors ahead of one, and change or replace it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._maker = graph, Maker(graph)
        self.tensors: dict[Id, Tensor] = {}
        self._shared: dict[tuple[Op, tuple[Id, ...]], Tensor] = {}

    def sources(self, tensor: Tensor) -> list[Tensor]:
        """A tensor's sources, as they are in the new graph."""
        return [self.tensors[id] for id in tensor.sources]

    def add(self, name: str, op: Op, *sources: Tensor) -> Tensor:
        """Add a new tensor, for one reader."""
        tensor = self._maker.apply(name, op, *sources)
        self.tensors[tensor.id] = tensor
        return tensor

    def share(self, name: str, op: Op, *sources: Tensor) -> Tensor:
        """As `add`, but an equal op on the same sources is made only once."""
        key = op, tuple(source.id for source in sources)
        if key not in self._shared:
            self._shared[key] = self.add(name, op, *sources)
        return self._shared[key]

    def run(self, rule: Callable[[Tensor], Tensor]) -> Graph:
        """The graph with `rule` applied to each op, and with dead tensors removed.

        The rule returns the tensor, perhaps changed, or else another that holds the same values.
        """
        replaced: dict[Id, Id] = {}
        for tensor in self.graph:
            tensor = tensor.reading(replaced)
            new = rule(tensor) if tensor.op else tensor
            if new.id != tensor.id and tensor.can_be_elided:
                replaced[tensor.id] = new.id
            else:
                self.tensors[tensor.id] = new if new.id == tensor.id else becoming(tensor, Identity(), new)
        return remove_dead(replace(self.graph, tensors=self.tensors))


def becoming(tensor: Tensor, op: Op, *sources: Tensor) -> Tensor:
    """`tensor` with another op and other sources. It keeps its id, and so its readers."""
    return replace(tensor, op=op, sources=tuple(source.id for source in sources))
