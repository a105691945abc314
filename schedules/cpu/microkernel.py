"""Microkernels: descriptions of the multiply-add instruction at the centre of every matrix product.

The product rules know nothing of instruction sets. They ask a `Microkernel` how large a register tile
may be, how to lay out both operands, and for the instruction itself. The instruction sets are described in
`instructions.py`.

The *depth* of a product is the length of its reduction. A dot-product instruction consumes several
values of that axis in one *step*, so both operands keep each step's values side by side, and the axis
is padded with zeros to whole steps. All offsets count elements of the operand's own type.
"""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tvm.script.ir_builder.tirx as T
from tvm import tirx

from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.loops import Buffer
from tilery.schedules.common.packing import FLOAT32, OperandType
from tilery.schedules.machine import FLOAT_BYTES

FLOAT_ISSUE_WIDTH = 2
"""The float32 multiply-adds that a core can start in one cycle."""


class Operands(enum.Enum):
    """What a rule must do to its operands, besides converting each value to the instruction's type."""

    VALUES = enum.auto()
    """Nothing."""
    CODES = enum.auto()
    """Inputs keep their zero point, and sums start from minus its product with all of a column's weights."""
    SCALED = enum.auto()
    """Rows and columns are scaled to a fixed length, and their sums scaled back. See `scaling.py`."""


@dataclass(frozen=True)
class Microkernel:
    """One multiply-add instruction: `sums[lane] += x[lane * depth + i] * w[lane * depth + i]` for each `i`.

    Attributes:
        inputs: The type of the operand that a register tile broadcasts, usually the activations.
        weights: The type of the operand that it loads as whole vectors.
        sum_type: The TIR type of an accumulator's lanes.
        depth: The products that one step adds to each lane. Their weights fill the lane's 32 bits.
        lanes: The sums in one vector register.
        registers: The vector registers left for sums and operands, once it has its own temporaries.
        issue_width: The steps, and likewise the loads, that a core can start in one cycle.
        latency: The cycles before a sum can be added to again.
        multiply_add: Given the vectors `x`, `w` and `sums`, the new sums.
        module: LLVM's text for the function that `multiply_add` calls, if it calls one.
    """

    inputs: OperandType
    weights: OperandType
    sum_type: str
    depth: int
    lanes: int
    registers: int
    issue_width: float
    latency: int
    multiply_add: Callable[[Expr, Expr, Expr], Expr]
    operands: Operands = Operands.VALUES
    module: str = ""

    @property
    def rate(self) -> float:
        """The peak number of products in a cycle."""
        return self.issue_width * self.lanes * self.depth

    @property
    def peak_ratio(self) -> float:
        """Its `rate` over that of float32's multiply-add."""
        return self.issue_width * self.depth / FLOAT_ISSUE_WIDTH

    def steps(self, depth: int) -> int:
        """The number of instructions for a reduction of that length."""
        return ceil_div(depth, self.depth)

    def padded(self, depth: int) -> int:
        """The length of a reduction, rounded up to whole steps."""
        return self.steps(depth) * self.depth

    @contextmanager
    def each_step(self, depth: int | Expr) -> Iterator[Expr]:
        """A loop over a reduction, which yields the position of each step's first value."""
        if self.module:
            with T.attr(0, "pragma_import_llvm", self.module):
                loops.nothing()
        with loops.serial(depth if self.depth == 1 else loops.blocks_in(depth, self.depth), "k") as step:
            yield step * self.depth

    def broadcast(self, inputs: Buffer, offset: Expr) -> Expr:
        """One step's inputs, repeated for every lane. Several are broadcast as one integer."""
        if self.depth == 1:
            return tirx.Broadcast(loops.load(inputs, offset), self.lanes)
        values = loops.load(inputs, loops.vector(offset, self.depth))
        word = tirx.reinterpret(f"int{8 * self.inputs.bytes * self.depth}", values)
        vector_type = f"{self.inputs.dtype}x{self.lanes * self.depth}"
        return tirx.reinterpret(vector_type, tirx.Broadcast(word, self.lanes))

    def load(self, buffer: Buffer, offset: Expr) -> Expr:
        """A whole vector of an operand: one step's values for each lane."""
        return loops.load(buffer, loops.vector(offset, self.lanes * self.depth))

    def accumulator(self) -> loops.Register:
        return loops.Register(self.lanes, self.sum_type)

    def accumulate(self, sums: loops.Register, x: Expr, w: Expr) -> None:
        sums.set(self.multiply_add(x, w, sums.total()))

    def to_float(self, sums: Expr) -> Expr:
        return sums.astype(f"float32x{self.lanes}")

    @property
    def note(self) -> str:
        """The suffix of a schedule's description that names its type. It is empty for float32."""
        if self.inputs == FLOAT32:
            return ""
        is_scaled = self.operands is Operands.SCALED
        return f" in {f'scaled {self.weights.dtype}' if is_scaled else self.weights.name}"

    def packed_bytes(self, float_bytes: int) -> int:
        """The size of a weight once it is converted."""
        return float_bytes * self.weights.bytes // FLOAT_BYTES
