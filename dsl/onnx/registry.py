"""The operators that users supply."""

from collections.abc import Callable
from typing import Any, TypeVar

from tilery.dsl.errors import ArgumentError

F = TypeVar("F", bound=Callable[..., Any])

SUPPLIED: dict[str, Callable[..., Any]] = {}
"""By name, after the domain and a dot if that is not ONNX's own."""


def onnx_operator(name: str, domain: str = "") -> Callable[[F], F]:
    """A decorator that tells `from_onnx` how to build an operator from filters or custom kernels.

    The function gets a node for each input, or None for one that is left out, and each attribute by name.
    It returns a node, or a list of them. It takes the place of any earlier one, Tilery's own included.

    Example:
        >>> @ty.onnx_operator("ScaledSine", domain="my.ops")
        ... def scaled_sine(x, alpha=1.0):
        ...     return ty.sin(x * alpha)
    """
    if not (isinstance(name, str) and name and isinstance(domain, str)):
        raise ArgumentError(f'write @ty.onnx_operator("Name", domain="..."); got {name!r} and {domain!r}')

    def register(function: F) -> F:
        if not callable(function):
            raise ArgumentError(f"an operator needs a function, and got {type(function).__name__}")
        SUPPLIED[name if domain in ("", "ai.onnx") else f"{domain}.{name}"] = function
        return function

    return register
