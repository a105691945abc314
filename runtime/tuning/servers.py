"""TVM's RPC tracker, and its server with the functions that tuning and remote Metal sessions call."""

import functools
import json
import math
import multiprocessing
import pickle
from typing import Any

import tvm_ffi
from tvm.rpc.server import PopenRPCServerState

from tilery.dsl.errors import TileryError, ToolchainError
from tilery.runtime import backends
from tilery.runtime.metal import remote
from tilery.runtime.selection import select
from tilery.runtime.system import native
from tilery.runtime.system.allowance import usable_cores
from tilery.runtime.tuning.runners import LocalRunner
from tilery.runtime.workers.jobs import JOB_VERSION
from tilery.runtime.workers.worker import Deadline, Failed, TimedOut


@functools.cache
def _runner() -> LocalRunner:
    """This RPC session's worker. Candidates run there, so that none can take the server down."""
    return LocalRunner(Deadline())


def _describe(text: str) -> str:
    """The JSON of the machine that a tuner's request selects here, or of why it is refused."""
    request = json.loads(text)
    if request["version"] != JOB_VERSION:
        return json.dumps({"error": "it has another version of Tilery"})
    worker = _runner().worker
    try:
        backend = backends.for_target(request["target"]).backend()
    except TileryError as error:
        return json.dumps({"error": str(error)})
    # The server forks for each session, so a backend that cannot open after a fork opens in the worker.
    return _machine(request) if backend.opens_after_fork else worker.call(math.inf, _machine, request)


def _machine(request: dict[str, Any]) -> str:
    try:
        backend = select(request["target"], request["threads"] or usable_cores(), False).backend
    except TileryError as error:
        return json.dumps({"error": str(error)})
    return json.dumps(backend.machine.portable_fields())


def _measure(job: bytes, seconds: float) -> str:
    try:
        # A job is machine code to run, so unpickling it trusts the client no further.
        return json.dumps({"times": _runner().measure(pickle.loads(job), seconds)})
    except Failed as failure:
        return json.dumps({"error": str(failure), "timed_out": isinstance(failure, TimedOut)})


def _metal(request: bytes) -> bytearray:
    return bytearray(_runner().worker.call(math.inf, remote.serve, bytes(request)))


def _listening(start: Any, host: str, ports: range, **options: Any) -> Any:
    try:
        return start(host, ports.start, ports.stop, silent=True, **options)
    except (OSError, ValueError, OverflowError) as error:
        raise ToolchainError(f"cannot listen on {host}:{ports.start}: {error}") from None


def start_tracker(host: str, ports: range) -> int:
    """Serve in a thread, on the first of `ports` that is free, and return that."""
    try:
        from tvm.rpc.tracker import PopenTrackerServerState
    except ImportError:
        raise ToolchainError("the tracker needs tornado. Run: pip install 'tilery[tune]'") from None
    return int(_listening(PopenTrackerServerState, host, ports).port)


def start_server(host: str, ports: range, tracker: tuple[str, int], key: str) -> int:
    """Serve in a thread, on the first of `ports` that is free, and return that."""
    native.core()  # built now, and not out of a client's budget
    for row in backends.TABLE:
        row.backend()  # imported now, likewise
    multiprocessing.set_start_method("fork", force=True)  # sessions inherit the functions
    tvm_ffi.register_global_func("tilery.describe", _describe)
    tvm_ffi.register_global_func("tilery.measure", _measure)
    tvm_ffi.register_global_func("tilery.metal", _metal)
    return int(_listening(PopenRPCServerState, host, ports, tracker_addr=tracker, key=key).port)
