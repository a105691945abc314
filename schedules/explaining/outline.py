"""A kernel's loop nest as a short indented text."""

import itertools
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import tirx

from tilery.dsl.symbolic.dims import Symbol
from tilery.schedules.common import loops
from tilery.schedules.common.foreign import PARALLEL, find_all
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.explaining.statements import TripCounts, bodies_of, lanes_of, names_of

MOST_LINES = 40
_KINDS = {
    PARALLEL: "parallel",
    tirx.ForKind.VECTORIZED: "vector",
    tirx.ForKind.UNROLLED: "unrolled",
    tirx.ForKind.THREAD_BINDING: "threads",
}


def _summary(statements: list[Any]) -> list[str]:
    """One line for statements with no loop: what they write, from what."""
    stores = [store for statement in statements for store in find_all(statement, tirx.BufferStore)]
    if not stores:
        return []
    read = names_of(load.source for s in statements for load in find_all(s, tvm.ir.TensorLoad))
    lanes = max(map(lanes_of, (store.value for store in stores)))
    notes = [f"{len(stores)} stores"] * (len(stores) > 1) + [f"{lanes} lanes"] * (lanes > 1)
    line = f"{names_of(store.buffer for store in stores)} ← {read or 'constants'}"
    return [line + (f"  ({', '.join(notes)})" if notes else "")]


def _lines(body: Any, lengths: TripCounts) -> list[str]:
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


def _nest(statement: Any, lengths: TripCounts) -> list[str]:
    arms = [_lines(arm, lengths) for arm in bodies_of(statement)]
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
    lines = _lines(code.function.body, TripCounts(code, sizes))
    cut = [f"… and {len(lines) - MOST_LINES} more lines"] * (len(lines) > MOST_LINES)
    return "\n".join(lines[:MOST_LINES] + cut)
