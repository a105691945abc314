"""Slabs: the parts of a panel that is too deep for the cache.

All of a block's tiles take one slab before any takes the next, and their sums wait in scratch meanwhile.
"""

from collections.abc import Callable, Sequence

from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.tile import Sums, Tile
from tilery.schedules.machine import Machine


def choose_slabs(knobs: Knobs, machine: Machine, tile: Tile, depth: int, options: Sequence[int]) -> int:
    """The fewest with which a slab, and the next as it is prefetched, leave half the cache to the input."""
    panel_bytes = depth * tile.width * tile.microkernel.weights.bytes
    fitting = (count for count in options if panel_bytes // count <= machine.cache_bytes // 4)
    return knobs.pick("slabs", next(fitting, options[-1]), options)


def slabs_note(slabs: int) -> str:
    """The suffix of a schedule's description."""
    return f", {slabs} slabs" * (slabs > 1)


class PausedSums:
    """The sums of a block's tiles between slabs, in their own type. Construct it where a task begins."""

    def __init__(self, kernel: Kernel, tile: Tile, tiles: int, slabs: int) -> None:
        self._tile, self._slabs = tile, slabs
        size = tiles * tile.rows * tile.width
        self._buffer = kernel.scratch(size, "paused", tile.microkernel.sum_type) if slabs > 1 else None

    def around(
        self, sums: Sums, number: Expr, slab: Expr, add: Callable[[], None], finish: Callable[[], None]
    ) -> None:
        """Resume the sums of the tile of that `number` and `add` a slab. Then pause them, or `finish`."""
        tile = self._tile
        places = [
            (loops.vector(number * (tile.rows * tile.width) + at * tile.lanes, tile.lanes), total)
            for at, total in enumerate(sums.registers)
        ]

        def resume() -> None:
            for at, total in places:
                total.set(loops.load(self._buffer, at))

        def pause() -> None:
            for at, total in places:
                loops.store(self._buffer, at, total.total())

        loops.branch(slab > 0, resume)
        add()
        loops.branch(slab < self._slabs - 1, pause, finish)
