"""The CPU's `Loader`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilery.dsl.errors import ArgumentError
from tilery.runtime.cpu.opening import Artifact, LibraryInstance
from tilery.runtime.cpu.routine import CpuRoutine
from tilery.runtime.targets import Server, Target
from tilery.runtime.workers.jobs import Routine


def files_beside(path: Path) -> list[Path]:
    return [path.with_suffix(".h")]


def open_export(path: Path, target: Target, threads: int, server: Server | None) -> LibraryInstance:
    if target != "llvm" or server:
        raise ArgumentError(f"{path} is for a CPU, and so takes no target or tracker")
    return LibraryInstance(Artifact(path), threads)


def open_routine(routine: Routine, blocks: Sequence[np.ndarray], guard: int, threads: int) -> CpuRoutine:
    return CpuRoutine(routine, blocks, guard, threads)
