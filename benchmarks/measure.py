"""Timing on a machine that may be busy, and the other readings that benchmarks share."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

PAUSE_SECONDS = 0.25  # engines' threads spin after a run, and would take a core from the next engine
TURN_SECONDS = 0.3
LEAST_RUNS_IN_A_TURN = 3


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians_in_turns(
    actions: Mapping[str, Callable[[], object]],
    rounds: int,
    turn: float = TURN_SECONDS,
    pause: float = PAUSE_SECONDS,
) -> dict[str, float]:
    """Each action's median time. They take turns, so that a busy spell slows them all alike."""
    names = list(actions)
    turns: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(pause)
            turns[name].append(_turn(actions[name], turn))
    return {name: statistics.median(times) for name, times in turns.items()}


def _turn(action: Callable[[], object], seconds: float) -> float:
    action()  # wakes its threads and refills the caches
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < LEAST_RUNS_IN_A_TURN or time.perf_counter() < end:
        times.append(seconds_of(action))
    return statistics.median(times)


def random_input(shape: Sequence[int]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(tuple(shape), np.float32)


def relative_error(got: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference, relative to the largest value wanted."""
    wanted = np.asarray(wanted, np.float64)
    return float(np.abs(np.reshape(got, wanted.shape) - wanted).max() / (np.abs(wanted).max() or 1))


def relative_rms(got: np.ndarray, wanted: np.ndarray) -> float:
    wanted = np.asarray(wanted, np.float64)
    return float(np.linalg.norm(np.reshape(got, wanted.shape) - wanted) / (np.linalg.norm(wanted) or 1))


def resident_bytes() -> int:
    """The memory that this process has in RAM now."""
    statm = Path("/proc/self/statm")
    if statm.exists():
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024
