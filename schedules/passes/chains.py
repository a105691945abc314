"""Walks up the typed graph, with which claims find the producers that a kernel can take in."""

from collections.abc import Callable

from tilery.dsl.operation import Access, Op
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor
from tilery.schedules.permutations import follow_axis, is_permutation

LONGEST = 8
"""The most ops in one chain. It bounds the depth of a kernel's expressions."""


def is_private(graph: Graph, tensor: Tensor) -> bool:
    """Whether it is computed in each run for one reader, and so need never reach memory."""
    readers, facts = graph.readers[tensor.id], graph.facts
    if tensor.op is None or not tensor.can_be_elided or len(readers) != 1 or facts[tensor.id].static:
        return False
    return facts[readers[0].id].phase == facts[tensor.id].phase


def light_chain(graph: Graph, tensor: Tensor, accepts: Callable[[Op], bool]) -> list[Tensor]:
    """The chain of producers from `tensor` upwards, while each is private, accepted and has one main input.

    The main input is a move's first one, or else the one with the result's shape.
    """
    chain: list[Tensor] = []
    while len(chain) < LONGEST and tensor.op and accepts(tensor.op) and is_private(graph, tensor):
        sources = graph.sources(tensor)
        main = (
            sources[:1]
            if tensor.op.access is Access.MOVE
            else [s for s in sources if s.shape == tensor.shape]
        )
        if len(main) != 1:
            break
        chain.append(tensor)
        tensor = main[0]
    return chain


def path_to(
    graph: Graph, tensor: Tensor, axis: int, is_goal: Callable[[Tensor, int], bool], steps: int = LONGEST
) -> list[Tensor]:
    """From `tensor` up to a goal, through private pointwise ops and permutations that keep `axis` whole.

    `is_goal` is also told which of its axes that is. If there is no such path, the list is empty.
    """
    op = tensor.op
    if op is None or not is_private(graph, tensor):
        return []
    if is_goal(tensor, axis):
        return [tensor]
    for source in graph.sources(tensor) if steps else ():
        if is_permutation(op):
            same = [n for n, size in enumerate(source.shape) if size == tensor.shape[axis]]
            axes = [n for n in same if follow_axis(op, n, source.shape, tensor.shape) == axis]
        else:
            axes = [axis] * (op.access is Access.POINTWISE and source.shape == tensor.shape)
        if axes and (rest := path_to(graph, source, axes[0], is_goal, steps - 1)):
            return [tensor, *rest]
    return []
