"""Custom kernels, scheduled from their structure."""

import dataclasses
from functools import partial

import numpy as np
import pytest
from comparing import assert_close
from convolutions import random_knobs, random_machine
from depth import first_of
from guarded import run_guarded
from random_kernels import TE, bordered, evaluated, pipeline

import tilery as ty
from tilery.schedules.cpu.machine import host


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def check(definition, *arrays, machine=None, is_open=False, tolerance=2e-5, **options):
    """The kernels' schedules."""
    inputs = {f"x{number}": array for number, array in enumerate(arrays)}
    nodes = [ty.tensor(name, (None,) * x.ndim if is_open else x.shape) for name, x in inputs.items()]
    graph = ty.Graph(ty.compute(partial(definition, TE), *nodes, name="y"))
    outputs, schedules = run_guarded(graph, inputs, machine or host(2), generic=is_open, **options)
    assert_close(outputs["y"], evaluated(definition, *arrays), tolerance)
    return schedules


@pytest.mark.parametrize("seed", first_of(range(48), 12))
def test_a_random_pipeline_matches_numpy_with_any_knobs(seed):
    random = np.random.default_rng([seed, 1])
    machine = random_machine(seed, random)
    shape = random.choice([1, 3, 9]), random.choice([1, 2, 11, 24]), random.choice([1, 3, 13, 17, 40, 75])
    tuned = random_knobs(machine, random) if seed % 2 else lambda _: ()
    check(pipeline(seed), noise(*shape, seed=seed), machine=machine, is_open=seed % 3 == 2, tuned=tuned)


def blur(lang, x, border="edge"):
    wide = bordered(lang, x, border)
    rows = bordered(lang, lang.stage(x.shape, lambda i, j: sum(wide(i, j + k) for k in range(-2, 3))), border)
    return lang.stage(x.shape, lambda i, j: sum(rows(i + k, j) for k in range(-2, 3)))


@pytest.mark.parametrize("border", first_of(["mirror", "edge", "zero"], 1))
@pytest.mark.parametrize("is_open", [False, True])
def test_a_stencil_keeps_its_stages_in_tiles(is_open, border):
    (schedule,) = check(partial(blur, border=border), noise(300, 700), is_open=is_open)
    assert schedule.startswith("pipeline of 2 stages") and ";" not in schedule


@pytest.mark.parametrize("transposes", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_product_of_minima_gets_a_register_tile_in_any_layout(transposes):
    def min_plus(lang, a, b):
        left, right = (
            lambda i, j, x=x, t=t: x(j, i) if t else x(i, j) for x, t in zip((a, b), transposes, strict=True)
        )
        return lang.fold("min", (96, 96), [96], lambda i, j, k: left(i, k) + right(k, j))

    (schedule,) = check(min_plus, noise(96, 96), noise(96, 96, seed=1))
    assert "register tile 1×" not in schedule.rpartition(";")[2]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 200_003), (3, 5, 20_011), (70, 40, 33)])
def test_a_long_sum_is_split_and_does_not_depend_on_the_threads(shape, is_open):
    def total(lang, x):
        return lang.fold("sum", (1,), x.shape, lambda _, c, i, j: x(c, i, j) * x(c, i, j))

    for threads in (1, 3):
        (schedule,) = check(total, noise(*shape), machine=host(threads), is_open=is_open, tolerance=1e-6)
    assert "along its sum" in schedule


def test_a_long_built_in_sum_is_shared_among_threads():
    x = noise(3, 100_000)
    graph = ty.Graph(ty.reduce_max(ty.tensor("x", x.shape), 1, name="y"))
    with ty.compile(graph, threads=2) as session:
        assert_close(session.run(x)["y"].ravel(), x.max(1), 0)
        assert session.kernels[0].source.count("T.parallel") >= 1
        assert "along its sum" in session.kernels[0].schedule


def test_overlapping_vectors_do_not_add_a_residual_twice():
    x, source = noise(9, 37), ty.tensor("x", (9, 37))
    residual = ty.cumsum(source, 1)
    y = ty.cumsum(ty.compute(partial(blur, TE), source) + residual, 0, name="y")
    with ty.compile(ty.Graph(y)) as session:
        assert_close(session.run(x)["y"], (evaluated(blur, x) + x.cumsum(1)).cumsum(0))


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_interleaved_bytes_are_read_within_bounds(lanes):
    def grey(lang, x):
        return lang.stage(x.shape[:2], lambda i, j: sum(lang.real(x(i, j, c)) * (c + 0.5) for c in range(3)))

    photograph = np.random.default_rng(0).integers(0, 256, (5, 43, 3), np.uint8)
    graph = ty.Graph(ty.compute(partial(grey, TE), ty.tensor("x", photograph.shape, "uint8"), name="y"))
    outputs, _ = run_guarded(graph, {"x": photograph}, dataclasses.replace(host(1), lanes=lanes))
    assert_close(outputs["y"], evaluated(grey, photograph))


def test_a_minimum_is_found_again_by_its_value():
    def nearest(lang, a, b):
        pairs = a.shape[0], b.shape[0]
        far = lang.fold(
            "sum", pairs, [3], lambda i, j, k: (a(i, k) - b(j, k)) * (a(i, k) - b(j, k)) + b(j, k) * b(j, k)
        )
        least = lang.fold("min", pairs[:1], pairs[1:], far)
        return lang.fold(
            "max", pairs[:1], pairs[1:], lambda i, j: lang.where(far(i, j) == least(i), lang.real(j), -1.0)
        )

    check(nearest, noise(200, 3), noise(90, 3, seed=1), tolerance=0)


def test_overlapping_vectors_do_not_update_a_weight_twice():
    def scaled_sum(lang, x, weight):
        return lang.fold("sum", weight.shape, x.shape[:1], lambda i, j, k: x(k, i, j) * weight(i, j))

    x, start = noise(30, 7, 37), noise(7, 37, seed=1)
    y = ty.compute(partial(scaled_sum, TE), ty.tensor("x", x.shape), ty.parameter("w", start))
    with ty.compile(
        ty.training_graph(ty.loss(y, "mse", labels=0.0, reduction="sum"), ty.SGD(0.01))
    ) as trainer:
        trainer.run(x)
        assert_close(trainer.parameters["w"], start - 0.02 * start * x.sum(0) ** 2)
