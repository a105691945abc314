"""Rewrites of convolutions into cheaper ones."""

from dataclasses import replace

from tilery.dsl.filters.arithmetic import Add
from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.convolution import Conv, ConvTranspose, ReversedWeight
from tilery.dsl.filters.reshaping import Concat, Crop
from tilery.dsl.filters.resizing import Resize
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.chains import is_private
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.patterns import Emit, Match, Pattern, Replacement, Rewrite, applied, one_of
from tilery.schedules.passes.tensor import Tensor

LEAST_CHANNELS = 32
"""The fewest input channels for which a 1×1 convolution is moved.

With fewer, it costs no more than the passes over its result that splitting it adds.
"""
USUAL_SIDE = 512
"""What an open size is taken to be, to tell whether a resize enlarges."""


def _layer(kind: type[Op]) -> Pattern:
    return one_of(*(applied(kind, "x", "weight", *bias, same_op="op") for bias in ((), ("bias",))))


def _as_convolution(match: Match, emit: Emit) -> Replacement:
    """A transposed convolution of stride 1 is a plain one with a mirrored weight, which has more rules."""
    op, (x, weight, *bias) = match["op"], match.graph.sources(match.root)
    axes = zip(op.window.span, op.pads(x.shape[2:]), op.output_padding, strict=True)
    pads = [(span - 1 - before, span - 1 - after + extra) for span, (before, after), extra in axes]
    mirrored = emit("mirrored", ReversedWeight(op.groups), weight)
    return Conv(op.window.with_pads(pads), op.groups), (x, mirrored, *bias)


def _pieces(match: Match) -> list[Tensor]:
    """The inputs of the concatenation that the layer reads, or else just its input."""
    x = match["x"]
    return match.graph.sources(x) if x.op == Concat(1) and is_private(match.graph, x) else [x]


def _for_any_channels(op: Op | None) -> Op | None:
    """If `op` is a linear resampling, the same op for any number of channels, and otherwise None.

    ONNX's Resize may state the number of channels, which the convolution changes.
    """
    if isinstance(op, Resize) and not op.region and all(scale in (None, (1, 1)) for scale in op.scales[:2]):
        return replace(op, sizes=(None, None, *op.sizes[2:]))
    return op if isinstance(op, Upsample) else None


def _is_enlarged(graph: Graph, piece: Tensor, outputs: int) -> bool:
    """Whether it is an image enlarged by a linear map, and the layer's share of it is cheaper before that."""
    if not _for_any_channels(piece.op) or not is_private(graph, piece):
        return False
    old, new = graph[piece.sources[0]].shape, piece.shape
    growth = dims.substitute(dims.volume(new[2:]) - 2 * dims.volume(old[2:]), lambda _: USUAL_SIDE)
    is_wide = dims.below(max(LEAST_CHANNELS, outputs // 2) - 1, new[1])
    return old[:2] == new[:2] and is_wide and dims.below(-1, growth)


def _reads_enlarged(match: Match) -> bool:
    """Whether the match is a 1×1 convolution, part of whose input is worth convolving before a resize."""
    op, weight, shape = match["op"], match["weight"], match.root.shape
    is_pointwise = op.groups == 1 and {*op.window.kernel, *op.window.stride} == {1}
    if not is_pointwise or any(pad != (0, 0) for pad in op.window.pads(shape[2:])) or 0 in shape:
        return False
    channels = dims.fixed((shape[1], *(piece.shape[1] for piece in _pieces(match))))
    if channels is None or 0 in channels or not match.graph.facts[weight.id].static:
        return False
    return any(_is_enlarged(match.graph, piece, channels[0]) for piece in _pieces(match))


def _before_enlarging(match: Match, emit: Emit) -> Replacement:
    """A 1×1 convolution commutes with resizing, and over a concatenation it is a sum of one for each piece.

    The heads of segmentation networks join large images in this way, which then need not exist.
    """
    graph, pieces, outputs = match.graph, _pieces(match), dims.typical(match.root.shape[1])
    bias, terms = graph.sources(match.root)[2:], list[Replacement]()
    for piece, start in zip(pieces, Concat(1).starts(*(piece.shape for piece in pieces)), strict=True):
        weights = [emit("weight", Crop(1, start, piece.shape[1]), match["weight"]), *([] if terms else bias)]
        if (enlarging := _for_any_channels(piece.op)) and _is_enlarged(graph, piece, outputs):
            terms.append((enlarging, (emit("conv", match["op"], graph[piece.sources[0]], *weights),)))
        else:
            terms.append((match["op"], (piece, *weights)))
    op, sources = terms[0]
    for term, operands in terms[1:]:
        so_far = emit(op.kind, op, *sources)
        op, sources = Add(), (so_far, emit(term.kind, term, *operands))
    return op, sources


CONVOLUTIONS = (
    Rewrite(_layer(ConvTranspose), _as_convolution, lambda match: max(match["op"].window.stride) == 1),
    Rewrite(_layer(Conv), _before_enlarging, _reads_enlarged),
)
