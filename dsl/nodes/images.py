"""Tensor nodes, with Python's operators on them, and a graph's inputs."""

import sys
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import numpy as np

from tilery.dsl import formats, habits
from tilery.dsl.errors import ArgumentError, DTypeError, ShapeError, about
from tilery.dsl.hooks import Hook
from tilery.dsl.limits import MAX_RANK
from tilery.dsl.nodes.base import Node, checked_name
from tilery.dsl.nodes.subscripts import subscripted
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Shape, Symbol

if TYPE_CHECKING:
    from tilery.dsl.nodes.filter import Filter


Allocator: TypeAlias = Literal["temporary", "persistent"] | Callable[[tuple[int, ...], Any], np.ndarray]
Operand: TypeAlias = "ImageNode | np.ndarray | float"

find_filter: "Hook[[str], Callable[..., ImageNode]]" = Hook()
"""The public filter function of that name, such as "add" for the operator `+`."""
build_comparison: "Hook[[str, ImageNode, Any, types.FrameType], Any]" = Hook()
"""The node for a relation such as "less", given its operands and the frame that compares them."""


def _operator(function: str, reflected: bool = False) -> Callable[["ImageNode", Operand], "ImageNode"]:
    def method(self: "ImageNode", other: Operand) -> "ImageNode":
        return find_filter(function)(*((other, self) if reflected else (self, other)))

    return method


def _comparison(relation: str) -> Callable[["ImageNode", Any], Any]:
    def method(self: "ImageNode", other: Any) -> Any:
        return build_comparison(relation, self, other, sys._getframe(1))

    return method


class ImageNode(Node, habits.Advising):
    """A tensor with one producer and any number of readers. Images are laid out as NCHW.

    Attributes:
        stop_gradient: Whether training goes no further upstream. No effect on inference.
    """

    __slots__ = ("_allocator", "_dtype", "_format", "_shape", "stop_gradient")
    __array_ufunc__ = None  # so that `array * node` asks the node
    __iter__ = None  # or Python would iterate by `__getitem__`, without end on an open axis
    _advice = habits.NODE

    def __init__(self, producer: "Filter | None", shape: Shape, dtype: str, handle: str | None = None):
        if len(shape) > MAX_RANK:
            raise ShapeError(f"a tensor has at most {MAX_RANK} axes, and this one has {len(shape)}")
        super().__init__(producer, handle)
        self.stop_gradient = False
        self._shape, self._dtype = shape, dtype
        self._format: str | None = None
        self._allocator: Allocator = "temporary"

    @property
    def shape(self) -> Shape:
        """An int for each size that is known, and an expression for each that is open."""
        return self._shape

    @property
    def dtype(self) -> str:
        """The type that arithmetic on it is done in."""
        return self._dtype

    @property
    def format(self) -> str | None:
        """Its storage: float32, float16, float64, unorm8 or unorm16. None takes the graph's format."""
        return self._format

    @format.setter
    def format(self, name: str | None) -> None:
        with about(f"node {self.handle!r}"):
            if name is not None and self.dtype != "float32":
                raise DTypeError(f"only floating-point nodes have a format, and this one is {self.dtype}")
            self._format = None if name is None else formats.checked_format(name)

    @property
    def allocator(self) -> Allocator:
        """Where it lives: "temporary", "persistent", or a function from (shape, dtype) to an array."""
        return self._allocator

    @allocator.setter
    def allocator(self, allocator: Allocator) -> None:
        if not callable(allocator) and allocator not in ("temporary", "persistent"):
            raise ArgumentError(
                f"node {self.handle!r}: allocator must be 'temporary', 'persistent' or a function "
                f"from (shape, dtype) to an array, and got {allocator!r}"
            )
        self._allocator = allocator

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", reflected=True)
    __mod__ = _operator("remainder")
    __rmod__ = _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__ = _operator("matmul")
    __rmatmul__ = _operator("matmul", reflected=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", reflected=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", reflected=True)
    __xor__, __rxor__ = _operator("logical_xor"), _operator("logical_xor", reflected=True)
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")
    __lt__, __le__ = _comparison("less"), _comparison("less_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_equal")
    __hash__ = Node.__hash__

    def __invert__(self) -> "ImageNode":
        return find_filter("logical_not")(self)

    def __neg__(self) -> "ImageNode":
        return self * -1

    def __pos__(self) -> "ImageNode":
        return self

    def __abs__(self) -> "ImageNode":
        return find_filter("absolute")(self)

    def __getitem__(self, key: object) -> "ImageNode":
        with about(f"indexing {self.handle!r}"):
            return subscripted(self, self.shape, key, find_filter)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise DTypeError(
            "a node cannot be changed in place; make another with ty.where, ty.concat or ty.scatter"
        )

    def __len__(self) -> NoReturn:
        raise DTypeError("a node has no len(), since its sizes may be open; write node.shape[0]")

    def __bool__(self) -> bool:
        return True  # or Python would ask `__len__`

    def __repr__(self) -> str:
        origin = self.filter.kind if self.filter else type(self).__name__.removesuffix("Node").lower()
        return f"<{origin} {self.handle!r} {dims.show(self.shape)} {self.format or self.dtype}>"


class InputNode(ImageNode):
    """An image that each run supplies. `axes` holds a symbol for every axis, declared or open."""

    __slots__ = ("axes",)

    def __init__(self, handle: str, sizes: Sequence[int | None], dtype: str) -> None:
        self.axes = tuple(Symbol(f"{handle}[{axis}]", size) for axis, size in enumerate(sizes))
        shape = tuple(dims.Dim.of(axis) if axis.declared is None else axis.declared for axis in self.axes)
        super().__init__(None, shape, dtype, checked_name(handle))
