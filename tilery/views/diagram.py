"""A graph as a diagram: a row for each box or block, with skips at the left and gradients at the right.

It has no script. A block is a `<details>` whose summary is its own row, so each level of the tree is cut
into several images. The handles lie over them as transparent text, for a browser's search and screen readers.
"""

import collections
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tilery.dsl.display import Viewable
from tilery.dsl.errors import DTypeError, UnknownNameError
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ImageNode, TrainingPhase
from tilery.views.blocks import Block, blocks_of, sources_among
from tilery.views.boxes import UNEXPORTED_STATE, Box, boxes_of, marks_of, show_shape
from tilery.views.markup import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    VIOLET,
    Markup,
    joined,
    note,
    plain_lines,
    shortened,
    strip,
    tag,
)
from tilery.views.search import matches

ROW, GAP, WIDTH, LEAST_BOX_WIDTH, GRADIENT_WIDTH = 52, 13, 440, 280, 210
"""Pixels. A row is a gap for the arrow, and then a box."""
LANE, MOST_LANES, INDENT = 9, 16, 20
MOST_ROWS = 400
"""Blocks beyond these open as a list, so that a diagram of any network stays small."""
MOST_OPENED, MOST_ENTRIES = 8, 4
"""Of the boxes that are found, and of those that a block reads from outside."""
_LETTER, _BOLD_LETTER = 6.2, 7.5
"""Pixels, on average."""


class Diagram(Viewable):
    """What `Graph.diagram` returns.

    Attributes:
        found: The boxes that match the text to find.
    """

    def __init__(self, graph: Graph, find: str = "") -> None:
        if not isinstance(find, str):
            raise DTypeError(f"find must be a handle or a part of one, and got {type(find).__name__}")
        self.graph, self.find, self.nodes = graph, find, graph.by_handle()
        self.results = set(graph.results)
        self.whole = blocks_of(boxes_of(graph))
        names = [[*box.handles, *(node.handle for _, node in box.parameters)] for box in self.whole.boxes]
        numbers, owner = matches(names, find), find
        while not numbers and find in self.nodes and "." in owner:  # a state, a gradient or an update
            owner = owner.rpartition(".")[0]
            numbers = matches(names, owner)
        self.found = [self.whole.boxes[number] for number in numbers] if find else []
        if find and not self.found:
            raise UnknownNameError.among("layer", find, itertools.chain(*names))

    def __repr__(self) -> str:
        return "\n".join(map(_listed, self.found or self.whole.boxes))

    def picture(self) -> Markup:
        opened = set(self.found[:MOST_OPENED])
        drawing = _Drawing(self, set(self.found), opened, _blocks_to_draw(self.whole, opened))
        return tag("div", drawing.level(self.whole, WIDTH), style=f"padding-left:{INDENT}px;overflow:auto")


def _listed(box: Box) -> str:
    return f"{' → '.join(box.handles)}  {box.description}  {show_shape(box.last)}"


def _blocks_to_draw(whole: Block, opened: set[Box]) -> set[Block]:
    """Those that hold what was found, and then the outermost."""
    drawn, waiting, rows = set[Block](), collections.deque([whole]), 0
    while waiting:
        block = waiting.popleft()
        if rows + len(block.parts) <= MOST_ROWS or not opened.isdisjoint(block.boxes):
            drawn.add(block)
            rows += len(block.parts)
            waiting += (part for part in block.parts if part.parts)
    return drawn


