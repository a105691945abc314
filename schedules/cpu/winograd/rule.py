"""Winograd convolution, for any layer that polyphase decomposition gives stride 1 and a small kernel.

The output is cut into cells. A task takes a block of cells from input transform, through one matrix
product for each point, to output transform, while all of it stays in cache. Each of a layer's groups
has tasks of its own.
"""

import math
from dataclasses import replace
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
from tilery.schedules.cpu import scaling
from tilery.schedules.cpu.blocking import skewed
from tilery.schedules.cpu.instructions import float32, microkernel_for, offered
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Microkernel, Operands
from tilery.schedules.cpu.product import scaled_unfolding
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import (
    each_panel,
    prefetch_next,
)
from tilery.schedules.cpu.weights import Weights, packing
from tilery.schedules.cpu.winograd.batches import estimates_by_form, with_many_images
from tilery.schedules.cpu.winograd.cells import SKEW, Cells, Points
from tilery.schedules.cpu.winograd.polyphase import Form, Regroup, forms_of, phases
from tilery.schedules.cpu.winograd.tiling import (
    Tiling,
    choose_tiling,
    direct_cycles,
    estimates,
    skips_zeros,
    unfolded_cycles,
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


def _choose_microkernel(
    definition: Definition, layer: Layer, forms: list[Form], machine: Machine, knobs: Knobs
) -> Microkernel:
    """The transforms magnify rounding errors too much for bfloat16 or float16, but not for scaled int16."""

    def cycles(microkernel: Microkernel) -> float:
        times = (time for form in forms for time in estimates(layer, form, machine, microkernel).values())
        return min(times, default=math.inf)

    plain = float32(machine)
    for scaled in offered(definition.arithmetic, machine, Operands.SCALED):
        if scaled.sum_type == "int32" and not definition.repacks and cycles(scaled) < math.inf:
            return scaled if knobs.flag("scaled", cycles(scaled) < cycles(plain)) else plain
    return plain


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
    typical, unfolding = with_many_images(layer), scaled_unfolding(definition, machine)
    microkernel = _choose_microkernel(definition, typical, list(forms.values()), machine, knobs)
    direct = microkernel_for(definition.arithmetic, machine, Operands.CODES)

    def to_beat(batched: Layer) -> float:
        return WORTHWHILE * (
            unfolded_cycles(batched, unfolding) if unfolding else direct_cycles(batched, direct)
        )

    times = estimates_by_form(layer, forms, machine, microkernel, to_beat(replace(layer, image_count=1)))
    least = {name: min(cycles.values()) for name, cycles in times.items()}
    if min(least.values()) > to_beat(typical) and not knobs.insists:
        raise Declined("the direct algorithm is about as fast on so few pixels or channels")
    name = knobs.pick("form", min(least, key=least.__getitem__), times)
    form, cycles = forms[name], times[name]
    cells = Cells(
        layer, form, knobs.pick("side", min(cycles, key=lambda side: cycles[side] * HANDICAPS[side]), cycles)
    )
    tiling = choose_tiling(knobs, cells, machine, microkernel)
    is_plain = phases(form) == (1, 1) and not layer.is_transposed
    regrouping = (
        () if is_plain and len(layer.slides) == 2 else (Regroup(form, layer.is_transposed, layer.groups),)
    )
    panels = PackPanels(tiling.tile.width, layer.groups * tiling.outputs[0])
    ops = (*layer.trimming, *regrouping, panels, TransformWeights(*cells.sides))
    sizes = dict.fromkeys(f"F({m},{axis.taps})" for m, axis in zip(cells.sizes, form, strict=True))
    decomposed = "" if is_plain else " on {}→{} phases".format(*phases(form))
    return Schedule(
        f"Winograd {'×'.join(sizes)}{decomposed}, {tiling.tile}, block {tiling.block}",
        partial(_emit, tiling),
        *packing(microkernel, definition.weight, *ops, groups=layer.groups),
        peak_ratio=microkernel.peak_ratio,
    )


def _scale(
    cells: Cells,
    layout: PixelLayout,
    packed: Weights,
    group: Expr,
    floats: Points,
    data: Points,
    steps: Points,
) -> None:
    """Convert one cell's transformed inputs. Each point's channels are a row with a scale of its own."""

    def scale(first: Expr, count: int | Expr) -> None:
        def read(row: Expr, k: Expr) -> Expr:
            gain = packed.gain((group * cells.points + first + row) * cells.depth + k)
            return loops.load(floats.buffer, floats.at(first + row, k)) * gain

        scaling.scale_rows(
            layout.lanes,
            count,
            cells.depth,
            read,
            lambda row, k, value: layout.type.store(data.buffer, data.at(first + row, k), value),
            lambda row, step: loops.store(steps.buffer, steps.at(first + row, 0), step),
        )

    with loops.outlined():
        scaling.each_group(cells.points, layout.lanes, scale)


def _emit(tiling: Tiling, kernel: Kernel) -> None:
    cells, tile, block, (groups, channels) = tiling.cells, tiling.tile, tiling.block, tiling.outputs
    layout = PixelLayout.of(tile.microkernel, cells.depth)
    packed, is_scaled = Weights(kernel, tile.microkernel), tile.microkernel.operands is Operands.SCALED
    panels = packed.panels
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
        if is_scaled:
            steps, pitch = kernel.scratch(block * cells.points, "steps"), skewed(cells.depth)
            floats = Points(kernel.scratch(cells.points * pitch, "floats"), 0, pitch)
        with loops.serial(count, "cell") as cell:
            transformed, place = Points(data, cell * depth, data_step), cells.locate(first + cell, own_group)
            cells.transform_input(kernel, place, floats if is_scaled else transformed)
            if is_scaled:
                own_steps = Points(steps, cell * cells.points, 1)
                _scale(cells, layout, packed, own_group, floats, transformed, own_steps)
            if layout.has_padding:
                with loops.serial(cells.points, "point") as point:
                    layout.pad(data, transformed.at(point, 0))

        def multiply(panel: Expr, group: Expr, first_channel: Expr, width: int) -> None:
            # The rows of a last tile that lie past `count` hold stale scratch, and are never read back.
            with loops.outlined(), loops.serial(cells.points, "point") as point:
                matrix = (first_panel + panel) * cells.points + point
                weights = matrix * depth * tile.width
                with loops.serial(loops.blocks_in(count, tile.rows), "tile") as step:
                    origin = loops.bind(point * data_step + step * tile.rows * depth, "origin")
                    sums = packed.sums(
                        tile,
                        width,
                        matrix,
                        lambda row: loops.load(steps, (step * tile.rows + row) * cells.points + point),
                    )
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
