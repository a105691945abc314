"""Weight packing: the ops that rearrange and convert a weight to the form in which a kernel reads it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from tvm import tirx

from tilery.dsl.operation import Move
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor
from tilery.schedules.common import loops
from tilery.schedules.common.loops import Buffer
from tilery.schedules.encodings import encode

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

    @property
    def per_word(self) -> int:
        """How many elements fill 32 bits."""
        return WORD_BYTES // self.bytes

    def word(self, first: Expr, count: dims.Size | Expr, read: Callable[[Expr], Expr]) -> Expr:
        """The converted values `read(first)`, `read(first + 1)` and so on, packed into a little-endian int32.

        Positions from `count` on give zeros.
        """
        word, bits = tensors.constant(0, "uint32"), 8 * self.bytes
        is_whole = isinstance(count, int) and count % self.per_word == 0
        for number in range(self.per_word):
            at, end = first + number, tensors.size(count)
            value = (
                read(at)
                if is_whole or not number
                else tensors.select(at < end, read(tirx.min(at, end - 1)), 0)
            )
            word |= tirx.reinterpret(f"uint{bits}", self.convert(value)).astype("uint32") << number * bits
        return tirx.reinterpret("int32", word)


def rounded(dtype: str, value: Expr, offset: Expr = 0) -> Expr:
    """The integer nearest to `value + offset`, which must fit. Unlike a cast, it is defined for NaN too."""
    return tirx.reinterpret("int32", value + (offset + tensors.ROUNDER)).astype(dtype)


FLOAT32 = OperandType("float32", "float32", lambda value: value)
FLOAT16 = OperandType("scaled float16", "float16", lambda value: value.astype("float16"))
BFLOAT16 = OperandType("bfloat16", "uint16", partial(encode, encoding="bfloat16"))
INT16, INT8, UINT8 = (OperandType(name, name, partial(rounded, name)) for name in ("int16", "int8", "uint8"))


def group_channels(weight: Shape, groups: int, transposed: bool) -> tuple[dims.Size, dims.Size]:
    """The output channels and the input channels of one group."""
    split = weight[0] // groups
    return (weight[1], split) if transposed else (split, weight[1])


@dataclass(frozen=True)
class PackPanels(Move, stored_as="pack_panels"):
    """Packs a weight as (groups, panels, *taps, input channels, width).

    A *panel* is the weights of `width` output channels, which one register tile computes. A group's last
    panel is padded with zeros.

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
    """Packs a weight as (*taps, vectors, output channels, lanes), with input channels in the lanes.

    The last vector is padded with zeros.
    """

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
class PackWords(Move, stored_as="pack_words"):
    """Converts to `type`, and packs neighbours on an axis into little-endian 32-bit words.

    The last word is padded with zeros. The result is an ordinary int32 tensor, whatever the type, which the
    kernel views as `type` again.
    """

    type: OperandType
    axis: int = -1

    def shape(self, *shapes: Shape) -> Shape:
        sizes = list(shapes[0])
        sizes[self.axis] = dims.ceil_div(sizes[self.axis], self.type.per_word)
        return tuple(sizes)

    def dtype(self, *dtypes: str) -> str:
        return "int32"

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (weight,), axis = inputs, self.axis % len(shape)

        def element(index: Index) -> Expr:
            def read(at: Expr) -> Expr:
                return weight[tensors.replaced(index, [axis], [at])]

            return self.type.word(index[axis] * self.type.per_word, weight.shape[axis], read)

        return tensors.compute(shape, element)