@dataclass(frozen=True)
class _Level:
    """The rows of an open block: what it reads from outside, and then its parts.

    Attributes:
        entries: How many of the rows stand for something outside.
        sources: For each row, the rows that it reads.
        skips: For each row that is read further down than the next one, its lane and its last reader.
    """

    rows: list[Block]
    entries: int
    sources: list[list[int]]
    skips: dict[int, tuple[int, int]]

    @staticmethod
    def of(block: Block) -> "_Level":
        read = sources_among(block.parts)
        outside = list(dict.fromkeys(s for sources in read for s in sources if isinstance(s, Box)))
        groups = [[box] for box in outside] if len(outside) <= MOST_ENTRIES else [outside]
        entries = [Block(", ".join(box.last.handle for box in group), group) for group in groups]
        row_of = {box: row for row, group in enumerate(groups) for box in group}
        sources = [list[int]() for _ in entries] + [
            sorted({row_of[s] if isinstance(s, Box) else s + len(entries) for s in own}) for own in read
        ]
        return _Level([*entries, *block.parts], len(entries), sources, _skips(sources))

    @property
    def left(self) -> int:
        """Where the boxes start."""
        return 2 + LANE * (max((lane for lane, _ in self.skips.values()), default=-2) + 2)

    def lane_x(self, source: int) -> int:
        return self.left - LANE * (self.skips[source][0] + 1) - 4

    def lanes_below(self, row: int) -> list[int]:
        """Where the skips are that leave this row downwards."""
        return sorted({self.lane_x(s) for s, (_, last) in self.skips.items() if s <= row < last})

    def edges(self, row: int, top: int, middle: int) -> Iterator[str]:
        """The parts of all edges that lie in a row, as SVG path data."""
        for source in self.sources[row]:
            if source + 1 == row:
                yield f"M{middle} {top}v{GAP - 1}m-4 -5l4 5l4 -5"
            else:
                yield f"M{self.lane_x(source)} {top + GAP + 10}H{self.left - 1}m-5 -4l5 4l-5 4"
        for source, (_, last) in self.skips.items():
            if source == row:
                yield f"M{self.left} {top + GAP + 28}H{self.lane_x(source)}V{top + ROW}"
            elif source < row <= last:
                yield f"M{self.lane_x(source)} {top}v{ROW if row < last else GAP + 10}"


def _skips(sources: list[list[int]]) -> dict[int, tuple[int, int]]:
    last_read = {source: row for row, own in enumerate(sources) for source in own if source + 1 != row}
    skips, free, busy = dict[int, tuple[int, int]](), list[int](), list[tuple[int, int]]()
    for source, last in sorted(last_read.items()):
        while busy and busy[0][0] <= source:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (last, lane))
        skips[source] = lane % MOST_LANES, last
    return skips


