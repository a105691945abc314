"""`memory_limit=` on Metal, whose loops over tiles the host unrolls."""

import json

import numpy as np
import pytest
from comparing import assert_close
from depth import first_of, thorough
from local_graphs import LAYERS, around
from networks import noise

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
