"""The lock that lets threads take turns on a session."""

import os
import threading
import weakref

from tilery.dsl.errors import SessionError


class Turns:
    """A lock that raises where it would deadlock, and that a forked child finds free."""

    def __init__(self) -> None:
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        # It is reentrant only so that a second entry can be noticed, with no gap for an interrupt.
        self.lock = threading.RLock()
        self.busy = False

    def __enter__(self) -> None:
        self.lock.acquire()
        if self.busy:
            self.lock.release()
            raise SessionError(
                "a session cannot be used from inside its own callback; use a clone made before"
            )
        self.busy = True

    def __exit__(self, *_: object) -> None:
        self.busy = False
        self.lock.release()


_all = weakref.WeakSet[Turns]()


def _free_all() -> None:
    for turns in _all:
        if turns.lock.acquire(blocking=False):
            turns.lock.release()
        else:  # held by a thread that the child does not have
            turns._reset()


os.register_at_fork(after_in_child=_free_all)
