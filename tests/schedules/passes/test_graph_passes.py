"""Each graph pass on a small graph, before and after."""

import math
import re

import numpy as np
import pytest

import tilery as ty
from tilery.dsl.snapshot import take_snapshot
from tilery.schedules.known_values import assuming
from tilery.schedules.machine import Claims
from tilery.schedules.passes.building import typed_graph
from tilery.schedules.passes.pipeline import after_each, pipeline
from tilery.schedules.passes.printing import show

SHAPE = (1, 16, 4, 4)


def image():
    return ty.tensor("x", SHAPE)


def conv(x, name, **options):
    return ty.conv(x, 16, 1, bias=False, name=name, **options)


NO_CLAIMS = Claims()


def stages_of(graph, claims=NO_CLAIMS):
    graph = graph if isinstance(graph, ty.Graph) else ty.Graph(graph)
    snapshot = assuming(*take_snapshot(graph)[:2], "float32")
    built = typed_graph(snapshot, {node.handle: node.shape for node in graph.inputs})
    return after_each(built, pipeline(True, claims))


def around(name, graph, claims=NO_CLAIMS):
    """The graphs before and after a pass."""
    stages = stages_of(graph, claims)
    names = list(stages)
    return stages[names[names.index(name) - 1]], stages[name]


def ops(graph):
    """Its computed tensors as text, without their types and storage."""
    lines = (
        re.sub(r":.*? = | *#.*", lambda m: " = " * (m[0][0] == ":"), line)
        for line in show(graph).splitlines()
    )
    return [line.strip() for line in lines if "(" in line]


def kinds(graph):
    return [tensor.op.kind for tensor in graph if tensor.op]


def regions(graph):
    return [(r.role.value, *(graph[id].name for id in r.members)) for r in graph.regions]


def stored(graph, name):
    (storage,) = (storage for id, storage in graph.storage.items() if graph[id].name == name)
    return str(storage)


def test_build_gives_a_typed_tensor_for_each_needed_node():
    h = ty.relu(image(), name="h")
    h.format = "unorm8"
    assert show(stages_of(ty.greater(h, ty.parameter("t", 0.5), name="y"))["build"]).splitlines() == [
        "x: float32[1, 16, 4, 4] = input",
        "h: uint8(scale=0.00392, zero_point=0)[1, 16, 4, 4] = relu(x)",
        "t: float32[] = parameter",
        "y: bool[1, 16, 4, 4] = greater(h, t)",
        "return y",
    ]


def test_no_pass_changes_the_graph_that_it_is_given():
    a, b = ty.split(ty.group_norm(conv(image(), "c"), 4), 2)
    loss = ty.reduce_sum(ty.concat([conv(a, "d"), conv(b * ty.sigmoid(b), "e")]))
    graph = stages_of(ty.training_graph(loss, ty.SGD()))["build"]
    for run in pipeline(True).values():
        text, after = show(graph), run(graph)
        assert show(graph) == text
        graph = after
    with pytest.raises(AttributeError):
        next(iter(graph)).name = "other"


def test_analyses():
    scaled = ty.multiply(ty.parameter("w", np.ones((16, 16, 1, 1))), 2, name="scaled")
    graph = stages_of(ty.add(h := ty.conv(image(), weight=scaled, bias=False, name="c"), h, name="y"))[
        "build"
    ]
    ids = {tensor.name: tensor.id for tensor in graph}
    assert [name for name, id in ids.items() if graph.facts[id].static] == ["w", "constant", "scaled"]
    assert [reader.name for reader in graph.readers[ids["c"]]] == ["y"]


def test_copy_to_channels_last():
    before, after = around("copy_to_channels_last", conv(image(), "y"))
    assert ops(before) == ["y = conv(x, y.weight)"]
    assert ops(after) == ["x.channels_last = identity(x)", "y = conv(x.channels_last, y.weight)"]


def test_decompose():
    before, after = around("decompose", ty.instance_norm(ty.tensor("x", (1, 3, 4, 4)), name="n"))
    assert ops(before) == ["n = instance_norm(x, n.gamma, n.beta, n.epsilon)"]
    assert ops(after) == [
        "n.statistics = instance_statistics(x, n.gamma, n.beta, n.epsilon)",
        "n = normalize(x, n.statistics)",
    ]


def test_recompute():
    loss = ty.reduce_sum(conv(ty.pad(ty.tensor("x", (1, 3, 4, 4)), 1, name="p"), "c"))
    before, after = around("recompute", ty.training_graph(loss))
    assert "c.weight.grad = conv_weight_gradient(p, c.grad)" in ops(before)
    assert {"p' = pad(x)", "c.weight.grad = conv_weight_gradient(p', c.grad)"} <= {*ops(after)}


def test_copy_outputs():
    before, after = around("copy_outputs", ty.relu(ty.parameter("w", np.ones(3)), name="y"))
    assert (ops(before), ops(after)) == (["y = relu(w)"], ["y = relu(w)", "y' = identity(y)"])


def test_remove_dead():
    gradient = ty.training_graph(ty.reduce_sum(ty.parameter("w", np.ones(3)), name="y"))["w.grad"]
    before, after = around("remove_dead", gradient)
    assert "y = reduce_sum(w)" in ops(before) and "y = reduce_sum(w)" not in ops(after)


def test_rewrite_norms():
    x = image()
    centred = x - ty.reduce_mean(x, -1, True)
    before, after = around("rewrite_norms", centred / ty.sqrt(ty.reduce_mean(centred**2, -1, True) + 1e-5))
    assert len(kinds(before)) == 7 and kinds(after) == ["standardize"]
    before, after = around("rewrite_norms", ty.reshape(ty.instance_norm(ty.reshape(x, (1, 4, -1))), SHAPE))
    assert (
        kinds(before).count("reshape") == 2
        and "reshape" not in kinds(after)
        and kinds(after)[-1] == "group_norm"
    )


