"""The workspace manager: which workspace each type of array lives in, and the scopes open on them."""

import dataclasses
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tilery.dsl.errors import ArgumentError, DTypeError, ShapeError, WorkspaceError
from tilery.dsl.nodes import checked_name
from tilery.dsl.workspaces import CONVOLUTION_WORKSPACE_KEY, ArrayType, Workspace, checked_array_type
from tilery.runtime.memory.blocks import aligned_empty, allocate_block
from tilery.runtime.memory.session_memory import SessionMemory, scratch_bytes
from tilery.runtime.workspaces.arenas import Arena
from tilery.runtime.workspaces.arrays import Openings, Scope, WithBlock, WorkspaceArray, unwrapped

Array: TypeAlias = WorkspaceArray | np.ndarray
"""An array in a workspace, or a detached one."""
Helpers: TypeAlias = MutableMapping[Hashable, Any]

_MAIN = Workspace("main")


class _ThreadState(threading.local):
    """Scopes belong to a thread, so that sessions with one manager can call back side by side."""

    def __init__(self) -> None:
        self.arenas: dict[str, Arena] = {}
        self.made_current: list[tuple[WithBlock, str]] = []
        self.scoped_out = Openings(None)

    def make_current(self, name: str, block: WithBlock) -> None:
        self.made_current = [*(entry for entry in self.made_current if entry[0].is_open), (block, name)]


