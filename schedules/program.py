"""A lowered graph, as the runtime sees it. Importing this needs no TVM."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilery.dsl.nodes import TrainingPhase
from tilery.dsl.snapshot import Record
from tilery.dsl.symbolic.dims import Counted, Size
from tilery.schedules.definition import Definition
from tilery.schedules.savings import NO_SAVINGS, Budget, Cache, Savings
from tilery.schedules.storage import Storage

if TYPE_CHECKING:
    from tilery.schedules.common.kernel import KernelCode, Schedule
    from tilery.schedules.machine import Machine


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor that is stored, as an operand of steps. The memory plan later gives it an address."""

    name: str
    handle: str
    """The handle of the node that it holds, or its own name if it holds none."""
    storage: Storage
    record: Record | None
    pinned: bool
    """Whether no step may overwrite it."""
    phase: TrainingPhase
    is_state: bool


class Control(NamedTuple):
    """When a step runs, and where the run goes on if its kernel asks to jump.

    Attributes:
        only_if: Flags that must all be set.
        unless: Flags that must all be clear.
        jumps_to: The result of an earlier step, which runs next, or of a later one, which is skipped too.
        refusal: Why the run ends, if there is nowhere to jump to.
    """

    only_if: tuple[Slot, ...] = ()
    unless: tuple[Slot, ...] = ()
    jumps_to: Slot | None = None
    refusal: str = ""


NO_CONTROL = Control()


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a kernel."""

    code: "KernelCode"
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    definition: Definition
    """What its kernel was scheduled from. It has no stages if a pass made or edited the kernel."""
    nodes: tuple[str, ...]
    """The handles of the nodes that it computes."""
    filters: tuple[str, ...]
    overwritable: tuple[Slot, ...]
    """The inputs whose bytes the first output may take over."""
    binding: Any
    """Its call in the Relax module. None for a copy that the module only implies."""
    flops: Size
    """The operations of the plain algorithm. A kernel that a pass added counts as 0."""
    control: Control = NO_CONTROL

    @property
    def output(self) -> Slot:
        """The first output, after which the step is named."""
        return self.outputs[0]

    @property
    def subject(self) -> str:
        """How an error message names the step."""
        subject = describe_nodes(self.nodes or [self.output.name])
        return subject if self.definition.stages else f"{subject}, whose kernel comes from a pass"


@dataclass(frozen=True)
class Origin:
    """What a kernel was scheduled from. It holds Python objects, so it cannot be part of the module."""

    definition: Definition
    schedule: "Schedule"


def describe_nodes(handles: Iterable[str]) -> str:
    names = [repr(handle) for handle in dict.fromkeys(handles)]
    return f"node {names[0]}" if len(names) == 1 else f"the kernel of nodes {', '.join(names)}"


@dataclass(frozen=True, eq=False)
class Program:
    """The module, and what was read from it.

    Attributes:
        module: Its `prepare` turns parameters into weights, and its `main` takes inputs and weights.
        arrays: The parameters and constants, by handle.
        constants: The tensors that a pass built into the module.
        weights: What `main` reads of all those and of the results of `prepare`.
            Those that training changes are updated in place.
        aliases: Pairs that are the same bytes: views, parts of a concatenation, and updates.
        assumptions: Pairs of open sizes that the kernels take to be equal.
        counts: The tensor that holds each size which depends on data.
        budget: What it was lowered to fit, if a memory limit or the cache called for that.
        savings: How it meets that budget. This is only for people, and nothing is run from it.
    """

    module: Any
    machine: "Machine"
    arrays: Mapping[str, Slot]
    constants: Mapping[Slot, np.ndarray]
    prepare: tuple[Step, ...]
    weights: tuple[Slot, ...]
    inputs: Mapping[str, Slot]
    steps: tuple[Step, ...]
    outputs: Mapping[str, Slot]
    aliases: tuple[tuple[Slot, Slot], ...]
    assumptions: frozenset[tuple[Size, Size]]
    origins: tuple[Origin, ...]
    counts: Mapping[Counted, Slot]
    budget: Budget | Cache | None = None
    savings: Savings = NO_SAVINGS

    @cached_property
    def jumps(self) -> dict[int, int]:
        """For each step that may jump, the number of the step that then runs."""
        jumping = {n: slot for n, step in enumerate(self.steps) if (slot := step.control.jumps_to)}
        numbers = {step.output: n for n, step in enumerate(self.steps)} if jumping else {}
        return {n: numbers[slot] + (numbers[slot] > n) for n, slot in jumping.items()}

    @property
    def loops(self) -> list[tuple[int, int]]:
        """The numbers of the first and the last step of each loop, inner loops first."""
        return [(first, last) for last, first in self.jumps.items() if first < last]

    @property
    def follows_data(self) -> bool:
        """Whether data decides a size, or which steps run."""
        return bool(self.counts) or any(step.control != NO_CONTROL for step in self.steps)

    @cached_property
    def _updated(self) -> dict[Slot, Slot]:
        weights = set(self.weights)
        return {new: old for old, new in self.aliases if old in weights}

    @property
    def trains(self) -> bool:
        return bool(self._updated)

    def updated_inputs(self, step: Step) -> frozenset[int]:
        """Which of a step's inputs is the parameter that it updates in place."""
        return frozenset(n for n, slot in enumerate(step.inputs) if slot is self._updated.get(step.output))

    @property
    def flops(self) -> Size:
        return sum(step.flops for step in self.steps)
