"""Taking custom kernels apart, so that the products and convolutions in them run as the built-in ones do."""

from dataclasses import replace

from tilery.dsl.errors import compiling
from tilery.dsl.filters.custom import Compute
from tilery.dsl.filters.reshaping import Identity
from tilery.schedules.passes.custom.pieces import Pieces
from tilery.schedules.passes.custom.products import lifted
from tilery.schedules.passes.graph import Graph, Maker
from tilery.schedules.passes.tensor import Tensor


def lift_products(graph: Graph) -> Graph:
    """Replace the matrix products and convolutions in custom kernels with the built-in ops.

    What is left of a kernel becomes a pointwise op if it is one, and then fuses like any other.
    """
    maker, changed = Maker(graph), {}
    for tensor in graph:
        if isinstance(tensor.op, Compute) and not tensor.op.schedule:
            with compiling(f"{tensor.op.kind} {tensor.name!r}"):
                changed[tensor.id] = _taken_apart(Pieces(graph, maker, tensor, tensor.op))
    return graph.having(new for t in graph for new in changed.get(t.id, [t])) if changed else graph


def _taken_apart(pieces: Pieces) -> list[Tensor]:
    """The tensors that replace a kernel's. The last one keeps its identity."""
    node, last = pieces.node, max(pieces.stages)
    for number in pieces.stages:
        if product := lifted(pieces, number):
            pieces.stored[number] = product
    if not pieces.made and pieces.as_pointwise(*pieces.stages[last]) is None:
        return [node]
    result = pieces.tensor(last)
    if not pieces.made or result is not pieces.made[-1]:
        result = pieces.emit(Identity(), result)
    whole = replace(node, op=result.op, sources=result.sources, plain_sums=result.plain_sums)
    return [*pieces.made[:-1], replace(whole, varies=node.varies or result.varies)]
