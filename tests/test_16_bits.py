"""`precision="16bit"` with the modes, open sizes, reloads, exports and the tuner, and 16-bit ONNX files."""

import os

import numpy as np
import onnx
import pytest
from comparing import relative_rms
from depth import first_of, thorough
from networks import noise
from onnx_models import model
from random_graphs import draw_graph

import tilery as ty
from tilery import SessionMode as Mode

SEEDS = int(os.environ.get("TILERY_RANDOM_GRAPHS", "12"))
BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


def network():
    x = ty.image("x", 32)
    hidden = ty.relu(ty.conv(x, 64, 3, padding=1, name="first"), name="hidden")
    wide = ty.relu(ty.conv(hidden, 256, 1, name="second"), name="wide")
    return ty.Graph(ty.conv(ty.max_pool(wide, 2), 8, 1, name="y"))


@pytest.mark.parametrize("seed", first_of(range(SEEDS), 3))
def test_random_graphs_stay_near_float32(seed, tmp_path):
    random = np.random.default_rng(seed)
    graph = draw_graph(random)
    plain = ty.compile(graph, modes=[Mode.CODEGEN_DISABLE], precision="strict")
    fusion = Mode.CODEGEN_DISABLE if seed % 5 == 4 else Mode.CODEGEN_ENABLE
    session = ty.compile(graph, modes=[Mode.RESIZE_CHECK, fusion], precision="16bit")
    for number, (batch, *size) in enumerate([(1, 12, 9), (2, 17, 29), (3, 20, 11)]):
        if number == 2:
            session.set_mode(Mode.RESIZE_FIX)
        x = noise(batch, graph.inputs[0].shape[1], *size, seed=seed)
        wanted = plain.run(x)
        for handle, value in session.run(x).items():
            assert value.dtype == np.float32
            assert relative_rms(value, wanted[handle]) < 2e-2, handle


def test_weights_and_activations_take_half_the_bytes():
    shape = (1, 32, 32, 32)
    full, half = (ty.compile(network(), shape, precision=p, threads=1) for p in ("float32", "16bit"))
    sizes = [{buffer.name: buffer.size for buffer in session.plan.buffers} for session in (full, half)]
    assert [sizes[0][name] / sizes[1][name] for name in ("hidden", "wide")] == [2, 2]
    assert "16" in half.kernels[2].schedule.partition(" in ")[2]


def test_a_transformers_running_sum_stays_in_32_bits():
    x = ty.tensor("x", (16, 64))
    stream = ty.dense(x, 64, name="stream")
    for _ in range(2):
        stream = stream + ty.dense(ty.layer_norm(stream), 64)
    stages = ty.compile(ty.Graph(ty.dense(ty.layer_norm(stream), 8)), precision="16bit").stages
    assert "bfloat16" not in stages["choose_layouts"]


def test_callbacks_see_floats_and_may_change_them():
    x = noise(1, 32, 8, 8)
    session, seen = ty.compile(network(), precision="16bit"), {}

    def after(arrays, _):
        seen.update({handle: np.array(array) for handle, array in arrays.items()})
        if "wide" in arrays:
            arrays["wide"].fill(0)

    y = session.run(x, after=after)["y"]
    assert relative_rms(seen["hidden"], ty.compile(network()).peek("hidden", x)) < 5e-3
    assert np.array_equal(y, np.broadcast_to(session.parameters["y.bias"][:, None, None], y.shape))


@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFFFFFFF, 0x7F800001, 0x7F800000])
def test_what_is_not_finite_reaches_the_result(bits):
    x = noise(2, 32, 16, 16)
    x.view(np.uint32)[0, 3, 4, 4] = bits
    graph = ty.Graph(ty.conv(ty.conv(ty.conv(ty.image("x", 32), 64, 3, padding=1), 256, 1), 64, 1, name="y"))
    y = ty.compile(graph, precision="16bit").run(x)["y"]
    assert not np.isfinite(y[0, :, 3:6, 3:6]).any()
    assert np.isfinite(y[1]).all() and np.isfinite(y[0, :, 12:]).all()


