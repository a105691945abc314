"""The backward pass: what gets a gradient, under which handle, and what stops one."""

import operator

import numpy as np
import pytest
import torch
from comparing import assert_close
from networks import leaf, row
from onnx_models import random, run
from torch.nn import functional as F
from tvm import te, tirx

import tilery as ty

X, TARGET = random(2, 3, 4, 5), random(2, 3, 4, 5, seed=1)
FEEDS = {"x": X, "t": TARGET}


def network():
    """c1 has two readers."""
    c1 = ty.conv(ty.tensor("x", X.shape), 3, 1, name="c1")
    y = ty.add(ty.conv(ty.instance_norm(c1, name="norm"), 3, 1, name="c2"), c1, name="y")
    return ty.Graph(ty.loss(y, "mse", labels="t", name="loss"))


def torch_gradients(stop_at_norm=False):
    nodes = {"x": leaf(X)} | {name: leaf(node.value) for name, node in network().parameters.items()}
    c1 = nodes["c1"] = F.conv2d(nodes["x"], nodes["c1.weight"], nodes["c1.bias"])
    norm = nodes["norm"] = F.instance_norm(c1, weight=nodes["norm.gamma"], bias=nodes["norm.beta"])
    norm = nodes["norm"] = leaf(norm.detach().numpy()) if stop_at_norm else norm
    for node in (c1, norm):
        node.retain_grad()
    F.mse_loss(F.conv2d(norm, nodes["c2.weight"], nodes["c2.bias"]) + c1, leaf(TARGET)).backward()
    return {f"{name}.grad": node.grad for name, node in nodes.items() if node.grad is not None}


def assert_gradients(found, expected):
    for handle in found.keys() - {"loss"}:
        assert_close(found[handle], expected[handle], 1e-4)


def test_without_an_optimizer_a_run_returns_each_gradient():
    forward, expected = network(), torch_gradients()
    graph = ty.training_graph(forward["loss"])
    graph["norm.grad"].export = True
    session = ty.compile(graph)
    found = session.run(FEEDS)
    assert list(found) == ["loss", *(f"{name}.grad" for name in forward.parameters), "norm.grad"]
    assert_gradients(found | {h: session.peek(h, FEEDS) for h in ("x.grad", "c1.grad")}, expected)
    for name, node in forward.parameters.items():
        np.testing.assert_array_equal(session.parameters[name], node.value)


def test_the_node_handler_sees_each_gradient_node():
    seen = {}

    def handler(gradient, forward):
        seen[gradient.handle] = forward and forward.handle
        gradient.export = gradient.handle == "norm.grad"

    graph = ty.training_graph(network()["loss"], node_handler=handler)
    assert seen["c1.grad"] is None
    assert [handle for handle in seen if seen[handle] == "c1"] == ["c1.grad.share1", "c1.grad.share2"]
    assert {"y.grad": "y", "c2.weight.grad": "c2.weight", "x.grad": "x"}.items() <= seen.items()
    assert "norm.grad" in ty.compile(graph).run(FEEDS)


def test_stop_gradient_ends_a_path():
    forward = network()
    forward["norm"].stop_gradient = True
    found = ty.compile(ty.training_graph(forward["loss"])).run(FEEDS)
    assert set(found) == {"loss", "c1.weight.grad", "c1.bias.grad", "c2.weight.grad", "c2.bias.grad"}
    assert_gradients(found, torch_gradients(stop_at_norm=True))


def test_nothing_upstream_of_stop_gradient_is_kept():
    def kept(stop):
        h = ty.tanh(ty.tensor("x", (4, 3)) * ty.parameter("a", random(3)), name="early")
        h = ty.softmax(h, name="cut")
        h.stop_gradient = stop
        loss = ty.reduce_sum(h * ty.parameter("b", random(3)), name="loss")
        session = ty.compile(ty.training_graph(loss))
        early = next(buffer for buffer in session.plan.buffers if buffer.name == "early")
        return early.last_step - early.first_step, {node for step in session.kernels for node in step.nodes}

    (short, few), (long, many) = kept(True), kept(False)
    assert short == 1 < long
    assert "early.grad" in many - few


