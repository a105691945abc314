"""What sessions, exports, profiles and the tuner all run: steps, their arguments, and a memory plan.

An argument is a place in a numbered buffer, or an open size. Each user maps the buffers to its own addresses.
"""

import enum
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tilery.dsl import formats
from tilery.dsl.nodes import Allocator
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.runtime.memory.plan import Plan
from tilery.schedules.program import Program, Slot, Step
from tilery.schedules.storage import Storage

if TYPE_CHECKING:
    from tilery.schedules.common.kernel import KernelCode


class ArgumentKind(enum.Enum):
    """What a kernel does with the bytes of an argument."""

    READ = enum.auto()
    WRITE = enum.auto()
    SHARED_SCRATCH = enum.auto()
    WORKER_SCRATCH = enum.auto()


class Place(NamedTuple):
    """The bytes that a kernel takes as one argument. `buffer` is None if the step needs no scratch."""

    kind: ArgumentKind
    buffer: int | None
    offset: int
    nbytes: int


class OpenSize(NamedTuple):
    """A size that a kernel takes as an argument, and its value in this plan."""

    symbol: Symbol
    value: int


class Count(NamedTuple):
    """A size that an earlier step of the run has written to a buffer."""

    buffer: int


Arguments: TypeAlias = tuple[Place | OpenSize | Count, ...]
Span: TypeAlias = tuple[int | None, int, int]
"""A buffer, an offset in it, and a number of bytes."""


def arguments_of(
    code: "KernelCode",
    inputs: Iterable[Span],
    outputs: Iterable[Span],
    scratch: Sequence[Span],
    sizes: Mapping[Symbol, int],
    counts: Mapping[Symbol, int] | None = None,
) -> Arguments:
    """One call's arguments, in the order in which every kernel takes them.

    Args:
        scratch: A span for each of the `scratch_sizes`.
        counts: The buffer of each size that depends on data.
    """
    return (
        *(Place(ArgumentKind.READ, *span) for span in inputs),
        *(Count(counts[s]) if counts and s in counts else OpenSize(s, sizes[s]) for s in code.symbols),
        *(Place(ArgumentKind.WRITE, *span) for span in outputs),
        *(Place(ArgumentKind.SHARED_SCRATCH, *span) for span in scratch[:-1]),
        Place(ArgumentKind.WORKER_SCRATCH, *scratch[-1]),
    )


def scratch_sizes(code: "KernelCode", sizes: Mapping[Symbol, int], threads: int) -> list[int]:
    """The bytes of each allocation that the threads share, and last of their own scratch together."""
    return [*(dims.evaluate(size, sizes) for size in code.shared_scratch), code.worker_scratch * threads]


def bytes_of(storage: Storage, sizes: Mapping[Symbol, int]) -> int:
    """`storage.nbytes` at given sizes, without the cost of multiplying symbols."""
    itemsize = formats.array_dtype(storage.encoding).itemsize
    return math.prod(dims.evaluate_shape(storage.whole, sizes)) * itemsize


def allocator_of(slots: Iterable[Slot]) -> Allocator:
    """That of tensors which share their bytes."""
    chosen = (slot.record.allocator for slot in slots if slot.record)
    return next((allocator for allocator in chosen if allocator != "temporary"), "temporary")


def core_arguments(arguments: Arguments) -> tuple[tuple[int, int], ...]:
    """As bases and offsets for the C core, where base 0 is zero and base `n + 1` is buffer `n`."""

    def pair(argument: Place | OpenSize | Count) -> tuple[int, int]:
        if isinstance(argument, Place):
            return 0 if argument.buffer is None else 1 + argument.buffer, argument.offset
        return (0, argument.value) if isinstance(argument, OpenSize) else (-1 - argument.buffer, 0)

    return tuple(map(pair, arguments))


@dataclass(frozen=True, eq=False)
class Executable:
    """A program at fixed sizes, with a place for every argument of every step.

    The first buffers are the plan's, in its order. The others are weights and the caller's arrays.

    Attributes:
        arguments: For each step.
        tensors: For each buffer, the tensors that live in it. Scratch has none.
        buffer_of: For each tensor, its buffer.
    """

    program: Program
    sizes: Mapping[Symbol, int]
    plan: Plan
    arguments: tuple[Arguments, ...]
    tensors: tuple[tuple[Slot, ...], ...]
    buffer_of: Mapping[Slot, int]

    def calls(self) -> Iterator[tuple[Step, Arguments]]:
        """Each step, which has its kernel, and its arguments."""
        return zip(self.program.steps, self.arguments, strict=True)

    def table(self) -> Iterator[tuple[Arguments, tuple[int, int, int]]]:
        """For the C core: each step's arguments and flags, and the fields that say how it runs."""
        for number, (step, arguments) in enumerate(self.calls()):
            only_if, unless = step.control[:2]
            flags = (Count(self.buffer_of[slot]) for slot in (*only_if, *unless))
            yield (*arguments, *flags), (len(only_if), len(unless), self.program.jumps.get(number, -1))

    def is_planned(self, buffer: int) -> bool:
        return buffer < len(self.plan.buffers)

    def allocator(self, slot: Slot) -> Allocator:
        return allocator_of(self.tensors[self.buffer_of[slot]])
