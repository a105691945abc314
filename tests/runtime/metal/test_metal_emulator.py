"""The emulator finds each fault that is planted in a kernel, and loads what TVM's own runtime would."""

import re

import numpy as np
import pytest
import tvm
from c_programs import QEMU_ARM, build, needs_arm, run
from depth import thorough

import tilery as ty
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.metal import dispatches, emulation, modules
from tilery.runtime.metal.device import DeviceObject, DispatchList, local_device
from tilery.runtime.metal.driver import Binding, Dispatch
from tilery.schedules.gpu import metal
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.gpu.phases import phases_of
from tilery.schedules.lowering import lower

KERNEL = """struct k_args_t { int x_offset[2]; int y_offset[2]; };
kernel void k(device float* xs [[ buffer(0) ]], device float* ys [[ buffer(1) ]],
              constant k_args_t& arg [[ buffer(2) ]], uint g [[threadgroup_position_in_grid]],
              uint t [[thread_position_in_threadgroup]]) {
  threadgroup float tile[64];
  device float* x = xs + arg.x_offset[0] / 4;
  device float* y = ys + arg.y_offset[0] / 4;
  uint i = g * 64 + t;
  %s
}"""
BARRIER = "\nthreadgroup_barrier(mem_flags::mem_threadgroup);\n"
FILLED = "make_filled_simdgroup_matrix<float, 8, 8>(1.0f)"
RIGHT = f"tile[t] = x[i]; {BARRIER} y[i] = simd_shuffle_xor(tile[63 - t], 1);"
WANTED = np.arange(128.0).reshape(2, 32, 2)[:, ::-1].ravel()


def functions(body):
    return {"k": modules.Function(2, 2, modules.source_with([KERNEL % body]).encode())}


def launch(body):
    """Two groups of 64 threads, on two arrays in the middle of one arena."""
    device = local_device(True)
    arena = device.upload(np.arange(-128, 384, dtype=np.float32), "an arena")
    bindings = Binding(arena.buffer.number, 512, 512, False), Binding(arena.buffer.number, 1024, 512, True)
    module = DeviceObject(device, "load", modules.serialize(functions(body)))
    DispatchList(module, [Dispatch("k", 2, 64, bindings, ())], arena).launch()
    return arena[1024:].read(512).view(np.float32)


def test_a_right_kernel():
    np.testing.assert_array_equal(launch(RIGHT), WANTED)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i + 1] = x[i];", "a store overruns its buffer"),
        ("y[i] = x[(int)i - 1];", "a load overruns its buffer"),
        ("y[i] = x[i * 100000000L];", "a load overruns its buffer"),
        ("x[i] = 0;", "a store overruns its buffer"),
        ("y[i] = (*(device float4*)(x + t))[0] + (*(device float4*)(x + t))[3];", "misaligned"),
        (f"tile[t + 1] = x[i]; {BARRIER} y[i] = tile[t];", "overruns a threadgroup or thread array"),
        ("float own[4] = {1, 2, 3, x[i]}; y[i] = own[t % 5];", "overruns a threadgroup or thread array"),
        (f"if (t < 40) {{ {BARRIER} }} y[i] = 0;", "not all threads reach the barrier"),
        (f"if (t < 32) {{ {BARRIER} }} else {{ {BARRIER} }}", "not all threads reach the barrier"),
        ("if (t % 2) y[i] = simd_shuffle_xor(x[i], 2);", "not all threads reach the shuffle"),
        ("simdgroup_float8x8 m; if (t < 16) simdgroup_load(m, tile, 8, 0, false);", "diverge at a matrix"),
        (
            f"auto m = {FILLED}; simdgroup_store(m, tile + t / 32, 8, 0, false); {BARRIER} y[i] = tile[t];",
            "array",
        ),
        ("tile[t] = x[i]; y[i] = tile[63 - t];", "depends on the order of threads"),
        ("if (t == 0) y[0] = x[i];", "depends on the order of threads"),
    ],
)
def test_a_planted_fault_is_found(body, message):
    with pytest.raises(emulation.KernelFault, match=message):
        launch(body)
    np.testing.assert_array_equal(launch(RIGHT), WANTED)


