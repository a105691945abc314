"""Offsets from sizes and lifetimes: largest first, tightest gap, then repair if that wastes room."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice
from typing import TypeAlias

import numpy as np

ALIGNMENT = 64
"""A cache line, and the widest vector of any CPU target."""

Lifetime: TypeAlias = tuple[int, int, int]
"""A buffer's size in bytes, its first step, and its last step (inclusive)."""

# The search is bounded by counts, not by a clock, so that one input always gives one plan.
_EFFORT = ((1.0, 8), (1.02, 40), (1.04, 300))  # above this ratio to the bound, try this many orders
_WORK_LIMIT = 1_200_000  # neighbours visited in all: about a quarter of a second
_TINY = 64  # a buffer that is this many times smaller than the largest
_MOVES_ITSELF = 0.7  # how often a repair moves the buffer that sticks out, and not one of its neighbours
_TAKES_WORSE = 0.1  # how often the search goes on from a worse order
_WORK_PER_BUFFER = 8  # what placing a buffer costs besides its neighbours, in the same unit


def aligned(size: int) -> int:
    """`size`, rounded up to a multiple of ALIGNMENT."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def live_bytes(buffers: Sequence[Lifetime]) -> dict[int, int]:
    """The aligned bytes that are alive from each step at which they can change, in order of steps."""
    changes: Counter[int] = Counter()
    for size, first, last in buffers:
        changes[first] += aligned(size)
        changes[last + 1] -= aligned(size)
    steps = sorted(changes)
    return dict(zip(steps, accumulate(changes[step] for step in steps), strict=True))


def lower_bound(buffers: Sequence[Lifetime]) -> int:
    """The most aligned bytes alive at one step. No placement is smaller."""
    return max(live_bytes(buffers).values(), default=0)


def extent(buffers: Sequence[Lifetime], offsets: Sequence[int]) -> int:
    """The size of the arena that a placement needs."""
    return max((at + aligned(size) for (size, _, _), at in zip(buffers, offsets, strict=True)), default=0)


def plan_offsets(buffers: Sequence[Lifetime], limit: int | None = None) -> list[int]:
    """An aligned offset for each buffer, such that two that are alive together share no byte.

    `limit` is a size that the caller hopes for. If it is within reach, the search tries its hardest.
    """
    buffers = [(aligned(size), first, last) for size, first, last in buffers]
    order = [i for i, (size, _, _) in enumerate(buffers) if size]
    order.sort(key=lambda i: (-buffers[i][0], buffers[i][1]))
    neighbours = _neighbours(buffers, order)
    if neighbours is None:
        return _place_crowded(buffers, order)
    offsets = _searched(buffers, order, neighbours, limit)
    # Training keeps many tiny buffers, which use up a search's effort. They can fill the gaps afterwards.
    large = [i for i in order if buffers[i][0] * _TINY > buffers[order[0]][0]]
    reached, bound = extent(buffers, offsets), lower_bound(buffers)
    if len(large) < len(order) and any(reached > bound * ratio for ratio, _ in _EFFORT[1:]):
        alone = _searched(buffers, large, _neighbours(buffers, large) or [], limit)
        sizes = [size for size, _, _ in buffers]
        filled = _place(sizes, order[len(large) :], neighbours, {i: alone[i] for i in large})
        return min(offsets, filled, key=lambda placement: extent(buffers, placement))
    return offsets


def _searched(
    buffers: Sequence[Lifetime], order: list[int], neighbours: list[list[int]], limit: int | None
) -> list[int]:
    """The best placement of the buffers in `order` that the effort allows."""
    sizes = [size for size, _, _ in buffers]
    bound = lower_bound(buffers)
    affordable = _WORK_LIMIT // (1 + sum(map(len, neighbours)) + _WORK_PER_BUFFER * len(order))
    best, best_extent = [0] * len(buffers), None
    placements = _placements(buffers, order, neighbours, bound)
    for tried, offsets in enumerate(islice(placements, max(1, affordable)), start=1):
        reached = max(map(sum, zip(offsets, sizes, strict=True)), default=0)
        if best_extent is None or reached < best_extent:
            best, best_extent = offsets, reached
        wanted = max((count for ratio, count in _EFFORT if best_extent > bound * ratio), default=0)
        if limit is not None and bound <= limit < best_extent:
            wanted = _EFFORT[-1][1]
        if tried >= wanted or best_extent == bound:
            break
    return best


def _neighbours(buffers: Sequence[Lifetime], indices: list[int]) -> list[list[int]] | None:
    """For each buffer, those alive with it. None if there are too many pairs to list."""
    neighbours: list[list[int]] = [[] for _ in buffers]
    alive: list[int] = []
    work = 0
    for i in sorted(indices, key=lambda i: buffers[i][1]):
        first = buffers[i][1]
        alive = [j for j in alive if buffers[j][2] >= first]
        work += 2 * len(alive)
        if work > _WORK_LIMIT:
            return None
        neighbours[i] += alive
        for j in alive:
            neighbours[j].append(i)
        alive.append(i)
    return neighbours


def _placements(
    buffers: Sequence[Lifetime], largest_first: list[int], neighbours: list[list[int]], bound: int
) -> Iterator[list[int]]:
    """Placements without end: a few fixed orders, then repairs of the best so far."""
    sizes = [size for size, _, _ in buffers]
    orders = (
        largest_first,
        sorted(largest_first, key=lambda i: buffers[i][1] - buffers[i][2]),  # longest-lived first
        sorted(largest_first, key=lambda i: sizes[i] * (buffers[i][1] - buffers[i][2] - 1)),  # by area
    )

    def excess(offsets: list[int]) -> int:
        return sum(max(0, at + size - bound) for at, size in zip(offsets, sizes, strict=True))

    tried = []
    for order in orders:
        offsets = _place(sizes, order, neighbours)
        yield offsets
        tried.append((excess(offsets), order, offsets))

    # A buffer that sticks out above the bound came too late: move it ahead of one of its neighbours.
    chance = random.Random(0)
    score, order, offsets = min(tried)
    while True:
        moved = list(order)
        over = [i for i in order if offsets[i] + sizes[i] > bound]
        for i in chance.sample(over, 1 + int(len(over) * chance.random() ** 2)):
            mover = i if chance.random() < _MOVES_ITSELF else chance.choice(neighbours[i])
            rival = chance.choice(neighbours[mover])
            moved.remove(mover)
            moved.insert(moved.index(rival), mover)
        candidate = _place(sizes, moved, neighbours)
        yield candidate
        # Now and then take a worse order too, or the search stays in the first dip that it finds.
        if (new_score := excess(candidate)) <= score or chance.random() < _TAKES_WORSE:
            score, order, offsets = new_score, moved, candidate


def _place(
    sizes: list[int], order: list[int], neighbours: list[list[int]], placed: Mapping[int, int] | None = None
) -> list[int]:
    """Put each buffer in the tightest gap between its neighbours, or else above them."""
    offsets = [0] * len(sizes)
    spans: list[tuple[int, int] | None] = [None] * len(sizes)
    for i, at in (placed or {}).items():
        offsets[i], spans[i] = at, (at, at + sizes[i])
    for i in order:
        size, top, chosen, tightest = sizes[i], 0, -1, 0
        for start, end in sorted([span for j in neighbours[i] if (span := spans[j])]):
            gap = start - top
            if gap >= size and (chosen < 0 or gap < tightest):
                chosen, tightest = top, gap
            if end > top:
                top = end
        offsets[i] = at = top if chosen < 0 else chosen
        spans[i] = at, at + size
    return offsets


def _place_crowded(buffers: Sequence[Lifetime], order: list[int]) -> list[int]:
    """`_place` on arrays, for when thousands of buffers are alive together, as in training."""
    # Absurd shapes must still get a plan, so that their refusal can say how many bytes they need.
    fits = sum(size for size, _, _ in buffers) < 2**63
    placed = np.zeros((4, len(order)), np.int64 if fits else object)  # columns are kept sorted by start
    offsets = [0] * len(buffers)
    for count, i in enumerate(order):
        size, first, last = buffers[i]
        starts, ends, firsts, lasts = placed[:, :count]
        near = np.flatnonzero((firsts <= last) & (lasts >= first))
        tops = np.concatenate(([0], np.maximum.accumulate(ends[near])))
        gaps = starts[near] - tops[:-1]
        roomy = np.flatnonzero(gaps >= size)
        offsets[i] = at = int(tops[roomy[gaps[roomy].argmin()] if roomy.size else -1])
        column = starts.searchsorted(at)
        for row, value in zip(placed, (at, at + size, first, last), strict=True):
            row[column + 1 : count + 1] = row[column:count]
            row[column] = value
    return offsets
