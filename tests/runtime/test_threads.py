"""Clones and independent sessions do all that a session can, in several threads at once."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from comparing import assert_close
from networks import noise, small_graph, small_reference

import tilery as ty

THREADS = 3


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def at_once(work):
    meeting = threading.Barrier(THREADS, timeout=60)
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda number: (meeting.wait(), work(number))[1], range(THREADS)))


@pytest.mark.parametrize("cloned", [True, False])
def test_sessions_meet_new_sizes_and_weights_at_once(cloned, target, tmp_path):
    graph = small_graph()
    first = ty.compile(graph, (1, 3, 5, 4), target=target, threads=1)

    def work(number):
        session = first.clone() if cloned else ty.compile(graph, target=target, threads=1)
        for turn in range(4):
            x = noise(1, 3, 5, 4 + (number + turn) % 2, seed=number)
            session.reload({"c1.weight": noise(16, 3, 3, 3, seed=10 * number + turn)})
            wanted = small_reference(session.parameters, x)
            assert_close(session.run(x)["y"], wanted["y"])
            assert_close(session.peek("c1", x), wanted["c1"])
            assert len(session.ir["main"].params) == 1
        path = tmp_path / f"{number}.{'so' if target == 'llvm' else 'metal'}"
        session.export(path)
        assert_close(ty.load(path, target=target).run(x)["y"], wanted["y"])

    at_once(work)


def test_clones_of_a_trainer_train_apart(target):
    loss = ty.loss(ty.dense(ty.tensor("x", (2, 3)), 2, name="y"), "mse", labels=1.0)
    first = ty.compile(ty.training_graph(loss, ty.Adam(0.1)), target=target, threads=1)

    def work(number):
        session = first.clone()
        ty.fit(session, [noise(2, 3, seed=number)] * 10)
        return session.variables

    np.testing.assert_equal(at_once(work), [work(number) for number in range(THREADS)])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_another_thread_has_its_turn():
    x, session = noise(1, 3, 5, 4), ty.compile(small_graph(), threads=2)
    wanted, inside, forked = session.run(x)["y"], threading.Event(), threading.Event()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(session.run(x)["y"], wanted), daemon=True
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session.run, x, after=lambda *_: (inside.set(), forked.wait(60)))
        assert inside.wait(60)
        child.start()
        forked.set()
    child.join(60)
    assert child.exitcode == 0
