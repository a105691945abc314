"""What instance and batch norm share: a table of coefficients, applying it, and the gradient through it.

Both are `(x - mean) * scale + shift` for coefficients that are found first. Subtracting the mean
before scaling is what keeps a large offset from swamping a small spread.
"""

from dataclasses import dataclass

from tilery.dsl.filters.reduction import reduced
from tilery.dsl.operation import Access, Emit, Op, Part, expect_shape
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box, Interval
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

ROWS = ("mean", "scale", "shift", "inv_std", "gamma", "beta", "variance")
"""The rows of a table of coefficients. `Normalize` reads the first three; states and gradients the rest."""


DEFAULT_EPSILON = 1e-5


def table_shape(rows: int, x: Shape, images: Size) -> Shape:
    # One axis more than x, so that fusion never takes the table for an operand of x's shape.
    return (rows, images, x[1], *(1,) * (len(x) - 2))


def table_box(box: Box, table: Shape, rows: Interval | None = None) -> Box:
    """The coefficients for `box` of an image: in `rows`, or by default in every row."""
    return (rows or (0, table[0]), *boxes.broadcast(box, table[1:]))


def parameter_boxes(channels: Interval, parameters: tuple[Shape, ...]) -> list[Box]:
    """Those channels of each parameter. Epsilon, a scalar, has none."""
    return [(channels,) if shape else () for shape in parameters]


def pick_row(row: Expr, values: list[Expr]) -> Expr:
    chosen = values[-1]
    for number in reversed(range(len(values) - 1)):
        chosen = tensors.select(row == number, values[number], chosen)
    return chosen


def check_per_channel(op: Op, x: Shape, parameters: tuple[Shape, ...]) -> None:
    for role, shape in zip(op.roles, parameters, strict=True):
        expect_shape(role, shape, () if role == "epsilon" else (x[1],))


class Normalize(Op, stored_as="Normalize"):
    """Applies a table of coefficients."""

    access = Access.POINTWISE
    cheap = True

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return box, table_box(box, shapes[1], (0, 3))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, table = inputs

        def element(index: Index) -> Expr:
            mean, scale, shift = (table.broadcast((row, *index)) for row in range(3))
            return (x[index] - mean) * scale + shift

        return tensors.compute(shape, element)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 3 * dims.volume(shape)


class Rescale(Op, stored_as="Rescale"):
    """Applies just the scale in a table of coefficients."""

    access = Access.POINTWISE
    cheap = True

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        row = ROWS.index("scale")
        return box, table_box(box, shapes[1], (row, row + 1))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, table = inputs
        return tensors.compute(shape, lambda i: x[i] * table.broadcast((ROWS.index("scale"), *i)))


def _standardized(x: Tensor, table: Tensor, index: Index) -> Expr:
    mean, inv_std = (table.broadcast((ROWS.index(row), *index)) for row in ("mean", "inv_std"))
    return (x[index] - mean) * inv_std


@dataclass(frozen=True)
class NormSums(Op, stored_as="NormSums"):
    """From the incoming gradient g, x and the table, two rows: Σ g, and Σ g * (x - mean) * inv_std."""

    across_batch: bool
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        return (2, *shapes[2][1:])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        x = shapes[1]
        summed = ((0, x[0]) if self.across_batch else box[1], box[2], *boxes.whole(x[2:]))
        return summed, summed, table_box(summed, shapes[2])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        incoming, x, table = inputs

        def term(i: Index, k: Index) -> Expr:
            at = (*i[1:3], *k)
            return incoming[at] * tensors.select(i[0] == 0, 1, _standardized(x, table, at))

        each = (2, x.shape[0], *shape[2:])
        sums = tensors.compute(each, lambda i: tensors.sum_over(x.shape[2:], lambda k: term(i, k)))
        return reduced(sums, (1,), tensors.sum_over) if self.across_batch else sums

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 5 * dims.volume(shapes[0])


@dataclass(frozen=True)
class NormGradient(Op, stored_as="NormGradient"):
    """The gradient of x, from the incoming gradient, x, the table and the `NormSums`."""

    across_batch: bool
    access = Access.POINTWISE
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[1]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return box, box, table_box(box, shapes[2]), table_box(box, shapes[3])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        incoming, x, table, sums = inputs
        count = dims.volume(shape[2:]) * (shape[0] if self.across_batch else 1)

        def element(i: Index) -> Expr:
            share = tensors.ratio(tensors.constant(1), tensors.real(count))
            common = sums.broadcast((0, *i)) + _standardized(x, table, i) * sums.broadcast((1, *i))
            return (incoming[i] - common * share) * table.broadcast((ROWS.index("scale"), *i))

        return tensors.compute(shape, element)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 7 * dims.volume(shape)


@dataclass(frozen=True)
class ChannelTotals(Op, stored_as="ChannelTotals"):
    """One row of the `NormSums`, summed over the images."""

    row: int

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0][2:3]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (sums,) = inputs
        rest = (0,) * (len(sums.shape) - 3)
        return tensors.compute(
            shape, lambda i: tensors.sum_over(sums.shape[1:2], lambda k: sums[(self.row, *k, *i, *rest)])
        )


def norm_gradient(
    emit: Emit, source: int, incoming: Part, x: Part, table: Part, *, across_batch: bool
) -> Part:
    """The gradient of x, gamma or beta, which are sources 0, 1 and 2."""
    sums = emit(NormSums(across_batch), incoming, x, table)
    if source == 0:
        return emit(NormGradient(across_batch), incoming, x, table, sums)
    return emit(ChannelTotals(2 - source), sums)
