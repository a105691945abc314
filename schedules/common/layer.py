"""A convolution, as the schedules of every target see it.

Rules tile the last two spatial axes. A convolution in one dimension has images of one row. One in three is a
batch of two-dimensional ones, one for each plane of the output, that each sum over several input planes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilery.dsl.filters.convolution import Conv, ConvTranspose, ConvWeightGradient
from tilery.dsl.filters.indexing import Slice
from tilery.dsl.filters.window import Pads, Window
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined
from tilery.schedules.definition import Definition
from tilery.schedules.machine import FLOAT_BYTES

SMALL_BLOCK = 32
"""The outputs in the block by which a window is judged to be sparse: a few register tiles."""


@dataclass(frozen=True)
class Slide:
    """The geometry of a sliding window along one axis, from `source` inputs to `size` outputs.

    Attributes:
        before: The padding before the input, or what a transposed convolution crops before its output.
    """

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    source: Size = 1
    size: Size = 1
    is_transposed: bool = False

    @property
    def span(self) -> int:
        """The inputs from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    def position(self, output: Expr, tap: Expr) -> tuple[Expr, list[Expr]]:
        """The input position that a tap of an output reads, and the conditions for it not to be padding."""
        before, conditions = tensors.size(self.before), []
        at = output * self.stride + tap * self.dilation - before
        if self.is_transposed:
            spread = output + before - tap * self.dilation
            at, conditions = spread // self.stride, [spread % self.stride == 0] * (self.stride > 1)
        return at, conditions if self.is_inside else [*conditions, tensors.within(at, self.source)]

    @property
    def is_inside(self) -> bool:
        """Whether it is certain that no tap falls in the padding."""
        reach = (self.size - 1) * self.stride + self.span - 1 - self.before
        is_one_to_one = (self.kernel, self.before, self.size) == (1, 0, (self.source - 1) // self.stride + 1)
        if self.is_transposed:
            return is_one_to_one and self.stride == 1
        return is_one_to_one or (dims.below(self.before, 1) and dims.below(reach, self.source))

    def uses(self) -> list[float]:
        """For each tap, the fraction of the outputs at which it reads an input and not padding."""
        sizes = dims.fixed((self.before, self.source, self.size))
        if sizes is None or self.is_transposed:
            return [1 / self.stride if self.is_transposed else 1] * self.kernel
        before, source, size = sizes
        offsets = (before - tap * self.dilation for tap in range(self.kernel))
        ends = ((dims.ceil_div(at, self.stride), dims.ceil_div(at + source, self.stride)) for at in offsets)
        return [max(min(stop, size) - max(start, 0), 0) / size for start, stop in ends]

    def trimmed(self) -> tuple["Slide", range]:
        """The slide without the taps at either end that only ever read padding, and the taps kept."""
        used = [tap for tap, share in enumerate(self.uses()) if share] or [0]
        kept = range(used[0], used[-1] + 1)
        return replace(self, kernel=len(kept), before=self.before - kept.start * self.dilation), kept


def slides_of(window: Window, pads: Pads, x: Shape, out: Shape, is_transposed: bool = False) -> list[Slide]:
    axes = zip(window.kernel, window.stride, window.dilation, pads, x[2:], out[2:], strict=True)
    return [Slide(k, s, d, pad[0], n, m, is_transposed) for k, s, d, pad, n, m in axes]


class Plane(NamedTuple):
    """A two-dimensional slice of one image, at the indices `outer` on the spatial axes before the last two.

    Unless `is_live`, the slice lies in the padding, and `outer` is clamped to the input.
    """

    image: Expr
    outer: Index
    is_live: Expr


@dataclass(frozen=True)
class Layer:
    """A convolution. Channels are counted in one group.

    Attributes:
        slides: One for each spatial axis.
        window: That of the last two axes, to which `source`, `size` and `before` refer too.
        depth: The input channels of one group.
        channels: The output channels of one group.
        repacks: Whether the weight changes from run to run, and so is packed in each.
        trimming: The op, if any, that cuts the taps which no output uses off the weight.
    """

    slides: tuple[Slide, ...]
    window: Window
    groups: int
    depth: int
    channels: int
    image_count: Size
    flops: Size
    repacks: bool
    trimming: tuple[Op, ...] = ()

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
        """The layer of `op` from the anchor's first input to an output of the shape `out`."""
        assert definition.anchor is not None
        x, window = definition.shape_at(definition.anchor.sources[0]), op.window
        channels = dims.fixed((x[1], out[1]))
        if channels is None or 0 in (*x, *out):
            raise Declined("it is empty, or its channels are an open size")
        pads = op.pads(x[2:]) if isinstance(op, ConvTranspose) else window.pads(x[2:])
        slides = slides_of(window, pads, x, out, isinstance(op, ConvTranspose))
        trimming: tuple[Op, ...] = ()
        if isinstance(op, Conv):
            slides, kept = map(list, zip(*(slide.trimmed() for slide in slides), strict=True))
            if tuple(map(len, kept)) != window.kernel:
                trimming = (Slice((*[(None, None, 1)] * 2, *((r.start, r.stop, 1) for r in kept))),)
        tiled = [Slide(), *slides][-2:]
        kernel, stride, dilation = zip(*((s.kernel, s.stride, s.dilation) for s in tiled), strict=True)
        window = Window(kernel, stride, dilation, ((0, 0), *pads)[-2:])
        depth, width = (count // op.groups for count in channels)
        costs = definition.flops, definition.repacks
        return Layer(tuple(slides), window, op.groups, depth, width, x[0], *costs, trimming)

    @property
    def tiled(self) -> tuple[Slide, ...]:
        """The slides of the last two axes, which rules tile. A 1-D layer gets a trivial first one."""
        return (Slide(), *self.slides)[-2:]

    @property
    def source(self) -> Shape:
        """The input's height and width."""
        return tuple(slide.source for slide in self.tiled)

    @property
    def size(self) -> Shape:
        """The output's height and width."""
        return tuple(slide.size for slide in self.tiled)

    @property
    def before(self) -> Shape:
        """The padding above and to the left."""
        return tuple(slide.before for slide in self.tiled)

    @property
    def is_transposed(self) -> bool:
        return self.slides[0].is_transposed

    @property
    def _stacked(self) -> Shape:
        return (self.image_count, *(slide.size for slide in self.slides[:-2]))

    @property
    def batch(self) -> Size:
        """The number of output planes over all images. For a 2-D layer it is the number of images."""
        return dims.volume(self._stacked)

    @property
    def planes(self) -> int:
        """The number of input planes under one window. For a 2-D layer it is 1."""
        return math.prod(slide.kernel for slide in self.slides[:-2])

    def plane(self, n: Expr, number: Expr = 0) -> Plane:
        """The input plane that the output plane `n` reads at the window's plane `number`."""
        (image, *outputs), outer = tensors.unravel(tensors.size(n), self._stacked), self.slides[:-2]
        taps = tensors.unravel(tensors.size(number), [slide.kernel for slide in outer])
        found = list(map(Slide.position, outer, outputs, taps))
        at = (loops.bind(tensors.clamp(i, s.source), "plane") for (i, _), s in zip(found, outer, strict=True))
        conditions = [condition for _, own in found for condition in own]
        return Plane(image, tuple(at), tensors.every(conditions) if conditions else True)

    def spatial_index(self, outer: Sequence[Expr], y: Expr, x: Expr) -> Index:
        """An index over all of the layer's spatial axes. A 1-D layer ignores `y`."""
        return (*outer, y, x)[-len(self.slides) :]

    def tap_index(self, plane: Expr, ky: Expr, kx: Expr) -> Index:
        """The spatial index of a tap in the weight."""
        outer = tensors.unravel(tensors.size(plane), [slide.kernel for slide in self.slides[:-2]])
        return self.spatial_index(outer, ky, kx)

    def output_index(self, n: Expr, channel: Expr, y: Expr, x: Expr) -> Index:
        """The index in the result of a pixel of the output plane `n`."""
        image, *outer = tensors.unravel(n, self._stacked)
        return (image, channel, *self.spatial_index(outer, y, x))

    @property
    def is_sparse(self) -> bool:
        """Whether a patch under a small block would be mostly pixels that no tap reads."""
        rows = 1 if self.size[0] == 1 else 2
        return math.prod(self.patch_size(rows, SMALL_BLOCK // rows)) > SMALL_BLOCK * self.taps

    @property
    def taps(self) -> int:
        """The number of taps in one plane of the window."""
        return self.window.kernel[0] * self.window.kernel[1]

    @property
    def weight_bytes(self) -> int:
        return self.groups * self.channels * self.depth * self.planes * self.taps * FLOAT_BYTES

    @property
    def images(self) -> int:
        """`batch`, or 1 if that is open, for cost models."""
        return dims.typical(self.batch, 1)

    def corner(self, y: Expr, x: Expr) -> tuple[Expr, Expr]:
        """The input position of the first tap of an output pixel's window. It may lie in the padding."""
        top, left = (
            loops.bind(i * stride - tensors.size(pad), "corner")
            for i, stride, pad in zip((y, x), self.window.stride, self.before, strict=True)
        )
        return top, left

    def readers(self, strip: int, taps: int = 0) -> dict[int, list[tuple[int, int]]]:
        """For each input column under a strip of outputs, the pairs of an output and a tap that read it.

        Args:
            taps: How many of a row's first taps count. By default all do.
        """
        readers: dict[int, list[tuple[int, int]]] = {}
        for output, tap in itertools.product(range(strip), range(taps or self.window.kernel[1])):
            column = output * self.window.stride[1] + tap * self.window.dilation[1]
            readers.setdefault(column, []).append((output, tap))
        return readers

    def patch_size(self, rows: int, columns: int) -> tuple[int, int]:
        """The height and width of the *patch*: the input pixels that a block of outputs reads."""
        height, width = (
            (n - 1) * s + span
            for n, s, span in zip((rows, columns), self.window.stride, self.window.span, strict=True)
        )
        return height, width


def live_share(slides: Sequence[Slide]) -> float:
    """The share of all taps along these axes that read an input, and not padding or a gap."""
    return math.prod(sum(slide.uses()) / slide.kernel for slide in slides)
