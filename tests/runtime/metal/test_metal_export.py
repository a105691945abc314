"""Metal bundles, and the `.metallib` that Apple's tools make of them."""

import ctypes
import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
from comparing import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import noise, small_graph, small_reference
from paths import DATA

import tilery as ty
from tilery.cli import main
from tilery.runtime.metal import modules
from tilery.runtime.metal.bundle_instance import Bundle
from tilery.runtime.metal.emulation import EmulatedModule

EMULATED, X = "metal-emulated", noise(1, 3, 8, 12)
VERSION_1 = DATA / "bundle_v1.metal"
"""Twice the ReLU of (1, 3, 8, 12), plus 1. It is never written again."""

XCRUN = f"""#!{sys.executable}
import os, pathlib, sys
with open(os.environ["XCRUN_LOG"], "a") as log:
    print(*sys.argv[1:], file=log)
tool, source = sys.argv[3], pathlib.Path(sys.argv[-3]).read_bytes()
if os.environ.get("XCRUN_FAILS") == tool:
    sys.exit("error: planted in " + tool)
if os.environ.get("XCRUN_FAILS") != "quietly":
    pathlib.Path(sys.argv[-1]).write_bytes((b"MTLB" if tool == "metallib" else b"") + source)
"""


@pytest.fixture(scope="module")
def session():
    return ty.compile(small_graph(export=True), {"x": X.shape})


