"""Convolutions, their gradients, dense layers and matrix products, each seen as batches of matrix products.

No matrix is ever stored: each says where in the kernel's operands an element comes from.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from tilery.dsl.filters.convolution import Conv, ConvTranspose, ConvWeightGradient
from tilery.dsl.filters.dense import Dense
from tilery.dsl.filters.matrices import GramMatrix, Matmul
from tilery.dsl.filters.window import Window
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, ceil_div
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common.kernel import Declined
from tilery.schedules.common.packing import PackPanels
from tilery.schedules.definition import Definition
from tilery.schedules.gpu.kernel import QUAD, Kernel
from tilery.schedules.gpu.weights import Weight, weight_type_for

Place: TypeAlias = tuple[list[Expr], Index]
"""The conditions under which an element exists, and its index. They never depend on a channel."""


@dataclass(frozen=True)
class Factor:
    """One side of a product.

    Attributes:
        locate: From a batch, a row or column, and a position in the depth, to an element. One that does
            not exist is zero.
        read: The element at such an index.
        along_depth: Whether neighbours in memory follow the depth, rather than the rows or columns.
    """

    outer: Shape
    locate: Callable[[Index, Index, Index], Place]
    read: Callable[[Kernel, Index], Expr]
    along_depth: bool


@dataclass(frozen=True)
class Product:
    """A batch of matrix products. The batch, the rows, the columns and the depth may each span several axes.

    Attributes:
        place: From a batch, a row and a column to the output.
        weight: What the right factor reads, if that is packed.
        weight_column: From a batch and a column to the column of that weight.
    """

    batch: Shape
    columns: Shape
    depth: Shape
    left: Factor
    right: Factor
    place: Callable[[Index, Index, Index], Place]
    along_columns: bool
    weight: Weight | None = None
    weight_column: Callable[[Index, Index], Index] = lambda batch, column: (
        *(batch[:1] or (tensors.size(0),)),
        *column,
    )

    @property
    def rows(self) -> Shape:
        return self.left.outer


def product_of(definition: Definition) -> Product:
    anchor = definition.anchor
    if anchor is None or type(anchor.op) not in _BY_OP:
        raise Declined("it is no convolution or matrix product")
    shapes = [definition.shape_at(source) for source in anchor.sources[:2]]
    if any(0 in shape for shape in (*shapes, anchor.shape)):
        raise Declined("it is empty")
    if isinstance(anchor.op, Matmul) and any(tensor.dtype != "float32" for tensor in definition.inputs):
        raise Declined("it is not all floating-point")
    return _BY_OP[type(anchor.op)](definition, anchor.op, anchor.shape, *shapes)


def _source(number: int) -> Callable[[Kernel, Index], Expr]:
    return lambda kernel, index: kernel.read(kernel.source(number), index)


def _packed(
    definition: Definition, groups: int, locate: Callable[[Index, Index], Place], transposed: bool = False
) -> tuple[Factor, Weight]:
    """The right factor for a weight that is packed as (groups, *taps, input channels, output channels).

    `locate` gives the index on all axes but the last.
    """
    weight, layer = definition.shape_at(definition.weight), definition.anchor
    assert layer is not None
    if dims.fixed(weight) is None:
        raise Declined("its weight has an open size")
    channels = dims.typical(weight[1] if transposed else weight[0] // groups)
    packing = PackPanels(ceil_div(channels, QUAD) * QUAD, groups, transposed)
    packed = Weight.packed(definition, (packing,), (0, -1), weight_type_for(definition, layer))

    def place(batch: Index, column: Index, k: Index) -> Place:
        conditions, index = locate(batch, k)
        return conditions, (*index, *column)

    def read(kernel: Kernel, index: Index) -> Expr:
        return packed.operand(kernel, (index[0], tensors.size(0), *index[1:]))  # there is one panel

    return Factor((packing.width,), place, read, along_depth=False), packed


def _under_window(window: Window, x: Shape, n: Expr, channel: Expr, at: Index, taps: Index) -> Place:
    """The input element that one tap reads for the output pixel `at`."""
    conditions, source = [], []
    axes = zip(at, taps, window.stride, window.dilation, window.pads(x[2:]), x[2:], strict=True)
    for i, tap, stride, dilation, pad, size in axes:
        source.append(i * stride + tap * dilation - tensors.size(pad[0]))
        conditions += [] if pad == (0, 0) else [tensors.within(source[-1], size)]
    return conditions, (n, channel, *source)


def _convolution(definition: Definition, op: Conv, out: Shape, x: Shape, weight: Shape) -> Product:
    channels = out[1] // op.groups
    right, packed = _packed(definition, op.groups, lambda batch, k: ([], (*batch, *k)))

    def locate(batch: Index, row: Index, k: Index) -> Place:
        return _under_window(
            op.window, x, row[0], batch[0] * tensors.size(weight[1]) + k[-1], row[1:], k[:-1]
        )

    return Product(
        (op.groups,),
        (channels,),
        (*op.window.kernel, weight[1]),
        Factor((out[0], *out[2:]), locate, _source(0), along_depth=True),
        right,
        lambda batch, row, column: ([], (row[0], batch[0] * tensors.size(channels) + column[0], *row[1:])),
        definition.output.is_contiguous_along(1),
        packed,
    )


def _transposed(definition: Definition, op: ConvTranspose, out: Shape, x: Shape, weight: Shape) -> Product:
    """A transposed convolution.

    Each position within the stride is a product with just the taps that reach it.
    """
    window, depth, channels = op.window, weight[0] // op.groups, weight[1]
    phases = [s if d == 1 else 1 for s, d in zip(window.stride, window.dilation, strict=True)]
    pads = [pad[0] for pad in op.pads(x[2:])]
    firsts = [pad // count for pad, count in zip(pads, phases, strict=True)]
    cells = [(size - 1 + pads[a]) // phases[a] - firsts[a] + 1 for a, size in enumerate(out[2:])]

    def taps(batch: Index, k: Index) -> Place:
        found = [phase + step * count for phase, step, count in zip(batch[1:], k, phases, strict=False)]
        ragged = zip(found, window.kernel, phases, strict=True)
        return [tap < size for tap, size, count in ragged if size % count], (batch[0], *found, k[-1])

    def locate(batch: Index, row: Index, k: Index) -> Place:
        conditions, source = taps(batch, k)[0], []
        for a, stride in enumerate(window.stride):
            at = row[1 + a] + tensors.size(firsts[a]) - k[a] * window.dilation[a]
            if phases[a] != stride:
                conditions.append(at % stride == 0)
                at = at // stride
            conditions.append(tensors.within(at, x[2 + a]))
            source.append(at)
        return conditions, (row[0], batch[0] * tensors.size(depth) + k[-1], *source)

    def place(batch: Index, row: Index, column: Index) -> Place:
        at = [
            (row[1 + a] + tensors.size(firsts[a])) * count + batch[1 + a] - tensors.size(pads[a])
            for a, count in enumerate(phases)
        ]
        channel = batch[0] * tensors.size(channels) + column[0]
        return list(map(tensors.within, at, out[2:])), (row[0], channel, *at)

    right, packed = _packed(definition, op.groups, taps, transposed=True)
    return Product(
        (op.groups, *phases),
        (channels,),
        (*map(ceil_div, window.kernel, phases), depth),
        Factor((out[0], *cells), locate, _source(0), along_depth=True),
        right,
        place,
        definition.output.is_contiguous_along(1),
        packed,
    )


def _weight_gradient(_: Definition, op: ConvWeightGradient, out: Shape, x: Shape, incoming: Shape) -> Product:
    channels, columns = out[0] // op.groups, (*out[2:], out[1])

    def channel(batch: Index, row: Index) -> Expr:
        return batch[0] * tensors.size(channels) + row[0]

    def locate(batch: Index, column: Index, k: Index) -> Place:
        return _under_window(
            op.window, x, k[0], batch[0] * tensors.size(out[1]) + column[-1], k[1:], column[:-1]
        )

    return Product(
        (op.groups,),
        columns,
        (incoming[0], *incoming[2:]),
        Factor((channels,), lambda b, row, k: ([], (k[0], channel(b, row), *k[1:])), _source(1), False),
        Factor(columns, locate, _source(0), along_depth=False),
        lambda batch, row, column: ([], (channel(batch, row), column[-1], *column[:-1])),
        along_columns=True,
    )


def _dense(definition: Definition, op: Dense, out: Shape, x: Shape, weight: Shape) -> Product:
    right, packed = _packed(definition, 1, lambda batch, k: ([], (tensors.size(0), *k)))
    left = Factor(out[:-1], lambda batch, row, k: ([], (*row, *k)), _source(0), along_depth=True)
    return Product(
        (), out[-1:], weight[1:], left, right, lambda _, row, column: ([], (*row, *column)), True, packed
    )


def _matmul(_: Definition, op: Matmul, out: Shape, a: Shape, b: Shape) -> Product:
    if min(len(a), len(b)) < 2:
        raise Declined("one side is a vector")

    def broadcast(number: int) -> Callable[[Kernel, Index], Expr]:
        return lambda kernel, index: _source(number)(kernel, kernel.source(number).broadcast_index(index))

    return Product(
        out[:-2],
        out[-1:],
        a[-1:],
        Factor(out[-2:-1], lambda batch, row, k: ([], (*batch, *row, *k)), broadcast(0), along_depth=True),
        Factor(out[-1:], lambda batch, column, k: ([], (*batch, *k, *column)), broadcast(1), False),
        lambda batch, row, column: ([], (*batch, *row, *column)),
        along_columns=True,
    )


def _gram(definition: Definition, op: GramMatrix, out: Shape, x: Shape) -> Product:
    along_pixels = not definition.inputs[0].is_contiguous_along(1)
    side = Factor(x[1:2], lambda batch, row, k: ([], (*batch, *row, *k)), _source(0), along_pixels)
    return Product(x[:1], x[1:2], x[2:], side, side, lambda n, row, column: ([], (*n, *row, *column)), True)


_BY_OP: dict[type, Callable[..., Product]] = {
    Conv: _convolution,
    ConvTranspose: _transposed,
    ConvWeightGradient: _weight_gradient,
    Dense: _dense,
    Matmul: _matmul,
    GramMatrix: _gram,
}
