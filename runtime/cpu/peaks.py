"""The machine's measured limits, against which a profile rates each step."""

import functools

import numpy as np

from tilery.dsl import filters
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ImageNode
from tilery.dsl.snapshot import take_snapshot
from tilery.dsl.symbolic import dims
from tilery.runtime.cpu.library import Library
from tilery.runtime.inspection.profile import Peaks
from tilery.runtime.memory.blocks import aligned_empty
from tilery.runtime.parameters import table_for
from tilery.runtime.system.native import Pool
from tilery.schedules.lowering import lower
from tilery.schedules.machine import Machine

STREAMED_FLOATS = 2**24
"""In and out together, more than a last-level cache holds."""
STREAM_RUNS, PRODUCT_RUNS = 8, 64
"""The product is much the shorter, and a brief busy spell would cover a few runs of it."""


@functools.cache
def measure_peaks(machine: Machine) -> Peaks:
    """From a matrix product that stays in cache, and from a pointwise kernel that does not."""
    rows, depth, features = 960 * machine.threads, 192, 192
    product = filters.dense(filters.tensor("x", (rows, depth)), features, bias=False)
    stream = filters.relu(filters.tensor("x", (STREAMED_FLOATS,)))
    return Peaks(
        flops_per_second=2 * rows * depth * features / _best_seconds(product, machine, PRODUCT_RUNS),
        bytes_per_second=2 * 4 * STREAMED_FLOATS / _best_seconds(stream, machine, STREAM_RUNS),
    )


def _best_seconds(result: ImageNode, machine: Machine, runs: int) -> float:
    graph = Graph(result)
    program = lower(take_snapshot(graph)[0], {"x": graph.inputs[0].shape}, machine, fused=True)
    (step,), library = program.steps, Library(program, lambda: None)
    arrays = [
        aligned_empty((dims.evaluate(s.storage.nbytes, {}),), np.uint8) for s in (*step.inputs, *step.outputs)
    ]
    for array in arrays:
        array.fill(1)
    table, _scratch = table_for(step, library, Pool(machine.threads), arrays)
    seconds = np.empty((runs, 1))
    for row in seconds:
        table.run(0, 1, row)
    return float(seconds.min())
