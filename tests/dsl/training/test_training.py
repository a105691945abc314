"""Whole training steps against PyTorch in float64: networks, modes, batch norm, dropout and imports."""

import numpy as np
import pytest
import torch
from comparing import assert_close
from depth import thorough
from onnx_models import model, random
from torch.nn import functional as F

import tilery as ty

Mode = ty.SessionMode
SHAPE = (4, 3, 8, 8)


def classifier():
    x = ty.image("x", 3)
    h = ty.relu(ty.batch_norm(ty.conv(x, 8, 3, padding=1, bias=False, name="c1"), name="bn"), name="act")
    h = ty.max_pool(h + ty.conv(h, 8, 1, name="c2"), 2)
    y = ty.dense(ty.flatten(ty.global_avg_pool(h)), 5, name="y")
    return ty.loss(y, "softmax_cross_entropy", labels="t", name="loss")


def torch_classifier(p, x, t, training=True):
    h = F.conv2d(x, p["c1.weight"], padding=1)
    h = F.batch_norm(h, p["bn.mean"], p["bn.variance"], p["bn.gamma"], p["bn.beta"], training).relu()
    h = F.max_pool2d(h + F.conv2d(h, p["c2.weight"], p["c2.bias"]), 2)
    return F.cross_entropy(F.linear(h.mean((2, 3)), p["y.weight"], p["y.bias"]), t)


def batch(step, shape=SHAPE):
    return {"x": random(*shape, seed=step), "t": (np.arange(shape[0]) + step) % 5}


class Twin:
    """The same training in PyTorch, by SGD with momentum."""

    def __init__(self, function, parameters, frozen=("mean", "variance")):
        self.function = function
        self.leaves = {
            name: torch.tensor(array, dtype=torch.float64, requires_grad=not name.endswith(frozen))
            for name, array in parameters.items()
        }
        self.optimizer = torch.optim.SGD([v for v in self.leaves.values() if v.requires_grad], 0.05, 0.9)

    def step(self, feeds):
        self.optimizer.zero_grad()
        tensors = [torch.tensor(a.astype(np.float64) if a.dtype.kind == "f" else a) for a in feeds.values()]
        loss = self.function(self.leaves, *tensors)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def follow(self, session, batches, tolerance=1e-4):
        for feeds in batches:
            assert_close(session.run(feeds)["loss"].astype(np.float32), self.step(feeds), tolerance)
        for name, array in session.parameters.items():
            assert_close(array, self.leaves[name].detach(), tolerance)


def sgd(loss, **options):
    return ty.training_graph(loss, ty.SGD(0.05, momentum=0.9), **options)


def trainer(**options):
    session = ty.compile(sgd(classifier()), {"x": SHAPE}, **options)
    return session, Twin(torch_classifier, session.parameters)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modes": [Mode.CODEGEN_DISABLE]},
        {"modes": [Mode.RELEASE, Mode.INPUT_USER, Mode.OUTPUT_INSIDE, Mode.MEMORY_CACHE]},
        {"workspaces": ty.WorkspaceManager.no_workspaces()},
        {"target": "metal-emulated"},
    ],
)
def test_ten_steps_of_a_classifier(options):
    session, twin = trainer(**options)
    twin.follow(session, map(batch, range(10)))


