"""Session modes: eight pairs of choices about how a session compiles, plans and runs."""

import enum
from collections.abc import Iterable

from tilery.dsl.errors import ArgumentError


class SessionMode(enum.IntEnum):
    """MNN's session modes, with its numbers. Modes 2k and 2k+1 are a pair."""

    DEBUG = 0
    """Callbacks and `profile` work. The default."""
    RELEASE = 1
    """They raise, and the session keeps no information about its steps."""
    INPUT_INSIDE = 2
    """Inputs have slots in the plan, and `run` copies into them. The default."""
    INPUT_USER = 3
    """Kernels read the caller's arrays in place."""
    OUTPUT_INSIDE = 4
    """Outputs have slots, and `run` returns read-only views that the next run overwrites."""
    OUTPUT_USER = 5
    """Kernels write arrays that the caller owns. The default."""
    RESIZE_DIRECT = 6
    """`compile` plans at once, and a run with a new shape resizes by itself. The default."""
    RESIZE_DEFER = 7
    """Nothing is compiled or allocated except by `resize`."""
    BACKEND_FIX = 8
    """The target asked for, or an error. The default."""
    BACKEND_AUTO = 9
    """The target asked for if it is present, else this CPU."""
    MEMORY_COLLECT = 10
    """After a resize the session holds just the new plan. The default."""
    MEMORY_CACHE = 11
    """It keeps its largest arenas and its plans."""
    CODEGEN_DISABLE = 12
    """Each node is a step of its own."""
    CODEGEN_ENABLE = 13
    """Nodes are fused into generated kernels. The default."""
    RESIZE_CHECK = 14
    """A command for `set_mode`: record which input dimensions vary from now on."""
    RESIZE_FIX = 15
    """A command for `set_mode`: freeze the others, and build kernels generic in those that varied."""

    @property
    def opposite(self) -> "SessionMode":
        """The other mode of its pair."""
        return SessionMode(self ^ 1)


DEFAULT_MODES = frozenset(SessionMode(number) for number in (0, 2, 5, 6, 8, 10, 13))


def checked_mode(mode: object) -> SessionMode:
    """A mode from itself, its number, or its name in any case."""
    if isinstance(mode, str) and mode.upper() in SessionMode.__members__:
        return SessionMode[mode.upper()]
    if isinstance(mode, int) and not isinstance(mode, bool) and 0 <= mode < len(SessionMode):
        return SessionMode(mode)
    raise ArgumentError(f"{mode!r} is not a session mode; they are {', '.join(SessionMode.__members__)}")


def checked_modes(modes: object) -> tuple[SessionMode, ...]:
    """The modes named, of which no two may be a pair. A lone mode serves for a list."""
    listed = modes if isinstance(modes, Iterable) and not isinstance(modes, str) else [modes]
    chosen = tuple(dict.fromkeys(map(checked_mode, listed)))
    for mode in chosen:
        if mode.opposite in chosen:
            raise ArgumentError(f"{mode.name} and {mode.opposite.name} are opposites; name one of them")
    return chosen


def fusion_mode(fused: bool) -> SessionMode:
    return SessionMode.CODEGEN_ENABLE if fused else SessionMode.CODEGEN_DISABLE


def switched(modes: frozenset[SessionMode], *chosen: SessionMode) -> frozenset[SessionMode]:
    return modes - {mode.opposite for mode in chosen} | set(chosen)
