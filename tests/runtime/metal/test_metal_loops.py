"""The loops that the host unrolls on Metal: those over tiles, and those of recurrent layers."""

import json

import numpy as np
import pytest
from comparing import assert_close
from depth import first_of, thorough
from local_graphs import LAYERS, around
from networks import noise
from onnx_models import model

import tilery as ty
from tilery.runtime.metal import bundle

EMULATED = "metal-emulated"


def chain(middle=ty.relu):
    h = middle(ty.conv(ty.image("x", 1), 32, 3, padding=1, name="first"))
    return ty.Graph(ty.conv(h, 1, 3, padding=1, name="y"))


def limited(graph, shape, share=0.4, **keywords):
    limit = int(ty.compile(graph, shape, target=EMULATED, **keywords).plan.total_bytes * share)
    session = ty.compile(graph, shape, target=EMULATED, memory_limit=limit, **keywords)
    assert session.plan.savings.tiled and session.plan.total_bytes <= limit
    return session


def test_tiles_share_their_kernels_in_runs_callbacks_profiles_and_exports(tmp_path, monkeypatch):
    graph, x = chain(), noise(1, 1, 37, 45)
    session, wanted, seen = limited(graph, x.shape), ty.compile(graph).run(x)["y"], []
    (loop,) = session.plan.savings.tiled
    assert_close(session.run(x)["y"], wanted)
    assert_close(session.run(-x, after=lambda _, step: seen.append(step.name))["y"], session.run(-x)["y"], 0)
    assert seen.count("y.next") == loop.tiles > 1
    dispatches = session.profile(x).dispatches
    assert sum(dispatch.step == "y.next" for dispatch in dispatches) == loop.tiles

    session.export(tmp_path / "m.metal")
    manifest = json.loads((tmp_path / "m.json").read_text())
    assert manifest["arena_bytes"] <= session.plan.total_bytes
    assert len(manifest["dispatches"]) == len(dispatches)
    assert_close(ty.load(tmp_path / "m.metal", target=EMULATED).run(x)["y"], wanted)
    monkeypatch.setattr(bundle, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(ty.UnsupportedError, match="too many for a manifest"):
        session.export(tmp_path / "m.metal")


@thorough
@pytest.mark.parametrize("middle", [ty.instance_norm, lambda h: h * ty.global_avg_pool(h)])
def test_statistics_take_a_pass_of_their_own(middle):
    graph, x = chain(middle), noise(2, 1, 41, 37)
    session = limited(graph, x.shape, 0.2)
    assert len(session.plan.savings.tiled) == 2
    assert_close(session.run(x)["y"], ty.compile(graph).run(x)["y"], 2e-4)


@thorough
def test_the_tiles_follow_an_open_size():
    graph, largest = chain(), (1, 1, 60, 50)
    limit = ty.compile(graph, largest, target=EMULATED).plan.total_bytes // 3
    session = ty.compile(graph, (1, 1, 9, 9), target=EMULATED, max_shapes=largest, memory_limit=limit)
    for x in (noise(*largest), noise(1, 1, 9, 11), noise(1, 1, 47, 33)):
        assert_close(session.run(x)["y"], ty.compile(graph).run(x)["y"])
        assert session.plan.total_bytes <= limit


@thorough
def test_tiles_in_16_bits():
    graph, x = chain(), noise(1, 1, 57, 45)
    found = limited(graph, x.shape, 0.6, precision="16bit").run(x)["y"]
    np.testing.assert_allclose(found, ty.compile(graph).run(x)["y"], atol=5e-3)


@pytest.mark.parametrize("name", first_of(sorted(LAYERS), 0))
def test_tiles_pass_through_each_local_layer(name):
    graph, x = around(LAYERS[name]), noise(1, 3, 67, 75)
    assert_close(limited(graph, x.shape, 0.5).run(x)["y"], ty.compile(graph).run(x)["y"], 2e-4)


@thorough
def test_a_recurrent_layer_takes_any_length_and_exports(tmp_path):
    graph = ty.Graph(*ty.lstm(ty.tensor("x", (None, 2, 5)), 6, reverse=True, name="y"))
    session, plain = ty.compile(graph, (3, 2, 5), max_shapes=(9, 2, 5), target=EMULATED), ty.compile(graph)
    for x in (noise(1, 2, 5), noise(7, 2, 5)):
        found, watched, wanted = session.run(x), session.run(x, after=lambda *_: None), plain.run(x)
        for handle in wanted:
            assert_close(found[handle], wanted[handle])
            np.testing.assert_array_equal(watched[handle], found[handle])
    session.export(tmp_path / "m.metal")
    assert_close(ty.load(tmp_path / "m.metal", target=EMULATED).run(x)["y"], wanted["y"])


@thorough
def test_a_scan_within_a_scan_swaps_its_states():
    text = """(float[3,4,2] x, float[2] a, float[2] b) => (float[2] p, float[2] q, float[3,4,2] y) {
        p, q, y = Scan<num_scan_inputs=1, body=outer(float[2] a1, float[2] b1, float[4,2] rows)
                => (float[2] a2, float[2] b2, float[4,2] outs) {
            a2, b2, outs = Scan<num_scan_inputs=1, body=inner(float[2] u, float[2] v, float[2] row)
                    => (float[2] u2, float[2] v2, float[2] out) {
                u2 = Identity(v)  v2 = Add(u, row)  out = Mul(u, row)
            }>(a1, b1, rows)
        }>(a, b, x)
    }"""
    inputs = {"x": noise(3, 4, 2), "a": noise(2, seed=1), "b": noise(2, seed=2)}
    u, v, outs = inputs["a"], inputs["b"], []
    for row in inputs["x"].reshape(-1, 2):
        outs.append(u * row)
        u, v = v, u + row
    found = ty.compile(ty.from_onnx(model(text)), target=EMULATED).run(inputs)
    for handle, wanted in zip("pqy", (u, v, np.reshape(outs, (3, 4, 2))), strict=True):
        assert_close(found[handle], wanted)


def test_a_loop_whose_turns_depend_on_data_is_refused():
    text = """(int64 n, float[2] a) => (float[2] y) {
        y = Loop<body=turn(int64 i, bool c, float[2] u) => (bool d, float[2] v) {
            d = Identity(c)  v = Add(u, u)
        }>(n, , a)
    }"""
    with pytest.raises(ty.UnsupportedError, match=r"the loop 'y.*' is not supported on metal.*need a CPU"):
        ty.compile(ty.from_onnx(model(text)), target=EMULATED)
