"""Writing a *bundle*, which is a Metal export: a source file, a manifest of dispatches, and the weights.

Apple's tools can then compile the source to a `.metallib`.
"""

import dataclasses
import io
import json
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilery.dsl.errors import ToolchainError, UnsupportedError
from tilery.dsl.files import write_atomically
from tilery.dsl.limits import MAX_HEADER_BYTES
from tilery.dsl.symbolic import dims
from tilery.runtime.building.layout import ExportLayout
from tilery.runtime.exported import payload
from tilery.runtime.metal import apple_tools
from tilery.runtime.metal.bundle_files import (
    FORMAT_VERSION,
    BundlePaths,
    joined_source,
    manifest_checksum,
    source_checksum,
)
from tilery.runtime.metal.dispatches import step_dispatches
from tilery.runtime.metal.library import translate_steps
from tilery.runtime.metal.unrolling import unrolled
from tilery.runtime.system import cache
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.program import Step
from tilery.schedules.rules import schedule_kernel

SDKS = {"metal": ("macosx", "macos-metal2.3"), "metal-ios": ("iphoneos", "ios-metal2.3")}
"""For each target, Xcode's SDK and the first language version with SIMD-group matrices."""
_BUFFERS = ("arena", "weights")


def write_bundle(
    layout: ExportLayout,
    described: Mapping[str, Any],
    path: Path,
    target: str,
    on_compiled: Callable[[], None],
) -> None:
    paths, weights = BundlePaths.beside(path), io.BytesIO()
    texts: dict[str, str] = {}
    dispatches = _dispatches(layout, layout.program.steps, texts, on_compiled)
    # The GPU that will load it is unknown, so it also has kernels for one with no SIMD-group matrices.
    basic_steps = [
        dataclasses.replace(s, code=schedule_kernel(s.definition, METAL.basic, s.code.schedule.choice))
        if s.definition.stages
        else s  # a pass made or edited it
        for s in layout.program.steps
    ]
    basic_dispatches = _dispatches(layout, basic_steps, texts, on_compiled)
    source = joined_source(texts)
    _, weights_checksum = payload.write_arrays(weights, layout.stored_arrays())
    manifest = {"format_version": FORMAT_VERSION, **described}
    for kind, slots in (("inputs", layout.inputs), ("outputs", layout.outputs)):
        manifest[kind] = [
            port | {"offset": layout.address(slots[port["name"]])[1]} for port in described[kind]
        ]
    manifest["variables"] = [
        entry | {"offset": layout.weights.size + layout.variable_offsets[entry["name"]]}
        for entry in described["variables"]
    ]
    manifest |= {
        "flops": dims.evaluate(layout.program.flops, layout.limits),
        "dispatches": dispatches,
        "indices": [vars(check) for check in layout.index_checks],
        "basic_dispatches": basic_dispatches,
        "source_checksum": source_checksum(source),
        "weights_checksum": weights_checksum,
    }
    if any("simd" in texts[dispatch["function"]] for dispatch in basic_dispatches):
        del manifest["basic_dispatches"]  # a kernel that a pass edited exists in one form only
    manifest["checksum"] = manifest_checksum(manifest)
    text = (json.dumps(manifest, indent=1) + "\n").encode()
    if len(text) > MAX_HEADER_BYTES:  # ty.load would refuse it
        raise UnsupportedError(
            f"a run has {len(dispatches)} dispatches, which are too many for a manifest; "
            "export shorter sequences, or fewer tiles under a larger memory_limit"
        )
    write_atomically(
        {
            paths.weights: weights.getvalue(),
            paths.source: source.encode(),
            paths.manifest: text,
        }
    )
    if path.suffix.lower() == ".metallib":
        _compile(paths.source, path, target)


def _dispatches(
    layout: ExportLayout, steps: Sequence[Step], texts: dict[str, str], on_compiled: Callable[[], None]
) -> list[dict[str, Any]]:
    """The manifest's entries for one form of the layout's steps. `texts` gains their functions."""

    def place(base: str, offset: int) -> tuple[int, int]:
        if base == "BASE_VARIABLES":  # they follow the weights
            offset += layout.weights.size
        return _BUFFERS.index("arena" if base == "BASE_ARENA" else "weights"), offset

    addresses = {buffer: place(*address) for buffer, address in layout.addresses.items()}
    phases = translate_steps(dataclasses.replace(layout.program, steps=tuple(steps)), on_compiled)
    entries: list[list[dict[str, Any]]] = []
    for step, arguments in zip(steps, layout.executable.arguments, strict=True):
        texts |= {phase["name"]: phase["text"] for phase in phases[step]}
        entries.append([])
        for dispatch in step_dispatches(step, phases[step], arguments, layout.limits, addresses):
            bindings = [vars(binding) | {"buffer": _BUFFERS[binding.buffer]} for binding in dispatch.bindings]
            entries[-1].append({"step": step.output.name, **vars(dispatch), "bindings": bindings})
    order = (number for stretch in unrolled(layout.program, layout.limits) for number in stretch)
    return [entry for number in order for entry in entries[number]]


def _commands(source: str, library: str, target: str) -> list[list[str]]:
    sdk, language = SDKS[target]
    air = str(Path(library).with_suffix(".air"))
    return [
        ["xcrun", "-sdk", sdk, "metal", f"-std={language}", "-c", source, "-o", air],
        ["xcrun", "-sdk", sdk, "metallib", air, "-o", library],
    ]


def _compile(source: Path, library: Path, target: str) -> None:
    """Compile the source to a `.metallib` with Apple's tools. A failure gives the commands to run by hand."""
    by_hand = "\n".join(
        f"  {shlex.join(line)}" for line in _commands(f"./{source.name}", f"./{library.name}", target)
    )
    advice = (
        f"{source} is written, and ty.load runs it with no compiler. "
        f"For a .metallib, run in its folder on a Mac with Xcode:\n{by_hand}"
    )
    with cache.working_folder() as folder:
        shutil.copyfile(source, folder / "model.metal")
        for command in _commands("model.metal", "model.metallib", target):
            problem = apple_tools.xcrun(command[1:], folder)
            if problem or not (folder / command[-1]).is_file():
                missing = apple_tools.why_no_compiler(SDKS[target][0])
                cause = f"cannot make {library}: {missing}.\n" if missing else ""
                problem = f"xcrun {command[3]} failed: {problem or 'it wrote no file'}"
                raise ToolchainError(f"{cause}{problem}\n{advice}")
        write_atomically({library: folder / "model.metallib"})
