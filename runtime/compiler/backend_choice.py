"""Which backend a session runs on, given its settings, its modes and what tuning has timed."""

from collections.abc import Sequence

from tilery.dsl.modes import SessionMode
from tilery.dsl.snapshot import Snapshot
from tilery.runtime import backends
from tilery.runtime.config import SessionConfig
from tilery.runtime.resizing import Shapes
from tilery.runtime.selection import Selection, host_backend, select
from tilery.schedules.tuning import records


def choose_backend(
    config: SessionConfig,
    threads: int,
    tuning: Sequence[records.Record],
    snapshot: Snapshot,
    modes: frozenset[SessionMode],
    shapes: Shapes,
) -> Selection:
    """The target's backend. Under BACKEND_AUTO, the faster of it and the CPU if tuning has timed both."""
    is_automatic = SessionMode.BACKEND_AUTO in modes
    selection = select(config.target, threads, is_automatic, config.remote)
    if is_automatic and not selection.is_host and len(shapes) == len(snapshot.inputs):
        asked, cpu = selection.backend, host_backend(threads)
        on_device, on_cpu = (records.run_seconds(tuning, snapshot, shapes, b.machine) for b in (asked, cpu))
        if on_device and on_cpu:
            title = backends.for_target(config.target).title
            times = f"{on_device * 1e3:.3g} ms on {title}, and {on_cpu * 1e3:.3g} ms on the CPU"
            return Selection(asked if on_device <= on_cpu else cpu, f"tuning timed a run at {times}")
    return selection
