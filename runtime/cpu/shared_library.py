"""A CPU export: one shared library with the kernels, the weights and the C core, and its header."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilery.dsl.files import write_atomically
from tilery.runtime.building.backend import Export
from tilery.runtime.cpu import binaries, sources
from tilery.runtime.cpu.library import write_objects
from tilery.runtime.cpu.targets import system_of
from tilery.runtime.exported import payload
from tilery.runtime.system import cache, toolchain
from tilery.schedules.cpu.entry import symbol_for


def write_library(export: Export) -> None:
    path, machine = export.path, export.layout.program.machine
    described = {
        **export.manifest,
        "prefix": export.prefix,
        "system": system_of(machine),
        "architecture": machine.architecture,
        "cpu_features": sorted(machine.features()),
        "planned_threads": machine.threads,
        "worker_scratch_bytes": export.layout.worker_scratch_bytes,
    }
    with cache.working_folder() as folder:
        library, header = _link(export, described, folder), sources.header(export.prefix, described)
        write_atomically({path: library, path.with_suffix(".h"): header.encode()})


def _link(export: Export, described: Mapping[str, Any], folder: Path) -> Path:
    layout, name = export.layout, export.path.name
    machine, system, prefix = layout.program.machine, described["system"], described["prefix"]
    steps = layout.program.steps
    symbols = [symbol_for(step.code.function, machine) for step in steps]
    kernels = {symbol: step.code for symbol, step in zip(symbols, steps, strict=True)}
    objects = write_objects(kernels, machine, folder, export.on_compiled, steps)
    weights_at = payload.write(folder / "payload.bin", described, layout.stored_arrays())
    (folder / "model.c").write_text(sources.model(layout, symbols, export.first_sizes, weights_at))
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