@thorough
def test_ten_steps_of_an_image_to_image_network():
    """Wide enough for Winograd, with the paths that the style network and the U-Net take."""
    h = ty.conv(ty.pad(ty.image("x", 3), 2, "reflect"), 16, 5, bias=False, name="c1")
    skip = ty.relu(ty.instance_norm(h, name="n1"))
    h = ty.tanh(ty.conv(skip, 32, 3, 2, 1, name="c2"))
    h = h + ty.conv(ty.pad(h, 1, "reflect"), 32, 3, name="c3")
    grown = ty.conv_transpose(h, 16, 2, 2, name="c4")
    h = ty.concat([skip, grown, ty.conv(ty.upsample(h, 2), 16, 3, padding=1, name="c5")])
    loss = ty.loss(ty.conv(h, 3, 3, padding=1, name="c6"), "mse", labels="t", name="loss")

    def function(p, x, t):
        def of(name):
            return p[f"{name}.weight"], p.get(f"{name}.bias")

        h = F.conv2d(F.pad(x, [2] * 4, "reflect"), *of("c1"))
        skip = F.instance_norm(h, weight=p["n1.gamma"], bias=p["n1.beta"]).relu()
        h = F.conv2d(skip, *of("c2"), 2, 1).tanh()
        h = h + F.conv2d(F.pad(h, [1] * 4, "reflect"), *of("c3"))
        doubled = F.conv2d(F.interpolate(h, scale_factor=2), *of("c5"), 1, 1)
        h = torch.cat([skip, F.conv_transpose2d(h, *of("c4"), 2), doubled], 1)
        return F.mse_loss(F.conv2d(h, *of("c6"), 1, 1), t)

    shape = (2, 3, 20, 28)
    session = ty.compile(sgd(loss), {"x": shape})
    batches = ({"x": random(*shape, seed=n), "t": random(*shape, seed=n + 10)} for n in range(10))
    Twin(function, session.parameters).follow(session, batches, 1e-3)


@thorough
def test_training_goes_on_across_resizes(target):
    session, twin = trainer(target=target, modes=[Mode.RESIZE_CHECK])
    twin.follow(session, [batch(0), batch(1, (3, 3, 6, 10))])
    session.set_mode(Mode.RESIZE_FIX)
    compiled = session.kernels_compiled
    shapes = [(2, 3, 9, 7), (1, 3, 2, 3), (5, 3, 17, 20), SHAPE]
    twin.follow(session, [batch(step, shape) for step, shape in enumerate(shapes)])
    assert session.kernels_compiled == compiled


def test_a_clone_trains_on_its_own(target):
    session, twin = trainer(target=target)
    twin.follow(session, [batch(0)])
    clone, before = session.clone(), session.variables
    losses = [clone.run(batch(step))["loss"] for step in (1, 2)]
    np.testing.assert_equal(session.variables, before)
    assert [session.run(batch(step))["loss"] for step in (1, 2)] == losses
    np.testing.assert_equal(session.variables, clone.variables)


def test_training_changes_neither_the_graph_nor_another_session():
    graph = sgd(classifier())
    start = {name: node.value.copy() for name, node in graph.parameters.items()}
    first, second = (ty.compile(graph, {"x": SHAPE}) for _ in range(2))
    held = first.parameters
    first.run(batch(0))
    for kept in (held, second.parameters, {name: node.value for name, node in graph.parameters.items()}):
        np.testing.assert_equal(kept, start)


def test_looking_does_not_train():
    session, twin = trainer()
    session.peek("c1.weight.grad", batch(3))
    session.profile(batch(4), runs=1)
    twin.follow(session, map(batch, range(2)))


def test_reloading_a_trainer(target):
    session, _ = trainer(target=target)
    session.reload({"c1.weight": (weight := random(8, 3, 3, 3))})
    Twin(torch_classifier, session.parameters).follow(session, map(batch, range(2)))
    np.testing.assert_array_equal(weight, random(8, 3, 3, 3))


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        (np.int64([0, 1, 5, 2]), ty.ArgumentError, "'t' hold class 5, and the classes are 0 to 4"),
        (np.int64([0, -1, 1, 2]), ty.ArgumentError, "'t' hold class -1"),
        (np.int64([0, 1, 2]), ty.ShapeError, r"'t' must have the shape of 'y', \(4, 5\)"),
        (np.float32([0, 1, 2, 3]), ty.ShapeError, "integer classes of shape"),
        (np.zeros((4, 1), np.int64), ty.ShapeError, r"got int64 of shape \(4, 1\)"),
        (None, ty.ArgumentError, "no value for input 't'"),
    ],
)
def test_bad_labels_raise_before_anything_changes(labels, error, message):
    session = ty.compile(sgd(classifier()), {"x": SHAPE})
    session.run(batch(0))
    before = session.variables
    with pytest.raises(error, match=message):
        session.run({"x": random(*SHAPE)} | ({} if labels is None else {"t": labels}))
    np.testing.assert_equal(session.variables, before)


