"""The gradient of a convolution's weight: register tiles whose reduction runs over the pixels.

A task gathers the input under a block of cells, and adds its products with the incoming gradient to
totals in scratch. With Winograd, both are transformed first and the totals are transformed back at
the end. A second parallel loop adds up the threads' totals and writes them in the weight's layout.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.cpu.blocking import even_block
from tilery.schedules.cpu.image import Image
from tilery.schedules.cpu.instructions import float32
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import Sums, Tile, choose_tile, each_panel, rows_from
from tilery.schedules.cpu.winograd.cells import SKEW, Cells, Place, Points
from tilery.schedules.cpu.winograd.polyphase import Axis
from tilery.schedules.cpu.winograd.transforms import on_both_axes, transforms
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES, Machine

WINOGRAD_M = 4
"""The side of a Winograd cell's outputs by default, as in F(4, 3)."""
WINOGRAD_CHANNELS = 8
"""The fewest channels that repay Winograd's transforms."""
WINOGRAD_CELLS = 24
"""The fewest cells for Winograd.

With fewer, transforming the totals back costs more than the products save.
"""
BLOCK_RANGE = (64, 256)
"""The cells in a block: the fewest that repay adding a tile to the totals, and the most that stay in L1."""


@dataclass(frozen=True)
class _Blocking:
    """How the work is cut up. `m` is the side of a cell, or 1 for the direct algorithm.

    A block has `block` cells. Threads take `parts` of the cells, or `splits` of the panels.
    """

    m: int
    rows: int
    """The rows of the product: the number of weights of one output channel at one point."""
    tile: Tile
    block: int
    parts: int
    splits: int

    @property
    def points(self) -> int:
        return 1 if self.m == 1 else (self.m + 2) ** 2

    @property
    def point_size(self) -> int:
        """The number of totals for one panel at one point."""
        return ceil_div(self.rows, self.tile.rows) * self.tile.rows * self.tile.width


def _cells(layer: Layer, m: int) -> Cells:
    """The layer's outputs as Winograd cells of side `m`. For the direct algorithm they are single pixels."""
    taps = 1 if m == 1 else 3
    down, along = (Axis(taps, taps, before) for before in layer.before)
    return Cells(layer, (down, along), m + taps - 1)


