"""One node of an exported program as its converter sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from tilery.dsl import filters, formats
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.composite import number
from tilery.dsl.nodes import ConstantNode, ImageNode
from tilery.dsl.onnx.known import Ratio
from tilery.dsl.symbolic.dims import Dim


def dtype_of(traced: torch.dtype) -> str:
    """The type in which Tilery computes it."""
    name = "float32" if traced.is_floating_point else str(traced).removeprefix("torch.")
    if name not in formats.DTYPES:
        raise UnsupportedError(f"tensors of {name} are not supported")
    return name


def array_of(tensor: torch.Tensor) -> np.ndarray:
    plain = tensor.detach().cpu()
    return formats.frozen_array(
        (plain.float() if plain.is_floating_point() else plain).numpy(), dtype_of(tensor.dtype)
    )


def as_node(value: Any, dtype: str) -> ImageNode:
    """From a node, a number or an open size."""
    if isinstance(value, Ratio):
        value = number(value.numerator, "float32") / number(value.denominator, "float32")
    if isinstance(value, Dim):
        value = number(value)
    if isinstance(value, ImageNode):
        return value if value.dtype == dtype else filters.cast(value, dtype)
    with np.errstate(over="ignore"):
        return ConstantNode(formats.frozen_array(np.array(value).astype(dtype), dtype))


@dataclass(frozen=True)
class Call:
    """A converter gets this, and then the operator's arguments as its schema orders and names them.

    Attributes:
        traced: The node of PyTorch's graph.
        is_frozen: Whether its module was in eval mode, within one that was not.
    """

    traced: Any
    is_frozen: bool

    @property
    def dtype(self) -> str:
        """Of its result, or of its first."""
        value = self.traced.meta["val"]
        return dtype_of((value[0] if isinstance(value, tuple | list) else value).dtype)

    def typed(self, *values: Any) -> list[ImageNode]:
        return [as_node(value, self.dtype) for value in values]

    def one(self, value: Any) -> ImageNode:
        return as_node(value, self.dtype)

    def compared_type(self) -> str:
        """What its first two arguments are promoted to."""
        values = [getattr(argument, "meta", {}).get("val", argument) for argument in self.traced.args[:2]]
        plain = (
            1 if isinstance(v, torch.SymInt) else 1.0 if isinstance(v, torch.SymFloat) else v for v in values
        )
        return dtype_of(torch.result_type(*plain))

    def wants(self, position: int) -> bool:
        """Whether anything reads that one of its results."""
        return any(user.args[1] == position and user.users for user in self.traced.users)


Converter: TypeAlias = Callable[..., Any]
"""It returns a node, or a list in which results that are not wanted may be None or missing."""
