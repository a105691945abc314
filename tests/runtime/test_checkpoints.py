"""Checkpoints, and getting trained parameters into an inference session."""

import numpy as np
import pytest
from comparing import assert_close
from onnx_models import random
from paths import DATA

import tilery as ty

VERSION_1 = DATA / "checkpoint_v1.tilery"
"""`trained(3)`, saved by the first release. It is never written again."""


def network():
    h = ty.relu(ty.batch_norm(ty.conv(ty.image("x", 2), 3, 3, bias=False, name="c"), name="bn"))
    return ty.dense(ty.dropout(ty.flatten(ty.global_avg_pool(h)), 0.25, name="drop"), 4, name="y")


def batch(step):
    return {"x": random(6, 2, 5, 5, seed=step), "t": (np.arange(6) + step) % 4}


def losses(session, steps):
    return [session.run(batch(step))["loss"] for step in steps]


def trained(steps, optimizer=None):
    loss = ty.loss(network(), "softmax_cross_entropy", labels="t", name="loss")
    session = ty.compile(ty.training_graph(loss, optimizer or ty.Adam(0.05)))
    losses(session, range(steps))
    session.learning_rate = 0.02
    return session


@pytest.mark.parametrize(
    "optimizer",
    [ty.Adam(0.05), ty.SGD(0.05, 0.9, 0.1, clip_norm=0.5), ty.RMSProp(0.05, momentum=0.5, centered=True)],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_a_resumed_run_equals_an_unbroken_one(optimizer, tmp_path):
    unbroken = trained(3, optimizer)
    unbroken.save(tmp_path / "first.tilery")
    resumed = ty.compile(ty.Graph.load(tmp_path / "first.tilery"))
    assert losses(resumed, (3, 4)) == losses(unbroken, (3, 4))
    resumed.save(tmp_path / "second.tilery")
    resumed = ty.compile(ty.Graph.load(tmp_path / "second.tilery"))
    assert losses(resumed, (5, 6)) == losses(unbroken, (5, 6))
    assert {k: v.tobytes() for k, v in resumed.variables.items()} == {
        k: v.tobytes() for k, v in unbroken.variables.items()
    }


def test_a_checkpoint_of_version_1_resumes():
    resumed, unbroken = ty.compile(ty.Graph.load(VERSION_1)), trained(3)
    assert (resumed.learning_rate, resumed.variables["optimizer.step"]) == (0.02, 3)
    # It was written on another processor, whose sums may round differently.
    assert_close(np.array(losses(resumed, range(3, 7))), losses(unbroken, range(3, 7)), 1e-4)


def test_trained_parameters_go_to_an_inference_session(tmp_path):
    trainer, x = trained(3), batch(9)["x"]
    session = ty.compile(ty.Graph(network()), {"x": x.shape})
    before, compiled = session.run(x)["y"], session.kernels_compiled
    session.reload(trainer)
    after = session.run(x)["y"]
    np.testing.assert_equal(session.parameters, trainer.parameters)
    assert session.kernels_compiled == compiled
    assert not np.allclose(before, after)

    trainer.save(tmp_path / "run.tilery")
    deployed = ty.compile(ty.Graph(ty.Graph.load(tmp_path / "run.tilery")["y"]))
    losses(trainer, [3])
    for finished in (session, deployed):
        np.testing.assert_array_equal(finished.run(x)["y"], after)


def test_sessions_with_no_parameter_in_common():
    session = ty.compile(ty.Graph(ty.dense(ty.tensor("x", (1, 2)), 1, name="other")))
    with pytest.raises(ty.ArgumentError, match="no parameter name in common"):
        session.reload(trained(0))
