"""From a snapshot to a program: the typed graph, its passes, a kernel for each region, and the module."""

import contextvars
from collections.abc import Mapping
from dataclasses import replace

from tilery.dsl.errors import UnsupportedError, compiling
from tilery.dsl.filters.control import Enter, Gate
from tilery.dsl.filters.sizes import Sizes
from tilery.dsl.snapshot import Snapshot
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import interruptible
from tilery.schedules.common.kernel import KernelCode
from tilery.schedules.common.knobs import Choice
from tilery.schedules.control import NEED_A_CPU, with_control
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.module import program_of
from tilery.schedules.passes.building import typed_graph
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.pipeline import Pass, after_all, after_each, pipeline
from tilery.schedules.passes.printing import show
from tilery.schedules.passes.tensor import Tensor
from tilery.schedules.program import Program
from tilery.schedules.rules import schedule_kernel
from tilery.schedules.savings import Budget, Cache
from tilery.schedules.selection import select_kernels
from tilery.schedules.tiles import PlaceTile
from tilery.schedules.tuning.choices import Choices
from tilery.schedules.tuning.fusions import Site, tuned_claims

_UNTUNED = Choices({})
SMALL_BLOCKS = 8
"""The factor by which the cache is understated when a budget asks for less scratch."""


def lower(
    snapshot: Snapshot,
    input_shapes: Mapping[str, Shape],
    machine: Machine,
    fused: bool,
    tuned: Choices = _UNTUNED,
    budget: Budget | Cache | None = None,
) -> Program:
    """The program for a snapshot at these shapes. `tuned` gives the knobs to set for each kernel."""
    if snapshot.precision not in machine.precisions:
        raise UnsupportedError(f"precision={snapshot.precision!r} is not supported on {machine.target_name}")
    with compiling(), interruptible():
        # In a context of its own, so that nothing that an interrupt leaves set reaches the next lowering.
        return contextvars.copy_context().run(_lower, snapshot, input_shapes, machine, fused, tuned, budget)


def _lower(
    snapshot: Snapshot,
    input_shapes: Mapping[str, Shape],
    machine: Machine,
    fused: bool,
    tuned: Choices,
    budget: Budget | Cache | None,
) -> Program:
    with dims.assumptions() as assumed:
        built = typed_graph(snapshot, input_shapes)
        graph = after_all(built, _pipeline(machine, fused, budget, tuned))
    if isinstance(budget, Cache) and not graph.savings.for_cache:
        budget = None
    _require_runnable(graph, machine)
    tuned, preparer = tuned.migrated(built, graph, fused), machine.preparer()
    small_blocks = isinstance(budget, Budget) and budget.small_blocks
    blocked = replace(machine, cache_bytes=machine.cache_bytes // SMALL_BLOCKS) if small_blocks else machine

    def write(definition: Definition, is_static: bool, wish: Choice) -> KernelCode:
        if is_static and preparer is not machine:  # the records are for `machine` alone
            return schedule_kernel(definition, preparer)
        return schedule_kernel(definition, blocked, wish or tuned(definition))

    program = program_of(with_control(select_kernels(graph, write, frozenset(assumed))), machine)
    savings = replace(graph.savings, small_blocks=small_blocks)
    return replace(_counting_tiles(program), budget=budget, savings=savings) if budget else program


def _counting_tiles(program: Program) -> Program:
    """The program with the operations of each step in a loop over tiles multiplied by their number."""
    steps = list(program.steps)
    for first, last in program.loops:
        ops = (step.definition.stages[-1].op for step in steps[first:last])
        if placing := next((op for op in ops if isinstance(op, PlaceTile)), None):
            steps[first:last] = (
                replace(step, flops=step.flops * placing.tiles) for step in steps[first:last]
            )
    return replace(program, steps=tuple(steps))


def _require_runnable(graph: Graph, machine: Machine) -> None:
    """Raise if the graph has a type, or control flow, that the machine lacks."""
    for tensor in graph if machine.lacks or not machine.follows_data else ():
        if (encoding := graph.facts[tensor.id].encoding) in machine.lacks:
            raise UnsupportedError(f"node {tensor.handle!r} is {encoding}, which {machine.target_name} lacks")
        is_loop = isinstance(tensor.op, Gate) and not (machine.counts_turns and _is_counted(graph, tensor))
        if (isinstance(tensor.op, NEED_A_CPU) or is_loop) and not machine.follows_data:
            first = graph[tensor.sources[0]].op if is_loop else None
            subject = f"the loop {first.tag!r}" if isinstance(first, Enter) else f"node {tensor.handle!r}"
            raise UnsupportedError(
                f"{subject} is not supported on {machine.target_name}: loops, branches "
                "and sizes that depend on data need a CPU"
            )


def _is_counted(graph: Graph, gate: Tensor) -> bool:
    """Whether the turns of its loop follow from shapes."""
    _, turns, *conditions = graph.sources(gate)
    return isinstance(turns.op, Sizes) and not conditions


def _pipeline(
    machine: Machine, fused: bool, budget: Budget | Cache | None, tuned: Choices
) -> dict[str, Pass]:
    return pipeline(fused, tuned_claims(machine.claims, tuned.by_workload), machine.code_type, budget)


def fusion_sites(
    snapshot: Snapshot, input_shapes: Mapping[str, Shape], machine: Machine, fused: bool, tuned: Choices
) -> tuple[Site, ...]:
    """Where tuning may choose whether neighbours share a kernel or a layout."""
    sites: list[Site] = []
    claims = tuned_claims(machine.claims, tuned.by_workload, sites.append)
    with compiling(), interruptible(), dims.assumptions():
        after_all(typed_graph(snapshot, input_shapes), pipeline(fused, claims, machine.code_type))
    return tuple(dict.fromkeys(sites))


def graph_texts(
    snapshot: Snapshot,
    input_shapes: Mapping[str, Shape],
    machine: Machine,
    fused: bool,
    budget: Budget | Cache | None = None,
    tuned: Choices = _UNTUNED,
) -> dict[str, str]:
    """The typed graph after each pass, by the pass's name. No kernel is written."""
    with compiling(), interruptible(), dims.assumptions():
        stages = after_each(typed_graph(snapshot, input_shapes), _pipeline(machine, fused, budget, tuned))
    return {name: show(graph) for name, graph in stages.items()}
