"""Translating a scheduled kernel to Metal source, and checking that against Metal's functions and limits."""

import hashlib
import json
import re
from typing import Any

import tvm

from tilery.dsl.errors import UnsupportedError
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.gpu.limits import GpuLimits
from tilery.schedules.gpu.phases import VECTORS, DeviceFunction, phases_of
from tilery.schedules.gpu.scalars import FUNCTIONS, WRAPPING

CONVENTION = 3
"""Part of every kernel's name. Raise it when this package changes the source that a function becomes."""

ALLOWED = frozenset(
    {
        *FUNCTIONS.values(),
        *WRAPPING.values(),
        *VECTORS.values(),
        *("min", "max", "select", "as_type", "if", "for"),
        *("threadgroup_barrier", "simd_shuffle_xor", "make_filled_simdgroup_matrix"),
        *("simdgroup_load", "simdgroup_store", "simdgroup_multiply_accumulate"),
    }
)
"""All that a kernel may call. The emulator's header defines the same."""

_DEVICE_KERNEL_LAUNCH = 2


def name_for(source: KernelCode, in_place: frozenset[int], gpu: GpuLimits) -> str:
    """A hash of all that decides the Metal source."""
    facts = json.dumps([CONVENTION, tvm.__version__, gpu.target, sorted(in_place)])
    return "m" + hashlib.sha256((facts + tvm.ir.save_json(source.function)).encode()).hexdigest()[:24]


def translate(source: KernelCode, in_place: frozenset[int], gpu: GpuLimits) -> list[dict[str, Any]]:
    """For each phase: its function's name and text, and which of the kernel's arguments it takes."""
    name, translated = name_for(source, in_place, gpu), []
    for number, (phase, (_, threads)) in enumerate(
        zip(phases_of(source, in_place), source.launches, strict=True)
    ):
        text = _text(phase, f"{name}_{number}", gpu)
        check(text, threads, gpu)
        translated.append(
            {
                "name": f"{name}_{number}",
                "text": text,
                "buffers": phase.buffers,
                "written": sorted(phase.written),
                "sizes": phase.sizes,
                "wants_infinity": phase.wants_infinity,
            }
        )
    return translated


def built(phase: DeviceFunction, name: str, gpu: GpuLimits) -> Any:
    """TVM's Metal module for a phase."""
    if len(phase.buffers) >= gpu.max_buffers:  # one more holds the scalars
        raise UnsupportedError(
            f"this step of a run would take {len(phase.buffers) + 1} buffers, "
            f"and Metal allows {gpu.max_buffers}; export a node within it, or use CODEGEN_DISABLE"
        )
    attributes = {
        "global_symbol": name,
        "calling_conv": _DEVICE_KERNEL_LAUNCH,
        "target": gpu.tvm_target,
        "tirx.kernel_launch_params": ["blockIdx.x", "threadIdx.x"],
    }
    module = tvm.IRModule({name: phase.function.with_attrs(attributes)})
    return tvm.get_global_func("target.build.metal")(module, gpu.tvm_target)


def _text(phase: DeviceFunction, name: str, gpu: GpuLimits) -> str:
    text = str(built(phase, name, gpu).inspect_source())
    text = text[text.index("};\n") + 3 :].strip()  # what comes before is the same for all, and in the prelude
    # Metal has no long long, and would read the least int as a long.
    return re.sub(r"-2147483648\b", "(-2147483647 - 1)", re.sub(r"(?<=\d)(U?)LL\b", r"\1L", text)) + "\n"


def check(text: str, threads: int, gpu: GpuLimits) -> None:
    """Raise unless a function keeps to Metal's functions, types and limits. TVM enforces none of them."""
    body = text[text.index(") {\n") :]
    called = set(re.findall(r"\b([A-Za-z_][\w:]*)(?:<[\w, ]+>)? ?\(", body))
    if unknown := sorted(called - ALLOWED):
        raise UnsupportedError(f"a kernel calls {', '.join(unknown)}, which Metal is not known to have")
    if found := re.search(r"\b(double|long long)\b", body):
        raise UnsupportedError(f"a kernel uses the type {found[0]}, which Metal does not have")
    if threads > gpu.max_threads:
        raise UnsupportedError(
            f"a kernel has {threads} threads in a group, and Metal allows {gpu.max_threads}"
        )
    if (shared := threadgroup_bytes(body)) > gpu.cache_bytes:
        raise UnsupportedError(
            f"a kernel has {shared} bytes of threadgroup memory, and Metal allows {gpu.cache_bytes}"
        )


def threadgroup_bytes(text: str) -> int:
    """The threadgroup memory that a Metal function declares."""
    arrays = re.findall(r"^ *threadgroup (\w+) \w+\[(\d+)\];", text, re.MULTILINE)
    return sum(int(count) * (8 if "long" in kind else 2 if kind == "half" else 4) for kind, count in arrays)
