"""Validation of the ops in a graph file.

An op trusts its attributes, since a filter function has checked them, and kernels check no index. A
file goes through no filter function, so its ops are held to the same conditions here.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilery.dsl.errors import GraphError
from tilery.dsl.filters import (
    arithmetic,
    backward,
    blocks,
    classes,
    contraction,
    control,
    convolution,
    counting,
    custom,
    detection,
    indexing,
    losses,
    padding,
    patches,
    patterns,
    pooling,
    randomness,
    recurrent,
    reduction,
    reshaping,
    resizing,
    sampling,
    scanning,
    scattering,
    selection,
    sizes,
    sorting,
    sweeps,
    tying,
    weighted,
)
from tilery.dsl.filters.norms import batch, coefficients, group, instance, layer, local
from tilery.dsl.filters.window import Window
from tilery.dsl.limits import MAX_STEP
from tilery.dsl.operation import Op, Traced
from tilery.dsl.symbolic import dims, formulas
from tilery.dsl.symbolic.dims import Shape

_QUOTED_LETTERS = 300

INTERNAL_OPS: tuple[type[Op], ...] = (
    arithmetic.Slopes,
    reshaping.Crop,
    reshaping.Row,
    Traced,
    batch.RunningStatistics,
    blocks.BlockSums,
    classes.Indicators,
    classes.NegativeZeros,
    classes.WithoutClass,
    coefficients.ChannelTotals,
    coefficients.NormGradient,
    coefficients.NormSums,
    coefficients.Normalize,
    coefficients.Rescale,
    convolution.ReversedWeight,
    group.PooledStatistics,
    indexing.GatherGradient,
    indexing.SliceGradient,
    indexing.TileGradient,
    instance.InstanceGradientState,
    instance.InstanceStatistics,
    layer.Standardize,
    local.LocalResponseGradient,
    padding.BorderGradient,
    padding.ReflectGradient,
    pooling.PerTap,
    pooling.Unpool,
    reduction.TiedPlaces,
    resizing.ResizeGradient,
    sizes.Filled,
    sizes.Along,
    detection.RoiAlignGradient,
    sampling.WeightedRows,
    custom.Piece,
    sweeps.Sweep,
    sweeps.Unpack,
)
"""The ops that only lowering makes, from other ops. They are never nodes, so no file may hold one."""


def _bounded(values: Iterable[Any], least: int = 1) -> bool:
    """Whether all are integers from `least` to `MAX_STEP`."""
    return all(isinstance(value, int) and least <= value <= MAX_STEP for value in values)


def _valid_axes(axes: Sequence[int], rank: int) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)


def _valid_window(window: Window, x: Shape) -> bool:
    pads = window.padding
    if isinstance(pads, str):
        pads = ((0, 0),) * (len(x) - 2) if pads in ("same_upper", "same_lower") else ()
    per_axis = window.kernel, window.stride, window.dilation
    fits = len(x) > 2 and all(len(values) == len(x) - 2 for values in (*per_axis, pads))
    return fits and all(map(_bounded, per_axis)) and all(_bounded(pad, 0) for pad in pads)


def _valid_convolution(op: Any, x: Shape, *_: Shape) -> bool:
    return _valid_window(op.window, x) and _bounded([op.groups]) and not op.window.ceil_mode


def _valid_resize(op: resizing.Resize, x: Shape) -> bool:
    scales = [n for scale in op.scales for n in scale or ()]
    ends = [end for pair in op.region for end in pair]
    is_positive = not any(dims.below(n, 1) for n in (*scales, *(below for _, below in ends)))
    return is_positive and len(op.region) in (0, len(x)) and op.mode in (*resizing.RADII, "nearest")


def _valid_kernel(op: custom.Compute, *_: Shape) -> bool:
    """Whether a custom kernel is well formed.

    Each stage may read only earlier ones, but for a scan's state and the members of one tuple reduction.
    """
    first, is_staged = len(op.inputs), isinstance(op, custom.Staged)
    ranks = [*map(len, op.inputs), *(len(shape) for shape, _ in op.stages)]
    for number, (shape, body) in enumerate(op.stages, first):
        if body[0] == "scatter" or (body[0] in ("tuple", "state") and not is_staged):
            return False
        if body[0] == "tuple":
            start, count = body[5][0][1], len(body[5])
            members = [(other, own[0], own[3], own[5:]) for other, own in op.stages[start - first :][:count]]
            is_linked = body[5] == tuple(("load", start + n) for n in range(count)) and count > 1
            is_among = first <= start <= number < start + count
            if not (is_linked and is_among and members == [(shape, "tuple", body[3], body[5:])] * count):
                return False
        end = len(ranks) if body[0] == "state" else body[5][0][1] if body[0] == "tuple" else number
        reads = formulas.loads(body[:5] if body[0] == "tuple" else body)
        if not all(0 <= load[1] < end and len(load) - 2 == ranks[load[1]] for load in reads):
            return False
    if isinstance(op, custom.Staged) and not (
        0 <= op.position < len(op.results) and all(first <= result < len(ranks) for result in op.results)
    ):
        return False
    return all(
        not isinstance(each, INTERNAL_OPS) and _valid_kernel(each) for each in filter(None, op.gradients)
    )


def _is_valid_forward(op: Op, *shapes: Shape) -> bool:
    """Validate the forward op that a gradient op holds. It raises rather than return False."""
    vet(op, shapes)
    return True


_CONDITIONS: dict[type[Op], Callable[..., bool]] = {
    backward.Backward: lambda op, _, __, *xs: 0 <= op.source < len(xs) and _is_valid_forward(op.forward, *xs),
    blocks.Blocks: lambda op, _: _bounded([op.block]),
    blocks.Upsample: lambda op, _: _bounded(op.factors),
    classes.OneHotIgnoring: lambda op, *_: abs(op.ignore_index) < 2**63,
    convolution.Conv: _valid_convolution,
    convolution.ConvGradient: lambda op, _, weight, x: _is_valid_forward(op.forward, x, weight),
    convolution.ConvTranspose: lambda op, x, *_: _valid_convolution(op, x) and _bounded(op.output_padding, 0),
    convolution.ConvTransposeGradient: lambda op, _, *xs: (
        op.source in (0, 1) and _is_valid_forward(op.forward, *xs)
    ),
    convolution.ConvWeightGradient: _valid_convolution,
    group.GroupStatistics: lambda op, _: _bounded([op.groups]),
    indexing.Gather: lambda op, x, _: _valid_axes([op.axis], len(x)),
    indexing.Slice: lambda op, x: len(op.ranges) == len(x) and all(step for *_, step in op.ranges),
    indexing.Split: lambda op, x: (
        _valid_axes([op.axis], len(x))
        and op.piece >= 0
        and (isinstance(op.shares, tuple) or _bounded([op.shares]))
    ),
    indexing.Transpose: lambda op, x: sorted(op.order) == list(range(len(x))),
    layer.LayerNorm: lambda op, x, *_: _valid_axes(op.axes, len(x)),
    local.LocalResponseNorm: lambda op, _: _bounded([op.before, op.after], 0),
    local.PadChannels: lambda op, _: _bounded([op.before, op.after], 0),
    losses.ClassLoss: lambda op, *xs: (
        len(xs) in (3, 4)
        and op.labels in ("classes", "probabilities", "either")
        and abs(op.ignore_index or 0) < 2**63
    ),
    padding.Pad: lambda op, _: op.mode in ("constant", "reflect", "edge", "wrap"),
    pooling.Pool: lambda op, x, *_: _valid_window(op.window, x),
    randomness.TrainingDropout: lambda _, __, step: step == (),
    reduction.FirstExtreme: lambda op, _: op.how in ("max", "min"),
    reduction.Position: lambda op, x: _valid_axes([op.axis], len(x)),
    reduction.Reduce: lambda op, x: _valid_axes(op.axes, len(x)),
    reduction.Softmax: lambda op, x: _valid_axes(op.axes, len(x)),
    reshaping.Concat: lambda op, x, *_: _valid_axes([op.axis], len(x)),
    reshaping.Flatten: lambda op, x: _bounded(op.runs, 0) and sum(op.runs) == len(x),
    reshaping.Squeeze: lambda op, x: _valid_axes(op.axes, len(x)),
    reshaping.Unsqueeze: lambda op, x: _valid_axes(op.axes, len(x) + len(op.axes)),
    resizing.Resize: _valid_resize,
    sizes.Sizes: lambda op: _bounded(op.layout) and dims.volume(op.layout) == len(op.values),
    contraction.Einsum: lambda op, *_: len(set(op.result)) == len(op.result),
    control.Repeat: lambda _, __, turn, *pairs: turn == () and len(pairs) % 2 == 0,
    counting.Check: lambda op, _: bool(dims.counted_in(op.excesses)),
    counting.Measure: lambda op, _, *xs: (
        op.size == dims.Dim.of(op.symbol)
        and op.symbol.most is None
        and all(_valid_axes([op.axis], len(x)) for x in xs)
    ),
    counting.SizeOf: lambda op, x: _valid_axes([op.axis], len(x)),
    counting.Trim: lambda op, x: (
        _valid_axes([op.axis], len(x)) and op.length == dims.Dim.of(*dims.counted_in([op.length]))
    ),
    custom.Compute: _valid_kernel,
    detection.RoiAlign: lambda op, *_: len(op.bins) == 2 and _bounded(op.bins) and _bounded([op.samples], 0),
    patches.Fold: lambda op, _: _valid_window(op.window, (1, 1, *op.sizes)),
    patches.Unfold: lambda op, x: _valid_window(op.window, x),
    patterns.OneOf: lambda op, x: _valid_axes([op.axis], len(x) + 1),
    recurrent.Recurrence: lambda op, *_: sorted(op.gates) == sorted(recurrent.GATES[op.cell]),
    sampling.DeformConv: _valid_convolution,
    sampling.GridSample: lambda op, x, _: (
        len(x) > 2 and op.mode in sampling.MODES and op.border in sampling.BORDERS
    ),
    scanning.Cumulative: lambda op, x: _valid_axes([op.axis], len(x)) and op.how in scanning.STARTS,
    scattering.GatherNd: lambda op, *_: op.batch >= 0,
    scattering.Scatter: lambda op, x, *_: _valid_axes([op.axis], len(x)) and op.how in scattering.REDUCTIONS,
    scattering.ScatterElements: lambda op, x, *_: _valid_axes([op.axis], len(x)),
    scattering.TakeAlong: lambda op, x, _: _valid_axes([op.axis], len(x)),
    selection.Kept: lambda op, x, *_: _valid_axes([op.axis], len(x)),
    sorting.Order: lambda op, x: _valid_axes([op.axis], len(x)),
    tying.Tied: lambda _, __, flat: len(flat) == 1,
    weighted.Weighted: lambda _, *xs: len(xs) in (2, 3),
}
"""For each class, a predicate of an op and its sources' shapes. Sizes are left to the op's shape rule."""

_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _conforms(value: Any, hint: Any) -> bool:
    """Whether a decoded value has the type of an annotation, down through tuples and dataclasses."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, option) for option in options)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        options = options[:1] * len(value) if options[-1] is ... else options
        return len(value) == len(options) and all(map(_conforms, value, options))
    if hint in (int, float) and type(value) is int:
        return abs(value) <= 2**63
    if hint is Any:
        return True
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return isinstance(value, hint) and all(
        _conforms(getattr(value, field.name), _hints(type(value))[field.name]) for field in fields
    )


def vet(op: Op, shapes: Sequence[Shape]) -> None:
    """Raise `GraphError` unless a filter function could have applied this op to sources of these shapes."""
    conditions = (_CONDITIONS[kind] for kind in type(op).__mro__ if kind in _CONDITIONS)
    if (
        isinstance(op, INTERNAL_OPS)
        or not _conforms(op, Op)
        or not all(holds(op, *shapes) for holds in conditions)
    ):
        raise GraphError(
            f"no filter gives {str(op)[:_QUOTED_LETTERS]} on {', '.join(map(dims.show, shapes))}"
        )
