"""Winograd's blocking, and the cost model that chooses among its variants. Costs are for one group."""

import functools
import itertools
import math
from dataclasses import dataclass

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import ceil_div
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer, live_share
from tilery.schedules.cpu import scaling, taps
from tilery.schedules.cpu.blocking import even_block
from tilery.schedules.cpu.microkernel import Microkernel, Operands
from tilery.schedules.cpu.product import UNFOLDING_CYCLES
from tilery.schedules.cpu.tile import (
    Tile,
    best_tiles,
    choose_splits,
    choose_tile,
)
from tilery.schedules.cpu.winograd.cells import Cells
from tilery.schedules.cpu.winograd.polyphase import Axis, Form, phases
from tilery.schedules.cpu.winograd.transforms import SIDES, noise_gain
from tilery.schedules.machine import FLOAT_BYTES, Machine

TRANSFORM_CYCLES = 3.5
"""Cycles to transform one vector of one point, in or out."""
GATHER_CYCLES = 1.0
"""Cycles to copy one value of an input with few channels."""
MEMORY_BYTES_PER_CYCLE = 5
"""The rate at which weights arrive from main memory when a run first needs them."""
REREAD_SHARE = 0.6
"""The share of that time that each further block pays again, if the weights outgrow the core's cache."""
SKIPPED_DEPTH = 16
"""With fewer channels in a phase, multiplying by its zero weights is faster than branching around them."""
MAX_SCRATCH = 2**20
"""Bytes. Each thread adds this to the plan, and only tuning may find that more is worth it."""
PIXELS = 48**2
"""The pixels that the cost model assumes for an output whose size is open."""


@dataclass(frozen=True)
class Tiling:
    """A panel has channels of one output phase, or if `mixed`, all channels of all of them.

    With `by_group`, tasks go through the image once for each group, so that its weights stay in cache.
    """

    cells: Cells
    mixed: bool
    tile: Tile
    block: int
    splits: int
    prefetch: bool
    by_group: bool

    @property
    def outputs(self) -> tuple[int, int]:
        return _outputs(self.cells, self.mixed)


def _outputs(cells: Cells, mixed: bool) -> tuple[int, int]:
    """The groups of panels, and the channels in each."""
    count = phases(cells.form)[1]
    return (1, count * cells.layer.channels) if mixed else (count, cells.layer.channels)


