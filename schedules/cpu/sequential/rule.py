"""The rule for the ops that are `sequential`, each of which has a kernel to itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tilery.dsl.filters.control import Gate, Repeat
from tilery.dsl.filters.counting import Check
from tilery.dsl.filters.detection import RoiAlign, RoiAlignGradient, Suppression
from tilery.dsl.filters.indexing import GatherGradient
from tilery.dsl.filters.scanning import Cumulative
from tilery.dsl.filters.scattering import Scatter
from tilery.dsl.filters.sorting import Order
from tilery.dsl.filters.sweeps import Sweep
from tilery.dsl.operation import Op
from tilery.schedules.common.kernel import Declined, Schedule
from tilery.schedules.common.knobs import Knobs
from tilery.schedules.cpu.kernel import Kernel
from tilery.schedules.cpu.sequential import jumps, roi_align, scans, sorting, tiles
from tilery.schedules.definition import Definition
from tilery.schedules.machine import Machine
from tilery.schedules.tiles import PlaceTile, TakeTile

_KERNELS: dict[type[Op], tuple[str, Callable[[Any, Kernel], None]]] = {
    Check: ("check of counted sizes", jumps.check),
    Gate: ("start of a turn", jumps.gate),
    Repeat: ("end of a turn", jumps.repeat),
    TakeTile: ("copy of a tile", tiles.copy_tile),
    PlaceTile: ("copy from a tile", tiles.copy_tile),
    Cumulative: ("scan", scans.cumulative),
    Sweep: ("one pass in order", scans.sweep),
    Scatter: ("scatter", scans.scatter),
    GatherGradient: ("scatter", scans.gather_gradient),
    Order: ("heap sort", sorting.order),
    Suppression: ("greedy suppression", sorting.suppression),
    RoiAlign: ("bins of each region", roi_align.align),
    RoiAlignGradient: ("bins of each region", roi_align.align_gradient),
}


def rule(definition: Definition, machine: Machine, knobs: Knobs) -> Schedule:
    op = definition.stages[-1].op
    if type(op) not in _KERNELS or (0 in definition.output.shape and not isinstance(op, Check)):
        raise Declined("it is no sort, scan, scatter or jump")
    description, emit = _KERNELS[type(op)]
    return Schedule(description, partial(emit, op))
