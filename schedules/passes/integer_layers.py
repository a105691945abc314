"""Layers of dequantized operands become products of whole numbers, whose sums are scaled afterwards."""

from dataclasses import dataclass, replace

from tilery.dsl.filters.arithmetic import Divide, Multiply
from tilery.dsl.filters.blocks import Upsample
from tilery.dsl.filters.convolution import Conv, ConvTranspose
from tilery.dsl.filters.indexing import Transpose
from tilery.dsl.filters.matrices import Matmul
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.quantization import CODE_RANGES, Centre, Dequantize, Quantize, clamped, saturated
from tilery.dsl.filters.reshaping import Identity, Reshape
from tilery.dsl.filters.weighted import Weighted
from tilery.dsl.operation import Pointwise
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr
from tilery.schedules.arithmetic import Arithmetic
from tilery.schedules.passes.codes import DECODERS, are_scalars, has_codes, only_moves
from tilery.schedules.passes.fusion import decoders
from tilery.schedules.passes.graph import Graph
from tilery.schedules.passes.rebuilding import Rebuilder, becoming
from tilery.schedules.passes.tensor import Id, Tensor
from tilery.schedules.tensor_type import TensorType

MOST_TERMS = (2**31 - 1) // 255**2
"""The longest sum of products of centred codes that cannot overflow int32.

A longer one is taken in float32.
"""
_SWAP = Transpose((1, 0))


class Rescale(Pointwise, stored_as="rescale"):
    """`sums * scale + bias`."""

    def scalar(self, *values: Expr) -> Expr:
        return sum(values[2:], values[0] * values[1])


@dataclass(frozen=True)
class Saturate(Pointwise, stored_as="saturate"):
    """`Quantize` with a scale of 1, and so with no division."""

    to: str

    def dtype(self, *dtypes: str) -> str:
        return self.to

    def scalar(self, *values: Expr) -> Expr:
        return saturated(values[0], self.to, *values[1:])


@dataclass(frozen=True)
class Snap(Pointwise, stored_as="snap"):
    """A fake quantization: `Quantize` or `Saturate` and then `Centre`, all in float32."""

    to: str
    divides: bool

    def dtype(self, *dtypes: str) -> str:
        return "float32"

    def scalar(self, *values: Expr) -> Expr:
        value = tensors.ratio(*values[:2]) if self.divides else values[0]
        return tirx.round(clamped(value, self.to, *values[1 + self.divides :]))


