"""A graph's boxes as a tree of blocks, which follows the dots and slashes in their handles."""

import collections
import itertools
import math
import re
from dataclasses import dataclass, field

from tilery.views.boxes import Box

FEW_IN_GRAPH, FEW_IN_BLOCK = 24, 8
"""So many boxes are drawn as they are."""
MOST_PARTS, LEAST_RUN = 32, 16
"""A block with more parts, as when handles have no dots, is cut into runs of at least so many."""
DEEPEST = 6
"""Each level is indented, so deeper dots are ignored."""
_WORD = re.compile(r"[./]*[^./]*")


@dataclass(eq=False)
class Block:
    """Boxes that follow one another. A block of one box has no parts."""

    title: str
    boxes: list[Box]
    parts: list["Block"] = field(default_factory=list)


def blocks_of(boxes: list[Box]) -> Block:
    """The whole graph as one block."""
    parts = _leaves(boxes) if len(boxes) <= FEW_IN_GRAPH else _parts(boxes, "", 0)
    return Block("", boxes, parts)


def sources_among(parts: list[Block]) -> list[list[int | Box]]:
    """What each part reads: the position of an earlier part, or a box outside them all."""
    place = {box: number for number, part in enumerate(parts) for box in part.boxes}
    read = ((source for box in part.boxes for source in box.sources) for part in parts)
    return [
        list(dict.fromkeys(place.get(source, source) for source in sources if place.get(source) != number))
        for number, sources in enumerate(read)
    ]


def _leaves(boxes: list[Box]) -> list[Block]:
    return [Block(box.title, [box]) for box in boxes]


def _parts(boxes: list[Box], prefix: str, depth: int) -> list[Block]:
    if len(boxes) <= FEW_IN_BLOCK or depth == DEEPEST:
        return _in_runs(_leaves(boxes))
    parts = []
    for name, members in _by_prefix(boxes, prefix):
        if name is None or len(members) == 1:
            parts += _leaves(members)
            continue
        shared = _longest_prefix(members, name)
        parts.append(Block(shared, members, _parts(members, shared, depth + 1)))
    return parts[0].parts if len(parts) == 1 else _in_runs(parts)


def _by_prefix(boxes: list[Box], prefix: str) -> list[tuple[str | None, list[Box]]]:
    """Neighbours whose handles share one more word than `prefix`. A stray between two of them joins them."""
    names = [_longer_prefix(box.nodes[0].handle, prefix) for box in boxes]
    counts = collections.Counter(names)
    shared = [(number, name) for number, name in enumerate(names) if name and counts[name] > 1]
    for (start, name), (end, following) in itertools.pairwise(shared):
        if name == following:
            names[start:end] = [name] * (end - start)
    groups = itertools.groupby(zip(names, boxes, strict=True), key=lambda pair: pair[0])
    return [(name, [box for _, box in pairs]) for name, pairs in groups]


def _longer_prefix(handle: str, prefix: str) -> str | None:
    word = _WORD.match(handle, len(prefix))
    return handle[: word.end()] if word and word[0] and handle.startswith(prefix) else None


def _longest_prefix(boxes: list[Box], prefix: str) -> str:
    """`prefix`, with the further words that all the boxes which have it share."""
    handles = [box.handles[0] for box in boxes if box.handles[0].startswith(prefix)]
    while len(longer := {_longer_prefix(h, prefix) for h in handles}) == 1 and (shared := longer.pop()):
        prefix = shared
    return prefix


def _in_runs(parts: list[Block]) -> list[Block]:
    """At most `MOST_PARTS` blocks. Each run ends where the fewest skip connections pass."""
    if len(parts) <= MOST_PARTS:
        return parts
    last_read = {
        source: number
        for number, sources in enumerate(sources_among(parts))
        for source in sources
        if isinstance(source, int)
    }
    changes = [0] * (len(parts) + 1)
    for source, reader in last_read.items():
        changes[source + 1] += 1
        changes[reader + 1] -= 1
    passing = list(itertools.accumulate(changes))
    length, cuts = max(math.ceil(len(parts) / MOST_PARTS), LEAST_RUN), [0]
    while len(parts) - cuts[-1] >= 2 * length:
        earliest = cuts[-1] + length
        ends = range(earliest, min(earliest + length // 2, len(parts) - 1))
        cuts.append(min(ends, key=passing.__getitem__))
    runs = (parts[start:end] for start, end in itertools.pairwise([*cuts, len(parts)]))
    return [_run(run) for run in runs]


def _run(parts: list[Block]) -> Block:
    boxes = [box for part in parts for box in part.boxes]
    return Block(f"{boxes[0].nodes[0].handle} to {boxes[-1].last.handle}", boxes, _in_runs(parts))
