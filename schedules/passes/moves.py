"""Rewrites that shorten the moves which exporters write: no-ops, rolls, and chains of reshapes."""

import contextlib
import itertools
from dataclasses import dataclass

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.indexing import Expand, Slice, Transpose
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.reshaping import Concat, Reshape, Reshaping
from tilery.dsl.operation import Op
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.patterns import Emit, Match, Replacement, Rewrite, applied, one_of
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.permutations import Roll, exact_quotient


def _moves_nothing(match: Match) -> bool:
    op = match.root.op
    if isinstance(op, Pad):
        return all(pad == (0, 0) for pad in op.pads)
    is_forward = not isinstance(op, Slice) or all(step == 1 for *_, step in op.ranges)
    return is_forward and match.root.shape == match["x"].shape


def _roll_of(match: Match) -> Roll | None:
    """The roll that the match is, if its two slices are the end and then the beginning of one axis."""
    concat, shape = match["concat"], match["x"].shape
    start, size = match["head"].shape[concat.axis], shape[concat.axis]
    if match.root.shape != shape or not isinstance(start, int) or not isinstance(size, int):
        return None
    slices = match["tail"].op, match["head"].op
    firsts = [op.first_and_count(concat.axis, size)[0] for op in slices]
    is_forward = all(step == 1 for op in slices for *_, step in op.ranges)
    return Roll(concat.axis, start) if is_forward and firsts == [start, 0] else None


def _roll(match: Match, _: Emit) -> Replacement:
    roll = _roll_of(match)
    assert roll is not None
    return roll, (match["x"],)


def _is_undone(match: Match) -> bool:
    """Whether the outer transposition is the inverse of the inner one."""
    inner, outer = match["inner"].order, match["outer"].order
    return all(inner[axis] == position for position, axis in enumerate(outer))


def _is_transposed_product(match: Match) -> bool:
    """Whether the match is (aᵀ b)ᵀ, which as bᵀ a has no result to transpose.

    An imported dense layer's gradient has this form.
    """
    ops, ranks = (match["inner"], match["outer"]), {len(match[name].shape) for name in "ab"}
    return ops == (Transpose((1, 0)),) * 2 and ranks == {2} and match.is_exclusive


SPELLED_OUT = (
    Rewrite(
        applied(Transpose, applied(Transpose, "x", same_op="inner"), same_op="outer"),
        lambda match, _: (Reshape(match.root.shape), (match["x"],)),
        lambda match: _is_undone(match) and 0 not in match.root.shape,
    ),
    Rewrite(
        applied(Transpose, applied(Matmul(), applied(Transpose, "a", same_op="inner"), "b"), same_op="outer"),
        lambda match, emit: (Matmul(), (emit("transpose", match["outer"], match["b"]), match["a"])),
        _is_transposed_product,
    ),
    Rewrite(
        one_of(applied(Pad, "x"), applied(Slice, "x"), applied(Expand, "x")),
        lambda match, _: (Reshape(match.root.shape), (match["x"],)),
        lambda match: _moves_nothing(match) and 0 not in match.root.shape,
    ),
    Rewrite(
        applied(Concat, applied(Slice, "x", name="tail"), applied(Slice, "x", name="head"), same_op="concat"),
        _roll,
        lambda match: _roll_of(match) is not None,
    ),
)


@dataclass(eq=False)
class _Factor:
    """A factor of an axis, which no reshape in a chain divides."""

    size: Size


class _Factors:
    """A chain of reshapes and transpositions, as one reordering of the factors of its source's axes."""

    def __init__(self, shape: Shape) -> None:
        self.axes = [[_Factor(size)] * (size != 1) for size in shape]
        self.in_source = self.in_result

    @property
    def in_result(self) -> list[_Factor]:
        return [*itertools.chain(*self.axes)]

    def transpose(self, order: tuple[int, ...]) -> None:
        self.axes = [self.axes[axis] for axis in order]

    def reshape(self, shape: Shape) -> bool:
        """Regroup the factors into `shape`, splitting some.

        False if an axis ends inside one that it does not divide.
        """
        waiting, self.axes = self.in_result, [[] for _ in shape]
        for axis, missing in zip(self.axes, shape, strict=True):
            while missing != 1 and waiting:
                factor = waiting[0]
                if (rest := exact_quotient(missing, factor.size)) is not None:
                    axis.append(waiting.pop(0))
                    missing = rest
                elif (rest := exact_quotient(factor.size, missing)) is not None:
                    axis.append(_Factor(missing))
                    self.in_source.insert(self.in_source.index(factor), axis[-1])
                    factor.size, missing = rest, 1
                else:
                    return False
            if missing != 1:
                return False
        return not waiting

    def ops(self, source: Shape, result: Shape) -> list[Op]:
        """The ops that do the same as the chain: at most a reshape, a transposition and another reshape."""
        order = tuple(map(self.in_source.index, self.in_result))
        if order == tuple(sorted(order)):
            return [Reshape(result)]
        split, moved = (tuple(f.size for f in factors) for factors in (self.in_source, self.in_result))
        return [
            *[Reshape(split)] * (split != source),
            Transpose(order),
            *[Reshape(result)] * (moved != result),
        ]


def _is_link(graph: Graph, tensor: Tensor) -> bool:
    """Whether it is a reshape or a transposition that only another one reads."""
    ops = [tensor.op, *(reader.op for reader in graph.readers[tensor.id])]
    return tensor.can_be_elided and len(ops) == 2 and all(isinstance(op, Reshaping | Transpose) for op in ops)


def _shortened(match: Match) -> tuple[Tensor, list[Op]] | None:
    """The source of the chain that ends at the root, and fewer ops that do the same."""
    graph, chain = match.graph, [match.root]
    if _is_link(graph, match.root) or 0 in match.root.shape:
        return None
    while _is_link(graph, source := graph[chain[0].sources[0]]):
        chain.insert(0, source)
    factors = _Factors(source.shape)
    with contextlib.suppress(UnsupportedError):  # sizes too involved to divide
        for tensor in chain:
            if isinstance(tensor.op, Transpose):
                factors.transpose(tensor.op.order)
            elif not factors.reshape(tensor.shape):
                return None
        if len(ops := factors.ops(source.shape, match.root.shape)) < len(chain):
            return source, ops
    return None


def _shorten(match: Match, emit: Emit) -> Replacement:
    found = _shortened(match)
    assert found is not None
    source, (*first, last) = found
    for op in first:
        source = emit(op.kind, op, source)
    return last, (source,)


CHAINS = (
    Rewrite(
        one_of(applied(Reshaping, "x"), applied(Transpose, "x")),
        _shorten,
        lambda match: _is_link(match.graph, match["x"]) and _shortened(match) is not None,
    ),
)


def bypass_empty_reshapes(graph: Graph) -> Graph:
    """The readers of a reshape to the same shape read its source."""
    origins: dict[Id, Id] = {}
    tensors = []
    for tensor in graph:
        tensor = tensor.reading(origins)
        is_empty = isinstance(tensor.op, Reshaping) and tensor.shape == graph[tensor.sources[0]].shape
        if is_empty and tensor.can_be_elided and tensor.id not in graph.visible:
            origins[tensor.id] = tensor.sources[0]
        else:
            tensors.append(tensor)
    return graph.having(tensors) if origins else graph
