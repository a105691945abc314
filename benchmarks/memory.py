"""The size of plans, and the memory that sessions really hold."""

import gc
import itertools
from collections.abc import Iterator

import tilery as ty
from benchmarks.latency import generic_style
from benchmarks.measure import random_input, resident_bytes
from benchmarks.readings import MIB, Reading
from tilery import SessionMode, zoo
from tilery.dsl.modes import DEFAULT_MODES
from tilery.runtime.memory.plan import Plan

ACTIVATION_MIB = {"resnet18": 6, "resnet50": 8, "mobilenet_v2": 8, "style": 24, "unet": 20}
PLAN_CHANGING_MODES = (SessionMode.INPUT_USER, SessionMode.OUTPUT_INSIDE, SessionMode.CODEGEN_DISABLE)
COMMANDS = (SessionMode.RESIZE_CHECK, SessionMode.RESIZE_FIX)


def _plans_in_every_mode(network: zoo.Network) -> Iterator[Plan]:
    """Every mix of the modes that change a plan, each other mode alone, and the two commands."""
    mixes = [mix for count in range(4) for mix in itertools.combinations(PLAN_CHANGING_MODES, count)]
    mixes += [
        (mode,) for mode in SessionMode if mode not in {*DEFAULT_MODES, *PLAN_CHANGING_MODES, *COMMANDS}
    ]
    graph, shapes = network.build(), {"x": network.shape}
    for modes in mixes:
        with ty.compile(graph, modes=modes) as session:
            session.resize(shapes)
            yield session.plan
    with ty.compile(graph, shapes) as session:
        for command, next_shapes in zip(COMMANDS, ({"x": (1, 3, 128, 128)}, shapes), strict=True):
            session.set_mode(command)
            session.resize(next_shapes)
            yield session.plan


def attention() -> Iterator[Reading]:
    def planned(tokens: int) -> int:
        queries, keys, values = (ty.tensor(name, (1, 6, tokens, 64)) for name in "qkv")
        return ty.compile(ty.Graph(ty.attention(queries, keys, values)), threads=1).plan.total_bytes

    yield Reading(
        "attention's plan at 10,000 tokens, against 1,000", planned(10_000) / planned(1000), 12, "×"
    )


def plan_bound() -> Iterator[Reading]:
    for name, network in zoo.NETWORKS.items():
        worst = max(plan.total_bytes / plan.lower_bound_bytes for plan in _plans_in_every_mode(network))
        yield Reading(f"{name}, plan against its lower bound, worst mode", worst, 1.05, "×")


def _plan(name: str, storage: str = "float32") -> Plan:
    network = zoo.NETWORKS[name]
    graph = network.build()
    graph.format = storage
    with ty.compile(graph, {"x": network.shape}) as session:
        return session.plan


def activations() -> Iterator[Reading]:
    for name, most in ACTIVATION_MIB.items():
        plan = _plan(name)
        # Inputs outlive a run, so nothing shares their bytes.
        inputs = sum(buffer.size for buffer in plan.buffers if buffer.array_type is ty.ArrayType.INPUT)
        yield Reading(f"{name}, activations and scratch", (plan.total_bytes - inputs) / MIB, most, "MiB")


def float16() -> Iterator[Reading]:
    ratio = _plan("style", "float16").total_bytes / _plan("style").total_bytes
    yield Reading("style, float16 plan against float32", ratio, 0.6, "×")


def collect() -> Iterator[Reading]:
    with generic_style() as session:

        def resident_at(size: int) -> int:
            session.run(random_input((1, 3, size, size)))  # pages are resident only once written
            gc.collect()
            return resident_bytes()

        start = resident_at(64)
        peak = max(resident_at(64 + 4 * step) for step in range(1, 101))
        kept = resident_at(64) - start
    what = f"style, resident growth kept after 100 sizes (peak {(peak - start) / MIB:.0f} MiB)"
    # The C library keeps some of what the inputs and results took.
    yield Reading(what, kept / MIB, 0.1 * (peak - start) / MIB, "MiB")


def steady() -> Iterator[Reading]:
    x = random_input((1, 3, 32, 32))
    with ty.compile(zoo.unet(), {"x": x.shape}, modes=[SessionMode.OUTPUT_INSIDE]) as session:

        def resident_after(runs: int) -> int:
            for _ in range(runs):
                session.run(x)
            return resident_bytes()

        start = resident_after(100)
        growth = resident_after(10_000) - start
    # Less than a leak of the smallest allocation, 16 bytes, in every run.
    yield Reading("unet, resident growth over 10,000 runs", growth / 1024, 128, "KiB")
