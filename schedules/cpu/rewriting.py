"""Translating a function that TVM's schedule primitives made into a kernel's parallel loops and scratch."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.scheduling import UNROLL_LIMIT
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.evaluator import Evaluator
from tilery.schedules.common.expressions import size_of
from tilery.schedules.common.foreign import PARALLEL, SERIAL, find_all, substituted
from tilery.schedules.common.kernel import Operand
from tilery.schedules.cpu.kernel import PARALLEL_WORK, Kernel
from tilery.schedules.encodings import element_type
from tilery.schedules.storage import Storage

STACK_ELEMENTS = 512
"""The largest temporary that goes on the stack, where LLVM can keep it in registers."""
WIDEST = 8
"""The most registers that one TIR vector may span. A longer vectorized loop becomes a loop over vectors."""
MOST_UNROLLED = 20_000
"""The most statements that unrolling may make. LLVM would take minutes over more."""
DEEPEST_TILE = 4
"""The most loops in a register tile whose guards are hoisted. They are tested at each of its corners."""
_VECTORIZED, _UNROLLED = tirx.ForKind.VECTORIZED, tirx.ForKind.UNROLLED


class Array(Protocol):
    """What stands for one buffer of the scheduled function."""

    def load(self, index: Index) -> Expr: ...

    def store(self, index: Index, value: Expr) -> None: ...


def without_blocks(function: Any) -> Any:
    """The function lowered to plain loops, with each temporary compacted and allocated where it is used."""
    module, passes = tvm.IRModule({"main": function}), s_tir.transform
    for step in (
        passes.CanonicalizeLoop(),
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
    ):
        module = step(module)
    # Seeing a guard against an open size, TVM would give up on a tile's size and allocate the whole axis.
    module["main"] = tvm_ffi.structural_map(module["main"], (s_tir.SBlockRealize, _with_guard_hidden))
    module = passes.LowerOpaqueBlock()(passes.CompactBufferAllocation(is_strict=False)(module))
    return tvm_ffi.structural_map(module["main"], (tvm.ir.Call, _revealed))


def _with_guard_hidden(realize: Any) -> Any:
    """A block whose predicate is wrapped in an opaque call, which `_revealed` removes again."""
    if isinstance(realize.predicate, tirx.IntImm):
        return realize
    guard = tirx.call_pure_extern("bool", "guard", realize.predicate)
    return s_tir.SBlockRealize(realize.iter_values, guard, realize.block)


def _revealed(call: Any) -> Any:
    return call.args[1] if call.op.name.endswith("call_pure_extern") else call


def _steps(statement: Any, is_counted: Callable[[Any], bool]) -> int:
    """The number of statements that result from unrolling the loops for which `is_counted` holds."""
    if isinstance(statement, tirx.For):
        repeats = int(getattr(statement.extent, "value", 2**30)) if is_counted(statement) else 1
        return repeats * _steps(statement.body, is_counted)
    if isinstance(statement, tirx.SeqStmt):
        return sum(_steps(part, is_counted) for part in statement.seq)
    return _steps(statement.then_case, is_counted) if isinstance(statement, tirx.IfThenElse) else 1


def _is_unrolled(loop: Any) -> bool:
    return bool(loop.kind == _UNROLLED and isinstance(loop.extent, tirx.IntImm))


def _mentions(e: Any, variable: Expr) -> bool:
    return any(map(variable.same_as, find_all(e, tirx.Var)))


def _holds_between_ends(condition: Expr, variable: Expr) -> bool:
    """Whether a condition is convex in `variable`: if it holds at two values, it holds between them."""

    def is_linear(e: Expr) -> bool:
        if isinstance(e, tirx.Add | tirx.Sub):
            return is_linear(e.a) and is_linear(e.b)
        if isinstance(e, tirx.Mul) and isinstance(e.b, tirx.IntImm):
            return is_linear(e.a)
        return e.same_as(variable) or not _mentions(e, variable)

    if isinstance(condition, tirx.And):
        return _holds_between_ends(condition.a, variable) and _holds_between_ends(condition.b, variable)
    if isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
        return is_linear(condition.a) and is_linear(condition.b)
    return not _mentions(condition, variable)


@dataclass
class Rewriter:
    """Writes the body of a function from `without_blocks` into a kernel.

    Attributes:
        arrays: What stands for each of the function's buffers, by its address. Temporaries are added.
        evaluates: Whether values are still as a definition has them, and so need the kernel's evaluator.
    """

    kernel: Kernel
    arrays: dict[int, Array]
    evaluates: bool
    _variables: dict[int, Expr] = field(default_factory=dict)
    _unroll_limit: int = 0
    _in_whole_tile: bool = False
    """Whether every guard from here on is known to hold."""
    _analyzer: Any = field(default_factory=lambda: tvm.sym.Analyzer())

    def write(self, body: Any) -> None:
        for statement in self._each(body):
            if isinstance(statement, tirx.AllocBuffer):
                self._allocate(statement.buffer, self.kernel.shared)
            else:
                self._phase(statement)

    def _phase(self, statement: Any) -> None:
        """Write one top-level statement as a parallel loop, over all of its outer parallel loops fused."""
        shared: list[Any] = []
        while isinstance(statement, tirx.For) and statement.kind == PARALLEL:
            if any(_mentions(statement.extent, outer.loop_var) for outer in shared):
                break
            shared.append(statement)
            statement = statement.body
        if not shared and (inner := [f for f in find_all(statement, tirx.For) if f.kind == PARALLEL]):
            raise UnsupportedError(
                f"the parallel loop {inner[-1].loop_var.name!r} of its schedule lies in a loop that cannot "
                "be parallel. Reorder them"
            )
        buffers = [allocation.buffer for allocation in find_all(statement, tirx.AllocBuffer)]
        fixed = [b for b in buffers if all(isinstance(extent, tirx.IntImm) for extent in b.shape)]
        for buffer in (b for b in buffers if not any(map(b.same_as, fixed))):
            if shared:
                raise UnsupportedError(
                    f"the schedule gives each task a buffer {buffer.name!r} whose size is open. Compute it "
                    "at a loop over tiles of a constant size, or compile without RESIZE_FIX"
                )
            self._allocate(buffer, self.kernel.shared)
        work = self.kernel.definition.flops if shared else PARALLEL_WORK - 1
        with self.kernel.parallel_loop([size_of(loop.extent) for loop in shared] or [1], work) as task:
            for buffer in fixed:
                is_small = math.prod(map(int, buffer.shape)) <= STACK_ELEMENTS
                self._allocate(buffer, loops.allocate if is_small else self.kernel.scratch)
            for loop, at in zip(shared, task, strict=False):
                self._enter(loop, at)
            self._write(statement)

    def _allocate(self, buffer: Any, allocate: Callable[..., loops.Buffer]) -> None:
        shape, dtype = tuple(map(size_of, buffer.shape)), str(buffer.dtype)
        memory = allocate(dims.volume(shape), str(buffer.name), element_type(dtype))
        self.arrays[buffer.id_] = Operand(memory, Storage.dense(shape, dtype, dtype))

    def _each(self, statement: Any) -> Iterator[Any]:
        """The statements of a sequence, with the unroll limit in force for each."""
        if isinstance(statement, tirx.SeqStmt):
            for part in statement.seq:
                yield from self._each(part)
        elif isinstance(statement, tirx.AttrStmt):
            outer = self._unroll_limit
            if statement.attr_key == UNROLL_LIMIT:
                self._unroll_limit = min(int(statement.value), MOST_UNROLLED)
            yield from self._each(statement.body)
            self._unroll_limit = outer
        elif not isinstance(statement, tirx.DeclBuffer | tirx.Evaluate):
            yield statement

    def _write(self, body: Any) -> None:
        for statement in self._each(body):
            if isinstance(statement, tirx.For):
                loops.branch(
                    self._is_whole_tile(statement),
                    partial(self._unguarded, statement),
                    partial(self._loop, statement),
                )
            elif isinstance(statement, tirx.IfThenElse) and statement.else_case is None:
                loops.branch(self._guard(statement.condition), partial(self._write, statement.then_case))
            elif isinstance(statement, tirx.BufferStore):
                index = tuple(self._index(i).astype("int64") for i in statement.indices)
                self.arrays[statement.buffer.id_].store(index, self._value(statement.value))
            elif not isinstance(statement, tirx.AllocBuffer):
                raise UnsupportedError(f"its schedule makes a {type(statement).__name__} statement")

    def _enter(self, loop: Any, at: Expr) -> None:
        """Let `at` stand for a loop's variable, counted from the loop's start."""
        variable = loop.loop_var
        self._analyzer.bind(variable, tvm.ir.Range.from_min_extent(loop.min, loop.extent), True)
        start = substituted(loop.min, self._variables)
        self._variables[variable.id_] = (start + at).astype(tensors.dtype_of(variable))

    def _index(self, e: Expr) -> Expr:
        """An expression of loop variables, without the clamps and guards that the sizes make needless."""
        return substituted(self._analyzer.simplify(e), self._variables)

    def _guard(self, condition: Expr) -> Expr:
        return tirx.const(True, "bool") if self._in_whole_tile else self._index(condition)

    def _value(self, e: Expr) -> Expr:
        """A stored value, with its loads redirected to `arrays` and its loop variables substituted."""
        readers: dict[Any, Callable[[Index], Expr]] = {}
        stand_ins: dict[int, Any] = {}

        def load(old: Any) -> Expr:
            buffer = old.source
            index = [i if self._reads_data(i) else self._analyzer.simplify(i) for i in old.indices]
            if not self.evaluates:
                return self.arrays[buffer.id_].load(tuple(i.astype("int64") for i in index))
            if buffer.id_ not in stand_ins:
                stand_ins[buffer.id_] = tvm.te.placeholder(buffer.shape, str(buffer.dtype))
                readers[stand_ins[buffer.id_].op] = self.arrays[buffer.id_].load
            return tirx.convert(stand_ins[buffer.id_](*index))

        value = substituted(tvm_ffi.structural_map(e, (tvm.ir.TensorLoad, load)), self._variables)
        if not self.evaluates:
            return value
        return Evaluator(readers, self.kernel.calls, self.kernel.forms).expression(value, {})

    @staticmethod
    def _reads_data(e: Expr) -> bool:
        return bool(find_all(e, (tvm.ir.Call, tvm.ir.TensorLoad)))

    def _is_whole_tile(self, loop: Any) -> Expr:
        """The condition that all guards hold in the register tile inside `loop`, which then needs none.

        It is the constant False if the body is no such tile.
        """
        tile = find_all(loop.body, tirx.For)
        guards = [branch.condition for branch in find_all(loop.body, tirx.IfThenElse)]
        if (
            loop.kind != SERIAL
            or not guards
            or not 0 < len(tile) <= DEEPEST_TILE
            or any(inner.kind == SERIAL or not isinstance(inner.extent, tirx.IntImm) for inner in tile)
            or any(_mentions(guard, loop.loop_var) for guard in guards)
            or not all(_holds_between_ends(guard, inner.loop_var) for guard in guards for inner in tile)
        ):
            return False
        corners = itertools.product(*((inner.min, inner.min + inner.extent - 1) for inner in tile))
        at = [{f.loop_var.id_: end for f, end in zip(tile, corner, strict=True)} for corner in corners]
        return self._index(tirx.all(*(substituted(guard, corner) for guard in guards for corner in at)))

    def _unguarded(self, loop: Any) -> None:
        self._in_whole_tile = True
        self._loop(loop)
        self._in_whole_tile = False

    def _loop(self, loop: Any) -> None:
        extent = self._index(loop.extent).astype("int64")
        count = int(extent) if isinstance(extent, tirx.IntImm) else extent
        inner = find_all(loop.body, (tirx.For, tirx.AllocBuffer))
        # Lanes would share a temporary, and vectors do not nest.
        if loop.kind == _VECTORIZED and all(isinstance(s, tirx.For) and s.kind != _VECTORIZED for s in inner):
            lanes = self.kernel.machine.lanes
            width = count if isinstance(count, int) and 0 < count <= WIDEST * lanes else lanes
            loops.Span(tensors.size(0), count).in_vectors(width, partial(self._vector, loop))
            return
        if _is_unrolled(loop) and (steps := _steps(loop, _is_unrolled)) > MOST_UNROLLED:
            name = loop.loop_var.name
            raise UnsupportedError(f"unrolling {name!r} makes {steps} statements, of {MOST_UNROLLED} at most")
        is_short = _steps(loop, lambda each: each.kind != _VECTORIZED) <= self._unroll_limit
        with (loops.unrolled if _is_unrolled(loop) or is_short else loops.serial)(
            count, loop.loop_var.name
        ) as at:
            self._enter(loop, at)
            self._write(loop.body)

    def _vector(self, loop: Any, start: Expr, count: int) -> None:
        """Write `count` lanes of a vectorized loop.

        TVM would scalarize a guarded vector. Here the guard is tested at both ends, and a vector that crosses
        it is cut into shorter ones.
        """

        def run(frame: Any, body: Any) -> None:
            with frame as lane:
                self._enter(loop, start + lane)
                self._write(body)

        guard = loop.body
        if count == 1 or not (
            isinstance(guard, tirx.IfThenElse)
            and _mentions(guard.condition, loop.loop_var)
            and _holds_between_ends(guard.condition, loop.loop_var)
        ):
            run(loops.lanes(count), guard)
            return
        ends = []
        for lane in (0, count - 1):
            self._enter(loop, start + lane)
            ends.append(self._guard(guard.condition))
        lanes, short = self.kernel.machine.lanes, loops.SHORT_VECTOR
        narrower = lanes if count > lanes else short if count > short else 1
        loops.branch(
            tirx.all(*ends),
            lambda: run(loops.lanes(count), guard.then_case),
            lambda: loops.in_vectors(count, narrower, lambda at, part: self._vector(loop, start + at, part)),
        )
