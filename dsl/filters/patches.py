"""Cutting images into patches, and adding patches back together."""

import math
from dataclasses import dataclass

from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints, apply, filter_function
from tilery.dsl.filters.composite import Composite, counting, filled, number
from tilery.dsl.filters.indexing import Gather
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.reshaping import reshape
from tilery.dsl.filters.scattering import Scatter
from tilery.dsl.filters.window import Padding, Window, window_of
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import expect_shape
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size


def _places(window: Window, sizes: Shape) -> tuple[Shape, ImageNode]:
    """The padded sizes, and for each tap and each patch the flat position in those."""
    padded = tuple(size + sum(pad) for size, pad in zip(sizes, window.pads(sizes), strict=True))
    outputs, place = window.output(sizes), number(0)
    shape = dims.volume(window.kernel), dims.volume(outputs)
    for axis, size in enumerate(padded):
        tap = counting(shape, 0) / math.prod(window.kernel[axis + 1 :]) % window.kernel[axis]
        patch = counting(shape, 1) / number(dims.volume(outputs[axis + 1 :])) % number(outputs[axis])
        place = place * number(size) + tap * window.dilation[axis] + patch * window.stride[axis]
    return padded, place


@dataclass(frozen=True)
class Unfold(Composite, stored_as="Unfold"):
    window: Window

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        return x[0], x[1] * dims.volume(self.window.kernel), dims.volume(self.window.output(x[2:]))

    def compose(self, *inputs: ImageNode) -> ImageNode:
        (x,) = inputs
        padded, places = _places(self.window, x.shape[2:])
        whole = apply(Pad(((0, 0), (0, 0), *self.window.pads(x.shape[2:])), "constant"), x)
        flat = reshape(whole, (*x.shape[:2], dims.volume(padded)))
        return reshape(apply(Gather(2), flat, places), self.shape(x.shape))


@filter_function
def unfold(
    x: ImageNode,
    kernel: Ints,
    dilation: Ints = 1,
    padding: Padding = 0,
    stride: Ints = 1,
    *,
    name: str | None = None,
) -> ImageNode:
    """Each window as a column, with shape (batch, channels × taps, windows), as PyTorch's `unfold`."""
    return apply(Unfold(window_of(x, kernel, stride, dilation, padding)), x, name=name)


@dataclass(frozen=True)
class Fold(Composite, stored_as="Fold"):
    window: Window
    sizes: Shape

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        if len(x) != 3:
            raise ShapeError(f"needs (batch, channels × taps, windows), and got {dims.show(x)}")
        shape = (x[0], x[1] // dims.volume(self.window.kernel), *self.sizes)
        expect_shape("the columns", x, Unfold(self.window).shape(shape))
        return shape

    def compose(self, *inputs: ImageNode) -> ImageNode:
        (padded, places), front = _places(self.window, self.sizes), self.shape(inputs[0].shape)[:2]
        columns = reshape(inputs[0], (*front, *places.shape))
        sums = apply(Scatter(2, "sum"), filled((*front, dims.volume(padded)), 0), places, columns)
        crops = ((-before, -after) for before, after in self.window.pads(self.sizes))
        return apply(Pad(((0, 0), (0, 0), *crops), "constant"), reshape(sums, (*front, *padded)))


@filter_function
def fold(
    x: ImageNode,
    size: "list[Size] | tuple[Size, ...]",
    kernel: Ints,
    dilation: Ints = 1,
    padding: Padding = 0,
    stride: Ints = 1,
    *,
    name: str | None = None,
) -> ImageNode:
    """The image of that `size` in which the columns that `unfold` makes are summed, as PyTorch's `fold`."""
    sizes = arguments.sizes("size", size, 1)
    if not sizes:
        raise ArgumentError("size must have an entry for each spatial axis")
    window = window_of(ImageNode(None, (1, 1, *sizes), "float32", "image"), kernel, stride, dilation, padding)
    return apply(Fold(window, sizes), x, name=name)
