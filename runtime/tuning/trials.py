"""Trials: building candidates for kernels, checking them, and racing each against the best so far."""

import collections
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tilery.dsl.symbolic import dims
from tilery.runtime.tuning.comparison import ratio, undisturbed
from tilery.runtime.tuning.crew import Crew
from tilery.runtime.tuning.report import KernelReport
from tilery.runtime.tuning.routines import Use, build_kernel
from tilery.runtime.tuning.runners import Lost
from tilery.runtime.workers.jobs import Job, Routine
from tilery.runtime.workers.worker import Failed, TimedOut
from tilery.schedules.common.knobs import Choice
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.tuning.search import NEW_TRACE, Search

MARGIN = 0.985
"""A candidate must cost less than this share of the best so far. Smaller gains are mostly noise."""
HOPELESS = 1.15
"""A candidate that takes this many times the best one's time in its first round gets no second."""
FIRST_RACE, SECOND_RACE = (3, 0.01), (6, 0.05)
"""The fewest rounds and seconds of a race: for any candidate, and again for one that seems to win."""
BUILD_SECONDS = 20.0
LOAD_SECONDS, REFERENCE_FLOPS, MOST_RUNS = 4.0, 5e8, 100
"""A trial has time to load, to run the reference at this rate, and for this many runs of the kernel."""
EMULATOR_SLOWDOWN = 20
"""How many times longer a trial may take in the emulator."""
TRIAL_OVERHEAD = 0.2
"""About the seconds that a trial takes however short its kernel is."""


class _NothingNew(Failed):
    """There is no candidate, or it has the code of an earlier one. This is no trial."""


@dataclass(frozen=True)
class Regrouped:
    """What a change of fusion gained, as noted for each of the kernels that it made.

    Attributes:
        schedule: The schedules of the kernels that were replaced.
        cost: The new kernels' time over that of those.
        error: The relative uncertainty of `cost`.
    """

    schedule: str
    cost: float
    error: float


@dataclass(eq=False)
class Task:
    """The state of one kernel's tuning.

    Attributes:
        seconds: The time of all its steps in one run of the network, before the search.
        kept: The choice that sessions use, which is the last one that was confirmed.
        routines: Those of the choices that have been the best, and under None the reference.
        seen: The symbols of each routine that was built, by which a repeated candidate is known.
        spent: The seconds for which its candidates have been timed.
        exhausted: Whether the search has no more candidates for it.
        error: The relative uncertainty of its gain.
    """

    definition: Definition
    use: Use
    seconds: float
    search: Search
    kept: Choice
    kept_schedule: str
    kept_seconds: float
    routines: dict[Choice | None, Routine] = field(default_factory=dict)
    seen: set[tuple[str, ...]] = field(default_factory=set)
    trials: int = 0
    proposals: int = 0
    spent: float = 0.0
    exhausted: bool = False
    error: float = 0.0
    regrouped: Regrouped | None = None

    @property
    def priority(self) -> float:
        """Its present time over the effort spent on it. So effort goes to kernels in proportion to time."""
        effort = self.spent + TRIAL_OVERHEAD * (self.proposals + 1)
        return self.seconds * self.search.costs[self.search.best] / effort

    def report(self) -> KernelReport:
        first = self.regrouped or Regrouped(self.use.schedule, 1, 0)
        schedules = first.schedule, self.kept_schedule
        times = self.seconds / first.cost, self.kept_seconds
        is_changed = self.kept != self.search.start or self.regrouped is not None
        uncertainty = math.hypot(self.error, first.error) / ratio(*times)
        use = self.use
        return KernelReport(use.names, self.trials, is_changed, *schedules, *times, uncertainty, use.captions)


