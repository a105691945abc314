"""Statistics for deciding whether a network has become faster, from noisy times."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.dsl.symbolic.dims import ceil_div
from tilery.runtime.tuning.routines import Network
from tilery.schedules.definition import Definition

SIGNIFICANCE = 0.03
"""The accepted chance that noise passes for a gain. Six rounds are the fewest that can get under it."""
SHUFFLES, RESAMPLES = 1000, 200
"""The samples of the permutation test, and of the bootstrap."""
_SHORTEST_SECONDS = 1e-9


def undisturbed(seconds: Any) -> Any:
    """The mean of the fastest third along the first axis. Other work on the machine only ever adds time."""
    return np.sort(seconds, axis=0)[: ceil_div(len(seconds), 3)].mean(axis=0)


def ratio(before: float, after: float) -> float:
    """`after / before`, also for times that are too short to measure."""
    return float(max(after, _SHORTEST_SECONDS) / max(before, _SHORTEST_SECONDS))


class Timed:
    """A network's measured seconds, by round and call."""

    def __init__(self, network: Network, seconds: Any) -> None:
        self.uses, self._seconds = network.uses, np.array(seconds)

    def rounds(self, kernels: Sequence[Definition]) -> np.ndarray:
        """The seconds of these kernels' steps, by round and step. Each includes the packing of its weight."""
        steps = [calls for kernel in kernels for calls in self.uses[kernel].calls]
        return np.stack([self._seconds[:, list(calls)].sum(axis=1) for calls in steps], axis=1)

    def seconds(self, kernel: Definition) -> float:
        return float(undisturbed(self.rounds([kernel])).sum())

    @property
    def total(self) -> float:
        return float(undisturbed(self._seconds).sum())


def cost(kernel: Definition, before: Timed, after: Timed) -> float:
    """A kernel's time after, over its time before. It is 1 unless both networks call the kernel alike."""
    return ratio(before.seconds(kernel), after.seconds(kernel)) if _in_both(kernel, before, after) else 1.0


def spread(kernel: Definition, before: Timed, after: Timed) -> float:
    """Half the 95% interval of a kernel's `cost`."""
    return (
        spread_of(before.rounds([kernel]), after.rounds([kernel])) if _in_both(kernel, before, after) else 0.0
    )


def whole_error(before: Timed, after: Timed) -> float:
    """Half the 95% interval of the ratio of the two networks' times, relative to that ratio."""
    return spread_of(*(side.rounds(list(side.uses)) for side in (before, after))) / ratio(
        before.total, after.total
    )


def spread_of(old: np.ndarray, new: np.ndarray) -> float:
    """Half the 95% interval of the new time over the old, by bootstrap. Both are by round and step."""
    picks = np.random.default_rng(0).integers(len(old), size=(RESAMPLES, len(old)))
    ratios = [ratio(undisturbed(old[rounds]).sum(), undisturbed(new[rounds]).sum()) for rounds in picks]
    return float(2 * np.std(ratios))


def _in_both(kernel: Definition, *sides: Timed) -> bool:
    return all(kernel in side.uses for side in sides) and len({len(s.uses[kernel].calls) for s in sides}) == 1


def is_faster(changed: Sequence[Definition], before: Timed, after: Timed) -> bool:
    """Whether the changed kernels clearly win, and the others do not lose what those gain."""
    changed = [kernel for kernel in changed if _in_both(kernel, before, after)]
    if not changed or after.total >= before.total:
        return False
    return is_clearly_less(before.rounds(changed), after.rounds(changed))


def is_clearly_less(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether `new` is significantly less than `old`, by a paired permutation test over the rounds."""

    def gain(swapped: np.ndarray) -> float:
        return float(
            (undisturbed(np.where(swapped, new, old)) - undisturbed(np.where(swapped, old, new))).sum()
        )

    swaps = np.random.default_rng(0).random((SHUFFLES, len(old), 1)) < 0.5
    found = gain(np.zeros((len(old), 1), bool))
    if sum(gain(swapped) >= found for swapped in swaps) <= SIGNIFICANCE * SHUFFLES:
        return True
    # With few rounds the fastest third is too coarse for that, so a sign test may pass it too.
    return bool(0.5 ** len(old) <= SIGNIFICANCE and (new.sum(axis=1) < old.sum(axis=1)).all())
