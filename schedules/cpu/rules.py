"""The ordered rules for CPUs. The first that does not decline schedules the kernel."""

import dataclasses
import functools
from collections.abc import Callable

from tilery.dsl import dims
from tilery.dsl.filters.layout import Concat
from tilery.schedules.cpu import (
    batched,
    depthwise,
    direct,
    generic,
    matmul,
    narrow,
    statistics,
    transposed,
    weight_gradient,
    winograd,
)
from tilery.schedules.cpu.kernel import Declined, Kernel, Operand, Schedule, Source, write_kernel
from tilery.schedules.cpu.knobs import Choice, Knobs
from tilery.schedules.cpu.machine import Machine
from tilery.schedules.definition import Definition
from tilery.schedules.tuning import replay

Rule = Callable[[Definition, Machine, Knobs], Schedule]


def _concat(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    """A copy of each piece, which unlike the definition needs no choice for each element."""
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, Concat) or dims.volume(anchor.shape) == 0:
        raise Declined("it is no concatenation, or is empty")
    axis, starts = anchor.op.axis, anchor.op.starts(*map(definition.shape_at, anchor.sources))

    def emit(kernel: Kernel) -> None:
        whole = definition.output
        for piece, start in zip(map(kernel.source, range(len(starts))), starts, strict=True):
            if 0 in piece.shape:
                continue
            corner = tuple(at + start if a == axis else at for a, at in enumerate(whole.start))
            part = dataclasses.replace(whole, shape=piece.shape, start=corner)
            generic.emit_stage(kernel, generic.Grain(), piece.te.op, Operand(kernel.output.buffer, part))

    return Schedule("concatenation", emit)


RULES: dict[str, Rule] = {
    "depthwise": depthwise.rule,
    "winograd": winograd.rule,
    "narrow": narrow.rule,
    "matmul": matmul.rule,
    "direct": direct.rule,
    "transposed": transposed.rule,
    "weight gradient": weight_gradient.rule,
    "batched": batched.rule,
    "statistics": statistics.rule,
    "concat": _concat,
}


def choose_schedule(
    definition: Definition, machine: Machine, choice: Choice = ()
) -> tuple[Schedule, dict[str, str]]:
    """The schedule, and the reasons of the rules that declined. Knobs not in `choice` take defaults."""
    if traced := replay.schedule_from(definition, choice):
        return traced, {}
    wanted, declined = dict(choice), dict[str, str]()
    rules = {**RULES, "generic": generic.rule}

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
    return dataclasses.replace(
        schedule, choice=tuple(sorted(knobs.chosen.items())), space=knobs.space
    ), declined


@functools.lru_cache(maxsize=1024)
def schedule_kernel(definition: Definition, machine: Machine, choice: Choice = ()) -> Source:
    return write_kernel(definition, machine, choose_schedule(definition, machine, choice)[0])
