"""Recognizing attention: a product, pointwise ops on its scores, a softmax along rows, and a second product.

Scales, masks and biases need no patterns of their own, since the kernel applies whatever lies between.
"""

from tilery.dsl.filters.indexing import Expand, Slice, Split
from tilery.dsl.filters.logic import Relation, Where
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.reduction import Softmax
from tilery.dsl.filters.reshaping import Crop, Identity, Reshaping
from tilery.dsl.operation import Access, Op
from tilery.schedules.passes.chains import is_private, light_chain, path_to
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.tensor import Tensor
from tilery.schedules.permutations import is_permutation

WIDEST_HEAD = 1024
"""The largest head size. A block of queries and one of results, each this wide, stay in cache."""


def claim(graph: Graph, last: Tensor) -> list[Tensor]:
    """If `last` is an attention's second product, the tensors before it that its kernel computes too.

    They reach back through the softmax and the first product to the moves that split projections into heads.
    """
    if not _is_product(graph, last) or not (weights := _up_to_softmax(graph, last)):
        return []
    softmax, rank = weights[-1], len(weights[-1].shape)
    scores = path_to(graph, graph[softmax.sources[0]], rank - 1, lambda t, _: isinstance(t.op, Matmul))
    if not scores or not _is_product(graph, first := scores[-1]):
        return []
    middle = [*weights, *scores]
    keeps_matrices = all(
        t.shape[-2:] == softmax.shape[-2:] and (isinstance(t.op, Reshaping) or not is_permutation(t.op))
        for t in middle
    )
    heads = graph[first.sources[0]].shape[-1], last.shape[-1]
    if not keeps_matrices or not all(isinstance(size, int) and size <= WIDEST_HEAD for size in heads):
        return []
    inner = {tensor.id for tensor in middle}
    if graph[last.sources[0]].shape[:-1] != last.shape[:-1] or last.sources[1] in inner:
        return []
    operands = {id for tensor in (last, *middle) for id in tensor.sources} - inner
    return [*middle, *(tensor for id in operands for tensor in light_chain(graph, graph[id], _is_light))]


def _is_product(graph: Graph, tensor: Tensor) -> bool:
    shapes = [source.shape for source in graph.sources(tensor)]
    is_matrices = all(len(shape) > 1 and 0 not in shape for shape in shapes)
    return isinstance(tensor.op, Matmul) and tensor.dtype == "float32" and is_matrices


def _is_light(op: Op) -> bool:
    """Whether an op on an operand is cheap enough to be applied as the kernel reads."""
    is_view = is_permutation(op) or isinstance(op, Slice | Split | Crop | Expand)
    return is_view or (op.cheap and op.access is Access.POINTWISE)


def _up_to_softmax(graph: Graph, last: Tensor) -> list[Tensor]:
    """The tensors from the second product's left operand back to a softmax along rows, or none.

    PyTorch's guard against fully masked rows, `where(isnan(p), 0, p)`, may lie among them.
    """
    chain = light_chain(graph, graph[last.sources[0]], lambda op: isinstance(op, Reshaping | Identity))
    softmax = graph[(chain or [last])[-1].sources[0]]
    if not is_private(graph, softmax):
        return []
    if isinstance(softmax.op, Where):
        guard, (test, filler, softmax) = softmax, graph.sources(softmax)
        is_test = test.op == Relation("isnan") and test.sources == (softmax.id,) and is_private(graph, test)
        is_alone = softmax.can_be_elided and len(graph.readers[softmax.id]) == 2 and filler is not softmax
        if not is_test or not is_alone or guard.shape != softmax.shape:
            return []
        chain += [guard, test]
    return [*chain, softmax] if softmax.op == Softmax((len(softmax.shape) - 1,)) else []
