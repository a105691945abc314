"""The ordered rules for GPUs. The first that does not decline schedules the kernel."""

from tilery.schedules.common.kernel import Declined, Rule, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.common.stages import concatenation
from tilery.schedules.definition import Definition
from tilery.schedules.gpu import (
    attention,
    bottleneck,
    depthwise,
    generic,
    group_norm,
    roi_align,
    rows,
    statistics,
    sweeps,
    tiled,
    turns,
    winograd,
)
from tilery.schedules.machine import Claims, Machine


def _unclaimed(rule: Rule) -> Rule:
    """`rule`, declining the larger regions that a CPU claims.

    They get here when a CPU's step is shown as Metal.
    """

    def guarded(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
        heavy, results = definition.heavy, definition.results
        if (
            len(heavy) > 1
            or len(results) > 1
            or (heavy and definition.permutations_between(heavy[0], results[0]))
        ):
            raise Declined("it is more than one heavy op with pointwise ops after it")
        return rule(definition, machine, knobs)

    return guarded


RULES: dict[str, Rule] = {
    "sequential": sweeps.rule,
    "loop": turns.rule,
    "regions": roi_align.rule,
    "attention": attention.rule,
    "bottleneck": bottleneck.rule,
    "group norm": group_norm.rule,
    "depthwise": _unclaimed(depthwise.rule),
    "winograd": _unclaimed(winograd.rule),
    "tiled": _unclaimed(tiled.rule),
    "narrow weights": _unclaimed(generic.narrow_rule),
    "statistics": statistics.rule,
    "rows": _unclaimed(rows.rule),
    "concat": lambda definition, *_: concatenation(definition, generic.emit_stage, generic.Grain()),
    "generic": generic.rule,
}
CLAIMS = Claims(
    producers=(attention.claim, statistics.claim),
    coded_weights=True,
    joins=(bottleneck.join, group_norm.join),
)
