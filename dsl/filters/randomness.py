"""Dropout. Its mask is a hash of the seed, the step and the position, so it is never stored."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add, mul

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError
from tilery.dsl.filters.arguments import apply, filter_function
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Access, Emit, Op, Part
from tilery.dsl.symbolic import boxes, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


@dataclass(frozen=True)
class Dropout(Identity, stored_as="Dropout"):
    rate: float
    seed: int | None = None


def _word(value: int) -> Expr:
    return tirx.const(value, "uint32")


def _wrapping(operation: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    """TVM promises LLVM that even unsigned arithmetic never overflows, so this is done in wider words."""
    return operation(a.astype("uint64"), b.astype("uint64")).astype("uint32")


def _mixed(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer. Each round is a stage, so that its operand is computed once."""

    def stirred(x: Tensor, shift: int, factor: int) -> Tensor:
        return tensors.compute(
            x.shape, lambda i: _wrapping(mul, x[i] ^ (x[i] >> _word(shift)), _word(factor))
        )

    return stirred(stirred(stirred(x, 16, 0x85EBCA6B), 13, 0xC2B2AE35), 16, 1)


@dataclass(frozen=True)
class TrainingDropout(Op, stored_as="TrainingDropout"):
    """Its second input counts the steps."""

    rate: float
    key: int
    access = Access.POINTWISE

    @property
    def kind(self) -> str:
        return "dropout"

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return tuple(boxes.broadcast(box, shape) for shape in shapes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, step = inputs
        salt = _mixed(
            tensors.compute((), lambda _: _wrapping(add, step[()].astype("int32"), _word(self.key)))
        )
        places = _mixed(
            tensors.compute(shape, lambda i: tensors.ravel(i, shape).astype("uint32") ^ _word(self.key))
        )
        draws = _mixed(tensors.compute(shape, lambda i: _wrapping(add, places[i], salt[()])))

        def element(i: Index) -> Expr:
            return tensors.select(draws[i] < _word(int(self.rate * 2**32)), 0, x[i] * (1 / (1 - self.rate)))

        return tensors.compute(shape, element)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return emit(self, incoming, inputs[1])


@filter_function
def dropout(
    x: ImageNode, rate: float = 0.5, *, seed: int | None = None, name: str | None = None
) -> ImageNode:
    """Training zeroes a share `rate` of the values and scales up the rest. Inference passes them unchanged.

    Each step draws a new mask, and equal seeds give equal runs. By default the filter's name is its seed.
    """
    if not 0 <= checks.number("rate", rate) < 1:
        raise ArgumentError(f"rate must be at least 0 and below 1, and got {rate}")
    return apply(
        Dropout(float(rate), None if seed is None else checks.integer("seed", seed, 0)), x, name=name
    )
