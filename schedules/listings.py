"""A step's code for people to read, on its own target or on the other."""

from tilery.schedules.cpu import entry
from tilery.schedules.cpu.machine import host
from tilery.schedules.gpu import metal
from tilery.schedules.gpu.machine import METAL
from tilery.schedules.machine import Machine
from tilery.schedules.program import Step
from tilery.schedules.rules import schedule_kernel

_NOISE = (".loc", ".cfi", ".Ltmp", ".file", ".p2align")


def assembly(step: Step, machine: Machine) -> str:
    source, cpu = (
        (schedule_kernel(step.definition, host()), host()) if machine.is_gpu else (step.code, machine)
    )
    text = str(entry.compiled(source.function, source.worker_scratch, "kernel", cpu).inspect_source("asm"))
    code = text.partition(".debug_")[0].rpartition("\n")[0] if ".debug_" in text else text
    return "\n".join(line for line in code.splitlines() if not line.strip().startswith(_NOISE))


def metal_source(step: Step, machine: Machine, in_place: frozenset[int]) -> str:
    source = step.code if machine.is_gpu else schedule_kernel(step.definition, METAL)
    return "\n".join(
        phase["text"] for phase in metal.translate(source, in_place if machine.is_gpu else frozenset(), METAL)
    )
