"""What the compiler may assume about the values of weights, and what a reload takes back."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilery.dsl import mapped
from tilery.dsl.snapshot import Role, Snapshot
from tilery.schedules.arithmetic import LARGEST_PAIR
from tilery.schedules.passes.rewrites import is_part_of_gelu
from tilery.schedules.precision import with_precision, with_weights


def assuming(snapshot: Snapshot, arrays: Mapping[str, np.ndarray], precision: str) -> Snapshot:
    """The snapshot with what its arrays imply: plain sums, GELU's constants and small pairs of codes."""
    records = snapshot.records
    numbers = []
    # An exporter may write the constants of a GELU as initializers, which are parameters here.
    if any(record.op and record.op.kind in ("erf", "tanh") for record in records.values()):
        numbers = [
            replace(records[handle], number=array.item())
            for handle, array in arrays.items()
            if array.size == 1 and records[handle].role is not Role.SETTING and is_part_of_gelu(array.item())
        ]
    codes = [
        replace(records[handle], paired_axes=tuple(axis for axis in (0, 1) if _has_small_pairs(array, axis)))
        for handle, array in arrays.items()
        if array.dtype == np.int8 and array.ndim > 1 and records[handle].role is Role.CONSTANT
    ]
    marked = with_precision(snapshot.having([*numbers, *codes]), arrays, precision)
    mapped.evict(arrays.values())
    return marked


def _has_small_pairs(codes: np.ndarray, axis: int) -> bool:
    rows = codes.swapaxes(0, axis)
    sums = np.add(rows[:-1:2], rows[1::2], dtype=np.int16)
    return bool(np.abs(sums).max(initial=0) <= LARGEST_PAIR)


def revised(
    snapshot: Snapshot, changed: Mapping[str, np.ndarray], arrays: Mapping[str, np.ndarray]
) -> Snapshot:
    """The snapshot after a reload of `changed`. It is the same object if every assumption still holds."""
    records = (snapshot.records[handle] for handle in changed)
    stale = [r for r in records if r.number is not None and r.number != changed[r.handle].item()]
    known = snapshot.having(replace(r, number=None) for r in stale) if stale else snapshot
    return with_weights(known, changed, arrays)


def is_outdated(old: Snapshot, new: Snapshot, mixes_values: bool) -> bool:
    """Whether kernels that were built for `old` may be wrong for its revision."""
    return mixes_values or any(r.number != new.records[handle].number for handle, r in old.records.items())
