"""Locality: which ops give the same values on a tile as on the whole tensor, and how wide a halo they need.

An op is *local* along an axis of its result if it does the same at every position there, and reads only
nearby positions of its inputs. Only the ops listed here count as local, so a new op is never tiled wrongly.
Near a tile's edge a window reads padding in place of the neighbouring tile, and those elements are *spoilt*.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from tilery.dsl.errors import ShapeError
from tilery.dsl.filters.blocks import Blocks, DepthToSpace, SpaceToDepth, Upsample
from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.filters.indexing import Expand, Gather, Slice, Split, Tile, Transpose
from tilery.dsl.filters.matrices import GramMatrix, Matmul
from tilery.dsl.filters.neurons import Prelu
from tilery.dsl.filters.norms.coefficients import Normalize
from tilery.dsl.filters.norms.group import GroupNorm, GroupStatistics, PooledStatistics
from tilery.dsl.filters.norms.instance import InstanceStatistics
from tilery.dsl.filters.norms.layer import LayerNorm, Standardize
from tilery.dsl.filters.norms.local import LocalResponseNorm, LocalVariance, PadChannels
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.pooling import AvgPool, LpPool, MaxPool, Pool
from tilery.dsl.filters.reduction import Position, Reduce, Softmax
from tilery.dsl.filters.reshaping import Concat, Crop, Reshape, Reshaping, Row
from tilery.dsl.filters.resizing import Resize
from tilery.dsl.filters.scanning import Cumulative
from tilery.dsl.filters.scattering import TakeAlong
from tilery.dsl.filters.sorting import Order
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.filters.window import Window
from tilery.dsl.operation import Op, Pointwise
from tilery.dsl.symbolic import boxes, dims
from tilery.dsl.symbolic.dims import Shape, Size, Symbol
from tilery.schedules.permutations import Roll

LONGEST_PERIOD = 16
"""The longest period, in input pixels, of a resize's sampling that tiles are aligned to."""
_POSITION_BLIND = (
    *(Pointwise, Prelu, Normalize, GroupNorm, LayerNorm, Standardize, LocalResponseNorm, PadChannels),
    *(InstanceStatistics, GroupStatistics, PooledStatistics, Reduce, Position, Softmax),
    *(Weighted, Matmul, GramMatrix, MaxPool, AvgPool, LpPool, Resize),
    *(Concat, Transpose, Slice, Split, Crop, Row, Pad, Upsample, Blocks, Expand, Gather, Roll),
    *(Tile, TakeAlong, Cumulative, Order, LocalVariance),
)
"""The ops that are local along any axis on which `input_box` shows each position to read only itself."""


class Link(NamedTuple):
    """How an axis of a result follows one of an input.

    Attributes:
        ratio: The input's elements for each of the result's.
        before: The input's elements by which a spoilt margin at a tile's start grows.
        after: The same at a tile's end.
        least: The unspoilt elements that a tile of the input must have.
    """

    axis: int
    ratio: Fraction = Fraction(1)
    before: Fraction | int = 0
    after: Fraction | int = 0
    least: int = 1

    def margins(self, before: int, after: int) -> tuple[int, int]:
        """The spoilt elements at each end of a tile of the result, given those of the input."""
        return (
            max(math.ceil((before + self.before) / self.ratio), 0),
            max(math.ceil((after + self.after) / self.ratio), 0),
        )


Links: TypeAlias = tuple[Link | None, ...]
"""A link for each input. None is for an input of which every position reads the same part."""


def links(op: Op, axis: int, shape: Shape, shapes: Sequence[Shape], sizes: Mapping[Symbol, int]) -> Links:
    """How an axis of the op's result follows each input.

    It is empty unless the op is local along that axis.
    """
    result, *inputs = (dims.evaluate_shape(each, sizes) for each in (shape, *shapes))
    if result[axis] < 2 or any(0 in each for each in (result, *inputs)):
        return ()
    if isinstance(op, Reshaping):
        return _through_reshape(axis, shape, shapes[0], sizes)
    if isinstance(op, _POSITION_BLIND) and (link := _sliding(op, axis, shape, shapes[0], sizes)):
        return (link, Link(axis)) if isinstance(op, LocalVariance) else (link, *(None,) * len(shapes[1:]))
    if not isinstance(op, _POSITION_BLIND) or _moves_along(op, axis):
        return ()
    sized = op.with_sizes(sizes.get)
    found = _carried(sized, axis, result, inputs)
    if not found or (isinstance(op, Weighted) and any(found[1:])):
        return ()
    return found if _shrinks_alike(sized, axis, result, inputs, found) else ()


