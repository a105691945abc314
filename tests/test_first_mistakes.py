"""The message for each of a newcomer's mistakes says what to change."""

import pickle
import re

import numpy as np
import pytest
from networks import noise, small_graph
from PIL import Image

import tilery as ty
from tilery import zoo
from tilery.dsl import habits

X, PICTURE = noise(1, 3, 16, 16), Image.new("RGB", (16, 16))
NODE = ty.image("x", channels=3)


def nhwc_model():
    x = ty.transpose(ty.tensor("x", (1, 16, 16, 3)), (0, 3, 1, 2))
    return ty.Graph(ty.conv(x, 4, kernel=3))


def trainer():
    return ty.compile(ty.training_graph(ty.loss(small_graph()["y"], "mse", labels="t"), ty.SGD(0.1)))


def run(inputs):
    return ty.compile(small_graph()).run(inputs)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: ty.compile(small_graph(), (1, 16, 16, 3)), "transpose(0, 3, 1, 2)"),
        (lambda: ty.tune(small_graph(), (1, 16, 16, 3), budget_s=5), "transpose(0, 3, 1, 2)"),
        (lambda: ty.compile(nhwc_model(), X.shape), "transpose(0, 2, 3, 1)"),
        (lambda: ty.compile(nhwc_model()).run(X), "transpose(0, 2, 3, 1)"),
        (lambda: run(noise(16, 16, 3)), "ty.load_image(picture)"),
        (lambda: run(PICTURE), "ty.load_image(picture)"),
        (lambda: run("photo.jpg"), "ty.load_image(path)"),
        (lambda: ty.compile(small_graph(), PICTURE), "ty.load_image(picture).shape"),
        (lambda: ty.compile(small_graph(), X), "pass its .shape"),
        (lambda: ty.compile("model.onnx"), "ty.from_onnx('model.onnx')"),
        (lambda: ty.tune("model.tilery", budget_s=1), "ty.Graph.load('model.tilery')"),
        (lambda: ty.compile("model.pt"), "ty.from_torch(module, example)"),
        (lambda: ty.from_torch("model.onnx", X), "ty.from_onnx('model.onnx')"),
        (lambda: ty.conv(ty.image("x", 3), 8, kernel_size=3), "no argument 'kernel_size'; it takes x, chan"),
        (lambda: ty.training_graph(small_graph()), "ty.loss(graph['y'], ...)"),
        (lambda: ty.Adam(iter([X]), lr=0.1), "write ty.Adam(lr)"),
        (lambda: ty.fit(trainer(), (X, X)), "as in [(inputs, labels)]"),
        (lambda: run(X)[0], "with the keys ['y']"),
        (lambda: ty.to_image(run(X)), "with the keys ['y']; pass one"),
        (lambda: run(X)["Y"], "no output is named 'Y'; there is 'y'"),
        (lambda: run(X)["c1"], "graph['c1'].export = True before compile, or call session.peek('c1'"),
        (lambda: ty.compile(zoo.unet(), (1, 3, 100, 100)), "96×96 or 112×112 would work, as multiples of 16"),
        (lambda: run([X, X]), "np.concatenate(batches)"),
        (lambda: run([X[0], X[0, :, 1:]]), "resize them to one shape"),
        (lambda: run(["a.jpg", "b.jpg"]), "ty.load_image(path)"),
        (lambda: run(NODE), "a node has no values"),
        (lambda: run({NODE: X}), "give its handle, 'x'"),
        (lambda: run(X).argmax(), "pick an output first"),
        (lambda: np.argmax(run(X)), "with the keys ['y']; pass NumPy one"),
        (lambda: trainer()(X, X), "write session(x=..., t=...)"),
        (lambda: trainer().eval(), "no attribute 'eval'; there is no such switch"),
        (lambda: trainer().to("cuda"), "ty.compile chooses the device"),
        (lambda: trainer().load_state_dict({}), "session.reload(state_dict)"),
        (lambda: small_graph()(X), "session = ty.compile(graph)"),
        (lambda: small_graph().run(X), "ty.compile(graph).run(inputs)"),
        (lambda: ty.Adam().zero_grad(), "is a whole training step"),
        (lambda: ty.cat, "ty.concat(nodes, axis)"),
        (lambda: ty.reshape(NODE, 1, -1), "takes only x, shape; several sizes or axes go in one tuple"),
        (lambda: NODE.view(-1), "ty.reshape(node, shape)"),
        (lambda: len(NODE), "node.shape[0]"),
        (lambda: NODE.__setitem__(0, 1), "ty.where"),
    ],
)
def test_advice(mistake, advice):
    with pytest.raises(ty.TileryError, match=re.escape(advice)):
        mistake()


@pytest.mark.parametrize(
    ("reader", "name", "right"),
    [
        (ty.load, "m.onnx", "ty.from_onnx("),
        (ty.Graph.load, "m.onnx", "ty.from_onnx("),
        (ty.from_onnx, "m.tilery", "ty.Graph.load("),
        (ty.from_onnx, "m.so", "ty.load("),
        (ty.from_onnx, "m.onnx", None),
    ],
)
def test_a_file_for_another_function_names_that_one(reader, name, right, tmp_path):
    (tmp_path / name).write_text("something else")
    with pytest.raises(ty.GraphError) as raised:
        reader(tmp_path / name)
    assert f"open it with {right}" in str(raised.value) if right else "open it" not in str(raised.value)


def test_advice_is_for_absent_names_and_gives_present_ones():
    owners = {"NODE": NODE, "GRAPH": small_graph(), "SESSION": trainer(), "OPTIMIZER": ty.SGD(0.1)}
    for table, owner in (owners | {"RESULTS": run(X), "PACKAGE": ty}).items():
        for name, advice in getattr(habits, table).items():
            assert not hasattr(owner, name)
            assert set(re.findall(r"\bty\.(\w+)", advice)) <= set(ty.__all__)
        with pytest.raises(AttributeError, match=r"has no attribute 'other'$"):
            _ = owner.other


def test_a_session_is_called_like_a_module():
    session = ty.compile(small_graph())
    assert np.array_equal(session(X), session.run(X)["y"])
    a, b = ty.tensor("self", (1,)), ty.tensor("out", (1,))
    difference, product = ty.compile(ty.Graph(b - a, a * b))(self=[2], out=[5])
    assert (difference, product) == (3, 10)


def test_results_are_still_a_dict(tmp_path):
    results = run(X)
    assert results.get("c1") is None
    assert type(pickle.loads(pickle.dumps(results))) is dict
    np.save(tmp_path / "results.npy", results)
    assert list(np.load(tmp_path / "results.npy", allow_pickle=True).item()) == ["y"]
    with pytest.raises(KeyError):
        results["c1"]
