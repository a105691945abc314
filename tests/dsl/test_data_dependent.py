"""Sizes, branches and loops that depend on data, with the modes, open sizes, saving and export."""

import ctypes
import signal

import numpy as np
import pytest
import torch
from comparing import assert_close
from depth import first_of, thorough
from index_cases import greedy_nms
from onnx_models import assert_matches_onnxruntime, model, random, run

import tilery as ty
from tilery import SessionMode as Mode
from tilery.dsl.symbolic import dims


def detector():
    boxes, scores = ty.tensor("boxes", (None, 4)), ty.tensor("scores", (None,))
    sure = ty.reshape(ty.nonzero(scores > 0.5), [-1])
    boxes = ty.gather(boxes, sure)
    kept = ty.nms(boxes, ty.gather(scores, sure), 0.3)
    best = ty.gather(boxes, ty.strided_slice(kept, [0], [5]), name="best")
    return ty.Graph(best, ty.dense(ty.gather(boxes, kept), weight=np.eye(4), bias=False, name="all"))


def detected(boxes, scores):
    kept = boxes[scores > 0.5][greedy_nms(boxes[scores > 0.5], scores[scores > 0.5], 0.3)]
    return {"best": kept[:5], "all": kept}


def assert_detects(session, count, shift=0.0, **options):
    inputs = {"boxes": random(count, 4), "scores": random(count) + np.float32(shift)}
    found = session.run(inputs, **options)
    for handle, wanted in detected(**inputs).items():
        assert_close(found[handle], wanted)


@pytest.mark.parametrize(
    "modes",
    first_of([[], [Mode.OUTPUT_INSIDE, Mode.INPUT_USER], [Mode.CODEGEN_DISABLE], [Mode.MEMORY_CACHE]], 2),
    ids=str,
)
def test_counts_follow_the_data_with_no_new_plan(modes):
    session = ty.compile(detector(), {"boxes": (60, 4), "scores": (60,)}, modes=modes)
    plan, compiled = session.plan, session.kernels_compiled
    for shift in (0, -9, 9, -1.2):
        assert_detects(session, 60, shift)
    assert (session.plan, session.kernels_compiled) == (plan, compiled)


def test_open_sizes_saving_and_export(tmp_path):
    detector().save(tmp_path / "graph.tilery")
    session = ty.compile(ty.Graph.load(tmp_path / "graph.tilery"), modes=[Mode.RESIZE_CHECK])
    for count in (40, 90):
        session.resize({"boxes": (count, 4), "scores": (count,)})
    session.set_mode(Mode.RESIZE_FIX)
    session.export(tmp_path / "detector.so")
    loaded = ty.load(tmp_path / "detector.so")
    for one in (session, loaded, loaded.clone()):
        for count, shift in ((70, 0), (13, 9), (90, -9), (0, 0)):
            assert_detects(one, count, shift)


def test_a_library_gives_the_bound_before_a_run_and_the_truth_after(tmp_path):
    ty.compile(ty.Graph(ty.nonzero(ty.tensor("x", (6,))))).export(tmp_path / "m.so")
    library, session, shape = ctypes.CDLL(str(tmp_path / "m.so")), ctypes.c_void_p(), (ctypes.c_int64 * 2)()
    x, y = np.float32([0, 2, 0, 0, 5, 0]), np.zeros((6, 1), np.int64)
    assert (
        library.tilery_create(1, ctypes.byref(session)) == library.tilery_output_shape(session, 0, shape) == 0
    )
    assert shape[:] == [6, 1]
    assert library.tilery_run(session, *((ctypes.c_void_p * 1)(array.ctypes.data) for array in (x, y))) == 0
    library.tilery_output_shape(session, 0, shape)
    assert (shape[:], y[:2, 0].tolist(), library.tilery_output_bytes(session, 0)) == ([2, 1], [1, 4], 48)
    library.tilery_destroy(session)


