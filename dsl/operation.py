"""The mathematics of a filter, apart from any node: its shape rule and its definition."""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from tilery.dsl.errors import DTypeError, ShapeError
from tilery.dsl.stored import Stored
from tilery.dsl.symbolic import boxes, derivatives, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Dim, Shape, Size, Symbol
from tilery.dsl.symbolic.formulas import Builder, Formula, Recorder, in_stages
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Tensor


class Access(enum.Enum):
    """How an output element depends on the inputs, which decides what can fuse."""

    POINTWISE = enum.auto()
    """It reads each input of the output's shape at its own index only."""
    MOVE = enum.auto()
    """It reads a few elements from elsewhere, with no loop."""
    HEAVY = enum.auto()
    """It reduces, or needs a loop nest of its own."""


class Part(Protocol):
    """A tensor with a shape and a type: a graph node, or a value of a graph that is being lowered."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str: ...


class Emit(Protocol):
    """A builder: it adds an op on those sources to the graph under construction, and returns its result."""

    def __call__(self, op: "Op", *sources: Any) -> Part: ...


class Indexing(NamedTuple):
    """Input number `source`, or one `column` of its last axis, indexes an axis of `size`."""

    source: int
    size: Size
    column: int | None = None


@dataclass(frozen=True)
class Op(Stored):
    """An immutable, comparable description of one computation with one result."""

    access: ClassVar[Access] = Access.HEAVY
    cheap: ClassVar[bool] = False
    """Whether recomputing an element in each consumer is cheaper than storing it."""
    spatial: ClassVar[bool] = False
    """Whether it treats an image's channels alike, and so runs best with them innermost."""
    broadcasts: ClassVar[bool] = False
    """Whether it broadcasts its inputs. Its `backward` then leaves the sum over those axes to the caller."""
    sequential: ClassVar[bool] = False
    """Whether its kernel works in an order of its own, as a sort does. Nothing fuses with it."""
    roles: ClassVar[tuple[str, ...]] = ()
    """What the inputs after the first are called, if they are parameters such as "weight"."""

    @property
    def kind(self) -> str:
        """The name that users know the filter by. Default handles, which files keep, are made from it."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", self.stored_name or type(self).__name__).lower()

    def shape(self, *shapes: Shape) -> Shape:
        """The result's shape, or a `ShapeError`."""
        raise NotImplementedError

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        """For each input, a box that holds every element on which `box` of the result depends.

        `box` must not be empty, and must lie within the result. Each answer lies within its input, and
        may be empty. The default, all of every input, is always safe.
        """
        return tuple(map(boxes.whole, shapes))

    def dtype(self, *dtypes: str) -> str:
        """The result's element type, or a `DTypeError`."""
        for dtype in dtypes:
            if dtype != "float32":
                raise DTypeError(f"needs floating-point inputs, and got {dtype}")
        return "float32"

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        """The result, of the given shape, as a tensor expression."""
        raise NotImplementedError

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        """The floating-point operations of the direct algorithm, with a multiply-add counted as two."""
        return 0 if self.access is Access.MOVE else dims.volume(shape)

    def parts(self, emit: Emit, *inputs: Part) -> Part | None:
        """The op's decomposition into simpler ops, once shapes are known; or None to use `define`.

        Common subexpressions are merged, and an input that the decomposition ignores is not kept alive.
        """
        return None

    def indexing(self, *shapes: Shape) -> Sequence["Indexing"]:
        """Its inputs that hold indices, so that those which are constant or fed can be checked."""
        return ()

    def has_zero_gradient(self, source: int, count: int) -> bool:
        """Whether training treats input number `source`, of `count`, as a constant."""
        return False

    def gradient(self, emit: Emit, source: int, incoming: Part, *inputs: Part) -> Part | None:
        """The gradient of `inputs[source]` as graph nodes, or None to use `backward`.

        `incoming` is the gradient of the result. It is called while the training graph is built.
        """
        return None

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        """The gradient of `inputs[source]` in terms of simpler ops, once shapes are known.

        The forward pass keeps only the values that those ops read.
        """
        raise NotImplementedError

    def state(self) -> "StateOp | None":
        """The op that computes the filter's state node from the same inputs, if it has one."""
        return None

    def state_after_gradient(self) -> "StateOp | None":
        """What replaces `state` in a training graph. It reads the result's gradient, then the inputs."""
        return None

    def open_sizes(self) -> Iterator[Dim]:
        """Those among its attributes."""
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]
        for value in values:
            if isinstance(value, Dim):
                yield value
            values += (
                value if isinstance(value, tuple) else value.open_sizes() if isinstance(value, Op) else ()
            )

    def with_sizes(self, value_of: Callable[[Symbol], Size | None]) -> Self:
        """This op with the symbols in its attributes replaced."""

        def replace(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(replace, value))
            if isinstance(value, Op):
                return value.with_sizes(value_of)
            return dims.substitute(value, value_of) if isinstance(value, Dim) else value

        changes = {f.name: replace(getattr(self, f.name)) for f in dataclasses.fields(self)}
        return dataclasses.replace(self, **changes) if changes else self


