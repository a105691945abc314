"""Passes that keep quantized activations as *codes*, their 8-bit integers, for as long as possible.

Moves and concatenations then copy bytes, and each reader converts as it reads.
"""

from dataclasses import dataclass

from tilery.dsl.filters.blocks import Blocks, Upsample
from tilery.dsl.filters.indexing import Expand, Gather, Slice, Split, Tile, Transpose
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.quantization import CODE_RANGES, Centre, Dequantize, Quantize
from tilery.dsl.filters.reshaping import Concat, Crop, Reshaping
from tilery.dsl.filters.sizes import Filled
from tilery.dsl.operation import Op, Pointwise
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.rebuilding import Rebuilder, becoming
from tilery.schedules.passes.tensor import Tensor

DECODERS = (Dequantize, Centre)
"""The ops that turn codes into floats."""
_MOVES = (Reshaping, Transpose, Slice, Split, Crop, Gather, Expand, Tile, Upsample, Blocks)


@dataclass(frozen=True)
class FlipSign(Pointwise, stored_as="flip_sign"):
    """Converts between int8 and uint8 codes by adding or subtracting 128, which keeps their differences."""

    to: str
    cheap = True

    def dtype(self, *dtypes: str) -> str:
        return self.to

    def scalar(self, *values: Expr) -> Expr:
        return (values[0].astype("int32") ^ 128).astype(self.to)


@dataclass(frozen=True)
class FlippedZero(FlipSign, stored_as="flipped_zero"):
    """What a zero point of 0 becomes, in the shape of the input."""

    def scalar(self, *values: Expr) -> Expr:
        return tensors.constant(128 if self.to == "uint8" else -128, self.to)


def has_codes(graph: Graph) -> bool:
    return any(isinstance(tensor.op, DECODERS) for tensor in graph)


def only_moves(op: Op | None) -> bool:
    """Whether each element of its result is one of its first input's."""
    return isinstance(op, _MOVES) or (isinstance(op, Pad) and op.mode != "constant")


def are_scalars(settings: list[Tensor]) -> bool:
    return all(setting.shape == () for setting in settings)


def unify_signs(graph: Graph, dtype: str) -> Graph:
    """Convert activations' codes to `dtype`, so that the target's instruction reads them in place."""
    if not has_codes(graph):
        return graph
    new = Rebuilder(graph)

    def zero_point(name: str, given: list[Tensor]) -> Tensor:
        zero = given[0] if given else new.share("zero", Filled((), 0.0))
        return new.share(name, FlipSign(dtype) if given else FlippedZero(dtype), zero)

    def flipped(codes: Tensor) -> Tensor:
        name, sources = f"{codes.name}.{dtype}", new.sources(codes)
        if codes.can_be_elided and isinstance(codes.op, Quantize):
            return new.share(name, Quantize(dtype), *sources[:2], zero_point(f"{name}.zero", sources[2:]))
        if codes.can_be_elided and codes.op and only_moves(codes.op):
            return new.share(name, codes.op, flipped(sources[0]), *sources[1:])
        return new.share(name, FlipSign(dtype), codes)

    def rule(tensor: Tensor) -> Tensor:
        if not isinstance(tensor.op, DECODERS) or graph.facts[tensor.id].static:
            return tensor
        codes, *settings = new.sources(tensor)
        if codes.dtype == dtype or codes.dtype not in CODE_RANGES:
            return tensor
        scales = int(isinstance(tensor.op, Dequantize))  # its settings are any scale, then any zero point
        zero = zero_point(f"{tensor.name}.zero", settings[scales:])
        return becoming(tensor, tensor.op, flipped(codes), *settings[:scales], zero)

    return new.run(rule)


def move_codes(graph: Graph) -> Graph:
    """Sink dequantizations below moves, and hoist quantizations above concatenations.

    A quantization that then meets its inverse cancels with it.
    """
    if not has_codes(graph):
        return graph
    new = Rebuilder(graph)

    def codes_of(op: Quantize, values: Tensor, settings: list[Tensor]) -> Tensor | None:
        if not are_scalars(settings) or values.rounds:
            return None
        sources = new.sources(values)
        if isinstance(values.op, Dequantize) and sources[0].dtype == op.to and sources[1:] == settings:
            return sources[0]
        if isinstance(values.op, Concat) and values.can_be_elided and len(graph.readers[values.id]) == 1:
            pieces = [
                codes_of(op, piece, settings) or new.share(f"{piece.name}.codes", op, piece, *settings)
                for piece in sources
            ]
            return new.add(f"{values.name}.codes", values.op, *pieces)
        return None

    def rule(tensor: Tensor) -> Tensor:
        if not tensor.sources or graph.facts[tensor.id].static:
            return tensor
        op, (first, *others) = tensor.op, new.sources(tensor)
        if isinstance(op, Quantize):
            return codes_of(op, first, others) or tensor
        is_decoded = isinstance(first.op, Dequantize) and not first.rounds
        if op and only_moves(op) and is_decoded and dims.volume(tensor.shape) != 0:
            codes, *settings = new.sources(first)
            if are_scalars(settings):
                moved = new.add(f"{tensor.name}.codes", op, codes, *others)
                return becoming(tensor, Dequantize(), moved, *settings)
        return tensor

    return new.run(rule)


def decode_for_each_reader(graph: Graph) -> Graph:
    """Each reader gets a decoder of its own, which then fuses into it, so that only the codes are stored."""
    if not has_codes(graph):
        return graph
    new = Rebuilder(graph)

    def own(source: Tensor) -> Tensor:
        is_shared = source.can_be_elided and len(graph.readers[source.id]) > 1
        if isinstance(source.op, DECODERS) and is_shared and not graph.facts[source.id].static:
            return new.add(source.name, source.op, *new.sources(source))
        return source

    def rule(tensor: Tensor) -> Tensor:
        copies = {source.id: own(source).id for source in dict.fromkeys(new.sources(tensor))}
        return tensor.reading(copies)

    return new.run(rule)
