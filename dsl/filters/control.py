"""Branches and loops as nodes of one flat graph. Lowering makes guards and jumps of them.

A branch is whatever only one side of a `Choose` needs. A loop is whatever lies between its `Enter` and
its `Repeat`, which overwrites the loop's `Carried` values with those for the next turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilery.dsl import formats
from tilery.dsl.errors import DTypeError, ShapeError
from tilery.dsl.filters.arguments import apply
from tilery.dsl.filters.sizes import Filled
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Op, Part, expect_shape, same_dtype
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


class _Scalar(Op, stored_as="ControlScalar"):
    """An int64, by default zero."""

    sequential = True

    def dtype(self, *dtypes: str) -> str:
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        return ()

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda _: tensors.size(0))


class Flag(_Scalar, stored_as="Flag"):
    """One truth value, in the form in which the core reads it."""

    def shape(self, *shapes: Shape) -> Shape:
        expect_shape("a condition", shapes[0], ())
        return ()

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda _: tensors.converted(inputs[0][()], "int64"))


@dataclass(frozen=True)
class Choose(Op, stored_as="Choose"):
    """Its second input if the first, a `Flag`, is set, and else its third.

    Attributes:
        sizes: The result's, or None for an axis on which both branches agree.
        condition: The flag's value, if it follows from sizes. Then `compile` may drop a branch.
    """

    sizes: tuple[Size | None, ...]
    condition: Size | None = None
    sequential = True

    @property
    def decision(self) -> int | None:
        """The position of the input that is always taken, if one is."""
        return (1 if self.condition else 2) if isinstance(self.condition, int) else None

    def dtype(self, *dtypes: str) -> str:
        if dtypes[0] != "int64":
            raise DTypeError(f"a flag must be int64, and is {dtypes[0]}")
        return same_dtype(*dtypes[1:])

    def shape(self, *shapes: Shape) -> Shape:
        flag, a, b = shapes
        axes = zip(self.sizes, a, b, strict=False)
        found = [dims.unify(m, n) if size is None else size for size, m, n in axes]
        if flag or None in found or not len(a) == len(b) == len(self.sizes):
            raise ShapeError(f"its branches have the shapes {dims.show(a)} and {dims.show(b)}")
        return tuple(size for size in found if size is not None)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(x: Tensor, index: Index) -> Expr:
            if 0 in x.shape:
                return tensors.constant(0, x.dtype)
            axes = zip(index, x.shape, self.sizes, strict=True)
            return x[[i if size is None else tensors.clamp(i, n) for i, n, size in axes]]

        flag, a, b = inputs
        return tensors.compute(shape, lambda i: tirx.if_then_else(flag[()] > 0, element(a, i), element(b, i)))

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        shape = inputs[source].shape
        sides = [incoming, emit(Filled(shape, 0.0))]
        return emit(Choose(shape), inputs[0], *(sides if source == 1 else sides[::-1]))


@dataclass(frozen=True)
class Enter(_Scalar, stored_as="Enter"):
    """The number of a loop's turn. Its inputs, all that the loop reads, and `tag` tell loops apart."""

    tag: str


@dataclass(frozen=True)
class Carried(Op, stored_as="Carried"):
    """From an `Enter` and a first value, the value in the present turn."""

    position: int
    sequential = True

    def dtype(self, *dtypes: str) -> str:
        return dtypes[1]

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[1]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, inputs[1].__getitem__)


class Final(Carried, stored_as="Final"):
    """From a `Repeat` and a carried value, that value after the last turn."""


@dataclass(frozen=True)
class Rows(Op, stored_as="Rows"):
    """From an `Enter`, zeros, of which each turn fills in one row."""

    position: int
    target: Shape
    to: str
    sequential = True

    def dtype(self, *dtypes: str) -> str:
        return formats.checked_dtype(self.to)

    def shape(self, *shapes: Shape) -> Shape:
        return self.target

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda _: tensors.constant(0, self.to))


class Gate(_Scalar, stored_as="Gate"):
    """From the turn, the most turns and any truth value: it leaves the loop, or begins a turn."""

    def dtype(self, *dtypes: str) -> str:
        if dtypes not in (("int64", "int64"), ("int64", "int64", "bool")):
            raise DTypeError(f"a loop needs an int64 count and a bool condition, and got {dtypes[1:]}")
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        for shape in shapes:
            expect_shape("a loop's count or condition", shape, ())
        return ()


@dataclass(frozen=True)
class Repeat(_Scalar, stored_as="Repeat"):
    """From the `Gate`, the `Enter`, and pairs of an old and a new value. An old one with more axes is `Rows`.

    Attributes:
        backwards: Whether rows are filled in from the last.
    """

    backwards: bool = False

    def dtype(self, *dtypes: str) -> str:
        for pair in zip(dtypes[2::2], dtypes[3::2], strict=True):
            same_dtype(*pair)
        return "int64"

    def shape(self, *shapes: Shape) -> Shape:
        for old, new in zip(shapes[2::2], shapes[3::2], strict=True):
            expect_shape("a value for the next turn", new, old[len(old) > len(new) :])
        return ()


Body: TypeAlias = Callable[[ImageNode, list[ImageNode]], Sequence[ImageNode]]
"""From the turn and the carried values: their next values, and then those that become rows."""


def loop(
    tag: str,
    turns: ImageNode,
    firsts: Sequence[ImageNode],
    body: Body,
    reads: Sequence[ImageNode],
    rows_for: Callable[[ImageNode], Shape],
    *,
    is_conditional: Callable[[], bool] = lambda: False,
    backwards: bool = False,
) -> tuple[ImageNode, list[ImageNode]]:
    """The turns that were taken, and the last carried values followed by the rows.

    Args:
        reads: Every other node that `body` reads.
        rows_for: The shape of the rows for one turn's value.
        is_conditional: Whether the loop also ends once its first carried value is false.
            It is asked after `body` has run.
    """
    turn = apply(Enter(tag), turns, *firsts, *reads)
    olds = [apply(Carried(number), turn, first) for number, first in enumerate(firsts)]
    news = body(turn, list(olds))
    gate = apply(Gate(), turn, turns, *olds[: is_conditional()])
    for new in news[len(firsts) :]:
        olds.append(apply(Rows(len(olds), rows_for(new), new.dtype), turn))
    pairs = (node for pair in zip(olds, news, strict=True) for node in pair)
    end = apply(Repeat(backwards), gate, turn, *pairs)
    taken, *lasts = (apply(Final(number), end, old) for number, old in enumerate([turn, *olds]))
    return taken, lasts
