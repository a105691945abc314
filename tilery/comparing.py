"""`compare`: the time, memory and error of several sessions, side by side."""

import bisect
import functools
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tilery.checking import relative_error
from tilery.dsl.checks import integer
from tilery.dsl.display import Viewable, aligned_lines, show_bytes
from tilery.dsl.errors import ArgumentError, DTypeError, MemoryLimitError, brief_when_interrupted
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.snapshot import Role
from tilery.runtime.exported.loaded import LoadedEngine
from tilery.runtime.session import Session

ROUNDING = 1e-6
"""An error this small comes from every layer alike."""
ENTERED = 0.1
"""The error has entered where a layer has this share of the outputs' error."""


@dataclass(frozen=True)
class ComparedSession:
    """One session's figures.

    Attributes:
        seconds: The median time of a run.
        error: The largest difference from the first session's outputs, relative to their largest value.
        error_enters: The handle of a layer at which the error rises to a tenth of that, if one was found.
    """

    name: str
    seconds: float
    plan_bytes: int
    parameter_bytes: int
    error: float
    error_enters: str | None

    @property
    def cells(self) -> tuple[str, ...]:
        sizes = map(show_bytes, (self.plan_bytes, self.parameter_bytes))
        return self.name, f"{self.seconds * 1e3:.3f}", *sizes, f"{self.error:.1e}", self.error_enters or ""


@dataclass(frozen=True, repr=False)
class SessionComparison(Viewable):
    """What `compare` returns. It prints as a table."""

    HEADS: ClassVar = ("session", "ms", "plan", "parameters", "error", "enters at")
    rows: tuple[ComparedSession, ...]

    def __repr__(self) -> str:
        return "\n".join(aligned_lines([self.HEADS, *(row.cells for row in self.rows)]))


@brief_when_interrupted
def compare(
    sessions: Mapping[str, Session] | Sequence[Session], inputs: Any, *, runs: int = 5, locate: bool = True
) -> SessionComparison:
    """Run each session on the same inputs, and give its time, its memory and its error against the first.

    It runs clones, so no session is resized or trained.

    Args:
        sessions: By name, or in a list.
        inputs: What `session.run` takes.
        runs: How many to time, after one to warm up.
        locate: Whether to search for the layer where error enters. That compiles a few parts of the graph.

    Example:
        >>> ty.compare({p: ty.compile(graph, precision=p) for p in ("strict", "16bit")}, photo)
    """
    if isinstance(sessions, list | tuple):
        sessions = {f"session {number}": session for number, session in enumerate(sessions)}
    if not isinstance(sessions, Mapping) or not all(isinstance(s, Session) for s in sessions.values()):
        raise DTypeError("compare takes a list or a dict of sessions, as from ty.compile(graph)")
    if not sessions:
        raise ArgumentError("compare needs at least one session")
    runs, first = integer("runs", runs, 1), next(iter(sessions.values()))
    expected_at = functools.cache(lambda handle: first.peek(handle, inputs))
    rows, expected = list[ComparedSession](), dict[str, np.ndarray]()
    for name, session in sessions.items():
        with session.clone() as clone:
            results = clone.run(inputs).items()
            found = {handle: np.array(value) for handle, value in results if hasattr(value, "__array__")}
            times = timeit.repeat(functools.partial(clone.run, inputs), repeat=runs, number=1)
            sizes = clone.plan.total_bytes, clone.plan.parameter_bytes
        expected = expected if rows else found
        if not (shared := expected.keys() & found.keys()):
            raise ArgumentError(
                f"{name!r} gives {list(found)} and the first session {list(expected)}; "
                "name their outputs alike"
            )
        error = max(relative_error(found[handle], expected[handle]) for handle in shared)
        entry = (
            _where_error_enters(session, first, inputs, expected_at, error)
            if locate and error > ROUNDING
            else None
        )
        rows.append(ComparedSession(str(name), statistics.median(times), *sizes, error, entry))
    return SessionComparison(tuple(rows))


def _layers(session: Session) -> list[str]:
    engine = session._engine
    records = [] if isinstance(engine, LoadedEngine) else engine.snapshot.needed()
    return [
        r.handle
        for r in records
        if (r.role, r.phase, r.dtype) == (Role.IMAGE, TrainingPhase.FORWARD, "float32")
    ]


def _where_error_enters(
    session: Session, first: Session, inputs: Any, expected_at: Callable[[str], Any], error: float
) -> str | None:
    """By bisection, since each look at a layer is a compile."""
    theirs = set(_layers(first))
    layers = [handle for handle in _layers(session) if handle in theirs]

    def has_entered(handle: str) -> bool:
        found, expected = np.asarray(session.peek(handle, inputs)), np.asarray(expected_at(handle))
        return relative_error(found, expected) >= ENTERED * error

    try:
        place = bisect.bisect_left(layers, True, key=has_entered)
    except MemoryLimitError:  # a whole layer may not fit the session's limit
        return None
    return layers[place] if place < len(layers) else None
