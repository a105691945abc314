"""Each of the sixteen modes, by what it changes from outside."""

import numpy as np
import pytest
from comparing import assert_close
from networks import assert_runs_right, noise, small_graph, small_reference

import tilery as ty
from tilery import SessionMode as Mode

SHAPE = (1, 3, 12, 10)
X = noise(*SHAPE)


def compiled(*modes, export=False, **keywords):
    return ty.compile(small_graph(export), {"x": SHAPE}, modes=modes, **keywords)


def planned_handles(session):
    return {handle for buffer in session.plan.buffers for handle in buffer.handles}


def test_numbers_and_defaults():
    assert [(mode.value, mode.name) for mode in Mode][::5] == [
        (0, "DEBUG"),
        (5, "OUTPUT_USER"),
        (10, "MEMORY_COLLECT"),
        (15, "RESIZE_FIX"),
    ]
    assert sorted(compiled().modes) == [0, 2, 5, 6, 8, 10, 13]


def test_release_refuses_what_debug_allows():
    session = compiled(Mode.RELEASE)
    for attempt in (lambda: session.run(X, after=print), lambda: session.profile(X), lambda: session.kernels):
        with pytest.raises(ty.SessionError, match="DEBUG"):
            attempt()
    assert not session.plan.step_names
    assert_runs_right(session, X)
    session.set_mode(Mode.DEBUG)
    assert len(session.profile(X).steps) == len(session.plan.step_names) == 3


def test_without_codegen_callbacks_see_each_node_in_the_graphs_layout():
    session, read, written = compiled(Mode.CODEGEN_DISABLE), [], {}
    session.run(
        X,
        before=lambda arrays, info: read.append((info.name, info.filters, list(arrays))),
        after=lambda arrays, _: written.update({handle: np.asarray(a) for handle, a in arrays.items()}),
    )
    assert read == [
        ("c1", ("conv",), ["x"]),
        ("norm1", ("instance_norm",), ["c1"]),
        ("features", ("relu",), ["norm1"]),
        ("y", ("conv",), ["features"]),
    ]
    for handle, wanted in small_reference(session.parameters, X).items():
        assert_close(written[handle], wanted)
    session.set_mode(Mode.CODEGEN_ENABLE)
    assert len(session.kernels) == 3


def test_before_can_skip_a_step_and_write_its_inputs():
    session = compiled()
    assert not session.run(X, before=lambda _, info: info.name != "y")["y"].any()

    def negate(arrays, _):
        if "x" in arrays:
            arrays["x"][...] = -X

    assert_close(session.run(X, before=negate)["y"], small_reference(session.parameters, -X)["y"])


def test_after_can_stop_a_run_and_the_next_starts_from_the_top():
    session = compiled()
    with pytest.raises(ty.RunStopped, match="'c1'"):
        session.run(X, after=lambda *_: False)
    with pytest.raises(ZeroDivisionError):
        session.run(X, after=lambda *_: 1 / 0)
    assert_runs_right(session, -X)


def test_a_callbacks_arrays_go_stale_but_its_copies_do_not():
    session, kept = compiled(), []

    def keep(arrays, _):
        (array,) = arrays.values()
        kept.append((array, array.detach(), session.workspaces.dup(ty.ArrayType.FF_WORKING_MEM, array)))

    session.run(X, after=keep)
    assert_close(kept[0][1], small_reference(session.parameters, X)["c1"])
    for stale in kept[0][::2]:
        with pytest.raises(ty.WorkspaceError):
            np.asarray(stale)


@pytest.mark.parametrize("use", ["run", "resize", "reload", "close", "clone"])
def test_a_callback_cannot_use_its_own_session(use):
    session = compiled()
    with pytest.raises(ty.SessionError, match="inside its own callback"):
        session.run(X, before=lambda *_: getattr(session, use)())
    assert_runs_right(session, X)


def test_inside_inputs_have_slots_that_survive_a_run():
    session = compiled(Mode.INPUT_INSIDE)
    assert [b.name for b in session.plan.buffers if b.array_type is ty.ArrayType.INPUT] == ["x"]
    session.input("x")[...] = X
    for _ in range(2):
        assert_close(session.run()["y"], small_reference(session.parameters, X)["y"])
    np.testing.assert_array_equal(session.input("x"), X)
    session.resize({"x": (1, 3, 4, 4)})
    with pytest.raises(ty.ArgumentError, match="after the last resize"):
        session.run()


def test_slots_can_be_swapped():
    session = ty.compile(ty.Graph(ty.subtract(ty.tensor("a", [1]), ty.tensor("b", [1]), name="y")))
    session.run({"a": [5], "b": [3]})
    assert session.run({"a": session.input("b"), "b": session.input("a")})["y"] == -2


