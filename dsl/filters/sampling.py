"""Reading images at coordinates that are themselves values."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import ShapeError
from tilery.dsl.filters.arguments import Ints, Values, apply, filter_function
from tilery.dsl.filters.arithmetic import remainder
from tilery.dsl.filters.composite import Composite, counting, number
from tilery.dsl.filters.convolution import Conv, conv
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.indexing import Gather, expand, transpose
from tilery.dsl.filters.logic import cast, equal, greater, greater_equal, less, less_equal, where
from tilery.dsl.filters.mathematics import absolute, floor, rint
from tilery.dsl.filters.reduction import reduce_sum
from tilery.dsl.filters.reshaping import reshape, unsqueeze
from tilery.dsl.filters.window import Padding, Window, spatial_rank, window_of
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Part, expect_shape
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

MODES = {"nearest": 1, "linear": 2, "cubic": 4}
"""Each one's taps along an axis."""
BORDERS = ("zeros", "border", "reflection")
CUBIC = -0.75


class WeightedRows(Composite, stored_as="WeightedRows"):
    """`y[..., c] = Σ weights[t, ...] * table[places[t, ...], c]`, where a negative place gives nothing."""

    def dtype(self, *dtypes: str) -> str:
        return "float32"

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[1][1:], shapes[0][1])

    def compose(self, *inputs: ImageNode) -> ImageNode:
        table, places, weights = inputs
        rows = where(
            unsqueeze(greater_equal(places, 0), -1),
            apply(Gather(0), table, where(less(places, 0), 0, places)),
            0,
        )
        return reduce_sum(rows * unsqueeze(weights, -1), 0)

    def parts(self, emit: Emit, *inputs: Part) -> None:
        return None

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        table, places, weights = inputs

        def term(index: Index, tap: Index) -> Expr:
            place = places[(*tap, *index[:-1])]
            value = table[(tensors.clamp(place.astype("int64"), table.shape[0]), index[-1])]
            return tensors.select(place >= 0, value, 0) * weights[(*tap, *index[:-1])]

        taps = [dims.typical(places.shape[0])]
        return tensors.compute(shape, lambda i: tensors.unrolled(operator.add, taps, lambda t: term(i, t)))

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 2 * dims.volume(shape) * shapes[1][0]


@dataclass(frozen=True)
class _Sampler:
    mode: str = "linear"
    border: str = "zeros"
    align_corners: bool = False

    def _bounded(self, at: ImageNode, size: Size) -> ImageNode:
        last = number(size - 1, "float32")
        if self.border == "reflection":
            low, span = (0.0, last) if self.align_corners else (-0.5, last + 1)
            folded = remainder(absolute(at - low), where(greater(span, 0), 2 * span, 1))
            at = where(greater(folded, span), 2 * span - folded, folded) + low
        return (
            at
            if self.border == "zeros"
            else where(less_equal(at, 0), 0, where(greater_equal(at, last), last, at))
        )

    def _tap(self, at: ImageNode, size: Size, tap: ImageNode) -> tuple[ImageNode, ImageNode | None]:
        """Along one axis, the pixel and the weight of tap number `tap`."""
        if self.mode == "nearest":
            return rint(self._bounded(at, size)) + tap, None
        if self.mode == "linear":
            at = self._bounded(at, size)
            beyond = at - floor(at)
            return floor(at) + tap, where(equal(tap, 0), 1 - beyond, beyond)
        beyond = at - floor(at)
        gap = where(less(tap, 2), beyond + 1 - tap, tap - 1 - beyond)
        near = ((CUBIC + 2) * gap - (CUBIC + 3)) * gap * gap + 1
        far = (((gap - 5) * gap + 8) * gap - 4) * CUBIC
        return self._bounded(floor(at) + tap - 1, size), where(equal(tap, 1) | equal(tap, 2), near, far)

    def read(self, images: ImageNode, image: ImageNode, coordinates: Sequence[ImageNode]) -> ImageNode:
        """From channels-last `images`, the pixel of number `image` at each of the coordinates, in pixels."""
        count, *sizes, channels = images.shape
        width, points = MODES[self.mode], coordinates[0].shape
        shape = (width ** len(sizes), *points)
        index_type = "int32" if dims.below(dims.volume(images.shape[:-1]), 2**31) else "int64"
        place, inside, weights = cast(image, index_type), [], []
        for axis, (at, size) in enumerate(zip(coordinates, sizes, strict=True)):
            tap = cast(counting(shape, 0) / width**axis % width, "float32")
            pixel, weight = self._tap(at, size, tap)
            inside.append(greater_equal(pixel, 0) & less(pixel, number(size, "float32")))
            place = place * number(size, index_type) + cast(where(inside[-1], pixel, 0), index_type)
            weights += [] if weight is None else [weight]
        place = where(functools.reduce(operator.and_, inside), place, -1)
        total = functools.reduce(operator.mul, weights) if weights else expand(number(1, "float32"), shape)
        table = reshape(images, (count * dims.volume(tuple(sizes)), channels))
        return apply(WeightedRows(), table, place, total)


def _channels_last(x: ImageNode) -> ImageNode:
    return transpose(x, [0, *range(2, len(x.shape)), 1])


