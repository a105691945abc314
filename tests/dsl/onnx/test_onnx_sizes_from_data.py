"""Shapes that a model computes from its data, and loops that append, as in Mask R-CNN and Keypoint R-CNN."""

import numpy as np
import pytest
from comparing import assert_close
from depth import thorough
from onnx_models import assert_matches_onnxruntime, model, random, reference

import tilery as ty
from tilery.dsl.onnx.intervals import interval_of
from tilery.dsl.symbolic import dims

PEAKS = """(float[N, 2, 4, 4] maps, float[N, 2] sides) => (int64[?, 2] places)
    <bool yes = {1}, float one = {1}, float most = {12}, int64[2] none = {0, 2}, int64[1] front = {0},
     int64[2] planes = {1, 2}, int64[3] flat = {1, 2, -1}> {
    clipped = Clip(sides, one, most)  whole = Ceil(clipped)  n = Shape<end = 1>(sides)
    start = ConstantOfShape<value = int64[1] {0}>(none)
    places = Loop(n, yes, start) <body = turn (int64 i, bool go, int64[?, 2] old)
            => (bool on, int64[?, 2] new) {
        on = Identity(go)  own = Gather(maps, i)  batch = Unsqueeze(own, front)
        side = Gather(whole, i)  size = Cast<to = 7>(side)  sizes = Concat<axis = 0>(planes, size)
        large = Resize<mode = "cubic">(batch, , , sizes)  rows = Reshape(large, flat)
        place = ArgMax<axis = 2, keepdims = 0>(rows)  same = Cast<to = 7>(old)
        new = Concat<axis = 0>(same, place)
    }>
}"""
PASTED = """(float[N, 1, 4] masks, float[N, 2] spans, float[W] line) => (float[?, 1, W] pasted)
    <float zero = {0}, int64[1] a = {0}, int64[1] b = {1}, int64[1] c = {2}, int64[2] ones = {1, 1}> {
    width = Shape(line)  real = Cast<to = 1>(width)  low = Max(spans, zero)  within = Min(low, real)
    ends = Cast<to = 7>(within)  first = Gather<axis = 1>(ends, a)
    sure = Greater(first, a)  kept = Squeeze(sure, b)  chosen = Compress<axis = 0>(ends, kept)
    none = Concat<axis = 0>(a, b, width)  start = ConstantOfShape(none)  n = Shape<end = 1>(chosen)
    pasted = Loop(n, , start) <body = turn (int64 i, bool go, float[?, 1, W] old)
            => (bool on, float[?, 1, W] new) {
        on = Identity(go)  own = Gather(masks, i)  mask = Unsqueeze(own, a)  span = Gather(chosen, i)
        left = Gather(span, a)  right = Gather(span, b)  length = Sub(right, left)  rest = Sub(width, right)
        sizes = Concat<axis = 0>(ones, length)  middle = Resize<mode = "linear">(mask, , , sizes)
        s0 = Concat<axis = 0>(ones, left)  before = ConstantOfShape(s0)
        s1 = Concat<axis = 0>(ones, rest)  after = ConstantOfShape(s1)
        all = Concat<axis = 2>(before, middle, after)  row = Slice(all, a, width, c)
        new = Concat<axis = 0>(old, row)
    }>
}"""
APPENDED = """(float[2, N] x) => (float[2, ?] y, float[2, N] last, float[?, 2, N] rows)
    <int64 most = {40}, bool yes = {1}, float limit = {100}> {
    y, last, rows = Loop(most, yes, x, x) <body = turn (int64 i, bool go, float[2, ?] old, float[2, N] a)
            => (bool on, float[2, ?] new, float[2, N] b, float[2, N] row) {
        b = Add(a, a)  row = Neg(b)  top = ReduceMax<keepdims = 0>(b)  on = Less(top, limit)
        new = Concat<axis = -1>(old, b)
    }>
}"""


def assert_runs_match(session, source, *feeds):
    for inputs in feeds:
        found = session.run(inputs)
        for name, expected in reference(source, inputs).items():
            assert found[name].shape == expected.shape
            assert_close(found[name], expected)


