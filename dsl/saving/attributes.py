"""Ops and sizes as JSON: each is its class's name, with its fields."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Iterator
from typing import Any, get_args

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.window import Window
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims


def _ops_in(package: str) -> Iterator[type[Op]]:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        members = vars(importlib.import_module(module.name)).values()
        yield from (kind for kind in members if isinstance(kind, type) and Op in kind.__mro__[1:])


@functools.cache
def stored_classes() -> dict[str, type]:
    """All that a file can ask to be built. The names and fields of these are part of the format."""
    ops = {op.__name__: op for package in ("filters", "training") for op in _ops_in(f"tilery.dsl.{package}")}
    sizes = {f"size.{kind.__name__}": kind for kind in (dims.Dim, *get_args(dims.Atom))}
    return {**ops, **sizes, "Window": Window}


def encode(value: Any, names: dict[type, str]) -> Any:
    if isinstance(value, tuple):
        return [encode(item, names) for item in value]
    if isinstance(value, float):  # JSON has no infinity
        return {"float": repr(float(value))}
    if value is None or isinstance(value, int | str):
        return value
    if type(value) not in names:
        raise UnsupportedError(
            f"a {type(value).__name__} cannot be stored; ty.elementwise and ty.compute can"
        )
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {names[type(value)]: {field.name: encode(getattr(value, field.name), names) for field in fields}}


def decode(value: Any, classes: dict[str, type]) -> Any:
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
