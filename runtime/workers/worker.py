"""A process that calls functions under a time limit, and is replaced if it crashes or hangs.

It is a fresh interpreter. Unlike one from `multiprocessing`, it does not import `__main__` again.
"""

import contextlib
import math
import os
import pickle
import pkgutil
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Result = TypeVar("Result")

# tvm_ffi imports these two if it can, which takes seconds.
_BOOT = (
    "import sys; sys.modules.update(torch=None, ml_dtypes=None); from {} import serve; serve(*sys.argv[1:])"
)
_POLL_SECONDS, _PARENT_POLL_SECONDS = 0.1, 0.5
_ERROR_LETTERS = 500


class Failed(Exception):
    """A call raised, crashed or ran out of time. The message says which."""


class TimedOut(Failed):
    """A call ran out of time."""


@dataclass
class Deadline:
    """A time on the monotonic clock. Moving it also reaches the calls that are under way."""

    at: float = math.inf

    @property
    def left(self) -> float:
        return self.at - time.monotonic()


class Worker:
    """The parent's handle on one such process. It takes one caller at a time, and no call outlasts
    `deadline`.

    `preload` names a module to import, or a `module:function` to call, while the caller does other things.
    """

    def __init__(self, preload: str, deadline: Deadline) -> None:
        self._preload, self.deadline = preload, deadline
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            arguments = [str(theirs.fileno()), str(os.getpid()), self._preload]
            paths = os.pathsep.join(path for path in sys.path if path)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT.format(__name__), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the caller, and a kill must reach the linker too
            )
            self._connection = Connection(ours.detach())
        self._is_ready = self._is_closed = False

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)` in the process, or `Failed`. The time limit excludes any restart."""
        if self.deadline.left <= 0:
            raise TimedOut("no time was left")
        if self._is_closed or self._process.poll() is not None:
            self.close()
            self._start()
        try:
            self._is_ready = self._is_ready or self._receive(math.inf)
            self._connection.send((function, arguments))
            result: Result
            result, error = self._receive(seconds)
        except (EOFError, OSError):
            self.kill()
            code = self._process.returncode
            raise Failed(f"it crashed: {signal.strsignal(-code) if code < 0 else f'exit {code}'}") from None
        except BaseException:  # a late answer must not be taken for that of the next call
            self.kill()
            raise
        if error is not None:
            raise Failed(error)
        return result

    def _receive(self, seconds: float) -> Any:
        limit = Deadline(time.monotonic() + seconds)
        while not self._connection.poll(_POLL_SECONDS):
            if min(limit.left, self.deadline.left) <= 0:
                raise TimedOut("it passed its time limit")
        return self._connection.recv()

    def kill(self) -> None:
        """End the process. The next call starts another."""
        if self._is_closed:
            return
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        if not self._is_closed:
            self.kill()
            self._connection.close()
            self._is_closed = True
            # Their finalizers are Python code. Left to the collector, they could swallow a later interrupt.
            del self._process, self._connection


def serve(descriptor: str, parent: str, preload: str) -> None:
    """The worker process's main loop: it answers calls on the socket `descriptor`."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash leaves no file
    threading.Thread(target=_exit_with, args=[int(parent)], daemon=True).start()
    connection = Connection(int(descriptor))
    with contextlib.suppress(Exception):  # the first call meets the same fault, and reports it
        if callable(loaded := pkgutil.resolve_name(preload)):
            loaded()
    connection.send(True)
    while True:
        message = connection.recv_bytes()
        reply: tuple[object, str | None]
        try:
            function, arguments = pickle.loads(message)
            reply = function(*arguments), None
        except Failed as error:
            reply = None, str(error)
        except Exception as error:  # whatever TVM raises for a candidate
            reply = None, f"{type(error).__name__}: {str(error).strip()[:_ERROR_LETTERS]}"
        connection.send(reply)


def _exit_with(parent: int) -> None:
    """Kill this process group once the parent is gone, so that a candidate which hangs is not orphaned."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)
