"""Bringing the gradients of several results together, for one function that takes them all."""

from dataclasses import dataclass

from tilery.dsl.errors import ShapeError
from tilery.dsl.filters.padding import Pad
from tilery.dsl.filters.reshaping import reshaped
from tilery.dsl.operation import Emit, Op, Part
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Size


@dataclass(frozen=True)
class Tied(Op, stored_as="Tied"):
    """Its first input, whose gradient goes instead to a stretch of the second, from `start` on.

    The second is never read, and so is never computed.
    """

    start: Size

    @property
    def kind(self) -> str:
        return "compute"

    def shape(self, *shapes: Shape) -> Shape:
        value, (length,) = shapes
        if dims.falls_short(self.start, 0) or dims.falls_short(length, self.start + dims.volume(value)):
            raise ShapeError(f"a result of shape {dims.show(value)} does not fit among the gradients")
        return value

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return inputs[0]

    def has_zero_gradient(self, source: int, count: int) -> bool:
        return source == 0

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        count = dims.volume(incoming.shape)
        around = self.start, inputs[1].shape[0] - self.start - count
        return emit(Pad((around,), "constant"), reshaped(emit, incoming, (count,)))
