"""`class_weights` and `ignore_index`, against PyTorch's `cross_entropy` in float64."""

import numpy as np
import pytest
import torch
from comparing import assert_close
from depth import thorough
from networks import leaf
from onnx_models import random
from torch.nn import functional as F

import tilery as ty

SHAPE = (3, 4, 2, 5)
SCORES = random(*SHAPE) * 2
SOFT = torch.tensor(random(*SHAPE, seed=1)).softmax(1).numpy()
CLASSES = SOFT.argmax(1)
IGNORED = random(*CLASSES.shape) > 0.5
CLASS_WEIGHTS = np.float32([0.5, 2, 0, 5])


def labelled(ignore_index):
    return CLASSES if ignore_index is None else np.where(IGNORED, ignore_index, CLASSES)


def cross_entropy(y, labels="t", **options):
    return ty.loss(y, "softmax_cross_entropy", labels=labels, **options)


def reference(y, labels, class_weights=None, ignore_index=None, **options):
    labels = torch.tensor(labels, dtype=torch.float64 if labels.dtype.kind == "f" else torch.int64)
    weight = None if class_weights is None else torch.tensor(class_weights).double()
    ignore_index = -100 if ignore_index is None else ignore_index
    return F.cross_entropy(y, labels, weight, ignore_index=ignore_index, **options)


def with_gradients(*losses):
    return ty.Graph(*(node for loss in losses for node in (loss, loss.gradient_image)))


def assert_loss(found, loss, function, scores=SCORES):
    expected = function(y := leaf(scores))
    expected.sum().backward()
    assert_close(found[loss.handle], expected.detach(), nans=True)
    assert_close(found[loss.gradient_image.handle], y.grad, 1e-4)


@pytest.mark.parametrize(
    ("form", "ignore_index"),
    [("handle", None), ("handle", -100), ("handle", 0), ("handle", 255), ("node", 255), ("array", 0)],
)
def test_classes(form, ignore_index, target):
    y, classes = ty.tensor("y", SHAPE), labelled(ignore_index)
    labels = {"handle": "t", "node": ty.tensor("t", classes.shape, "uint8"), "array": classes}[form]
    settings = [
        {"class_weights": CLASS_WEIGHTS},
        {"class_weights": CLASS_WEIGHTS, "label_smoothing": 0.2},
        {"class_weights": CLASS_WEIGHTS, "label_smoothing": 0.2, "reduction": "none"},
        {"reduction": "sum"},
        {"label_smoothing": 0.1},
    ]
    losses = [
        cross_entropy(y, labels, ignore_index=ignore_index, name=f"loss{n}", **o)
        for n, o in enumerate(settings)
    ]
    feeds = {"y": SCORES} if form == "array" else {"y": SCORES, "t": classes}
    found = ty.compile(with_gradients(*losses), target=target).run(feeds)
    for loss, options in zip(losses, settings, strict=True):
        assert_loss(found, loss, lambda y, o=options: reference(y, classes, ignore_index=ignore_index, **o))


def test_each_run_may_give_classes_or_probabilities(target):
    options = {"class_weights": CLASS_WEIGHTS, "ignore_index": -100, "label_smoothing": 0.1}
    loss = cross_entropy(ty.tensor("y", SHAPE), **options)
    session = ty.compile(with_gradients(loss), target=target)
    one_hot = np.moveaxis(np.eye(4, dtype=np.float32)[CLASSES], -1, 1)
    masked = SOFT * ~IGNORED[:, None]
    for labels in (SOFT, labelled(-100), one_hot, CLASSES, np.where(one_hot, 1, np.float32(-0.0)), masked):
        found = session.run({"y": SCORES, "t": labels})
        assert_loss(found, loss, lambda y, t=labels: reference(y, t, **options))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_probabilities_that_are_a_node_get_a_gradient_and_class_weights_do_not(reduction):
    y, t, w = ty.parameter("y", SCORES), ty.parameter("t", SOFT), ty.parameter("w", CLASS_WEIGHTS)
    loss = cross_entropy(y, t, class_weights=w, reduction=reduction, name="loss")
    found = ty.compile(ty.training_graph(loss)).run({})
    y, t = leaf(SCORES), leaf(SOFT)
    expected = F.cross_entropy(y, t, torch.tensor(CLASS_WEIGHTS).double(), reduction=reduction)
    expected.sum().backward()
    assert list(found) == ["loss", "y.grad", "t.grad"]
    for array, wanted in zip(found.values(), (expected.detach(), y.grad, t.grad), strict=True):
        assert_close(array, wanted, 1e-4)


