"""The register tile, which every matrix product and convolution is built on.

A tile keeps the sums for `rows` pixels by `vectors` vectors of output channels in registers. Each step of
the reduction loads the vectors of weights once, broadcasts each row's input, and applies the microkernel's
instruction to every pair. A *panel* is the slice of the weights that one tile's output channels need.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import LINE_BYTES
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.loops import Buffer
from tilery.schedules.cpu.microkernel import Microkernel
from tilery.schedules.machine import Machine

MAX_ROWS = 8
"""Each row needs a general register for its address."""
MAX_VECTORS = 8
TILES_OFFERED = 6
LOOP_CYCLES = 0.5
"""What a step costs beyond its arithmetic, whatever the tile, so that one with more sums wins."""
PADDING_CYCLES = 1.0
"""What a step pays for each unused vector of the last panel, which is stored and fetched with the others."""
LOAD_CYCLES = 1.0
"""A load in a step, as measured with AVX-512. A tile of one or two vectors waits for its broadcasts."""
FEW_REGISTERS = 16
"""With no more, as in AVX2, the good tiles are all of about one size, and those costs decide nothing."""
COLD_PIXELS = 48
"""The fewest pixels whose arithmetic takes longer than fetching its weights from main memory."""
INTERLEAVED = 2
"""The vectors that an epilogue takes at once, so that the latencies of an activation overlap."""
SHALLOW = 96
"""With fewer steps than this, writing the tile out is a large part of the work, and is unrolled."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    microkernel: Microkernel

    @property
    def lanes(self) -> int:
        return self.microkernel.lanes

    @property
    def width(self) -> int:
        """The output channels in a panel."""
        return self.vectors * self.lanes

    def panels(self, channels: int) -> int:
        return ceil_div(channels, self.width)

    def cycles(self, pixels: int, channels: int) -> float:
        """The estimated cycles for one step of the reduction over a block of outputs."""

        def step(vectors: int) -> float:
            busiest = max(self.rows * vectors, self.rows + vectors + 1) / self.microkernel.issue_width
            # Weights come from further away than inputs do, so of two equal tiles the taller wins.
            return max(busiest, self.microkernel.latency) + vectors / 8 + self.rows / 64

        whole, rest = divmod(ceil_div(channels, self.lanes), self.vectors)
        return ceil_div(pixels, self.rows) * (whole * step(self.vectors) + (step(rest) if rest else 0))

    def across(self, count: int | Expr, body: Callable[[Expr, int], None]) -> None:
        """Call `body(first, width)` over `count` columns: whole panels, and then what is left, in vectors."""
        vectors = loops.blocks_in(count, self.lanes)
        if isinstance(vectors, int):
            loops.in_vectors(vectors * self.lanes, self.width, body)
            return
        # One vector of few rows would wait for its own sums, so those get a width between.
        between = [self.vectors // 2 - 1] * (self.vectors > 5)
        done = tensors.size(0)
        for own in dict.fromkeys([self.vectors, *between, 1]):
            panels = loops.bind(tensors.divide(vectors - done, own)[0], "panels")
            with loops.serial(panels, "panel") as number:
                body((done + number * own) * self.lanes, own * self.lanes)
            done += panels * own

    def __str__(self) -> str:
        return f"tile {self.rows}×{self.width}{self.microkernel.note}"


def choose_tile(
    knobs: Knobs, microkernel: Microkernel, pixels: int, channels: int, whole: bool = False
) -> Tile:
    tiles = {f"{tile.rows}x{tile.vectors}": tile for tile in best_tiles(microkernel, pixels, channels, whole)}
    return tiles[knobs.pick("tile", next(iter(tiles)), tiles)]


@functools.cache
def best_tiles(microkernel: Microkernel, pixels: int, channels: int, whole: bool = False) -> list[Tile]:
    """The most promising tiles that fit in registers, best first, counting the work wasted at the edges.

    Args:
        whole: Only those whose one panel holds all the channels.
    """

    def waiting(tile: Tile, vectors: int) -> float:
        return max((tile.rows + vectors) * LOAD_CYCLES - tile.rows * vectors / microkernel.issue_width, 0)

    def cost(tile: Tile) -> float:
        unused = -ceil_div(channels, tile.lanes) % tile.vectors
        widths = [tile.vectors] * (tile.panels(channels) - 1) + [tile.vectors - unused]
        overhead = sum(LOOP_CYCLES + waiting(tile, vectors) for vectors in widths) + unused * PADDING_CYCLES
        has_room = microkernel.registers > FEW_REGISTERS
        return tile.cycles(pixels, channels) + has_room * ceil_div(pixels, tile.rows) * overhead

    return sorted(fitting_tiles(microkernel, channels, whole), key=cost)[:TILES_OFFERED]


def fitting_tiles(microkernel: Microkernel, channels: int, whole: bool = False) -> list[Tile]:
    widest = min(MAX_VECTORS, ceil_div(channels, microkernel.lanes))
    return [
        Tile(rows, vectors, microkernel)
        for vectors in range(widest if whole else 1, widest + 1)
        for rows in range(1, MAX_ROWS + 1)
        if rows * vectors + (vectors if rows > 1 else 0) + 1 <= microkernel.registers
    ]


def choose_splits(knobs: Knobs, machine: Machine, blocks: int, panels: int, setup: float) -> int:
    """Into how many tasks to cut each block's panels, so that threads get even shares.

    Args:
        setup: What each task spends on its input before multiplying, in units of one panel's time.
    """

    def time(splits: int) -> float:
        return -(-blocks * splits // machine.threads) * (ceil_div(panels, splits) + setup)

    default = min(range(1, min(panels, machine.threads) + 1), key=time)
    return knobs.pick("splits", default, (min(n, panels) for n in (1, machine.threads, 2 * machine.threads)))


class Sums:
    """A tile's accumulators for a panel of `channels`, which may be narrower than the tile.

    Args:
        start: What each vector of a row starts from, if not zero.
        steps: The scalar for each row and the vector for each vector, which finished sums are multiplied by.
    """

    def __init__(
        self,
        tile: Tile,
        channels: int,
        start: Callable[[int], Expr] | None = None,
        steps: tuple[Callable[[int], Expr], Callable[[int], Expr]] | None = None,
    ) -> None:
        self.tile, self.channels, self._steps = tile, channels, steps
        self.vectors = ceil_div(channels, tile.lanes)
        self._sums = [[tile.microkernel.accumulator() for _ in range(self.vectors)] for _ in range(tile.rows)]
        for vector, value in enumerate(map(start, range(self.vectors)) if start else ()):
            value = loops.bind(value)
            for sums in self._sums:
                sums[vector].set(value)

    def add(self, inputs: Buffer, rows: Sequence[Expr], weights: Buffer, start: Expr) -> None:
        """One step: the inputs at each offset in `rows`, times the panel's weights at `start`."""
        microkernel = self.tile.microkernel
        span = microkernel.lanes * microkernel.depth
        panel = [loops.bind(microkernel.load(weights, start + v * span), "w") for v in range(self.vectors)]
        for offset, sums in zip(rows, self._sums, strict=True):
            x = loops.bind(microkernel.broadcast(inputs, offset), "x")
            for w, total in zip(panel, sums, strict=True):
                microkernel.accumulate(total, x, w)

    @property
    def registers(self) -> list[loops.Register]:
        return [total for row in self._sums for total in row]

    def copy_to(self, buffer: Buffer, start: Expr, adding: bool = False, pitch: int = 0) -> None:
        """Write the rows as float32, `pitch` apart: by default, the tile's width."""
        self.write_rows(
            buffer, [start + row * (pitch or self.tile.width) for row in range(self.tile.rows)], adding
        )

    def write_rows(self, buffer: Buffer, starts: Sequence[Expr], adding: bool) -> None:
        lanes, steps = self.tile.lanes, self._steps
        columns = [loops.bind(steps[1](v)) for v in range(self.vectors)] if steps else []
        for row, (start, sums) in enumerate(zip(starts, self._sums, strict=True)):
            step = steps and loops.bind(tirx.Broadcast(steps[0](row), lanes))
            for v, total in enumerate(sums):
                at, value = (
                    loops.vector(start + v * lanes, lanes),
                    self.tile.microkernel.to_float(total.total()),
                )
                value = loops.bind(value * columns[v]) * step if steps else value
                loops.store(buffer, at, value + loops.load(buffer, at) if adding else value)

    def finish(
        self,
        first: Expr,
        count: int | Expr,
        depth: int,
        write: Callable[[Expr, Expr, Expr], None],
        wanted: Callable[[Expr], Expr] = lambda _: True,
    ) -> None:
        """Call `write(pixel, channel, sum)` for the tile's pixels that are below `count` and `wanted`."""
        tile = self.tile
        done = loops.allocate(tile.rows * tile.width, "done")
        self.copy_to(done, 0)
        with (loops.unrolled if tile.microkernel.steps(depth) < SHALLOW else loops.serial)(
            tile.rows, "row"
        ) as row:

            def write_row() -> None:
                loops.each_lane(
                    self.channels,
                    INTERLEAVED * tile.lanes,
                    lambda channel: write(first + row, channel, loops.load(done, row * tile.width + channel)),
                    loops.unrolled,
                )

            exact = isinstance(count, int) and count % tile.rows == 0
            inside = exact or first + row < tensors.size(count)
            loops.branch(inside, lambda: loops.branch(wanted(first + row), write_row))


def rows_from(tile: Tile, first: Expr, count: int | Expr) -> list[Expr]:
    """A tile's pixels. Past the end they repeat the last one, so that no size needs code of its own."""
    if isinstance(count, int) and count % tile.rows == 0:
        return [first + row for row in range(tile.rows)]
    return [tirx.min(first + row, tensors.size(count) - 1) for row in range(tile.rows)]


def each_panel(
    tile: Tile,
    channels: int,
    groups: int,
    split: Expr,
    splits: int,
    body: Callable[[Expr, Expr, Expr, int], None],
    before: Callable[[Expr], None] = lambda _: None,
) -> None:
    """Call `body(panel, group, first channel, channels)` for one task's share of all groups' panels.

    Args:
        before: Called first with the panel, for code that need not be repeated for a narrower last one.
    """
    panels, total = tile.panels(channels), tile.panels(channels) * groups
    first, last = (tensors.divide(part * total, splits)[0] for part in (split, split + 1))
    with loops.serial(total // splits if total % splits == 0 else last - first, "panel") as step:
        panel = loops.bind(first + step, "panel")
        before(panel)
        group, within = tensors.unravel(panel, (groups, panels))
        start, whole, rest = group * channels + within * tile.width, *divmod(channels, tile.width)
        loops.branch(
            within < whole if whole and rest else not rest,
            lambda: body(panel, group, start, tile.width),
            lambda: body(panel, group, start, rest),
        )


def prefetch_next(tile: Tile, weights: Buffer, following: Expr, progress: Expr, passes: int) -> None:
    """Prefetch the next panel, at `following`, spread evenly over the `passes` through the present one.

    Args:
        progress: The values of the reduction that are done, over all passes.
    """
    share, microkernel = ceil_div(tile.width, passes), tile.microkernel
    for line in range(0, share * microkernel.depth, LINE_BYTES // microkernel.weights.bytes):
        loops.prefetch(weights, following + progress * share + line)
