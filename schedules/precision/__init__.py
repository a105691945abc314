"""Which layers must be plain sums of their own inputs, and so cannot use Winograd's or Strassen's algorithm.

Winograd mixes the pixels of a cell, so each output carries noise of about 1e-6 of its largest neighbour.
A window of zeros then gives no exact zero, and a sum of positive terms can be negative. That is harmless
until something magnifies it. Strassen mixes channels in the same way.
"""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.snapshot import Snapshot
from tilery.schedules.precision import magnifiers, weights


def with_precision(snapshot: Snapshot, arrays: Mapping[str, np.ndarray], precision: str) -> Snapshot:
    """The snapshot with `plain_sums` set on each layer that needs it, given its `arrays`."""
    if precision == "16bit" and any(r.phase is not TrainingPhase.FORWARD for r in snapshot.records.values()):
        raise UnsupportedError(
            "precision='16bit' is for inference, and this graph has gradients; train in float32"
        )
    snapshot = dataclasses.replace(snapshot, precision=precision)
    if precision == "strict":
        return _marked(snapshot, dict.fromkeys(snapshot.records, "the precision is strict"))
    reasons = magnifiers.at_kinks(snapshot, arrays) | magnifiers.magnified(snapshot)
    return with_weights(_marked(snapshot, reasons), arrays, arrays)


def with_weights(
    snapshot: Snapshot, changed: Mapping[str, np.ndarray], arrays: Mapping[str, np.ndarray]
) -> Snapshot:
    """The same for just the reasons that a change to some of the arrays can bring about."""
    if all(array.ndim == 0 for array in changed.values()) and len(changed) < len(snapshot.array_shapes):
        return snapshot
    at_norms = magnifiers.at_norms(snapshot, arrays)
    reasons = {h: reason for h, reason in at_norms.items() if weights.has_window(snapshot.records[h].op)}
    return _marked(snapshot, reasons | weights.shown_by(snapshot, changed))


def mixes_values(choice: Iterable[tuple[str, object]]) -> bool:
    """Whether a kernel with those knobs gives anything but plain sums."""
    knobs = dict(choice)
    return knobs.get("algorithm") in ("winograd", "strassen") or knobs.get("scaled") == 1


def _marked(snapshot: Snapshot, reasons: Mapping[str, str]) -> Snapshot:
    records = (snapshot.records[handle] for handle in reasons)
    changed = [
        dataclasses.replace(record, plain_sums=reasons[record.handle])
        for record in records
        if not record.plain_sums
        and (weights.has_window(record.op) or weights.is_large_product(snapshot, record))
    ]
    return snapshot.having(changed) if changed else snapshot
