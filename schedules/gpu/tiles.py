"""Choosing a product's tile, and how many threadgroups share its depth, so that it fills a GPU."""

from dataclasses import dataclass

from tilery.dsl.symbolic.dims import ceil_div
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.gpu.limits import GpuLimits
from tilery.schedules.gpu.sums import SIDE, Tiling
from tilery.schedules.machine import FLOAT_BYTES

TILES = (
    *((64, 64), (32, 64), (64, 32), (32, 32), (128, 16), (128, 8), (16, 128), (8, 128), (32, 8)),
    *((32, 16), (16, 32), (16, 16), (8, 32)),
)
"""The candidate tiles, as rows and columns."""
FEWEST_ROWS = SIDE // 2
"""The fewest rows in a tiled product. With fewer, most of each 8×8 matrix would be wasted."""
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
"""The candidate numbers of threadgroups that share one tile's depth (split-K)."""
SHORTEST_SHARE = 64
"""The least depth in a split. With less, its partial sums would cost more than its products."""
MOVE_COST = 2 * SIDE
"""The cost of loading or storing a float, in multiply-adds."""
DISPATCH_COST = 4_000_000
"""The cost of the dispatch that adds the splits, in multiply-adds: about 3 µs of a base GPU."""


@dataclass(frozen=True)
class Work:
    """The sizes of a batch of matrix products."""

    batch: int
    rows: int
    columns: int
    depth: int

    def groups(self, tile: tuple[int, int], splits: int = 1) -> int:
        return self.batch * ceil_div(self.rows, tile[0]) * ceil_div(self.columns, tile[1]) * splits

    def cost(self, tile: tuple[int, int], splits: int = 1) -> int:
        """The cost in multiply-adds, counting staging, partial sums and what is wasted at the edges."""
        products = self.groups(tile) * self.depth * (tile[0] * tile[1] + MOVE_COST * sum(tile))
        partial_sums = 2 * MOVE_COST * splits * self.batch * self.rows * self.columns
        return products + (partial_sums + DISPATCH_COST if splits > 1 else 0)


def choose_tiling(work: Work, gpu: GpuLimits, knobs: Knobs) -> Tiling:
    """The cheapest tiling that fills the GPU.

    If none does, the one that would end first on the cores it uses.
    """

    def rank(tile: tuple[int, int], splits: int) -> tuple[bool, float]:
        idleness = max(gpu.busy_groups / work.groups(tile, splits), 1)
        products = work.cost(tile)
        return idleness > 1, products * idleness + work.cost(tile, splits) - products

    def best_splits(tile: tuple[int, int]) -> int:
        counts = (count for count in SPLITS if count == 1 or count * SHORTEST_SHARE <= work.depth)
        return min(counts, key=lambda count: rank(tile, count))

    # The sums may take a quarter of a thread's registers.
    fitting = [(m, n) for m, n in TILES if m * n <= Tiling.threads * gpu.registers // 4]
    ranked = sorted(fitting, key=lambda tile: rank(tile, best_splits(tile)))
    tiles = {f"{m}x{n}": (m, n) for m, n in (*ranked[:3], *sorted(fitting, key=work.cost)[:4])}
    m, n = tiles[knobs.pick("tile", next(iter(tiles)), tiles)]
    splits = knobs.pick("splits", best_splits((m, n)), (1, 2, 4, 8, 16))
    steps = [k for k in (8, 16, 32) if Tiling(m, n, k, 1).floats * FLOAT_BYTES <= gpu.cache_bytes]
    return Tiling(m, n, knobs.pick("depth", 16 if work.depth > SIDE else SIDE, steps), splits)
