"""Winograd's noise never reaches what would magnify it, and `precision="strict"` has none."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from tvm import te

import tilery as ty
from tilery import zoo
from tilery.dsl.snapshot import take_snapshot
from tilery.schedules.precision import with_precision

SHAPE = (1, 32, 32, 32)
RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((32, 32, 3, 3)).astype(np.float32) / 17
HOLED = RANDOM.standard_normal(SHAPE).astype(np.float32)
HOLED[:, :, 8:22, 9:23] = 0
HOLE = np.s_[:, :, 9:21, 10:22]


def conv(x=None, weight=WEIGHT, name="c"):
    return ty.conv(x or ty.image("x", 32), weight=weight, bias=False, padding=1, name=name)


def plain(graph):
    graph = graph if isinstance(graph, ty.Graph) else ty.Graph(graph)
    snapshot = with_precision(*take_snapshot(graph)[:2], "float32")
    return {handle for handle, record in snapshot.records.items() if record.plain_sums}


def uses_winograd(session):
    return any("Winograd" in step.schedule for step in session.kernels)


def divide_by(x):
    return te.compute(x.shape, lambda *i: 1 / x[i])


MAGNIFIERS = [
    *(ty.floor, ty.ceil, ty.rint, ty.sign, ty.sqrt, ty.log, ty.reciprocal, ty.argmax, ty.acos, ty.layer_norm),
    *(lambda h: h == 0, lambda h: h > 0, lambda h: 1 / h, lambda h: h**-2, lambda h: h**1.5, lambda h: h % 2),
    lambda h: ty.cast(h, "int32"),
    lambda h: ty.cast(h, "bool"),
    lambda h: ty.loss(h, "log", labels=1.0),
    lambda h: ty.elementwise(lambda v: ty.where(v > 0, 1.0, 0.0), h),
    lambda h: ty.compute(divide_by, h),
]
HARMLESS = [
    *(ty.relu, ty.gelu, ty.softmax, ty.instance_norm, ty.batch_norm, ty.exp),
    *(lambda h: h / 3, lambda h: h**2, lambda h: ty.elementwise(lambda v: v * ty.sigmoid(v) / 2, h)),
    lambda h: ty.where(ty.image("m", 32) > 0, h, 0),
    lambda h: ty.elementwise(lambda v: ty.relu(v) + ty.hard_swish(v), h),
    lambda h: ty.argmax(ty.global_avg_pool(h)),
    lambda h: ty.sqrt(ty.loss(h, "mse", labels=1.0)),
]


def test_what_magnifies_noise_is_found_through_any_layers():
    for number, magnify in enumerate(MAGNIFIERS):
        x = ty.image("x", 32, 8, 8, batch=1)
        h = ty.max_pool(ty.concat([conv(ty.relu(conv(x, name="a")), name="b"), x]), 2) * 2
        assert plain(ty.Graph(magnify(ty.transpose(h)), conv(x, name="aside"))) == {"a", "b"}, number
    assert [plain(follow(conv())) for follow in HARMLESS] == [set()] * len(HARMLESS)


def test_masks_are_found_however_they_are_made():
    causal, learned = np.tril(np.ones((3, 3))), lambda: ty.parameter("w", WEIGHT)
    masks = [
        *(np.ones_like(WEIGHT), np.abs(WEIGHT), WEIGHT * causal, np.rint(WEIGHT * 170), np.sign(WEIGHT) / 9),
        *(
            learned() * causal,
            abs(learned()),
            ty.softmax(learned()),
            ty.expand(ty.constant(1.0), WEIGHT.shape),
        ),
    ]
    assert [plain(conv(weight=mask)) for mask in masks] == [{"c"}] * len(masks)
    gain = ty.parameter("g", np.ones((32, 1, 1, 1)))
    others = [WEIGHT, np.zeros_like(WEIGHT), learned() * gain / ty.sqrt(ty.reduce_sum(gain)), learned() * 2]
    assert [plain(conv(weight=weight)) for weight in others] == [set()] * len(others)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenet_v2", "style", "unet"])
def test_the_zoo_keeps_winograd_in_inference_and_training(name):
    graph = getattr(zoo, name)()
    loss = ty.loss(graph.results[0], "mse", labels="target")
    assert plain(graph) == plain(ty.training_graph(loss, ty.Adam())) == set()


@pytest.mark.parametrize("modes", [[], ["CODEGEN_DISABLE"]])
def test_a_window_of_zeros_compares_equal_to_zero(modes):
    session = ty.compile(ty.Graph(ty.equal(conv(), 0, name="y")), modes=modes)
    assert session.run(HOLED)["y"].sum() == 32 * 12 * 12
    assert not session.peek("c", HOLED)[HOLE].any()
    assert any("plain sums, since it reaches equal" in step.schedule for step in session.kernels)
    assert uses_winograd(ty.compile(ty.Graph(conv()), SHAPE, modes=modes))


def test_a_reload_that_makes_a_mask_is_exact_too():
    session = ty.compile(ty.Graph(conv()), SHAPE)
    clone, mask = session.clone(), (HOLED != 0).astype(np.float32)
    session.reload({"c.weight": np.ones_like(WEIGHT)})
    counts = F.conv2d(torch.tensor(mask), torch.ones(WEIGHT.shape), padding=1).numpy()
    np.testing.assert_array_equal(session.run(mask)["c"], counts)
    assert uses_winograd(clone) and not uses_winograd(session)


def test_the_gradient_of_relu_is_zero_over_a_window_of_zeros():
    bias = torch.zeros(32, requires_grad=True)
    F.conv2d(torch.tensor(HOLED), torch.tensor(WEIGHT), bias, padding=1).relu().sum().backward()
    y = ty.relu(ty.conv(ty.image("x", 32), weight=WEIGHT, bias=np.zeros(32), padding=1, name="c"))
    assert_close(ty.compile(ty.training_graph(ty.reduce_sum(y))).run(HOLED)["c.bias.grad"], bias.grad.numpy())


@pytest.mark.parametrize(
    "layer", [conv, lambda: ty.conv_transpose(ty.image("x", 32), 32, 3, padding=1, bias=False, name="c")]
)
def test_strict_keeps_a_bright_pixel_from_its_neighbours(layer, tmp_path):
    session = ty.compile(ty.Graph(layer()), (1, 32, 40, 40), precision="strict", modes=["RESIZE_CHECK"])
    session.resize(SHAPE)
    session.set_mode("RESIZE_FIX")
    session.export(tmp_path / "m.so")
    bright = HOLED.copy()
    bright[..., 4, 4] = np.inf
    for runner in (session, session.clone(), ty.load(tmp_path / "m.so")):
        before, after = (runner.run(x)["c"] for x in (HOLED, bright))
        after[..., 3:6, 3:6] = before[..., 3:6, 3:6]
        assert np.array_equal(before, after) and not before[HOLE].any()


def test_strict_holds_for_gradients():
    graph = ty.training_graph(ty.reduce_sum(conv(conv(name="first")) ** 2))
    assert uses_winograd(ty.compile(graph, SHAPE))
    assert not uses_winograd(ty.compile(graph, SHAPE, ty.SessionConfig(precision="strict")))


def test_a_record_for_winograd_does_not_override_plain_sums(tmp_path):
    from tilery.schedules.tuning import records

    planned = ty.compile(ty.Graph(conv()), SHAPE)._engine.execution.planned
    (step,) = (step for step in planned.program.steps if "c" in step.nodes)
    record = records.Record.of(step.definition, planned.program.machine, step.code.schedule.choice, 0.5, True)
    records.append(tmp_path / "r.jsonl", [record])
    assert not uses_winograd(
        ty.compile(ty.Graph(conv()), SHAPE, precision="strict", records=tmp_path / "r.jsonl")
    )


def test_an_unknown_precision_is_refused():
    with pytest.raises(
        ty.ArgumentError, match="precision must be one of 'float32', 'strict', '16bit', and got 'high'"
    ):
        ty.compile(ty.Graph(conv()), precision="high")
