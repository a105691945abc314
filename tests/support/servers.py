"""Trackers and servers for the tests, on loopback."""

import contextlib
import os
import signal
import subprocess
import sys


@contextlib.contextmanager
def serving(*arguments):
    """A tracker or a server on loopback, and its address."""
    command = [sys.executable, "-m", "tilery", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
