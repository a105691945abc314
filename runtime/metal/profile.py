"""A Metal session's profile: each dispatch's launch, and what the emulator counted in it."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilery.dsl.display import show_bytes
from tilery.dsl.errors import SessionError
from tilery.runtime.inspection.profile import Profile
from tilery.runtime.metal.dispatches import Phases
from tilery.runtime.metal.driver import Counts, Dispatch
from tilery.runtime.metal.roofline import ROOFLINES
from tilery.schedules.gpu.metal import threadgroup_bytes

_CAVEAT = (
    "Counted in the emulator. The times are a roofline estimate, not a measurement: they assume\n"
    "nominal peaks, and that no cache saves a load."
)


@dataclass(frozen=True)
class DispatchProfile:
    """One dispatch. What follows `threadgroup_bytes` is None on a real GPU, where nothing counts it.

    Attributes:
        step: The name of its step.
        multiply_adds: Those of its SIMD-group matrices. A step with none has half of its `flops`, in the
            dispatch that loads most.
        bytes_read: From device memory, counting every load.
        coalescing: Of the 64-byte lines that a SIMD group's loads touch, the share of bytes that it uses.
            None if it loads nothing.
    """

    step: str
    groups: int
    threads: int
    threadgroup_bytes: int
    multiply_adds: int | None = None
    bytes_read: int | None = None
    bytes_written: int | None = None
    coalescing: float | None = None

    @property
    def estimated_seconds(self) -> dict[str, float]:
        """A roofline estimate, by the name of a GPU. Empty with no counts."""
        if self.multiply_adds is None or self.bytes_read is None or self.bytes_written is None:
            return {}
        work = self.groups, self.threads, self.multiply_adds, self.bytes_read + self.bytes_written
        return {name: gpu.seconds(*work) for name, gpu in ROOFLINES.items()}


def describe_step(
    name: str, flops: int, phases: Phases, dispatches: Sequence[Dispatch], counts: Sequence[Counts | None]
) -> list[DispatchProfile]:
    """The profiles of one step's dispatches. `counts` are the emulator's, and None on a real GPU."""
    memory = {phase["name"]: threadgroup_bytes(phase["text"]) for phase in phases}
    launches = [(name, d.groups, d.threads, memory[d.function]) for d in dispatches]
    known = [count for count in counts if count]
    if not known:
        return [DispatchProfile(*launch) for launch in launches]
    sums = [count.matrix_multiply_adds for count in known]
    if not any(sums):
        sums[max(range(len(known)), key=lambda number: known[number].bytes_read)] = flops // 2
    return [
        DispatchProfile(*launch, multiply_adds, count.bytes_read, count.bytes_written, count.coalescing)
        for launch, multiply_adds, count in zip(launches, sums, known, strict=True)
    ]


@dataclass(frozen=True, repr=False)
class GpuProfile(Profile):
    """A profile with its dispatches. The emulator's is not timed, and its steps' seconds are NaN."""

    dispatches: tuple[DispatchProfile, ...]
    is_timed: bool

    @property
    def estimated_seconds(self) -> dict[str, float]:
        """The sum of the dispatches' roofline estimates, by the name of a GPU. Empty on a real one."""
        estimates = [dispatch.estimated_seconds for dispatch in self.dispatches]
        return {} if self.is_timed else {name: sum(each[name] for each in estimates) for name in ROOFLINES}

    def _require_times(self) -> None:
        if not self.is_timed:
            raise SessionError(
                "the emulator's times say nothing about a GPU; print its profile for the counts"
            )

    def plot(self) -> Any:
        self._require_times()
        return super().plot()

    def roofline(self) -> Any:
        self._require_times()
        return super().roofline()

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        self._require_times()
        super().save_trace(path)

    def _table(self) -> str:
        heads = ["groups", "threads", "group memory"]
        if not self.is_timed:
            heads += [
                "multiply-adds",
                "loaded",
                "stored",
                "coalesced",
                *(f"µs, {name}" for name in ROOFLINES),
            ]
        rows = [["dispatch of", *heads], *map(_cells, self.dispatches)]
        if totals := [f"{seconds * 1e6:.1f}" for seconds in self.estimated_seconds.values()]:
            rows.append(["estimated total", *[""] * (len(heads) - len(totals)), *totals])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
        return "\n".join(lines if self.is_timed else [*lines, _CAVEAT])

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self._table()}" if self.is_timed else self._table()

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_() if self.is_timed else ''}<pre>{html.escape(self._table())}</pre>"


def _cells(d: DispatchProfile) -> list[str]:
    cells = [d.step, str(d.groups), str(d.threads), show_bytes(d.threadgroup_bytes)]
    if d.bytes_read is None or d.bytes_written is None:
        return cells
    cells += [f"{d.multiply_adds:,}", show_bytes(d.bytes_read), show_bytes(d.bytes_written)]
    cells.append("" if d.coalescing is None else f"{d.coalescing:.0%}")
    return [*cells, *(f"{seconds * 1e6:.1f}" for seconds in d.estimated_seconds.values())]
