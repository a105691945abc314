"""Which target a session runs on, and why."""

from collections.abc import Mapping
from typing import Any

from tilery.dsl.errors import ArgumentError, UnsupportedError
from tilery.schedules.cpu.machine import Machine, describe, host, why_not_runnable


def choose_machine(target: str | Mapping[str, Any], threads: int, may_fall_back: bool) -> tuple[Machine, str]:
    """The machine to compile for, and the reason for the choice."""
    here = host(threads)
    if target == "llvm":
        return here, "it is the target asked for"
    kind = target if isinstance(target, str) else target.get("kind")
    if not isinstance(kind, str):
        raise ArgumentError(f"a target dict needs a 'kind', such as 'llvm', and got {target}")
    if kind == "llvm" and not isinstance(target, str):
        try:
            machine = describe(target, threads, here.cache_bytes)
            if (obstacle := why_not_runnable(machine)) is None:
                return machine, "it is the target asked for"
        except UnsupportedError as error:
            obstacle = str(error)
    else:
        obstacle = f"Tilery has no {kind} backend"
    if not may_fall_back:
        raise UnsupportedError(
            f"cannot run on target {target!r}: {obstacle}. Use target='llvm', or the mode BACKEND_AUTO"
        )
    return here, f"fell back to the CPU from {target!r}: {obstacle}"
