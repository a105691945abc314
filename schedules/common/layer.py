"""A two-dimensional convolution, as the schedules of every target see it."""

import itertools
from dataclasses import dataclass

from tilery.dsl.filters.convolution import Conv, ConvTranspose, ConvWeightGradient
from tilery.dsl.filters.window import Window
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES

MAX_DEPTHWISE_WIDTH = 15
"""A row of the window is unrolled, and its weights are kept in registers."""


@dataclass(frozen=True)
class Layer:
    """A two-dimensional convolution. Channels are counted in one group."""

    window: Window
    groups: int
    depth: int
    channels: int
    batch: Size
    source: Shape
    size: Shape
    before: Shape
    flops: Size
    repacks: bool
    is_transposed: bool

    @staticmethod
    def of(definition: Definition, *kinds: type[Conv] | type[ConvTranspose]) -> "Layer":
        """The anchor, if it is of one of `kinds`: by default, a plain convolution."""
        anchor, kinds = definition.anchor, kinds or (Conv,)
        if anchor is None or not isinstance(anchor.op, Conv | ConvTranspose) or type(anchor.op) not in kinds:
            raise Declined(f"it is no {' or '.join(kind.__name__ for kind in kinds)}")
        return Layer._between(definition, anchor.op, anchor.shape)

    @staticmethod
    def of_weight_gradient(definition: Definition) -> "Layer":
        """The convolution that a weight gradient is taken of."""
        anchor = definition.anchor
        if anchor is None or not isinstance(anchor.op, ConvWeightGradient):
            raise Declined("it is not the gradient of a convolution's weight")
        return Layer._between(definition, anchor.op, definition.shape_at(anchor.sources[1]))

    @staticmethod
    def _between(
        definition: Definition, op: Conv | ConvTranspose | ConvWeightGradient, out: Shape
    ) -> "Layer":
        assert definition.anchor is not None
        x = definition.shape_at(definition.anchor.sources[0])
        channels = dims.fixed((x[1], out[1]))
        if len(x) != 4 or channels is None or 0 in (*x, *out):
            raise Declined("it is not over images with fixed channels")
        pads = op.pads(x[2:]) if isinstance(op, ConvTranspose) else op.window.pads(x[2:])
        depth, width = (count // op.groups for count in channels)
        sizes = x[0], x[2:], out[2:], tuple(pad[0] for pad in pads)
        costs = definition.flops, definition.repacks
        return Layer(op.window, op.groups, depth, width, *sizes, *costs, isinstance(op, ConvTranspose))

    @property
    def is_sparse(self) -> bool:
        """Whether a patch under a small block would be mostly pixels that no tap reads."""
        height, width = self.patch_size(2, 16)
        return self.groups == 1 and height * width > 2 * 16 * self.taps

    @property
    def taps(self) -> int:
        return self.window.kernel[0] * self.window.kernel[1]

    @property
    def weight_bytes(self) -> int:
        return self.groups * self.channels * self.depth * self.taps * FLOAT_BYTES

    @property
    def images(self) -> int:
        return dims.typical(self.batch, 1)

    def corner(self, y: Expr, x: Expr) -> tuple[Expr, Expr]:
        """Where the window of an output pixel begins in the input."""
        top, left = (
            loops.bind(i * stride - tensors.size(pad), "corner")
            for i, stride, pad in zip((y, x), self.window.stride, self.before, strict=True)
        )
        return top, left

    def readers(self, strip: int) -> dict[int, list[tuple[int, int]]]:
        """For each input column under a strip of outputs, the outputs that read it and their taps."""
        readers: dict[int, list[tuple[int, int]]] = {}
        for output, tap in itertools.product(range(strip), range(self.window.kernel[1])):
            column = output * self.window.stride[1] + tap * self.window.dilation[1]
            readers.setdefault(column, []).append((output, tap))
        return readers

    def patch_size(self, rows: int, columns: int) -> tuple[int, int]:
        """The input pixels that a block of outputs reads."""
        height, width = (
            (n - 1) * s + span
            for n, s, span in zip((rows, columns), self.window.stride, self.window.span, strict=True)
        )
        return height, width


def depthwise_layer(definition: Definition) -> Layer:
    layer = Layer.of(definition)
    if layer.depth != 1 or layer.channels != 1 or layer.groups == 1:
        raise Declined("its groups are not single channels")
    if layer.window.kernel[1] > MAX_DEPTHWISE_WIDTH:
        raise Declined("its window is too wide to unroll")
    return layer