def test_user_inputs_have_no_slots_and_are_never_written():
    session = ty.compile(ty.Graph(ty.relu(ty.image("x", 3), name="y")), {"x": SHAPE}, modes=[Mode.INPUT_USER])
    assert session.plan.total_bytes == 0
    x = X.copy()
    np.testing.assert_array_equal(session.run(x)["y"], np.maximum(X, 0))
    with pytest.raises(ty.WorkspaceError, match="read-only"):
        session.run(x, before=lambda arrays, _: arrays["x"].fill(0))
    np.testing.assert_array_equal(x, X)
    with pytest.raises(ty.SessionError, match="INPUT_USER"):
        session.input("x")


def test_inside_outputs_are_read_only_views_that_never_dangle():
    session = compiled(Mode.OUTPUT_INSIDE, export=True)
    assert {"y", "features"} <= planned_handles(session)
    first = session.run(X)["y"]
    assert not first.flags.writeable
    second = session.run(-X)["y"]
    assert np.shares_memory(first, second)
    kept = second.copy()
    with pytest.raises(ty.SessionError, match="OUTPUT_USER"):
        session.run(X, out={"y": kept})
    session.run(noise(1, 3, 40, 40))
    session.close()
    np.testing.assert_array_equal(first, kept)


def test_an_inside_output_fed_back_is_copied_or_refused():
    session = compiled(Mode.OUTPUT_INSIDE)
    once = session.run(X)["y"]
    wanted = small_reference(session.parameters, once)["y"]
    assert_close(session.run(once)["y"], wanted)
    session.set_mode(Mode.INPUT_USER)
    with pytest.raises(ty.ArgumentError, match="overlaps the session's own memory"):
        session.run(session.run(X)["y"])


def test_user_outputs_belong_to_the_caller():
    session = compiled(export=True)
    assert "y" not in planned_handles(session)
    first, wanted = session.run(X), small_reference(session.parameters, X)
    session.run(-X)
    session.run(noise(1, 3, 4, 4))
    session.close()
    for handle, value in first.items():
        assert_close(value, wanted[handle])


def test_out_is_written_in_place():
    session, y = compiled(export=True), np.empty(SHAPE, np.float32)
    assert session.run(X, out={"y": y})["y"] is y
    assert_close(y, small_reference(session.parameters, X)["y"])
    x = X.copy()
    np.testing.assert_array_equal(session.run(x, out={"y": x})["y"], y)  # the input was copied first


def test_bad_out_arrays_are_refused():
    session, big = compiled(Mode.INPUT_USER, export=True), np.zeros(16 * 120, np.float32)
    x = X.copy()
    for out, message in [
        ({"y": x}, "overlaps input 'x'"),
        (
            {"y": big[:360].reshape(SHAPE), "features": big.reshape(1, 16, 12, 10)},
            r"overlaps out\['y'\]",
        ),
        ({"y": np.zeros((1, 3, 10, 12), np.float32)}, "must have shape"),
        ({"y": np.zeros(SHAPE)}, "must be float32"),
        ({"y": np.zeros(SHAPE, np.float32, "F")}, "C-contiguous"),
        ({"y": np.frombuffer(bytes(X.nbytes), np.float32).reshape(SHAPE)}, "read-only"),
        ({"c1": x}, "no output is named 'c1'"),
    ]:
        with pytest.raises(ty.TileryError, match=message):
            session.run(x, out=out)
    np.testing.assert_array_equal(x, X)


def test_direct_plans_at_once_and_resizes_by_itself():
    session = compiled(Mode.RESIZE_DIRECT)
    assert session.reserved_bytes == session.plan.total_bytes > 0
    assert_runs_right(session, noise(2, 3, 4, 4))
    assert session.shapes == {"x": (2, 3, 4, 4)}


def test_defer_waits_for_resize(empty_cache):
    session = compiled(Mode.RESIZE_DEFER)
    assert (session.kernels_compiled, session.reserved_bytes) == (0, 0)
    with pytest.raises(ty.SessionError, match="call resize"):
        session.run(X)
    session.resize()
    assert session.kernels_compiled > 0
    with pytest.raises(ty.SessionError, match="call resize"):
        session.run(noise(1, 3, 4, 4))
    assert_runs_right(session, X)


@pytest.mark.parametrize(
    "target", ["metal", {"kind": "cuda"}, {"kind": "llvm", "mtriple": "riscv64-linux-gnu"}]
)
def test_an_absent_target_is_an_error_under_fix_and_the_cpu_under_auto(target):
    with pytest.raises(ty.UnsupportedError, match="BACKEND_AUTO"):
        compiled(target=target)
    session = compiled(Mode.BACKEND_AUTO, target=target)
    assert session.target.startswith("llvm")
    assert "fell back" in session.target_reason
    with pytest.raises(ty.UnsupportedError):
        session.set_mode(Mode.BACKEND_FIX)
    assert_runs_right(session, X)


