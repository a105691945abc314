"""The ordered rules for CPUs. The first that does not decline schedules the kernel."""

from collections.abc import Callable
from typing import TypeAlias

from tilery.schedules.common.kernel import Declined, Schedule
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

Rule: TypeAlias = Callable[[Definition, Machine, Knobs], Schedule]


def one_result(rule: Rule) -> Rule:
    """`rule`, declining any kernel with several results, of which it would write only the first."""

    def guarded(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
        if len(definition.results) > 1:
            raise Declined("it has several results")
        return rule(definition, machine, knobs)

    return guarded


RULES: dict[str, Rule] = {
    "depthwise": one_result(depthwise.rule),
    "winograd": one_result(winograd.rule),
    "narrow": one_result(narrow.rule),
    "matmul": one_result(matmul.rule),
    "direct": one_result(direct.rule),
    "transposed": one_result(transposed.rule),
    "weight gradient": one_result(weight_gradient.rule),
    "batched": one_result(batched.rule),
    "statistics": one_result(statistics.rule),
    "softmax": one_result(softmax.rule),
    "concat": one_result(
        lambda definition, *_: concatenation(definition, generic.emit_stage, generic.Grain())
    ),
    "generic": generic.rule,
}
