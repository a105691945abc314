"""The pass that fits a graph into a memory budget, by rematerialization or tiling, whichever is faster.

Both work on `tasks.py`'s model of the regions. For tiling, `search.py` chooses the results to store,
`stages.py` and `grids.py` find how each can be tiled, and `tiling.py` writes the loops.
"""

from dataclasses import replace
from functools import cache

from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.limits.rematerialization import rematerialized
from tilery.schedules.passes.limits.search import Outcome, Search
from tilery.schedules.passes.limits.stages import Stages
from tilery.schedules.passes.limits.tasks import Tasks, cost_of
from tilery.schedules.passes.limits.tiling import TileLoop, tiled
from tilery.schedules.savings import Budget, Savings

NEAR = 1.5
"""A search for a tiling is worth its time only if the smallest known is within this factor of the room."""


def fit_to_budget(graph: Graph, budget: Budget) -> Graph:
    """The fastest graph found that fits. If none does, it is the smallest, whatever the budget was."""
    tasks = Tasks(graph, budget)
    if not tasks.all:
        return graph
    may_tile, stages = budget.may_loop and tasks.is_inference, Stages(tasks)
    smallest = cache(lambda: Search(tasks, stages).smallest())
    if tasks.room > 0:
        found = [rematerialized(tasks)]
        if may_tile and (found[0].savings.peak_bytes > budget.nbytes or found[0].savings.recomputed):
            search = Search(tasks, stages)
            # A search for what cannot be reached takes longest.
            if search.starts_within(NEAR * tasks.room) or smallest().peak <= NEAR * tasks.room:
                outcome = search.fastest(tasks.room)
                if outcome.peak > tasks.room >= smallest().peak:
                    outcome = Search(tasks, stages).relaxed(smallest(), tasks.room)
                found.append(_written(tasks, outcome))
        if fitting := [each for each in found if each.savings.peak_bytes <= budget.nbytes]:
            return min(fitting, key=lambda each: each.savings.slowdown)
    found = [rematerialized(Tasks(graph, replace(budget, nbytes=0)))]
    found += [_written(tasks, smallest())] if may_tile else []
    return min(found, key=lambda each: (each.savings.peak_bytes, each.savings.slowdown))


def _written(tasks: Tasks, outcome: Outcome) -> Graph:
    """The graph with the loops of a search's outcome."""
    loops = [
        TileLoop(stage.tasks, o.tiler.subject, [*zip(o.tiler.axes, o.cuts, strict=True)])
        if o.tiler
        else TileLoop(stage.tasks)
        for stage, o in outcome.stages
    ]
    slowdown = outcome.rank[1] / cost_of(tasks.all)
    return tiled(tasks, loops, Savings(slowdown=slowdown, peak_bytes=outcome.peak + tasks.held))
