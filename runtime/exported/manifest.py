"""An export's manifest: what its users, and `ty.load`, need to know about it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tilery.dsl import formats
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arithmetic import Slopes
from tilery.dsl.filters.norms.instance import InstanceGradientState, InstanceStatistics
from tilery.dsl.filters.pooling import MaxPositions
from tilery.dsl.operation import StateOp
from tilery.dsl.snapshot import Role
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.dsl.workspaces import ArrayType
from tilery.runtime.memory.plan import Block, Buffer, Plan

if TYPE_CHECKING:
    from tilery.runtime.building.layout import Layout
    from tilery.schedules.program import Slot

_STATES: dict[str, type[StateOp]] = {
    "binary": Slopes,
    "max_pool": MaxPositions,
    "norm": InstanceStatistics,
    "norm_with_gradients": InstanceGradientState,
}


def describe(
    layout: "Layout",
    first: Mapping[Symbol, int],
    frozen: Mapping[str, int],
    fused: bool,
) -> dict[str, Any]:
    """`frozen` has the offsets, among the weights, of the parameters that a training session leaves alone."""
    snapshot, machine, plan = layout.snapshot, layout.program.machine, layout.plan

    def port(handle: str, slot: "Slot") -> dict[str, Any]:
        shape, encoding = slot.storage.shape, slot.storage.encoding
        entry: dict[str, Any] = {
            "name": handle,
            "shape": list(dims.evaluate_shape(shape, first)),
            "dtype": formats.array_dtype(encoding).name,
            "format": encoding,
            "max_shape": list(dims.evaluate_shape(shape, layout.limits)),
            "open_axes": [axis for axis, size in enumerate(shape) if not isinstance(size, int)],
        }
        if labels := snapshot.labels.get(handle):
            entry["labels"] = dataclasses.asdict(labels)
        if snapshot.records[handle].role is Role.STATE:
            op = snapshot.records[handle].op
            entry["state"] = next((name for name, kind in _STATES.items() if isinstance(op, kind)), None)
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
        "plan": {
            "lower_bound_bytes": plan.lower_bound_bytes,
            "steps": list(plan.step_names),
            "exports": list(plan.exports),
            "blocks": [vars(block) for block in plan.blocks],
            "buffers": [vars(buffer) | {"array_type": buffer.array_type.name} for buffer in plan.buffers],
        },
    }


def plan_in(manifest: Mapping[str, Any]) -> Plan:
    """The library's own plan, in which inputs and outputs are the caller's."""
    entry = manifest["plan"]
    buffers = (
        Buffer(
            **buffer | {"array_type": ArrayType[buffer["array_type"]], "handles": tuple(buffer["handles"])}
        )
        for buffer in entry["buffers"]
    )
    return Plan(
        total_bytes=manifest["arena_bytes"],
        lower_bound_bytes=entry["lower_bound_bytes"],
        parameter_bytes=manifest["weight_bytes"] + manifest["variable_bytes"],
        buffers=tuple(buffers),
        blocks=tuple(Block(**block) for block in entry["blocks"]),
        step_names=tuple(entry["steps"]),
        exports=dict.fromkeys(entry["exports"], 0),
        natural_last_step={},
    )


def unpacker(port: Mapping[str, Any]) -> Callable[[np.ndarray], object] | None:
    """For a state, what turns its array into the value that a run returns."""
    if "state" not in port:
        return None
    return lambda array: _STATES[port["state"]].unpack(array, None)
