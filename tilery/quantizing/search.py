"""`quantize` itself: it measures each layer's harm, and finds the fewest layers to leave in float32."""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError, UnsupportedError, brief_when_interrupted
from tilery.dsl.graph import Graph, require_graph
from tilery.dsl.nodes import Filter, ImageNode
from tilery.quantizing.batches import Batch, Runner, read_batches, result_handles
from tilery.quantizing.calibration import Calibrated, calibrate, with_values
from tilery.quantizing.layers import (
    Names,
    integer_operands,
    is_quantized,
    obstacle,
    products_of,
    reassembled,
    varying_nodes,
)
from tilery.quantizing.report import LayerReport, QuantizationReport, QuantizedGraph
from tilery.quantizing.simulation import Simulation
from tilery.runtime.system.progress import SILENCED, Work, showing

HARM_IMAGES = 4
"""Each layer's harm is measured on about this many, which is enough to rank the layers."""


@brief_when_interrupted
def quantize(
    graph: Graph,
    batches: Iterable[Any],
    tolerance: float = 0.05,
    *,
    threads: int | None = None,
    progress: bool = True,
) -> QuantizedGraph:
    """A copy of a graph in which as many layers as the tolerance allows multiply 8-bit integers.

    The copy compiles, saves and exports like any graph. Its `report` says what each layer got and why.
    An interrupt leaves `graph` as it was.

    Args:
        batches: Typical inputs, each as `run` takes them. A few dozen images are enough.
        tolerance: The most relative RMS error that any result may have, over all the batches.
        threads: For the runs that it makes.

    Example:
        >>> small = ty.quantize(graph, [photo])
        >>> small.report
    """
    require_graph("quantize", graph)
    if not 0 < checks.number("tolerance", tolerance) < math.inf:
        raise ArgumentError(f"tolerance must be a positive number, and got {tolerance!r}")
    if graph.training.nodes or not result_handles(graph):
        raise UnsupportedError("only a graph for inference can be quantized, and not one that trains")
    from tilery.dsl.saving import graph_file  # slow to import

    with showing(Work("Quantizing", None, " runs", delay=1), progress) as view:
        silence = SILENCED.set(True)
        try:
            runner = Runner(threads, view)
            inputs = read_batches(graph, batches, runner.tick)
            return _quantized(graph_file.copied(graph), inputs, float(tolerance), runner)
        finally:
            SILENCED.reset(silence)


def _quantized(
    graph: Graph, inputs: list[dict[str, np.ndarray]], tolerance: float, runner: Runner
) -> QuantizedGraph:
    """It edits the filters of `graph`."""
    names, products, varying = Names(graph), products_of(graph), varying_nodes(graph)
    rows = {product: row for product in products if (row := _left_alone(product, varying))}
    if len(rows) == len(products):
        reasons = "".join(f"; {row.name!r} is left alone, since {row.reason}" for row in [*rows.values()][:1])
        raise ArgumentError(f"the graph has no convolution or dense layer that can be quantized{reasons}")
    layers = with_values([product for product in products if product not in rows], runner)
    calibrated, batches = calibrate(graph, layers, inputs, names, runner)
    simulation = Simulation(graph, calibrated, names, runner)
    with simulation.session:
        harms = _harms(simulation, calibrated, batches, runner)
        ranked = sorted(calibrated, key=harms.__getitem__, reverse=True)
        runner.stage = "finding the layers to spare"

        def holds(spared: int) -> bool:
            return simulation.error(set(ranked[spared:]), batches) <= tolerance

        least = 0 if holds(0) else bisect.bisect_left(range(len(ranked) - 1), True, key=holds)
    runner.stage = "checking the result"
    sources = {one.layer: (one.input, *integer_operands(one.layer, one.weights, names)) for one in ranked}
    for spared in range(least, len(ranked)):  # integer sums round a little differently
        result = reassembled(graph, layers, dict([*sources.items()][spared:]), QuantizedGraph)
        with runner.compile(result) as session:
            errors = runner.errors(session, batches)
        if max(errors.values()) <= tolerance:
            rows |= {one.layer.filter: _row(one, harms[one], rank, spared) for rank, one in enumerate(ranked)}
            result.report = QuantizationReport(tuple(map(rows.__getitem__, products)), errors, tolerance)
            return result
    raise ArgumentError(
        f"a tolerance of {tolerance:g} cannot be met: even the least harmful layer, "
        f"{ranked[-1].layer.name!r}, gives an error of {max(errors.values()):.2g} in 8 bits. "
        "Raise it, or compile with precision='16bit'"
    )


def _harms(
    simulation: Simulation, layers: Sequence[Calibrated], batches: Sequence[Batch], runner: Runner
) -> dict[Calibrated, float]:
    images = max((len(array) for array in batches[0].inputs.values() if array.ndim), default=1)
    count = -(-HARM_IMAGES // max(images, 1))
    few, harms = batches[:: max(len(batches) // count, 1)][:count], {}
    for number, layer in enumerate(layers, 1):
        runner.stage = f"measuring layer {number} of {len(layers)}"
        harms[layer] = simulation.error({layer}, few)
    return harms


def _left_alone(product: Filter, varying: set[ImageNode]) -> LayerReport | None:
    if is_quantized(product, varying):
        return LayerReport(product.result.handle, product.kind, 8, None, "it is quantized already")
    reason = obstacle(product, varying)
    return LayerReport(product.result.handle, product.kind, 32, None, reason) if reason else None


def _row(one: Calibrated, harm: float, rank: int, spared: int) -> LayerReport:
    bits, reason = 8, "it fits the tolerance"
    if rank < spared:
        bits, reason = 32, f"it is number {rank + 1} in harm, and the tolerance spares {spared}"
    elif (spread := float(one.codes.steps.max()) / float(one.codes.steps.min())) > 2:
        reason += f", with channels' steps up to {spread:.0f}× apart"
    return LayerReport(one.layer.name, one.layer.filter.kind, bits, harm, reason)
