"""The command line: `python -m tilery COMMAND`."""

import argparse
import contextlib
import os
import sys
import threading
from pathlib import Path

from tilery.dsl.errors import TileryError
from tilery.dsl.lazy_tvm import require_tvm
from tilery.runtime.cache import records_file
from tilery.runtime.tuning.budget import DEFAULT_KEY, checked_address, checked_key
from tilery.schedules.tuning import records

LOOPBACK, TRACKER_PORT = "127.0.0.1", 9190
SERVER_PORTS = range(9091, 9190)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tilery")
    commands = parser.add_subparsers(dest="command", required=True)
    tracker = commands.add_parser("tracker", help="list the servers that ty.tune can measure on")
    tracker.add_argument("--port", type=int, default=TRACKER_PORT, help="default: %(default)s")
    server = commands.add_parser("server", help="measure kernels on this machine for ty.tune")
    server.add_argument("--port", type=int, help=f"default: the first that is free from {SERVER_PORTS[0]}")
    server.add_argument("--tracker", default=f"{LOOPBACK}:{TRACKER_PORT}", help="default: %(default)s")
    server.add_argument("--key", default=DEFAULT_KEY, help="names this kind of machine; default: %(default)s")
    for command in (tracker, server):
        command.add_argument("--host", default=LOOPBACK, help="where to listen; default: %(default)s")
    merge = commands.add_parser("merge-records", help="add tuning records to this machine's")
    merge.add_argument("files", nargs="+", type=Path)
    merge.add_argument("--into", type=Path, help="default: the file that ty.compile reads")
    return parser


def _serve(arguments: argparse.Namespace) -> None:
    require_tvm()
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # or tvm_ffi takes seconds to import it
    from tilery.runtime.tuning import servers

    if arguments.host != LOOPBACK:
        print(f"warning: whoever can reach {arguments.host} can run code on the servers", file=sys.stderr)
    ports = SERVER_PORTS if arguments.port is None else range(arguments.port, arguments.port + 1)
    if arguments.command == "tracker":
        port = servers.start_tracker(arguments.host, ports)
    else:
        tracker, key = checked_address(arguments.tracker), checked_key(arguments.key)
        port = servers.start_server(arguments.host, ports, tracker, key)
    print(f"{arguments.command} listening on {arguments.host}:{port}", flush=True)
    (serving,) = (t for t in threading.enumerate() if not t.daemon and t is not threading.current_thread())
    with contextlib.suppress(KeyboardInterrupt):
        serving.join()
        os._exit(1)  # the thread has printed why it ended
    os._exit(0)  # TVM's thread cannot be asked to stop


def main() -> None:
    arguments = _parser().parse_args()
    try:
        if arguments.command == "merge-records":
            destination = arguments.into or records_file()
            print(f"added {records.merge(arguments.files, destination)} record(s) to {destination}")
        else:
            _serve(arguments)
    except TileryError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
