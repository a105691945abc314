"""Reading and writing single elements, or slices, at indices that are themselves values."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply, filter_function, operands
from tilery.dsl.filters.arithmetic import maximum, minimum
from tilery.dsl.filters.composite import Composite, counting, filled, number
from tilery.dsl.filters.indexing import Gather, entry, expand, require_indices, strided_slice
from tilery.dsl.filters.logic import cast, equal, greater_equal, less, where
from tilery.dsl.filters.reshaping import reshape
from tilery.dsl.filters.sizes import Filled
from tilery.dsl.nodes import ConstantNode, ImageNode, Operand
from tilery.dsl.operation import Emit, Indexing, Move, Op, Part, broadcast, expect_shape, same_dtype
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

REDUCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "replace": lambda _, new: new,
    "sum": operator.add,
    "prod": operator.mul,
    "max": tensors.larger,
    "min": tensors.smaller,
}
NOWHERE = 2**62
"""An index that no axis has."""


def position_of(index: Expr, size: Size) -> Expr:
    at = index.astype("int64")
    return tensors.select(at < 0, at + tensors.size(size), at)


@dataclass(frozen=True)
class Scatter(Composite, stored_as="Scatter"):
    """A gather's reverse: `x`, with `updates` combined in at `indices`. Those out of range are skipped."""

    axis: int
    how: str
    sequential = True

    def combine(self, old: Expr, new: Expr) -> Expr:
        if tensors.dtype_of(old) == "bool" and self.how != "replace":
            return tirx.Or(old, new) if self.how in ("sum", "max") else tirx.And(old, new)
        return REDUCTIONS[self.how](old, new)

    def dtype(self, *dtypes: str) -> str:
        require_indices(dtypes[1])
        return same_dtype(dtypes[0], dtypes[2])

    def shape(self, *shapes: Shape) -> Shape:
        x, indices, updates = shapes
        expect_shape("updates", updates, (*x[: self.axis], *indices, *x[self.axis + 1 :]))
        return x

    def indexing(self, *shapes: Shape) -> Sequence[Indexing]:
        return [Indexing(1, shapes[0][self.axis])]

    def parts(self, emit: Emit, *inputs: Part) -> None:
        return None

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        (x, indices, updates), axis = inputs, self.axis
        if 0 in indices.shape:
            return tensors.compute(shape, x.__getitem__)

        def hits(i: Expr, k: Index) -> Expr:
            return position_of(indices[k], shape[axis]) == i

        def update(i: Index, k: Index) -> Expr:
            return updates[(*i[:axis], *k, *i[axis + 1 :])]

        def place(i: Index, k: Index) -> Expr:
            return tensors.select(hits(i[0], k), tensors.ravel(k, indices.shape), -1)

        last = tensors.compute(
            (shape[axis],), lambda i: tensors.fold(tirx.Max, -1, indices.shape, lambda k: place(i, k))
        )

        def latest(i: Index) -> Expr:
            return update(i, tensors.unravel(tirx.max(last[(i[axis],)], tensors.size(0)), indices.shape))

        def total(i: Index) -> Expr:
            start = tensors.identity_of(self.how, x.dtype)
            return tensors.fold(
                self.combine,
                start,
                indices.shape,
                lambda k: tensors.select(hits(i[axis], k), update(i, k), start),
            )

        new = tensors.compute(shape, latest if self.how == "replace" else total)
        return tensors.compute(
            shape, lambda i: tensors.select(last[(i[axis],)] < 0, x[i], self.combine(x[i], new[i]))
        )

    def compose_gradient(self, source: int, incoming: ImageNode, *inputs: ImageNode) -> ImageNode:
        x, indices, updates = inputs
        size, trailing = number(x.shape[self.axis]), (1,) * (len(x.shape) - 1 - self.axis)
        at = cast(indices, "int64")
        is_inside = reshape(greater_equal(at, size * -1) & less(at, size), (*indices.shape, *trailing))

        def gathered(values: ImageNode) -> ImageNode:
            return where(is_inside, apply(Gather(self.axis), values, indices), 0)

        def scattered(how: str, old: ImageNode, new: ImageNode) -> ImageNode:
            return apply(Scatter(self.axis, how), old, indices, new)

        if self.how == "sum":
            return gathered(incoming) if source else incoming
        if self.how == "replace":
            return gathered(incoming) if source else scattered("replace", incoming, filled(updates.shape, 0))
        result = scattered(self.how, x, updates)
        if self.how == "prod":
            if source == 0:
                return incoming * scattered("prod", filled(x.shape, 1), updates)
            is_zero = cast(equal(updates, 0), "float32")
            others = gathered(scattered("sum", filled(x.shape, 0), is_zero)) - is_zero
            rest = gathered(incoming * scattered("prod", x, updates + is_zero))
            return where(equal(others, 0), rest / (updates + is_zero), 0)
        wins = [cast(equal(a, b), "float32") for a, b in ((x, result), (updates, gathered(result)))]
        shares = incoming / scattered("sum", *wins)  # ties share it
        return wins[1] * gathered(shares) if source else wins[0] * shares


