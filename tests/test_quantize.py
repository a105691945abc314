"""`ty.quantize` and `tilery quantize`."""

import itertools
import json
import os

import numpy as np
import pytest
import torch
from comparing import relative_rms
from depth import first_of
from networks import noise
from PIL import Image
from random_graphs import draw_graph

import tilery as ty
from tilery.cli import main
from tilery.dsl.snapshot import take_snapshot
from tilery.quantizing import batches as reading
from tilery.schedules.cpu.machine import describe
from tilery.schedules.known_values import assuming
from tilery.schedules.lowering import lower

SEEDS = int(os.environ.get("TILERY_RANDOM_GRAPHS", "8"))


def network():
    x = ty.image("x", 3)
    hidden = ty.relu(ty.batch_norm(ty.conv(x, 16, 3, padding=1, name="first")))
    mixed = ty.conv(hidden, 16, 3, padding=1, groups=16, name="depthwise")
    total = ty.conv(mixed, 16, 1, bias=False, name="<b>second") + hidden
    return ty.Graph(ty.dense(ty.flatten(ty.global_avg_pool(total)), 10, name="y"))


def images(count, seed=0, size=12):
    return [noise(2, 3, size, size, seed=seed + n) for n in range(count)]


def error_of(quantized, graph, batches):
    found, wanted = ([*map(ty.compile(g).run, batches)] for g in (quantized, graph))
    return max(
        relative_rms(*(np.concatenate([r[h].ravel() for r in rs]) for rs in (found, wanted)))
        for h in quantized.report.errors
    )


@pytest.fixture(scope="module")
def done():
    graph = network()
    return graph, ty.quantize(graph, iter(images(4)))


def test_layers_use_integers_and_the_error_is_as_reported(done):
    graph, small = done
    assert {row.name: row.bits for row in small.report.layers} == {
        "first": 8,
        "depthwise": 32,
        "<b>second": 8,
        "y": 8,
    }
    assert "no faster in 8 bits" in str(small.report)
    assert sum(" in int" in step.schedule for step in ty.compile(small, (1, 3, 12, 12)).kernels) == 3
    assert 0 < small.report.errors["y"] == pytest.approx(error_of(small, graph, images(4)), rel=1e-3)
    assert error_of(small, graph, images(2, seed=9, size=20)) < 0.05


def test_a_cpu_without_vnni_multiplies_its_bytes(done):
    machine = describe({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}, threads=1)
    snapshot, arrays, _ = take_snapshot(done[1])
    program = lower(assuming(snapshot, arrays, "float32"), {"x": (1, 3, 12, 12)}, machine, True)
    assert sum("vpmaddubsw" in machine.listing(step.code, frozenset()) for step in program.steps) == 3


def test_the_given_graph_is_untouched(done):
    graph, small = done
    assert list(graph) == list(network())
    assert not set(graph.nodes()) & set(small.nodes())


def test_it_saves_exports_and_runs_on_metal(done, tmp_path):
    small, x = done[1], images(1)[0]
    session = ty.compile(small, x.shape)
    wanted = session.run(x)["y"]
    small.save(tmp_path / "small.tilery")
    session.export(tmp_path / "small.so")
    for other in (ty.compile(ty.Graph.load(tmp_path / "small.tilery")), ty.load(tmp_path / "small.so")):
        np.testing.assert_array_equal(other.run(x)["y"], wanted)
    for options in ({"target": "metal-emulated"}, {"precision": "16bit"}):
        assert relative_rms(ty.compile(small, **options).run(x)["y"], wanted) < 2e-2


def test_views_keep_names_as_text(done):
    for page in (done[1]._repr_html_(), done[1].report._repr_html_()):
        assert "&lt;b&gt;second" in page and "<b>second" not in page and "3 of 4 layers in 8 bits" in page


def test_outlier_channels_are_tamed():
    sizes = np.float32([300, *[1] * 31])
    graph = ty.Graph(ty.dense(ty.tensor("x", (None, 32)), weight=noise(16, 32) / sizes))
    small = ty.quantize(graph, [noise(256, 32) * sizes], 0.02)
    assert error_of(small, graph, [noise(64, 32, seed=1) * sizes]) < 0.03


def test_near_copies_do_not_vouch_for_channels_that_seldom_fire():
    random = np.random.default_rng(0)
    scenes = np.where(random.random((10, 1, 256)) < 0.2, 1, 0.02) * random.uniform(0.5, 1, (10, 1, 256))
    crops = [(scene * random.uniform(0.95, 1, (1, 256))).astype(np.float32) for scene in scenes.repeat(4, 0)]
    graph = ty.Graph(ty.dense(ty.tensor("x", (1, 256)), 32, name="y"))
    assert error_of(ty.quantize(graph, crops[:24]), graph, crops[24:]) < 0.02


def test_biases_make_up_for_rounded_weights():
    """Every weight but the first is 0.4 of a step, and so is lost."""
    weight = np.full((4, 64), 0.4 / 127, np.float32)
    weight[:, 0] = 1
    graph = ty.Graph(ty.dense(ty.tensor("x", (None, 64)), weight=weight, bias=False, name="y"))
    x = 5 + noise(200, 64) / 100
    found, wanted = (ty.compile(g).run(x)["y"] for g in (ty.quantize(graph, [x]), graph))
    assert abs(found.mean() - wanted.mean()) < 0.02


