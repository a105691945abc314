"""Arrays that know the scope that they live in, and refuse to be used after it."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from tilery.dsl.errors import ArgumentError, WorkspaceError

# Methods of ndarray whose results never point into the array.
_READERS = frozenset(
    {"all", "any", "argmax", "argmin", "copy", "flatten", "item", "max", "mean", "min", "std", "sum"}
    | {"tobytes", "tolist", "var"}
)


class WithBlock(io.RawIOBase):
    """A `with` block. Scopes are open while theirs is, so one flag opens or closes them all.

    It is a file only for its `__exit__`, which is native: an interrupt can skip one written in Python.

    Args:
        begin: Makes the block's scopes, and gives the value for `as`.
    """

    def __init__(self, begin: Callable[["WithBlock"], Any]) -> None:
        self._begin: Callable[[WithBlock], Any] | None = begin
        self._entered = False

    def __enter__(self) -> Any:
        begin, self._begin = self._begin, None
        if begin is None:
            raise WorkspaceError("a scope serves for one `with`; ask the manager for another")
        value = begin(self)
        self._entered = True
        return value

    @property
    def is_open(self) -> bool:
        return self._entered and not self.closed


class Openings:
    """The history of one workspace's scopes. `workspace` is None for scoped-out memory that is on loan."""

    def __init__(self, workspace: str | None) -> None:
        self.workspace = workspace
        self.generation = 0
        self.scopes: list[Scope] = []
        """The latest, and those that were open when it was made."""


class Scope:
    """One opening of a workspace."""

    def __init__(self, openings: Openings, block: WithBlock) -> None:
        openings.generation += 1
        self.openings, self._block = openings, block
        self.generation = openings.generation
        openings.scopes = [*(scope for scope in openings.scopes if scope.is_open), self]

    @property
    def is_open(self) -> bool:
        return self._block.is_open

    def stale_error(self) -> WorkspaceError:
        """Why an array from this scope can no longer be used."""
        name, latest = self.openings.workspace, self.openings.generation
        if any(scope.is_open and scope.generation > self.generation for scope in self.openings.scopes):
            cause = f"has been reopened, and is now at generation {latest}"
        elif latest > self.generation:
            cause = f"has closed, and was last reopened as generation {latest}"
        else:
            cause = "has closed"
        origin = "a callback's memory" if name is None else f"workspace {name!r}"
        return WorkspaceError(
            f"this array is from generation {self.generation} of {origin}, whose scope {cause}; "
            "to keep an array, call .detach() while its scope is open"
        )


class WorkspaceArray(NDArrayOperatorsMixin):
    """An array in a workspace. It comes from a `WorkspaceManager`, or is given to a callback.

    Indexing reads and writes the workspace's memory, and a slice is a WorkspaceArray of the same scope.
    Arithmetic, `np.asarray` and `detach` give ndarrays to keep. Once the scope has closed or reopened,
    each of these raises WorkspaceError.
    """

    __slots__ = ("_data", "_scope")

    def __init__(self, data: np.ndarray, scope: Scope) -> None:
        self._data, self._scope = data, scope

    @property
    def workspace(self) -> str | None:
        """The name of its workspace. None for a callback's array of a scoped-out type."""
        return self._scope.openings.workspace

    @property
    def generation(self) -> int:
        """Which opening of its workspace it belongs to, counting from 1."""
        return self._scope.generation

    @property
    def is_valid(self) -> bool:
        """Whether its scope is still open."""
        return self._scope.is_open

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return self._data.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._data.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._data.size

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take."""
        return self._data.nbytes

    def detach(self) -> np.ndarray:
        """A copy that belongs to no workspace."""
        return self._live().copy()

    def astype(self, dtype: DTypeLike) -> np.ndarray:
        """A detached copy with another element type."""
        return self._live().astype(dtype)

    def fill(self, value: Any) -> None:
        """Set every element."""
        self[...] = value

    def _live(self) -> np.ndarray:
        if not self._scope.is_open:
            raise self._scope.stale_error()
        return self._data

    def _writable(self) -> np.ndarray:
        if not self._live().flags.writeable:
            raise WorkspaceError("this array is read-only; change a copy from .detach()")
        return self._data

    def __getitem__(self, index: Any) -> Any:
        part = self._live()[unwrapped(index)]
        if isinstance(part, np.ndarray) and np.may_share_memory(part, self._data):
            return WorkspaceArray(part, self._scope)
        return part

    def __setitem__(self, index: Any, values: Any) -> None:
        self._writable()[unwrapped(index)] = unwrapped(values)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        data = self._live()
        if copy is False:
            raise ArgumentError("a workspace array becomes an ndarray only as a copy; index it to write")
        return np.array(data, dtype, order="C")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = options.pop("out", ())
        options = {name: unwrapped(value) for name, value in options.items()}
        if targets:
            options["out"] = tuple(t._writable() if isinstance(t, WorkspaceArray) else t for t in targets)
        results = getattr(ufunc, method)(*map(unwrapped, inputs), **options)
        if len(targets) > 1:
            return tuple(new if out is None else out for out, new in zip(targets, results, strict=True))
        return targets[0] if targets else results

    def __getattr__(self, name: str) -> Any:
        if name not in _READERS:
            raise AttributeError(f"a workspace array has no {name!r}; .detach() gives an ndarray")
        return lambda *arguments, **options: getattr(self._live(), name)(*arguments, **options)

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self._live())))

    def __bool__(self) -> bool:
        return bool(self._live())

    def __float__(self) -> float:
        return float(self._live())

    def __repr__(self) -> str:
        home = "on loan" if self.workspace is None else f"in {self.workspace!r}"
        state = "" if self.is_valid else ", stale"
        return f"<WorkspaceArray {self.shape} {self.dtype} {home}, generation {self.generation}{state}>"


def unwrapped(value: Any) -> Any:
    """The memory behind a workspace array, for use at once; it raises if stale. Other values pass."""
    return value._live() if isinstance(value, WorkspaceArray) else value
