"""Operations that turn sizes into values or conditions, as ONNX's shape arithmetic does."""

from dataclasses import dataclass

from tilery.dsl.errors import ShapeError
from tilery.dsl.filters.reshaping import Identity
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


@dataclass(frozen=True)
class Sizes(Op, stored_as="Sizes"):
    """A small int64 array whose values follow the sizes of the graph's inputs."""

    values: tuple[Size, ...]
    layout: tuple[int, ...]

    def dtype(self, *dtypes: str) -> str:
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        return self.layout

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(index: Index) -> Expr:
            at, chosen = tensors.ravel(index, shape), tensors.size(self.values[0])
            for position, value in enumerate(self.values[1:], 1):
                chosen = tensors.select(at == position, tensors.size(value), chosen)
            return chosen

        return tensors.compute(shape, element)


@dataclass(frozen=True)
class Count(Op, stored_as="Count"):
    """0, 1, 2 and so on, as int64."""

    length: Size

    def dtype(self, *dtypes: str) -> str:
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        return (dims.maximum(self.length, 0),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda index: index[0])


@dataclass(frozen=True)
class Along(Op, stored_as="Along"):
    """The same along one of `rank` axes. The others have size 1."""

    length: Size
    rank: int
    axis: int

    def dtype(self, *dtypes: str) -> str:
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(self.length if axis == self.axis else 1 for axis in range(self.rank))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda index: index[self.axis])


@dataclass(frozen=True)
class Filled(Op, stored_as="Filled"):
    """One float, in any shape."""

    target: Shape
    value: float

    def shape(self, *shapes: Shape) -> Shape:
        return self.target

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda _: tensors.constant(self.value))


@dataclass(frozen=True)
class Require(Identity, stored_as="Require"):
    """Passes a value on, and refuses input sizes other than those that the graph was built for."""

    conditions: tuple[tuple[Size, Size, str], ...]
    """Two sizes that must be equal, and what relies on it."""

    def shape(self, *shapes: Shape) -> Shape:
        for found, needed, user in self.conditions:
            if dims.unify(found, needed) is None:
                raise ShapeError(
                    f"{user} works only at the declared input sizes: it needs {needed}, and got {found}. "
                    "Import the model again for these sizes"
                )
        return shapes[0]
