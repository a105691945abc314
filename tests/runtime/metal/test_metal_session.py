"""A Metal session: modes, exports, callbacks, the choice of backend, tuning and other machines."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from comparing import assert_close
from depth import thorough
from networks import assert_runs_right, noise, row, small_graph, small_reference, too_many_buffers
from paths import DATA, SUPPORT
from servers import serving

import tilery as ty
from tilery.cli import main
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.metal import device as devices
from tilery.runtime.metal.emulation import EmulatedDriver
from tilery.schedules.cpu.machine import host
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.tuning import records

EMULATED, X = "metal-emulated", noise(1, 3, 8, 12)
SHAPES = {"x": X.shape}
no_gpu = pytest.mark.skipif(tvm.metal().exist, reason="needs a machine with no Metal device")


def compiled(graph=None, **options):
    return ty.compile(graph or small_graph(), SHAPES, **{"target": EMULATED} | options)


@pytest.fixture
def calls(monkeypatch):
    """Gives `target="metal"` the emulator as if it were a GPU, and lists the calls that reach it."""
    driver, made = EmulatedDriver(), []
    device = devices.Device(lambda name, *given: (made.append(name), getattr(driver, name)(*given))[1], False)
    monkeypatch.setattr(devices, "local_device", lambda _: device)
    return made


@pytest.mark.parametrize(
    "mode", [mode for mode in ty.SessionMode if mode < 14 and mode.name != "BACKEND_AUTO"]
)
def test_every_mode_gives_the_right_values(mode):
    session = compiled(modes=[mode])
    session.resize()
    assert session.target == "metal (emulated on the CPU)"
    assert_runs_right(session, X)
    # Inputs and outputs keep their slots on the device.
    assert {"x", "y"} <= {buffer.name for buffer in session.plan.buffers}
    assert session.reserved_bytes == session.plan.total_bytes


def test_a_run_waits_once(calls):
    session = compiled(target="metal")
    calls.clear()
    session.run(X)
    assert [call for call in calls if call != "free"] == ["write", "launch", "wait", "read"]


@pytest.mark.parametrize("mode", ["OUTPUT_USER", "OUTPUT_INSIDE"])
def test_an_export_stays_on_the_device_unless_it_synchronizes(mode):
    graph = small_graph(export=True)
    graph["c1"].export = graph["c1"].synchronize = graph["norm1.state"].export = True
    session = compiled(graph, modes=[mode])
    out, wanted = session.run(X), small_reference(session.parameters, X)
    kinds = {handle: type(value) for handle, value in out.items()}
    assert kinds == {
        "y": np.ndarray,
        "c1": np.ndarray,
        "norm1.state": ty.DeviceArray,
        "features": ty.DeviceArray,
    }
    if mode == "OUTPUT_USER":
        session.run(X + 1)
        session.resize({"x": (1, 3, 4, 4)})
        session.close()
    for handle in ("y", "c1", "features"):
        assert_close(out[handle], wanted[handle])
    assert_close(out["norm1.state"].mean, wanted["c1"].mean((2, 3)))
    assert isinstance(out["norm1.state"].fetch(), ty.InstanceNormState)


def test_slots_destinations_and_allocators():
    graph, made = small_graph(export=True), []
    graph["c1"].allocator = lambda shape, dtype: made.append(np.empty(shape, dtype)) or made[-1]
    session, out = compiled(graph), np.empty((1, 16, 8, 12), np.float32)
    session.input("x")[...] = X
    assert session.run(out={"features": out})["features"] is out
    wanted = small_reference(session.parameters, X)
    assert_close(out, wanted["features"])
    assert_close(made[-1], wanted["c1"])
    assert_close(session.peek("norm1"), wanted["norm1"])


def test_callbacks_read_write_skip_and_stop():
    session, seen = compiled(modes=["CODEGEN_DISABLE"]), {}

    def after(arrays, info):
        seen.update({handle: np.asarray(array) for handle, array in arrays.items()})
        if info.name == "features":
            arrays["features"][...] = 0

    y = session.run(X, after=after)["y"]
    assert_close(seen["norm1"], small_reference(session.parameters, X)["norm1"])
    assert_close(y, np.broadcast_to(session.parameters["y.bias"][:, None, None], y.shape))
    with pytest.raises(ty.RunStopped):
        session.run(X, after=lambda *_: False)
    assert_runs_right(session, X)


def test_reload_resize_and_clone():
    norm = ty.instance_norm(ty.image("x", 1), name="n")
    session = ty.compile(ty.Graph(norm), target=EMULATED)
    assert_close(
        session.run(row(80000, 80001, 80002, 80003))["n"], row(-1.3416, -0.4472, 0.4472, 1.3416), 1e-4
    )
    session.run(row(0, 2))
    clone, count = session.clone(), session.kernels_compiled
    session.reload({"n.gamma": [2], "n.beta": [5]})
    assert_close(session.run(row(0, 2))["n"], row(3, 7))
    assert_close(clone.run(row(0, 2))["n"], row(-1, 1))
    assert session.kernels_compiled == count


def test_float16_storage_halves_the_plan():
    graph = small_graph()
    graph.format = "float16"
    session = compiled(graph)
    assert_close(session.run(X)["y"], small_reference(session.parameters, X)["y"], 5e-3)
    assert session.plan.total_bytes < 0.65 * compiled().plan.total_bytes


def test_a_dropped_session_gives_its_buffers_back(calls, monkeypatch):
    held = []
    monkeypatch.setattr(EmulatedDriver, "wait", lambda self: held.append(len(self._held)))
    for _ in range(3):
        with compiled(target="metal") as session:
            session.run(X)
    assert len(set(held)) == 1


def test_the_emulator_shows_no_times(capsys):
    with pytest.raises(ty.SessionError, match="say nothing about a GPU"):
        compiled().profile(X).plot()
    assert main(["bench", "resnet18", "--target", EMULATED]) == 1
    assert "say nothing about a GPU" in capsys.readouterr().err


def test_a_gpu_has_a_profile(calls):
    session = compiled(target="metal")
    assert [step.name for step in session.profile(X, runs=1).steps] == [step.name for step in session.kernels]
    assert "SIMD-group matrices" in str(session.profile(X, runs=1))


@no_gpu
def test_with_no_device_the_error_names_the_alternatives():
    with pytest.raises(ty.UnsupportedError, match=r"no Metal device.*'llvm'.*'metal-emulated'.*BACKEND_AUTO"):
        compiled(target="metal")


def test_auto_never_chooses_the_emulator():
    assert compiled(modes=["BACKEND_AUTO"]).target.startswith("llvm")
    session = compiled()
    session.set_mode("BACKEND_AUTO")
    assert session.target.startswith("llvm") and "never chooses the emulator" in session.target_reason
    assert_runs_right(session, X)


def test_auto_takes_a_gpu_that_has_every_kernel(calls):
    assert compiled(target="metal", modes=["BACKEND_AUTO"]).target == "metal"
    session = ty.compile(too_many_buffers(), target="metal", modes=["BACKEND_AUTO"])
    assert session.target.startswith("llvm") and "buffers" in session.target_reason
    np.testing.assert_equal(session.run(noise(4)), ty.compile(too_many_buffers()).run(noise(4)))


@pytest.mark.parametrize(("gpu_seconds", "chosen"), [(0.001, "metal"), (0.003, "llvm")])
def test_auto_takes_the_faster_by_tuning_records(gpu_seconds, chosen, calls, tmp_path):
    snapshot, times = take_snapshot(small_graph())[0], {METAL: gpu_seconds, host(1): 0.002}
    records.append(tmp_path / "r", [records.of_run(snapshot, SHAPES, *timed) for timed in times.items()])
    session = compiled(target="metal", modes=["BACKEND_AUTO"], threads=1, records=tmp_path / "r")
    assert session.target.startswith(chosen) and "2 ms on the CPU" in session.target_reason


def test_records_serve_only_their_own_target(tmp_path):
    steps = compiled()._engine.execution.planned.program.steps

    def schedules_after(machine):
        new = [records.Record.of(s.definition, machine, (("algorithm", "generic"),), 1, True) for s in steps]
        records.append(tmp_path / "r", new)
        return {step.schedule for step in compiled(threads=1, records=tmp_path / "r").kernels}

    assert schedules_after(host(1)) != {"generic"}
    assert schedules_after(METAL) == {"generic"}


@thorough
@pytest.mark.parametrize("precision", ["float32", "16bit"])
def test_with_no_device_the_tuner_ranks_by_the_estimate(precision, tmp_path):
    graph, x = ty.Graph(ty.conv(ty.image("x", 8), 8, 3, groups=8)), noise(1, 8, 34, 34)
    options = {"target": EMULATED, "precision": precision, "records": tmp_path / "r"}
    report = ty.tune(graph, x.shape, budget_s=200, max_trials=6, **options)
    estimate = ty.compile(graph, **options).profile(x).estimated_seconds["M1"]
    assert report.trials and not report.failures and report.seconds_before == pytest.approx(estimate)
    assert report.seconds_after < report.seconds_before and report.as_dict()["is_estimate"]
    assert all("estimated" in text for text in (str(report), report._repr_html_()))
    assert (tmp_path / "r").read_text() == ""


@thorough
def test_running_and_tuning_on_another_machine(tmp_path, unused_port):
    with contextlib.ExitStack() as stack:
        _, tracker = stack.enter_context(serving("tracker", "--port", str(unused_port)))
        server, _ = stack.enter_context(serving("server", "--tracker", tracker, "--key", "mac"))
        remote = {"target": EMULATED, "tracker": tracker, "key": "mac"}
        report = ty.tune(small_graph(), SHAPES, budget_s=200, max_trials=4, records=tmp_path / "r", **remote)
        assert (report.trials, report.failures) == (4, {})
        assert "emulated" in report.target and "Nothing is recorded" in str(report)
        assert (tmp_path / "r").read_text() == ""

        session = compiled(**remote)
        assert tracker in session.target
        assert_runs_right(session, X)
        assert_runs_right(session.clone(), noise(2, 3, 5, 5))
        os.killpg(server.pid, signal.SIGKILL)
        with pytest.raises(ty.SessionError, match="no connection to a server"):
            session.run(X)
        session.close()


ON_A_DEVICE_OF_TVM = """
import ctypes, sys, numpy as np, tvm, tvm_ffi, tilery as ty
from tilery.runtime.metal.emulation import EmulatedModule
from networks import assert_runs_right, noise, small_graph

