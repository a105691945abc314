"""Small pieces for writing TIR with the builder. Indices are int64 throughout."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import tvm
import tvm.script.ir_builder.tirx as T
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder

from tilery.dsl.symbolic.dims import Size, ceil_div
from tilery.dsl.symbolic.tensors import Expr, constant, dtype_of, size

Buffer: TypeAlias = Any
Loop: TypeAlias = Callable[[Size | Expr, str], Any]
"""A context manager that opens a loop of some extent and name, and yields its variable."""

SHORT_VECTOR = 4
"""The lanes of the vectors that take the remainder of an open length. What they leave goes one by one."""
_DATA = "v"
"""The name of a bound value that is data. It is how `is_index` tells data from indices."""
_lanes: ContextVar[tuple[Expr, int] | None] = ContextVar("lanes", default=None)
"""The variable and the extent of the vector loop that is being written."""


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
    """A plain loop. For an extent of 1 no loop is written, and the variable is 0."""
    if isinstance(extent, int) and extent == 1:
        yield size(0)
    else:
        with _serial(extent, name) as variable:
            yield variable


@contextmanager
def lanes(count: int) -> Iterator[Expr]:
    """A loop whose body becomes one vector operation. Never `bind` an index made from its variable."""
    with (_vectorized if count > 1 else _serial)(count, "lane") as lane:
        token = _lanes.set((lane, count))
        try:
            yield lane
        finally:
            _lanes.reset(token)


def split_off_lane(index: Expr, divisor: int) -> tuple[Expr, Expr] | None:
    """`index` as a start plus the lane, if dividing it gives every lane of the vector the same quotient.

    TVM would divide in each lane, and then load the elements one by one.
    """
    if (current := _lanes.get()) is None:
        return None
    lane, count = current
    terms = _terms(index)
    others = [term for term in terms if not term.same_as(lane)]
    if len(others) != len(terms) - 1 or math.gcd(divisor, *map(_known_divisor, others)) < count:
        return None
    used: set[Expr] = set()
    tvm_ffi.structural_walk(start := sum(others, size(0)), (tirx.Var, used.add))
    return None if lane in used else (start, lane)


def _terms(e: Expr) -> list[Expr]:
    """The operands of a nested sum."""
    return [*_terms(e.a), *_terms(e.b)] if isinstance(e, tirx.Add) else [e]


def _known_divisor(e: Expr) -> int:
    """A number that certainly divides `e`."""
    if isinstance(e, tirx.IntImm):
        return int(e.value)
    if isinstance(e, tirx.Mul):
        return _known_divisor(e.a) * _known_divisor(e.b)
    return (
        math.gcd(_known_divisor(e.a), _known_divisor(e.b))
        if isinstance(e, tirx.Add | tirx.Sub | tirx.Mod)
        else 1
    )


@contextmanager
def outlined() -> Iterator[None]:
    """Outline the code into a function of its own, so that it has every register to itself.

    LLVM's register allocator favours the deepest loops, which need not be the hottest, and would spill
    a tile's sums for them.
    """
    anchor = allocate(1, "apart")
    with T.attr(0, "compute_scope", "apart"):
        store(anchor, 0, constant(0))  # TVM forbids inlining only if some argument is on the stack
        yield
    store(anchor, 0, constant(0))  # or TVM would give what follows the outlined function's debug location


def bind(value: Expr, name: str = _DATA) -> Expr:
    """Compute `value` once, here, and return a variable that holds it. An index must be given a name."""
    if isinstance(value, int):
        return size(value)
    # TVM's code generator cannot bind a vector of booleans.
    if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm) or dtype_of(value) == "bool":
        return value
    return IRBuilder.name(name, T.bind(value))


def is_index(variable: Expr) -> bool:
    """Whether a variable from `bind` holds an index, which TVM may simplify, and not data."""
    return dtype_of(variable) == "int64" and variable.name != _DATA


def store(buffer: Buffer, index: Expr, value: Expr) -> None:
    T.buffer_store(buffer, value, [size(index)])


def load(buffer: Buffer, index: Expr) -> Expr:
    return tirx.BufferLoad(buffer, [size(index)])


def vector(start: Expr, count: int) -> Expr:
    """A ramp: the index of `count` consecutive elements."""
    return tirx.Ramp(size(start), size(1), count)


def strided_shuffle(stride: int, count: int) -> tuple[list[int], list[int]]:
    """How to load `count` elements that lie `stride` apart with whole vectors of `count` lanes.

    Returns the offset of each vector, and the position of each element in their concatenation. The last
    vector is moved back, so that nothing beyond the last element is loaded.
    """
    span = (count - 1) * stride + 1
    starts = [min(start, span - count) for start in range(0, span, count)]
    return starts, [at // count * count + at - starts[at // count] for at in range(0, span, stride)]


def allocate(count: Size, name: str, dtype: str = "float32", scope: str = "local") -> Buffer:
    """A flat buffer. It is on the stack, unless `scope` says otherwise."""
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


@contextmanager
def only_if(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def as_long_as(condition: Expr) -> Iterator[None]:
    with T.While(condition):
        yield


@contextmanager
def nest(extents: Sequence[Size]) -> Iterator[tuple[Expr, ...]]:
    """Plain loops over a box, in row-major order."""
    with ExitStack() as stack:
        yield tuple(stack.enter_context(serial(extent, "i")) for extent in extents)


class Variable:
    """A mutable scalar, held in a stack slot."""

    def __init__(self, value: Expr) -> None:
        self._buffer = allocate(1, "variable", dtype_of(value))
        self.set(value)

    def set(self, value: Expr) -> None:
        store(self._buffer, 0, value)

    @property
    def now(self) -> Expr:
        """A load of the variable, which sees any `set` that runs before the load is evaluated."""
        return load(self._buffer, 0)

    def get(self) -> Expr:
        """A snapshot of its present value, which a later `set` does not change."""
        return bind(self.now)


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


def fill(buffer: Buffer, count: int, width: int, value: float) -> None:
    each_lane(count, width, lambda i: store(buffer, i, constant(value)))


def nothing() -> None:
    """An empty statement."""
    T.evaluate(0)


def block_extent(start: Expr, block: int, total: Size) -> int | Expr:
    """The length of the block at `start`, when `total` is cut into blocks."""
    if isinstance(total, int) and (total % block == 0 or total < block):
        return min(block, total)
    return bind(tirx.min(size(total) - start, size(block)), "count")


@dataclass(frozen=True)
class Span:
    """One of the blocks that an axis is cut into.

    Attributes:
        count: Its length, which is `block` unless it is the last.
        total: The axis's length, unless nothing is known of how the span was cut.
    """

    start: Expr
    count: int | Expr
    block: int = 0
    total: Size | None = None

    @staticmethod
    def of(number: Expr, block: int, total: Size) -> "Span":
        return Span(number * block, block_extent(number * block, block, total), block, total)

    @staticmethod
    def whole(total: Size) -> "Span":
        return Span(size(0), total if isinstance(total, int) else size(total), 0, total)

    def in_vectors(self, width: int, body: Callable[[Expr, int], None]) -> None:
        """Call `body(offset, count)` for each whole vector, and then for what is left."""
        if isinstance(self.count, int):
            in_vectors(self.count, width, body)
            return
        whole = bind(tirx.truncdiv(self.count, size(width)), "whole")
        with serial(whole, "vector") as number:
            body(number * width, width)
        if isinstance(self.total, int) and not self.block % width:
            if rest := self.total % width:
                branch(whole * width < self.count, lambda: body(whole * width, rest))
            return
        done = whole * width
        if width > SHORT_VECTOR:
            with serial(
                short := bind(tirx.truncdiv(self.count - done, size(SHORT_VECTOR)), "short"), "vector"
            ) as n:
                body(done + n * SHORT_VECTOR, SHORT_VECTOR)
            done += short * SHORT_VECTOR
        with serial(self.count - done, "rest") as step:
            body(done + step, 1)

    def each_lane(self, width: int, body: Callable[[Expr], None]) -> None:
        """Call `body(offset)` for each element, a vector at a time."""

        def run(start: Expr, count: int) -> None:
            with lanes(count) as lane:
                body(start + lane)

        self.in_vectors(width, run)


def blocks_in(count: int | Expr, block: int) -> int | Expr:
    """`ceil(count / block)`, for a constant or for an expression that is not negative."""
    return (
        ceil_div(count, block) if isinstance(count, int) else tirx.truncdiv(count + (block - 1), size(block))
    )


def prefetch(buffer: Buffer, index: Expr) -> None:
    """Prefetch a line into the second-level cache. The address may lie outside the buffer."""
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(load(buffer, index)), 0, 2, 1))


def statements_of(body: Any) -> list[Any]:
    """The statements of `body`, with nested sequences flattened."""
    return [s for part in body.seq for s in statements_of(part)] if isinstance(body, tirx.SeqStmt) else [body]


def sequence_of(statements: list[Any]) -> Any:
    """One statement for a list of them, which may be empty."""
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)


def is_scratch(statement: Any) -> bool:
    """Whether it allocates global memory, which the memory planner provides."""
    return isinstance(statement, tirx.AllocBuffer) and statement.buffer.scope() == "global"


def pointer_to(dtype: object) -> Any:
    """The type of a pointer to global memory."""
    return tvm.ir.PointerType(tvm.ir.PrimType(str(dtype)), "global")


def dummy_store() -> None:
    """A store that nothing reads, as the body of a loop that has no work."""
    store(allocate(1, "unused"), 0, constant(0))
