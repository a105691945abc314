"""`load`: from an export to a session."""

import os
from collections.abc import Iterable
from pathlib import Path

from tilery.dsl import readers
from tilery.dsl.files import checked_path
from tilery.dsl.modes import SessionMode, checked_modes
from tilery.runtime import backends
from tilery.runtime.config import DEFAULT_KEY, SessionConfig
from tilery.runtime.exported.loaded import LoadedEngine
from tilery.runtime.session import Session
from tilery.runtime.system.allowance import usable_cores


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    modes: Iterable[SessionMode | int | str] = (),
    target: str | None = None,
    tracker: str | None = None,
    key: str = DEFAULT_KEY,
) -> Session:
    """A session over what `session.export` wrote. A CPU library needs no TVM, and compiles nothing.

    An export is code: load only one from someone you trust. A file that is truncated, foreign or for
    another machine is refused before any of it runs.

    Args:
        threads: By default, the cores that this process may use.
        modes: The INPUT and OUTPUT modes, and RESIZE_DIRECT or RESIZE_DEFER.
        target: For a `.metal` or a `.metallib`: "metal", the default, or "metal-emulated".
        tracker: With `key`, a Metal device on another machine, as for `compile`.

    Example:
        >>> session.export("model.so")
        >>> ty.load("model.so").run({"x": photo})["y"]
    """
    config = SessionConfig(target or "llvm", modes, threads, tracker=tracker, key=key)
    with readers.opening(path, "ty.load"):
        return Session(load_engine(checked_path(path), config))


def load_engine(path: Path, config: SessionConfig) -> LoadedEngine:
    threads = config.threads or usable_cores()
    instance = backends.for_file(path).loader().open_export(path, config.target, threads, config.remote)
    engine = LoadedEngine(instance, threads)
    for mode in checked_modes(config.modes):
        engine.set_mode(mode)
    return engine
