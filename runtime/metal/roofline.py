"""A roofline estimate of a dispatch's time on Apple GPUs. It has never been held against a measurement."""

from dataclasses import dataclass

from tilery.schedules.gpu.limits import FEWEST_THREADS, GpuLimits

DISPATCH_SECONDS = 3e-6
"""The assumed overhead of each dispatch."""


@dataclass(frozen=True)
class Roofline:
    """A GPU's nominal peaks, in float32."""

    cores: int
    flops_per_second: float
    bytes_per_second: float

    def seconds(self, groups: int, threads: int, multiply_adds: int, nbytes: float) -> float:
        """A dispatch's estimated time. One that is too small to fill the cores gets a share of both peaks."""
        busy_threads = self.cores * GpuLimits.groups_per_core * FEWEST_THREADS
        share = min(groups / self.cores, groups * threads / busy_threads, 1)
        at_peak = max(2 * multiply_adds / self.flops_per_second, nbytes / self.bytes_per_second)
        return DISPATCH_SECONDS + at_peak / share


ROOFLINES = {"M1": Roofline(8, 2.6e12, 68e9), "M1 Ultra": Roofline(64, 21e12, 800e9)}
"""A base GPU and a large one."""
RANKED_FOR = "M1"
"""The one whose estimates the tuner takes for times in the emulator. Launches are shaped for it too."""
