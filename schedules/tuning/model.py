"""A cost model that learns from trials: Bayesian linear regression on the logarithm of a kernel's time.

It predicts only ratios between two choices for one kernel, so it never needs a kernel's absolute time.
What it learns about a knob carries over to other kernels of the family, by way of their sizes.
"""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from tilery.schedules.common.knobs import Choice, is_traced
from tilery.schedules.tuning.records import Record, trial_groups

Features: TypeAlias = dict[tuple[object, ...], float]

NOISE = 0.05
"""The deviation of one trial's log ratio: the timer's noise, and what the features miss."""
ALGORITHM, OPTION, TREND, BY_SIZE = 0.25, 0.05, 0.04, 0.5
"""Prior deviations: of an algorithm, of one option, and of doubling a knob. Sizes may change each by half."""
BEST, WORST = 0.5, 1.3
"""Ratios are clipped to these. How badly a choice loses says little about the others."""
REMEMBERED = 1000
"""The latest trials of a family that a run starts from."""


class Likeness(NamedTuple):
    """What records keep of a kernel, to tell which others are like it."""

    family: str
    sizes: tuple[int, ...]


def _scales(sizes: tuple[int, ...]) -> list[float]:
    """About -1 to 1 for each third of the sizes, which for a layer are its result, input and weight."""
    logs = np.log2(np.array(sizes, float) + 1)
    return [float(part.sum() - 16) / 4 for part in np.array_split(logs, 3)]


def _features(kernel: Likeness, choice: Choice) -> Features:
    """A choice's features, scaled so that each weight has a prior deviation of 1."""
    knobs = dict(choice)
    algorithm = knobs.pop("algorithm", "")
    plain: Features = {(algorithm,): ALGORITHM}
    for knob, value in knobs.items():
        plain[algorithm, knob, "is", value] = OPTION
        if isinstance(value, int):
            plain[algorithm, knob, "log"] = TREND * math.log2(abs(value) + 1)
    scales = list(enumerate(_scales(kernel.sizes)))
    return plain | {(*key, n): BY_SIZE * x * scale for key, x in plain.items() for n, scale in scales}


class _Regression:
    """The posterior of the weights, updated one trial at a time. It gains weights as features turn up."""

    def __init__(self) -> None:
        self._places: dict[tuple[object, ...], int] = {}
        self._mean, self._covariance = np.zeros(0), np.zeros((0, 0))

    def predict(self, features: Features) -> tuple[float, float]:
        """The mean and the deviation."""
        known = {self._places[key]: x for key, x in features.items() if key in self._places}
        at, values = list(known), np.array(list(known.values()))
        unseen = sum(x * x for key, x in features.items() if key not in self._places)
        variance = values @ self._covariance[np.ix_(at, at)] @ values + unseen
        return float(self._mean[at] @ values), math.sqrt(max(variance, 0))

    def add(self, features: Features, target: float) -> None:
        at = [self._places.setdefault(key, len(self._places)) for key in features]
        if (old := len(self._mean)) < (count := len(self._places)):
            grown = np.eye(count)
            grown[:old, :old] = self._covariance
            self._mean, self._covariance = np.pad(self._mean, (0, count - old)), grown
        values = np.array(list(features.values()))
        # Not a matrix product, whose BLAS threads would spin while the next trial is timed.
        spread = (self._covariance[:, at] * values).sum(axis=1)
        gain = spread / (spread[at] @ values + NOISE**2)
        self._mean += gain * (target - self._mean[at] @ values)
        self._covariance -= np.outer(gain, spread)


class CostModel:
    """One regression for each family of kernels, which starts from the trials among `records`."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._families = collections.defaultdict[str, _Regression](_Regression)
        self._unread = collections.defaultdict[str, list[tuple[Likeness, Choice, Choice, float]]](list)
        for family, group in trial_groups(records):
            # The median's own noise is the least likely to be an outlier's.
            base = sorted(group, key=lambda record: record.speedup)[len(group) // 2]
            self._unread[family] += (
                (Likeness(family, r.sizes), base.choice, r.choice, base.speedup / r.speedup) for r in group
            )

    def _of(self, family: str) -> _Regression:
        for trial in self._unread.pop(family, [])[-REMEMBERED:]:
            self.learn(*trial)
        return self._families[family]

    def learn(self, kernel: Likeness, old: Choice, new: Choice, ratio: float) -> None:
        """`new` took `ratio` times as long as `old`."""
        if old != new and not is_traced(old) and not is_traced(new):
            target = math.log(min(max(ratio, BEST), WORST))
            self._of(kernel.family).add(_difference(kernel, old, new), target)

    def predict(self, kernel: Likeness, old: Choice, new: Choice) -> tuple[float, float]:
        """The logarithm of that ratio, and its deviation."""
        return self._of(kernel.family).predict(_difference(kernel, old, new))


def _difference(kernel: Likeness, old: Choice, new: Choice) -> Features:
    a, b = _features(kernel, old), _features(kernel, new)
    return {key: change for key in a | b if (change := b.get(key, 0.0) - a.get(key, 0.0))}
