"""Nodes, graphs and open sizes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from networks import noise, small_graph

import tilery as ty
from tilery.dsl.symbolic import dims


def unnamed_graph():
    x = ty.image("x", 3)
    return ty.Graph(ty.conv(x, 4, 1) * 2 + ty.conv(x, 4, 1) * 3)


def test_unnamed_nodes_get_the_same_names_and_weights_each_time():
    first, second = unnamed_graph(), unnamed_graph()
    assert list(first) == list(second)
    weights = [[node.value for node in graph.parameters.values()] for graph in (first, second)]
    np.testing.assert_equal(*weights)
    assert not np.array_equal(weights[0][0], weights[0][2])


def test_graph_finds_nodes_by_handle():
    graph = small_graph()
    assert [node.handle for node in (*graph.inputs, *graph.results)] == ["x", "y"]
    assert graph["norm1"].filter.state is graph["norm1.state"]
    assert isinstance(graph["norm1.state"], ty.GradientStateNode)
    assert list(graph.parameters) == [
        "c1.weight",
        "c1.bias",
        "norm1.gamma",
        "norm1.beta",
        "y.weight",
        "y.bias",
    ]
    graph["features"].handle = "renamed"
    assert graph["renamed"].filter.name == "features"
    with pytest.raises(KeyError, match=r"no node is named 'norm'.*'norm1'"):
        graph["norm"]


def test_two_nodes_with_one_handle_are_an_error():
    x = ty.image("x", 3)
    with pytest.raises(ty.GraphError, match="two nodes have the handle 'a'"):
        ty.Graph(ty.relu(ty.relu(x, name="a"), name="a"))
    graph = small_graph()
    graph["c1"].handle = "y"
    with pytest.raises(ty.GraphError, match="handle 'y'"):
        ty.compile(graph)


def test_properties_check_their_values():
    node = small_graph()["c1"]
    assert (node.export, node.stop_gradient, node.synchronize) == (False, False, False)
    assert (node.format, node.allocator) == (None, "temporary")
    with pytest.raises(ty.ArgumentError, match=r"'c1'.*float16.*'half'"):
        node.format = "half"
    with pytest.raises(ty.ArgumentError, match=r"'c1'.*allocator"):
        node.allocator = "forever"
    with pytest.raises(AttributeError):
        node.exprot = True
    with pytest.raises(ty.TileryError, match="cannot be built directly"):
        ty.StateNode()


def test_a_shape_error_names_the_node_where_it_is_made():
    with pytest.raises(ty.ShapeError, match=r"conv 'c'.*takes 5 channels.*has 3"):
        ty.conv(ty.image("x", 3), weight=np.ones((4, 5, 3, 3)), name="c")
    with pytest.raises(ty.ShapeError, match=r"max_pool 'p'.*2×2.*1×4"):
        ty.max_pool(ty.image("x", 1, 1, 4), 2, name="p")


@pytest.mark.parametrize("modes", [[], [ty.SessionMode.RESIZE_DEFER]])
def test_a_shape_error_that_needs_sizes_names_the_node_at_compile(modes):
    graph = ty.Graph(ty.max_pool(ty.image("x", 1), 2, name="p"))
    with pytest.raises(ty.ShapeError, match=r"max_pool 'p'.*2×2.*1×4"):
        ty.compile(graph, {"x": (1, 1, 1, 4)}, modes=modes)


def test_a_session_is_a_snapshot():
    weight, x = noise(2, 3, 1, 1), noise(1, 3, 4, 4)
    h = ty.instance_norm(ty.conv(ty.image("x", 3), weight=weight, name="c"), name="y")
    graph = ty.Graph(h)
    late, wanted = ty.compile(graph), ty.compile(graph).run(x)
    weight[:] = 0
    graph["c"].export, graph["c.bias"].value, h.filter.epsilon, h.handle = True, np.ones(2), 10, "z"
    np.testing.assert_equal(late.run(x), wanted)


def test_a_deep_graph_needs_no_recursion():
    h = ty.image("x", 1)
    for _ in range(3000):
        h = h + 1
    assert ty.compile(ty.Graph(h)).run(np.zeros((1, 1, 2, 2)))[h.handle].tolist() == [[[[3000] * 2] * 2]]


OPERATIONS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a // (b * b + 1),
    "max": dims.maximum,
    "min": dims.minimum,
}
expressions = st.recursive(
    st.integers(-6, 6) | st.sampled_from("hw"),
    lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner),
    max_leaves=8,
)


@given(expressions, st.integers(0, 40), st.integers(0, 40))
def test_open_sizes_do_the_arithmetic_of_integers(expression, h, w):
    def value(e, names):
        return (
            OPERATIONS[e[0]](value(e[1], names), value(e[2], names))
            if isinstance(e, tuple)
            else names.get(e, e)
        )

    symbolic = value(expression, {name: dims.Dim.of(dims.Symbol(name)) for name in "hw"})
    assert dims.evaluate(symbolic, {dims.Symbol("h"): h, dims.Symbol("w"): w}) == value(
        expression, {"h": h, "w": w}
    )


def test_unnamed_twins_may_be_given_handles():
    x = ty.image("x", 3)
    twins = [make() for make in (lambda: ty.conv(x, 4, 1), lambda: x + x) for _ in range(2)]
    for number, node in enumerate(twins):
        node.handle = f"twin{number}"
    graph = ty.Graph(*twins)
    assert len(graph.parameters) == 4
    assert [graph[f"twin{number}"] for number in range(4)] == twins


@pytest.mark.parametrize(
    ("dtype", "operand", "message"),
    [
        ("uint8", 300, "uint8 cannot hold 300"),
        ("uint8", [-1, 5], "uint8 cannot hold values from -1 to 5"),
        ("int32", 2**31, "int32 cannot hold 2147483648"),
        ("int64", np.uint64(2**63), "int64 cannot hold 9223372036854775808"),
        ("bool", 2, "bool cannot hold 2"),
    ],
)
def test_an_operand_never_wraps_around(dtype, operand, message):
    with pytest.raises(ty.DTypeError, match=f"equal 'y': {message}"):
        ty.equal(ty.tensor("x", (2,), dtype), operand, name="y")
