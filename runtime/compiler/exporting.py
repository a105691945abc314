"""From a session to an export: its program, layout and manifest, which a backend then writes."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

from tilery.dsl.display import show_bytes
from tilery.dsl.errors import ArgumentError, ShapeError, UnsupportedError, about
from tilery.dsl.files import checked_path
from tilery.dsl.modes import SessionMode, switched
from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.snapshot import Role, Snapshot
from tilery.runtime import backends
from tilery.runtime.building import manifest
from tilery.runtime.building.backend import Export
from tilery.runtime.building.layout import ExportLayout, library_modes
from tilery.runtime.compiler.engine import Engine
from tilery.runtime.planning.planned import require_assumed, require_sane
from tilery.runtime.resizing import Shapes, checked_shapes
from tilery.runtime.workspaces.manager import WorkspaceManager

MAX_WEIGHT_BYTES = 2**31 - 2**26
"""The most bytes of weights in a library. Its code reaches past them to its constants by 32-bit offsets."""
_RESERVED_PREFIXES = ("tilery_pool",)
"""Prefixes with which an exported function would get the name of one of the core's."""


def export(
    engine: Engine,
    where: str | os.PathLike[str],
    target: str | Mapping[str, Any] | None,
    max_shapes: Any,
    prefix: str,
) -> None:
    path = checked_path(where)
    engine.settle()
    backend = backends.for_export(path, target).backend()
    machine = backend.export_machine(path, target, max_shapes is not None, engine.host_machine)
    is_name = isinstance(prefix, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix)
    if not is_name or prefix in _RESERVED_PREFIXES:
        raise ArgumentError(f"prefix must be a C name that starts with a letter, and got {prefix!r}")
    first, largest = _shapes(engine, max_shapes)
    if not backend.exports_open_sizes:
        first = largest = {handle: engine.shapes[handle] for handle in engine.inputs}
    limits = engine.sizing.sizes(largest)
    fused = SessionMode.CODEGEN_ENABLE in engine.modes
    snapshot = _without_allocators(engine.snapshot)
    # A node with an allocator function is laid out as an output is, and that decides its kernels.
    laid_out = [r.handle for r in engine.snapshot.needed() if callable(r.allocator) and r.op]
    lowered = dataclasses.replace(snapshot, outputs=tuple(dict.fromkeys([*snapshot.outputs, *laid_out])))
    kernel_shapes = engine.sizing.kernel_shapes(first) if backend.exports_open_sizes else first
    modes = library_modes(fused)
    if engine.execution and engine.execution.planned.program.savings.for_cache:
        modes = switched(modes, SessionMode.RELEASE)  # so that the library is tiled as the session is
    program = engine.lowering(lowered, kernel_shapes, machine, modes).program(WorkspaceManager(), limits)
    with about("max_shapes"):
        require_assumed(program, limits, largest)

    weights, checks = engine.weights_for(program, engine.host_machine), engine.index_checks(kernel_shapes)
    layout = ExportLayout(program, snapshot, list(engine.feeds), limits, fused, weights, checks)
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
    backend.export(Export(layout, described, first_sizes, path, target, prefix, engine.count_kernel))


def _shapes(engine: Engine, max_shapes: Any) -> tuple[Shapes, Shapes]:
    """The shapes that the library starts at, and the largest that it takes."""
    if not engine.is_sized:
        engine.current()  # raises an error that says how to give the shapes
    present = {handle: engine.shapes[handle] for handle in engine.inputs}
    with about("max_shapes"):
        largest = engine.sizing.largest_shapes(present) | checked_shapes(max_shapes, engine)
        if largest != present and engine.sizing.frozen is None:
            raise ShapeError(
                f"the session's kernels are for {present} alone. To leave sizes open, give max_shapes "
                "to compile; or set RESIZE_CHECK, resize to shapes that differ in them, and set RESIZE_FIX"
            )
        engine.sizing.require_allowed(largest)
        require_sane(engine.snapshot, largest)
    fits = all(n <= most for h in present for n, most in zip(present[h], largest[h], strict=True))
    return present if fits else largest, largest


def _without_allocators(snapshot: Snapshot) -> Snapshot:
    """The snapshot with no allocator functions, which a library cannot call.

    Inputs and outputs are then the caller's arrays, and any other node that had one keeps a block of its own.
    """
    ports = {*snapshot.inputs, *snapshot.labels, *snapshot.outputs}
    return snapshot.having(
        dataclasses.replace(record, allocator="temporary" if handle in ports else "persistent")
        for handle, record in snapshot.records.items()
        if record.allocator != "temporary"
    )
