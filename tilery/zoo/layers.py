"""Layers with seeded weights that keep activations near unit size, however deep the network.

The filters' own default, which is PyTorch's, shrinks the signal at every layer. That suits
training, but an untrained network would compute little more than its last bias.
"""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from tilery.dsl import filters
from tilery.dsl.checks import integer
from tilery.dsl.graph import Graph
from tilery.dsl.nodes import ImageNode

# A gain is the factor by which a layer scales the mean square of its input.
RELU_GAIN = 2.0  # makes up for the half that the ReLU after it drops
LINEAR_GAIN = 1.0
BRANCH_GAIN = 0.1  # a residual branch adds a little, so that a sum of many stays small


def channels_of(x: ImageNode) -> int:
    channels = x.shape[1]
    assert isinstance(channels, int)
    return channels


@dataclass(frozen=True)
class LayerMaker:
    """Makes layers whose weights depend only on the seed and the layer's name."""

    seed: int

    def __post_init__(self) -> None:
        integer("seed", self.seed, 0)

    def conv(
        self,
        x: ImageNode,
        channels: int,
        kernel: int,
        stride: int = 1,
        *,
        padding: int | None = None,
        groups: int = 1,
        bias: bool = False,
        gain: float = RELU_GAIN,
        name: str,
    ) -> ImageNode:
        """A convolution, padded by half its kernel unless told otherwise."""
        shape = (channels, channels_of(x) // groups, kernel, kernel)
        weight = self._draw(name, shape, gain / math.prod(shape[1:]))
        padding = kernel // 2 if padding is None else padding
        return filters.conv(
            x, stride=stride, padding=padding, groups=groups, bias=bias, weight=weight, name=name
        )

    def up_conv(self, x: ImageNode, channels: int, *, name: str) -> ImageNode:
        """A transposed convolution that doubles height and width. Each output reads one pixel."""
        weight = self._draw(name, (channels_of(x), channels, 2, 2), LINEAR_GAIN / channels_of(x))
        return filters.conv_transpose(x, stride=2, weight=weight, name=name)

    def dense(self, x: ImageNode, features: int, *, name: str) -> ImageNode:
        weight = self._draw(name, (features, channels_of(x)), LINEAR_GAIN / channels_of(x))
        return filters.dense(x, weight=weight, name=name)

    def _draw(self, name: str, shape: tuple[int, ...], variance: float) -> np.ndarray:
        random = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        return (random.random(shape, np.float32) - 0.5) * math.sqrt(12 * variance)


def graph_of(result: ImageNode) -> Graph:
    """Give the result the handle "y". Its filter keeps its name, and so do its parameters."""
    result.handle = "y"
    return Graph(result)
