"""What a session tells about its steps: their kernels, and their times."""

import json
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tilery.dsl import formats
from tilery.dsl.display import Viewable, views
from tilery.dsl.files import checked_path, write_atomically
from tilery.dsl.symbolic import dims
from tilery.runtime.memory.blocks import show_bytes

if TYPE_CHECKING:
    from tilery.runtime.planned import Planned
    from tilery.schedules.cpu.machine import Machine
    from tilery.schedules.program import Step


@dataclass(frozen=True)
class StepInfo(Viewable):
    """One step of a run.

    Attributes:
        name: The handle of what it writes.
        nodes: The handles of the nodes that it computes.
        filters: The kinds of their filters, such as ("conv", "relu").
        schedule: The algorithm and its tile sizes.
        flops: The operations of the plain algorithm, which Winograd's undercuts.
        bytes: What it reads and writes, with each array counted once.
    """

    name: str
    nodes: tuple[str, ...]
    filters: tuple[str, ...]
    schedule: str
    flops: int
    bytes: int
    _step: "Step" = field(repr=False, compare=False)
    _machine: "Machine" = field(repr=False, compare=False)
    _updates: frozenset[int] = field(repr=False, compare=False)

    @property
    def on_gpu(self) -> bool:
        """Whether it is a step of a Metal session."""
        return self._machine.is_gpu

    @property
    def function(self) -> Any:
        """Its scheduled TIR function."""
        return self._step.source.function

    @property
    def source(self) -> str:
        """Its kernel, as TVMScript."""
        return str(self.function.script())

    @property
    def relax(self) -> str:
        """Its call in the Relax function `main`."""
        return str(self._step.binding.script())

    @property
    def assembly(self) -> str:
        """Its machine code, or for a GPU's step what this CPU's would be. Asking compiles it."""
        from tilery.schedules.listings import assembly  # which imports TVM

        return assembly(self._step, self._machine)

    @property
    def metal_source(self) -> str:
        """Its Metal functions, or for a CPU's step what a GPU's would be."""
        from tilery.schedules.listings import metal_source

        return metal_source(self._step, self._machine, self._updates)


def describe_steps(planned: "Planned") -> list[StepInfo]:
    described = []
    for step in planned.program.steps:
        arrays = [slot.storage for slot in (*step.inputs, step.output)]
        moved = (dims.volume(s.shape) * formats.array_dtype(s.encoding).itemsize for s in arrays)
        described.append(
            StepInfo(
                step.output.name,
                step.nodes,
                step.filters,
                step.source.schedule.description,
                dims.evaluate(step.definition.flops, planned.sizes),
                sum(dims.evaluate(size, planned.sizes) for size in moved),
                step,
                planned.program.machine,
                planned.program.updated_inputs(step),
            )
        )
    return described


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
    """None on a GPU, whose peaks are not measured."""

    @property
    def limit(self) -> str:
        """What it needs more time for at peak rates: "compute" or "memory". Empty with no peaks."""
        compute, memory = self._least_seconds()
        return "" if self.peaks is None else "compute" if compute >= memory else "memory"

    @property
    def share_of_peak(self) -> float:
        """How much of that limit it reaches. Winograd, and data that stay in cache, can pass 1."""
        return max(self._least_seconds()) / self.seconds if self.seconds else 0.0

    def _least_seconds(self) -> tuple[float, float]:
        if self.peaks is None:
            return 0, 0
        return self.flops / self.peaks.flops_per_second, self.bytes / self.peaks.bytes_per_second

    @property
    def gflops(self) -> float:
        """Billions of operations a second."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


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
            for s in self.steps
        ]
        rate = self.flops / self.seconds / 1e9 if self.seconds else 0
        lines.append(f"{'total':{width}}{self.seconds * 1e3:9.3f}{rate:9.1f}")
        if self.peaks:
            compute, memory = self.peaks.flops_per_second / 1e9, self.peaks.bytes_per_second / 1e9
            lines.append(f"Measured peaks: {compute:.0f} GFLOP/s and {memory:.0f} GB/s")
        return "\n".join(lines)
