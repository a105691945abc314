"""Choosing a kernel's schedule from its target's ordered rules, and writing it."""

import dataclasses
import functools

from tilery.schedules.common.kernel import Declined, KernelCode, Schedule, write_kernel
from tilery.schedules.common.knobs import Choice, Knobs
from tilery.schedules.cpu import kernel as cpu_kernel
from tilery.schedules.cpu import rules as cpu_rules
from tilery.schedules.definition import Definition
from tilery.schedules.gpu import kernel as gpu_kernel
from tilery.schedules.gpu import rules as gpu_rules
from tilery.schedules.machine import Machine
from tilery.schedules.tuning import replay


def choose_schedule(
    definition: Definition, machine: Machine, choice: Choice = ()
) -> tuple[Schedule, dict[str, str]]:
    """The schedule, and the reasons of the rules that declined. Knobs not in `choice` take defaults."""
    if not machine.is_gpu and (traced := replay.schedule_from(definition, choice)):
        return traced, {}
    wanted, declined = dict(choice), dict[str, str]()
    rules = gpu_rules.RULES if machine.is_gpu else cpu_rules.RULES

    def attempt(name: str, knobs: Knobs) -> Schedule | None:
        try:
            return rules[name](definition, machine, knobs)
        except Declined as reason:
            declined[name] = str(reason)
            return None

    able = [name for name in rules if attempt(name, Knobs(insists=True))]
    knobs = Knobs(wanted, insists=True)
    name = knobs.pick("algorithm", next(name for name in able if attempt(name, Knobs())), able)
    schedule = rules[name](definition, machine, knobs)
    note = f"; plain sums, since {definition.plain_sums}" if definition.plain_sums else ""
    chosen = tuple(sorted(knobs.chosen.items()))
    return dataclasses.replace(
        schedule, description=schedule.description + note, choice=chosen, space=knobs.space
    ), declined


@functools.lru_cache(maxsize=1024)
def schedule_kernel(definition: Definition, machine: Machine, choice: Choice = ()) -> KernelCode:
    kind = gpu_kernel.Kernel if machine.is_gpu else cpu_kernel.Kernel
    return write_kernel(kind, definition, machine, choose_schedule(definition, machine, choice)[0])
