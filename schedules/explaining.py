"""A kernel for people to read: why it has its rule, its loops in short, and what in them is slow."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Dim, Symbol
from tilery.dsl.symbolic.formulas import FUNCTIONS
from tilery.schedules.common import loops
from tilery.schedules.common.expressions import DIVISIONS
from tilery.schedules.common.foreign import PARALLEL, find_all, substituted
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.cpu.kernel import PARALLEL_WORK, is_scalar_call
from tilery.schedules.machine import Machine
from tilery.schedules.program import Step
from tilery.schedules.rules import choose_schedule

MOST_LINES, MOST_NAMES = 40, 4
NOTABLE = 0.1
"""The least share of a kernel's stores or accesses for which something slow is reported."""
BUSY = 0.8
"""The share of the threads' time that a loop's tasks should fill."""
UNKNOWN_TRIP_COUNT = 8
"""What is assumed of a loop whose length depends on data, or on another loop."""
_KINDS = {
    PARALLEL: "parallel",
    tirx.ForKind.VECTORIZED: "vector",
    tirx.ForKind.UNROLLED: "unrolled",
    tirx.ForKind.THREAD_BINDING: "threads",
}


def rule_of(step: Step) -> str:
    """The name of the rule that scheduled a step. It is empty for a kernel that a pass added."""
    return str(dict(step.code.schedule.choice).get("algorithm", ""))


def declined(step: Step, machine: Machine) -> dict[str, str]:
    """Why each other rule did not get the step."""
    if not step.definition.stages:
        return {}
    default, reasons = choose_schedule(step.definition, machine)
    taken, first = rule_of(step), dict(default.choice)["algorithm"]
    otherwise = f"it could, but {taken} " + ("comes first" if taken == first else "was chosen instead")
    return {name: reasons.get(name, otherwise) for name in machine.rules if name != taken}


class _TripCounts:
    """The trip count of each loop at some sizes. A block that is cut short at an edge counts as whole."""

    def __init__(self, code: KernelCode, sizes: Mapping[Symbol, int]) -> None:
        variables = (p for p in code.function.params if not tirx.is_buffer_var(p))
        values = (tirx.const(dims.evaluate(Dim.of(symbol), sizes), "int64") for symbol in code.symbols)
        self._values = {variable.id_: value for variable, value in zip(variables, values, strict=True)}
        self._analyzer = tvm.sym.Analyzer()
        binds = find_all(code.function.body, tirx.Bind)
        self._bound = {
            bind.var.id_: bind.value for bind in binds if str(getattr(bind.var.ty, "dtype", "")) == "int64"
        }
        self._loops = {loop.loop_var.id_ for loop in find_all(code.function.body, tirx.For)}

    def _first(self, e: Any) -> Any:
        """An expression's value in the first iteration of every loop."""
        for variable in find_all(e, tirx.Var):
            if variable.id_ in self._loops:
                self._values[variable.id_] = tirx.const(0, str(variable.ty.dtype))
            elif variable.id_ in self._bound:
                self._values[variable.id_] = self._first(self._bound.pop(variable.id_))
        return self._analyzer.simplify(substituted(e, self._values))

    def __call__(self, loop: Any) -> int | None:
        extent = self._first(loop.extent)
        return max(int(extent), 0) if isinstance(extent, tirx.IntImm) else None


def _inside(statement: Any) -> list[Any]:
    if isinstance(statement, s_tir.SBlockRealize):
        return [statement.block.body]
    if isinstance(statement, tirx.IfThenElse):
        return [arm for arm in (statement.then_case, statement.else_case) if arm is not None]
    return [statement.body] if isinstance(statement, tirx.For | tirx.While | tirx.AttrStmt) else []


def _names(buffers: Iterator[Any]) -> str:
    names = list(dict.fromkeys(str(buffer.name).removesuffix("_flat") for buffer in buffers))
    return ", ".join(names[:MOST_NAMES] + ["…"] * (len(names) > MOST_NAMES))


def _summary(statements: list[Any]) -> list[str]:
    """One line for statements with no loop: what they write, from what."""
    stores = [store for statement in statements for store in find_all(statement, tirx.BufferStore)]
    if not stores:
        return []
    read = _names(load.source for s in statements for load in find_all(s, tvm.ir.TensorLoad))
    lanes = max(map(_lanes, (store.value for store in stores)))
    notes = [f"{len(stores)} stores"] * (len(stores) > 1) + [f"{lanes} lanes"] * (lanes > 1)
    line = f"{_names(store.buffer for store in stores)} ← {read or 'constants'}"
    return [line + (f"  ({', '.join(notes)})" if notes else "")]


