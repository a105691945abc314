"""Running, peeking, profiling and reloading."""

import dataclasses
import gc
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from comparing import assert_close
from networks import assert_runs_right, noise, row, small_graph, small_reference

import tilery as ty

SHAPE = (1, 3, 12, 10)
X = noise(*SHAPE)


@pytest.fixture
def session():
    with ty.compile(small_graph(export=True), {"x": SHAPE}) as compiled:
        yield compiled


def test_results_come_first_and_then_exports(session):
    assert list(session.run({"x": X})) == ["y", "features"]
    assert_runs_right(session, X)


def test_inputs_and_parameters_can_be_outputs():
    x = ty.image("x", 3, export=True)
    y = ty.conv(x, 2, 1, name="y")
    y.filter.parameters["bias"].export = True
    out = ty.compile(ty.Graph(y, ty.constant([1, 2], name="k"))).run(X)
    np.testing.assert_array_equal(out["x"], X)
    np.testing.assert_array_equal(out["y.bias"], y.filter.parameters["bias"].value)
    assert out["k"].tolist() == [1, 2]
    assert not np.shares_memory(ty.compile(ty.Graph(x)).run(X)["x"], X)


def awkward_copies(x):
    misaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    misaligned[...] = x
    read_only = x.copy()
    read_only.flags.writeable = False
    return {
        "transposed": x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
        "reversed": x[..., ::-1].copy()[..., ::-1],
        "sliced": np.repeat(x, 2, axis=2)[:, :, ::2],
        "fortran": np.asfortranarray(x),
        "read-only": read_only,
        "big-endian": x.astype(">f4"),
        "misaligned": misaligned,
        "float64": x.astype(np.float64),
        "list": x.tolist(),
        "torch": torch.tensor(x, requires_grad=True),
    }


@pytest.mark.parametrize("kind", awkward_copies(X))
def test_any_array_gives_what_a_clean_copy_does(session, kind):
    np.testing.assert_equal(session.run(awkward_copies(X)[kind]), session.run(X))


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        *((kind, "C-contiguous") for kind in ("transposed", "reversed", "sliced", "fortran")),
        ("big-endian", "byte order"),
        ("misaligned", "aligned"),
        ("float64", "must be float32"),
        ("list", "ndarray"),
        ("read-only", None),
        ("torch", None),
    ],
)
def test_input_user_takes_an_array_as_it_is_or_says_why_not(session, kind, why):
    wanted = session.run(X)
    session.set_mode(ty.SessionMode.INPUT_USER)
    if why is None:
        np.testing.assert_equal(session.run(awkward_copies(X)[kind]), wanted)
    else:
        with pytest.raises(ty.TileryError, match=f"'x'.*{why}"):
            session.run(awkward_copies(X)[kind])


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"z": X}, KeyError, "no input is named 'z'.*'x'"),
        ({"x": X, "c1": X}, KeyError, "no input is named 'c1'"),
        (X[0], ValueError, "4 axes.*batch axis"),
        (X.transpose(0, 2, 3, 1), ValueError, "declared as 3.*NHWC"),
        (X.astype(np.complex64), TypeError, "floats or integers.*complex64"),
        (X > 0, TypeError, "bool"),
        ("photo.png", TypeError, "floats or integers"),
        ([[1, 2], [3]], TypeError, "not an array"),
        (np.zeros((1, 3, 0, 4)), ValueError, "conv 'c1'"),
    ],
)
def test_bad_inputs_raise_before_any_kernel_runs(session, inputs, error, message):
    seen = []
    with pytest.raises(error, match=message) as raised:
        session.run(inputs, before=lambda *_: seen.append(1))
    assert isinstance(raised.value, ty.TileryError)
    assert not seen
    assert_runs_right(session, X)


def test_a_missing_input_is_named():
    session = ty.compile(ty.Graph(ty.image("a", 3) + ty.image("b", 3)), {"a": SHAPE, "b": SHAPE})
    with pytest.raises(ty.ArgumentError, match="no value for input 'a', 'b'"):
        session.run()
    session.run({"a": X, "b": X})
    with pytest.raises(ty.ArgumentError, match="no value for input 'b'"):
        session.run({"a": X})
    with pytest.raises(ty.ArgumentError, match="dict by handle"):
        session.run(X)


