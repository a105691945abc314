"""Winograd convolution, for any layer that `polyphase` can give stride 1 and a small kernel.

The output is cut into cells. A task takes a block of cells from input transform, through one matrix
product for each point, to output transform, while all of it stays in cache. Each of a layer's groups
has tasks of its own, and costs are counted for one.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.convolution import Layer, even_block
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.machine import FLOAT_BYTES, Machine
from tilery.schedules.cpu.tile import (
    Sums,
    Tile,
    best_tiles,
    choose_splits,
    choose_tile,
    each_panel,
    prefetch_next,
)
from tilery.schedules.cpu.winograd.cells import Cells, Points
from tilery.schedules.cpu.winograd.polyphase import Axis, Form, Regroup, forms_of, phases
from tilery.schedules.cpu.winograd.transforms import SIDES, TransformWeights
from tilery.schedules.definition import Definition

TRANSFORM_CYCLES = 3.5
"""To transform one vector of one point, in or out."""
GATHER_CYCLES = 1.0
"""To copy one value of an input with few channels."""
MEMORY_BYTES_PER_CYCLE = 5
"""At which weights arrive when a run first needs them."""
REREAD_SHARE = 0.6
"""Of that time, for each further block, if they have outgrown the core's own cache."""
SKEW = 16
"""Values between the points of the scratch, so that a power of two does not put them in one cache set."""
SKIPPED_DEPTH = 16
"""A phase with fewer channels is multiplied by its zeros sooner than it is skipped."""
LEAST_GROUP = 4
"""Input channels. Fewer leave most of each transformed vector empty."""
WORTHWHILE = 0.85
"""Of the direct time. A smaller gain does not repay larger weights and rounding errors."""
HANDICAPS = {4: 1.0, 6: 1.04, 8: 1.12}
"""By side, on the same grounds: of two that are about as fast, the smaller is taken."""
MAX_SCRATCH = 2**20
"""Bytes. Each thread adds this to the plan, and only tuning may find that more is worth it."""
PIXELS = 48**2
"""Assumed of an output whose size is open."""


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


def _weight_bytes(cells: Cells) -> int:
    return cells.points * cells.depth * math.prod(_outputs(cells, False)) * FLOAT_BYTES


def _is_cold(cells: Cells, machine: Machine) -> bool:
    return _weight_bytes(cells) > machine.cache_bytes // 2