def test_a_computed_class_out_of_range_gives_nan_and_changes_nothing():
    scores = ty.parameter("p", random(2, 3))
    loss = ty.loss(scores, "softmax_cross_entropy", labels=ty.tensor("t", (2,), "int64") + 1, name="loss")
    session = ty.compile(sgd(loss))
    assert np.isnan(session.run({"t": np.int64([0, 2])})["loss"])
    np.testing.assert_array_equal(session.parameters["p"], random(2, 3))


def test_the_plan_has_the_training_array_types():
    kinds = {buffer.array_type for buffer in trainer()[0].plan.buffers}
    assert {ty.ArrayType.ACTIVATIONS, ty.ArrayType.ACTIVATION_GRAD, ty.ArrayType.FF_CACHE} <= kinds


def test_float16_images_train_with_float32_gradients_and_weights():
    graph = sgd(classifier())
    graph.format = "float16"
    session = ty.compile(graph, {"x": SHAPE})
    Twin(torch_classifier, session.parameters).follow(session, map(batch, range(5)), 2e-2)
    assert session.peek("act", batch(0)).dtype == np.float16
    assert session.peek("act.grad", batch(0)).dtype == np.float32


@pytest.mark.parametrize("name", ["float16", "unorm8"])
def test_a_gradient_passes_through_rounding_and_stops_where_a_format_clamps(name):
    h = ty.parameter("p", values := np.float32([-0.5, 0.2501, 0.7, 1.5])) * 1
    h.format = name
    found = ty.compile(ty.training_graph(ty.reduce_sum(h * h))).run({})["p.grad"]
    stored = values.astype(np.float16) if name == "float16" else np.float32([0, 64, 178, 0]) / 255
    assert_close(found, 2 * stored.astype(np.float32))


def test_a_training_graph_refuses_to_default_to_a_format_that_clamps():
    with pytest.raises(ty.UnsupportedError, match="cannot default to unorm8"):
        sgd(classifier()).format = "unorm8"


@pytest.mark.parametrize("how", ["option", "frozen", "untrainable"])
def test_frozen_batch_norm_keeps_to_its_stored_statistics(how):
    graph = ty.Graph(classifier())
    graph["bn"].filter.frozen, graph["bn"].filter.trainable = how == "frozen", how != "untrainable"
    graph.parameters["bn.mean"].value = random(8)
    session = ty.compile(sgd(graph["loss"], freeze_batch_norm=how == "option"), {"x": SHAPE})
    frozen = ("mean", "variance", *(("gamma", "beta") if how == "untrainable" else ()))
    twin = Twin(lambda *arguments: torch_classifier(*arguments, training=False), session.parameters, frozen)
    twin.follow(session, map(batch, range(3)))


def test_batch_norm_needs_two_values_in_a_channel():
    loss = ty.reduce_sum(ty.batch_norm(ty.tensor("x", (None, 3)), name="bn"))
    with pytest.raises(ty.ShapeError, match=r"'bn'.*use a larger batch, or freeze it"):
        ty.compile(sgd(loss), {"x": (1, 3)})


def test_a_graph_of_some_gradients_still_runs_as_in_training(tmp_path):
    h = ty.dropout(ty.batch_norm(ty.tensor("x", (16, 3))))
    graph = ty.training_graph(ty.reduce_sum(ty.dense(h, 2, name="y")))
    graph.save(tmp_path / "whole")
    ty.Graph(graph["y.weight.grad"]).save(tmp_path / "part")
    feeds = {"x": random(16, 3) * 3 + 2}
    expected = ty.compile(graph).run(feeds)["y.weight.grad"]
    parts = [ty.Graph(whole["y.weight.grad"]) for whole in (graph, ty.Graph.load(tmp_path / "whole"))]
    for part in (*parts, ty.Graph.load(tmp_path / "part")):
        assert_close(ty.compile(part).run(feeds)["y.weight.grad"], expected)