def test_categorical_cross_entropy_is_nll_loss():
    odds = np.where(IGNORED[:, None], 0, SOFT)
    options = {"class_weights": CLASS_WEIGHTS.tolist(), "ignore_index": 255}
    loss = ty.loss(ty.tensor("y", SHAPE), "categorical_cross_entropy", labels="t", **options)
    found = ty.compile(with_gradients(loss)).run({"y": odds, "t": labelled(255)})
    arguments = torch.tensor(labelled(255)), torch.tensor(CLASS_WEIGHTS).double()
    assert_loss(found, loss, lambda y: F.nll_loss(y.log(), *arguments, ignore_index=255), SOFT)


@pytest.mark.parametrize("ignore_index", [-100, 1])
def test_what_an_ignored_pixel_holds_does_not_matter(ignore_index, target):
    loss = cross_entropy(ty.tensor("y", SHAPE), ignore_index=ignore_index, label_smoothing=0.1)
    session, classes = ty.compile(with_gradients(loss), target=target), labelled(ignore_index)
    for junk in (-np.inf, np.inf, np.nan):
        found = session.run({"y": np.where(IGNORED[:, None], junk, SCORES), "t": classes})
        assert_loss(found, loss, lambda y: reference(y, classes, None, ignore_index, label_smoothing=0.1))
    nothing = np.full_like(classes, ignore_index)
    found = session.run({"y": SCORES, "t": nothing})
    assert_loss(found, loss, lambda y: reference(y, nothing, None, ignore_index))


@pytest.mark.parametrize("reduction", ["mean", "sum_by_nonzero_weights"])
def test_with_weights_for_each_pixel(reduction):
    pixels, classes = np.maximum(random(3, 1, 2, 5), 0), labelled(255)
    options = {"class_weights": CLASS_WEIGHTS, "ignore_index": 255}
    y, w = ty.parameter("y", SCORES), ty.parameter("w", pixels)
    loss = cross_entropy(y, weights=w, weight=0.7, reduction=reduction, name="loss", **options)
    found = ty.compile(ty.training_graph(loss)).run({"t": classes})
    y, w, shares = leaf(SCORES), leaf(pixels), CLASS_WEIGHTS[CLASSES] * ~IGNORED
    divisor = shares.sum() if reduction == "mean" else np.count_nonzero(shares * pixels[:, 0])
    expected = 0.7 * (reference(y, classes, reduction="none", **options) * w[:, 0]).sum() / divisor
    expected.backward()
    for name, wanted in {"loss": expected.detach(), "y.grad": y.grad, "w.grad": w.grad}.items():
        assert_close(found[name], wanted, 1e-4)


def test_losses_that_share_a_handle_each_ignore_their_own_class():
    y, settings = ty.tensor("y", SHAPE), [{"ignore_index": 0}, {}, {"ignore_index": 255}]
    losses = [cross_entropy(y, name=f"loss{n}", **o) for n, o in enumerate(settings)]
    session = ty.compile(with_gradients(*losses))
    found = session.run({"y": SCORES, "t": CLASSES})
    for loss, options in zip(losses, settings, strict=True):
        assert_loss(found, loss, lambda y, o=options: reference(y, CLASSES, **o))
    with pytest.raises(ty.ArgumentError, match=r"hold class 255.*ignore_index of every loss"):
        session.run({"y": SCORES, "t": labelled(255)})


def test_bad_labels_are_refused_by_a_run():
    session = ty.compile(ty.Graph(cross_entropy(ty.tensor("y", SHAPE), ignore_index=255)))
    with pytest.raises(ty.ArgumentError, match="hold class 4, and the classes are 0 to 3"):
        session.run({"y": SCORES, "t": np.where(IGNORED, 255, CLASSES + 1)})
    with pytest.raises(ty.ArgumentError, match=r"are probabilities.*needs integer classes"):
        session.run({"y": SCORES, "t": SOFT})


