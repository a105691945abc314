"""The converter for each of PyTorch's operators."""

from typing import Any

from tilery.dsl.pytorch import layers, moves, pointwise, statistics
from tilery.dsl.pytorch.call import Converter

CONVERTERS: dict[str, Converter] = {
    name: converter
    for family in (layers, moves, pointwise, statistics)
    for name, converter in family.CONVERTERS.items()
}
"""By a name such as "max.dim", or by one such as "add" for all of its overloads. ATen's have no prefix."""


def name_of(target: Any) -> str:
    """The key that it has among the converters, or else its full name."""
    if not hasattr(target, "_schema"):
        return str(getattr(target, "__name__", target))
    full = str(target).removeprefix("aten.")
    family = full.rpartition(".")[0]
    is_plain = not target._schema.is_mutable and not any(a.is_out for a in target._schema.arguments)
    return family if family in CONVERTERS and is_plain else full
