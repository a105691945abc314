"""The grids of tiles that a stage can have, with the bytes and the time of each."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilery.dsl.symbolic import dims
from tilery.schedules.passes.tensor import Id

MOST_TILES = 4096
COUNTS = (*range(2, 13), 14, 16, 18, 21, 24, 28, 32, 40, 48, 64, 96, 128, 256)
"""The numbers of tiles that are tried along an axis."""
HALOS_IN_STRIDE = 0.5
"""A tile owns at least this much of its two halos' length, so that an axis at most triples the work."""
OPEN_SLACK = 2
"""The units by which an open size may leave a tile shorter than planned."""
BLOCK_SHRINKAGE = 4
"""A kernel's constant scratch is taken to shrink once a tile's side is this many times below the whole's."""


class Track(NamedTuple):
    """The axis of a tensor that tiles slide along, and its elements in one unit of that."""

    axis: int
    unit: int


class Axis(NamedTuple):
    """A direction in which a stage can be tiled.

    Attributes:
        tracks: For each tensor that follows it.
        size: The elements of the subject.
        halos: The spoilt elements at each end of a tile of the subject.
        most_cut: The most units by which a tile can be shorter than the whole.
        is_open: The size varies, and a tile may then be shorter than planned.
    """

    tracks: dict[Id, Track]
    size: int
    unit: int
    halos: tuple[int, int]
    most_cut: int
    is_open: bool

    def cut(self, length: int) -> "Cut | None":
        """With the longest stride at which tiles still cover the axis, if that is worth the halos."""
        if length == 0:
            return Cut(0, 1)
        slack = OPEN_SLACK * self.is_open
        stride = (self.size - sum(self.halos)) // self.unit - slack - length
        is_worthwhile = stride * self.unit >= max(HALOS_IN_STRIDE * sum(self.halos), 1)
        return Cut(length, stride) if is_worthwhile and 0 < length <= self.most_cut - slack else None

    def cuts(self) -> list["Cut"]:
        """No cut, and then the deepest for each count of tiles."""
        slack = OPEN_SLACK * self.is_open
        units = (self.size - sum(self.halos)) // self.unit - slack
        lengths = (min((count - 1) * units // count, self.most_cut - slack) for count in COUNTS)
        return list(filter(None, map(self.cut, dict.fromkeys([0, *lengths]))))


class Cut(NamedTuple):
    """In units: how much shorter than the whole a tile is, and how far it is from the next."""

    length: int
    stride: int


class _Grid(NamedTuple):
    """`share` is a tile's part of the whole."""

    share: float
    tiles: int
    cuts: tuple[Cut, ...]

    @staticmethod
    def of(axes: Sequence[Axis], cuts: tuple[Cut, ...]) -> "_Grid":
        share = math.prod(1 - cut.length * a.unit / a.size for cut, a in zip(cuts, axes, strict=True))
        return _Grid(round(share, 12), math.prod(dims.ceil_div(c.length, c.stride) + 1 for c in cuts), cuts)


class Option(NamedTuple):
    """A way to run a stage: whole, or with a cut for each of a tiler's axes."""

    nbytes: int
    cost: float
    tiler: "Tiler | None" = None
    cuts: tuple[Cut, ...] = ()


@dataclass(frozen=True, eq=False)
class Tiler:
    """What a stage's tiles cost.

    Attributes:
        subject: The last tensor that is computed tile by tile.
        growing: The bytes of one tile as large as the whole.
        constant: The most scratch that does not grow with a tile.
        row: The bytes that each tile leaves for a reduction.
        work: The time of one tile as large as the whole.
        overhead: The time that each tile adds.
    """

    subject: Id
    axes: Sequence[Axis]
    growing: int
    constant: int
    row: int
    work: int
    overhead: int

    def options(self) -> list[Option]:
        return list(map(self._option, _grids(tuple(axis[1:] for axis in self.axes))))

    def _option(self, grid: _Grid) -> Option:
        # A small tile's blocks are smaller too, though by less than its area.
        nbytes = self.growing * grid.share + self.constant * min(1, BLOCK_SHRINKAGE * math.sqrt(grid.share))
        cost = (self.work * grid.share + self.overhead) * grid.tiles
        return Option(int(nbytes) + self.row * grid.tiles, cost, self, grid.cuts)

    def like(self, other: Option) -> Option | None:
        """With tiles of the same shape as another stage's, at the tensors that both compute."""
        theirs = list(zip(other.tiler.axes if other.tiler else (), other.cuts, strict=True))
        cuts = []
        for axis in self.axes:
            lengths = {
                divmod(cut.length * their.tracks[id].unit, track.unit)
                for their, cut in theirs
                for id, track in axis.tracks.items()
                if id in their.tracks and their.tracks[id].axis == track.axis
            }
            length, rest = lengths.pop() if len(lengths) == 1 else (0, 0)
            if rest or not (own := axis.cut(length)):
                return None
            cuts.append(own)
        grid = _Grid.of(self.axes, tuple(cuts))
        return self._option(grid) if 1 < grid.tiles <= MOST_TILES else None


@functools.lru_cache(maxsize=4096)
def _grids(lengths: tuple[tuple[int, int, tuple[int, int], int, bool], ...]) -> list[_Grid]:
    """For axes without their tracks, the grids with fewer tiles than any whose tile is smaller."""
    axes = [Axis({}, *fields) for fields in lengths]
    grids = (_Grid.of(axes, cuts) for cuts in itertools.product(*(axis.cuts() for axis in axes)))
    kept: list[_Grid] = []
    # Of equal grids, the one that cuts the outer axis comes first, since its rows are longer.
    for grid in sorted(grids, key=lambda g: (g.share, g.tiles, [-cut.length for cut in g.cuts])):
        if 1 < grid.tiles <= MOST_TILES and (not kept or grid.tiles < kept[-1].tiles):
            kept.append(grid)
    return kept
