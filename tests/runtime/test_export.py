"""`session.export` and `ty.load`."""

import gc
import itertools
import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
from comparing import assert_close
from networks import noise, small_graph, small_reference
from paths import DATA

import tilery as ty
from tilery.runtime.system import toolchain

SHAPE = (1, 3, 12, 10)
VERSION_1 = DATA / "library_v1.so"
"""`small_graph` for x86-64-v2, with sizes open up to (2, 3, 16, 16). It is never written again."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model ü.so"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    session = ty.compile(small_graph(export=True), {"x": SHAPE})
    path = tmp_path_factory.mktemp("export") / "model.so"
    session.export(path)
    return session, path


def generic(graph, *shapes):
    session = ty.compile(graph, shapes[0], modes=["RESIZE_CHECK"])
    session.resize(shapes[1])
    session.set_mode("RESIZE_FIX")
    return session


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    for handle, array in wanted.items():
        np.testing.assert_array_equal(got[handle], array, strict=True)


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize("modes", [[], ["INPUT_USER"], ["OUTPUT_INSIDE"], ["INPUT_USER", "OUTPUT_INSIDE"]])
def test_a_loaded_library_gives_the_sessions_bits(modes, threads, exported):
    session, path = exported
    with ty.load(path, threads, modes=modes) as loaded:
        assert isinstance(loaded, ty.Session)
        for seed in range(2):
            results = loaded.run(noise(*SHAPE, seed=seed))
            assert_same(results, wanted := session.run(noise(*SHAPE, seed=seed)))
        assert results["y"].flags.writeable == ("OUTPUT_INSIDE" not in modes)
        assert (loaded.shapes, loaded.flops, loaded.target) == (session.shapes, session.flops, session.target)
        assert loaded.reserved_bytes == loaded.plan.total_bytes == sum(b.size for b in loaded.plan.blocks)
        assert ("x" in {buffer.name for buffer in loaded.plan.buffers}) == ("INPUT_USER" not in modes)
        assert "features" in str(loaded.plan)
    gc.collect()
    assert_same(results, wanted)


def test_slots_destinations_and_clones(exported):
    session, x = exported[0], noise(*SHAPE)
    loaded, out = ty.load(exported[1]), np.empty(SHAPE, np.float32)
    assert loaded.plan.total_bytes == session.plan.total_bytes
    loaded.input("x")[...] = x
    assert loaded.run(out={"y": out})["y"] is out
    np.testing.assert_array_equal(out, session.run(x)["y"])
    clone = loaded.clone()
    loaded.close()
    assert_same(clone.run(x.astype(np.float64)[..., ::-1]), session.run(x[..., ::-1]))
    clone.set_mode("INPUT_USER")
    with pytest.raises(ty.DTypeError, match="must be float32"):
        clone.run(x.astype(np.float64))
    with pytest.raises(ty.ArgumentError, match="overlaps"):
        clone.run(x, out={"y": x})


@pytest.mark.parametrize("modes", [[], ["CODEGEN_DISABLE"]])
def test_formats_states_allocators_and_unusual_outputs(modes, path):
    x, unread = ty.image("x", 3, format="unorm8", export=True), ty.tensor("n", (), "int64")
    norm = ty.instance_norm(ty.conv(x, 8, 3, name="c"), name="norm")
    pool = ty.max_pool(norm, 2, name="pool")
    norm.filter.state.export = pool.filter.state.export = True
    norm.filter.sources[0].allocator, norm.allocator = np.empty, "persistent"
    pool.format, pool.allocator = "float16", "persistent"
    results = [pool, ty.argmax(pool, 1), unread + 1, ty.relu(ty.parameter("p", noise(3)))]
    session = ty.compile(ty.Graph(*results), {"x": SHAPE}, modes=modes)
    session.export(path)
    inputs = {"x": np.random.default_rng(0).integers(256, size=SHAPE, dtype=np.uint8), "n": np.int64(4)}
    got, wanted = ty.load(path).run(inputs), session.run(inputs)
    for name in ("mean", "inv_std"):
        np.testing.assert_array_equal(getattr(got["norm.state"], name), getattr(wanted["norm.state"], name))
    np.testing.assert_equal(vars(got["pool.state"]), vars(wanted["pool.state"]))
    assert_same(*({h: a for h, a in run.items() if not h.endswith("state")} for run in (got, wanted)))


def test_exporting_again_gives_the_same_bytes_or_the_new_model(path, tmp_path):
    session, x = ty.compile(small_graph(), {"x": SHAPE}), noise(*SHAPE)
    session.export(path)
    ty.compile(small_graph(), {"x": SHAPE}).export(tmp_path / "other.so")
    assert path.read_bytes() == (tmp_path / "other.so").read_bytes()
    old, before = ty.load(path), session.run(x)
    session.reload({"y.bias": [1, 2, 3]})
    session.export(path)
    assert_same(ty.load(path).run(x), session.run(x))
    path.write_bytes(b"")  # as a careless copy would
    assert_same(old.run(x), before)


def test_loading_imports_no_tvm(exported):
    program = """import sys, numpy, tilery as ty