def _checked(op: Op, *sources: ImageNode, name: str | None) -> ImageNode:
    """The node, if its constant indices are in range."""
    made = apply(op, *sources, name=name)
    for source, size, column in op.indexing(*(node.shape for node in sources)):
        if isinstance(given := sources[source], ConstantNode) and isinstance(size, int):
            values = given.value if column is None else given.value[..., column]
            if values.size and not -size <= values.min() <= values.max() < size:
                raise ShapeError(f"an index is out of range for an axis of {size}")
    return made


def _flat(coordinates: Sequence[ImageNode], sizes: Shape, outside: int | None) -> ImageNode:
    """Row-major positions. With no `outside`, each coordinate is clamped to its own axis."""
    position, inside = number(0), []
    for coordinate, size in zip(coordinates, sizes, strict=True):
        at, length = cast(coordinate, "int64"), number(size)
        at = where(less(at, 0), at + length, at)
        inside.append(greater_equal(at, 0) & less(at, length))
        position = position * length + maximum(minimum(at, length - 1), 0)
    return position if outside is None else where(functools.reduce(operator.and_, inside), position, outside)


def _require_within(indices: Shape, x: Shape, axis: int) -> None:
    others = (a for a in range(len(x)) if a != axis)
    if len(indices) != len(x) or any(dims.falls_short(x[a], indices[a]) for a in others):
        raise ShapeError(f"indices of shape {dims.show(indices)} do not fit within {dims.show(x)}")


@dataclass(frozen=True)
class TakeAlong(Move, stored_as="TakeAlong"):
    axis: int

    @property
    def kind(self) -> str:
        return "gather_elements"

    def dtype(self, *dtypes: str) -> str:
        require_indices(dtypes[1])
        return dtypes[0]

    def shape(self, *shapes: Shape) -> Shape:
        x, indices = shapes
        _require_within(indices, x, self.axis)
        if dims.falls_short(x[self.axis], dims.minimum(dims.volume(indices), 1)):
            raise ShapeError(f"axis {self.axis} of {dims.show(x)} is empty")
        return indices

    def indexing(self, *shapes: Shape) -> Sequence[Indexing]:
        return [Indexing(1, shapes[0][self.axis])]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return boxes.whole_along(box, [self.axis], shapes[0]), box

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, indices = inputs
        return tensors.compute(
            shape, lambda i: x[tensors.replaced(i, [self.axis], [entry(indices[i], x.shape[self.axis])])]
        )

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        zeros = emit(Filled(inputs[0].shape, 0.0))
        return emit(ScatterElements(self.axis, "sum", clamps=True), zeros, inputs[1], incoming)


@filter_function
def gather_elements(x: ImageNode, indices: Operand, axis: int, *, name: str | None = None) -> ImageNode:
    """One element for each index, as PyTorch's `gather`: on axis 0, `y[i, j] = x[indices[i, j], j]`."""
    return _checked(TakeAlong(arguments.axis_of(x, axis)), x, *operands(indices), name=name)


@dataclass(frozen=True)
class ScatterElements(Composite, stored_as="ScatterElements"):
    axis: int
    how: str
    clamps: bool = False

    def dtype(self, *dtypes: str) -> str:
        return Scatter(0, self.how).dtype(*dtypes)

    def shape(self, *shapes: Shape) -> Shape:
        x, indices, updates = shapes
        _require_within(indices, x, self.axis)
        if updates:
            _require_within(indices, updates, -1)
        return x

    def indexing(self, *shapes: Shape) -> Sequence[Indexing]:
        return [Indexing(1, shapes[0][self.axis])]

    def compose(self, *inputs: ImageNode) -> ImageNode:
        x, indices, updates = inputs
        axes = range(len(x.shape))
        coordinates = [indices if axis == self.axis else counting(indices.shape, axis) for axis in axes]
        if not updates.shape:
            updates = expand(updates, indices.shape)
        elif updates.shape != indices.shape:
            updates = strided_slice(updates, [0 for _ in axes], indices.shape)
        places = _flat(coordinates, x.shape, None if self.clamps else NOWHERE)
        flat = reshape(x, (dims.volume(x.shape),))
        return reshape(apply(Scatter(0, self.how), flat, places, updates), x.shape)


def _reduction(name: object) -> str:
    return checks.choice("reduction", name, list(REDUCTIONS))


