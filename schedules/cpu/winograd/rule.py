"""Winograd convolution, for any layer that polyphase decomposition gives stride 1 and a small kernel.

The output is cut into cells. A task takes a block of cells from input transform, through one matrix
product for each point, to output transform, while all of it stays in cache. Each of a layer's groups
has tasks of its own.
"""

from functools import partial

from tvm import tirx

from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import (
    Sums,
    each_panel,
    prefetch_next,
)
from tilery.schedules.cpu.winograd.cells import SKEW, Cells, Points
from tilery.schedules.cpu.winograd.polyphase import Regroup, forms_of, phases
from tilery.schedules.cpu.winograd.tiling import (
    Tiling,
    choose_tiling,
    direct_cycles,
    estimates,
    skips_zeros,
    zero_ends,
)
from tilery.schedules.cpu.winograd.transforms import TransformWeights
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

LEAST_GROUP = 4
"""The fewest input channels in a group. Fewer leave most of each transformed vector empty."""
MOST_OPEN_DILATION = 4
WORTHWHILE = 0.85
"""The most time that it may take, as a share of direct convolution's. A smaller gain does not repay
larger weights and rounding errors."""
HANDICAPS = {4: 1.0, 6: 1.04, 8: 1.12}
"""A factor on the estimated time of each transform size, so that the smaller, more exact one wins a tie."""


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
        first, last = map(tensors.size, zero_ends(axis))
        zeros = tirx.Select(at == 0, first, tirx.Select(at == side - 1, last, tensors.size(0)))
        conditions.append((zeros >> (q * axis.inputs + p)) & 1 == 0)
    return tirx.all(*conditions)


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition, Conv, ConvTranspose)
    if definition.plain_sums:
        raise Declined(definition.plain_sums)
    if layer.groups > 1 and layer.depth < LEAST_GROUP:
        raise Declined("its groups are too thin to repay the transforms")
    if (
        max(layer.window.dilation) > MOST_OPEN_DILATION
        and dims.fixed(layer.size) is None
        and not knobs.insists
    ):
        raise Declined("at a small size, its wide dilation would leave most of each cell empty")
    if not (forms := forms_of(definition, layer)):
        raise Declined("no polyphase decomposition gives it a small window with stride 1")
    least = {name: min(estimates(layer, form, machine).values()) for name, form in forms.items()}
    if min(least.values()) > WORTHWHILE * direct_cycles(layer, machine) and not knobs.insists:
        raise Declined("the direct algorithm is about as fast on so few pixels or channels")
    name = knobs.pick("form", min(least, key=least.__getitem__), forms)
    form, cycles = forms[name], estimates(layer, forms[name], machine)
    cells = Cells(
        layer, form, knobs.pick("side", min(cycles, key=lambda side: cycles[side] * HANDICAPS[side]), cycles)
    )
    tiling = choose_tiling(knobs, cells, machine)
    is_plain = phases(form) == (1, 1) and not layer.is_transposed
    regrouping = (
        () if is_plain and len(layer.slides) == 2 else (Regroup(form, layer.is_transposed, layer.groups),)
    )
    panels = PackPanels(tiling.tile.width, layer.groups * tiling.outputs[0])
    packing = tiling.tile.microkernel.panel_packing(panels, TransformWeights(*cells.sides))
    sizes = dict.fromkeys(f"F({m},{axis.taps})" for m, axis in zip(cells.sizes, form, strict=True))
    decomposed = "" if is_plain else " on {}→{} phases".format(*phases(form))
    return Schedule(
        f"Winograd {'×'.join(sizes)}{decomposed}, {tiling.tile}, block {tiling.block}",
        partial(_emit, tiling),
        {definition.weight: (*layer.trimming, *regrouping, *packing)},
    )


def _emit(tiling: Tiling, kernel: Kernel) -> None:
    cells, tile, block, (groups, channels) = tiling.cells, tiling.tile, tiling.block, tiling.outputs
    layout = PixelLayout.of(tile.microkernel, cells.depth)
    panels = kernel.weights_as(tile.microkernel.weights)
    total, depth, skips = dims.volume(cells.grid), layout.padded, skips_zeros(tiling)
    run = cells.layer.planes * cells.layer.depth if skips else depth
    data_step, product_step = block * depth + SKEW, block * tile.width + SKEW
    order = 1 if tiling.by_group else -1
    tasks = [tiling.splits, *[cells.layer.groups, dims.ceil_div(total, block)][::order]]

    with kernel.parallel_loop(tasks, cells.layer.flops) as (split, *task):
        own_group, number = task[::order]
        first_panel = own_group * (groups * tile.panels(channels))
        data = kernel.scratch(cells.points * data_step, "data", layout.type.dtype)
        products = kernel.scratch(cells.points * product_step, "products")
        first = number * block
        count = loops.block_extent(first, block, total)
        with loops.serial(count, "cell") as cell:
            transformed = Points(data, cell * depth, data_step, layout.type)
            cells.transform_input(kernel, cells.locate(first + cell, own_group), transformed)
            if layout.has_padding:
                with loops.serial(cells.points, "point") as point:
                    layout.pad(data, transformed.at(point, 0))

        def multiply(panel: Expr, group: Expr, first_channel: Expr, width: int) -> None:
            # The rows of a last tile that lie past `count` hold stale scratch, and are never read back.
            with loops.apart(), loops.serial(cells.points, "point") as point:
                weights = ((first_panel + panel) * cells.points + point) * depth * tile.width
                with loops.serial(loops.blocks_in(count, tile.rows), "tile") as step:
                    origin = loops.bind(point * data_step + step * tile.rows * depth, "origin")
                    sums = Sums(tile, width)
                    with loops.serial(depth // run, "phase") as phase:

                        def add_phase() -> None:
                            with tile.microkernel.each_step(run) as within:
                                k = phase * run + within
                                rows = [origin + k + row * depth for row in range(tile.rows)]
                                sums.add(data, rows, panels, weights + k * tile.width)
                                if tiling.prefetch:
                                    following = weights + (depth + phase * run) * tile.width
                                    passes = block // tile.rows
                                    prefetch_next(tile, panels, following, step * run + within, passes)

                        loops.branch(_is_multiplied(cells, point, group, phase) if skips else True, add_phase)
                    sums.copy_to(products, point * product_step + step * tile.rows * tile.width)
            with loops.serial(count, "cell") as cell:
                place = cells.locate(first + cell, own_group)
                points = Points(products, cell * tile.width, product_step)
                if tiling.mixed:
                    cells.finish_all_phases(kernel, place, points)
                else:
                    cells.finish_phase(kernel, place, points, group, first_channel - group * channels, width)

        each_panel(tile, channels, groups, split, tiling.splits, multiply)
