"""Gradients at kinks, ties and zeros against PyTorch's: of filters, custom kernels and exported models."""

import io
import math
import warnings

import numpy as np
import onnx
import pytest
import torch
from depth import one_in, thorough
from networks import leaf
from onnx_models import model
from torch import nn
from torch.nn import functional as F
from tvm import tirx

import tilery as ty
from tilery.dsl.symbolic import derivatives

X = np.float32([[0, 0, 0, 0], [1, 1, -1, -1], [6, -3, 3, 0], [2, 2, 2, 2], [0, 0, 0.5, 0], [-2, -1, -3, -1]])
IMAGE = (2, 3, 2, 2)


def clamp(x, low=-math.inf, high=math.inf):
    """`clamp` as from PyTorch 2.14: flat at its bounds."""
    return F.hardtanh(x, low, high)


def check(y, function, target="llvm"):
    incoming = np.random.default_rng(0).uniform(0.5, 2, y.shape).astype(np.float32)
    graph = ty.training_graph(y, source_gradient=incoming)
    graph["x.grad"].export = True
    function(x := leaf(X)).backward(leaf(incoming))
    assert x.grad.isfinite().all()
    found = ty.compile(graph, target=target).run(X)["x.grad"]
    np.testing.assert_allclose(found, x.grad, rtol=1e-4, atol=1e-5)


POINTWISE = {
    "abs": (abs, abs),
    "relu": (ty.relu, F.relu),
    "relu6": (ty.capped_relu, F.relu6),
    "clip": (lambda x: ty.clip(x, -1, 1), F.hardtanh),
    "leaky_relu": (ty.leaky_relu, F.leaky_relu),
    "elu": (lambda x: ty.elu(x, 0.5), lambda x: F.elu(x, 0.5)),
    "hard_sigmoid": (ty.hard_sigmoid, F.hardsigmoid),
    "hard_swish": (ty.hard_swish, F.hardswish),
    "softplus": (ty.softplus, F.softplus),
    "mish": (ty.mish, F.mish),
    "softsign": (ty.softsign, F.softsign),
    "maximum": (lambda x: ty.maximum(x, 0) + ty.minimum(1, x), lambda x: x.max(x * 0) + x.min(x * 0 + 1)),
    "root of relu": (lambda x: ty.sqrt(ty.relu(x)), lambda x: x.relu().sqrt()),
    "root of clip": (lambda x: ty.sqrt(ty.clip(x, 0)), lambda x: clamp(x, 0).sqrt()),
    "power of relu": (lambda x: ty.relu(x) ** 0.3, lambda x: x.relu() ** 0.3),
    "root of where": (
        lambda x: ty.sqrt(ty.where(ty.greater(x, 0), x, 0)),
        lambda x: x.where(x > 0, 0).sqrt(),
    ),
    "log of clip": (lambda x: ty.log(ty.clip(x, 0.5)), lambda x: clamp(x, 0.5).log()),
    "quotient of clip": (lambda x: 1 / ty.clip(x, 0.5), lambda x: 1 / clamp(x, 0.5)),
    "acos of clip": (lambda x: ty.acos(ty.clip(x, -1, 1)), lambda x: F.hardtanh(x).acos()),
    "powers of zero": (lambda x: x**0 + x**1 + abs(x) ** 1.5, lambda x: x**0 + x**1 + abs(x) ** 1.5),
    "zero to a power": (lambda x: ty.relu(x) ** (abs(x) + 1), lambda x: x.relu() ** (abs(x) + 1)),
    "length": (lambda x: ty.sqrt(x * x + (2 * x) ** 2), lambda x: torch.stack([x, 2 * x]).norm(dim=0)),
}
REDUCING = {
    "norm": (lambda x: ty.sqrt(ty.reduce_sum(x * x, 1)), lambda x: x.norm(dim=1)),
    "3-norm": (lambda x: ty.reduce_sum(abs(x) ** 3, 1) ** (1 / 3), lambda x: x.norm(3, 1)),
    "std": (
        lambda x: ty.sqrt(ty.reduce_sum((x - ty.reduce_mean(x, 1, True)) ** 2, 1) / 3),
        lambda x: x.std(1),
    ),
    "amax": (lambda x: ty.reduce_max(x, 1) + 2 * ty.reduce_min(x, 1), lambda x: x.amax(1) + 2 * x.amin(1)),
    "product": (lambda x: ty.reduce_prod(x, 1), lambda x: x.prod(1)),
    "max_pool": (lambda x: ty.max_pool(ty.reshape(x, IMAGE), 2), lambda x: F.max_pool2d(x.view(IMAGE), 2)),
    "global_max_pool": (
        lambda x: ty.global_max_pool(ty.reshape(x, IMAGE)),
        lambda x: F.adaptive_max_pool2d(x.view(IMAGE), 1),
    ),
    "l2_pool": (
        lambda x: ty.l2_pool(ty.reshape(x, IMAGE), 2),
        lambda x: torch.linalg.vector_norm(x.view(IMAGE), dim=(2, 3), keepdim=True),
    ),
    "prelu": (lambda x: ty.prelu(x, [0.25]), lambda x: F.leaky_relu(x, 0.25)),
    "log_sum_exp": (
        lambda x: ty.reduce_log_sum_exp(x + np.float32([0, -math.inf, 0, -math.inf]), 1),
        lambda x: x[:, ::2].logsumexp(1),
    ),
    "hinge": (lambda x: ty.loss(x, "hinge", labels=1.0), lambda x: (1 - x).relu().mean()),
    "mae": (lambda x: ty.loss(x, "mae", labels=0.0), lambda x: F.l1_loss(x, x.detach() * 0)),
    "huber": (lambda x: ty.loss(x, "huber", labels=0.0), lambda x: F.huber_loss(x, x.detach() * 0)),
    "sigmoid_cross_entropy": (
        lambda x: ty.loss(x, "sigmoid_cross_entropy", labels=0.25),
        lambda x: F.binary_cross_entropy_with_logits(x, torch.full_like(x, 0.25)),
    ),
}


