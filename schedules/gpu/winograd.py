"""Winograd's F(2×2, 3×3), which takes 16 multiplications for a cell of 2×2 outputs in place of 36.

One dispatch transforms each cell's 4×4 inputs into 16 points. A tiled product multiplies each point by its
transformed weights, and a last dispatch transforms the sums back. Larger cells would lose more precision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilery.dsl.filters.convolution import Conv
from tilery.dsl.operation import Move
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.kernel import QUAD, Kernel
from tilery.schedules.gpu.limits import THREADGROUP_BYTES, as_gpu
from tilery.schedules.gpu.products import Factor, Product
from tilery.schedules.gpu.sums import Tiling, sums_for
from tilery.schedules.gpu.tiled import emit_product
from tilery.schedules.gpu.tiles import Work, choose_tiling
from tilery.schedules.gpu.weights import Weight, weight_type_for
from tilery.schedules.machine import FLOAT_BYTES, Machine

CELL, SPAN, POINTS = 2, 4, 16
FEWEST_CELLS, FEWEST_CHANNELS = 1024, 128
"""With less, the transforms' traffic and dispatches would cost more than the products save."""
MOST_SCRATCH_BYTES = 2**28
"""The points take four times the memory of the input and the output."""

Transform = Callable[[Sequence[Expr]], list[Expr]]


def _of_inputs(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _of_weights(g: Sequence[Expr]) -> list[Expr]:
    return [g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]]


