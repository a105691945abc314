"""What `memory_limit=` costs in time, and whether the system's own count of memory agrees with the plan."""

import argparse
import multiprocessing
import re
import resource
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilery as ty
from benchmarks.measure import medians_in_turns, random_input, relative_error
from benchmarks.readings import MIB, Reading
from tilery import zoo

MODES = (ty.SessionMode.INPUT_USER, ty.SessionMode.RELEASE)
HEADROOM = 8 * MIB
"""Address space for what Python itself allocates as it loads and runs a library."""
CACHE_TILES = "cache-tiles"


def super_resolution(blocks: int, width: int) -> ty.Graph:
    """Residual blocks with no norm, and then a pixel shuffle that doubles the size."""
    h = first = ty.conv(ty.image("x", channels=3), width, 3, padding=1)
    for _ in range(blocks):
        h = h + ty.conv(ty.relu(ty.conv(h, width, 3, padding=1)), width, 3, padding=1)
    return ty.Graph(ty.depth_to_space(ty.conv(h + first, 12, 3, padding=1), 2, name="y"))


def training(build: Callable[[], ty.Graph]) -> ty.Graph:
    y = build()["y"]
    assert isinstance(y, ty.ImageNode)
    return ty.training_graph(ty.reduce_mean(y * y, name="loss"), ty.SGD(1e-6))


class Work(NamedTuple):
    build: Callable[[], ty.Graph]
    shape: tuple[int, ...]
    share: float
    most_time: float


WORKS = {
    "unet": Work(zoo.unet, (1, 3, 1536, 2048), 1 / 8, 1.4),
    "super-resolution": Work(partial(super_resolution, 4, 32), (1, 3, 1080, 1920), 1 / 16, 1.4),
    "deep-super-resolution": Work(partial(super_resolution, 16, 32), (1, 3, 1080, 1920), 1 / 16, 1.4),
    "style": Work(zoo.style, (1, 3, 1080, 1920), 0.4, 2.2),
    "small-style": Work(zoo.style, (1, 3, 540, 960), 0.12, 15),
    "style-training": Work(partial(training, zoo.style), (4, 3, 128, 128), 0.5, 1.45),
    "unet-training": Work(partial(training, zoo.unet), (4, 3, 128, 128), 0.5, 1.45),
    "resnet50-training": Work(partial(training, zoo.resnet50), (8, 3, 160, 160), 0.5, 1.45),
}


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def _growth_under_cap(library: Path, shape: tuple[int, ...], allowed: int) -> int:
    """In a child: load and run with no more address space than that. It returns the resident growth."""
    x = random_input(shape)
    ty.load(library, threads=1).close()  # imports what loading needs
    before = _status("VmRSS")
    resource.setrlimit(resource.RLIMIT_AS, (_status("VmSize") + allowed, resource.RLIM_INFINITY))
    session = ty.load(library, threads=1)
    session.set_mode(ty.SessionMode.INPUT_USER)
    results = session.run({"x": x})
    return _status("VmRSS") - before - sum(result.nbytes for result in results.values())


def measure(name: str, work: Work, rounds: int) -> Iterator[Reading]:
    graph, x = work.build(), random_input(work.shape)
    compiled: Callable[..., Any] = partial(ty.compile, graph, {"x": work.shape}, modes=MODES, threads=1)
    plain = compiled()
    limit = int(plain.plan.total_bytes * work.share)
    try:
        limited = compiled(memory_limit=limit)
    except ty.MemoryLimitError as refusal:
        yield Reading(f"{name}: least share", (refusal.least_bytes or 0) / plain.plan.total_bytes, work.share)
        return
    (found,), (wanted,) = limited.run({"x": x}).values(), plain.run({"x": x}).values()
    actions = {"plain": partial(plain.run, {"x": x}), "limited": partial(limited.run, {"x": x})}
    seconds = medians_in_turns(actions, rounds)
    share = limited.reserved_bytes / plain.plan.total_bytes
    yield Reading(f"{name}: share of {plain.plan.total_bytes / MIB:.0f} MiB", share, work.share)
    label = f"{name}: time, estimated at {limited.plan.savings.slowdown:.2f}"
    yield Reading(label, seconds["limited"] / seconds["plain"], work.most_time, "×")
    yield Reading(f"{name}: error", relative_error(found, wanted), 2e-4)
    with tempfile.TemporaryDirectory() as folder:
        limited.export(library := Path(folder, "model.so"))
        # A trainer has a copy of its variables. A loaded library starts with a slot for its input.
        weights = library.stat().st_size * (2 if np.ndim(found) == 0 else 1)
        allowed = limit + weights + x.nbytes + found.nbytes + HEADROOM
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            growth = child.submit(_growth_under_cap, library, work.shape, allowed).result()
    yield Reading(f"{name}: resident under an address cap", growth / MIB, (limit + weights) / MIB, "MiB")


def cache_tiles(threads: int, rounds: int) -> Reading:
    """A batch that RELEASE splits unasked, against the whole layers that DEBUG keeps."""
    graph, x = zoo.mobilenet_v2(), random_input((16, 3, 224, 224))
    whole, split = (ty.compile(graph, x.shape, modes=modes, threads=threads) for modes in (MODES[:1], MODES))
    seconds = medians_in_turns({"whole": partial(whole.run, x), "split": partial(split.run, x)}, 5 * rounds)
    label = f"{CACHE_TILES}, {threads} thread(s): time, estimated at {split.plan.savings.slowdown:.2f}"
    return Reading(label, seconds["split"] / seconds["whole"], 1.0, "×")


def main() -> None:
    names = [*WORKS, CACHE_TILES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in names]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(names)}")
    for name in arguments.names or names:
        split = (cache_tiles(threads, arguments.rounds) for threads in (1, 2))
        for reading in split if name == CACHE_TILES else measure(name, WORKS[name], arguments.rounds):
            print(reading, flush=True)


if __name__ == "__main__":
    main()
