"""The names under which classes appear in files that users keep."""

import dataclasses
from typing import Any, ClassVar

ADDED_LATER = {"added later": True}
"""The metadata of a field that files and keys leave out while it has its default, so that they stay valid."""


class Stored:
    """A class that a graph file or a tuning key may name, as in `class Conv(Op, stored_as="Conv")`.

    The stored name and the dataclass's fields are part of the file format and never change. The Python
    name is free to. A stored name is not inherited, so a subclass cannot be mistaken for its base.
    """

    __slots__ = ()
    stored_name: ClassVar[str] = ""
    """Empty if the class cannot be stored."""

    def __init_subclass__(cls, stored_as: str = "") -> None:
        super().__init_subclass__()
        cls.stored_name = stored_as


def stored_fields(value: Any) -> list["dataclasses.Field[Any]"]:
    """The fields of a dataclass that files and keys hold."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [f for f in fields if f.metadata != ADDED_LATER or getattr(value, f.name) != f.default]
