"""Attention as one kernel, however it is spelled, against float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from convolutions import random_knobs, random_machine
from depth import first_of, thorough
from guarded import run_guarded
from torch import nn

import tilery as ty


def swapped(x):
    rank = len(x.shape)
    return ty.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def attention(q, k, v, between=lambda scores: scores, after=lambda weights: weights):
    return ty.matmul(after(ty.softmax(between(ty.matmul(q, swapped(k))), axis=-1)), v, name="y")


def reference(q, k, v, between=lambda scores: scores, after=lambda weights: weights):
    q, k, v = (torch.tensor(x).double() for x in (q, k, v))
    return (after(between(q @ k.mT).softmax(-1)) @ v).numpy()


def is_fused(schedules):
    return sum(text.startswith("attention") for text in schedules) == 1 and not any(
        text.startswith(("batched", "softmax")) for text in schedules
    )


@pytest.mark.parametrize("seed", first_of(range(16), 6))
def test_any_sizes_with_a_bias(seed):
    random = np.random.default_rng(seed)
    queries, keys = (int(n) for n in random.choice([1, 7, 49, 130, 600], 2))
    depth, width = (int(n) for n in random.choice([1, 5, 32, 36], 2))
    shared = int(random.choice([1, 3]))  # keys and values may serve all heads
    shapes = {"q": (2, 3, queries, depth), "k": (2, shared, keys, depth), "v": (2, shared, keys, width)}
    shapes["bias"] = [(3, queries, keys), (2, 1, 1, keys)][seed % 2]
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    q, k, v = (ty.tensor(name, (*shapes[name][:2], None, shapes[name][3])) for name in "qkv")
    bias = ty.tensor("bias", [(3, None, None), (2, 1, 1, None)][seed % 2])
    y, machine = attention(q, k, v, lambda scores: scores * 0.7 + bias), random_machine(seed, random)
    tuned = random_knobs(machine, random)
    outputs, schedules = run_guarded(ty.Graph(y), inputs, machine, generic=seed % 3 == 2, tuned=tuned)
    assert is_fused(schedules), schedules
    *operands, added = inputs.values()
    assert_close(outputs["y"], reference(*operands, lambda scores: scores * 0.7 + torch.tensor(added)))


@pytest.mark.parametrize("filler", [None, 0.0, 0.25])
def test_masked_rows_and_values_that_are_not_finite(filler):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((2, n, 16), np.float32) for n in (9, 1100, 1100))
    mask = np.zeros((9, 1100), np.float32)
    mask[0], mask[1, :-1], mask[2, 1:] = -np.inf, -np.inf, -np.inf
    mask[3], mask[4, 1000], mask[5, 3], mask[6, 700] = np.finfo(np.float32).min, np.nan, np.inf, 300
    v[1, 5, 3] = np.inf
    ours, theirs = [lambda p: ty.where(ty.isnan(p), filler, p)], [lambda p: torch.where(p.isnan(), filler, p)]
    guards = int(filler is not None)
    nodes = [ty.tensor(name, x.shape) for name, x in zip("qkvm", (q, k, v, mask), strict=True)]
    session = ty.compile(ty.Graph(attention(*nodes[:3], lambda s: s + nodes[3], *ours[:guards])))
    assert is_fused([step.schedule for step in session.kernels])
    # In float32, the lowest number swallows a score, and a weight of 1e-130 is 0.
    wanted = reference(
        q, k, v, lambda s: s.float() + torch.tensor(mask), lambda p: (theirs[0](p) if guards else p).double()
    )
    assert_close(session.run(dict(zip("qkvm", (q, k, v, mask), strict=True)))["y"], wanted, nans=True)


class Separate(nn.Module):
    """Three projections, and PyTorch's own attention with a mask."""

    def __init__(self):
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(48), nn.ModuleList(nn.Linear(48, 48) for _ in range(4))
        self.register_buffer("mask", torch.rand(20, 20) > 0.3)

    def forward(self, x):
        h = self.norm(x)
        q, k, v = (layer(h).unflatten(-1, (3, 16)).transpose(1, 2) for layer in self.layers[:3])
        return x + self.layers[3](
            F.scaled_dot_product_attention(q, k, v, self.mask).transpose(1, 2).flatten(2)
        )


class Windows(nn.Module):
    """Shifted windows with a bias for each head and a mask for each window, as Swin has them."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(48), nn.Linear(48, 144), nn.Linear(48, 48)
        self.bias, self.mask = nn.Parameter(torch.randn(3, 5, 5)), nn.Parameter(torch.randn(4, 1, 5, 5))

    def forward(self, x):
        windows = torch.roll(self.norm(x), -2, 1).reshape(8, 5, 48)
        q, k, v = self.qkv(windows).reshape(8, 5, 3, 3, 16).permute(2, 0, 3, 1, 4).unbind(0)
        scores = ((q * 0.25) @ k.transpose(-1, -2) + self.bias).view(2, 4, 3, 5, 5) + self.mask
        h = (scores.view(8, 3, 5, 5).softmax(-1) @ v).transpose(1, 2).reshape(8, 5, 48)
        return x + torch.roll(self.out(h).view(2, 20, 48), 2, 1)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("block", [Separate, Windows])
@thorough
def test_a_block_is_three_kernels(block, dynamo, tmp_path):
    torch.manual_seed(0)
    model, x = block().eval(), torch.randn(2, 20, 48)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", dynamo=dynamo, opset_version=18, verbose=False)
    session = ty.compile(graph := ty.from_onnx(tmp_path / "m.onnx"))
    assert [step.schedule.partition(",")[0] for step in session.kernels] == [
        "matrix product",
        "attention",
        "matrix product",
    ]
    wanted = model.double()(x.double()).detach().numpy()
    assert all("kernel void" in step.metal_source and "ret" in step.assembly for step in session.kernels)
    session.export(tmp_path / "m.so")
    for other in (session, ty.load(tmp_path / "m.so"), ty.compile(graph, modes=["CODEGEN_DISABLE"])):
        assert_close(*other.run(x.numpy()).values(), wanted)


def test_planned_memory_is_linear_in_the_tokens():
    graph = ty.Graph(attention(*(ty.tensor(name, (1, 6, None, 64)) for name in "qkv")))
    small, large = (
        ty.compile(graph, dict.fromkeys("qkv", (1, 6, n, 64))).plan.total_bytes for n in (400, 4000)
    )
    assert large < 11 * small


def test_weights_that_the_user_wants_are_still_stored():
    q = np.random.default_rng(0).standard_normal((2, 30, 8), np.float32)
    node = ty.tensor("q", q.shape)
    weights = ty.softmax(ty.matmul(node, swapped(node)), axis=-1, name="p")
    results = ty.compile(ty.Graph(weights, ty.matmul(weights, node, name="y"))).run(q)
    assert_close(results["y"], reference(q, q, q))
    assert_close(results["p"].sum(-1), np.ones((2, 30)))
