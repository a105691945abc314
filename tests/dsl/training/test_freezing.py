"""A frozen filter's use of a weight gives it no gradient, and every other use does."""

import numpy as np
import pytest
import torch
from comparing import assert_close
from networks import leaf
from onnx_models import random
from torch.nn import functional as F
from tvm import te

import tilery as ty

X, W, V = random(5, 4), random(4, 4), np.abs(random(4)) + 0.5
MASK = (random(4, 4, seed=1) > 0).astype(np.float32)


def dense(x, w, **options):
    return ty.dense(x, weight=w, bias=False, **options)


def frozen(node):
    node.filter.trainable = False
    return node


def stopped(node):
    node.stop_gradient = True
    return node


def stored_norm(x, gamma, beta, mean, variance):
    return (x - mean.detach()) * gamma / (variance.detach() + 1e-5).sqrt() + beta


USES = {
    "dense": (lambda h, w, v: dense(h, w, trainable=False), lambda h, w, v: h @ w.detach().T),
    "transposed": (lambda h, w, v: frozen(dense(h, ty.transpose(w))), lambda h, w, v: h @ w.detach()),
    "pruned": (lambda h, w, v: frozen(dense(h, w * MASK)), lambda h, w, v: h @ (w.detach() * leaf(MASK)).T),
    "from the image": (
        lambda h, w, v: frozen(dense(h, ty.transpose(h) @ h)),
        lambda h, w, v: h @ (h.T @ h),
    ),
    "first operand": (lambda h, w, v: frozen(v * h), lambda h, w, v: v.detach() * h),
    "second operand": (lambda h, w, v: frozen(h @ w), lambda h, w, v: h @ w.detach()),
    "joined to an image": (
        lambda h, w, v: frozen(h @ ty.transpose(ty.concat([w, h], 0))),
        lambda h, w, v: h @ torch.cat([w, h]).T,
    ),
    "prelu": (lambda h, w, v: ty.prelu(h, v, trainable=False), lambda h, w, v: F.prelu(h, v.detach())),
    "layer norm": (
        lambda h, w, v: ty.layer_norm(h, v, v, trainable=False),
        lambda h, w, v: F.layer_norm(h, (4,), v.detach(), v.detach()),
    ),
    "group norm": (
        lambda h, w, v: ty.group_norm(h, 1, v, False, trainable=False),
        lambda h, w, v: F.group_norm(h, 1, v.detach()),
    ),
    "batch norm": (
        lambda h, w, v: ty.batch_norm(h, v, v, v, v, trainable=False),
        lambda h, w, v: stored_norm(h, *[v.detach()] * 4),
    ),
    "statistics": (
        lambda h, w, v: ty.batch_norm(h, v, v, v, v, frozen=True),
        lambda h, w, v: stored_norm(h, v, v, v, v),
    ),
    "stop_gradient": (lambda h, w, v: h @ stopped(ty.transpose(w)), lambda h, w, v: h @ w.detach().T),
    "frozen and stopped": (
        lambda h, w, v: h * stopped(frozen(dense(h, w))),
        lambda h, w, v: h * (h @ w.T).detach(),
    ),
}


@pytest.mark.parametrize("source", ["input", "parameter"])
@pytest.mark.parametrize("use", USES)
def test_a_shared_weight_trains_through_its_other_uses(use, source):
    ours, theirs = USES[use]
    x = ty.tensor("x", X.shape) if source == "input" else ty.parameter("x", X)
    w, v = ty.parameter("w", W), ty.parameter("v", V)
    y = ours(dense(x, w) * v, w, v)
    graph = ty.training_graph(y, source_gradient=(incoming := random(*y.shape, seed=2)))
    graph["x.grad"].export = True
    found = ty.compile(graph).run({"x": X} if source == "input" else {})
    x, w, v = leaves = [*map(leaf, (X, W, V))]
    theirs(x @ w.T * v, w, v).backward(leaf(incoming))
    for name, tensor in zip("xwv", leaves, strict=True):
        assert_close(found[f"{name}.grad"], tensor.grad, 1e-4)


def test_an_image_that_is_a_parameter_trains_through_frozen_filters():
    x = ty.parameter("x", X)
    y = frozen(frozen(ty.dense(frozen(x - ty.parameter("mean", V)), weight=W, bias=False)) + x)
    found = ty.compile(ty.training_graph(ty.reduce_sum(y, name="loss"))).run({})
    assert list(found) == ["loss", "x.grad"]
    assert_close(found["x.grad"], np.ones_like(X) @ W + 1)


def test_a_weight_that_is_only_used_frozen_does_not_decay():
    x, w = ty.tensor("x", X.shape), ty.parameter("w", W)
    y = frozen(ty.transpose(w) @ ty.transpose(ty.dense(frozen(dense(x, w * MASK)), 4, name="head")))
    session = ty.compile(ty.training_graph(ty.reduce_sum(y), ty.SGD(0.1, weight_decay=0.5)))
    before = session.variables
    session.run(X)
    changed = {name for name, array in session.parameters.items() if (array != before[name]).any()}
    assert changed == {"head.weight", "head.bias"}


def test_a_statistic_that_is_also_a_weight_takes_both_updates():
    v = ty.parameter("v", V)
    y = ty.batch_norm(ty.tensor("x", X.shape), mean=v, momentum=0.25) + v
    session = ty.compile(ty.training_graph(ty.reduce_sum(y), ty.SGD(0.1)))
    session.run(X)
    assert_close(session.parameters["v"], 0.75 * V + 0.25 * X.mean(0) - 0.1 * len(X))


def test_a_frozen_teacher_needs_no_gradient():
    x, w = ty.tensor("x", X.shape), ty.parameter("w", W)
    teacher = ty.compute(lambda a: te.compute(a.shape, lambda i, j: a[i, j] * 2), frozen(dense(x, w)))
    found = ty.compile(ty.training_graph(ty.reduce_sum(dense(x, w) * teacher))).run(X)
    assert_close(found["w.grad"], 2 * (X @ W.T).T @ X)
