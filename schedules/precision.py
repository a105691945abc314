"""Which convolutions must be plain sums of their own inputs, and so cannot use Winograd's algorithm.

Winograd mixes the pixels of a cell, so each output carries noise of about 1e-6 of its largest neighbour.
A window of zeros then gives no exact zero, and a sum of positive terms can be negative. That is harmless
until something magnifies it.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tilery.dsl.filters.arithmetic import Divide, Maximum, Minimum, Multiply, Remainder
from tilery.dsl.filters.backward import Backward
from tilery.dsl.filters.convolution import (
    Conv,
    ConvGradient,
    ConvTranspose,
    ConvTransposeGradient,
    ConvWeightGradient,
)
from tilery.dsl.filters.custom import Compute, Elementwise
from tilery.dsl.filters.indexing import Transpose
from tilery.dsl.filters.logic import Cast, Relation
from tilery.dsl.filters.losses import Loss
from tilery.dsl.filters.mathematics import FixedPower, Function, Power
from tilery.dsl.filters.neurons import Bound, Clip, LeakyRelu, Prelu, Rectify, Relu, Sigmoid, Softplus
from tilery.dsl.filters.norms.batch import BatchNorm, TrainingBatchNorm
from tilery.dsl.filters.norms.group import GroupNorm, GroupStatistics
from tilery.dsl.filters.norms.instance import InstanceNorm
from tilery.dsl.filters.norms.layer import LayerNorm
from tilery.dsl.filters.norms.local import LocalResponseNorm
from tilery.dsl.filters.pooling import LpPool, MaxPositions
from tilery.dsl.filters.reduction import Position, Reduce, Softmax
from tilery.dsl.filters.reshaping import Concat, Identity, Reshaping
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.operation import Move, Op
from tilery.dsl.snapshot import Record, Role, Snapshot
from tilery.dsl.symbolic.formulas import COMPARISONS, DIVISIONS, Formula

FEW_VALUES = 16
"""A weight with no more distinct values than this was written by hand, or counts something."""

_WEIGHT_POSITIONS = {Conv: 1, ConvTranspose: 1, ConvGradient: 1, ConvTransposeGradient: 2}
_STEEP_FUNCTIONS = {
    *("floor", "ceil", "trunc", "rint", "round", "nearbyint", "sign", "copysign", "isnan"),
    *(
        "reciprocal",
        "sqrt",
        "rsqrt",
        "pow",
        "log",
        "log2",
        "log10",
        "atan2",
        "asin",
        "acos",
        "acosh",
        "atanh",
    ),
}
"""Those with a step, a pole, or an end of their domain."""
_KINKED = (Relu, LeakyRelu, Prelu, Rectify, Clip, Bound, Maximum, Minimum, LpPool)
_NORMS = (BatchNorm, TrainingBatchNorm, InstanceNorm, GroupNorm, GroupStatistics)


def with_precision(snapshot: Snapshot, arrays: Mapping[str, np.ndarray], precision: str) -> Snapshot:
    """The snapshot with `plain_sums` set on each convolution that needs it, given its `arrays`."""
    if precision == "strict":
        return _marked(snapshot, dict.fromkeys(snapshot.records, "the precision is strict"))
    return with_masks(_marked(snapshot, _at_kinks(snapshot, arrays) | _magnified(snapshot)), arrays)


def with_masks(snapshot: Snapshot, arrays: Mapping[str, np.ndarray]) -> Snapshot:
    """The same for just the weights that show a mask. `arrays` may be only those that have changed."""
    if all(array.ndim < 2 for array in arrays.values()) and len(arrays) < len(snapshot.array_shapes):
        return snapshot
    reasons = {
        record.handle: "its weights are a mask"
        for record in snapshot.records.values()
        if (position := _WEIGHT_POSITIONS.get(type(record.op)))
        and _shows_mask(snapshot, arrays, record, position)
    }
    return _marked(snapshot, reasons)


def _marked(snapshot: Snapshot, reasons: Mapping[str, str]) -> Snapshot:
    records = (snapshot.records[handle] for handle in reasons)
    changed = [
        dataclasses.replace(record, plain_sums=reasons[record.handle])
        for record in records
        if not record.plain_sums and _has_window(record.op)
    ]
    return snapshot.having(changed) if changed else snapshot


def _has_window(op: Op | None) -> bool:
    op = op.forward if isinstance(op, ConvGradient | ConvTransposeGradient) else op
    return isinstance(op, Conv | ConvTranspose | ConvWeightGradient) and max(op.window.kernel) > 1


def _magnified(snapshot: Snapshot) -> dict[str, str]:
    """The nodes whose values can reach something that magnifies their noise."""
    reasons: dict[str, str] = {}
    pooled = _global_pools(snapshot)
    for record in reversed(list(snapshot.records.values())):
        if record.op is None or (record.role is Role.STATE and record.handle not in snapshot.outputs):
            continue
        if record.handle in reasons and record.handle not in pooled:
            reasons |= dict.fromkeys(record.sources, reasons[record.handle])
        reasons |= dict.fromkeys(record.sources[_magnified_inputs(record.op)], f"it reaches {record.op.kind}")
    return reasons


def _magnified_inputs(op: Op) -> slice:
    """Which of an op's inputs it compares, rounds, divides by, or takes a root or a logarithm of."""
    match op:
        case Divide():
            return slice(1, 2)
        case Loss():
            return {"categorical_cross_entropy": slice(1), "log": slice(1), "kl_divergence": slice(1, 2)}.get(
                op.how, slice(0)
            )
        case Cast():
            magnifies = op.to != "float32"
        case Function():
            magnifies = op.name in _STEEP_FUNCTIONS
        case FixedPower():
            magnifies = op.exponent < 0 or op.exponent % 1 != 0
        case LocalResponseNorm():
            magnifies = op.k < 1
        case Elementwise():
            magnifies = _is_steep(op.formula)
        case Compute():
            magnifies = any(_is_steep(body) for _, body in op.stages)
        case _:
            magnifies = isinstance(op, Relation | Remainder | Power | Position | MaxPositions | LayerNorm)
    return slice(None if magnifies else 0)


