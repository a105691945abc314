"""A host is known by its features, whatever LLVM calls it."""

import json
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from depth import first_of
from networks import assert_runs_right, noise, small_graph
from tvm.target import codegen

import tilery as ty
from tilery.cli import main
from tilery.dsl.snapshot import take_snapshot
from tilery.runtime.cpu.library import write_objects
from tilery.runtime.cpu.targets import choose_target
from tilery.runtime.system import toolchain
from tilery.schedules.cpu import host_facts
from tilery.schedules.cpu.entry import symbol_for
from tilery.schedules.cpu.machine import describe, host
from tilery.schedules.lowering import lower
from tilery.schedules.tuning.records import target_of

MAC = "arm64-apple-darwin24.0.0"
M1 = {"hw.optional.arm64": 1, "hw.perflevel0.l2cachesize": 12 << 20, "hw.perflevel0.cpusperl2": 4}
M2 = M1 | {"hw.optional.arm.FEAT_I8MM": 1, "hw.optional.arm.FEAT_BF16": 1}
M1_FEATURES = {"complxnum", "dotprod", "fp16fml", "fullfp16", "rdm", "sha3"}
AVX2 = "pni ssse3 fma sse4_1 sse4_2 movbe popcnt avx f16c bmi1 avx2 bmi2 abm"
on_x86 = pytest.mark.skipif(toolchain.host_platform()[0] != "x86_64", reason="asks CPUID")


@pytest.fixture
def pretend(monkeypatch):
    """Changes what LLVM and the system say of this machine. With no `cpuinfo`, /proc and /sys are gone."""
    read_text = Path.read_text

    def change(name, triple=None, cpuinfo=None, sysctls=None):
        def read(path, *arguments, **options):
            if str(path) == "/proc/cpuinfo" and cpuinfo is not None:
                return cpuinfo
            if str(path).startswith(("/proc/", "/sys/")):
                raise FileNotFoundError(path)
            return read_text(path, *arguments, **options)

        monkeypatch.setattr(Path, "read_text", read)
        monkeypatch.setattr(codegen, "llvm_get_system_cpu", lambda: name)
        if triple:
            monkeypatch.setattr(codegen, "llvm_get_system_triple", lambda: triple)
            monkeypatch.setattr(host_facts, "sysctl", (sysctls or {}).get)
        host.cache_clear()
        return host()

    yield change
    host.cache_clear()


@pytest.mark.parametrize("name", ["generic", "", "znver99", "apple-m99", "athlon-xp"])
def test_a_host_with_an_unusable_name_keeps_its_vectors(name, pretend, capfd):
    real = host()
    unknown = pretend(name)
    assert (unknown.lanes, unknown.registers) == (real.lanes, real.registers)
    assert unknown.features() <= real.features()
    assert_runs_right(ty.compile(small_graph()), noise(1, 3, 8, 12))
    assert capfd.readouterr().err == ""


