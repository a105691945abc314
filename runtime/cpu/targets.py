"""Which CPU and system an export is for."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilery.dsl.errors import ArgumentError, UnsupportedError
from tilery.schedules.cpu.machine import describe, host
from tilery.schedules.machine import KIB, Machine

NAMED = {
    "x86-64-v2": ("x86_64-linux-gnu", "x86-64-v2", 256 * KIB),
    "x86-64-v3": ("x86_64-linux-gnu", "x86-64-v3", 512 * KIB),
    "x86-64-v4": ("x86_64-linux-gnu", "x86-64-v4", 1024 * KIB),
    "aarch64": ("aarch64-linux-gnu", "generic", 512 * KIB),
    # Under the names that those Macs report, so that their tuning records serve.
    **{f"apple-m{n}": ("arm64-apple-macos11", f"apple-m{n}", 2048 * KIB) for n in range(1, 6)},
}
"""The triple, the CPU, and a usual core's second-level cache."""


def system_of(machine: Machine) -> str:
    """Either "linux" or "macos"."""
    triple = json.loads(machine.target).get("mtriple")
    if triple is None:
        return "macos" if sys.platform == "darwin" else "linux"
    if "darwin" in triple or "macos" in triple:
        return "macos"
    if "linux" not in triple or "musl" in triple or "android" in triple:
        raise UnsupportedError(f"there are exports for Linux with glibc and for macOS, and none for {triple}")
    return "linux"


def choose_target(path: Path, target: str | Mapping[str, Any] | None, own: Machine) -> Machine:
    """The machine that `target` names, if it goes with the suffix of `path`."""
    suffix = path.suffix.lower()
    if target is None and suffix == ".dylib" and system_of(own) != "macos":
        target = "apple-m1"
    if target is None:  # macOS loads a .so too, so a program that names one works on any machine
        return own
    machine = _described(target, own.threads)
    wanted = ".dylib" if system_of(machine) == "macos" else ".so"
    if suffix != wanted:
        raise ArgumentError(f"a library for {system_of(machine)} ends in {wanted}, and got {path}")
    return machine


def _described(target: object, threads: int) -> Machine:
    if isinstance(target, Mapping) and target.get("kind") == "llvm":
        return describe(target, threads, host().cache_bytes if "mtriple" not in target else 512 * KIB)
    if target == "llvm":
        return host(threads)
    if not isinstance(target, str) or target.lower() not in NAMED:
        raise ArgumentError(
            f"target must be one of {', '.join(NAMED)}, llvm, or a TVM target dict of kind llvm, "
            f"and got {target!r}"
        )
    triple, cpu, cache_bytes = NAMED[target.lower()]
    return describe({"kind": "llvm", "mtriple": triple, "mcpu": cpu}, threads, cache_bytes)
