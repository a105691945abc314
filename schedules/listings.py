"""A step's code for people to read, on its own target or on the other."""

from collections.abc import Callable

from tilery.dsl.filters.control import Gate
from tilery.dsl.filters.counting import Check
from tilery.schedules.control import NEED_A_CPU
from tilery.schedules.cpu.machine import host
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.machine import Machine
from tilery.schedules.program import Step
from tilery.schedules.rules import schedule_kernel

SHOWN_FOR: dict[str, Callable[[], Machine]] = {"assembly": host, "Metal": lambda: METAL}
"""By language, the machine whose code is shown for the steps of a machine that has another language."""


def listing(step: Step, machine: Machine, updated: frozenset[int], language: str) -> str:
    """A step's code in `language`. `updated` are the inputs that the step updates in place."""
    if language == (machine.language or "assembly"):
        return machine.listing(step.code, updated)
    if not step.definition.stages:
        return f"// No {language}: a pass made or edited this kernel for the {machine.processor}."
    other = SHOWN_FOR[language]()
    last = step.definition.stages[-1]
    has_condition = isinstance(last.op, Gate) and len(last.sources) > 2
    if not other.follows_data and (has_condition or isinstance(last.op, (*NEED_A_CPU, Check))):
        return f"// No {language}: this step needs a CPU."
    return other.listing(schedule_kernel(step.definition, other), frozenset())
