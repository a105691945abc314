"""What magnifies noise, and which nodes' values can reach it."""

from collections.abc import Mapping

import numpy as np

from tilery.dsl.filters.arithmetic import Add, Divide, Maximum, Minimum, Multiply, Remainder
from tilery.dsl.filters.backward import Backward
from tilery.dsl.filters.convolution import (
    Conv,
    ConvTranspose,
)
from tilery.dsl.filters.custom import Compute, Elementwise
from tilery.dsl.filters.detection import Suppression
from tilery.dsl.filters.indexing import Transpose
from tilery.dsl.filters.logic import Cast, Relation
from tilery.dsl.filters.losses import Loss
from tilery.dsl.filters.mathematics import FixedPower, Function, Power
from tilery.dsl.filters.neurons import Bound, Clip, LeakyRelu, Prelu, Rectify, Relu
from tilery.dsl.filters.norms.batch import BatchNorm, TrainingBatchNorm
from tilery.dsl.filters.norms.group import GroupNorm, GroupStatistics
from tilery.dsl.filters.norms.instance import InstanceNorm
from tilery.dsl.filters.norms.layer import LayerNorm
from tilery.dsl.filters.norms.local import LocalResponseNorm
from tilery.dsl.filters.pooling import LpPool, MaxPositions
from tilery.dsl.filters.reduction import Position, Reduce, Softmax
from tilery.dsl.filters.reshaping import Reshaping
from tilery.dsl.filters.sorting import Order
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.operation import Op
from tilery.dsl.snapshot import Record, Role, Snapshot
from tilery.dsl.symbolic.formulas import COMPARISONS, DIVISIONS, Formula

LEAST_SHIFT = 0.2
"""The spread of a layer's biases, as a share of its usual output, from which no pixel after it is faint."""

_STEEP_FUNCTIONS = {
    *("floor", "ceil", "trunc", "rint", "round", "nearbyint", "sign", "copysign", "isnan"),
    *(
        "reciprocal",
        "sqrt",
        "rsqrt",
        "pow",
        "log",
        "log1p",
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


def magnified(snapshot: Snapshot) -> dict[str, str]:
    """The nodes whose values can reach something that magnifies their noise."""
    reasons: dict[str, str] = {}
    pooled = _global_pools(snapshot)
    for record in reversed(list(snapshot.records.values())):
        if record.op is None or (record.role is Role.STATE and record.handle not in snapshot.outputs):
            continue
        if record.handle in reasons and record.handle not in pooled:
            reasons |= dict.fromkeys(record.sources, reasons[record.handle])
        for source in map(snapshot.records.__getitem__, record.sources[_magnified_inputs(record.op)]):
            is_guard = record.op == Relation("isnan") and isinstance(source.op, Softmax)
            if not is_guard and not _is_spread(snapshot, source):
                reasons[source.handle] = f"it reaches {record.op.kind}"
    return reasons


def _is_spread(snapshot: Snapshot, record: Record) -> bool:
    """Whether it is a spelled-out norm's mean square plus its epsilon, or the root of that."""
    sources = [snapshot.records[handle] for handle in record.sources]
    if record.op in (Function("sqrt"), FixedPower(0.5)):
        return _is_spread(snapshot, sources[0])
    if not isinstance(record.op, Add):
        return False
    epsilon, mean = sorted(sources, key=lambda source: source.op is not None)
    if snapshot.array_shapes.get(epsilon.handle) not in ((), (1,)) or not isinstance(mean.op, Reduce):
        return False
    square = snapshot.records[mean.sources[0]]
    is_square = square.op == FixedPower(2.0) or (square.op == Multiply() and len({*square.sources}) == 1)
    return mean.op.how == "mean" and is_square


def at_norms(snapshot: Snapshot, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The nodes whose zeros can reach a layer norm or an RMS norm, which scales a faint pixel's noise up."""
    reasons: dict[str, str] = {}
    pooled = _global_pools(snapshot)
    for record in reversed(list(snapshot.records.values())):
        if isinstance(record.op, LayerNorm) or (isinstance(record.op, Add) and _is_spread(snapshot, record)):
            reasons |= dict.fromkeys(record.sources, "it reaches layer_norm")
        elif record.handle in reasons and record.handle not in pooled:
            if _lifts_zeros(record, arrays):
                del reasons[record.handle]
            else:
                reasons |= dict.fromkeys(record.sources, reasons[record.handle])
    return reasons


def _lifts_zeros(record: Record, arrays: Mapping[str, np.ndarray]) -> bool:
    """Whether it turns a pixel of zeros into one that is not faint beside the others."""
    given = [arrays[handle] for handle in record.sources[1:] if handle in arrays]
    if len(given) < len(record.sources) - 1 or any(array.size == 0 for array in given):
        return False
    if isinstance(record.op, BatchNorm):
        gamma, beta, mean, variance, epsilon = given
        with np.errstate(all="ignore"):
            shift = beta - gamma * mean / np.sqrt(variance + epsilon)
        return bool(shift.std() > LEAST_SHIFT * np.abs(gamma).mean())
    if isinstance(record.op, Weighted) and len(given) == 2:
        weight, bias = given
        return bool(bias.std() > LEAST_SHIFT * np.linalg.norm(weight.reshape(-1)) / np.sqrt(bias.size))
    return False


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
            magnifies = is_steep(op.formula)
        case Compute():
            magnifies = any(is_steep(body) for _, body in op.stages)
        case _:
            magnifies = isinstance(
                op, Relation | Remainder | Power | Position | MaxPositions | Order | Suppression
            )
    return slice(None if magnifies else 0)


def is_steep(formula: Formula) -> bool:
    match formula:
        case ("select", ("LE" | "GE", x, limit), chosen, other) if chosen == limit and x in (
            other,
            other[-1],
        ):
            return is_steep(other) or is_steep(limit)  # a clamp, as `ty.relu` and `ty.clip` are written
        case (kind, *operands) if kind in COMPARISONS and any(map(_reads_data, operands)):
            return True
        case (kind, a, b) if kind in DIVISIONS and (_reads_data(b) or (kind != "Div" and _reads_data(a))):
            return True
        case ("call", name, *operands) if name in _STEEP_FUNCTIONS and any(map(_reads_data, operands)):
            return True
        case ("cast", dtype, x) if dtype != "float32" and _reads_data(x):
            return True
    return any(is_steep(part) for part in formula if isinstance(part, tuple))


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


def at_kinks(snapshot: Snapshot, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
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
