"""The builder with which a GPU rule writes one kernel. Each of its parallel loops is one dispatch."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm.script.ir_builder.tirx as T
from tvm import tirx
from tvm.script.ir_builder import IRBuilder

from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common import loops
from tilery.schedules.common.expressions import TeTensor, shape_of
from tilery.schedules.common.kernel import BaseKernel, Operand
from tilery.schedules.gpu.limits import FEWEST_THREADS, GpuLimits
from tilery.schedules.storage import Storage

THREADS = 256
"""The threads in a threadgroup, unless a schedule needs otherwise. Any kernel can have this many."""
QUAD = 4
"""The floats in one vector load. A *quad* is so many neighbouring elements, which one thread takes."""


@dataclass(frozen=True)
class _Computed(Operand):
    element: Callable[[Index], Expr]

    def load(self, index: Index) -> Expr:
        return self.element(index)


class Kernel(BaseKernel):
    machine: GpuLimits

    def read_as(self, tensor: TeTensor, element: Callable[[Index], Expr]) -> None:
        """From here on a float tensor's elements come from `element`. It counts as row-major."""
        self.operands[tensor] = _Computed(
            None, Storage.dense(shape_of(tensor), "float32", "float32"), element
        )

    @contextmanager
    def launch(self, groups: Size, threads: int = THREADS) -> Iterator[tuple[Expr, Expr]]:
        """A dispatch. It yields the position of the threadgroup, and that of the thread in it."""
        self.launches.append((groups, threads))
        with (
            T.thread_binding(tensors.size(0), tensors.size(groups), "blockIdx.x") as group,
            T.thread_binding(tensors.size(0), tensors.size(threads), "threadIdx.x") as thread,
        ):
            self._grids[group] = tensors.size(groups)
            yield IRBuilder.name("group", group), IRBuilder.name("thread", thread)

    @functools.cached_property
    def _grids(self) -> dict[Expr, Expr]:
        return {}

    def finished(self, body: Any) -> Any:
        """The body with each grid's extent as given. The builder's simplified one cannot be read back."""

        def restored(s: Any) -> Any:
            if not isinstance(s, tirx.For):
                return s
            return tirx.For(s.loop_var, s.min, self._grids[s.loop_var], s.kind, s.body, s.thread_binding)

        return loops.sequence_of(list(map(restored, loops.statements_of(body))))

    def each(self, count: Size, body: Callable[[Expr], None], threads: int = THREADS) -> None:
        """A dispatch that calls `body(position)` in a thread of its own for each position.

        Its threadgroups have fewer than `threads` if they would otherwise be too few for the cores.
        """
        if isinstance(count, int):
            threads = self.machine.threads_for(count, threads)
        with self.launch(dims.ceil_div(count, threads), threads) as (group, thread):
            position = loops.bind(group * threads + thread, "position")
            is_exact = isinstance(count, int) and count % threads == 0
            loops.branch(is_exact or position < tensors.size(count), lambda: body(position))

    def each_element(self, shape: Shape, body: Callable[[Index], None], threads: int = THREADS) -> None:
        """A dispatch that calls `body(index)`, which must not branch, for each element of a box.

        A thread takes four that lie side by side, unless that alone would leave cores idle.
        """
        count, busy = dims.volume(shape), self.machine.busy_groups * FEWEST_THREADS
        width = 1 if isinstance(count, int) and busy <= count < busy * QUAD else quad_width(shape)

        def visit(quad: Expr) -> None:
            index_of = quad_index(quad, shape, width)
            with loops.lanes(width) as lane:
                body(index_of(lane))

        self.each(count // width, visit, threads)


def barrier() -> None:
    """A threadgroup barrier, which every thread must reach.

    Writes to threadgroup memory are visible after it.
    """
    T.evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


def shuffled(value: Expr, mask: int) -> Expr:
    """The value in the lane whose number differs by the bits of `mask`. Every lane must ask at once."""
    bits = tirx.reinterpret("int32", value)  # Metal's specification promises the shuffle only for integers
    other = loops.bind(
        tirx.call_extern("int32", "simd_shuffle_xor", bits, tirx.const(mask, "uint16")), "other"
    )
    return tirx.reinterpret(tensors.dtype_of(value), other)


def quad_width(shape: Shape) -> int:
    """How many neighbours on the last axis one thread takes."""
    return QUAD if shape and isinstance(shape[-1], int) and shape[-1] % QUAD == 0 else 1


def quad_index(quad: Expr, shape: Shape, width: int) -> Callable[[Expr], Index]:
    """A function from a lane to its element's index, in a form that shows the lanes to be contiguous."""
    if width == 1:
        index = tensors.unravel(quad, shape)
        return lambda _: index
    *outer, last = tensors.unravel(quad, (*shape[:-1], shape[-1] // width))
    return lambda lane: (*outer, last * width + lane)