@pytest.mark.parametrize("mode", [Mode.MEMORY_COLLECT, Mode.MEMORY_CACHE])
def test_a_resize_leaves_no_stale_padding(mode):
    y = ty.conv(ty.image("x", 1), weight=np.ones((1, 1, 3, 3)), padding=1, bias=False, name="y")
    session, edge = ty.compile(ty.Graph(y), modes=[mode]), np.array([2, 3, 3, 2])
    for size in (4, 2, 4):
        wanted = np.outer(edge, edge) if size == 4 else np.full((2, 2), 4)
        np.testing.assert_array_equal(session.run(np.ones((1, 1, size, size)))["y"][0, 0], wanted)


def fixed_on_height(*modes):
    session = compiled(*modes)
    session.set_mode(Mode.RESIZE_CHECK)
    session.resize({"x": (1, 3, 4, 10)})
    session.set_mode(Mode.RESIZE_FIX)
    return session


@pytest.mark.parametrize("mode", [Mode.MEMORY_COLLECT, Mode.MEMORY_CACHE])
def test_memory_after_a_hundred_heights(mode):
    session, largest = fixed_on_height(mode), 0
    for height in (*range(8, 108), 8):
        session.run(np.zeros((1, 3, height, 10)))
        largest = max(largest, session.plan.total_bytes)
    assert session.plan.total_bytes < largest
    assert session.reserved_bytes == (largest if mode is Mode.MEMORY_CACHE else session.plan.total_bytes)
    session.set_mode(Mode.MEMORY_COLLECT)
    assert session.reserved_bytes == session.plan.total_bytes


def test_cache_returns_to_a_known_plan_in_the_same_memory_with_present_weights():
    session = compiled(Mode.MEMORY_CACHE)
    plan, slot = session.plan, session.input("x")
    session.resize({"x": (1, 3, 4, 4)})
    session.reload({"c1.weight": noise(16, 3, 3, 3)})
    assert_runs_right(session, X)
    assert session.plan is plan
    assert np.shares_memory(session.input("x"), slot)


def test_fix_builds_generic_kernels_and_freezes_the_rest(empty_cache):
    session = fixed_on_height()
    count = session.kernels_compiled
    for height in (1, 2, 7, 33):
        assert_runs_right(session, noise(1, 3, height, 10))
    assert session.kernels_compiled == count
    with pytest.raises(ty.ShapeError, match="axis 3 is frozen at 10"):
        session.run(noise(1, 3, 4, 4))
    session.set_mode(Mode.RESIZE_CHECK)
    assert_runs_right(session, noise(1, 3, 4, 4))
    assert session.kernels_compiled > count


def test_fix_needs_a_check():
    for attempt in (lambda: compiled(Mode.RESIZE_FIX), lambda: fixed_on_height().set_mode(Mode.RESIZE_FIX)):
        with pytest.raises(ty.SessionError, match="RESIZE_CHECK"):
            attempt()


def test_generic_kernels_refuse_a_broadcast_that_they_were_not_built_for():
    session = ty.compile(ty.Graph(ty.image("a", 1) + ty.image("b", 1)), modes=[Mode.RESIZE_CHECK])
    for height in (2, 3):
        session.resize({"a": (1, 1, height, 2), "b": (1, 1, height, 2)})
    session.set_mode(Mode.RESIZE_FIX)
    with pytest.raises(ty.ShapeError, match="RESIZE_CHECK thaws"):
        session.resize({"b": (1, 1, 1, 2)})


def test_only_compile_overrides_a_declared_size():
    graph = ty.Graph(ty.relu(ty.image("x", 3, 8, 8), name="y"))
    session = ty.compile(graph, {"x": SHAPE})
    assert session.run(noise(2, 3, 12, 10))["y"].shape == (2, 3, 12, 10)
    with pytest.raises(ty.ShapeError, match="axis 2 is declared as 12"):
        session.resize({"x": (1, 3, 8, 8)})


@pytest.mark.parametrize("side", [200_000, 2**40])
def test_a_shape_too_large_is_refused_and_the_session_goes_on(side):
    session = compiled()
    session.input("x")[...] = X
    before = session.kernels_compiled, session.reserved_bytes, session.plan
    with pytest.raises(ty.MemoryLimitError, match=r"\d bytes"):
        session.resize({"x": (1, 3, side, side)})
    assert (session.kernels_compiled, session.reserved_bytes, session.plan) == before
    assert_close(session.run()["y"], small_reference(session.parameters, X)["y"])
