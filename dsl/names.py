"""The names of nodes that were given none, and the names that are made from those."""

import itertools
import os
import re
import threading
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

_serials = itertools.count()
_settling = threading.Lock()
os.register_at_fork(
    before=_settling.acquire, after_in_parent=_settling.release, after_in_child=_settling.release
)


class AutomaticName:
    """A stem such as "conv_3", with a suffix once another node has taken that.

    The text may change and may be another node's too, but this object belongs to one node.

    Attributes:
        suffix: 1 while it has none.
        highest: The highest suffix of this stem in any graph that has held the node.
        serial: It grows with each node that is made. None for a name from a file.
    """

    def __init__(self, stem: str, suffix: int = 1) -> None:
        self.stem, self.suffix, self.highest = stem, suffix, suffix
        self.serial: int | None = next(_serials)

    def __str__(self) -> str:
        return self.stem if self.suffix == 1 else f"{self.stem}_{self.suffix}"

    @staticmethod
    def parse(text: str) -> "AutomaticName | None":
        """Files hold only the text, so there a name is known to be automatic by its form."""
        found = re.fullmatch(r"(constant|[a-z][a-z_]*_[1-9][0-9]*)(?:_([2-9]|[1-9][0-9]{1,8}))?", text)
        if found is None:
            return None
        name = AutomaticName(found[1], int(found[2] or 1))
        name.serial = None
        return name


@dataclass(frozen=True)
class DerivedName:
    """A name such as "conv_3.weight.grad", which follows the one that it starts with."""

    base: AutomaticName
    ending: str

    def __str__(self) -> str:
        return f"{self.base}{self.ending}"


Name: TypeAlias = str | AutomaticName | DerivedName


def derived(name: Name, ending: str) -> Name:
    if isinstance(name, AutomaticName):
        return DerivedName(name, ending)
    return DerivedName(name.base, name.ending + ending) if isinstance(name, DerivedName) else name + ending


def unused(wanted: str, taken: Container[str]) -> str:
    """`wanted`, or else that with the lowest suffix that is free, as in "conv_2"."""
    names = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def base_of(name: Name) -> AutomaticName | None:
    return None if isinstance(name, str) else name.base if isinstance(name, DerivedName) else name


def settle(
    names: Sequence[AutomaticName], fixed: Iterable[Name]
) -> list[tuple[AutomaticName, AutomaticName]]:
    """Make a graph's `names` differ from each other and from the `fixed` ones. The first to ask keeps one.

    A new suffix is one that no graph with that node has used, so an old name never comes to mean another
    node of such a graph. Returns each name that was changed, with the one that kept its text.
    """
    with _settling:
        fixed = list(fixed)
        holders: dict[str, Name] = {str(name): name for name in fixed}
        tied = [(name, held) for name in names if (held := holders.setdefault(str(name), name)) is not name]
        latest: dict[str, int] = {}
        for name, _ in tied:
            suffixes = itertools.count(max(latest.get(name.stem, 1), name.highest) + 1)
            name.suffix = latest[name.stem] = next(n for n in suffixes if f"{name.stem}_{n}" not in holders)
            holders[str(name)] = name
        note_ties([*names, *(name for name in fixed if isinstance(name, AutomaticName))])
    return [(name, holder) for name, holder in tied if isinstance(holder, AutomaticName)]


def note_ties(names: Sequence[AutomaticName]) -> None:
    """Record that these are in one graph."""
    highest: dict[str, int] = {}
    for name in names:
        highest[name.stem] = max(highest.get(name.stem, 1), name.suffix)
    for name in names:
        name.highest = max(name.highest, highest[name.stem])
