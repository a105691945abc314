"""The calibration batches, and the error of a graph on them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.compiler import compile
from tilery.dsl.display import show_bytes
from tilery.dsl.errors import ArgumentError, DTypeError, MemoryLimitError, about
from tilery.dsl.graph import Graph
from tilery.dsl.modes import SessionMode
from tilery.dsl.nodes import ImageNode
from tilery.runtime.feeding.arrays import as_array, by_handle
from tilery.runtime.session import Session
from tilery.runtime.system.progress import Progress

MOST_BYTES = 2**31
MOST_BATCHES = 100_000
"""Every batch is kept and run many times. These also stop an iterable that never ends."""


@dataclass(frozen=True)
class Batch:
    """Some inputs, and the results that the float graph gives for them."""

    inputs: dict[str, np.ndarray]
    wanted: dict[str, np.ndarray]


def read_batches(
    graph: Graph, batches: Iterable[Any], on_each: Callable[[], None]
) -> list[dict[str, np.ndarray]]:
    """Copies, since a loader may fill the same array again."""
    if (
        isinstance(batches, Mapping | str | bytes)
        or hasattr(batches, "shape")
        or not isinstance(batches, Iterable)
    ):
        raise DTypeError(
            f"batches must be an iterable of inputs as `run` takes them, such as [x] or [{{'x': x}}], "
            f"and got one {type(batches).__name__}"
        )
    handles, found, size = {node.handle: node for node in (*graph.inputs, *graph.labels)}, [], 0
    for number, batch in enumerate(batches):
        with about(f"batch {number}"):
            if isinstance(batch, tuple | list) and batch and all(hasattr(part, "shape") for part in batch):
                batch = dict(zip(handles, batch, strict=False))  # as a DataLoader gives, with any labels last
            arrays = {
                h: np.array(as_array(h, value)) for h, value in by_handle(batch, handles, "input").items()
            }
            for handle, array in arrays.items():
                require_finite(array, f"input {handle!r}")
        found.append(arrays)
        size += sum(array.nbytes for array in arrays.values())
        if size > MOST_BYTES or number >= MOST_BATCHES:
            raise MemoryLimitError(
                f"the batches pass {show_bytes(MOST_BYTES)} or {MOST_BATCHES:,} in number; "
                "a few dozen typical inputs are enough"
            )
        on_each()
    if not any(array.size for arrays in found for array in arrays.values()):
        raise ArgumentError("quantize needs at least one batch of typical inputs, and got none")
    return found


def require_finite(array: np.ndarray, what: str) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ArgumentError(
            f"{what} holds {'NaN' if np.isnan(array).any() else 'infinity'}, which has no code"
        )


def result_handles(graph: Graph) -> list[str]:
    return [node.handle for node in graph.results if isinstance(node, ImageNode)]


class Runner:
    """Compiles and runs graphs, and shows how many runs there have been and what `stage` they are for."""

    def __init__(self, threads: int | None, view: Progress) -> None:
        self._threads, self._view, self._runs = threads, view, 0
        self.stage = "reading the batches"

    def tick(self) -> None:
        self._runs += 1
        self._view.update(self._runs, self.stage)

    def compile(self, graph: Graph, precision: str = "float32") -> Session:
        """Batches may differ in shape, so each shape's kernels are kept."""
        return compile(graph, threads=self._threads, precision=precision, modes=[SessionMode.MEMORY_CACHE])

    def errors(self, session: Session, batches: Sequence[Batch]) -> dict[str, float]:
        """Each result's relative RMS error."""
        totals = {handle: np.zeros(2) for handle in batches[0].wanted}
        for batch in batches:
            found = session.run(batch.inputs)
            for handle, wanted in batch.wanted.items():
                exact = wanted.astype(np.float64)
                totals[handle] += np.sum((found[handle] - exact) ** 2), np.sum(exact**2)
            self.tick()
        return {handle: _ratio(*total) for handle, total in totals.items()}


def _ratio(error: float, size: float) -> float:
    if error == 0:
        return 0
    return math.sqrt(error / size) if size and math.isfinite(error) else math.inf
