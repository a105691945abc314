"""Damaged files, and graphs at and beyond the limits."""

import json
import os
import random
import shutil

import damage
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import assert_matches_onnxruntime, model, run
from paths import DATA

import tilery as ty
from tilery.dsl import limits
from tilery.dsl.onnx import folding
from tilery.dsl.operation import Op, Pointwise
from tilery.dsl.saving import vetting
from tilery.dsl.saving.attributes import stored_classes


def test_damaged_graph_files_and_models_are_lowered_or_refused(tmp_path):
    assert damage.hunt(tmp_path, range(60), runs=False).all()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"order": [0, 2, 3, 1]', '"order": [0, 2, 2, 1]'),
        ('"runs": [1, 3]', '"runs": [1, 4]'),
        ('"factors": [1, 1, 2, 2]', '"factors": [1, 1, 2, -2]'),
        ('"stride": [2, 2]', '"stride": [2, 4611686018427387904]'),
        ('"piece": 1', '"piece": -1'),
        ('"before": 1', '"before": -1'),
        ('{"Tile": {"repeats": [2, 1, 1, 1]}}', '{"Crop": {"axis": 0, "start": 99, "length": 2}}'),
        (
            '"ConvWeightGradient": {"window": {"Window": {"kernel": [3, 3]',
            '"ConvWeightGradient": {"window": {"Window": {"kernel": [3, 6]',
        ),
    ],
)
def test_a_graph_file_cannot_ask_for_what_no_filter_gives(old, new, tmp_path):
    changed = 0
    for graph in damage.sample_graphs():
        graph.save(tmp_path / "whole")
        data = (tmp_path / "whole").read_bytes()
        size = int.from_bytes(data[:8], "little")
        header = data[8 : 8 + size].replace(*(json.dumps(text)[1:-1].encode() for text in (old, new)))
        if header != data[8 : 8 + size]:
            changed += 1
            (tmp_path / "changed").write_bytes(len(header).to_bytes(8, "little") + header + data[8 + size :])
            with pytest.raises(ty.GraphError, match=r"no filter gives|must have shape"):
                ty.Graph.load(tmp_path / "changed")
    assert changed


def test_an_op_with_integer_attributes_is_vetted():
    by_shape_rule = {"Reshape", "Compute", "Expand", "Tile", "Count", "Require"}
    by_shape_rule |= {"Choose", "Carried", "Final", "Rows", "Suppression"}
    for name, kind in stored_classes().items():
        if issubclass(kind, Op) and not issubclass(
            kind, (Pointwise, *vetting.INTERNAL_OPS, *vetting._CONDITIONS)
        ):
            hints = [str(vetting._hints(kind)[field.name]) for field in kind.__dataclass_fields__.values()]
            assert name in by_shape_rule or not any("int" in hint or "Window" in hint for hint in hints), name


@pytest.mark.parametrize("name", ["library_v1.so", "bundle_v1.metal"])
def test_damaged_manifests_are_refused(name, tmp_path):
    for path in [DATA / "library_v1.so", *DATA.glob("bundle_v1.*")]:
        shutil.copy(path, tmp_path)
    chance, library = random.Random(0), (DATA / "library_v1.so").read_bytes()
    manifest, start = json.loads((DATA / "bundle_v1.json").read_text()), library.index(b"\x89Tilery")
    for _ in range(150):
        changed, flipped = damage.damage_json(manifest, chance), bytearray(library)
        flipped[start + chance.choice([*range(16), *range(20, 44), *range(48, 400)])] ^= (
            1 << chance.randrange(8)
        )
        (tmp_path / "library_v1.so").write_bytes(flipped)
        (tmp_path / "bundle_v1.json").write_text(json.dumps(changed) if changed != manifest else "[" * 9999)
        with pytest.raises(ty.TileryError, match=r"damaged|truncated|version|not (one|the)|is for"):
            ty.load(tmp_path / name)


def chain(steps, first="x", inputs="float[N,2,H,W] x", **initializers):
    """A model in which each step reads the one before as `$`."""
    names = [first, *(f"v{n}" for n in range(len(steps) - 1)), "y"]
    lines = (
        f"{new} = {step.replace('$', old)}" for old, new, step in zip(names, names[1:], steps, strict=False)
    )
    return model(f"({inputs}) => (float[?,?,?,?] y) {{ {' '.join(lines)} }}", **initializers)


def test_thousands_of_nodes_need_no_recursion(tmp_path):
    graph = ty.from_onnx(chain(["Add($, x)", "Transpose<perm=[0,1,3,2]>($)"] * 750))
    graph.save(tmp_path / "long")
    x = np.ones((1, 2, 2, 2), np.float32)
    assert (run(ty.Graph.load(tmp_path / "long"), {"x": x})["y"] == 751).all()


