"""Checking and timing a job's routines. This runs candidates' code, so it belongs in a worker."""

import functools
import time

import numpy as np

from tilery.dsl import formats
from tilery.runtime import backends
from tilery.runtime.loader import LoadedRoutine
from tilery.runtime.memory.blocks import allocate_block, require_memory
from tilery.runtime.workers.jobs import Job, Routine, RoutineBuffer, Times
from tilery.runtime.workers.worker import Failed

GUARD = 256
"""The bytes of poison at either end of a buffer, which show a write out of bounds."""
POISON = 0xFF  # NaN as a float, so that a value which was never written shows
NOISE_PERIOD = 65521  # a prime, so that no stride lines up with it
TOLERANCE = {"float32": 1e-4, "float16": 2e-3, formats.BFLOAT16: 1e-2}
"""The largest error that a candidate may have, relative to the largest output."""
NARROW_TOLERANCE = 3e-2
"""The same for 16-bit and integer products, as a relative RMS error."""
MOST_EVICTED_BYTES = 64 << 20
"""The most that is read to flush the caches. It is more than one core's share of any last-level cache."""
BURST, BURST_SECONDS = 8, 2e-3
"""A round runs a short routine several times in one native call, so that the pool stays awake."""
SHORT_SECONDS = 10 * BURST_SECONDS
"""A routine that takes less counts as short."""
MOST_ROUNDS = 200
KEPT_OUTPUT_BYTES = 512 << 20
"""The size of the cache of references' outputs."""