def _moves_along(op: Op, axis: int) -> bool:
    """Whether the op shifts or resamples along the axis, even if that is a no-op at these sizes."""
    match op:
        case Conv() | ConvTranspose() | Pool():
            return axis > 1
        case Pad():
            return op.pads[axis] != (0, 0)
        case Slice():
            return op.ranges[axis] != (None, None, 1)
        case Resize():
            return axis > 1 or op.scales[axis] not in (None, (1, 1)) or bool(op.region)
        case Concat() | Crop() | Split() | Roll():
            return axis == op.axis
    return False


def _carried(op: Op, axis: int, result: Shape, inputs: Sequence[Shape]) -> Links:
    """The links of an op that maps the axis one to one.

    They are found by probing `input_box` at both ends.
    """
    whole, size = boxes.whole(result), result[axis]
    ends = (0, 1), (size - 1, size)
    everything = op.input_box(whole, *inputs)
    probes = [op.input_box(boxes.replaced(whole, axis, end), *inputs) for end in ends]
    found: list[Link | None] = []
    for x, all_read, *reads in zip(inputs, everything, *probes, strict=True):
        moved = [n for n in range(len(x)) if any(read[n] != all_read[n] for read in reads)]
        if moved and (len(moved) > 1 or x[moved[0]] != size or tuple(r[moved[0]] for r in reads) != ends):
            return ()
        found.append(Link(moved[0]) if moved else None)
    return tuple(found)


def _shrinks_alike(op: Op, axis: int, result: Shape, inputs: Sequence[Shape], found: Links) -> bool:
    """Whether shortening the linked inputs by one shortens the result by one.

    It does not if the result takes its length from an input that it reads whole, as a softmax reads its row.
    """

    def shorter(shape: Shape, own: int) -> Shape:
        return (*shape[:own], shape[own] - 1, *shape[own + 1 :])

    tiles = (shorter(x, link.axis) if link else x for x, link in zip(inputs, found, strict=True))
    try:
        return for_tile(op, result, shorter(result, axis)).shape(*tiles) == shorter(result, axis)
    except ShapeError:
        return False


def _through_reshape(axis: int, shape: Shape, x: Shape, sizes: Mapping[Symbol, int]) -> Links:
    """A reshape's link: to the input's axis that has as many elements outside it as the result's has."""
    for own, size in enumerate(x):
        if size != 1 and dims.volume(x[:own]) == dims.volume(shape[:axis]):
            ratio = _ratio(size, shape[axis], sizes)
            return (Link(own, ratio),) if ratio else ()
    return ()


def _ratio(a: Size, b: Size, sizes: Mapping[Symbol, int]) -> Fraction | None:
    """`a / b`, if that is the same at all sizes."""
    ratio = Fraction(dims.evaluate(a, sizes), dims.evaluate(b, sizes))
    return ratio if a * ratio.denominator == b * ratio.numerator else None


def _sliding(op: Op, axis: int, shape: Shape, x: Shape, sizes: Mapping[Symbol, int]) -> Link | None:
    """The link to the first input, for the ops that move or resample along the axis."""
    match op:
        case Conv() | Pool() if axis > 1:
            return _window(op.window, axis)
        case ConvTranspose() if axis > 1:
            stride = op.window.stride[axis - 2]
            overlap = op.window.span[axis - 2] - op.window.stride[axis - 2]
            if crops := dims.fixed(op.pads(x[2:])[axis - 2]):
                before, after = overlap - crops[0], overlap + op.output_padding[axis - 2] - crops[1]
                return Link(axis, Fraction(1, stride), Fraction(before, stride), Fraction(after, stride))
        case Pad() if op.mode != "wrap" and (pads := dims.fixed(op.pads[axis])):
            return Link(axis, Fraction(1), pads[0], pads[1], least=abs(pads[0]) + abs(pads[1]) + 1)
        case Upsample():
            return Link(axis, Fraction(1, op.factors[axis]))
        case DepthToSpace() | SpaceToDepth() if axis > 1:
            return Link(axis, Fraction(op.block) ** (1 if isinstance(op, SpaceToDepth) else -1))
        case Slice() if op.ranges[axis][2] > 0 and isinstance(start := op.ranges[axis][0] or 0, int):
            return Link(axis, Fraction(op.ranges[axis][2]), -start) if start >= 0 else None
        case Crop() if axis == op.axis and isinstance(op.start, int):
            return Link(axis, before=-op.start)
        case Resize() if type(op) is Resize and axis > 1 and not op.region:
            return _resampling(op, axis, shape[axis], x[axis], sizes)
    return None


