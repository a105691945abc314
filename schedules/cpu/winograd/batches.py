"""Winograd's estimates for a layer whose batch is open, and whose images have a fixed size.

Its kernel may run on one image or on hundreds. Many images repay larger weights, and one does not.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from tilery.dsl.symbolic import dims
from tilery.schedules.common.layer import Layer
from tilery.schedules.cpu.microkernel import Microkernel
from tilery.schedules.cpu.winograd.cells import Cells
from tilery.schedules.cpu.winograd.polyphase import Form
from tilery.schedules.cpu.winograd.tiling import PIXELS, estimates, transformed_bytes
from tilery.schedules.machine import Machine

MOST_SPECULATIVE_BYTES = 8 << 20
"""Transformed weights beyond this must repay their size on a single image."""


def with_many_images(layer: Layer) -> Layer:
    """With a number for an open batch, so that the cells that overhang each image are counted.

    Weights that are repacked in each run are not kept, and a batch that depends on data is seldom 1.
    """
    size = dims.fixed(tuple(slide.size for slide in layer.slides))
    if (
        isinstance(layer.image_count, int)
        or size is None
        or layer.repacks
        or dims.counted_in([layer.image_count])
    ):
        return layer
    return replace(layer, image_count=dims.ceil_div(PIXELS, math.prod(size)))


def estimates_by_form(
    layer: Layer, forms: Mapping[str, Form], machine: Machine, microkernel: Microkernel, to_beat: float
) -> dict[str, dict[int, float]]:
    """The cycles for each form and side. They are infinite for a variant that is not worth its weights.

    Args:
        to_beat: The cycles below which Winograd is worthwhile for a single image.
    """

    def at(batched: Layer) -> dict[str, dict[int, float]]:
        return {
            name: found for name in forms if (found := estimates(batched, forms[name], machine, microkernel))
        }

    if (many := with_many_images(layer)) is layer:
        return at(layer)
    single = at(replace(layer, image_count=1))
    best = min(to_beat, *(cycles for sides in single.values() for cycles in sides.values()))

    def is_repaid(name: str, side: int) -> bool:
        size = layer.groups * transformed_bytes(Cells(layer, forms[name], side), microkernel)
        return size <= MOST_SPECULATIVE_BYTES or single[name][side] <= best

    return {
        name: {side: cycles if is_repaid(name, side) else math.inf for side, cycles in sides.items()}
        for name, sides in at(many).items()
    }
