"""Telling flags from numbers. PyTorch's order of arguments puts some where Tilery's has the other."""

import numbers

import numpy as np

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError


def is_flag(value: object) -> bool:
    """True and False, and what commonly stands for them: None, zero and the integer 1."""
    if isinstance(value, numbers.Real):
        return value == 0 or (isinstance(value, numbers.Integral) and value == 1)
    return value is None or isinstance(value, np.bool_)


def flag(what: str, value: object) -> bool:
    if not is_flag(value):
        raise ArgumentError(f"{what} must be True or False, and got {value!r}")
    return bool(value)


def not_inplace(what: str, value: object) -> float:
    """A number, in the place where PyTorch's function of that name takes `inplace`."""
    if isinstance(value, bool):
        raise ArgumentError(f"{what} must be a number, and got {value}; no filter takes PyTorch's `inplace`")
    return checks.number(what, value)
