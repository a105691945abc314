"""Sorting, and taking the largest values."""

from dataclasses import dataclass

from tilery.dsl.checks import flag
from tilery.dsl.errors import ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply, filter_function
from tilery.dsl.filters.scattering import TakeAlong
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


def sort_key(value: Expr, descending: bool) -> Expr:
    """An int64 that ascends in the order wanted. NaN is the largest float, and the two zeros are equal."""
    dtype = tensors.dtype_of(value)
    if dtype == "float32":
        bits = tirx.reinterpret("int32", value)
        magnitude = tirx.min(bits & 0x7FFFFFFF, 0x7F800001)
        value = tensors.select(tirx.all(bits < 0, magnitude <= 0x7F800000), magnitude * -1, magnitude)
    key = tensors.converted(value, "int64")
    key = key ^ tensors.size(-(2**63)) if dtype == "uint64" else key
    return -1 - key if descending else key


@dataclass(frozen=True)
class Order(Op, stored_as="Order"):
    """The positions of the first `count` values of a stable sort, or of all."""

    axis: int
    descending: bool
    count: Size | None = None
    sequential = True

    @property
    def kind(self) -> str:
        return "argsort"

    def dtype(self, *dtypes: str) -> str:
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        count = x[self.axis] if self.count is None else self.count
        if dims.falls_short(x[self.axis], count) or dims.falls_short(count, 0):
            raise ShapeError(f"cannot take {count} values from axis {self.axis} of {dims.show(x)}")
        return (*x[: self.axis], count, *x[self.axis + 1 :])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (boxes.whole_along(box, [self.axis], shapes[0]),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        """Each value's rank is the number of those before it."""
        (x,), axis = inputs, self.axis
        keys, length = tensors.compute(x.shape, lambda i: sort_key(x[i], self.descending)), (x.shape[axis],)

        def is_before(i: Index, k: Index) -> Expr:
            other = keys[tensors.replaced(i, [axis], k)]
            return tensors.converted(
                tirx.any(other < keys[i], tirx.all(other == keys[i], k[0] < i[axis])), "int64"
            )

        ranks = tensors.compute(x.shape, lambda i: tensors.sum_over(length, lambda k: is_before(i, k)))

        def place(i: Index, k: Index) -> Expr:
            return tensors.select(ranks[tensors.replaced(i, [axis], k)] == i[axis], k[0], 0)

        return tensors.compute(shape, lambda i: tensors.sum_over(length, lambda k: place(i, k)))


@filter_function
def argsort(x: ImageNode, axis: int = -1, descending: bool = False, *, name: str | None = None) -> ImageNode:
    """The int64 positions that sort an axis. Equal values keep their order, and NaN is the largest."""
    return apply(Order(arguments.axis_of(x, axis), flag("descending", descending)), x, name=name)


@filter_function
def sort(x: ImageNode, axis: int = -1, descending: bool = False, *, name: str | None = None) -> ImageNode:
    """The values in the order that `argsort` gives."""
    return apply(TakeAlong(arguments.axis_of(x, axis)), x, argsort(x, axis, descending), name=name)


@filter_function
def top_k(
    x: ImageNode, k: Size, axis: int = -1, largest: bool = True, *, name: str | None = None
) -> list[ImageNode]:
    """The `k` largest values along an axis, in order, and their positions, named `<name>.indices`."""
    op = Order(arguments.axis_of(x, axis), flag("largest", largest), *arguments.sizes("k", [k]))
    positions = apply(op, x, name=name and f"{name}.indices")
    return [apply(TakeAlong(op.axis), x, positions, name=name), positions]
