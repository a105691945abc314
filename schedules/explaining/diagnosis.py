"""What in a CPU kernel's loops is likely to be slow."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import tirx

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.dsl.symbolic.formulas import FUNCTIONS
from tilery.schedules.common import loops
from tilery.schedules.common.expressions import DIVISIONS
from tilery.schedules.common.foreign import PARALLEL, find_all
from tilery.schedules.cpu.kernel import PARALLEL_WORK, is_scalar_call
from tilery.schedules.explaining.statements import TripCounts, bodies_of, lanes_of, names_of
from tilery.schedules.machine import Machine
from tilery.schedules.program import Step

NOTABLE = 0.1
"""The least share of a kernel's stores or accesses for which something slow is reported."""
BUSY = 0.8
"""The share of the threads' time that a loop's tasks should fill."""
UNKNOWN_TRIP_COUNT = 8
"""What is assumed of a loop whose length depends on data, or on another loop."""


@dataclass
class _Counts:
    """How often a run does each kind of thing, roughly. A vector counts once."""

    lengths: TripCounts
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    gathered: collections.Counter[str] = field(default_factory=collections.Counter)
    calls: collections.Counter[str] = field(default_factory=collections.Counter)
    by_lanes: collections.Counter[int] = field(default_factory=collections.Counter)

    def add(self, body: Any, times: int) -> None:
        for statement in loops.statements_of(body):
            if isinstance(statement, tirx.IfThenElse):  # the first side is the common one, by convention
                self.add(statement.then_case, times)
            elif inner := bodies_of(statement):
                turns = self.lengths(statement) if isinstance(statement, tirx.For) else 1
                self.add(inner[0], times * (UNKNOWN_TRIP_COUNT if turns is None else turns))
            elif isinstance(statement, tirx.BufferStore | tirx.Bind):
                self._statement(statement, times)

    def _statement(self, statement: Any, times: int) -> None:
        if isinstance(statement, tirx.BufferStore):
            self.by_lanes[lanes_of(statement.value)] += times
            self.counts["float64"] += times * str(statement.buffer.dtype).startswith("float64")
        for access in find_all(statement, (tvm.ir.TensorLoad, tirx.BufferStore)):
            index = access.indices[0]
            self.counts["accesses"] += times
            is_run = isinstance(index, tirx.Ramp) and getattr(index.stride, "value", 0) in (1, -1)
            if lanes_of(index) > 1 and not is_run and not isinstance(index, tirx.Broadcast):
                buffer = access.buffer if isinstance(access, tirx.BufferStore) else access.source
                self.gathered[names_of(iter([buffer]))] += times * lanes_of(index)
        for call in find_all(statement, tvm.ir.Call):
            if is_scalar_call(call.op.name) and (name := call.op.name.rpartition(".")[2]) in FUNCTIONS:
                self.calls[name] += times
        for division in find_all(statement, DIVISIONS):
            is_constant = isinstance(getattr(division.b, "value", division.b), int | tirx.IntImm)
            if "int" in str(division.ty.dtype) and not is_constant:
                self.counts["divisions"] += times * lanes_of(division)


def findings(step: Step, machine: Machine, sizes: Mapping[Symbol, int]) -> list[str]:
    """What is likely to slow a CPU's kernel down, the worst first. It is read off the loops."""
    if machine.processor != "CPU":
        return []
    function, lengths = step.code.function, TripCounts(step.code, sizes)
    body = function.body.block.body
    tally = _Counts(lengths)
    tally.add(_vectorized(tirx.PrimFunc(function.params, body)), 1)
    stores = sum(tally.by_lanes.values())
    if not stores:
        return []
    found = []
    if tally.calls.total() >= NOTABLE**2 * stores:
        found.append(f"it calls libm for {' and '.join(tally.calls)}, one value at a time")
    elif tally.by_lanes[1] > stores / 2:
        found.append("most of its work has no vectors, unless LLVM finds some")
    if tally.gathered.total() >= max(NOTABLE * tally.counts["accesses"], 1) * 2:
        names = " and ".join(name for name, _ in tally.gathered.most_common(2))
        found.append(f"it gathers: a vector's lanes do not lie side by side in {names}")
    if tally.counts["divisions"] >= NOTABLE * stores:
        found.append("its inner loops divide by a size that is not constant")
    found += _idle_threads(step, machine, sizes, lengths)
    lanes = tally.by_lanes.most_common(1)[0][0]
    if 1 < lanes <= machine.lanes // 2:
        found.append(f"its vectors fill {lanes} of {machine.lanes} lanes")
    if tally.counts["float64"] > stores / 2:
        found.append("it sums in float64, at half the rate, to keep a long sum accurate")
    return found


def _vectorized(function: Any) -> Any:
    return tirx.transform.VectorizeLoop()(tvm.IRModule({"kernel": function}))["kernel"].body


def _idle_threads(
    step: Step, machine: Machine, sizes: Mapping[Symbol, int], lengths: TripCounts
) -> list[str]:
    """A finding if the loop that does the most has too few tasks for the threads, or an uneven number."""

    def work(phase: Any) -> int:
        tally = _Counts(lengths)
        tally.add(phase, 1)
        return tally.counts["accesses"]

    phases = [s for s in loops.statements_of(step.code.function.body.block.body) if isinstance(s, tirx.For)]
    if not phases or dims.evaluate(step.flops, sizes) < PARALLEL_WORK:
        return []
    main = max(phases, key=work)
    tasks = (lengths(main) or machine.threads) if main.kind == PARALLEL else 1
    if tasks >= BUSY * machine.threads * dims.ceil_div(tasks, machine.threads):
        return []
    return [f"its main loop has {tasks} task(s) for {machine.threads} threads"]
