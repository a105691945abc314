"""The processes that work for one tuning run."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from tilery.runtime.tuning.runners import LocalRunner, Lost, Runner
from tilery.runtime.workers.jobs import Job, Times
from tilery.runtime.workers.worker import Deadline, Failed, Worker

Item = TypeVar("Item")
Result = TypeVar("Result")

TICK_SECONDS = 0.25


class Crew:
    """The pools of worker processes: builders compile candidates, and runners time them.

    A thread borrows one for each call. Nothing that they do outlasts `deadline`.
    """

    def __init__(self, builders: int, deadline: Deadline) -> None:
        self.deadline, self.lost = deadline, list[Runner]()
        self._builders = [Worker("tilery.runtime.tuning.routines", deadline) for _ in range(builders)]
        self.tick: Callable[[], None] = lambda: None
        """Called now and then while `each` waits."""
        self._runners: list[Runner] = []
        self._idle_builders = queue.LifoQueue[Worker]()  # the last one used has the most in its caches
        self._idle_runners = queue.Queue[Runner | None]()
        for builder in self._builders:
            self._idle_builders.put(builder)

    def add(self, runner: Runner) -> None:
        self._runners.append(runner)
        self._idle_runners.put(runner)

    @property
    def width(self) -> int:
        """How many candidates to work on at once."""
        return max(len(self._builders), len(self._runners) - len(self.lost))

    @property
    def is_local(self) -> bool:
        return all(isinstance(runner, LocalRunner) for runner in self._runners)

    @property
    def has_runners(self) -> bool:
        return len(self.lost) < len(self._runners)

    def build(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` in the next idle builder, with a time limit."""
        builder = self._idle_builders.get()
        try:
            return builder.call(seconds, function, *arguments)
        finally:
            self._idle_builders.put(builder)

    def measure(self, job: Job, seconds: float) -> Times:
        """Run a job on the next idle runner. If its machine is lost, another takes the job."""
        while runner := self._idle_runners.get():
            idle: Runner | None = runner
            try:
                return runner.measure(job, seconds)
            except Lost:
                idle = None
                self.lost.append(runner)
                runner.worker.kill()
            finally:
                if idle or not self.has_runners:  # None wakes the threads that wait
                    self._idle_runners.put(idle)
        self._idle_runners.put(None)
        raise Lost("no server is left")

    def each(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result | Failed]:
        """The function's result or its failure for each item, with a thread for each."""

        def attempt(item: Item) -> Result | Failed:
            try:
                return function(item)
            except Failed as failure:
                return failure

        with ThreadPoolExecutor(max(len(items), 1), "tilery-tune") as threads:
            try:
                attempts = [threads.submit(attempt, item) for item in items]
                while wait(attempts, TICK_SECONDS).not_done:
                    self.tick()
                self.tick()
                return [each.result() for each in attempts]
            except BaseException:  # an interrupt must not wait for the calls under way
                self.deadline.at = 0
                raise

    def all(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """As `each`, but it raises the first failure."""
        results = []
        for outcome in self.each(function, items):
            if isinstance(outcome, Failed):
                raise outcome
            results.append(outcome)
        return results

    def close(self) -> None:
        for worker in (*self._builders, *(runner.worker for runner in self._runners)):
            worker.close()
