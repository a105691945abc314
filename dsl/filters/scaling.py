"""`ty.resize`, and how a float scale becomes sizes and source coordinates in PyTorch and in ONNX Runtime."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply, filter_function
from tilery.dsl.filters.resizing import RADII, Rational, Resize
from tilery.dsl.filters.window import spatial_rank
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Part
from tilery.dsl.symbolic import dims, float_sizes
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Dim, Shape, Size


def simplest_fraction(value: float) -> Rational:
    """The fraction that a float32 was most likely rounded from: 0.7 gives 7/10, and not a hair less."""
    if not abs(value) < 2**31:
        raise ArgumentError(f"a scale or a coordinate must be finite and below 2**31, and got {value}")
    for digits in range(1, 10):
        fraction = Fraction(float(value)).limit_denominator(10**digits)
        if np.float32(float(fraction)) == np.float32(value):
            break
    return fraction.numerator, fraction.denominator


def _snapped(scale: Rational, whole: int, excess: Size) -> tuple[Size, int]:
    """`whole` in place of a scale just above it, if `excess` is 0."""
    p, q = scale
    is_near = 0 < 2 * (p - whole * q) < q  # any other scale gives another size, to an axis longer than 1
    return (whole * q + dims.minimum(excess, 1) * (p - whole * q) if is_near else p), q


class ScaledResize(Resize, stored_as="ScaledResize"):
    """A resize by floats, whose sizes depend on how a product rounds. Once sized, it is a plain one."""

    @property
    def kind(self) -> str:
        return "resize"

    def _scaled(self, axis: int, n: Size) -> Size:
        raise NotImplementedError

    def _sampled_at(self, scale: Rational, axis: int, x: Shape) -> tuple[Size, int]:
        """The scale that gives the source coordinates."""
        raise NotImplementedError

    def _excess(self, axis: int, n: Size, whole: int) -> Size:
        """0 if the axis grows exactly `whole` times, and else more. A kernel wants this formula short."""
        p, q = self.scales[axis] or (1, 1)
        if p <= whole * q:
            return int(p < whole * q)
        lengths = range(1, min(2 * q // (p - whole * q) + 2, 2**20))
        longest = bisect.bisect(lengths, False, key=lambda m: self._scaled(axis, m) != whole * m)
        return dims.maximum(n - longest, 0)

    def _sized(self, x: Shape) -> Resize:
        new = tuple(
            size if size is not None else self._scaled(axis, n) if scale else n
            for axis, (n, size, scale) in enumerate(zip(x, self.sizes, self.scales, strict=True))
        )
        sizes, scales = list(self.sizes), list[Any](self.scales)
        for axis, scale in enumerate(self.scales):
            if scale:
                p, q = scales[axis] = self._sampled_at(scale, axis, x)
                sizes[axis] = None if new[axis] == x[axis] * p // q else new[axis]
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(Resize)}
        return Resize(**{**settings, "sizes": tuple(sizes), "scales": tuple(scales)})

    def shape(self, *shapes: Shape) -> Shape:
        return self._sized(*shapes).shape(*shapes)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return self._sized(*shapes).input_box(box, *shapes)

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return emit(self._sized(inputs[0].shape), *inputs)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return self._sized(inputs[0].shape).backward(emit, source, incoming, result, *inputs)


class OnnxResize(ScaledResize, stored_as="OnnxResize"):
    """As ONNX Runtime: sizes are scaled in float32, and an image that keeps its shape is copied."""

    def _scaled(self, axis: int, n: Size) -> Size:
        p, q = self.scales[axis] or (1, 1)
        return n * p // q if q in float_sizes.EXACT_DIVISORS else dims.scaled_in_float32(n, p / q)

    def _sampled_at(self, scale: Rational, axis: int, x: Shape) -> tuple[Size, int]:
        excesses = [self._excess(other, n, 1) for other, n in enumerate(x)]
        is_changed = any(dims.below(0, excess) for excess in excesses)
        return scale if self.region or is_changed else _snapped(scale, 1, sum(excesses))


@dataclass(frozen=True)
class TorchResize(ScaledResize, stored_as="TorchResize"):
    """As PyTorch: sizes are scaled in float64, and most modes copy an axis that keeps its size."""

    factors: tuple[float, ...] = ()
    """For every axis, the scale with all its digits."""

    def _scaled(self, axis: int, n: Size) -> Size:
        return dims.scaled_in_float64(n, self.factors[axis])

    def _sampled_at(self, scale: Rational, axis: int, x: Shape) -> tuple[Size, int]:
        if self.mode == "cubic" and not self.antialias:
            return scale
        # "nearest" also repeats each pixel of an axis that exactly doubles.
        whole = 2 if self.mode == "nearest" and self.factors[axis] > 2 else 1
        return _snapped(scale, whole, self._excess(axis, x[axis], whole))


_MODES = {"bilinear": "linear", "bicubic": "cubic", **{mode: mode for mode in RADII}}


@filter_function
def resize(
    x: ImageNode,
    size: Size | Sequence[Size] | None = None,
    scale: float | Sequence[float] | None = None,
    mode: str = "bilinear",
    *,
    align_corners: bool = False,
    antialias: bool = False,
    name: str | None = None,
) -> ImageNode:
    """Resample an image to a `size` or by a `scale`, as PyTorch's `interpolate`.

    Args:
        size: One for every spatial axis, or one for each. Open sizes from `node.shape` can be used.
        scale: Likewise. Each size becomes `math.floor(size * scale)`.
        mode: "nearest", "bilinear" (or "linear"), "bicubic" (or "cubic") or "lanczos".
        align_corners: Map the centres of the corner pixels onto each other, and not the image's edges.
            That holds with `antialias` too, where PyTorch's result is shifted.
        antialias: Widen the kernel when shrinking. Lanczos, which has three lobes, always does.

    Example:
        >>> half = ty.resize(ty.image("x", channels=3), scale=0.5, mode="lanczos")
    """
    rank, mode = spatial_rank(x), _MODES[checks.choice("mode", mode, list(_MODES))]
    if (size is None) == (scale is None):
        raise ArgumentError("needs either a size or a scale")
    if mode == "nearest" and (align_corners or antialias):
        raise ArgumentError("align_corners and antialias do not apply to the mode 'nearest'")
    given = scale if size is None else size
    items = checks.listed(given) or [given] * rank
    if len(items) != rank:
        raise ArgumentError(f"needs one size or scale, or {rank}, and got {given!r}")
    if any(not isinstance(item, Dim) and not checks.number("a size or scale", item) > 0 for item in items):
        raise ArgumentError(f"a size or scale must be positive, and got {given!r}")
    smooth, kept = bool(antialias) or mode == "lanczos", (None,) * len(x.shape)
    kind = functools.partial(TorchResize, factors=(1.0, 1.0, *map(float, items))) if size is None else Resize
    op = kind(
        kept if size is None else (None, None, *arguments.sizes("size", items, 1)),
        (None, None, *map(simplest_fraction, items)) if size is None else kept,
        mode,
        "asymmetric" if mode == "nearest" else "align_corners" if align_corners else "half_pixel",
        antialias=smooth,
        exclude_outside=smooth,
        cubic_a=-0.5 if smooth else -0.75,
    )
    return apply(op, x, name=name)
