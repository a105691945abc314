"""From a session to a library and its header, or to a Metal bundle."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilery.dsl.display import show_bytes
from tilery.dsl.errors import ArgumentError, ShapeError, UnsupportedError, about
from tilery.dsl.files import checked_path, write_atomically
from tilery.dsl.modes import SessionMode
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.snapshot import Role, Snapshot
from tilery.dsl.symbolic import dims
from tilery.runtime.building import manifest
from tilery.runtime.building.layout import Layout
from tilery.runtime.compiler.engine import Engine
from tilery.runtime.cpu import binaries, sources
from tilery.runtime.cpu.library import preparing_library, write_objects
from tilery.runtime.cpu.targets import choose_target, system_of
from tilery.runtime.exported import payload
from tilery.runtime.metal import bundle, bundle_files
from tilery.runtime.planning.planned import require_assumed, require_sane
from tilery.runtime.resizing import Shapes, checked_shapes
from tilery.runtime.system import cache, toolchain
from tilery.schedules.cpu.entry import symbol_for
from tilery.schedules.cpu.machine import host
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.machine import Machine
from tilery.schedules.program import Program

MAX_WEIGHT_BYTES = 2**31 - 2**26
"""Code reaches its constants, across the weights, by offsets of 32 bits."""
_RESERVED_PREFIXES = ("tilery_pool",)
"""The core has functions that would get the same names."""


def export(
    engine: Engine,
    where: str | os.PathLike[str],
    target: str | Mapping[str, Any] | None,
    max_shapes: Any,
    prefix: str,
) -> None:
    path = checked_path(where)
    engine.settle()
    is_bundle = path.suffix.lower() in bundle_files.SUFFIXES
    if is_bundle and (target not in (None, *bundle.SDKS) or max_shapes is not None):
        raise ArgumentError("a Metal export takes target 'metal' or 'metal-ios', and no max_shapes")
    own = host(engine.threads) if engine.machine.is_gpu else engine.machine
    machine = METAL if is_bundle else choose_target(path, target, own)
    is_name = isinstance(prefix, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix)
    if not is_name or prefix in _RESERVED_PREFIXES:
        raise ArgumentError(f"prefix must be a C name that starts with a letter, and got {prefix!r}")
    first, largest = _shapes(engine, max_shapes)
    if is_bundle:
        first = largest = {handle: engine.shapes[handle] for handle in engine.inputs}
    limits = engine.sizing.sizes(largest)
    fused = SessionMode.CODEGEN_ENABLE in engine.modes
    snapshot = _without_allocators(engine.snapshot)
    # A node with an allocator function is laid out as an output is, and that decides its kernels.
    laid_out = [r.handle for r in engine.snapshot.needed() if callable(r.allocator) and r.op]
    lowered = dataclasses.replace(snapshot, outputs=tuple(dict.fromkeys([*snapshot.outputs, *laid_out])))
    kernel_shapes = first if is_bundle else engine.sizing.kernel_shapes(first)
    program = engine.program_for(lowered, kernel_shapes, machine, fused)
    with about("max_shapes"):
        require_assumed(program, limits, largest)

    weights, checks = _weights(engine, program, own), engine.index_checks(kernel_shapes)
    layout = Layout(program, snapshot, list(engine.feeds), limits, fused, weights, checks)
    frozen = {}
    if any(record.phase is not TrainingPhase.FORWARD for record in snapshot.records.values()):
        kept = {h: a for h, a in engine.values(Role.PARAMETER).items() if h not in layout.variable_offsets}
        frozen = {handle: layout.weights.add(array) for handle, array in kept.items()}
    if (size := layout.weights.size + layout.variables.size) > MAX_WEIGHT_BYTES:
        raise UnsupportedError(
            f"a library holds at most {show_bytes(MAX_WEIGHT_BYTES)} of weights, "
            f"and these are {show_bytes(size)}"
        )
    first_sizes = engine.sizing.sizes(first)
    described = manifest.describe(layout, first_sizes, frozen, fused)
    if is_bundle:
        bundle.write_bundle(layout, described, path, str(target or "metal"), engine.count_kernel)
        return
    described |= {
        "prefix": prefix,
        "system": system_of(machine),
        "architecture": machine.architecture,
        "cpu_features": sorted(machine.features()),
        "planned_threads": machine.threads,
        "worker_scratch_bytes": layout.worker_scratch_bytes,
    }
    with cache.working_folder() as folder:
        library = _link(layout, described, first_sizes, folder, path.name, engine)
        write_atomically({path: library, path.with_suffix(".h"): sources.header(prefix, described).encode()})


def _shapes(engine: Engine, max_shapes: Any) -> tuple[Shapes, Shapes]:
    """The shapes that the library starts at, and the largest that it takes."""
    if not engine.is_sized:
        engine.current()  # which says how to give the shapes
    present = {handle: engine.shapes[handle] for handle in engine.inputs}
    with about("max_shapes"):
        largest = engine.sizing.largest_shapes(present) | checked_shapes(max_shapes, engine)
        if largest != present and engine.sizing.frozen is None:
            raise ShapeError(
                f"the session's kernels are for {present} alone. To leave sizes open, set RESIZE_CHECK, "
                "resize to shapes that differ in them, and set RESIZE_FIX"
            )
        engine.sizing.require_allowed(largest)
        require_sane(engine.snapshot, largest)
    fits = all(n <= most for h in present for n, most in zip(present[h], largest[h], strict=True))
    return present if fits else largest, largest


def _without_allocators(snapshot: Snapshot) -> Snapshot:
    """The caller owns a library's inputs and outputs. Other nodes keep blocks of their own."""
    ports = {*snapshot.inputs, *snapshot.labels, *snapshot.outputs}
    return snapshot.having(
        dataclasses.replace(record, allocator="temporary" if handle in ports else "persistent")
        for handle, record in snapshot.records.items()
        if record.allocator != "temporary"
    )