def _window(window: Window, axis: int) -> Link | None:
    stride, span = window.stride[axis - 2], window.span[axis - 2]
    is_same = isinstance(window.padding, str)
    pads = (span // 2,) * 2 if is_same else dims.fixed(window.pads(())[axis - 2])
    return Link(axis, Fraction(stride), pads[0], pads[1] + (stride - 1) * window.ceil_mode) if pads else None


def is_periodic(op: Resize, axis: int, new: Size, old: Size, sizes: Mapping[Symbol, int]) -> bool:
    """Whether samples fall alike in all tiles, so that the resize need not know where its tile lies."""
    if op.coordinates in ("align_corners", "half_pixel_symmetric", "tf_crop_and_resize"):
        return False
    ratio = _fixed_ratio(op, axis, new, old, sizes)
    return ratio is not None and (ratio.numerator <= LONGEST_PERIOD or not dims.fixed((old, new)))


def _fixed_ratio(op: Resize, axis: int, new: Size, old: Size, sizes: Mapping[Symbol, int]) -> Fraction | None:
    if scale := op.scales[axis]:
        return Fraction(fixed[1], fixed[0]) if (fixed := dims.fixed(scale)) else None
    return _ratio(old, new, sizes)


def _resampling(op: Resize, axis: int, new: Size, old: Size, sizes: Mapping[Symbol, int]) -> Link | None:
    """The link through a resize, or None if its tiles cannot move in a fixed ratio.

    Output `i` is sampled between `i * ratio + low` and `i * ratio + high`.

    `excess` is the least by which the input is longer than `ratio` times the result.
    """
    n, m = dims.evaluate(old, sizes), dims.evaluate(new, sizes)
    step, offset, reach = op.with_sizes(sizes.get).sampling(axis, n, m)
    if is_periodic(op, axis, new, old, sizes):
        is_rounded = op.scales[axis] and op.sizes[axis] is not None
        ratio, low, high, excess = step, offset, offset, -step if is_rounded else Fraction(0)
    elif dims.fixed((old, new)):
        # Tiles move in a simple ratio, and their halos take up what the samples drift from that.
        near = (Fraction(max(round(n * d / m), 1), d) for d in range(1, 4 * LONGEST_PERIOD + 1))
        ratio = min(near, key=lambda r: r.numerator + 2 * abs(n - m * r))
        (low, high), excess = sorted([offset, offset + (m - 1) * (step - ratio)]), n - m * ratio
    elif found := _fixed_ratio(op, axis, new, old, sizes):  # at any size, however that is rounded
        ratio, low, high, excess = found, Fraction(-1), 3 * found, -found
    else:
        return None
    return Link(axis, ratio, reach - 1 - low, reach + high - excess, least=2 * reach + math.ceil(2 * ratio))


def for_tile(op: Op, whole: Shape, tile: Shape) -> Op:
    """The op for a tile. An op that states its result's shape must state the tile's, and any other stays."""
    cut = [axis for axis, size in enumerate(tile) if size != whole[axis]]
    match op:
        case Reshaping():
            return Reshape(tile)
        case Expand():
            return Expand(tile)
        case ConvTranspose() if op.output_size is not None:
            return replace(op, output_size=tile[2:])
        case Crop():
            return replace(op, length=tile[op.axis])
        case Resize():
            return replace(
                op, sizes=tuple(None if n is None else m for n, m in zip(op.sizes, tile, strict=True))
            )
        case Slice():
            ranges = list(op.ranges)
            for axis in cut:
                start, _, step = ranges[axis]
                ranges[axis] = start, (start or 0) + tile[axis] * step, step
            return Slice(tuple(ranges))
    return op