class StateOp(Op, stored_as="StateOp"):
    """Computes the fields of a state as one array."""

    binary: ClassVar[bool] = False
    """Whether it is the state of a binary arithmetic filter, with a derivative for each operand."""

    @staticmethod
    def unpack(array: np.ndarray, owner: Any) -> object:
        """The frozen dataclass that a run returns. `owner` is the filter, or None in an exported library."""
        raise NotImplementedError


class Pointwise(Op, stored_as="Pointwise"):
    """A function of scalars, applied with NumPy's broadcasting."""

    access = Access.POINTWISE
    broadcasts = True

    def scalar(self, *values: Expr) -> Expr:
        raise NotImplementedError

    def shape(self, *shapes: Shape) -> Shape:
        return broadcast(*shapes)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return tuple(boxes.broadcast(box, shape) for shape in shapes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda index: self.scalar(*(x.broadcast(index) for x in inputs)))

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        """`incoming` times the partial derivative by `values[source]`.

        By default `scalar` is differentiated symbolically. Override this to reuse the forward `result`,
        or to choose the value where the function is not differentiable.
        """
        return derivatives.tangent(self.scalar(*values), values[source], incoming)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return pointwise(emit, functools.partial(self.derivative, source), incoming, result, *inputs)


@dataclass(frozen=True)
class Traced(Pointwise, stored_as="Traced"):
    """A scalar function that `pointwise` recorded as a formula, so that it can be compared and hashed."""

    formula: Formula
    sizes: Shape
    """The open sizes that the formula mentions."""

    @property
    def kind(self) -> str:
        return "elementwise"

    def dtype(self, *dtypes: str) -> str:
        return "float32"

    def scalar(self, *values: Expr) -> Expr:
        return Builder(values, sizes=self.sizes)(self.formula)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return elementwise_tensor(self.formula, shape, inputs, self.sizes)


def elementwise_tensor(formula: Formula, shape: Shape, inputs: Sequence[Tensor], sizes: Shape = ()) -> Tensor:
    """A formula over the inputs' values, with broadcasting."""
    element = in_stages(formula, shape, lambda i: Builder([x.broadcast(i) for x in inputs], sizes=sizes))
    return tensors.compute(shape, element)


def _leaves(formula: Formula) -> Iterator[Formula]:
    if formula[0] in ("value", "size"):
        yield formula
    for part in formula[1:]:
        if isinstance(part, tuple):
            yield from _leaves(part)


def pointwise(emit: Emit, function: Callable[..., Expr], *parts: Part) -> Part:
    """Emit a float32 function of scalars as one pointwise op. Unused operands but the first are dropped."""
    values = [tirx.Var(f"x{number}", part.dtype) for number, part in enumerate(parts)]
    with tensors.size_variables() as variables:
        expression = function(*values)
    if expression.same_as(values[0]):
        return parts[0]
    sizes = Recorder([(variable, ("size", n)) for n, variable in enumerate(variables.values())])

    def record(read: list[int]) -> Formula:
        return sizes.knowing([(values[old], ("value", new)) for new, old in enumerate(read)])(expression)

    used = set(_leaves(record(list(range(len(parts))))))
    read = [number for number in range(len(parts)) if number == 0 or ("value", number) in used]
    return emit(Traced(record(read), tuple(map(Dim.of, variables))), *(parts[number] for number in read))


def divided(emit: Emit, part: Part, count: Size, scale: float = 1.0) -> Part:
    """`part * scale / count`."""
    if (count, scale) == (1, 1):
        return part
    return pointwise(emit, lambda x: x * tensors.ratio(tensors.constant(scale), tensors.real(count)), part)


class Move(Op, stored_as="Move"):
    """Rearranges its first input, whatever the element type."""

    access = Access.MOVE

    def dtype(self, *dtypes: str) -> str:
        return dtypes[0]


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. An open size stretches only once it is known to be 1."""
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size == 1:
                continue
            merged = size if result[axis] == 1 else dims.unify(result[axis], size)
            if merged is None:
                raise ShapeError(f"cannot broadcast {' with '.join(map(dims.show, shapes))}")
            result[axis] = merged
    return tuple(result)


def same_dtype(*dtypes: str) -> str:
    if len(set(dtypes)) > 1:
        raise DTypeError(f"needs inputs of one type, and got {' and '.join(dtypes)}")
    return dtypes[0]


def same_number_type(*dtypes: str) -> str:
    if "bool" in dtypes:
        raise DTypeError("needs numbers, and got bool")
    return same_dtype(*dtypes)


def expect_shape(what: str, got: Shape, expected: Shape) -> None:
    if len(got) != len(expected) or any(dims.unify(a, b) is None for a, b in zip(got, expected, strict=True)):
        raise ShapeError(f"{what} must have shape {dims.show(expected)}, and has {dims.show(got)}")


def expect_rank(shape: Shape, least: int, layout: str) -> None:
    if len(shape) < least:
        raise ShapeError(f"needs an input laid out as ({layout}), and got shape {dims.show(shape)}")