def test_integer_inputs_take_only_integers_that_fit():
    session = ty.compile(ty.Graph(ty.add(ty.tensor("i", (2,), "int32"), 1, name="y")))
    assert session.run(np.array([1, 2], np.int64))["y"].tolist() == [2, 3]
    with pytest.raises(ty.DTypeError, match=r"takes integers.*float64"):
        session.run(np.array([1.0, 2.0]))
    with pytest.raises(ty.DTypeError, match="cannot hold"):
        session.run(np.array([1, 2**40]))


@pytest.mark.parametrize("channels", [1, 3, 5, 9])
def test_channels_are_never_padded(channels):
    h = ty.conv(ty.image("x", 3), weight=np.ones((channels, 3, 1, 1)), bias=False, name="h")
    h.export = True
    y = ty.max_pool(h, 1, name="y")
    for graph in (ty.Graph(h), ty.Graph(y)):
        for value in ty.compile(graph).run(np.ones((1, 3, 2, 5))).values():
            np.testing.assert_array_equal(value, np.full((1, channels, 2, 5), 3))


def test_peek_gives_any_node_and_leaves_the_session_alone():
    session = ty.compile(small_graph(), {"x": SHAPE}, modes=[ty.SessionMode.OUTPUT_INSIDE])
    view, plan, compiled = session.run(X)["y"], session.plan, session.kernels_compiled
    kept, other = view.copy(), noise(2, 3, 5, 6)
    for handle, wanted in small_reference(session.parameters, other).items():
        assert_close(session.peek(handle, other), wanted)
    assert_close(session.peek("c1"), small_reference(session.parameters, X)["c1"])
    assert session.peek("norm1.state", X).mean.shape == (1, 16)
    assert session.plan is plan
    assert session.kernels_compiled == compiled
    np.testing.assert_array_equal(view, kept)
    np.testing.assert_array_equal(session.run()["y"], kept)
    with pytest.raises(ty.UnknownNameError, match="'feature'"):
        session.peek("feature", X)


def test_profile_and_kernels_describe_each_step():
    session = ty.compile(small_graph(), {"x": SHAPE})
    profile = session.profile(X)
    assert [step.nodes for step in session.kernels] == [("c1",), (), ("norm1", "features", "y")]
    assert profile.steps[0].flops == 2 * 16 * 27 * 120
    assert profile.steps[0].bytes == 4 * (3 * 120 + 16 * 120 + 16 * 27 + 16)
    assert all(step.seconds > 0 for step in profile.steps)
    assert profile.flops == session.flops
    assert "norm1.statistics" in str(profile)
    assert "prim_func" in session.kernels[0].source


def normalized(x, **arguments):
    y = ty.instance_norm(ty.image("x", x.shape[1]), name="y", **arguments)
    return ty.compile(ty.Graph(y)).run(x)["y"]


def test_instance_norm_survives_a_large_mean():
    assert_close(normalized(row(80000, 80001, 80002, 80003)), row(-1.3416, -0.4472, 0.4472, 1.3416), 1e-4)