def test_views_callbacks_and_peeks():
    session, seen = ty.compile(detector(), {"boxes": (30, 4), "scores": (30,)}), {}
    assert_detects(session, 30, after=lambda arrays, _: seen.update({h: a.shape for h, a in arrays.items()}))
    assert seen["all"] == session.peek("all").shape == detected(random(30, 4), random(30))["all"].shape
    assert session.profile().steps and "match_cast" in session.ir.script() and session._repr_html_()
    assert all(step.metal_source for step in session.kernels)


def test_what_cannot_work_is_refused_by_name():
    shapes, inputs = {"boxes": (9, 4), "scores": (9,)}, {"boxes": random(9, 4), "scores": random(9)}
    with pytest.raises(ty.UnsupportedError, match="need a CPU"):
        ty.compile(detector(), shapes, target="metal-emulated")
    with pytest.raises(ty.UnsupportedError, match="passes="):
        ty.compile(detector(), shapes, passes=[lambda module: module])
    with pytest.raises(ty.ArgumentError, match="depends on data"):
        ty.compile(detector()).run(inputs, out={"all": np.zeros((9, 4), np.float32)})
    with pytest.raises(ty.SessionError, match="no step can be skipped"):
        ty.compile(detector()).run(inputs, before=lambda *_: False)
    with pytest.raises(ty.ShapeError, match="no labels"):
        ty.loss(detector().results[0], "mse", labels="target")


def test_counts_that_do_not_fit_end_the_run(tmp_path):
    x = ty.tensor("x", (4,))
    session = ty.compile(ty.Graph(ty.add(ty.compress(x, x > 0), ty.compress(x, x < 0), name="y")))
    session.export(tmp_path / "m.so")
    for one in (session, ty.load(tmp_path / "m.so")):
        with pytest.raises(ty.ShapeError, match="add 'y' does not fit the sizes that this run has counted"):
            one.run(np.float32([1, 2, 3, -4]))
        assert one.run(np.float32([1, -2, 3, -4]))["y"].tolist() == [-1, -1]


def test_a_size_that_shrinks_as_a_count_grows_is_planned_at_its_largest():
    x = ty.tensor("x", (50,))
    rest = ty.strided_slice(x, [ty.nonzero(x).shape[0]], [None], name="rest")
    session = ty.compile(ty.Graph(ty.cumsum(rest + 1, 0, name="y")))
    assert session.run(np.zeros(50))["y"].tolist() == list(range(1, 51))
    assert session.run(np.ones(50))["y"].shape == (0,)


@pytest.mark.parametrize("seed", range(20))
def test_extremes_bound_every_value(seed):
    chance, symbols = np.random.default_rng(seed), [dims.Counted("m", most=5), dims.Counted("n", most=9)]
    operations = [
        dims.maximum,
        dims.minimum,
        lambda a, b: a - b,
        lambda a, b: a * b,
        lambda a, b: a // dims.maximum(b, 1),
    ]
    sizes = [*map(dims.Dim.of, symbols), 3, -2]
    for _ in range(6):
        sizes.append(operations[chance.integers(5)](*(sizes[n] for n in chance.integers(len(sizes), size=2))))
    for size in sizes:
        low, high = dims.extremes(size)
        assert all(
            low <= dims.evaluate(size, dict(zip(symbols, at, strict=True))) <= high
            for at in np.ndindex(6, 10)
        )


def test_training_through_a_selection():
    x, weight = random(20, 6), random(3, 6, seed=1)
    rows = ty.dense(ty.tensor("x", x.shape), weight=weight, bias=False, name="rows")
    chosen = ty.compress(rows, ty.gather(rows, 0, 1) > 0)
    found = ty.compile(ty.training_graph(ty.reduce_mean(chosen * chosen))).run(x)["rows.weight.grad"]
    leaf = torch.tensor(weight, dtype=torch.float64, requires_grad=True)
    theirs = torch.tensor(x).double() @ leaf.T
    theirs[theirs[:, 0] > 0].square().mean().backward()
    assert_close(found, leaf.grad)


