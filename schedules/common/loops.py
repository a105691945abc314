"""Small pieces for writing TIR with the builder. Indices are int64 throughout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import tvm.script.ir_builder.tirx as T
from tvm import tirx
from tvm.script.ir_builder import IRBuilder

from tilery.dsl.symbolic.dims import Size, ceil_div
from tilery.dsl.symbolic.tensors import Expr, constant, dtype_of, size

Buffer: TypeAlias = Any
Loop: TypeAlias = Callable[[Size | Expr, str], Any]

_DATA = "v"


def _loop(frame: Callable[..., Any]) -> Loop:
    @contextmanager
    def loop(extent: Size | Expr, name: str) -> Iterator[Expr]:
        with frame(size(0), size(extent)) as variable:
            yield IRBuilder.name(name, variable)

    return loop


_serial, parallel, unrolled, _vectorized = map(_loop, (T.serial, T.parallel, T.unroll, T.vectorized))
sequential = _serial
"""Unlike `serial`, a loop even if it runs once."""


@contextmanager
def serial(extent: Size | Expr, name: str) -> Iterator[Expr]:
    if isinstance(extent, int) and extent == 1:
        yield size(0)
    else:
        with _serial(extent, name) as variable:
            yield variable


@contextmanager
def lanes(count: int) -> Iterator[Expr]:
    """A loop whose body becomes one vector operation. Never `bind` an index made from its variable."""
    with (_vectorized if count > 1 else _serial)(count, "lane") as lane:
        yield lane


@contextmanager
def apart() -> Iterator[None]:
    """Outline the code into a function of its own, so that it has every register to itself.

    LLVM's register allocator favours the deepest loops, which need not be the hottest, and would spill
    a tile's sums for them.
    """
    anchor = allocate(1, "apart")
    with T.attr(0, "compute_scope", "apart"):
        store(anchor, 0, constant(0))  # TVM forbids inlining only if some argument is on the stack
        yield


def bind(value: Expr, name: str = _DATA) -> Expr:
    """Compute `value` once, here. An index must be given a name."""
    # TVM's code generator cannot bind a vector of booleans.
    if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm) or dtype_of(value) == "bool":
        return value
    return IRBuilder.name(name, T.bind(value))


def is_index(variable: Expr) -> bool:
    return dtype_of(variable) == "int64" and variable.name != _DATA


def store(buffer: Buffer, index: Expr, value: Expr) -> None:
    T.buffer_store(buffer, value, [size(index)])


def load(buffer: Buffer, index: Expr) -> Expr:
    return tirx.BufferLoad(buffer, [size(index)])


def vector(start: Expr, count: int) -> Expr:
    """An index for `count` elements side by side."""
    return tirx.Ramp(size(start), size(1), count)


def allocate(count: Size, name: str, dtype: str = "float32", scope: str = "local") -> Buffer:
    """Memory on the stack."""
    return IRBuilder.name(name, T.alloc_buffer((size(count),), dtype, scope=scope, layout=None))


class Register:
    """A vector accumulator that starts at zero. It is a stack slot, which LLVM keeps in a register."""

    def __init__(self, count: int, dtype: str = "float32") -> None:
        self._buffer, self._lanes = allocate(count, "sum", dtype), vector(0, count)
        self.set(tirx.Broadcast(constant(0, dtype), count))

    def set(self, value: Expr) -> None:
        store(self._buffer, self._lanes, value)

    def add(self, term: Expr) -> None:
        self.set(term + self.total())

    def total(self) -> Expr:
        return load(self._buffer, self._lanes)


def branch(condition: Expr, then: Callable[[], None], otherwise: Callable[[], None] | None = None) -> None:
    """An `if`. A side that cannot be taken is not emitted."""
    if isinstance(condition, bool | tirx.IntImm):
        taken = then if getattr(condition, "value", condition) else otherwise
        if taken:
            taken()
        return
    with T.If(condition):
        with T.Then():
            then()
        if otherwise:
            with T.Else():
                otherwise()


def in_vectors(extent: int, width: int, body: Callable[[Expr, int], None], loop: Loop = serial) -> None:
    """Call `body(start, count)` over `extent` elements: whole vectors in a loop, then what is left."""
    if extent // width:
        with loop(extent // width, "vector") as number:
            body(number * width, width)
    if extent % width:
        body(size(extent - extent % width), extent % width)


def each_lane(extent: int, width: int, body: Callable[[Expr], None], loop: Loop = serial) -> None:
    """Call `body(position)` over `extent` elements, a vector at a time."""

    def run(start: Expr, count: int) -> None:
        with lanes(count) as lane:
            body(start + lane)

    in_vectors(extent, width, run, loop)


def block_extent(start: Expr, block: int, total: Size) -> int | Expr:
    """The length of the block at `start`, when `total` is cut into blocks."""
    if isinstance(total, int) and (total % block == 0 or total < block):
        return min(block, total)
    return bind(tirx.min(size(total) - start, size(block)), "count")


def blocks_in(count: int | Expr, block: int) -> int | Expr:
    return (
        ceil_div(count, block) if isinstance(count, int) else tirx.truncdiv(count + (block - 1), size(block))
    )


def prefetch(buffer: Buffer, index: Expr) -> None:
    """Prefetch a line into the second-level cache. The address may lie outside the buffer."""
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(load(buffer, index)), 0, 2, 1))


def statements_of(body: Any) -> list[Any]:
    return [s for part in body.seq for s in statements_of(part)] if isinstance(body, tirx.SeqStmt) else [body]


def sequence_of(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)
