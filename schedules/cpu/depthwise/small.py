"""Depthwise convolution with a small window, straight from memory. A strip of outputs shares its loads."""

import math
from collections.abc import Callable
from functools import partial

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.depthwise.patch import pick_strip
from tilery.schedules.cpu.image import Image, Read
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

MOST_PIXELS = 9
"""The most pixels under a window.

A larger one has so many outputs near the edges that their bounds checks cost more than copying a patch.
"""
VAST_PIXELS = 2**14
"""From this many pixels under a dilated window on, a patch would outgrow every cache, so none is copied."""
WIDEST = 15
"""The most taps in a row of the window. The row is unrolled, and its weights are kept in registers."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer = Layer.of(definition)
    if layer.depth != 1 or layer.channels != 1 or layer.groups == 1 or layer.planes > 1:
        raise Declined("its groups are not single channels of one plane")
    if layer.window.kernel[1] > WIDEST or (
        MOST_PIXELS < math.prod(layer.window.span) < VAST_PIXELS and not knobs.insists
    ):
        raise Declined("its window is large enough to repay copying a patch")
    strip = choose_strip(layer, machine, knobs)
    return Schedule(
        f"depthwise, strip {strip}",
        partial(_emit, layer, strip),
        {definition.weight: (*layer.trimming, PackPanels(machine.lanes))},
    )


def choose_strip(layer: Layer, machine: Machine, knobs: Knobs) -> int:
    return pick_strip(knobs, layer.size[1], max(machine.registers - layer.window.kernel[1] - 4, 4))


def _emit(layer: Layer, strip: int, kernel: Kernel) -> None:
    counts, image = [layer.batch, layer.size[0], dims.ceil_div(layer.size[1], strip)], Image(kernel, layer)
    with kernel.parallel_loop(counts, layer.flops) as (n, y, number):

        def write(x: Expr, channel: Expr, total: Expr) -> None:
            kernel.finish(layer.output_index(n, channel, y, x), total)

        convolve_strip(
            layer, image, kernel.weights, kernel.machine.lanes, (n, y, number * strip), strip, write
        )


def convolve_strip(
    layer: Layer,
    image: Image,
    packed: loops.Buffer,
    width: int,
    origin: tuple[Expr, Expr, Expr],
    strip: int,
    write: Callable[[Expr, Expr, Expr], None],
) -> None:
    """Compute a strip of outputs for all channels, and call `write(column, channel, sum)` for each.

    `origin` is the strip's plane, row and first column, and `width` the lanes in a vector.
    """
    (n, y, first), window, uses = origin, layer.window, layer.readers(strip)
    plane, (top, left) = layer.plane(n), layer.corner(y, first)

    def convolve(read: Read, start: Expr, lanes: int) -> None:
        sums = loops.allocate(strip * width, "sums")
        with loops.unrolled(strip, "x") as x, loops.lanes(lanes) as lane:
            loops.store(sums, x * width + lane, tensors.constant(0))
        with loops.serial(window.kernel[0], "ky") as ky, loops.lanes(lanes) as lane:
            at = start * layer.taps + ky * window.kernel[1] * width + lane
            weights = [loops.bind(loops.load(packed, at + t * width), "w") for t in range(window.kernel[1])]
            for column in sorted(uses):
                value = loops.bind(
                    read(plane, start + lane, top + ky * window.dilation[0], left + column), "x"
                )
                for output, tap in uses[column]:
                    slot = lane + output * width
                    loops.store(sums, slot, value * weights[tap] + loops.load(sums, slot))
        with loops.unrolled(strip, "x") as x:

            def finish() -> None:
                with loops.lanes(lanes) as lane:
                    write(first + x, start + lane, loops.load(sums, x * width + lane))

            loops.branch(layer.size[1] % strip == 0 or first + x < tensors.size(layer.size[1]), finish)

    loops.branch(
        image.is_interior(plane, top, left, *layer.patch_size(1, strip)),
        lambda: loops.in_vectors(layer.groups, width, partial(convolve, image.interior)),
        lambda: loops.in_vectors(layer.groups, width, partial(convolve, image.anywhere)),
    )
