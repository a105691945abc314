"""Which stages are stored, which are computed where they are read, and which long folds are split."""

import math

from tilery.dsl.symbolic import dims
from tilery.schedules.cpu.pipeline import costs, terms
from tilery.schedules.cpu.pipeline.nests import Nest, nests_of
from tilery.schedules.cpu.pipeline.stages import Stage, length_of, likely
from tilery.schedules.cpu.pipeline.terms import Affine, Term
from tilery.schedules.machine import Machine

LARGEST_TERM = 1200
"""The most nodes in a term. Beyond this, inlining costs more in compile time than it can save."""
FEW_RESULTS, PIECE = 64, 16384
"""A fold with so few results is cut into pieces of about this many terms, so that threads can share it."""


def readers_of(source: Stage, stages: list[Stage]) -> list[Stage]:
    return [stage for stage in stages if any(load.detail is source for load in stage.loads)]


def _compares_values(stage: Stage) -> bool:
    """Whether a stage compares computed floats, as when a maximum's place is found by its value."""
    comparisons = (part for part in terms.parts_of(stage.term) if part.kind in terms.COMPARISONS)
    return any(all(x.is_data and x.dtype == "float32" for x in part.operands) for part in comparisons)


def _may_round_differently(stage: Stage) -> bool:
    """Whether inlined copies of a stage may differ: LLVM may contract a multiply-add in just some of them."""
    return any((part.kind, part.dtype) == ("Mul", "float32") for part in terms.parts_of(stage.term))


def inline_maps(stages: list[Stage], eagerness: float) -> list[Stage]:
    """Inline each stage without a fold if recomputing it costs less than `eagerness` times storing it."""
    kept, compares = [stages[-1]], any(map(_compares_values, stages))
    for stage in reversed(stages[:-1]):
        readers = readers_of(stage, kept)
        places = sum(load.detail is stage for reader in readers for load in reader.loads)
        if not stage.folds and not (compares and places > 1 and _may_round_differently(stage)):
            values = [stage.inlined_in(reader.term) for reader in readers]
            added = sum(map(costs.of_stage, readers, values)) - sum(
                costs.of_stage(r, r.term) for r in readers
            )
            is_cheap = (
                added <= costs.of_stage(stage, stage.term) + (eagerness - 1) * costs.STORE * stage.volume
            )
            if is_cheap and all(len(terms.parts_of(value)) <= LARGEST_TERM for value in values):
                for reader, value in zip(readers, values, strict=True):
                    reader.value = value
                continue
        if readers:
            kept.insert(0, stage)
    return kept


def split_long_folds(stages: list[Stage]) -> list[Stage]:
    """Split each long fold with few results into a stage of partial results and a fold over those.

    The pieces do not depend on the number of threads, and so neither does the result.
    """
    result = []
    for stage in stages:
        if stage.term.kind == "fold" and stage.volume <= FEW_RESULTS and length_of(stage.term) >= 4 * PIECE:
            result.append(_pieces_of(stage))
        result.append(stage)
    return result


def _pieces_of(stage: Stage) -> Stage:
    """A new stage of partial results. `stage` is changed to a fold over it."""
    fold, steps = stage.term, stage.term.detail.steps
    inner = [math.prod(likely(step.extent) for step in steps[n + 1 :]) for n in range(len(steps))]
    cut = next(n for n, length in enumerate(inner) if length <= PIECE)
    length, whole = PIECE // inner[cut], steps[cut].extent
    outer = [*(terms.axis(step.extent) for step in steps[:cut]), terms.axis(dims.ceil_div(whole, length))]
    step, first = terms.axis(length), Affine({outer[-1]: length})
    places = dict(zip(steps, [*outer[:-1], (first + Affine({step: 1})).term], strict=False))
    count = terms.make("Min", "int64", terms.index(length), (first * -1 + whole).term)
    term = terms.rewritten(fold.operands[0], places)
    folding = fold.detail._replace(steps=(step, *steps[cut + 1 :]))
    value = terms.make("fold", fold.dtype, term, count, *fold.operands[cut + 2 :], detail=folding)
    own = tuple(terms.axis(axis.extent) for axis in stage.axes)
    pieces = Stage(
        (*outer, *own), stage.dtype, terms.rewritten(value, dict(zip(stage.axes, own, strict=True)))
    )
    over = tuple(terms.axis(axis.extent) for axis in outer)
    counts, folding = (terms.index(axis.extent) for axis in over), fold.detail._replace(steps=over)
    stage.value = terms.make("fold", fold.dtype, pieces.at([*over, *stage.axes]), *counts, detail=folding)
    return pieces


def _is_read_in_place(source: Stage, reader: Stage) -> bool:
    """Whether each element of `reader` takes its own element of `source`, outside any fold."""
    loads = [load for load in reader.loads if load.detail is source]
    if len(loads) != 1 or loads[0] in costs.inside(reader.folds):
        return False
    moving: list[Term] = [at for at in loads[0].operands if at.axes]
    long = {axis for axis in reader.axes if axis.extent != 1}
    return len(moving) == len(long) and {*moving} == long


def choose_nests(stages: list[Stage], machine: Machine, rank: int) -> list[Nest]:
    """A nest for each stage that is stored. A fold joins its one reader if they can share their loops.

    `rank` is which of its nests, from the cheapest, the most costly stage takes.
    """
    nests: dict[Stage, Nest] = {}
    for stage in stages:
        best = nests_of(stage, machine)[0]
        read = dict.fromkeys(
            load.detail for load in stage.loads if load.detail in nests and load.detail.folds
        )
        private = [s for s in read if readers_of(s, stages) == [stage] and _is_read_in_place(s, stage)]
        # Together they may share terms, and so gain where each alone would not.
        for sources in [private] * (len(private) > 1) + [[source] for source in private]:
            if all(source in nests for source in sources):
                apart = stage.value
                for source in sources:
                    stage.value = source.inlined_in(stage.term)
                joined = nests_of(stage, machine)[0]
                if joined.cost <= best.cost + sum(nests[source].cost for source in sources):
                    best, nests = joined, {s: nest for s, nest in nests.items() if s not in sources}
                else:
                    stage.value = apart
        nests[stage], stage.order = best, best.order
    if rank:
        heaviest = max(nests, key=lambda stage: nests[stage].cost * stage.volume)
        nests[heaviest] = nests_of(heaviest, machine)[: rank + 1][-1]
    chosen = []
    for stage, nest in nests.items():
        chosen += [*(nests_of(new, machine)[0] for new in nest.packed), nest]
        stage.value = nest.term
    return chosen
