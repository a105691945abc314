"""A statement that a user's pass wrote, as one phase of a CPU kernel."""

from typing import Any

import tvm
from tvm import tirx

from tilery.dsl.errors import UnsupportedError
from tilery.schedules.common import foreign, loops


def as_phase(statement: Any) -> tuple[list[Any], Any]:
    """The allocations that the statement needs outside its loop over tasks, and that loop."""
    if any(map(foreign.is_launch, foreign.find_all(statement, tirx.AttrStmt))):
        raise UnsupportedError("it binds loops to a GPU's threads, and is to run on a CPU")
    for call in foreign.find_all(statement, tvm.ir.Call):
        if "extern" in call.op.name:
            raise UnsupportedError(f"it uses {call.op.name}, but a kernel cannot call code outside itself")
    scratch, loop = foreign.without_scratch(foreign.with_plain_loops(statement, may_share=True))
    is_fixed = all(isinstance(allocation.buffer.shape[0], tirx.IntImm) for allocation in scratch)
    if is_fixed and isinstance(loop, tirx.For) and loop.kind in (foreign.SERIAL, foreign.PARALLEL):
        body = loops.sequence_of([*scratch, loop.body])  # so each thread has its own
        return [], foreign.loop_over(loop.loop_var, loop.extent, loop.kind, body)
    return scratch, foreign.once(loop)
