"""What the values of a weight show: that it is a mask, or that its channels differ widely in scale."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tilery.dsl.filters.arithmetic import Divide, Multiply
from tilery.dsl.filters.convolution import (
    Conv,
    ConvGradient,
    ConvTranspose,
    ConvTransposeGradient,
    ConvWeightGradient,
)
from tilery.dsl.filters.custom import Compute
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.indexing import Slice, Split, Transpose
from tilery.dsl.filters.logic import Cast, Relation
from tilery.dsl.filters.mathematics import FixedPower, Function
from tilery.dsl.filters.neurons import Relu, Sigmoid, Softplus
from tilery.dsl.filters.reduction import Softmax
from tilery.dsl.filters.reshaping import Concat, Identity, Reshaping
from tilery.dsl.operation import Move, Op
from tilery.dsl.snapshot import Record, Snapshot
from tilery.dsl.symbolic import dims

FEW_VALUES = 16
"""A weight with no more distinct values than this was written by hand, or counts something."""

STRASSEN_SIDE = 256
"""The fewest inputs and outputs of a layer that may use Strassen's algorithm. Smaller ones gain nothing."""

WIDEST_SPREAD = 128
"""The largest ratio between the norms of two rows of a weight, or two columns, that may be added together."""

UNEVEN = "its channels differ widely in scale"
_MASK = "its weights are a mask"
_WEIGHT_POSITIONS = {Dense: 1, Conv: 1, ConvTranspose: 1, ConvGradient: 1, ConvTransposeGradient: 2}


def has_window(op: Op | None) -> bool:
    """Whether it is a convolution of more than one pixel, or a custom kernel, which may hold one."""
    if isinstance(op, Compute):
        return True
    op = op.forward if isinstance(op, ConvGradient | ConvTransposeGradient) else op
    return isinstance(op, Conv | ConvTranspose | ConvWeightGradient) and max(op.window.kernel) > 1


def is_large_product(snapshot: Snapshot, record: Record) -> bool:
    """Whether it is a dense or 1×1 layer that may be large enough for Strassen's algorithm or scaling."""
    if type(record.op) not in _WEIGHT_POSITIONS or has_window(record.op):
        return False
    shape = snapshot.array_shapes.get(_origin(snapshot, record).handle)
    # Attention's three projections may become one product.
    return (
        shape is None or snapshot.precision == "16bit" or 3 * dims.typical_volume(shape) >= STRASSEN_SIDE**2
    )


def _origin(snapshot: Snapshot, layer: Record) -> Record:
    """What a layer's weight is a view of."""
    weight = snapshot.records[layer.sources[_WEIGHT_POSITIONS[type(layer.op)]]]
    while isinstance(weight.op, Transpose | Reshaping | Slice | Split | Identity | Cast):
        weight = snapshot.records[weight.sources[0]]
    return weight


def shown_by(snapshot: Snapshot, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Why layers need plain sums, going by those of their weights that are among `arrays`."""
    reasons = {}
    for record in snapshot.records.values():
        if isinstance(record.op, Compute):  # any of its arrays may be a weight
            given = (arrays[source].squeeze() for source in record.sources if source in arrays)
            reasons[record.handle] = next(filter(None, map(_against_mixing, given)), "")
        if (position := _WEIGHT_POSITIONS.get(type(record.op))) is None or record.plain_sums:
            continue
        if has_window(record.op):
            reasons[record.handle] = _MASK * _shows_mask(snapshot, arrays, record.sources[position])
        elif is_large_product(snapshot, record):
            weight = _origin(snapshot, record)
            if weight.handle in arrays:
                reasons[record.handle] = _against_strassen(
                    arrays[weight.handle].squeeze().astype(np.float32, copy=False)
                )
            elif weight.op:
                reasons[record.handle] = "its weights are computed"
    return {handle: reason for handle, reason in reasons.items() if reason}


def _against_mixing(array: np.ndarray) -> str:
    if array.ndim < 2 or array.size == 0 or array.dtype != np.float32:
        return ""
    return _against_strassen(array) if array.ndim == 2 else _MASK * _is_mask(array)


def _against_strassen(weight: np.ndarray) -> str:
    if weight.ndim != 2:
        return "its weights are not stored as a matrix"
    if _is_mask(weight):
        return _MASK
    squares = (np.einsum(f"ij,ij->{axis}", weight, weight) for axis in "ij")
    is_even = all(0 < each.max() / WIDEST_SPREAD**2 <= each.min() < math.inf for each in squares)
    return "" if is_even else UNEVEN


def _shows_mask(snapshot: Snapshot, arrays: Mapping[str, np.ndarray], weight: str) -> bool:
    """Whether a weight is a mask, is multiplied by one, or is computed so that it has one sign."""
    factors = list(_factors(snapshot, weight))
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
