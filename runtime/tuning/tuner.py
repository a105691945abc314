"""One tuning run: profile the network, try candidates where its time is, and keep the winners."""

import collections
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tilery.dsl.errors import ToolchainError
from tilery.dsl.snapshot import Snapshot
from tilery.runtime.resizing import Shapes
from tilery.runtime.tuning.comparison import Timed, ratio
from tilery.runtime.tuning.confirmation import Changes, Confirmation
from tilery.runtime.tuning.crew import Crew
from tilery.runtime.tuning.fusions import FusionSearch
from tilery.runtime.tuning.report import KernelReport
from tilery.runtime.tuning.routines import Network, build_network
from tilery.runtime.tuning.trials import Task, Trials
from tilery.runtime.workers.jobs import Job
from tilery.runtime.workers.worker import Failed, TimedOut
from tilery.schedules.common.knobs import Choice, is_traced
from tilery.schedules.machine import Machine
from tilery.schedules.tuning import records
from tilery.schedules.tuning.fusions import Site
from tilery.schedules.tuning.model import CostModel
from tilery.schedules.tuning.search import Search

PROFILE = 3, 0.3
"""The least rounds and seconds."""
TRIALS_PER_BUILDER = 3
"""In one batch. Builds differ in length, and with one each the builders would wait for the slowest."""
LOWERING_SECONDS = 0.02
"""For each kernel of a network."""
FIRST_STAGE_SECONDS, LONGEST_STAGE_SECONDS = 30.0, 240.0
"""A run confirms its winners after stages that double, so that an interrupt or a kill loses little."""
FUSION_SHARE = 0.3
"""Of the budget, at most. Fusion comes first, since it decides which kernels there are."""
_NOT_FASTER = "The network was not clearly faster with the winners"
MOST_TRIALS_KEPT = 4000
"""For one machine. Every process that compiles reads the records, and the cost model needs no more."""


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
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._portable = self.snapshot.without_user_objects()
        self._records = records.usable(records.read(self.path), self.machine)
        self._choices = records.choices(self._records, self.machine)
        self._tasks: list[Task] = []
        self._stopped = False
        self._confirmation: Confirmation | None = None
        self._trials = Trials(self.crew, self.machine, 0, self.trial_seconds, self._note_winner)

    def run(self, end: float) -> None:
        """Aim to finish by `end`. The crew's deadline, a little later, cuts short what overruns."""
        if self.machine.is_emulated:
            self.notes.append(
                "There is no device, so candidates are ranked by a roofline estimate for an M1, from the "
                "emulator's counts. These times are estimates, not measurements. Nothing is recorded."
            )
        self._search(end)
        if self._tasks:
            self._record_trials()
            seconds = sum(task.kept_seconds for task in self._tasks)
            self._record([records.of_run(self.snapshot, self.shapes, self.machine, seconds)])

    def _search(self, end: float) -> None:
        deadline, latest = self.crew.deadline, self.crew.deadline.at
        if (confirmation := self._profile(end)) is None:
            return
        stage = FIRST_STAGE_SECONDS
        while True:
            started = time.monotonic()
            # A stage takes in what would be too short for another.
            stage = end - started if end - started < 1.5 * stage else stage
            reserve = confirmation.seconds(stage)
            # A short search may leave its confirmation to the time between the end and the deadline.
            last = min(max(end - reserve, (started + end) / 2), latest - 1.25 * reserve)
            if last <= started:
                if not self.trials:
                    self.notes.append("The budget ended before there was time to try and confirm candidates.")
                return
            stop, deadline.at = min(last, started + stage), latest - 1.1 * reserve
            while (more := not self._stopped and self._try_some()) and time.monotonic() < stop:
                pass
            deadline.at = latest
            self._confirm(confirmation, time.monotonic() - started)
            if not more or time.monotonic() >= last:
                return
            stage = min(2 * stage, LONGEST_STAGE_SECONDS)

    def stop(self) -> None:
        """End the search after the trials under way. What it found is still confirmed."""
        if not self._stopped:
            self._stopped = True
            self.notes.append("The search was stopped.")

    @property
    def estimate(self) -> float:
        """The seconds of a run with each kernel's best so far."""
        return sum(task.seconds * task.search.costs[task.search.best] for task in self._tasks)

    @property
    def trials(self) -> int:
        return sum(task.trials for task in self._tasks)

    @property
    def uncertainty(self) -> float:
        """Of the network's speed-up."""
        kernels = self.kernels()
        before, after = sum(k.seconds_before for k in kernels), sum(k.seconds_after for k in kernels)
        return math.hypot(*self._confirmation.spreads) * ratio(after, before) if self._confirmation else 0.0

    def failures(self) -> dict[str, int]:
        return dict(collections.Counter(self._trials.failures))

    def kernels(self) -> tuple[KernelReport, ...]:
        return tuple(task.report() for task in self._tasks)

    def _build_network(self, changes: Changes) -> Network:
        return self._build_with({records.workload_of(task.definition): c for task, c in changes.items()})

    def _build_with(self, choices: Mapping[str, Choice]) -> Network:
        arguments = self._portable, dict(self.shapes), self.machine, self.fused, {**self._choices, **choices}
        return self.crew.build(math.inf, build_network, *arguments)

    def _profile(self, end: float) -> Confirmation | None:
        crew, threads = self.crew, self.machine.threads
        try:
            (network,) = crew.all(self._build_network, [{}])
            if not network.uses:
                return None
            started = time.monotonic()
            job = Job((network.routine,), threads, *PROFILE)
            ((times,),) = crew.all(lambda job: crew.measure(job, math.inf), [job])
        except TimedOut:
            self.notes.append("The budget ended before the network was built and profiled.")
            return None
        except Failed as failure:
            raise ToolchainError(f"cannot profile the network: {failure}") from None
        # The first load may also wait for the runner to start, which no later one does.
        loading = min(max(time.monotonic() - started - np.sum(times), 0), 1) / 2
        if self.machine.is_emulated:  # each load compiles and runs it, which the estimates do not show
            loading = time.monotonic() - started
        run_seconds = float(np.median(np.sum(times, axis=1)))
        overhead = LOWERING_SECONDS * len(network.uses) + float(loading)
        self._confirmation = Confirmation(crew, threads, self._build_network, run_seconds, overhead)
        self._make_tasks(Timed(network, times), network)
        self._try_fusions(network, self._confirmation, end)
        return self._confirmation

    def _make_tasks(self, profile: Timed, network: Network) -> None:
        model, chosen = CostModel(self._records), records.chooser(self._choices)
        self._tasks = []
        for number, (definition, use) in enumerate(network.uses.items()):
            # With more records comes another order, so that tuning again does not just repeat the trials.
            seed = hash((self.seed, number, len(self._records)))
            search = Search(definition, self.machine, chosen(definition), seed, model)
            seconds = profile.seconds(definition)
            self._tasks.append(Task(definition, use, seconds, search, search.start, use.schedule, seconds))
        self._trials.footprint = sum(buffer.nbytes for buffer in network.routine.buffers)

    def _try_fusions(self, network: Network, confirmation: Confirmation, end: float) -> None:
        kept: list[Site] = []

        def keep(site: Site, cost: float, profile: Timed) -> None:
            self._record([records.of_flip(site, self.machine, cost)])
            self._choices[site.key] = site.flipped
            kept.append(site)
            self._make_tasks(profile, search.network)
            for task in self._tasks:
                task.regrouped = search.regrouped.get(task.definition)

        search = FusionSearch(network, self.machine, confirmation, self._build_with, keep)
        stop = time.monotonic() + FUSION_SHARE * (end - time.monotonic())
        while not self._stopped and len(search.tried) < self.max_trials and search.try_one(stop):
            pass
        self._trials.failures += search.failures
        if search.tried:
            self.notes.append(
                f"Another fusion or layout was tried at {len(search.tried)} site(s); {len(kept)} gained."
            )

    def _try_some(self) -> bool:
        """Try a few candidates. False if there is nothing more to do."""
        batch = list[tuple[Task, Choice]]()
        room = min(TRIALS_PER_BUILDER * self.crew.width, self.max_trials - self.trials)
        while len(batch) < room and (waiting := [task for task in self._tasks if not task.exhausted]):
            task = max(waiting, key=lambda task: task.priority)
            if (choice := task.search.propose(records.similar(self._records, task.definition))) is None:
                task.exhausted = True
            else:
                task.proposals += 1
                batch.append((task, choice))
        self._trials.run(batch)
        return bool(batch) and self.crew.has_runners

    def _note_winner(self, task: Task) -> None:
        """Similar kernels try it next, and so does a later run if this one is killed."""
        task.exhausted = False  # it has new neighbours
        best = task.search.best
        self._record([records.Record.of(task.definition, self.machine, best, task.search.costs[best], False)])

    def _record_trials(self) -> None:
        """For the cost model of later runs."""
        room = MOST_TRIALS_KEPT - sum(len(group) for _, group in records.trial_groups(self._records))
        new: list[records.Record] = []
        for task in self._tasks:
            costs = {choice: cost for choice, cost in task.search.costs.items() if not is_traced(choice)}
            if 1 < len(costs) <= room - len(new):
                new += records.of_trials(task.definition, self.machine, costs)
        self._record(new)

    def _record(self, new: list[records.Record]) -> None:
        if not self.machine.is_emulated:
            records.append(self.path, new)
        self._records.extend(new)

    def _confirm(self, confirmation: Confirmation, searched: float) -> None:
        try:
            gains = confirmation.run(self._tasks, searched)
        except Failed as failure:
            self.notes.append(f"The winners could not be confirmed ({failure}). The next tuning tries them.")
            return
        if not gains:
            if gains is not None and all(task.kept == task.search.start for task in self._tasks):
                self.notes[:] = [note for note in self.notes if not note.startswith(_NOT_FASTER)]
                cost, error = confirmation.rejected or (0, 0)
                figure = f" ({1 / cost:.3f} ± {error / cost:.3f}×)" if cost else ""
                self.notes.append(f"{_NOT_FASTER}{figure}, so none is used.")
            return
        self.notes[:] = [note for note in self.notes if not note.startswith(_NOT_FASTER)]
        new = [
            records.Record.of(t.definition, self.machine, g.choice, g.cost, True) for t, g in gains.items()
        ]
        self._record(new)
        self._choices |= {record.workload: record.choice for record in new}
        for task, gain in gains.items():
            task.kept, task.kept_schedule = gain.choice, gain.schedule
            task.kept_seconds *= gain.cost
            task.error = math.hypot(task.error, gain.spread / gain.cost)
