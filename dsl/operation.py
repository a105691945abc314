"""The mathematics of a filter, apart from any node: its shape rule and its definition."""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from tilery.dsl.errors import DTypeError, ShapeError, UnsupportedError
from tilery.dsl.stored import Stored
from tilery.dsl.symbolic import derivatives, dims, tensors
from tilery.dsl.symbolic.dims import Dim, Shape, Size, Symbol
from tilery.dsl.symbolic.tensors import Expr, Tensor

if TYPE_CHECKING:
    from tilery.dsl.nodes import Filter, ImageNode


class Access(enum.Enum):
    """How an output element depends on the inputs, which decides what can fuse."""

    POINTWISE = enum.auto()
    """It reads each input of the output's shape at its own index only."""
    MOVE = enum.auto()
    """It reads a few elements from elsewhere, with no loop."""
    HEAVY = enum.auto()
    """It reduces, or needs a loop nest of its own."""


class Part(Protocol):
    """A sized value, while a graph is being lowered."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str: ...


class Emit(Protocol):
    """Applies an op to parts."""

    def __call__(self, op: "Op", *sources: Any) -> Part: ...


@dataclass(frozen=True)
class Op(Stored):
    """An immutable, comparable description of one computation with one result."""

    access: ClassVar[Access] = Access.HEAVY
    cheap: ClassVar[bool] = False
    """Whether it is better to compute an element several times than to store it."""
    spatial: ClassVar[bool] = False
    """Whether it treats an image's channels alike, and so runs best with them innermost."""
    roles: ClassVar[tuple[str, ...]] = ()
    """What the inputs after the first are called, if they are parameters such as "weight"."""

    @property
    def kind(self) -> str:
        """The name that users know the filter by. Default handles, which files keep, are made from it."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", self.stored_name or type(self).__name__).lower()

    def shape(self, *shapes: Shape) -> Shape:
        """The result's shape, or a `ShapeError`."""
        raise NotImplementedError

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
        """The arithmetic of the plain algorithm, with a multiply-add counted as two."""
        return 0 if self.access is Access.MOVE else dims.volume(shape)

    def parts(self, emit: Emit, *inputs: Part) -> Part | None:
        """The result in terms of simpler ops, once shapes are known; or None to use `define`.

        Equal parts are computed once, and an input that no part reads is not kept for this op.
        """
        return None

    def gradient(self, source: int, incoming: "ImageNode", forward: "Filter") -> "ImageNode | None":
        """The gradient of `forward.sources[source]`, given that of the result. None if it is zero.

        By default it is one node, which `backward` fills in once shapes are known.
        """
        from tilery.dsl.filters.backward import Backward  # both import this module
        from tilery.dsl.nodes import Filter

        if type(self).backward is Op.backward:
            raise UnsupportedError("has no gradient")
        return Filter(Backward(self, source), (incoming, forward.result, *forward.sources)).result

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        """The gradient of `inputs[source]` as parts. Only what they read is kept from the forward pass."""
        raise NotImplementedError

    def state(self) -> "StateOp | None":
        """What computes the filter's state from the same inputs, if it has one."""
        return None

    def state_after_gradient(self) -> "StateOp | None":
        """What replaces `state` where the result has a gradient. It reads that, and then the inputs."""
        return None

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
    """Whether it serves the gradients of two operands."""

    @staticmethod
    def unpack(array: np.ndarray, owner: "Filter | None") -> object:
        """The frozen dataclass that a run returns for the state. An exported library has no `owner`."""
        raise NotImplementedError


class Pointwise(Op, stored_as="Pointwise"):
    """A function of scalars, applied with NumPy's broadcasting."""

    access = Access.POINTWISE

    def scalar(self, *values: Expr) -> Expr:
        raise NotImplementedError

    def shape(self, *shapes: Shape) -> Shape:
        return broadcast(*shapes)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return tensors.compute(shape, lambda index: self.scalar(*(x.broadcast(index) for x in inputs)))

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        """`incoming` times the slope along `values[source]`. Override it to read `result`, or at a kink."""
        return derivatives.tangent(self.scalar(*values), values[source], incoming)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        from tilery.dsl.filters.backward import pointwise  # both import this module
        from tilery.dsl.filters.reduction import summed_to

        full = pointwise(emit, functools.partial(self.derivative, source), incoming, result, *inputs)
        return summed_to(emit, full, inputs[source].shape)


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
