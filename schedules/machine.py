"""What the schedules need to know about any target."""

import abc
import json
from dataclasses import dataclass
from typing import Any, ClassVar

from tilery.dsl.symbolic.lazy_tvm import tvm

KIB = 1024
FLOAT_BYTES = 4


@dataclass(frozen=True)
class Machine(abc.ABC):
    """A processor, and the threads to plan for. `Cpu` and `Gpu` say what each size is to them.

    Attributes:
        target: TVM's target, as JSON.
    """

    target: str
    lanes: int
    registers: int
    cache_bytes: int = 512 * KIB
    threads: int = 1
    is_gpu: ClassVar[bool] = False

    @property
    def tvm_target(self) -> Any:
        return tvm.target.Target(json.loads(self.target))

    @property
    @abc.abstractmethod
    def architecture(self) -> str: ...

    def features(self) -> set[str]:
        """Those beyond the architecture's baseline that its kernels may use."""
        return set()

    def outgrows_cache(self, weight_bytes: int) -> bool:
        """Whether weights leave too little of the cache for the rest, and so come from memory."""
        return weight_bytes > self.cache_bytes // 2


def architecture_of(triple: str) -> str:
    name = triple.split("-")[0].lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)
