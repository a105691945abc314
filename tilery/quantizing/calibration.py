"""Running the float graph to learn its activations' ranges, and rounding each layer to fit them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilery.dsl import filters
from tilery.dsl.errors import about
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ConstantNode, Filter, ImageNode, ParameterNode
from tilery.quantizing.batches import Batch, Runner, require_finite, result_handles
from tilery.quantizing.layers import Layer, Names, Rounded, centred_codes
from tilery.quantizing.ranges import Codes, Statistics, choose_codes


@dataclass(frozen=True, eq=False)
class Calibrated:
    """A layer in 8 bits.

    Attributes:
        codes: Those of its input, which all layers that read it share.
        input: The node for that input in whole steps.
    """

    layer: Layer
    codes: Codes
    input: ImageNode
    weights: Rounded


def with_values(products: Sequence[Filter], runner: Runner) -> list[Layer]:
    weights = dict.fromkeys(node for layer in products for node in layer.sources[1:])
    values: dict[ImageNode, np.ndarray] = {
        n: n.value for n in weights if isinstance(n, ParameterNode | ConstantNode)
    }
    if computed := [node for node in weights if node not in values]:
        with runner.compile(Graph(*computed)) as session:
            found = session.run({})
            values |= {node: np.array(found[node.handle], np.float32) for node in computed}
    for node, array in values.items():
        require_finite(array, f"the weight {node.handle!r}")
    return [Layer.of(layer, *(values[node] for node in layer.sources[1:])) for layer in products]


def calibrate(
    graph: Graph,
    layers: Sequence[Layer],
    inputs: Sequence[dict[str, np.ndarray]],
    names: Names,
    runner: Runner,
) -> tuple[list[Calibrated], list[Batch]]:
    sharing: dict[tuple[str, int], list[Layer]] = {}
    for layer in layers:
        sharing.setdefault((layer.input[0].handle, layer.input[1]), []).append(layer)
    runner.stage = "calibrating"
    statistics, batches = _observe(graph, [readers[0] for readers in sharing.values()], inputs, names, runner)
    runner.stage, calibrated = "choosing scales", []
    for readers, seen in zip(sharing.values(), statistics, strict=True):
        codes = choose_codes(seen, [layer.grouped_weight for layer in readers])
        node = centred_codes(*readers[0].input, codes, names)
        calibrated += [
            Calibrated(layer, codes, node, Rounded.of(layer, codes, seen.mean)) for layer in readers
        ]
        runner.tick()
    return calibrated, batches


def _observe(
    graph: Graph,
    layers: Sequence[Layer],
    inputs: Sequence[dict[str, np.ndarray]],
    names: Names,
    runner: Runner,
) -> tuple[list[Statistics], list[Batch]]:
    """The statistics of each layer's input."""
    copies = [filters.identity(layer.input[0], name=names.new(f"{layer.name}.input")) for layer in layers]
    for copy in copies:
        copy.format = "float32"
    watched = Graph(*graph.results, *copies, format=graph.format)
    watched.declare_inputs(graph.inputs)
    statistics, batches = [Statistics(math.prod(layer.grouped_weight.shape[::2])) for layer in layers], []
    with runner.compile(watched) as session:
        for number, arrays in enumerate(inputs):
            with about(f"batch {number}"):
                found = session.run(arrays)
                for layer, copy, seen in zip(layers, copies, statistics, strict=True):
                    values = np.atleast_2d(np.moveaxis(found[copy.handle], layer.input[1], -1))
                    require_finite(values, f"the input of {layer.name!r}")
                    seen.add(values.reshape(len(values), math.prod(values.shape[1:-1]), values.shape[-1]))
                wanted = {handle: np.array(found[handle]) for handle in result_handles(graph)}
                for handle, array in wanted.items():
                    require_finite(array, f"the result {handle!r}")
            batches.append(Batch(arrays, wanted))
            runner.tick()
    return statistics, batches