def test_indices_from_data_never_write_out_of_bounds():
    at = ty.tensor("at", (4,), "int64")
    inputs = {"at": np.int64([-1, 2**61, -(2**61), 1]), "x": np.zeros(3)}
    computed = ty.scatter(ty.tensor("x", (3,)), at * at / at, np.float32([1, 2, 3, 4]), name="y")
    assert run(
        ty.Graph(ty.scatter(ty.tensor("x", (3,)), ty.maximum(at, at), np.float32([1, 2, 3, 4]), name="y")),
        inputs,
    )["y"].tolist() == [0, 4, 1]
    assert run(ty.Graph(computed), inputs)["y"].shape == (3,)
    with pytest.raises(ty.ArgumentError, match="holds the index"):
        run(ty.Graph(ty.scatter_nd(ty.tensor("x", (3,)), ty.unsqueeze(at, 1), 1.0)), inputs)
    with pytest.raises(ty.ShapeError, match="out of range"):
        ty.gather_elements(ty.tensor("x", (3,)), [3], 0)


def test_wild_boxes_and_grids_end_and_stay_in_bounds():
    wild = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 3])
    x, places = ty.tensor("x", (1, 3, 5, 5)), np.random.default_rng(0).choice(wild, (40, 4))
    boxes = ty.tensor("boxes", places.shape)
    results = [ty.roi_align(x, boxes, np.zeros(40, int), 2), ty.nms(boxes, ty.gather(boxes, 0, 1), 0.5)]
    results += [ty.grid_sample(x, ty.reshape(boxes, (1, 8, 10, 2)), "bicubic", "reflection")]
    found = list(run(ty.Graph(*results), {"x": random(1, 3, 5, 5), "boxes": places}).values())
    assert found[0].shape == (40, 3, 2, 2) and set(found[1]) <= set(range(40))


def test_sorting_orders_nan_zeros_and_ties_as_pytorch_does():
    x = np.random.default_rng(0).choice(
        np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1, -1]), (3, 700)
    )
    node = ty.tensor("x", x.shape)
    found = run(ty.Graph(ty.argsort(node), ty.top_k(node, 200)[1]), {"x": x}).values()
    for ours, descending in zip(found, (False, True), strict=True):
        assert_close(
            ours, torch.tensor(x).argsort(dim=1, descending=descending, stable=True)[:, : ours.shape[1]]
        )


BRANCHES = """(float[N] x) => (float[?] y) <float zero = {0}, int64[1] first = {0}> {
    positive = Greater(x, zero)  kept = Compress(x, positive)  count = Size(kept)  any = Cast<to = 9>(count)
    y = If(any) <then_branch = a () => (float[?] t) { one = Gather(kept, first)  t = Add(kept, one) },
                 else_branch = b () => (float[?] e) { e = Exp(x) }>
}"""
COLLATZ = """(int64 n) => (int64 last, int64[?] path) <int64 most = {200}, bool yes = {1}, int64 one = {1}> {
    last, path = Loop(most, yes, n) <body = turn (int64 i, bool go, int64 m)
            => (bool on, int64 next, int64 row) {
        two = Constant<value_int = 2>()  rest = Mod(m, two)  odd = Equal(rest, one)
        next = If(odd) <then_branch = a () => (int64 t) { d = Add(m, m)  s = Add(d, m)  t = Add(s, one) },
                        else_branch = b () => (int64 e) { e = Div(m, two) }>
        on = Greater(next, one)  row = Identity(m)
    }>
}"""
NESTED = """(float[2, 8] x, int64 outer) => (float[2, 8] y, float[2, 8] z) {
    start = Neg(x)
    y, z = Loop(outer, , x, start) <body = turn (int64 i, bool go, float[2, 8] a, float[2, 8] b)
            => (bool on, float[2, 8] c, float[2, 8] d) {
        on = Identity(go)  d = Identity(a)
        c = Loop(i, , b) <body = inner (int64 j, bool go2, float[2, 8] h) => (bool on2, float[2, 8] g) {
            on2 = Identity(go2)  p = MatMul(h, w)  q = Add(p, start)  g = Tanh(q)
        }>
    }>
}"""
FOREVER = """(float x) => (float y) <bool yes = {1}> {
    y = Loop(, yes, x) <body = turn (int64 i, bool go, float a) => (bool on, float b) {
        b = Neg(a)  on = LessOrEqual(b, x2)
    }>
    x2 = Abs(x)
}"""
LISTS = """(float[3, N] x) => (float[?, N] y) <int64 three = {3}> {
    rows = SplitToSequence<keepdims = 0>(x)  none = SequenceEmpty()
    made = Loop(three, , none) <body = turn (int64 i, bool go, seq(float[N]) so_far)
            => (bool on, seq(float[N]) more) {
        on = Identity(go)  row = SequenceAt(rows, i)  sums = CumSum(row, axis)
        more = SequenceInsert(so_far, sums, axis)
    }>
    y = ConcatFromSequence<axis = 0, new_axis = 1>(made)
}"""


