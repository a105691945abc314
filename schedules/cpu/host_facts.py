"""What this CPU and its system report: which features there are, and the size of the cache."""

import ctypes
from pathlib import Path

import tvm

from tilery.schedules.cpu.features import PROBES, listed_by_linux
from tilery.schedules.machine import KIB, USUAL_CACHE_BYTES

_ONLY_BY_MODEL = (
    *("avx10.1", "avxneconvert", "avxifma"),
    *("egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu"),  # the parts of APX
)
"""Features that are used only if LLVM's model of the CPU has them, since they add no vector width.

Probing can remove one from that model, and never adds one.
"""
LEAST_CACHE_BYTES, MOST_CACHE_BYTES = 256 * KIB, 2048 * KIB
"""The range of L2 sizes that the blocking rules were made for."""


def sysctl(name: str) -> int | None:
    """A number from the macOS kernel. None if it has none of that name, or this is another system."""
    ask = getattr(ctypes.CDLL(None), "sysctlbyname", None)
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)  # a 32-bit answer fills the low half
    if ask is None or ask(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t()):
        return None
    return value.value


def _by_linux(architecture: str) -> dict[str, bool]:
    """The features according to /proc/cpuinfo, or nothing if that cannot tell."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return {}
    # Under a translator such as Rosetta or QEMU, the file may describe a CPU of the other architecture.
    heading = "flags" if architecture == "x86_64" else "Features"
    flags = next((line.split() for line in lines if line.startswith(heading)), None)
    return listed_by_linux(architecture, flags) if flags else {}


def _by_cpuid() -> dict[str, bool]:
    """The features according to CPUID. LLVM also checks that the system saves their registers."""
    answers = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return {str(name): bool(int(has)) for name, has in answers.items()}


def features(architecture: str) -> dict[str, bool]:
    """Whether this CPU has each feature, as far as that can be told without its model's name."""
    listed, probes = _by_linux(architecture), PROBES[architecture]
    if architecture == "x86_64":
        asked = _by_cpuid()
        found = {name: asked[name] and listed.get(name, True) for name in probes if name in asked}
        lacking = {name: False for name in _ONLY_BY_MODEL if not asked.get(name, True)}
        return {name: has for name, has in found.items() if name not in _ONLY_BY_MODEL} | lacking
    if sysctl("hw.optional.arm64"):
        return {name: not probe.sysctl or bool(sysctl(probe.sysctl)) for name, probe in probes.items()}
    return listed


def cache_bytes() -> int:
    """One core's second-level cache, within the range that the schedules are made for."""
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        size = int(text.strip().removesuffix("K")) * KIB
    except (OSError, ValueError):
        # Apple's cores share one in a cluster. Level 0 has the fast cores.
        shared, cores = sysctl("hw.perflevel0.l2cachesize"), sysctl("hw.perflevel0.cpusperl2")
        size = shared // cores if shared and cores else USUAL_CACHE_BYTES
    return min(max(size, LEAST_CACHE_BYTES), MOST_CACHE_BYTES)
