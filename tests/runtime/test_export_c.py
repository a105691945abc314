"""Exported libraries as a C program meets them, here and on other machines."""

import json
import platform
import re
import shutil
import struct
import subprocess

import numpy as np
import pytest
from c_programs import EXAMPLE, QEMU_ARM, build, needs_arm, needs_cc, run, run_example
from comparing import assert_close
from networks import noise, small_graph, small_reference
from paths import DATA

import tilery as ty
from tilery.runtime.cpu import sources
from tilery.runtime.system import toolchain

SHAPE = (2, 3, 24, 24)
EXERCISE = DATA / "exercise_interface.c"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


@pytest.fixture(scope="module")
def session():
    session = ty.compile(small_graph(), {"x": (1, 3, 8, 9)}, modes=["RESIZE_CHECK"], threads=2)
    session.resize({"x": SHAPE})
    session.set_mode("RESIZE_FIX")
    return session


def exercised_output(session):
    return session.run((np.arange(np.prod(SHAPE)) % 17 / 8).reshape(SHAPE))["y"].tobytes()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_example_gives_the_sessions_bits(threads, tmp_path):
    session, x = ty.compile(small_graph(export=True), {"x": SHAPE}, threads=2), noise(*SHAPE)
    session.export(tmp_path / "model.so")
    build(tmp_path, EXAMPLE, "./model.so")
    assert run_example(tmp_path, [x], threads) == b"".join(
        array.tobytes() for array in session.run(x).values()
    )


def test_the_interface(session, tmp_path):
    session.export(tmp_path / "model.so")
    build(tmp_path, EXERCISE, "./model.so")
    done = run(tmp_path)
    assert (done.returncode, done.stderr, done.stdout) == (0, b"", exercised_output(session))


@needs_cc
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_core_under_sanitizers(sanitizer, session, tmp_path, monkeypatch):
    link = toolchain.link_file

    def link_twice(inputs, folder, target=None):
        if "model.c" in inputs:
            own = [str(part) for part in inputs if not str(part).startswith("-Wl,")]
            options = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-O1", f"-I{tmp_path}"]
            (tmp_path / "exercise.c").write_text(EXERCISE.read_text().replace("model.h", "interface.h"))
            command = [
                "cc",
                *options,
                "-DTILERY_MAX_RANK=4",
                tmp_path / "exercise.c",
                *own,
                "-lm",
                "-lpthread",
            ]
            subprocess.run([*command, "-o", tmp_path / "main"], cwd=folder, check=True)
        return link(inputs, folder, target)

    monkeypatch.setattr(toolchain, "link_file", link_twice)
    session.export(tmp_path / "model.so")
    # Older sanitizers cannot cope with all of a newer kernel's address randomization.
    fixed = ["setarch", "-R"] if subprocess.run("setarch -R true", shell=True).returncode == 0 else []
    done = run(tmp_path, emulator=fixed)
    assert (done.returncode, done.stderr, done.stdout) == (0, b"", exercised_output(session))


COUNTING = r"""
#include <stddef.h>
#include "model.h"
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);
static volatile int count;
void *malloc(size_t n) { return count++, __libc_malloc(n); }
void *calloc(size_t n, size_t m) { return count++, __libc_calloc(n, m); }
void *aligned_alloc(size_t a, size_t n) { return count++, __libc_memalign(a, n); }
int posix_memalign(void **to, size_t a, size_t n) { return !(*to = aligned_alloc(a, n)); }
static float x[2 * 3 * 24 * 24], y[2 * 3 * 24 * 24];
int main(void) {
  tilery_session *session;
  const void *inputs[] = {x};
  void *outputs[] = {y};
  if (tilery_create(3, &session) || !count) return 1;
  count = 0;
  for (int i = 0; i < 10; i++) if (tilery_run(session, inputs, outputs)) return 2;
  return count ? 3 : 0;
}
"""


def test_a_run_allocates_nothing(session, tmp_path):
    session.export(tmp_path / "model.so")
    (tmp_path / "main.c").write_text(COUNTING)
    build(tmp_path, "main.c", "./model.so")
    assert run(tmp_path).returncode == 0


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs binutils")
@pytest.mark.parametrize("target", [None, "aarch64", "x86-64-v4"])
def test_a_library_needs_only_the_c_library_and_shows_only_its_interface(target, session, tmp_path):
    session.export(tmp_path / "m.so", target=target, prefix="model")
    text = subprocess.run(
        ["readelf", "-Wdl", "--dyn-syms", tmp_path / "m.so"], capture_output=True, text=True
    ).stdout
    assert set(re.findall(r"Shared library: \[(\w+)", text)) <= {"libc", "libm", "libpthread"}
    defined = re.findall(r"(?:GLOBAL|WEAK) +\w+ +\d+ (\S+)", text)
    assert sorted(defined) == sorted(f"model_{name}" for name in sources.public_functions())
    assert re.search(r"GNU_STACK.* RW ", text)


