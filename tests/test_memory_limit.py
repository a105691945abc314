"""`memory_limit=` and `max_shapes=`: results equal those with no limit, and plans stay within it."""

import os

import numpy as np
import pytest
from comparing import assert_close
from depth import first_of, one_in, thorough
from local_graphs import LAYERS, WHOLE, around, draw_local_graph
from random_graphs import pick

import tilery as ty
from tilery import SessionMode as Mode
from tilery.cli.entry import main
from tilery.dsl.filters.resizing import COORDINATES, ROUNDINGS, Resize
from tilery.schedules.passes.limits.locality import links

SEEDS = range(*map(int, os.environ.get("TILERY_RANDOM_LIMITS", "6").split(":")))
TOLERANCE = 2e-4
OWN = [Mode.INPUT_USER]


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def least_for(graph, shape, **keywords):
    with pytest.raises(ty.MemoryLimitError, match="the least that can be reached") as refusal:
        ty.compile(graph, shape, memory_limit=1, **keywords)
    assert f"{refusal.value.least_bytes} bytes" in str(refusal.value)
    return refusal.value.least_bytes


def assert_same(session, plain, x, limit, tolerance=TOLERANCE):
    found, wanted = session.run(x), plain.run(x)
    assert session.plan.total_bytes <= limit and session.reserved_bytes <= limit
    assert found.keys() == wanted.keys()
    for handle in wanted:
        assert_close(found[handle], wanted[handle], tolerance)


def limited(graph, shape, share, **keywords):
    """A session with that share of the plan, one with no limit, and the limit."""
    plain = ty.compile(graph, shape, **{"modes": OWN, "threads": 2} | keywords)
    limit = int(plain.plan.total_bytes * share)
    return (
        ty.compile(graph, shape, memory_limit=limit, **{"modes": OWN, "threads": 2} | keywords),
        plain,
        limit,
    )


def chain(depth=4, width=16):
    h = ty.image("x", 3)
    for number in range(depth):
        h = ty.relu(ty.conv(h, width, 3, padding=1, name=f"conv{number}"), name=f"act{number}")
    return ty.Graph(ty.conv(h, 2, 1, name="y"))


