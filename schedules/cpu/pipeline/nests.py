"""The loop nest of one stage: the axis that its vectors lie along, and its register tile."""

import math
from dataclasses import dataclass, replace

from tilery.dsl.symbolic import dims
from tilery.schedules.cpu.pipeline import borders, costs, packing, terms
from tilery.schedules.cpu.pipeline.borders import Interior
from tilery.schedules.cpu.pipeline.stages import Stage, is_sum, length_of, likely
from tilery.schedules.cpu.pipeline.terms import Term
from tilery.schedules.machine import Machine

CHAINS = 4
"""Vectors that are reduced side by side, to hide the latency of each step."""
MOST_ROWS = 8
"""The most rows in a register tile. Each needs an address register."""
LARGEST_TILE = 120
"""The most cycles for one step of a whole tile.

So long a step hides every latency, and more only adds code.
"""
LONG_SUM = 8192
"""A lane that adds more terms than this adds them in float64."""


@dataclass(frozen=True)
class Nest:
    """How a stage is computed.

    Attributes:
        packed: New stages that `term` reads.
        axis: The axis that the vectors lie along. It is one of the stage's own, or a step of its folds.
        row_axis: The axis of the register tile's rows, which share whatever does not depend on it.
        cost: The estimated cycles for one element.
    """

    stage: Stage
    term: Term
    packed: tuple[Stage, ...]
    axis: Term | None
    interior: Interior
    lanes: int
    cost: float
    vectors: int = 1
    row_axis: Term | None = None
    rows: int = 1

    @property
    def lanes_reduce(self) -> bool:
        """Whether the vectors lie along a reduced axis, so that lanes hold partial results."""
        return self.axis is not None and self.axis not in self.stage.axes

    @property
    def order(self) -> tuple[Term, ...]:
        """The order of the stage's axes in memory. Unless it is fixed already, the vector axis goes last."""
        return self.stage.order or tuple(sorted(self.stage.axes, key=lambda axis: axis is self.axis))

    def total_type(self, fold: Term) -> str:
        """The type in which a fold is accumulated."""
        terms_in_all = dims.volume(tuple(step.extent for step in fold.detail.steps))
        is_short = dims.below(terms_in_all, LONG_SUM * (self.lanes if self.lanes_reduce else 1))
        return fold.dtype if is_short or fold.dtype != "float32" or not is_sum(fold.detail) else "float64"


def nests_of(stage: Stage, machine: Machine) -> list[Nest]:
    """The candidate nests: one for each axis that the vectors could lie along, the cheapest first."""
    folds = stage.folds
    # A fold's length may depend on an axis, which then cannot differ within a tile.
    fixed = frozenset[Term]().union(*(count.axes for fold in folds for count in fold.operands[1:]))
    own = [axis for axis in reversed(stage.order or stage.axes) if axis.extent != 1 and axis not in fixed]
    steps = reversed(folds[0].detail.steps) if len(costs.by_shared_loop(folds)) == 1 else ()
    nests = (_tiled(_vectorized(stage, axis, machine), own, machine) for axis in [*own, *steps, None])
    return sorted(nests, key=lambda nest: nest.cost)


def _vectorized(stage: Stage, axis: Term | None, machine: Machine) -> Nest:
    """The nest with vectors along `axis`, before it has a register tile or a cost."""
    packed, term = packing.packed(stage, axis, machine.lanes)
    interior = borders.interior_of(term, axis) if axis in stage.axes else Interior(0, 1, term)
    length = 1 if axis is None else interior.length if axis in stage.axes else likely(axis.extent)
    lanes = min(2 ** int(math.log2(length)), machine.lanes)
    return Nest(stage, term, tuple(packed), axis, interior, lanes, 0.0)


