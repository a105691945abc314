"""A second opinion on lifetimes, worked out afresh from the steps' reads and writes.

Each buffer must live for as long as the steps use it. `memory/offsets.py` has already checked that buffers
which live at the same time share no byte, so together they show that no value is lost.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tilery.runtime.memory.offsets import InvalidPlan
from tilery.runtime.planning.executable import ArgumentKind, Executable, Place
from tilery.schedules.program import Program, Slot


@dataclass(eq=False, slots=True)
class _Life:
    """The steps that use one value's bytes: those of a tensor and of its aliases.

    What exists before a run starts at step -1, and what outlasts a run ends after its last step.
    """

    name: str
    buffer: int
    first: int
    last: int


def verify_lifetimes(executable: Executable) -> None:
    """Raise InvalidPlan unless the steps' reads and writes stay within their buffers' bytes and lifetimes."""
    program, buffers = executable.program, executable.plan.buffers
    lives = _lives(executable)
    for number, arguments in enumerate(executable.arguments):
        for place in arguments:
            if not isinstance(place, Place):
                continue
            if place.buffer is None:
                if place.nbytes:
                    raise InvalidPlan(f"step {number} has an argument in no buffer")
            elif executable.is_planned(place.buffer):
                buffer = buffers[place.buffer]
                if not buffer.first_step <= number <= buffer.last_step:
                    raise InvalidPlan(f"{buffer.name!r} is used at step {number}, outside its lifetime")
                if not 0 <= place.offset <= buffer.size - place.nbytes:
                    raise InvalidPlan(f"step {number} reaches outside {buffer.name!r}")

    tenants: defaultdict[int, list[_Life]] = defaultdict(list)
    end = max(len(program.steps) - 1, 0)
    for life in dict.fromkeys(lives.values()):
        tenants[life.buffer].append(life)
        if executable.is_planned(life.buffer):
            buffer = buffers[life.buffer]
            if buffer.first_step > max(life.first, 0) or buffer.last_step < min(life.last, end):
                raise InvalidPlan(f"{life.name!r} is needed between runs, outside its buffer's lifetime")
    for sharing in tenants.values():
        for old, new in pairwise(sorted(sharing, key=lambda life: life.first)):
            if old.last >= new.first and not _is_in_place(program, lives, old, new):
                raise InvalidPlan(f"{new.name!r} overwrites {old.name!r}, which is still needed")


def _lives(executable: Executable) -> dict[Slot, _Life]:
    """Each tensor's life, from a walk over the argument table. Aliases have the same one."""
    program, buffer_of = executable.program, executable.buffer_of
    roots, lives = _alias_roots(program), dict[Slot, _Life]()
    after = len(program.steps)

    def life_of(slot: Slot, first: int) -> _Life:
        root = roots.get(slot, slot)
        life = lives.get(root) or _Life(slot.name, buffer_of[slot], first, first)
        if life.buffer != buffer_of[slot]:
            raise InvalidPlan(f"{slot.name!r} is an alias of {life.name!r}, and is in another buffer")
        lives[root] = lives[slot] = life
        return life

    for slot in (*program.inputs.values(), *program.weights):
        life_of(slot, -1).last = after
    weights = set(program.weights)
    updated = {new: old for old, new in program.aliases if old in weights}
    stale: set[Slot] = set()
    for number, (step, arguments) in enumerate(executable.calls()):
        for kind, slots in ((ArgumentKind.READ, step.inputs), (ArgumentKind.WRITE, step.outputs)):
            places = [place for place in arguments if isinstance(place, Place) and place.kind is kind]
            if [place.buffer for place in places] != [buffer_of[slot] for slot in slots]:
                raise InvalidPlan(f"the arguments of step {number} are not the buffers of its tensors")
            for slot, place in zip(slots, places, strict=True):
                is_absent = slot in stale or roots.get(slot, slot) not in lives
                if kind is ArgumentKind.READ and place.nbytes and is_absent:
                    raise InvalidPlan(f"step {number} reads {slot.name!r}, which no buffer holds then")
                life = life_of(slot, number)
                life.last = max(life.last, number)
        stale.update(updated[slot] for slot in step.outputs if slot in updated)
        for slot in (*step.control.only_if, *step.control.unless):
            if slot not in lives:
                raise InvalidPlan(f"step {number} waits for {slot.name!r}, which no buffer holds then")
            lives[slot].last = max(lives[slot].last, number)
        if (back := program.jumps.get(number, after)) < number:
            for life in (life for life in lives.values() if life.first < back <= life.last):
                life.last = max(life.last, number)
    for slot in (*program.outputs.values(), *program.counts.values()):
        life_of(slot, after).last = after
    for first, last in program.loops:  # what outlasts a loop may hold something from each of its turns
        for life in lives.values():
            life.first = first if first < life.first < last < life.last else life.first
    return lives


def _alias_roots(program: Program) -> dict[Slot, Slot]:
    """For each tensor that has aliases, one that stands for them all."""
    neighbours: defaultdict[Slot, list[Slot]] = defaultdict(list)
    for a, b in program.aliases:
        neighbours[a].append(b)
        neighbours[b].append(a)
    roots: dict[Slot, Slot] = {}
    for root in neighbours:
        pending = [root]
        while pending:
            if (slot := pending.pop()) not in roots:
                roots[slot] = root
                pending += neighbours[slot]
    return roots


def _is_in_place(program: Program, lives: dict[Slot, _Life], old: _Life, new: _Life) -> bool:
    """Whether the last step that reads `old` is the first that writes `new`, and may do both at once."""
    if old.last != new.first or old.first == new.first or new.first == len(program.steps):
        return False
    step = program.steps[new.first]
    return (
        program.machine.allows_aliasing
        and lives[step.output] is new
        and all(lives[slot] is not old for slot in step.outputs)
        and all(slot in step.overwritable for slot in step.inputs if lives[slot] is old)
    )