@pytest.mark.parametrize("name", first_of(sorted(LAYERS, key=lambda name: "norm" not in name), 2))
def test_tiles_pass_through_each_local_layer(name):
    x = noise((1, 3, 131, 150))
    session, plain, limit = limited(around(LAYERS[name]), x.shape, 0.3)
    assert any("layer" in loop.nodes for loop in session.plan.savings.tiled)
    assert_same(session, plain, x, limit)


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_a_resize_reads_nothing_spoilt_for_what_its_tile_owns(coordinates):
    random = np.random.default_rng(0)
    for _ in range(40):
        n, m, spoilt = (int(random.integers(*bounds)) for bounds in ((150, 600), (150, 600), (0, 4)))
        mode = pick(random, ["nearest", "linear", "cubic"])
        op = Resize((None, None, m), (None,) * 3, mode, coordinates, pick(random, ROUNDINGS), n % 2 == 0)
        (link,) = links(op, 2, (1, 1, m), [(1, 1, n)], {})
        (before, after), (old, new) = link.margins(spoilt, spoilt), link.ratio.as_integer_ratio()
        assert old <= 64
        for cut in range(1, (m - before - after) // new):
            ((*_, (first, _)),) = op.input_box(((0, 1), (0, 1), (cut * new + before, m)), (1, 1, n))
            ((*_, (_, end)),) = op.input_box(((0, 1), (0, 1), (0, m - cut * new - after)), (1, 1, n))
            assert first >= cut * old + spoilt and end <= n - cut * old - spoilt


@pytest.mark.parametrize("is_open", first_of([True, False], 1))
def test_tiles_pass_through_align_corners(is_open):
    graph, largest = around(LAYERS["align corners"]), (1, 3, 101, 90)
    keywords = {"max_shapes": largest} if is_open else {}
    plain = ty.compile(graph, largest, modes=OWN)
    limit = plain.plan.total_bytes // 4
    session = ty.compile(
        graph, (1, 3, 20, 20) if is_open else largest, modes=OWN, memory_limit=limit, **keywords
    )
    for shape in [(1, 3, 77, 89), largest][not is_open :]:
        assert_same(session, plain, noise(shape), limit)
    assert any("layer" in loop.nodes for loop in session.plan.savings.tiled)
    assert all(step.source and step.metal_source for step in session.kernels)


@pytest.mark.parametrize("name", first_of(WHOLE, 1))
def test_a_layer_that_needs_an_axis_whole_gets_it(name):
    graph, x = around(WHOLE[name]), noise((1, 3, 61, 70))
    plain, least = ty.compile(graph, x.shape, modes=OWN), least_for(graph, x.shape, modes=OWN)
    assert least < plain.plan.total_bytes
    assert_same(ty.compile(graph, x.shape, modes=OWN, memory_limit=least), plain, x, least)


@pytest.mark.parametrize("seed", first_of(SEEDS, 2))
@one_in(2)
def test_random_graphs_under_random_limits(seed):
    random = np.random.default_rng(seed)
    graph = draw_local_graph(random)
    modes = [Mode(2 * pair + int(random.integers(2))) for pair in (0, 1, 2, 5)]
    modes += [Mode.CODEGEN_DISABLE] * (random.random() < 0.15)
    shape = (pick(random, [1, 1, 3]), graph.inputs[0].shape[1], *map(int, random.integers(60, 110, 2)))
    smaller = (*shape[:2], *(int(random.integers(30, size)) for size in shape[2:]))
    keywords = {"modes": modes, "threads": int(random.integers(1, 4))}
    if is_open := seed % 3 == 1:
        keywords["max_shapes"] = shape
    first = smaller if is_open else shape
    plain, least = ty.compile(graph, first, **keywords), least_for(graph, first, **keywords)
    plain.resize(shape)
    limit = int(least + (plain.plan.total_bytes - least) * pick(random, [0, 0.1, 0.4, 0.9]))
    session = ty.compile(graph, first, memory_limit=limit, **keywords)
    for size in [shape, smaller, (*shape[:2], shape[2] - 1, shape[3] - 3)][: 1 + 2 * is_open]:
        assert_same(session, plain, noise(size, seed), limit)


def test_tiles_match_pytorch():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.ReflectionPad2d(2), nn.Conv2d(3, 16, 5), nn.InstanceNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(16, 3, 4, 2, 1)),
    ).eval()
    x = noise((1, 3, 97, 123))
    session, _, _ = limited(ty.from_torch(model, (torch.from_numpy(x),)), None, 0.25)
    (found,) = session.run(x).values()
    assert_close(found, model.double()(torch.from_numpy(x).double()).detach().numpy(), 2e-5)


def test_the_plan_says_what_was_done_and_more_tiles_take_no_more_steps():
    graph, shape = chain(), (1, 3, 300, 300)
    (few, plain, _), (many, _, _) = (limited(graph, shape, share) for share in (0.4, 0.06))
    (a,), (b,) = few.plan.savings.tiled, many.plan.savings.tiled
    assert a.name == "y" and "conv2" in a.nodes and b.tiles > 5 * a.tiles
    assert len(few.kernels) == len(many.kernels)
    assert 1 < few.plan.savings.slowdown < many.plan.savings.slowdown
    assert plain.flops < few.flops < many.flops < 2 * plain.flops
    assert f"y: {a.tiles} tiles" in repr(few.plan) and "tiles" in few.plan._repr_html_()
    assert "take_tile" in few.stages["fit_to_budget"] and "fit_to_budget" not in plain.stages
    assert all(step.source and step.metal_source for step in few.kernels)


def test_a_limit_that_is_met_anyway_changes_nothing():
    session, plain, _ = limited(chain(2), (1, 3, 20, 20), 1)
    assert session.plan.buffers == plain.plan.buffers and not session.plan.savings.rows()


def test_a_batch_is_split_through_attention():
    tokens = ty.dense(ty.tensor("x", (7, 40, 8)), 32)
    heads = [ty.transpose(ty.reshape(ty.dense(tokens, 32), (7, 40, 2, 16)), (0, 2, 1, 3)) for _ in range(3)]
    mixed = ty.reshape(ty.transpose(ty.attention(*heads), (0, 2, 1, 3)), (7, 40, 32))
    graph = ty.Graph(ty.reduce_mean(ty.dense(ty.layer_norm(mixed + tokens), 64), 1))
    session, plain, limit = limited(graph, None, 0.4, threads=1)
    assert any(step.schedule.startswith("attention") for step in session.kernels)
    assert_same(session, plain, noise((7, 40, 8)), limit)


