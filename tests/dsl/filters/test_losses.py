"""The ten losses and their gradients against PyTorch in float64, and what they take as labels."""

import numpy as np
import pytest
import torch
from comparing import assert_close
from networks import leaf
from onnx_models import random
from torch.nn import functional as F

import tilery as ty
from tilery.dsl.filters.losses import KINDS

SHAPE = (3, 4, 2, 5)
SCORES = random(*SHAPE) * 2
ODDS = torch.tensor(SCORES).softmax(1).numpy()
SOFT = torch.tensor(random(*SHAPE, seed=1)).softmax(1).numpy()
BINARY = (SOFT > 0.25).astype(np.float32)
CLASSES = SOFT.argmax(1)
# Whole pixels have no weight, and so have single elements.
WEIGHTS = np.maximum(random(*SHAPE, seed=2) + 0.5, 0) * (random(3, 1, 2, 5) > -0.5)

OVER_CHANNELS = ("softmax_cross_entropy", "categorical_cross_entropy", "cosine_distance")
TERMS = {
    "mae": (SCORES, SOFT, lambda y, t: F.l1_loss(y, t, reduction="none")),
    "mse": (SCORES, SOFT, lambda y, t: F.mse_loss(y, t, reduction="none")),
    "softmax_cross_entropy": (SCORES * 20, SOFT, lambda y, t: -t * y.log_softmax(1)),
    "sigmoid_cross_entropy": (
        np.rint(SCORES) * 20,
        SOFT,
        lambda y, t: F.binary_cross_entropy_with_logits(y, t, reduction="none"),
    ),
    "categorical_cross_entropy": (ODDS, BINARY, lambda y, t: -t * y.log()),
    "hinge": (SCORES, BINARY, lambda y, t: (1 - (2 * t - 1) * y).relu()),
    "huber": (SCORES, SOFT, lambda y, t: F.huber_loss(y, t, reduction="none", delta=1.5)),
    "cosine_distance": (SCORES, SOFT, lambda y, t: 1 / 4 - y * t),
    "log": (ODDS, SOFT, lambda y, t: -t * (y + 1e-3).log() - (1 - t) * (1 - y + 1e-3).log()),
    "kl_divergence": (np.log(ODDS), SOFT * BINARY, lambda y, t: F.kl_div(y, t, reduction="none")),
}


def reduced(kind, terms, weights, reduction):
    used = torch.ones_like(terms, dtype=bool) if weights is None else torch.tensor(weights != 0)
    terms = terms if weights is None else terms * torch.tensor(weights)
    if kind in OVER_CHANNELS:
        terms, used = terms.sum(1), used.any(1)
    totals = {"none": terms, "sum": terms.sum(), "mean": terms.mean()}
    return totals.get(reduction, terms.sum() / used.sum())


def check(losses, feeds, target):
    """Each pair is a loss of the input "y", and PyTorch's as a function of that."""
    graph = ty.Graph(*(node for loss, _ in losses for node in (loss, loss.gradient_image)))
    found = ty.compile(graph, target=target).run(feeds)
    for loss, function in losses:
        expected = function(y := leaf(feeds["y"]))
        expected.sum().backward()
        assert_close(found[loss.handle], expected.detach())
        assert_close(found[loss.gradient_image.handle], y.grad, 1e-4)


def test_the_table_has_every_kind():
    assert tuple(TERMS) == KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients(kind, target):
    predictions, labels, term = TERMS[kind]
    settings = [("mean", None), ("sum_by_nonzero_weights", WEIGHTS)]
    if kind in ("mse", "softmax_cross_entropy"):  # reductions know only whether a kind sums channels
        settings += [("none", WEIGHTS), ("sum", None), ("mean", WEIGHTS), ("sum_by_nonzero_weights", None)]
    y, losses = ty.tensor("y", SHAPE), []
    for number, (reduction, weights) in enumerate(settings):
        options = {"weights": None if weights is None else "w", "reduction": reduction, "weight": 0.7}
        loss = ty.loss(y, kind, labels="t", epsilon=1e-3, delta=1.5, name=f"loss{number}", **options)
        wanted = torch.tensor(labels).double()
        losses.append(
            (loss, lambda y, w=weights, r=reduction, t=wanted: 0.7 * reduced(kind, term(y, t), w, r))
        )
    check(losses, {"y": predictions, "t": labels, "w": WEIGHTS}, target)


