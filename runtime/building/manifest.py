"""Writing an export's manifest: what its users, and `ty.load`, need to know about it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tilery.dsl import formats
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.snapshot import Role
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.runtime.building.layout import ExportLayout
from tilery.runtime.exported.manifest import STATES
from tilery.schedules.program import Slot


def describe(
    layout: ExportLayout,
    first: Mapping[Symbol, int],
    frozen: Mapping[str, int],
    fused: bool,
) -> dict[str, Any]:
    """`frozen` has the offsets, among the weights, of the parameters that a training session leaves alone."""
    snapshot, machine, plan = layout.snapshot, layout.program.machine, layout.plan

    def port(handle: str, slot: Slot) -> dict[str, Any]:
        shape, encoding = slot.storage.shape, slot.storage.encoding
        entry: dict[str, Any] = {
            "name": handle,
            "shape": list(dims.evaluate_shape(shape, first)),
            "dtype": formats.array_dtype(encoding).name,
            "format": encoding,
            "max_shape": list(dims.evaluate_shape(shape, layout.limits)),
            "open_axes": [axis for axis, size in enumerate(shape) if not isinstance(size, int)],
        }
        if counted := [axis for axis, size in enumerate(shape) if dims.counted_in([size])]:
            entry["counted_axes"] = counted
        if labels := snapshot.labels.get(handle):
            entry["labels"] = dataclasses.asdict(labels)
        if snapshot.records[handle].role is Role.STATE:
            op = snapshot.records[handle].op
            entry["state"] = next((name for name, kind in STATES.items() if isinstance(op, kind)), None)
            if entry["state"] is None:
                raise UnsupportedError(f"the state {handle!r} cannot be exported")
        return entry

    def array(handle: str) -> dict[str, Any]:
        is_parameter = snapshot.records[handle].role is Role.PARAMETER
        return {"name": handle, "shape": list(snapshot.array_shapes[handle]), "is_parameter": is_parameter}

    return {
        "target": str(machine),
        "inputs": [port(handle, slot) for handle, slot in layout.inputs.items()],
        "outputs": [port(handle, slot) for handle, slot in layout.outputs.items()],
        "arena_bytes": plan.total_bytes,
        "weight_bytes": layout.weights.size,
        "variable_bytes": layout.variables.size,
        "variables": [array(handle) for handle in layout.variable_offsets],
        "frozen_parameters": [array(handle) | {"offset": offset} for handle, offset in frozen.items()],
        "fused": fused,
        **({"has_loops": True} if layout.program.loops else {}),
        "plan": {
            "lower_bound_bytes": plan.lower_bound_bytes,
            "steps": list(plan.step_names),
            "exports": list(plan.exports),
            "blocks": [vars(block) for block in plan.blocks],
            "buffers": [vars(buffer) | {"array_type": buffer.array_type.name} for buffer in plan.buffers],
        },
    }
