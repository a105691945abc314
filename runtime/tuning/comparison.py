"""Deciding whether a network has become faster, from times that other work disturbs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.runtime.tuning.jobs import Times
from tilery.runtime.tuning.routines import Network
from tilery.schedules.definition import Definition

CERTAINTY = 2.0
"""By how many standard deviations the rounds that were won must exceed a coin's."""
_TICK = 1e-9


def ratios(before: Any, after: Any) -> np.ndarray:
    return np.asarray(np.maximum(after, _TICK) / np.maximum(before, _TICK))


class Comparison:
    """A network before and after a change, timed by turns."""

    def __init__(self, before: Network, after: Network, times: Times) -> None:
        self._sides = [(before.uses, np.array(times[0])), (after.uses, np.array(times[1]))]

    def _ratios(self, kernels: Sequence[Definition]) -> np.ndarray:
        """By round. A kernel that one side lacks has become part of another kernel's packing."""
        shared = [kernel for kernel in kernels if all(kernel in uses for uses, _ in self._sides)]
        before, after = (
            seconds[:, [call for kernel in shared for call in uses[kernel].calls]].sum(axis=1)
            for uses, seconds in self._sides
        )
        return ratios(before, after)

    def ratio(self, kernel: Definition) -> float:
        """Its time after, over its time before."""
        return float(np.median(self._ratios([kernel])))

    def is_faster(self, changed: Sequence[Definition]) -> bool:
        """Whether the changed kernels clearly win, and the others do not lose what those gain.

        A sign test and medians by step, so that no outlier can sway it.
        """
        rounds = self._ratios(changed)
        wins_clearly = (rounds < 1).sum() >= (len(rounds) + CERTAINTY * math.sqrt(len(rounds))) / 2
        before, after = (np.median(seconds, axis=0).sum() for _, seconds in self._sides)
        return bool(wins_clearly and after < before)
