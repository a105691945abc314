"""The builder with which a CPU rule writes one kernel.

A kernel is a sequence of parallel loops over independent tasks, in ordinary TIR that stock TVM can build.
`entry.py` turns its allocations into planned scratch for Tilery's own core.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
import tvm.script.ir_builder.tirx as T
import tvm_ffi
from tvm import tirx

from tilery.dsl.filters.quantization import CODE_RANGES
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Size
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules import permutations
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import BaseKernel, line_bytes
from tilery.schedules.common.loops import Buffer
from tilery.schedules.common.packing import WORD_BYTES, OperandType
from tilery.schedules.cpu.functions import FORMS
from tilery.schedules.encodings import decode, encode

PARALLEL_WORK = 20_000
"""The fewest operations in a parallel loop. A shorter one is over before another thread could join in."""

JUMP = -(2**62)
"""The task count by which a kernel tells the C core to take its step's jump."""

_VECTOR_CALLS = {"ceil", "fabs", "floor", "reinterpret", "round", "sqrt", "trunc"}


@dataclass(frozen=True)
class OutputReduction:
    """A reduction over a kernel's first result, which takes in each element as it is stored.

    The tasks are cut into `bands`: fixed runs of consecutive tasks, each with partial results of its own.
    One thread runs a whole band in order, so the outcome does not depend on which thread that is.

    Attributes:
        start: Emits the code that clears a band's partial results.
        add: Given the band, an element's index and its value, emits the code that takes the element in.
            Within a vector loop, it must update a different address in each lane.
    """

    bands: int
    start: Callable[[Expr], None]
    add: Callable[[Expr, Index, Expr], None]


class Kernel(BaseKernel):
    """The builder for a CPU kernel.

    It adds parallel loops, per-thread scratch and reductions over the output.
    """

    forms = FORMS
    _loop_scratch = 0
    _reduction: OutputReduction | None = None
    _band: Expr = None

    @contextmanager
    def parallel_loop(self, counts: Sequence[Size], work: Size) -> Iterator[Index]:
        """A loop over a box of tasks, which yields a task's index.

        It is serial if its `work` in operations is small.
        """
        self._loop_scratch = 0
        loop = loops.sequential if dims.below(work, PARALLEL_WORK) else loops.parallel
        tasks, reduction = dims.volume(tuple(counts)), self._reduction
        if reduction is None:
            with loop(tasks, "task") as task, self._with_scalars_loaded():
                yield tensors.unravel(task, counts)
            return
        assert self._band is None, "a schedule whose output is reduced must have just one parallel loop"
        with loop(reduction.bands, "band") as band:
            self._band = band
            reduction.start(band)
            first, last = (
                tensors.divide(b * tensors.size(tasks), reduction.bands)[0] for b in (band, band + 1)
            )
            with loops.sequential(last - first, "step") as step:
                yield tensors.unravel(loops.bind(first + step, "task"), counts)

    def jump_if(self, condition: Expr) -> None:
        """If `condition` holds, end the step and take its jump. Call it outside any loop."""
        with loops.parallel(tensors.select(condition, tensors.size(JUMP), 0), "jump"):
            loops.dummy_store()

    @contextmanager
    def _with_scalars_loaded(self) -> Iterator[None]:
        """Hoist the loads of a quantized kernel's scalars, such as scales, to the start of a task.

        LLVM cannot tell that no store changes them, and would load and convert them for each vector.
        """
        is_quantized = any(
            s.dtype in CODE_RANGES for s in (*self.definition.inputs, *self.definition.outputs)
        )
        with self.knowing() as known:
            for tensor, operand in self.operands.items() if is_quantized else ():
                if operand.storage.shape == ():
                    known[tensor] = loops.bind(operand.load(()))
            yield

    @contextmanager
    def reducing_output(self, reduction: OutputReduction) -> Iterator[None]:
        """A scope in which the rule's parallel loop feeds `reduction` with each element that it stores."""
        self._reduction = reduction
        yield
        self._reduction = None

    def store_result(self, index: Index, value: Expr) -> None:
        super().store_result(index, value)
        if self._reduction:
            encoding = self.output.storage.encoding
            self._reduction.add(self._band, index, decode(encode(value, encoding), encoding))

    def prefetch_result(self, index: Index) -> None:
        """Prefetch where an element of the anchor's result ends up, and any residual added to it."""
        definition = self.definition
        for _, op, old, new in self.permutations(definition.heavy[-1], definition.results[0]):
            index = permutations.destination(op, index, old, new)
        later = definition.stages[definition.heavy[-1] - len(definition.inputs) + 1 :]
        sources = dict.fromkeys(self.tensors[n].te.op for stage in later for n in stage.sources)
        for operand in (self.output, *filter(None, map(self.operands.get, sources))):
            if operand.storage.shape == self.output.storage.shape:
                loops.prefetch(operand.buffer, operand.offset(index))

    def scratch(self, count: int, name: str, dtype: str = "float32") -> Buffer:
        """A buffer that is private to one task. Ask for it directly inside a parallel loop."""
        self._loop_scratch += dims.typical(line_bytes(count, dtype))
        self.worker_scratch = max(self.worker_scratch, self._loop_scratch)
        return loops.allocate(count, name, dtype, scope="global")

    def weights_as(self, type_: OperandType, position: int | None = None) -> Buffer:
        """A packed weight, by default the anchor's, as elements of the type that it was converted to."""
        words = self.weights if position is None else self.packed[position]
        if str(words.dtype) == type_.dtype:
            return words
        pointer = loops.pointer_to(type_.dtype)
        count = words.shape[0] * (WORD_BYTES // type_.bytes)
        return T.decl_buffer((count,), type_.dtype, data=tirx.reinterpret(pointer, words.data), layout=None)

    def finished(self, body: Any) -> Any:
        if self._band is not None:
            body = loops.sequence_of([self._with_scratch_hoisted(s) for s in loops.statements_of(body)])
        return _without_lanes_around(body, self.calls)

    def _with_scratch_hoisted(self, loop: Any) -> Any:
        """Move a task's scratch up into the loop over bands, since only a parallel loop's own is planned."""
        if not isinstance(loop, tirx.For) or not loop.loop_var.same_as(self._band):
            return loop
        *start, tasks = loops.statements_of(loop.body)
        scratch, rest = list[Any](), list[Any]()
        for statement in loops.statements_of(tasks.body):
            (scratch if loops.is_scratch(statement) else rest).append(statement)
        return _with_body(loop, [*scratch, *start, _with_body(tasks, rest)])


def _with_body(loop: Any, statements: list[Any]) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loops.sequence_of(statements))


def is_scalar_call(name: str) -> bool:
    """Whether TVM lowers this intrinsic to a libm call, which takes one value at a time."""
    return name.rpartition(".")[2] not in _VECTOR_CALLS


def _without_lanes_around(body: Any, calls: set[str]) -> Any:
    """`body` with each vector loop made serial if it holds one of `calls` that TVM cannot vectorize."""
    scalar = {name for name in calls if is_scalar_call(name)}

    def revise(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        used: set[str] = set()
        tvm_ffi.structural_walk(loop.body, (tvm.ir.Call, lambda call: used.add(call.op.name)))
        return (
            tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
            if used & scalar
            else loop
        )

    return tvm_ffi.structural_map(body, (tirx.For, revise)) if scalar else body
