"""The commands `tracker`, `server` and `merge-records`. Only their handlers import TVM."""

import argparse
import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

from tilery.dsl.symbolic.lazy_tvm import hide_pytorch, require_tvm
from tilery.runtime.config import DEFAULT_KEY, checked_address, checked_key
from tilery.runtime.system.cache import records_file

LOOPBACK, TRACKER_PORT = "127.0.0.1", 9190
SERVER_PORTS = range(9091, 9190)


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the parsers. Each sets `handler`, a function of the arguments that may raise `TileryError`."""
    tracker = subparsers.add_parser("tracker", help="list the servers that tuning can measure on")
    tracker.add_argument("--port", type=int, default=TRACKER_PORT, help="default: %(default)s")
    tracker.set_defaults(handler=_tracker)

    server = subparsers.add_parser("server", help="measure kernels on this machine for a tuner")
    server.add_argument("--port", type=int, help=f"default: the first that is free from {SERVER_PORTS[0]}")
    server.add_argument("--tracker", default=f"{LOOPBACK}:{TRACKER_PORT}", help="default: %(default)s")
    server.add_argument("--key", default=DEFAULT_KEY, help="names this kind of machine; default: %(default)s")
    server.set_defaults(handler=_server)
    for command in (tracker, server):
        command.add_argument("--host", default=LOOPBACK, help="where to listen; default: %(default)s")

    merge = subparsers.add_parser("merge-records", help="add tuning records to this machine's")
    merge.add_argument("files", nargs="+", type=Path)
    merge.add_argument("--into", type=Path, help="default: the file that ty.compile reads")
    merge.set_defaults(handler=_merge)


def _merge(arguments: argparse.Namespace) -> None:
    from tilery.schedules.tuning import records

    destination = arguments.into or records_file()
    print(f"added {records.merge(arguments.files, destination)} record(s) to {destination}")


def _tracker(arguments: argparse.Namespace) -> None:
    _prepare(arguments.host)
    from tilery.runtime.tuning.servers import start_tracker

    _serve("tracker", arguments.host, start_tracker(arguments.host, _ports(arguments.port)))


def _server(arguments: argparse.Namespace) -> None:
    tracker, key = checked_address(arguments.tracker), checked_key(arguments.key)
    _prepare(arguments.host)
    from tilery.runtime.tuning.servers import start_server

    _serve("server", arguments.host, start_server(arguments.host, _ports(arguments.port), tracker, key))


def _ports(port: int | None) -> range:
    return SERVER_PORTS if port is None else range(port, port + 1)


def _prepare(host: str) -> None:
    require_tvm()
    hide_pytorch()
    if host != LOOPBACK:
        print(f"warning: whoever can reach {host} can run code on the servers", file=sys.stderr)


def _serve(role: str, host: str, port: int) -> NoReturn:
    """Wait on TVM's thread until Ctrl-C."""
    (serving,) = (t for t in threading.enumerate() if not t.daemon and t is not threading.current_thread())
    with contextlib.suppress(KeyboardInterrupt):
        print(f"{role} listening on {host}:{port}", flush=True)
        serving.join()
        os._exit(1)  # the thread has printed why it ended
    os._exit(0)  # TVM's thread cannot be asked to stop
