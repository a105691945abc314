"""GPUs with no SIMD-group matrices, and Macs with no Metal compiler."""

import json
import os
import pickle

import numpy as np
import pytest
from comparing import assert_close
from convolutions import draw_case, random_knobs
from depth import first_of
from guarded import as_choices
from networks import assert_runs_right, noise, small_graph
from paths import DATA

import tilery as ty
from tilery.cli import main, self_test
from tilery.runtime.metal import device as devices
from tilery.runtime.metal import remote
from tilery.runtime.metal.bundle_files import manifest_checksum
from tilery.runtime.metal.emulation import EmulatedDriver
from tilery.runtime.metal.probe import has_simd_groups
from tilery.runtime.workers.jobs import JOB_VERSION
from tilery.schedules.gpu import tiles
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.tuning import records

BASIC, X = {"kind": "metal-emulated", "thread_warp_size": 1}, noise(1, 3, 8, 12)


class Refusing(EmulatedDriver):
    """Raises as TVM's runtime does, for source that has a certain word."""

    def __init__(self, word=b"simd"):
        super().__init__()
        self.word = word

    def load(self, serialized):
        if self.word in serialized:
            raise RuntimeError("cannot get state: for function k")
        return super().load(serialized)


class Wide(EmulatedDriver):
    """Its matrices compile, and a SIMD group is not where the kernels expect it."""

    def load(self, serialized):
        return super().load(
            serialized.replace(b"t / 32 * 64", b"t / 64 * 64").replace(b"ushort)16", b"ushort) 8")
        )


@pytest.fixture
def gpu(monkeypatch):
    def install(driver):
        device = devices.Device(lambda name, *given: getattr(driver, name)(*given), False)
        monkeypatch.setattr(devices, "local_device", lambda _: device)
        return device

    return install


@pytest.mark.parametrize(
    ("make", "able"),
    [
        (EmulatedDriver, True),
        (lambda: Refusing(b"simdgroup"), False),
        (lambda: Refusing(b"shuffle"), False),
        (Wide, False),
    ],
)
def test_the_probe(make, able, gpu):
    assert has_simd_groups(gpu(make())) is able


def test_a_session_gets_tiled_kernels_that_its_gpu_can_run(gpu):
    gpu(Refusing())
    session = ty.compile(small_graph(), target="metal")
    assert_runs_right(session, X)
    assert session.target == "metal" and "no SIMD-group matrices" in session.target_reason
    assert sum(step.schedule.startswith("register tiles") for step in session.kernels) == 2


def test_a_gpu_that_compiles_nothing_is_refused_or_left(gpu):
    gpu(Refusing(b"kernel"))
    with pytest.raises(
        ty.UnsupportedError, match=r"cannot compile and run even a simple kernel.*cannot get state"
    ):
        ty.compile(small_graph(), target="metal")
    assert_runs_right(ty.compile(small_graph(), target="metal", modes=["BACKEND_AUTO"]), X)


def test_a_server_outlives_a_kernel_that_its_gpu_refuses(monkeypatch):
    driver = Refusing()
    monkeypatch.setattr(remote, "_driver", lambda _: driver)

    def call(method, *arguments):
        value, error = pickle.loads(remote.serve(pickle.dumps((JOB_VERSION, False, method, arguments))))
        if error:
            raise error
        return value

    assert not has_simd_groups(devices.Device(call, False, "a server"))


@pytest.mark.parametrize("seed", first_of(range(4), 1))
@pytest.mark.parametrize("kind", ["direct", "matmul", "transposed"])
def test_convolutions_match_float64(kind, seed, monkeypatch):
    random = np.random.default_rng([seed, len(kind), 1])
    monkeypatch.setattr(
        records, "chooser", lambda _: as_choices(random_knobs(METAL.basic, random, algorithm="tiled"))
    )
    result, inputs, wanted = draw_case(kind, random)
    session = ty.compile(ty.Graph(result), target=BASIC, workspaces=ty.WorkspaceManager.no_workspaces())
    assert_close(session.run(inputs)[result.handle], wanted)
    assert any(step.schedule.startswith("register tiles") for step in session.kernels)


