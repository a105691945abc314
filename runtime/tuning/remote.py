"""Measuring on other machines, through TVM's RPC tracker.

TVM's client has no time limits of its own, so each connection lives in a worker.
"""

import json
import math
import pickle
from typing import Any

from tilery.dsl.errors import ArgumentError, ToolchainError
from tilery.runtime import backends
from tilery.runtime.config import SessionConfig
from tilery.runtime.tuning.crew import Crew
from tilery.runtime.tuning.runners import Lost
from tilery.runtime.workers.farm import Farm
from tilery.runtime.workers.jobs import JOB_VERSION, Job, Times
from tilery.runtime.workers.worker import Deadline, Failed, TimedOut, Worker
from tilery.schedules.machine import Machine

SILENT_SECONDS = 20.0
"""A server that is this late with a reply is lost. It allows for starting a worker there."""


_sessions: dict[Farm, tuple[Any, dict[str, Any]]] = {}


def _attach(farm: Farm) -> dict[str, Any]:
    """In a worker: hold a server for as long as the worker lives, and return its machine's description."""
    if farm not in _sessions:
        session = farm.request_server()
        _sessions[farm] = session, json.loads(session.get_function("tilery.describe")(farm.request))
    return _sessions[farm][1]


def _measure(farm: Farm, description: dict[str, Any], job: Job, seconds: float) -> dict[str, Any]:
    if _attach(farm) != description:
        raise Failed("another kind of machine has taken the server's place")
    function = _sessions[farm][0].get_function("tilery.measure")
    return dict(json.loads(function(bytearray(pickle.dumps(job)), seconds)))


class RemoteRunner:
    """A `Runner` that measures on one server of a farm."""

    def __init__(self, farm: Farm, deadline: Deadline) -> None:
        self.farm, self.worker = farm, Worker(__name__, deadline)
        self.description: dict[str, Any] = {}

    def measure(self, job: Job, seconds: float) -> Times:
        # The server keeps the limit, so that a candidate which hangs does not end the session.
        seconds = min(seconds, self.worker.deadline.left)
        try:
            reply = self.worker.call(
                seconds + SILENT_SECONDS, _measure, self.farm, self.description, job, seconds
            )
        except Failed as failure:  # the job's own failures come in the reply
            if self.worker.deadline.left <= 0:
                raise TimedOut("no time was left") from None
            raise Lost(str(failure)) from None
        if "error" in reply:
            raise (TimedOut if reply["timed_out"] else Failed)(reply["error"])
        return list(reply["times"])


def enlist(crew: Crew, address: tuple[str, int], key: str, config: SessionConfig) -> Machine:
    """Give the crew a runner for each free server, and return their `Machine`, on which all must agree."""
    request = {"version": JOB_VERSION, "target": config.target, "threads": config.threads}
    farm = Farm(address, key, json.dumps(request))
    runners = [RemoteRunner(farm, crew.deadline)]
    crew.add(runners[0])

    def attach(runner: RemoteRunner) -> None:
        runner.description = runner.worker.call(math.inf, _attach, farm)

    try:
        count = runners[0].worker.call(math.inf, farm.free_servers)
        if not count:
            raise Failed("no server is free")
        for _ in range(count - 1):
            runners.append(RemoteRunner(farm, crew.deadline))
            crew.add(runners[-1])
        outcomes = crew.each(attach, runners)
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failed)]
        if len(failures) == len(runners):
            raise failures[0]
    except Failed as failure:
        raise ToolchainError(
            f"cannot tune with {farm}: {failure}. `tilery tracker` starts a tracker, "
            "and `tilery server` a server"
        ) from None
    first, *others = (runner.description for runner in runners if runner.description)
    for description in (first, *others):
        if "error" in description:
            raise ArgumentError(f"a server with {farm} refuses: {description['error']}")
        if description != first:
            raise ArgumentError(f"the servers with {farm} differ: {first}, {description}. Use a key for each")
    for runner in runners:
        runner.description = first
    return backends.for_target(config.target).backend().machine_type(**first)