class WorkspaceManager:
    """Maps each array type to a workspace, or scopes it out: one allocation per array, and no reuse.

    Args:
        workspaces: The workspace of each type, or None to scope it out.
        default: The same, for the types that are not listed.
        helpers: The map behind `helper_workspace`. Managers that are given one map share it.
        immutable: Whether every setter raises.

    Example:
        >>> manager = WorkspaceManager({ArrayType.FF_WORKING_MEM: Workspace("scratch", max_bytes=2**20)})
        >>> with manager.scope(ArrayType.FF_WORKING_MEM):
        ...     kept = manager.create(ArrayType.FF_WORKING_MEM, (2, 3)).detach()
    """

    def __init__(
        self,
        workspaces: Mapping[ArrayType, Workspace | None] | None = None,
        *,
        default: Workspace | None = _MAIN,
        helpers: Helpers | None = None,
        immutable: bool = False,
    ) -> None:
        if not isinstance(workspaces, Mapping | None):
            raise DTypeError(f"workspaces must map array types to workspaces, and got {workspaces!r}")
        if not isinstance(helpers, MutableMapping | None):
            raise DTypeError(f"helpers must be a dict, and got a {type(helpers).__name__}")
        self._workspaces: dict[ArrayType, Workspace | None]
        self._workspaces = dict.fromkeys(ArrayType, _checked_workspace(default))
        for array_type, workspace in (workspaces or {}).items():
            self._workspaces[checked_array_type(array_type)] = _checked_workspace(workspace)
        named: dict[str, Workspace] = {}
        for workspace in self._workspaces.values():
            if workspace and named.setdefault(workspace.name, workspace) != workspace:
                raise ArgumentError(
                    f"workspace {workspace.name!r} has two configurations, {named[workspace.name]} and "
                    f"{workspace}; make them equal, or give them different names"
                )
        self._helpers: Helpers = {} if helpers is None else helpers
        self._scratch = self._helpers.get(CONVOLUTION_WORKSPACE_KEY)
        if self._scratch is not None:
            scratch_bytes(self._scratch)
        self._immutable = immutable
        self._no_leverage: set[str] = set()
        self._revision = 0
        self._thread = _ThreadState()

    @classmethod
    def no_workspaces(cls, helpers: Helpers | None = None, *, immutable: bool = False) -> "WorkspaceManager":
        """A manager with every type scoped out."""
        return cls(default=None, helpers=helpers, immutable=immutable)

    def copy(self) -> "WorkspaceManager":
        """A manager with this configuration, its own scopes and helper map, and no convolution scratch."""
        helpers = {key: value for key, value in self._helpers.items() if key != CONVOLUTION_WORKSPACE_KEY}
        twin = type(self)(self._workspaces, helpers=helpers, immutable=self._immutable)
        twin._no_leverage = set(self._no_leverage)
        return twin

    def __repr__(self) -> str:
        groups: dict[str, list[str]] = {}
        for array_type, workspace in self._workspaces.items():
            groups.setdefault(repr(workspace.name) if workspace else "scoped out", []).append(array_type.name)
        listed = "; ".join(f"{name}: {', '.join(types)}" for name, types in groups.items())
        return f"<WorkspaceManager {listed}>"

    # Configuration

    def get_configuration(self, array_type: ArrayType) -> Workspace | None:
        """The type's workspace, or None if it is scoped out."""
        return self._workspaces[checked_array_type(array_type)]

    def set_configuration(self, array_type: ArrayType, workspace: Workspace | None) -> None:
        """Put the type in `workspace`, or scope it out with None. Types that share its name follow."""
        self._require_mutable("set_configuration")
        array_type = checked_array_type(array_type)
        workspace = _checked_workspace(workspace)
        changed = {
            kind: workspace
            for kind, old in self._workspaces.items()
            if old != workspace and (kind is array_type or (old and workspace and old.name == workspace.name))
        }
        for kind in changed:
            if arena := self._open_arena(kind):
                raise WorkspaceError(
                    f"{kind.name} cannot be reconfigured while its workspace {arena.workspace.name!r} is open"
                )
        if changed:
            self._workspaces = self._workspaces | changed
            self._revision += 1

    def get_workspace_name(self, array_type: ArrayType) -> str | None:
        """The name of the type's workspace, or None if it is scoped out."""
        workspace = self.get_configuration(array_type)
        return workspace.name if workspace else None

    def set_workspace_name(self, array_type: ArrayType, name: str) -> None:
        """Move the type to the workspace of that name. A new one inherits the type's configuration."""
        self._require_mutable("set_workspace_name")
        renamed = dataclasses.replace(self.get_configuration(array_type) or _MAIN, name=name)
        existing = (w for w in self._workspaces.values() if w and w.name == name)
        self.set_configuration(array_type, next(existing, renamed))

    def set_scoped_out(self, array_type: ArrayType) -> None:
        """Give each array of the type an allocation of its own."""
        self._require_mutable("set_scoped_out")
        self.set_configuration(array_type, None)

    def is_scoped_out(self, array_type: ArrayType) -> bool:
        """Whether arrays of the type live in no workspace."""
        return self.get_configuration(array_type) is None

    def has_configuration(self, array_type: ArrayType) -> bool:
        """Whether the type has a workspace."""
        return self.get_configuration(array_type) is not None

    def set_no_leverage_override(self, name: str) -> None:
        """Let arrays in that workspace pass `leverage_to` and `validate_array_location` untouched."""
        self._require_mutable("set_no_leverage_override")
        self._no_leverage.add(checked_name(name))

    def _require_mutable(self, setter: str) -> None:
        if self._immutable:
            raise WorkspaceError(f"this workspace manager is immutable, so {setter} is not allowed")

    # Helpers

    @property
    def helpers(self) -> Mapping[Hashable, Any]:
        """The helper map, which another manager can be given. It is read-only if this one is immutable."""
        return MappingProxyType(self._helpers) if self._immutable else self._helpers

    def helper_workspace(self, key: Hashable) -> Any:
        """The buffer stored under `key`, or None."""
        return self._helpers.get(key)

    def set_helper_workspace(self, key: Hashable, buffer: Any) -> None:
        """Store scratch that outlives scopes, or remove it with None.

        Under CONVOLUTION_WORKSPACE_KEY it must be a writable, contiguous buffer, which convolutions use
        from the next run on. Sessions that share it must run in turn.
        """
        self._require_mutable("set_helper_workspace")
        if buffer is None:
            self._helpers.pop(key, None)
            return
        if isinstance(buffer, WorkspaceArray):
            raise WorkspaceError(f"helper {key!r} must outlive scopes; give it an array from .detach()")
        if key == CONVOLUTION_WORKSPACE_KEY:
            scratch_bytes(buffer)
        self._helpers[key] = buffer

    # Scopes

    def scope(self, *array_types: ArrayType) -> AbstractContextManager["WorkspaceManager"]:
        """Open the types' workspaces (all, if none is named), and make the last one current.

        Closing invalidates what was created inside. Scopes on one workspace nest.
        """
        kinds = [checked_array_type(kind) for kind in array_types or ArrayType]

        def begin(block: WithBlock) -> WorkspaceManager:
            self._open(kinds, block)
            return self

        return WithBlock(begin)

    def borrow(self, array_type: ArrayType) -> AbstractContextManager["WorkspaceManager"]:
        """Make an open workspace current without rewinding it. What is created inside stays valid."""
        self.assert_open(array_type)
        name = self.get_workspace_name(array_type)

        def begin(block: WithBlock) -> WorkspaceManager:
            if name is not None:
                self._thread.make_current(name, block)
            return self

        return WithBlock(begin)

    def _open(self, array_types: Iterable[ArrayType], block: WithBlock) -> dict[str | None, Scope]:
        """A new scope on each of the types' workspaces, by name."""
        workspaces = [workspace for kind in array_types if (workspace := self._workspaces[kind])]
        arenas, scopes = self._thread.arenas, dict[str | None, Scope]()
        for workspace in dict.fromkeys(workspaces):
            arena = arenas.get(workspace.name)
            if arena is None or (arena.workspace != workspace and not arena.is_open):
                arena = arenas[workspace.name] = Arena(workspace)
            scopes[workspace.name] = arena.open(block)
        if workspaces:
            self._thread.make_current(workspaces[-1].name, block)
        return scopes

    def _open_arena(self, array_type: ArrayType) -> Arena | None:
        arena = self._thread.arenas.get(self.get_workspace_name(array_type) or "")
        return arena if arena and arena.is_open else None

    def is_open(self, array_type: ArrayType) -> bool:
        """Whether this thread can create arrays of the type now. Always true for a scoped-out type."""
        return self.is_scoped_out(array_type) or self._open_arena(array_type) is not None

    def assert_open(self, array_type: ArrayType, message: str = "") -> None:
        """Raise WorkspaceError, with `message`, if the type's workspace is closed."""
        if not self.is_open(array_type):
            raise self._failure(array_type, "is not open: it is closed outside `scope`", message)

    def assert_not_open(self, array_type: ArrayType, message: str = "") -> None:
        """Raise WorkspaceError, with `message`, if the type's workspace is open."""
        if self._open_arena(array_type):
            raise self._failure(array_type, "is open, and was expected to be closed", message)

    def assert_current(self, array_type: ArrayType, message: str = "") -> None:
        """Raise WorkspaceError, with `message`, unless the type's workspace was opened or borrowed last."""
        name = self.get_workspace_name(array_type)
        current = [workspace for block, workspace in self._thread.made_current if block.is_open][-1:]
        if name is not None and current != [name]:
            found = f"{current[0]!r} is" if current else "none is open"
            raise self._failure(array_type, f"is not the current one: {found}", message)

    def _failure(self, array_type: ArrayType, problem: str, message: str) -> WorkspaceError:
        subject = (
            f"workspace {self.get_workspace_name(array_type)!r} of {checked_array_type(array_type).name}"
        )
        return WorkspaceError(f"{subject} {problem}" + (f" ({message})" if message else ""))

    def arena_bytes(self, array_type: ArrayType) -> int:
        """The size that the type's arena has learned from this thread's scopes. Plans are apart."""
        workspace = self.get_configuration(array_type)
        if workspace is None:
            return 0
        arena = self._thread.arenas.get(workspace.name)
        return arena.size if arena and arena.workspace == workspace else workspace.initial_bytes

    # Arrays

    def create_uninitialized(
        self, array_type: ArrayType, shape: int | Iterable[int], dtype: DTypeLike = np.float32
    ) -> Array:
        """An array in the type's workspace, which must be open, or an ndarray if the type is scoped out."""
        sizes, element = _checked_shape(shape), _checked_dtype(dtype)
        self.assert_open(array_type)
        arena = self._open_arena(array_type)
        return arena.allocate(sizes, element) if arena else aligned_empty(sizes, element)

    def create(
        self, array_type: ArrayType, shape: int | Iterable[int], dtype: DTypeLike = np.float32
    ) -> Array:
        """Like `create_uninitialized`, and filled with zeros."""
        array = self.create_uninitialized(array_type, shape, dtype)
        array.fill(0)
        return array

    def dup(self, array_type: ArrayType, array: Any) -> Array:
        """A copy of `array`, placed as by `create`."""
        source = np.asarray(unwrapped(array))
        copy = self.create_uninitialized(array_type, source.shape, source.dtype)
        copy[...] = source
        return copy

    def leverage_to(self, array_type: ArrayType, array: Array) -> Array:
        """`array` if it is detached, already there, or in a no-leverage workspace. Else a copy there."""
        name = self.get_workspace_name(array_type)
        array = _checked_array(array)
        if not isinstance(array, WorkspaceArray):
            return array
        if array.workspace is not None and (array.workspace == name or array.workspace in self._no_leverage):
            return array
        return self.dup(array_type, array)

    def validate_array_location(
        self,
        array_type: ArrayType,
        array: Array,
        migrate_if_invalid: bool = False,
        exception_if_detached: bool = False,
    ) -> Array:
        """`array` if it is where arrays of the type belong, or in a no-leverage workspace.

        Args:
            migrate_if_invalid: Whether an array in another workspace is leveraged, instead of refused.
            exception_if_detached: Whether a detached array is refused where a workspace is expected.
                It is never migrated.
        """
        array_type, name = checked_array_type(array_type), self.get_workspace_name(array_type)
        expected = f"an array of {array_type.name} must be " + (
            f"in workspace {name!r}" if name else "detached"
        )
        array = _checked_array(array)
        if not isinstance(array, WorkspaceArray):
            if name is not None and exception_if_detached:
                raise WorkspaceError(f"{expected}, and this one is detached")
            return array
        if array.workspace == name or array.workspace in self._no_leverage:
            return array
        if migrate_if_invalid:
            return self.dup(array_type, array)
        found = f"in workspace {array.workspace!r}" if array.workspace else "a callback's scoped-out array"
        raise WorkspaceError(f"{expected}, and this one is {found}; move it with leverage_to")

    # For sessions

    @property
    def revision(self) -> int:
        """A number that grows with each change after which a session must plan again."""
        # Looked up each time, since another manager, or the user, may write to a shared map.
        scratch = self._helpers.get(CONVOLUTION_WORKSPACE_KEY)
        if scratch is not self._scratch:
            self._revision += 1
            self._scratch = scratch
        return self._revision

    def session_memory(self, allocate: Callable[[int, str], Any] = allocate_block) -> SessionMemory:
        """An allocator for one session. It shares no arena with any other."""
        return SessionMemory(self, allocate)

    def lend(self) -> AbstractContextManager[Callable[[ArrayType, np.ndarray], WorkspaceArray]]:
        """A function that wraps a session's memory for a callback, until the block ends.

        Meanwhile every workspace is open. One that the user has open already is left as it is, so that
        what a callback creates there lasts until the user's scope closes.
        """

        def begin(block: WithBlock) -> Callable[[ArrayType, np.ndarray], WorkspaceArray]:
            closed = [kind for kind in ArrayType if not self.is_open(kind)]
            closed.sort(key=lambda kind: kind is ArrayType.ACTIVATIONS)  # which becomes current
            scopes, state = self._open(closed, block), self._thread
            names = {kind: self.get_workspace_name(kind) for kind in ArrayType}
            for name in set(names.values()) - set(scopes):
                scopes[name] = Scope(state.scoped_out if name is None else state.arenas[name].openings, block)
            return lambda array_type, data: WorkspaceArray(data, scopes[names[array_type]])

        return WithBlock(begin)


def _checked_workspace(workspace: object) -> Workspace | None:
    if workspace is None or isinstance(workspace, Workspace):
        return workspace
    raise DTypeError(f"expected a Workspace, or None to scope a type out, and got {workspace!r}")


def _checked_array(array: Array) -> Array:
    if not isinstance(unwrapped(array), np.ndarray):  # which raises if it is stale
        raise DTypeError(f"expected a WorkspaceArray or an ndarray, and got a {type(array).__name__}")
    return array


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise ShapeError(f"a shape is made of whole numbers, and got {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ShapeError(f"a shape has no negative sizes, and got {sizes}")
    return sizes


def _checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        element = np.dtype(dtype)
    except TypeError:
        raise DTypeError(f"{dtype!r} is not an element type") from None
    if element.kind not in "biufc":
        raise DTypeError(f"a workspace holds numbers, and got the element type {element}")
    return element
