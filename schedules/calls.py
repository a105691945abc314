"""The calls of kernels that a graph comes to, which are then written as a module."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilery.dsl.symbolic.dims import Counted, Size
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.definition import Definition
from tilery.schedules.program import NO_CONTROL, Control, Slot


@dataclass(frozen=True)
class Call:
    """One call of a kernel.

    Attributes:
        code: None for a reshape whose output is the same bytes as its input.
        inputs: In the order of the kernel's parameters. The kernel may read one through a strided view.
        nodes: The handles of the nodes that it computes.
        filters: The kinds of their filters.
        overwritable: The inputs whose bytes the first output may take over.
        in_place_concat: The producers write straight into the result, so no kernel need run.
    """

    code: KernelCode | None
    definition: Definition
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    nodes: tuple[str, ...]
    filters: tuple[str, ...]
    overwritable: tuple[Slot, ...]
    in_place_concat: bool
    control: Control = NO_CONTROL

    @property
    def output(self) -> Slot:
        return self.outputs[0]


@dataclass(frozen=True)
class Listing:
    """Every call, in order.

    Attributes:
        arrays: The parameters and constants, by handle.
        prepare: The calls that depend on those alone.
        weights: What `main` reads of the arrays and of the results of `prepare`.
        updates: Each weight that training changes, and the result that overwrites it.
        assumptions: Pairs of open sizes that the kernels take to be equal.
    """

    arrays: Mapping[str, Slot]
    prepare: tuple[Call, ...]
    weights: tuple[Slot, ...]
    inputs: Mapping[str, Slot]
    main: tuple[Call, ...]
    outputs: Mapping[str, Slot]
    updates: Mapping[Slot, Slot]
    assumptions: frozenset[tuple[Size, Size]]
    counts: Mapping[Counted, Slot]