def _count(cells: Cells) -> int:
    outputs = math.prod(cells.sizes) * phases(cells.form)[1]
    return dims.typical(dims.volume(cells.grid), max(PIXELS // outputs, 1))


def transformed_bytes(cells: Cells, microkernel: Microkernel) -> int:
    count = cells.points * cells.depth * math.prod(_outputs(cells, False))
    return count * microkernel.weights.bytes


def choose_tiling(knobs: Knobs, cells: Cells, machine: Machine, microkernel: Microkernel) -> Tiling:
    count, outputs = _count(cells), phases(cells.form)[1]
    weight_bytes = transformed_bytes(cells, microkernel)
    mixed = outputs > 1 and 2 * cells.layer.channels <= microkernel.lanes and outputs <= 8
    groups, channels = _outputs(cells, mixed)
    tile = choose_tile(knobs, microkernel, count, channels, whole=mixed)
    cell_bytes = cells.points * (cells.depth * microkernel.inputs.bytes + tile.width * FLOAT_BYTES)
    # Weights that outgrow the cache are read again for each block, so larger blocks then pay.
    is_cold = machine.outgrows_cache(weight_bytes)
    fitting = machine.cache_bytes // (1 if is_cold else 4) // (cell_bytes * tile.rows)
    tiles = ceil_div(count, tile.rows)
    allowed = max(MAX_SCRATCH // (cell_bytes * tile.rows), 1)
    default = even_block(tiles, min(max(fitting, 4 if is_cold else 1), 6, allowed))
    block = knobs.pick("block", default, (even_block(tiles, most) for most in (1, 2, 3, 4, 6, 9, 12)))
    setup = 2 * TRANSFORM_CYCLES / tile.width
    blocks = cells.layer.groups * ceil_div(tiles, block)
    splits = choose_splits(knobs, machine, blocks, groups * tile.panels(channels), setup)
    by_group = machine.outgrows_cache(cells.layer.groups * weight_bytes)
    return Tiling(cells, mixed, tile, block * tile.rows, splits, knobs.flag("prefetch", by_group), by_group)


@functools.cache
def zero_ends(axis: Axis) -> list[int]:
    """For the first and the last point, a bit for each pair of phases whose weights there are zero.

    Those two points see only the first and the last tap.
    """
    pairs = list(itertools.product(range(axis.outputs), range(axis.inputs)))
    return [
        sum(axis.is_zero(*pair, tap) << bit for bit, pair in enumerate(pairs)) for tap in (0, axis.taps - 1)
    ]


def skips_zeros(tiling: Tiling) -> bool:
    """Whether to skip the input phases whose transformed weights are zero. Each must be whole steps."""
    depth = tiling.cells.layer.depth
    is_deep = depth >= SKIPPED_DEPTH and depth % tiling.tile.microkernel.depth == 0
    return is_deep and not tiling.mixed and any(any(zero_ends(axis)) for axis in tiling.cells.form)


def _share_multiplied(tiling: Tiling) -> float:
    if not skips_zeros(tiling):
        return 1
    return math.prod(
        1 - sum(map(int.bit_count, zero_ends(axis)[:side])) / (side * axis.inputs * axis.outputs)
        for axis, side in zip(tiling.cells.form, tiling.cells.sides, strict=True)
    )


def _overlapped(arithmetic: float, weight_bytes: float) -> float:
    memory = weight_bytes / MEMORY_BYTES_PER_CYCLE
    return max(arithmetic, memory) + min(arithmetic, memory) / 4


def _cycles(tiling: Tiling, machine: Machine) -> float:
    cells, tile, (groups, channels) = tiling.cells, tiling.tile, tiling.outputs
    count = _count(cells)
    share = _share_multiplied(tiling)
    inputs = phases(cells.form)[0] * cells.layer.planes
    products = (
        share * cells.points * tile.microkernel.steps(cells.depth) * groups * tile.cycles(count, channels)
    )
    gathers = cells.gathers(tile.lanes)
    vectors = (
        ceil_div(cells.depth, tile.lanes) if gathers else inputs * ceil_div(cells.layer.depth, tile.lanes)
    )
    vectors += groups * ceil_div(channels, tile.lanes)
    transforms = count * cells.points * (vectors * TRANSFORM_CYCLES + gathers * cells.depth * GATHER_CYCLES)
    if tile.microkernel.operands is Operands.SCALED:
        row = ceil_div(cells.depth, tile.lanes) * scaling.CYCLES + scaling.ROW_CYCLES
        transforms += count * cells.points * row
    weight_bytes = transformed_bytes(cells, tile.microkernel)
    repacking = weight_bytes / MEMORY_BYTES_PER_CYCLE if cells.layer.repacks else 0
    reads = 1 + machine.outgrows_cache(weight_bytes) * REREAD_SHARE * ((count - 1) // tiling.block)
    return _overlapped(products, reads * share * weight_bytes) + transforms + repacking


def direct_cycles(layer: Layer, microkernel: Microkernel) -> float:
    pixels = dims.typical(dims.volume((layer.batch, *layer.size)), PIXELS)
    steps = microkernel.steps(layer.depth)
    is_skipping = layer.is_transposed or taps.pays(layer)
    used = layer.planes * layer.taps * live_share(layer.slides if is_skipping else layer.slides[:-2])
    step = best_tiles(microkernel, pixels, layer.channels)[0].cycles(pixels, layer.channels)
    if layer.is_transposed:
        arithmetic = used * steps * step
    else:
        narrow = pixels * layer.channels * ceil_div(steps, microkernel.lanes) / microkernel.issue_width
        arithmetic = used * min(steps * step, narrow)
    return _overlapped(arithmetic, microkernel.packed_bytes(layer.weight_bytes) / layer.groups)


def unfolded_cycles(layer: Layer, scaled: Microkernel) -> float:
    """For a matrix product over windows that are unfolded and scaled."""
    pixels = dims.typical(dims.volume((layer.batch, *layer.size)), PIXELS)
    vectors = pixels * layer.planes * layer.taps * ceil_div(layer.depth, scaled.lanes)
    return direct_cycles(layer, scaled) + vectors * UNFOLDING_CYCLES


@functools.lru_cache(maxsize=1024)
def estimates(layer: Layer, form: Form, machine: Machine, microkernel: Microkernel) -> dict[int, float]:
    """The cycles for each side that leaves two outputs or more in a cell, and is exact enough."""
    options = [Cells(layer, form, side) for side in SIDES if side > max(axis.taps for axis in form)]
    return {
        cells.side: _cycles(choose_tiling(Knobs(), cells, machine, microkernel), machine)
        for cells in options
        if microkernel.operands is not Operands.SCALED or _scaled_error(cells) <= scaling.MOST_ERROR
    }


def _scaled_error(cells: Cells) -> float:
    gains = (noise_gain(side, axis.taps) for side, axis in zip(cells.sides, cells.form, strict=True))
    return scaling.error(cells.depth) * math.prod(gains)
