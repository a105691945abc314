"""The tuner: what it finds, what it survives, and how its records reach sessions."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import nbclient
import nbformat
import numpy as np
import psutil
import pytest
from comparing import assert_close
from depth import thorough
from networks import noise
from servers import serving

import tilery as ty
from tilery.dsl.symbolic.lazy_tvm import te
from tilery.runtime.system import cache, toolchain
from tilery.runtime.tuning import measurement, trials
from tilery.runtime.workers.jobs import RoutineBuffer
from tilery.schedules.tuning import records

SHAPES = {"x": (1, 32, 40, 40)}
PROGRAM = f"""import tilery as ty
graph = ty.Graph(ty.relu(ty.conv(ty.image("x", 32), 32, 3, padding=1), name="y"))
shapes = {SHAPES}
"""


def layer():
    return ty.Graph(ty.relu(ty.conv(ty.image("x", 32), 32, 3, padding=1), name="y"))


def schedule(path, **options):
    return ty.compile(layer(), SHAPES, records=path, **{"threads": 1} | options).kernels[-1].schedule


@pytest.fixture
def handicap(tmp_path):
    """Records that make the layer a hundred times slower, so that no noise can hide a gain."""
    program = ty.compile(layer(), SHAPES, threads=1)._engine.execution.planned.program
    slow = records.Record.of(
        program.steps[-1].definition, program.machine, (("algorithm", "generic"),), 1, True
    )
    records.append(tmp_path / "records.jsonl", [slow])
    return tmp_path / "records.jsonl"


def children():
    """Those of a tuning. `multiprocessing` keeps one of its own, once any test has spawned."""
    return [
        child for child in psutil.Process().children() if "resource_tracker" not in " ".join(child.cmdline())
    ]


def test_tuning_finds_a_faster_kernel_and_leaves_no_trace(handicap, tmp_path, monkeypatch, capfd):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert schedule(handicap) == "generic"
    report = ty.tune(layer(), SHAPES, budget_s=120, max_trials=8, threads=1, records=handicap)
    (changed,) = (kernel for kernel in report.kernels if kernel.names == ("y",))
    assert all(line.endswith(name) for name, line in zip(changed.names, changed.captions, strict=True))
    assert (changed.changed, changed.schedule_before, report.trials) == (True, "generic", 8)
    assert changed.schedule_after == schedule(handicap) != "generic"
    assert changed.schedule_after in str(report) and json.dumps(report.as_dict())
    tuned, plain = ty.compile(layer(), SHAPES, records=handicap, threads=1), ty.compile(layer(), SHAPES)
    assert_close(tuned.run(noise(*SHAPES["x"]))["y"], plain.run(noise(*SHAPES["x"]))["y"], 1e-4)
    assert (os.listdir(), capfd.readouterr(), children()) == ([], ("", ""), [])


def test_records_are_for_one_thread_count_target_and_template_version(handicap):
    assert schedule(handicap, threads=2) != "generic"
    (line,) = map(json.loads, handicap.read_text().splitlines())
    for change in ({"templates": 0}, {"target": "aarch64 other"}, {"confirmed": False}, {"workload": "0"}):
        handicap.write_text(json.dumps(line | change))
        assert schedule(handicap) != "generic"


def test_a_record_cannot_ask_for_knobs_that_a_rule_does_not_offer(handicap):
    line = json.loads(handicap.read_text())
    handicap.write_text(
        json.dumps(line | {"choice": {"algorithm": "winograd", "block": -7, "tile": "99x99"}})
    )
    tuned, plain = ty.compile(layer(), SHAPES, records=handicap, threads=1), ty.compile(layer(), SHAPES)
    assert_close(tuned.run(noise(*SHAPES["x"]))["y"], plain.run(noise(*SHAPES["x"]))["y"], 1e-4)


FAULTS = {
    "*(volatile int *)0 = 1;": "it crashed",
    'for (;;) __asm__ volatile("");': "time limit",
    "": "differs from the definition",
}


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_an_integer_result_is_wrong_even_if_its_error_overflows(dtype):
    wanted = np.array([3, np.iinfo(dtype).max], dtype)
    unwritten, output = np.array([3, -1], dtype), RoutineBuffer(wanted.nbytes, dtype)
    assert measurement.agrees(wanted.copy(), wanted, output)
    assert not measurement.agrees(unwritten, wanted, output)


@thorough
def test_a_candidate_that_crashes_hangs_or_is_wrong_costs_one_trial(handicap, monkeypatch):
    build, faults = trials.Trials._build, list(FAULTS)

    def sabotaged(self, task, choice):
        choice, routine = build(self, task, choice)
        if choice in (None, task.search.best) or not faults:
            return choice, routine
        name, body = f"fault{len(faults)}", faults.pop()
        with cache.working_folder() as folder:
            (folder / "k.c").write_text(f"int {name}(void) {{ {body} return 0; }}")
            toolchain.cc(["-c", "-O2", "-fPIC", "k.c", "-o", "k.o"], folder)
            objects = {**routine.objects, name: (folder / "k.o").read_bytes()}
        return choice, dataclasses.replace(routine, objects=objects, calls=((name, ((0, 0),)),), library=None)

    monkeypatch.setattr(trials.Trials, "_build", sabotaged)
    report = ty.tune(
        layer(), SHAPES, budget_s=120, max_trials=9, threads=1, records=handicap, trial_timeout_s=3
    )
    assert sum(report.failures.values()) == 3
    assert all(any(reason in failure for failure in report.failures) for reason in FAULTS.values())
    assert report.trials == 9


@thorough
def test_an_interrupt_keeps_what_was_found(handicap, monkeypatch):
    run = trials.Trials.run

    def interrupted(self, batch):
        run(self, batch)
        if any(task.search.costs[task.search.best] < 0.5 for task, _ in batch):
            raise KeyboardInterrupt

    monkeypatch.setattr(trials.Trials, "run", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        ty.tune(layer(), SHAPES, budget_s=120, threads=1, records=handicap)
    assert caught.value.report.trials and "interrupted" in caught.value.report.notes[-1]
    assert children() == []
    monkeypatch.setattr(trials.Trials, "run", run)
    assert any(record.speedup > 2 and not record.confirmed for record in records.read(handicap))
    ty.tune(layer(), SHAPES, budget_s=120, max_trials=1, threads=1, records=handicap)
    assert schedule(handicap) != "generic"


def wait_until(condition):
    end = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


@thorough
def test_a_kill_leaves_readable_records_and_no_workers(handicap):
    program = PROGRAM + f"ty.tune(graph, shapes, budget_s=600, threads=1, records={str(handicap)!r})"
    with subprocess.Popen([sys.executable, "-c", program]) as tuner:
        try:
            wait_until(lambda: len(records.read(handicap)) > 1)
            workers = psutil.Process(tuner.pid).children(recursive=True)
        finally:
            tuner.kill()
    assert workers

    def is_gone(worker):
        with contextlib.suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, workers)))
    assert schedule(handicap) == "generic"  # what was not confirmed is a lead for the next tuning


@thorough
def test_a_training_graph_and_a_custom_kernel_are_tuned(tmp_path):
    def row_products(a):
        k = te.reduce_axis((0, a.shape[1]))
        return te.compute((a.shape[0], a.shape[0]), lambda i, j: te.sum(a[i, k] * a[j, k], axis=k))

    x, path = ty.tensor("x", (96, 256)), tmp_path / "records.jsonl"
    graph = ty.training_graph(
        ty.reduce_sum(ty.dense(ty.compute(row_products, x), 4), name="loss"), ty.SGD(0.1)
    )
    report = ty.tune(graph, budget_s=120, max_trials=10, threads=2, records=path)
    assert (report.trials, report.failures) == (10, {})
    assert max(report.kernels, key=lambda kernel: kernel.trials).names[0].startswith("compute")
    tuned, plain = ty.compile(graph, records=path, threads=2), ty.compile(graph)
    for _ in range(2):
        assert_close(tuned.run(noise(96, 256))["loss"], plain.run(noise(96, 256))["loss"], 1e-4)


@thorough
def test_two_trials_in_a_fresh_jupyter_kernel(empty_cache, tmp_path):
    cell = PROGRAM + "ty.tune(graph, shapes, budget_s=200, max_trials=2).trials"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[0].outputs[-1].data["text/plain"] == "2"


@thorough
def test_a_tracker_and_two_servers_of_which_one_dies(handicap, monkeypatch, unused_port):
    run = trials.Trials.run
    with contextlib.ExitStack() as stack:
        _, tracker = stack.enter_context(serving("tracker", "--port", str(unused_port)))
        servers = [stack.enter_context(serving("server", "--tracker", tracker)) for _ in range(2)]
        assert all(address.startswith("127.0.0.1:") for address in (tracker, *(a for _, a in servers)))
        time.sleep(1)  # for the second to report to the tracker

        def run_and_kill(self, batch):
            run(self, batch)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(servers[0][0].pid, signal.SIGKILL)

        monkeypatch.setattr(trials.Trials, "run", run_and_kill)
        report = ty.tune(
            layer(), SHAPES, budget_s=120, max_trials=12, threads=1, records=handicap, tracker=tracker
        )
    assert (report.trials, report.failures) == (12, {})
    assert "1 server(s) were lost." in report.notes
    assert schedule(handicap) != "generic"


def test_a_tracker_that_does_not_answer(tmp_path, unused_port):
    with pytest.raises(ty.ToolchainError, match="tracker does not answer"):
        ty.tune(layer(), SHAPES, budget_s=60, tracker=f"127.0.0.1:{unused_port}", records=tmp_path / "r")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget_s": 0}, "budget_s must be a positive number"),
        ({"max_trials": 0}, "max_trials must be at least 1, and got 0"),
        ({"tracker": "here"}, "a host and a port"),
        ({"shapes": None}, "shape of input 'x' is not known"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ty.TileryError, match=message):
        ty.tune(layer(), **{"shapes": SHAPES, "budget_s": 5} | options)
