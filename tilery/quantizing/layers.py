"""The layers of a graph that can be quantized, and the nodes that take the place of their operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tilery.dsl import filters, formats
from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.quantization import Centre, Dequantize
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.graph import Graph
from tilery.dsl.names import unused
from tilery.dsl.nodes import ConstantNode, Filter, ImageNode, InputNode, LabelsNode, upstream
from tilery.dsl.symbolic import dims
from tilery.quantizing.ranges import Codes
from tilery.schedules.arithmetic import LARGEST_PAIR

G = TypeVar("G", bound=Graph)

THINNEST_GROUP = 4
"""Groups with fewer input channels have kernels that multiply in float32 whatever their operands are."""


def products_of(graph: Graph) -> list[Filter]:
    images = (node for node in graph.nodes() if isinstance(node, ImageNode) and node.dtype == "float32")
    return [node.filter for node in images if node.filter and isinstance(node.filter.op, Weighted | Matmul)]


def varying_nodes(graph: Graph) -> set[ImageNode]:
    found: set[ImageNode] = set()
    for node in upstream(graph.results):
        if isinstance(node, InputNode | LabelsNode) or (
            node.filter and found.intersection(node.filter.sources)
        ):
            found.add(node)
    return found


def is_quantized(layer: Filter, varying: set[ImageNode]) -> bool:
    weight = layer.sources[1]
    nodes = [weight] if weight in varying else upstream([weight])
    return any(node.filter and isinstance(node.filter.op, Dequantize | Centre) for node in nodes)


def obstacle(layer: Filter, varying: set[ImageNode]) -> str | None:
    """Why it stays in float32 whatever the tolerance, if it does."""
    op, (x, *weights) = layer.op, layer.sources
    if isinstance(op, Matmul):
        return "it is a matmul, and only dense layers and convolutions are quantized"
    if varying.intersection(weights):
        return "its weights change from run to run"
    if x not in varying:
        return "it is computed once, ahead of the runs"
    if any(dims.fixed(weight.shape) is None or 0 in weight.shape for weight in weights):
        return "its weights are empty, or have an open size"
    if isinstance(op, Conv | ConvTranspose) and op.groups > 1:
        is_thin = dims.below(weights[0].shape[1], THINNEST_GROUP)
        return "its groups are no faster in 8 bits" if is_thin or isinstance(op, ConvTranspose) else None
    return None


class Names:
    """Handles that a graph does not have yet."""

    def __init__(self, graph: Graph) -> None:
        self._taken = set(graph)

    def new(self, wanted: str) -> str:
        self._taken.add(name := unused(wanted, self._taken))
        return name

    def constant(self, wanted: str, values: np.ndarray | float, dtype: str = "float32") -> ConstantNode:
        return ConstantNode(formats.frozen_array(values, dtype), self.new(wanted))


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution or a dense layer as it was given.

    Attributes:
        sources: Its nodes, which its filter's may no longer be.
        weight: The values, as the filter takes them.
    """

    filter: Filter
    sources: tuple[ImageNode, ...]
    weight: np.ndarray
    bias: np.ndarray

    @staticmethod
    def of(layer: Filter, weight: np.ndarray, bias: np.ndarray | None = None) -> "Layer":
        assert isinstance(layer.op, Weighted)
        channels = dims.typical(layer.result.shape[layer.op.channel_axis])
        return Layer(layer, layer.sources, weight, np.zeros(channels, np.float32) if bias is None else bias)

    @property
    def name(self) -> str:
        return self.filter.result.handle

    @property
    def input(self) -> tuple[ImageNode, int]:
        """The node, and the axis of its channels."""
        assert isinstance(self.filter.op, Weighted)
        return self.sources[0], self.filter.op.channel_axis % len(self.sources[0].shape)

    @property
    def output_axis(self) -> int:
        """The weight's."""
        return int(isinstance(self.filter.op, ConvTranspose))

    @property
    def grouped_weight(self) -> np.ndarray:
        """As (groups, outputs, channels, taps)."""
        weight, groups = self.weight.swapaxes(0, self.output_axis), getattr(self.filter.op, "groups", 1)
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)

    def ungrouped(self, weight: np.ndarray) -> np.ndarray:
        shape = self.weight.swapaxes(0, self.output_axis).shape
        return weight.reshape(shape).swapaxes(0, self.output_axis)


