"""The grids of tiles that a stage can have, with the bytes and the time of each.

Lengths are counted in *units*: the least shift of a tile that keeps every stride of the stage's layers in
step. The *subject* is the last tensor that is computed tile by tile.
"""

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
"""The least stride, as a share of a tile's two halos. So tiling an axis at most triples the work."""
OPEN_SLACK = 2
"""The units by which an open size may leave a tile shorter than planned."""
BLOCK_SHRINKAGE = 4
"""A kernel's constant scratch is taken to shrink once a tile's side is this many times below the whole's."""


class Track(NamedTuple):
    """How tiles move in one tensor: along which of its axes, and by how many elements for each unit."""

    axis: int
    unit: int


class Axis(NamedTuple):
    """A direction in which a stage can be tiled.

    Attributes:
        tracks: How the tiles move in each tensor that is tiled along it.
        size: The subject's length along it.
        unit: The subject's elements in one unit.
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
        """The cut of that length with the longest stride that covers the axis, if it is worth its halos."""
        if length == 0:
            return Cut(0, 1)
        slack = OPEN_SLACK * self.is_open
        stride = (self.size - sum(self.halos)) // self.unit - slack - length
        is_worthwhile = stride * self.unit >= max(HALOS_IN_STRIDE * sum(self.halos), 1)
        return Cut(length, stride) if is_worthwhile and 0 < length <= self.most_cut - slack else None

    def cuts(self) -> list["Cut"]:
        """The candidates: no cut, and then the one with the shortest tiles for each count of tiles."""
        slack = OPEN_SLACK * self.is_open
        units = (self.size - sum(self.halos)) // self.unit - slack
        lengths = (min((count - 1) * units // count, self.most_cut - slack) for count in COUNTS)
        return list(filter(None, map(self.cut, dict.fromkeys([0, *lengths]))))


class Cut(NamedTuple):
    """An axis's tiling in units: a tile is `length` shorter than the whole, and `stride` from the next."""

    length: int
    stride: int


class _Grid(NamedTuple):
    """A cut for each axis. `share` is a tile's volume as a part of the whole."""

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
    """The cost model of one way to tile a stage, from which the `Option` for each grid follows.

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
        """The option whose tiles have the same shape as another stage's, at the tensors that both compute."""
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
    """The Pareto front of grids by tile size and number of tiles. `lengths` are axes without their tracks."""
    axes = [Axis({}, *fields) for fields in lengths]
    grids = (_Grid.of(axes, cuts) for cuts in itertools.product(*(axis.cuts() for axis in axes)))
    kept: list[_Grid] = []
    # Of equal grids, the one that cuts the outer axis comes first, since its rows are longer.
    for grid in sorted(grids, key=lambda g: (g.share, g.tiles, [-cut.length for cut in g.cuts])):
        if 1 < grid.tiles <= MOST_TILES and (not kept or grid.tiles < kept[-1].tiles):
            kept.append(grid)
    return kept
