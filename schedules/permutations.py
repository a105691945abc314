"""Permutations: the ops that put each element of their input in exactly one place of their result.

A definition says where an element comes from. For these ops it can also be said where one goes, so a kernel
can apply them as it writes, and a memory order can be followed through them.
"""

from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

from tilery.dsl.filters.indexing import Transpose
from tilery.dsl.filters.reshaping import Reshaping, matching_runs
from tilery.dsl.operation import Move, Op
from tilery.dsl.symbolic import boxes, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

Order: TypeAlias = tuple[int, ...]
"""Axes, from the outermost in memory to the innermost."""


@dataclass(frozen=True)
class Roll(Move, stored_as="Roll"):
    """A rotation along one axis, after which the element at `start` comes first."""

    axis: int
    start: int

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (boxes.whole_along(box, [self.axis], shapes[0]),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda index: inputs[0][origin(self, index, shape, shape)])


Permutation: TypeAlias = Transpose | Reshaping | Roll


def is_permutation(op: Op | None) -> TypeGuard[Permutation]:
    return isinstance(op, Permutation)


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if that is a whole number at every size."""
    if b == 0 or (isinstance(a, int) and not isinstance(b, int)):
        return None
    return a // b if a // b * b == a else None


def destination(op: Permutation, index: Index, old: Shape, new: Shape) -> Index:
    """Where the element at `index` of the input, of shape `old`, is in the result, of shape `new`."""
    if isinstance(op, Transpose):
        return tuple(index[axis] for axis in op.order)
    if isinstance(op, Roll):
        return _rotated(index, op.axis, old[op.axis] - op.start, old)
    return _reshaped(index, old, new)


def origin(op: Permutation, index: Index, old: Shape, new: Shape) -> Index:
    """The inverse of `destination`."""
    if isinstance(op, Transpose):
        return tensors.replaced(index, op.order, index)
    if isinstance(op, Roll):
        return _rotated(index, op.axis, op.start, old)
    return _reshaped(index, new, old)


def _rotated(index: Index, axis: int, shift: Size, shape: Shape) -> Index:
    at, size = tensors.size(index[axis]) + tensors.size(shift), tensors.size(shape[axis])
    return tensors.replaced(index, [axis], [tensors.select(at < size, at, at - size)])


def _long(shape: Shape, run: slice) -> list[int]:
    """The axes in `run` whose size is not 1."""
    return [axis for axis in range(len(shape))[run] if shape[axis] != 1]


def _innermost(old: Shape, before: slice, new: Shape, after: slice) -> tuple[int, int] | None:
    """The innermost axes of a run before and after a reshape, if the second holds whole rows of the first."""
    olds, news = _long(old, before), _long(new, after)
    return (olds[-1], news[-1]) if olds and news and exact_quotient(new[news[-1]], old[olds[-1]]) else None


def _reshaped(index: Index, old: Shape, new: Shape) -> Index:
    moved: list[Expr] = []
    for before, after in matching_runs(old, new):
        # A row's position is added last, so that neighbours in it are seen to stay neighbours.
        rows = _innermost(old, before, new, after)
        start = tensors.replaced(index, rows[:1], [0]) if rows else index
        moved += tensors.unravel(tensors.ravel(start[before], old[before]), new[after])
        if rows:
            moved[rows[1]] += index[rows[0]]
    return tuple(moved)


def follow_axis(op: Permutation, axis: int, old: Shape, new: Shape) -> int | None:
    """The result's axis along which each row along `axis` still lies whole and in order, if there is one."""
    if isinstance(op, Transpose):
        return op.order.index(axis)
    if isinstance(op, Roll):
        return None if axis == op.axis else axis
    pairs = (_innermost(old, before, new, after) for before, after in matching_runs(old, new))
    return dict(filter(None, pairs)).get(axis)


def follow_order(op: Permutation, order: Order, old: Shape, new: Shape) -> tuple[Order, bool]:
    """The result's order that is nearest to the input's, and whether the two are then the same bytes."""
    if isinstance(op, Transpose):
        return tuple(map(op.order.index, order)), True
    if isinstance(op, Roll):
        return order, False
    long = [axis for axis in order if old[axis] != 1]
    depths, is_exact = dict[int, int](), True
    for before, after in matching_runs(old, new):
        places = [long.index(axis) for axis in _long(old, before)]
        is_exact &= places == [places[0] + step for step in range(len(places))]
        depths |= dict.fromkeys(range(len(new))[after], max(places, default=-1))
    return tuple(sorted(depths, key=depths.__getitem__)), is_exact