@pytest.mark.parametrize("name", POINTWISE | REDUCING)
@one_in(2)
def test_filters(name, target):
    ours, theirs = (POINTWISE | REDUCING)[name]
    check(ours(ty.tensor("x", X.shape)), theirs, target)


@pytest.mark.parametrize("name", POINTWISE)
def test_custom_kernels(name):
    ours, theirs = POINTWISE[name]
    check(ty.elementwise(ours, ty.tensor("x", X.shape)), theirs)


def test_an_angle_is_flat_at_the_origin():
    y = ty.elementwise(lambda a: tirx.atan2(a, a * a), ty.tensor("x", X.shape))
    check(y, lambda x: x.atan2(x * x))


def test_a_bare_root_keeps_its_infinite_slope():
    graph = ty.training_graph(ty.reduce_sum(ty.sqrt(ty.parameter("x", [0, 4]))))
    assert ty.compile(graph).run({})["x.grad"].tolist() == [math.inf, 0.25]


def test_a_shared_subexpression_is_differentiated_once(monkeypatch):
    visits, split = [], derivatives._split
    monkeypatch.setattr(derivatives, "_split", lambda e: visits.append(1) or split(e))
    y = x = tirx.Var("x", "float32")
    for _ in range(12):
        y = y * y
    derivatives.tangent(y, x, tirx.Var("seed", "float32"))
    assert len(visits) == 12


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, dynamo):
    net, names, file = Calling(function).eval(), {"input_names": ["x"], "output_names": ["y"]}, io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            program = torch.onnx.export(net, (torch.tensor(X),), dynamo=True, verbose=False, **names)
            return ty.from_onnx(program.model_proto)["y"]
        torch.onnx.export(net, (torch.tensor(X),), file, dynamo=False, opset_version=17, **names)
    return ty.from_onnx(onnx.load_from_string(file.getvalue()))["y"]


def side_by_side(*functions):
    """One model, since an export takes seconds."""
    return lambda x: torch.cat([function(x).flatten() for function in functions])


NORMS = side_by_side(
    *(lambda x, p=p: x.norm(p, 1) for p in (0.5, 1, 2, 3, math.inf)),
    lambda x: torch.linalg.matrix_norm(x.view(IMAGE)),
    lambda x: F.pairwise_distance(x, x * 2, eps=0),
    lambda x: F.lp_pool2d(x.view(IMAGE), 2, 2),
    lambda x: x.std(1),
    lambda x: x.std(1, unbiased=False),
    *(lambda x, p=p: F.normalize(x, p, eps=0.1) for p in (1, 2, 3)),
)
KINKS = side_by_side(
    *(abs, F.relu, F.relu6, F.hardtanh, F.hardsigmoid, F.hardswish, F.leaky_relu, F.selu, F.softsign),
    lambda x: F.celu(x, 0.5),
    lambda x: x.amax(1),
    lambda x: x.min(),
    lambda x: x.maximum(x.flip(1)),
    lambda x: x.relu().sqrt(),
    lambda x: x.clamp(min=1e-2).log(),
)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("function", [NORMS, KINKS], ids=["norms", "kinks"])
@thorough
def test_exported_models(function, dynamo):
    check(exported(function, dynamo), function)


class Noted(nn.Module):
    """What becomes the same operator as `amax` or `maximum`."""

    def __init__(self, clamp):
        super().__init__()
        self.pool, self.clamp = nn.AdaptiveMaxPool2d(1), clamp

    def forward(self, x):
        return side_by_side(
            lambda x: x.max(1)[0],
            lambda x: x.min(0, keepdim=True)[0],
            lambda x: self.pool(x.view(IMAGE)),
            lambda x: self.clamp(x, 0).sqrt(),
            lambda x: self.clamp(x, -math.inf, 2),
            lambda x: F.cosine_similarity(x, x.flip(0), eps=0.1),
        )(x)


@thorough
def test_the_default_exporters_notes_tell_functions_apart(target, tmp_path):
    y = exported(
        Noted(lambda x, low, high=None: x.clamp(min=low) if high is None else x.clamp(max=high)), True
    )
    ty.Graph(y).save(tmp_path / "model.tilery")
    check(ty.Graph.load(tmp_path / "model.tilery")["y"], Noted(clamp), target)


@pytest.mark.parametrize(
    ("nodes", "function"),
    [
        ("y = LpNormalization<p=1>(x)", lambda x: F.normalize(x, 1) * x.any(1, keepdim=True)),
        ("y = LpNormalization(x)", lambda x: F.normalize(x) * x.any(1, keepdim=True)),
        ("u = Unsqueeze(x, one) y = GlobalLpPool<p=3>(u)", lambda x: x[:, None].norm(3, 2, keepdim=True)),
        ("m = ReduceMin<keepdims=0>(x) low = Sub(m, m) y = Clip(x, low)", F.relu),
    ],
)
def test_operators_that_pytorch_does_not_write(nodes, function):
    shape = ",".join(map(str, function(torch.tensor(X)).shape))
    source = model(f"(float[6,4] x) => (float[{shape}] y) {{ {nodes} }}", one=np.int64([1]))
    check(ty.from_onnx(source)["y"], function)
