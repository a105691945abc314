"""The middle of a tiled product: multiplying two slabs in threadgroup memory, into sums in registers."""

import abc
import itertools
from dataclasses import dataclass
from typing import ClassVar

import tvm.script.ir_builder.tirx as T
from tvm import tirx
from tvm.backend.metal import op as metal

from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.gpu.kernel import QUAD
from tilery.schedules.gpu.limits import SIMD_WIDTH, GpuLimits

SIDE = 8
"""The side of a SIMD-group matrix."""
SIMD_GROUPS = 4
"""The SIMD groups in the threadgroup of a tiled product."""
SKEW = 4
"""Floats after each row in threadgroup memory, so that a column does not lie in one bank."""


@dataclass(frozen=True)
class Tiling:
    """A threadgroup's share of a product. Its memory holds the two slabs, and at the end the sums.

    Attributes:
        halves: Whether the right slab holds halves. It then has an array of its own.
    """

    rows: int
    columns: int
    depth: int
    splits: int
    halves: bool = False
    threads: ClassVar[int] = SIMD_GROUPS * SIMD_WIDTH

    @property
    def left_pitch(self) -> int:
        return self.depth + SKEW

    @property
    def pitch(self) -> int:
        """The row pitch of the right slab, and of the sums."""
        return self.columns + SKEW

    @property
    def floats(self) -> int:
        """The floats of threadgroup memory that it needs."""
        right = 0 if self.halves else self.depth * self.pitch
        return max(self.rows * self.left_pitch + right, self.rows * self.pitch)

    def left_slot(self, row: Expr, k: Expr) -> Expr:
        return row * self.left_pitch + k

    def right_slot(self, column: Expr, k: Expr) -> Expr:
        return k * self.pitch + column + (0 if self.halves else self.rows * self.left_pitch)

    def sum_slot(self, row: Expr, column: Expr) -> Expr:
        return row * self.pitch + column


class Sums(abc.ABC):
    """A tile's sums, which start at zero and are spread over the registers of a threadgroup."""

    method: ClassVar[str]

    def __init__(self, tiling: Tiling, thread: Expr) -> None:
        self.tiling = tiling
        self.memory = loops.allocate(tiling.floats, "slabs", scope="shared")
        self.right = self.memory
        if tiling.halves:
            self.right = loops.allocate(tiling.depth * tiling.pitch, "halves", "float16", scope="shared")

    @abc.abstractmethod
    def add_product(self) -> None:
        """Add the product of the two slabs."""

    @abc.abstractmethod
    def store(self) -> None:
        """Write the sums over the slabs."""


class MatrixSums(Sums):
    """Sums in SIMD-group matrices. Each SIMD group has a nearly square part of the tile."""

    method = "SIMD-group matrices"

    def __init__(self, tiling: Tiling, thread: Expr) -> None:
        super().__init__(tiling, thread)
        rows, columns = tiling.rows, tiling.columns
        counts = [n for n in (1, 2, 4) if columns >= n * SIDE and rows * n >= SIMD_GROUPS * SIDE]
        across = min(counts, key=lambda n: columns / n + rows * n / SIMD_GROUPS)
        height, width = rows * across // SIMD_GROUPS // SIDE, columns // across // SIDE
        y, x = tensors.divide(tensors.divide(thread, SIMD_WIDTH)[0], across)
        top, left = loops.bind(y * height * SIDE, "top"), loops.bind(x * width * SIDE, "left")
        self._rows = [top + n * SIDE for n in range(height)]
        self._columns = [left + n * SIDE for n in range(width)]
        self._parts = list(itertools.product(range(height), range(width)))
        self._sums, self._a, self._b = (
            loops.allocate(count * SIDE * SIDE, name, dtype, scope="metal.simdgroup").data
            for name, count, dtype in (
                ("sums", height * width, "float32"),
                ("a", height, "float32"),
                ("b", width, str(self.right.dtype)),
            )
        )
        for number in range(height * width):
            T.evaluate(metal.make_filled_simdgroup_matrix(self._sums, number, tensors.constant(0)))

    def _address(self, offset: Expr) -> Expr:
        return tirx.address_of(loops.load(self.memory, offset))

    def add_product(self) -> None:
        tiling, sums, a, b = self.tiling, self._sums, self._a, self._b
        with loops.serial(tiling.depth // SIDE, "k") as k:
            for y, row in enumerate(self._rows):
                at = self._address(tiling.left_slot(row, k * SIDE))
                T.evaluate(metal.simdgroup_load(a, y, at, tiling.left_pitch))
            for x, column in enumerate(self._columns):
                at = tirx.address_of(loops.load(self.right, tiling.right_slot(column, k * SIDE)))
                T.evaluate(metal.simdgroup_load(b, x, at, tiling.pitch))
            for n, (y, x) in enumerate(self._parts):
                T.evaluate(metal.simdgroup_multiply_accumulate(sums, n, a, y, b, x, sums, n))

    def store(self) -> None:
        for n, (y, x) in enumerate(self._parts):
            at = self._address(self.tiling.sum_slot(self._rows[y], self._columns[x]))
            T.evaluate(metal.simdgroup_store(self._sums, n, at, self.tiling.pitch))


class ThreadSums(Sums):
    """Sums in each thread's own registers, up to 8×4, so that a loaded value serves several of them."""

    method = "register tiles"

    def __init__(self, tiling: Tiling, thread: Expr) -> None:
        super().__init__(tiling, thread)
        count = tiling.rows * tiling.columns // tiling.threads
        width = min(count, QUAD)
        height, across = count // width, tiling.columns // width
        # Neighbouring threads take neighbouring rows and columns, which lie in different banks.
        top, left = (loops.bind(at, "corner") for at in tensors.divide(thread, across))
        self._rows = [top + n * (tiling.rows // height) for n in range(height)]
        self._columns = [left + n * across for n in range(width)]
        self._sums = loops.allocate(count, "sums")
        for number in range(count):
            loops.store(self._sums, number, tensors.constant(0))

    def add_product(self) -> None:
        tiling, memory = self.tiling, self.memory
        with loops.serial(tiling.depth, "k") as k:
            left = [loops.bind(loops.load(memory, tiling.left_slot(row, k)), "a") for row in self._rows]
            stored = (loops.load(self.right, tiling.right_slot(at, k)) for at in self._columns)
            right = [loops.bind(value.astype("float32"), "b") for value in stored]
            for n, (a, b) in enumerate(itertools.product(left, right)):
                loops.store(self._sums, n, a * b + loops.load(self._sums, n))

    def store(self) -> None:
        for n, (row, column) in enumerate(itertools.product(self._rows, self._columns)):
            loops.store(self.memory, self.tiling.sum_slot(row, column), loops.load(self._sums, n))


def sums_for(gpu: GpuLimits) -> type[Sums]:
    return MatrixSums if gpu.has_simdgroup_matrix else ThreadSums
