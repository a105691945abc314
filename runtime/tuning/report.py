"""What tuning found."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilery.dsl.display import Viewable, views


def _gain(speedup: float, uncertainty: float) -> str:
    digits = 3 if uncertainty < 0.01 else 2
    doubt = ", within noise" if speedup - uncertainty <= 1 else ""
    return f"{speedup:.{digits}f} ± {uncertainty:.{digits}f}×{doubt}"


@dataclass(frozen=True)
class KernelReport:
    """One kernel, timed within the network.

    Attributes:
        names: The steps that call it. Its times are the sum over those.
        changed: Whether later sessions use another schedule than before.
        uncertainty: Half the 95% interval of `speedup`. It is 0 if nothing changed.
        captions: For each of those steps, the nodes that it computes, as one line.
    """

    names: tuple[str, ...]
    trials: int
    changed: bool
    schedule_before: str
    schedule_after: str
    seconds_before: float
    seconds_after: float
    uncertainty: float = 0.0
    captions: tuple[str, ...] = ()

    @property
    def multiplicity(self) -> str:
        """What follows its name in a view: " ×3" if three steps call it, and nothing if one does."""
        return f" ×{len(self.names)}" if len(self.names) > 1 else ""

    @property
    def speedup(self) -> float:
        """Its time before over its time after."""
        return self.seconds_before / self.seconds_after if self.seconds_after else 1.0

    @property
    def gain(self) -> str:
        """The speed-up with its uncertainty, as text."""
        return _gain(self.speedup, self.uncertainty) if self.changed else "none"

    @property
    def outcome(self) -> str:
        """`schedule_after`, marked if only knobs changed that its text does not name."""
        is_alike = self.changed and self.schedule_after == self.schedule_before
        return self.schedule_after + (" (other knobs tuned)" if is_alike else "")


@dataclass(frozen=True, repr=False)
class TuningReport(Viewable):
    """What `ty.tune` returns. It prints as a table.

    Attributes:
        failures: How many trials failed, by reason.
        uncertainty: Half the 95% interval of `speedup`, from the rounds that confirmed it. 0 with no gain.
        records: The file that the results were added to.
        notes: Why there are fewer results than there might be.
        is_estimate: Whether its times are roofline estimates from the emulator, and not measurements.
    """

    kernels: tuple[KernelReport, ...]
    failures: Mapping[str, int]
    elapsed_s: float
    target: str
    threads: int
    records: Path
    notes: tuple[str, ...]
    uncertainty: float = 0.0
    is_estimate: bool = False

    @property
    def trials(self) -> int:
        """The candidates that were tried, failures included."""
        return sum(kernel.trials for kernel in self.kernels)

    @property
    def seconds_before(self) -> float:
        """A run with the schedules that `compile` used before."""
        return sum(kernel.seconds_before for kernel in self.kernels)

    @property
    def seconds_after(self) -> float:
        """A run with those that it uses now."""
        return sum(kernel.seconds_after for kernel in self.kernels)

    @property
    def speedup(self) -> float:
        """Of the whole network. It is 1 if nothing was confirmed."""
        return self.seconds_before / self.seconds_after if self.seconds_after else 1.0

    @property
    def gain(self) -> str:
        """The speed-up with its uncertainty, as text, or "no gain"."""
        gain = _gain(self.speedup, self.uncertainty) if any(k.changed for k in self.kernels) else "no gain"
        return f"{gain}, estimated" if self.is_estimate else gain

    def plot(self) -> Any:
        """A matplotlib figure of the slowest kernels, before and after."""
        return views("figures").report(self)

    def as_dict(self) -> dict[str, Any]:
        """The fields and the totals, as data that `json.dumps` takes."""
        totals = {n: getattr(self, n) for n in ("trials", "seconds_before", "seconds_after", "speedup")}
        return {**totals, **dataclasses.asdict(self), "records": str(self.records)}

    def __repr__(self) -> str:
        names = [k.names[0] + k.multiplicity for k in self.kernels]
        width = max(map(len, [*names, "kernel"])) + 2
        lines = [f"{'kernel':{width}}{'trials':>6}{'ms before':>11}{'ms after':>10}  {'gain':<14}  schedule"]
        for name, k in zip(names, self.kernels, strict=True):
            times = f"{k.seconds_before * 1e3:11.3f}{k.seconds_after * 1e3:10.3f}"
            schedule = (
                k.outcome if k.schedule_after == k.schedule_before else f"{k.schedule_before} → {k.outcome}"
            )
            nodes = "".join(f"  [{caption}]" for caption in k.captions if caption != name)
            lines.append(f"{name:{width}}{k.trials:6}{times}  {k.gain:<14}  {schedule}{nodes}")
        times = f"{self.seconds_before * 1e3:11.3f}{self.seconds_after * 1e3:10.3f}"
        lines.append(f"{'total':{width}}{self.trials:6}{times}  {self.gain} on {self.target}")
        lines += [f"{count} trial(s) failed: {reason}" for reason, count in self.failures.items()]
        return "\n".join([*lines, *self.notes])
