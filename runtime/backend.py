"""Which target a session runs on, and why."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilery.dsl.errors import ArgumentError, UnsupportedError
from tilery.runtime.metal.device import Device
from tilery.runtime.metal.discovery import find_device
from tilery.runtime.metal.probe import has_simd_groups
from tilery.schedules.cpu.machine import describe, host, why_not_runnable
from tilery.schedules.gpu.machine import EMULATED_METAL, METAL
from tilery.schedules.machine import Machine

ASKED_FOR = "it is the target asked for"
EMULATED = "metal-emulated"


@dataclass(frozen=True)
class Backend:
    """The machine to compile for, the reason for the choice, and the GPU if it is one."""

    machine: Machine
    reason: str = dataclasses.field(compare=False)
    device: Device | None = None

    def __str__(self) -> str:
        return str(self.device or self.machine)


def fallback(target: object, threads: int, obstacle: object) -> Backend:
    return Backend(host(threads), f"fell back to the CPU from {target!r}: {obstacle}")


def choose_backend(
    target: str | Mapping[str, Any],
    threads: int,
    may_fall_back: bool,
    server: tuple[tuple[str, int], str] | None = None,
) -> Backend:
    """`server` is a tracker's address and a key, for a GPU on another machine."""
    kind = target if isinstance(target, str) else target.get("kind")
    if not isinstance(kind, str):
        raise ArgumentError(f"a target dict needs a 'kind', such as 'llvm', and got {target}")
    try:
        if kind == "llvm":
            return Backend(_cpu(target, threads), ASKED_FOR)
        if kind not in ("metal", EMULATED):
            raise UnsupportedError(f"Tilery has no {kind} backend")
        if kind == EMULATED and may_fall_back:
            raise UnsupportedError("BACKEND_AUTO never chooses the emulator")
        return _gpu(target, find_device(kind == EMULATED, server))
    except UnsupportedError as obstacle:
        if may_fall_back:
            return fallback(target, threads, obstacle)
        others = f"target={EMULATED!r}, tracker= for a Mac elsewhere, " if kind == "metal" else ""
        raise UnsupportedError(
            f"cannot run on target {target!r}: {obstacle}. "
            f"Use target='llvm', {others}or the mode BACKEND_AUTO"
        ) from None


def _gpu(target: str | Mapping[str, Any], device: Device) -> Backend:
    machine = EMULATED_METAL if device.emulated else METAL
    if not has_simd_groups(device):
        reason = f"{ASKED_FOR}; this GPU has no SIMD-group matrices, and gets the basic kernels"
        return Backend(machine.basic, reason, device)
    wants_basic = not isinstance(target, str) and target.get("thread_warp_size") == 1
    return Backend(machine.basic if wants_basic else machine, ASKED_FOR, device)


def _cpu(target: str | Mapping[str, Any], threads: int) -> Machine:
    if isinstance(target, str):
        return host(threads)
    machine = describe(target, threads, host().cache_bytes)
    if obstacle := why_not_runnable(machine):
        raise UnsupportedError(obstacle)
    return machine
