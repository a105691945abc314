"""Resampling to another size: nearest, linear, cubic and Lanczos.

Source coordinates are exact fractions of integers, so a pixel that lies on a boundary rounds the
same way at every size and on every target.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from tilery.dsl.errors import ShapeError
from tilery.dsl.operation import Emit, Op, Part
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box, Interval
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

Rational: TypeAlias = tuple[int, int]

RADII = {"nearest": 1, "linear": 1, "cubic": 2, "lanczos": 3}
"""How many source pixels each kernel reaches on either side."""
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclass(frozen=True)
class Resize(Op, stored_as="Resize"):
    sizes: tuple[Size | None, ...]
    """For every axis. None leaves it to the scale."""
    scales: tuple[Rational | None, ...]
    """For every axis. None leaves it to the size, and an axis with neither is kept."""
    mode: str
    coordinates: str = "half_pixel"
    rounding: str = "floor"
    """One of `ROUNDINGS`, or "outward": down when enlarging and up when shrinking."""
    antialias: bool = False
    exclude_outside: bool = False
    cubic_a: float = -0.75
    region: tuple[tuple[Rational, Rational], ...] = ()
    """With "tf_crop_and_resize", where each axis starts and ends, from 0 to 1."""
    outside: float = 0.0
    spatial = True

    def dtype(self, *dtypes: str) -> str:
        return dtypes[0] if self.mode == "nearest" else super().dtype(*dtypes)

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        shape = tuple(
            size if size is not None else n * scale[0] // scale[1] if scale else n
            for n, size, scale in zip(x, self.sizes, self.scales, strict=True)
        )
        if any(
            n != m and (dims.falls_short(n, 1) or dims.falls_short(m, 1))
            for n, m in zip(x, shape, strict=True)
        ):
            raise ShapeError(f"cannot resize {dims.show(x)} to {dims.show(shape)}")
        return shape

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        lines = map(self._line, range(len(box)), shapes[0], self.shape(*shapes))
        return (tuple(map(self._interval_read, lines, box)),)

    def sampling(self, axis: int, old: int, new: int) -> tuple[Fraction, Fraction, int]:
        """Output `i` is sampled at `i * step + offset`, from the pixels within `reach`: those three."""
        line = self._line(axis, old, new)
        step, offset, divisor, reach = dims.evaluate_shape(
            (line.step, line.offset, line.divisor, self._stretch(line)[1]), {}
        )
        return Fraction(step, divisor), Fraction(offset, divisor), reach

    def _interval_read(self, line: "_Line", interval: Interval) -> Interval:
        if line.is_identity:
            return interval
        # A region may run backwards, so either end may sample the lower coordinate.
        ends = [i * line.step + line.offset for i in (interval[0], interval[1] - 1)]
        low, high = dims.minimum(*ends), dims.maximum(*ends)
        if self.mode == "nearest":
            nudge = _nudge(self.rounding, line.divisor, line.shrinks)
            first, last = ((2 * end + nudge) // (2 * line.divisor) for end in (low, high))
        else:
            reach = self._stretch(line)[1] if self.antialias else RADII[self.mode]
            first, last = low // line.divisor - reach + 1, high // line.divisor + reach
        return boxes.clamped((first, last + 1), line.old)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return self.define_part(shape, x, (x.shape, shape), {})

    def define_part(
        self, shape: Shape, x: Tensor, wholes: tuple[Shape, Shape], starts: Mapping[int, tuple[Expr, Expr]]
    ) -> Tensor:
        """A part of the result from a part of the input. `starts` says by axis where the two lie."""
        lines = [self._line(axis, n, m) for axis, (n, m) in enumerate(zip(*wholes, strict=True))]
        moved = [line for line in lines if not line.is_identity]
        # The last axis needs a gather if it lies in memory, so it is resampled when the image is smallest.
        moved.sort(key=lambda line: (0, line.axis) if line.shrinks == 1 else (1, -line.axis))
        for line in moved:
            axis = line.axis
            x = self._resampled(
                x, line.part(x.shape[axis], shape[axis], *starts[axis]) if axis in starts else line
            )

        def element(index: Index) -> Expr:
            if not self.region or not moved:
                return x[index]
            inside = [line.inside(index[line.axis]) for line in moved]
            return tensors.select(tensors.every(inside), x[index], self.outside)

        return tensors.compute(shape, element)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 0 if self.mode == "nearest" else 8 * RADII[self.mode] * dims.volume(shape)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        for axis, (old, new) in enumerate(zip(inputs[0].shape, result.shape, strict=True)):
            if not self._line(axis, old, new).is_identity:
                incoming = emit(ResizeGradient(self, axis, old), incoming)
        return incoming

    def transposed(self, incoming: Tensor, axis: int, old: Size) -> Tensor:
        """The gradient along one axis. Resampling an identity matrix gives the weights."""
        line = self._line(axis, old, incoming.shape[axis])
        unit = tensors.compute((old, old), lambda i: tensors.converted(i[0] == i[1], "float32"))
        matrix = self._resampled(unit, dataclasses.replace(line, axis=0))
        # Only a band of outputs is near enough to read a pixel. A region may run backwards, so it has none.
        reach, band = self._stretch(line)[1] + 1, line.new
        if not self.region and isinstance(line.step, int) and line.step > 0:
            band = dims.minimum(dims.ceil_div(2 * reach * line.divisor, line.step) + 1, line.new)

        def reader(i: Expr, k: Expr) -> Expr:
            if band == line.new:
                return k
            first = i * tensors.size(line.divisor) - tensors.size(reach * line.divisor + line.offset)
            return tensors.clamp(first // tensors.size(line.step), line.new - band + 1) + k

        def weight(index: Index) -> Expr:
            value = matrix[reader(*index), index[0]]
            return tensors.select(line.inside(reader(*index)), value, 0) if self.region else value

        def term(i: Index, k: Index) -> Expr:
            return incoming[tensors.replaced(i, [axis], [reader(i[axis], k[0])])] * weights[i[axis], k[0]]

        weights = tensors.stored((old, band), weight)
        shape = (*incoming.shape[:axis], old, *incoming.shape[axis + 1 :])
        return tensors.compute(shape, lambda i: tensors.sum_over((band,), lambda k: term(i, k)))

    def _line(self, axis: int, n: Size, m: Size) -> "_Line":
        p, q = self.scales[axis] or ((1, 1) if m == n else (m, n))
        several, gaps = dims.minimum(m - 1, 1), dims.maximum(m - 1, 1)
        step, offset, divisor = 2 * q, q - p, 2 * p
        if self.region and self.region[axis] != ((0, 1), (1, 1)):
            (a, b), (c, d) = self.region[axis]
            start, end = a * d * (n - 1), c * b * (n - 1)
            offset = several * 2 * start * gaps + (1 - several) * (start + end)
            step, divisor = 2 * (end - start), 2 * b * d * gaps
        elif p == q:
            offset = 0
        elif self.coordinates == "tf_crop_and_resize":
            step, offset, divisor = 2 * (n - 1), (1 - several) * (n - 1), 2 * gaps
        elif self.coordinates == "align_corners":
            step, offset, divisor = n - 1, 0, gaps
        elif self.coordinates == "pytorch_half_pixel":
            offset = offset * several
        elif self.coordinates == "half_pixel_symmetric":
            offset = offset + n * p - m * q
        elif self.coordinates != "half_pixel":
            offset = 0 if self.coordinates == "asymmetric" else q * dims.minimum((p - q) * (p - q), 1)
        return _Line(axis, n, m, (p, q), step, offset, divisor)

    def _resampled(self, x: Tensor, line: "_Line") -> Tensor:
        axis = line.axis
        shape = (*x.shape[:axis], line.new, *x.shape[axis + 1 :])

        def reader(taps: Size, first: Callable[[Expr], Expr]) -> Callable[[Index, Expr], Expr]:
            """The places are a table of their own, which a schedule may compute ahead."""
            places = tensors.compute((line.new, taps), lambda i: tensors.clamp(first(i[0]) + i[1], line.old))
            return lambda index, tap: x[tensors.replaced(index, [axis], [places[index[axis], tap]])]

        if self.mode == "nearest":
            read = reader(1, lambda i: line.nearest(i, self.rounding))
            return tensors.compute(shape, lambda i: read(i, 0))
        if self.mode == "linear" and not self.antialias:
            read = reader(2, lambda i: line.split(i)[0])
            parts = tensors.compute((line.new,), lambda i: line.split(i[0])[1])
            return tensors.compute(
                shape, lambda i: read(i, 0) * (1 - parts[i[axis],]) + read(i, 1) * parts[i[axis],]
            )
        reach, weights = self._weights(line)
        read = reader(2 * reach, lambda i: line.split(i)[0] - tensors.size(reach - 1))
        return tensors.compute(
            shape, lambda i: tensors.sum_over((2 * reach,), lambda k: read(i, k[0]) * weights[i[axis], k[0]])
        )

    def _stretch(self, line: "_Line") -> tuple[Size, Size]:
        """The kernel's width, over `line.scale[0]`, and its reach. Shrinking stretches it."""
        p, q = line.scale
        wide = dims.maximum(p, q) if self.antialias else p
        return wide, (RADII[self.mode] * wide + p - 1) // p

    def _weights(self, line: "_Line") -> tuple[Size, Tensor]:
        """How far the kernel reaches, and the weight of each tap for each output position."""
        p, (wide, reach) = line.scale[0], self._stretch(line)

        def weight(index: Index) -> Expr:
            (left, part), tap = line.split(index[0]), index[1] - tensors.size(reach - 1)
            value = self._kernel(tirx.abs(tensors.real(tap) - part) * tensors.real(p) / tensors.real(wide))
            inside = tensors.within(left + tap, line.old)
            return tensors.select(inside, value, 0) if self.exclude_outside else value

        raw = tensors.compute((line.new, 2 * reach), weight)
        total = tensors.compute((line.new,), lambda i: tensors.sum_over(raw.shape[1:], lambda k: raw[i + k]))
        return reach, tensors.stored(raw.shape, lambda i: raw[i] / total[i[:1]])

    def _kernel(self, distance: Expr) -> Expr:
        d, a, radius = distance, self.cubic_a, RADII[self.mode]
        if self.mode == "linear":
            value = 1 - d
        elif self.mode == "cubic":
            value = tensors.select(
                d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
            )
        else:
            angle = tensors.at_least(d, 1e-6) * math.pi
            value = tirx.sin(angle) * tirx.sin(angle / radius) * radius / (angle * angle)
        return tensors.select(d < radius, value, 0)