def test_a_branch_that_is_not_taken_does_not_run():
    source = model(BRANCHES)
    assert_matches_onnxruntime(source, {"x": random(9)}, {"x": -abs(random(9))})
    ran = []
    ty.compile(ty.from_onnx(source)).run(random(9), after=lambda _, step: ran.extend(step.filters))
    assert "add" in ran and "exp" not in ran


def test_a_loop_with_a_branch_and_rows(tmp_path):
    source = model(COLLATZ)
    assert_matches_onnxruntime(source, {"n": np.array(27)}, {"n": np.array(2)})
    ty.from_onnx(source).save(tmp_path / "graph.tilery")
    ty.compile(ty.Graph.load(tmp_path / "graph.tilery")).export(tmp_path / "m.so")
    assert ty.load(tmp_path / "m.so").run(np.array(6))["path"].tolist() == [6, 3, 10, 5, 16, 8, 4, 2]


def test_nested_loops_that_swap_their_values():
    feeds = ({"x": random(2, 8), "outer": np.array(count)} for count in (0, 1, 5))
    assert_matches_onnxruntime(model(NESTED, w=random(8, 8) / 3), *feeds)


def test_sequences():
    assert_matches_onnxruntime(model(LISTS, axis=np.int64(0)), {"x": random(3, 5)})


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_loop_that_never_ends_can_be_interrupted(is_exported, tmp_path):
    session = ty.compile(ty.from_onnx(model(FOREVER)))
    if is_exported:
        session.export(tmp_path / "m.so")
        session = ty.load(tmp_path / "m.so")
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            session.run(np.float32(1))
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert np.isnan(session.run(np.float32("nan"))["y"])


@thorough
def test_a_recurrent_layer_takes_any_length_with_no_new_kernel_and_trains():
    y, *_ = ty.lstm(ty.tensor("x", (None, None, 6)), 8, name="y")
    graph = ty.training_graph(ty.reduce_sum(y * y))
    layer = torch.nn.LSTM(6, 8).double()
    layer.load_state_dict(
        {f"{name[2:]}_l0": torch.tensor(p.value) for name, p in ty.Graph(y).parameters.items()}
    )
    session = ty.compile(graph, (3, 2, 6), modes=[Mode.RESIZE_CHECK])
    session.resize((5, 3, 6))
    session.set_mode(Mode.RESIZE_FIX)
    compiled, x = session.kernels_compiled, random(17, 4, 6)
    found = session.run(x)
    layer(torch.tensor(x).double())[0].square().sum().backward()
    for name, parameter in layer.named_parameters():
        assert_close(found[f"y.{name.removesuffix('_l0')}.grad"], parameter.grad, 1e-4)
    assert session.kernels_compiled == compiled
