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
from tilery.runtime.tuning.crew import Crew
from tilery.runtime.tuning.jobs import Job, Routine, Times
from tilery.runtime.tuning.report import KernelReport
from tilery.runtime.tuning.routines import Network, Use, build_kernel, build_network
from tilery.runtime.tuning.runners import Lost
from tilery.runtime.tuning.worker import Failed, TimedOut
from tilery.schedules.cpu.knobs import Choice
from tilery.schedules.cpu.machine import Machine
from tilery.schedules.definition import Definition
from tilery.schedules.tuning import proposals, records
from tilery.schedules.tuning.search import NEW_TRACE, Search

MARGIN = 0.98
"""A candidate must cost less than this share of the best so far. Smaller gains are mostly noise."""
CERTAINTY = 2.0
"""By how many standard deviations the rounds that a network wins must exceed a coin's."""
TRIAL, AGAIN, WHOLE = (3, 0.02), (7, 0.08), (8, 0.5)
"""The least rounds and seconds for a candidate, for one that seems to win, and for a network."""
BUILD_SECONDS = 20.0
STAGE_SECONDS = 120.0
"""A long run confirms its winners this often, so that a kill loses little."""


class _UsedUp(Failed):
    """MetaSchedule has nothing new to propose."""


@dataclass(eq=False)
class _Task:
    """One kernel's tuning. Costs are relative to `baseline`, the kernel as it was at the start."""

    definition: Definition
    use: Use
    seconds: float
    search: Search
    best: Choice
    kept: Choice
    """What sessions use."""
    kept_schedule: str
    kept_seconds: float
    baseline: Routine | None = None
    reference: Routine | None = None
    trials: int = 0
    spent: float = 0.0
    exhausted: bool = False

    @property
    def priority(self) -> float:
        """Effort goes to each kernel in proportion to its time."""
        return self.seconds * self.search.costs[self.best] / (self.spent + 0.2 * (self.trials + 1))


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
    failures: collections.Counter[str] = field(default_factory=collections.Counter)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._portable = _portable(self.snapshot)
        self._records = records.usable(records.read(self.path), self.machine)
        self._tasks: list[_Task] = []
        self._confirm_seconds = 0.0

    def run(self, end: float) -> None:
        """Aim to finish by `end`. The crew's deadline, a little later, cuts short what overruns."""
        deadline = self.crew.deadline
        if not self._profile():
            return
        while True:
            # The search leaves the confirmation its time. A short one fits between the end and the deadline.
            last = min(end, deadline - self._confirm_seconds)
            stop = min(last, time.monotonic() + STAGE_SECONDS)
            self.crew.deadline = min(deadline - self._confirm_seconds / 2, stop + 2)
            try:
                while time.monotonic() < stop and self._try_some():
                    pass
            except KeyboardInterrupt:
                self.crew.deadline = min(deadline, time.monotonic() + 10 + 4 * self._confirm_seconds)
                self._confirm()
                raise
            more = stop < last and time.monotonic() >= stop
            self.crew.deadline = deadline
            self._confirm()
            if not more:
                return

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
        choices |= {records.workload_of(task.definition): task.best for task in changed}
        arguments = self._portable, dict(self.shapes), self.machine, self.fused, choices
        return self.crew.build(math.inf, build_network, *arguments)

    def _profile(self) -> bool:
        try:
            self._network = network = self._build_network([])
            if not network.uses:
                return False
            started = time.monotonic()
            times = self.crew.measure(Job((network.routine,), self.machine.threads, 3, 0.1), math.inf)
        except TimedOut:
            self.notes.append("The budget ended before the network was built and profiled.")
            return False
        except Failed as failure:
            raise ToolchainError(f"cannot profile the network: {failure}") from None
        profile, choices = np.median(times[0], axis=0), records.choices(self._records, self.machine)
        for number, (definition, use) in enumerate(network.uses.items()):
            choice, seconds = records.chooser(choices)(definition), float(profile[list(use.calls)].sum())
            search = Search(definition, self.machine, choice, self.seed + number)
            start = search.start
            self._tasks.append(_Task(definition, use, seconds, search, start, start, use.schedule, seconds))
        self._footprint = sum(buffer.nbytes for buffer in network.routine.buffers)
        # Up to two passes, each of which lowers one network, and loads and times two.
        loading, timing = time.monotonic() - started, max(WHOLE[1], 4 * WHOLE[0] * float(profile.sum()))
        self._confirm_seconds = 2 * (0.04 * len(network.routine.calls) + min(loading, 2) + timing)
        return True

    def _try_some(self) -> bool:
        """Try a candidate for each of a few kernels. False if there is nothing more to do."""
        started, batch = time.monotonic(), list[tuple[_Task, Choice]]()
        room = min(self.crew.width, self.max_trials - sum(task.trials for task in self._tasks))
        while len(batch) < room and (waiting := [task for task in self._tasks if not task.exhausted]):
            task = max(waiting, key=lambda task: task.priority)
            if (choice := task.search.propose(records.similar(self._records, task.definition))) is None:
                task.exhausted = True
            else:
                task.trials += 1
                batch.append((task, choice))
        # All are built before any is timed, since a build would disturb the timing.
        built = self.crew.each(lambda trial: self._build(*trial), batch)
        outcomes = self.crew.each(lambda n: self._cost(batch[n][0], built[n]), range(len(batch)))
        for (task, _), outcome in zip(batch, outcomes, strict=True):
            task.spent += (time.monotonic() - started) / len(batch)
            if isinstance(outcome, Lost | _UsedUp) or (isinstance(outcome, TimedOut) and self._is_late()):
                task.trials -= 1
            elif isinstance(outcome, Failed):
                self.failures[str(outcome).splitlines()[0]] += 1
            else:
                choice, cost = outcome
                task.search.costs[choice] = cost
                if cost < MARGIN * task.search.costs[task.best]:
                    task.best = choice
                    self._keep([task], confirmed=False)
        self.on_progress(sum(task.trials for task in self._tasks))
        return bool(batch) and self.crew.has_runners

    def _is_late(self) -> bool:
        return time.monotonic() >= self.crew.deadline

    def _build(self, task: _Task, choice: Choice) -> tuple[Choice, Routine]:
        def build(choice: Choice | None) -> Routine:
            arguments = task.definition, self.machine, choice, task.use.weights
            return self.crew.build(BUILD_SECONDS, build_kernel, *arguments)

        try:
            task.baseline = task.baseline or build(task.search.start)
            task.reference = task.reference or build(None)
        except Failed:
            task.exhausted = True  # no candidate could be judged
            raise
        if choice == NEW_TRACE:
            request = task.definition, self.machine.threads, *task.search.trace_request()
            if (traced := self.crew.build(BUILD_SECONDS, proposals.propose, *request)) is None:
                task.search.wants_traces = False
                raise _UsedUp
            choice = traced
            task.search.proposed.add(choice)
        return choice, build(choice)

    def _cost(self, task: _Task, built: tuple[Choice, Routine] | Failed) -> tuple[Choice, float]:
        if isinstance(built, Failed):
            raise built
        choice, candidate = built
        assert task.baseline is not None
        # Time to start, for the reference at half a GFLOP/s, and for every round of a slow candidate.
        flops, each = dims.typical(task.definition.flops), task.seconds / len(task.use.names)
        limit = self.trial_seconds or 4 + flops / 5e8 + 100 * each
        elements = dims.typical_volume(task.definition.output.shape)
        routines, threads = (task.baseline, candidate), self.machine.threads
        job = Job(routines, threads, *TRIAL, task.reference, elements, self._footprint)
        cost = float(np.median(_ratios(self.crew.measure(job, limit))))
        if cost < MARGIN * task.search.costs[task.best]:
            # The best of many trials is the luckiest too, so its first time does not count.
            again = dataclasses.replace(job, rounds=AGAIN[0], seconds=AGAIN[1])
            cost = float(np.median(_ratios(self.crew.measure(again, limit))))
        return choice, cost

    def _keep(self, tasks: list[_Task], confirmed: bool) -> None:
        new = [
            records.Record.of(t.definition, self.machine, t.best, 1 / t.search.costs[t.best], confirmed)
            for t in tasks
        ]
        records.append(self.path, new)
        self._records += new

    def _confirm(self) -> None:
        """Time the network with the winners. Those that lose in it get left out of a second pass."""
        winners, passed = [task for task in self._tasks if task.best != task.kept], None
        if not winners:
            return
        note = "The network was not clearly faster with the winners, so none is used."
        try:
            for _ in range(2):
                network = self._build_network(winners)
                job = Job((self._network.routine, network.routine), self.machine.threads, *WHOLE)
                times = self.crew.measure(job, math.inf)
                gains = {t: self._ratio_within(t, network, times) for t in winners}
                if is_faster(_ratios(times)):
                    passed = winners, network, gains
                held = [task for task in winners if gains[task] < MARGIN]
                if not held or (passed and held == winners):
                    break
                winners = held
        except Failed as failure:
            note = f"The winners could not be confirmed ({failure}). The next tuning starts from them."
        if passed is None:
            self.notes.append(note)
            return
        winners, self._network, gains = passed
        self._keep(winners, confirmed=True)
        for task in winners:
            use = self._network.uses.get(task.definition, task.use)
            task.kept, task.kept_schedule = task.best, use.schedule
            task.kept_seconds *= gains[task]

    def _ratio_within(self, task: _Task, network: Network, times: Times) -> float:
        uses = [each.uses.get(task.definition) for each in (self._network, network)]
        if uses[0] is None or uses[1] is None:  # it has become part of another kernel's packing
            return 1.0
        before, after = np.array(times[0])[:, uses[0].calls], np.array(times[1])[:, uses[1].calls]
        return float(np.median(_ratios([before.tolist(), after.tolist()])))


def _ratios(times: Times) -> np.ndarray:
    """The second routine's time over the first's, for each round."""
    before, after = (np.maximum(np.sum(rounds, axis=1), 1e-9) for rounds in times)
    return np.asarray(after / before)


def is_faster(ratios: np.ndarray) -> bool:
    """A sign test, which an outlier cannot sway."""
    return bool((ratios < 1).sum() >= (len(ratios) + CERTAINTY * math.sqrt(len(ratios))) / 2)


def _portable(snapshot: Snapshot) -> Snapshot:
    """Without the user's objects, which may not pickle. Lowering only asks if an allocator is a function."""

    def allocator(given: Any) -> Any:
        return np.empty if callable(given) else given

    plain = {
        handle: dataclasses.replace(record, filter=None, allocator=allocator(record.allocator))
        for handle, record in snapshot.records.items()
    }
    return dataclasses.replace(snapshot, records=plain)