def _weights(engine: Engine, program: Program, here: Machine) -> list[np.ndarray]:
    """Packed as the target's kernels want them, by code built for this CPU."""
    library = preparing_library(program, here, engine.count_kernel)
    return engine.parameters.weights(program, library, engine.pool)


def _link(
    layout: Layout,
    described: Mapping[str, Any],
    first: Mapping[dims.Symbol, int],
    folder: Path,
    name: str,
    engine: Engine,
) -> Path:
    machine, system, prefix = layout.program.machine, described["system"], described["prefix"]
    steps = layout.program.steps
    symbols = [symbol_for(step.code.function, machine) for step in steps]
    kernels = {symbol: step.code for symbol, step in zip(symbols, steps, strict=True)}
    objects = write_objects(kernels, machine, folder, engine.count_kernel, steps)
    weights_at = payload.write(folder / "payload.bin", described, layout.stored_arrays())
    (folder / "model.c").write_text(sources.model(layout, symbols, first, weights_at))
    (folder / "payload.s").write_text(sources.payload_assembly(system, "payload.bin"))
    functions = sources.public_functions()
    if system == "macos":
        for file in (folder / name for name in objects):
            file.write_bytes(binaries.with_private_symbols(file.read_bytes()))
        exports = ["-Xlinker", "-install_name", "-Xlinker", f"@loader_path/{name}"]
    else:
        listed = " ".join(f"{prefix}_{function};" for function in functions)
        (folder / "exports.map").write_text(f"{{ global: {listed} local: *; }};")
        exports = ["-Wl,--version-script=exports.map", "-Wl,-z,defs"]
    names = [f"-Dtilery_{function}={prefix}_{function}" for function in functions]
    options = ["-fvisibility=hidden", f"-I{sources.FOLDER}", *exports, *names]
    core = [*sorted(sources.FOLDER.glob("*.c")), *toolchain.core_sources()]
    inputs = [*options, "model.c", *map(str, core), *objects, "payload.s"]
    return toolchain.link_file(inputs, folder, toolchain.target_for(machine.architecture, system))
