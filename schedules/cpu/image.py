"""Reading a convolution's input: pixel by pixel, as unfolded windows, or as a padded patch."""

from collections.abc import Callable
from typing import TypeAlias

from tvm import tirx

from tilery.dsl.filters.padding import Pad
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, Tensor
from tilery.schedules.common import loops
from tilery.schedules.common.layer import Layer, Plane
from tilery.schedules.common.loops import Buffer
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.staging import PixelLayout
from tilery.schedules.definition import Stage

Read: TypeAlias = Callable[[Plane, Expr, Expr, Expr], Expr]
"""A function from a plane, a channel, a row and a column to the input's value there."""


class Image:
    """A convolution's input, extended with zeros, and read through the ops fused before it."""

    def __init__(self, kernel: Kernel, layer: Layer, convolution: Stage | None = None) -> None:
        """`convolution` is the stage whose input this is, by default the anchor."""
        convolution = convolution or kernel.definition.anchor
        assert convolution is not None
        self._kernel, self._layer = kernel, layer
        self._outer = self._inner = kernel.tensors[convolution.sources[0]]
        self._margin: Shape = (0, 0)
        stage = kernel.definition.stage_at(convolution.sources[0])
        if stage and isinstance(stage.op, Pad) and not stage.rounding:
            *others, top, left = (0, 0), *stage.op.pads[2:]
            if all(pad == (0, 0) for pad in others) and all(dims.below(-1, side) for side in (*top, *left)):
                self._inner, self._margin = kernel.tensors[stage.sources[0]], (top[0], left[0])
        self._inner_size = (1, *self._inner.shape[2:])[-2:]

    def _read(self, tensor: Tensor, plane: Plane, channel: Expr, y: Expr, x: Expr) -> Expr:
        return self._kernel.read(
            tensor, (plane.image, channel, *self._layer.spatial_index(plane.outer, y, x))
        )

    def anywhere(self, plane: Plane, channel: Expr, y: Expr, x: Expr) -> Expr:
        """A `Read` for any position, with bounds checks. Outside the input it gives zero."""
        height, width = self._layer.source
        value = self._read(self._outer, plane, channel, tensors.clamp(y, height), tensors.clamp(x, width))
        inside = tirx.all(plane.is_live, tensors.within(y, height), tensors.within(x, width))
        return tensors.select(inside, value, 0)

    def interior(self, plane: Plane, channel: Expr, y: Expr, x: Expr) -> Expr:
        """A `Read` with no bounds checks, for a position that lies in no padding."""
        top, left = map(tensors.size, self._margin)
        return self._read(self._inner, plane, channel, y - top, x - left)

    def is_interior(self, plane: Plane, top: Expr, left: Expr, height: int, width: int) -> Expr:
        """The condition that a box lies in no padding. It is the constant False if the box cannot fit."""
        conditions = [plane.is_live]
        for start, extent, margin, size in zip(
            (top, left), (height, width), self._margin, self._inner_size, strict=True
        ):
            if dims.below(size, extent):
                return False
            conditions += [start >= tensors.size(margin), start + extent <= tensors.size(margin + size)]
        return tirx.all(*conditions)

    def unfold(self, layout: PixelLayout, buffer: Buffer, at: Expr, n: Expr, y: Expr, x: Expr) -> None:
        """Copy the window of one output pixel to `buffer`, tap by tap: one row of im2col."""
        layer, window = self._layer, self._layer.window
        top, left = layer.corner(y, x)
        with loops.serial(layer.planes, "kz") as kz:
            plane = layer.plane(n, kz)

            def copy(read: Read) -> None:
                with loops.serial(window.kernel[0], "ky") as ky, loops.serial(window.kernel[1], "kx") as kx:
                    tap = top + ky * window.dilation[0], left + kx * window.dilation[1]
                    number = kz * layer.taps + ky * window.kernel[1] + kx
                    layout.fill(buffer, at + number * layout.pitch, lambda c: read(plane, c, *tap))

            loops.branch(
                self.is_interior(plane, top, left, *window.span),
                lambda: copy(self.interior),
                lambda: copy(self.anywhere),
            )

    def each_in_row(
        self,
        plane: Plane,
        y: Expr,
        left: Expr,
        width: int,
        copy: Callable[[Expr, Callable[[Expr], Expr]], None],
    ) -> None:
        """Call `copy(x, read)` for each `x` below `width`. `read(channel)` gives the pixel at `left + x`."""
        first = tensors.size(self._margin[1]) - left
        start, stop = (
            tensors.clamp(x, width + 1) for x in (first, first + tensors.size(self._inner_size[1]))
        )
        is_inside = tensors.within(y - tensors.size(self._margin[0]), self._inner_size[0])
        start, count = (
            loops.bind(start, "start"),
            loops.bind(tensors.select(is_inside, stop - start, 0), "count"),
        )
        with loops.serial(count, "x") as x:
            copy(start + x, lambda c: self.interior(plane, c, y, left + start + x))
        with loops.serial(width - count, "edge") as step:
            edge = loops.bind(tensors.select(step < start, step, step + count), "x")
            copy(edge, lambda c: self.anywhere(plane, c, y, left + edge))

    def stage(
        self,
        layout: PixelLayout,
        patch: Buffer,
        n: Expr,
        corner: tuple[Expr, Expr],
        rows: Expr,
        room: tuple[int, int],
    ) -> None:
        """Copy a box of each live plane to `patch`, padding included, so that inner loops check no bounds.

        Args:
            room: The rows and columns that a plane has in the patch. Only the first `rows` are needed.
        """

        def copy(kz: Expr, plane: Plane) -> None:
            with loops.serial(rows, "y") as y:
                row = loops.bind((kz * room[0] + y) * room[1] * layout.pitch, "row")
                self.each_in_row(
                    plane,
                    corner[0] + y,
                    corner[1],
                    room[1],
                    lambda x, read: layout.fill(patch, row + x * layout.pitch, read),
                )

        each_live_plane(self._layer, n, copy)


def each_live_plane(layer: Layer, n: Expr, body: Callable[[Expr, Plane], None]) -> None:
    """Call `body(number, plane)` for each plane that the output's plane `n` reads, unless it is padding."""
    with loops.serial(layer.planes, "kz") as kz:
        plane = layer.plane(n, kz)
        loops.branch(plane.is_live, lambda: body(kz, plane))
