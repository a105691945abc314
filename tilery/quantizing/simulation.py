"""One float session that acts as if any chosen layers were quantized, so that a trial compiles nothing."""

from collections.abc import Collection, Sequence

import numpy as np

from tilery.dsl import formats
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ImageNode, ParameterNode
from tilery.quantizing.batches import Batch, Runner
from tilery.quantizing.calibration import Calibrated
from tilery.quantizing.layers import Layer, Names, reassembled, steps_along


def _arrays(one: Calibrated, is_rounded: bool) -> tuple[np.ndarray, ...]:
    """The share of the input's rounding error that the layer sees, its weight and its bias."""
    source = (one.weights.equivalent, one.weights.bias) if is_rounded else (one.layer.weight, one.layer.bias)
    return np.asarray(is_rounded, np.float32), *source


class Simulation:
    def __init__(self, graph: Graph, layers: Sequence[Calibrated], names: Names, runner: Runner) -> None:
        self._runner, self._rounded = runner, set[Calibrated]()
        self._handles: dict[Calibrated, list[str]] = {}
        sources: dict[Layer, tuple[ImageNode, ...]] = {}
        for one in layers:
            handles = self._handles[one] = [names.new(f"{one.layer.name}.trial") for _ in range(3)]
            share, weight, bias = (
                ParameterNode(formats.frozen_array(array, "float32"), array.shape, handle=handle)
                for handle, array in zip(handles, _arrays(one, False), strict=True)
            )
            x, axis = one.layer.input
            sources[one.layer] = x + share * (one.input * steps_along(x, axis, one.codes) - x), weight, bias
        # With plain sums, no new weight can change the choice of a kernel.
        self.session = runner.compile(reassembled(graph, list(sources), sources, Graph), "strict")

    def error(self, rounded: Collection[Calibrated], batches: Sequence[Batch]) -> float:
        """The worst result's, with just those layers in 8 bits."""
        changes = {
            handle: array
            for one in self._rounded.symmetric_difference(rounded)
            for handle, array in zip(self._handles[one], _arrays(one, one in rounded), strict=True)
        }
        self.session.reload(changes)
        self._rounded = set(rounded)
        return max(self._runner.errors(self.session, batches).values())
