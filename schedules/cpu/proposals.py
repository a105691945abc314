"""Asking MetaSchedule for a new trace: a sample of its design space, or a mutation of a good one."""

import functools
import random
import sys
import types
from collections.abc import Collection
from typing import Any
from unittest import mock

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule

from tilery.schedules.common.knobs import Choice, is_traced
from tilery.schedules.cpu import replay
from tilery.schedules.definition import Definition

ATTEMPTS = 30
"""The samples drawn before giving up. Samples repeat, and the postprocessors refuse some."""
_INTRINSICS = "tvm.s_tir.tensor_intrin"


@functools.lru_cache(maxsize=64)
def _space(definition: Definition, threads: int) -> tuple[replay.Workload, Any, list[Any]]:
    """The workload, its tuning context, and the traces of its design space."""
    work = replay.workload(definition)
    assert work is not None
    generator = meta_schedule.space_generator.PostOrderApply(
        sch_rules="llvm", postprocs="llvm", mutator_probs="llvm"
    )
    target = tvm.target.Target({"kind": "llvm", "num-cores": threads})
    # A context imports TVM's tensor intrinsics, which takes half a minute. These rules use none.
    stand_in = sys.modules.get(_INTRINSICS) or types.ModuleType(_INTRINSICS)
    with mock.patch.dict(sys.modules, {_INTRINSICS: stand_in}):
        context = meta_schedule.TuneContext(
            work.module, target=target, space_generator=generator, num_threads=1, rand_state=1
        )
    return work, context, [schedule.trace for schedule in context.generate_design_space()]


def propose(
    definition: Definition, threads: int, parent: Choice, seen: Collection[Choice], seed: int
) -> Choice | None:
    """A choice that is not in `seen`, near `parent` if that is a trace. None if none turns up."""
    work, context, designs = _space(definition, threads)
    generator, dice = context.space_generator, random.Random(seed)
    mutators, weights = zip(*((m, float(p)) for m, p in generator.mutator_probs.items()), strict=True)
    for attempt in range(ATTEMPTS):
        if is_traced(parent) and attempt < ATTEMPTS // 2:
            trace = replay.replayed(work, parent).trace.simplified(remove_postproc=True)
            trace = dice.choices(mutators, weights)[0].apply(trace)
        else:
            trace = s_tir.Trace(dice.choice(designs).insts, {})
        if trace is None:
            continue
        scheduled = s_tir.Schedule(work.module, seed=dice.randrange(1, 2**31 - 1), error_render_level="none")
        try:
            trace.apply_to_schedule(scheduled, remove_postproc=True)
        except RuntimeError:  # one decision rules out another
            continue
        scheduled.enter_postproc()
        if all(postprocessor.apply(scheduled) for postprocessor in generator.postprocs):
            choice = replay.choice_of(scheduled)
            if choice not in seen:
                return choice
    return None
