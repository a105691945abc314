"""`fit`: a training loop with a progress bar, which an interrupt or a NaN leaves in good order."""

import contextlib
import functools
import inspect
import itertools
import math
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sized
from types import CodeType
from typing import Any, NoReturn

import numpy as np

from tilery.dsl import checks
from tilery.dsl.display import Viewable, views
from tilery.dsl.errors import (
    ArgumentError,
    DivergenceError,
    DTypeError,
    SessionError,
    about,
    brief_when_interrupted,
)
from tilery.dsl.training.optimizers import LEARNING_RATE
from tilery.runtime.session import Session
from tilery.runtime.system.progress import Progress, Work, is_in_notebook, showing

STEPS_BETWEEN_COPIES = 100
"""Copying and checking the weights costs less than one step, and so under 1% at this spacing."""


class Losses(list[float], Viewable):
    """The loss of each step that `fit` took."""

    _interrupted = _is_unhandled = False

    @property
    def interrupted(self) -> bool:
        """Whether an interrupt ended the loop. A program that reads this decides for itself what follows."""
        self._is_unhandled = False
        return self._interrupted

    @interrupted.setter
    def interrupted(self, value: bool) -> None:
        self._interrupted = value


_stopped_at: list[tuple[list[tuple[CodeType, int]], Losses]] = []
"""The call stack and the losses of the last `fit`, if an interrupt ended it."""


def _call_stack() -> list[tuple[CodeType, int]]:
    frames = traceback.walk_stack(inspect.currentframe())
    return [(frame.f_code, line) for frame, line in frames if frame.f_globals is not globals()]


def _raise_unhandled_interrupt() -> None:
    """An interrupted `fit` returns, so that the caller gets its losses. Its loop's next turn raises."""
    if not _stopped_at:
        return
    (then, losses), now = _stopped_at.pop(), _call_stack()
    # By identity, since a line that is typed again compiles to equal code.
    is_same_call = [(id(code), line) for code, line in then] == [(id(code), line) for code, line in now]
    if is_same_call and losses._is_unhandled:
        interrupt = KeyboardInterrupt("the last fit was interrupted; the session keeps its weights")
        vars(interrupt)["losses"] = losses
        raise interrupt


@brief_when_interrupted
def fit(
    session: Session, batches: Iterable[Any], *, steps: int | None = None, progress: bool = True
) -> Losses:
    """Take one training step for each batch, and return the losses.

    An interrupt ends the loop once the present step is done. Unless the caller then reads `interrupted`,
    a loop that calls `fit` again gets `KeyboardInterrupt`, and a notebook drops its queued cells.
    A loss or a weight that is not finite raises `DivergenceError`, and leaves the session with
    finite weights.

    Args:
        session: Compiled from a `training_graph` with an optimizer.
        batches: Any iterable. A batch is what `run` takes, or a tuple or list with the graph's
            inputs and then its labels, as a PyTorch `DataLoader` gives.
        steps: Stop after this many batches, of which there may then be no end.
        progress: Show a loss curve in a notebook, or a bar in a terminal. A pipe gets neither.

    Example:
        >>> trainer = ty.compile(ty.training_graph(loss, ty.Adam(1e-3)))
        >>> losses = ty.fit(trainer, ({"x": x, "target": t} for x, t in pairs))
    """
    _raise_unhandled_interrupt()
    with about("fit"):
        total = _checked_total(session, batches, steps)
        fallback = _Fallback(session)
    losses, handles, view = Losses(), session.feeds, Progress()

    def step(batch: Any) -> None:
        results = session.run(_by_handle(batch, handles))
        losses.append(float(np.mean(next(iter(results.values())))))

    try:
        with showing(Work("Training", total, "steps", curve="loss", stays=True), progress) as view:
            for batch in itertools.islice(batches, steps):
                _deferring_ctrl_c(functools.partial(step, batch))
                if not math.isfinite(losses[-1]):
                    fallback.stop(losses)
                if len(losses) % STEPS_BETWEEN_COPIES == 0:
                    fallback.advance(losses)
                view.update(len(losses), f"loss {losses[-1]:.4g}", losses[-1])
    except KeyboardInterrupt:
        losses.interrupted = losses._is_unhandled = True
        _stopped_at[:] = [(_call_stack(), losses)]
        if is_in_notebook():
            views("cells").cancel_queued_cells(lambda: losses._is_unhandled)
        print(f"Interrupted after {len(losses)} steps. The session keeps its weights.", file=sys.stderr)
    fallback.advance(losses)
    view.give_way_to(losses)
    return losses