def scale_after_summing(graph: Graph, any_input: bool = False) -> Graph:
    """Rewrite `layer(dequantize(x), dequantize(w))` as the layer of centred codes, and then a rescaling.

    With `any_input` it also applies where only the weight is dequantized.
    """
    if not has_codes(graph):
        return graph
    new = Rebuilder(graph)

    def decoded(values: Tensor) -> list[Tensor] | None:
        """The codes, the scale and any zero point."""
        if not isinstance(values.op, Dequantize) or values.rounds:
            return None
        found = new.sources(values)
        return found if found[0].dtype in CODE_RANGES and found[0].shape == values.shape else None

    def centred(codes: Tensor, zero: list[Tensor]) -> Tensor:
        """Padding and upsampling come last, where the convolution rules look for them."""
        is_copy = isinstance(codes.op, Pad | Upsample) and only_moves(codes.op)
        if codes.op and is_copy and codes.can_be_elided and are_scalars(zero):
            return new.add(codes.name, codes.op, centred(new.sources(codes)[0], zero))
        return new.add(f"{codes.name}.centred", Centre(), codes, *zero)

    def layer(tensor: Tensor, op: Weighted) -> Tensor:
        x, weight, *bias = new.sources(tensor)
        is_swapped = weight.op == _SWAP
        inputs, weights = decoded(x), decoded(new.sources(weight)[0] if is_swapped else weight)
        inputs = inputs if inputs and are_scalars(inputs[1:]) else None
        if not weights or not (inputs or (any_input and graph.facts[tensor.sources[1]].static)):
            return tensor
        rank, channels = len(weight.shape), tensor.shape[op.channel_axis]
        axis = int(is_swapped != isinstance(op, ConvTranspose))
        scales = (1,) * (rank - len(weights[1].shape)) + weights[1].shape
        if dims.volume(scales) != 1 and not dims.volume(scales) == scales[axis] == channels:
            return tensor
        matrix = new.share(f"{weight.name}.centred", Centre(), weights[0], *weights[2:])
        matrix = new.share(f"{weight.name}.centred", _SWAP, matrix) if is_swapped else matrix
        sums = new.add(f"{tensor.name}.sums", op, centred(inputs[0], inputs[2:]) if inputs else x, matrix)
        new.tensors[sums.id] = replace(sums, plain_sums=tensor.plain_sums, varies=tensor.varies)
        along_channels = Reshape((-1, *(1,) * (len(tensor.shape[op.channel_axis :]) - 1)))
        scale = new.add(f"{tensor.name}.scale", Multiply(), weights[1], inputs[1]) if inputs else weights[1]
        factors = (new.add(factor.name, along_channels, factor) for factor in (scale, *bias))
        return becoming(tensor, Rescale(), sums, *factors)

    def product(tensor: Tensor) -> Tensor:
        a, b = map(decoded, new.sources(tensor))
        if not a or not b or not are_scalars([*a[1:], *b[1:]]):
            return tensor
        operands = (new.add(f"{q.name}.centred", Centre(), q, *zero) for q, _, *zero in (a, b))
        sums = new.add(f"{tensor.name}.sums", Matmul(), *operands)
        return becoming(tensor, Rescale(), sums, new.add(f"{tensor.name}.scale", Multiply(), a[1], b[1]))

    def requantized(tensor: Tensor, op: Quantize) -> Tensor:
        values, scale, *zero = new.sources(tensor)
        is_private = values.can_be_elided and len(graph.readers.get(values.id, ())) == 1
        if not isinstance(values.op, Rescale) or not is_private or not are_scalars([scale]):
            return tensor
        sums, *factors = new.sources(values)
        divided = (new.add(factor.name, Divide(), factor, scale) for factor in factors)
        rescaled = new.add(values.name, Rescale(), sums, *divided)
        # Nothing can read it, and with its record the profile still names the layer.
        new.tensors[rescaled.id] = replace(rescaled, record=values.record)
        return becoming(tensor, Saturate(op.to), rescaled, *zero)

    def rule(tensor: Tensor) -> Tensor:
        match tensor.op:
            case Weighted() as op if not graph.facts[tensor.id].static:
                return layer(tensor, op)
            case Matmul() if not graph.facts[tensor.id].static:
                return product(tensor)
            case Quantize() as op:
                return requantized(tensor, op)
        return tensor

    return new.run(rule)


def _centring(graph: Graph, operand: Tensor) -> Tensor | None:
    """The `Centre` whose values the operand holds, with at most zeros added."""
    while isinstance(operand.op, Transpose | Upsample | Pad) and not getattr(operand.op, "value", 0):
        operand = graph[operand.sources[0]]
    return operand if isinstance(operand.op, Centre) else None


def _zero_point_varies(graph: Graph, layer: Tensor, centre: Tensor) -> bool:
    """Whether it may differ between the weights of one output, which could then span more than a byte."""
    zero, weight = graph.sources(centre)[1:], graph[layer.sources[1]]
    if are_scalars(zero):
        return False
    is_swapped = weight.op == _SWAP and weight.sources[0] == centre.id
    sizes = (1,) * (len(centre.shape) - len(zero[0].shape)) + zero[0].shape
    axis = int(is_swapped != isinstance(layer.op, ConvTranspose))
    return not (is_swapped or weight.id == centre.id) or dims.volume(sizes) != sizes[axis]