@functools.lru_cache(maxsize=128)
def _noise(buffer: RoutineBuffer, positive: bool) -> np.ndarray:
    """The bytes of one period of a buffer's noise."""
    dtype = formats.array_dtype(buffer.encoding)
    random = np.random.default_rng(buffer.seed)
    count = min(buffer.nbytes // dtype.itemsize, NOISE_PERIOD)
    if dtype.kind == "f" or buffer.encoding == formats.BFLOAT16:
        values = random.standard_normal(count, np.float32) * buffer.scale
        values = np.rint(values) if buffer.whole else values
        values = np.abs(values) if positive else values
        return (values.astype(dtype) if dtype.kind == "f" else formats.to_bfloat16(values)).view(np.uint8)
    # Signed integers may be indices, so they are only 0 or 1.
    largest = 1 if dtype.kind in "ib" else np.iinfo(dtype).max
    return random.integers(0, largest + 1, count).astype(dtype).view(np.uint8)


def _block(buffer: RoutineBuffer, positive: bool) -> np.ndarray:
    """A buffer's memory between two guards, filled with its noise or else with poison."""
    block = allocate_block(buffer.nbytes + 2 * GUARD, "a measurement")
    if buffer.seed is None or not buffer.nbytes:
        block.fill(POISON)
        return block
    block[:GUARD] = block[-GUARD:] = POISON
    noise = _noise(buffer, positive)
    whole, rest = np.split(block[GUARD:-GUARD], [buffer.nbytes - buffer.nbytes % len(noise)])
    whole.reshape(-1, len(noise))[:], rest[:] = noise, noise[: len(rest)]
    return block


def _load(
    routine: Routine, threads: int, positive: bool, shared: dict[RoutineBuffer, np.ndarray]
) -> LoadedRoutine:
    """Give a routine its memory and load it. `shared` gains its blocks of noise, for the job's other
    routines.
    """
    require_memory(sum(b.nbytes for b in routine.buffers if b not in shared), "a measurement")
    blocks = [shared[b] if b in shared else _block(b, positive) for b in routine.buffers]
    shared |= {b: block for b, block in zip(routine.buffers, blocks, strict=True) if b.seed is not None}
    return backends.for_target(routine.target).loader().open_routine(routine, blocks, GUARD, threads)


def _output(loaded: LoadedRoutine, routine: Routine) -> np.ndarray:
    """The routine's last buffer as numbers, once every guard is found intact."""
    blocks = loaded.blocks()
    if any((b[:GUARD] != POISON).any() or (b[-GUARD:] != POISON).any() for b in blocks):
        raise Failed("it wrote outside its buffers")
    encoding = routine.buffers[-1].encoding
    stored = blocks[-1][GUARD:-GUARD].view(np.uint8 if encoding == "bool" else formats.array_dtype(encoding))
    return formats.from_bfloat16(stored) if encoding == formats.BFLOAT16 else stored


_reference_outputs: dict[object, tuple[np.ndarray, bool]] = {}
"""The cache of `_expected`, with the most recently used last."""


def _expected(reference: Routine, threads: int, elements: int) -> tuple[np.ndarray, bool]:
    """The reference's output, and whether its inputs had to be positive for that to be finite."""
    key = tuple(reference.objects), reference.buffers, reference.calls
    if key not in _reference_outputs:
        for positive in (False, True):  # a root or a logarithm of noise is NaN, which would check nothing
            loaded = _load(reference, threads, positive, {})
            loaded.run()
            output = _output(loaded, reference)
            if np.isfinite(output).sum() >= elements:
                break
        _reference_outputs[key] = output, positive
    found = _reference_outputs[key] = _reference_outputs.pop(key)
    while (
        len(_reference_outputs) > 1
        and sum(output.nbytes for output, _ in _reference_outputs.values()) > KEPT_OUTPUT_BYTES
    ):
        del _reference_outputs[next(iter(_reference_outputs))]
    return found


def agrees(found: np.ndarray, wanted: np.ndarray, output: RoutineBuffer) -> bool:
    """Whether a candidate's output is the reference's, within the tolerance for its encoding."""
    finite, encoding = np.isfinite(wanted), output.encoding
    if not finite.all():
        if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
            return False
        found, wanted = found[finite], wanted[finite]
    if output.narrow:  # a rounding that goes the other way may move a few values far
        exact = wanted.astype(np.float64)
        return bool(np.linalg.norm(found - exact) <= NARROW_TOLERANCE * np.linalg.norm(exact))
    if encoding in TOLERANCE:
        allowed = TOLERANCE[encoding] * float(np.abs(wanted).max(initial=0))
    elif encoding in formats.UNORM_ONE:
        allowed = 1  # a sum in another order may round to the next code
    else:
        return np.array_equal(found, wanted)  # a difference of signed integers could wrap around
    return bool((np.maximum(found, wanted) - np.minimum(found, wanted)).max(initial=0) <= allowed)


@functools.lru_cache(maxsize=1)
def _eviction_array(nbytes: int) -> np.ndarray:
    return np.ones(nbytes // 8 + 1, np.int64)


def measure(job: Job) -> Times:
    """The routines' times, or `Failed` if the last disagrees with the reference."""
    wanted, positive = None, False
    if job.reference:
        wanted, positive = _expected(job.reference, job.threads, job.elements)
    shared: dict[RoutineBuffer, np.ndarray] = {}
    loaded = [_load(routine, job.threads, positive, shared) for routine in job.routines]
    first = [float(each.run().sum()) for each in loaded]
    longest = max(first)
    checked = job.routines[-1]
    if wanted is not None and not agrees(_output(loaded[-1], checked), wanted, checked.buffers[-1]):
        raise Failed("its result differs from the definition's")
    if longest < SHORT_SECONDS:
        for each in loaded:
            each.repeat(min(int(BURST_SECONDS / max(longest, 1e-9)) + 1, BURST))
    evicting = _eviction_array(min(job.footprint, MOST_EVICTED_BYTES))
    times: Times = [[] for _ in loaded]
    end = time.monotonic() + job.seconds
    turns = list(zip(loaded, times, strict=True))
    while len(times[0]) < job.rounds or (time.monotonic() < end and len(times[0]) < MOST_ROUNDS):
        evicting.sum()  # pushes out of the caches what the rest of the network would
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
