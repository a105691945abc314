"""The blocks that one session holds for its plan."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tilery.dsl.display import exact_bytes
from tilery.dsl.errors import DTypeError, MemoryLimitError, WorkspaceError
from tilery.dsl.workspaces import CONVOLUTION_WORKSPACE_KEY
from tilery.runtime.memory.blocks import require_memory
from tilery.runtime.memory.plan import Plan
from tilery.runtime.memory.planner import ALIGNMENT


class _Manager(Protocol):
    """What it needs of a `WorkspaceManager`."""

    @property
    def revision(self) -> int: ...
    def helper_workspace(self, key: str, /) -> Any: ...


def scratch_bytes(buffer: Any) -> np.ndarray:
    """The bytes of a buffer that was supplied as convolution scratch."""
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        problem = f"is a {type(buffer).__name__}"
    else:
        if not view.readonly and view.c_contiguous and "O" not in view.format:
            return np.frombuffer(view, np.uint8) if view.nbytes else np.empty(0, np.uint8)
        problem = "is read-only" if view.readonly else "is strided or holds objects"
    raise DTypeError(
        f"convolution scratch must be a writable, contiguous ndarray or bytearray, and this one {problem}"
    )


class SessionMemory:
    """One session's allocator. Get one from `WorkspaceManager.session_memory`.

    It never edits its dicts, so a shallow copy can reserve and leave the original as it was.
    """

    def __init__(self, manager: _Manager, allocate: Callable[[int, str], Any]) -> None:
        """`allocate` gives a block of bytes that has a `size`, and can be sliced and assigned to."""
        self._manager, self._allocate = manager, allocate
        self._revision = manager.revision
        self._held: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}  # what the last plan asked of each block

    @property
    def reserved_bytes(self) -> int:
        """The bytes held now. Scratch that the caller supplied is not among them."""
        return sum(block.size for block in self._held.values())

    def reserve(self, plan: Plan, keep_largest: bool, limit: int | None = None) -> list[Any]:
        """A writable, aligned uint8 view for each of the plan's buffers. A view keeps its block alive.

        With `keep_largest`, blocks only grow, for as long as they stay within `limit` together. Without,
        just this plan's are held afterwards.

        Raises:
            MemoryLimitError: The machine, or the supplied scratch, is too small. Nothing has changed.
        """
        revision = self._manager.revision
        # Blocks cached under another configuration may have no use, or be over a new limit.
        keep_largest = keep_largest and revision == self._revision
        if limit is not None:
            largest = {name: block.size for name, block in self._held.items()}
            largest |= {block.name: max(block.size, largest.get(block.name, 0)) for block in plan.blocks}
            keep_largest = keep_largest and sum(largest.values()) <= limit
        supplied = {b.name: self._supplied_scratch(b.size) for b in plan.blocks if b.kind == "helper"}
        own = [block for block in plan.blocks if block.kind != "helper"]
        held = dict(self._held) if keep_largest else {}
        missing = []
        for block in own:
            old = self._held.get(block.name)
            if old is not None and (old.size >= block.size if keep_largest else old.size == block.size):
                held[block.name] = old
            else:
                missing.append(block)
        if missing:
            sizes = {name: block.size for name, block in held.items()} | {b.name: b.size for b in missing}
            require_memory(sum(sizes.values()), "the memory plan", held=self.reserved_bytes)
        for block in missing:
            held[block.name] = self._allocate(block.size, f"block {block.name!r} of the memory plan")
            if block.kind == "persistent" and self._sizes.get(block.name) == block.size:
                held[block.name][:] = self._held[block.name][: block.size]  # out of a larger, cached block

        blocks = held | supplied
        views = [blocks[b.workspace][b.offset : b.offset + b.size] for b in plan.buffers]
        self._held, self._revision = held, revision
        self._sizes = {block.name: block.size for block in own}
        return views

    def release(self) -> None:
        """Let go of every block. Each returns to the system once no view of it is left."""
        self._held, self._sizes = {}, {}

    def _supplied_scratch(self, needed: int) -> np.ndarray:
        buffer = self._manager.helper_workspace(CONVOLUTION_WORKSPACE_KEY)
        if buffer is None:
            raise WorkspaceError("the plan was made for convolution scratch that has since been removed")
        raw = scratch_bytes(buffer)
        start = -raw.ctypes.data % ALIGNMENT
        if needed and start + needed > raw.size:
            raise MemoryLimitError(
                f"convolution scratch needs {exact_bytes(needed)} and up to {ALIGNMENT} more for alignment, "
                f"and the helper workspace {CONVOLUTION_WORKSPACE_KEY!r} has {exact_bytes(raw.size)}"
            )
        return raw[start:]