def _checked_total(session: object, batches: object, steps: int | None) -> int | None:
    """How many steps there will be, if that is known."""
    if not isinstance(session, Session):
        raise DTypeError(f"needs a session, as from ty.compile(graph), and got {type(session).__name__}")
    if isinstance(batches, Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise DTypeError(f"needs an iterable of batches, such as [batch], and got {type(batches).__name__}")
    limits = [] if steps is None else [checks.integer("steps", steps, 0)]
    with contextlib.suppress(TypeError):  # a DataLoader over a stream has a `__len__` that raises
        limits += [len(batches)] if isinstance(batches, Sized) else []
    return min(limits, default=None)


def _by_handle(batch: Any, handles: tuple[str, ...]) -> Any:
    if hasattr(batch, "shape") and len(handles) > 1:
        raise ArgumentError(
            f"a batch is one array, and the graph takes {', '.join(map(repr, handles))}; "
            "give fit a list of batches, as in [(inputs, labels)]"
        )
    if not isinstance(batch, tuple | list):
        return batch
    if len(batch) != len(handles):
        raise ArgumentError(
            f"a batch has {len(batch)} parts, and the graph takes {', '.join(map(repr, handles))}"
        )
    return dict(zip(handles, batch, strict=True))


class _Fallback:
    """A recent copy of the weights. A step guards them against a NaN loss, but not a NaN gradient."""

    def __init__(self, session: Session) -> None:
        self._session, self._good, self._step = session, session.variables, 0
        if self._good.pop(LEARNING_RATE, None) is None:
            raise SessionError("the session updates nothing; give ty.training_graph an optimizer")

    def advance(self, losses: Losses) -> None:
        """Take a new copy, or go back to the old one and raise."""
        present = self._session.variables
        for name, old in self._good.items():
            # An imported mask may have held infinities from the start.
            if not np.isfinite(present[name]).all() and np.any(np.isfinite(old) > np.isfinite(present[name])):
                self._session.reload(self._good)
                raise DivergenceError(
                    f"{name!r} is not finite after step {len(losses)}, so the session is back at its weights "
                    f"after step {self._step}. Look for an infinite slope, such as that of sqrt at 0, "
                    "or lower the learning rate",
                    losses,
                )
        self._good = {name: present[name] for name in self._good}
        self._step = len(losses)

    def stop(self, losses: Losses) -> NoReturn:
        self.advance(losses)
        raise DivergenceError(
            f"the loss is {losses[-1]} at step {len(losses)}, which changed no weights. "
            "Check that batch for NaN, or lower the learning rate",
            losses,
        )


def _deferring_ctrl_c(action: Callable[[], None]) -> None:
    """A first Ctrl-C waits for `action` to end. A second does not, since a step may have to compile."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        action()
        return
    held: list[Any] = []

    def hold(_: int, frame: Any) -> None:
        held.append(frame)
        signal.signal(signal.SIGINT, usual)

    try:
        signal.signal(signal.SIGINT, hold)
        action()
        signal.signal(signal.SIGINT, usual)
    except BaseException:  # not `finally`, since another signal's handler may raise in the line above
        signal.signal(signal.SIGINT, usual)
        raise
    if held:
        usual(signal.SIGINT, held[0])
