"""The context in which a CPU schedule writes one kernel.

Each phase is one loop over independent tasks. It is ordinary TIR that stock TVM can build.
`entry.py` turns its allocations into planned scratch for Tilery's own core.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
import tvm.script.ir_builder.tirx as T
import tvm_ffi
from tvm import tirx

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Size
from tilery.dsl.symbolic.tensors import Index
from tilery.schedules.common import loops
from tilery.schedules.common.kernel import BaseKernel, line_bytes
from tilery.schedules.common.loops import Buffer
from tilery.schedules.common.packing import WORD_BYTES, OperandType
from tilery.schedules.cpu.functions import FORMS

PARALLEL_WORK = 20_000
"""With fewer operations than this, a phase is over before another thread could join in."""

_VECTOR_CALLS = {"ceil", "fabs", "floor", "reinterpret", "round", "sqrt", "trunc"}


class Kernel(BaseKernel):
    forms = FORMS
    _loop_scratch = 0

    @contextmanager
    def parallel_loop(self, counts: Sequence[Size], work: Size) -> Iterator[Index]:
        """A loop over a box of tasks, which threads share if `work` is worth it."""
        self._loop_scratch = 0
        loop = loops.sequential if dims.below(work, PARALLEL_WORK) else loops.parallel
        with loop(dims.volume(tuple(counts)), "task") as task:
            yield tensors.unravel(task, counts)

    def scratch(self, count: int, name: str, dtype: str = "float32") -> Buffer:
        """Memory for one task. Ask for it directly inside a phase."""
        self._loop_scratch += dims.typical(line_bytes(count, dtype))
        self.worker_scratch = max(self.worker_scratch, self._loop_scratch)
        return loops.allocate(count, name, dtype, scope="global")

    def weights_as(self, type_: OperandType) -> Buffer:
        """The anchor's packed weight, as elements of the type that it was converted to."""
        words = self.weights
        if str(words.dtype) == type_.dtype:
            return words
        pointer = tvm.ir.PointerType(tvm.ir.PrimType(type_.dtype), "global")
        count = words.shape[0] * (WORD_BYTES // type_.bytes)
        return T.decl_buffer((count,), type_.dtype, data=tirx.reinterpret(pointer, words.data), layout=None)

    def finished(self, body: Any) -> Any:
        return _without_lanes_around(body, self.calls)


def _without_lanes_around(body: Any, calls: set[str]) -> Any:
    """`body` with plain loops for the vector loops in which TVM could not vectorize one of `calls`."""
    scalar = {name for name in calls if name.rpartition(".")[2] not in _VECTOR_CALLS}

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
