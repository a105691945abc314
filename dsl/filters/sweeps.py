"""The ops that carry several values along an axis: a custom kernel's scans and its reductions over tuples.

An op has one result, so several are packed end to end into one array of 32-bit words.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilery.dsl.operation import Access, Op, expect_shape
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.formulas import Formula
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

Member: TypeAlias = tuple[Op, Formula, Formula]
"""The op for its terms, which stores no stage; their combiner, if it reduces; and what that starts from."""


@dataclass(frozen=True)
class Sweep(Op, stored_as="Sweep"):
    """Computes its members together. The terms of each read the op's inputs, followed by all the members.

    Attributes:
        members: In a scan each has a combiner of its own, or none. Otherwise they make one tuple.
        targets: The shape of each member. Its terms have further axes if it reduces.
        direction: 1 or -1 for a scan along the first axis, and 0 for a reduction.
        apart: The axes along which no element depends on another.
    """

    members: tuple[Member, ...]
    targets: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    direction: int
    apart: tuple[int, ...]
    sequential = True

    @property
    def kind(self) -> str:
        return "scan" if self.direction else "tuple_reduction"

    @property
    def is_packed(self) -> bool:
        return len(self.members) > 1

    @property
    def starts(self) -> list[Size]:
        """The first word of each member, and then the count of all."""
        starts: list[Size] = [0]
        for shape, dtype in zip(self.targets, self.dtypes, strict=True):
            starts.append(starts[-1] + dims.volume(shape) * word_count(dtype))
        return starts

    def dtype(self, *dtypes: str) -> str:
        return self.dtypes[0] if not self.is_packed or set(self.dtypes) == {"float32"} else "int32"

    def shape(self, *shapes: Shape) -> Shape:
        for target in self.targets if self.direction else ():
            expect_shape("the steps of each stage of a scan", target[:1], self.targets[0][:1])
        return (self.starts[-1],) if self.is_packed else self.targets[0]

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        given = (*shapes, *self.targets)
        return sum(terms.flops(terms.shape(*given), *given) for terms, *_ in self.members)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        """No tensor expression says it. Each target has a rule."""
        return tensors.placeholder(shape, self.dtype(), "result")


@dataclass(frozen=True)
class Unpack(Op, stored_as="Unpack"):
    """One member of a sweep."""

    start: Size
    target: Shape
    to: str
    access = Access.MOVE

    def dtype(self, *dtypes: str) -> str:
        return self.to

    def shape(self, *shapes: Shape) -> Shape:
        return self.target

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(index: Index) -> Expr:
            return from_words([inputs[0][(at,)] for at in places(self.start, shape, self.to, index)], self.to)

        return tensors.compute(shape, element)


def word_count(dtype: str) -> int:
    return 2 if dtype == "int64" else 1


def places(start: Size, shape: Shape, dtype: str, index: Index) -> list[Expr]:
    """Where the words of an element lie."""
    planes = (start + dims.volume(shape) * word for word in range(word_count(dtype)))
    return [tensors.size(plane) + tensors.ravel(index, shape) for plane in planes]


def to_words(value: Expr, word: str) -> list[Expr]:
    dtype = tensors.dtype_of(value)
    if dtype == "int64":
        return [value.astype(word), (value >> 32).astype(word)]
    is_bits = dtype == "float32" and word != dtype
    return [tirx.reinterpret(word, value) if is_bits else tensors.converted(value, word)]


def from_words(words: Sequence[Expr], dtype: str) -> Expr:
    if dtype == "int64":
        low, high = (word.astype(dtype) for word in words)
        return high * tensors.size(2**32) + tensors.select(words[0] < 0, low + tensors.size(2**32), low)
    is_bits = dtype == "float32" and tensors.dtype_of(words[0]) != dtype
    return tirx.reinterpret(dtype, words[0]) if is_bits else tensors.converted(words[0], dtype)
