"""The names under which classes appear in files that users keep."""

from typing import ClassVar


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
