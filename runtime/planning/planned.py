"""A program made ready for one set of shapes and modes, short of the memory to run in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tilery.dsl.display import exact_bytes, show_bytes
from tilery.dsl.errors import MemoryLimitError, ShapeError, TileryError
from tilery.dsl.limits import MAX_TENSOR_BYTES
from tilery.dsl.modes import SessionMode
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Symbol
from tilery.runtime.feeding import hints
from tilery.runtime.memory.blocks import require_memory
from tilery.runtime.memory.plan import Plan
from tilery.runtime.planning.assembly import make_executable
from tilery.runtime.planning.executable import Executable, bytes_of
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.program import Program

if TYPE_CHECKING:
    from tilery.schedules.common.kernel import KernelCode


class HostKernels(Protocol):
    """Kernels that are loaded in this process, by their code."""

    @property
    def symbols(self) -> Mapping["KernelCode", str]: ...
    @property
    def addresses(self) -> Mapping["KernelCode", int]: ...
    @property
    def nbytes(self) -> int: ...


class Kernels(Protocol):
    """A program's kernels, as a backend has built them."""

    @property
    def host(self) -> HostKernels:
        """Those that fold and pack its weights, which always run on this CPU."""


@dataclass(frozen=True, eq=False)
class Planned:
    """A session's executable, with its kernels built. It is immutable, so the cache of plans shares it."""

    executable: Executable
    library: Kernels
    modes: frozenset[SessionMode]
    revision: int
    """The workspace manager's, when this was planned."""

    @property
    def program(self) -> Program:
        return self.executable.program

    @property
    def plan(self) -> Plan:
        return self.executable.plan


def require_sane(snapshot: Snapshot, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Check every node's shape, before any time goes into kernels."""

    def works(others: Mapping[str, tuple[int, ...]]) -> bool:
        try:
            snapshot.infer(others)
        except TileryError:
            return False
        return True

    try:
        inferred = snapshot.infer(shapes)
    except ShapeError as error:
        error.args = (error.args[0] + hints.for_misfit(shapes, snapshot.inputs, works),)
        raise
    for handle, shape in inferred.items():
        if any(dims.below(size, 0) for size in shape):
            raise ShapeError(f"node {handle!r} would have shape {shape}")
        # An empty tensor's other axes count too, since its strides are their products.
        nbytes = dims.typical_volume(tuple(size or 1 for size in shape)) * np.dtype(np.float32).itemsize
        if nbytes > MAX_TENSOR_BYTES:
            raise MemoryLimitError(
                f"node {handle!r}, of shape {shape}, needs {exact_bytes(nbytes)}, "
                f"and the limit for one tensor is {show_bytes(MAX_TENSOR_BYTES)}"
            )


def require_assumed(
    program: Program, sizes: Mapping[Symbol, int], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    for a, b in program.assumptions:
        if dims.evaluate(a, sizes) != dims.evaluate(b, sizes):
            raise ShapeError(
                f"the kernels that RESIZE_FIX built need {a} to equal {b}, which shapes {dict(shapes)} "
                "do not give; RESIZE_CHECK thaws them"
            )


def plan_program(
    program: Program,
    snapshot: Snapshot,
    shapes: Mapping[str, tuple[int, ...]],
    sizes: Mapping[Symbol, int],
    modes: frozenset[SessionMode],
    manager: WorkspaceManager,
    parameter_bytes: int,
    held_bytes: int,
    load: Callable[[], Kernels],
) -> Planned:
    """Plan first and `load` the kernels after, so that a plan too large is refused at once."""
    require_assumed(program, sizes, shapes)
    revision = manager.revision
    executable = make_executable(program, sizes, modes, manager, snapshot.exports, parameter_bytes)
    outside = (s for s in program.outputs.values() if not executable.is_planned(executable.buffer_of[s]))
    needed = executable.plan.total_bytes + sum(bytes_of(slot.storage, sizes) for slot in outside)
    require_memory(needed, f"a run with input shapes {dict(shapes)}", held=held_bytes)
    return Planned(executable, load(), modes, revision)
