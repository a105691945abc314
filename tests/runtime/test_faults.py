"""Kills, full disks, crowds of processes and careless threads. Each ends well, or in a clear error."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from comparing import assert_close
from depth import thorough
from networks import assert_runs_right, noise, small_graph

import tilery as ty
from tilery.runtime.system import allowance

X = noise(1, 3, 12, 12)
PRELUDE = """
import os, signal, sys, threading, numpy as np, tilery as ty
sys.modules["ml_dtypes"] = None  # half of the time that TVM takes to import
x = ty.conv(ty.image("x", channels=3), 16, kernel=3, padding=1, name="c1")
graph = ty.Graph(ty.conv(ty.relu(ty.instance_norm(x, name="norm1")), 3, kernel=3, padding=1, name="y"))
X = np.random.default_rng(0).standard_normal((1, 3, 12, 12)).astype(np.float32)
"""


def start(code, folder):
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + code], cwd=folder, stderr=subprocess.PIPE, text=True
    )


def finish(process, status=0):
    errors = process.communicate(timeout=240)[1]
    assert (process.returncode, errors) == (status, "")


def kill_at(function, call=1):
    """Code that makes a function of `os` kill the process just before it would act."""
    return f"""
real, calls = os.{function}, []
def fatal(*arguments):
    calls.append(1)
    if len(calls) == {call}:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*arguments)
os.{function} = fatal
"""


def test_a_kill_during_a_compile_spoils_nothing(empty_cache, tmp_path):
    finish(start(kill_at("replace", 3) + "ty.compile(graph, X.shape)", tmp_path), -signal.SIGKILL)
    assert_runs_right(ty.compile(small_graph(), X.shape), X)


@pytest.mark.parametrize("name", ["model.tilery", "model.so"])
@thorough
def test_a_kill_while_writing_leaves_the_old_file(name, tmp_path):
    path, method = tmp_path / name, "save" if name.endswith("tilery") else "export"
    getattr(ty.compile(ty.Graph(ty.relu(ty.image("x"))), X.shape), method)(path)
    old = path.read_bytes()
    code = f"session = ty.compile(graph, X.shape)\n{kill_at('fsync')}\nsession.{method}({name!r})"
    finish(start(code, tmp_path), -signal.SIGKILL)
    assert path.read_bytes() == old


def test_an_interrupt_while_tvm_is_imported(tmp_path):
    code = """
signal.signal(signal.SIGINT, signal.default_int_handler)
def press(event, arguments):
    if event == "import" and arguments[0] == "tvm.tirx.stmt":
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(press)
try:
    ty.compile(graph)
    sys.exit("the interrupt was lost")
except KeyboardInterrupt:
    assert ty.compile(graph).run(X)["y"].shape == X.shape
"""
    finish(start(code, tmp_path))


@thorough
def test_a_full_disk(empty_cache, tmp_path):
    """A limit on the size of files fails a write half way, as a full disk does, in child processes too."""
    code = """
import resource
session = ty.compile(graph, X.shape)
wanted = session.run(X)["y"]
session.save("model.tilery"), session.export("model.so")
old = {name: open(name, "rb").read() for name in ("model.tilery", "model.so", "model.h")}
room = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, room[1]))
for act in (
    lambda: session.save("model.tilery"),
    lambda: session.export("model.so"),
    lambda: session.resize((1, 3, 9, 7)),
    lambda: ty.load("model.so"),
):
    try:
        act()
        sys.exit("it worked with no room")
    except ty.TileryError as error:
        assert "too large" in str(error) or "full" in str(error), error
    assert np.array_equal(session.run(X)["y"], wanted)
