"""A statement that a user's pass wrote, as one dispatch of a GPU kernel."""

from typing import Any

from tvm import tirx

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic import tensors
from tilery.schedules.common import foreign
from tilery.schedules.gpu.kernel import THREADS

_BOUND = tirx.ForKind.THREAD_BINDING


def as_phase(statement: Any) -> tuple[list[Any], Any]:
    """The allocations that the statement needs outside its grid, and the grid as two nested loops."""
    if launches := list(filter(foreign.is_launch, foreign.find_all(statement, tirx.AttrStmt))):
        return [], _as_bound(statement, launches)
    scratch, loop = foreign.without_scratch(foreign.with_plain_loops(statement, may_share=True))
    if isinstance(loop, tirx.For) and loop.kind == foreign.PARALLEL and not scratch:
        return [], _on_threads(loop, THREADS)
    return scratch, _on_threads(foreign.once(loop), 1)


def _on_threads(loop: Any, threads: int) -> Any:
    """A grid with a thread for each iteration."""
    group, thread = tirx.Var("group", "int64"), tirx.Var("thread", "int64")
    guarded = tirx.IfThenElse(loop.loop_var < loop.extent, loop.body, None)
    body = tirx.SeqStmt([tirx.Bind(loop.loop_var, group * threads + thread), guarded])
    inner = foreign.loop_over(thread, threads, _BOUND, body, "threadIdx.x")
    return foreign.loop_over(group, (loop.extent + (threads - 1)) // threads, _BOUND, inner, "blockIdx.x")


def _as_bound(statement: Any, launches: list[Any]) -> Any:
    """The grid of a statement that is bound to threads already. `launches` has the inner one first."""
    is_nested = foreign.is_launch(statement) and foreign.is_launch(statement.body)
    if not is_nested or [launch.node.thread_tag for launch in launches] != ["threadIdx.x", "blockIdx.x"]:
        raise UnsupportedError("on a GPU, each loop nest must be blockIdx.x directly around threadIdx.x")
    scratch, body = foreign.without_scratch(foreign.with_plain_loops(statement.body.body, may_share=False))
    if scratch or not isinstance(statement.body.value, tirx.IntImm):
        raise UnsupportedError("a GPU's threadgroup must have a fixed size, and allocate no global memory")
    for launch in launches:
        old = launch.node.var
        new = tirx.Var(old.name, "int64")
        body = foreign.substituted(body, {old.id_: new.astype(tensors.dtype_of(old))})
        body = foreign.loop_over(new, launch.value, _BOUND, body, launch.node.thread_tag)
    return body