def _lanes(value: Any) -> int:
    return int(value.ty.dtype.lanes)


def _lines(body: Any, lengths: _TripCounts) -> list[str]:
    parts: list[list[str]] = []
    for has_loops, group in itertools.groupby(
        loops.statements_of(body), lambda statement: bool(find_all(statement, (tirx.For, tirx.While)))
    ):
        alike = list(group)
        parts += [_nest(statement, lengths) for statement in alike] if has_loops else [_summary(alike)]
    lines = []
    for part, repeats in itertools.groupby(filter(None, parts)):
        count = len(list(repeats))
        lines += [part[0] + (f"  (written {count} times)" if count > 1 else ""), *part[1:]]
    return lines


def _nest(statement: Any, lengths: _TripCounts) -> list[str]:
    arms = [_lines(arm, lengths) for arm in _inside(statement)]
    if isinstance(statement, tirx.For):
        turns = lengths(statement)
        if turns == 0 or not arms[0]:
            return []
        if turns == 1 and statement.kind != PARALLEL:
            return arms[0]
        heads = [f"{_KINDS.get(statement.kind, 'for')} {statement.loop_var.name} in {turns or '?'}:"]
    elif isinstance(statement, tirx.IfThenElse | tirx.While):
        heads = ["if …:", "else:"] if isinstance(statement, tirx.IfThenElse) else ["while …:"]
    else:
        return [line for arm in arms for line in arm]
    lines = []
    for head, arm in zip(heads, arms, strict=False):
        lines += [f"{head} {arm[0]}"] if len(arm) == 1 else [head, *(f"  {line}" for line in arm)] * bool(arm)
    return lines


def loop_nest(code: KernelCode, sizes: Mapping[Symbol, int]) -> str:
    """A kernel's loops as indented text, with their trip counts at these sizes."""
    lines = _lines(code.function.body, _TripCounts(code, sizes))
    cut = [f"… and {len(lines) - MOST_LINES} more lines"] * (len(lines) > MOST_LINES)
    return "\n".join(lines[:MOST_LINES] + cut)


@dataclass
class _Counts:
    """How often a run does each kind of thing, roughly. A vector counts once."""

    lengths: _TripCounts
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    gathered: collections.Counter[str] = field(default_factory=collections.Counter)
    calls: collections.Counter[str] = field(default_factory=collections.Counter)
    by_lanes: collections.Counter[int] = field(default_factory=collections.Counter)

    def add(self, body: Any, times: int) -> None:
        for statement in loops.statements_of(body):
            if isinstance(statement, tirx.IfThenElse):  # the first side is the common one, by convention
                self.add(statement.then_case, times)
            elif inner := _inside(statement):
                turns = self.lengths(statement) if isinstance(statement, tirx.For) else 1
                self.add(inner[0], times * (UNKNOWN_TRIP_COUNT if turns is None else turns))
            elif isinstance(statement, tirx.BufferStore | tirx.Bind):
                self._statement(statement, times)

    def _statement(self, statement: Any, times: int) -> None:
        if isinstance(statement, tirx.BufferStore):
            self.by_lanes[_lanes(statement.value)] += times
            self.counts["float64"] += times * str(statement.buffer.dtype).startswith("float64")
        for access in find_all(statement, (tvm.ir.TensorLoad, tirx.BufferStore)):
            index = access.indices[0]
            self.counts["accesses"] += times
            is_run = isinstance(index, tirx.Ramp) and getattr(index.stride, "value", 0) in (1, -1)
            if _lanes(index) > 1 and not is_run and not isinstance(index, tirx.Broadcast):
                buffer = access.buffer if isinstance(access, tirx.BufferStore) else access.source
                self.gathered[_names(iter([buffer]))] += times * _lanes(index)
        for call in find_all(statement, tvm.ir.Call):
            if is_scalar_call(call.op.name) and (name := call.op.name.rpartition(".")[2]) in FUNCTIONS:
                self.calls[name] += times
        for division in find_all(statement, DIVISIONS):
            is_constant = isinstance(getattr(division.b, "value", division.b), int | tirx.IntImm)
            if "int" in str(division.ty.dtype) and not is_constant:
                self.counts["divisions"] += times * _lanes(division)


def findings(step: Step, machine: Machine, sizes: Mapping[Symbol, int]) -> list[str]:
    """What is likely to slow a CPU's kernel down, the worst first. It is read off the loops."""
    if machine.processor != "CPU":
        return []
    function, lengths = step.code.function, _TripCounts(step.code, sizes)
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
    step: Step, machine: Machine, sizes: Mapping[Symbol, int], lengths: _TripCounts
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
