"""Building a program's kernels into one loaded library, through the cache."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from tilery.dsl.errors import compiling
from tilery.dsl.interrupts import run_in_threads
from tilery.runtime.planning.executable import Executable, core_arguments
from tilery.runtime.system import cache, native, toolchain
from tilery.runtime.system.allowance import usable_cores
from tilery.runtime.system.progress import Work, showing
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.cpu.entry import symbol_for, write_object
from tilery.schedules.machine import Machine
from tilery.schedules.program import Program, Step

PROGRESS_DELAY = 2.0
"""Seconds before a build shows a progress bar."""


class Library:
    """A program's kernels, loaded for as long as this lives."""

    def __init__(self, program: Program, on_compiled: Callable[[], None]) -> None:
        steps = (*program.prepare, *program.steps)
        symbols = {step.code: symbol_for(step.code.function, program.machine) for step in steps}
        self.symbols = symbols
        self.addresses: dict[KernelCode, int] = {}
        self.nbytes = 0
        self._steps = weakref.WeakKeyDictionary[Executable, native.Steps]()
        if not symbols:
            return
        unique = {symbol: source for source, symbol in symbols.items()}

        def link() -> bytes:
            with cache.working_folder() as folder:
                objects = write_objects(unique, program.machine, folder, on_compiled, steps)
                return toolchain.link(objects, folder)

        content = cache.remembered("library", [toolchain.identity(), *sorted(unique)], link)
        self._library, self.nbytes = native.open_library(content), len(content)
        for source, symbol in symbols.items():
            self.addresses[source] = native.symbol_address(self._library, symbol)

    @property
    def host(self) -> "Library":
        return self

    def steps_for(self, executable: Executable) -> native.Steps:
        """Its argument table for the C core. It is kept, so that a return to a cached plan is quick."""
        if executable not in self._steps:
            rows = list(executable.table())
            kernels = (self.addresses[step.code] for step in executable.program.steps)
            calls = [(kernel, core_arguments(own)) for kernel, (own, _) in zip(kernels, rows, strict=True)]
            self._steps[executable] = native.Steps(calls, [control for _, control in rows])
        return self._steps[executable]


def preparing_library(program: Program, here: Machine, on_compiled: Callable[[], None]) -> Library:
    """The kernels that fold and pack a program's weights, built for this CPU whatever its target is."""
    return Library(dataclasses.replace(program, machine=here, steps=()), on_compiled)


def write_objects(
    sources: dict[str, KernelCode],
    machine: Machine,
    folder: Path,
    on_compiled: Callable[[], None],
    steps: Sequence[Step] = (),
) -> list[str]:
    """Put each kernel's object file in `folder`, and return their names. An interrupt keeps those built.

    An error names the first of `steps` that calls the kernel.
    """
    subjects = {step.code: step.subject for step in reversed(steps)}

    def build(symbol: str) -> None:
        source, path = sources[symbol], folder / f"{symbol}.o"
        with compiling(subjects.get(source)):
            write_object(source.function, source.worker_scratch, symbol, machine, path)
        cache.write(symbol, path.read_bytes())

    missing = []
    for symbol in sources:
        content = cache.read(symbol)
        if content is None:
            missing.append(symbol)
        else:
            (folder / f"{symbol}.o").write_bytes(content)
    work = Work("Compiling", len(missing), "kernels", PROGRESS_DELAY)
    with showing(work, bool(missing)) as progress:

        def on_built(count: int) -> None:
            on_compiled()
            progress.update(count)

        run_in_threads([functools.partial(build, symbol) for symbol in missing], usable_cores(), on_built)
    return [f"{symbol}.o" for symbol in sources]
