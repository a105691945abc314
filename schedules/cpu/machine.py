"""What the schedules need to know about a CPU."""

import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import tvm
from tvm.target import codegen

from tilery.dsl.errors import ArgumentError, UnsupportedError
from tilery.schedules.common.kernel import KernelCode, Schedule
from tilery.schedules.common.knobs import Choice
from tilery.schedules.cpu import entry, foreign, host_facts, replay
from tilery.schedules.cpu.features import PROBES
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.rules import CLAIMS, RULES
from tilery.schedules.definition import Definition
from tilery.schedules.machine import USUAL_CACHE_BYTES, Machine, architecture_of

_DIRECTIVES = (".loc", ".cfi", ".Ltmp", ".file", ".p2align")
"""Lines of assembly that tell a reader nothing."""


class Cpu(Machine):
    """A CPU as a target. `lanes` are the floats in a vector register, and `cache_bytes` is one core's L2."""

    rules = RULES
    last_resorts = ("pipeline",)
    kernel_writer = Kernel
    claims = CLAIMS
    follows_data = True
    precisions = (*Machine.precisions, "16bit")

    def listing(self, code: KernelCode, updated: frozenset[int]) -> str:
        text = str(entry.compiled(code.function, code.worker_scratch, "kernel", self).inspect_source("asm"))
        body = re.split(r"^\s*\.section\s+(?:\.debug_|__DWARF)", text, maxsplit=1, flags=re.MULTILINE)[0]
        return "\n".join(line for line in body.splitlines() if not line.strip().startswith(_DIRECTIVES))

    def foreign_phase(self, statement: Any) -> tuple[list[Any], Any]:
        return foreign.as_phase(statement)

    def can_trace(self, definition: Definition) -> bool:
        return replay.workload(definition) is not None

    def propose_trace(
        self, definition: Definition, parent: Choice, seen: Collection[Choice], seed: int
    ) -> Choice | None:
        from tilery.schedules.cpu import proposals  # MetaSchedule is slow to import

        return proposals.propose(definition, self.threads, parent, seen, seed)

    def replay_trace(self, definition: Definition, choice: Choice) -> Schedule | None:
        return replay.schedule_from(definition, choice)

    def portable_fields(self) -> dict[str, Any]:
        target = {"mtriple": self.triple, **json.loads(self.target)}
        return {**vars(self), "target": json.dumps(target, sort_keys=True)}

    @property
    def triple(self) -> str:
        return _triple(json.loads(self.target))

    @property
    def architecture(self) -> str:
        return architecture_of(self.triple)

    @property
    def is_for_macos(self) -> bool:
        return "darwin" in self.triple or "macos" in self.triple

    def features(self) -> set[str]:
        return _features(json.loads(self.target)) & PROBES[self.architecture].keys()

    def __str__(self) -> str:
        return f"llvm ({json.loads(self.target).get('mcpu', self.architecture)}, {self.lanes} lanes)"


def _triple(target: Mapping[str, Any]) -> str:
    return str(target.get("mtriple") or codegen.llvm_get_system_triple())


def _supported_triple(target: Mapping[str, Any]) -> str:
    triple = _triple(target)
    if architecture_of(triple) not in PROBES:
        raise UnsupportedError(f"there are kernels for x86-64 and aarch64, and none for {triple}")
    return triple


def _features(target: Mapping[str, Any]) -> set[str]:
    whole = tvm.target.Target({**target, "mtriple": _triple(target)})
    return {str(feature) for feature in codegen.llvm_get_cpu_features(whole)}


def _why_unusable(name: str, triple: str) -> str | None:
    """Why LLVM cannot compile for the CPU of this name, or None if it can.

    For an unknown name TVM would take a generic CPU with only a log line. For a 32-bit one LLVM aborts.
    """
    if not codegen.llvm_is_valid_cpu(name, triple):  # unlike LLVM's list of CPUs, this knows the aliases
        return f"LLVM knows no CPU named {name!r} for {triple}"
    target = {"kind": "llvm", "mtriple": triple, "mcpu": name}
    if architecture_of(triple) == "x86_64" and "64bit" not in _features(target):
        return f"{name!r} is a 32-bit CPU, and {triple} needs a 64-bit one"
    return None


def describe(target: Mapping[str, Any], threads: int = 1, cache_bytes: int = USUAL_CACHE_BYTES) -> Cpu:
    """The machine for a TVM target dict of kind "llvm"."""
    triple = _supported_triple(target)
    try:
        obstacle = _why_unusable(target.get("mcpu", "generic"), triple)
        features = set() if obstacle else _features(target)
        text = json.dumps(dict(target), sort_keys=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"TVM does not accept the target {dict(target)}: {error}") from None
    if obstacle:
        raise ArgumentError(obstacle)
    lanes = 16 if "avx512f" in features else 8 if "avx" in features else 4
    registers = 32 if lanes == 16 or architecture_of(triple) == "aarch64" else 16
    return Cpu(text, lanes, registers, cache_bytes, threads)


@functools.cache
def host(threads: int = 1) -> Cpu:
    """This CPU. Its features decide what kernels may use, and its name only how LLVM tunes them."""
    triple, name = _supported_triple({}), str(codegen.llvm_get_system_cpu())
    target: dict[str, Any] = {"kind": "llvm", "mcpu": "generic" if _why_unusable(name, triple) else name}
    # The model may be newer than LLVM, and a hypervisor may hide features that it has.
    named, found = _features(target), host_facts.features(architecture_of(triple))
    if changes := [("+" if has else "-") + f for f, has in found.items() if has != (f in named)]:
        target["mattr"] = changes
    return describe(target, threads, host_facts.cache_bytes())


def why_not_runnable(machine: Cpu) -> str | None:
    """Why this CPU cannot run code built for `machine`, or None if it can."""
    here = host()
    if machine.architecture != here.architecture:
        return f"it is for {machine.architecture} and this CPU is {here.architecture}"
    if machine.is_for_macos != here.is_for_macos:
        return f"it is for {machine.triple} and this system is {here.triple}"
    missing = sorted(machine.features() - here.features())
    return f"this CPU lacks {', '.join(missing)}" if missing else None
