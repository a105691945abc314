"""What the schedules need to know about a GPU."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.cpu.machine import host
from tilery.schedules.gpu import foreign, metal
from tilery.schedules.gpu.kernel import Kernel
from tilery.schedules.gpu.limits import SIMD_WIDTH, THREADGROUP_BYTES, GpuLimits
from tilery.schedules.gpu.rules import CLAIMS, RULES
from tilery.schedules.machine import Machine


@dataclass(frozen=True)
class Gpu(GpuLimits):
    """A GPU as a target. `cache_bytes` is a threadgroup's memory.

    `lanes` are the threads of a SIMD group, or 1 if kernels may use neither its matrices nor its shuffles.
    """

    emulated: bool = False

    processor = "GPU"
    language = "Metal"
    rules = RULES
    claims = CLAIMS
    kernel_writer = Kernel
    vectorizes_loops = False
    precisions = (*Machine.precisions, "16bit")
    counts_turns = True
    lacks = ("float64", "int16", "uint16", "uint32", "uint64")
    reads_host_memory = False
    allows_aliasing = False  # Metal forbids two arguments of a kernel to overlap

    def preparer(self) -> Machine:
        return host()

    def listing(self, code: KernelCode, updated: frozenset[int]) -> str:
        texts = [phase["text"] for phase in metal.translate(code, updated, METAL)]
        return "\n".join(texts) or "// This step has no dispatch."

    def foreign_phase(self, statement: Any) -> tuple[list[Any], Any]:
        return foreign.as_phase(statement)

    @property
    def is_emulated(self) -> bool:
        return self.emulated

    @property
    def target_name(self) -> str:
        return f"{self.architecture}-emulated" if self.emulated else self.architecture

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
    cache_bytes=THREADGROUP_BYTES,
)
"""Apple's GPUs from the A14 and M1 on, which have SIMD-group matrices."""
EMULATED_METAL = dataclasses.replace(METAL, emulated=True)
"""Metal, emulated on the CPU. It has the same kernels, and reads the same tuning records."""
