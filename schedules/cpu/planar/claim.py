"""Which layers are faster on NCHW than between two transpositions."""

from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.filters.norms.instance import InstanceNorm
from tilery.dsl.filters.pooling import AvgPool, MaxPool
from tilery.dsl.filters.resizing import Resize
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.cpu.planar import convolution, pooling
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor


def claim(graph: Graph, layer: Tensor) -> bool:
    """Whether a layer from an NCHW input to an NCHW output should keep that layout."""
    op, x = layer.op, graph[layer.sources[0]]
    if graph.facts[x.id].encoding != "float32":
        return False
    # A transposed convolution of stride 1 is rewritten as a plain one.
    if isinstance(op, Conv) or (isinstance(op, ConvTranspose) and max(op.window.stride) == 1):
        is_wide = graph.precision != Arithmetic.HALF.value
        return is_wide and convolution.pays(op.window, op.groups, x.shape, layer.shape)
    if isinstance(op, MaxPool | AvgPool):
        return pooling.pays(op, layer.shape)
    return isinstance(op, InstanceNorm | Resize)
