"""Timing the winners within the whole network: once to choose among them, and once more to confirm."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilery.runtime.tuning import comparison
from tilery.runtime.tuning.comparison import Timed
from tilery.runtime.tuning.crew import Crew
from tilery.runtime.tuning.routines import Network
from tilery.runtime.tuning.trials import Task
from tilery.runtime.workers.jobs import Job
from tilery.schedules.common.knobs import Choice

FINALISTS = 2
"""How many of each kernel's best candidates are timed in the network. Alone, close ones often swap places."""
MARGIN = 0.99
"""A finalist must cost less than this share of the kernel that it would replace."""
CHOOSING_ROUNDS, CONFIRMING_ROUNDS = 3, 6
"""The fewest rounds of each pass. With fewer, nothing could be told from noise."""
LEAST_SECONDS, AMPLE_SECONDS, AMPLE_ROUNDS = 0.3, 2.0, 30
PASS_SHARE = 0.07
"""Each pass goes on until it has ample rounds and seconds, or has taken this share of the search's time."""
_DEADLINE_PARTS = 3
"""A pass aims to take at most one such part of the time that is left."""

Changes = Mapping[Task, Choice]


@dataclass(frozen=True)
class Gain:
    """A confirmed improvement of one kernel."""

    choice: Choice
    schedule: str
    cost: float
    """The kernel's time over what it was."""
    spread: float
    """Half the 95% interval of `cost`."""


@dataclass
class Confirmation:
    """The timing of whole networks, which decides which of the search's winners sessions get.

    Attributes:
        build: Builds the network with the choices that are kept so far, and some changes.
        run_seconds: The time of one run.
        overhead: The time to build and load one network whose kernels are cached.
    """

    crew: Crew
    threads: int
    build: Callable[[Changes], Network]
    run_seconds: float
    overhead: float
    spreads: list[float] = dataclasses.field(default_factory=list)
    """For each set of changes that was kept, the relative uncertainty of the network's gain."""
    rejected: tuple[float, float] | None = None
    """For the last set that was not: the network's time after over before, and its relative uncertainty."""

    def seconds(self, searched: float) -> float:
        """About how long a confirmation takes after a search of `searched` seconds."""
        passes = (1 + FINALISTS, CHOOSING_ROUNDS), (2, CONFIRMING_ROUNDS)
        loading = self.overhead + self.run_seconds
        return sum(count * loading + self._timing(count, rounds, searched) for count, rounds in passes)

    def _timing(self, networks: int, least_rounds: int, searched: float) -> float:
        """The seconds to spend on one pass over that many networks."""
        one_round = networks * self.run_seconds
        ample = max(AMPLE_ROUNDS * one_round, AMPLE_SECONDS)
        return max(least_rounds * one_round, LEAST_SECONDS, min(ample, PASS_SHARE * searched))

    def run(self, tasks: Sequence[Task], searched: float) -> dict[Task, Gain] | None:
        """The changes that make the network faster. None if there was none to try."""
        finalists = {task: best for task in tasks if (best := task.search.rivals_of(task.kept)[:FINALISTS])}
        if not finalists:
            return None
        if self.crew.deadline.left > self.seconds(0):
            changes = self._choose(finalists, searched)
        else:
            changes = {task: task.search.best for task in finalists if task.search.best != task.kept}
        gains = self._confirm(changes, searched) if changes else {}
        for task in finalists:  # the search goes on from what is known to be good
            task.search.best = gains[task].choice if task in gains else task.kept
        return gains

    def _choose(self, finalists: Mapping[Task, Sequence[Choice]], searched: float) -> dict[Task, Choice]:
        """The first pass: each kernel's fastest finalist within the network, if it beats what is kept."""
        variants = [
            {task: choices[rank] for task, choices in finalists.items() if rank < len(choices)}
            for rank in range(max(map(len, finalists.values())))
        ]
        before, *afters = self._time([{}, *variants], CHOOSING_ROUNDS, searched)
        chosen, costs = dict[Task, Choice](), dict[Task, float]()
        for variant, after in zip(variants, afters, strict=True):
            for task, choice in variant.items():
                cost = comparison.cost(task.definition, before, after)
                task.search.costs[choice] = cost * task.search.costs[task.kept]
                if cost < costs.get(task, MARGIN):
                    chosen[task], costs[task] = choice, cost
        return chosen

    def _confirm(self, changes: Changes, searched: float) -> dict[Task, Gain]:
        """The second pass: the changes that hold on fresh times, which have no selection bias."""
        before, after = self._time([{}, changes], CONFIRMING_ROUNDS, searched)
        error = comparison.whole_error(before, after)
        if not comparison.is_faster([task.definition for task in changes], before, after):
            self.rejected = comparison.ratio(before.total, after.total), error
            return {}
        self.spreads.append(error)
        return {
            task: Gain(
                choice,
                after.uses[task.definition].schedule,
                cost,
                comparison.spread(task.definition, before, after),
            )
            for task, choice in changes.items()
            if (cost := comparison.cost(task.definition, before, after)) < 1
        }

    def _time(self, variants: Sequence[Changes], rounds: int, searched: float) -> list[Timed]:
        return self.time(self.crew.all(self.build, variants), rounds, searched)

    def time(self, networks: Sequence[Network], rounds: int, searched: float) -> list[Timed]:
        """Time the networks in alternation, for at least `rounds`."""
        # With one arena for all, where it happens to lie in memory favours none.
        arena = max((network.routine.buffers[0] for network in networks), key=lambda buffer: buffer.nbytes)
        routines = [dataclasses.replace(n.routine, buffers=(arena, *n.routine.buffers[1:])) for n in networks]
        seconds = min(
            self._timing(len(networks), rounds, searched), self.crew.deadline.left / _DEADLINE_PARTS
        )
        job = Job(tuple(routines), self.threads, rounds, seconds)
        (times,) = self.crew.all(lambda job: self.crew.measure(job, math.inf), [job])
        return [Timed(network, own) for network, own in zip(networks, times, strict=True)]
