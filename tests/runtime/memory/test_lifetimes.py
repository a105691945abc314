"""The verifier works lifetimes out from the steps, and so catches a planner that has them wrong."""

import dataclasses

import pytest

import tilery as ty
from tilery.dsl.modes import DEFAULT_MODES
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.memory.offsets import InvalidPlan
from tilery.runtime.planning import assembly, needs
from tilery.runtime.planning.verifier import verify_lifetimes
from tilery.runtime.tuning.routines import build_network
from tilery.schedules.cpu.machine import host
from tilery.schedules.lowering import lower

SHAPES = {"x": (4, 8)}


def graph():
    """Unfused, `skip` is read by the second step and by the last."""
    skip = ty.exp(ty.tensor("x", SHAPES["x"]), name="skip")
    return ty.Graph(skip + ty.sigmoid(ty.relu(skip, name="inner"), name="outer"))


def program():
    return lower(take_snapshot(graph())[0], SHAPES, host(1), fused=False)


def executable_of(lowered):
    return assembly.make_executable(lowered, {}, DEFAULT_MODES, ty.WorkspaceManager())


def shorten(monkeypatch, name, **steps):
    def find_needs(*arguments):
        found = needs.find_needs(*arguments)
        found.requests = [dataclasses.replace(r, **steps) if name in r.handles else r for r in found.requests]
        return found

    monkeypatch.setattr(assembly, "find_needs", find_needs)


@pytest.mark.parametrize("user", ["session", "export", "tuner"])
def test_a_shortened_lifetime_is_caught(user, monkeypatch, tmp_path):
    session = ty.compile(graph(), modes=["CODEGEN_DISABLE"])
    shorten(monkeypatch, "skip", last_step=1)
    with pytest.raises(InvalidPlan, match="is used at step 3, outside its lifetime"):
        if user == "session":
            ty.compile(graph(), modes=["CODEGEN_DISABLE"])
        elif user == "export":
            session.export(tmp_path / "m.so")
        else:
            build_network(take_snapshot(graph())[0], SHAPES, host(1), False, {})


def test_an_input_must_outlast_the_run(monkeypatch):
    shorten(monkeypatch, "x", last_step=0)
    with pytest.raises(InvalidPlan, match="'x' is needed between runs"):
        executable_of(program())


def test_a_step_in_place_over_a_value_that_is_read_later_is_caught(monkeypatch):
    share_homes = needs._share_homes

    def too_eager(lowered, *arguments):
        homes = share_homes(lowered, *arguments)
        kept, other = (homes[step.output] for step in lowered.steps[:2])
        kept.slots += other.slots
        return homes | dict.fromkeys(other.slots, kept)

    monkeypatch.setattr(needs, "_share_homes", too_eager)
    with pytest.raises(InvalidPlan, match="'inner' overwrites 'skip', which is still needed"):
        executable_of(program())


def test_a_step_in_place_needs_its_kernels_consent():
    executable = executable_of(program())
    steps = executable.program.steps
    assert executable.buffer_of[steps[1].output] == executable.buffer_of[steps[2].output]
    refusing = tuple(dataclasses.replace(step, overwritable=()) for step in steps)
    edited = dataclasses.replace(executable.program, steps=refusing)
    with pytest.raises(InvalidPlan, match="'outer' overwrites 'inner'"):
        verify_lifetimes(dataclasses.replace(executable, program=edited))


def test_aliases_must_share_a_buffer():
    executable = executable_of(program())
    pair = executable.program.steps[0].output, executable.program.steps[1].output
    edited = dataclasses.replace(executable.program, aliases=(pair,))
    with pytest.raises(InvalidPlan, match="'inner' is an alias of 'skip'"):
        verify_lifetimes(dataclasses.replace(executable, program=edited))


def test_a_read_before_the_write_is_caught():
    lowered = program()
    first, second, *rest = lowered.steps
    with pytest.raises(InvalidPlan):
        executable_of(dataclasses.replace(lowered, steps=(second, first, *rest)))
