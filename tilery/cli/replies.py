"""What a subcommand has to say, as text for people and as JSON for programs."""

import dataclasses
import enum
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.dsl.display import aligned_lines


@dataclass(frozen=True)
class Reply:
    """A result in both forms. With a `failure`, it is printed and then the command fails."""

    data: Mapping[str, Any]
    text: str
    failure: str | None = None


def say(kind: str, message: str) -> None:
    """One line on stderr."""
    print(f"{kind}: {printable(' '.join(message.split()))}", file=sys.stderr)


def printable(text: str) -> str:
    """Handles come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def to_json(data: object) -> str:
    return json.dumps(_plain(data), indent=2, allow_nan=False)


def _plain(value: object) -> object:
    match value:
        case np.generic() | np.ndarray():
            return _plain(value.tolist())
        case float() if not math.isfinite(value):
            return None  # JSON has no NaN and no infinity
        case enum.Enum():
            return value.name
        case os.PathLike():
            return os.fspath(value)
        case Mapping():
            return {_plain(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def fields_of(source: object, *names: str) -> dict[str, Any]:
    """Some attributes by name. Listing them keeps the JSON as it is when a class grows."""
    return {name: getattr(source, name) for name in names}


def table(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(aligned_lines(list(rows)))


def show_shape(shape: Iterable[int | None]) -> str:
    """As it is typed, with "?" for an open size."""
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