@dataclass(frozen=True)
class ResizeGradient(Op, stored_as="ResizeGradient"):
    resize: Resize
    axis: int
    old: Size
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][: self.axis], self.old, *shapes[0][self.axis + 1 :])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (boxes.whole_along(box, [self.axis], shapes[0]),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return self.resize.transposed(inputs[0], self.axis, self.old)


@dataclass(frozen=True)
class _Line:
    """One axis, on which output position `i` samples the source at `(step * i + offset) / divisor`."""

    axis: int
    old: Size
    new: Size
    scale: tuple[Size, Size]
    step: Size
    offset: Size | Expr
    divisor: Size

    @property
    def is_identity(self) -> bool:
        return (self.old, self.step, self.offset) == (self.new, self.divisor, 0)

    @property
    def shrinks(self) -> Size:
        """1 or 0."""
        return dims.minimum(dims.maximum(self.scale[1] - self.scale[0], 0), 1)

    def _fraction(self, i: Expr) -> tuple[Expr, Expr]:
        return i * tensors.size(self.step) + tensors.size(self.offset), tensors.size(self.divisor)

    def part(self, old: Size, new: Size, old_start: Expr, new_start: Expr) -> "_Line":
        """Between stretches of the source and of the output, each counted from its own start."""
        first, divisor = self._fraction(new_start)
        return dataclasses.replace(self, old=old, new=new, offset=first - old_start * divisor)

    def inside(self, i: Expr) -> Expr:
        return tensors.within(self._fraction(i)[0], (self.old - 1) * self.divisor + 1)

    def split(self, i: Expr) -> tuple[Expr, Expr]:
        """The source pixel at or before the coordinate, and how far beyond it the coordinate lies."""
        above, below = self._fraction(i)
        left = tirx.floordiv(above, below)
        return left, tensors.real(above - left * below) / tensors.real(below)

    def nearest(self, i: Expr, rounding: str) -> Expr:
        above, below = self._fraction(i)
        return tirx.floordiv(2 * above + _nudge(rounding, below, tensors.size(self.shrinks)), 2 * below)


def _nudge(rounding: str, divisor: Size | Expr, shrinks: Size | Expr) -> Size | Expr:
    """What to add to twice a numerator, so that floor division by twice `divisor` rounds that way."""
    return {
        "floor": 0,
        "ceil": 2 * divisor - 1,
        "outward": shrinks * (2 * divisor - 1),
        "round_prefer_floor": divisor - 1,
        "round_prefer_ceil": divisor,
    }[rounding]