resource.setrlimit(resource.RLIMIT_FSIZE, room)
assert {name: open(name, "rb").read() for name in os.listdir() if name != "cache"} == old
session.resize((1, 3, 9, 7))
"""
    finish(start(code, tmp_path))
    assert_runs_right(ty.compile(small_graph()), X[..., :9, :7])


@thorough
def test_four_processes_fill_one_cache_in_an_awkward_folder(tmp_path, monkeypatch):
    folder = tmp_path / "a b, 'моя' \"模型\" $x; -@%s"
    folder.mkdir()
    monkeypatch.setenv("TILERY_CACHE_DIR", str(folder / "кэш 1"))
    crowd = [start(f"np.save('{n}.npy', ty.compile(graph).run(X)['y'])", folder) for n in range(4)]
    for process in crowd:
        finish(process)
    session = ty.compile(small_graph(), X.shape)
    assert session.kernels_compiled == 0
    assert_runs_right(session, X)
    session.save(folder / "граф 1.tilery")
    session.export(folder / "模型 1.so")
    others = ty.load(folder / "模型 1.so"), ty.compile(ty.Graph.load(folder / "граф 1.tilery"))
    for found in [*(np.load(folder / f"{n}.npy") for n in range(4)), *(s.run(X)["y"] for s in others)]:
        assert np.array_equal(found, session.run(X)["y"])


def result_at(width):
    return ty.compile(small_graph(), threads=2).run(X[..., :width])["y"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@thorough
def test_a_child_compiles_after_its_parent_has(method, empty_cache):
    result_at(12)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert np.array_equal(pool.submit(result_at, 11).result(240), result_at(11))


def test_closing_a_session_that_other_threads_are_running():
    session = ty.compile(small_graph(), X.shape, threads=2)
    wanted, running = session.run(X)["y"], threading.Barrier(3)

    def run_until_closed():
        running.wait()
        with pytest.raises(ty.SessionError, match="closed"):
            while True:
                assert np.array_equal(session.run(X)["y"], wanted)

    with ThreadPoolExecutor() as pool:
        users = [pool.submit(run_until_closed) for _ in range(2)]
        running.wait()
        session.close()
        for user in users:
            user.result(60)


def test_what_a_session_gave_outlives_it():
    session = ty.compile(small_graph(), X.shape, modes=["OUTPUT_INSIDE"])
    slot, output, twin = session.input("x"), session.run(X)["y"], session.clone()
    wanted, plan, step, dashboard = output.copy(), session.plan, session.kernels[0], ty.explore(session, X)
    session.close()
    del session
    gc.collect()
    slot[...] = 1
    dashboard.selected_index = 2
    assert np.array_equal(output, wanted) and np.array_equal(twin.run(X)["y"], wanted)
    assert plan._repr_html_() and step.assembly and " ms, " in dashboard.controls["code"].value


def test_a_callback_may_drop_the_last_reference():
    holder = [ty.compile(small_graph(), X.shape, threads=2)]
    wanted = holder[0].run(X)["y"]
    found = holder[0].run(X, after=lambda *_: (holder.clear(), gc.collect()))["y"]
    assert np.array_equal(found, wanted)


def test_exit_with_live_pools_and_a_running_thread(tmp_path):
    code = """
idle, busy, started = ty.compile(graph, threads=3), ty.compile(graph, threads=2), threading.Event()
idle.run(X)
def spin():
    while True:
        busy.run(X), started.set()
threading.Thread(target=spin, daemon=True).start()
started.wait()
"""
    finish(start(code, tmp_path))


@thorough
def test_500_compiles_leave_nothing_behind():
    me = psutil.Process()

    def cycle(times):
        for _ in range(times):
            ty.compile(small_graph(), X.shape, threads=2).run(X)
        gc.collect()
        return me.memory_info().rss, me.num_threads(), me.num_fds(), len(me.memory_maps(grouped=False))

    before, after = cycle(30), cycle(500)
    assert np.all(np.subtract(after, before) <= (4 << 20, 0, 0, 8))


def test_more_threads_than_cores():
    assert_runs_right(ty.compile(small_graph(), threads=8 * os.cpu_count() + 1), noise(2, 3, 40, 40))


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "400000", "cpu/a/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_keep_to_a_cpu_quota(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    tree = {Path("sys/fs/cgroup", name): text for name, text in files.items()} | {
        "proc/self/cgroup": membership
    }
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert allowance.usable_cores(tmp_path) == cores


@thorough
def test_a_tensor_of_over_2_gib():
    """Its last element lies beyond any 32-bit offset. Only one such tensor is ever touched."""
    rows, width = 33, 2**24
    x = np.zeros((1, 1, rows, width), np.float32)
    x[0, 0, -1, -2:] = 3, 4
    image = ty.image("x", channels=1)
    wide = ty.conv(image, weight=np.full((1, 1, 1, 1), 2, np.float32), bias=False)
    try:
        session = ty.compile(ty.Graph(ty.reduce_sum(wide, 3, name="y")), x.shape, modes=["INPUT_USER"])
    except ty.MemoryLimitError as error:
        pytest.skip(str(error))
    assert session.plan.total_bytes > 2**31
    assert_close(session.run(x)["y"].ravel(), [0] * (rows - 1) + [14])