def test_a_frozen_filter_passes_gradients_through():
    forward = network()
    forward["c2"].filter.trainable = False
    forward.parameters["norm.beta"].trainable = False
    found = ty.compile(ty.training_graph(forward["loss"])).run(FEEDS)
    assert set(found) == {"loss", "c1.weight.grad", "c1.bias.grad", "norm.gamma.grad"}
    assert_gradients(found, torch_gradients())
    assert not ty.conv(forward["x"], 1, 1, trainable=False).filter.trainable


def test_a_shared_parameter_sums_its_gradients_and_is_updated_once():
    weight = ty.parameter("w", w := random(3, 3, 1, 1))
    y = ty.conv(ty.conv(ty.tensor("x", X.shape), weight=weight, bias=False), weight=weight, bias=False)
    session = ty.compile(ty.training_graph(ty.loss(y, "mse", labels="t"), ty.SGD(1.0)))
    session.run(FEEDS)
    F.mse_loss(F.conv2d(F.conv2d(leaf(X), shared := leaf(w)), shared), leaf(TARGET)).backward()
    assert_close(w - session.parameters["w"], shared.grad, 1e-4)


@pytest.mark.parametrize("form", ["handle", "array", "node", "gradient_image"])
def test_a_source_gradient_starts_from_any_node(form):
    x = ty.parameter("x", X)
    y = ty.multiply(x, x, name="y")
    given, feeds = {
        "handle": ("dy", {"dy": TARGET}),
        "array": (TARGET, {}),
        "node": (ty.tensor("dy", X.shape), {"dy": TARGET}),
        "gradient_image": (ty.loss(y, "mse", labels="t").gradient_image, {"t": X * X - TARGET * X.size / 2}),
    }[form]
    assert_close(ty.compile(ty.training_graph(y, source_gradient=given)).run(feeds)["x.grad"], 2 * X * TARGET)


def test_a_backward_pass_by_hand():
    graph = network()
    of_y = graph["loss"].gradient_image
    of_norm = graph["c2"].filter.gradient(of_y)
    of_c1 = ty.add(graph["norm"].filter.gradient(of_norm, name="through_norm"), of_y, name="c1.grad")
    results = graph["c2"].filter.gradient(of_y, "weight"), graph["norm"].filter.gradient(of_norm, "gamma")
    found = ty.compile(ty.Graph(of_norm, of_c1, *results)).run(FEEDS)
    assert list(found) == ["norm.grad", "c1.grad", "c2.weight.grad", "norm.gamma.grad"]
    assert_gradients(found, torch_gradients())
    with pytest.raises(ty.UnknownNameError, match="conv 'c2': no parameter is named 'gamma'"):
        graph["c2"].filter.gradient(of_y, "gamma")


def test_gamma_and_beta_update_by_hand():
    forward, expected = network(), torch_gradients()
    forward["norm.state"].export = True
    session = ty.compile(ty.training_graph(forward["loss"]))
    first, compiled = session.run(FEEDS), session.kernels_compiled
    state = first["norm.state"]
    assert state.instance_normalization is forward["norm"].filter
    assert_close(state.gradient_for_gamma, expected["norm.gamma.grad"], 1e-4)
    assert_close(state.gradient_for_beta, expected["norm.beta.grad"], 1e-4)
    old = state.gamma_and_beta
    new = ty.GammaAndBeta(old.gamma - state.gradient_for_gamma, old.beta - state.gradient_for_beta)
    session.reload({"norm": new})
    second = session.run(FEEDS)
    assert second["loss"] < first["loss"]
    np.testing.assert_array_equal(second["norm.state"].gamma_and_beta.gamma, new.gamma)
    assert session.kernels_compiled == compiled