@pytest.fixture(scope="module")
def exported(session, tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "my model.metal"
    session.export(path, target="metal")
    return path


@pytest.fixture
def xcrun(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "xcrun").write_text(XCRUN)
    (tmp_path / "bin" / "xcrun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("XCRUN_LOG", str(tmp_path / "bin" / "log"))
    return tmp_path / "bin" / "log"


def test_a_bundle_runs_from_its_manifest_alone(session, exported):
    """As the manual tells a Swift program to."""
    manifest, source = json.loads(exported.with_suffix(".json").read_text()), exported.read_bytes()
    assert source.count(b"#include") == 1
    buffers = {"arena": np.zeros(manifest["arena_bytes"], np.uint8)}
    buffers["weights"] = np.fromfile(exported.with_suffix(".weights"), np.uint8)

    def array(port):
        return np.ndarray(port["shape"], port["dtype"], buffers["arena"], port["offset"])

    array(manifest["inputs"][0])[...] = X
    counts = {d["function"]: (len(d["bindings"]), len(d["constants"])) for d in manifest["dispatches"]}
    functions = {name: modules.Function(n, n + more, source) for name, (n, more) in counts.items()}
    module = EmulatedModule(modules.serialize(functions))
    for dispatch in manifest["dispatches"]:
        bindings = dispatch["bindings"]
        starts = [buffers[binding["buffer"]].ctypes.data for binding in bindings]
        extents = [
            (s + b["offset"], s + b["offset"] + b["size"], b["written"])
            for s, b in zip(starts, bindings, strict=True)
        ]
        scalars = [binding["offset"] for binding in bindings] + dispatch["constants"]
        launch = module.get_function(dispatch["function"])
        launch(
            *map(ctypes.c_void_p, starts), *scalars, dispatch["groups"], dispatch["threads"], extents=extents
        )
    for port in manifest["outputs"]:
        assert_close(array(port), small_reference(session.parameters, X)[port["name"]])


@pytest.mark.parametrize("modes", [[], ["INPUT_USER", "OUTPUT_INSIDE"]])
def test_load_opens_a_bundle(modes, exported):
    loaded, graph = ty.load(exported, target=EMULATED, modes=modes), small_graph(export=True)
    wanted = ty.compile(graph, target=EMULATED).run(X)
    for run in (loaded.run(X), loaded.clone().run(X)):
        np.testing.assert_equal(run, {handle: np.asarray(array) for handle, array in wanted.items()})
    with pytest.raises(ty.ShapeError, match=r"the Metal export is for \(1, 3, 8, 12\)"):
        loaded.run(noise(1, 3, 4, 4))


def test_a_training_session_exports_what_it_has_learnt(tmp_path):
    graph = ty.training_graph(ty.loss(small_graph()["y"], "mse", labels="t", name="loss"), ty.Adam(0.01))
    session, batch = ty.compile(graph, target=EMULATED), {"x": X, "t": X / 2}
    session.run(batch)
    session.export(tmp_path / "m.metal")
    session.export(tmp_path / "m.so")
    loaded = ty.load(tmp_path / "m.metal", target=EMULATED)
    np.testing.assert_equal(ty.load(tmp_path / "m.so").parameters, session.parameters)
    loaded.learning_rate = session.learning_rate = 0.1
    assert ty.fit(loaded, [batch] * 2) == ty.fit(session, [batch] * 2)
    np.testing.assert_equal(loaded.parameters, session.parameters)


@pytest.mark.skipif(bool(shutil.which("xcrun")), reason="needs a machine with no xcrun")
def test_with_no_xcrun_the_bundle_stays_and_the_error_gives_the_commands(session, tmp_path):
    with pytest.raises(ty.ToolchainError, match=r"(?s)xcrun -sdk macosx metal .* -c './a b.metal'.*metallib"):
        session.export(tmp_path / "a b.metallib")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b.json", "a b.metal", "a b.weights"]


@pytest.mark.parametrize(("target", "sdk"), [(None, "macosx"), ("metal-ios", "iphoneos")])
def test_a_metallib_comes_from_xcrun(target, sdk, session, xcrun, tmp_path):
    session.export(tmp_path / "m.metallib", target=target)
    assert [line.split()[:3] for line in xcrun.read_text().splitlines()] == [
        ["-sdk", sdk, "metal"],
        ["-sdk", sdk, "metallib"],
    ]
    bundle = Bundle(tmp_path / "m.metallib", emulated=False)
    form, functions = modules.parse(bundle.module_for(bundle.manifest["dispatches"]))
    assert (form, {f.code for f in functions.values()}) == (
        "metallib",
        {(tmp_path / "m.metallib").read_bytes()},
    )
    assert_close(ty.load(tmp_path / "m.metallib", target=EMULATED).run(X)["y"], session.run(X)["y"])


@pytest.mark.parametrize(
    ("how", "message"),
    [("metal", "planted in metal"), ("metallib", "planted in metallib"), ("quietly", "no file")],
)
def test_a_failure_of_xcrun_leaves_the_old_library(how, message, session, xcrun, tmp_path, monkeypatch):
    monkeypatch.setenv("XCRUN_FAILS", how)
    (tmp_path / "m.metallib").write_bytes(b"old")
    with pytest.raises(ty.ToolchainError, match=message):
        session.export(tmp_path / "m.metallib")
    assert (tmp_path / "m.metallib").read_bytes() == b"old"
    with pytest.raises(ty.GraphError, match="not a compiled Metal library"):
        ty.load(tmp_path / "m.metallib", target=EMULATED)


def copied(exported, folder):
    shutil.copytree(exported.parent, folder, dirs_exist_ok=True)
    return folder / exported.name


@pytest.mark.parametrize("suffix", [".metal", ".json", ".weights"])
def test_a_missing_or_truncated_file_is_named(suffix, exported, tmp_path):
    path = copied(exported, tmp_path)
    os.truncate(path.with_suffix(suffix), 300)
    with pytest.raises(ty.GraphError, match=re.escape(f"my model{suffix} is")):
        ty.load(path, target=EMULATED)
    path.with_suffix(suffix).unlink()
    with pytest.raises(ty.FileError, match=re.escape(f"my model{suffix}: there is no such file")):
        ty.load(path, target=EMULATED)


def test_a_bundle_survives_other_line_ends_and_a_byte_order_mark(session, exported, tmp_path):
    path = copied(exported, tmp_path)
    for text in (path, path.with_suffix(".json")):
        text.write_bytes(b"\xef\xbb\xbf" + text.read_bytes().replace(b"\n", b"\r\n"))
    assert_close(ty.load(path, target=EMULATED).run(X)["y"], session.run(X)["y"])


@settings(max_examples=60)
@given(st.data())
def test_no_change_to_a_manifest_reaches_a_kernel(exported, tmp_path_factory, data):
    path = copied(exported, tmp_path_factory.mktemp("changed"))
    text = path.with_suffix(".json").read_text()
    start, end = data.draw(st.sampled_from([found.span() for found in re.finditer(r'\d+|"\w+"', text)]))
    new = data.draw(st.sampled_from(["-1", "99999999", "null", "[]", '"x y"', "{"]))
    path.with_suffix(".json").write_text(text[:start] + new + text[end:])
    with pytest.raises(ty.TileryError):
        ty.load(path, target=EMULATED)


def test_a_bundle_of_version_1_loads():
    (y,) = ty.load(VERSION_1, target=EMULATED).run(X).values()
    np.testing.assert_array_equal(y, 2 * np.maximum(X, 0) + 1)


def test_the_command_line(session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session.save("m.tilery")
    np.save("x.npy", X)
    assert main(["export", "m.tilery", "--shape", "1x3x8x12", "-o", "m.metal"]) == 0
    assert main(["run", "m.metal", "x.npy", "--target", EMULATED, "-o", "y=y.npy"]) == 0
    assert_close(np.load("y.npy"), session.run(X)["y"])