SLOPE = math.sqrt(2 / math.pi)


@pytest.mark.parametrize(
    ("spelling", "kind"),
    [
        (lambda x: ty.sigmoid(x) * x, "silu"),
        (lambda x: x * (ty.erf(x / math.sqrt(2)) + 1) * 0.5, "gelu"),
        (lambda x: x * (0.5 * (1 + ty.erf(x * math.sqrt(0.5)))), "gelu"),
        (lambda x: 0.5 * x * (1 + ty.tanh(SLOPE * (x + 0.044715 * x**3))), "gelu"),
        (lambda x: x * (1 + ty.tanh((x * x * x * 0.044715 + x) * SLOPE)) * 0.5, "gelu"),
        (lambda x: 0.5 * x * (1 + ty.tanh(x * SLOPE * (1 + 0.044715 * x * x))), "gelu"),
        (lambda x: x * (ty.erf(x / 1.41) + 1) * 0.5, None),
        (lambda x: x * ty.sigmoid(x + 0), None),
        (lambda x: x * (gate := ty.sigmoid(x)) + gate, None),
    ],
)
def test_rewrite_activations(spelling, kind):
    before, after = around("rewrite_activations", spelling(image()))
    assert kinds(after) == ([kind] if kind else kinds(before))


def test_fuse():
    h = ty.relu(conv(ty.pad(ty.tensor("x", (1, 3, 4, 4)), 1, name="p"), "c"), name="r")
    before, after = around("fuse", ty.max_pool(h, 2, name="y"))
    assert (regions(before), regions(after)) == ([], [("kernel", "p", "c", "r"), ("kernel", "y")])


def test_claim_readers():
    graph = ty.instance_norm(conv(ty.tensor("x", (1, 3, 4, 4)), "c"), name="n")
    before, after = around(
        "claim_readers", graph, Claims(readers=(lambda _, __, reader: reader.kind == "instance_statistics",))
    )
    assert regions(before) == [("kernel", "c"), ("kernel", "n.statistics"), ("kernel", "n")]
    assert regions(after) == [("kernel", "c", "n.statistics"), ("kernel", "n")]
    assert [after[id].name for id in after.regions[0].results] == ["c", "n.statistics"]


def test_order_for_training():
    loss = ty.reduce_sum(conv(conv(image(), "a"), "b"))
    graphs = around("order_for_training", ty.training_graph(loss, ty.SGD()))
    before, after = ([members[-1] for members in regions(graph)][7:11] for graph in graphs)
    assert before == ["a.grad.reversed_weight", "a.grad", "b.weight.grad", "b.weight.next"]
    # A weight is updated, and its gradient freed, as soon as its last reader has run.
    assert after == ["b.weight.grad", "a.grad.reversed_weight", "b.weight.next", "a.grad"]


def test_choose_layouts():
    before, after = around("choose_layouts", conv(conv(image(), "a"), "y"))
    assert not before.storage
    assert (stored(after, "a"), stored(after, "y")) == ("float32, NHWC", "float32, row-major")


def test_concatenate_in_place():
    x = image()
    before, after = around(
        "concatenate_in_place", conv(ty.concat([conv(x, "a"), conv(x, "b")], name="j"), "y")
    )
    assert ("kernel", "j") in regions(before) and ("in-place concat", "j") in regions(after)
    assert stored(after, "b") == "float32, NHWC, from (0, 16, 0, 0) of (1, 32, 4, 4)"


def test_reshape_in_place():
    before, after = around("reshape_in_place", ty.dense(ty.flatten(image(), name="f"), 2))
    assert (regions(before)[0], regions(after)[0]) == (("kernel", "f"), ("reshape", "f"))


def test_read_through_strides():
    _, second = ty.split(conv(image(), "c"), 2, name="s")
    before, after = around("read_through_strides", conv(second, "y"))
    assert ("kernel", "s.1") in regions(before) and ("strided view", "s.1") in regions(after)
    assert stored(after, "s.1") == "float32, NHWC, from (0, 8, 0, 0) of (1, 16, 4, 4)"
    # A convolution wants its channels side by side, so every other channel is copied.
    _, after = around(
        "read_through_strides", conv(ty.strided_slice(second, [0], [None], 1, 2, name="t"), "y")
    )
    assert any(members[0] == "kernel" and members[-1] == "t" for members in regions(after))


def test_a_session_shows_the_graph_after_each_pass(tmp_path):
    h = conv(ty.image("x", 16), "c")
    session = ty.compile(ty.Graph(ty.multiply(h, ty.sigmoid(h), name="y")), SHAPE, modes=["RESIZE_CHECK"])
    stages = session.stages
    assert list(stages) == ["build", *pipeline(fused=True)]
    assert "y: float32[1, 16, 4, 4] = multiply(" in stages["rewrite_norms"]
    assert "y: float32[1, 16, 4, 4] = silu(c)" in stages["rewrite_activations"]

    session.resize((2, 16, 4, 4))
    session.set_mode("RESIZE_FIX")
    assert re.search(r"y: float32\[\D[^,]*, 16, 4, 4\] = silu", session.stages["fuse"])
    session.set_mode("CODEGEN_DISABLE")
    assert "silu" not in session.stages["fuse"]

    session.export(tmp_path / "m.so")
    with pytest.raises(ty.SessionError, match="stages needs the graph"):
        _ = ty.load(tmp_path / "m.so").stages
