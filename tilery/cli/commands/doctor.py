"""Check the installation: versions, CPU, compilers, cache and Metal.

It compiles and runs a C function and a small network, and exits with status 1 if either
fails. Attach its output to a bug report. With --target metal it also compares every
family of Metal kernels with the CPU, and builds and loads a .metallib if Xcode is there.

examples:
  tilery doctor
  tilery doctor --target metal
  tilery doctor --json
"""

import argparse
import importlib.metadata
import platform
import shutil
import tempfile
import uuid
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import tilery as ty
from tilery.cli import options, self_test
from tilery.cli.replies import Reply, table
from tilery.dsl.display import show_bytes
from tilery.dsl.symbolic.lazy_tvm import require_tvm
from tilery.runtime.metal.apple_tools import why_no_compiler
from tilery.runtime.metal.discovery import find_device
from tilery.runtime.metal.probe import has_simd_groups
from tilery.runtime.system import cache, native, toolchain
from tilery.runtime.system.allowance import usable_cores

Finding: TypeAlias = tuple[dict[str, Any], str]
"""Facts, and a sentence that tells them."""

_PACKAGES = ("tilery", "apache-tvm", "apache-tvm-ffi", "ziglang", "numpy", "onnx", "pillow", "onnxruntime")
_VECTOR_FEATURES = ("sse4", "avx", "fma", "f16c", "neon", "sve", "fullfp16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)


def execute(arguments: argparse.Namespace) -> Reply:
    examinations: dict[str, Callable[[], Finding]] = {
        "versions": _versions,
        "cpu": _cpu,
        "toolchain": _toolchain,
        "kernels": _kernels,
        "cache": _cache,
        "metal": lambda: _metal(arguments),
    }
    data, rows, failed = {}, [], []
    for name, examine in examinations.items():
        try:
            facts, text = examine()
        except Exception as error:  # a broken installation fails in any way, and the rest must still be told
            problem = str(error) if isinstance(error, ty.TileryError) else f"{type(error).__name__}: {error}"
            facts, text = {"error": problem}, f"FAILED: {problem}"
            failed.append(name)
        data[name] = facts
        rows.append((name, text))
    if arguments.target != "llvm" and "metal" not in failed:
        outcomes = list(self_test.examine(options.device_of(arguments)))
        data["self_test"] = {name: text for name, text, _ in outcomes}
        rows += data["self_test"].items()
        failed += [name for name, _, passed in outcomes if not passed]
    return Reply({"ok": not failed, **data}, table(rows), f"failed: {', '.join(failed)}" if failed else None)


def _versions() -> Finding:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    text = ", ".join(f"{name} {version or 'absent'}" for name, version in versions.items())
    return versions | {"system": platform.platform()}, f"{text}; on {platform.platform()}"


def _cpu() -> Finding:
    require_tvm()
    from tilery.schedules.cpu.machine import host

    machine, cores = host(), usable_cores()
    features = sorted(machine.features())
    vectors = " ".join(name for name in features if name.startswith(_VECTOR_FEATURES))
    facts = {
        "architecture": machine.architecture,
        "target": str(machine),
        "cores": cores,
        "features": features,
    }
    return facts, f"{machine.architecture}, {machine}, {cores} usable core(s); {vectors}"


def _toolchain() -> Finding:
    answer = uuid.uuid4().int % 2**30  # new each time, or the compiler's cache would answer for it
    with cache.working_folder() as folder:
        (folder / "probe.c").write_text(f"int probe(void) {{ return {answer}; }}\n")
        library = native.open_library(toolchain.link(["probe.c"], folder))
    if library.probe() != answer:
        raise ty.ToolchainError("a C function that was just compiled gives the wrong answer")
    return {"compiler": toolchain.identity()}, f"{toolchain.identity()} compiled a C function, and it ran"


def _kernels() -> Finding:
    x = np.arange(-32, 32, dtype=np.float32).reshape(1, 4, 4, 4)
    weight = np.arange(-16, 16, dtype=np.float32).reshape(8, 4, 1, 1)
    graph = ty.Graph(ty.relu(ty.conv(ty.image("x", channels=4), weight=weight, bias=False), name="y"))
    with ty.compile(graph, {"x": x.shape}) as session:
        if not np.allclose(session.run(x)["y"], np.einsum("oiyx,nihw->nohw", weight, x).clip(0), atol=1e-3):
            raise ty.ToolchainError("a convolution gives wrong values")
        return {"threads": session.threads}, f"a convolution on {session.threads} thread(s) matches NumPy"


def _cache() -> Finding:
    folder, limit = cache.cache_folder(), cache.size_limit()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        writable, text = False, f"cannot be written ({error.strerror}), so every start compiles again"
    else:
        writable = True
        text = f"can be written, and keeps up to {show_bytes(limit)} of kernels"
    return {"folder": folder, "writable": writable, "limit_bytes": limit}, f"{folder} {text}"


def _metal(arguments: argparse.Namespace) -> Finding:
    server, missing = ty.SessionConfig(**options.device_of(arguments)).remote, why_no_compiler()
    tools = {"xcrun": shutil.which("xcrun"), "metal_compiler": not missing}
    found = f"no .metallib can be made, since {missing}" if missing else "xcrun has Apple's Metal compiler"
    try:
        device = find_device(arguments.target == "metal-emulated", server)
        has_matrices = has_simd_groups(device)
    except ty.UnsupportedError as error:
        if arguments.target != "llvm":
            raise
        return {"device": None, **tools}, f"{error}; {found}"
    kernels = "with SIMD-group matrices" if has_matrices else "which gets the basic kernels"
    facts = {"device": str(device), "simdgroup_matrix": has_matrices, **tools}
    return facts, f"the device is {device}, {kernels}; {found}"
