"""What a session tells about each of its steps, and about its kernel."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilery.dsl import formats
from tilery.dsl.display import Viewable
from tilery.dsl.symbolic import dims

if TYPE_CHECKING:
    from tilery.runtime.planning.executable import Executable
    from tilery.schedules.machine import Machine
    from tilery.schedules.program import Step


@dataclass(frozen=True)
class StepInfo(Viewable):
    """One step of a run.

    Attributes:
        name: The handle of what it writes.
        nodes: The handles of the nodes that it computes.
        filters: The kinds of their filters, such as ("conv", "relu").
        schedule: The algorithm and its tile sizes.
        flops: The operations of the plain algorithm, which Winograd's undercuts.
        bytes: What it reads and writes, with each array counted once.
    """

    name: str
    nodes: tuple[str, ...]
    filters: tuple[str, ...]
    schedule: str
    flops: int
    bytes: int
    _step: "Step" = field(repr=False, compare=False)
    _machine: "Machine" = field(repr=False, compare=False)
    _updates: frozenset[int] = field(repr=False, compare=False)

    @property
    def on_gpu(self) -> bool:
        """Whether it is a step of a Metal session."""
        return self._machine.processor == "GPU"

    @property
    def source(self) -> str:
        """Its kernel, as TVMScript."""
        return str(self._step.code.function.script())

    @property
    def relax(self) -> str:
        """Its call in the Relax function `main`."""
        binding = self._step.binding
        return "# a copy, which the module implies" if binding is None else str(binding.script())

    @property
    def assembly(self) -> str:
        """Its machine code, or for a GPU's step what this CPU's would be. Asking compiles it."""
        from tilery.schedules.listings import listing  # which imports TVM

        return listing(self._step, self._machine, self._updates, "assembly")

    @property
    def metal_source(self) -> str:
        """Its Metal functions, or for a CPU's step what a GPU's would be."""
        from tilery.schedules.listings import listing

        return listing(self._step, self._machine, self._updates, "Metal")


def describe_steps(executable: "Executable") -> list[StepInfo]:
    described = []
    for step in executable.program.steps:
        arrays = [slot.storage for slot in (*step.inputs, *step.outputs)]
        moved = (dims.volume(s.shape) * formats.array_dtype(s.encoding).itemsize for s in arrays)
        described.append(
            StepInfo(
                step.output.name,
                step.nodes,
                step.filters,
                step.code.schedule.description,
                dims.evaluate(step.flops, executable.sizes),
                sum(dims.evaluate(size, executable.sizes) for size in moved),
                step,
                executable.program.machine,
                executable.program.updated_inputs(step),
            )
        )
    return described
