"""`tune`: search for faster kernels, and keep records of them for every later `compile`."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilery.dsl.checks import integer
from tilery.dsl.errors import ArgumentError, brief_when_interrupted
from tilery.dsl.graph import Graph, require_graph
from tilery.dsl.modes import SessionMode
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.config import DEFAULT_KEY, SessionConfig, checked_passes, checked_seconds
from tilery.runtime.resizing import Sizing, checked_shapes
from tilery.runtime.tuning.report import TuningReport
from tilery.schedules.known_values import assuming


@brief_when_interrupted
def tune(
    graph: Graph,
    shapes: Any = None,
    *,
    budget_s: float,
    target: str | Mapping[str, Any] = "llvm",
    threads: int | None = None,
    modes: Iterable[SessionMode | int | str] = (),
    records: str | os.PathLike[str] | None = None,
    tracker: str | None = None,
    key: str = DEFAULT_KEY,
    max_trials: int | None = None,
    trial_timeout_s: float | None = None,
    seed: int = 0,
    progress: bool = True,
    precision: str = "float32",
    passes: Iterable[Callable[[Any], Any]] = (),
) -> TuningReport:
    """Search each kernel's algorithm and knobs, and record those that make the network faster.

    Every later `compile` for the same CPU and thread count uses the records. Candidates run on noise,
    in other processes. In a notebook, a button stops the search and keeps what it found. An interrupt
    stops at once, shows the report so far and carries it as `report`. It leaves the winners that are not
    confirmed yet as leads for the next tuning.

    Args:
        shapes: Input shapes by handle, as for `compile`. So are `target`, `threads`, `modes`
            and `precision`.
        budget_s: The seconds to spend. They are kept to within 10% plus 5 s.
        records: The file to start from and add to. By default, it is the one that `compile` reads.
        tracker: "host:port" of an RPC tracker, to measure on its servers. `target` and `threads` are
            then theirs.
        key: Which of the tracker's servers to use.
        max_trials: Stop after this many candidates.
        trial_timeout_s: The time limit for checking and timing one. By default, it grows with the kernel.
        seed: Varies the order of the search.
        progress: Whether to show a curve in a notebook, or a bar in a terminal.
        passes: Must be empty. Kernels are tuned before any pass sees them, so give those to `compile`.

    Example:
        >>> report = ty.tune(graph, {"x": (1, 3, 256, 256)}, budget_s=60)
        >>> session = ty.compile(graph, {"x": (1, 3, 256, 256)})
    """
    started = time.monotonic()
    require_graph("tune", graph)
    if checked_passes(passes):
        raise ArgumentError(
            "tune takes no passes, since it measures kernels before they run. Give them to compile, "
            "which uses the same records"
        )
    config = SessionConfig(
        target, modes, threads, None, checked_seconds("budget_s", budget_s), records, tracker, key, precision
    )
    from tilery.runtime.tuning.budget import Options, tune_within  # slow to import

    options = Options(
        None if max_trials is None else integer("max_trials", max_trials, 1),
        None if trial_timeout_s is None else checked_seconds("trial_timeout_s", trial_timeout_s),
        integer("seed", seed, 0),
        progress,
    )
    snapshot, arrays, _ = take_snapshot(graph)
    snapshot = assuming(snapshot, arrays, precision)
    given = checked_shapes(shapes, snapshot)
    sizing = Sizing.start(snapshot.inputs, given)
    known = sizing.declared_shapes() | given
    sizing.require_allowed(known)
    return tune_within(snapshot, known, config, options, started)
