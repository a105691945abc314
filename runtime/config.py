"""A session's configuration, and the choice of its target."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilery.dsl.errors import ArgumentError, DTypeError
from tilery.dsl.modes import SessionMode, checked_modes
from tilery.runtime.cache import records_file
from tilery.runtime.workspaces import WorkspaceManager

MAX_THREADS = 1024
TARGETS = ("llvm", "metal", "metal-emulated")


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def checked_threads(threads: object) -> int:
    if (
        isinstance(threads, numbers.Integral)
        and not isinstance(threads, bool)
        and 0 < int(threads) <= MAX_THREADS
    ):
        return int(threads)
    raise ArgumentError(f"threads must be an integer from 1 to {MAX_THREADS}, and got {threads!r}")


def checked_seconds(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ArgumentError(f"{name} must be a positive number of seconds, and got {value!r}")
    return float(value)


@dataclass(frozen=True)
class SessionConfig:
    """The keywords of `compile`, as one value.

    Attributes:
        target: "llvm" for this CPU, or a TVM target dict for a CPU whose code this one can run.
        modes: At most one of each pair of `SessionMode`s. The others keep their defaults.
        threads: By default, the cores that this process may use.
        workspaces: The session's allocator. By default every array type shares one arena.
        tune: Seconds to spend on tuning first, as `ty.tune` would. It needs every input's shape.
        records: The file of tuning records. By default, it is one in the cache folder.
    """

    target: str | Mapping[str, Any] = "llvm"
    modes: Iterable[SessionMode | int | str] = ()
    threads: int | None = None
    workspaces: WorkspaceManager | None = None
    tune: float | None = None
    records: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "modes", checked_modes(self.modes))
        if isinstance(self.target, Mapping):
            object.__setattr__(self, "target", dict(self.target))
        elif not isinstance(self.target, str) or self.target not in TARGETS:
            raise ArgumentError(
                f"target must be one of {', '.join(map(repr, TARGETS))} or a TVM target dict, "
                f"and got {self.target!r}"
            )
        if self.threads is not None:
            object.__setattr__(self, "threads", checked_threads(self.threads))
        if self.workspaces is not None and not isinstance(self.workspaces, WorkspaceManager):
            raise DTypeError(
                f"workspaces must be a WorkspaceManager, and got {type(self.workspaces).__name__}"
            )
        if self.tune is not None:
            object.__setattr__(self, "tune", checked_seconds("tune", self.tune))
        if self.records is not None:
            if not isinstance(self.records, str | os.PathLike):
                raise DTypeError(f"records must be a path, and got {type(self.records).__name__}")
            object.__setattr__(self, "records", Path(self.records).expanduser().absolute())

    @property
    def records_path(self) -> Path:
        return records_file() if self.records is None else Path(self.records)