def test_counts_that_are_compared_stay_exact():
    mask = (noise(1, 64, 12, 12) > -2.5).astype(np.float32)
    full = (
        ty.conv(
            ty.conv(ty.image("x", 64), weight=np.ones((256, 64, 1, 1)), bias=False),
            weight=np.eye(256)[..., None, None],
            bias=False,
        )
        == 64
    )
    (found,) = ty.compile(ty.Graph(full), precision="16bit").run(mask).values()
    assert np.array_equal(found[0, 0], mask[0].all(0))


def test_reload_and_export(tmp_path):
    x, session = noise(1, 32, 16, 16), ty.compile(network(), (1, 32, 16, 16), precision="16bit")
    plain = ty.compile(network())
    for each in (session, plain):
        each.reload({"first.weight": noise(64, 32, 3, 3) * 1e6, "second.weight": noise(256, 64, 1, 1)})
    assert relative_rms(session.run(x)["y"], plain.run(x)["y"]) < 1e-2
    session.export(tmp_path / "model.so")
    assert np.array_equal(ty.load(tmp_path / "model.so").run(x)["y"], session.run(x)["y"])
    session.export(tmp_path / "older.so", target="x86-64-v3" if os.uname().machine == "x86_64" else None)
    assert relative_rms(ty.load(tmp_path / "older.so").run(x)["y"], plain.run(x)["y"]) < 1e-2
    session.export(tmp_path / "model.metal")
    on_metal = ty.load(tmp_path / "model.metal", target="metal-emulated")
    assert relative_rms(on_metal.run(x)["y"], plain.run(x)["y"]) < 1e-2


def test_a_pass_sees_the_same_program():
    x = noise(1, 32, 8, 8)
    found, wanted = (
        ty.compile(network(), precision="16bit", passes=p).run(x)["y"] for p in ([lambda m: m], [])
    )
    assert np.array_equal(found, wanted)


@thorough
def test_tuning_checks_narrow_kernels(tmp_path):
    shape, records = (1, 32, 16, 16), tmp_path / "records.jsonl"
    report = ty.tune(network(), shape, budget_s=60, max_trials=12, records=records, precision="16bit")
    assert report.trials and not report.failures
    x = noise(*shape)
    found = ty.compile(network(), shape, records=records, precision="16bit").run(x)["y"]
    assert relative_rms(found, ty.compile(network()).run(x)["y"]) < 1e-2


def test_training_is_refused_by_name():
    loss = ty.loss(ty.dense(ty.tensor("x", (4, 8)), 3), "mse", labels="target")
    with pytest.raises(ty.UnsupportedError, match="'16bit' is for inference"):
        ty.compile(ty.training_graph(loss, ty.SGD(0.1)), precision="16bit")


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", BFLOAT16)])
@pytest.mark.parametrize("precision", ["float32", "16bit"])
def test_16_bit_files_open(name, dtype, precision):
    x, weight, bias = (noise(*shape).astype(dtype) for shape in [(5, 40), (40, 24), (24,)])
    text = f"({name}[5,40] x) => ({name}[5,24] y) {{ p = MatMul(x, w)  s = Add(p, b)  y = Relu(s) }}"
    graph = ty.from_onnx(model(text, w=weight, b=bias))
    wanted = np.maximum(x.astype(float) @ weight.astype(float) + bias.astype(float), 0)
    assert relative_rms(ty.compile(graph, precision=precision).run(x)["y"], wanted) < 3e-3
    assert sorted(graph.parameters) == ["b", "w"]


@pytest.mark.parametrize("target", ["llvm", "metal-emulated"])
def test_a_cast_to_bfloat16_rounds_half_to_even(target):
    x = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, np.nan, -np.inf, 0])
    text = "(float[7] x) => (float[7] y) { half = Cast<to=16>(x)  y = Cast<to=1>(half) }"
    found = ty.compile(ty.from_onnx(model(text)), target=target).run(x)["y"]
    np.testing.assert_array_equal(found, x.astype(BFLOAT16).astype(np.float32))
