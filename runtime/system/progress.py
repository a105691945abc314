"""The progress of long work: a live view in a notebook, a bar in a terminal, and nothing in a pipe."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tilery.dsl.display import views

SILENCED = ContextVar("silenced", default=False)
"""Set by what shows its own progress."""


@dataclass(frozen=True)
class Work:
    """What a view says about some work.

    Attributes:
        delay: Seconds before anything shows.
        curve: What the values that it reports are, if it reports any.
        stays: Whether its last state stays on view.
    """

    title: str
    total: float | None
    unit: str
    delay: float = 0.0
    curve: str | None = None
    stays: bool = False
    stoppable: bool = False


class Progress:
    """This one shows nothing."""

    stop_requested = False

    def update(self, done: float, note: str = "", value: float | None = None) -> None:
        """`value` is the next point of the curve."""

    def close(self) -> None:
        """Take the view down, or leave it as a static one."""

    def give_way_to(self, result: object) -> None:
        """After `close`: if the cell ends by showing `result`, take the view down."""

    def show(self, result: object) -> None:
        """Show what interrupted work cannot return."""


@functools.cache
def _bar_class() -> Any:
    from tqdm import tqdm  # slow to import, and `ty.load` shows no bar

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # or tqdm leaves a thread behind
        _lock = threading.RLock()  # tqdm takes its own in Python code, where an interrupt leaves it held

        def refresh(self, *_: object, **__: object) -> None:
            if not self.disable:
                with self._lock:
                    self.display()

    return Bar


os.register_at_fork(after_in_child=_bar_class.cache_clear)  # another thread may have held the lock


class _Bar(Progress):
    def __init__(self, work: Work) -> None:
        options = {"desc": work.title, "unit": work.unit, "delay": work.delay, "leave": work.stays}
        self._bar = _bar_class()(total=work.total, disable=None, **options)

    def update(self, done: float, note: str = "", value: float | None = None) -> None:
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(int(done) - self._bar.n)

    def close(self) -> None:
        self._bar.close()

    def show(self, result: object) -> None:
        if sys.stderr.isatty():
            print(f"\n{result}", file=sys.stderr)


def is_in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextlib.contextmanager
def showing(work: Work, shown: bool = True) -> Iterator[Progress]:
    progress = Progress()
    if shown and not SILENCED.get():
        progress = views("live").LiveView(work) if is_in_notebook() else _Bar(work)
    with contextlib.closing(progress):
        yield progress