size_of = ctypes.CDLL(sys.argv[1]).malloc_usable_size
class Module:
    def __init__(self, content):
        self.inner = EmulatedModule(bytes(content))
    def get_function(self, name):
        launch = self.inner.get_function(name)
        def call(*arguments):
            buffers = [a for a in arguments if isinstance(a, ctypes.c_void_p)]
            launch(*arguments, extents=[(a.value, a.value + size_of(a), True) for a in buffers])
        return tvm_ffi.convert(call)
tvm_ffi.register_global_func("ffi.Module.load_from_bytes.metal", Module)
session = ty.compile(small_graph(export=True), target="metal")
assert_runs_right(session, noise(2, 3, 9, 8))
print(session.target)
"""


@no_gpu
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@thorough
def test_the_path_through_tvms_device_api(tmp_path, monkeypatch):
    roots = [Path(package.__file__).parent for package in (tvm, tvm_ffi)]
    options = [f"{flag}{root / part}" for root in roots for flag, part in (("-I", "include"), ("-L", "lib"))]
    source = DATA / "stand_in_device.cc"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", source, *options, "-ltvm_runtime", "-ltvm_ffi"]
    subprocess.run([*command, "-o", tmp_path / "device.so"], check=True)
    monkeypatch.delenv("PYTHONPATH")  # its helpers need PyTorch
    program = [sys.executable, "-c", ON_A_DEVICE_OF_TVM, tmp_path / "device.so"]
    done = subprocess.run(program, cwd=SUPPORT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("metal\n", "")


@thorough
def test_the_self_test(capsys):
    assert main(["doctor", "--target", EMULATED, "--json"]) == 0
    outcomes = json.loads(capsys.readouterr().out)["self_test"]
    assert all(text.startswith("ok") for name, text in outcomes.items() if "metallib" not in name)


@no_gpu
def test_the_self_test_fails_with_no_device(capsys):
    assert main(["doctor", "--target", "metal"]) == 1
    assert "FAILED: this machine has no Metal device" in capsys.readouterr().out
