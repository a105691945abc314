"""The ordered rules for CPUs. The first that does not decline schedules the kernel."""

from collections.abc import Callable

from tilery.schedules.common.kernel import Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import concatenation
from tilery.schedules.cpu import (
    batched,
    depthwise,
    direct,
    generic,
    matmul,
    narrow,
    softmax,
    statistics,
    transposed,
    weight_gradient,
)
from tilery.schedules.cpu.winograd import rule as winograd
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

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
    "softmax": softmax.rule,
    "concat": lambda definition, *_: concatenation(definition, generic.emit_stage, generic.Grain()),
    "generic": generic.rule,
}
