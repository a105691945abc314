"""Depthwise convolution: a thread takes a strip of outputs for four channels, and loads each input once."""

from functools import partial

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.kernel import Kernel, quad_width
from tilery.schedules.gpu.limits import FEWEST_THREADS, as_gpu
from tilery.schedules.gpu.weights import Weight, WeightType
from tilery.schedules.machine import Machine

MAX_WIDTH = 15
"""The most taps in a row of the window. The row is unrolled, and its weights are kept in registers."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition)
    if len(layer.slides) != 2 or layer.depth != 1 or layer.channels != 1 or layer.groups == 1:
        raise Declined("its groups are not single channels of an image")
    if layer.window.kernel[1] > MAX_WIDTH:
        raise Declined("its window is too wide to unroll")
    strip, span = 4 if dims.typical(layer.size[1]) > 8 else 2, dims.typical(layer.size[1])
    lines = dims.typical_volume((layer.batch, layer.size[0], layer.groups // quad_width((layer.groups,))))
    while strip > 1 and lines * dims.ceil_div(span, strip) < as_gpu(machine).busy_groups * FEWEST_THREADS:
        strip //= 2
    strip = knobs.pick("strip", strip, (1, 2, 4, 8))
    threads = knobs.pick("threads", 128, (64, 128, 256))
    # Its weights are few, so halves would save next to nothing. Bytes cost no accuracy.
    type_ = (
        WeightType.BYTES
        if definition.arithmetic.has_whole_weights and not definition.repacks
        else WeightType.FLOATS
    )
    weight = Weight.packed(definition, (*layer.trimming, PackPanels(layer.groups)), (-1,), type_)
    return Schedule(
        f"depthwise, strip {strip}{weight.note}",
        partial(_emit, layer, weight, strip, threads),
        weight.packing,
        weight.tables,
    )


def _emit(layer: Layer, weight: Weight, strip: int, threads: int, kernel: Kernel) -> None:
    window = layer.window
    width = quad_width((layer.groups,))
    height, span = layer.source
    box = (layer.batch, layer.size[0], dims.ceil_div(layer.size[1], strip), layer.groups // width)
    taps, readers = window.kernel[1], layer.readers(strip)

    def compute(position: Expr) -> None:
        n, y, first, quad = (loops.bind(at, "at") for at in tensors.unravel(position, box))
        top, left = layer.corner(y, first * strip)
        sums = loops.allocate(strip * width, "sums")
        weights = loops.allocate(taps * width, "taps")
        with loops.unrolled(strip * width, "slot") as slot:
            loops.store(sums, slot, tensors.constant(0))

        def add_column(row: Expr, column: int) -> None:
            with loops.lanes(width) as lane:
                x = kernel.read(kernel.source(0), (n, quad * width + lane, row, left + column))
                for output, tap in readers[column]:
                    at = output * width + lane
                    loops.store(sums, at, x * loops.load(weights, tap * width + lane) + loops.load(sums, at))

        def add_row(ky: Expr, row: Expr) -> None:
            with loops.unrolled(taps, "kx") as kx, loops.lanes(width) as lane:
                tap = tensors.unravel(ky * taps + kx, weight.shape[:-1])
                loops.store(weights, kx * width + lane, weight.value(kernel, (*tap, quad * width + lane)))
            for column in sorted(readers):
                loops.branch(tensors.within(left + column, span), partial(add_column, row, column))

        with loops.serial(window.kernel[0], "ky") as ky:
            row = loops.bind(top + ky * window.dilation[0], "row")
            loops.branch(tensors.within(row, height), lambda: add_row(ky, row))

        def write(output: Expr) -> None:
            with loops.lanes(width) as lane:
                index = n, quad * width + lane, y, first * strip + output
                kernel.finish(index, loops.load(sums, output * width + lane))

        with loops.unrolled(strip, "output") as output:
            loops.branch(first * strip + output < tensors.size(layer.size[1]), lambda: write(output))

    kernel.each(dims.volume(box), compute, threads)
