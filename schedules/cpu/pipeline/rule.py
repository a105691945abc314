"""The rule that schedules a definition from its structure: stages, nests, groups, and then loops."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilery.dsl.filters.custom import Compute
from tilery.dsl.operation import Access
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu.pipeline import costs, inlining
from tilery.schedules.cpu.pipeline.groups import Group, TileLimits, group_stages
from tilery.schedules.cpu.pipeline.nests import CHAINS
from tilery.schedules.cpu.pipeline.reading import read_stages
from tilery.schedules.cpu.pipeline.stages import Stage, likely
from tilery.schedules.cpu.pipeline.writing import write_groups
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine

TASKS_PER_THREAD = 6
"""The fewest tasks for each thread by default, so that stealing can even out their shares."""
LEAST_OPERATIONS = 50_000
"""The fewest operations for a built-in op.

A smaller one takes microseconds on plain loops, which compile faster.
"""
MOST_UNROLLED = 9
"""The most terms of a reduction that is unrolled by default: those of a 3×3 stencil."""


class _Options(NamedTuple):
    most_unrolled: int
    eagerness: int
    rank: int
    fuses: bool
    limits: TileLimits


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    anchor = definition.anchor
    if anchor is None:
        raise Declined("it has no heavy op")
    if any(stage.op.access is Access.HEAVY and stage.op.sequential for stage in definition.stages):
        raise Declined("it has an op whose steps must run in order")
    is_custom = isinstance(anchor.op, Compute)
    if not is_custom and likely(definition.flops) < LEAST_OPERATIONS:
        raise Declined("it is too small to gain")
    tasks = knobs.pick("tasks", TASKS_PER_THREAD, (2, 16)) * machine.threads if machine.threads > 1 else 1
    options = _Options(
        knobs.pick("unroll", MOST_UNROLLED, (1, 27, 81)),
        knobs.pick("inline", 1, (0, 3, 8)),
        knobs.pick("axis", 0, (1, 2)),
        knobs.flag("fuse", True),
        TileLimits(knobs.share_of("cache", machine.cache_bytes, 8), tasks),
    )
    inputs, groups, is_split = _planned(definition, machine, options)
    nests = [nest for group in groups for nest in group.nests]
    if slow := costs.library_call_in(max(nests, key=lambda nest: nest.cost * nest.stage.volume).term):
        raise Declined(f"{slow} has no vector form, and takes nearly all the time")
    if not (is_custom or knobs.insists or (is_split and machine.threads > 1) or _shares_operands(groups)):
        raise Declined("it has no operand that a register tile could share, and no long sum to split")
    emit = functools.partial(write_groups, inputs, groups)
    return Schedule("; ".join(map(_described, groups)), emit, stores_twice=True)


@functools.lru_cache(maxsize=64)
def _planned(
    definition: Definition, machine: Machine, options: _Options
) -> tuple[list[Stage], list[Group], bool]:
    """The inputs, the groups of stages, and whether a long fold was split."""
    inputs, stages = read_stages(definition, options.most_unrolled)
    stages = inlining.inline_maps(stages, options.eagerness)
    split = inlining.split_long_folds(stages)
    nests = inlining.choose_nests(split, machine, options.rank)
    return inputs, group_stages(nests, options.limits, options.fuses), len(split) > len(stages)


def _shares_operands(groups: Sequence[Group]) -> bool:
    """Whether some register tile reuses a loaded vector across its rows, which the generic rule cannot do."""
    return any(
        nest.row_axis and any(nest.axis in x.axes and nest.row_axis not in x.axes for x in nest.stage.loads)
        for group in groups
        for nest in group.nests
        if nest.rows * nest.vectors > CHAINS
    )


def _described(group: Group) -> str:
    tile = "×".join(str(group.tile[axis]) for axis in group.root.axes if axis.extent != 1) or "1"
    stages = f"pipeline of {len(group.nests)} stages" if group.nests[1:] else "one stage"
    nest = max(group.nests, key=lambda nest: nest.cost * nest.stage.volume)
    lanes = nest.lanes * nest.vectors
    how = f"{lanes} lanes along its sum" if nest.lanes_reduce else f"register tile {nest.rows}×{lanes}"
    return f"{stages}, block {tile}, {how}"
