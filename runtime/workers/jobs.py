"""What a machine is asked to measure. It is plain data, and running it needs no TVM."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilery.runtime.system.native import Argument

JOB_VERSION = 5
"""The version of the protocol with servers. Raise it when these classes or the kernels' C signature change.
"""

Call = tuple[str, tuple[Argument, ...]]
"""A kernel's symbol and its arguments. Base `n` is the routine's buffer `n - 1`."""


@dataclass(frozen=True)
class RoutineBuffer:
    """The size and the first content of one of a routine's buffers.

    Attributes:
        seed: That of the noise which fills it. With None, kernels write it before they read it. A job's
            routines share the buffers that have a seed and are equal.
        scale: The noise's standard deviation.
        cold: Whether a network reads it only once a run, so that it has left the caches by then.
        whole: Whether the noise is rounded to integers, as the weights of an integer product are.
        narrow: Whether it is a result of 16-bit or integer products, and so is checked with a wider
            tolerance.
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
    """A self-contained benchmark: object code, buffers, and the kernel calls to make on them.

    `setup` runs once, and then `calls` for each run. A kernel's output is the last buffer.

    Attributes:
        objects: The object code of each kernel, by symbol.
        library: The objects linked for this system, if that is done already.
        target: The name of the target whose backend made the objects, and can load them.
    """

    objects: Mapping[str, bytes]
    buffers: tuple[RoutineBuffer, ...]
    setup: tuple[Call, ...]
    calls: tuple[Call, ...]
    library: bytes | None = None
    target: str = "llvm"


@dataclass(frozen=True)
class Job:
    """Routines to time in alternation, so that a change in the machine's load affects all of them.

    Attributes:
        rounds: The fewest rounds. Each routine is timed once in a round.
        seconds: About how long to go on, if `rounds` take less.
        reference: A routine whose output that of the last routine must agree with.
        elements: How many elements of its output buffer the reference writes.
        footprint: The bytes that the network touches between two runs of this kernel. As many are read before
            each round, to leave the caches as the network would.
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
