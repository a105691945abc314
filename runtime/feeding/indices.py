"""Checking the indices that the caller feeds. Kernels clamp them, which is safe, but hides the mistake."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilery.dsl.errors import ArgumentError
from tilery.dsl.filters.arithmetic import Add, Subtract
from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.indexing import Expand, Gather, Slice, Split, Tile, Transpose
from tilery.dsl.filters.logic import Cast
from tilery.dsl.filters.reshaping import Concat, Identity, Reshaping
from tilery.dsl.operation import Op
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size

ENCODINGS = ("int64", "int32", "uint8", "int8", "float32")
"""Of the inputs that can hold indices."""


class Run(NamedTuple):
    """Evenly spaced positions on one axis."""

    first: Size
    length: Size
    step: int

    def part(self, other: "Run") -> "Run":
        return Run(self.first + other.first * self.step, other.length, self.step * other.step)


@dataclass(frozen=True)
class IndexCheck:
    """The elements of an input that lie in `box` must be from `low` to `high`, for the gather `reader`."""

    handle: str
    box: tuple[Run, ...]
    low: Size
    high: Size
    reader: str

    @staticmethod
    def from_entry(entry: Mapping[str, Any]) -> "IndexCheck":
        """From a manifest."""
        return IndexCheck(**{**entry, "box": tuple(Run(*run) for run in entry["box"])})

    def require(self, array: np.ndarray) -> None:
        """Its sizes must be fixed."""
        for axis, (first, length, step) in enumerate(self.box):
            if (first, length, step) != (0, array.shape[axis], 1):
                array = array.take(np.arange(dims.typical(length)) * step + dims.typical(first), axis)
        low, high = dims.typical(self.low), dims.typical(self.high)
        for found in (array.min(), array.max()) if array.size else ():
            if not low <= np.trunc(found) <= high:
                raise ArgumentError(
                    f"input {self.handle!r} holds the index {found}, and gather {self.reader!r} takes "
                    f"{low} to {high}"
                )


@dataclass(frozen=True)
class _Origin:
    """A box of an input, plus `shift`, all of which a node holds."""

    handle: str
    box: tuple[Run, ...]
    axes: tuple[int | None, ...] | None
    """The input's axis that each of the node's runs along. None once they are mixed up."""
    shift: int = 0

    def cut(self, runs: Mapping[int, Run]) -> "_Origin | None":
        if self.axes is None:
            return None
        box = list(self.box)
        for axis, run in runs.items():
            if (own := self.axes[axis]) is not None:
                box[own] = box[own].part(run)
        return dataclasses.replace(self, box=tuple(box))


def index_checks(
    snapshot: Snapshot, constants: Mapping[str, np.ndarray], input_shapes: Mapping[str, Shape]
) -> tuple[IndexCheck, ...]:
    """For each op whose indices are fed, and are then only moved, cast or offset by a constant."""
    records = snapshot.needed(input_shapes)
    indexing = (r for r in records if r.op and type(r.op).indexing is not Op.indexing)
    if all(record.sources[1] in constants for record in indexing):
        return ()
    shapes, sizes = snapshot.infer(input_shapes), snapshot.bind(input_shapes)
    origins = {
        handle: [_Origin(handle, tuple(Run(0, n, 1) for n in shape), tuple(range(len(shape))))]
        for handle, shape in input_shapes.items()
        if snapshot.records[handle].encoding in ENCODINGS
    }
    checks = []
    for record in records:
        if record.op is None:
            continue
        op, sources = record.op.with_sizes(sizes.get), record.sources
        for source, size, column in op.indexing(*map(shapes.__getitem__, sources)):
            last, most = len(shapes[sources[source]]) - 1, dims.largest(size)
            cuts = (
                o if column is None else o.cut({last: Run(column, 1, 1)})
                for o in origins.get(sources[source], ())
            )
            checks += [
                IndexCheck(o.handle, o.box, -most - o.shift, most - 1 - o.shift, record.handle)
                for o in cuts
                if o
            ]
        numbers = [constants[s] for s in sources if s in constants and constants[s].size == 1]
        number = numbers[0].item() if numbers and numbers[0].dtype.kind == "i" else None
        moved = (
            _after(op, origin, number, shapes[source], shapes[record.handle])
            for source in (sources if isinstance(op, Concat | Add) else sources[:1])
            for origin in origins.get(source, ())
        )
        is_sure = not dims.counted_in(shapes[record.handle])
        origins[record.handle] = list(dict.fromkeys(origin for origin in moved if origin and is_sure))
    return tuple(checks)


def _after(op: Op, origin: _Origin, number: int | None, old: Shape, new: Shape) -> _Origin | None:
    """Where the result's elements come from, or None if it computes them. `number` is a constant operand."""
    match op:
        case Identity() | Cast(to="int64" | "int32"):
            return origin
        case Add() | Subtract() if number is not None:
            shifted = dataclasses.replace(
                origin, shift=origin.shift + (number if isinstance(op, Add) else -number)
            )
            return _reshaped(shifted, old, new)
        case Transpose():
            return dataclasses.replace(origin, axes=origin.axes and tuple(origin.axes[a] for a in op.order))
        case Reshaping() | Expand() | Tile() | Upsample() | Concat():
            return _reshaped(origin, old, new)
        case Slice():
            runs = (Run(*op.first_and_count(axis, n), op.ranges[axis][2]) for axis, n in enumerate(old))
            return origin.cut(dict(enumerate(runs)))
        case Split():
            return origin.cut({op.axis: Run(*op.bounds(old[op.axis]), 1)})
        case Gather() if number is not None:
            cut = origin.cut({op.axis: Run(number + old[op.axis] * (number < 0), 1, 1)})
            return cut and _reshaped(cut, (*old[: op.axis], 1, *old[op.axis + 1 :]), new)
    return None


def _reshaped(origin: _Origin, old: Shape, new: Shape) -> _Origin:
    """Axes are still known if only those of size 1 come and go."""
    if origin.axes is None or [n for n in old if n != 1] != [n for n in new if n != 1]:
        return dataclasses.replace(origin, axes=None)
    long = (axis for axis, n in zip(origin.axes, old, strict=True) if n != 1)
    return dataclasses.replace(origin, axes=tuple(None if n == 1 else next(long) for n in new))
