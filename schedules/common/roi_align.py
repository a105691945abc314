"""Where RoI align samples an image, for every target's kernels."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from tilery.dsl.filters.detection import RoiAlign
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import Operand

Tap = tuple[Index, Expr]
"""A pixel, and its weight."""

MOST_SAMPLES = 2**24
"""The most samples along one axis of a bin. Up to this, a float32 counts them exactly."""


def _as_index(value: Expr, most: Size | Expr) -> Expr:
    """A float as an index from 0 to `most`. NaN becomes 0."""
    safe = tensors.select(value > 0, tensors.at_most(value, MOST_SAMPLES), 0)
    return loops.bind(tirx.min(safe.astype("int64"), tensors.size(most)))


class _Axis:
    """A region's bins along one axis of the image."""

    def __init__(self, op: RoiAlign, low: Expr, high: Expr, bins: int, size: Size) -> None:
        self._size, self._is_adaptive = size, op.samples == 0
        self._start = loops.bind(low * op.scale - 0.5 * op.aligned)
        length = high * op.scale - 0.5 * op.aligned - self._start
        self._bin = loops.bind((length if op.aligned else tensors.at_least(length, 1)) / bins)
        self.samples = (
            tensors.size(op.samples) if op.samples else _as_index(tirx.ceil(self._bin), MOST_SAMPLES)
        )

    @contextmanager
    def each_sample(self, number: Expr) -> Iterator[list[tuple[Expr, Expr]]]:
        start = loops.bind(self._start + tensors.real(number) * self._bin)
        first, count = tensors.size(0), self.samples
        if self._is_adaptive:  # they are over half a pixel apart, so only so many can meet the image
            first = _as_index((-1 - start) / self._bin * tensors.real(count) - 2, count - 1)
            first = tirx.max(first, tensors.size(0))
            count = loops.bind(tirx.min(count - first, tensors.size(2 * self._size + 12)))
        with loops.sequential(count, "sample") as k:
            at = loops.bind(start + (tensors.real(first + k) + 0.5) * self._bin / tensors.real(self.samples))
            inside = tensors.converted(tirx.all(at >= -1, at <= tensors.real(self._size)), "float32")
            low = _as_index(at, self._size - 1)
            high = loops.bind(tirx.min(low + 1, tensors.size(self._size - 1)))
            beyond = loops.bind(tensors.select(tirx.all(at > 0, low < high), at - tensors.real(low), 0))
            yield [(low, loops.bind((1 - beyond) * inside)), (high, loops.bind(beyond * inside))]


class Roi:
    """One region of interest, as the kernel's code that locates its bins' samples."""

    def __init__(self, op: RoiAlign, boxes: Operand, images: Operand, number: Expr, x: Shape) -> None:
        left, top, right, bottom = (loops.bind(boxes.load((number, n))) for n in range(4))
        self.image = loops.bind(tensors.clamp(images.load((number,)).astype("int64"), x[0]))
        self._axes = _Axis(op, top, bottom, op.bins[0], x[2]), _Axis(op, left, right, op.bins[1], x[3])
        self.samples = loops.bind(self._axes[0].samples * self._axes[1].samples)
        self.share = loops.bind(1 / tensors.real(tirx.max(self.samples, tensors.size(1))))

    @contextmanager
    def each_sample(self, row: Expr, column: Expr) -> Iterator[Sequence[Tap]]:
        with self._axes[0].each_sample(row) as down, self._axes[1].each_sample(column) as across:
            yield [((y, x), loops.bind(a * b)) for (y, a), (x, b) in itertools.product(down, across)]
