"""Utilities for *foreign* TIR: code that a user's pass or schedule wrote, and no rule did.

A backend uses them to turn each top-level statement into a *phase*, one of the parallel loops of a kernel.
"""

from typing import Any

import tvm_ffi
from tvm import tirx

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic import tensors
from tilery.schedules.common.loops import is_scratch

MOST_STACK_ELEMENTS = 16384
"""A larger allocation outside the global scope could overflow a thread's stack."""
SERIAL, PARALLEL = tirx.ForKind.SERIAL, tirx.ForKind.PARALLEL


def find_all(root: Any, kind: Any) -> list[Any]:
    """All nodes under `root` of the type or types `kind`, in post-order."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def substituted(root: Any, values: dict[int, Any]) -> Any:
    """`root` with some variables replaced. `values` is keyed by each variable's `id_`."""
    return tvm_ffi.structural_map(root, (tirx.Var, lambda v: values.get(v.id_, v))) if values else root


def is_launch(statement: Any) -> bool:
    """Whether it is a loop that was bound to a GPU's threads, as TVM lowers one."""
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key == "thread_extent"


def loop_over(variable: Any, extent: Any, kind: Any, body: Any, thread_tag: str | None = None) -> Any:
    """A loop from 0 with an int64 extent. With a `thread_tag` it is bound to that axis of a GPU's grid."""
    axis = thread_tag and tirx.IterVar(None, tirx.Var("axis", "int64"), tirx.IterVar.ThreadIndex, thread_tag)
    return tirx.For(variable, tensors.size(0), tensors.size(extent).astype("int64"), kind, body, axis)


def once(statement: Any) -> Any:
    """`statement` as a phase of one task: a loop of one iteration, inside which nothing is parallel."""
    return loop_over(tirx.Var("task", "int64"), 1, SERIAL, with_plain_loops(statement, may_share=False))


def with_plain_loops(statement: Any, may_share: bool) -> Any:
    """`statement` with its loops normalized to count from 0 by 1.

    The outermost stays parallel if `may_share`, and all other parallel loops become serial.
    """
    shared = statement.loop_var.id_ if may_share and isinstance(statement, tirx.For) else None

    def plain(loop: Any) -> Any:
        old, kind = loop.loop_var, loop.kind
        can_keep_kind = old.id_ == shared if kind == PARALLEL else isinstance(loop.extent, tirx.IntImm)
        kind = kind if can_keep_kind else SERIAL
        if loop.step is None and tensors.identical(loop.min, tensors.size(0)):
            return loop if kind == loop.kind else loop_over(old, loop.extent, kind, loop.body)
        new, step = tirx.Var(old.name, "int64"), 1 if loop.step is None else loop.step
        body = substituted(loop.body, {old.id_: new.astype(tensors.dtype_of(old)) * step + loop.min})
        return loop_over(new, (loop.extent + (step - 1)) // step, kind, body)

    return tvm_ffi.structural_map(statement, (tirx.For, plain))


def without_scratch(statement: Any) -> tuple[list[Any], Any]:
    """The allocations of global memory in `statement`, which the planner will provide, and the rest of it."""
    scratch = []

    def taken(allocation: Any) -> Any:
        if is_scratch(allocation):
            scratch.append(allocation)
            return tirx.Evaluate(0)
        extent = allocation.buffer.shape[0]
        if not isinstance(extent, tirx.IntImm) or extent.value > MOST_STACK_ELEMENTS:
            raise UnsupportedError(
                f"its buffer {allocation.buffer.name!r} may not fit on the stack; give it the global scope"
            )
        return allocation

    return scratch, tvm_ffi.structural_map(statement, (tirx.AllocBuffer, taken))
