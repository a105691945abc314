"""Walks over many nodes."""

from collections.abc import Iterable, Mapping

from tilery.dsl.names import AutomaticName, derived
from tilery.dsl.nodes.base import Node, TrainingPhase
from tilery.dsl.nodes.images import ImageNode, InputNode
from tilery.dsl.nodes.parameters import is_listed
from tilery.dsl.nodes.states import LabelsNode


def link_names(nodes: Iterable[ImageNode], bases: Mapping[str, AutomaticName]) -> None:
    """Make the names that training has spelled out, such as "conv_3.grad", follow the one in `bases`."""
    for node in nodes:
        if is_listed(node) or isinstance(node, InputNode | LabelsNode):
            continue
        if node.filter and node.filter.phase is TrainingPhase.FORWARD:
            continue
        named = node.filter or node
        if isinstance(named.naming, str):
            start, dot, ending = named.naming.partition(".")
            if dot and start in bases:
                named.naming = derived(bases[start], dot + ending)


def upstream(results: Iterable[Node]) -> list[ImageNode]:
    """Every image that `results` depend on, in topological order. It is iterative, for deep graphs."""
    order: list[ImageNode] = []
    seen: set[Node] = set()
    images = [node.filter.result if node.filter else node for node in results]
    stack = [(node, False) for node in reversed(images) if isinstance(node, ImageNode)]
    while stack:
        node, sources_done = stack.pop()
        if sources_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            sources = (*node.filter.counts, *node.filter.sources) if node.filter else ()
            sources = (node.like,) if isinstance(node, LabelsNode) else sources
            stack.extend((source, False) for source in reversed(sources))
    return order
