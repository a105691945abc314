"""What a session's plan holds: formats, allocators, workspaces and shared bytes."""

import tracemalloc

import numpy as np
import pytest
from comparing import assert_close
from depth import first_of, thorough
from networks import assert_runs_right, noise, row, small_graph, small_reference

import tilery as ty
from tilery import ArrayType, zoo
from tilery import SessionMode as Mode

SHAPE = (1, 3, 12, 10)
X = noise(*SHAPE)


def buffer_of(session, handle):
    (found,) = [buffer for buffer in session.plan.buffers if handle in buffer.handles]
    return found


def test_instance_norm_in_float16_does_not_overflow():
    graph = ty.Graph(ty.instance_norm(ty.image("x", 1), name="y"), format="float16")
    y = ty.compile(graph).run(row(-512, 512, -512, 512))["y"]
    assert y.dtype == np.float16
    np.testing.assert_array_equal(y, row(-1, 1, -1, 1))


ROUNDED = {
    "float16": lambda x: x.astype(np.float16).astype(np.float32),
    "unorm8": lambda x: np.rint(np.clip(x, 0, 1) * 255) / 255,
    "unorm16": lambda x: np.rint(np.clip(x, 0, 1) * 65535) / 65535,
}


@pytest.mark.parametrize("mode", [Mode.CODEGEN_ENABLE, Mode.CODEGEN_DISABLE])
@pytest.mark.parametrize("name", ROUNDED)
def test_a_format_rounds_whether_or_not_the_node_is_stored(name, mode):
    h = ty.multiply(ty.image("x", 3), 0.5, name="h")
    h.format = name
    session = ty.compile(ty.Graph(ty.multiply(h, 2, name="y")), modes=[mode])
    np.testing.assert_array_equal(session.run(X)["y"], ROUNDED[name](X * 0.5) * 2)
    assert len(session.kernels) == (1 if mode is Mode.CODEGEN_ENABLE else 2)


@pytest.mark.parametrize("mode", [Mode.INPUT_INSIDE, Mode.INPUT_USER])
def test_a_photograph_is_a_unorm8_input_as_it_is(mode):
    photo = np.arange(360).astype(np.uint8).reshape(SHAPE)
    graph = small_graph()
    graph["x"].format = "unorm8"
    session = ty.compile(graph, modes=[mode])
    assert_close(session.run(photo)["y"], small_reference(session.parameters, photo / 255)["y"])


def test_unorm_inputs_and_results_are_codes():
    session = ty.compile(ty.Graph(1 - ty.image("x", 1), format="unorm8"))
    (y,) = session.run(row(-1, 0.2, 2, np.nan)).values()
    assert (y.dtype, y.ravel().tolist()) == (np.uint8, [255, 204, 0, 255])


def test_a_narrower_format_shrinks_the_plan_and_spares_the_weights():
    graph, sizes = small_graph(), {}
    for name, tolerance in (("float32", 1e-5), ("float16", 5e-3)):
        graph.format = name
        session = ty.compile(graph, {"x": SHAPE})
        sizes[name] = buffer_of(session, "c1").size
        assert_close(session.run(X)["y"], small_reference(session.parameters, X)["y"], tolerance)
    assert sizes["float16"] * 2 == sizes["float32"]


@pytest.mark.parametrize("mode", [Mode.OUTPUT_USER, Mode.OUTPUT_INSIDE])
def test_a_persistent_node_has_its_own_block(mode):
    graph = small_graph(export=True)
    graph["norm1"].allocator = graph["features"].allocator = "persistent"
    session = ty.compile(graph, {"x": SHAPE}, modes=[mode])
    own = buffer_of(session, "norm1")
    assert [b for b in session.plan.buffers if b.workspace == own.workspace] == [own]
    assert (own.first_step, own.last_step) == (0, len(session.kernels) - 1)
    assert_runs_right(session, X)
    first = session.run(X)["features"]
    assert np.shares_memory(first, session.run(-X)["features"]) == (mode is Mode.OUTPUT_INSIDE)


@pytest.mark.parametrize("handle", ["x", "c1", "y"])
def test_kernels_write_what_an_allocator_gives(handle):
    graph, made = small_graph(), []

    def allocate(shape, dtype):
        made.append(np.empty(shape, dtype))
        return made[-1]

    graph[handle].allocator = allocate
    session = ty.compile(graph)
    out = session.run(X)
    assert list(out) == ["y"]
    assert_close(made[-1], ({"x": X} | small_reference(session.parameters, X))[handle])
    assert (out["y"] is made[-1]) == (handle == "y")


def test_an_allocators_array_is_checked():
    graph = small_graph()
    graph["c1"].allocator = lambda shape, dtype: np.empty(3, dtype)
    with pytest.raises(ty.ShapeError, match="allocator of 'c1'"):
        ty.compile(graph).run(X)


