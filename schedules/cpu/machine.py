"""What the schedules need to know about a CPU."""

import contextlib
import functools
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
from tvm.target import codegen

from tilery.dsl.errors import ArgumentError, UnsupportedError
from tilery.schedules.cpu.features import PROBES, listed_by_linux
from tilery.schedules.machine import KIB, Machine, architecture_of


class Cpu(Machine):
    """`lanes` are the floats in a vector register, and `cache_bytes` is one core's second-level cache."""

    @property
    def architecture(self) -> str:
        return architecture_of(json.loads(self.target).get("mtriple", platform.machine()))

    def features(self) -> set[str]:
        return _features(json.loads(self.target)) & PROBES[self.architecture].keys()

    def __str__(self) -> str:
        return f"llvm ({json.loads(self.target).get('mcpu', self.architecture)}, {self.lanes} lanes)"


def _features(target: Mapping[str, Any]) -> set[str]:
    return {str(feature) for feature in codegen.llvm_get_cpu_features(tvm.target.Target(dict(target)))}


def describe(target: Mapping[str, Any], threads: int = 1, cache_bytes: int = 512 * KIB) -> Machine:
    """The machine for a TVM target dict of kind "llvm"."""
    triple = str(target.get("mtriple") or codegen.llvm_get_system_triple())
    if architecture_of(triple) not in PROBES:
        raise UnsupportedError(f"there are kernels for x86-64 and aarch64, and none for {triple}")
    try:
        baseline = tvm.target.Target({"kind": "llvm", "mtriple": triple})
        # TVM would fall back to a generic CPU with only a log line.
        known = "mcpu" not in target or target["mcpu"] in [
            "generic",
            *codegen.llvm_get_cpu_archlist(baseline),
        ]
        features = _features(target) if known else set()
        text = json.dumps(dict(target), sort_keys=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"TVM does not accept the target {dict(target)}: {error}") from None
    if not known:
        raise ArgumentError(f"LLVM knows no CPU named {target['mcpu']!r} for {triple}")
    lanes = 16 if "avx512f" in features else 8 if "avx" in features else 4
    registers = 32 if lanes == 16 or architecture_of(triple) == "aarch64" else 16
    return Cpu(text, lanes, registers, cache_bytes, threads)


@functools.cache
def host(threads: int = 1) -> Machine:
    """This CPU."""
    target: dict[str, Any] = {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())}
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        flags = next(line for line in lines if line.startswith(("flags", "Features"))).split()
        # A hypervisor may hide features that the CPU's model has.
        named = _features(target)
        listed = listed_by_linux(architecture_of(platform.machine()), flags)
        if changes := [("+" if has else "-") + f for f, has in listed.items() if has != (f in named)]:
            target["mattr"] = changes
    return describe(target, threads, _host_cache_bytes())


def _host_cache_bytes() -> int:
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(text.strip().removesuffix("K")), 256), 2048) * KIB
    except (OSError, ValueError):
        return 512 * KIB


def why_not_runnable(machine: Machine) -> str | None:
    """Why this CPU cannot run code built for `machine`, or None if it can."""
    here = host()
    if machine.architecture != here.architecture:
        return f"it is for {machine.architecture} and this CPU is {here.architecture}"
    missing = sorted(machine.features() - here.features())
    return f"this CPU lacks {', '.join(missing)}" if missing else None
