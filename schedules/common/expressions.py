"""Looking into tensor expressions: their shapes, their loads and their subexpressions."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import tvm
from tvm import tirx

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Dim, Shape, Size
from tilery.dsl.symbolic.tensors import Expr

TeTensor: TypeAlias = Any
"""A TE tensor, represented by its `op`. The tensors themselves overload `==`, and so cannot be keys."""

COMPARISONS = tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE
DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod
LARGEST_INDEX = 2**31
"""No index is made with so large a constant. One that is this large is data, such as part of a hash."""

_ON_SIZES: dict[type, Callable[[Size, Size], Size]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: lambda a, b: a - a // b * b,
    tirx.Min: dims.minimum,
    tirx.Max: dims.maximum,
}


def body_of(tensor: TeTensor) -> Expr:
    """The expression for one element, or None for a placeholder."""
    return tensor.body[0] if isinstance(tensor, tvm.te.ComputeOp) else None


def is_reduction(tensor: TeTensor) -> bool:
    return isinstance(body_of(tensor), tirx.Reduce)


def axes_of(tensor: TeTensor) -> list[Expr]:
    """The index variables of a compute stage."""
    return [axis.var for axis in tensor.axis]


def size_of(extent: Expr) -> Size:
    """The size that `tensors.size` turned into `extent`."""
    if isinstance(extent, tirx.IntImm):
        return int(extent.value)
    if isinstance(extent, tirx.Var):
        for symbol, variable in tensors.variables_in_use().items():
            if variable.same_as(extent):
                return Dim.of(symbol)
        raise UnsupportedError(f"the size {extent.name!r} does not follow from the shapes of the inputs")
    if isinstance(extent, tirx.Cast):
        return tensors.rounded_size(extent) or size_of(extent.value)
    if type(extent) not in _ON_SIZES:
        raise UnsupportedError(f"an extent cannot contain a {type(extent).__name__} expression")
    return _ON_SIZES[type(extent)](size_of(extent.a), size_of(extent.b))


def shape_of(tensor: TeTensor) -> Shape:
    return tuple(map(size_of, tensor.output(0).shape))


def dtype_of(tensor: TeTensor) -> str:
    return str(tensor.output(0).dtype)


def loads_in(expression: Expr) -> list[tuple[TeTensor, list[Expr]]]:
    """The tensor and the index of each load in an expression. It does not look into those tensors."""
    loads = []
    for part in parts_of(expression):
        if is_load(part):
            tensor, *index = part.args
            loads.append((tensor.op, index))
    return loads


def parts_of(*expressions: Expr) -> list[Expr]:
    """The expressions and all their subexpressions, once for each use.

    A shared one's operands are listed once.
    """
    parts, entered = list(expressions), set()
    for part in parts:
        if (key := tensors.identity(part)) not in entered:
            entered.add(key)
            parts += children(part)
    return parts


def is_load(expression: Expr) -> bool:
    return isinstance(expression, tvm.ir.Call) and expression.op.name == "te.tensor_load"


def children(e: Expr) -> list[Expr]:
    if isinstance(e, tirx.Var | tirx.IntImm | tirx.FloatImm):
        return []
    if isinstance(e, tvm.ir.Call):
        return list(e.args)[1 if is_load(e) else 0 :]
    if isinstance(e, tirx.Reduce):
        return [*e.source, e.condition]
    if isinstance(e, tirx.Select):
        return [e.condition, e.true_value, e.false_value]
    if isinstance(e, tirx.Cast):
        return [e.value]
    if not hasattr(e, "a"):
        raise UnsupportedError(f"a kernel cannot contain a {type(e).__name__} expression")
    return [e.a, e.b] if hasattr(e, "b") else [e.a]
