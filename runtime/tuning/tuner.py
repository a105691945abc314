"""One tuning run: profile the network, try candidates where its time is, and confirm the winners."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tilery.dsl import dims
from tilery.dsl.errors import ToolchainError
from tilery.dsl.snapshot import Snapshot
from tilery.runtime.resizing import Shapes
from tilery.runtime.tuning.comparison import Comparison, ratios
from tilery.runtime.tuning.crew import Crew
from tilery.runtime.tuning.jobs import Job, Routine
from tilery.runtime.tuning.report import KernelReport
from tilery.runtime.tuning.routines import Network, Use, build_kernel, build_network
from tilery.runtime.tuning.runners import Lost
from tilery.runtime.tuning.worker import Failed, TimedOut
from tilery.schedules.cpu.knobs import Choice
from tilery.schedules.cpu.machine import Machine
from tilery.schedules.definition import Definition
from tilery.schedules.tuning import proposals, records
from tilery.schedules.tuning.search import NEW_TRACE, Experience, Search

MARGIN = 0.98
"""A candidate must cost less than this share of the best so far. Smaller gains are mostly noise."""
MARGIN_IN_NETWORK = 0.99
"""The same for a winner within the network, where there are more rounds."""
PROFILE, TRIAL, AGAIN, WHOLE = (3, 0.3), (3, 0.02), (7, 0.08), (10, 0.5)
"""The least rounds and seconds: for the profile, a candidate, one that seems to win, and a confirmation."""
CONFIRMING_SHARE = 0.025
"""Each pass of a confirmation times the network for this share of the search's time."""
TRIALS_PER_BUILDER = 2
"""In one batch. Builds differ in length, and with one each the builders would wait for the slowest."""
BUILD_SECONDS = 20.0
RESTART_SECONDS = 30.0
"""After an interrupt, the time allowed for workers to start again."""
STAGE_SECONDS = 120.0
"""A long run confirms its winners this often, so that a kill loses little."""


class _NothingNew(Failed):
    """There is no candidate, or it has the code of an earlier one. This is no trial."""


@dataclass(eq=False)
class _Task:
    """One kernel's tuning."""

    definition: Definition
    use: Use
    seconds: float
    search: Search
    kept: Choice
    """What sessions use."""
    kept_schedule: str
    kept_seconds: float
    champion: Routine | None = None
    """That of the best choice, which each candidate is timed against."""
    reference: Routine | None = None
    seen: set[tuple[str, ...]] = field(default_factory=set)
    """The symbols of each routine that was built."""
    trials: int = 0
    spent: float = 0.0
    exhausted: bool = False

    @property
    def priority(self) -> float:
        """Effort goes to each kernel in proportion to its time."""
        return self.seconds * self.search.costs[self.search.best] / (self.spent + 0.2 * (self.trials + 1))

    def is_new(self, routine: Routine) -> bool:
        symbols = tuple(routine.objects)
        is_new = symbols not in self.seen
        self.seen.add(symbols)
        return is_new


