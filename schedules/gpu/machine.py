"""What the schedules need to know about a GPU."""

import dataclasses
import json
from dataclasses import dataclass
from typing import ClassVar

from tilery.schedules.machine import KIB, Machine


@dataclass(frozen=True)
class Gpu(Machine):
    """`lanes` are the threads of a SIMD group, and `cache_bytes` is a threadgroup's memory."""

    max_threads: int = 1024
    max_buffers: int = 31
    emulated: bool = False
    is_gpu: ClassVar[bool] = True

    @property
    def architecture(self) -> str:
        return str(json.loads(self.target)["kind"])

    def __str__(self) -> str:
        return f"{self.architecture} (emulated on the CPU)" if self.emulated else self.architecture


METAL = Gpu(
    json.dumps({"kind": "metal", "thread_warp_size": 32}), lanes=32, registers=128, cache_bytes=32 * KIB
)
"""Apple's GPUs from the A14 and M1 on, which have SIMD-group matrices."""
EMULATED_METAL = dataclasses.replace(METAL, emulated=True)
"""It has the same kernels, and reads the same tuning records."""
