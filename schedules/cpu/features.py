"""The CPU features that generated code may use, by LLVM's names, and how a program finds them."""

from collections.abc import Iterable
from typing import NamedTuple


class Probe(NamedTuple):
    """Where a program finds one feature. The fields are those of `model_feature` in the C core.

    On x86 it is a bit of one register of a CPUID leaf. On Arm it is a bit of Linux's HWCAP (word 0) or HWCAP2
    (word 1), or a `sysctl` of macOS.
    """

    leaf: int
    subleaf: int
    word: int
    bit: int
    sysctl: str = ""


_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID = {
    (1, 0, _ECX): {
        "sse3": 0,
        "ssse3": 9,
        "fma": 12,
        "sse4.1": 19,
        "sse4.2": 20,
        "movbe": 22,
        "popcnt": 23,
        "avx": 28,
        "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512ifma": 21,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, 0, _ECX): {
        "avx512vbmi": 1,
        "avx512vbmi2": 6,
        "gfni": 8,
        "avx512vnni": 11,
        "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxneconvert": 5, "avx10.1": 19, "egpr": 21},
    (0x80000001, 0, _ECX): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}

PROBES = {
    "x86_64": {name: Probe(*where, bit) for where, bits in _CPUID.items() for name, bit in bits.items()},
    "aarch64": {
        "fullfp16": Probe(0, 0, 0, 10),
        "rdm": Probe(0, 0, 0, 12),
        "complxnum": Probe(0, 0, 0, 14),
        "sha3": Probe(0, 0, 0, 17),
        "dotprod": Probe(0, 0, 0, 20),
        "sve": Probe(0, 0, 0, 22, "hw.optional.arm.FEAT_SVE"),
        "fp16fml": Probe(0, 0, 0, 23),
        "sve2": Probe(0, 0, 1, 1, "hw.optional.arm.FEAT_SVE2"),
        "i8mm": Probe(0, 0, 1, 13, "hw.optional.arm.FEAT_I8MM"),
        "bf16": Probe(0, 0, 1, 14, "hw.optional.arm.FEAT_BF16"),
        "cssc": Probe(0, 0, 1, 34, "hw.optional.arm.FEAT_CSSC"),
    },
}

_LINUX_NAMES = {
    "sse3": "pni",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "fullfp16": "asimdhp",
    "rdm": "asimdrdm",
    "complxnum": "fcma",
    "dotprod": "asimddp",
    "fp16fml": "asimdfhm",
}


def listed_by_linux(architecture: str, flags: Iterable[str]) -> dict[str, bool]:
    """Whether each feature is among the flags of /proc/cpuinfo."""
    present = {flag.replace("_", "") for flag in flags}
    return {name: _LINUX_NAMES.get(name, name).replace(".", "") in present for name in PROBES[architecture]}
