"""Microkernels: descriptions of the multiply-add instruction at the centre of every matrix product.

The product rules know nothing of instruction sets. They ask a `Microkernel` how large a register tile
may be, how to lay out both operands, and for the instruction itself. To add an instruction, describe it
here and list it in `MICROKERNELS`.

The *depth* of a product is the length of its reduction. A dot-product instruction consumes several
values of that axis in one *step*, so both operands keep each step's values side by side, and the axis
is padded with zeros to whole steps. All offsets count elements of the operand's own type.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tilery.dsl.operation import Op
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.dims import ceil_div
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.common.loops import Buffer
from tilery.schedules.common.packing import FLOAT32, InterleaveDepth, OperandType, PackPanels, PackWords
from tilery.schedules.machine import FLOAT_BYTES, Machine


@dataclass(frozen=True)
class Microkernel:
    """One multiply-add instruction: `sums[lane] += x[lane * depth + i] * w[lane * depth + i]` for each `i`.

    Attributes:
        inputs: The type of the operand that a register tile broadcasts, usually the activations.
        weights: The type of the operand that it loads as whole vectors.
        sum_type: The TIR type of an accumulator's lanes.
        depth: The products that one step adds to each lane. Their inputs take 8 bytes at most.
        lanes: The sums in one vector register.
        registers: The vector registers left for sums and operands, once it has its own temporaries.
        issue_width: The steps, and likewise the loads, that a core can start in one cycle.
        latency: The cycles before a sum can be added to again.
        multiply_add: Given the vectors `x`, `w` and `sums`, the new sums.
        to_float: Converts a vector of finished sums to float32.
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
    to_float: Callable[[Expr], Expr] = FLOAT32.convert

    def steps(self, depth: int) -> int:
        return ceil_div(depth, self.depth)

    def padded(self, depth: int) -> int:
        """The length of a reduction, rounded up to whole steps."""
        return self.steps(depth) * self.depth

    @contextmanager
    def each_step(self, depth: int | Expr) -> Iterator[Expr]:
        """A loop over a reduction, which yields the position of each step's first value."""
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

    def panel_offset(self, k: Expr, column: Expr, width: int) -> Expr:
        """Where row `k` has `column`, in a matrix of `width` columns laid out as `panel_packing` does."""
        step, within = tensors.divide(k, self.depth)
        return (step * width + column) * self.depth + within

    def panel_packing(self, panels: PackPanels, *transforms: Op) -> tuple[Op, ...]:
        """The ops that pack a weight for register tiles. `transforms` apply to the float32 panels."""
        interleaving = (InterleaveDepth(self.depth),) if self.depth > 1 else ()
        return (panels, *transforms, *interleaving, *self.weight_conversion)

    @property
    def weight_conversion(self) -> tuple[Op, ...]:
        """The ops that convert a packed float32 weight to the instruction's type."""
        return () if self.weights == FLOAT32 else (PackWords(self.weights),)

    def packed_bytes(self, float_bytes: int) -> int:
        """The size of a weight once it is converted."""
        return float_bytes * self.weights.bytes // FLOAT_BYTES


def _multiply_add(x: Expr, w: Expr, sums: Expr) -> Expr:
    return x * w + sums


def float32(machine: Machine) -> Microkernel:
    """The float32 multiply-add that every CPU has. LLVM fuses it where the target can."""
    return Microkernel(
        inputs=FLOAT32,
        weights=FLOAT32,
        sum_type="float32",
        depth=1,
        lanes=machine.lanes,
        registers=machine.registers,
        issue_width=2,
        latency=4,
        multiply_add=_multiply_add,
    )


MICROKERNELS: list[Callable[[Machine], Microkernel | None]] = [float32]
"""In order of preference. Each gives None for a machine that should not use its instruction."""


def microkernel_for(machine: Machine) -> Microkernel:
    return next(found for offer in MICROKERNELS if (found := offer(machine)))