@pytest.mark.parametrize("stop", [False, True])
def test_instance_norm_of_a_short_row(stop):
    x = ty.tensor("x", (1, 1, 1, 3))
    x.stop_gradient = stop
    graph = ty.training_graph(ty.instance_norm(x, name="norm"), source_gradient=row(1, 0, 0))
    session, feeds = ty.compile(graph), {"x": row(1, 2, 4)}
    found, state = session.run(feeds), session.peek("norm.state", feeds)
    for gamma, beta in [
        (found["norm.gamma.grad"], found["norm.beta.grad"]),
        (state.gradient_for_gamma, state.gradient_for_beta),
    ]:
        np.testing.assert_allclose([*gamma, *beta], [-1.069, 1], atol=1e-4)
    np.testing.assert_allclose(session.peek("x.grad", feeds), row(0.2291, -0.3436, 0.1145), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda x: ty.avg_pool(x, (1, 2), ceil_mode=True), [0.5, 0.5, 1]),
        (lambda x: ty.upsample(x, 2), [4, 4, 4]),
        (lambda x: ty.resize(x, scale=2, mode="nearest"), [4, 4, 4]),
        (lambda x: ty.pad(x, (2, 1, 0, 0), "reflect"), [1, 3, 2]),
    ],
)
def test_edges_count_each_copy(make, expected):
    graph = ty.training_graph(ty.reduce_sum(make(ty.parameter("x", row(1, 2, 3)))))
    np.testing.assert_array_equal(ty.compile(graph).run({})["x.grad"], row(*expected))


def test_a_relu_keeps_no_copy_of_its_input():
    h = ty.relu(ty.conv(ty.tensor("x", X.shape), 3, 1, name="c1"), name="act")
    graph = ty.training_graph(ty.loss(ty.conv(h, 3, 1), "mse", labels="t"))
    # A step stores only its last node, so the ReLU's input never reaches memory.
    assert [step.nodes for step in ty.compile(graph).kernels if "c1" in step.nodes] == [("c1", "act")]


FUNCTIONS = [
    (
        lambda a, b: a * ty.sigmoid(1.702 * b) / (1 + a**2),
        lambda a, b: a * (1.702 * b).sigmoid() / (1 + a**2),
    ),
    (
        lambda a, b: ty.where(a > b, ty.sqrt(a - b), abs(b)),
        lambda a, b: (a - b).relu().sqrt() + (a <= b) * abs(b),
    ),
    (
        lambda a, b: abs(a) ** b - ty.maximum(a, b) + ty.floor(a),
        lambda a, b: abs(a) ** b - a.maximum(b) + a.floor(),
    ),
    (
        lambda a, b: tirx.atan2(a, b) + tirx.hypot(a, b) + tirx.copysign(a, b) + tirx.rsqrt(1 + b * b),
        lambda a, b: a.atan2(b) + a.hypot(b) + a.copysign(b) + (1 + b * b).rsqrt(),
    ),
    (
        lambda a, b: tirx.exp2(a) + tirx.exp10(b) + tirx.log2(a * a) + tirx.log10(b * b) + tirx.log1p(a * a),
        lambda a, b: 2**a + 10**b + (a * a).log2() + (b * b).log10() + (a * a).log1p(),
    ),
]


def check_gradients(make, function, *arrays):
    y = make(*(ty.parameter(f"p{number}", array) for number, array in enumerate(arrays)))
    incoming, leaves = random(*y.shape, seed=5), [*map(leaf, arrays)]
    found = ty.compile(ty.training_graph(y, source_gradient=incoming)).run({})
    expected = function(*leaves)
    expected.backward(torch.tensor(incoming).double())
    assert_close(found[y.handle], expected.detach())
    for number, tensor in enumerate(leaves):
        assert_close(found[f"p{number}.grad"], tensor.grad, 1e-4)


@pytest.mark.parametrize(("ours", "theirs"), FUNCTIONS)
def test_elementwise_functions_are_differentiated(ours, theirs):
    check_gradients(lambda a, b: ty.elementwise(ours, a, b), theirs, random(3, 8), random(8))


def test_python_operators():
    def function(a, b):
        return -(a**2) @ abs(+b) ** b + (2**a % 3) @ b

    check_gradients(function, function, random(3, 4), random(4, 2))


def test_where_gives_each_side_its_share():
    check_gradients(
        lambda a, b: ty.where(ty.less(a, b), a * 2, b),
        lambda a, b: torch.where(a < b, a * 2, b),
        *(random(3, 8), random(8)),
    )


