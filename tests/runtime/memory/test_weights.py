"""Weights are held once: their sources lie in private files, and sessions share the packed ones."""

import gc
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from comparing import assert_close
from onnx_models import model, random

import tilery as ty
from tilery.dsl import formats, mapped

X, WEIGHT = random(2, 512), random(512, 512)
TEXT = "(float[N,512] x) => (float[N,512] y) { y = MatMul(x, w) }"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(autouse=True)
def _needs_a_disk():
    if not mapped.is_mapped(formats.frozen_array(WEIGHT)):
        pytest.skip("no temporary folder is on a local disk with room")


def compiled():
    return ty.compile(ty.from_onnx(model(TEXT, w=WEIGHT)), X.shape)


def resident_kib(array):
    """Of the mapping that starts with it, or None if there is none."""
    address = array if isinstance(array, int) else array.ctypes.data
    entry = Path("/proc/self/smaps").read_text().partition(f"\n{address:x}-")[2]
    return int(entry.partition("Rss:")[2].split()[0]) if "(deleted)" in entry.partition("\n")[0] else None


@pytest.mark.parametrize("external", [False, True])
def test_the_file_may_change_or_go(external, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    onnx.save(model(TEXT, w=WEIGHT), folder / "model.onnx", save_as_external_data=external)
    graph = ty.from_onnx(folder / "model.onnx")
    session = ty.compile(graph, X.shape)
    y = session.run(X)["y"]
    assert_close(y, X @ WEIGHT, 1e-5)
    for path in folder.iterdir():
        path.write_bytes(b"\xff" * 100)
    assert np.array_equal(session.parameters["w"], WEIGHT)
    shutil.rmtree(folder)
    session.save(tmp_path / "saved")
    session.close()
    for source in (graph, ty.Graph.load(tmp_path / "saved")):
        with ty.compile(source) as again:
            assert np.array_equal(again.run(X)["y"], y)


@on_linux
def test_a_source_takes_no_memory_once_it_is_packed(tmp_path):
    session = compiled()
    session.run(X)
    assert resident_kib(session.parameters["w"]) == 0
    session.reload({"w": -WEIGHT})
    session.save(tmp_path / "saved")
    source = session.parameters["w"]
    assert resident_kib(source) == 0
    assert_close(session.run(X)["y"], -X @ WEIGHT, 1e-5)
    session.close()
    assert np.array_equal(source, -WEIGHT) and resident_kib(source) > 0
    address = source.ctypes.data
    del source
    gc.collect()
    assert resident_kib(address) is None


def test_the_plan_says_what_is_resident():
    plan = compiled().plan
    assert plan.mapped_bytes == WEIGHT.nbytes <= plan.packed_bytes < 1.1 * WEIGHT.nbytes
    assert plan.parameter_bytes == plan.mapped_bytes + plan.packed_bytes
    assert plan.resident_bytes - plan.total_bytes - plan.packed_bytes == plan.code_bytes > 0
    assert "1.00 MiB left in files" in str(plan)


def test_a_weight_that_runs_read_as_it_is_counts_as_resident():
    session = ty.compile(ty.Graph(ty.add(ty.tensor("x", WEIGHT.shape), ty.parameter("w", WEIGHT), name="y")))
    assert np.array_equal(session.run(WEIGHT)["y"], 2 * WEIGHT)
    assert session.plan.mapped_bytes == 0


def test_clones_shapes_and_sessions_share_packed_weights():
    graph = ty.from_onnx(model(TEXT, w=WEIGHT))
    first, second = (ty.compile(graph, (rows, 512)) for rows in (8, 16))
    (packed,) = first._engine.execution.weights
    first.resize((16, 512))
    for session in (first, first.clone(), second):
        assert session._engine.execution.weights[0] is packed
    second.reload({"w": -WEIGHT})
    x = random(16, 512)
    assert_close(first.run(x)["y"], -second.run(x)["y"], 1e-6)


@pytest.mark.parametrize("obstacle", ["unwanted", "missing", "nearly full", "tmpfs", "too many"])
def test_without_a_disk_weights_stay_in_memory(obstacle, monkeypatch, tmp_path):
    if obstacle == "tmpfs" and not os.path.ismount("/dev/shm"):
        pytest.skip("there is no /dev/shm")
    folders = {"unwanted": "memory", "missing": tmp_path / "missing", "tmpfs": "/dev/shm"}
    monkeypatch.setenv("TILERY_WEIGHTS_DIR", str(folders.get(obstacle, tmp_path)))
    monkeypatch.setattr(mapped, "SPARE_DISK_BYTES", 2**62 * (obstacle == "nearly full"))
    monkeypatch.setattr(mapped, "MOST_MAPPINGS", 2**20 * (obstacle != "too many"))
    session = compiled()
    assert session.plan.mapped_bytes == 0
    assert_close(session.run(X)["y"], X @ WEIGHT, 1e-5)


def test_a_write_that_fails_half_way_leaves_the_array_in_memory():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (WEIGHT.nbytes // 2, limits[1]))
    try:
        array = formats.frozen_array(WEIGHT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not mapped.is_mapped(array) and np.array_equal(array, WEIGHT)


@on_linux
def test_a_mapped_array_leaves_no_name_and_no_descriptor(monkeypatch, tmp_path):
    monkeypatch.setenv("TILERY_WEIGHTS_DIR", str(tmp_path))
    descriptors = len(os.listdir("/proc/self/fd"))
    arrays = [formats.frozen_array(WEIGHT) for _ in range(8)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors and not os.listdir(tmp_path)
    assert all(np.array_equal(array, WEIGHT) for array in arrays)


def test_a_mapped_array_is_read_only_and_its_views_are_copied_rightly():
    array = formats.frozen_array(WEIGHT.astype(np.float64))
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    assert np.array_equal(pickle.loads(pickle.dumps(array)), WEIGHT)
    assert np.shares_memory(formats.frozen_array(array.ravel()), array)
    for view in (array.T, array[::-1], array[100:]):
        copy = formats.frozen_array(view)
        assert copy.flags.c_contiguous and np.array_equal(copy, view)
