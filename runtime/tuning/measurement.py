"""Checking and timing a job's routines. This runs candidates' code, so it belongs in a worker."""

import ctypes
import functools
import time
from collections.abc import Mapping

import numpy as np

from tilery.dsl import formats
from tilery.runtime.memory.blocks import allocate_block, require_memory
from tilery.runtime.system import cache, native, toolchain
from tilery.runtime.workers.jobs import Buffer, Call, Job, Routine, Times
from tilery.runtime.workers.worker import Failed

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
KEPT_OUTPUT_BYTES = 512 << 20

_Objects = tuple[tuple[str, bytes], ...]
_pool = functools.cache(native.Pool)


def link(objects: Mapping[str, bytes]) -> bytes:
    with cache.working_folder() as folder:
        for symbol, content in objects.items():
            (folder / f"{symbol}.o").write_bytes(content)
        return toolchain.link([f"{symbol}.o" for symbol in objects], folder)


@functools.lru_cache(maxsize=64)
def _library(objects: _Objects, linked: bytes | None) -> ctypes.CDLL:
    return native.open_library(linked or link(dict(objects)))


@functools.lru_cache(maxsize=128)
def _noise(buffer: Buffer, positive: bool) -> np.ndarray:
    dtype = formats.array_dtype(buffer.encoding)
    random = np.random.default_rng(buffer.seed)
    count = min(buffer.nbytes // dtype.itemsize, NOISE_PERIOD)
    if dtype.kind == "f":
        values = random.standard_normal(count, np.float32) * buffer.scale
        return (np.abs(values) if positive else values).astype(dtype).view(np.uint8)
    # Integers may be indices.
    largest = 1 if dtype.kind in "ib" else np.iinfo(dtype).max
    return random.integers(0, largest + 1, count).astype(dtype).view(np.uint8)


def _block(buffer: Buffer, positive: bool) -> np.ndarray:
    """A buffer between two guards."""
    block = allocate_block(buffer.nbytes + 2 * GUARD, "a measurement")
    if buffer.seed is None or not buffer.nbytes:
        block.fill(POISON)
        return block
    block[:GUARD] = block[-GUARD:] = POISON
    noise = _noise(buffer, positive)
    whole, rest = np.split(block[GUARD:-GUARD], [buffer.nbytes - buffer.nbytes % len(noise)])
    whole.reshape(-1, len(noise))[:], rest[:] = noise, noise[: len(rest)]
    return block


class _Loaded:
    """A routine with its code and its memory, after its setup."""

    def __init__(
        self, routine: Routine, threads: int, positive: bool, shared: dict[Buffer, np.ndarray]
    ) -> None:
        require_memory(sum(b.nbytes for b in routine.buffers if b not in shared), "a measurement")
        self.routine, self._pool = routine, _pool(threads)
        self._blocks = [shared[b] if b in shared else _block(b, positive) for b in routine.buffers]
        shared |= {
            b: block for b, block in zip(routine.buffers, self._blocks, strict=True) if b.seed is not None
        }
        self.arrays = [block[GUARD:-GUARD] for block in self._blocks]
        self._start()

    def _start(self) -> None:
        routine = self.routine
        self._library = _library(tuple(routine.objects.items()), routine.library)
        if routine.setup:
            self._tabulate(routine.setup, [self.arrays]).run(0, len(routine.setup))
        self._sets = [self.arrays]
        self._table = self._tabulate(routine.calls, self._sets)

    def _tabulate(self, calls: tuple[Call, ...], sets: list[list[np.ndarray]]) -> native.Table:
        rows = []
        for arrays in sets:
            bases = [0, *map(native.address_of, arrays)]
            for symbol, arguments in calls:
                kernel = native.symbol_address(self._library, symbol)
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


class _LoadedOnGpu(_Loaded):
    def _start(self) -> None:
        from tilery.runtime.metal.measurement import GpuRoutine  # which imports TVM

        self._gpu = GpuRoutine(self.routine, self._blocks, GUARD)

    def repeat(self, count: int) -> None:
        """It repeats each call by itself."""

    def run(self) -> np.ndarray:
        return np.array([self._gpu.run()])

    def output(self) -> np.ndarray:
        self._blocks = self._gpu.blocks()
        self.arrays = [block[GUARD:-GUARD] for block in self._blocks]
        return super().output()


def _load(routine: Routine, threads: int, positive: bool, shared: dict[Buffer, np.ndarray]) -> _Loaded:
    return (_LoadedOnGpu if routine.device else _Loaded)(routine, threads, positive, shared)


def _copy(array: np.ndarray) -> np.ndarray:
    copy = allocate_block(len(array), "a measurement")
    copy[:] = array
    return copy


_outputs: dict[object, tuple[np.ndarray, bool]] = {}
"""The latest used last."""


def _expected(reference: Routine, threads: int, elements: int) -> tuple[np.ndarray, bool]:
    """The reference's output, and whether it took positive inputs."""
    key = tuple(reference.objects), reference.buffers, reference.calls
    if key not in _outputs:
        for positive in (False, True):  # a root or a logarithm may make the check an empty one
            loaded = _load(reference, threads, positive, {})
            loaded.run()
            if np.isfinite(loaded.output()).sum() >= elements:
                break
        _outputs[key] = loaded.output(), positive
    found = _outputs[key] = _outputs.pop(key)
    while len(_outputs) > 1 and sum(output.nbytes for output, _ in _outputs.values()) > KEPT_OUTPUT_BYTES:
        del _outputs[next(iter(_outputs))]
    return found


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
    if job.reference:
        wanted, positive = _expected(job.reference, job.threads, job.elements)
    shared: dict[Buffer, np.ndarray] = {}
    loaded = [_load(routine, job.threads, positive, shared) for routine in job.routines]
    first = [float(each.run().sum()) for each in loaded]
    longest = max(first)
    if wanted is not None:
        _compare(loaded[-1].output(), wanted, job.routines[-1].buffers[-1].encoding)
    if longest < 10 * BURST_SECONDS:
        for each in loaded:
            each.repeat(min(int(BURST_SECONDS / max(longest, 1e-9)) + 1, BURST))
    other_data = _other_data(min(job.footprint, LARGEST_SWEEP))
    times: Times = [[] for _ in loaded]
    end = time.monotonic() + job.seconds
    turns = list(zip(loaded, times, strict=True))
    while len(times[0]) < job.rounds or (time.monotonic() < end and len(times[0]) < MOST_ROUNDS):
        other_data.sum()  # pushes out of the caches what the rest of the network would
        for each, rounds in turns:
            runs = each.run()
            # The first run of a burst wakes the pool and warms the inputs, as the step before would.
            rounds.append(np.median(runs[1:] if len(runs) > 1 else runs, axis=0).tolist())
        turns.append(turns.pop(0))
        best = [min(map(sum, rounds)) for rounds in times]
        # It must lose in the checking run too, since any one time may be an outlier.
        if min(best[-1], first[-1]) > job.hopeless * best[0]:
            break
    return times
