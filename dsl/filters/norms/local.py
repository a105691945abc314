"""Normalization by a neighbourhood: of channels, or of pixels."""

import math
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.checks import number
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints, apply, filter_function, unrounded
from tilery.dsl.filters.arithmetic import multiply
from tilery.dsl.filters.mathematics import power, raised
from tilery.dsl.filters.neurons import linear
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.pooling import AvgPool, Pool, avg_pool
from tilery.dsl.filters.reshaping import Crop
from tilery.dsl.filters.window import window_of
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Op, Part, expect_rank, expect_shape, pointwise
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


@dataclass(frozen=True)
class PadChannels(Op, stored_as="PadChannels"):
    """Zero channels on both sides. It is stored, so that its reader shifts whole vectors."""

    before: int
    after: int
    spatial = True

    def _pad(self, rank: int) -> Pad:
        return Pad(((0, 0), (self.before, self.after), *((0, 0),) * (rank - 2)), "constant")

    def shape(self, *shapes: Shape) -> Shape:
        expect_rank(shapes[0], 2, "batch, channels, ...")
        return self._pad(len(shapes[0])).shape(*shapes)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return self._pad(len(box)).input_box(box, *shapes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return self._pad(len(shape)).define(shape, *inputs)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 0

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(Crop(1, self.before, inputs[0].shape[1]), incoming)


@dataclass(frozen=True)
class LocalResponseNorm(Op, stored_as="LocalResponseNorm"):
    """Reads the result of `PadChannels`."""

    before: int
    after: int
    alpha: float
    beta: float
    k: float
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        return (x[0], x[1] - self.before - self.after, *x[2:])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        start, stop = box[1]
        return (boxes.replaced(box, 1, (start, stop + self.size - 1)),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(i: Index) -> Expr:
            centre, base = self.centre_and_base(inputs[0], i)
            return tensors.ratio(centre, raised(base, self.beta))

        return tensors.compute(shape, element)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return (2 * (self.before + self.after) + 6) * dims.volume(shape)

    @property
    def size(self) -> int:
        return self.before + 1 + self.after

    def centre_and_base(self, x: Tensor, i: Index) -> tuple[Expr, Expr]:
        taps = [x[(i[0], i[1] + shift, *i[2:])] for shift in range(self.size)]
        energy = sum((tap * tap for tap in taps[1:]), taps[0] * taps[0])
        return taps[self.before], energy * (self.alpha / self.size) + self.k

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(LocalResponseGradient(self), incoming, *inputs)


@dataclass(frozen=True)
class LocalResponseGradient(Op, stored_as="LocalResponseGradient"):
    norm: LocalResponseNorm
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[1]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        norm, (incoming, x) = self.norm, inputs
        direct = tensors.stored(
            incoming.shape, lambda i: incoming[i] * raised(norm.centre_and_base(x, i)[1], -norm.beta)
        )
        shared = tensors.stored(
            incoming.shape, lambda i: direct[i] * tensors.ratio(*norm.centre_and_base(x, i))
        )

        def behind(values: Tensor, i: Index, shift: int) -> Expr:
            at, channels = i[1] - shift, values.shape[1]
            return tensors.select(
                tensors.within(at, channels), values[(i[0], tensors.clamp(at, channels), *i[2:])], 0
            )

        def element(i: Index) -> Expr:
            total = sum(behind(shared, i, shift) for shift in range(norm.size))
            return behind(direct, i, norm.before) - x[i] * total * (2 * norm.alpha * norm.beta / norm.size)

        return tensors.compute(shape, element)


@filter_function
def local_response_norm(
    x: ImageNode,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    name: str | None = None,
) -> ImageNode:
    """`x / (k + alpha * mean(x²)) ** beta`, with the mean over `size` neighbouring channels.

    Channels beyond the ends count as zero. An even window reaches further ahead, as in ONNX.
    """
    reach = (checks.integer("size", size, 1) - 1) // 2, int(size) // 2
    op = LocalResponseNorm(*reach, number("alpha", alpha), number("beta", beta), number("k", k))
    return apply(op, apply(PadChannels(*reach), x), name=name)


@filter_function
def spatial_norm(
    x: ImageNode,
    kernel: Ints,
    alpha: float = 1.0,
    beta: float = 0.5,
    delta: float = 1.0,
    *,
    name: str | None = None,
) -> ImageNode:
    """`x / (delta + alpha * mean(x²)) ** beta`, with the mean over a window of pixels in one channel.

    Pixels beyond the edges count as zero.
    """
    energy = unrounded(avg_pool(unrounded(multiply(arguments.node(x), x)), kernel, 1, "same"))
    scale, shift = number("alpha", alpha), number("delta", delta)
    return multiply(x, power(energy, -number("beta", beta), scale=scale, shift=shift), name=name)


class LocalVariance(Pool, stored_as="LocalVariance"):
    """The variance of each window about the given means, padding apart."""

    def shape(self, *shapes: Shape) -> Shape:
        expect_shape("the means", shapes[1], super().shape(shapes[0]))
        return shapes[1]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (*super().input_box(box, shapes[0]), box)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        window, (x, mean) = self.window, inputs
        sizes, average = x.shape[2:], AvgPool(window, count_include_pad=False)

        def term(i: Index, k: Index) -> Expr:
            inside = map(tensors.within, window.positions(sizes, i[2:], k), sizes)
            offset = window.read(x, i[:2], i[2:], k, None) - mean[i]
            return tensors.select(tensors.every(list(inside)), offset * offset, 0)

        sums = tensors.compute(shape, lambda i: tensors.sum_over(window.kernel, lambda k: term(i, k)))
        return tensors.compute(shape, lambda i: sums[i] / tensors.real(average.count(sizes, i[2:])))

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 3 * dims.volume(shape) * math.prod(self.window.kernel)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        (x, mean), average = inputs, AvgPool(self.window, count_include_pad=False)
        if source:
            return pointwise(emit, lambda g, m, found: g * (m - found) * 2, incoming, mean, emit(average, x))
        weighted = pointwise(emit, lambda g, m: g * m, incoming, mean)
        spread = (average.backward(emit, 0, part, result, x) for part in (incoming, weighted))
        return pointwise(emit, lambda v, g, gm: (v * g - gm) * 2, x, *spread)


@filter_function
def local_contrast_norm(
    x: ImageNode,
    kernel: Ints,
    alpha: float = 1.0,
    beta: float = 0.5,
    delta: float = 1 / 1024,
    *,
    p0: float = 1.0,
    pm: float = 0.0,
    ps: float = 1.0,
    name: str | None = None,
) -> ImageNode:
    """`pm + ps * (x - p0 * mean) / (delta + alpha * variance) ** beta`, over a window of pixels.

    The mean and the biased variance are those of the window's pixels that lie within the image.
    """
    mean = unrounded(avg_pool(x, kernel, 1, "same", count_include_pad=False))
    variance = unrounded(apply(LocalVariance(window_of(x, kernel, 1, 1, "same")), x, mean))
    gain = power(variance, -number("beta", beta), scale=number("alpha", alpha), shift=number("delta", delta))
    return linear((x - mean * number("p0", p0)) * gain, number("ps", ps), number("pm", pm), name=name)
