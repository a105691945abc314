"""Under RELEASE, a batch is split unasked where that keeps activations in the cache."""

import numpy as np
import pytest
from comparing import assert_close
from depth import thorough
from local_graphs import draw_local_graph

import tilery as ty
from tilery.schedules.cpu.machine import host
from tilery.schedules.passes.limits import caching, tasks
from tilery.schedules.tuning import keys, records

SHAPE = (24, 4, 96, 96)
"""Each wide tensor takes 27 MiB, which is far beyond any core's cache, and each image of it 1.1 MiB."""
KEYWORDS = {"modes": ["RELEASE"], "threads": 1}


def light(middle=ty.identity):
    h = ty.image("x", 4)
    for number in range(3):
        h = ty.relu(ty.conv(h, 32, 1), name=f"wide{number}")
        h = middle(ty.max_pool(h, 3, 1, 1))
    return ty.Graph(ty.max_pool(ty.conv(h, 4, 1), 4, name="y"))


def planned(graph, shape=SHAPE, **keywords):
    """The savings, with no kernel compiled."""
    engine = ty.compile(
        graph, shape, **KEYWORDS | keywords | {"modes": [*keywords.get("modes", ["RELEASE"]), "RESIZE_DEFER"]}
    )._engine
    shapes = engine.sizing.kernel_shapes(engine.shapes)
    lowering = engine.lowering(engine.snapshot, shapes, engine.machine, engine.modes)
    return lowering.program(engine.manager, engine.sizing.sizes(engine.shapes)).savings


@pytest.fixture(scope="module")
def case():
    graph, x = light(), np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    whole = ty.compile(graph, SHAPE, threads=1)
    return graph, x, whole.run(x)["y"], whole.plan


def test_a_light_network_runs_a_few_images_at_a_time(case):
    graph, x, wanted, whole = case
    session = ty.compile(graph, SHAPE, **KEYWORDS)
    plan = session.plan
    assert plan.savings.for_cache and plan.savings.slowdown < 1 and not whole.savings.rows()
    assert all(loop.tiles * loop.shape[0] == SHAPE[0] for loop in plan.savings.tiled)
    assert plan.total_bytes < whole.total_bytes / 2
    assert "To stay in the cache" in repr(plan) and "tiled for the cache" in plan._repr_html_()
    assert "take_tile" in session.stages["tile_for_cache"] and "take_tile" not in session.ir.script()
    assert_close(session.run(x)["y"], wanted)

    session.set_mode("DEBUG")
    seen = {}
    session.run(x, after=lambda arrays, info: seen.update({h: a.shape for h, a in arrays.items()}))
    assert seen["wide1"] == (24, 32, 96, 96) and not session.plan.savings.rows()


@thorough
def test_exports_peeks_reloads_and_limits_go_with_it(case, tmp_path):
    graph, x, wanted, whole = case
    session = ty.compile(graph, SHAPE, memory_limit=whole.total_bytes // 2, **KEYWORDS)
    assert session.plan.savings.for_cache
    session.export(tmp_path / "split.so")
    library = ty.load(tmp_path / "split.so", threads=1)
    assert library.plan.total_bytes <= whole.total_bytes // 2
    np.testing.assert_array_equal(library.run(x)["y"], session.run(x)["y"])
    assert_close(ty.compile(graph, SHAPE, **KEYWORDS).peek("y", x), wanted)
    session.reload({name: 0 * value for name, value in session.parameters.items()})
    assert not session.clone().run(x)["y"].any()
    limit = session.plan.total_bytes - 1
    tight = ty.compile(graph, SHAPE, memory_limit=limit, **KEYWORDS)
    assert tight.plan.total_bytes <= limit and not tight.plan.savings.for_cache
    assert_close(tight.run(x)["y"], wanted)


@thorough
def test_a_layer_that_mixes_the_images_gets_them_all(case):
    graph, x = light(lambda h: ty.softmax(h, axis=0)), case[1]
    assert_close(ty.compile(graph, SHAPE, **KEYWORDS).run(x)["y"], ty.compile(graph, SHAPE).run(x)["y"])


@pytest.mark.parametrize(
    ("shape", "keywords"),
    [
        ((1, 4, 480, 480), {}),
        ((24, 4, 8, 8), {}),
        (SHAPE, {"passes": [lambda module: module]}),
        (SHAPE, {"modes": ["RELEASE", "CODEGEN_DISABLE"]}),
        pytest.param(SHAPE, {"max_shapes": (32, 4, 96, 96)}, marks=thorough),
        pytest.param(SHAPE, {"target": "metal-emulated"}, marks=thorough),
    ],
)
def test_elsewhere_layers_stay_whole(shape, keywords):
    assert not planned(light(), shape, **keywords).rows()


@thorough
def test_layers_that_compute_much_or_train_stay_whole():
    assert not planned(ty.zoo.resnet18(), (32, 3, 224, 224)).rows()
    assert not planned(ty.training_graph(ty.reduce_mean(light()["y"]), ty.SGD(0.1))).rows()


def test_tuned_layers_stay_whole(case, monkeypatch):
    steps = ty.compile(case[0], SHAPE, threads=1)._engine.execution.planned.program.steps
    step = next(step for step in steps if step.code.schedule.choice)
    tuned = {keys.workload_of(step.definition): step.code.schedule.choice}
    monkeypatch.setattr(records, "choices", lambda *_: tuned)
    assert not planned(case[0]).rows()


@thorough
@pytest.mark.parametrize("seed", [1, 2, 13])
def test_random_graphs_in_a_tiny_cache(seed, monkeypatch):
    monkeypatch.setattr(caching, "REACH", 2**17 / host(1).cache_bytes)
    for module in (caching, tasks):
        monkeypatch.setattr(module, "BYTE_COST", 1000)
    random = np.random.default_rng(seed)
    graph = draw_local_graph(random)
    x = random.standard_normal((6, graph.inputs[0].shape[1], 40, 43), np.float32)
    session = ty.compile(graph, x.shape, **KEYWORDS)
    found, wanted = session.run(x), ty.compile(graph, x.shape, threads=1).run(x)
    assert session.plan.savings.for_cache
    for handle in wanted:
        assert_close(found[handle], wanted[handle], 2e-4)
