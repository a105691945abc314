"""Ops and sizes as JSON: each is its class's stored name, with its fields."""

import functools
import importlib
import pkgutil
from collections.abc import Container, Iterator
from types import ModuleType
from typing import Any, get_args

from tilery.dsl import filters, operation, training
from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.window import Window
from tilery.dsl.operation import Op
from tilery.dsl.stored import Stored, stored_fields
from tilery.dsl.symbolic import dims


def built_in_ops() -> Iterator[type[Op]]:
    """Every subclass of `Op` that the filters and training use. A class may come more than once."""
    modules: list[ModuleType] = [operation]
    for package in (filters, training):
        found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        modules += [importlib.import_module(module.name) for module in found]
    for module in modules:
        yield from (
            kind for kind in vars(module).values() if isinstance(kind, type) and Op in kind.__mro__[1:]
        )


@functools.cache
def stored_classes() -> dict[str, type]:
    """The classes that a graph file may instantiate, by stored name."""
    kinds: list[type[Stored]] = [*built_in_ops(), dims.Dim, *get_args(dims.Atom), Window]
    classes: dict[str, type] = {}
    for kind in kinds:
        if kind.stored_name and classes.setdefault(kind.stored_name, kind) is not kind:
            raise TypeError(f"{kind} and {classes[kind.stored_name]} have the same stored name")
    return classes


def encode(value: Any, allowed: Container[type] | None = None) -> Any:
    """JSON data for numbers, strings, None, tuples, and dataclasses that have a stored name.

    It depends on no `repr` and on no Python class's name, so it can also serve as a lasting key.

    Args:
        allowed: The classes that the reader will know. By default, all that have a stored name.
    """
    if isinstance(value, tuple):
        return [encode(item, allowed) for item in value]
    if isinstance(value, float):  # JSON has no infinity
        return {"float": repr(float(value))}
    if value is None or isinstance(value, int | str):
        return value
    if not (isinstance(value, Stored) and value.stored_name and (allowed is None or type(value) in allowed)):
        raise UnsupportedError(
            f"a {type(value).__name__} cannot be stored; ty.elementwise and ty.compute can"
        )
    fields = stored_fields(value)
    return {value.stored_name: {field.name: encode(getattr(value, field.name), allowed) for field in fields}}


def decode(value: Any, classes: dict[str, type]) -> Any:
    """The inverse of `encode`. It instantiates only `classes`, which are by stored name."""
    if isinstance(value, list):
        return tuple(decode(item, classes) for item in value)
    if not isinstance(value, dict):
        return value
    ((name, fields),) = value.items()
    if name == "float":
        return float(fields)
    if name not in classes:
        raise UnsupportedError(f"the filter {name!r} is not known to this version of Tilery")
    return classes[name](**{field: decode(item, classes) for field, item in fields.items()})
