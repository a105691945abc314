"""What a session tells about each of its steps, and about its kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from tilery.dsl import formats
from tilery.dsl.display import Viewable, show_bytes
from tilery.dsl.errors import SessionError
from tilery.dsl.symbolic import dims

if TYPE_CHECKING:
    from tilery.runtime.planning.executable import Executable
    from tilery.schedules.machine import Machine
    from tilery.schedules.program import Step


def caption_of(name: str, nodes: Sequence[str]) -> str:
    """A step's nodes, and its name if what it writes is no node, such as a packed weight."""
    return " → ".join(nodes if name in nodes else [*nodes, name])


class Measured(Protocol):
    """A step with its time, as a profile has it."""

    @property
    def seconds(self) -> float: ...

    @property
    def share_of_peak(self) -> float: ...

    @property
    def cause(self) -> str: ...


@dataclass(frozen=True)
class StepInfo(Viewable):
    """One step of a run. `print` shows its rule and loops, and `explain` adds its speed.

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
    _sizes: Mapping[dims.Symbol, int] = field(repr=False, compare=False)
    _timer: Callable[[str], Measured] | None = field(repr=False, compare=False)

    @property
    def caption(self) -> str:
        """Its nodes as one line, by which every view lists it."""
        return caption_of(self.name, self.nodes)

    @property
    def main_node(self) -> str:
        """The handle of its heavy node, such as a convolution after a fused norm, or else of its first."""
        stage = self._step.definition.anchor
        kinds = zip(self.nodes, self.filters, strict=False)
        heavy = [node for node, kind in kinds if stage and kind == stage.op.kind]
        return (*heavy, *self.nodes, self.name)[0]

    @property
    def rule(self) -> str:
        """The name of the rule that scheduled it. Empty if a pass added it."""
        from tilery.schedules import explaining  # which imports TVM

        return explaining.rule_of(self._step)

    @property
    def declined(self) -> dict[str, str]:
        """For each other rule, why it was not taken."""
        from tilery.schedules import explaining

        return explaining.declined(self._step, self._machine)

    @property
    def loops(self) -> str:
        """Its loop nest in short: each loop's kind and length, and what is written from what."""
        from tilery.schedules import explaining

        return explaining.loop_nest(self._step.code, self._sizes)

    @property
    def findings(self) -> list[str]:
        """What in its loops is likely to be slow on a CPU, the worst first. Nothing is run."""
        from tilery.schedules import explaining

        return explaining.findings(self._step, self._machine, self._sizes)

    def measured(self) -> Measured:
        """With its time. The first call profiles a copy of the session on noise, for all of the steps."""
        if self._timer is None:
            raise SessionError("a callback's step cannot be timed; use session.kernels or session.profile")
        return self._timer(self.name)

    @property
    def share_of_peak(self) -> float:
        """How much it reaches of the peak rate or of the bandwidth, whichever limits it. Asking times it."""
        return self.measured().share_of_peak

    @property
    def cause(self) -> str:
        """The likeliest reason why it is no faster. Asking times it."""
        return self.measured().cause

    def explain(self) -> str:
        """Its rule, loops, speed and the likeliest cause of that speed, as text. Asking times it."""
        return str(self.measured())

    def _speed(self) -> list[str]:
        hint = "speed: not measured; explain() times it"
        return [*(f"likely slow: {finding}" for finding in self.findings), hint]

    def __str__(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for rule, reason in self.declined.items():
            by_reason.setdefault(reason, []).append(rule)
        return "\n".join(
            [
                f"{self.name}: {' → '.join(self.filters)}",
                f"work: {self.flops / 1e6:.4g} MFLOP, {show_bytes(self.bytes)} read and written",
                f"rule: {self.rule or 'none'} ({self.schedule})",
                *self._speed(),
                "loops:",
                *(f"  {line}" for line in self.loops.splitlines()),
                *["other rules:"] * bool(by_reason),
                *(f"  {', '.join(rules)}: {reason}" for reason, rules in by_reason.items()),
            ]
        )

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


def describe_steps(
    executable: "Executable", timer: Callable[[str], Measured] | None = None
) -> list[StepInfo]:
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
                executable.sizes,
                timer,
            )
        )
    return described
