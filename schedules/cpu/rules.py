"""The ordered rules for CPUs. The first that does not decline schedules the kernel."""

from functools import partial

from tilery.schedules.common.kernel import Declined, Rule, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import concatenation
from tilery.schedules.cpu import (
    batched,
    copies,
    direct,
    generic,
    manual,
    matmul,
    narrow,
    pooling,
    product,
    resizing,
    rows,
    statistics,
    taps,
    transposed,
    transposition,
    weight_gradient,
)
from tilery.schedules.cpu.attention import rule as attention
from tilery.schedules.cpu.depthwise import expansion, general, gradient, projection, small
from tilery.schedules.cpu.pipeline import rule as pipeline
from tilery.schedules.cpu.planar import claim as planar_claim
from tilery.schedules.cpu.planar import convolution as planar_convolution
from tilery.schedules.cpu.planar import pooling as planar_pooling
from tilery.schedules.cpu.sequential import rule as sequential
from tilery.schedules.cpu.strassen import rule as strassen
from tilery.schedules.cpu.winograd import rule as winograd
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Claims, Machine, OptionalClaim, everywhere
from tilery.schedules.passes import attention as attention_claim


def one_result(rule: Rule) -> Rule:
    """`rule`, declining any kernel with several results, of which it would write only the first."""

    def guarded(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
        if len(definition.results) > 1:
            raise Declined("it has several results")
        return rule(definition, machine, knobs)

    return guarded


def alone(rule: Rule) -> Rule:
    """`rule`, declining any kernel that computes a heavy producer of its anchor too."""

    def guarded(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
        if len(definition.heavy) > 1:
            raise Declined("it has several heavy ops")
        return rule(definition, machine, knobs)

    return guarded


def along_channels(rule: Rule) -> Rule:
    """For a rule whose vectors hold an image's channels, and which so writes channels-last best."""
    return partial(transposition.by_way_of_channels_last, rule)


def convolution(rule: Rule) -> Rule:
    """A convolution's `rule`, extended to kernels whose second result is a norm's statistics of the first.

    The rule must have one parallel loop, and `finish` each element once, with its lanes along the channels.
    """

    def extended(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
        if len(definition.results) > 1:
            return statistics.fused_into(rule, definition, machine, knobs)
        return rule(definition, machine, knobs)

    return along_channels(extended)


RULES: dict[str, Rule] = {
    "manual": one_result(alone(manual.rule)),
    "sequential": sequential.rule,
    "attention": one_result(attention.rule),
    "widening": along_channels(one_result(expansion.rule)),
    "separable": along_channels(one_result(projection.rule)),
    "planar": one_result(alone(planar_convolution.rule)),
    "depthwise": convolution(alone(small.rule)),
    "thin groups": convolution(alone(general.rule)),
    "winograd": convolution(alone(winograd.rule)),
    "narrow": convolution(alone(narrow.rule)),
    "taps": convolution(alone(taps.rule)),
    "strassen": convolution(strassen.rule),
    "matmul": convolution(matmul.rule),
    "direct": convolution(alone(direct.rule)),
    "transposed": convolution(transposed.rule),
    "depthwise gradient": one_result(gradient.rule),
    "weight gradient": one_result(weight_gradient.rule),
    "batched": one_result(alone(batched.rule)),
    "planar pooling": one_result(planar_pooling.rule),
    "pooling": along_channels(one_result(pooling.rule)),
    "resize": one_result(resizing.rule),
    "statistics": one_result(statistics.rule),
    "softmax": one_result(rows.rule),
    "transposition": one_result(transposition.rule),
    "padding": one_result(copies.padding),
    "shuffle": one_result(copies.shuffle),
    "concat": one_result(
        lambda definition, *_: concatenation(definition, generic.emit_stage, generic.Grain())
    ),
    "pipeline": one_result(alone(pipeline.rule)),
    "generic": generic.rule,
}
CLAIMS = Claims(
    producers=(attention_claim.claim, expansion.claim, projection.claim, product.claim_norm),
    readers=(statistics.claims,),
    permutations=True,
    optional=(
        OptionalClaim("widening", expansion.claim, partial(expansion.claim, insists=True)),
        OptionalClaim("separable", projection.claim, partial(projection.claim, insists=True)),
        OptionalClaim("norm", product.claim_norm, product.claim_norm),
        OptionalClaim("statistics", statistics.claims, partial(statistics.claims, insists=True)),
        OptionalClaim("layout", everywhere, everywhere),
    ),
    planar=(planar_claim.claim,),
)
