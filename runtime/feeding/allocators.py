"""The arrays that users' allocator functions give for inputs."""

from collections.abc import Mapping

import numpy as np

from tilery.dsl import formats
from tilery.dsl.snapshot import Snapshot
from tilery.runtime.feeding import arrays


def allocated_inputs(snapshot: Snapshot, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Slots for the inputs that have an allocator function."""
    made: dict[str, np.ndarray] = {}
    for handle, shape in shapes.items():
        record, what = snapshot.records[handle], f"the array from the allocator of {handle!r}"
        if callable(record.allocator):
            dtype = formats.array_dtype(record.encoding)
            array = record.allocator(shape, dtype)
            arrays.require_destination(what, array, shape, dtype)
            arrays.require_apart(what, array, [(f"input {h!r}", other) for h, other in made.items()])
            made[handle] = array
    return made
