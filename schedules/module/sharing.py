"""Which tensors of `main` may be the same bytes: reshapes, in-place concatenations and updates.

The module is pure dataflow, so giving each tensor bytes of its own is always right. Sharing is an
optimization, and is allowed only where the calls, as they are now, show it to be safe.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tilery.schedules.program import Slot, Step


@dataclass(slots=True)
class Candidate:
    """A call that may need no kernel.

    Attributes:
        step: What runs it. A reshape has none, until it turns out to need a copy.
        is_as_written: Its kernel is the one that it was written with.
        has_written_inputs: Its inputs are those that it was written with.
        in_place_concat: It was written as a concatenation whose producers write straight into the result.
    """

    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    step: Step | None
    is_as_written: bool = False
    has_written_inputs: bool = False
    in_place_concat: bool = False


class _Families:
    """Sets of tensors that are the same bytes. A set holds at most one pinned tensor."""

    def __init__(self) -> None:
        self._members: dict[Slot, list[Slot]] = {}
        self.aliases: list[tuple[Slot, Slot]] = []

    def of(self, slot: Slot) -> list[Slot]:
        return self._members.get(slot) or [slot]

    def join(self, parts: Iterable[Slot], whole: Slot) -> bool:
        """Make them one set, unless that would put two pinned tensors together."""
        pairs = [(part, whole) for part in parts]
        members = [whole, *(slot for part, _ in pairs for slot in self.of(part))]
        if sum(slot.pinned for slot in members) > 1 or len(set(members)) < len(members):
            return False
        self._members.update(dict.fromkeys(members, members))
        self.aliases += pairs
        return True


def share_bytes(
    calls: Iterable[Candidate], updates: Mapping[Slot, Slot], copy: Callable[[Slot, Slot], Step]
) -> tuple[list[Step], list[tuple[Slot, Slot]]]:
    """The steps that must run, and the pairs of tensors that are the same bytes.

    Args:
        updates: Each weight that training changes, and its new value.
        copy: Makes a step that copies the first tensor to the second.
    """
    steps: list[Step] = []
    families = _Families()
    # Only a kernel as written is known to write nothing outside its own part of a concatenation.
    movable: set[Slot] = set()
    producers: dict[Slot, tuple[int, Candidate]] = {}
    for call in calls:
        is_intact = call.is_as_written and call.has_written_inputs
        is_concat = call.in_place_concat and is_intact and movable.issuperset(call.inputs)
        if not ((call.step is None or is_concat) and families.join(call.inputs, call.outputs[0])):
            if updates:
                producers[call.outputs[0]] = len(steps), call
            steps.append(call.step or copy(call.inputs[0], call.outputs[0]))
        if call.is_as_written:
            movable.update(call.outputs)

    last_read = {slot: number for number, step in enumerate(steps if updates else ()) for slot in step.inputs}
    for old, new in updates.items():
        number, producer = producers.get(new, (0, None))
        if not (
            producer
            and producer.is_as_written
            and producer.has_written_inputs
            and not (producer.step and producer.step.code.schedule.stores_twice)
            and all(last_read.get(slot, 0) <= number for slot in families.of(old))
            and not any(slot.pinned for slot in families.of(new) if slot is not new)
        ):
            # The old value may still be needed, so the new one is copied over it at the end.
            computed, new = new, dataclasses.replace(new)
            steps.append(copy(computed, new))
        families.aliases.append((old, new))
    return steps, families.aliases