def masks(steps=2, own_seed=None, **options):
    """Two dropouts of ones for each step, and the gradient of their sum."""
    p = ty.parameter("p", np.ones((4, 8, 32, 32)))
    a, b = (ty.dropout(p, 0.25, seed=own_seed, name=name) for name in "ab")
    a.export = b.export = True
    session = ty.compile(ty.training_graph(ty.reduce_sum(a + b), **options))
    return [session.run({}) for _ in range(steps)]


def test_dropout_draws_independent_masks_and_its_gradient_uses_them():
    first, second = masks()
    assert set(np.unique(first["a"])) == {0, np.float32(4 / 3)}
    np.testing.assert_array_equal(first["p.grad"], first["a"] + first["b"])
    dropped = first["a"] == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.01)
    others = [
        first["b"],
        second["a"],
        masks(1, seed=1)[0]["a"],
        *(np.roll(first["a"], 1, n) for n in range(4)),
    ]
    for other in others:
        assert (dropped & (other == 0)).mean() == pytest.approx(0.25**2, abs=0.006)


def test_dropout_is_seeded():
    np.testing.assert_equal(masks(), masks())
    (step,) = masks(1, own_seed=7)
    np.testing.assert_array_equal(step["a"], step["b"])


MODEL = """(float[N,3,4,4] x) => (float[N,2] y) {{
    gain = Constant<value = float[1] {{1.5}}>()
    c = Conv(x, w)
    n = BatchNormalization<momentum = 0.75{mode}>(c, gamma, beta, mean, variance)
    r = Resize(n, , scales)
    k = Clip(r, low)
    g = Mul(k, gain)
    p = GlobalAveragePool(g)
    f = Flatten(p)
    y = MatMul(f, head)
}}"""


def imported(training_mode=False):
    text = MODEL.format(mode=", training_mode = 1" * training_mode)
    text = text.replace("n = Batch", "n, m, v = Batch") if training_mode else text
    norm = {
        name: abs(random(5, seed=n)) + 0.5 for n, name in enumerate(("gamma", "beta", "mean", "variance"))
    }
    settings = {"scales": np.float32([1, 1, 2, 2]), "low": np.float32(0.2)}
    return ty.from_onnx(model(text, w=random(5, 3, 1, 1), head=random(5, 2), **norm, **settings))


def torch_imported(p, x, t, unbiased=True):
    c = F.conv2d(x, p["w"])
    with torch.no_grad():
        p["mean"].lerp_(c.mean((0, 2, 3)), 0.25)
        p["variance"].lerp_(c.var((0, 2, 3), correction=int(unbiased)), 0.25)
    n = F.batch_norm(c, None, None, p["gamma"], p["beta"], True)
    return F.mse_loss((n.clamp(min=0.2) * p.get("gain", 1.5)).mean((2, 3)) @ p["head"], t)


def follow_import(graph, frozen=(), **options):
    session = ty.compile(sgd(ty.loss(graph["y"], "mse", labels="t", name="loss")))
    start = session.parameters
    twin = Twin(lambda *a: torch_imported(*a, **options), start, ("mean", "variance", *frozen))
    twin.follow(session, ({"x": random(3, 3, 4, 4, seed=n), "t": random(3, 2)} for n in range(3)))
    return {name for name, array in session.parameters.items() if not np.array_equal(array, start[name])}


def test_an_imported_models_initializers_train_and_its_constants_do_not():
    assert follow_import(imported()) == {"w", "gamma", "beta", "mean", "variance", "head"}


def test_the_user_changes_what_trains_in_an_imported_model():
    graph = imported()
    graph["gain"].trainable, graph["w"].trainable, graph["y"].filter.trainable = True, False, False
    assert follow_import(graph, ("w", "head")) == {"gain", "gamma", "beta", "mean", "variance"}


def test_onnx_training_mode_keeps_a_biased_running_variance():
    assert {"mean", "variance"} < follow_import(imported(training_mode=True), unbiased=False)
