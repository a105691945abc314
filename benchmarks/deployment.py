"""An exported library, from C and from Python, beside the session that it came from."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tilery as ty
from benchmarks.measure import random_input, seconds_of
from benchmarks.readings import MIB, Reading
from tilery import zoo
from tilery.runtime.system import cache, toolchain

TURNS, RUNS = 15, 9
LOADING = (
    "import sys, time; t = time.time(); import tilery as ty; ty.load(sys.argv[1]); print(time.time() - t)"
)


def exported_resnet50() -> Iterator[Reading]:
    x = random_input(zoo.NETWORKS["resnet50"].shape)
    session = ty.compile(zoo.resnet50(), {"x": x.shape}, threads=1)
    with cache.working_folder() as folder:
        session.export(folder / "again.so")
        session.export(folder / "model.so")
        x.tofile(folder / "x.bin")
        toolchain.cc(
            ["-O2", "-I.", Path(__file__).with_name("time_library.c"), "-ldl", "-o", "timer"], folder
        )
        ratios, delays = [], []
        for _ in range(TURNS):
            report = json.loads(subprocess.check_output(["./timer", str(RUNS)], cwd=folder))
            steady = statistics.median(report["runs"])
            session.run(x)
            ratios.append(steady / statistics.median(seconds_of(lambda: session.run(x)) for _ in range(RUNS)))
            delays.append(report["first"] - steady)
        differing = np.fromfile(folder / "y.bin", np.uint32) != session.run(x)["y"].ravel().view(np.uint32)
        content = (folder / "model.so").read_bytes()
        beyond = len(content) - ty.load(folder / "model.so").plan.parameter_bytes
        yield Reading("resnet50 from C, outputs that differ from the session's", int(differing.sum()), 0)
        yield Reading("resnet50 from C, time against the session's", statistics.median(ratios), 1.03, "×")
        yield Reading(
            "resnet50 from C, dlopen to first result less a run", statistics.median(delays) * 1e3, 100, "ms"
        )
        yield Reading("resnet50, library beyond its packed weights", beyond / MIB, 1.5, "MiB")
        yield Reading(
            "resnet50, exports that differ from the first",
            int(content != (folder / "again.so").read_bytes()),
            0,
        )
        yield Reading("resnet50, import tilery and load", _loading_seconds(folder / "model.so"), 0.5, "s")


def _loading_seconds(library: Path) -> float:
    """With Python's bytecode cached, as it is once a package is installed."""
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        command = [sys.executable, "-c", LOADING, str(library)]
        return statistics.median(float(subprocess.check_output(command, env=environment)) for _ in range(7))