@pytest.mark.parametrize("mode", [ty.SessionMode.CODEGEN_ENABLE, ty.SessionMode.CODEGEN_DISABLE])
@pytest.mark.parametrize("channels", [2, 19])
def test_instance_norm_is_stable_on_large_images(channels, mode):
    x = noise(2, channels, 150, 131) + np.float32(30000.37)
    x[0, 0, 0, 0] = 0  # an outlier where the statistics take their origin
    session = ty.compile(ty.Graph(ty.instance_norm(ty.image("x", channels), name="y")), modes=[mode])
    wanted = F.instance_norm(torch.tensor(x).double()).numpy()
    np.testing.assert_allclose(session.run(x)["y"], wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("batch", [1, 2])
def test_instance_norm_of_one_pixel_is_beta(batch):
    np.testing.assert_array_equal(normalized(noise(batch, 1, 1, 1) * 50, gamma=[2], beta=[0.5]), 0.5)


@pytest.mark.parametrize("mode", [ty.SessionMode.CODEGEN_ENABLE, ty.SessionMode.CODEGEN_DISABLE])
def test_states_are_frozen_dataclasses(mode):
    x = noise(2, 9, 6, 8)
    norm = ty.instance_norm(ty.image("x", 9), noise(9), noise(9, seed=1), name="norm")
    pool = ty.max_pool(norm, 3, 2, 1, name="pool")
    norm.filter.state.export = pool.filter.state.export = norm.export = True
    out = ty.compile(ty.Graph(pool), modes=[mode]).run(x)
    state = out["norm.state"]
    assert state.instance_normalization is norm.filter
    assert_close(state.mean, x.mean((2, 3), np.float64))
    assert_close(state.inv_std, (x.var((2, 3), np.float64) + 1e-5) ** -0.5)
    np.testing.assert_array_equal(state.gamma_and_beta.beta, noise(9, seed=1))
    positions = F.max_pool2d(torch.tensor(out["norm"]), 3, 2, 1, return_indices=True)[1]
    np.testing.assert_array_equal(out["pool.state"].positions, positions)
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.mean = None


class Style:
    def __init__(self, gamma, beta, epsilon=None):
        self.values, self.epsilon = (gamma, beta), epsilon

    def gamma(self):
        return [self.values[0]]

    def beta(self):
        return [self.values[1]]


def test_reload_takes_arrays_states_and_sources_without_compiling(empty_cache):
    source = Style(1, 0)
    session = ty.compile(
        ty.Graph(ty.instance_norm(ty.image("x", 1, 1, 2, batch=1), data_source=source, name="n"))
    )
    compiled = session.kernels_compiled
    assert compiled > 0

    def expect(*values):
        assert_close(session.run(row(0, 2))["n"], row(*values), 1e-4)
        assert session.kernels_compiled == compiled

    source.values = (2, 5)
    expect(-1, 1)
    session.reload()
    expect(3, 7)
    session.reload({"n.gamma": [1], "n.beta": [0]})
    expect(-1, 1)
    session.reload({"n": ty.GammaAndBeta(np.array([3]), np.array([1]))})
    expect(-2, 4)
    other = Style(2, 0, epsilon=3)
    session.reload({"n": other})
    expect(-1, 1)
    other.values = (4, 0)
    session.reload()
    expect(-2, 2)
    session.reload({"n.epsilon": 0})
    expect(-4, 4)


def test_reload_folds_and_packs_again():
    x = noise(1, 16, 14, 14)
    y = ty.batch_norm(ty.conv(ty.image("x", 16), 16, 3, bias=False, name="c"), name="y")
    session = ty.compile(ty.Graph(y), {"x": x.shape})
    weight, mean = noise(16, 16, 3, 3), noise(16)
    session.reload({"c.weight": weight, "y.mean": mean, "y.variance": np.full(16, 4 - 1e-5)})
    wanted = (
        F.conv2d(torch.tensor(x).double(), torch.tensor(weight).double()).numpy() - mean[:, None, None]
    ) / 2
    assert_close(session.run(x)["y"], wanted)
    weight[:] = 0
    assert_close(session.run(x)["y"], wanted)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"c1.weight": np.zeros(3)}, r"'c1.weight'.*\(16, 3, 3, 3\)"),
        ({"c1.wieght": 0}, "'c1.wieght'.*'c1.weight'"),
        ({"norm1": np.ones(16)}, "norm1.gamma"),
        ({"norm1": object()}, r"gamma\(\)"),
        ({"norm1.epsilon": -1}, "epsilon"),
        ({"norm1.beta": ["a"] * 16}, "real numbers"),
    ],
)
def test_a_refused_reload_changes_nothing(session, bad, message):
    before = session.run(X)
    with pytest.raises(ty.TileryError, match=message):
        session.reload({"y.bias": np.ones(3), **bad})
    np.testing.assert_equal(session.run(X), before)
    with pytest.raises(ValueError, match="read-only"):
        session.parameters["y.bias"][0] = 1


