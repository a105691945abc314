"""Combining one value from each of several neighbouring threads, so that all of them have the result."""

from collections.abc import Callable
from functools import cached_property

from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.common import loops
from tilery.schedules.gpu.kernel import barrier, shuffled
from tilery.schedules.gpu.limits import SIMD_WIDTH, GpuLimits


class Team:
    """A *team* is `size` consecutive threads of a threadgroup that share one reduction.

    `size` is a power of two.

    If teams are `interleaved`, neighbouring threads belong to neighbouring teams instead.
    """

    def __init__(
        self, gpu: GpuLimits, thread: Expr, threads: int, size: int, interleaved: bool = False
    ) -> None:
        self._gpu, self._thread, self._threads, self.size = gpu, thread, threads, size
        self._apart = threads // size if interleaved else 1
        place = tensors.divide(thread, self._apart)[::-1] if interleaved else tensors.divide(thread, size)
        self.number, self.member = (loops.bind(at, "team") for at in place)

    def combined(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """An all-reduce of `value` within the team. Every thread of the threadgroup must call it.

        It is a butterfly, in the same order with shuffles as without.
        """
        value, apart = loops.bind(value), self._apart
        memory = _Exchange(self._thread, self._threads)
        while apart < self.size * self._apart:
            is_near = self._gpu.has_simdgroup_matrix and apart < SIMD_WIDTH
            other = shuffled(value, apart) if is_near else memory.swap(value, apart)
            value, apart = loops.bind(combine(value, other)), apart * 2
        return value


class _Exchange:
    """A shuffle through threadgroup memory."""

    def __init__(self, thread: Expr, threads: int) -> None:
        self._thread, self._threads = thread, threads

    @cached_property
    def _memory(self) -> loops.Buffer:
        return loops.allocate(self._threads, "exchange", scope="shared")

    def swap(self, value: Expr, apart: int) -> Expr:
        pair, place = tensors.divide(self._thread, 2 * apart)
        partner = pair * (2 * apart) + tensors.divide(place + apart, 2 * apart)[1]
        loops.store(self._memory, self._thread, value)
        barrier()
        other = loops.Variable(loops.load(self._memory, partner))
        barrier()
        return other.get()


def power_of_two_within(limit: int) -> int:
    """The largest power of two that is at most `limit`, and at least 1."""
    return 1 << (max(limit, 1).bit_length() - 1)
