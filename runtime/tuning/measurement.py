"""Checking and timing a job's routines. This runs candidates' code, so it belongs in a worker."""

import ctypes
import functools
import time

import numpy as np

from tilery.dsl import formats
from tilery.runtime import cache, native, toolchain
from tilery.runtime.blocks import allocate_block, require_memory
from tilery.runtime.tuning.jobs import Buffer, Call, Job, Routine, Times
from tilery.runtime.tuning.worker import Failed

GUARD = 256
POISON = 0xFF  # NaN as a float, so that a value which was never written shows
NOISE_PERIOD = 65521  # a prime, so that no stride lines up with it
TOLERANCE = {"float32": 1e-4, "float16": 2e-3}
"""Relative to the largest output."""
LARGEST_SWEEP = 64 << 20
"""More than one core's share of any last-level cache."""
BURST, BURST_SECONDS = 8, 2e-3
"""A round runs a short routine several times in one native call, so that the pool stays awake."""
MOST_ROUNDS = 200

_Objects = tuple[tuple[str, bytes], ...]
_pool = functools.cache(native.Pool)


@functools.lru_cache(maxsize=64)
def _library(objects: _Objects) -> ctypes.CDLL:
    with cache.working_folder() as folder:
        for symbol, content in objects:
            (folder / f"{symbol}.o").write_bytes(content)
        library = native.open_library(toolchain.link([f"{symbol}.o" for symbol, _ in objects], folder))
    native.close_when_dropped(library)
    return library


def _noise(buffer: Buffer, positive: bool) -> np.ndarray:
    dtype, random = formats.array_dtype(buffer.encoding), np.random.default_rng(buffer.seed)
    count = min(buffer.nbytes // dtype.itemsize, NOISE_PERIOD)
    if dtype.kind == "f":
        values = random.standard_normal(count, np.float32) * buffer.scale
        return (np.abs(values) if positive else values).astype(dtype).view(np.uint8)
    # Integers may be indices.
    largest = 1 if dtype.kind in "ib" else np.iinfo(dtype).max
    return random.integers(0, largest + 1, count).astype(dtype).view(np.uint8)


class _Loaded:
    """A routine with its code and its memory, after its setup."""

    def __init__(self, routine: Routine, threads: int, positive: bool = False) -> None:
        require_memory(sum(buffer.nbytes for buffer in routine.buffers), "a measurement")
        self.routine, self._pool = routine, _pool(threads)
        self._library = _library(tuple(routine.objects.items()))
        self._blocks = [allocate_block(b.nbytes + 2 * GUARD, "a measurement") for b in routine.buffers]
        self.arrays = [block[GUARD:-GUARD] for block in self._blocks]
        for buffer, block, array in zip(routine.buffers, self._blocks, self.arrays, strict=True):
            block.fill(POISON)
            if buffer.seed is not None and buffer.nbytes:
                array[:] = np.resize(_noise(buffer, positive), buffer.nbytes)
        if routine.setup:
            self._tabulate(routine.setup, [self.arrays]).run(0, len(routine.setup))
        self._sets = [self.arrays]
        self._table = self._tabulate(routine.calls, self._sets)

    def _tabulate(self, calls: tuple[Call, ...], sets: list[list[np.ndarray]]) -> native.Table:
        rows = []
        for arrays in sets:
            bases = [0, *map(native.address_of, arrays)]
            for symbol, arguments in calls:
                kernel = ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))
                rows.append((kernel, [(0, bases[base] + offset) for base, offset in arguments]))
        return native.Table(native.Steps(rows), [0], self._pool)

    def repeat(self, count: int) -> None:
        """Make `run` do that many more runs, each with cold buffers of its own."""
        for _ in range(count):
            pairs = zip(self.routine.buffers, self.arrays, strict=True)
            self._sets.append([_copy(array) if buffer.cold else array for buffer, array in pairs])
        self._table = self._tabulate(self.routine.calls, self._sets)

    def run(self) -> np.ndarray:
        """Seconds, by run and call."""
        seconds = np.zeros(self._table.count)
        self._table.run(0, len(seconds), seconds)
        return seconds.reshape(len(self._sets), -1)

    def output(self) -> np.ndarray:
        if any((b[:GUARD] != POISON).any() or (b[-GUARD:] != POISON).any() for b in self._blocks):
            raise Failed("it wrote outside its buffers")
        encoding = self.routine.buffers[-1].encoding
        return self.arrays[-1].view(np.uint8 if encoding == "bool" else formats.array_dtype(encoding))


def _copy(array: np.ndarray) -> np.ndarray:
    copy = allocate_block(len(array), "a measurement")
    copy[:] = array
    return copy


@functools.lru_cache(maxsize=256)
def _expected(
    objects: _Objects, buffers: tuple[Buffer, ...], calls: tuple[Call, ...], threads: int, elements: int
) -> tuple[np.ndarray, bool]:
    """The reference's output, and whether it took positive inputs."""
    for positive in (False, True):  # a root or a logarithm may make the check an empty one
        loaded = _Loaded(Routine(dict(objects), buffers, (), calls), threads, positive)
        loaded.run()
        if np.isfinite(loaded.output()).sum() >= elements:
            break
    return loaded.output(), positive


def _compare(found: np.ndarray, wanted: np.ndarray, encoding: str) -> None:
    finite = np.isfinite(wanted)
    if not finite.all():
        if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
            raise Failed("its result differs from the definition's")
        found, wanted = found[finite], wanted[finite]
    if encoding in TOLERANCE:
        allowed = TOLERANCE[encoding] * float(np.abs(wanted).max(initial=0))
    else:
        allowed = int(encoding in formats.UNORM_ONE)  # a sum in another order may round to the next code
    if not (np.maximum(found, wanted) - np.minimum(found, wanted)).max(initial=0) <= allowed:
        raise Failed("its result differs from the definition's")


@functools.lru_cache(maxsize=1)
def _other_data(nbytes: int) -> np.ndarray:
    return np.ones(nbytes // 8 + 1, np.int64)


def measure(job: Job) -> Times:
    """The routines' times, or `Failed` if the last disagrees with the reference."""
    wanted, positive = None, False
    if reference := job.reference:
        objects = tuple(reference.objects.items())
        wanted, positive = _expected(objects, reference.buffers, reference.calls, job.threads, job.elements)
    loaded = [_Loaded(routine, job.threads, positive) for routine in job.routines]
    longest = max(float(each.run().sum()) for each in loaded)
    if wanted is not None:
        _compare(loaded[-1].output(), wanted, job.routines[-1].buffers[-1].encoding)
    if longest < 10 * BURST_SECONDS:
        for each in loaded:
            each.repeat(min(int(BURST_SECONDS / max(longest, 1e-9)) + 1, BURST))
    other_data = _other_data(min(job.footprint, LARGEST_SWEEP))
    times: Times = [[] for _ in loaded]
    end, turns = time.monotonic() + job.seconds, list(zip(loaded, times, strict=True))
    while len(times[0]) < job.rounds or (time.monotonic() < end and len(times[0]) < MOST_ROUNDS):
        for each, rounds in turns:
            other_data.sum()  # pushes out of the caches what the rest of the network would
            runs = each.run()
            # The first run of a burst wakes the pool and warms the inputs, as the step before would.
            rounds.append(np.median(runs[1:] if len(runs) > 1 else runs, axis=0).tolist())
        turns.reverse()
    return times
