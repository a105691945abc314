"""What a PyTorch module's `state_dict` holds, so that a session can give all of it back."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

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
