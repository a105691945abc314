"""A Metal device on another machine, through TVM's RPC tracker.

TVM's client has no time limits and cannot be interrupted, so the connection lives in a worker.
"""

import contextlib
import functools
import math
import pickle
import weakref
from typing import Any

from tilery.dsl.errors import SessionError, TileryError, UnsupportedError
from tilery.runtime.metal.device import Device, open_driver, session_error
from tilery.runtime.workers.farm import Farm
from tilery.runtime.workers.jobs import JOB_VERSION
from tilery.runtime.workers.worker import Deadline, Failed, Worker

SILENT_SECONDS = 600.0
"""A server that takes this long over one call is lost."""

_driver = functools.cache(open_driver)


def serve(request: bytes) -> bytes:
    """On the server: one call of a driver. Its client may run any code here, so its pickles are trusted."""
    version, emulated, method, arguments = pickle.loads(request)
    try:
        if version != JOB_VERSION:
            raise UnsupportedError("the server has another version of Tilery")
        return pickle.dumps((getattr(_driver(emulated), method)(*arguments), None))
    except TileryError as error:
        return pickle.dumps((None, error))
    except RuntimeError as error:  # such as a kernel that the GPU refuses, after which it is still of use
        return pickle.dumps((None, session_error(error)))


@functools.cache
def _function(farm: Farm) -> tuple[Any, Any]:
    session = farm.request_server()
    return session, session.get_function("tilery.metal")


def _forward(farm: Farm, request: bytes) -> bytes:
    return bytes(_function(farm)[1](bytearray(request)))


class _Connection:
    """Calls the methods of a `Driver` on a server. After one failure of the connection, every call fails."""

    def __init__(self, farm: Farm, emulated: bool) -> None:
        self._farm = farm
        self._emulated = emulated
        self._worker = Worker(__name__, Deadline(math.inf))
        self._lost: str | None = None
        self._close = weakref.finalize(self, self._worker.close)

    def __call__(self, method: str, *arguments: Any) -> Any:
        if self._lost is None:
            request = pickle.dumps((JOB_VERSION, self._emulated, method, arguments))
            self._lost = "a call was interrupted"  # another connection would not have this one's buffers
            try:
                value, error = pickle.loads(self._worker.call(SILENT_SECONDS, _forward, self._farm, request))
            except Failed as failed:
                self._lost = str(failed).strip().partition("\n")[0]
            else:
                self._lost = None
                if error is not None:
                    raise error
                return value
        self._close()
        raise SessionError(f"there is no connection to a server with {self._farm}: {self._lost}")


_devices = weakref.WeakValueDictionary[tuple[Farm, bool], Device]()


def remote_device(address: tuple[str, int], key: str, emulated: bool) -> Device:
    """A server's device. Sessions share one connection, which holds the server until the last is gone."""
    farm = Farm(address, key, "")
    if (device := _devices.get((farm, emulated))) is not None:
        with contextlib.suppress(SessionError):  # its connection is lost, so another is made
            device.collect()
            return device
    device = Device(_Connection(farm, emulated), emulated, str(farm))
    try:
        device.collect()  # the first call connects
    except SessionError as error:
        raise UnsupportedError(str(error)) from None
    _devices[farm, emulated] = device
    return device