def integer_arithmetic(graph: Graph, product: Tensor, fused: bool, any_input: bool) -> Arithmetic | None:
    """The arithmetic that a product's quantized operands allow, or None if they are not quantized.

    Both must be centred codes, or with `any_input` just the weight.
    """
    x, weight = (_centring(graph, operand) for operand in graph.sources(product)[:2])
    if any_input and x is None and weight and isinstance(product.op, Weighted):
        return None if _zero_point_varies(graph, product, weight) else Arithmetic.CODED_WEIGHT
    if x is None or weight is None:
        return None
    if isinstance(product.op, Matmul):  # its rule adds up short runs as floats
        return Arithmetic.CENTRED
    shape = graph[product.sources[1]].shape
    terms = dims.volume((shape[0], *shape[2:]) if isinstance(product.op, ConvTranspose) else shape[1:])
    if not dims.below(terms, MOST_TERMS + 1) or _zero_point_varies(graph, product, weight):
        return Arithmetic.FLOAT32
    is_symmetric = len(weight.sources) == 1 and graph[weight.sources[0]].dtype == "int8"
    is_depthwise = isinstance(product.op, Conv) and product.op.groups > 1 and shape[1] == 1
    is_plain = (
        is_symmetric
        and not is_depthwise
        and graph.facts[weight.id].static
        and are_scalars(graph.sources(x)[1:])
    )
    # The kernel can find the zero point only if it centres the codes itself.
    is_claimed = fused and x in decoders(graph, product)
    if not (is_plain and is_claimed):
        return Arithmetic.CENTRED
    return Arithmetic.PAIRED_BYTES if _has_small_pairs(graph, product, weight) else Arithmetic.BYTES


def _has_small_pairs(graph: Graph, layer: Tensor, centre: Tensor) -> bool:
    """Whether its weights are a constant's codes, whose pairs along the layer's input channels are small."""
    codes, weight = graph[centre.sources[0]], graph[layer.sources[1]]
    is_swapped = weight.op == _SWAP and weight.sources[0] == centre.id
    if codes.op or not codes.record or codes.shape != centre.shape or not (is_swapped or weight is centre):
        return False
    if isinstance(layer.op, ConvTranspose):  # whose groups could each begin in the middle of a pair
        return layer.op.groups == 1 and 0 in codes.record.paired_axes
    return (0 if is_swapped else 1) in codes.record.paired_axes


def skip_unstored_codes(graph: Graph) -> Graph:
    """Replace each quantization whose codes never leave their region with a rounding in float32."""
    changed: dict[Id, Tensor] = {}
    for region in graph.regions if has_codes(graph) else ():
        members = [graph[id] for id in region.members]
        needed = {t.id for layer in members if layer.arithmetic.has_bytes for t in decoders(graph, layer)}
        for codes in members:
            if not isinstance(codes.op, Quantize | Saturate) or codes.id in region.results:
                continue
            divides, readers = isinstance(codes.op, Quantize), graph.readers[codes.id]
            zero = codes.sources[1 + divides :]
            if all(
                t.id not in needed and t.sources[0] == codes.id and _zero_point(t) == zero for t in readers
            ):
                kind = TensorType(codes.shape, "float32")
                changed[codes.id] = replace(codes, op=Snap(codes.op.to, divides), type=kind)
                for reader in readers:
                    op, count = (Multiply(), 2) if isinstance(reader.op, Dequantize) else (Identity(), 1)
                    changed[reader.id] = replace(reader, op=op, sources=reader.sources[:count])
    return graph.having(changed.get(tensor.id, tensor) for tensor in graph) if changed else graph


def _zero_point(tensor: Tensor) -> tuple[Id, ...] | None:
    """The id of a decoder's zero point, as a tuple that is empty if it has none. None for any other op."""
    return (
        tensor.sources[1 + isinstance(tensor.op, Dequantize) :] if isinstance(tensor.op, DECODERS) else None
    )