@dataclass
class Tuner:
    snapshot: Snapshot
    shapes: Shapes
    machine: Machine
    fused: bool
    crew: Crew
    path: Path
    max_trials: float
    trial_seconds: float | None
    seed: int
    on_progress: Callable[[int], None]
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._portable = _portable(self.snapshot)
        self._records = records.usable(records.read(self.path), self.machine)
        self._tasks: list[_Task] = []
        self._failures: list[str] = []
        self._reserve = 0.0
        """The seconds that a confirmation takes at most, apart from its share of the search's time."""

    def run(self, end: float) -> None:
        """Aim to finish by `end`. The crew's deadline, a little later, cuts short what overruns."""
        deadline, latest = self.crew.deadline, self.crew.deadline.at
        more = self._profile()
        while more:
            started = time.monotonic()
            reserve = self._reserve + 2 * CONFIRMING_SHARE * min(end - started, STAGE_SECONDS)
            # A short search may leave its confirmation to the time between the end and the deadline.
            last = min(max(end - reserve / 2, (started + end) / 2), latest - reserve / 2)
            stop = min(last, started + STAGE_SECONDS)
            deadline.at = max(latest - reserve, min(stop + 2, latest))
            try:
                while (more := self._try_some()) and time.monotonic() < stop:
                    pass
            except KeyboardInterrupt:
                deadline.at = min(latest, time.monotonic() + RESTART_SECONDS + 2 * reserve)
                self._confirm(time.monotonic() - started)
                raise
            deadline.at = latest
            self._confirm(time.monotonic() - started)
            more = more and time.monotonic() < last

    @property
    def _trials(self) -> int:
        return sum(task.trials for task in self._tasks)

    def failures(self) -> dict[str, int]:
        return dict(collections.Counter(self._failures))

    def kernels(self) -> tuple[KernelReport, ...]:
        return tuple(
            KernelReport(
                t.use.names,
                t.trials,
                t.kept != t.search.start,
                t.use.schedule,
                t.kept_schedule,
                t.seconds,
                t.kept_seconds,
            )
            for t in self._tasks
        )

    def _build_network(self, changed: list[_Task]) -> Network:
        choices = records.choices(self._records, self.machine)
        choices |= {records.workload_of(task.definition): task.search.best for task in changed}
        arguments = self._portable, dict(self.shapes), self.machine, self.fused, choices
        return self.crew.build(math.inf, build_network, *arguments)

    def _profile(self) -> bool:
        try:
            self._network = network = self._build_network([])
            if not network.uses:
                return False
            started = time.monotonic()
            times = self.crew.measure(Job((network.routine,), self.machine.threads, *PROFILE), math.inf)
        except TimedOut:
            self.notes.append("The budget ended before the network was built and profiled.")
            return False
        except Failed as failure:
            raise ToolchainError(f"cannot profile the network: {failure}") from None
        # Other work on the machine only ever adds time.
        profile, experience = np.quantile(times[0], 0.25, axis=0), Experience()
        chosen = records.chooser(records.choices(self._records, self.machine))
        for number, (definition, use) in enumerate(network.uses.items()):
            search = Search(definition, self.machine, chosen(definition), self.seed + number, experience)
            seconds = float(profile[list(use.calls)].sum())
            self._tasks.append(_Task(definition, use, seconds, search, search.start, use.schedule, seconds))
        self._footprint = sum(buffer.nbytes for buffer in network.routine.buffers)
        # Up to two passes, each of which lowers one network, and loads and times two.
        loading = min(time.monotonic() - started, 2)
        timing = max(WHOLE[1], 3 * WHOLE[0] * float(profile.sum()))
        self._reserve = 2 * (0.04 * len(network.uses) + loading + timing)
        return True

    def _try_some(self) -> bool:
        """Try a candidate for each of a few kernels. False if there is nothing more to do."""
        started, batch = time.monotonic(), list[tuple[_Task, Choice]]()
        room = min(TRIALS_PER_BUILDER * self.crew.width, self.max_trials - self._trials)
        while len(batch) < room and (waiting := [task for task in self._tasks if not task.exhausted]):
            task = max(waiting, key=lambda task: task.priority)
            if (choice := task.search.propose(records.similar(self._records, task.definition))) is None:
                task.exhausted = True
            else:
                task.trials += 1
                batch.append((task, choice))
        self._try(batch)
        for task, _ in batch:
            task.spent += (time.monotonic() - started) / len(batch)
        self.on_progress(self._trials)
        return bool(batch) and self.crew.has_runners

    def _try(self, batch: list[tuple[_Task, Choice]]) -> None:
        # All are built before any is timed, since a build would disturb the timing.
        built = self.crew.each(lambda trial: self._build(*trial), batch)
        for task, _ in batch:
            task.trials -= 1  # each counts again once it has been judged
        by_task = collections.defaultdict[_Task, list[tuple[Choice, Routine] | Failed]](list)
        for (task, _), candidate in zip(batch, built, strict=True):
            by_task[task].append(candidate)
        self.crew.each(lambda task: [self._judge(task, each) for each in by_task[task]], list(by_task))

    def _build(self, task: _Task, choice: Choice) -> tuple[Choice, Routine]:
        def build(choice: Choice | None) -> Routine:
            arguments = task.definition, self.machine, choice, task.use.weights
            return self.crew.build(BUILD_SECONDS, build_kernel, *arguments)

        try:
            task.champion = task.champion or build(task.search.best)
            task.reference = task.reference or build(None)
        except Failed:
            task.exhausted = True  # no candidate could be judged
            raise
        task.is_new(task.champion)
        if choice == NEW_TRACE:
            request = task.definition, self.machine.threads, *task.search.trace_request()
            if (traced := self.crew.build(BUILD_SECONDS, proposals.propose, *request)) is None:
                task.search.wants_traces = False
                raise _NothingNew
            choice = traced
            task.search.proposed.add(choice)
        return choice, build(choice)

    def _judge(self, task: _Task, built: tuple[Choice, Routine] | Failed) -> None:
        try:
            if isinstance(built, Failed):
                raise built
            choice, candidate = built
            if not task.is_new(candidate):
                return
            ratio = self._race(task, candidate)
        except (Lost, _NothingNew):
            return
        except Failed as failure:
            if isinstance(failure, TimedOut) and self.crew.deadline.left <= 0:
                return  # the budget stopped it
            self._failures.append(str(failure).splitlines()[0])
        else:
            search = task.search
            search.learn(choice, ratio * search.costs[search.best])
            if ratio < MARGIN:
                search.best, task.champion = choice, candidate
                self._keep({task: search.costs[choice]}, confirmed=False)
        task.trials += 1

    def _race(self, task: _Task, candidate: Routine) -> float:
        """Check a candidate, and return its time over the champion's."""
        assert task.champion is not None
        # Time to load, for the reference at half a GFLOP/s, and for every round of a slow candidate.
        flops, each = dims.typical(task.definition.flops), task.seconds / len(task.use.names)
        limit = self.trial_seconds or 4 + flops / 5e8 + 100 * each
        elements = dims.typical_volume(task.definition.output.shape)
        routines, threads = (task.champion, candidate), self.machine.threads
        job = Job(routines, threads, *TRIAL, task.reference, elements, self._footprint)
        before, after = (np.sum(rounds, axis=1).min() for rounds in self.crew.measure(job, limit))
        if (ratio := float(ratios(before, after))) >= MARGIN:
            return ratio
        # The best of many trials is the luckiest too, so its first time does not count.
        again = dataclasses.replace(job, rounds=AGAIN[0], seconds=AGAIN[1])
        before, after = (np.sum(rounds, axis=1) for rounds in self.crew.measure(again, limit))
        return float(np.median(ratios(before, after)))

    def _keep(self, costs: dict[_Task, float], confirmed: bool) -> None:
        new = [
            records.Record.of(task.definition, self.machine, task.search.best, 1 / cost, confirmed)
            for task, cost in costs.items()
        ]
        records.append(self.path, new)
        self._records.extend(new)

    def _confirm(self, searched: float) -> None:
        """Time the network with the winners. Those that lose in it get left out of a second pass."""
        winners, passed = [task for task in self._tasks if task.search.best != task.kept], None
        if not winners:
            return
        note = "The network was not clearly faster with the winners, so none is used."
        try:
            for _ in range(2):
                network = self._build_network(winners)
                seconds = min(max(WHOLE[1], CONFIRMING_SHARE * searched), self.crew.deadline.left / 4)
                job = Job((self._network.routine, network.routine), self.machine.threads, WHOLE[0], seconds)
                comparison = Comparison(self._network, network, self.crew.measure(job, math.inf))
                costs = {task: comparison.ratio(task.definition) for task in winners}
                if comparison.is_faster([task.definition for task in winners]):
                    passed = network, costs
                held = [task for task in winners if costs[task] < MARGIN_IN_NETWORK]
                if not held or (passed and held == winners):
                    break
                winners = held
        except Failed as failure:
            note = f"The winners could not be confirmed ({failure}). The next tuning starts from them."
        if passed is None:
            self.notes.append(note)
            return
        self._network, costs = passed
        self._keep(costs, confirmed=True)
        for task, cost in costs.items():
            use = self._network.uses.get(task.definition, task.use)
            task.kept, task.kept_schedule = task.search.best, use.schedule
            task.kept_seconds *= cost


def _portable(snapshot: Snapshot) -> Snapshot:
    """Without the user's objects, which may not pickle. Lowering only asks if an allocator is a function."""

    def allocator(given: Any) -> Any:
        return np.empty if callable(given) else given

    plain = {
        handle: dataclasses.replace(record, filter=None, allocator=allocator(record.allocator))
        for handle, record in snapshot.records.items()
    }
    return dataclasses.replace(snapshot, records=plain)
