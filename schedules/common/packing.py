"""Weight packing: the ops that rearrange and convert a weight to the form in which a kernel reads it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from tvm import tirx

from tilery.dsl.operation import Move
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common import loops
from tilery.schedules.common.loops import Buffer

WORD_BYTES = 4


@dataclass(frozen=True)
class OperandType:
    """The type in which an instruction takes one of its operands.

    Attributes:
        name: A tensor that is stored in the encoding of this name needs no conversion.
        dtype: The TIR type of an element. A type that TIR cannot compute in is carried as an integer.
        convert: From a float32 to an element.
    """

    name: str
    dtype: str
    convert: Callable[[Expr], Expr] = field(repr=False)

    @property
    def bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        loops.store(buffer, index, self.convert(value))


FLOAT32 = OperandType("float32", "float32", lambda value: value)


def group_channels(weight: Shape, groups: int, transposed: bool) -> tuple[dims.Size, dims.Size]:
    """Outputs and inputs of one group."""
    split = weight[0] // groups
    return (weight[1], split) if transposed else (split, weight[1])


@dataclass(frozen=True)
class PackPanels(Move, stored_as="pack_panels"):
    """To (groups, panels, *taps, input channels, width): a panel holds `width` output channels.

    A group's last panel is padded with zeros.
    """

    width: int
    groups: int = 1
    transposed: bool = False
    """Whether the weight starts with its input channels, as a transposed convolution's does."""

    def shape(self, *shapes: Shape) -> Shape:
        outputs, inputs = group_channels(shapes[0], self.groups, self.transposed)
        return (self.groups, dims.ceil_div(outputs, self.width), *shapes[0][2:], inputs, self.width)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,) = inputs
        outputs, depth = group_channels(weight.shape, self.groups, self.transposed)

        def element(index: Index) -> Expr:
            group, panel, *taps, channel, lane = index
            out = panel * self.width + lane
            ragged = outputs % self.width != 0
            at = tensors.clamp(out, outputs) if ragged else out
            front = (group * depth + channel, at) if self.transposed else (group * outputs + at, channel)
            value = weight[(*front, *taps)]
            return tensors.select(out < outputs, value, 0) if ragged else value

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class PackDepth(Move, stored_as="pack_depth"):
    """To (*taps, vectors, output channels, lanes): a vector holds input channels, padded with zeros."""

    lanes: int

    def shape(self, *shapes: Shape) -> Shape:
        outputs, depth, *taps = shapes[0]
        return (*taps, dims.ceil_div(depth, self.lanes), outputs, self.lanes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,) = inputs

        def element(index: Index) -> Expr:
            *taps, vector, out, lane = index
            channel, depth = vector * self.lanes + lane, weight.shape[1]
            return tensors.select(channel < depth, weight[(out, tensors.clamp(channel, depth), *taps)], 0)

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class InterleaveDepth(Move, stored_as="interleave_depth"):
    """From (..., rows, width) to (..., steps, width × depth), for an instruction that takes `depth` rows.

    Each column's values for one step lie side by side. The last step is padded with zeros.
    """

    depth: int

    def shape(self, *shapes: Shape) -> Shape:
        *outer, rows, width = shapes[0]
        return (*outer, dims.ceil_div(rows, self.depth), width * self.depth)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (panels,) = inputs

        def element(index: Index) -> Expr:
            *outer, step, position = index
            column, within = tensors.divide(position, self.depth)
            row, rows = step * self.depth + within, panels.shape[-2]
            return tensors.select(row < rows, panels[(*outer, tensors.clamp(row, rows), column)], 0)

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class PackWords(Move, stored_as="pack_words"):
    """Converts to `type`, and packs neighbours on the last axis into little-endian 32-bit words.

    The result is then an ordinary int32 tensor, whatever the type. The kernel views it as `type` again.
    """

    type: OperandType

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], shapes[0][-1] * self.type.bytes // WORD_BYTES)

    def dtype(self, *dtypes: str) -> str:
        return "int32"

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,), count, bits = inputs, WORD_BYTES // self.type.bytes, 8 * self.type.bytes

        def element(index: Index) -> Expr:
            word = tensors.constant(0, "uint32")
            for number in range(count):
                value = self.type.convert(weight[(*index[:-1], index[-1] * count + number)])
                word |= tirx.reinterpret(f"uint{bits}", value).astype("uint32") << number * bits
            return tirx.reinterpret("int32", word)

        return tensors.compute(shape, element)
