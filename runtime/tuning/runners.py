"""The machines that measure jobs."""

from typing import Protocol

from tilery.runtime.tuning import measurement
from tilery.runtime.workers.jobs import Job, Times
from tilery.runtime.workers.worker import Deadline, Failed, Worker


class Lost(Failed):
    """A machine has gone away, through no fault of the job."""


class Runner(Protocol):
    """Where jobs are measured: in a worker here, or through one on a server."""

    worker: Worker

    def measure(self, job: Job, seconds: float) -> Times:
        """The job's times within `seconds`, or `Failed`."""


class LocalRunner:
    def __init__(self, deadline: Deadline) -> None:
        self.worker = Worker("tilery.runtime.system.native:core", deadline)  # which a cold cache must build

    def measure(self, job: Job, seconds: float) -> Times:
        return self.worker.call(seconds, measurement.measure, job)