@dataclass(frozen=True)
class _Drawing:
    diagram: Diagram
    found: set[Box]
    opened: set[Box]
    drawn: set[Block]

    def level(self, block: Block, width: int) -> Markup:
        level, pieces = _Level.of(block), list[Markup]()
        width = max(width, level.left + LEAST_BOX_WIDTH)
        for folds, rows in itertools.groupby(range(len(level.rows)), lambda row: bool(level.rows[row].parts)):
            if folds:
                pieces += (self._fold(level, row, width) for row in rows)
            else:
                pieces.append(self._strip(level, list(rows), width))
        return joined(pieces)

    def _fold(self, level: _Level, row: int, width: int) -> Markup:
        block = level.rows[row]
        if block in self.drawn:
            inside = self.level(block, width - level.left - INDENT)
        else:
            advice = note(f"graph.diagram({block.boxes[0].handles[0]!r}) draws this block.")
            inside = joined([advice, plain_lines(map(_listed, block.boxes))])
        # An image cannot grow with the open block, so borders carry the skips past it.
        lines = [*((x - 1, GREY) for x in level.lanes_below(row)), (level.left, VIOLET)]
        inside = tag("div", inside, style=f"padding-left:{INDENT - 1}px")
        for (before, _), (x, colour) in reversed(list(itertools.pairwise([(-1, ""), *lines]))):
            inside = tag(
                "div", inside, style=f"margin-left:{x - before - 1}px;border-left:1px solid {colour}"
            )
        is_most = 2 * len(block.boxes) > len(self.diagram.whole.boxes) and not self.found
        is_open = is_most or not self.opened.isdisjoint(block.boxes)
        style = f"display:list-item;list-style-position:outside;cursor:pointer;line-height:{ROW}px"
        summary = tag("summary", self._strip(level, [row], width), style=style)
        return tag("details", summary, inside, open="open" if is_open else None)

    def _strip(self, level: _Level, rows: list[int], width: int) -> Markup:
        """Neighbouring rows as one image, under their handles."""
        left, parts, edges, names = level.left, list[Markup](), list[str](), list[str]()
        for top, row in zip(itertools.count(0, ROW), rows):
            block = level.rows[row]
            edges += level.edges(row, top, width - LEAST_BOX_WIDTH // 2)
            if row < level.entries:
                shape = "" if block.boxes[1:] else show_shape(block.boxes[0].last)
                parts.append(_box(left, top, width - left, GREY, (block.title, shape, "from outside"), []))
                names.append(" ")
                continue
            parts.append(self._forward(block, left, top, width - left))
            parts += self._gradient(level, row, width + 24, top)
            names.append(block.title if block.parts else " → ".join(block.boxes[0].handles))
        parts.append(tag("path", d="".join(edges), stroke=GREY, fill="none", stroke_width=1.2))
        whole = width + 2 + (GRADIENT_WIDTH + 24 if self.diagram.graph.training.nodes else 0)
        height = len(rows) * ROW
        cover = (
            f"position:absolute;top:0;left:{left + 8}px;width:{width - left - 16}px;overflow:hidden;"
            f"white-space:pre;color:transparent;font-size:12px;line-height:{ROW}px"
        )
        return tag(
            "div",
            strip(whole, height, "graph", *parts),
            tag("div", "\n".join(name.replace("\n", " ") for name in names), style=cover),
            style="position:relative",
        )

    def _forward(self, block: Block, left: int, top: int, width: int) -> Markup:
        nodes = [node for box in block.boxes for node in box.nodes]
        marks = list(dict.fromkeys(mark for node in nodes for mark in marks_of(node, self.diagram.results)))
        if block.parts:
            kinds = collections.Counter(node.filter.kind if node.filter else "input" for node in nodes)
            below = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
            colour, marks = VIOLET, [mark for mark in marks if mark != UNEXPORTED_STATE]
        else:
            maker, below = nodes[0].filter, block.boxes[0].description
            colour = GREEN if maker is None else BLUE if maker.phase is TrainingPhase.FORWARD else PINK
        if not self.found.isdisjoint(block.boxes):
            colour, marks = colour if block.parts else ORANGE, [("found", ORANGE), *marks]
        return _box(left, top, width, colour, (block.title, show_shape(nodes[-1]), below), marks)

    def _gradient(self, level: _Level, row: int, left: int, top: int) -> Iterator[Markup]:
        """Beside a row, the gradient that enters it, and those of its parameters."""
        block, nodes = level.rows[row], self.diagram.nodes
        gradient = nodes.get(f"{block.boxes[-1].last.handle}.grad")
        if not self.diagram.graph.training.nodes or not isinstance(gradient, ImageNode):
            return
        parameters = [pair for box in block.boxes for pair in box.parameters]
        learnt = [f"∂{role}" for role, parameter in parameters if f"{parameter.handle}.grad" in nodes]
        handles = [*(h for box in block.boxes for h in box.handles), *(p.handle for _, p in parameters)]
        own = [nodes.get(f"{handle}.grad") for handle in handles]
        marks = [("export", RED)] if any(node and node.export for node in own) else []
        below = " ".join(dict.fromkeys(learnt))
        yield _box(left, top, GRADIENT_WIDTH, PINK, (gradient.handle, "", below), marks)
        arrows = f"M{left - 24} {top + GAP + 18}h24"
        if row - 1 in level.sources[row] and f"{level.rows[row - 1].boxes[-1].last.handle}.grad" in nodes:
            arrows += f"M{left + 30} {top + GAP}v{1 - GAP}m-4 5l4 -5l4 5"
        yield tag("path", d=arrows, stroke=PINK, fill="none", stroke_width=1.2)


def _box(
    left: int, top: int, width: int, colour: str, lines: tuple[str, str, str], marks: list[tuple[str, str]]
) -> Markup:
    """`lines` are the name, what stands opposite it, and the line below."""
    name, opposite, below = lines
    flags = " ".join(label for label, _ in marks)
    for_name = max(int((width - 22) / _BOLD_LETTER) - len(opposite), 8)
    for_below = max(int((width - 22) / _LETTER) - len(flags), 8)
    if len(name) > for_name and " → " in name:  # the first handle is the one to keep whole
        name = f"{name.partition(' → ')[0]} → …"
    frame, right = {"width": width, "height": ROW - GAP - 1, "rx": 5}, {"x": width - 8, "text_anchor": "end"}
    tinted = (tag("tspan", f" {label}", fill=tint) for label, tint in marks)
    return tag(
        "g",
        tag("rect", **frame, class_="paper"),
        tag("rect", **frame, fill=colour, fill_opacity=0.13, stroke=colour),
        tag("text", shortened(name, for_name), x=8, y=16, font_weight=600),
        tag("text", opposite, y=16, **right),
        tag("text", shortened(below, for_below), x=8, y=31, opacity=0.75, font_size=11),
        tag("text", *tinted, y=31, font_size=11, font_weight=600, **right) if marks else "",
        transform=f"translate({left} {top + GAP})",
    )
