"""Runs a graph's kernels with a guard band around every buffer, here or under qemu."""

import ctypes
import subprocess

import numpy as np

from tilery.dsl.modes import DEFAULT_MODES
from tilery.dsl.snapshot import take_snapshot
from tilery.dsl.symbolic import dims
from tilery.runtime.cpu.library import write_objects
from tilery.runtime.planning.needs import find_needs
from tilery.runtime.system import cache, native, toolchain
from tilery.runtime.workspaces.manager import WorkspaceManager
from tilery.schedules.cpu.entry import symbol_for
from tilery.schedules.known_values import assuming
from tilery.schedules.lowering import lower
from tilery.schedules.tuning.choices import Choices

GUARD = 512
POISON = 0xFF  # NaN as a float, so that a value read from a guard or from stale scratch shows

DRIVER = """
#include <stdio.h>
#include "core.h"
%(declarations)s
static const tilery_step steps[] = {%(steps)s};
static const tilery_argument arguments[] = {%(arguments)s};
static _Alignas(64) char memory[%(size)d];
int main(void) {
  int64_t bases[] = {0, (int64_t)memory};
  tilery_table table = {steps, arguments, bases};
  if (fread(memory, sizeof memory, 1, stdin) != 1) return 1;
  tilery_walk(tilery_pool_create(%(threads)d), &table, 0, sizeof steps / sizeof *steps, NULL);
  return fwrite(memory, sizeof memory, 1, stdout) != 1;
}
"""


def as_choices(knobs_for):
    """A function from a definition to its knobs, in the form that `lower` takes."""

    class Given(Choices):
        def __call__(self, definition):
            return knobs_for(definition)

    return Given({})


def run_guarded(graph, inputs, machine, generic=False, emulator=None, tuned=lambda _: (), precision=None):
    """The outputs and the schedules' descriptions. Fails if a kernel writes where it should not."""
    snapshot, arrays, _ = take_snapshot(graph)
    snapshot = assuming(snapshot, arrays, precision) if precision else snapshot
    shapes = {handle: array.shape for handle, array in inputs.items()}
    sizes = snapshot.bind(shapes)
    if generic:
        shapes = {
            handle: tuple(dims.Dim.of(axis) if axis.declared is None else axis.declared for axis in axes)
            for handle, axes in snapshot.inputs.items()
        }
    program = lower(snapshot, shapes, machine, fused=True, tuned=as_choices(tuned))
    homes = find_needs(program, sizes, DEFAULT_MODES, WorkspaceManager()).homes
    regions, end = {}, GUARD

    def place(key, size):
        nonlocal end
        if key not in regions:
            start = end + 4  # kernels may assume no alignment beyond an element's
            regions[key] = slice(start, start + size)
            end += (size // 64 + 2) * 64 + GUARD
        return regions[key]

    def region(slot):
        return place(homes.get(slot, slot), dims.evaluate(slot.storage.nbytes, sizes))

    calls, sources = [], {}
    for step in (*program.prepare, *program.steps):
        source = step.code
        scratch = [
            *(dims.evaluate(n, sizes) for n in source.shared_scratch),
            source.worker_scratch * machine.threads,
        ]
        arguments = [(1, region(slot).start) for slot in step.inputs]
        arguments += [(0, sizes[symbol]) for symbol in source.symbols]
        arguments += [(1, region(slot).start) for slot in step.outputs]
        arguments += [(1, place((step, i), size).start) for i, size in enumerate(scratch)]
        calls.append((symbol_for(source.function, machine), arguments))
        sources[calls[-1][0]] = source

    given = {slot: inputs[handle] for handle, slot in program.inputs.items()}
    given |= {slot: arrays[handle] for handle, slot in program.arrays.items()}
    spans = {slot: region(slot) for slot in given}
    memory = np.full(end, POISON, np.uint8)
    for slot, array in given.items():
        slot.storage.view(memory[spans[slot]], sizes)[...] = array
    before, writable = memory.copy(), np.zeros(end, bool)
    for span in regions.values():
        writable[span] = span not in spans.values()
    for handle in snapshot.updates:
        writable[spans[program.arrays[handle]]] = True

    with cache.working_folder() as folder:
        objects = write_objects(sources, machine, folder, lambda: None)
        if emulator:
            memory = _emulate(emulator, objects, calls, memory, machine, folder)
        else:
            library = native.open_library(toolchain.link(objects, folder))
            steps = native.Steps(
                [(ctypes.cast(library[name], ctypes.c_void_p).value, a) for name, a in calls]
            )
            native.Table(steps, [0, native.address_of(memory)], native.Pool(machine.threads)).run(
                0, len(calls)
            )
    assert np.array_equal(memory[~writable], before[~writable]), "a kernel wrote a guard band or an input"
    outputs = {h: slot.storage.view(memory[region(slot)], sizes) for h, slot in program.outputs.items()}
    return outputs, [step.code.schedule.description for step in program.steps]


def _emulate(emulator, objects, calls, memory, machine, folder):
    layout = native.Steps([(0, arguments) for _, arguments in calls])
    rows = zip(calls, layout.rows, strict=True)
    (folder / "driver.c").write_text(
        DRIVER
        % {
            "declarations": "\n".join(f"extern __typeof__(*(tilery_kernel)0) {name};" for name, _ in calls),
            "steps": ", ".join(f"{{{name}, {first}, {count}}}" for (name, _), (_, first, count, *_) in rows),
            "arguments": ", ".join(f"{{{base}, {offset}}}" for base, offset in layout.arguments),
            "size": len(memory),
            "threads": machine.threads,
        }
    )
    sources = ["driver.c", *toolchain.core_sources(), *objects]
    toolchain.cc(
        ["-O2", "-rtlib=none", "-I", toolchain.CORE, *sources, "-o", "driver"],
        folder,
        toolchain.target_for(machine.architecture, "linux"),
    )
    done = subprocess.run(
        [*emulator, folder / "driver"], input=memory.tobytes(), capture_output=True, check=True
    )
    return np.frombuffer(done.stdout, np.uint8)
