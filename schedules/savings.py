"""What a memory limit or a cache asks of the compiler, and what the compiler did about it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size, Symbol


class Scratch(NamedTuple):
    """A kernel's bytes besides its operands: those that grow with its tensors, and those that do not."""

    growing: int = 0
    constant: int = 0


@dataclass(frozen=True)
class Budget:
    """The bytes that may be alive at once, as the graph passes estimate them.

    Attributes:
        sizes: The values of the open sizes at which it must hold.
        scratch: What each kernel took with no limit, by the name of its result.
        holds_inputs: Whether inputs count, because they are copied into the plan.
        may_loop: Whether the program may have loops, which tiles need.
        small_blocks: Whether kernels are scheduled for a smaller cache than there is, to save scratch.
    """

    nbytes: int
    sizes: Mapping[Symbol, int]
    scratch: Mapping[str, Scratch]
    holds_inputs: bool
    holds_outputs: bool
    may_loop: bool
    small_blocks: bool = False


class Cache(NamedTuple):
    """A request, in place of a budget, to tile only where that is faster.

    Each thread has `nbytes` of cache.
    """

    nbytes: int
    threads: int


class Tiling(NamedTuple):
    """One loop over tiles.

    Attributes:
        name: The tensor that the loop makes.
        nodes: Those that it computes for each tile, and never holds whole.
        tiles: How many there are.
        shape: A tile's shape with its halo, at the last of those nodes.
    """

    name: str
    nodes: tuple[str, ...]
    tiles: Size
    shape: Shape


@dataclass(frozen=True)
class Savings:
    """How a program saves memory.

    Attributes:
        recomputed: The nodes that are computed more than once.
        postponed: The nodes that run later than the graph's order has them.
        small_blocks: Whether kernels work in smaller blocks, which need less scratch.
        slowdown: The estimated time, as a multiple of that with nothing tiled or recomputed.
        peak_bytes: The estimate that was held against the budget.
        for_cache: Whether the tiles are there for speed, and no limit called for them.
    """

    tiled: tuple[Tiling, ...] = ()
    recomputed: tuple[str, ...] = ()
    postponed: tuple[str, ...] = ()
    small_blocks: bool = False
    slowdown: float = 1.0
    peak_bytes: int = 0
    for_cache: bool = False

    def at(self, sizes: Mapping[Symbol, int]) -> "Savings":
        """With numbers in place of open sizes."""
        tiled = (
            loop._replace(
                tiles=dims.evaluate(loop.tiles, sizes), shape=dims.evaluate_shape(loop.shape, sizes)
            )
            for loop in self.tiled
        )
        return replace(self, tiled=tuple(tiled))

    def rows(self) -> list[tuple[str, str]]:
        """A table for people: each loop by the tensor that it makes, and then the other means of saving."""
        rows = []
        for loop in self.tiled:
            through = f", through {_listed(loop.nodes)}" if loop.nodes else ""
            rows.append((loop.name, f"{loop.tiles} tiles of {'×'.join(map(str, loop.shape))}{through}"))
        others = ("recomputed", self.recomputed), ("postponed", self.postponed)
        rows += [(means, _listed(nodes)) for means, nodes in others if nodes]
        return rows + [("scratch", "kernels work in smaller blocks")] * self.small_blocks

    def __str__(self) -> str:
        aim = "stay in the cache" if self.for_cache else "meet the memory limit"
        title = f"To {aim}, at an estimated {self.slowdown:.2f}× the time"
        return "\n".join([title, *(f"  {what}: {how}" for what, how in self.rows())]) if self.rows() else ""


def _listed(nodes: tuple[str, ...]) -> str:
    return ", ".join(nodes) if len(nodes) < 4 else f"{len(nodes)} nodes from {nodes[0]} to {nodes[-1]}"


NO_SAVINGS = Savings()
