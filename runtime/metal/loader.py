"""Metal's `Loader`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilery.dsl.errors import UnsupportedError
from tilery.runtime.metal.bundle_files import BundlePaths
from tilery.runtime.metal.bundle_instance import Bundle, BundleInstance
from tilery.runtime.metal.discovery import EMULATED, find_device
from tilery.runtime.metal.routine import GpuRoutine
from tilery.runtime.targets import Server, Target
from tilery.runtime.workers.jobs import Routine


def files_beside(path: Path) -> list[Path]:
    return [file for file in vars(BundlePaths.beside(path)).values() if file != path]


def open_export(path: Path, target: Target, threads: int, server: Server | None) -> BundleInstance:
    emulated = target == EMULATED
    bundle = Bundle(path, emulated)
    try:
        return BundleInstance(bundle, find_device(emulated, server))
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot run {path}: {error}. Use target={EMULATED!r}, or tracker=") from None


def open_routine(routine: Routine, blocks: Sequence[np.ndarray], guard: int, threads: int) -> GpuRoutine:
    return GpuRoutine(routine, find_device(routine.target == EMULATED, None), blocks, guard)
