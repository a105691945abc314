"""`compile`: from a graph to a session."""

import dataclasses
import functools
import importlib
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilery.dsl.errors import (
    ArgumentError,
    DTypeError,
    FileError,
    about,
    brief_when_interrupted,
)
from tilery.dsl.graph import Graph, require_graph
from tilery.dsl.interrupts import uninterrupted
from tilery.dsl.layers import Layers
from tilery.dsl.modes import DEFAULT_MODES, SessionMode, checked_modes, switched
from tilery.dsl.snapshot import take_snapshot
from tilery.dsl.symbolic.lazy_tvm import require_tvm
from tilery.runtime import backends
from tilery.runtime.config import DEFAULT_KEY, SessionConfig
from tilery.runtime.parameters import Parameters
from tilery.runtime.planning.planned import require_sane
from tilery.runtime.resizing import Sizing, checked_shapes
from tilery.runtime.session import Session
from tilery.runtime.system.allowance import usable_cores
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.known_values import assuming


@brief_when_interrupted
def compile(
    graph: Graph,
    shapes: Any = None,
    config: SessionConfig | None = None,
    *,
    target: str | Mapping[str, Any] = "llvm",
    modes: Iterable[SessionMode | int | str] = (),
    threads: int | None = None,
    workspaces: WorkspaceManager | None = None,
    tune: float | None = None,
    records: str | os.PathLike[str] | None = None,
    tracker: str | None = None,
    key: str = DEFAULT_KEY,
    precision: str = "float32",
    passes: Iterable[Callable[[Any], Any]] = (),
    max_shapes: Any = None,
    memory_limit: int | None = None,
) -> Session:
    """Generate kernels for a graph, plan its memory, and return a session.

    The session takes a snapshot: later edits to the nodes do not reach it.

    Args:
        shapes: Input shapes by handle. They may override sizes that the graph declares. Without
            them, the work is done at the first run or resize.
        config: The keywords as one `SessionConfig`, which describes them.

    Example:
        >>> session = ty.compile(ty.Graph(y), {"x": (1, 3, 256, 256)})
        >>> session.run({"x": photo})["y"]
    """
    require_graph("compile", graph)
    if isinstance(shapes, SessionConfig) and config is None:
        shapes, config = None, shapes
    keywords = SessionConfig(
        target,
        modes,
        threads,
        workspaces,
        tune,
        records,
        tracker,
        key,
        precision,
        passes,
        max_shapes,
        memory_limit,
    )
    if config is None:
        config = keywords
    elif not isinstance(config, SessionConfig):
        raise DTypeError(f"config must be a SessionConfig, and got {type(config).__name__}")
    elif keywords != SessionConfig():
        raise ArgumentError("give compile either a SessionConfig or its keywords, and not both")

    if config.tracker is not None and not backends.runs_remotely(config.target):
        raise ArgumentError(
            "only a Metal session can run through a tracker; ty.tune measures CPU kernels through one"
        )

    snapshot, arrays, sources = take_snapshot(graph)
    layers = Layers.of(graph)
    snapshot = assuming(snapshot, arrays, config.precision)
    given = checked_shapes(shapes, snapshot)
    sizing = Sizing.start(snapshot.inputs, given)
    chosen = checked_modes(config.modes)
    known = sizing.declared_shapes() | given
    if config.max_shapes is not None:
        if SessionMode.RESIZE_CHECK in chosen:
            raise ArgumentError("max_shapes fixes which sizes are open, and RESIZE_CHECK would thaw them")
        with about("max_shapes"):
            largest = known | checked_shapes(config.max_shapes, snapshot)
            sizing = sizing.opened(known, largest)
            require_sane(snapshot, largest)
    elif SessionMode.RESIZE_CHECK in chosen:
        sizing = sizing.checking(None)
    elif SessionMode.RESIZE_FIX in chosen:
        sizing = sizing.fixed()

    _import_tvm()
    from tilery.dsl.saving import graph_file  # slow to import
    from tilery.runtime.compiler.engine import Engine  # which imports TVM

    new_engine = functools.partial(
        Engine,
        graph_file.saver(graph),
        snapshot,
        layers,
        config,
        config.threads or usable_cores(),
        config.workspaces or WorkspaceManager(),
        Parameters(snapshot, arrays, sources),
        switched(DEFAULT_MODES, *(mode for mode in chosen if mode < SessionMode.RESIZE_CHECK)),
        sizing,
        known,
    )
    if config.tune is not None:
        if missing := [handle for handle in snapshot.inputs if handle not in known]:
            raise ArgumentError(f"tune needs every input's shape, and that of {missing[0]!r} is not known")
        if config.memory_limit is not None and not config.remote:  # a GPU has no tiles
            new_engine().require_tunable()
        from tilery.runtime.tuning.budget import Options, tune_within  # slow to import

        # The tuner measures kernels as they are scheduled, in processes that the passes cannot reach.
        tune_within(snapshot, known, dataclasses.replace(config, passes=()), Options(), time.monotonic())
    elif config.records is not None and not config.records_path.exists():
        raise FileError(f"there are no tuning records at {config.records_path}")

    engine = new_engine()
    if engine.is_sized and SessionMode.RESIZE_DIRECT in engine.modes:
        engine.arrange(engine.shapes, engine.modes, sizing)
    elif engine.is_sized:
        engine.check_shapes()
    return Session(engine)


@functools.cache
def _import_tvm() -> None:
    """An import of TVM that is cut short can never be repeated, and it takes most of a first compile."""
    require_tvm()
    uninterrupted(lambda: [importlib.import_module(name) for name in ("tvm", "tvm.relax")])
