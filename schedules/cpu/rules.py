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


def with_statistics(rule: Rule) -> Rule:
    """A convolution's `rule`, extended to kernels whose second result is a norm's statistics of the first.

    The rule must have one parallel loop, and `finish` each element once, with its lanes along the channels.
    """

    def extended(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
        if len(definition.results) > 1:
            return statistics.fused_into(rule, definition, machine, knobs)
        return rule(definition, machine, knobs)

    return extended


RULES: dict[str, Rule] = {
    "depthwise": with_statistics(depthwise.rule),
    "winograd": with_statistics(winograd.rule),
    "narrow": with_statistics(narrow.rule),
    "matmul": with_statistics(matmul.rule),
    "direct": with_statistics(direct.rule),
    "transposed": with_statistics(transposed.rule),
    "weight gradient": one_result(weight_gradient.rule),
    "batched": one_result(batched.rule),
    "statistics": one_result(statistics.rule),
    "softmax": one_result(softmax.rule),
    "concat": one_result(
        lambda definition, *_: concatenation(definition, generic.emit_stage, generic.Grain())
    ),
    "generic": generic.rule,
}
