"""The limits that a GPU's kernels, and the code that launches them, keep to."""

from dataclasses import dataclass

from tilery.schedules.machine import KIB, Machine

SIMD_WIDTH = 32
"""The threads that run in step on Apple's GPUs."""
FEWEST_THREADS = 2 * SIMD_WIDTH
"""The fewest threads in a threadgroup that counts towards filling a GPU."""
THREADGROUP_BYTES = 32 * KIB
MAX_OPEN_SIZE = 2**24
"""The largest value of an open size. The bound lets most of a generic kernel's indexing be 32-bit."""
INFINITY_BITS = 0x7F800000
"""The bits of infinity.

Kernels take them as an argument, so that fast-math cannot fold tests for NaN away.
"""


@dataclass(frozen=True)
class GpuLimits(Machine):
    """The sizes of a GPU, from which its launches are shaped.

    Attributes:
        max_threads: The most threads in a threadgroup.
        max_buffers: The most buffers that a kernel may take.
        cores: The cores to plan for, by default those of a base M1.
        groups_per_core: The threadgroups that a core needs, to have work while some wait for memory.
    """

    max_threads: int = 1024
    max_buffers: int = 31
    cores: int = 8
    groups_per_core: int = 8

    @property
    def has_simdgroup_matrix(self) -> bool:
        """Whether kernels may use a SIMD group's matrices and shuffles."""
        return self.lanes == SIMD_WIDTH

    @property
    def busy_groups(self) -> int:
        """The threadgroups that keep every core busy."""
        return self.cores * self.groups_per_core

    def is_filled_by(self, groups: int, threads: int) -> bool:
        return groups >= self.busy_groups and threads >= FEWEST_THREADS

    def threads_for(self, count: int, most: int) -> int:
        """The largest threadgroup, of up to `most`, with which `count` threads still fill every core."""
        while most > FEWEST_THREADS and count < most * self.busy_groups:
            most //= 2
        return most


def as_gpu(machine: Machine) -> GpuLimits:
    assert isinstance(machine, GpuLimits)
    return machine
