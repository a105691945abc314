"""A Metal export: one source file, a launch manifest and the weights, and from those a `.metallib`."""

import io
import json
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tilery.dsl.errors import ToolchainError
from tilery.dsl.files import write_atomically
from tilery.dsl.symbolic import dims
from tilery.runtime.export import payload
from tilery.runtime.export.bundle_files import FORMAT_VERSION, BundlePaths, manifest_checksum, source_checksum
from tilery.runtime.export.layout import Layout
from tilery.runtime.kernels import cache
from tilery.runtime.metal import modules
from tilery.runtime.metal.library import step_dispatches, translate_steps

SDKS = {"metal": ("macosx", "macos-metal2.3"), "metal-ios": ("iphoneos", "ios-metal2.3")}
"""For each target, Xcode's SDK and the first language version with SIMD-group matrices."""
_BUFFERS = ("arena", "weights")
_XCRUN_SECONDS = 1800


def write_bundle(
    layout: Layout, described: Mapping[str, Any], path: Path, target: str, on_compiled: Callable[[], None]
) -> None:
    phases = translate_steps(layout.program, on_compiled)
    paths = BundlePaths.beside(path)
    texts = {phase["name"]: phase["text"] for kernel in phases.values() for phase in kernel}
    source, weights = modules.source_with(texts.values()), io.BytesIO()
    _, weights_checksum = payload.write_arrays(weights, layout.stored_arrays())

    def place(base: str, offset: int) -> tuple[int, int]:
        if base == "BASE_VARIABLES":  # they follow the weights
            offset += layout.weights.size
        return _BUFFERS.index("arena" if base == "BASE_ARENA" else "weights"), offset

    dispatches = []
    for number, step in enumerate(layout.program.steps):
        places = [place(*argument) for argument in layout.places(number, step)]
        for dispatch in step_dispatches(step, phases[step], layout.limits, places):
            bindings = [vars(binding) | {"buffer": _BUFFERS[binding.buffer]} for binding in dispatch.bindings]
            dispatches.append({"step": step.output.name, **vars(dispatch), "bindings": bindings})
    manifest = {"format_version": FORMAT_VERSION, **described}
    for kind, slots in (("inputs", layout.inputs), ("outputs", layout.outputs)):
        manifest[kind] = [port | {"offset": layout.place(slots[port["name"]])[1]} for port in described[kind]]
    manifest["variables"] = [
        entry | {"offset": layout.weights.size + layout.variable_offsets[entry["name"]]}
        for entry in described["variables"]
    ]
    manifest |= {
        "flops": dims.evaluate(layout.program.flops, layout.limits),
        "dispatches": dispatches,
        "source_checksum": source_checksum(source),
        "weights_checksum": weights_checksum,
    }
    manifest["checksum"] = manifest_checksum(manifest)
    write_atomically(
        {
            paths.weights: weights.getvalue(),
            paths.source: source.encode(),
            paths.manifest: (json.dumps(manifest, indent=1) + "\n").encode(),
        }
    )
    if path.suffix.lower() == ".metallib":
        _compile(paths.source, path, target)


def _commands(source: str, library: str, target: str) -> list[list[str]]:
    sdk, language = SDKS[target]
    air = str(Path(library).with_suffix(".air"))
    return [
        ["xcrun", "-sdk", sdk, "metal", f"-std={language}", "-c", source, "-o", air],
        ["xcrun", "-sdk", sdk, "metallib", air, "-o", library],
    ]


def _compile(source: Path, library: Path, target: str) -> None:
    """Only Apple's tools can make a `.metallib`."""
    by_hand = "\n".join(
        f"  {shlex.join(line)}" for line in _commands(f"./{source.name}", f"./{library.name}", target)
    )
    advice = f"{source} is written. On a Mac with Xcode, run in its folder:\n{by_hand}"
    if not shutil.which("xcrun"):
        raise ToolchainError(f"a .metallib needs xcrun, which this machine lacks. {advice}")
    with cache.working_folder() as folder:
        shutil.copyfile(source, folder / "model.metal")
        for command in _commands("model.metal", "model.metallib", target):
            try:
                done = subprocess.run(
                    command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, timeout=_XCRUN_SECONDS
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                raise ToolchainError(f"xcrun {command[3]} failed: {error}\n{advice}") from None
            if done.returncode or not (folder / command[-1]).is_file():
                problem = done.stderr.decode(errors="replace").strip()[-2000:] or "it wrote no file"
                raise ToolchainError(f"xcrun {command[3]} failed: {problem}\n{advice}")
        write_atomically({library: folder / "model.metallib"})
