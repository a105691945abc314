"""What calibration learns of an activation, and the scales that are chosen from that.

Each channel gets a step of its own, and the layer's weights are multiplied by it. That tames outlier
channels at no cost in a run, and moves some of their range into the weights (as in SmoothQuant). How much
to move, and how much room to leave, are chosen by an estimate of the layer's error on inputs not yet seen.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MOST_SAMPLES = 64
"""Extremes are kept for each image. Beyond this many, images share them."""
POWERS = ((0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.25, 0.25), (0.5, 0.5), (0.75, 0.25))
FLOORS = (0, 0.8)
"""The options for a `_Balance`, besides one step for all channels."""
ROOMS = (0.8, 1.0, 1.25, 1.6, 2.0, 3.0)
"""The codes' range, as a multiple of what calibration saw."""
NEIGHBOURS = 15
"""Where an image's largest value is clipped, about this many others suffer as much."""
FAINTEST = 1e-3
"""A channel that calibration saw idle is given this share of the widest range, since it may wake."""


class _Balance(NamedTuple):
    """How a channel's step follows from its range and its weights.

    Attributes:
        of_range: The power of its range.
        of_weight: The power of one over its largest weight.
        floor: No range counts as less than this quantile of all channels'. One that seldom fires has not
            shown how far it can go.
    """

    of_range: float
    of_weight: float
    floor: float


BALANCES = (_Balance(0, 0, 0), *(_Balance(a, b, floor) for a, b in POWERS for floor in FLOORS))


class Statistics:
    """Of each channel of one activation."""

    def __init__(self, channels: int) -> None:
        self._lows, self._highs = np.zeros((2, MOST_SAMPLES, channels), np.float32)
        self._sums, self._squares, self._nonzero = np.zeros((3, channels))
        self._images = self.rows = 0

    def add(self, values: np.ndarray) -> None:
        """`values` is (images, pixels, channels)."""
        if not values.size:
            return
        samples = (self._images + np.arange(len(values))) % MOST_SAMPLES
        np.minimum.at(self._lows, samples, values.min(1))
        np.maximum.at(self._highs, samples, values.max(1))
        self._sums += values.sum((0, 1), np.float64)
        self._squares += np.einsum("ijk,ijk->k", values, values, dtype=np.float64)
        self._nonzero += np.count_nonzero(values, (0, 1))
        self._images += len(values)
        self.rows += len(values) * values.shape[1]

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self._sums / max(self.rows, 1))

    @property
    def variance(self) -> np.ndarray:
        return np.asarray(np.maximum(self._squares / max(self.rows, 1) - self.mean**2, 0))

    @property
    def nonzero_share(self) -> np.ndarray:
        return np.asarray(self._nonzero / max(self.rows, 1))

    @property
    def extremes(self) -> np.ndarray:
        """(least or greatest, samples, channels). Each range includes zero."""
        return np.stack([self._lows, self._highs])[:, : max(self._images, 1)].astype(np.float64)


@dataclass(frozen=True)
class Codes:
    """An activation's uint8 codes are `round(x / steps[channel]) + zero_point`."""

    steps: np.ndarray
    zero_point: int


@dataclass(frozen=True)
class _Reader:
    """What matters of a layer's weights. `peaks` is (groups, outputs, channels), with the largest tap."""

    peaks: np.ndarray
    energy: np.ndarray
    taps: int

    @staticmethod
    def of(weight: np.ndarray) -> "_Reader":
        energy = np.einsum("goct,goct->gc", weight, weight, dtype=np.float64).reshape(-1)
        return _Reader(np.abs(weight).max(-1), energy, weight.shape[-1])

    def rounding_error(self, steps: np.ndarray, variance: np.ndarray) -> float:
        """The variance that rounding the weights adds to the outputs. The bias takes up its mean."""
        steps = steps / steps.max()
        by_group = steps.reshape(len(self.peaks), 1, -1).astype(np.float32)
        weight_steps = (self.peaks * by_group).max(-1).astype(np.float64) / 127
        spreads = (variance / steps**2).reshape(len(self.peaks), -1).sum(-1)
        return float(self.taps * (weight_steps**2).sum(-1) @ spreads / 12)


def _floored(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(values / (values.max() or 1), FAINTEST))


def _fitted(extremes: np.ndarray, peaks: np.ndarray, balance: _Balance) -> Codes:
    """The finest codes of that balance which hold all the extremes."""
    lows, highs = extremes[0].min(0), extremes[1].max(0)
    seen = np.maximum(-lows, highs)
    trusted = np.maximum(seen, np.quantile(seen, balance.floor))
    shares = _floored(trusted) ** balance.of_range / _floored(peaks) ** balance.of_weight
    low, high = (lows / shares).min(), (highs / shares).max()
    span = (high - low) or 1
    return Codes(shares * span / 255, round(-low / span * 255))


def _clipping(codes: Codes, room: float, extremes: np.ndarray) -> np.ndarray:
    """For each channel, the total of the squares that the samples' extremes lose."""
    low, high = (end * room * codes.steps for end in (-codes.zero_point, 255 - codes.zero_point))
    return np.asarray(((extremes - np.clip(extremes, low, high)) ** 2).sum((0, 1)))


def _unlike_halves(extremes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split along the first principal component, or crops of one photograph would vouch for each other."""
    if (count := extremes.shape[1]) < 2:
        return extremes, extremes
    spans = extremes[1] - extremes[0]
    spans = (spans - spans.mean(0)) / np.maximum(spans.max(0), np.finfo(np.float32).tiny)
    order = np.argsort(np.linalg.eigh(spans @ spans.T)[1][:, -1])
    return extremes[:, order[: count // 2]], extremes[:, order[count // 2 :]]


def choose_codes(statistics: Statistics, weights: Sequence[np.ndarray]) -> Codes:
    """For an activation that layers with these weights read. Each is (groups, outputs, channels, taps)."""
    readers, extremes = list(map(_Reader.of, weights)), statistics.extremes
    energy = np.sum([reader.energy for reader in readers], 0)
    peaks = np.max([reader.peaks.max(1).reshape(-1) for reader in readers], 0).astype(np.float64)
    # Each half of the samples shows what codes that were fitted to the other half would clip.
    halves = _unlike_halves(extremes)
    options: list[tuple[float, Codes]] = []
    for balance in BALANCES:
        codes = _fitted(extremes, peaks, balance)
        trials = [(_fitted(seen, peaks, balance), unseen) for seen, unseen in itertools.permutations(halves)]
        in_weights = sum(reader.rounding_error(codes.steps, statistics.variance) for reader in readers)
        for room in ROOMS:
            clipped = sum(_clipping(trial, room, unseen) for trial, unseen in trials)
            rounded = (room * codes.steps) ** 2 / 12 * statistics.nonzero_share
            error = in_weights + energy @ (rounded + NEIGHBOURS * clipped / max(statistics.rows, 1))
            options.append((error, Codes(room * codes.steps, codes.zero_point)))
    best = min(options, key=lambda option: option[0])[1]
    return Codes(np.maximum(best.steps, np.finfo(np.float32).tiny).astype(np.float32), best.zero_point)