def _of_sums(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _along_both(transform: Transform, square: Sequence[Sequence[Expr]]) -> list[Expr]:
    """The transformed square, row by row."""
    rows = [list(map(loops.bind, transform(row))) for row in square]
    columns = [transform(column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


@dataclass(frozen=True)
class WeightPoints(Move, stored_as="gpu_weight_points"):
    """A 3×3 weight, transformed, as (4, 4, input channels, output channels)."""

    def shape(self, *shapes: Shape) -> Shape:
        return (SPAN, SPAN, shapes[0][1], shapes[0][0])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def at(point: Expr, taps: Sequence[Expr]) -> Expr:
            *others, value = _of_weights(taps)
            for number, other in enumerate(others):
                value = tensors.select(point == number, other, value)
            return value

        def element(index: Index) -> Expr:
            y, x, channel, out = index
            return at(y, [at(x, [inputs[0][out, channel, i, j] for j in range(3)]) for i in range(3)])

        return tensors.compute(shape, element)


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor, gpu = definition.anchor, as_gpu(machine)
    if anchor is None or type(anchor.op) is not Conv or anchor.op.groups != 1:
        raise Declined("it is no convolution of one group")
    window = anchor.op.window
    if (window.kernel, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        raise Declined("its window is not 3×3, dense and of stride 1")
    if definition.plain_sums or definition.arithmetic.has_whole_weights:
        raise Declined("it must be plain sums")
    x, out = dims.fixed(definition.shape_at(anchor.sources[0])), dims.fixed(anchor.shape)
    if x is None or out is None or 0 in (*x, *out) or x[1] % QUAD or out[1] % QUAD:
        raise Declined("a size is open or zero, or its channels do not come in fours")
    cells = (out[0], ceil_div(out[2], CELL), ceil_div(out[3], CELL))
    work = Work(POINTS, dims.typical_volume(cells), out[1], x[1])
    scratch = POINTS * work.rows * (work.depth + work.columns) * FLOAT_BYTES
    is_saving = gpu.cache_bytes < THREADGROUP_BYTES  # as it is when a memory limit asks for small scratch
    if scratch > MOST_SCRATCH_BYTES or is_saving:
        raise Declined("its points would take too much memory")
    is_small = work.rows < FEWEST_CELLS or min(work.depth, work.columns) < FEWEST_CHANNELS
    if (is_small or definition.repacks) and not knobs.insists:
        raise Declined("it is too small to repay the transforms, or its weight changes in each run")
    tiling = choose_tiling(work, gpu, knobs)
    weight = Weight.packed(definition, (WeightPoints(),), (0, 1, 3), weight_type_for(definition, anchor))
    return Schedule(
        f"winograd, {sums_for(gpu).method}, tile {tiling.rows}×{tiling.columns}×{tiling.depth}" + weight.note,
        partial(_emit, anchor.op, cells, work, tiling, weight),
        weight.packing,
        weight.tables,
    )


def _emit(op: Conv, cells: Shape, work: Work, tiling: Tiling, weight: Weight, kernel: Kernel) -> None:
    in_box, out_box = (POINTS, work.rows, work.depth), (POINTS, work.rows, work.columns)
    points, sums = kernel.shared(dims.volume(in_box), "points"), kernel.shared(dims.volume(out_box), "sums")

    def read_point(_: Kernel, index: Index) -> Expr:
        return loops.load(points, tensors.ravel(index, in_box))

    product = Product(
        (POINTS,),
        (work.columns,),
        (work.depth,),
        Factor((work.rows,), lambda p, cell, k: ([], (*p, *cell, *k)), read_point, True),
        Factor(
            (work.columns,),
            lambda p, out, k: ([], (*tensors.divide(p[0], SPAN), *k, *out)),
            weight.operand,
            False,
        ),
        lambda p, cell, out: ([], (*p, *cell, *out)),
        along_columns=True,
        weight=weight,
        weight_column=lambda p, out: (*tensors.divide(p[0], SPAN), *out),
    )
    kernel.each(work.rows * work.depth // QUAD, partial(_transform_inputs, kernel, op, cells, points, in_box))
    emit_product(
        product, tiling, kernel, lambda at, total: loops.store(sums, tensors.ravel(at, out_box), total)
    )
    kernel.each(work.rows * work.columns // QUAD, partial(_transform_sums, kernel, cells, sums, out_box))


def _located(position: Expr, cells: Shape, box: Shape) -> list[Expr]:
    """A thread's cell and quad of channels, and the cell's image, row and column."""
    cell, quad = (loops.bind(at, "at") for at in tensors.unravel(position, (box[1], box[2] // QUAD)))
    return [cell, quad, *(loops.bind(at, "at") for at in tensors.unravel(cell, cells))]


def _transform_inputs(
    kernel: Kernel, op: Conv, cells: Shape, points: loops.Buffer, box: Shape, position: Expr
) -> None:
    x = kernel.source(0)
    cell, quad, image, *corner = _located(position, cells, box)
    pads = op.window.pads(x.shape[2:])
    patch = loops.allocate(POINTS * QUAD, "patch")
    with loops.serial(POINTS, "pixel") as pixel:
        steps = zip(corner, tensors.divide(pixel, SPAN), pads, strict=True)
        at = [loops.bind(first * CELL + step - tensors.size(pad[0]), "at") for first, step, pad in steps]

        def fill(value: Callable[[Expr], Expr]) -> None:
            with loops.lanes(QUAD) as lane:
                loops.store(patch, pixel * QUAD + lane, value(quad * QUAD + lane))

        loops.branch(
            tensors.every(list(map(tensors.within, at, x.shape[2:]))),
            lambda: fill(lambda channel: kernel.read(x, (image, channel, *at))),
            lambda: fill(lambda _: tensors.constant(0)),
        )
    with loops.lanes(QUAD) as lane:
        square = [[loops.load(patch, (i * SPAN + j) * QUAD + lane) for j in range(SPAN)] for i in range(SPAN)]
        for point, value in enumerate(_along_both(_of_inputs, square)):
            loops.store(points, tensors.ravel((tensors.size(point), cell, quad * QUAD + lane), box), value)


def _transform_sums(kernel: Kernel, cells: Shape, sums: loops.Buffer, box: Shape, position: Expr) -> None:
    cell, quad, image, *corner = _located(position, cells, box)
    outputs = loops.allocate(CELL * CELL * QUAD, "outputs")
    with loops.lanes(QUAD) as lane:
        slots = (
            tensors.ravel((tensors.size(point), cell, quad * QUAD + lane), box) for point in range(POINTS)
        )
        values = [loops.load(sums, slot) for slot in slots]
        square = [values[first : first + SPAN] for first in range(0, POINTS, SPAN)]
        for number, value in enumerate(_along_both(_of_sums, square)):
            loops.store(outputs, number * QUAD + lane, value)
    size = kernel.definition.shape_at(kernel.definition.heavy[-1])[2:]
    with loops.serial(CELL * CELL, "pixel") as pixel:
        steps = zip(corner, tensors.divide(pixel, CELL), strict=True)
        at = [loops.bind(first * CELL + step, "at") for first, step in steps]
        with loops.only_if(tensors.every(list(map(tensors.within, at, size)))), loops.lanes(QUAD) as lane:
            kernel.finish((image, quad * QUAD + lane, *at), loops.load(outputs, pixel * QUAD + lane))
