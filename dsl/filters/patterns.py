"""Filters whose results follow from positions: triangles, and rows with a single one."""

from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply, filter_function, operands
from tilery.dsl.filters.composite import Composite, counting, number
from tilery.dsl.filters.indexing import require_indices
from tilery.dsl.filters.logic import cast, equal, greater_equal, less, less_equal, where
from tilery.dsl.filters.reshaping import unsqueeze
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import expect_rank, expect_shape
from tilery.dsl.symbolic.dims import Shape, Size


@dataclass(frozen=True)
class Triangle(Composite, stored_as="Triangle"):
    upper: bool

    @property
    def kind(self) -> str:
        return "triu" if self.upper else "tril"

    def dtype(self, *dtypes: str) -> str:
        require_indices(dtypes[1])
        return dtypes[0]

    def shape(self, *shapes: Shape) -> Shape:
        expect_rank(shapes[0], 2, "..., rows, columns")
        expect_shape("the diagonal", shapes[1], ())
        return shapes[0]

    def compose(self, *inputs: ImageNode) -> ImageNode:
        x, diagonal = inputs
        offsets = counting(x.shape[-2:], 1) - counting(x.shape[-2:], 0)
        return where((greater_equal if self.upper else less_equal)(offsets, cast(diagonal, "int64")), x, 0)


@filter_function
def triu(x: ImageNode, diagonal: Operand = 0, *, name: str | None = None) -> ImageNode:
    """Each matrix with zeros below a diagonal, which counts upwards from the main one."""
    return apply(Triangle(True), x, *operands(diagonal), name=name)


@filter_function
def tril(x: ImageNode, diagonal: Operand = 0, *, name: str | None = None) -> ImageNode:
    """Each matrix with zeros above a diagonal."""
    return apply(Triangle(False), x, *operands(diagonal), name=name)


@dataclass(frozen=True)
class OneOf(Composite, stored_as="OneOf"):
    classes: Size
    axis: int

    @property
    def kind(self) -> str:
        return "one_hot"

    def dtype(self, *dtypes: str) -> str:
        require_indices(dtypes[0])
        return "float32"

    def shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][: self.axis], self.classes, *shapes[0][self.axis :])

    def compose(self, *inputs: ImageNode) -> ImageNode:
        at = cast(unsqueeze(inputs[0], self.axis), "int64")
        at = where(less(at, 0), at + number(self.classes), at)
        return cast(equal(at, counting(self.shape(inputs[0].shape), self.axis)), "float32")


@filter_function
def one_hot(x: ImageNode, classes: Size, axis: int = -1, *, name: str | None = None) -> ImageNode:
    """A new axis of floats, with a 1 at each index. An index out of range gives only zeros."""
    (count,) = arguments.sizes("classes", [classes])
    return apply(OneOf(count, arguments.axis_of(x, checks.integer("axis", axis), 1)), x, name=name)