@dataclass(frozen=True, eq=False)
class Rounded:
    """A layer's weights as int8 codes, for an input whose centred codes it reads as they are.

    Attributes:
        scale: For each output channel, in a shape that broadcasts.
        equivalent: The float weights that give the same result from the input's rounded values.
        bias: It makes up for the mean of the rounding errors.
    """

    codes: np.ndarray
    scale: np.ndarray
    equivalent: np.ndarray
    bias: np.ndarray

    @staticmethod
    def of(layer: Layer, inputs: Codes, mean: np.ndarray) -> "Rounded":
        weight, op = layer.grouped_weight, layer.filter.op
        steps = inputs.steps.reshape(len(weight), 1, -1, 1)
        scaled = weight * steps
        # With small pairs, CPUs without VNNI multiply bytes too. Rounding adds at most 1 to a pair's sum.
        pairs = np.abs(scaled[:, :, :-1:2] + scaled[:, :, 1::2]).max((2, 3), keepdims=True, initial=0)
        largest = np.maximum(np.abs(scaled).max((2, 3), keepdims=True), pairs)
        scale = np.maximum(largest / (LARGEST_PAIR - 1), np.finfo(np.float32).tiny)
        codes = np.rint(scaled / scale)
        equivalent = codes * scale / steps
        shift = np.einsum("goc,gc->go", (equivalent - weight).sum(-1), mean.reshape(len(weight), -1))
        shift /= math.prod(op.window.stride) if isinstance(op, ConvTranspose) else 1
        shape = [-1 if axis == layer.output_axis else 1 for axis in range(layer.weight.ndim)]
        bias = (layer.bias - shift.reshape(-1)).astype(np.float32)
        return Rounded(
            layer.ungrouped(codes.astype(np.int8)), scale.reshape(shape), layer.ungrouped(equivalent), bias
        )


def steps_along(x: ImageNode, axis: int, codes: Codes) -> np.ndarray:
    return codes.steps.reshape(-1, *[1] * (len(x.shape) - 1 - axis))


def centred_codes(x: ImageNode, axis: int, codes: Codes, names: Names) -> ImageNode:
    """`x` in whole steps, by way of 8-bit codes."""
    steps = names.constant(f"{x.handle}.steps", steps_along(x, axis, codes))
    zero = names.constant(f"{x.handle}.zero_point", codes.zero_point, "uint8")
    stored = filters.quantize_linear(x, steps, zero, name=names.new(f"{x.handle}.codes"))
    one = names.constant(f"{x.handle}.unit", 1.0)
    return filters.dequantize_linear(stored, one, zero, name=names.new(f"{x.handle}.in_steps"))


def integer_operands(layer: Layer, rounded: Rounded, names: Names) -> tuple[ImageNode, ImageNode]:
    """The weight and the bias."""
    codes = names.constant(f"{layer.name}.weight_codes", rounded.codes, "int8")
    scale = names.constant(f"{layer.name}.weight_scale", rounded.scale)
    weight = filters.dequantize_linear(codes, scale, name=names.new(f"{layer.name}.rounded_weight"))
    return weight, names.constant(f"{layer.name}.corrected_bias", rounded.bias)


def reassembled(
    graph: Graph, layers: Sequence[Layer], sources: dict[Layer, tuple[ImageNode, ...]], kind: type[G]
) -> G:
    """`graph` with those sources for some layers, and their own for the rest. It shares its filters."""
    for layer in layers:
        layer.filter.sources = sources.get(layer, layer.sources)
    changed = kind(*graph.results, format=graph.format)
    changed.declare_inputs(graph.inputs)
    return changed
