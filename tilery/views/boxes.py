"""What the diagram draws as one box: a filter and the light ones after it, with their marks."""

import collections
import re
from collections.abc import Set
from dataclasses import dataclass, field

from tilery.dsl.graph import Graph
from tilery.dsl.nodes import (
    BinaryGradientStateNode,
    ConstantNode,
    ImageNode,
    Node,
    ParameterNode,
    TrainingPhase,
)
from tilery.dsl.operation import Access
from tilery.dsl.symbolic import dims
from tilery.views.markup import GOLD, GREEN, ORANGE, PINK, RED

MOST_MERGED = 4
UNEXPORTED_STATE = ("state", GOLD)
_BLOCK = re.compile(r".*\.([^/]*/)?")
"""The start of "layer1.0.conv", or of an exporter's "/layer1.0/conv/Conv", up to "conv"."""


@dataclass(eq=False)
class Box:
    """Filters of which each is the only reader of the one before."""

    nodes: list[ImageNode]
    sources: list["Box"] = field(default_factory=list)

    @property
    def last(self) -> ImageNode:
        return self.nodes[-1]

    @property
    def handles(self) -> list[str]:
        return [node.handle for node in self.nodes]

    @property
    def parameters(self) -> list[tuple[str, ParameterNode]]:
        """Each with its role."""
        return [pair for node in self.nodes if node.filter for pair in node.filter.parameters.items()]

    @property
    def title(self) -> str:
        """The first handle in full, and the others without the first one's block: "b.conv → bn → act"."""
        first, *others = self.handles
        block = found[0] if (found := _BLOCK.match(first)) else ""
        ends = (handle.removeprefix(block) for handle in others)
        return " → ".join([first, *(f".{end}" if block and end.isdigit() else end for end in ends)])

    @property
    def description(self) -> str:
        return " → ".join(map(_description, self.nodes))


def show_shape(node: ImageNode) -> str:
    return dims.show(node.shape)[1:-1].replace(", ", "×") or "scalar"


def marks_of(node: ImageNode, results: Set[Node] = frozenset()) -> list[tuple[str, str]]:
    """What is special about a node, each with a colour."""
    state = node.filter.state if node.filter else None
    if isinstance(state, BinaryGradientStateNode) and not state.export:
        state = None  # every residual sum has one
    marks = [
        ("result", GREEN) if node in results else None,
        ("export", RED) if node.export else None,
        ("state", RED if state.export else GOLD) if state else None,
        (node.format or node.dtype, ORANGE) if node.format or node.dtype != "float32" else None,
        ("stop gradient", PINK) if node.stop_gradient else None,
    ]
    return [mark for mark in marks if mark]


def boxes_of(graph: Graph) -> list[Box]:
    """Parameters are left out. So is a training graph's backward pass, which is drawn beside them."""
    results = set(graph.results)

    def is_drawn(node: ImageNode) -> bool:
        is_added = (
            bool(graph.training.nodes)
            and node.filter is not None
            and node.filter.phase is not TrainingPhase.FORWARD
        )
        return not is_added and (node in results or not isinstance(node, ParameterNode | ConstantNode))

    nodes = [node for node in graph.nodes() if isinstance(node, ImageNode) and is_drawn(node)]
    drawn = set(nodes)
    sources = {
        n: [s for s in dict.fromkeys(n.filter.sources) if s in drawn] if n.filter else [] for n in nodes
    }
    readers = collections.Counter(source for own in sources.values() for source in own)
    boxes, box_of = list[Box](), dict[ImageNode, Box]()
    for node in nodes:
        before = sources[node][0] if len(sources[node]) == 1 else None
        is_light = node.filter is not None and (
            node.filter.op.access is Access.POINTWISE or "norm" in node.filter.kind
        )
        is_alone = before and before.filter and readers[before] == 1 and not _stands_out(before, results)
        if is_light and before and is_alone and len(box_of[before].nodes) < MOST_MERGED:
            box_of[node] = box_of[before]
            box_of[node].nodes.append(node)
            continue
        box_of[node] = Box([node], [box_of[source] for source in sources[node]])
        boxes.append(box_of[node])
    return boxes


def _stands_out(node: ImageNode, results: Set[Node]) -> bool:
    return any(mark != UNEXPORTED_STATE for mark in marks_of(node, results))


def _description(node: ImageNode) -> str:
    if node.filter is None:
        return type(node).__name__.removesuffix("Node").lower()
    window = getattr(node.filter.op, "window", None)
    if window is None:
        return node.filter.kind
    stride = f" /{max(window.stride)}" if max(window.stride) > 1 else ""
    return f"{node.filter.kind} {'×'.join(map(str, window.kernel))}{stride}"
