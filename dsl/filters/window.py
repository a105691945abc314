"""The geometry of a sliding window, which convolution and pooling share."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Ints
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import expect_rank
from tilery.dsl.stored import Stored
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
Pads: TypeAlias = tuple[tuple[Size, Size], ...]


@dataclass(frozen=True)
class Window(Stored, stored_as="Window"):
    """Each field has an entry for each spatial axis.

    `padding` is (before, after) pairs, or "same_upper" or "same_lower" for just enough that the
    output has ceil(size / stride) positions, with an odd one going after or before.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pads | str
    ceil_mode: bool = False

    @property
    def span(self) -> tuple[int, ...]:
        """The input positions that one window covers, gaps included."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def overlap(self) -> tuple[int, ...]:
        """The most windows whose span holds one input position."""
        return tuple(ceil_div(span, stride) for span, stride in zip(self.span, self.stride, strict=True))

    def with_pads(self, pads: Sequence[tuple[Size, Size]]) -> "Window":
        return dataclasses.replace(self, padding=tuple(pads))

    def split(self, totals: Sequence[Size]) -> Pads:
        """Share out the padding that "same" needs on each axis."""
        halves = [(total // 2, total - total // 2) for total in totals]
        return tuple((a, b) if self.padding == "same_upper" else (b, a) for a, b in halves)

    def pads(self, sizes: Shape) -> Pads:
        if not isinstance(self.padding, str):
            return self.padding
        axes = zip(sizes, self.stride, self.span, strict=True)
        return self.split([dims.maximum((ceil_div(n, s) - 1) * s + span - n, 0) for n, s, span in axes])

    def output(self, sizes: Shape) -> Shape:
        """How many positions the window takes on each axis."""
        counts = []
        for n, stride, span, (before, after) in zip(
            sizes, self.stride, self.span, self.pads(sizes), strict=True
        ):
            room = n + before + after - span
            if isinstance(self.padding, str):
                count = ceil_div(n, stride)
            elif self.ceil_mode:  # the last window may overhang, but must not start in the padding
                count = dims.minimum(ceil_div(room, stride), (n + before - 1) // stride) + 1
            else:
                count = room // stride + 1
            if dims.falls_short(count, 1) or dims.falls_short(n, 1):
                raise ShapeError(
                    f"a window of {'×'.join(map(str, self.span))} does not fit an input of "
                    f"{'×'.join(map(str, sizes))} with padding {self.padding}"
                )
            counts.append(count)
        return tuple(counts)

    def receptive_field(self, sizes: Shape, outputs: Box) -> Box:
        """The input positions from the first tap of the windows at `outputs` to the last, less padding."""
        axes = zip(outputs, self.stride, self.span, self.pads(sizes), sizes, strict=True)
        return tuple(
            boxes.clipped((start * stride - before, (stop - 1) * stride + span - before), size)
            for (start, stop), stride, span, (before, _), size in axes
        )

    def windows_over(self, inputs: Box, pads: Pads, counts: Shape) -> Box:
        """The windows, of `counts` in all, whose span meets the input positions `inputs`."""
        axes = zip(inputs, self.stride, self.span, pads, counts, strict=True)
        return tuple(
            boxes.clipped(((start + before - span) // stride + 1, ceil_div(stop + before, stride)), count)
            for (start, stop), stride, span, (before, _), count in axes
        )

    def positions(self, sizes: Shape, at: Index, tap: Index) -> Index:
        """Where one tap of the window at output position `at` falls in the unpadded input."""
        axes = zip(at, tap, self.stride, self.dilation, self.pads(sizes), strict=True)
        return tuple(i * stride + k * dilation - tensors.size(pad[0]) for i, k, stride, dilation, pad in axes)

    def covering(self, sizes: Shape, at: Index, back: Index) -> tuple[Index, Index, list[Expr]]:
        """One of the windows over input position `at`: the last that starts at or before it, minus `back`.

        Returns its output position, clamped; its tap on `at`; and the conditions for both to exist.
        """
        windows, taps, conditions = [], [], []
        for axis, (count, pad) in enumerate(zip(self.output(sizes), self.pads(sizes), strict=True)):
            stride, dilation = self.stride[axis], self.dilation[axis]
            last, offset = tensors.divide(at[axis] + tensors.size(pad[0]), stride)
            tap, gap = tensors.divide(offset + back[axis] * stride, dilation)
            conditions += [tensors.within(last - back[axis], count), tap < self.kernel[axis], gap == 0]
            windows.append(tensors.clamp(last - back[axis], count))
            taps.append(tap)
        return tuple(windows), tuple(taps), conditions

    def read(self, x: Tensor, front: Index, at: Index, tap: Index, outside: float | None) -> Expr:
        """One tap of `x`. In the padding it is `outside`, or the nearest element if that is None."""
        sizes = x.shape[2:]
        index, inside = list(self.positions(sizes, at, tap)), []
        for axis, pad in enumerate(self.pads(sizes)):
            if pad != (0, 0) or self.ceil_mode:
                inside.append(tensors.within(index[axis], sizes[axis]))
                index[axis] = tensors.clamp(index[axis], sizes[axis])
        value = x[(*front, *index)]
        return (
            tensors.select(tensors.every(inside), value, outside) if inside and outside is not None else value
        )


def spatial_rank(x: ImageNode) -> int:
    expect_rank(arguments.node(x).shape, 3, "batch, channels, height, width")
    return len(x.shape) - 2


def window_of(
    x: ImageNode, kernel: Ints, stride: Ints, dilation: Ints, padding: Padding, ceil_mode: bool = False
) -> Window:
    """A window over `x` from a filter function's arguments."""
    rank = spatial_rank(x)
    return Window(
        arguments.per_axis("kernel", kernel, rank),
        arguments.per_axis("stride", stride, rank),
        arguments.per_axis("dilation", dilation, rank),
        _padding(padding, rank),
        bool(ceil_mode),
    )


def _padding(padding: Padding, rank: int) -> tuple[tuple[int, int], ...] | str:
    if isinstance(padding, str):
        name = checks.choice("padding", padding, ("valid", "same", "same_upper", "same_lower"))
        return ((0, 0),) * rank if name == "valid" else "same_upper" if name == "same" else name
    items = checks.listed(padding)
    if items is not None and len(items) != rank:
        raise ArgumentError(
            f"padding must be one integer, or one entry for each of {rank} spatial axes, and got "
            f"{padding!r}; write uneven padding as ((top, bottom), (left, right))"
        )
    pairs = [arguments.per_axis("padding", item, 2, least=0) for item in items or [padding] * rank]
    return tuple((before, after) for before, after in pairs)
