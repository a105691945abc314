"""`ty.compute(..., schedule=)`: the user's loops run, are kept as data, and are checked."""

import dataclasses
import json

import numpy as np
import pytest
from comparing import assert_close
from depth import thorough
from networks import noise
from tvm import te

import tilery as ty
from tilery.dsl.saving import attributes
from tilery.runtime.compiler import programs
from tilery.schedules.tuning.model import CostModel
from tilery.schedules.tuning.search import Search


def product(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    c = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")
    return te.compute(c.shape, lambda i, j: te.tanh(c[i, j] / 8), name="D")


def tiled(sch):
    i, j = sch.get_loops(sch.get_sblock("D"))
    (io, ii), (jo, ji) = sch.split(i, [None, 4]), sch.split(j, [None, 16])
    sch.reorder(io, jo, ii, ji)
    sch.vectorize(ji)
    c = sch.get_sblock("C")
    sch.compute_at(c, jo, preserve_unit_loops=True)
    *_, row, column, k = sch.get_loops(c)
    sch.reorder(k, row, column)
    sch.unroll(row)
    sch.vectorize(column)
    sch.parallel(jo)
    sch.decompose_reduction(c, k)


def packed(sch):
    c = sch.get_sblock("C")
    i, j, k = sch.get_loops(c)
    jo, ji = sch.split(j, [None, 8])
    sch.reorder(jo, i, k, ji)
    sch.cache_read(c, 1, "global")
    sch.transform_layout(c, ("read", 1), lambda k, j: (j // 8, k, j % 8))
    sch.reverse_compute_at(sch.cache_write(c, 0, "local"), i)
    sch.vectorize(ji)
    sch.annotate(k, "pragma_auto_unroll_max_step", 64)


def factored(sch):
    *_, k = sch.get_loops(sch.get_sblock("C"))
    partial = sch.rfactor(sch.split(k, [None, 4])[1], 2)
    sch.parallel(sch.get_loops(partial)[0])


def node(schedule, rows=None):
    a, b = ty.tensor("a", (rows, 24)), ty.tensor("b", (24, 40))
    return ty.compute(product, a, b, schedule=schedule, name="y")


def graph(schedule, rows=None):
    return ty.Graph(node(schedule, rows))


def opened(session, *shapes):
    session.set_mode("RESIZE_CHECK")
    for shape in shapes:
        session.resize(shape)
    session.set_mode("RESIZE_FIX")
    return session


def check(session, rows):
    a, b = noise(rows, 24), noise(24, 40)
    assert_close(session.run({"a": a, "b": b})["y"], np.tanh(a.astype("float64") @ b / 8), 1e-5)


@pytest.fixture
def unchecked(monkeypatch):
    """The check starts a process, and these tests compare with NumPy."""
    monkeypatch.setattr(programs, "check_schedules", lambda *_: None)


@pytest.mark.parametrize("schedule", [tiled, packed, factored, lambda sch: None])
def test_a_schedule_computes_the_definition_at_fixed_and_open_sizes(schedule, unchecked):
    session = ty.compile(graph(schedule), {"a": (30, 24)}, threads=2)
    check(session, 30)
    opened(session, {"a": (30, 24)}, {"a": (31, 24)})
    for rows in (30, 1, 0, 101):
        check(session, rows)
    assert session.kernels[0].schedule == "manual schedule"


def test_the_loops_are_the_users(unchecked):
    source = ty.compile(graph(tiled, 64)).kernels[0].source
    assert "T.parallel(T.int64(48))" in source and "T.unroll(T.int64(4))" in source
    assert "T.vectorized(T.int64(16))" in source and "tanh" not in source


def blur(x):
    n, c, h, w = x.shape
    rows = te.compute(
        x.shape, lambda n, c, y, i: x[n, c, y, i] + x[n, c, y, te.min(i + 1, w - 1)], name="rows"
    )
    above = te.compute(x.shape, lambda *i: rows(*i) > 0, name="above")
    return te.compute(
        (n, c, h - 1, w),
        lambda n, c, y, i: ty.where(above[n, c, y, i], rows[n, c, y, i], rows[n, c, y + 1, i]),
        name="out",
    )


def in_strips(sch):
    _, c, y, x = sch.get_loops(sch.get_sblock("out"))
    strip, _ = sch.split(y, [None, 4])
    for name in ("above", "rows"):
        sch.compute_at(sch.get_sblock(name), strip)
    sch.vectorize(x)
    sch.parallel(c)


def test_a_scheduled_kernel_between_other_layers(unchecked):
    x, weight = noise(2, 8, 11, 21), noise(8, 8, 1, 1)

    def compiled(schedule):
        h = ty.conv(ty.image("x", 8), 8, 1, weight=weight, bias=False)
        h = ty.relu(ty.compute(blur, h, schedule=schedule) + 1)
        y = ty.conv(h, 8, 1, weight=weight, bias=False, name="y")
        return ty.compile(ty.Graph(y), x.shape)

    session = compiled(in_strips)
    assert_close(session.run(x)["y"], compiled(None).run(x)["y"], 1e-5)
    with pytest.raises(ty.UnsupportedError, match="whose size is open"):
        opened(session, {"x": x.shape}, {"x": (2, 8, 11, 22)}).run(x)


def test_it_is_checked_saved_and_exported(tmp_path):
    graph(tiled).save(tmp_path / "g")
    session = ty.compile(ty.Graph.load(tmp_path / "g"), {"a": (9, 24)})
    assert session.kernels[0].schedule == "manual schedule"
    session.export(tmp_path / "m.so")
    check(ty.load(tmp_path / "m.so"), 9)


def test_only_a_scheduled_kernel_stores_the_field():
    plain, own = (node(schedule).filter.op for schedule in (None, tiled))
    assert list(attributes.encode(plain)["Compute"]) == ["inputs", "dtypes", "stages", "gradients"]
    assert attributes.decode(attributes.encode(own), attributes.stored_classes()) == own != plain
    assert own == node(tiled).filter.op


@thorough
def test_a_schedule_that_changes_the_result_is_refused():
    def transposing(sch):
        sch.transform_layout(sch.get_sblock("C"), ("read", 1), lambda k, j: (j, k))

    y = ty.compute(product, ty.tensor("a", (4, 8)), ty.tensor("b", (8, 8)), schedule=transposing, name="y")
    with pytest.raises(ty.GraphError, match=r"node 'y'.*differs from the definition"):
        ty.compile(ty.Graph(y))


def loop(sch, number):
    return sch.get_loops(sch.get_sblock("C"))[number]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (3, "must be a function"),
        (lambda sch: sch.get_sblock("E"), "name: E.*blocks are 'C', 'D'"),
        (lambda sch: sch.parallel(loop(sch, 2)), "schedule failed .parallel"),
        (lambda sch: 1 / 0, "ZeroDivisionError"),
        (lambda sch: sch.bind(loop(sch, 0), "threadIdx.x"), "cannot use bind"),
        (lambda sch: sch.annotate(loop(sch, 0), "pragma_import_llvm", "x"), "not with pragma_import_llvm"),
        (lambda sch: sch.transform_layout("C", ("read", 1), lambda k, j: (j, k)), "layout of 'input1'"),
        (lambda sch: [sch.unroll(loop(sch, n)) for n in range(3)], "unrolling 'i' makes"),
        (lambda sch: [sch.reorder(loop(sch, 2), loop(sch, 0)), sch.parallel(loop(sch, 1))], "Reorder them"),
    ],
)
def test_what_is_refused(schedule, message, unchecked):
    with pytest.raises(ty.TileryError, match=message):
        ty.compile(graph(schedule, 64))


def test_a_damaged_trace_is_an_error(unchecked):
    op = node(tiled).filter.op
    for text in ("{", json.dumps({"names": [], "trace": [[], []]}), op.schedule.replace('"l1"', '"l99"', 1)):
        sources = [ty.tensor("a", (4, 24)), ty.tensor("b", (24, 40))]
        with pytest.raises(ty.GraphError, match="cannot be replayed"):
            ty.compile(ty.Graph(ty.Filter(dataclasses.replace(op, schedule=text), sources).result))


@thorough
def test_metal_says_that_it_ignores_the_schedule(unchecked):
    with pytest.warns(ty.SlowPathWarning, match="is for CPUs"):
        check(ty.compile(graph(tiled, 6), target="metal-emulated"), 6)


def test_tuning_leaves_it_alone(unchecked):
    (step,) = ty.compile(graph(tiled, 8)).kernels
    search = Search(step._step.definition, step._machine, (), 0, CostModel())
    assert search.propose([(("algorithm", "generic"),)]) is None
