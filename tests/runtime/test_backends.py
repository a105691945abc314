"""A backend that only the table knows of serves sessions, profiles, exports and the tuner."""

import json
from typing import ClassVar

import numpy as np
import pytest

import tilery as ty
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime import backends
from tilery.runtime.cpu import loader
from tilery.runtime.cpu.backend import CpuBackend
from tilery.runtime.tuning.measurement import measure
from tilery.runtime.tuning.routines import build_network
from tilery.runtime.workers.jobs import Job
from tilery.schedules.cpu.machine import Cpu, host

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)


class ToyMachine(Cpu):
    allows_aliasing = False
    target_name = "toy"


class Toy(CpuBackend):
    """The CPU under another name, with no steps in place, and a log of what it is asked."""

    machine_type = ToyMachine
    log: ClassVar[list[str]] = []

    @classmethod
    def open(cls, target, threads, server, automatic):
        return cls(ToyMachine(**vars(host(threads))))

    def build(self, program, on_compiled):
        self.log.append("build")
        return super().build(program, on_compiled)

    def allocate(self, nbytes, what):
        self.log.append("allocate")
        return super().allocate(nbytes, what)

    def peaks(self):
        return None

    @staticmethod
    def export(export):
        export.path.write_text(json.dumps([port["name"] for port in export.manifest["inputs"]]))

    def __str__(self):
        return "toy"


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    row = backends.Row("the toy", ("toy",), (".toy",), lambda: Toy, lambda: loader, export_targets=("toy",))
    monkeypatch.setattr(backends, "TABLE", [*backends.TABLE, row])
    monkeypatch.setattr(Toy, "log", [])


def graph():
    return ty.Graph(ty.relu(ty.exp(ty.tensor("x", X.shape)), name="y"))


def test_it_runs_a_graph():
    session = ty.compile(graph(), target="toy")
    np.testing.assert_allclose(session.run(X)["y"], np.exp(X), rtol=1e-5)
    assert session.target == "toy" and set(Toy.log) == {"build", "allocate"}
    assert [step.on_gpu for step in session.profile(X, runs=1).steps] == [False]


def test_its_suffix_chooses_it_for_an_export(tmp_path):
    session = ty.compile(graph())
    session.export(tmp_path / "m.toy")
    assert json.loads((tmp_path / "m.toy").read_text()) == ["x"]
    with pytest.raises(ty.ArgumentError, match=r"an export for the toy ends in \.toy"):
        session.export(tmp_path / "m.so", target="toy")
    with pytest.raises(ty.ArgumentError, match=r"must end in \.so or \.dylib.*for the toy in \.toy"):
        session.export(tmp_path / "m.dll")


def test_the_tuner_builds_and_times_its_routines():
    machine = Toy.open("toy", 1, None, False).machine
    routine = build_network(take_snapshot(graph())[0], {"x": X.shape}, machine, True, {}).routine
    assert routine.target == "toy"
    assert np.shape(measure(Job((routine,), 1, 2, 0))) == (1, 2, 1)


def test_auto_falls_back_from_it_to_the_cpu(monkeypatch):
    def refuse(*_):
        raise ty.UnsupportedError("the toy has no such kernel")

    monkeypatch.setattr(Toy, "build", refuse)
    session = ty.compile(graph(), target="toy", modes=["BACKEND_AUTO"])
    assert session.target.startswith("llvm") and "no such kernel" in session.target_reason
