"""Patterns that exporters spell out take few kernels, and give the numbers of their parts."""

import math

import pytest
from networks import assert_close, noise

import tilery as ty

SHAPE = (2, 16, 5, 24)


def mean(x, axis):
    return ty.reduce_mean(x, axis, keepdims=True)


def layer_norm(x, axis=-1, other_axis=None, divide=lambda d, v: d / ty.sqrt(v + 1e-5)):
    centre = mean(x, axis)
    return divide(x - centre, mean((x - centre) ** 2, axis if other_axis is None else other_axis))


def conv(x):
    return ty.conv(x, 16, 1)


def excited(x):
    h = ty.relu(conv(x))
    return conv(h * ty.sigmoid(conv(ty.silu(conv(ty.global_avg_pool(h))))))


@pytest.mark.parametrize(
    ("make", "kernels"),
    [
        (lambda x: (h := conv(x)) * ty.sigmoid(h), 1),
        (lambda x: (h := conv(x)) * ty.clip(h + 3, 0, 6) / 6, 1),
        (lambda x: (h := conv(x)) * (ty.erf(h / math.sqrt(2)) + 1) * 0.5, 1),
        (excited, 5),
        (lambda x: layer_norm(x) * noise(24) + noise(24, seed=1), 1),
        (lambda x: layer_norm(x, 1, divide=lambda d, v: ty.reciprocal(ty.sqrt(1e-3 + v)) * d), 1),
        (lambda x: layer_norm(x, (2, 3), divide=lambda d, v: d * (v + 0.1) ** -0.5), 1),
        (lambda x: layer_norm(x, 3, other_axis=2), None),
        (lambda x: layer_norm(x, divide=lambda d, v: d / ty.sqrt(v + abs(noise(24)))), None),
        (lambda x: layer_norm(x, divide=lambda d, v: x / ty.sqrt(v + 1e-5)), None),
    ],
)
def test_spelled_out_patterns(make, kernels):
    graph, x = ty.Graph(make(ty.image("x", 16))), noise(*SHAPE) + 2
    fused, plain = (
        ty.compile(graph, {"x": SHAPE}, modes=[mode]) for mode in ("CODEGEN_ENABLE", "CODEGEN_DISABLE")
    )
    (got,), (wanted,) = fused.run(x).values(), plain.run(x).values()
    assert_close(got, wanted)
    steps = [step for step in fused.kernels if step.filters != ("identity",)]  # the changes of layout
    assert len(steps) == kernels if kernels else len(steps) > 1
