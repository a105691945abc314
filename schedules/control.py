"""Which calls a run skips or repeats, and an order in which each loop's calls stand together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import TypeAlias

from tilery.dsl.errors import GraphError
from tilery.dsl.filters.control import Carried, Choose, Enter, Repeat, Rows
from tilery.dsl.filters.counting import Check, Measure
from tilery.dsl.filters.detection import Suppression
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims
from tilery.schedules.calls import Call, Listing
from tilery.schedules.program import Control, Slot

NEED_A_CPU = (Choose, Measure, Suppression)
"""The ops that let data decide a size, or which steps run."""

Guard: TypeAlias = tuple[Slot, bool]
"""A flag, and the value that it must have."""
Needs: TypeAlias = dict[int, list[int]]
"""By their positions, the calls that each must follow."""


def with_control(listing: Listing) -> Listing:
    """The listing in that order, with each call's guards and jump."""
    if not any(isinstance(_op(call), Choose | Enter | Measure) for call in listing.main):
        return listing
    calls = listing.main
    writers = {slot: number for number, call in enumerate(calls) for slot in call.outputs}
    reads = [_reads(call, listing.counts) for call in calls]
    needs = {n: [writers[slot] for slot, _ in own if slot in writers] for n, own in enumerate(reads)}
    guards = _guards(listing, reads, needs)
    for number, own in guards.items():
        needs[number] += [writers[flag] for flag, _ in own if flag in writers]
    jumps: dict[int, Slot] = {}
    ends: dict[int, int] = {}
    for last, call in enumerate(calls):
        if isinstance(_op(call), Repeat):
            gate, first = (writers[_source(call, position)] for position in range(2))
            if ends.setdefault(first, last) != last:
                raise GraphError(f"the loop {calls[first].output.name!r} has two ends")
            jumps[gate], jumps[last] = call.output, calls[gate].output
            _enclose(calls, needs, first, gate, last)

    def controlled(number: int) -> Call:
        op, own = _op(calls[number]), sorted(guards[number], key=lambda guard: guard[0].name)
        only_if, unless = (tuple(flag for flag, value in own if value is wanted) for wanted in (True, False))
        refusal = op.refusal if isinstance(op, Check) else ""
        return replace(calls[number], control=Control(only_if, unless, jumps.get(number), refusal))

    return replace(listing, main=tuple(map(controlled, _ordered(needs, ends))))


def _op(call: Call) -> Op:
    return call.definition.stages[-1].op


def _source(call: Call, position: int) -> Slot:
    """An operand of the call's op, which must have a kernel to itself."""
    return call.inputs[call.definition.stages[-1].sources[position]]


def _reads(call: Call, counts: Mapping[dims.Counted, Slot]) -> list[tuple[Slot, Guard | None]]:
    """The tensors and counts that it reads, each with the branch that it is read in, if only in one."""

    def counts_of(*slots: Slot) -> list[Slot]:
        return [counts[s] for s in dims.counted_in(size for slot in slots for size in slot.storage.whole)]

    if isinstance(_op(call), Choose):
        flag, *branches = (_source(call, position) for position in range(3))
        found: list[tuple[Slot, Guard | None]] = [(slot, None) for slot in (flag, *counts_of(call.output))]
        for branch, value in zip(branches, (True, False), strict=True):
            found += [(slot, (flag, value)) for slot in (branch, *counts_of(branch))]
        return found
    taken = [counts[s] for s in (call.code.symbols if call.code else ()) if isinstance(s, dims.Counted)]
    return [(slot, None) for slot in (*call.inputs, *taken, *counts_of(*call.inputs, *call.outputs))]


def _guards(
    listing: Listing, reads: list[list[tuple[Slot, Guard | None]]], needs: Needs
) -> dict[int, set[Guard]]:
    """A call runs only under the guards that all uses of its results have in common."""
    uses: dict[Slot, list[set[Guard]]] = defaultdict(list)
    for slot in (*listing.outputs.values(), *listing.updates.values()):
        uses[slot].append(set())
    guards: dict[int, set[Guard]] = {}
    for number in reversed(list(TopologicalSorter(needs).static_order())):
        own = [use for slot in listing.main[number].outputs for use in uses[slot]]
        guards[number] = set.intersection(*own) if own else set()
        for slot, guard in reads[number]:
            uses[slot].append(guards[number] | ({guard} if guard else set()))
    return guards


def _reached(edges: Mapping[int, Iterable[int]], start: int) -> set[int]:
    found, pending = {start}, [start]
    while pending:
        new = set(edges[pending.pop()]) - found
        found |= new
        pending += new
    return found


def _enclose(calls: tuple[Call, ...], needs: Needs, first: int, gate: int, last: int) -> None:
    """What no turn changes goes ahead of the loop, and its first values ahead of its gate."""
    followers: Needs = defaultdict(list)
    for number, earlier in needs.items():
        for needed in earlier:
            followers[needed].append(number)
    members = _reached(followers, first) & _reached(needs, last)
    needs[first] += sorted({needed for member in members for needed in needs[member]} - members)
    for member in sorted(members - {first, gate}):
        call = calls[member]
        if isinstance(_op(call), Carried | Rows) and _source(call, 0) is calls[first].output:
            needs[gate].append(member)
        else:
            needs[member].insert(0, gate)


def _ordered(needs: Needs, ends: Mapping[int, int]) -> list[int]:
    """As near to the present order as can be. A loop that has begun is finished first."""
    ordered: dict[int, None] = {}
    stack = [(number, False) for number in reversed(needs)]
    while stack:
        number, is_ready = stack.pop()
        if number in ordered:
            continue
        if is_ready:
            ordered[number] = None
            stack += [(ends[number], False)] if number in ends else []
        else:
            stack += [(number, True), *((needed, False) for needed in sorted(needs[number], reverse=True))]
    return list(ordered)