@dataclass
class Trials:
    """Runs batches of candidates.

    Attributes:
        footprint: The bytes that a run of the network goes through.
        seconds: The time limit for checking and timing one candidate, if the user has set one.
        on_winner: Called when a kernel has a new best.
    """

    crew: Crew
    machine: Machine
    footprint: int
    seconds: float | None
    on_winner: Callable[[Task], None]
    failures: list[str] = field(default_factory=list)

    def run(self, batch: list[tuple[Task, Choice]]) -> None:
        needed = {(task, choice): None for task, _ in batch for choice in (None, task.search.best)}
        missing = [(task, choice) for task, choice in needed if choice not in task.routines]
        # All are built before any is timed, since a build would disturb the timing.
        built = self.crew.each(lambda trial: self._build(*trial), [*missing, *batch])
        for (task, choice), outcome in zip(missing, built, strict=False):
            if not isinstance(outcome, Failed):
                task.routines[choice] = outcome[1]
            elif not self._was_cut_off(outcome):
                task.exhausted = True  # no candidate could be judged
                self.failures.append(f"{task.use.names[0]} could not be built alone: {_reason(outcome)}")
        by_task = collections.defaultdict[Task, list[tuple[Choice | None, Routine] | Failed]](list)
        for (task, _), candidate in zip(batch, built[len(missing) :], strict=True):
            if None in task.routines and task.search.best in task.routines:
                by_task[task].append(candidate)

        def judge_all(task: Task) -> None:
            for candidate in by_task[task]:
                self._judge(task, candidate)

        self.crew.each(judge_all, list(by_task))

    def _was_cut_off(self, failure: Failed) -> bool:
        """Whether a failure is only the end of the budget, and so no fault of the candidate."""
        return isinstance(failure, TimedOut) and self.crew.deadline.left <= 0

    def _build(self, task: Task, choice: Choice | None) -> tuple[Choice | None, Routine]:
        if choice == NEW_TRACE:
            request = task.definition, *task.search.trace_request()
            choice = self.crew.build(BUILD_SECONDS, self.machine.propose_trace, *request)
            if choice is None:
                task.search.wants_traces = False
                raise _NothingNew
            task.search.proposed.add(choice)
        arguments = task.definition, self.machine, choice, task.use.weights, self.crew.is_local
        return choice, self.crew.build(BUILD_SECONDS, build_kernel, *arguments)

    def _judge(self, task: Task, built: tuple[Choice | None, Routine] | Failed) -> None:
        """Race a candidate, and tell the search its cost. One that fails counts as a trial too."""
        search, champion = task.search, task.routines[task.search.best]
        task.seen.add(tuple(champion.objects))
        try:
            if isinstance(built, Failed):
                raise built
            choice, candidate = built
            if choice is None or tuple(candidate.objects) in task.seen:
                return
            task.seen.add(tuple(candidate.objects))
            cost = self._race(task, champion, candidate)
        except (Lost, _NothingNew):
            return
        except Failed as failure:
            if self._was_cut_off(failure):
                return
            self.failures.append(_reason(failure))
        else:
            search.learn(choice, cost * search.costs[search.best])
            if cost < MARGIN:
                search.best, task.routines[choice] = choice, candidate
                self.on_winner(task)
        task.trials += 1

    def _time_limit(self, task: Task) -> float:
        reference = dims.typical(task.definition.flops) / REFERENCE_FLOPS
        seconds = LOAD_SECONDS + reference + MOST_RUNS * task.seconds / len(task.use.names)
        return seconds * (EMULATOR_SLOWDOWN if self.machine.is_emulated else 1)

    def _race(self, task: Task, champion: Routine, candidate: Routine) -> float:
        """Check a candidate, and return its time over the champion's."""
        limit = self.seconds or self._time_limit(task)

        def race(job: Job) -> float:
            times = [np.sum(rounds, axis=1) for rounds in self.crew.measure(job, limit)]
            task.spent += sum(rounds.sum() for rounds in times)
            return ratio(*map(undisturbed, times))

        elements = dims.typical_volume(task.definition.output.shape)
        check = task.routines[None], elements
        job = Job((champion, candidate), self.machine.threads, *FIRST_RACE, *check, self.footprint, HOPELESS)
        if (cost := race(job)) >= MARGIN or self.machine.is_emulated:  # an estimate has no noise
            return cost
        # A winner of many trials is partly a lucky one, so only a fresh measurement counts.
        rounds, seconds = SECOND_RACE
        return race(dataclasses.replace(job, rounds=rounds, seconds=seconds, hopeless=math.inf))


def _reason(failure: Failed) -> str:
    return str(failure).partition("\n")[0]
