"""Finding the steps that do much arithmetic and that no rule but the generic one takes."""

from collections.abc import Iterator

from tilery.dsl.symbolic import dims
from tilery.schedules.definition import Definition
from tilery.schedules.program import Program
from tilery.schedules.rules import choose_schedule

LEAST_OPERATIONS = 50_000
"""The fewest operations in a step that is warned of. Fewer take microseconds on any schedule."""
LEAST_INTENSITY = 16
"""The fewest operations for each value read or written. Below it, memory sets the pace on any schedule."""
USUAL_SIZE = 64
"""What each open size is taken to be."""


def slow_paths(program: Program) -> Iterator[tuple[str, str]]:
    """The name of each such step, and a message that says why each rule declined it."""
    for step in program.steps:
        if step.definition.has_manual_schedule and "manual" not in program.machine.rules:
            where = program.machine.target_name
            yield step.output.name, f"{step.subject} has a schedule=, which is for CPUs. {where} ignores it."
        elif ("algorithm", "generic") in step.code.schedule.choice and _is_arithmetic(step.definition):
            reasons: dict[str, list[str]] = {}
            for rule, reason in choose_schedule(step.definition, program.machine)[1].items():
                reasons.setdefault(reason, []).append(rule)
            lines = (f"\n  {', '.join(rules)}: {reason}" for reason, rules in reasons.items())
            message = (
                f"{step.subject} runs on plain loops, and may be many times slower than a built-in layer."
            )
            yield step.output.name, f"{message} Each faster rule declined it:{''.join(lines)}"


def _is_arithmetic(definition: Definition) -> bool:
    heavy = [stage for stage in map(definition.stage_at, definition.heavy) if stage]
    operations = sum(stage.op.flops(stage.shape, *map(definition.shape_at, stage.sources)) for stage in heavy)
    values = sum(dims.volume(storage.shape) for storage in (*definition.inputs, *definition.outputs))
    typical, moved = (
        dims.typical(dims.substitute(size, lambda _: USUAL_SIZE)) for size in (operations, values)
    )
    return typical >= max(LEAST_OPERATIONS, LEAST_INTENSITY * moved)