@filter_function
def scatter(
    x: ImageNode,
    indices: Operand,
    updates: Operand,
    axis: int = 0,
    reduction: str = "replace",
    *,
    name: str | None = None,
) -> ImageNode:
    """`x` with `updates` where `gather` would read: by "replace", "sum", "prod", "max" or "min".

    Of repeated indices, the last replaces. An index out of range is an error if it is constant or fed by
    the caller. One that the graph computes is skipped.
    """
    op = Scatter(arguments.axis_of(x, axis), _reduction(reduction))
    return _checked(op, x, *operands(indices), operands(x, updates)[1], name=name)


@filter_function
def scatter_elements(
    x: ImageNode,
    indices: Operand,
    updates: Operand,
    axis: int,
    reduction: str = "replace",
    *,
    name: str | None = None,
) -> ImageNode:
    """`x` with `updates` where `gather_elements` would read, as PyTorch's `scatter` and `scatter_reduce`."""
    op = ScatterElements(arguments.axis_of(x, axis), _reduction(reduction))
    return _checked(op, x, *operands(indices), operands(x, updates)[1], name=name)


@dataclass(frozen=True)
class GatherNd(Composite, stored_as="GatherNd"):
    """The last axis of the indices holds coordinates, for the axes after the first `batch`."""

    batch: int = 0

    def depth(self, x: Shape, indices: Shape) -> int:
        depth = indices[-1] if indices else 0
        if not (isinstance(depth, int) and self.batch < len(indices) and 1 <= depth <= len(x) - self.batch):
            raise ShapeError(
                f"cannot index {dims.show(x)} by coordinates of shape {dims.show(indices)} "
                f"after {self.batch} batch axes"
            )
        return depth

    def dtype(self, *dtypes: str) -> str:
        require_indices(dtypes[1])
        return dtypes[0]

    def shape(self, *shapes: Shape) -> Shape:
        x, indices = shapes[:2]
        end = self.batch + self.depth(x, indices)
        expect_shape("the batch axes of the indices", indices[: self.batch], x[: self.batch])
        if len(shapes) == 2 and dims.falls_short(dims.volume(x[:end]), dims.minimum(dims.volume(indices), 1)):
            raise ShapeError(f"cannot index {dims.show(x)}, which is empty")
        return (*indices[:-1], *x[end:])

    def indexing(self, *shapes: Shape) -> Sequence[Indexing]:
        return [Indexing(1, shapes[0][self.batch + n], n) for n in range(self.depth(*shapes[:2]))]

    def flattened(self, x: ImageNode, indices: ImageNode, outside: int | None) -> tuple[ImageNode, ImageNode]:
        """`x` with its indexed axes merged, and the positions along that."""
        depth, last = self.depth(x.shape, indices.shape), len(indices.shape) - 1
        coordinates = [counting(indices.shape[:-1], axis) for axis in range(self.batch)]
        coordinates += [apply(Gather(last), indices, number(n)) for n in range(depth)]
        indexed, rest = x.shape[: self.batch + depth], x.shape[self.batch + depth :]
        return reshape(x, (dims.volume(indexed), *rest)), _flat(coordinates, indexed, outside)

    def compose(self, *inputs: ImageNode) -> ImageNode:
        return apply(Gather(0), *self.flattened(inputs[0], inputs[1], None))


@filter_function
def gather_nd(x: ImageNode, indices: Operand, batch_axes: int = 0, *, name: str | None = None) -> ImageNode:
    """The elements or slices at the coordinates that the last axis of `indices` holds."""
    return _checked(GatherNd(checks.integer("batch_axes", batch_axes, 0)), x, *operands(indices), name=name)


@dataclass(frozen=True)
class ScatterNd(GatherNd, stored_as="ScatterNd"):
    how: str = "replace"

    def dtype(self, *dtypes: str) -> str:
        return Scatter(0, self.how).dtype(*dtypes)

    def shape(self, *shapes: Shape) -> Shape:
        places = super().shape(*shapes)
        expect_shape("updates, once broadcast,", broadcast(shapes[2], places), places)
        return shapes[0]

    def compose(self, *inputs: ImageNode) -> ImageNode:
        x, indices, updates = inputs
        flat, places = self.flattened(x, indices, NOWHERE)
        if updates.shape != (shape := (*places.shape, *flat.shape[1:])):
            updates = expand(updates, shape)
        return reshape(apply(Scatter(0, self.how), flat, places, updates), x.shape)


@filter_function
def scatter_nd(
    x: ImageNode, indices: Operand, updates: Operand, reduction: str = "replace", *, name: str | None = None
) -> ImageNode:
    """`x` with `updates` where `gather_nd` would read, as PyTorch's `index_put`."""
    op = ScatterNd(how=_reduction(reduction))
    return _checked(op, x, *operands(indices), operands(x, updates)[1], name=name)
