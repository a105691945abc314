"""Reading a convolution's input: pixel by pixel, as unfolded windows, or as a padded patch."""

from collections.abc import Callable

from tvm import tirx

from tilery.dsl.filters.padding import Pad
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.layer import Layer
from tilery.schedules.common.loops import Buffer
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.staging import PixelLayout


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
                self._inner = kernel.tensors[stage.sources[0]]
                self._margin = tuple(pad[0] for pad in pads)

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

    def unfold(
        self, layer: Layer, layout: PixelLayout, buffer: Buffer, at: Expr, n: Expr, y: Expr, x: Expr
    ) -> None:
        """Copy the window of one output pixel to `buffer`, tap by tap: one row of im2col."""
        window = layer.window
        top, left = layer.corner(y, x)

        def copy(read: Callable[[Expr, Expr, Expr, Expr], Expr]) -> None:
            with loops.serial(window.kernel[0], "ky") as ky, loops.serial(window.kernel[1], "kx") as kx:
                tap = top + ky * window.dilation[0], left + kx * window.dilation[1]
                start = at + (ky * window.kernel[1] + kx) * (layout.pitch * layout.stride)
                layout.fill(buffer, start, lambda c: read(n, c, *tap))

        loops.branch(
            self.is_interior(top, left, *window.span),
            lambda: copy(self.interior),
            lambda: copy(self.anywhere),
        )

    def stage(
        self, layout: PixelLayout, patch: Buffer, n: Expr, top: Expr, left: Expr, box: tuple[Expr, int]
    ) -> None:
        """Copy a box of pixels to `patch`, padding included, so that inner loops need no bounds checks."""
        with loops.serial(box[0], "y") as y, loops.serial(box[1], "x") as x:
            pixel = loops.bind((y * box[1] + x) * layout.pitch, "pixel")

            def copy(read: Callable[[Expr, Expr, Expr, Expr], Expr]) -> None:
                layout.copy(patch, pixel, lambda c: read(n, c, top + y, left + x))

            loops.branch(
                self.is_interior(top + y, left + x, 1, 1),
                lambda: copy(self.interior),
                lambda: copy(self.anywhere),
            )
            layout.pad(patch, pixel)