def test_each_turn_resizes_to_a_size_of_its_own():
    sides = np.float32([[3.5, 11.2], [50, 4], [-2, 7]])
    assert_matches_onnxruntime(model(PEAKS), {"maps": random(3, 2, 4, 4), "sides": sides})


@thorough
def test_pasting_with_open_sizes_saving_and_export(tmp_path):
    def feed(width, *spans):
        return {"masks": random(len(spans), 1, 4), "spans": np.float32(spans), "line": random(width)}

    source = model(PASTED)
    ty.from_onnx(source).save(tmp_path / "graph.tilery")
    shapes = [{"masks": (n, 1, 4), "spans": (n, 2), "line": (w,)} for n, w in ((2, 9), (3, 30))]
    session = ty.compile(ty.Graph.load(tmp_path / "graph.tilery"), shapes[0], max_shapes=shapes[1])
    session.export(tmp_path / "m.so")
    for one in (session, ty.load(tmp_path / "m.so")):
        with pytest.raises(ty.ShapeError, match=r"Resize '.*middle' got a size that is negative"):
            one.run(feed(9, (5, 2)))
        no_turn = feed(9, (0, 3), (-1, 4))
        assert_runs_match(one, source, feed(9, (1, 3), (2, 99)), no_turn, feed(30, (1, 30), (0, 1), (7, 8)))


def test_a_loop_appends_on_any_axis_until_its_data_ends_it():
    source = model(APPENDED)
    session = ty.compile(ty.from_onnx(source), (2, 3))
    assert_runs_match(session, source, {"x": random(2, 3)}, {"x": random(2, 3) * 1e3})


def test_a_value_that_a_turn_also_reads_is_not_taken_for_a_list():
    with pytest.raises(ty.UnsupportedError, match="its shapes change"):
        source = APPENDED.replace("(b)  on", "(old)  on").replace("[2, N]", "[2, 3]")
        ty.compile(ty.from_onnx(model(source)))


def test_a_size_beyond_its_bound_ends_the_run_and_one_with_no_bound_is_refused():
    text = "(float[1] x) => (float[?] y) { z = Mul(x, w) s = Cast<to = 7>(z) y = ConstantOfShape(s) }"
    with pytest.raises(ty.UnsupportedError, match=r"ConstantOfShape 'y': .*'s' must .* have a bound"):
        ty.from_onnx(model(text, w=np.float32(10)))
    session = ty.compile(
        ty.from_onnx(model(text.replace("z = Mul(x", "p = Sigmoid(x) z = Mul(p"), w=np.float32(10)))
    )
    assert session.run(np.float32([0]))["y"].shape == (5,)
    for weight in (1000, -10):
        session.reload({"w": np.float32(weight)})
        with pytest.raises(ty.ShapeError, match="ConstantOfShape 'y' got a size that is negative, or above"):
            session.run(np.float32([0]))


@pytest.mark.parametrize("seed", range(4))
def test_intervals_hold_every_value(seed):
    generator = np.random.default_rng(seed)
    x, values = ty.tensor("x", (500,)), generator.normal(0, 20, (3, 500)).astype(np.float32)
    pool = [
        (ty.clip(x, *ends), np.clip(row, *ends))
        for row, ends in zip(values, [(-3, 8), (2, 30.5), (-9, -1)], strict=True)
    ]
    steps = [
        *[(f, f) for f in (lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b)],
        *[(f, f) for f in (lambda a, _: a * -0.3, lambda a, _: 1.7 * a, lambda a, _: a / 0.7)],
        (ty.maximum, np.maximum),
        (ty.minimum, np.minimum),
        (lambda a, _: ty.ceil(a), lambda a, _: np.ceil(a)),
        (lambda a, _: ty.relu(a), lambda a, _: np.maximum(a, 0)),
        (lambda a, b: ty.where(a > 1, a, b), lambda a, b: np.where(a > 1, a, b)),
    ]
    for position in generator.permutation(2 * len(steps)):
        operands = zip(*(pool[n] for n in generator.integers(len(pool), size=2)), strict=True)
        node, array = (step(*pair) for step, pair in zip(steps[position // 2], operands, strict=True))
        below, above = (dims.evaluate(end, {}) for end in interval_of(node))
        assert -below <= array.min() and array.max() <= above
        pool.append((node, array))
