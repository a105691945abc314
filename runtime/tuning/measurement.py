"""Checking and timing a job's routines. This runs candidates' code, so it belongs in a worker."""

import functools
import time

import numpy as np

from tilery.dsl import formats
from tilery.runtime import backends
from tilery.runtime.loader import LoadedRoutine
from tilery.runtime.memory.blocks import allocate_block, require_memory
from tilery.runtime.workers.jobs import Buffer, Job, Routine, Times
from tilery.runtime.workers.worker import Failed

GUARD = 256
POISON = 0xFF  # NaN as a float, so that a value which was never written shows
NOISE_PERIOD = 65521  # a prime, so that no stride lines up with it
TOLERANCE = {"float32": 1e-4, "float16": 2e-3, formats.BFLOAT16: 1e-2}
"""Relative to the largest output."""
NARROW_TOLERANCE = 3e-2
"""Relative RMS."""
LARGEST_SWEEP = 64 << 20
"""More than one core's share of any last-level cache."""
BURST, BURST_SECONDS = 8, 2e-3
"""A round runs a short routine several times in one native call, so that the pool stays awake."""
MOST_ROUNDS = 200
KEPT_OUTPUT_BYTES = 512 << 20


@functools.lru_cache(maxsize=128)
def _noise(buffer: Buffer, positive: bool) -> np.ndarray:
    dtype = formats.array_dtype(buffer.encoding)
    random = np.random.default_rng(buffer.seed)
    count = min(buffer.nbytes // dtype.itemsize, NOISE_PERIOD)
    if dtype.kind == "f" or buffer.encoding == formats.BFLOAT16:
        values = random.standard_normal(count, np.float32) * buffer.scale
        values = np.rint(values) if buffer.whole else values
        values = np.abs(values) if positive else values
        return (values.astype(dtype) if dtype.kind == "f" else formats.to_bfloat16(values)).view(np.uint8)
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


def _load(routine: Routine, threads: int, positive: bool, shared: dict[Buffer, np.ndarray]) -> LoadedRoutine:
    """`shared` gains the blocks of noise, which a job's other routines may use too."""
    require_memory(sum(b.nbytes for b in routine.buffers if b not in shared), "a measurement")
    blocks = [shared[b] if b in shared else _block(b, positive) for b in routine.buffers]
    shared |= {b: block for b, block in zip(routine.buffers, blocks, strict=True) if b.seed is not None}
    return backends.for_target(routine.target).loader().open_routine(routine, blocks, GUARD, threads)


def _output(loaded: LoadedRoutine, routine: Routine) -> np.ndarray:
    blocks = loaded.blocks()
    if any((b[:GUARD] != POISON).any() or (b[-GUARD:] != POISON).any() for b in blocks):
        raise Failed("it wrote outside its buffers")
    encoding = routine.buffers[-1].encoding
    stored = blocks[-1][GUARD:-GUARD].view(np.uint8 if encoding == "bool" else formats.array_dtype(encoding))
    return formats.from_bfloat16(stored) if encoding == formats.BFLOAT16 else stored


_outputs: dict[object, tuple[np.ndarray, bool]] = {}
"""The latest used last."""


def _expected(reference: Routine, threads: int, elements: int) -> tuple[np.ndarray, bool]:
    """The reference's output, and whether it took positive inputs."""
    key = tuple(reference.objects), reference.buffers, reference.calls
    if key not in _outputs:
        for positive in (False, True):  # a root or a logarithm may make the check an empty one
            loaded = _load(reference, threads, positive, {})
            loaded.run()
            output = _output(loaded, reference)
            if np.isfinite(output).sum() >= elements:
                break
        _outputs[key] = output, positive
    found = _outputs[key] = _outputs.pop(key)
    while len(_outputs) > 1 and sum(output.nbytes for output, _ in _outputs.values()) > KEPT_OUTPUT_BYTES:
        del _outputs[next(iter(_outputs))]
    return found


def _compare(found: np.ndarray, wanted: np.ndarray, output: Buffer) -> None:
    finite, encoding = np.isfinite(wanted), output.encoding
    if not finite.all():
        if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
            raise Failed("its result differs from the definition's")
        found, wanted = found[finite], wanted[finite]
    if output.narrow:  # a rounding that goes the other way may move a few values far
        exact = wanted.astype(np.float64)
        if not np.linalg.norm(found - exact) <= NARROW_TOLERANCE * np.linalg.norm(exact):
            raise Failed("its result differs from the definition's")
        return
    if encoding in TOLERANCE:
        allowed = TOLERANCE[encoding] * float(np.abs(wanted).max(initial=0))
    else:
        # A sum in another order may round to the next code.
        allowed = int(encoding in formats.UNORM_ONE)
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
        _compare(_output(loaded[-1], job.routines[-1]), wanted, job.routines[-1].buffers[-1])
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
