"""Checking a user's schedule against its definition, on noise and in another process."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from functools import partial

import tvm

from tilery.dsl.errors import GraphError, ShapeError, TileryError, UnsupportedError, about
from tilery.dsl.filters.custom import Compute
from tilery.dsl.filters.scheduling import input_shapes
from tilery.dsl.saving.attributes import encode
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape
from tilery.runtime.system import cache
from tilery.runtime.tuning.measurement import measure
from tilery.runtime.tuning.routines import build_kernel
from tilery.runtime.workers.jobs import Job
from tilery.runtime.workers.worker import Deadline, Failed, Worker
from tilery.schedules.cpu.machine import host
from tilery.schedules.definition import Definition, Stage
from tilery.schedules.storage import Storage

THREADS = 2
BUILD_SECONDS, SLOWEST_FLOPS = 120.0, 1e8
"""A check's time limit is this long for the builds, plus its arithmetic at this rate."""
SIDES = 7, 19, 67, 263, 1031
"""The values to try for open sizes. They are primes, so that no split divides them."""
MOST_ELEMENTS, MOST_FLOPS = 2**20, 2**28
"""The largest of `SIDES` is taken that keeps each tensor and the arithmetic within these."""


def check_schedules(snapshot: Snapshot, shapes: Mapping[str, Shape]) -> None:
    """Raise an error that names the first node whose schedule is wrong. Successes are cached."""
    scheduled = [(r, r.op) for r in snapshot.needed() if isinstance(r.op, Compute) and r.op.schedule]
    if not scheduled:
        return
    inferred, workers = snapshot.infer(shapes), list[Worker]()

    def check(definition: Definition) -> bytes:
        workers[:] = workers or [Worker(__name__, Deadline())]
        seconds = BUILD_SECONDS + dims.typical(definition.flops) / SLOWEST_FLOPS
        try:
            refusal = workers[0].call(seconds, _check_in_worker, definition)
        except Failed as failure:
            raise GraphError(f"its schedule failed a check on random inputs: {failure}") from None
        if refusal:
            raise UnsupportedError(refusal)
        return b"passed"

    try:
        for record, op in scheduled:
            with about(f"node {record.handle!r}"):
                definition = _definition_of(
                    op, _sample_shapes(op, [inferred[source] for source in record.sources])
                )
                facts = json.dumps([encode(op), [s.shape for s in definition.inputs]])
                cache.remembered(
                    "checked", [tvm.__version__, host().target, facts], partial(check, definition)
                )
    finally:
        for worker in workers:
            worker.close()


def _definition_of(op: Compute, shapes: Sequence[Shape]) -> Definition:
    """A kernel that is just this op, on dense inputs."""
    inputs = tuple(Storage.dense(s, dtype, dtype) for s, dtype in zip(shapes, op.dtypes, strict=False))
    stage, dtype = Stage(op, tuple(range(len(inputs))), op.shape(*shapes)), op.dtypes[-1]
    return Definition(inputs, (stage,), (Storage.dense(stage.shape, dtype, dtype),), (len(inputs),))


def _sample_shapes(op: Compute, actual: Sequence[Shape]) -> Sequence[Shape]:
    """Input shapes to check a schedule at. If they can ignore `actual`, a resize needs no new check."""
    found: list[Sequence[Shape]] = []
    for side in SIDES:
        for step in (2, 0):  # a definition may need its sizes equal
            shapes = input_shapes(op, partial(_nth_size, side, step))
            with contextlib.suppress(ShapeError):
                if 0 in (result := op.shape(*shapes)):
                    continue
                is_small = max(map(dims.typical_volume, (result, *shapes))) <= MOST_ELEMENTS
                if not found or (is_small and dims.typical(op.flops(result, *shapes)) <= MOST_FLOPS):
                    found.append(shapes)
                break
    if found:
        return found[-1]
    if any(dims.fixed(shape) is None for shape in actual):
        raise UnsupportedError("no sizes were found to check its schedule at; compile it for fixed shapes")
    return actual


def _nth_size(side: int, step: int, number: int) -> int:
    return side + step * number


def _check_in_worker(definition: Definition) -> str:
    """Compare the schedule with the generic rule. Return why it is not supported, or "" if it passes."""
    machine = host(THREADS)
    try:
        own, reference = (build_kernel(definition, machine, c, frozenset(), True) for c in ((), None))
    except UnsupportedError as error:
        return str(error)
    except TileryError as error:
        raise Failed(str(error)) from None
    measure(Job((own,), THREADS, 0, 0, reference, dims.typical_volume(definition.output.shape)))
    return ""
