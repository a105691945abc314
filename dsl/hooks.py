"""Dependency inversion for methods that need a higher module, such as `node + 1` and `graph.save`."""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Hook(Generic[P, R]):
    """A function that a low module declares and calls, and that a higher module implements.

    `dsl/__init__.py` connects each of them, and Python runs that file before any module of the package.
    """

    def connect(self, function: Callable[P, R]) -> None:
        self._function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)