def row_products(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(a.shape[:1], lambda i: te.sum(a[i, k] * b[i, k], axis=k))


def test_compute_uses_the_gradient_that_it_is_given():
    def gradient(dy, a, b):
        return [
            te.compute(a.shape, lambda i, j: dy[i] * b[i, j]),
            te.compute(a.shape, lambda i, j: dy[i] * a[i, j]),
        ]

    check_gradients(
        lambda a, b: ty.compute(row_products, a, b, gradient=gradient),
        lambda a, b: (a * b).sum(1),
        *(random(3, 8), random(3, 8, seed=1)),
    )


def wandering(a, b):
    """A scan whose data says where to read its state."""
    state, init = te.placeholder(a.shape), te.compute((1, a.shape[1]), lambda _, i: a[0, i])
    update = te.compute(a.shape, lambda t, i: state[t - 1, (b[t, i] * 1e-3).astype("int64") + i] + a[t, i])
    return te.scan(init, update, state)


def test_a_path_through_a_filter_with_no_gradient_names_it():
    p, x = ty.parameter("p", random(3, 8)), ty.tensor("x", (3, 8))
    with pytest.raises(ty.UnsupportedError, match=r"compute 'mine': has no gradient.* Give ty.compute one"):
        ty.training_graph(ty.reduce_sum(ty.compute(wandering, p, x, name="mine")))
    with pytest.raises(ty.UnsupportedError, match=r"argmax 'best': has no gradient.* 'p'"):
        ty.training_graph(ty.reduce_sum(ty.cast(ty.argmax(p, name="best"), "float32")))


def test_a_filter_with_no_gradient_may_prepare_the_inputs():
    x = ty.tensor("x", (3, 8))
    graph = ty.training_graph(ty.reduce_sum(ty.compute(wandering, x, x) * ty.parameter("p", random(8))))
    assert "x.grad" not in graph
    assert_close(run(graph, {"x": random(3, 8)})["p.grad"], random(3, 8).cumsum(0).sum(0))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda y: ty.training_graph(y), ty.ShapeError, "'y' has shape .* a loss is one number"),
        (lambda y: ty.training_graph(ty.Graph(y)), ty.DTypeError, "takes a loss, .* and got a Graph"),
        (lambda y: ty.training_graph(ty.argmax(y)), ty.DTypeError, "is int64, and has no gradient"),
        (lambda y: ty.training_graph(y, source_gradient=X[0]), ty.ShapeError, "source gradient must have"),
        (lambda y: ty.training_graph(ty.reduce_sum(y), "adam"), ty.DTypeError, "such as ty.Adam"),
        (lambda y: ty.training_graph(ty.reduce_sum(y), ty.SGD()), ty.GraphError, "no trainable parameter"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make(ty.relu(ty.tensor("x", X.shape), name="y"))


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize("shapes", [((2, 3, 4, 5), (3, 1, 1)), ((), ())])
def test_arithmetic_leaves_a_binary_state(function, shapes, target, tmp_path):
    arrays = {
        name: np.float32(random(*shape, seed=len(name)) + 4)
        for name, shape in zip(("a", "bb"), shapes, strict=True)
    }
    state = function(*(ty.tensor(name, array.shape) for name, array in arrays.items())).filter.state
    assert isinstance(state, ty.BinaryGradientStateNode)
    ty.Graph(state).save(tmp_path / "state.tilery")
    (found,) = ty.compile(ty.Graph.load(tmp_path / "state.tilery"), target=target).run(arrays).values()
    leaves = [
        torch.tensor(x, dtype=torch.float64, requires_grad=True)
        for x in np.broadcast_arrays(*arrays.values())
    ]
    function(*leaves).sum().backward()
    assert_close(found.primary_slope, leaves[0].grad)
    assert_close(found.secondary_slope, leaves[1].grad)


def test_a_binary_state_of_one_node_twice_is_exported(tmp_path):
    x = ty.tensor("x", (3,))
    ty.compile(ty.Graph(ty.multiply(x, x, name="y").filter.state)).export(tmp_path / "model.so")
    found = ty.load(tmp_path / "model.so").run([1, 2, 3])["y.state"]
    assert found.primary_slope.tolist() == found.secondary_slope.tolist() == [1, 2, 3]
