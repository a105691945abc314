"""A depthwise convolution together with the 1×1 convolution after it: a separable convolution.

A task convolves part of a row into scratch, where the product's register tiles then find it in cache.
"""

import math
from dataclasses import replace
from functools import partial

from tilery.dsl.filters.convolution import Conv
from tilery.dsl.filters.padding import Pad
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.loops import Span
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.cpu.blocking import even_block, skewed
from tilery.schedules.cpu.depthwise import expansion, small
from tilery.schedules.cpu.image import Image
from tilery.schedules.cpu.instructions import float32
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.product import is_plain_product
from tilery.schedules.cpu.tile import Sums, Tile, choose_tile, each_panel, rows_from
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.passes.chains import light_chain, path_to
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor
from tilery.schedules.permutations import is_permutation

MOST_WEIGHTS = 2**15
"""The most weights in the 1×1 layer. Every task reads all of them, so they must stay in cache."""
NARROWEST = 24
"""The shortest row. A shorter one would leave much of each last tile idle."""


def claim(graph: Graph, layer: Tensor, insists: bool = False) -> list[Tensor]:
    """The depthwise convolution before a 1×1 convolution, its padding, and what lies between the two."""
    if not isinstance(layer.op, Conv) or len(layer.shape) != 4 or not is_plain_product(graph, layer):
        return []
    x, weight = graph.sources(layer)[:2]
    is_worthwhile = not dims.below(dims.volume(x.shape), expansion.LEAST_VALUES) and not dims.below(
        x.shape[3], NARROWEST
    )
    if not (is_worthwhile or insists) or dims.typical_volume(weight.shape) > MOST_WEIGHTS:
        return []

    def is_depthwise(tensor: Tensor, _: int) -> bool:
        op = tensor.op
        if (
            not isinstance(op, Conv)
            or not 1 < op.groups == tensor.shape[1] == graph[tensor.sources[0]].shape[1]
        ):
            return False
        return math.prod(op.window.span) <= small.MOST_PIXELS

    path = path_to(graph, x, 1, is_depthwise)
    if not path or any(is_permutation(tensor.op) for tensor in path):
        return []
    # The layer before is the better partner, and narrow arithmetic is the matrix product's alone.
    is_taken = expansion.claim(graph, path[-1]) and not insists
    if is_taken or {layer.arithmetic, path[-1].arithmetic} != {Arithmetic.FLOAT32}:
        return []
    padded = graph[path[-1].sources[0]]
    return path + light_chain(graph, padded, lambda op: isinstance(op, Pad) and op.pads[:2] == ((0, 0),) * 2)


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    product, first = Layer.of(definition), definition.stage_at(definition.heavy[0])
    if len(definition.heavy) != 2 or first is None or not isinstance(first.op, Conv) or first.op.groups == 1:
        raise Declined("it is no product after a depthwise convolution")
    layer = Layer.of(replace(definition, results=definition.heavy[:1]))
    strip = small.choose_strip(layer, machine, knobs)
    strips = dims.ceil_div(layer.size[1], strip)
    options = [even_block(strips, most) for most in (2, 4, 8, 16)]
    block = knobs.pick("block", options[2], options) * strip
    tile = choose_tile(knobs, float32(machine), block, product.channels)
    return Schedule(
        f"depthwise and 1×1, strip {strip}, {tile}, block {block}",
        partial(_emit, layer, product.channels, strip, tile, block),
        {
            first.sources[1]: (*layer.trimming, PackPanels(machine.lanes)),
            definition.weight: (PackPanels(tile.width),),
        },
    )


def _emit(layer: Layer, channels: int, strip: int, tile: Tile, block: int, kernel: Kernel) -> None:
    definition, depth, pitch = kernel.definition, layer.groups, skewed(layer.groups)
    position, depthwise = definition.heavy[0], definition.stage_at(definition.heavy[0])
    assert definition.anchor is not None and depthwise is not None
    image, between = Image(kernel, layer, depthwise), definition.anchor.sources[0]
    counts = [layer.batch, layer.size[0], dims.ceil_div(layer.size[1], block)]

    with kernel.parallel_loop(counts, layer.flops) as (n, y, number):
        rows, pixels = kernel.scratch(block * pitch, "rows"), Span.of(number, block, layer.size[1])

        def stage(x: Expr, channel: Expr, total: Expr) -> None:
            value = kernel.carry(position, between, layer.output_index(n, channel, y, x), total)[1]
            loops.store(rows, (x - pixels.start) * pitch + channel, value)

        with loops.serial(loops.blocks_in(pixels.count, strip), "strip") as step:
            origin = n, y, pixels.start + step * strip
            small.convolve_strip(
                layer, image, kernel.packed[depthwise.sources[1]], tile.lanes, origin, strip, stage
            )

        def multiply(panel: Expr, _: Expr, first_channel: Expr, count: int) -> None:
            with loops.serial(loops.blocks_in(pixels.count, tile.rows), "tile") as step:
                own = rows_from(tile, step * tile.rows, pixels.count)
                origins, sums = [loops.bind(pixel * pitch, "origin") for pixel in own], Sums(tile, count)
                with tile.microkernel.each_step(depth) as k:
                    sums.add(
                        rows, [at + k for at in origins], kernel.weights, (panel * depth + k) * tile.width
                    )

                def write(pixel: Expr, channel: Expr, total: Expr) -> None:
                    kernel.finish(
                        layer.output_index(n, first_channel + channel, y, pixels.start + pixel), total
                    )

                sums.finish(step * tile.rows, pixels.count, depth, write)

        each_panel(tile, channels, 1, tensors.size(0), 1, multiply)
