"""The arenas that user code and callbacks allocate from, scope by scope."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilery.dsl.display import exact_bytes
from tilery.dsl.errors import MemoryLimitError
from tilery.dsl.workspaces import Workspace
from tilery.runtime.memory.blocks import aligned_empty, allocate_block, require_memory
from tilery.runtime.memory.planner import aligned
from tilery.runtime.workspaces.arrays import Openings, Scope, WithBlock, WorkspaceArray


def overflow_error(
    workspace: Workspace, needed: int, limit: int, buffers: Iterable[tuple[str, int]]
) -> MemoryLimitError:
    """The error of the policy "fail". `buffers` holds names and sizes."""
    largest = sorted(buffers, key=lambda buffer: -buffer[1])[:5]
    return MemoryLimitError(
        f"workspace {workspace.name!r} needs {exact_bytes(needed)}, and is limited to {exact_bytes(limit)} "
        f"with spill='fail'. Its largest buffers: "
        f"{'; '.join(f'{name!r}, {exact_bytes(size)}' for name, size in largest)}. "
        "Set a larger max_bytes, or spill='external'"
    )


class Arena:
    """A bump allocator. Scopes nest, and closing one rewinds to where it opened.

    Arrays that do not fit get blocks of their own, since the arena cannot move while arrays live in it.
    It grows when the outermost scope closes: after the first that allocates, and later as its policy says.
    Closing a scope runs no code. The arena catches up at its next use, in steps that are safe to repeat.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.openings = Openings(workspace.name)
        self._size = workspace.initial_bytes
        self._block: np.ndarray | None = None
        self._scopes: list[tuple[Scope, tuple[int, int, int]]] = []  # each with where it rewinds to
        self._arrays: list[tuple[str, int]] = []  # what is alive, for the message of an overflow
        self._top = 0  # of the arrays inside the block
        self._needed = self._most_needed = 0  # of all arrays
        self._learned = False

    @property
    def is_open(self) -> bool:
        self._rewind()
        return bool(self._scopes)

    @property
    def size(self) -> int:
        self._rewind()
        return self._size

    def open(self, block: WithBlock) -> Scope:
        """A scope. What is allocated inside becomes stale at the block's end."""
        self._rewind()
        scope = Scope(self.openings, block)
        self._scopes.append((scope, (self._top, self._needed, len(self._arrays))))
        return scope

    def _rewind(self) -> None:
        # Generators can close scopes out of order. A later scope's arrays then stay where they are.
        while self._scopes and not self._scopes[-1][0].is_open:
            if len(self._scopes) == 1:
                self._learn()
            self._top, self._needed, count = self._scopes[-1][1]
            del self._arrays[count:]
            self._scopes.pop()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> WorkspaceArray:
        """An uninitialized array in the innermost scope."""
        self._rewind()
        size = aligned(math.prod(shape) * dtype.itemsize)
        entry, needed = (f"{dtype} {shape}", size), self._needed + size
        if self.workspace.spill == "fail":
            limit = self.workspace.max_bytes
            if limit is None and self._learned:
                limit = self._size
            if limit is not None and needed > limit:
                raise overflow_error(self.workspace, needed, limit, [*self._arrays, entry])
        data: np.ndarray
        if self._top + size <= self._size:
            if self._block is None:
                what = f"workspace {self.workspace.name!r}"
                require_memory(self._size, what)
                self._block = allocate_block(self._size, what)
            data = np.ndarray(shape, dtype, self._block, self._top)
            self._top += size
        else:
            data = aligned_empty(shape, dtype)
        self._arrays.append(entry)
        self._needed, self._most_needed = needed, max(needed, self._most_needed)
        return WorkspaceArray(data, self._scopes[-1][0])

    def _learn(self) -> None:
        needed = self._most_needed
        if needed and not (self._learned and self.workspace.spill == "external"):
            if self.workspace.max_bytes is not None and self.workspace.spill != "reallocate":
                needed = min(needed, self.workspace.max_bytes)
            if needed > self._size:
                self._block, self._size = None, self.workspace.size_for(needed)
            self._learned = True
        self._most_needed = 0
