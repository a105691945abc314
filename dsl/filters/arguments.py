"""Checking and converting the arguments of filter functions."""

import functools
import inspect
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

import numpy as np

from tilery.dsl import formats
from tilery.dsl.checks import integer, listed, number
from tilery.dsl.data_sources import read_role
from tilery.dsl.errors import ArgumentError, DTypeError, ShapeError, about
from tilery.dsl.limits import MAX_DRAWN_BYTES, MAX_STEP, require_at_most
from tilery.dsl.nodes import ConstantNode, Filter, ImageNode, Operand, ParameterNode
from tilery.dsl.operation import Op, Pointwise
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Dim, Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx

Ints: TypeAlias = int | Sequence[int]
Values: TypeAlias = Any
"""A parameter: anything that converts to an array, or a node, which shares it."""

P = ParamSpec("P")
R = TypeVar("R")


def filter_function(function: Callable[P, R]) -> Callable[P, R]:
    """Make the errors of a public filter function name the node that it was making."""
    parameters = inspect.signature(function).parameters
    positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())

    @functools.wraps(function)
    def named(*args: P.args, **kwargs: P.kwargs) -> R:
        name = kwargs.get("name")
        with about(f"{function.__name__} {name!r}" if name else function.__name__):
            if unknown := kwargs.keys() - parameters.keys():  # such as PyTorch's `kernel_size` or `dim`
                raise DTypeError(f"has no argument {min(unknown)!r}; it takes {', '.join(parameters)}")
            if len(args) > len(positional) and not takes_any:  # such as `reshape(x, 1, -1)`
                raise DTypeError(
                    f"got {len(args)} arguments by position, and takes only {', '.join(positional)}; "
                    "several sizes or axes go in one tuple, and other arguments by keyword"
                )
            return function(*args, **kwargs)

    return named


def named_filter(function: Callable[P, R], name: str, doc: str) -> Callable[P, R]:
    """A public filter function that is one of a family, made from a table."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return filter_function(function)


def apply(op: Op, *sources: ImageNode, name: str | None = None, trainable: bool = True) -> ImageNode:
    """The node that `op` makes. Inside a custom kernel, the scalar that a pointwise `op` gives."""
    if isinstance(op, Pointwise) and all(map(is_scalar, sources)):
        values = [tirx.convert(source) for source in sources]
        op.dtype(*map(tensors.dtype_of, values))
        return cast(ImageNode, op.scalar(*values))
    return Filter(op, [node(source) for source in sources], name, trainable).result


def unrounded(statistic: ImageNode) -> ImageNode:
    """A norm's inner result, kept from the graph's format, in which it might be clamped or overflow."""
    statistic.format = "float32"
    return statistic


def is_scalar(value: object) -> bool:
    """Whether it is one of TVM's expressions. Asking does not import TVM."""
    return type(value).__module__.startswith("tvm.")


def node(value: object) -> ImageNode:
    if not isinstance(value, ImageNode):
        raise DTypeError(f"expected an image node, such as ty.image(...), and got {type(value).__name__}")
    return value


def operands(*values: Operand) -> list[ImageNode]:
    """Nodes for values that meet in one operation. Numbers and arrays take the nodes' type."""
    if scalars := [tirx.convert(value) for value in values if is_scalar(value)]:
        kind = tensors.dtype_of(scalars[0])
        return [v if is_scalar(v) else tensors.constant(number("an operand", v), kind) for v in values]  # type: ignore[misc]
    dtype = next((value.dtype for value in values if isinstance(value, ImageNode)), None)
    return [v if isinstance(v, ImageNode) else ConstantNode(formats.frozen_array(v, dtype)) for v in values]


def per_axis(what: str, value: Ints, count: int, least: int = 1) -> tuple[int, ...]:
    """One integer for each of `count` axes, from that many or from one."""
    items = listed(value)
    if items is not None and len(items) != count:
        raise ArgumentError(f"{what} must be one integer or {count}, and got {value!r}")
    values = tuple(integer(what, item, least) for item in items or [value] * count)
    if max(values, default=0) > MAX_STEP:
        raise ArgumentError(f"{what} must be at most {MAX_STEP:,}, and got {value!r}")
    return values


def axis_of(x: ImageNode, axis: object, extra: int = 0) -> int:
    """An axis counted from the front. `extra` allows for axes that are about to be added."""
    rank, chosen = len(node(x).shape) + extra, integer("axis", axis)
    if not -rank <= chosen < rank:
        raise ShapeError(f"axis {chosen} is out of range for shape {dims.show(x.shape)}")
    return chosen % rank


def axes_of(x: ImageNode, axes: Ints | None, extra: int = 0) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all."""
    items = range(len(node(x).shape)) if axes is None else listed(axes)
    chosen = tuple(axis_of(x, axis, extra) for axis in ([axes] if items is None else items))
    if len(set(chosen)) < len(chosen):
        raise ArgumentError(f"axes {axes} name one axis twice")
    return chosen


def sizes(what: str, values: object, least: int | None = 0) -> tuple[Size, ...]:
    """A sequence of integers, or of open sizes from `node.shape`."""
    items = listed(values)
    if items is None:
        raise ArgumentError(f"{what} must be a sequence of sizes, and got {values!r}")
    return tuple(item if isinstance(item, Dim) else integer(what, item, least) for item in items)


def given(role: str, values: Values, source: object | None) -> Values:
    """A parameter's values from the argument or from the data source."""
    if source is None:
        return values
    if values is not None and values is not True:
        raise ArgumentError(f"got both {role} and a data source; give one")
    return read_role(source, role)


def parameter_node(
    role: str, values: Values, shape: Shape, initial: Callable[[str, tuple[int, ...]], np.ndarray]
) -> ImageNode:
    """The node for a parameter that is shared, given as an array, or left to `initial`."""
    if isinstance(values, ImageNode):
        return values
    if values is not None and values is not True:
        array = formats.frozen_array(values, "float32")
        return ParameterNode(array, array.shape, role)
    fixed = dims.fixed(shape)
    if fixed is None:
        raise ShapeError(
            f"cannot create {role} of shape {dims.show(shape)} from an open size; "
            f"declare that size in ty.image(...), or pass {role}"
        )
    require_at_most(4 * math.prod(fixed), MAX_DRAWN_BYTES, f"bytes in a {role} that is not given")
    return ParameterNode(lambda name: formats.frozen_array(initial(name, fixed), "float32"), fixed, role)


def filled(value: float) -> Callable[[str, tuple[int, ...]], np.ndarray]:
    return lambda _, shape: np.full(shape, value, np.float32)


def uniform(role: str, fan_in: dims.Size, seed: int | None) -> Callable[[str, tuple[int, ...]], np.ndarray]:
    """PyTorch's default initialization. With no seed, the parameter's name serves as one."""
    key = None if seed is None else [integer("seed", seed, 0), zlib.crc32(role.encode())]

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        random = np.random.default_rng(key or zlib.crc32(name.encode(errors="replace")))
        return (random.random(shape, np.float32) * 2 - 1) / np.float32(math.sqrt(dims.typical(fan_in) or 1))

    return draw
