"""Which rule scheduled a kernel, and why the others did not."""

from tilery.schedules.machine import Machine
from tilery.schedules.program import Step
from tilery.schedules.rules import choose_schedule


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
