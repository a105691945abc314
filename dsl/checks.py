"""Checks of plain arguments. Each error names the argument, and quotes what came."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.dsl.errors import ArgumentError


def integer(what: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{what} must be an integer, and got {value!r}")
    if least is not None and int(value) < least:
        raise ArgumentError(f"{what} must be at least {least}, and got {value}")
    return int(value)


def number(what: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"{what} must be a number, and got {value!r}")
    return float(value)


def checked_epsilon(value: Any, what: str = "epsilon") -> float:
    try:
        epsilon = float(value)
    except (TypeError, ValueError):
        epsilon = math.nan
    if not 0 <= epsilon < math.inf:
        raise ArgumentError(f"{what} must be a finite number that is not negative, and got {value!r}")
    return epsilon


def listed(value: object) -> list[Any] | None:
    """The items of a list, tuple or 1-D array, and None for anything else."""
    is_sequence = isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )
    return list(value) if is_sequence else None  # type: ignore[call-overload]


def choice(what: str, value: object, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ArgumentError(f"{what} must be one of {', '.join(map(repr, options))}, and got {value!r}")
    return value


def is_flag(value: object) -> bool:
    """True and False, and what commonly stands for them: None, zero and the integer 1."""
    if isinstance(value, numbers.Real):
        return value == 0 or (isinstance(value, numbers.Integral) and value == 1)
    return value is None or isinstance(value, np.bool_)


def flag(what: str, value: object) -> bool:
    """A truth value. Other numbers are refused, since they are likely arguments in PyTorch's order."""
    if not is_flag(value):
        raise ArgumentError(f"{what} must be True or False, and got {value!r}")
    return bool(value)


def not_inplace(what: str, value: object) -> float:
    """A number, in the place where PyTorch's function of that name takes `inplace`."""
    if isinstance(value, bool):
        raise ArgumentError(f"{what} must be a number, and got {value}; no filter takes PyTorch's `inplace`")
    return number(what, value)
