"""After Ctrl-C at any point a session has made all of a change or none, holds no lock, and still runs."""

import itertools
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilery as ty
from tilery.dsl.interrupts import run_in_threads

# Python swallows an interrupt that comes in a finalizer.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

SMALL, LARGE = (np.arange(2 * rows, dtype=np.float32).reshape(rows, 2) for rows in (1, 3))
BATCH = {"x": LARGE, "t": np.ones((3, 2), np.float32)}
ACTIVATIONS = ty.ArrayType.ACTIVATIONS


def interrupt_at(number, action):
    """Raise at one of the points where Python handles signals: a function's start, or a native call's end.

    Returns how many points the action reached.
    """
    points = itertools.count()

    def hook(frame, event, argument):
        if event in ("call", "c_return") and next(points) == number:
            raise KeyboardInterrupt

    try:
        sys.setprofile(hook)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt as interrupt:
        sys.last_value = interrupt  # as a notebook does, so that no finalizer tidies up
    finally:
        sys.setprofile(None)
    return next(points)


@pytest.fixture(params=["quick", pytest.param("full", marks=pytest.mark.thorough)])
def sweep(request, monkeypatch):
    """Interrupts `action` at each point in turn. What `observe` sees must be as before it, or as after."""
    monkeypatch.setattr(sys, "last_value", None, raising=False)
    most = 40 if request.param == "quick" else 300

    def run(reset, action, observe):
        def outcome(number):
            session = reset()
            count = interrupt_at(number, lambda: action(session))
            return count, other.submit(observe, session).result(120)  # which waits if a lock is held

        other = ThreadPoolExecutor(1)
        outcome(-1)  # so that nothing is left to compile or import
        (count, after), before = outcome(-1), observe(reset())
        # A change is made near the end, so there no point is left out.
        for number in sorted({*range(0, count, -(-count // most)), *range(count)[-most:]}):
            assert outcome(number)[1] in (before, after), f"point {number} of {count}"
        other.shutdown()
        return before, after

    return run


def layer():
    return ty.dense(ty.tensor("x", (None, 2)), weight=[[1, 2], [3, 4]], bias=[0, 1], name="y")


def training_graph():
    return ty.training_graph(ty.loss(layer(), "mse", labels="t", name="loss"), ty.SGD(0.01, 0.9))


def listed(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def seen(session):
    """What the session says of itself, and what it computes at the shapes that it claims."""
    facts = session.shapes, session.modes, session.reserved_bytes, session.flops
    return facts, listed(session.run(LARGE[: session.shapes["x"][0]]))


def trained(session):
    """Its variables, and where one more step takes them."""
    return listed(session.variables), listed(session.run(BATCH)), listed(session.variables)


def restoring(session, *steps):
    def reset():
        for step in steps:
            step(session)
        return session

    return reset


CHANGES = {
    "run": lambda s: s.run(LARGE),
    "resize": lambda s: s.resize(LARGE.shape),
    "set_mode": lambda s: s.set_mode("OUTPUT_INSIDE"),
    "reload": lambda s: s.reload({"y.weight": np.eye(2), "y.bias": [5, 6]}),
}
QUESTIONS = {
    "callbacks": lambda s: s.run(SMALL, before=lambda *_: None, after=lambda *_: None),
    "peek": lambda s: s.peek("y", SMALL),
    "clone": lambda s: s.clone(),
    "ir": lambda s: s.ir,
}


@pytest.mark.parametrize("memory", ["MEMORY_CACHE", "MEMORY_COLLECT"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_whole_or_not_made(sweep, name, memory, target):
    session = ty.compile(ty.Graph(layer()), SMALL.shape, target=target, modes=[memory], threads=1)
    start = session.parameters
    undo = lambda s: (s.set_mode("OUTPUT_USER"), s.resize(SMALL.shape), s.reload(start))  # noqa: E731
    before, after = sweep(restoring(session, undo), CHANGES[name], lambda s: (seen(s), listed(s.parameters)))
    assert before != after


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_changes_nothing(sweep, name, target):
    session = ty.compile(ty.Graph(layer()), SMALL.shape, target=target, threads=1)

    def reset():
        assert not session.workspaces.is_open(ACTIVATIONS)
        return session

    before, after = sweep(reset, QUESTIONS[name], seen)
    assert before == after


def test_resize_fix_is_whole_or_not_made(sweep):
    session = ty.compile(ty.Graph(layer()), modes=["MEMORY_CACHE"], threads=1)
    check = lambda s: (s.set_mode("RESIZE_CHECK"), s.run(SMALL), s.run(LARGE))  # noqa: E731
    before, after = sweep(
        restoring(session, check), lambda s: s.set_mode("RESIZE_FIX"), lambda s: (seen(s), s.ir.script())
    )
    assert before != after


def test_the_slots_hold_the_inputs_of_one_run(sweep):
    session = ty.compile(ty.Graph(ty.tensor("a", (1, 2)) + ty.tensor("b", (1, 2))), threads=1)
    reset = restoring(session, lambda s: s.run({"a": SMALL, "b": SMALL}))
    before, after = sweep(reset, lambda s: s.run({"a": SMALL + 1, "b": SMALL + 2}), lambda s: listed(s.run()))
    assert before != after


def test_a_session_is_open_or_closed(sweep, target):
    session = ty.compile(ty.Graph(layer()), SMALL.shape, target=target, threads=1)
    observe = lambda s: "closed" if "closed" in repr(s) else seen(s)  # noqa: E731
    assert sweep(session.clone, lambda s: s.close(), observe)[1] == "closed"


TRAINING = {
    "step": lambda s: s.run(BATCH),
    "rate": lambda s: setattr(s, "learning_rate", 0.02),
    "reload": lambda s: s.reload({"y.weight": np.eye(2), "y.bias": [5, 6]}),
    "fit": lambda s: ty.fit(s, [BATCH]).interrupted,
    "callbacks": lambda s: s.run(BATCH, after=lambda *_: None),
}


def sweep_trainer(sweep, trainer, action):
    start = trainer.variables
    # The step leaves a GPU with newer values than the host has.
    return sweep(restoring(trainer, lambda s: s.reload(start), TRAINING["step"]), action, trained)


@pytest.mark.parametrize("name", TRAINING)
def test_training_is_whole_or_not_done(sweep, name, target):
    handler = signal.getsignal(signal.SIGINT)
    trainer = ty.compile(training_graph(), LARGE.shape, target=target, threads=1)
    before, after = sweep_trainer(sweep, trainer, TRAINING[name])
    assert before != after
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_profile_never_trains(sweep):
    trainer = ty.compile(training_graph(), LARGE.shape, threads=1)
    before, after = sweep_trainer(sweep, trainer, lambda s: s.profile(BATCH, runs=1))
    assert before == after


@pytest.mark.parametrize("name", ["run", "resize", "set_mode"])
def test_a_loaded_library_changes_whole_or_not_at_all(sweep, name, tmp_path):
    session = ty.compile(ty.Graph(layer()), SMALL.shape, modes=["RESIZE_CHECK"], threads=1)
    session.resize(LARGE.shape), session.set_mode("RESIZE_FIX"), session.export(tmp_path / "m.so")
    undo = lambda s: (s.set_mode("OUTPUT_USER"), s.resize(SMALL.shape))  # noqa: E731
    before, after = sweep(restoring(ty.load(tmp_path / "m.so"), undo), CHANGES[name], seen)
    assert before != after


@pytest.mark.parametrize("name", ["step", "rate", "reload", "fit"])
def test_a_loaded_trainer_changes_whole_or_not_at_all(sweep, name, target, tmp_path):
    path = tmp_path / ("m.so" if target == "llvm" else "m.metal")
    ty.compile(training_graph(), LARGE.shape, threads=1).export(path)
    before, after = sweep_trainer(sweep, ty.load(path, target=target), TRAINING[name])
    assert before != after


def test_scopes_close():
    manager, kept = ty.WorkspaceManager({ty.ArrayType.INPUT: ty.Workspace("other")}), []

    def use():
        with manager.scope(), manager.borrow(ty.ArrayType.INPUT), manager.scope(ACTIVATIONS):
            kept.append(manager.dup(ACTIVATIONS, LARGE))

    use()
    size = manager.arena_bytes(ACTIVATIONS)
    for number in range(interrupt_at(-1, use)):
        interrupt_at(number, use)
        assert not any(manager.is_open(kind) for kind in ty.ArrayType)
        assert not any(array.is_valid for array in kept)
        assert manager.arena_bytes(ACTIVATIONS) == size
        with pytest.raises(ty.WorkspaceError, match="none is open"):
            manager.assert_current(ACTIVATIONS)


def test_work_in_other_threads_is_over_when_an_interrupt_gets_through():
    def action():
        events.append("begun")
        time.sleep(0.001)  # which lets the main thread run
        events.append("done")

    def work():
        run_in_threads([action] * 3, 2, lambda _: None)

    events = []
    for number in range(interrupt_at(-1, work)):
        interrupt_at(number, work)
        assert events.count("begun") == events.count("done") >= 3
