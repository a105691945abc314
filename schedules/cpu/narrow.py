"""Convolution to fewer channels than fill a vector, as in a last layer.

It is vectorized along the input channels instead, with a horizontal sum at the end.
"""

from functools import partial

from tvm import tirx

from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer, Plane
from tilery.schedules.common.packing import PackDepth, PackWords
from tilery.schedules.cpu.blocking import choose_block
from tilery.schedules.cpu.image import Image, each_live_plane
from tilery.schedules.cpu.instructions import microkernel_for
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.microkernel import Microkernel
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.cpu.tile import MAX_ROWS
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

MOST_CHANNELS = 7
"""The most output channels. Each needs registers for its weights and for a strip's sums."""
HORIZONTAL_STEPS = 4
"""The cost of summing a vector's lanes, in multiply-add instructions."""


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    layer, microkernel = Layer.of(definition), microkernel_for(definition.arithmetic, machine)
    lanes, span = microkernel.lanes, microkernel.lanes * microkernel.depth
    if layer.groups != 1 or layer.channels > min(lanes * 3 // 4, MOST_CHANNELS):
        raise Declined("its output channels fill most of a vector")
    if layer.is_sparse and not knobs.insists:
        raise Declined("its taps lie too far apart for a patch")
    pitch = ceil_div(layer.depth, span) * span
    steps = layer.taps * pitch * layer.channels / span + HORIZONTAL_STEPS * layer.channels
    if steps > layer.taps * microkernel.steps(layer.depth) and not knobs.insists:
        raise Declined("it has too few input channels to fill the lanes")
    widest = min((microkernel.registers - 1) // layer.channels - 1, MAX_ROWS)
    strip = knobs.pick("strip", widest, range(max(widest - 2, 1), widest))
    budget = knobs.share_of("patch", machine.cache_bytes, 16 if layer.taps > 1 else 1)

    def fits(rows: int, columns: int) -> bool:
        height, width = layer.patch_size(rows, columns)
        return layer.planes * height * width * pitch * microkernel.inputs.bytes <= budget

    rows, columns = choose_block(layer.size, layer.images, machine, fits)
    words = (PackWords(microkernel.weights),) if microkernel.depth > 1 else ()
    block = (rows, ceil_div(columns, strip) * strip)
    return Schedule(
        f"narrow, strip {strip}{microkernel.note}, block {block[0]}×{block[1]}",
        partial(_emit, layer, microkernel, strip, block, pitch),
        {definition.weight: (*layer.trimming, PackDepth(span), *words)},
        peak_ratio=microkernel.peak_ratio,
    )


def _horizontal_sum(vector: Expr, lanes: int) -> Expr:
    """The sum of a vector's lanes, by halving."""
    while lanes > 1:
        lanes //= 2
        low, high = (tirx.Shuffle([vector], list(range(start, start + lanes))) for start in (0, lanes))
        vector = loops.bind(low + high)
    return vector


def _emit(
    layer: Layer, microkernel: Microkernel, strip: int, block: tuple[int, int], pitch: int, kernel: Kernel
) -> None:
    window, lanes, channels = layer.window, microkernel.lanes, layer.channels
    span, packed = lanes * microkernel.depth, kernel.weights_as(microkernel.weights)
    layout = PixelLayout(microkernel.inputs, lanes, 1, layer.depth, pitch)
    room = patch_height, patch_width = layer.patch_size(*block)
    taps_across, run = (1, window.kernel[1] * pitch) if window.dilation[1] == 1 else (window.kernel[1], pitch)

    counts = [layer.batch, *map(ceil_div, layer.size, block)]
    with kernel.parallel_loop(counts, layer.flops) as (n, band, column):
        patch = kernel.scratch(layer.planes * patch_height * patch_width * pitch, "patch", layout.type.dtype)
        top, left = band * block[0], column * block[1]
        rows, columns = map(loops.block_extent, (top, left), block, layer.size)
        needed = (rows - 1) * window.stride[0] + window.span[0]
        Image(kernel, layer).stage(layout, patch, n, layer.corner(top, left), needed, room)
        with loops.serial(rows, "y") as y, loops.serial(loops.blocks_in(columns, strip), "strip") as number:
            sums = [microkernel.accumulator() for _ in range(strip * channels)]

            def add_plane(kz: Expr, _: Plane) -> None:
                with (
                    loops.serial(window.kernel[0], "ky") as ky,
                    loops.serial(taps_across, "kx") as kx,
                    microkernel.each_step(run // lanes) as step,
                ):
                    k = step * lanes
                    start = (((kz * window.kernel[0] + ky) * taps_across + kx) * run + k) * channels
                    weights = [
                        loops.bind(microkernel.load(packed, start + c * span), "w") for c in range(channels)
                    ]
                    down = kz * patch_height + y * window.stride[0] + ky * window.dilation[0]
                    row = down * patch_width + kx * window.dilation[1]
                    origin = loops.bind((row + number * strip * window.stride[1]) * pitch + k, "origin")
                    for x in range(strip):
                        value = loops.bind(
                            microkernel.load(patch, origin + x * window.stride[1] * pitch), "x"
                        )
                        for weight, total in zip(weights, sums[x * channels :], strict=False):
                            microkernel.accumulate(total, value, weight)

            each_live_plane(layer, n, add_plane)
            done = loops.allocate(strip * channels, "done")
            for position, total in enumerate(sums):
                loops.store(
                    done, position, _horizontal_sum(loops.bind(microkernel.to_float(total.total())), lanes)
                )
            first = number * strip
            count = (
                strip
                if isinstance(columns, int) and columns % strip == 0
                else tirx.min(columns - first, strip)
            )
            with loops.serial(count, "x") as x, loops.lanes(channels) as c:
                kernel.finish(
                    layer.output_index(n, c, top + y, left + first + x), loops.load(done, x * channels + c)
                )
