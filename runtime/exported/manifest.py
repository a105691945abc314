"""Reading an export's manifest: its plan, and the kinds of state that it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilery.dsl.filters.arithmetic import Slopes
from tilery.dsl.filters.norms.instance import InstanceGradientState, InstanceStatistics
from tilery.dsl.filters.pooling import MaxPositions
from tilery.dsl.operation import StateOp
from tilery.dsl.workspaces import ArrayType
from tilery.runtime.memory.plan import Block, Buffer, Plan

STATES: dict[str, type[StateOp]] = {
    "binary": Slopes,
    "max_pool": MaxPositions,
    "norm": InstanceStatistics,
    "norm_with_gradients": InstanceGradientState,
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
    return lambda array: STATES[port["state"]].unpack(array, None)
