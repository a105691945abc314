"""The servers that an RPC tracker lists. TVM's client has no time limits, so only a worker uses this."""

import socket
import time
from dataclasses import dataclass
from typing import Any

from tvm import rpc

from tilery.runtime.workers.worker import Failed

CONNECT_SECONDS = 3.0
"""How long to wait for the tracker, or for a server, which takes a moment to come free after a session."""
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Farm:
    """The servers that a tracker lists under one key.

    Attributes:
        request: The JSON with which a tuner asks a server to describe its machine.
    """

    address: tuple[str, int]
    key: str
    request: str

    def __str__(self) -> str:
        return f"the key {self.key!r} at the tracker {self.address[0]}:{self.address[1]}"

    def free_servers(self) -> int:
        """How many servers are free, after waiting up to `CONNECT_SECONDS` for the first."""
        try:
            socket.create_connection(self.address, CONNECT_SECONDS).close()  # TVM would retry for a minute
        except OSError as error:
            raise Failed(f"the tracker does not answer ({error})") from None
        tracker = rpc.connect_tracker(*self.address)
        end = time.monotonic() + CONNECT_SECONDS
        while True:
            free = int(tracker.summary()["queue_info"].get(self.key, {}).get("free", 0))
            if free or time.monotonic() > end:
                return free
            time.sleep(_POLL_SECONDS)

    def request_server(self) -> Any:
        """An RPC session, which holds its server for as long as it lives."""
        if not self.free_servers():
            raise Failed("no server is free")
        return rpc.connect_tracker(*self.address).request(self.key, max_retry=1)
