"""The nodes that no filter makes: inputs, parameters and constants."""

from collections.abc import Sequence
from typing import Any

from tilery.dsl import formats
from tilery.dsl.checks import integer, listed
from tilery.dsl.errors import ArgumentError, about
from tilery.dsl.filters.arguments import Values
from tilery.dsl.nodes import ConstantNode, ImageNode, InputNode, ParameterNode, checked_name


def image(
    handle: str,
    channels: int | None = None,
    height: int | None = None,
    width: int | None = None,
    *,
    batch: int | None = None,
    format: str | None = None,
    export: bool = False,
) -> ImageNode:
    """An input of shape (batch, channels, height, width). A size left as None stays open.

    Args:
        handle: Its key in a run's inputs.
        format: Its storage. With "unorm8", a uint8 photograph is taken as it is and reads as 0 to 1.
        export: Whether a run also returns it.

    Example:
        >>> x = ty.image("x", channels=3)
    """
    return tensor(handle, (batch, channels, height, width), format=format, export=export)


def tensor(
    handle: str,
    shape: Sequence[int | None],
    dtype: Any = "float32",
    *,
    format: str | None = None,
    export: bool = False,
) -> ImageNode:
    """An input of any rank, of float32, bool, or integers of 8 to 64 bits. None marks an open size."""
    with about(f"input {handle!r}"):
        items = listed(shape)
        if items is None:
            raise ArgumentError(f"shape must be a sequence of integers and None, and got {shape!r}")
        sizes = [None if size is None else integer("a size", size, 0) for size in items]
        node = InputNode(handle, sizes, formats.checked_dtype(dtype))
    node.format, node.export = format, export
    return node


def parameter(name: str, values: Values) -> ImageNode:
    """A named float32 array that `session.reload` can replace. Any filter can read it, or several."""
    with about(f"parameter {name!r}"):
        array = formats.frozen_array(values, "float32")
        return ParameterNode(array, array.shape, handle=checked_name(name))


def constant(values: Values, *, name: str | None = None) -> ImageNode:
    """A fixed array as a node. Arithmetic on nodes wraps numbers and arrays by itself."""
    with about("constant"):
        return ConstantNode(formats.frozen_array(values), name)
