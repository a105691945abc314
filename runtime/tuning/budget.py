"""The entry to tuning: it starts the workers, runs the tuner within a time budget, and reports."""

import contextlib
import math
import time
from dataclasses import dataclass

from tilery.dsl.modes import SessionMode
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic.lazy_tvm import require_tvm
from tilery.runtime.config import SessionConfig
from tilery.runtime.resizing import Shapes
from tilery.runtime.system.allowance import usable_cores
from tilery.runtime.system.progress import Work, showing
from tilery.runtime.tuning.crew import Crew
from tilery.runtime.tuning.report import TuningReport
from tilery.runtime.tuning.runners import LocalRunner
from tilery.runtime.workers.worker import Deadline

GRACE_SHARE, GRACE_SECONDS = 0.08, 3.5
"""Work is cut off this far past the budget. Tuning may overrun by 10% plus 5 s, and must also close down."""
SECONDS_PER_BUILDER, MOST_BUILDERS = 10, 8
"""One builder is started for each such part of the budget, since each takes seconds and loads TVM."""


@dataclass(frozen=True)
class Options:
    max_trials: int | None = None
    trial_timeout_s: float | None = None
    seed: int = 0
    progress: bool = True


def tune_within(
    snapshot: Snapshot, shapes: Shapes, config: SessionConfig, options: Options, started: float
) -> TuningReport:
    """Tune for `config.tune` seconds from `started`."""
    assert config.tune is not None
    require_tvm()
    budget = config.tune
    builders = max(min(usable_cores(), int(budget // SECONDS_PER_BUILDER), MOST_BUILDERS), 1)
    crew = Crew(builders, Deadline(started + budget * (1 + GRACE_SHARE) + GRACE_SECONDS))
    work = Work("Tuning", budget, "s", curve="ms for a run, before confirmation", stays=True, stoppable=True)
    with contextlib.closing(crew), showing(work, options.progress) as progress:
        if not config.remote:
            crew.add(LocalRunner(crew.deadline))
        # These import TVM, while the builders do the same.
        from tilery.runtime.planning.planned import require_sane
        from tilery.runtime.selection import select
        from tilery.runtime.tuning.remote import enlist
        from tilery.runtime.tuning.tuner import Tuner
        from tilery.schedules.tuning import records

        require_sane(snapshot, shapes)
        records.read(config.records_path)  # a file that cannot be read or written fails before the work
        records.append(config.records_path, [])
        if config.remote:
            machine = enlist(crew, *config.remote, config)
        else:
            may_fall_back = SessionMode.BACKEND_AUTO in config.modes
            machine = select(config.target, config.threads or usable_cores(), may_fall_back).backend.machine
        tuner = Tuner(
            snapshot,
            shapes,
            machine,
            SessionMode.CODEGEN_DISABLE not in config.modes,
            crew,
            config.records_path,
            options.max_trials or math.inf,
            options.trial_timeout_s,
            options.seed,
        )

        def tick() -> None:
            elapsed = min(time.monotonic() - started, budget)
            progress.update(elapsed, f"{tuner.trials} trials", tuner.estimate * 1e3 or None)
            if progress.stop_requested:
                tuner.stop()

        def report(*notes: str) -> TuningReport:
            lost = [f"{len(crew.lost)} server(s) were lost."] if crew.lost else []
            return TuningReport(
                tuner.kernels(),
                tuner.failures(),
                time.monotonic() - started,
                str(machine),
                machine.threads,
                config.records_path,
                (*dict.fromkeys(tuner.notes), *lost, *notes),
                uncertainty=tuner.uncertainty,
                is_estimate=machine.is_emulated,
            )

        crew.tick = tick
        try:
            tuner.run(started + budget)
        except KeyboardInterrupt as interrupt:
            so_far = report("It was interrupted. The next tuning tries the winners that are not confirmed.")
            vars(interrupt)["report"] = so_far
            progress.show(so_far)
            raise
    return report()
