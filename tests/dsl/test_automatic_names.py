"""Automatic names collide and shift. No layer gets another's weights on that account."""

import itertools

import numpy as np
import pytest
from comparing import assert_close
from networks import noise

import tilery as ty

X = noise(8, 4)
ADVICE = "Give the layers names"
_marks = itertools.count(1)


def dense(x, features=4, **options):
    """Its weights are like no other layer's."""
    mark = next(_marks)
    return ty.dense(
        x, weight=noise(features, x.shape[1], seed=mark), bias=noise(features, seed=mark), **options
    )


def source(handle="x"):
    return ty.tensor(handle, X.shape)


def heads(sizes=(2, 2)):
    h = ty.relu(dense(source(), 8))
    return [dense(h, size) for size in sizes]


def chain(*steps):
    """A number is a dense layer of that width."""
    h = source()
    for step in steps:
        h = dense(h, step) if isinstance(step, int) else step(h)
    return h


def session_of(*results):
    return ty.compile(ty.Graph(*results), modes=["RESIZE_DEFER"])


def trainer_of(*results):
    loss = sum(
        (ty.loss(node, "mse", labels=1.0) for node in results[1:]), ty.loss(results[0], "mse", labels=1.0)
    )
    return ty.compile(ty.training_graph(loss, ty.Adam(0.05)), modes=["RESIZE_DEFER"])


def assert_holds(session, *results):
    """The session has the weights of these nodes' graph, in order."""
    wanted = [node.value for node in ty.Graph(*results).parameters.values()]
    np.testing.assert_equal(list(session.parameters.values()), wanted)


def assert_refuses(session, given):
    before = session.parameters
    with pytest.raises(ty.ArgumentError, match=ADVICE):
        session.reload(given)
    np.testing.assert_equal(session.parameters, before)


@pytest.fixture(params=["session", "checkpoint", "export"])
def carried(request, tmp_path):
    """A trainer as it is, or after a trip through a file."""

    def carry(trainer):
        if request.param == "checkpoint":
            trainer.save(tmp_path / "run.tilery")
            return ty.compile(ty.Graph.load(tmp_path / "run.tilery"), modes=["RESIZE_DEFER"])
        if request.param == "export":
            trainer.export(tmp_path / "run.so")
            return ty.load(tmp_path / "run.so")
        return trainer.clone()

    return carry


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("compiled_first", [True, False])
def test_each_head_gets_what_it_learned(compiled_first, order, carried):
    nodes, labels = heads(), (1.0, -5.0)
    sessions = [ty.compile(ty.Graph(node)) for node in nodes if compiled_first]
    first, second = (ty.loss(nodes[n], "mse", labels=labels[n]) for n in order)
    trainer = ty.compile(ty.training_graph(first + second, ty.Adam(0.05)))
    ty.fit(trainer, [X] * 300)
    for session, label in zip(sessions or [ty.compile(ty.Graph(n)) for n in nodes], labels, strict=True):
        session.reload(carried(trainer))
        assert next(iter(session.run(X).values())).mean() == pytest.approx(label, abs=0.1)


def test_a_head_goes_back_to_its_trainer():
    first, second = heads()
    session, trainer = session_of(second), trainer_of(first, second)
    session.reload({"dense_3.bias": [7, 8]})
    for given in (session, session.parameters, dict(session.variables.items())):
        clone = trainer.clone()
        clone.reload(given)
        assert clone.parameters["dense_3_2.bias"].tolist() == [7, 8]
        np.testing.assert_array_equal(clone.parameters["dense_3.bias"], first.filter.parameters["bias"].value)


def test_an_optimizers_state_follows_its_layer():
    first, second = heads()
    alone, both = trainer_of(second), trainer_of(first, second)
    alone.resize(), alone.run(X)
    both.reload(alone.variables)
    states = [name for name in alone.variables if name.startswith("dense_3.weight.")]
    for name in states:
        assert both.variables[name.replace("dense_3", "dense_3_2")].any() and not both.variables[name].any()
    assert len(states) == 2


def test_one_head_never_gets_the_others_weights():
    first, second = heads()
    sessions = session_of(first), session_of(second)
    assert_refuses(sessions[1], sessions[0])  # it may be the first, built again
    assert_refuses(sessions[1], sessions[0].parameters)
    trainer = trainer_of(first, second)
    sessions[1].reload(sessions[0])  # which is now known to share just the first layer
    assert_holds(sessions[1], second)
    assert_refuses(sessions[1], {name: trainer.parameters[name] for name in sessions[1].parameters})
    sessions[1].reload({name: array.copy() for name, array in sessions[0].parameters.items()})
    assert_holds(sessions[1], first)


def test_heads_of_two_sizes_share_their_trunk():
    sessions = [session_of(node) for node in heads((2, 3))]
    sessions[0].reload({"dense_1.bias": np.ones(8)})
    sessions[1].reload(sessions[0])
    assert sessions[1].parameters["dense_1.bias"].tolist() == [1] * 8


