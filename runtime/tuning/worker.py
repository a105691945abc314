"""A process that calls functions under a time limit, and is replaced if it crashes or hangs.

It is a fresh interpreter. Unlike one from `multiprocessing`, it does not import `__main__` again.
"""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Result = TypeVar("Result")

# tvm_ffi imports torch if it can, which takes seconds.
_BOOT = "import sys; sys.modules['torch'] = None; from {} import serve; serve(*sys.argv[1:])"


class Failed(Exception):
    """A call raised, crashed or ran out of time. The message says which."""


class TimedOut(Failed):
    """A call ran out of time."""


class Worker:
    """One caller at a time. `preload` is a module to import while the caller does other things."""

    def __init__(self, preload: str) -> None:
        self._preload = preload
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

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        if seconds <= 0:
            raise TimedOut("no time was left")
        if self._process.poll() is not None:
            self._connection.close()
            self._start()
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(seconds):
                raise TimedOut("it passed its time limit")
            result: Result
            result, error = self._connection.recv()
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

    def kill(self) -> None:
        """End the process, from any thread. The next call starts another."""
        process = self._process
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()


def serve(descriptor: str, parent: str, preload: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash leaves no file
    threading.Thread(target=_exit_with, args=[int(parent)], daemon=True).start()
    connection = Connection(int(descriptor))
    __import__(preload)
    while True:
        function, arguments = connection.recv()
        reply: tuple[object, str | None]
        try:
            reply = function(*arguments), None
        except Failed as error:
            reply = None, str(error)
        except Exception as error:  # whatever TVM raises for a candidate
            reply = None, f"{type(error).__name__}: {str(error).strip()[:500]}"
        connection.send(reply)


def _exit_with(parent: int) -> None:
    """A candidate that hangs must not outlive a tuner that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
