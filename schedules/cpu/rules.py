"""The ordered rules for CPUs. The first that does not decline schedules the kernel."""

from collections.abc import Callable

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
from tilery.schedules.stages import concatenation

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
    "concat": lambda definition, *_: concatenation(definition, generic.emit_stage, generic.Grain()),
    "generic": generic.rule,
}
