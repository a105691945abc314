"""Reshapes, transpositions and rolls fold into their neighbours, and still move each value to its place."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from convolutions import random_machine
from depth import first_of
from guarded import run_guarded

import tilery as ty
from tilery.schedules.cpu.machine import host


def roll(x, axis, start):
    size = x.shape[axis]
    tail, head = (ty.strided_slice(x, [a], [b], [axis]) for a, b in ((start, size), (0, start)))
    return ty.concat([tail, head], axis)


def moved(node, values, random):
    """After one random permutation."""
    shape, axis = list(values.shape), int(random.integers(values.ndim))
    kind = random.choice(["transpose", "transpose", "split", "merge", "refactor", "roll"])
    if kind == "transpose":
        order = [int(n) for n in random.permutation(values.ndim)]
        return ty.transpose(node, order), values.permute(order)
    if kind == "roll" and shape[axis] > 1:
        start = int(random.integers(1, shape[axis]))
        return roll(node, axis, start), values.roll(-start, axis)
    if kind != "split" and values.ndim > 2:
        shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
    if kind != "merge" and len(shape) < 6:
        factor = int(random.choice([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0]))
        shape[axis : axis + 1] = [factor, shape[axis] // factor]
    return ty.reshape(node, shape), values.reshape(shape)


def computed(node, values, random, inputs):
    """After one random layer that suits its shape."""
    kind = random.choice(["dense", "conv", "norm", "softmax", "add", "fork", "format"])
    if kind == "dense" and values.shape[-1] < 500:
        weight = random.standard_normal((int(random.choice([6, 16, 24])), values.shape[-1]), np.float32) / 4
        return ty.dense(node, weight=weight, bias=False), values @ torch.tensor(weight).double().T
    if kind == "conv" and 2 < values.ndim < 6 and values.shape[1] < 100 and values[:, 0].numel() < 5000:
        weight = random.standard_normal((16, values.shape[1], *[3] * (values.ndim - 2)), np.float32) / 8
        wanted = getattr(F, f"conv{values.ndim - 2}d")(values, torch.tensor(weight).double(), padding=1)
        return ty.conv(node, weight=weight, bias=False, padding=1), wanted
    if kind == "norm":
        return ty.layer_norm(node, epsilon=0.1), F.layer_norm(values, values.shape[-1:], eps=0.1)
    if kind == "softmax":
        axis = int(random.integers(values.ndim))
        return ty.softmax(node, axis=axis), values.softmax(axis)
    if kind == "fork":
        return node - ty.reduce_max(node, 0, keepdims=True) * 0.5, values - values.amax(0, True) * 0.5
    name, shape = f"x{len(inputs)}", [n if random.random() < 0.8 else 1 for n in values.shape]
    inputs[name] = random.standard_normal(shape, np.float32)
    return ty.tanh(node) + ty.tensor(name, shape), values.tanh() + torch.tensor(inputs[name])


@pytest.mark.parametrize("seed", first_of(range(80), 16))
def test_random_layers_between_random_moves(seed):
    random = np.random.default_rng(seed)
    inputs = {"x": random.standard_normal((2, int(random.choice([6, 16])), 4, 12), np.float32)}
    node, values = ty.tensor("x", inputs["x"].shape), torch.tensor(inputs["x"]).double()
    for _ in range(3):
        node, values = computed(node, values, random, inputs)
        for _ in range(random.integers(5)):
            node, values = moved(node, values, random)
    graph = ty.Graph(node)
    assert_close(
        run_guarded(graph, inputs, random_machine(seed, random))[0][node.handle], values.numpy(), 5e-5
    )
    if seed % 8 == 0:
        for options in ({"modes": ["CODEGEN_DISABLE"]}, {"target": "metal-emulated"}):
            assert_close(ty.compile(graph, **options).run(inputs)[node.handle], values.numpy(), 5e-5)


def rules_of(*results):
    return [step.schedule.split(",")[0] for step in ty.compile(ty.Graph(*results)).kernels]


def test_a_channels_last_block_makes_no_transposing_pass():
    x = ty.conv(ty.tensor("x", (1, 3, 32, 32)), 32, 4, stride=4)
    h = ty.layer_norm(ty.transpose(ty.conv(x, 32, 7, padding=3, groups=32), (0, 2, 3, 1)))
    h = x + ty.transpose(ty.dense(ty.gelu(ty.dense(h, 128)), 32), (0, 3, 1, 2))
    assert rules_of(ty.global_avg_pool(h))[1:-1] == [
        "depthwise by patches",
        "matrix product",
        "matrix product",
    ]


def test_an_image_and_its_tokens_are_the_same_bytes():
    image = ty.conv(ty.tensor("x", (2, 3, 8, 8)), 16, 3, padding=1)
    tokens = ty.transpose(ty.flatten(image, 2), (0, 2, 1))
    assert len(rules_of(ty.dense(tokens, 8), ty.conv(image, 2, 3))) == 3


def test_a_long_chain_becomes_one_transposition():
    """MobileViT's unfolding, which merges the channels with the rows on the way."""
    h = ty.reshape(ty.conv(ty.tensor("x", (1, 3, 8, 8)), 16, 1), (16 * 4, 2, 4, 2))
    h = ty.reshape(ty.transpose(h, (0, 2, 1, 3)), (1, 16, 16, 4))
    session = ty.compile(ty.Graph(ty.reshape(ty.transpose(h, (0, 3, 2, 1)), (4, 16, 16))))
    assert session.stages["rewrite_moves"].count("= transpose(") == len(session.kernels) == 1


@pytest.mark.parametrize("seed", first_of(range(8), 4))
def test_transpositions_move_whole_vectors(seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal([int(n) for n in random.choice([8, 9, 17, 40], 4)], np.float32)
    order = [(0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2), (3, 2, 1, 0)][seed % 4]
    y = ty.relu(ty.transpose(ty.tensor("x", (None,) * 4), order))
    outputs, schedules = run_guarded(
        ty.Graph(y), {"x": x}, random_machine(seed // 2, random), generic=seed % 3 == 0
    )
    assert schedules == ["transposition"]
    np.testing.assert_array_equal(outputs[y.handle], np.maximum(x.transpose(order), 0))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_copies_the_middle_of_a_row_in_vectors(mode):
    random, pads = np.random.default_rng(len(mode)), (3, len(mode) % 2, 1, 2)
    x = random.standard_normal((2, 3, 5, 21), np.float32)
    y = ty.pad(ty.relu(ty.image("x", 3)), pads, mode)
    machine = random_machine(0, random)
    outputs, schedules = run_guarded(ty.Graph(y), {"x": x}, machine, generic=mode == "reflect")
    assert schedules == ["padding"]
    np.testing.assert_array_equal(outputs[y.handle], F.pad(torch.tensor(x).relu(), pads, mode))


@pytest.mark.parametrize("groups", [2, 3])
def test_a_channel_shuffle_divides_no_index(groups):
    x = np.random.default_rng(0).standard_normal((2, 66, 5, 4), np.float32)
    h = ty.reshape(ty.max_pool(ty.tensor("x", x.shape), 1), (2, groups, -1, 5, 4))
    y = ty.max_pool(ty.reshape(ty.transpose(h, (0, 2, 1, 3, 4)), x.shape), 1)
    outputs, schedules = run_guarded(ty.Graph(y), {"x": x}, host(2))
    assert "shuffle" in schedules
    np.testing.assert_array_equal(outputs[y.handle], F.channel_shuffle(torch.tensor(x), groups))
