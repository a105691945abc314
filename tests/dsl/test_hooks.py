"""Methods that `dsl/__init__.py` connects work in a process that imports only what unpickling needs."""

import pickle
import subprocess
import sys

import tilery as ty

SCRIPT = """
import pickle, sys
x, graph_type = pickle.load(sys.stdin.buffer)
y = abs(-x) + 1
graph_type(~(y > 2), y.filter.gradient(x)).save(sys.argv[1])
print(*(node.filter.kind for node in graph_type.load(sys.argv[1]).results))
"""


def test_operators_gradients_and_files_work_after_unpickling(tmp_path):
    sent = pickle.dumps((ty.tensor("x", (2, 3)), ty.Graph))
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "g"], input=sent, capture_output=True, check=True
    )
    assert done.stdout.split() == [b"logical_not", b"add_gradient"]
