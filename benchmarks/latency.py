"""The time that compiling, calling, planning and resizing take."""

import importlib
import multiprocessing
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar
from unittest import mock

import onnx

import tilery as ty
from benchmarks import library_networks, networks
from benchmarks.measure import medians_in_turns, random_input, seconds_of
from benchmarks.readings import Reading
from tilery import zoo
from tilery.dsl.symbolic import dims
from tilery.runtime.memory import planner

T = TypeVar("T")

CLASSIFIER_SHAPE = zoo.NETWORKS["resnet50"].shape


def _in_fresh_process(function: Callable[[Path], T], model: Path) -> T:
    """Call `function` where nothing is loaded yet, with the kernel cache that lies beside `model`."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _use_cache, (str(model.parent / "cache"),)) as pool:
        return pool.submit(function, model).result()


def _use_cache(folder: str) -> None:
    os.environ["TILERY_CACHE_DIR"] = folder


def _exported(name: str, folder: str) -> Path:
    return networks.export(networks.twin(name), CLASSIFIER_SHAPE, Path(folder, "model.onnx"))


def compile_time() -> Iterator[Reading]:
    with tempfile.TemporaryDirectory() as folder:
        model = _exported("resnet50", folder)
        for cached, most in (("no kernel", 20), ("all kernels", 3)):
            seconds = _in_fresh_process(_seconds_to_first_result, model)
            yield Reading(f"resnet50, compile to first result, {cached} cached", seconds, most, "s")


def modern_compile_time() -> Iterator[Reading]:
    for name in library_networks.MODERN:
        with tempfile.TemporaryDirectory() as folder:
            model = library_networks.export(
                *library_networks.library_network(name, 0), Path(folder, "m.onnx")
            )
            seconds = _in_fresh_process(_seconds_to_first_result, model)
        yield Reading(f"{name}, compile to first result, no kernel cached", seconds, 20, "s")


def _seconds_to_first_result(model: Path) -> float:
    importlib.import_module("tvm")  # the target leaves this out
    graph = ty.from_onnx(model)
    x = random_input([dims.typical(size, 1) for size in graph.inputs[0].shape])
    return seconds_of(lambda: ty.compile(graph, {"x": x.shape}).run(x))


def denormals() -> Iterator[Reading]:
    session, x = ty.compile(zoo.mobilenet_v2()), random_input(CLASSIFIER_SHAPE)
    runs = {"plain": partial(session.run, x), "denormal": partial(session.run, x * 1e-40)}
    times = medians_in_turns(runs, 6)
    yield Reading(
        "mobilenet_v2 on denormals, against plain numbers", times["denormal"] / times["plain"], 1.1, "×"
    )


def recompile() -> Iterator[Reading]:
    with tempfile.TemporaryDirectory() as folder:
        count = _in_fresh_process(_kernels_after_a_change, _exported("resnet18", folder))
    yield Reading("resnet18, kernels compiled after changing one activation", count, 2)


def _kernels_after_a_change(path: Path) -> int:
    model, shapes = onnx.load(path), {"x": CLASSIFIER_SHAPE}
    ty.compile(ty.from_onnx(model), shapes).close()
    activations = [node for node in model.graph.node if node.op_type == "Relu"]
    activations[len(activations) // 2].op_type = "Sigmoid"
    with ty.compile(ty.from_onnx(model), shapes) as session:
        return session.kernels_compiled


def one_node() -> Iterator[Reading]:
    inputs = {"x": random_input((1, 3, 4, 4))}
    with ty.compile(ty.Graph(ty.relu(ty.image("x", channels=3))), {"x": inputs["x"].shape}) as session:
        run = partial(session.run, inputs)
        seconds = statistics.median(seconds_of(run) for _ in range(20_000))
    yield Reading("run of a one-node graph", seconds * 1e6, 20, "µs")


def cached_resize() -> Iterator[Reading]:
    for name, network in zoo.NETWORKS.items():
        shapes = [{"x": network.shape}, {"x": (1, 3, 128, 128)}]
        with ty.compile(network.build(), shapes[0], modes=[ty.SessionMode.MEMORY_CACHE]) as session:
            session.resize(shapes[1])
            seconds = statistics.median(seconds_of(partial(session.resize, shape)) for shape in shapes * 20)
        yield Reading(f"{name}, resize to a known shape under MEMORY_CACHE", seconds * 1e3, 2, "ms")


def generic_style() -> ty.Session:
    """The style network with kernels that are generic in height and width."""
    session = ty.compile(zoo.style(), {"x": zoo.NETWORKS["style"].shape})
    session.set_mode(ty.SessionMode.RESIZE_CHECK)
    session.resize({"x": (1, 3, 128, 160)})
    session.set_mode(ty.SessionMode.RESIZE_FIX)
    return session


def fixed_resize() -> Iterator[Reading]:
    sizes = [(32, 40), (480, 640), (200, 300), (288, 224)]
    with generic_style() as generic:
        before = generic.kernels_compiled
        seconds = max(seconds_of(partial(generic.resize, {"x": (1, 3, *size)})) for size in sizes)
        yield Reading("style after RESIZE_FIX, slowest resize to an unseen size", seconds * 1e3, 100, "ms")
        yield Reading("style after RESIZE_FIX, kernels compiled", generic.kernels_compiled - before, 0)
        x = random_input((1, 3, *sizes[-1]))
        with ty.compile(zoo.style(), {"x": x.shape}) as exact:
            times = medians_in_turns({"generic": partial(generic.run, x), "exact": partial(exact.run, x)}, 5)
    ratio = times["generic"] / times["exact"]
    yield Reading("style after RESIZE_FIX, run against kernels for that size", ratio, 1.25, "×")


def per_pixel() -> Iterator[Reading]:
    sides = {"small": 256, "large": 812}
    for threads in (1, 2):
        images = {name: random_input((1, 3, side, side)) for name, side in sides.items()}
        runs = {name: partial(ty.compile(zoo.style(), threads=threads).run, x) for name, x in images.items()}
        small, large = (seconds / sides[name] ** 2 for name, seconds in medians_in_turns(runs, 5).items())
        yield Reading(
            f"style, {threads} thread(s), time per pixel at 812² against 256²", large / small, 1.2, "×"
        )


def planning() -> Iterator[Reading]:
    chance = random.Random(0)
    for kind, longest in (("short-lived", 20), ("long-lived", 5000)):
        buffers = [
            (chance.randint(1, 2**22), step, step + chance.randint(1, longest)) for step in range(5000)
        ]
        seconds = seconds_of(partial(planner.plan_offsets, buffers))
        yield Reading(f"planning 5,000 {kind} buffers", seconds, 1, "s")


def tuning_budget() -> Iterator[Reading]:
    network = zoo.NETWORKS["resnet50"]
    graph = network.build()
    for budget in (5, 60):
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TILERY_CACHE_DIR=empty):
            seconds = seconds_of(partial(ty.tune, graph, network.shape, budget_s=budget, progress=False))
        yield Reading(
            f"resnet50, tuning for {budget} s with no kernel cached", seconds, 1.1 * budget + 5, "s"
        )


def two_threads() -> Iterator[Reading]:
    """Two sessions side by side show what the machine's second core can give at best."""
    for name in ("resnet50", "style"):
        network = zoo.NETWORKS[name]
        graph, x = network.build(), random_input(network.shape)
        one, two = (ty.compile(graph, x.shape, threads=threads) for threads in (1, 2))
        with ThreadPoolExecutor(2) as pool:
            runs = {"one": partial(one.run, x), "two": partial(two.run, x)}
            times = medians_in_turns({**runs, "both": partial(_run_each, pool, [one, one.clone()], x)}, 15)
        what = f"{name}, 2 threads against 1 (two sessions: {times['both'] / 2 / times['one']:.3f})"
        yield Reading(what, times["two"] / times["one"], 1 / 1.8, "×")


def _run_each(pool: ThreadPoolExecutor, sessions: list[ty.Session], x: object) -> None:
    list(pool.map(lambda session: session.run(x), sessions))
