"""What a machine is asked to measure. It is plain data, and running it needs no TVM."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilery.runtime.system.native import Argument

JOB_VERSION = 4
"""A client and a server must agree on it. Raise it when this file or the kernels' C signature changes."""

Call = tuple[str, tuple[Argument, ...]]
"""A kernel's symbol and its arguments. Base `n` is the routine's buffer `n - 1`."""


@dataclass(frozen=True)
class Buffer:
    """Memory for a routine.

    Attributes:
        seed: That of the noise which fills it. With None, kernels write it before they read it.
            A job's routines share the buffers that have a seed and are equal.
        scale: The noise's standard deviation.
        cold: Whether a network reads it only once a run, so that it has left the caches by then.
        whole: Whether the noise is rounded, as the weights of an integer product are.
        narrow: Whether it is a result of 16-bit or integer products, and so is only near its definition.
    """

    nbytes: int
    encoding: str = "uint8"
    seed: int | None = None
    scale: float = 1.0
    cold: bool = False
    whole: bool = False
    narrow: bool = False


@dataclass(frozen=True)
class Routine:
    """Kernel calls: `setup` once, and then `calls` for each run. A kernel's output is the last buffer.

    Attributes:
        library: The objects linked for this system, if that is done already.
        target: The name of the target whose backend made the objects, and can load them.
    """

    objects: Mapping[str, bytes]
    buffers: tuple[Buffer, ...]
    setup: tuple[Call, ...]
    calls: tuple[Call, ...]
    library: bytes | None = None
    target: str = "llvm"


@dataclass(frozen=True)
class Job:
    """Routines to time by turns, so that a change in the machine's load reaches all of them.

    Attributes:
        seconds: About how long to go on, once there have been `rounds`.
        reference: What the last routine must agree with.
        elements: How many elements of its output buffer the reference writes.
        footprint: The bytes that the network goes through between two runs of this kernel.
        hopeless: Stop early once the last routine's best time is this many times the first one's.
    """

    routines: tuple[Routine, ...]
    threads: int
    rounds: int
    seconds: float
    reference: Routine | None = None
    elements: int = 0
    footprint: int = 0
    hopeless: float = math.inf


Times = list[list[list[float]]]
"""Seconds, by routine, round and call."""
