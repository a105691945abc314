"""What the schedules need to know about a GPU."""

import dataclasses
import json
from dataclasses import dataclass
from typing import ClassVar

from tilery.schedules.machine import KIB, Machine

SIMD_WIDTH = 32
"""The threads that run in step on Apple's GPUs."""


@dataclass(frozen=True)
class Gpu(Machine):
    """`cache_bytes` is a threadgroup's memory.

    `lanes` are the threads of a SIMD group, or 1 if kernels may use neither its matrices nor its shuffles.
    """

    max_threads: int = 1024
    max_buffers: int = 31
    emulated: bool = False
    is_gpu: ClassVar[bool] = True

    @property
    def architecture(self) -> str:
        return str(json.loads(self.target)["kind"])

    @property
    def basic(self) -> "Gpu":
        """The same with no SIMD-group functions. Its kernels have the same knobs, grids and scratch."""
        return dataclasses.replace(self, lanes=1)

    def __str__(self) -> str:
        return f"{self.architecture} (emulated on the CPU)" if self.emulated else self.architecture


METAL = Gpu(
    json.dumps({"kind": "metal", "thread_warp_size": SIMD_WIDTH}),
    lanes=SIMD_WIDTH,
    registers=128,
    cache_bytes=32 * KIB,
)
"""Apple's GPUs from the A14 and M1 on, which have SIMD-group matrices."""
EMULATED_METAL = dataclasses.replace(METAL, emulated=True)
"""It has the same kernels, and reads the same tuning records."""
