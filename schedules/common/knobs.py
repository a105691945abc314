"""Knobs: the choices that a rule makes by default, and that a tuner may make for it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

Choice: TypeAlias = tuple[tuple[str, int | str], ...]
"""Values for some knobs, sorted by name. The empty one is the default schedule."""

TEMPLATE_VERSION = 1
"""Raise it when a knob changes its meaning or its effect on speed, so that old records go stale."""

TRACED = "algorithm", "metaschedule"
"""The (knob, value) pair that marks a choice as a trace from MetaSchedule, and not as the knobs of a rule."""

Option = TypeVar("Option", int, str)


@dataclass
class Knobs:
    """The tunable choices of one rule for one kernel. It answers each `pick`, and records the options.

    Attributes:
        wanted: The values that a tuner or a record asks for.
        chosen: The value of each knob that the rule has picked.
        space: The options of each of those.
    """

    wanted: dict[str, int | str] = field(default_factory=dict)
    insists: bool = False
    """Whether this rule was asked for by name, so that it should not decline just for being slower."""
    chosen: dict[str, int | str] = field(default_factory=dict)
    space: dict[str, tuple[int | str, ...]] = field(default_factory=dict)

    def pick(self, name: str, default: Option, options: Iterable[Option]) -> Option:
        """A knob's value: the wanted one if it is among the options, and otherwise the default.

        No tuning record can therefore make an unsafe kernel.
        """
        offered: list[Option] = sorted(set(options) | {default})
        value = {str(option): option for option in offered}.get(str(self.wanted.get(name)), default)
        self.space[name], self.chosen[name] = tuple(offered), value
        return value

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.pick(name, int(default), (0, 1)))

    def share_of(self, name: str, cache_bytes: int, default: int) -> int:
        """A knob for a part of the cache. It counts 32nds, as `default` does, and the result is in bytes."""
        return cache_bytes * self.pick(name, default, (1, 2, 4, 8, 16, 32, 64)) // 32


def is_traced(choice: Choice) -> bool:
    return TRACED in choice
