"""The ordered rules for CPUs. The first that does not decline schedules the kernel."""

from collections.abc import Callable
from functools import partial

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
from tilery.schedules.cpu.machine import Machine
from tilery.schedules.definition import Definition
from tilery.schedules.kernel import Schedule
from tilery.schedules.knobs import Knobs
from tilery.schedules.stages import emit_pieces, require_concatenation


def _concat(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    require_concatenation(definition)
    return Schedule(
        "concatenation",
        lambda kernel: emit_pieces(kernel, partial(generic.emit_stage, kernel, generic.Grain())),
    )


RULES: dict[str, Callable[[Definition, Machine, Knobs], Schedule]] = {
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
    "generic": generic.rule,
}