@pytest.mark.parametrize("ignore_index", [None, 255])
def test_a_computed_class_out_of_range_gives_nan(ignore_index):
    classes = ty.cast(ty.tensor("t", CLASSES.shape), "int64")
    loss = cross_entropy(
        ty.tensor("y", SHAPE), classes, class_weights=CLASS_WEIGHTS, ignore_index=ignore_index
    )
    session = ty.compile(ty.Graph(loss))
    for wrong in (4, -1):
        assert np.isnan(session.run({"y": SCORES, "t": labelled(wrong)})[loss.handle])


@pytest.mark.parametrize("how", ["INPUT_USER", "CODEGEN_DISABLE", "RESIZE_FIX", "saved", "exported"])
@thorough
def test_modes_files_and_open_sizes(how, tmp_path):
    options = {"class_weights": CLASS_WEIGHTS, "ignore_index": -100}
    loss = cross_entropy(ty.image("y", 4), name="loss", **options)
    graph, feeds = with_gradients(loss), {"y": SCORES, "t": labelled(-100)}
    if how == "saved":
        graph.save(tmp_path / "loss.tilery")
        graph = ty.Graph.load(tmp_path / "loss.tilery")
    first = (2, 4, 3, 7) if how == "RESIZE_FIX" else SHAPE
    session = ty.compile(graph, {"y": first}, modes=[how] if how in ("INPUT_USER", "CODEGEN_DISABLE") else [])
    if how == "RESIZE_FIX":
        session.set_mode("RESIZE_CHECK"), session.resize({"y": (1, 4, 6, 6)}), session.set_mode(how)
    if how == "exported":
        session.export(tmp_path / "loss.so")
        session = ty.load(tmp_path / "loss.so")
    assert_loss(session.run(feeds), loss, lambda y: reference(y, feeds["t"], **options))


@thorough
def test_fit_follows_pytorch():
    options = {"class_weights": CLASS_WEIGHTS, "ignore_index": 255}
    y = ty.dense(ty.tensor("x", (None, 6)), weight=random(4, 6), bias=False)
    batches = [(random(count, 6), labelled(255).ravel()[:count]) for count in (30, 11, 30)]
    trainer = ty.compile(ty.training_graph(cross_entropy(y, **options), ty.SGD(0.5)))
    optimizer = torch.optim.SGD([weight := leaf(random(4, 6))], 0.5)
    for found, (x, classes) in zip(ty.fit(trainer, batches), batches, strict=True):
        optimizer.zero_grad()
        (expected := reference(leaf(x) @ weight.T, classes, **options)).backward()
        optimizer.step()
        assert_close(found, expected.detach())


@pytest.mark.parametrize(
    ("kind", "keywords", "message"),
    [
        ("mse", {"class_weights": CLASS_WEIGHTS}, "class_weights applies to .* not to 'mse'"),
        ("sigmoid_cross_entropy", {"ignore_index": 0}, "ignore_index applies to"),
        (None, {"class_weights": [1, 2]}, r"class_weights must have shape \(4\)"),
        (None, {"class_weights": 2.0}, r"class_weights must have shape \(4\)"),
        (None, {"class_weights": "w"}, "must be an array or a node"),
        (None, {"weight": CLASS_WEIGHTS}, "PyTorch's `weight` is class_weights"),
        (None, {"ignore_index": 1.5}, "ignore_index must be an integer"),
        (None, {"ignore_index": 2**63}, "must fit in 64 bits"),
        (None, {"ignore_index": 0, "labels": SOFT}, "needs integer classes"),
        (None, {"ignore_index": 255, "labels": labelled(-100)}, "run from -100 to 3"),
        (None, {"labels": CLASSES[:, None]}, "integer classes have no channel axis"),
    ],
)
def test_errors(kind, keywords, message):
    with pytest.raises(ty.TileryError, match=f"loss 'bad': .*{message}"):
        ty.loss(
            ty.tensor("y", SHAPE), kind or "softmax_cross_entropy", name="bad", **{"labels": "t", **keywords}
        )