def _channels_first(x: ImageNode) -> ImageNode:
    return transpose(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def _require_pixels(x: Shape) -> None:
    if any(dims.falls_short(size, 1) for size in x[2:]):
        raise ShapeError(f"an image of shape {dims.show(x)} has no pixels")


@dataclass(frozen=True)
class GridSample(Composite, stored_as="GridSample"):
    mode: str
    border: str
    align_corners: bool

    def shape(self, *shapes: Shape) -> Shape:
        x, grid = shapes
        _require_pixels(x)
        expect_shape("the grid", grid, (x[0], *(grid[1:-1] if len(grid) == len(x) else x[2:]), len(x) - 2))
        return (*x[:2], *grid[1:-1])

    def compose(self, *inputs: ImageNode) -> ImageNode:
        (x, grid), coordinates = inputs, []
        for axis, size in enumerate(x.shape[2:]):
            unit = apply(Gather(len(x.shape) - 1), grid, number(len(x.shape) - 3 - axis)) + 1
            length = number(size, "float32")
            coordinates.append(unit * 0.5 * (length - 1) if self.align_corners else (unit * length - 1) * 0.5)
        sampler = _Sampler(self.mode, self.border, self.align_corners)
        return _channels_first(sampler.read(_channels_last(x), counting(grid.shape[:-1], 0), coordinates))


@filter_function
def grid_sample(
    x: ImageNode,
    grid: ImageNode,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    name: str | None = None,
) -> ImageNode:
    """`x` at each point of a grid, which runs from -1 to 1 with x first, as PyTorch's `grid_sample`.

    Args:
        mode: "nearest", "bilinear" (or "linear") or "bicubic" (or "cubic").
        padding_mode: "zeros", "border" or "reflection".
    """
    spatial_rank(x)
    mode = checks.choice("mode", mode, [*MODES, "bilinear", "bicubic"]).removeprefix("bi")
    border = checks.choice("padding_mode", padding_mode, BORDERS)
    return apply(GridSample(mode, border, checks.flag("align_corners", align_corners)), x, grid, name=name)


@dataclass(frozen=True)
class DeformConv(Composite, stored_as="DeformConv"):
    """From an image, a weight, offsets, and then a mask if it is `masked`, and any bias."""

    window: Window
    groups: int
    masked: bool

    def shape(self, *shapes: Shape) -> Shape:
        x, weight, offsets, *others = shapes
        shape = Conv(self.window, self.groups).shape(x, weight, *others[self.masked :])
        taps, rank = dims.volume(self.window.kernel), len(x) - 2
        groups = offsets[1] // (taps * rank) if len(offsets) > 1 else 1
        if dims.below(groups, 1) or dims.unify(x[1] % dims.maximum(groups, 1), 0) is None:
            raise ShapeError(
                f"offsets of shape {dims.show(offsets)} do not split {x[1]} channels into groups"
            )
        expect_shape("the offsets", offsets, (x[0], groups * taps * rank, *shape[2:]))
        if self.masked:
            expect_shape("the mask", others[0], (x[0], groups * taps, *shape[2:]))
        return shape

    def compose(self, *inputs: ImageNode) -> ImageNode:
        x, weight, offsets, *others = inputs
        (batch, channels, *sizes), outputs = x.shape, offsets.shape[2:]
        taps, rank = dims.volume(self.window.kernel), len(sizes)
        groups, pixels = offsets.shape[1] // (taps * rank), dims.volume(outputs)
        points, coordinates = (batch, pixels, taps, groups), []
        shifts = transpose(reshape(offsets, (batch, groups, taps, rank, pixels)), (3, 0, 4, 2, 1))
        for axis, (before, _) in enumerate(self.window.pads(tuple(sizes))):
            pixel = counting(points, 1) / number(dims.volume(outputs[axis + 1 :])) % number(outputs[axis])
            tap = counting(points, 2) / math.prod(self.window.kernel[axis + 1 :]) % self.window.kernel[axis]
            plain = pixel * self.window.stride[axis] + tap * self.window.dilation[axis] - number(before)
            coordinates.append(cast(plain, "float32") + apply(Gather(0), shifts, number(axis)))
        images = _channels_last(reshape(x, (batch * groups, channels // groups, *sizes)))
        columns = _Sampler().read(
            images, counting(points, 0) * number(groups) + counting(points, 3), coordinates
        )
        if self.masked:
            columns *= transpose(reshape(others[0], (batch, groups, taps, pixels, 1)), (0, 3, 2, 1, 4))
        bias, own = others[self.masked :], channels // self.groups
        flat = reshape(transpose(reshape(weight, (weight.shape[0], own, taps)), (0, 2, 1)), (-1, taps * own))
        if self.groups == 1:
            return _channels_first(
                apply(Dense(), reshape(columns, (batch, *outputs, taps * own)), flat, *bias)
            )
        columns = transpose(reshape(columns, (batch, pixels, taps, self.groups, own)), (0, 3, 2, 4, 1))
        columns = reshape(columns, (batch, taps * channels, *outputs))
        kernel = reshape(flat, (*flat.shape, *[1] * rank))
        return apply(Conv(window_of(columns, 1, 1, 1, 0), self.groups), columns, kernel, *bias)


@filter_function
def deform_conv(
    x: ImageNode,
    offsets: ImageNode,
    channels: int | None = None,
    kernel: Ints | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    bias: Values = True,
    *,
    mask: ImageNode | None = None,
    weight: Values = None,
    seed: int | None = None,
    name: str | None = None,
) -> ImageNode:
    """A convolution whose taps move by `offsets` and are scaled by `mask`, as in torchvision."""
    plain = conv(
        x, channels, kernel, stride, padding, dilation, groups, bias, weight=weight, seed=seed
    ).filter
    assert plain is not None and isinstance(plain.op, Conv)
    for node in plain.parameters.values():
        node.owner = None if node.owner is plain else node.owner
    op = DeformConv(plain.op.window, plain.op.groups, mask is not None)
    return apply(op, x, plain.sources[1], offsets, *([mask] if mask else []), *plain.sources[2:], name=name)