@pytest.mark.parametrize(
    "build",
    [
        lambda: [chain(4, ty.relu, 4, ty.relu, 4)],
        heads,
        lambda: [ty.add(*(dense(ty.relu(node), 2) for node in heads()))],
    ],
)
def test_a_graph_built_again_matches(build, carried):
    old, new = build(), build()
    session = session_of(*new)
    session.reload(carried(trainer_of(*old)))
    assert_holds(session, *old)


def test_a_head_built_again_alone(carried):
    assert_refuses(session_of(heads()[1]), carried(trainer_of(*heads())))
    old, session = heads((2, 3)), session_of(heads((2, 3))[1])
    session.reload(carried(trainer_of(*old)))
    assert_holds(session, old[1])


def test_twins_built_again_and_listed_in_another_order():
    assert_refuses(session_of(*reversed(heads())), session_of(*heads()))


def test_towers_are_told_apart_by_their_inputs():
    old, new = ([dense(source(handle)) for handle in "ab"] for _ in range(2))
    session = session_of(*reversed(new))
    session.reload(session_of(*old))
    assert_holds(session, *reversed(old))


def test_heads_are_told_apart_by_the_named_layers_before_them():
    left, right = (session_of(dense(dense(source(), name=name), 2)) for name in ("left", "right"))
    assert_refuses(left, right)


def dropout(h):
    return ty.dropout(h, 0.5)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ((4, dropout, 4, 4), (4, 4, 4)),
        ((4, 4, 4), (dropout, 4, 4, 4)),
        ((4, ty.relu, 4), (4, ty.tanh, 4)),
    ],
)
def test_changes_that_leave_no_doubt(theirs, ours):
    old = chain(*theirs)
    for given in (session_of(old), session_of(old).parameters):
        session = session_of(chain(*ours))
        session.reload(given)
        assert_holds(session, old)


def test_the_start_of_a_network_matches():
    old, session = chain(4, 4, 4, 2), session_of(chain(4, 4))
    session.reload(session_of(old))
    assert_holds(session, old.filter.sources[0].filter.sources[0])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ((4, 4), (4, 4, 4)),
        ((4, 4, 2), (4, 4, 4, 2)),
        ((4, 4, 4), (ty.relu, 4, 4, 4)),
        ((4, 4, lambda h: dense(h, 2, name="y")), (4, 4, 4, lambda h: dense(h, 2, name="y"))),
    ],
)
def test_an_inserted_or_removed_layer_is_refused(one, other, carried):
    for theirs, ours in ((one, other), (other, one)):
        given = carried(trainer_of(chain(*theirs)))
        assert_refuses(session_of(chain(*ours)), given)
        assert_refuses(session_of(chain(*ours)), given.parameters)


def test_a_loaded_trainer_takes_its_own_layers(tmp_path):
    first, second = heads()
    session, trainer = session_of(second), trainer_of(first, second)
    trainer.export(tmp_path / "run.so")
    session.reload({"dense_3.bias": [7, 8]})
    loaded = ty.load(tmp_path / "run.so")
    loaded.reload(session), trainer.reload(session)
    np.testing.assert_equal(loaded.parameters, trainer.parameters)


def test_trainable_constants_are_layers_too():
    x, (a, b) = source(), (ty.constant(np.full(4, value)) for value in (1.0, 2.0))
    a.trainable = b.trainable = True
    session, both = session_of(x * b), session_of(x * a, x * b)
    both.reload({b.handle: np.full(4, 5)})
    session.reload(both)
    assert session.parameters["constant"].tolist() == [5] * 4


def test_a_graph_keeps_its_handles_when_a_later_one_renames_its_nodes():
    first, second, third = heads((2, 2, 2))
    graph = ty.Graph(second, third)
    ty.Graph(first, second, third)
    assert [node.handle for node in (first, second, third)] == ["dense_3", "dense_3_3", "dense_3_2"]
    assert graph["dense_3"] is graph["dense_3_3"] is second and graph["dense_3_2"] is third
    assert graph["dense_3.bias"] is second.filter.parameters["bias"]
    second.handle = "mine"
    assert "dense_3" not in graph


def test_gradients_are_renamed_with_their_nodes():
    first, second = heads()
    graph = ty.training_graph(ty.reduce_sum(second))
    by_hand = [
        node.filter.gradient(ty.constant(np.full((8, 2), n + 1.0)), "bias")
        for n, node in enumerate((first, second))
    ]
    out = ty.compile(ty.Graph(first, second, *by_hand)).run(X)
    assert (out["dense_3.bias.grad"].tolist(), out["dense_3_2.bias.grad"].tolist()) == ([8, 8], [16, 16])
    session = ty.compile(graph)
    assert list(session.run(X))[1:] == [f"{name}.grad" for name in session.parameters]
    assert_close(session.peek(f"{second.handle}.grad", X), np.ones((8, 2)))


def test_a_twin_that_is_drawn_later_starts_apart():
    x = source()
    first, second = ty.dense(x, 2), ty.dense(x, 2)
    early = session_of(second).parameters
    both = session_of(first, second).parameters
    np.testing.assert_array_equal(both["dense_1_2.weight"], early["dense_1.weight"])
    assert not np.array_equal(both["dense_1.weight"], both["dense_1_2.weight"])