def test_the_limit_holds_through_resizes_modes_reloads_and_clones():
    x = noise((1, 3, 90, 101))
    session, plain, limit = limited(chain(2), x.shape, 0.4, modes=[*OWN, Mode.MEMORY_CACHE])
    for mode in (Mode.INPUT_INSIDE, Mode.OUTPUT_INSIDE):
        session.set_mode(mode)
        assert_same(session, plain, x, limit)
    for each in (session, plain):
        each.reload({"conv1.weight": noise((16, 16, 3, 3))})
    assert_same(session.clone(), plain, x, limit)
    assert_close(session.peek("act0", x), plain.peek("act0", x), TOLERANCE)
    assert_same(session, plain, noise((1, 3, 9, 9)), limit)
    with pytest.raises(ty.MemoryLimitError, match="INPUT_USER would keep the inputs out"):
        session.resize((1, 3, 400, 400))
    assert session.shapes == {"x": (1, 3, 9, 9)}


@thorough
def test_an_export_with_open_sizes_keeps_the_limit(tmp_path):
    graph, largest = around(lambda a: ty.instance_norm(ty.conv(a, 16, 3, stride=2))), (2, 3, 201, 180)
    plain = ty.compile(graph, (1, 3, 32, 32), modes=OWN, max_shapes=largest)
    plain.resize(largest)
    limit = plain.plan.total_bytes // 5
    session = ty.compile(graph, (1, 3, 32, 32), modes=OWN, max_shapes=largest, memory_limit=limit)
    compiled = session.kernels_compiled
    shapes = [largest, (1, 3, 200, 179), (2, 3, 77, 180), (1, 3, 8, 9)]
    for shape in shapes:
        assert_same(session, plain, noise(shape), limit)
    assert session.kernels_compiled == compiled
    session.export(tmp_path / "tiled.so")
    library = ty.load(tmp_path / "tiled.so")
    library.set_mode(Mode.INPUT_USER)
    for shape in shapes:
        assert_close(library.run(noise(shape))["y"], plain.run(noise(shape))["y"], TOLERANCE)
        assert library.plan.total_bytes <= limit


def trainer(norm):
    """It has no kink, at which rounding would send two runs apart."""
    h = ty.image("x", 3)
    for number in range(8):
        h = ty.conv(h, 16, 3, padding=1, name=f"conv{number}")
        h = ty.dropout(ty.silu(norm(h)), 0.1, seed=number)
    return ty.training_graph(ty.reduce_mean(h * h, name="loss"), ty.SGD(0.05, momentum=0.9))


@pytest.mark.parametrize("norm", first_of([ty.batch_norm, ty.instance_norm, ty.identity], 1))
@thorough
def test_training_recomputes_and_learns_the_same(norm):
    x = noise((4, 3, 40, 40))
    session, plain, limit = limited(trainer(norm), x.shape, 0.6)
    assert session.plan.savings.recomputed and not session.plan.savings.tiled
    for _ in range(3):
        assert_same(session, plain, x, limit)
    for name, wanted in plain.parameters.items():
        np.testing.assert_allclose(session.parameters[name], wanted, atol=1e-5)


def branches():
    """Built in an order that holds every wide tensor at once."""
    x = ty.image("x", 3)
    wide = [ty.conv(x, 32, 3, padding=1, name=f"wide{number}") for number in range(4)]
    sums = [ty.conv(h, 2, 3, padding=1) for h in wide]
    late = [ty.conv(h, 2, 1) * sums[-1] for h in wide]
    return ty.Graph(ty.concat([*sums, *late], name="y"))


def test_without_loops_it_recomputes_and_says_why_it_does_not_tile():
    x, keywords = noise((1, 3, 24, 24)), {"passes": [lambda module: module]}
    session, plain, limit = limited(branches(), x.shape, 0.7, modes=[], **keywords)
    assert session.plan.savings.postponed or session.plan.savings.recomputed
    assert_same(session, plain, x, limit)
    with pytest.raises(ty.MemoryLimitError, match="nothing is tiled with passes="):
        ty.compile(branches(), x.shape, memory_limit=100, **keywords)


