"""A result that stays on the GPU until it is read."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.runtime.metal.device import DeviceMemory


class DeviceArray:
    """An export that is still on the GPU. `np.asarray` fetches it, and so does reading a state's field."""

    def __init__(
        self,
        memory: DeviceMemory,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        unpack: Callable[[np.ndarray], object] | None = None,
    ) -> None:
        self._memory, self.shape, self.dtype, self._unpack = memory, shape, dtype, unpack

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        content = self._memory.read(math.prod(self.shape) * self.dtype.itemsize)
        return np.asarray(content.view(self.dtype).reshape(self.shape), dtype)

    def fetch(self) -> Any:
        """What a synchronized export would have been: an ndarray, or a state's dataclass."""
        return self._unpack(np.asarray(self)) if self._unpack else np.asarray(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._unpack is None:
            raise AttributeError(f"a DeviceArray has no {name!r}; np.asarray gives it as an ndarray")
        return getattr(self.fetch(), name)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype} {self.shape}>"
