"""Convolution and transposed convolution. Each is the other's gradient."""

from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints, Values, filter_function
from tilery.dsl.filters.weighted import Weighted, given_weight, output_count, weighted_layer
from tilery.dsl.filters.window import Padding, Pads, Window, window_of
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Move, Op, Part, expect_rank, expect_shape
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box, Interval
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


def _split_in_groups(what: str, channels: Size, groups: int) -> Size:
    if isinstance(channels, int) and channels % groups:
        raise ShapeError(f"{channels} {what} channels cannot be split into {groups} groups")
    return channels // groups


def _same_groups(channels: Interval, outputs: Size, inputs: Size, groups: int) -> Interval:
    """The input channels of the groups that hold these output channels."""
    if groups == 1:
        return 0, inputs
    return boxes.scaled(boxes.quotients(channels, outputs // groups), inputs // groups)


def _transposed_box(
    window: Window, pads: Pads, groups: int, box: Box, x: Shape, weight: Shape
) -> tuple[Box, Box]:
    """What `box` of a transposed convolution's result needs of its input and of its weight."""
    channels = _same_groups(box[1], weight[1] * groups, x[1], groups)
    columns = box[1] if groups == 1 else boxes.remainders(box[1], weight[1])
    pixels = window.windows_over(box[2:], pads, x[2:])
    return (box[0], channels, *pixels), (channels, columns, *boxes.whole(weight[2:]))


@dataclass(frozen=True)
class Conv(Weighted, stored_as="Conv"):
    window: Window
    groups: int = 1
    spatial = True

    def product_shape(self, x: Shape, weight: Shape) -> Shape:
        expect_rank(weight, 3, "out channels, in channels / groups, height, width")
        _split_in_groups("output", weight[0], self.groups)
        if dims.unify(x[1], weight[1] * self.groups) is None:
            raise ShapeError(
                f"the weight, of shape {dims.show(weight)} in {self.groups} group(s), takes "
                f"{weight[1] * self.groups} channels, and the input has {x[1]}"
            )
        expect_shape("weight", weight, (*weight[:2], *self.window.kernel))
        return (x[0], weight[0], *self.window.output(x[2:]))

    def product_box(self, box: Box, x: Shape, weight: Shape) -> tuple[Box, Box]:
        channels = _same_groups(box[1], weight[0], x[1], self.groups)
        pixels = self.window.receptive_field(x[2:], box[2:])
        return (box[0], channels, *pixels), (box[1], *boxes.whole(weight[1:]))

    def products(self, shape: Shape, x: Tensor, weight: Tensor) -> Tensor:
        def element(index: Index) -> Expr:
            n, out, *at = index
            group = tensors.divide(out, shape[1] // self.groups)[0] if self.groups > 1 else tensors.size(0)
            first = group * tensors.size(weight.shape[1])
            return tensors.sum_over(
                weight.shape[1:],
                lambda k: self.window.read(x, (n, first + k[0]), tuple(at), k[1:], 0) * weight[(out, *k)],
            )

        return tensors.compute(shape, element)

    def product_gradient(self, emit: Emit, source: int, incoming: Part, x: Part, weight: Part) -> Part:
        if source == 0:
            return emit(ConvGradient(self), incoming, weight, x)
        return emit(ConvWeightGradient(self.window, self.groups), x, incoming)


@dataclass(frozen=True)
class ConvGradient(Op, stored_as="ConvGradient"):
    """The gradient of a convolution's input, from that of its result, its weight, and the input's shape."""

    forward: Conv
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        incoming, weight, x = shapes
        expect_shape("the incoming gradient", incoming, self.forward.shape(x, weight))
        return x

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        (incoming, weight, x), window = shapes, self.forward.window
        read = _transposed_box(window, window.pads(x[2:]), self.forward.groups, box, incoming, weight)
        return (*read, ((0, 0),) * len(x))

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        incoming, weight, x = inputs
        window, groups = self.forward.window, self.forward.groups
        pads, rank = window.pads(x.shape[2:]), len(window.kernel)
        if max(window.stride) == 1:  # a plain convolution, which can use Winograd
            spans = zip(window.span, pads, strict=True)
            opposite = window.with_pads([(span - 1 - a, span - 1 - b) for span, (a, b) in spans])
            return emit(Conv(opposite, groups), incoming, emit(ReversedWeight(groups), weight))
        axes = zip(incoming.shape[2:], window.stride, window.span, pads, x.shape[2:], strict=True)
        crops = [(a, (n - 1) * stride + span - a - size) for n, stride, span, (a, _), size in axes]
        return emit(ConvTranspose(window.with_pads(crops), groups, (0,) * rank), incoming, weight)


@dataclass(frozen=True)
class ReversedWeight(Move, stored_as="ReversedWeight"):
    """A convolution's weight for going backwards: taps mirrored, and inputs and outputs swapped."""

    groups: int

    def shape(self, *shapes: Shape) -> Shape:
        outputs, depth, *taps = shapes[0]
        return (depth * self.groups, outputs // self.groups, *taps)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,) = inputs

        def element(index: Index) -> Expr:
            group, channel = tensors.unravel(index[0], (self.groups, weight.shape[1]))
            taps = [tensors.size(size - 1) - tap for tap, size in zip(index[2:], shape[2:], strict=True)]
            return weight[(group * tensors.size(shape[1]) + index[1], channel, *taps)]

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class ConvWeightGradient(Op, stored_as="ConvWeightGradient"):
    """From a convolution's input and its result's gradient: their products, summed over all pixels."""

    window: Window
    groups: int
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        x, incoming = shapes
        depths = (size // self.groups * self.groups for size in (x[1], incoming[1]))
        expect_shape("the channels, in whole groups,", tuple(depths), (x[1], incoming[1]))
        expect_shape("the incoming gradient", incoming, (x[0], incoming[1], *self.window.output(x[2:])))
        return (incoming[1], x[1] // self.groups, *self.window.kernel)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        x, incoming = shapes
        groups = boxes.quotients(box[0], incoming[1] // self.groups)
        channels = boxes.ravel((groups, box[1]), (self.groups, x[1] // self.groups))
        return boxes.replaced(boxes.whole(x), 1, channels), boxes.replaced(boxes.whole(incoming), 1, box[0])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, incoming = inputs

        def term(index: Index, k: Index) -> Expr:
            out, channel, *tap = index
            group = tensors.unravel(out, (self.groups, shape[0] // self.groups))[0]
            value = self.window.read(
                x, (k[0], group * tensors.size(shape[1]) + channel), k[1:], tuple(tap), 0
            )
            return value * incoming[(k[0], out, *k[1:])]

        pixels = (incoming.shape[0], *incoming.shape[2:])
        return tensors.compute(shape, lambda index: tensors.sum_over(pixels, lambda k: term(index, k)))

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 2 * dims.volume(shapes[1]) * dims.volume(shape[1:])


@dataclass(frozen=True)
class ConvTranspose(Weighted, stored_as="ConvTranspose"):
    window: Window
    groups: int
    output_padding: tuple[int, ...]
    output_size: Shape | None = None
    """If given, the padding is whatever leaves this size, split as `window.padding` says."""
    spatial = True

    def _full_size(self, sizes: Shape) -> list[Size]:
        axes = zip(sizes, self.window.stride, self.window.span, self.output_padding, strict=True)
        return [(n - 1) * stride + span + extra for n, stride, span, extra in axes]

    def pads(self, sizes: Shape) -> Pads:
        """What is cropped from each side of the full result."""
        if not isinstance(self.window.padding, str):
            return self.window.padding
        wanted = self.output_size or [n * s for n, s in zip(sizes, self.window.stride, strict=True)]
        totals = [full - size for full, size in zip(self._full_size(sizes), wanted, strict=True)]
        halves = self.window.split([dims.maximum(total, 0) for total in totals])
        return tuple((before, total - before) for (before, _), total in zip(halves, totals, strict=True))

    def product_shape(self, x: Shape, weight: Shape) -> Shape:
        expect_rank(weight, 3, "in channels, out channels / groups, height, width")
        expect_shape("weight", weight, (x[1], weight[1], *self.window.kernel))
        _split_in_groups("input", weight[0], self.groups)
        sizes = [n - a - b for n, (a, b) in zip(self._full_size(x[2:]), self.pads(x[2:]), strict=True)]
        if any(dims.falls_short(size, 1) for size in (*sizes, *x[2:])):
            raise ShapeError(f"padding {self.window.padding} leaves nothing of an input of {dims.show(x)}")
        for (_, after), stride in zip(self.pads(x[2:]), self.window.stride, strict=True):
            if dims.falls_short(after, -stride):
                raise ShapeError(f"an input of {dims.show(x)} cannot fill an output of {self.output_size}")
        return (x[0], weight[1] * self.groups, *sizes)

    def product_box(self, box: Box, x: Shape, weight: Shape) -> tuple[Box, Box]:
        return _transposed_box(self.window, self.pads(x[2:]), self.groups, box, x, weight)

    def products(self, shape: Shape, x: Tensor, weight: Tensor) -> Tensor:
        depth, sizes = weight.shape[0] // self.groups, x.shape[2:]

        def term(index: Index, k: Index) -> Expr:
            group, out = tensors.divide(index[1], weight.shape[1])
            channel, source, reached = group * tensors.size(depth) + k[0], [], []
            axes = zip(index[2:], k[1:], self.window.stride, self.window.dilation, strict=True)
            for (i, tap, stride, dilation), n, pad in zip(axes, sizes, self.pads(sizes), strict=True):
                spread = i + tensors.size(pad[0]) - tap * dilation
                reached += [spread % stride == 0, tensors.within(spread // stride, n)]
                source.append(tensors.clamp(spread // stride, n))
            product = x[(index[0], channel, *source)] * weight[(channel, out, *k[1:])]
            return tensors.select(tensors.every(reached), product, 0)

        box = (depth, *self.window.kernel)
        return tensors.compute(shape, lambda index: tensors.sum_over(box, lambda k: term(index, k)))

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 2 * dims.volume(shapes[0]) * dims.volume(shapes[1][1:])

    def product_gradient(self, emit: Emit, source: int, incoming: Part, x: Part, weight: Part) -> Part:
        return emit(ConvTransposeGradient(self, source), incoming, x, weight)


@dataclass(frozen=True)
class ConvTransposeGradient(Op, stored_as="ConvTransposeGradient"):
    """A transposed convolution is the gradient of a convolution, whose own ops then serve."""

    forward: ConvTranspose
    source: int
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        expect_shape("the incoming gradient", shapes[0], self.forward.shape(*shapes[1:]))
        return shapes[1 + self.source]

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        (incoming, x, weight), forward = inputs, self.forward
        axes = zip(forward.pads(x.shape[2:]), forward.output_padding, strict=True)
        window = forward.window.with_pads([(before, after - extra) for (before, after), extra in axes])
        if self.source == 0:
            return emit(Conv(window, forward.groups), incoming, weight)
        return emit(ConvWeightGradient(window, forward.groups), incoming, x)


@filter_function
def conv(
    x: ImageNode,
    channels: int | None = None,
    kernel: Ints | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    bias: Values = True,
    *,
    weight: Values = None,
    data_source: object | None = None,
    seed: int | None = None,
    trainable: bool = True,
    name: str | None = None,
) -> ImageNode:
    """Convolution, as PyTorch's `Conv2d`: `y[n, o] = bias[o] + Σ weight[o, c] ⋆ x[n, c]`.

    Args:
        x: (batch, in channels, height, width). One or three spatial axes also work.
        channels: Output channels. They and `kernel` may be left to `weight`.
        padding: Zeros on each side: an int, (vertical, horizontal), ((top, bottom), (left, right)),
            "valid" or "same".
        bias: True to create one, False for none, or its values.
        weight: (channels, in channels / groups, *kernel), as an array or as a node to share.
        data_source: An object with `weight()` and `bias()`, which `session.reload()` reads again.
        seed: For parameters that are not given. By default their names seed them.
        trainable: If False, training passes gradients through it and leaves its parameters alone.

    Example:
        >>> y = ty.conv(ty.image("x", channels=3), 32, kernel=3, padding=1, name="c1")
    """
    groups = checks.integer("groups", groups, 1)
    weight, known = given_weight(weight, data_source, len(arguments.node(x).shape))
    window = window_of(x, _kernel(kernel, known), stride, dilation, padding)
    out = output_count("channels", channels, known[0] if known else None)
    shape = (out, _split_in_groups("input", x.shape[1], groups), *window.kernel)
    return weighted_layer(
        Conv(window, groups), x, weight, shape, bias, out, data_source, seed, trainable, name
    )


@filter_function
def conv_transpose(
    x: ImageNode,
    channels: int | None = None,
    kernel: Ints | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    bias: Values = True,
    dilation: Ints = 1,
    *,
    weight: Values = None,
    data_source: object | None = None,
    seed: int | None = None,
    trainable: bool = True,
    name: str | None = None,
) -> ImageNode:
    """Transposed convolution, as PyTorch's `ConvTranspose2d`. The arguments are those of `conv`.

    Each size becomes `(size - 1) * stride + dilation * (kernel - 1) + 1 + output_padding`, less the
    padding on both sides; with padding "same" it becomes `size * stride`. The weight has shape
    (in channels, channels / groups, *kernel).

    Example:
        >>> doubled = ty.conv_transpose(ty.image("x", channels=8), 4, kernel=4, stride=2, padding=1)
    """
    groups = checks.integer("groups", groups, 1)
    weight, known = given_weight(weight, data_source, len(arguments.node(x).shape))
    window = window_of(x, _kernel(kernel, known), stride, dilation, padding)
    extra = arguments.per_axis("output_padding", output_padding, len(window.kernel), least=0)
    out = output_count("channels", channels, known[1] * groups if known else None)
    shape = (x.shape[1], _split_in_groups("output", out, groups), *window.kernel)
    return weighted_layer(
        ConvTranspose(window, groups, extra), x, weight, shape, bias, out, data_source, seed, trainable, name
    )


def _kernel(kernel: Ints | None, weight_shape: Shape) -> Ints:
    found = dims.fixed(weight_shape[2:]) if kernel is None else kernel
    if found is None or (kernel is None and not found):
        raise ArgumentError("needs a kernel size or a weight")
    return found
