"""What `ty.load` and the tuner's runners ask of a backend. This half of it compiles no kernel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from tilery.runtime.exported.loaded import Instance
from tilery.runtime.targets import Server, Target
from tilery.runtime.workers.jobs import Routine


class LoadedRoutine(Protocol):
    """A routine with its code and its memory, after its setup."""

    def repeat(self, count: int) -> None:
        """Ask that `run` do that many more runs, each with cold buffers of its own."""

    def run(self) -> np.ndarray:
        """Seconds, by run and call."""

    def blocks(self) -> Sequence[np.ndarray]:
        """What each buffer holds now, with its guards."""


class Loader(Protocol):
    """A module with these functions."""

    def files_beside(self, path: Path) -> list[Path]:
        """The other files that an export to `path` writes."""

    def open_export(self, path: Path, target: Target, threads: int, server: Server | None) -> Instance:
        """Check an export and load it. `target` is "llvm" if the user gave none."""

    def open_routine(
        self, routine: Routine, blocks: Sequence[np.ndarray], guard: int, threads: int
    ) -> LoadedRoutine:
        """`blocks` are the first content of its buffers, with `guard` bytes at either end."""