TWO_MODELS = r"""
#include <stdio.h>
#include "double.h"
#include "negate.h"
int main(void) {
  twice_session *a;
  minus_session *b;
  float x = 3, y, z;
  if (twice_create(1, &a) != TWICE_OK || minus_create(2, &b) != MINUS_OK) return 1;
  twice_run(a, (const void *[]){&x}, (void *[]){&y});
  minus_run(b, (const void *[]){&y}, (void *[]){&z});
  printf("%g %s", z, minus_manifest());
}
"""


def test_two_models_with_odd_handles_link_into_one_program(tmp_path):
    handle = '"*/ \n#error ??/ /* \\ %s ü 猫'
    x = ty.tensor(handle, (1,))
    ty.compile(ty.Graph(x * 2)).export(tmp_path / "double.so", prefix="twice")
    ty.compile(ty.Graph(ty.multiply(x, -1, name=handle * 2))).export(tmp_path / "negate.so", prefix="minus")
    (tmp_path / "main.c").write_text(TWO_MODELS)
    build(tmp_path, "-std=c11", "main.c", "./double.so", "./negate.so")
    value, text = run(tmp_path).stdout.split(b" ", 1)
    manifest = json.loads(text)
    assert (value, manifest["format_version"]) == (b"-6", 1)
    assert (manifest["inputs"][0]["name"], manifest["outputs"][0]["name"]) == (handle, handle * 2)
    with pytest.raises(ty.ShapeError, match=re.escape(repr(handle))):
        ty.load(tmp_path / "negate.so").run(noise(2))


@needs_arm
def test_aarch64_under_qemu(session, tmp_path):
    session.export(tmp_path / "model.so", target="aarch64")
    build(tmp_path, EXAMPLE, "./model.so", target="aarch64-linux-gnu.2.28")
    x, emulator = noise(*SHAPE), [*QEMU_ARM, "-cpu", "cortex-a53"]
    y = np.frombuffer(run_example(tmp_path, [x], emulator=emulator), np.float32)
    assert_close(y.reshape(SHAPE), small_reference(session.parameters, x)["y"])

    newer = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}
    session.export(tmp_path / "model.so", target=newer)
    assert b"this CPU lacks" in run(tmp_path, "1", "0.bin", emulator=emulator).stderr


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_an_older_cpu_runs_its_own_target_and_refuses_newer_ones(tmp_path):
    graph = small_graph()
    graph["c1"].format = "float16"
    session, x, emulator = ty.compile(graph, {"x": SHAPE}), noise(*SHAPE), ["qemu-x86_64", "-cpu", "Nehalem"]
    session.export(tmp_path / "model.so", target="x86-64-v2")
    build(tmp_path, EXAMPLE, "./model.so")
    y = np.frombuffer(run_example(tmp_path, [x], emulator=emulator), np.float32)
    assert_close(y.reshape(SHAPE), small_reference(session.parameters, x)["y"], 2e-3)
    for target, cpu in (("x86-64-v3", "Nehalem"), ("x86-64-v4", "Haswell")):
        session.export(tmp_path / "model.so", target=target)
        done = run(tmp_path, "1", "0.bin", emulator=["qemu-x86_64", "-cpu", cpu])
        assert (done.returncode, b"this CPU lacks" in done.stderr) == (1, True)


def mach_o_commands(content):
    at = 32
    for _ in range(struct.unpack_from("<I", content, 16)[0]):
        kind, size = struct.unpack_from("<II", content, at)
        yield kind, content[at : at + size]
        at += size


def test_a_dylib_for_apple_silicon(session, tmp_path):
    for _ in range(2):
        earlier = (tmp_path / "m.dylib").exists() and (tmp_path / "m.dylib").read_bytes()
        session.export(tmp_path / "m.dylib", target="apple-m1")
    content = (tmp_path / "m.dylib").read_bytes()
    assert content == earlier
    assert struct.unpack_from("<IIII", content)[1::2] == (0x100000C, 6)  # arm64, and a dylib
    commands = list(mach_o_commands(content))
    names = {kind: body[24:].rstrip(b"\0") for kind, body in commands if kind in (0xC, 0xD)}
    assert names == {0xD: b"@loader_path/m.dylib", 0xC: b"/usr/lib/libSystem.B.dylib"}
    assert 0x1D in dict(commands)  # the signature, without which macOS on arm64 loads nothing
    table, count, strings, _ = struct.unpack_from("<4I", dict(commands)[0x2], 8)
    symbols = [struct.unpack_from("<IB", content, table + 16 * number) for number in range(count)]
    exported = {content[strings + at :].split(b"\0", 1)[0].decode() for at, kind in symbols if kind == 0x0F}
    assert exported - {"___dso_handle", "__mh_dylib_header"} == {
        f"_tilery_{name}" for name in sources.public_functions()
    }
