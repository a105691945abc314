"""How quickly views draw, and how soon an interrupt is heard."""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import tilery as ty
from benchmarks.measure import random_input, seconds_of
from benchmarks.readings import Reading
from tilery import zoo


def views() -> Iterator[Reading]:
    node = ty.image("x", channels=8)
    for _ in range(500):
        node = ty.conv(node, 8, kernel=3, padding=1) + node
    graph = ty.Graph(node)
    yield Reading("view of 1,000 filters", seconds_of(graph._repr_html_), 1, "s")
    yield Reading("view of 1,000 filters, size", len(graph._repr_html_().encode()) / 1e6, 1, "MB")
    x = random_input(zoo.NETWORKS["resnet18"].shape)
    controls = ty.explore(ty.compile(zoo.resnet18(), x.shape), x).controls
    flips = [("input", ty.SessionMode.INPUT_USER), ("output", ty.SessionMode.OUTPUT_INSIDE)]
    slowest = max(seconds_of(partial(setattr, controls[name], "value", mode)) for name, mode in flips)
    yield Reading("resnet18, redrawing the dashboard after a mode switch", slowest, 0.5, "s")


def _seconds_to_stop(work: Callable[[], object], after: float) -> float:
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    due = time.perf_counter() + after
    timer.start()
    with contextlib.suppress(KeyboardInterrupt):
        work()
        timer.cancel()
    assert time.perf_counter() > due, "the work ended before the interrupt"
    return time.perf_counter() - due


def interrupts() -> Iterator[Reading]:
    small, large = random_input((4, 3, 128, 128)), random_input((4, 3, 1024, 1024))
    session = ty.compile(zoo.style(), large.shape, threads=1)
    session.run(large)  # the first also waits for the system to give it pages
    run = seconds_of(lambda: session.run(large))
    loss = ty.loss(zoo.style().results[0], "mse", labels="target")  # type: ignore[arg-type]
    trainer = ty.compile(ty.training_graph(loss, ty.Adam(1e-3)), small.shape)
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TILERY_CACHE_DIR=empty):
        cases: dict[str, tuple[Callable[[], object], tuple[float, ...]]] = {
            "compile": (lambda: ty.compile(zoo.resnet50(), (1, 3, 200, 200)), (0.3, 0.9)),
            "run": (lambda: session.run(large), (run / 8, run / 3, run / 2)),
            "tuning": (lambda: ty.tune(zoo.resnet18(), small.shape, budget_s=60, progress=False), (1, 5, 9)),
            "training": (lambda: ty.fit(trainer, [(small, small)] * 1000, progress=False), (1,)),
        }
        for name, (work, moments) in cases.items():
            slowest = max(_seconds_to_stop(work, moment) for moment in moments)
            yield Reading(f"from an interrupt to the end of a {name}", slowest, 1, "s")
