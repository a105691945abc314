"""A value that is used twice is computed once. Computed for each use, none of these would ever compile."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from tvm import te

import tilery as ty


def repeated(step, x, count=40):
    for _ in range(count):
        x = step(x)
    return x


def run(node, x, target="llvm"):
    return next(iter(ty.compile(ty.Graph(node), target=target).run(x).values()))


X = np.random.default_rng(0).uniform(-1, 1, (1, 16, 3, 5)).astype(np.float32)
CHAINS = {
    "silu": (lambda h: ty.silu(h) * 1.5, lambda h: F.silu(h) * 1.5),
    "mish": (lambda h: ty.mish(h) * 1.25, lambda h: F.mish(h) * 1.25),
    "square": (lambda h: h * h - 0.5,) * 2,
    "maximum": (lambda h: ty.maximum(h, h * 0.9), lambda h: torch.maximum(h, h * 0.9)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_filters_and_its_gradient(name, target):
    ours, theirs = CHAINS[name]
    x, leaf = ty.parameter("x", X), torch.tensor(X, dtype=torch.float64, requires_grad=True)
    total, wanted = ty.reduce_sum(repeated(ours, x, 12), name="y"), repeated(theirs, leaf, 12).sum()
    wanted.backward()
    found = ty.compile(ty.training_graph(total), target=target).run()
    assert_close(found["y"], wanted.item(), 1e-4)
    assert_close(found["x.grad"], leaf.grad.numpy(), 1e-4)


def test_a_chain_around_a_convolution():
    def network(activate, convolve, x):
        return repeated(activate, convolve(repeated(lambda h: h * h - 0.5, x, 5)), 8)

    weight = np.random.default_rng(1).standard_normal((16, 16, 1, 1)).astype(np.float32)
    y = network(ty.silu, lambda h: ty.conv(h, weight=weight, bias=False), ty.image("x", 16))
    assert_close(run(y, X), network(F.silu, lambda h: F.conv2d(h, torch.tensor(weight)), torch.tensor(X)))


def test_chains_of_integers_and_truth_values(target):
    x = np.arange(-9, 10)
    for step, array in ((lambda h: h * h + h, x), (lambda h: (h & h) ^ (h & ~h), x > 0)):
        found = run(repeated(step, ty.tensor("x", x.shape, array.dtype)), array, target)
        assert_close(found, repeated(step, array))


def newton(x):
    """Its root, by steps that each use the last twice."""
    return repeated(lambda root: (root + x / root) * 0.5, x)


def test_a_loop_in_a_function_of_scalars_saves_and_differentiates(target, tmp_path):
    x = np.abs(X) + 0.5
    total = ty.reduce_sum(ty.elementwise(newton, ty.parameter("x", x)), name="y")
    ty.training_graph(total).save(tmp_path / "g.tilery")
    found = ty.compile(ty.Graph.load(tmp_path / "g.tilery"), target=target).run()
    assert_close(found["y"], np.sqrt(x).sum())
    assert_close(found["x.grad"], 0.5 / np.sqrt(x))


def test_a_loop_in_a_definition_is_still_checked_for_bounds():
    def sums(x, reach):
        k = te.reduce_axis((0, 5))
        term = lambda i: repeated(lambda v: v * v - 0.5, x(i, k + reach), 12)  # noqa: E731
        return te.compute(x.shape[:1], lambda i: te.sum(term(i), axis=k))

    x, node = X[0, 0], ty.tensor("x", (3, 5))
    assert_close(
        run(ty.compute(lambda x: sums(x, 0), node), x), repeated(lambda v: v * v - 0.5, x, 12).sum(1)
    )
    with pytest.raises(ty.ShapeError, match="out of bounds"):
        ty.compute(lambda x: sums(x, 1), node)


def test_a_chain_of_stencils(target):
    def blur(x):
        return te.compute(x.shape, lambda i: (x[te.max(i - 1, 0)] + x[te.min(i + 1, 15)]) * 0.5)

    x, at = X[0, :, 0, 0], np.arange(16)
    found = run(ty.compute(lambda x: repeated(blur, x), ty.tensor("x", (16,))), x, target)
    assert_close(found, repeated(lambda x: (x[np.maximum(at - 1, 0)] + x[np.minimum(at + 1, 15)]) / 2, x))