def test_a_long_chain_of_constants_follows_a_reload():
    weight = start = ty.parameter("w", np.zeros((2, 2), np.float32))
    for _ in range(700):
        weight = ty.softmax(weight, 0)
    session = ty.compile(ty.Graph(ty.add(ty.tensor("x", (2, 2)), weight, name="y")), modes=["MEMORY_CACHE"])
    session.reload({start.handle: np.ones((2, 2))})
    assert (session.clone().run(np.zeros((2, 2)))["y"] == 0.5).all()


def test_a_chain_of_slices_on_open_sizes():
    steps = ["Slice($, one, back, axis)", "MaxPool<kernel_shape=[1,2], ceil_mode=1>($)"] * 60
    source = chain(steps, one=[1], back=[-1], axis=[3])
    assert_matches_onnxruntime(source, {"x": np.arange(400, dtype=np.float32).reshape(1, 2, 1, 200)})


def test_reshaping_an_empty_tensor():
    y = ty.reshape(ty.relu(ty.tensor("x", (2, 0, 3))), (0, 5, 0), name="y")
    assert run(ty.Graph(y), {"x": np.zeros((2, 0, 3), np.float32)})["y"].shape == (0, 5, 0)


def nested_functions(levels):
    made = chain(["my.f0($)"])
    for level in range(levels):
        inner = (f"f{level + 1}", "my") if level + 1 < levels else ("Relu", "")
        calls = [helper.make_node(inner[0], [a], [b], domain=inner[1]) for a, b in ("ab", "bc")]
        made.functions.append(helper.make_function("my", f"f{level}", ["a"], ["c"], calls, made.opset_import))
    return made


def sparse_giant():
    made, one = chain(["Add($, s)"]), onnx.numpy_helper.from_array
    made.graph.sparse_initializer.append(
        helper.make_sparse_tensor(one(np.float32([1]), "s"), one(np.int64([0])), [2**32])
    )
    return made


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ty.from_onnx(nested_functions(60)), "limit is 200,000 nodes"),
        (lambda: ty.from_onnx(chain(["Relu($)"] * (limits.MAX_NODES + 1))), "limit is 200,000 nodes"),
        (lambda: ty.from_onnx(sparse_giant()), "bytes in sparse tensors"),
        (
            lambda: ty.from_onnx(chain(["Shape($)", "Add($, one)", *["Mul($, $)"] * 70], one=[1])),
            "too involved",
        ),
        (
            lambda: ty.from_onnx(chain(["Conv<strides=[1,99999999]>($, w)"], w=np.ones((2, 2, 1, 1), "f"))),
            "stride must be at most",
        ),
        (lambda: ty.tensor("x", (1,) * 9), "at most 8 axes"),
        (lambda: ty.conv(ty.image("x", 3), 10**9, 3), "bytes in a weight"),
        (
            lambda: ty.compile(ty.Graph(ty.tile(ty.tensor("x", (2, 2)), (2**62, 2**62)))),
            "limit for one tensor",
        ),
        (
            lambda: ty.compile(ty.Graph(ty.tensor("x", (1,)) + ty.expand(ty.constant(1.0), (2**37,)))),
            "can give",
        ),
    ],
)
def test_beyond_a_limit(make, message):
    with pytest.raises(ty.TileryError, match=message):
        make()


def test_folding_stops_at_its_budget_and_kernels_go_on(monkeypatch):
    monkeypatch.setattr(folding, "MAX_EXPANDED_BYTES", 1000)
    steps = ["ConstantOfShape<value=float[1] {1}>($)", *["Add($, $)"] * 8, "Add($, x)"]
    graph = ty.from_onnx(chain(steps, first="size", size=[100]))
    assert len(list(graph)) > 6
    assert (run(graph, {"x": np.zeros((1, 2, 1, 1), np.float32)})["y"] == 256).all()


@pytest.mark.parametrize(
    "read",
    [ty.from_onnx, ty.Graph.load, ty.load, lambda path: ty.compile(ty.Graph(ty.image("x")), records=path)],
)
def test_a_pipe_and_a_huge_file_are_not_read(read, tmp_path):
    os.mkfifo(tmp_path / "pipe.so")
    with pytest.raises(ty.FileError, match="not a plain file"):
        read(tmp_path / "pipe.so")
    with (tmp_path / "huge.json").open("wb") as file:
        file.write((2**32).to_bytes(8, "little"))
        file.truncate(2**33)  # a hole, which takes no room
    with pytest.raises(ty.TileryError, match=r"limit is|header too large|not a shared library"):
        read(tmp_path / "huge.json")
