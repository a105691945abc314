"""Valid graphs that TVM choked on, and what a user sees if it chokes again."""

import numpy as np
import pytest
from comparing import assert_close

import tilery as ty
from tilery.runtime.cpu import library
from tilery.schedules import lowering
from tilery.schedules.gpu import metal


@pytest.mark.parametrize(
    "follow",
    [
        lambda empty, x: ty.concat([x, empty], 3) * x,
        lambda empty, x: ty.reduce_sum(ty.relu(empty), 3, keepdims=True) + x * x,
        lambda empty, x: ty.reduce_sum(ty.flatten(ty.transpose(empty), 0)) + x * x,
    ],
)
def test_an_axis_that_is_empty_at_every_open_size(follow, target):
    x, image = ty.image("x", 4), np.random.default_rng(0).random((1, 4, 5, 3), np.float32)
    y = ty.identity(follow(ty.strided_slice(x, [0], [0], axes=3), x), name="y")
    session = ty.compile(ty.Graph(y), (1, 4, 6, 7), target=target, modes=["RESIZE_CHECK"])
    session.resize(image.shape)
    session.set_mode("RESIZE_FIX")
    assert_close(session.run(image)["y"], image * image)


@pytest.mark.parametrize(
    ("module", "function", "target"),
    [
        (lowering, "schedule_kernel", "llvm"),
        (library, "write_object", "llvm"),
        (metal, "built", "metal-emulated"),
    ],
)
def test_a_failure_names_the_node_and_takes_the_blame(module, function, target, monkeypatch):
    def fail(*_):
        raise RuntimeError("Check failed: something\nand a long trace")

    graph = ty.Graph(ty.linear(ty.tensor("x", (3,)), 1.2345, name="mine"))
    monkeypatch.setattr(module, function, fail)
    with pytest.raises(
        ty.GraphError, match=r"^node 'mine': .*The fault is Tilery's.*Check failed: something\)$"
    ):
        ty.compile(graph, target=target)
