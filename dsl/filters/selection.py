"""Filters that keep some entries, so that the size of their result depends on data."""

from dataclasses import dataclass

from tilery.dsl.checks import flag
from tilery.dsl.errors import ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply, filter_function, operands
from tilery.dsl.filters.arithmetic import maximum
from tilery.dsl.filters.composite import Composite, counting, number
from tilery.dsl.filters.counting import Trim, measured, trimmed
from tilery.dsl.filters.indexing import Gather, expand, gather, transpose
from tilery.dsl.filters.logic import cast, equal, not_equal, where
from tilery.dsl.filters.reduction import reduce_max, reduce_sum
from tilery.dsl.filters.reshaping import concat, reshape, unsqueeze
from tilery.dsl.filters.scanning import cumsum
from tilery.dsl.filters.scattering import NOWHERE, Scatter
from tilery.dsl.filters.sorting import argsort
from tilery.dsl.nodes import ImageNode, Operand
from tilery.dsl.operation import expect_shape
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape


class _GivesIndices(Composite, stored_as="GivesIndices"):
    def dtype(self, *dtypes: str) -> str:
        return "int64"


class TruePlaces(_GivesIndices, stored_as="TruePlaces"):
    """The flat positions of the true values, and then zeros."""

    def shape(self, *shapes: Shape) -> Shape:
        return (dims.volume(shapes[0]),)

    def compose(self, *inputs: ImageNode) -> ImageNode:
        shape = self.shape(inputs[0].shape)
        mask = reshape(inputs[0], shape)
        slots = where(mask, cumsum(cast(mask, "int64"), 0, exclusive=True), NOWHERE)
        return apply(Scatter(0, "replace"), expand(number(0), shape), slots, counting(shape, 0))


def true_places(mask: ImageNode) -> ImageNode:
    mask = mask if mask.dtype == "bool" else cast(mask, "bool")
    return trimmed(apply(TruePlaces(), mask), reduce_sum(cast(mask, "int64")))


class Coordinates(_GivesIndices, stored_as="Coordinates"):
    """For each flat position in its second input, a row of coordinates."""

    def shape(self, *shapes: Shape) -> Shape:
        return (shapes[0][0], len(shapes[1]))

    def compose(self, *inputs: ImageNode) -> ImageNode:
        (places, like), columns = inputs, list[ImageNode]()
        if len(like.shape) < 2:
            return expand(unsqueeze(places, 1), self.shape(places.shape, like.shape))
        for size in map(number, reversed(like.shape)):
            columns.insert(0, unsqueeze(places % size, 1))
            places = places / size
        return concat(columns, 1)


@filter_function
def nonzero(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """A row of int64 coordinates for each value that is not zero, as PyTorch's `nonzero`."""
    return apply(Coordinates(), true_places(arguments.node(x)), x, name=name)


@dataclass(frozen=True)
class Kept(Composite, stored_as="Kept"):
    """A gather at the places of a mask, which is its third input, and must not outrun the axis."""

    axis: int

    @property
    def kind(self) -> str:
        return "compress"

    def dtype(self, *dtypes: str) -> str:
        return Gather(self.axis).dtype(*dtypes[:2])

    def shape(self, *shapes: Shape) -> Shape:
        x, places, mask = shapes
        if dims.falls_short(x[self.axis], dims.volume(mask)):
            raise ShapeError(
                f"a mask of shape {dims.show(mask)} does not fit axis {self.axis} of {dims.show(x)}"
            )
        return (*x[: self.axis], *places, *x[self.axis + 1 :])

    def compose(self, *inputs: ImageNode) -> ImageNode:
        return apply(Gather(self.axis), *inputs[:2])


@filter_function
def compress(x: ImageNode, mask: Operand, axis: int | None = 0, *, name: str | None = None) -> ImageNode:
    """The entries of an axis at which `mask` is true. With no axis, `x` and `mask` are flattened."""
    (chosen,) = operands(mask)
    if axis is not None:
        expect_shape("the mask", chosen.shape, chosen.shape[:1] or (1,))
    x, axis = (reshape(x, [-1]), 0) if axis is None else (x, arguments.axis_of(x, axis))
    return apply(Kept(axis), x, true_places(chosen), chosen, name=name)


MOST_COLUMNS = 64
"""The values in one entry of `unique`. Each takes a sort of its own."""


@dataclass(frozen=True)
class Distinct(_GivesIndices, stored_as="Distinct"):
    """Of the entries of the first axis, one of the arrays that `unique` is made from."""

    what: str
    sorted: bool

    def shape(self, *shapes: Shape) -> Shape:
        if not dims.below(dims.volume(shapes[0][1:]), MOST_COLUMNS + 1):
            raise ShapeError(f"each entry must have a fixed size of at most {MOST_COLUMNS}")
        return () if self.what == "total" else shapes[0][:1]

    def compose(self, *inputs: ImageNode) -> ImageNode:
        (length, *rest), total = inputs[0].shape, number(inputs[0].shape[0])
        rows, everyone = reshape(inputs[0], (length, dims.volume(tuple(rest)))), counting((length,), 0)
        order = everyone
        for column in reversed(range(dims.typical(rows.shape[1]))):
            order = gather(order, argsort(gather(apply(Gather(1), rows, number(column)), order)))
        ranked = gather(rows, order)
        differs = reduce_max(cast(not_equal(ranked, gather(ranked, maximum(everyone - 1, 0))), "int64"), 1)
        starts = where(equal(everyone, 0), 1, differs)
        if self.what == "total":
            return reduce_sum(starts)

        def scattered(how: str, fill: ImageNode, indices: ImageNode, updates: ImageNode) -> ImageNode:
            return apply(Scatter(0, how), expand(fill, (length,)), indices, updates)

        groups = scattered("replace", total, order, cumsum(starts, 0) - 1)
        if not self.sorted:
            groups = gather(argsort(argsort(scattered("min", total, groups, everyone))), groups)
        if self.what == "inverse":
            return groups
        if self.what == "firsts":
            return scattered("min", total, groups, everyone)
        return scattered("sum", number(0), groups, expand(number(1), (length,)))


@filter_function
def unique(
    x: ImageNode, axis: int | None = None, *, sorted: bool = True, name: str | None = None
) -> list[ImageNode]:
    """The distinct values, or entries of an axis; where each first is; which each entry is; and their counts.

    Without `sorted` they are in the order of their first places. The last three are named `<name>.indices`,
    `<name>.inverse` and `<name>.counts`.
    """
    x, axis = (reshape(x, [-1]), 0) if axis is None else (x, arguments.axis_of(x, axis))
    rows = transpose(x, [axis, *(a for a in range(len(x.shape)) if a != axis)]) if axis else x

    def part(what: str, name: str | None = None) -> ImageNode:
        return apply(Distinct(what, flag("sorted", sorted)), rows, name=name)

    trim = Trim(0, measured(part("total"), rows))
    firsts = apply(trim, part("firsts"), name=name and f"{name}.indices")
    counts = apply(trim, part("counts"), name=name and f"{name}.counts")
    return [gather(x, firsts, axis, name=name), firsts, part("inverse", name and f"{name}.inverse"), counts]