def test_only_the_harmful_layer_is_spared():
    """Its result is a small difference between two large inputs."""
    x, eye = ty.tensor("x", (None, 16)), np.eye(8, dtype=np.float32)
    difference = ty.dense(x, weight=np.hstack([eye, -eye]), bias=False, name="delicate")
    graph = ty.Graph(ty.dense(ty.relu(ty.dense(difference, 16, name="plain")), 4, name="y"))
    common = 100 * noise(128, 8)
    small = ty.quantize(graph, [np.hstack([common + noise(128, 8, seed=1), common])], 0.03)
    assert [(row.name, row.bits) for row in small.report.layers] == [("delicate", 32), ("plain", 8), ("y", 8)]
    assert small.report.layers[0].harm > 0.1 > 0.03 >= small.report.errors["y"]


@pytest.mark.parametrize("seed", first_of(range(SEEDS), 2))
def test_random_graphs_keep_the_tolerance(seed):
    graph = draw_graph(np.random.default_rng(seed))
    for node in graph.nodes():
        if isinstance(node, ty.ImageNode):
            node.allocator = "temporary"
    channels = graph.inputs[0].shape[1]
    batches = [{"x": torch.tensor(noise(2, channels, 9, 8))}, noise(1, channels, 6, 11)]
    assert error_of(ty.quantize(graph, batches, 0.03), graph, batches) <= 0.03


def with_nan():
    batches = images(3)
    batches[2][1, 0, 3, 3] = np.nan
    return batches


@pytest.mark.parametrize(
    ("batches", "tolerance", "error", "message"),
    [
        ([], 0.05, ty.ArgumentError, "at least one batch"),
        (with_nan(), 0.05, ty.ArgumentError, "batch 2.*input 'x' holds NaN"),
        (images(1), 1e-7, ty.ArgumentError, "tolerance of 1e-07 cannot be met: even the least harmful layer"),
        (images(1), 0, ty.ArgumentError, "tolerance must be a positive number"),
        (images(1)[0], 0.05, ty.DTypeError, "iterable of inputs"),
        ([noise(2, 4, 5, 5)], 0.05, ty.ShapeError, "batch 0"),
    ],
)
def test_bad_arguments_are_refused(batches, tolerance, error, message):
    with pytest.raises(error, match=message):
        ty.quantize(network(), batches, tolerance)


def test_other_graphs_are_refused(done):
    x = ty.image("x", 3)
    with pytest.raises(ty.ArgumentError, match="no convolution or dense layer"):
        ty.quantize(ty.Graph(ty.relu(x)), images(1))
    with pytest.raises(ty.ArgumentError, match="quantized already"):
        ty.quantize(done[1], images(1))
    with pytest.raises(ty.ArgumentError, match="the input of 'y' holds NaN"):
        ty.quantize(ty.Graph(ty.conv(ty.sqrt(x), 4, 1, name="y")), images(1))
    with pytest.raises(ty.UnsupportedError, match="not one that trains"):
        ty.quantize(
            ty.training_graph(ty.loss(ty.conv(x, 4, 1), "mse", labels="target"), ty.SGD(0.1)), images(1)
        )


def test_batches_that_never_end_are_refused(monkeypatch):
    monkeypatch.setattr(reading, "MOST_BYTES", 10**5)
    with pytest.raises(ty.MemoryLimitError, match="a few dozen"):
        ty.quantize(network(), itertools.repeat(images(1)[0]))


@pytest.mark.parametrize("runs", [3, 8, 11])
def test_an_interrupt_leaves_the_graph_usable(runs, monkeypatch):
    graph, x, counts = network(), images(1)[0], itertools.count()
    wanted = ty.compile(graph).run(x)["y"]

    def tick(_):
        if next(counts) == runs:
            raise KeyboardInterrupt

    monkeypatch.setattr(reading.Runner, "tick", tick)
    with pytest.raises(KeyboardInterrupt):
        ty.quantize(graph, images(2))
    np.testing.assert_array_equal(ty.compile(graph).run(x)["y"], wanted)


def test_the_command_takes_a_folder_as_people_keep_it(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network().save("model.tilery")
    for name in ("photos/cats", "photos/.thumbnails", "empty"):
        os.makedirs(name)
    for number, name in enumerate(["a.PNG", "cats/b.jpeg", "cats/ж c.webp"]):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (9 + number, 12, 3), np.uint8)).save(
            f"photos/{name}"
        )
    for name in (".DS_Store", "._a.PNG", "labels.txt", ".thumbnails/a.png", "Thumbs.db"):
        (tmp_path / "photos" / name).write_text("junk")
    assert (
        main(["quantize", "model.tilery", "photos", "--shape", "1x3x8x8", "-o", "small.tilery", "--json"])
        == 0
    )
    data = json.loads(capsys.readouterr().out)
    assert (data["images"], [layer["bits"] for layer in data["layers"]]) == (3, [8, 32, 8, 8])
    assert "first.weight_codes" in ty.Graph.load("small.tilery")
    (tmp_path / "photos" / "broken.jpg").write_text("junk")
    for folder, output, message in [
        ("empty", "b.tilery", "holds no images"),
        ("absent", "b.tilery", "is not a folder"),
        ("photos", "b.tilery", "broken.jpg"),
        ("photos", "b.onnx", "must end in .tilery"),
        ("photos", "model.tilery", "model.tilery"),
    ]:
        assert main(["quantize", "model.tilery", folder, "-o", output]) != 0
        assert message in capsys.readouterr().err
