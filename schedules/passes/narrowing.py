"""What each product may multiply in, and which activations are stored in 16 bits."""

from dataclasses import replace

from tilery.dsl import formats
from tilery.dsl.filters.control import Repeat
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.norms.layer import LayerNorm, Standardize
from tilery.dsl.filters.pooling import Pool
from tilery.dsl.filters.reduction import Softmax
from tilery.dsl.filters.reshaping import Concat
from tilery.dsl.filters.resizing import Resize
from tilery.dsl.filters.weighted import Weighted
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.integer_layers import integer_arithmetic
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.permutations import is_permutation

_KEEPS_ACTIVATIONS = (Pool, Concat, Resize, LayerNorm, Standardize, Softmax)
"""The heavy ops other than products whose results are activations.

The rest give statistics, which stay 32-bit.
"""


def _is_product(graph: Graph, tensor: Tensor) -> bool:
    is_float = isinstance(tensor.op, Weighted | Matmul) and tensor.dtype == "float32"
    return is_float and not graph.facts[tensor.id].static


def choose_arithmetic(graph: Graph, fused: bool, any_input: bool = False) -> Graph:
    """Mark each product with the narrowest arithmetic that its operands and the precision allow."""
    default = Arithmetic.HALF if graph.precision == Arithmetic.HALF.value else Arithmetic.FLOAT32
    chosen = {
        t.id: integer_arithmetic(graph, t, fused, any_input) or default
        for t in graph
        if _is_product(graph, t)
    }
    if set(chosen.values()) <= {Arithmetic.FLOAT32}:
        return graph
    return graph.having(replace(t, arithmetic=chosen[t.id]) if t.id in chosen else t for t in graph)


def _read_by_row_norms(graph: Graph) -> set[Id]:
    """The inputs of layer norms, and their reshapes and transpositions.

    They are a transformer's residual stream, which in 16 bits would lose its small terms.
    """
    found = {tensor.sources[0] for tensor in graph if isinstance(tensor.op, LayerNorm | Standardize)}
    renamings = [tensor for tensor in graph if is_permutation(tensor.op)]
    for tensor in (*reversed(renamings), *renamings):
        if found & (pair := {tensor.id, tensor.sources[0]}):
            found |= pair
    return found


def store_in_16_bits(graph: Graph) -> Graph:
    """At the precision "16bit", mark the activations between two products to be stored as bfloat16.

    Elsewhere, rounding would add an error of its own.
    """
    if graph.precision != Arithmetic.HALF.value:
        return graph
    after, before = set[Id](), set[Id]()
    for tensor in graph:
        keeps = not tensor.is_state and (not tensor.is_heavy or isinstance(tensor.op, _KEEPS_ACTIVATIONS))
        if _is_product(graph, tensor) or (keeps and after.intersection(tensor.sources)):
            after.add(tensor.id)
    for tensor in reversed(list(graph)):
        if tensor.id in before or _is_product(graph, tensor):
            before.update(tensor.sources)

    carried = (id for tensor in graph if isinstance(tensor.op, Repeat) for id in tensor.sources)
    wide = {*_read_by_row_norms(graph), *carried}

    def is_narrowed(tensor: Tensor) -> bool:
        is_free = not graph.is_pinned(tensor.id) and not tensor.rounds
        is_between = tensor.id in after and tensor.id in before and tensor.id not in wide
        return is_between and is_free and graph.facts[tensor.id].encoding == "float32"

    return graph.having(replace(t, encoding=formats.BFLOAT16) if is_narrowed(t) else t for t in graph)
