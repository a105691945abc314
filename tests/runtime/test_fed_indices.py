"""Indices that the caller feeds are checked before anything runs, wherever the graph runs."""

import numpy as np
import pytest
from depth import one_in

import tilery as ty

TABLE = np.arange(3, dtype=np.float32)


def lookup(indices, name="y"):
    return ty.gather(ty.parameter(f"{name}.table", TABLE), indices, name=name)


def column(x, number):
    return ty.strided_slice(x, [number], [number + 1], axes=1)


@pytest.mark.parametrize(
    ("dtype", "path", "right", "wrong"),
    [
        ("int64", lambda i: i, [[-3, 2]], [[0, 3]]),
        ("int32", lambda i: ty.flatten(ty.transpose(i), 0), [[-3, 2]], [[-4, 0]]),
        ("int64", lambda i: ty.cast(i, "int32"), [[0, 1]], [[0, 2**32]]),
        ("uint8", lambda i: ty.cast(i, "int64"), [[0, 2]], [[255, 0]]),
        ("float32", lambda i: ty.cast(i, "int64"), [[0, 2.5]], [[np.nan, 0]]),
        ("int64", lambda i: 1 + i - 2, [[3, -2]], [[4, 1]]),
        ("int64", lambda i: ty.concat([i, i * 0]), [[0, 2]], [[0, 3]]),
        ("int64", lambda i: column(i, 1), [[99, 2], [99, 0]], [[0, 0], [0, 3]]),
        ("int64", lambda i: ty.gather(ty.transpose(i), -1), [[99, 2]], [[0, 3]]),
        ("int64", lambda i: ty.split(ty.unsqueeze(i, 0), 2, axis=2)[0], [[2, 99]], [[3, 0]]),
    ],
)
@one_in(3)
def test_in_sessions_and_libraries(dtype, path, right, wrong, tmp_path):
    session = ty.compile(
        ty.Graph(lookup(path(ty.tensor("i", (None, 2), dtype)))), (5, 2), modes=["RESIZE_CHECK"]
    )
    session.resize((4, 2))
    session.set_mode("RESIZE_FIX")
    session.export(tmp_path / "m.so")
    for runner in (session, ty.load(tmp_path / "m.so")):
        before = runner.run(np.array(right, dtype))["y"]
        with pytest.raises(ty.ArgumentError, match=r"input 'i' holds .*index.* gather 'y'"):
            runner.run(np.array(wrong, dtype))
        np.testing.assert_array_equal(runner.run(np.array(right, dtype))["y"], before)


def test_on_metal_and_in_filled_slots(tmp_path):
    session = ty.compile(ty.Graph(lookup(ty.tensor("i", (2,), "int64"))), target="metal-emulated")
    session.export(tmp_path / "m.metal")
    for runner in (session, ty.load(tmp_path / "m.metal", target="metal-emulated")):
        assert runner.run([-1, 0])["y"].tolist() == [2, 0]
        runner.input("i")[:] = [0, 7]
        with pytest.raises(ty.ArgumentError, match="holds the index 7, and gather 'y' takes -3 to 2"):
            runner.run()


def test_the_limit_follows_an_open_table():
    y = ty.gather(ty.tensor("table", (None,)), ty.tensor("i", (1,), "int64"), name="y")
    session = ty.compile(ty.Graph(y), modes=["INPUT_USER"])
    assert session.run({"table": np.ones(8, np.float32), "i": np.int64([7])})["y"] == 1
    with pytest.raises(ty.ArgumentError, match="takes -3 to 2"):
        session.run({"table": TABLE, "i": np.int64([7])})


def test_a_refused_step_trains_nothing():
    loss = ty.reduce_sum(lookup(ty.tensor("i", (2,), "int64")))
    trainer = ty.compile(ty.training_graph(loss, ty.SGD(1.0)))
    with pytest.raises(ty.ArgumentError):
        trainer.run([0, 3])
    np.testing.assert_array_equal(trainer.parameters["y.table"], TABLE)


def test_a_computed_index_reads_the_nearest_entry():
    session = ty.compile(ty.Graph(lookup(ty.tensor("i", (2,), "int64") * 5)))
    assert session.run([0, 1])["y"].tolist() == [0, 2]
