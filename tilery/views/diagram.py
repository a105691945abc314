"""A graph as a diagram: a row for each run of filters, with skips at the left and gradients at the right."""

import collections
import heapq
from collections.abc import Iterator, Mapping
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
from tilery.views.markup import BLUE, GOLD, GREEN, ORANGE, PINK, RED, Markup, shortened, svg, tag
from tilery.views.outline import chain

ROW, BOX_HEIGHT, BOX_WIDTH, GRADIENT_WIDTH = 50, 37, 480, 210
LANE, MOST_LANES, MOST_ROWS, MOST_MERGED = 9, 16, 600, 4
_LETTER = 6.2


@dataclass(eq=False)
class Box:
    """Filters of which each is the only reader of the one before."""

    nodes: list[ImageNode]
    sources: list["Box"] = field(default_factory=list)
    row: int = 0

    @property
    def last(self) -> ImageNode:
        return self.nodes[-1]


def show_shape(node: ImageNode) -> str:
    return dims.show(node.shape)[1:-1].replace(", ", "×") or "scalar"


def marks_of(node: ImageNode, graph: Graph | None = None) -> list[tuple[str, str]]:
    """What is special about a node, each with a colour."""
    state = node.filter.state if node.filter else None
    if isinstance(state, BinaryGradientStateNode) and not state.export:
        state = None  # every residual sum has one
    marks = [
        ("result", GREEN) if graph and any(node is result for result in graph.results) else None,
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
        is_alone = before and before.filter and readers[before] == 1 and not _stands_out(before, graph)
        if is_light and before and is_alone and len(box_of[before].nodes) < MOST_MERGED:
            box_of[node] = box_of[before]
            box_of[node].nodes.append(node)
            continue
        box_of[node] = Box([node], [box_of[source] for source in sources[node]], len(boxes))
        boxes.append(box_of[node])
    return boxes


def _stands_out(node: ImageNode, graph: Graph) -> bool:
    return any(mark != ("state", GOLD) for mark in marks_of(node, graph))


def _lanes(boxes: list[Box]) -> dict[Box, int]:
    """A lane for each box that is read further down than the next row."""
    last_read = {source: box.row for box in boxes for source in box.sources if source.row + 1 != box.row}
    lanes, free, busy = dict[Box, int](), list[int](), list[tuple[int, int]]()
    for source in sorted(last_read, key=lambda box: box.row):
        while busy and busy[0][0] <= source.row:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (last_read[source], lane))
        lanes[source] = lane % MOST_LANES
    return lanes


def _description(node: ImageNode) -> str:
    if node.filter is None:
        return type(node).__name__.removesuffix("Node").lower()
    window = getattr(node.filter.op, "window", None)
    if window is None:
        return node.filter.kind
    stride = f" /{max(window.stride)}" if max(window.stride) > 1 else ""
    return f"{node.filter.kind} {'×'.join(map(str, window.kernel))}{stride}"


def _box(
    x: float,
    y: float,
    width: int,
    colour: str,
    lines: tuple[str, str, str],
    marks: list[tuple[str, str]],
) -> Markup:
    """`lines` are the name, what stands opposite it, and the line below."""
    name, opposite, below = lines
    flags = " ".join(label for label, _ in marks)
    room = [int((width - 22) / _LETTER) - len(other) for other in (opposite, flags)]
    return tag(
        "g",
        tag("rect", width=width, height=BOX_HEIGHT, rx=5, fill=colour, fill_opacity=0.13, stroke=colour),
        tag("text", shortened(name, max(int(room[0] * 0.85), 8)), x=8, y=15, font_weight=600),
        tag("text", opposite, x=width - 8, y=15, text_anchor="end"),
        tag("text", shortened(below, max(room[1], 8)), x=8, y=30, opacity=0.75, font_size=11),
        tag(
            "text",
            *(tag("tspan", f" {label}", fill=tint) for label, tint in marks),
            x=width - 8,
            y=30,
            text_anchor="end",
            font_size=11,
            font_weight=600,
        )
        if marks
        else "",
        transform=f"translate({x:.0f} {y:.0f})",
    )


def _gradients(boxes: list[Box], nodes: Mapping[str, Node], graph: Graph, left: float) -> Iterator[Markup]:
    """Beside each row, the gradient that enters it, and those of its parameters."""
    arrows, has_gradient = [], set[Box]()
    for box in boxes:
        gradient, top = nodes.get(f"{box.last.handle}.grad"), box.row * ROW + 2
        if not isinstance(gradient, ImageNode):
            continue
        has_gradient.add(box)
        parameters = [p for node in box.nodes if node.filter for p in node.filter.parameters.items()]
        learnt = [f"∂{role}" for role, parameter in parameters if f"{parameter.handle}.grad" in nodes]
        own = [nodes.get(f"{node.handle}.grad") for node in (*box.nodes, *(p for _, p in parameters))]
        marks = [("export", RED)] if any(node and node.export for node in own) else []
        yield _box(left, top, GRADIENT_WIDTH, PINK, (gradient.handle, "", " ".join(learnt)), marks)
        arrows.append(f"M{left - 24:.0f} {top + 18}h24")
        if any(source.row + 1 == box.row and source in has_gradient for source in box.sources):
            arrows.append(f"M{left + 30:.0f} {top}v-12m-4 5l4 -5l4 5")
    yield tag("path", d="".join(arrows), stroke=PINK, fill="none", stroke_width=1.2)


def diagram(graph: Graph) -> Markup:
    every = boxes_of(graph)
    boxes = every[:MOST_ROWS]
    lanes = _lanes(boxes)
    left = 2 + LANE * (max(lanes.values(), default=-2) + 2)
    parts, edges = [], []
    for box in boxes:
        top, first = box.row * ROW + 2, box.nodes[0]
        colour = (
            GREEN if first.filter is None else BLUE if first.filter.phase is TrainingPhase.FORWARD else PINK
        )
        marks = list(dict.fromkeys(mark for node in box.nodes for mark in marks_of(node, graph)))
        lines = (
            chain([node.handle for node in box.nodes]),
            show_shape(box.last),
            " → ".join(map(_description, box.nodes)),
        )
        parts.append(_box(left, top, BOX_WIDTH, colour, lines, marks))
        for source in box.sources:
            if source.row + 1 == box.row:
                edges.append(f"M{left + 30} {top - ROW + BOX_HEIGHT}V{top - 1}m-4 -5l4 5l4 -5")
            else:
                lane = left - LANE * (lanes[source] + 1.5)
                edges.append(
                    f"M{left} {source.row * ROW + 30}H{lane:.0f}V{top + 11}H{left - 1}m-5 -4l5 4l-5 4"
                )
    parts.append(
        tag("path", d="".join(edges), stroke="currentColor", opacity=0.6, fill="none", stroke_width=1.2)
    )
    width, height = left + BOX_WIDTH + 2, len(boxes) * ROW - ROW + BOX_HEIGHT + 4
    if graph.training.nodes:
        parts += _gradients(boxes, graph.by_handle(), graph, width + 22)
        width += GRADIENT_WIDTH + 24
    if len(every) > len(boxes):
        height += 24
        parts.append(
            tag("text", f"and {len(every) - len(boxes)} more rows, listed under Layers", x=left, y=height - 6)
        )
    return svg(width, height, "graph", *parts)
