"""What a session tells about its steps: their kernels, and their times."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tilery.dsl import dims, formats
from tilery.runtime.blocks import show_bytes

if TYPE_CHECKING:
    from tilery.runtime.planned import Planned


@dataclass(frozen=True)
class StepInfo:
    """One step of a run.

    Attributes:
        name: The handle of what it writes.
        nodes: The handles of the nodes that it computes.
        filters: The kinds of their filters, such as ("conv", "relu").
        schedule: The algorithm and its tile sizes.
        flops: The operations of the plain algorithm, which Winograd's undercuts.
        bytes: What it reads and writes, with each array counted once.
        function: Its scheduled TIR function.
    """

    name: str
    nodes: tuple[str, ...]
    filters: tuple[str, ...]
    schedule: str
    flops: int
    bytes: int
    function: Any = field(repr=False, compare=False)

    @property
    def source(self) -> str:
        """Its kernel, as TVMScript."""
        return str(self.function.script())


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
                step.source.function,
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
class Profile:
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
