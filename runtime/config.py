"""A session's configuration, and the choice of its target."""

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilery.dsl.checks import choice
from tilery.dsl.errors import ArgumentError, DTypeError
from tilery.dsl.modes import SessionMode, checked_modes
from tilery.runtime import backends
from tilery.runtime.system.cache import records_file
from tilery.runtime.targets import Server
from tilery.runtime.workspaces.manager import WorkspaceManager

MAX_THREADS = 1024
DEFAULT_KEY = "tilery"
PRECISIONS = ("float32", "strict", "16bit")


def checked_threads(threads: object) -> int:
    if (
        isinstance(threads, numbers.Integral)
        and not isinstance(threads, bool)
        and 0 < int(threads) <= MAX_THREADS
    ):
        return int(threads)
    raise ArgumentError(f"threads must be an integer from 1 to {MAX_THREADS}, and got {threads!r}")


def checked_address(text: object) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+):(\d{1,5})", text) if isinstance(text, str) else None
    if found is None or not 0 < int(found[2]) < 2**16:
        raise ArgumentError(f"tracker must be a host and a port, as in '127.0.0.1:9190', and got {text!r}")
    return found[1], int(found[2])


def checked_key(key: object) -> str:
    if not isinstance(key, str) or not re.fullmatch(r"[\w.-]+", key, re.ASCII):
        raise ArgumentError(f"key must be letters, digits, '_', '.' and '-', and got {key!r}")
    return key


def checked_seconds(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ArgumentError(f"{name} must be a positive number of seconds, and got {value!r}")
    return float(value)


def checked_limit(limit: object) -> int:
    """Any positive number, since a limit is often worked out, as in `plan.total_bytes / 8`."""
    if not isinstance(limit, numbers.Real) or isinstance(limit, bool) or not 0 < float(limit) < math.inf:
        raise ArgumentError(f"memory_limit must be a positive number of bytes, and got {limit!r}")
    return int(float(limit))


def checked_passes(passes: object) -> tuple[Callable[[Any], Any], ...]:
    if passes is None:
        return ()
    if not isinstance(passes, Iterable) or isinstance(passes, str | Mapping | set):
        raise DTypeError(f"passes must be a list, as in passes=[my_pass], and got {type(passes).__name__}")
    listed = tuple(passes)
    for number, given in enumerate(listed):
        if not callable(given):
            raise DTypeError(
                f"passes[{number}] must be a TVM pass or a function from IRModule to IRModule, "
                f"and is {type(given).__name__}"
            )
    return listed


@dataclass(frozen=True)
class SessionConfig:
    """The keywords of `compile`, as one value.

    Attributes:
        target: "llvm" for this CPU, a TVM target dict for a CPU whose code this one can run, "metal",
            or "metal-emulated".
        modes: At most one of each pair of `SessionMode`s. The others keep their defaults.
        threads: By default, the cores that this process may use.
        workspaces: The session's allocator. By default every array type shares one arena.
        tune: Seconds to spend on tuning first, as `ty.tune` would. It needs every input's shape.
        records: The file of tuning records. By default, it is one in the cache folder.
        tracker: "host:port" of an RPC tracker, to run on the Metal device of one of its servers.
        key: Which of the tracker's servers.
        precision: "float32" is within 1e-4 of the largest output, and may use Winograd's algorithm. With
            "strict", each output is a plain sum of its own inputs, so zeros stay zeros. "16bit" is the
            fastest arithmetic on the target whose error is no worse than bfloat16's, for inference.
        passes: TVM passes, or functions from `IRModule` to `IRModule`. They run in order on the module that
            `session.ir` shows, and their result is what is built, run and exported.
        max_shapes: The largest input shapes. Every axis in which they differ from `shapes` is left open,
            as by RESIZE_FIX, and an export takes sizes up to these.
        memory_limit: The most bytes that the plan may take, weights apart. Layers are tiled or recomputed
            to fit, and a limit that cannot be met is refused with the least that can.
    """

    target: str | Mapping[str, Any] = "llvm"
    modes: Iterable[SessionMode | int | str] = ()
    threads: int | None = None
    workspaces: WorkspaceManager | None = None
    tune: float | None = None
    records: str | os.PathLike[str] | None = None
    tracker: str | None = None
    key: str = DEFAULT_KEY
    precision: str = "float32"
    passes: Iterable[Callable[[Any], Any]] = ()
    max_shapes: Any = None
    memory_limit: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "modes", checked_modes(self.modes))
        if isinstance(self.target, Mapping):
            object.__setattr__(self, "target", dict(self.target))
        elif not isinstance(self.target, str) or self.target not in backends.targets():
            raise ArgumentError(
                f"target must be one of {', '.join(map(repr, backends.targets()))} or a TVM target dict, "
                f"and got {self.target!r}"
            )
        if self.threads is not None:
            object.__setattr__(self, "threads", checked_threads(self.threads))
        if self.workspaces is not None and not isinstance(self.workspaces, WorkspaceManager):
            raise DTypeError(
                f"workspaces must be a WorkspaceManager, and got {type(self.workspaces).__name__}"
            )
        if self.tracker is not None:
            checked_address(self.tracker)
        checked_key(self.key)
        choice("precision", self.precision, PRECISIONS)
        object.__setattr__(self, "passes", checked_passes(self.passes))
        if isinstance(self.max_shapes, Mapping):
            object.__setattr__(self, "max_shapes", dict(self.max_shapes))
        if self.memory_limit is not None:
            object.__setattr__(self, "memory_limit", checked_limit(self.memory_limit))
        if self.tune is not None:
            object.__setattr__(self, "tune", checked_seconds("tune", self.tune))
        if self.records is not None:
            if not isinstance(self.records, str | os.PathLike):
                raise DTypeError(f"records must be a path, and got {type(self.records).__name__}")
            object.__setattr__(self, "records", Path(self.records).expanduser().absolute())

    @property
    def remote(self) -> Server | None:
        """The tracker's address and the servers' key, if work goes to another machine."""
        return None if self.tracker is None else (checked_address(self.tracker), self.key)

    @property
    def records_path(self) -> Path:
        """The file of tuning records in use."""
        return records_file() if self.records is None else Path(self.records)