@thorough
@pytest.mark.parametrize("kind", ["16bit", "8bit", "float16", "counted"])
def test_other_kinds_of_graph_are_tiled_too(kind):
    graph, x = chain(3), noise((1, 3, 120, 131))
    if kind == "8bit":
        graph = ty.quantize(graph, [x], tolerance=1)
    elif kind == "float16":
        graph.format, x = "float16", x.astype(np.float16)
    elif kind == "counted":
        graph = ty.Graph(ty.nonzero(ty.max_pool(graph.results[0], 16) > 0.2))
    session, plain, limit = limited(graph, x.shape, 0.3, precision=kind if kind == "16bit" else "float32")
    assert session.plan.savings.tiled
    assert_same(session, plain, x, limit, 2e-2 if kind in ("16bit", "float16") else TOLERANCE)


@pytest.mark.parametrize("limit", [0, -5, "1 GiB", True, float("nan"), float("inf")])
def test_a_limit_must_be_a_positive_number(limit):
    with pytest.raises(ty.ArgumentError, match="memory_limit must be a positive number of bytes"):
        ty.compile(chain(1), memory_limit=limit)


def test_tuning_is_refused_under_a_limit_that_calls_for_tiles():
    with pytest.raises(ty.UnsupportedError, match="a memory_limit that calls for tiles"):
        ty.compile(chain(2), (1, 3, 300, 300), tune=1, memory_limit=4 * 10**6)


@thorough
def test_tuning_works_under_a_limit_that_leaves_layers_whole(tmp_path):
    x, keywords = noise((4, 3, 64, 64)), {"modes": OWN, "threads": 1}
    plain = ty.compile(trainer(ty.identity), x.shape, **keywords)
    limit, records = int(plain.plan.total_bytes * 0.7), tmp_path / "records"
    session = ty.compile(
        trainer(ty.identity), x.shape, tune=3, records=records, memory_limit=limit, **keywords
    )
    assert session.plan.savings.recomputed and records.exists()
    assert_same(session, plain, x, limit)


def test_the_command_line_takes_a_limit(tmp_path, capsys):
    chain(2).save(model := tmp_path / "chain.tilery")
    assert main(["plan", str(model), "--shape", "1x3x90x101", "--memory-limit", "0.5MiB"]) == 0
    assert "tiles of" in capsys.readouterr().out
    assert main(["plan", str(model), "--shape", "1x3x90x101", "--memory-limit", "1kb"]) != 0
    assert "memory_limit is 1000 bytes" in capsys.readouterr().err


def test_max_shapes_opens_the_axes_that_differ_even_if_declared(tmp_path):
    graph = ty.Graph(ty.conv(ty.tensor("x", (1, 3, 8, 8)), 4, 3, name="y"))
    session = ty.compile(graph, config=ty.SessionConfig(max_shapes={"x": (4, 3, 8, 8)}))
    compiled, x = session.kernels_compiled, noise((3, 3, 8, 8))
    wanted = ty.compile(graph, x.shape).run(x)["y"]
    assert_close(session.run(x)["y"], wanted)
    assert session.kernels_compiled == compiled
    with pytest.raises(ty.ShapeError, match="axis 2 is declared as 8"):
        session.run(noise((1, 3, 9, 8)))
    session.resize((1, 3, 8, 8))
    session.export(tmp_path / "open.so")
    assert_close(ty.load(tmp_path / "open.so").run(x)["y"], wanted)


@pytest.mark.parametrize(
    ("shapes", "keywords", "error", "message"),
    [
        (None, {}, ty.ShapeError, "needs the shape of input 'x' in `shapes` too"),
        ((1, 3, 20, 8), {}, ty.ShapeError, r"exceeds \(2, 3, 16, 16\)"),
        ((1, 3, 8, 8), {"modes": [Mode.RESIZE_CHECK]}, ty.ArgumentError, "RESIZE_CHECK would thaw"),
    ],
)
def test_max_shapes_that_cannot_hold_are_refused(shapes, keywords, error, message):
    with pytest.raises(error, match=message):
        ty.compile(chain(1), shapes, max_shapes=(2, 3, 16, 16), **keywords)
