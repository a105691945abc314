"""What a PyTorch module's `state_dict` holds, so that a session can take it and give all of it back."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilery.dsl.errors import ArgumentError

BATCHES_TRACKED = "batch_norm.step"
"""The setting that counts a trainer's steps."""


class StateArray(np.ndarray[Any, Any]):
    """An array that `load_state_dict` takes for a tensor."""

    is_meta = False

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        import torch

        plain = (torch.from_numpy(np.asarray(a)) if isinstance(a, cls) else a for a in arguments)
        return function(
            *(map(np.asarray, arguments) if function is torch.tensor else plain), **keywords or {}
        )


@dataclass(frozen=True, eq=False)
class ModuleState:
    """Each entry as it was imported, by name.

    Attributes:
        handles: For the entries that are a graph's parameters, their handles there.
        unlisted: The handles of the buffers that a `state_dict` leaves out.
    """

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    handles: dict[str, str] = field(default_factory=dict)
    unlisted: list[str] = field(default_factory=list)

    def updated(self, values: Mapping[str, np.ndarray], trained: Container[str]) -> dict[str, np.ndarray]:
        """With a session's `values`. Each batch norm that it trains has seen as many more batches."""
        arrays = {name: values.get(self.handles.get(name, ""), array) for name, array in self.arrays.items()}
        for name, array in arrays.items():
            statistic = name.removesuffix("num_batches_tracked") + "running_mean"
            if self.handles.get(statistic) in trained and BATCHES_TRACKED in values:
                arrays[name] = array + int(values[BATCHES_TRACKED])
        return arrays


class Entry(NamedTuple):
    """What a parameter is in a module. It has several names if it is tied, and none if it is unlisted."""

    state: ModuleState
    names: list[str]


def state_dict(
    states: Sequence[ModuleState],
    parameters: Mapping[str, np.ndarray],
    values: Mapping[str, np.ndarray],
    trained: Container[str],
) -> dict[str, np.ndarray]:
    """Copies of the modules' entries at a session's `values`, and then of its other `parameters`."""
    own = {name: array for state in states for name, array in state.updated(values, trained).items()}
    known = {*own, *(handle for state in states for handle in (*state.unlisted, *state.handles.values()))}
    own |= {name: array for name, array in parameters.items() if name not in known}
    return {name: np.array(array).view(StateArray) for name, array in own.items()}


def entries_of(module: Any) -> dict[str, Any]:
    """A module's `state_dict`, with its floats as float32, since NumPy has no bfloat16."""
    tensors = {name: t for name, t in module.state_dict().items() if hasattr(t, "is_floating_point")}
    return {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


def parameters_among(entries: Mapping[str, Any], states: Sequence[ModuleState]) -> dict[str, Any]:
    """`entries` by handle, without those of a `state_dict` that the graph does not use. Other keys stay."""
    handles = {handle for state in states for handle in state.handles.values()}
    found: dict[str, Any] = {}
    for name, value in entries.items():
        owners = [] if name in handles else [state for state in states if name in state.arrays]
        if len(owners) != 1:
            handle = name
        elif name in owners[0].handles:
            handle = owners[0].handles[name]
        else:
            _require_not_built_in(name, owners[0].arrays[name], value)
            continue
        if handle in found and not np.array_equal(_plain(found[handle]), _plain(value), equal_nan=True):
            raise ArgumentError(f"{name!r} is tied to another entry, and their new values differ")
        found[handle] = value
    return found


def _require_not_built_in(name: str, imported: np.ndarray, value: Any) -> None:
    """A float that is no parameter is unused. Any other buffer may be a constant of the graph."""
    may_be_constant = imported.dtype.kind != "f" and not name.endswith("num_batches_tracked")
    if may_be_constant and not np.array_equal(imported, _plain(value)):
        raise ArgumentError(
            f"the buffer {name!r} has changed, and as it is {imported.dtype} it is built into the graph; "
            "import the module again"
        )


def _plain(value: Any) -> np.ndarray:
    return np.asarray(value.detach() if hasattr(value, "detach") else value)