def test_classes_and_smoothing(target):
    y, classes, binary = ty.tensor("y", SHAPE), torch.tensor(CLASSES), torch.tensor(BINARY).double()
    computed = ty.tensor("node", CLASSES.shape, "int64")
    losses = [
        (
            ty.loss(y, "softmax_cross_entropy", labels=labels, label_smoothing=0.2, name=f"soft{number}"),
            lambda y: F.cross_entropy(y, classes, label_smoothing=0.2),
        )
        for number, labels in enumerate(("classes", computed, CLASSES))
    ]
    losses.append(
        (
            ty.loss(y, "sigmoid_cross_entropy", labels="binary", label_smoothing=0.2, name="sigmoid"),
            lambda y: F.binary_cross_entropy_with_logits(y, binary * 0.8 + 0.1),
        )
    )
    check(
        losses,
        {"y": SCORES, "classes": CLASSES.astype(np.uint8), "node": CLASSES, "binary": BINARY > 0},
        target,
    )


def test_labels_and_weights_that_are_nodes_get_gradients():
    arrays = {"y": SCORES, "t": SOFT, "w": WEIGHTS[:1, :, :1]}
    y, t, w = (ty.parameter(name, array) for name, array in arrays.items())
    loss = ty.loss(y, "softmax_cross_entropy", labels=t, weights=w) + 3 * ty.loss(y, "mse", labels=t)
    found = ty.compile(ty.training_graph(loss)).run({})
    y, t, w = leaves = [*map(leaf, arrays.values())]
    ((-t * w * y.log_softmax(1)).sum(1).mean() + 3 * F.mse_loss(y, t)).backward()
    for name, tensor in zip(arrays, leaves, strict=True):
        assert_close(found[f"{name}.grad"], tensor.grad, 1e-4)


def test_a_loss_is_its_own_gradient_filter():
    loss = ty.loss(ty.tensor("y", SHAPE), "mse", labels="t", name="loss")
    assert isinstance(loss.filter.input_labels, ty.LabelsNode)
    assert loss.filter.input_labels.handle == "t"
    with pytest.raises(ty.GraphError, match="'loss' is its own gradient filter"):
        loss.filter.gradient(loss)


@pytest.mark.parametrize(
    ("kind", "keywords", "error", "message"),
    [
        ("l2", {}, ty.ArgumentError, "kind must be one of 'mae'"),
        ("mse", {"reduction": "max"}, ty.ArgumentError, "reduction must be one of"),
        ("mse", {"label_smoothing": 0.1}, ty.ArgumentError, "applies to the cross entropies"),
        ("softmax_cross_entropy", {"label_smoothing": 2}, ty.ArgumentError, "from 0 to 1"),
        ("huber", {"delta": 0}, ty.ArgumentError, "delta must be positive"),
        ("mse", {"labels": np.zeros(5)}, ty.ShapeError, r"labels of shape \(5\) do not match"),
        ("mse", {"weights": np.ones(3)}, ty.ShapeError, "cannot broadcast"),
        (
            "softmax_cross_entropy",
            {"labels": CLASSES + 1},
            ty.ArgumentError,
            "from 0 to 3, and run from 1 to 4",
        ),
    ],
)
def test_errors_name_the_loss(kind, keywords, error, message):
    with pytest.raises(error, match=f"loss 'bad': .*{message}"):
        ty.loss(ty.tensor("y", SHAPE), kind, name="bad", **{"labels": "t", **keywords})
