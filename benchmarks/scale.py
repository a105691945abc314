"""How cost grows with a graph's size, and what a refusal costs beyond the limits."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
from onnx import helper

import tilery as ty
from benchmarks.measure import seconds_of
from benchmarks.readings import Reading
from tilery.dsl.limits import MAX_NODES

SHAPE = (1, 8, 8, 8)
MOST_GROWTH = 15
"""For ten times the nodes."""


def _residual_chain(count: int) -> onnx.ModelProto:
    nodes, weights = [], []
    for n in range(count // 4):
        weights.append(onnx.numpy_helper.from_array(np.full((8, 8, 1, 1), 1e-3, np.float32), f"w{n}"))
        nodes += [
            helper.make_node("Conv", [f"x{n}", f"w{n}"], [f"c{n}"]),
            helper.make_node("Relu", [f"c{n}"], [f"r{n}"]),
            helper.make_node("MaxPool", [f"r{n}"], [f"p{n}"], kernel_shape=[3, 3], pads=[1] * 4),
            helper.make_node("Add", [f"p{n}", f"x{n}"], [f"x{n + 1}"]),
        ]
    x, y = (helper.make_tensor_value_info(f"x{n}", 1, ["n", 8, "h", "w"]) for n in (0, count // 4))
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _stages(count: int) -> dict[str, float]:
    model = _residual_chain(count)
    graph = ty.from_onnx(model)
    session = ty.compile(graph, SHAPE)
    loss = ty.loss(graph.results[0], "mse", labels="t")  # type: ignore[arg-type]
    stages: dict[str, Callable[[], object]] = {
        "import": partial(ty.from_onnx, model),
        "compile": partial(ty.compile, graph, SHAPE),
        "plan": partial(session.set_mode, "OUTPUT_INSIDE"),
        "compile for training": lambda: ty.compile(ty.training_graph(loss, ty.SGD(0.1)), SHAPE),
    }
    seconds = {}
    for name, stage in stages.items():
        gc.collect()  # so that no stage pays for another's garbage
        seconds[name] = seconds_of(stage)
    return seconds


def growth() -> Iterator[Reading]:
    _stages(16)  # which builds the kernels
    small, large = _stages(1000), _stages(10_000)
    for stage in small:
        what = f"{stage}: {small[stage]:.2f} s at 1,000 nodes, {large[stage]:.2f} s at 10,000"
        yield Reading(what, large[stage] / small[stage], MOST_GROWTH, "×")


def _refuse(action: Callable[[], object]) -> None:
    with contextlib.suppress(ty.TileryError):
        action()
        raise AssertionError("it was accepted")


def refusals() -> Iterator[Reading]:
    too_long = _residual_chain(MAX_NODES + 4).SerializeToString()
    too_large = ty.Graph(ty.tile(ty.tensor("x", (2, 2)), (2**20, 2**20)))
    cases: dict[str, Callable[[], object]] = {
        "many nodes": partial(ty.from_onnx, too_long),
        "large a tensor": partial(ty.compile, too_large),
    }
    for what, action in cases.items():
        yield Reading(f"refusing too {what}", seconds_of(partial(_refuse, action)), 2, "s")