def _suits_winograd(layer: Layer) -> bool:
    form = (layer.window.kernel, layer.window.stride, layer.window.dilation, layer.groups)
    return form == ((3, 3), (1, 1), (1, 1), 1) and min(layer.depth, layer.channels) >= WINOGRAD_CHANNELS


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of_weight_gradient(definition)
    many = dims.typical(dims.volume(_cells(layer, WINOGRAD_M).grid), WINOGRAD_CELLS) >= WINOGRAD_CELLS
    sizes = (1, 2, WINOGRAD_M) if _suits_winograd(layer) and not definition.plain_sums else (1,)
    m = knobs.pick("m", sizes[-1] if many else 1, sizes)
    rows, points = (layer.taps * layer.depth, 1) if m == 1 else (layer.depth, (m + 2) ** 2)
    rows *= layer.planes
    microkernel = float32(machine)
    tile = choose_tile(knobs, microkernel, rows, layer.channels)
    cell_bytes = (rows * layer.groups + tile.width) * FLOAT_BYTES
    fitting = machine.cache_bytes // (points * cell_bytes)
    most = knobs.pick("block", min(max(fitting, BLOCK_RANGE[0]), BLOCK_RANGE[1]), (16, 32, 64, 128, 256))
    block = even_block(dims.volume(_cells(layer, m).grid), most)
    is_small = points * rows * layer.channels * layer.groups * FLOAT_BYTES <= 2 * machine.cache_bytes
    panels = tile.panels(layer.channels) * layer.groups
    spread = min(machine.threads, panels)
    splits = knobs.pick("splits", 1 if is_small else spread, (1, spread))
    blocking = _Blocking(m, rows, tile, block, machine.threads // splits, splits)
    algorithm = "direct" if m == 1 else f"Winograd F({m},3)"
    return Schedule(f"weight gradient, {algorithm}, {tile}, block {block}", partial(_emit, layer, blocking))


def _emit(layer: Layer, blocking: _Blocking, kernel: Kernel) -> None:
    m, tile, block = blocking.m, blocking.tile, blocking.block
    geometry, channels_in = _cells(layer, m), layer.depth * layer.groups
    cells = dims.volume(geometry.grid)
    panels = tile.panels(layer.channels) * layer.groups
    # A part with no cells still runs one empty block, which sets its totals to zero.
    rounds = dims.maximum(ceil_div(ceil_div(cells, block), blocking.parts), 1)
    pitch = blocking.rows * layer.groups + SKEW
    layout = PixelLayout.of(tile.microkernel, channels_in)
    data_step, incoming_step = (block * width + SKEW for width in (pitch, tile.width))
    totals = kernel.shared(blocking.parts * panels * blocking.points * blocking.point_size, "totals")

    def totals_at(part: Expr, panel: Expr, point: Expr) -> Expr:
        return ((part * panels + panel) * blocking.points + point) * blocking.point_size

    with kernel.parallel_loop([blocking.parts, blocking.splits], layer.flops) as (part, split):
        data = kernel.scratch(blocking.points * data_step, "data")
        incoming = kernel.scratch(blocking.points * incoming_step, "incoming")
        with loops.serial(rounds, "round") as number:
            first = loops.bind((part * tensors.size(rounds) + number) * block, "first")
            count = loops.bind(tirx.max(tirx.min(tensors.size(cells) - first, block), 0), "count")
            with loops.serial(count, "cell") as cell:
                place, at = geometry.locate(first + cell), cell * pitch
                if m == 1:
                    Image(kernel, layer).unfold(layout, data, at, place.n, *place.output)
                else:
                    geometry.transform_input(kernel, place, Points(data, at, data_step))

            def multiply(panel: Expr, group: Expr, first_channel: Expr, channels: int) -> None:
                with loops.serial(count, "cell") as cell:
                    where = geometry.locate(first + cell)

                    def spread(channel: Expr) -> None:
                        for point, value in enumerate(
                            _incoming(kernel, layer, m, where, first_channel + channel)
                        ):
                            loops.store(incoming, cell * tile.width + channel + point * incoming_step, value)

                    loops.each_lane(channels, tile.lanes, spread)
                with (
                    loops.serial(blocking.points, "point") as point,
                    loops.serial(loops.blocks_in(blocking.rows, tile.rows), "tile") as step,
                ):
                    origins = []
                    for row in rows_from(tile, step * tile.rows, blocking.rows):
                        tap, channel = tensors.divide(row, layer.depth)
                        at = row if layer.groups == 1 else tap * channels_in + group * layer.depth + channel
                        origins.append(loops.bind(point * data_step + at, "origin"))
                    sums = Sums(tile, channels)
                    with tile.microkernel.each_step(count) as k:
                        rows = [origin + k * pitch for origin in origins]
                        sums.add(data, rows, incoming, point * incoming_step + k * tile.width)
                    start = totals_at(part, panel, point) + step * tile.rows * tile.width
                    loops.branch(
                        tirx.EQ(number, tensors.size(0)) if rounds != 1 else True,
                        lambda: sums.copy_to(totals, start),
                        lambda: sums.copy_to(totals, start, adding=True),
                    )

            each_panel(tile, layer.channels, layer.groups, split, blocking.splits, multiply)

    with kernel.parallel_loop([panels], layer.weight_bytes) as (task,):

        def write(panel: Expr, _: Expr, first_channel: Expr, channels: int) -> None:
            def total(point: Expr, row: Expr, lane: Expr) -> Expr:
                parts = [totals_at(p, panel, point) + row * tile.width + lane for p in range(blocking.parts)]
                return loops.bind(
                    sum((loops.load(totals, at) for at in parts[1:]), loops.load(totals, parts[0]))
                )

            with loops.serial(layer.depth, "channel") as channel, loops.serial(layer.planes, "kz") as kz:
                finish = partial(_finish, kernel, layer, m, total, first_channel, channel, kz)
                loops.in_vectors(channels, tile.lanes, finish)

        each_panel(tile, layer.channels, layer.groups, task, panels, write)


def _incoming(kernel: Kernel, layer: Layer, m: int, where: Place, channel: Expr) -> list[Expr]:
    """One cell of the incoming gradient, transformed, as its value at each point."""
    n, (top, left) = where.n, where.output

    def read(y: int, x: int) -> Expr:
        axes = list(zip((top + y, left + x), (y, x), layer.size, strict=True))
        inside = [i < tensors.size(size) for i, step, size in axes if step and size % m != 0]
        at = [tensors.clamp(i, size) if inside else i for i, _, size in axes]
        value = kernel.read(kernel.source(1), layer.output_index(n, channel, *at))
        return loops.bind(tensors.select(tensors.every(inside), value, 0)) if inside else value

    cell = [[read(y, x) for x in range(m)] for y in range(m)]
    return [
        value
        for row in (cell if m == 1 else on_both_axes(transforms(m + 2, 3).result.T, cell))
        for value in row
    ]


def _finish(
    kernel: Kernel,
    layer: Layer,
    m: int,
    total: Callable[[Expr, Expr, Expr], Expr],
    first_output: Expr,
    channel: Expr,
    kz: Expr,
    start: Expr,
    lanes: int,
) -> None:
    """Store every tap of one input channel and plane, for one vector of output channels."""
    height, width = layer.window.kernel
    if m == 1:
        with loops.serial(height, "ky") as ky, loops.serial(width, "kx") as kx, loops.lanes(lanes) as lane:
            value = total(0, ((kz * height + ky) * width + kx) * layer.depth + channel, start + lane)
            kernel.finish((first_output + start + lane, channel, *layer.tap_index(kz, ky, kx)), value)
        return
    with loops.lanes(lanes) as lane:
        row_of = kz * layer.depth + channel
        points = [[total(y * (m + 2) + x, row_of, start + lane) for x in range(m + 2)] for y in range(m + 2)]
        for ky, row in enumerate(on_both_axes(transforms(m + 2, 3).weight.T, points)):
            for kx, value in enumerate(row):
                kernel.finish((first_output + start + lane, channel, *layer.tap_index(kz, ky, kx)), value)