def choose_tiling(knobs: Knobs, cells: Cells, machine: Machine) -> Tiling:
    count, outputs = _count(cells), phases(cells.form)[1]
    mixed = outputs > 1 and 2 * cells.layer.channels <= machine.lanes and outputs <= 8
    groups, channels = _outputs(cells, mixed)
    tile = choose_tile(knobs, machine, count, channels, whole=mixed)
    cell_bytes = cells.points * (cells.depth + tile.width) * FLOAT_BYTES
    # Weights that outgrow the cache are read again for each block, so larger blocks then pay.
    is_cold = _is_cold(cells, machine)
    fitting = machine.cache_bytes // (1 if is_cold else 4) // (cell_bytes * tile.rows)
    tiles = -(-count // tile.rows)
    allowed = max(MAX_SCRATCH // (cell_bytes * tile.rows), 1)
    default = even_block(tiles, min(max(fitting, 4 if is_cold else 1), 6, allowed))
    block = knobs.pick("block", default, (even_block(tiles, most) for most in (1, 2, 3, 4, 6, 9, 12)))
    setup = 2 * TRANSFORM_CYCLES / tile.width
    blocks = cells.layer.groups * -(-tiles // block)
    splits = choose_splits(knobs, machine, blocks, groups * tile.panels(channels), setup)
    by_group = cells.layer.groups * _weight_bytes(cells) > machine.cache_bytes // 2
    return Tiling(cells, mixed, tile, block * tile.rows, splits, knobs.flag("prefetch", by_group), by_group)


@functools.cache
def _zero_ends(axis: Axis) -> list[int]:
    """For the first and the last point, a bit for each pair of phases whose weights there are zero.

    Those two points see only the first and the last tap.
    """
    pairs = list(itertools.product(range(axis.outputs), range(axis.inputs)))
    return [
        sum(axis.is_zero(*pair, tap) << bit for bit, pair in enumerate(pairs)) for tap in (0, axis.taps - 1)
    ]


def _skips(tiling: Tiling) -> bool:
    is_deep = tiling.cells.layer.depth >= SKIPPED_DEPTH
    return is_deep and not tiling.mixed and any(any(_zero_ends(axis)) for axis in tiling.cells.form)


def _share_multiplied(tiling: Tiling) -> float:
    if not _skips(tiling):
        return 1
    return math.prod(
        1 - sum(map(int.bit_count, _zero_ends(axis)[:side])) / (side * axis.inputs * axis.outputs)
        for axis, side in zip(tiling.cells.form, tiling.cells.sides, strict=True)
    )


def _is_multiplied(cells: Cells, point: Expr, output: Expr, phase: Expr) -> Expr:
    conditions = []
    for axis, side, at, q, p in zip(
        cells.form,
        cells.sides,
        tensors.unravel(point, cells.sides),
        tensors.unravel(output, [axis.outputs for axis in cells.form]),
        tensors.unravel(phase, [axis.inputs for axis in cells.form]),
        strict=True,
    ):
        first, last = map(tensors.size, _zero_ends(axis))
        zeros = tirx.Select(at == 0, first, tirx.Select(at == side - 1, last, tensors.size(0)))
        conditions.append((zeros >> (q * axis.inputs + p)) & 1 == 0)
    return tirx.all(*conditions)


def _overlapped(arithmetic: float, weight_bytes: float) -> float:
    memory = weight_bytes / MEMORY_BYTES_PER_CYCLE
    return max(arithmetic, memory) + min(arithmetic, memory) / 4


def _cycles(tiling: Tiling, machine: Machine) -> float:
    cells, tile, (groups, channels) = tiling.cells, tiling.tile, tiling.outputs
    count, share, inputs = _count(cells), _share_multiplied(tiling), phases(cells.form)[0]
    products = share * cells.points * cells.depth * groups * tile.cycles(count, channels)
    gathers = cells.gathers(tile.lanes)
    vectors = -(-cells.depth // tile.lanes) if gathers else inputs * -(-cells.layer.depth // tile.lanes)
    vectors += groups * -(-channels // tile.lanes)
    transforms = count * cells.points * (vectors * TRANSFORM_CYCLES + gathers * cells.depth * GATHER_CYCLES)
    repacking = _weight_bytes(cells) / MEMORY_BYTES_PER_CYCLE if cells.layer.repacks else 0
    reads = 1 + _is_cold(cells, machine) * REREAD_SHARE * ((count - 1) // tiling.block)
    return _overlapped(products, reads * share * _weight_bytes(cells)) + transforms + repacking


def _direct_cycles(layer: Layer, machine: Machine) -> float:
    pixels = dims.typical(dims.volume((layer.batch, *layer.size)), PIXELS)
    step = best_tiles(machine, pixels, layer.channels)[0].cycles(pixels, layer.channels)
    if layer.is_transposed:
        arithmetic = layer.taps * layer.depth * step / math.prod(layer.window.stride)
    else:
        narrow = pixels * layer.channels * -(-layer.depth // machine.lanes) / 2
        arithmetic = layer.taps * min(layer.depth * step, narrow)
    return _overlapped(arithmetic, layer.weight_bytes / layer.groups)


@functools.lru_cache(maxsize=1024)
def _estimates(layer: Layer, form: Form, machine: Machine) -> dict[int, float]:
    """The cycles for each side that leaves two outputs or more in a cell."""
    sides = [side for side in SIDES if side > max(axis.taps for axis in form)]
    return {
        side: _cycles(choose_tiling(Knobs(), Cells(layer, form, side), machine), machine) for side in sides
    }


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition, Conv, ConvTranspose)
    if layer.groups > 1 and layer.depth < LEAST_GROUP:
        raise Declined("its groups are too thin to repay the transforms")
    if not (forms := forms_of(definition, layer)):
        raise Declined("no phases turn its window into a small one with stride 1")
    least = {name: min(_estimates(layer, form, machine).values()) for name, form in forms.items()}
    if min(least.values()) > WORTHWHILE * _direct_cycles(layer, machine) and not knobs.insists:
        raise Declined("the direct algorithm is about as fast on so few pixels or channels")
    name = knobs.pick("form", min(least, key=least.__getitem__), forms)
    form, cycles = forms[name], _estimates(layer, forms[name], machine)
    cells = Cells(
        layer, form, knobs.pick("side", min(cycles, key=lambda side: cycles[side] * HANDICAPS[side]), cycles)
    )
    tiling = choose_tiling(knobs, cells, machine)
    is_plain = phases(form) == (1, 1) and not layer.is_transposed
    regrouping = () if is_plain else (Regroup(form, layer.is_transposed, layer.groups),)
    sizes = dict.fromkeys(f"F({m},{axis.taps})" for m, axis in zip(cells.sizes, form, strict=True))
    dealt = "" if is_plain else " on {}→{} phases".format(*phases(form))
    return Schedule(
        f"Winograd {'×'.join(sizes)}{dealt}, {tiling.tile}, block {tiling.block}",
        partial(_emit, tiling),
        (
            *regrouping,
            PackPanels(tiling.tile.width, layer.groups * tiling.outputs[0]),
            TransformWeights(*cells.sides),
        ),
    )


def _emit(tiling: Tiling, kernel: Kernel) -> None:
    cells, tile, block, (groups, channels) = tiling.cells, tiling.tile, tiling.block, tiling.outputs
    total, depth, skips = dims.volume(cells.grid), cells.depth, _skips(tiling)
    run = cells.layer.depth if skips else depth
    data_step, product_step = block * depth + SKEW, block * tile.width + SKEW
    order = 1 if tiling.by_group else -1
    tasks = [tiling.splits, *[cells.layer.groups, dims.ceil_div(total, block)][::order]]

    with kernel.phase(tasks, cells.layer.flops) as (split, *task):
        own_group, number = task[::order]
        first_panel = own_group * (groups * tile.panels(channels))
        data = kernel.scratch(cells.points * data_step, "data")
        products = kernel.scratch(cells.points * product_step, "products")
        first = number * block
        count = loops.block_extent(first, block, total)
        with loops.serial(count, "cell") as cell:
            cells.transform_input(
                kernel, cells.locate(first + cell, own_group), Points(data, cell * depth, data_step)
            )

        def multiply(panel: Expr, group: Expr, first_channel: Expr, width: int) -> None:
            # The rows of a last tile that lie past `count` hold stale scratch, and are never read back.
            with loops.apart(), loops.serial(cells.points, "point") as point:
                weights = ((first_panel + panel) * cells.points + point) * depth * tile.width
                with loops.serial(loops.blocks_in(count, tile.rows), "tile") as step:
                    origin = loops.bind(point * data_step + step * tile.rows * depth, "origin")
                    sums = Sums(tile, width)
                    with loops.serial(depth // run, "phase") as phase:

                        def add_phase() -> None:
                            with loops.serial(run, "k") as within:
                                k = phase * run + within
                                rows = [origin + k + row * depth for row in range(tile.rows)]
                                sums.add(data, rows, kernel.weights, weights + k * tile.width)
                                if tiling.prefetch:
                                    following = weights + (depth + phase * run) * tile.width
                                    passes = block // tile.rows
                                    prefetch_next(
                                        tile, kernel.weights, following, step * run + within, passes
                                    )

                        loops.branch(_is_multiplied(cells, point, group, phase) if skips else True, add_phase)
                    sums.copy_to(products, point * product_step + step * tile.rows * tile.width)
            with loops.serial(count, "cell") as cell:
                place, points = (
                    cells.locate(first + cell, own_group),
                    Points(products, cell * tile.width, product_step),
                )
                if tiling.mixed:
                    cells.finish_all_phases(kernel, place, points)
                else:
                    cells.finish_phase(kernel, place, points, group, first_channel - group * channels, width)

        each_panel(tile, channels, groups, split, tiling.splits, multiply)
