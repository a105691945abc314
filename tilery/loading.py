"""`load`: from an exported library to a session."""

import os
from collections.abc import Iterable

from tilery.dsl.files import checked_path
from tilery.dsl.modes import SessionMode, checked_modes
from tilery.runtime.config import checked_threads, usable_cores
from tilery.runtime.export.loaded import LoadedEngine
from tilery.runtime.export.opening import Artifact
from tilery.runtime.session import Session


def load(
    path: str | os.PathLike[str], threads: int | None = None, *, modes: Iterable[SessionMode | int | str] = ()
) -> Session:
    """A session over a library that `session.export` wrote. It needs no TVM, and compiles nothing.

    A library is code: load only one from someone you trust. A file that is truncated, foreign or for
    another machine is refused before any of it runs.

    Args:
        threads: By default, the cores that this process may use.
        modes: The INPUT and OUTPUT modes, and RESIZE_DIRECT or RESIZE_DEFER.

    Example:
        >>> session.export("model.so")
        >>> ty.load("model.so").run({"x": photo})["y"]
    """
    chosen, count = checked_modes(modes), usable_cores() if threads is None else checked_threads(threads)
    engine = LoadedEngine(Artifact(checked_path(path)), count)
    for mode in chosen:
        engine.set_mode(mode)
    return Session(engine)
