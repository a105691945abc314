"""The lock that lets threads take turns on a session."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tilery.dsl.errors import SessionError

Method = TypeVar("Method", bound=Callable[..., Any])


class Turns:
    """A lock that raises where it would deadlock, and that a forked child finds free."""

    def __init__(self) -> None:
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        # It is reentrant so that a second entry can be noticed, and a callback can read properties.
        self.lock = threading.RLock()
        self.busy = False


def in_turn(method: Method) -> Method:
    """Make a method hold its object's `_turns`.

    It is no context manager, since an interrupt can come at the start or end of one written in Python.
    """

    @functools.wraps(method)
    def taking_turns(self: Any, *arguments: Any, **keywords: Any) -> Any:
        turns = self._turns
        with turns.lock:
            if turns.busy:
                raise SessionError(
                    "a session cannot be used from inside its own callback; use a clone made before"
                )
            try:
                turns.busy = True
                return method(self, *arguments, **keywords)
            finally:
                turns.busy = False

    return cast(Method, taking_turns)


_all = weakref.WeakSet[Turns]()


def _free_all() -> None:
    for turns in _all:
        if turns.lock.acquire(blocking=False):
            turns.lock.release()
        else:  # held by a thread that the child does not have
            turns._reset()


os.register_at_fork(after_in_child=_free_all)
