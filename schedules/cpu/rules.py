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
    winograd,
)
from tilery.schedules.cpu.kernel import Declined, Kernel, Operand, Schedule, Source, write_kernel
from tilery.schedules.cpu.machine import Machine
from tilery.schedules.definition import Definition

Rule = Callable[[Definition, Machine], Schedule]


def _concat(definition: Definition, machine: Machine) -> Schedule:
    """A copy of each piece, which unlike the definition needs no choice for each element."""
    anchor = definition.anchor
    if anchor is None or not isinstance(anchor.op, Concat) or dims.volume(anchor.shape) == 0:
        raise Declined("it is no concatenation, or is empty")
    axis, starts = anchor.op.axis, anchor.op.starts(*map(definition.shape_at, anchor.sources))

    def emit(kernel: Kernel) -> None:
        whole = definition.output
        for piece, start in zip(map(kernel.source, range(len(starts))), starts, strict=True):
            corner = tuple(at + start if a == axis else at for a, at in enumerate(whole.start))
            part = dataclasses.replace(whole, shape=piece.shape, start=corner)
            generic.emit_stage(kernel, piece.te.op, Operand(kernel.output.buffer, part))

    return Schedule("concatenation", emit)


RULES: dict[str, Rule] = {
    "depthwise": depthwise.rule,
    "narrow": narrow.rule,
    "winograd": winograd.rule,
    "matmul": matmul.rule,
    "direct": direct.rule,
    "transposed": transposed.rule,
    "batched": batched.rule,
    "statistics": statistics.rule,
    "concat": _concat,
}


def choose_schedule(definition: Definition, machine: Machine) -> tuple[Schedule, dict[str, str]]:
    """The schedule, and why each rule before it declined."""
    declined: dict[str, str] = {}
    for name, rule in RULES.items():
        try:
            return rule(definition, machine), declined
        except Declined as reason:
            declined[name] = str(reason)
    return generic.rule(definition, machine), declined


@functools.lru_cache(maxsize=1024)
def schedule_kernel(definition: Definition, machine: Machine) -> Source:
    return write_kernel(definition, machine, choose_schedule(definition, machine)[0])