def _is_steep(formula: Formula) -> bool:
    match formula:
        case ("select", ("LE" | "GE", x, limit), chosen, other) if chosen == limit and x in (
            other,
            other[-1],
        ):
            return _is_steep(other) or _is_steep(limit)  # a clamp, as `ty.relu` and `ty.clip` are written
        case (kind, *operands) if kind in COMPARISONS and any(map(_reads_data, operands)):
            return True
        case (kind, a, b) if kind in DIVISIONS and (_reads_data(b) or (kind != "Div" and _reads_data(a))):
            return True
        case ("call", name, *operands) if name in _STEEP_FUNCTIONS and any(map(_reads_data, operands)):
            return True
        case ("cast", dtype, x) if dtype != "float32" and _reads_data(x):
            return True
    return any(_is_steep(part) for part in formula if isinstance(part, tuple))


def _reads_data(formula: Formula) -> bool:
    return formula[0] in ("value", "load", "part") or any(
        _reads_data(p) for p in formula if isinstance(p, tuple)
    )


def _global_pools(snapshot: Snapshot) -> set[str]:
    """The sums over whole images. Their noise is relative to themselves, like any other rounding error."""
    images, pools = set(), set()
    for record in snapshot.records.values():
        op, of_image = record.op, any(source in images for source in record.sources)
        if (isinstance(op, Loss) and op.reduction != "none") or (
            isinstance(op, Reduce) and op.how in ("sum", "mean") and {2, 3} <= {*op.axes} and of_image
        ):
            pools.add(record.handle)
        elif isinstance(op, Conv | ConvTranspose) or (of_image and not isinstance(op, Reshaping | Transpose)):
            images.add(record.handle)
    return pools


def _at_kinks(snapshot: Snapshot, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The nodes whose exact zeros can reach a kink, where a gradient compares them with zero."""
    reasons: dict[str, str] = {}
    for record in reversed(list(snapshot.records.values())):
        op = record.op
        if isinstance(op, Backward) and (isinstance(op.forward, _KINKED) or op.forward.kind == "absolute"):
            reasons |= dict.fromkeys(record.sources[2:], f"it reaches the gradient of {op.forward.kind}")
        elif record.handle in reasons:
            bias = arrays.get(record.sources[2]) if isinstance(op, Weighted) and record.sources[2:] else None
            if isinstance(op, _NORMS) or (bias is not None and bias.all()):  # these move zeros off the kink
                del reasons[record.handle]
            else:
                reasons |= dict.fromkeys(record.sources, reasons[record.handle])
    return reasons


def _shows_mask(snapshot: Snapshot, arrays: Mapping[str, np.ndarray], reader: Record, position: int) -> bool:
    """Whether a weight is a mask, is multiplied by one, or is computed so that it has one sign."""
    if reader.plain_sums or not _has_window(reader.op):
        return False
    factors = list(_factors(snapshot, reader.sources[position]))
    # A factor that is the same for all taps, such as weight normalization's, says nothing of them.
    shaped = [
        f for f in factors if f.op or any(n != 1 for n in snapshot.array_shapes.get(f.handle, (2,))[-2:])
    ]
    if not shaped:
        return all(factor.handle in arrays and arrays[factor.handle].any() for factor in factors)
    return any(_is_mask(arrays[f.handle]) for f in shaped if f.handle in arrays) or all(
        _is_never_negative(factor) for factor in shaped
    )


def _factors(snapshot: Snapshot, handle: str) -> Iterator[Record]:
    """What a node is the product of, however those were rearranged or joined."""
    waiting = [handle]
    for record in (snapshot.records[handle] for handle in waiting):
        if isinstance(record.op, Concat) or (
            isinstance(record.op, Multiply) and len(set(record.sources)) == 2
        ):
            waiting += [source for source in record.sources if source not in waiting]
        elif isinstance(record.op, Move | Identity | Cast | Divide):
            waiting += [source for source in record.sources[:1] if source not in waiting]
        else:
            yield record


def _is_never_negative(factor: Record) -> bool:
    op = factor.op  # a product that is left as a factor is a square
    if isinstance(op, Function | FixedPower):
        return op.name in ("absolute", "exp", "sqrt") if isinstance(op, Function) else op.exponent % 2 == 0
    return isinstance(op, Multiply | Relu | Sigmoid | Softplus | Relation) or (
        isinstance(op, Softmax) and not op.log
    )


def _is_mask(weight: np.ndarray) -> bool:
    """It has one sign, or few values, or whole numbers, or a tap that no channel uses."""
    first = weight.reshape(-1)[:256]  # which rules out most weights at once

    def everywhere(test: Callable[[np.ndarray], object]) -> bool:
        return bool(test(first) and test(weight))

    # Winograd keeps a weight of zeros exact, and training soon makes an ordinary one of it.
    return bool(first.any() or weight.any()) and (
        everywhere(lambda values: values.min() >= 0 or values.max() <= 0)
        or everywhere(lambda values: np.unique(values).size <= FEW_VALUES < values.size)
        or everywhere(lambda values: (values % 1 == 0).all())
        or (not first.all() and weight.ndim > 2 and not weight.any(axis=(0, 1)).all())
    )