@pytest.mark.parametrize(
    "body", ["threadgroup float* p = x;", "arg.x_offset[0] = 1;", "y[i] = log1p(x[i]);", "y[i] = max(1, 2L);"]
)
def test_what_metal_would_not_compile(body):
    with pytest.raises(ty.ToolchainError):
        launch(body)


def test_the_header_has_all_that_the_gate_allows():
    text = (emulation.FOLDER / "metal_stdlib").read_text() + modules.PRELUDE
    assert [name for name in metal.ALLOWED if not re.search(rf"\b{name.rpartition(':')[2]}\b", text)] == []


def test_modules_are_serialized_as_tvm_serializes_them():
    graph = ty.Graph(ty.clip(ty.reduce_max(ty.tensor("x", (4, 9)), 1), 0, 1))
    (step,) = lower(take_snapshot(graph)[0], {"x": (4, 9)}, METAL, fused=True).steps
    (phase,), (entry,) = phases_of(step.code, frozenset()), metal.translate(step.code, frozenset(), METAL)
    theirs, holder = (
        metal.built(phase, entry["name"], METAL),
        tvm.get_global_func("runtime.CSourceModuleCreate"),
    )
    parent = holder("", "cc", [], [])
    parent.import_module(theirs)
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(parent).numpy().tobytes()
    ours = dispatches.functions_in([[entry]])[entry["name"]]
    code = theirs.inspect_source().partition("\n")[2][:-1].encode()
    assert modules.serialize({entry["name"]: modules.Function(ours.buffers, ours.scalars, code)}) in packed


DRIVER = r"""
#include <stdint.h>
#include <stdio.h>
void enter_k(void), emulator_run(void *, uint64_t);
static _Alignas(64) char stacks[64 << 15];
static float memory[1024], *x = memory + 128, *y = memory + 512;
int main(void) {
  for (int i = 0; i < 128; i++) x[i] = i;
  uint64_t buffers[] = {(uint64_t)x, (uint64_t)y}, scalars[] = {0, 0};
  uint64_t extents[] = {(uint64_t)x, (uint64_t)(x + 128), 0, (uint64_t)y, (uint64_t)(y + 128), 1};
  uint64_t job[48] = {(uint64_t)enter_k, (uint64_t)buffers, (uint64_t)scalars, (uint64_t)extents,
                      (uint64_t)stacks, 2, 1 << 15, 2, 64};
  emulator_run(job, 2);
  fputs((char *)(job + 16), stderr);
  return fwrite(y, 512, 1, stdout) != 1;
}
"""


@thorough
@needs_arm
def test_the_emulator_on_aarch64(tmp_path):
    (tmp_path / "main.c").write_text(DRIVER)
    outcomes = []
    for body in (RIGHT, "y[i + 1] = x[i];"):
        (tmp_path / "k.so").write_bytes(emulation.build(functions(body), "aarch64"))
        build(tmp_path, "main.c", "./k.so", target="aarch64-linux-gnu.2.28")
        outcomes.append(run(tmp_path, emulator=QEMU_ARM, check=True))
    np.testing.assert_array_equal(np.frombuffer(outcomes[0].stdout, np.float32), WANTED)
    assert b"overruns" in outcomes[1].stderr


def test_the_emulator_links_for_a_mac(monkeypatch):
    monkeypatch.setattr(emulation.toolchain, "host_platform", lambda: ("aarch64", "macos"))
    body = RIGHT + " y[i] = precise::exp10(y[i]) + precise::sin(x[i]) * precise::cos(x[i]);"
    assert emulation.build(functions(body), "aarch64").startswith(b"\xcf\xfa\xed\xfe\x0c")
