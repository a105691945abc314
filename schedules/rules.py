"""Choosing a kernel's schedule from its target's ordered rules, and writing it."""

import dataclasses
import functools

from tilery.schedules.common.kernel import Declined, KernelCode, Schedule, write_kernel
from tilery.schedules.common.knobs import Choice, Knobs
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine


def choose_schedule(
    definition: Definition, machine: Machine, choice: Choice = ()
) -> tuple[Schedule, dict[str, str]]:
    """The schedule, and the reasons of the rules that declined. Knobs not in `choice` take defaults."""
    if traced := machine.replay_trace(definition, choice):
        return traced, {}
    wanted, declined = dict(choice), dict[str, str]()
    rules = machine.rules

    def attempt(name: str, knobs: Knobs) -> Schedule | None:
        try:
            schedule: Schedule = rules[name](definition, machine, knobs)
        except Declined as reason:
            declined[name] = str(reason)
            return None
        return schedule

    able, default = [], ""
    for name in rules:
        if not (default and name in machine.last_resorts) and attempt(name, Knobs(insists=True)):
            able.append(name)
            default = default or (name if attempt(name, Knobs()) else "")
    knobs = Knobs(wanted, insists=True)
    name = knobs.pick("algorithm", default, able)
    schedule = rules[name](definition, machine, knobs)
    is_held_back = definition.plain_sums and not definition.arithmetic.is_integer
    note = f"; plain sums, since {definition.plain_sums}" if is_held_back else ""
    chosen = tuple(sorted(knobs.chosen.items()))
    return dataclasses.replace(
        schedule, description=schedule.description + note, choice=chosen, space=knobs.space
    ), declined


@functools.lru_cache(maxsize=1024)
def schedule_kernel(definition: Definition, machine: Machine, choice: Choice = ()) -> KernelCode:
    """The code of a kernel, by the schedule that `choose_schedule` gives."""
    schedule, _ = choose_schedule(definition, machine, choice)
    return write_kernel(machine.kernel_writer, definition, machine, schedule)