@on_x86
def test_an_unknown_host_exports_and_passes_the_doctor(pretend, tmp_path, capsys):
    real, x = host(), noise(1, 3, 8, 12)
    assert pretend("znver99").features() >= real.features() - {"avx10.1", "avxifma", "avxneconvert", "egpr"}
    session = ty.compile(small_graph(), x.shape)
    session.export(tmp_path / "m.so")
    np.testing.assert_equal(ty.load(tmp_path / "m.so").run(x), session.run(x))
    assert main(["doctor", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cpu"]["target"] == f"llvm (generic, {real.lanes} lanes)"


@on_x86
def test_a_feature_needs_both_the_cpus_word_and_the_systems(pretend, monkeypatch):
    haswell = describe({"kind": "llvm", "mcpu": "haswell"}).features()
    everything = dict.fromkeys(host_facts._by_cpuid(), True)
    monkeypatch.setattr(host_facts, "_by_cpuid", lambda: everything)
    assert target_of(pretend("haswell", cpuinfo=f"flags : {AVX2}")) == "x86_64 haswell"
    assert pretend("skylake-avx512", cpuinfo=f"flags : {AVX2}").features() == haswell
    assert pretend("", cpuinfo=f"flags : {AVX2}").features() == haswell
    assert pretend("", cpuinfo="Features : fp asimd").lanes == 16  # as under Rosetta
    monkeypatch.setattr(host_facts, "_by_cpuid", lambda: {name: name in haswell for name in everything})
    assert pretend("haswell", cpuinfo=f"flags : {AVX2} avx512f").features() == haswell
    assert {"-avx512f", "-egpr", "-ndd"} <= set(json.loads(pretend("diamondrapids").target)["mattr"])


@pytest.mark.parametrize(
    ("name", "sysctls", "key", "features"),
    [
        ("apple-m1", M1, "apple-m1", M1_FEATURES),
        ("apple-m2", M2, "apple-m2", M1_FEATURES | {"i8mm", "bf16"}),
        ("apple-m3", M1, "apple-m3 -bf16 -i8mm", M1_FEATURES),
        ("apple-m4", M2, "apple-m4", M1_FEATURES | {"i8mm", "bf16"}),
        ("apple-m99", M1, "generic +complxnum +dotprod +fp16fml +fullfp16 +rdm +sha3", M1_FEATURES),
    ],
)
def test_a_mac_is_known_by_its_sysctls(name, sysctls, key, features, pretend):
    mac = pretend(name, MAC, sysctls=sysctls)
    assert (target_of(mac), mac.features()) == (f"aarch64 {key}", features)
    assert (mac.lanes, mac.registers, mac.cache_bytes) == (4, 32, 2 << 20)


@pytest.mark.parametrize(("name", "tuned_for"), [("cobalt-100", "cobalt-100"), ("neoverse-v99", "generic")])
def test_an_arm_server_is_known_by_its_cpuinfo(name, tuned_for, pretend):
    server = pretend(name, "aarch64-linux-gnu", "Features : fp asimd asimdhp asimddp sve")
    assert (json.loads(server.target)["mcpu"], server.features()) == (
        tuned_for,
        {"fullfp16", "dotprod", "sve"},
    )


def test_a_macs_records_and_suffixes_serve_its_exports(pretend, monkeypatch):
    mac = pretend("apple-m1", MAC, sysctls=M1)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert target_of(choose_target(Path("m.dylib"), "apple-m1", mac)) == target_of(mac)
    assert choose_target(Path("m.dylib"), None, mac) == choose_target(Path("m.so"), None, mac) == mac


def is_signed_for_arm(library):
    """macOS refuses to load arm64 code that has no signature."""
    magic, cpu, _, _, count = struct.unpack_from("<5I", library)
    at, commands = 32, []
    for _ in range(count):
        kind, size = struct.unpack_from("<2I", library, at)
        at, commands = at + size, [*commands, kind]
    return (magic, cpu) == (0xFEEDFACF, 0x100000C) and 0x1D in commands


@pytest.mark.parametrize("name", first_of(["apple-m2", "apple-m4", "apple-m5", "generic"], 1))
def test_what_a_macs_first_session_links(name, tmp_path):
    """The linker refuses a symbol that libSystem lacks."""
    mac = describe({"kind": "llvm", "mtriple": MAC, "mcpu": name})
    y = small_graph(export=True)["y"]
    graph = ty.Graph(ty.sin(y) * ty.cos(y) + 10.0**y + y % 0.3, format="float16")
    program = lower(take_snapshot(graph)[0], {"x": (1, 3, 16, 16)}, mac, fused=True)
    sources = {symbol_for(s.code.function, mac): s.code for s in (*program.prepare, *program.steps)}
    for inputs in (toolchain.core_sources(), write_objects(sources, mac, tmp_path, lambda: None)):
        assert is_signed_for_arm(toolchain.link(inputs, tmp_path, toolchain.target_for("aarch64", "macos")))


@pytest.mark.parametrize(
    "target", ["apple-m3", *({"kind": "llvm", "mtriple": MAC, "mcpu": f"apple-m{n}"} for n in (1, 2))]
)
def test_an_export_takes_an_alias(target, tmp_path):
    ty.compile(ty.Graph(ty.relu(ty.image("x", 3))), (1, 3, 4, 4)).export(tmp_path / "m.dylib", target=target)
    assert is_signed_for_arm((tmp_path / "m.dylib").read_bytes())


@pytest.mark.parametrize(
    ("triple", "name", "message"),
    [
        (MAC, "apple-m11", "no CPU named 'apple-m11'"),
        (MAC, "", "no CPU named ''"),
        (MAC, "znver3", "no CPU named 'znver3'"),
        (MAC, 1, "does not accept"),
        ("x86_64-linux-gnu", "haswel", "no CPU named 'haswel'"),
        ("x86_64-linux-gnu", "i686", "32-bit"),
    ],
)
def test_a_name_that_the_user_gives_must_be_usable(triple, name, message):
    with pytest.raises(ty.ArgumentError, match=message):
        describe({"kind": "llvm", "mtriple": triple, "mcpu": name})


def test_a_session_refuses_a_target_of_another_system():
    system = "linux-gnu" if host().is_for_macos else "apple-darwin24"
    with pytest.raises(ty.UnsupportedError, match="and this system is"):
        ty.compile(small_graph(), target={"kind": "llvm", "mtriple": f"{host().architecture}-{system}"})
