"""The limits that a GPU's kernels, and the code that launches them, keep to."""

from dataclasses import dataclass

from tilery.schedules.machine import Machine

SIMD_WIDTH = 32
"""The threads that run in step on Apple's GPUs."""
MAX_OPEN_SIZE = 2**24
"""Bounding each open size lets most of a generic kernel's indexing be 32-bit."""
INFINITY_BITS = 0x7F800000
"""Passed to kernels as an argument, so that fast-math cannot fold their tests for NaN away."""


@dataclass(frozen=True)
class GpuLimits(Machine):
    """A machine with a limit on the threads in a threadgroup, and on the buffers that a kernel takes."""

    max_threads: int = 1024
    max_buffers: int = 31
