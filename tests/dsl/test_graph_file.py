"""`graph.save` and `Graph.load`."""

import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from comparing import assert_close
from onnx_models import model, random, run
from paths import DATA

import tilery as ty
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.neurons import Neuron

VERSION_1 = DATA / "graph_v1.tilery"


def network():
    x = ty.image("x", channels=2, format="float16", export=True)
    h = ty.instance_norm(ty.conv(x, 3, 3, padding=1, name="c"), epsilon=1e-3, name="norm")
    h.export = h.stop_gradient = h.filter.state.export = h.filter.state.synchronize = True
    h.allocator, h.handle = "persistent", "renamed"
    h = ty.conv(x, weight=ty.Graph(h)["c.weight"], bias=False, padding=1) + ty.clip(h, 0) * 2
    y = ty.reshape(ty.elementwise(lambda v: v * ty.tanh(v), h), (x.shape[0], -1), name="y")
    x.handle = "photo"
    return ty.Graph(y, format="float16")


@pytest.fixture
def path(tmp_path):
    network().save(tmp_path / "g.tilery")
    return tmp_path / "g.tilery"


def test_a_round_trip_is_exact(path):
    before, after = network(), ty.Graph.load(path)
    assert (list(before), before.format) == (list(after), after.format)
    for handle in before:
        for flag in ("export", "synchronize", "stop_gradient", "format", "allocator", "shape"):
            assert getattr(before[handle], flag, None) == getattr(after[handle], flag, None)
    assert {k: p.value.tobytes() for k, p in before.parameters.items()} == {
        k: p.value.tobytes() for k, p in after.parameters.items()
    }
    assert after["renamed"].filter.epsilon == 1e-3
    x = {"photo": random(2, 2, 4, 5).astype(np.float16)}
    assert run(before, x)["y"].tobytes() == run(after, x)["y"].tobytes()


def test_an_imported_graph_keeps_its_inputs_and_shape_arithmetic(tmp_path):
    text = "(float[1] idle, float[1,4] x) => (float[?,?] y) { s = Shape(x) y = Expand(__metadata__, s) }"
    ty.from_onnx(model(text, __metadata__=np.float32(2))).save(tmp_path / "g")
    graph = ty.Graph.load(tmp_path / "g")
    assert [node.handle for node in graph.inputs] == ["idle", "x"]
    assert run(graph, {"idle": random(1), "x": random(2, 1)})["y"].tolist() == [[2], [2]]


def test_a_data_source_is_stored_as_its_present_values(tmp_path):
    source = SimpleNamespace(gamma=[1, 2], beta=[0, 0])
    graph = ty.Graph(ty.instance_norm(ty.image("x", 2), data_source=source, name="n"))
    source.gamma = [3, 4]
    graph.save(tmp_path / "g")
    assert ty.Graph.load(tmp_path / "g")["n.gamma"].value.tolist() == [3, 4]


def test_a_session_saves_the_graph_that_it_was_compiled_from(tmp_path):
    h = ty.conv(ty.image("x", 2), 3, 1, name="c")
    graph, x = ty.Graph(ty.relu(h + 1, name="y")), random(1, 2, 3, 3)
    h.export = np.True_
    session = ty.compile(graph)
    graph.format, h.export, h.filter.name = "unorm8", False, "renamed"
    session.save(tmp_path / "g")
    found, wanted = run(ty.Graph.load(tmp_path / "g"), {"x": x}), session.run(x)
    assert {h: a.tobytes() for h, a in found.items()} == {h: wanted[h].tobytes() for h in ("y", "c")}


def test_version_1_still_loads():
    """The file holds relu(2x - 1) by a convolution, instance norm with gamma 3, a square and a reshape."""
    found = run(ty.Graph.load(VERSION_1), {"x": np.float32([[[[0, 1]]]])})
    assert_close(found["features"], np.float32([[[[0, 1]]]]))
    assert_close(found["y"], np.float32([[9, 9]]), 1e-4)


def rewrite(path, change):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, change(metadata))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda m: m | {"tilery.version": "2"}, ty.UnsupportedError, "format version 2.* up to 1"),
        (lambda m: {}, ty.GraphError, "holds no Tilery graph"),
        (lambda m: m | {"tilery.graph": "{"}, ty.GraphError, "is damaged"),
        (lambda m: m | {"tilery.graph": json.dumps({"nodes": [{}]})}, ty.GraphError, "is damaged"),
        (lambda m: {k: v.replace('"Clip"', '"Popen"') for k, v in m.items()}, ty.UnsupportedError, "'Popen'"),
    ],
)
def test_files_that_cannot_be_trusted(path, change, error, message):
    rewrite(path, change)
    with pytest.raises(error, match=message):
        ty.Graph.load(path)


def test_truncated_and_missing_files(path):
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ty.GraphError, match="truncated"):
        ty.Graph.load(path)
    with pytest.raises(ty.FileError, match="cannot read"):
        ty.Graph.load(path.with_name("other"))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ty.FileError, match="No space left"):
        ty.Graph(ty.relu(ty.image("x"))).save(path)
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


def test_python_code_is_refused_by_name(tmp_path):
    class Mine(Neuron):
        pass

    with pytest.raises(ty.UnsupportedError, match="node 'y': a Mine cannot be stored"):
        ty.Graph(apply(Mine(), ty.image("x"), name="y")).save(tmp_path / "g")
    y = ty.relu(ty.image("x"), name="y")
    y.allocator = np.empty
    with pytest.raises(ty.UnsupportedError, match="node 'y': an allocator that is a function"):
        ty.Graph(y).save(tmp_path / "g")
    session = ty.compile(ty.Graph(y))
    with pytest.raises(ty.UnsupportedError, match="node 'y': an allocator that is a function"):
        session.save(tmp_path / "g")