session = ty.load(sys.argv[1])
session.run(numpy.zeros(session.shapes["x"])), str(session.plan)
print([name for name in ("tvm", "tvm_ffi", "matplotlib", "onnx") if name in sys.modules])"""
    done = subprocess.run([sys.executable, "-c", program, exported[1]], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_dropped_libraries_are_unloaded(exported):
    def held():
        gc.collect()
        process = psutil.Process()
        return (
            process.num_threads(),
            process.num_fds(),
            sum("library" in m.path for m in process.memory_maps()),
        )

    before = held()
    for _ in range(10):
        ty.load(exported[1], 3).run(noise(*SHAPE))
    assert held() == before


def test_a_forked_child_runs_a_loaded_library(exported):
    loaded, x = ty.load(exported[1], 2), noise(*SHAPE)
    wanted = loaded.run(x)["y"]
    if not (child := os.fork()):
        os._exit(int(not np.array_equal(loaded.run(x)["y"], wanted)))
    assert os.waitpid(child, 0)[1] == 0


def picky(x):
    """Each part takes only some sizes."""
    h = ty.conv(ty.pad(x, 2, "reflect"), 8, 3, name="c")
    joined = ty.concat([h, ty.upsample(ty.max_pool(h, 2, name="pool"), 2)], name="joined")
    return ty.Graph(ty.instance_norm(joined), ty.conv(x, 2, (5, 1), name="tall"))


@pytest.mark.parametrize(
    "make",
    [
        picky,
        lambda x: ty.Graph(ty.reshape(ty.avg_pool(x, 3, 2, ceil_mode=True), (-1, 2)), ty.argmax(x, 0)),
        lambda x: ty.Graph(x + ty.transpose(x, (0, 1, 3, 2)), ty.space_to_depth(x, 2)),
    ],
)
def test_open_dimensions_follow_the_sessions_shape_rules(make, path):
    session = generic(make(ty.image("x", 3)), (2, 3, 6, 6), (4, 3, 8, 8))
    session.export(path, max_shapes={"x": (4, 3, 10, 10)})
    loaded, taken = ty.load(path), 0
    assert loaded.shapes == session.shapes
    for batch, height, width in itertools.product((0, 1, 2), range(11), (0, 1, 2, 3, 6, 10)):
        x = noise(batch, 3, height, width)
        try:
            wanted = session.run(x)
        except ty.ShapeError:
            with pytest.raises(ty.ShapeError, match=r"does not fit|kernels need"):
                loaded.run(x)
        else:
            assert_same(loaded.run(x), wanted)
            taken += 1
    assert taken >= 6


def test_refused_shapes_leave_a_loaded_session_working(path):
    session = generic(picky(ty.image("x", 3)), (1, 3, 6, 6), (1, 3, 20, 8))
    session.export(path, max_shapes=(1, 3, 16, 12))
    loaded = ty.load(path)
    assert loaded.shapes == {"x": (1, 3, 16, 12)}
    loaded.input("x")[...] = x = noise(1, 3, 16, 12)
    for shape, message in [
        ((1, 3, 18, 12), "axis 2 of input 'x' must be at most 16"),
        ((1, 3, 2**70, 12), "must be at most 16"),
        ((2, 3, 8, 8), "axis 0 of input 'x' must be 1"),
        ((1, 3, 7, 8), "concat 'joined' does not fit"),
        ((1, 3, 4, 8), "conv 'tall' does not fit"),
        ((3, 8, 8), "has 4 axes"),
    ]:
        with pytest.raises(ty.ShapeError, match=message):
            loaded.resize(shape)
    assert_same(loaded.run(), session.run(x))


def test_a_training_session_exports(path):
    h = ty.batch_norm(ty.conv(ty.image("x", 3), 8, 3, trainable=False, name="frozen"))
    y = ty.dense(ty.dropout(ty.flatten(ty.global_avg_pool(ty.relu(h)))), 4)
    graph = ty.training_graph(ty.loss(y, "softmax_cross_entropy", labels="t", name="loss"), ty.Adam(0.05))
    session = generic(graph, (2, 3, 8, 8), (5, 3, 8, 8))
    batches = [(noise(n, 3, 8, 8, seed=n), np.arange(n) % 4) for n in (5, 2, 4)]
    ty.fit(session, batches)
    session.export(path)
    loaded, idle, start = ty.load(path), ty.load(path), session.parameters
    session.learning_rate = loaded.learning_rate = 0.01
    assert ty.fit(loaded, batches) == ty.fit(session, batches)
    np.testing.assert_equal(loaded.parameters, session.parameters)
    np.testing.assert_equal(loaded.clone().parameters, session.parameters)
    np.testing.assert_equal(idle.parameters, start)
    idle.reload(loaded.variables)
    assert ty.fit(idle, batches) == ty.fit(session, batches)
    with pytest.raises(ty.ArgumentError, match="hold class 4"):
        loaded.run({"x": batches[1][0], "t": [0, 4]})
    with pytest.raises(ty.SessionError, match="does not train"):
        loaded.reload({"frozen.bias": np.ones(8)})


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s: s.peek("c1"), "peek needs the graph"),
        (lambda s: s.profile(), "profile needs the graph"),
        (lambda s: s.run(noise(*SHAPE), after=print), "a callback needs the graph"),
        (lambda s: s.kernels, "kernels needs the graph"),
        (lambda s: s.ir, "ir needs the graph"),
        (lambda s: s.save("x"), "save needs the graph"),
        (lambda s: s.export("x.so"), "export needs the graph"),
        (lambda s: s.parameters, "folded and packed"),
        (lambda s: s.reload({"y.bias": [1, 2, 3]}), "folded and packed"),
        (lambda s: s.set_mode("RESIZE_CHECK"), "cannot take the mode RESIZE_CHECK"),
    ],
)
def test_what_a_library_cannot_do(use, message, exported):
    with pytest.raises(ty.SessionError, match=message):
        use(ty.load(exported[1]))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.dll", {}, r"must end in \.so or \.dylib"),
        ("m.so", {"target": "apple-m1"}, r"ends in \.dylib"),
        ("m.so", {"target": "pentium"}, "target must be one of"),
        (
            "m.so",
            {"target": {"kind": "llvm", "mtriple": "x86_64-pc-windows-msvc"}},
            "none for x86_64-pc-windows",
        ),
        ("m.so", {"prefix": "a-b"}, "prefix must be a C name"),
        ("m.so", {"max_shapes": (1, 3, 99, 99)}, "max_shapes: .*RESIZE_FIX"),
        ("absent/m.so", {}, "cannot write .*absent"),
    ],
)
def test_refused_exports_write_nothing(name, options, message, exported, tmp_path):
    with pytest.raises(ty.TileryError, match=message):
        exported[0].export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_failed_export_leaves_the_old_file(exported, path):
    path.write_bytes(b"old")
    path.with_suffix(".h").mkdir()
    with pytest.raises(ty.FileError, match=r"\.h: it is a folder"):
        exported[0].export(path)
    assert (path.read_bytes(), len(list(path.parent.iterdir()))) == (b"old", 2)


def test_a_session_with_no_shapes_cannot_export(path):
    with pytest.raises(ty.SessionError, match="no plan yet"):
        ty.compile(small_graph()).export(path)


def test_damaged_files_are_refused(exported, path):
    content = exported[1].read_bytes()
    for length in (0, 3, 20, 70, 1000, *range(4096, len(content), 4096), len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ty.GraphError, match=r"truncated|empty|not a shared library"):
            ty.load(path)
    mark = content.index(b"Tilery library") - 1
    weight = content.index(exported[0].parameters["y.bias"].tobytes())
    for at, message in [
        (mark + 16, "format version 9"),
        (mark + 60, "manifest fails"),
        (weight, "weights fail"),
    ]:
        path.write_bytes(content[:at] + bytes([content[at] ^ 8]) + content[at + 1 :])
        with pytest.raises(ty.TileryError, match=message):
            ty.load(path)
    for other in (path.parent, path.parent / "absent.so"):
        with pytest.raises(ty.FileError, match="cannot read"):
            ty.load(other)


def test_a_foreign_library_is_refused_before_it_runs(tmp_path):
    source = (
        f'#include <stdio.h>\n__attribute__((constructor)) void f(void) {{ fopen("{tmp_path}/ran", "w"); }}'
    )
    (tmp_path / "foreign.c").write_text(source)
    with pytest.raises(ty.GraphError, match="not one that Tilery exported"):
        ty.load(toolchain.link_file(["foreign.c"], tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_library_for_another_machine_is_refused(exported, tmp_path):
    other = "aarch64" if platform.machine() == "x86_64" else "x86-64-v3"
    for name, target, message in (
        ("m.so", other, "64 linux, and this"),
        ("m.dylib", None, "is for aarch64 macos"),
    ):
        exported[0].export(tmp_path / name, target=target)
        with pytest.raises(ty.UnsupportedError, match=message):
            ty.load(tmp_path / name)


@pytest.mark.skipif(not shutil.which("strip"), reason="needs binutils")
def test_a_stripped_library_loads(exported, path):
    subprocess.run(["strip", "-R", ".comment", exported[1], "-o", path], check=True)
    assert_same(ty.load(path).run(noise(*SHAPE)), exported[0].run(noise(*SHAPE)))


@pytest.mark.skipif(toolchain.host_platform() != ("x86_64", "linux"), reason="needs x86-64 Linux")
def test_a_library_of_version_1_loads():
    x, parameters = noise(2, 3, 9, 16), {name: node.value for name, node in small_graph().parameters.items()}
    assert_close(ty.load(VERSION_1).run(x)["y"], small_reference(parameters, x)["y"])