def _tiled(nest: Nest, row_axes: list[Term], machine: Machine) -> Nest:
    """The nest with its cheapest register tile."""
    folds = [part for part in terms.outside_folds(nest.interior.term) if part.kind == "fold"]
    model = _CostModel(nest, folds)
    if nest.axis and not folds:  # a transposition uses each cache line for several rows in a row
        accesses = [*nest.stage.loads, nest.stage.at(nest.stage.axes)]
        far = [load for load in accesses if costs.pitch_of(load, nest.axis) is None]
        for axis in row_axes:
            if axis is not nest.axis and any(costs.pitch_of(load, axis) == 1 for load in far):
                return model.priced(replace(nest, row_axis=axis, rows=min(MOST_ROWS, likely(axis.extent))))
    if nest.lanes_reduce or not folds:
        vectors = CHAINS if nest.axis and folds and likely(nest.axis.extent) >= 2 * CHAINS * nest.lanes else 1
        return model.priced(replace(nest, vectors=vectors))
    sums = sum(2 if nest.total_type(fold) == "float64" else 1 for fold in folds)
    room = min(machine.registers * 3 // 4 // sums, max(int(LARGEST_TILE / model.step), 2))
    tiles = [
        replace(nest, vectors=vectors, row_axis=axis, rows=rows)
        for vectors in range(1, min(CHAINS, math.ceil(nest.interior.length / nest.lanes)) + 1)
        for axis in (None, *(axis for axis in row_axes if axis is not nest.axis))
        for rows in (range(2, min(MOST_ROWS, likely(axis.extent)) + 1) if axis else (1,))
        if rows * vectors <= max(room, 1)
    ]
    return min(map(model.priced, tiles), key=lambda tile: tile.cost)


class _CostModel:
    """The cost of one element of a nest, for any register tile."""

    LATENCY, HORIZONTAL = 4.0, 12.0
    """The cycles of one step of a fold, and of combining a vector's lanes."""

    def __init__(self, nest: Nest, folds: list[Term]) -> None:
        axis, lanes, stage = nest.axis, nest.lanes, nest.stage
        self._loops = [
            (
                group,
                [(part, cost) for part in costs.inside(group) if (cost := costs.of_part(part, axis, lanes))],
            )
            for group in costs.by_shared_loop(folds)
        ]
        self.step = 1 + sum(cost for _, parts in self._loops for _, cost in parts)
        self._outer = costs.of_parts(terms.outside_folds(nest.interior.term), axis, lanes)
        written = costs.of_part(stage.at(stage.axes), axis, lanes) if stage.order else 1
        self._outer += costs.STORE if written <= 1 else lanes
        self._scalar = costs.of_stage(stage, nest.term) / stage.volume
        each = (
            new.volume * costs.of_parts(terms.parts_of(new.term), new.axes[-1], lanes) for new in nest.packed
        )
        self._packing = sum(each) / lanes / stage.volume

    def priced(self, nest: Nest) -> Nest:
        vector = self._outer if not nest.lanes_reduce else 0.0
        for folds, parts in self._loops:
            shared = (
                cost
                / (1 if nest.axis in part.axes else nest.vectors)
                / (1 if nest.row_axis in part.axes else nest.rows)
                for part, cost in parts
            )
            step = max(sum(shared) + costs.OPERATION * len(folds), self.LATENCY / nest.vectors / nest.rows)
            vector += length_of(folds[0]) * step
        if nest.row_axis:
            vector *= rounding_loss(likely(nest.row_axis.extent), nest.rows)
        if nest.axis is None:
            cost = vector
        elif nest.lanes_reduce:
            cost = vector / nest.lanes * rounding_loss(likely(nest.axis.extent), nest.lanes)
            cost += self._outer + self.HORIZONTAL * nest.vectors**0.5
        else:
            share = min(nest.interior.length / likely(nest.axis.extent), 1)
            cost = (
                share * vector / nest.lanes * rounding_loss(nest.interior.length, nest.lanes * nest.vectors)
            )
            cost += (1 - share) * self._scalar
        return replace(nest, cost=cost + self._packing)


def rounding_loss(count: int, block: int) -> float:
    """The factor by which rounding `count` up to whole blocks increases the work."""
    return math.ceil(count / block) * block / count