def test_workspaces_place_each_array_type():
    manager = ty.WorkspaceManager(
        {ArrayType.FF_WORKING_MEM: ty.Workspace("scratch"), ArrayType.INPUT: None},
        default=ty.Workspace("main"),
    )
    session = ty.compile(small_graph(), {"x": SHAPE}, workspaces=manager)
    homes = {buffer.array_type: buffer.workspace for buffer in session.plan.buffers}
    assert (homes[ArrayType.FF_WORKING_MEM], homes[ArrayType.ACTIVATIONS]) == ("scratch", "main")
    assert "scoped out" in homes[ArrayType.INPUT]
    assert session.workspaces is manager
    assert_runs_right(session, X)
    manager.set_configuration(ArrayType.FF_WORKING_MEM, ty.Workspace("small", max_bytes=64))
    assert session.plan.spills
    assert_runs_right(session, X)


def test_a_failing_workspace_leaves_the_session_at_its_old_shape():
    manager = ty.WorkspaceManager(
        {ArrayType.ACTIVATIONS: ty.Workspace("tight", max_bytes=2**14, spill="fail")}
    )
    session = ty.compile(small_graph(), {"x": SHAPE}, workspaces=manager)
    with pytest.raises(ty.MemoryLimitError, match=r"'tight'.*c1"):
        session.run(noise(1, 3, 40, 40))
    assert session.shapes == {"x": SHAPE}
    assert_runs_right(session, X)


def test_sessions_can_share_convolution_scratch():
    scratch, manager = np.zeros(2**20, np.uint8), ty.WorkspaceManager()
    manager.set_helper_workspace(ty.CONVOLUTION_WORKSPACE_KEY, scratch)
    sessions = [ty.compile(small_graph(), {"x": SHAPE}, workspaces=manager) for _ in range(2)]
    for session in sessions:
        assert_runs_right(session, X)
    assert scratch.any()
    assert sessions[0].reserved_bytes < ty.compile(small_graph(), {"x": SHAPE}).reserved_bytes


def test_elementwise_steps_run_in_place_and_reshapes_are_views():
    a = ty.conv(ty.image("x", 3), 8, 1, name="a")
    b = ty.multiply(a, ty.global_avg_pool(a), name="b")
    flat = ty.flatten(ty.global_max_pool(b * b + ty.global_avg_pool(b), name="pooled"), name="flat")
    session = ty.compile(ty.Graph(ty.dense(flat, 2)), {"x": SHAPE})
    assert buffer_of(session, "a") is buffer_of(session, "b")
    assert buffer_of(session, "pooled") is buffer_of(session, "flat")
    assert not any("flat" in step.nodes for step in session.kernels)


def test_padding_and_upsampling_are_applied_as_a_convolution_reads():
    y = ty.conv(ty.pad(ty.upsample(ty.relu(ty.image("x", 3))), 1, "reflect"), 4, 3)
    (step,) = ty.compile(ty.Graph(y), {"x": SHAPE}).kernels
    assert step.filters == ("relu", "upsample", "pad", "conv")


def test_producers_write_straight_into_a_concatenation():
    x = ty.image("x", 3)
    a, b, c = (ty.conv(x, n, 1, name=name) for name, n in (("a", 5), ("b", 16), ("c", 2)))
    graph = ty.Graph(
        ty.conv(ty.concat([ty.concat([a, b]), c], name="all"), 4, 3, name="y"), ty.max_pool(b, 2)
    )
    session = ty.compile(graph, {"x": SHAPE})
    assert {"a", "b", "c", "all"} <= set(buffer_of(session, "all").handles)
    assert not any("concat" in step.filters for step in session.kernels)
    plain = ty.compile(graph, modes=[Mode.CODEGEN_DISABLE]).run(X)
    for handle, value in session.run(X).items():
        assert_close(value, plain[handle])


def test_the_plan_says_what_an_export_costs():
    without, session = (
        ty.compile(small_graph(e), {"x": SHAPE}, modes=[Mode.OUTPUT_INSIDE]) for e in (False, True)
    )
    assert session.plan.total_bytes > without.plan.total_bytes
    assert "features" in str(session.plan)
    assert session.plan.export_costs["features"].size == 16 * 120 * 4


def test_a_steady_run_allocates_no_array():
    x = noise(1, 3, 40, 40)
    session = ty.compile(small_graph(), {"x": x.shape}, modes=[Mode.OUTPUT_INSIDE])
    session.run(x)
    tracemalloc.start()
    for _ in range(100):
        session.run(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes // 4


@pytest.mark.parametrize(
    ("name", "mebibytes"),
    first_of([("resnet18", 6), ("unet", 20), ("style", 24), ("resnet50", 8), ("mobilenet_v2", 8)], 1),
)
@thorough
def test_zoo_plans_are_small_and_tight(name, mebibytes):
    network = zoo.network(name)
    plan = ty.compile(network.build(), {"x": network.shape}, threads=2).plan
    assert plan.total_bytes <= 1.05 * plan.lower_bound_bytes
    assert plan.total_bytes <= mebibytes * 2**20
