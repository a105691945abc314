"""Patterns that exporters spell out take few kernels, and give the numbers of their parts."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from networks import noise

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


def pytorchs_group_norm(x, grouped=(None, 4, -1)):
    """As both of its exporters write one."""
    norm = ty.instance_norm(ty.reshape(x, grouped, name="grouped"), name="norm")
    return ty.reshape(norm, x.shape, name="y")


def in_float64(x, gamma, beta, epsilon, grouped=None):
    rows = torch.tensor(x).double().reshape(grouped or (len(x), len(gamma), -1))
    return F.instance_norm(rows, None, None, *map(torch.tensor, (gamma, beta)), eps=epsilon).reshape(x.shape)


def test_a_group_norm_between_reshapes_transposes_nothing(target):
    x = ty.image("x", 16)
    graph = ty.Graph(pytorchs_group_norm(ty.conv(x, weight=np.eye(16)[..., None, None], bias=False)))
    session = ty.compile(graph, {"x": SHAPE}, modes=["RESIZE_CHECK"], target=target)
    session.resize({"x": (1, 16, 3, 2)})
    gamma, beta = np.array([1.5, 0, -2, 1]), np.array([0.0, 1, 2, 3])
    session.reload({"norm.gamma": gamma, "norm.beta": beta, "norm.epsilon": 0.25})
    for mode, shape in (("DEBUG", (1, 16, 3, 2)), ("RESIZE_FIX", (3, 16, 7, 9))):
        session.set_mode(mode)
        values = noise(*shape) + noise(16, 1, 1, seed=1) * 3 + 100
        assert_close(session.run(values)["y"], in_float64(values, gamma, beta, 0.25), 1e-4)
        assert "grouped" not in {handle for step in session.kernels for handle in step.nodes}


@pytest.mark.parametrize("grouped", [(1, 4, -1), (2, 5, -1), (2, 32, -1), (2, 4, 4, -1)], ids=str)
def test_other_reshapes_around_an_instance_norm(grouped):
    x, ones = noise(*SHAPE) + noise(2, 16, 1, 1, seed=1), np.ones(grouped[1])
    found = ty.compile(ty.Graph(pytorchs_group_norm(ty.tensor("x", SHAPE), grouped))).run(x)["y"]
    assert_close(found, in_float64(x, ones, ones * 0, 1e-5, grouped))


def test_a_group_norms_state_and_gradient_still_see_the_groups():
    values = noise(*SHAPE)
    x = ty.parameter("x", values)
    y, leaf = pytorchs_group_norm(x), torch.tensor(values).double().requires_grad_()
    graph = ty.training_graph(ty.reduce_sum(y * noise(*SHAPE, seed=1)))
    graph["norm.state"].export = True
    found = ty.compile(graph).run()
    (F.group_norm(leaf, 4) * torch.tensor(noise(*SHAPE, seed=1))).sum().backward()
    assert_close(found["x.grad"], leaf.grad, 1e-4)
    assert_close(found["norm.state"].mean, values.reshape(2, 4, -1).mean(2))


@pytest.mark.parametrize(
    "norm",
    [lambda x: ty.group_norm(x, 4), lambda x: ty.spatial_norm(x, 3), lambda x: ty.local_contrast_norm(x, 3)],
)
@pytest.mark.parametrize(("storage", "scale"), [("float16", 1000), ("unorm8", 0.1)])
def test_a_norms_statistics_do_not_take_the_graphs_format(norm, storage, scale):
    y, x = norm(ty.image("x", 16, format="float32")), noise(*SHAPE) * scale
    y.format = "float32"
    (found,), (wanted,) = (ty.compile(ty.Graph(y, format=f)).run(x).values() for f in (storage, "float32"))
    assert_close(found, wanted)


@pytest.mark.parametrize("dynamo", [False, True])
def test_activations_as_the_exporters_spell_them(dynamo, tmp_path):
    layers = torch.nn.Sequential(torch.nn.GELU(), torch.nn.SiLU(), torch.nn.GELU("tanh")).eval()
    x = torch.tensor(noise(3, 40) * 3)
    torch.onnx.export(layers, (x,), tmp_path / "m.onnx", dynamo=dynamo, opset_version=18, verbose=False)
    session = ty.compile(ty.from_onnx(tmp_path / "m.onnx"))
    assert_close(*session.run(x).values(), layers(x))
    assert [step.filters for step in session.kernels] == [("gelu", "silu", "gelu")]


def test_a_reload_of_a_constant_in_a_gelu_takes_effect():
    x, values = ty.tensor("x", (40,)), noise(40)
    y = ty.multiply(x * (ty.erf(x / math.sqrt(2)) + 1), ty.parameter("half", 0.5), name="y")
    session = ty.compile(ty.Graph(y))
    assert session.kernels[0].filters == ("gelu",)
    session.reload({"half": 1.5})
    assert_close(session.run(values)["y"], 3 * F.gelu(torch.tensor(values)))
