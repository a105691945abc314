"""Which backend a session runs on, and why."""

from dataclasses import dataclass

from tilery.dsl.errors import UnsupportedError
from tilery.runtime import backends
from tilery.runtime.building.backend import Backend
from tilery.runtime.targets import Server, Target

ASKED_FOR = "it is the target asked for"


@dataclass(frozen=True)
class Selection:
    backend: Backend
    reason: str

    @property
    def is_host(self) -> bool:
        """Whether it is the backend that the others fall back to."""
        return type(self.backend) is backends.HOST.backend()


def host_backend(threads: int) -> Backend:
    return backends.HOST.backend().open(backends.HOST.targets[0], threads, None, False)


def fallback(target: object, threads: int, obstacle: object) -> Selection:
    return Selection(host_backend(threads), f"fell back to the CPU from {target!r}: {obstacle}")


def select(target: Target, threads: int, may_fall_back: bool, server: Server | None = None) -> Selection:
    try:
        backend = backends.for_target(target).backend().open(target, threads, server, may_fall_back)
    except UnsupportedError as obstacle:
        if may_fall_back:
            return fallback(target, threads, obstacle)
        raise UnsupportedError(
            f"cannot run on target {target!r}: {obstacle}. "
            f"Use target='llvm', {_alternatives(backends.kind_of(target))}or the mode BACKEND_AUTO"
        ) from None
    return Selection(backend, f"{ASKED_FOR}; {backend.caveat}" if backend.caveat else ASKED_FOR)


def _alternatives(kind: str) -> str:
    """Other ways to run a backend's kernels, if this machine lacks its device."""
    for row in backends.TABLE:
        if kind == row.targets[0]:
            emulators = "".join(f"target={name!r}, " for name in row.targets[1:])
            return emulators + ("tracker= for a device elsewhere, " if row.runs_remotely else "")
    return ""
