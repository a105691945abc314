"""`session.kernels[n]`: the rule, the loops, and why a kernel is no faster."""

import dataclasses

import numpy as np
import pytest
from networks import noise
from tvm import te

import tilery as ty
from tilery.runtime.compiler import programs
from tilery.runtime.inspection.profile import Peaks, StepProfile


def layer():
    return ty.compile(ty.Graph(ty.conv(ty.image("x", 32), 32, 3, padding=1, name="y")), (1, 32, 40, 40))


def test_a_step_tells_its_rule_and_loops_without_running(monkeypatch):
    step = layer().kernels[-1]
    monkeypatch.setattr(ty.Session, "profile", None)
    assert step.rule == "winograd" and "winograd" not in step.declined
    assert "it could" in step.declined["direct"] and "no max or average" in step.declined["pooling"]
    assert step.loops.startswith("parallel task in") and "for k in 32: sum ← " in step.loops
    assert not any(word in finding for finding in step.findings for word in ("gathers", "no vectors", "libm"))
    assert "not measured" in str(step) and "for k in 32" in step._repr_html_()


def test_asking_times_a_copy_of_the_session_once():
    session = layer()
    step = session.kernels[-1]
    session.run(noise(1, 32, 8, 8))
    assert step.measured() is step.measured() and step.measured().flops == step.flops
    assert f"{step.share_of_peak:.0%} of the" in step.explain() and step.cause in step.explain()
    assert session.kernels[-1].flops < step.flops


def loops_of(sch):
    return sch.get_loops(sch.get_sblock("compute"))


def in_vectors(lanes, rows=None):
    def schedule(sch):
        i, j = loops_of(sch)
        sch.parallel(sch.split(i, [rows, None])[0] if rows else i)
        sch.vectorize(sch.split(j, [None, lanes])[1])

    return schedule


@pytest.mark.parametrize(
    ("element", "schedule", "finding"),
    [
        (lambda x, i, j: te.tan(x[i, j]), in_vectors(16), "calls libm for tan"),
        (lambda x, i, j: x[j, i], in_vectors(16), "side by side in input0"),
        (lambda x, i, j: x[i, j] * 2, lambda sch: sch.parallel(loops_of(sch)[0]), "no vectors"),
        (lambda x, i, j: x[i, j] * 2, in_vectors(2), "fill 2 of"),
        (lambda x, i, j: x[i, j] * 2, in_vectors(16, rows=3), "3 task(s) for 2 threads"),
        (lambda x, i, j: te.exp(x[i, j]), in_vectors(16), None),
    ],
)
def test_what_is_slow_is_found_and_blamed_only_when_the_kernel_is_slow(
    element, schedule, finding, monkeypatch
):
    monkeypatch.setattr(programs, "check_schedules", lambda *_: None)
    y = ty.compute(
        lambda x: te.compute(x.shape, lambda i, j: element(x, i, j)),
        ty.tensor("x", (192, 192)),
        schedule=schedule,
    )
    (step,) = ty.compile(ty.Graph(y), threads=2).kernels
    assert [finding in found for found in step.findings] == ([True] if finding else [])
    slow = StepProfile(**vars(step), seconds=1e-3, peaks=Peaks(1e11, 1e10))
    assert (finding or "more for each element") in slow.cause
    assert "memory-bound" in dataclasses.replace(slow, seconds=step.bytes / 9e9).cause


def test_open_sizes_are_shown_as_they_are_now():
    session = ty.compile(ty.Graph(ty.reduce_max(ty.tensor("x", (None, 64)), 0)), (10, 64))
    session.set_mode("RESIZE_CHECK")
    for rows in (10, 11):
        session.resize((rows, 64))
    session.set_mode("RESIZE_FIX")
    session.resize((37, 64))
    assert " in 37:" in session.kernels[0].loops


def test_a_narrow_step_is_rated_against_its_own_instruction():
    x = ty.dequantize_linear(ty.tensor("x", (16, 64), "uint8"), 1.0)
    weight = ty.dequantize_linear(ty.constant(np.eye(64, dtype=np.int8)), 1.0)
    profile = ty.compile(ty.Graph(ty.dense(x, weight=weight))).profile(np.ones((16, 64), np.uint8))
    (step,) = profile.steps
    assert " in int8" in step.schedule
    assert step.peaks.flops_per_second / profile.peaks.flops_per_second in (2, 4)
