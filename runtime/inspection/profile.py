"""The time of each step of a run, against what the machine can reach."""

import json
import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilery.dsl.display import Viewable, show_bytes, views
from tilery.dsl.files import checked_path, write_atomically
from tilery.runtime.inspection.steps import StepInfo

BRIEF_SECONDS = 2e-5
"""A step this short spends much of its time on waking the threads."""
NEAR_THE_LIMIT = 0.6
"""From this share of its limit on, a step has little to gain from other loops."""


@dataclass(frozen=True)
class Peaks:
    """What the session's threads were measured to reach together."""

    flops_per_second: float
    bytes_per_second: float


@dataclass(frozen=True)
class StepProfile(StepInfo):
    """A step, and its median time."""

    seconds: float
    peaks: Peaks | None = field(repr=False)
    """The rate is for the type that it multiplies. None on a GPU, whose peaks are not measured."""

    @property
    def limit(self) -> str:
        """What it needs more time for at peak rates: "compute" or "memory". Empty with no peaks."""
        compute, memory = self._least_seconds()
        return "" if self.peaks is None else "compute" if compute >= memory else "memory"

    @property
    def share_of_peak(self) -> float:
        """How much of that limit it reaches. Winograd, and data that stay in cache, can pass 1."""
        return max(self._least_seconds()) / self.seconds if self.seconds else 0.0

    def measured(self) -> "StepProfile":
        """Itself."""
        return self

    @property
    def cause(self) -> str:
        """The likeliest reason why it is no faster. Empty with no peaks."""
        if self.peaks is None:
            return ""
        if self.share_of_peak >= NEAR_THE_LIMIT:
            if self.limit == "memory" and self.share_of_peak > 1:
                return "its arrays stay in the cache, so the bandwidth of memory is no limit"
            if self.limit == "memory":
                return "it is memory-bound; only moving fewer bytes would gain much"
            if self.rule in ("winograd", "strassen"):
                return "it is near the peak, and its algorithm does fewer operations than are counted"
            return "it is near the peak"
        if self.seconds < BRIEF_SECONDS:
            return "it is so short that starting it takes much of the time"
        if findings := self.findings:
            return findings[0]
        if self.limit == "memory":
            return "it does more for each element than is counted, or passes over its arrays several times"
        if self.rule in ("generic", "manual"):
            return "it loads too much for each operation; keep a larger tile of results in registers"
        return "packing, the edges of tiles or cache misses take the rest; tuning may help"

    def _speed(self) -> list[str]:
        if math.isnan(self.seconds):
            return ["speed: an emulator cannot measure it"]
        line = f"speed: {self.seconds * 1e3:.3f} ms, {self.gflops:.1f} GFLOP/s"
        if self.peaks is None:
            return [line]
        limit = "the bandwidth of memory" if self.limit == "memory" else "the peak"
        cause = self.cause
        others = (f"also: {finding}" for finding in self.findings if finding != cause)
        return [f"{line}, {self.share_of_peak:.0%} of {limit}", f"cause: {cause}", *others]

    def _least_seconds(self) -> tuple[float, float]:
        if self.peaks is None:
            return 0, 0
        return self.flops / self.peaks.flops_per_second, self.bytes / self.peaks.bytes_per_second

    @property
    def gflops(self) -> float:
        """Billions of operations a second."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


def rated(step: StepInfo, seconds: float, peaks: Peaks | None) -> StepProfile:
    """`peaks` are float32's. They are scaled to the instruction that the step multiplies with."""
    ratio = step._step.code.schedule.peak_ratio
    own = peaks and replace(peaks, flops_per_second=ratio * peaks.flops_per_second)
    return StepProfile(**vars(step), seconds=seconds, peaks=own)


@dataclass(frozen=True, repr=False)
class Profile(Viewable):
    """The time of each step of a run. It prints as a table."""

    steps: tuple[StepProfile, ...]
    peaks: Peaks | None

    @property
    def seconds(self) -> float:
        """The sum over the steps."""
        return sum(step.seconds for step in self.steps)

    @property
    def flops(self) -> int:
        """The sum over the steps."""
        return sum(step.flops for step in self.steps)

    def plot(self) -> Any:
        """A matplotlib figure of the slowest steps."""
        return views("figures").profile(self)

    def roofline(self) -> Any:
        """A matplotlib figure of each step's rate against its operations for each byte."""
        return views("figures").roofline(self)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the steps, end to end, as a Chrome trace, which Perfetto also opens."""
        events, start = [], 0.0
        for step in self.steps:
            facts = {name: getattr(step, name) for name in ("nodes", "schedule", "flops", "bytes", "gflops")}
            span = {"ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6, "dur": step.seconds * 1e6}
            events.append({"name": step.name, "cat": ",".join(step.filters), **span, "args": facts})
            start += step.seconds
        write_atomically({checked_path(path): json.dumps({"traceEvents": events}).encode()})

    def __repr__(self) -> str:
        width = max((len(step.name) for step in self.steps), default=0) + 2
        lines = [f"{'step':{width}}{'ms':>9}{'GFLOP/s':>9}{'bytes':>11}{'of peak':>15}  schedule"]
        lines += [
            f"{s.name:{width}}{s.seconds * 1e3:9.3f}{s.gflops:9.1f}{show_bytes(s.bytes):>11}"
            f"{f'{s.share_of_peak:.0%}' if s.peaks else '':>7} {s.limit:<7}  {s.schedule}"
            + (f"  [{s.caption}]" if s.caption != s.name else "")
            for s in self.steps
        ]
        rate = self.flops / self.seconds / 1e9 if self.seconds else 0
        lines.append(f"{'total':{width}}{self.seconds * 1e3:9.3f}{rate:9.1f}")
        if self.peaks:
            compute, memory = self.peaks.flops_per_second / 1e9, self.peaks.bytes_per_second / 1e9
            lines.append(f"Measured peaks: {compute:.0f} GFLOP/s and {memory:.0f} GB/s")
        return "\n".join(lines)


def noise_for(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An input to time with. Integers may be indices, so they are zeros."""
    if dtype != "float32":
        return np.zeros(shape, dtype)
    return np.random.default_rng(0).random(shape, np.float32)
