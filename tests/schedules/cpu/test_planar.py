"""Layers that run from NCHW to NCHW with pixels in the lanes, against float64, with guard bands."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from convolutions import random_knobs, random_machine
from depth import first_of
from guarded import run_guarded

import tilery as ty
from tilery.schedules.cpu.machine import Cpu, host
from tilery.schedules.cpu.planar import patch


class AlwaysPlanar(Cpu):
    claims = dataclasses.replace(Cpu.claims, planar=(lambda *_: True,))


def draw(seed, monkeypatch):
    """A machine, a window's arguments, and an image's sizes. A small patch cuts it into many blocks."""
    random, rank = np.random.default_rng(seed), (2, 1, 2, 3, 2)[seed % 5]
    monkeypatch.setattr(patch, "NEAR_VALUES", int(random.choice([64, 4096])))

    def each(*options):
        return tuple(int(n) for n in random.choice(options, rank))

    kernel, stride = (each(1), each(1, 1, 2)) if seed % 4 == 1 else (each(1, 2, 3, 5), each(1, 1, 2, 3))
    dilation, sizes = each(1, 1, 2, 3), each(*{1: (30, 700), 2: (3, 14, 37, 150), 3: (4, 9)}[rank])
    sizes = tuple(n + (k - 1) * d for n, k, d in zip(sizes, kernel, dilation, strict=True))
    window = {
        "stride": stride,
        "dilation": dilation,
        "padding": tuple(int(random.integers(k // 2 + 1)) for k in kernel),
    }
    return random, AlwaysPlanar(**vars(random_machine(seed, random))), kernel, window, sizes


def image_like(name, values):
    return ty.tensor(name, (None, values.shape[1], *[None] * (values.ndim - 2)))


def double(values):
    return torch.tensor(values).double()


@pytest.mark.parametrize("seed", first_of(range(30), 4))
def test_convolution(seed, monkeypatch):
    random, machine, kernel, window, sizes = draw(seed, monkeypatch)
    groups, depth, channels = [(11, 1, 1), (3, 4, 5), (1, 19, 2), (1, 9, 21), (5, 1, 2)][random.integers(5)]
    if seed % 7 == 3:  # whole windows and taps lie in the padding
        spans = zip(kernel, window["dilation"], strict=True)
        sizes, window["padding"] = tuple(n % 4 + 1 for n in sizes), tuple(k * d // 2 + 1 for k, d in spans)
    x = random.standard_normal((2, groups * depth, *sizes), np.float32)
    weight = random.standard_normal((groups * channels, depth, *kernel), np.float32)
    bias = random.standard_normal(len(weight), np.float32)
    wanted = getattr(F, f"conv{len(sizes)}d")(*map(double, (x, weight, bias)), groups=groups, **window)
    inputs, y = {"x": x}, ty.conv(image_like("x", x), weight=weight, bias=bias, groups=groups, **window)
    if random.random() < 0.5:
        inputs["skip"] = skip = random.standard_normal(tuple(wanted.shape), np.float32)
        y, wanted = ty.relu(y + image_like("skip", skip)), F.relu(wanted + double(skip))
    tuned = random_knobs(machine, random, algorithm="planar")
    outputs, (schedule,) = run_guarded(ty.Graph(y), inputs, machine, generic=seed % 3 == 2, tuned=tuned)
    assert schedule.startswith("planar convolution")
    assert_close(outputs[y.handle], wanted.numpy(), 2e-5)


@pytest.mark.parametrize("seed", first_of(range(20), 3))
def test_pooling(seed, monkeypatch):
    random, machine, kernel, window, sizes = draw(seed, monkeypatch)
    x = random.standard_normal((2, 9, *sizes[:-1], sizes[-1] + 20), np.float32)
    x[1, 3].flat[7], kind = np.nan, ("max", "avg")[seed % 2]
    window["ceil_mode"] = seed % 4 > 1
    if kind == "avg":
        del window["dilation"]
    y = getattr(ty, f"{kind}_pool")(image_like("x", x), kernel, **window)
    wanted = getattr(F, f"{kind}_pool{len(sizes)}d")(double(x), kernel, **window)
    outputs, (schedule,) = run_guarded(
        ty.Graph(y), {"x": x}, machine, seed % 3 == 2, tuned=lambda _: (("algorithm", "planar pooling"),)
    )
    assert schedule.startswith("planar pooling")
    assert_close(outputs[y.handle], wanted.numpy(), nans=True)


@pytest.mark.parametrize("is_open", [False, True])
def test_instance_norm_of_a_faint_image_on_a_large_mean(is_open):
    x = np.random.default_rng(0).standard_normal((2, 9, 7, 11), np.float32) + np.float32(1e4)
    y = ty.instance_norm(image_like("x", x), name="y")
    outputs, schedules = run_guarded(ty.Graph(y), {"x": x}, host(2), generic=is_open)
    assert schedules[0] == "statistics of planes" and len(schedules) == 2
    assert_close(outputs["y"], F.instance_norm(double(x)).numpy())


LONE = {
    "pointwise": lambda x: ty.relu(ty.batch_norm(ty.conv(x, 3, 1))),
    "depthwise": lambda x: ty.conv(x, 32, 3, padding=1, groups=32),
    "pooling": lambda x: ty.max_pool(x, 3, 2),
    "resize": lambda x: ty.resize(x, scale=0.5),
}


def is_transposed(y):
    session = ty.compile(ty.Graph(y))
    return any(step.schedule == "transposition" for step in session.kernels)


@pytest.mark.parametrize("name", LONE)
def test_a_lone_layer_is_not_transposed(name):
    assert not is_transposed(LONE[name](ty.tensor("x", (1, 32, 32, 32))))


def test_a_network_and_a_heavy_layer_are():
    x = ty.tensor("x", (1, 64, 32, 32))
    assert is_transposed(ty.conv(x, 64, 3))
    assert is_transposed(ty.max_pool(ty.relu(ty.conv(x, 16, 1)), 2))