def test_a_clone_shares_parameters_until_either_reloads(session):
    clone, before = session.clone(), session.run(X)
    assert clone.kernels_compiled == 0
    assert np.shares_memory(clone.parameters["c1.weight"], session.parameters["c1.weight"])
    assert not np.shares_memory(clone.input("x"), session.input("x"))
    clone.reload({"c1.weight": noise(16, 3, 3, 3)})
    np.testing.assert_equal(session.run(X), before)
    session.close()
    assert_runs_right(clone, X)


@pytest.mark.parametrize("cloned", [False, True])
def test_threads_take_turns_and_clones_run_side_by_side(cloned):
    session = ty.compile(small_graph(), modes=[ty.SessionMode.MEMORY_CACHE], threads=2)
    inputs = [noise(1, 3, 40, 40 + i % 2, seed=i) for i in range(4)]
    wanted = [session.run(x)["y"] for x in inputs]

    def hammer(i):
        own = session.clone() if cloned else session
        return all(np.array_equal(own.run(inputs[i])["y"], wanted[i]) for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(hammer, range(4)))


def test_clones_do_not_wait_for_each_other(session):
    meeting = threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(s.run, X, before=lambda *_: meeting.wait()) for s in (session, session.clone())]
    np.testing.assert_equal(*(run.result() for run in runs))


def test_a_forked_child_gets_the_right_answer():
    x = noise(1, 3, 40, 40)
    session = ty.compile(small_graph(), {"x": x.shape}, threads=2)
    wanted, context = session.run(x)["y"], multiprocessing.get_context("fork")
    here, there = context.Pipe()

    def child():
        there.send([session.run(x)["y"], session.run(-x)["y"]][0])
        session.close()

    process = context.Process(target=child, daemon=True)
    process.start()
    assert here.poll(60)
    np.testing.assert_array_equal(here.recv(), wanted)
    process.join(60)
    assert process.exitcode == 0
    np.testing.assert_array_equal(session.run()["y"], wanted)


def test_closing_or_dropping_a_session_stops_its_threads():
    x, count = noise(1, 3, 40, 40), psutil.Process().num_threads
    closed, dropped = (ty.compile(small_graph(), {"x": x.shape}, threads=5) for _ in range(2))
    closed.run(x)
    dropped.run(x)
    gc.collect()
    running = count()
    closed.close()
    del dropped
    assert count() <= running - 8
    assert closed.reserved_bytes == 0
    with pytest.raises(ty.SessionError, match="closed"):
        closed.run(x)


def test_the_callers_floating_point_state_is_kept(session):
    session.run(X)
    assert np.float32(1e-40) * np.float32(1) > 0


def test_config_stands_for_the_keywords():
    config = ty.SessionConfig(modes=["release"], threads=1)
    session = ty.compile(small_graph(), {"x": SHAPE}, config)
    assert ty.SessionMode.RELEASE in session.modes
    assert session.threads == 1
    assert_runs_right(ty.compile(small_graph(), config), X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threads": 0}, "threads"),
        ({"target": "cpu"}, "'llvm'"),
        ({"target": {"kind": "llvm", "mcpu": "native"}}, "no CPU named 'native'"),
        ({"modes": [0, 1]}, "DEBUG and RELEASE"),
        ({"modes": [16]}, "not a session mode"),
        ({"shapes": {"y": SHAPE}}, "no input is named 'y'"),
        ({"shapes": {"x": (1, 3, -1, 4)}}, "not negative"),
        ({"shapes": {"x": X}}, "an array of shape"),
        ({"shapes": {"x": (1, 4, 8, 8)}}, "conv 'c1'"),
        ({"config": ty.SessionConfig(), "threads": 1}, "not both"),
        ({"tune": 1}, "tune needs every input's shape"),
        ({"tune": 0}, "tune must be a positive number"),
    ],
)
def test_bad_arguments_to_compile(arguments, message):
    with pytest.raises(ty.TileryError, match=message):
        ty.compile(small_graph(), **arguments)


def test_a_baseline_cpu_is_a_target_too():
    session = ty.compile(small_graph(), target={"kind": "llvm"})
    assert "4 lanes" in session.target
    assert_runs_right(session, X)
