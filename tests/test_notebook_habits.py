"""What a user meets in a real kernel: cells run again, interrupts, completion and tracebacks."""

import re
import threading

import pytest
from depth import thorough
from jupyter_client.manager import start_new_kernel

SETUP = """
import gc, itertools, ipywidgets, numpy as np, psutil, tilery as ty
def network():
    h = ty.relu(ty.conv(ty.image("x", channels=3), 8, kernel=3, padding=1), name="features")
    return ty.Graph(ty.conv(ty.instance_norm(h), 3, kernel=3, padding=1, name="y"))
photo = np.ones((1, 3, 32, 32), np.float32)
"""


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(cwd=str(folder))

    def run(self, code, interrupt_after=None):
        """The reply and the outputs. With `interrupt_after`, the cell prints when its work begins."""
        outputs = []

        def receive(message):
            outputs.append(message["content"])
            if interrupt_after and message["content"].get("text") == "begun\n":
                threading.Timer(interrupt_after, self.manager.interrupt_kernel).start()

        reply = self.client.execute_interactive(code, output_hook=receive, timeout=240, stop_on_error=False)
        return reply["content"], outputs

    def value(self, code):
        reply, outputs = self.run(code)
        assert reply["status"] == "ok", reply
        return next(
            (
                output["data"]["text/plain"]
                for output in outputs
                if "execution_count" in output and "data" in output
            ),
            None,
        )


@pytest.fixture
def kernel(tmp_path, own_jupyter):
    kernel = Kernel(tmp_path)
    kernel.value(SETUP)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@thorough
def test_a_cell_run_again_compiles_nothing_and_leaks_nothing(kernel):
    cell = "session = ty.compile(network(), photo.shape)\nsession.run(photo)\nty.explore(session, photo)"
    count = """gc.collect(); me = psutil.Process()
sessions = sum(type(o) is ty.Session for o in gc.get_objects())
len(ipywidgets.widgets.widget._instances), me.num_threads(), me.num_fds(), sessions"""
    kernel.value(cell)
    kernel.value(cell)
    before = kernel.value(count)
    for _ in range(4):
        kernel.value(cell)
    assert kernel.value(count) == before
    assert kernel.value("session.kernels_compiled") == "0"


def test_handles_complete_and_tracebacks_end_at_the_cell(kernel):
    kernel.value("graph = network()")
    assert "features" in kernel.client.complete('graph["fe', reply=True)["content"]["matches"]
    reply, _ = kernel.run("size = 2\nty.compile(graph, (1, 5, 8, 8))")
    traceback = re.sub("\x1b.*?m", "", "\n".join(reply["traceback"]))
    assert reply["ename"] == "ShapeError"
    assert "----> 2 ty.compile(graph" in traceback
    assert ".py" not in traceback


@thorough
def test_interrupts_leave_things_usable(kernel):
    kernel.value("session = ty.compile(network(), photo.shape); wanted = session.run(photo)['y']")
    endless = {
        "for side in itertools.count(33): session.resize((1, 3, side, 32))": 1,
        "while True: session.run(photo)": 0.5,
        "ty.tune(network(), photo.shape, budget_s=600, records='records.jsonl')": 3,
    }
    for code, seconds in endless.items():
        reply, _ = kernel.run(f"print('begun', flush=True)\n{code}", seconds)
        assert reply["ename"] == "KeyboardInterrupt", reply
        assert ".py" not in "".join(reply["traceback"])
        assert kernel.value("np.array_equal(session.run(photo)['y'], wanted)") == "True"
    assert kernel.value("psutil.Process().children()") == "[]"
    workers = "[o for o in gc.get_objects() if type(o).__name__ == 'Popen' and '-P' in o.args]"
    assert kernel.value(workers) == "[]"  # a finalizer that runs later can swallow an interrupt

    kernel.value("""
trainer = ty.compile(ty.training_graph(ty.loss(network()["y"], "mse", labels="t"), ty.SGD(1e-3)), photo.shape)
""")
    reply, outputs = kernel.run(
        "print('begun', flush=True)\nlosses = ty.fit(trainer, itertools.repeat((photo, photo)))", 1.5
    )
    assert any("loss by step" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert reply["ename"] == "KeyboardInterrupt"  # so the cells that wait are dropped
    assert kernel.value("losses.interrupted and losses[-1] < losses[0]") == "True"
    reply, _ = kernel.run(
        "print('begun', flush=True)\nwhile True: ty.fit(trainer, itertools.repeat((photo, photo)))", 0.5
    )
    assert reply["ename"] == "KeyboardInterrupt"

    _, outputs = kernel.run("ty.fit(trainer, [(photo, photo)] * 3)")
    assert [output for output in outputs if "transient" in output][-1]["data"]["text/html"] == ""