@pytest.mark.parametrize(
    ("target", "method"), [(BASIC, "register tiles"), ("metal-emulated", "SIMD-group matrices")]
)
def test_every_tile(target, method, monkeypatch):
    """Each product is a little less than one tile, and is given that one."""

    def choice(definition):
        rows, columns = definition.output.shape
        return (("tile", f"{rows + 1}x{columns + 1}"),)

    monkeypatch.setattr(records, "chooser", lambda _: as_choices(choice))
    a, b = noise(128, 21), noise(21, 128, seed=1)
    sides = [(rows - 1, columns - 1) for rows, columns in tiles.TILES]
    inputs = {f"a{m}": a[:m] for m, _ in sides} | {f"b{n}": b[:, :n] for _, n in sides}
    nodes = {name: ty.tensor(name, array.shape) for name, array in inputs.items()}
    session = ty.compile(ty.Graph(*(nodes[f"a{m}"] @ nodes[f"b{n}"] for m, n in sides)), target=target)
    for (m, n), found in zip(sides, session.run(inputs).values(), strict=True):
        assert_close(found, a[:m].astype(np.float64) @ b[:, :n])
    assert {step.schedule for step in session.kernels} == {
        f"{method}, tile {m}×{n}×16" for m, n in tiles.TILES
    }


@pytest.mark.parametrize("seed", first_of(range(4), 2))
def test_reductions_give_the_same_bits_as_with_shuffles(seed, monkeypatch):
    x = noise(*(int(n) for n in np.random.default_rng(seed).permutation([2, 3, 20, 300])))
    node, results = ty.tensor("x", x.shape), []
    graph = ty.Graph(*(ty.reduce_sum(node, axes) for axes in [(0,), (3,), (1, 2), (0, 1, 2, 3)]))
    for target in (BASIC, "metal-emulated"):
        knobs = random_knobs(METAL, np.random.default_rng(seed))
        monkeypatch.setattr(records, "chooser", lambda _, knobs=knobs: as_choices(knobs))
        results.append(ty.compile(graph, target=target).run(x))
    np.testing.assert_equal(*results)
    assert_close(list(results[0].values())[2], x.astype(np.float64).sum((1, 2)))


def test_a_bundle_has_a_basic_dispatch_for_each_of_its_own(tmp_path):
    graph = ty.training_graph(ty.loss(small_graph()["y"], "mse", labels="t", name="loss"), ty.SGD(0.1))
    ty.compile(graph, {"x": (1, 3, 8, 12)}).export(tmp_path / "m.metal")
    manifest = json.loads((tmp_path / "m.json").read_text())
    full, basic = (
        [d | {"function": ""} for d in manifest[key]] for key in ("dispatches", "basic_dispatches")
    )
    assert full == basic and manifest["dispatches"] != manifest["basic_dispatches"]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_bundle_from_any_machine_runs_on_it(line_end, gpu, tmp_path):
    session, path = ty.compile(small_graph(), X.shape), tmp_path / "m.metal"
    session.export(path)
    path.write_bytes(path.read_bytes().replace(b"\n", line_end))
    gpu(Refusing())
    loaded = ty.load(path)
    for own in (loaded, loaded.clone()):
        assert_close(own.run(X)["y"], session.run(X)["y"])


def test_an_older_bundle_runs_or_is_refused_by_name(gpu, tmp_path):
    ty.compile(small_graph(), X.shape).export(tmp_path / "m.metal")
    manifest = json.loads((tmp_path / "m.json").read_text())
    del manifest["basic_dispatches"]
    (tmp_path / "m.json").write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}))
    gpu(Refusing())
    with pytest.raises(ty.UnsupportedError, match=r"no SIMD-group matrices.*export it again"):
        ty.load(tmp_path / "m.metal")
    (y,) = ty.load(DATA / "bundle_v1.metal").run(X).values()
    np.testing.assert_array_equal(y, 2 * np.maximum(X, 0) + 1)


@pytest.fixture
def xcrun_alone(tmp_path, monkeypatch):
    """As on a Mac with only the command line tools."""
    script = tmp_path / "bin" / "xcrun"
    script.parent.mkdir()
    script.write_text("#!/bin/sh\necho 'xcrun: error: unable to find utility \"metal\"' >&2\nexit 72\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)


def test_with_no_compiler_a_metallib_is_refused_and_the_source_runs(xcrun_alone, gpu, tmp_path):
    gpu(EmulatedDriver())
    session = ty.compile(small_graph(), X.shape, target="metal")
    with pytest.raises(ty.ToolchainError, match=r"(?s)compiler is not installed.*Xcode.*m\.metal is written"):
        session.export(tmp_path / "m.metallib")
    np.testing.assert_equal(ty.load(tmp_path / "m.metal").run(X), session.run(X))


def test_the_doctor_tells_what_a_mac_lacks(xcrun_alone, gpu, capsys):
    gpu(Refusing())
    assert main(["doctor", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)["metal"]
    assert (facts["device"], facts["simdgroup_matrix"], facts["metal_compiler"]) == ("metal", False, False)
    assert "compiler is not installed" in self_test._export(".metallib", {"target": "metal"})
