"""What the convolution schedules share: the layer's sizes, and reading its input."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.filters.convolution_gradients import ConvWeightGradient
from tilery.dsl.filters.layout import Pad
from tilery.dsl.filters.window import Window
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Declined
from tilery.schedules.common.loops import Buffer
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.machine import FLOAT_BYTES, Machine
from tilery.schedules.definition import Definition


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

    def patch_size(self, rows: int, columns: int) -> tuple[int, int]:
        """The input pixels that a block of outputs reads."""
        height, width = (
            (n - 1) * s + span
            for n, s, span in zip((rows, columns), self.window.stride, self.window.span, strict=True)
        )
        return height, width


def even_block(total: Size, largest: int) -> int:
    """A block size up to `largest` that cuts `total` into nearly equal parts."""
    largest = max(largest, 1)
    return -(-total // -(-total // largest)) if isinstance(total, int) else largest


def choose_block(
    size: Shape, images: int, machine: Machine, fits: Callable[[int, int], bool]
) -> tuple[int, int]:
    """Rows and columns of a block of outputs: as large as `fits`, and shared evenly by the threads."""
    height, width = size
    columns = even_block(width, 64 if isinstance(width, int) else 24)
    while columns > 1 and not fits(2, columns):
        columns = even_block(width, columns // 2)
    rows = max((r for r in range(1, min(dims.typical(height, 12), 32) + 1) if fits(r, columns)), default=1)
    if not isinstance(height, int):
        return rows, columns
    others, bands = images * -(-dims.typical(width) // columns), -(-height // rows)
    while others * bands > 1 and others * bands % machine.threads and bands < height:
        bands += 1
    return -(-height // bands), columns


class Image:
    """A convolution's input, extended with zeros, and read through the ops fused before it."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._outer = self._inner = kernel.source(0)
        self._margin: Shape = (0, 0)
        assert kernel.definition.anchor is not None
        stage = kernel.definition.stage_at(kernel.definition.anchor.sources[0])
        if stage and isinstance(stage.op, Pad) and not stage.rounding:
            pads = stage.op.pads[2:]
            if all(dims.below(-1, side) for pad in pads for side in pad):
                self._inner, self._margin = kernel.tensors[stage.sources[0]], tuple(pad[0] for pad in pads)

    def anywhere(self, n: Expr, channel: Expr, y: Expr, x: Expr) -> Expr:
        height, width = self._outer.shape[2:]
        value = self._kernel.read(
            self._outer, (n, channel, tensors.clamp(y, height), tensors.clamp(x, width))
        )
        return tensors.select(tirx.all(tensors.within(y, height), tensors.within(x, width)), value, 0)

    def interior(self, n: Expr, channel: Expr, y: Expr, x: Expr) -> Expr:
        """Faster, for a position that no padding reaches."""
        top, left = map(tensors.size, self._margin)
        return self._kernel.read(self._inner, (n, channel, y - top, x - left))

    def is_interior(self, top: Expr, left: Expr, height: int, width: int) -> Expr:
        """Whether no padding reaches a box. False if no box of that size can be clear of it."""
        conditions = []
        for start, extent, margin, size in zip(
            (top, left), (height, width), self._margin, self._inner.shape[2:], strict=True
        ):
            if dims.below(size, extent):
                return False
            conditions += [start >= tensors.size(margin), start + extent <= tensors.size(margin + size)]
        return tirx.all(*conditions)

    def unfold(self, layer: Layer, buffer: Buffer, at: Expr, n: Expr, y: Expr, x: Expr) -> None:
        """Copy the window of one output pixel to `buffer`, tap by tap."""
        window, channels, (top, left) = layer.window, layer.depth * layer.groups, layer.corner(y, x)

        def copy(read: Callable[[Expr, Expr, Expr, Expr], Expr]) -> None:
            with loops.serial(window.kernel[0], "ky") as ky, loops.serial(window.kernel[1], "kx") as kx:
                tap = top + ky * window.dilation[0], left + kx * window.dilation[1]
                start = at + (ky * window.kernel[1] + kx) * channels
                loops.each_lane(
                    channels,
                    self._kernel.machine.lanes,
                    lambda c: loops.store(buffer, start + c, read(n, c, *tap)),
                )

        loops.branch(
            self.is_interior(top, left, *window.span),
            lambda: copy(self.interior),
            lambda: copy(self.anywhere),
        )

    def stage(self, patch: Buffer, n: Expr, top: Expr, left: Expr, box: tuple[Expr, int], pitch: int) -> None:
        """Copy a box of pixels to `patch`, `pitch` values apart, so that inner loops need no bounds."""
        channels, lanes = dims.typical(self._outer.shape[1]), self._kernel.machine.lanes
        with loops.serial(box[0], "y") as y, loops.serial(box[1], "x") as x:
            pixel = loops.bind((y * box[1] + x) * pitch, "pixel")

            def copy(read: Callable[[Expr, Expr, Expr, Expr], Expr]) -> None:
                loops.each_lane(
                    channels, lanes, lambda c: loops.store(patch, pixel + c, read(n, c, top + y, left + x))
                )

            loops.branch(
                self.is_interior(top + y, left + x, 1, 1),
                lambda: copy(self.interior),
                lambda: copy(self.anywhere),
            )
            loops.each_lane(
                pitch - channels,
                lanes,
                lambda c: loops.store(patch, pixel + channels + c, tensors.constant(0)),
            )
