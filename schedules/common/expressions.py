"""Evaluating a tensor expression at an index, with the stages that it reads inlined."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import tvm
from tvm import tirx

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Dim, Shape, Size
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common.loops import bind

TeTensor: TypeAlias = Any
"""A TE tensor, known by its operation: the tensors themselves overload `==`."""
Readers: TypeAlias = Mapping[TeTensor, Callable[[Index], Expr]]
"""For each tensor that is not to be inlined, how to get its element."""
Forms: TypeAlias = Mapping[str, Callable[[Expr], Expr]]
"""By name, what to emit in place of a call of a float32 function."""

_FOLDING: dict[type, Callable[[Expr, Expr], Expr]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: tirx.min,
    tirx.Max: tirx.max,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.And: tirx.all,
}
"""Operators that fold constants. They are for integers: on floats they ignore NaN and signed zero."""

_ON_SIZES: dict[type, Callable[[Size, Size], Size]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.Min: dims.minimum,
    tirx.Max: dims.maximum,
}


def body_of(tensor: TeTensor) -> Expr:
    """None for a placeholder."""
    return tensor.body[0] if isinstance(tensor, tvm.te.ComputeOp) else None


def is_reduction(tensor: TeTensor) -> bool:
    return isinstance(body_of(tensor), tirx.Reduce)


def axes_of(tensor: TeTensor) -> list[Expr]:
    return [axis.var for axis in tensor.axis]


def size_of(extent: Expr) -> Size:
    """The size that `tensors.size` turned into `extent`."""
    if isinstance(extent, tirx.IntImm):
        return int(extent.value)
    if isinstance(extent, tirx.Var):
        return next(
            Dim.of(s) for s, variable in tensors.variables_in_use().items() if variable.same_as(extent)
        )
    if isinstance(extent, tirx.Cast):
        return size_of(extent.value)
    if type(extent) not in _ON_SIZES:
        raise UnsupportedError(f"an extent cannot contain a {type(extent).__name__} expression")
    return _ON_SIZES[type(extent)](size_of(extent.a), size_of(extent.b))


def shape_of(tensor: TeTensor) -> Shape:
    return tuple(map(size_of, tensor.output(0).shape))


def dtype_of(tensor: TeTensor) -> str:
    return str(tensor.output(0).dtype)


def loads_in(expression: Expr) -> list[tuple[TeTensor, list[Expr]]]:
    """Each tensor that an expression reads itself, with the index."""
    loads = []
    for part in parts_of(expression):
        if _is_load(part):
            tensor, *index = part.args
            loads.append((tensor.op, index))
    return loads


def parts_of(expression: Expr) -> list[Expr]:
    """An expression and all that are nested in it."""
    parts = [expression]
    for part in parts:
        parts += _children(part)
    return parts


def _is_load(expression: Expr) -> bool:
    return isinstance(expression, tvm.ir.Call) and expression.op.name == "te.tensor_load"


def _children(e: Expr) -> list[Expr]:
    if isinstance(e, tirx.Var | tirx.IntImm | tirx.FloatImm):
        return []
    if isinstance(e, tvm.ir.Call):
        return list(e.args)[1 if _is_load(e) else 0 :]
    if isinstance(e, tirx.Reduce):
        return [*e.source, e.condition]
    if isinstance(e, tirx.Select):
        return [e.condition, e.true_value, e.false_value]
    if isinstance(e, tirx.Cast):
        return [e.value]
    if not hasattr(e, "a"):
        raise UnsupportedError(f"a kernel cannot contain a {type(e).__name__} expression")
    return [e.a, e.b] if hasattr(e, "b") else [e.a]


class Evaluator:
    """Emits the statements for one element. Values that are read twice are computed once."""

    def __init__(self, readers: Readers, calls: set[str], forms: Forms) -> None:
        """`calls` gains the name of each function that is called."""
        self._readers, self._calls, self._forms = readers, calls, forms
        self._known: dict[TeTensor, list[tuple[Index, Expr]]] = {}
        self._guarded = False

    def element(self, tensor: TeTensor, index: Index) -> Expr:
        index = tuple(map(tensors.size, index))
        for seen, value in self._known.get(tensor, ()):
            if all(map(tensors.identical, seen, index)):
                return value
        if tensor in self._readers:
            value = self._readers[tensor](index)
        else:
            value = self.expression(body_of(tensor), dict(zip(axes_of(tensor), index, strict=True)))
        if not self._guarded:
            value = bind(value)
            self._known.setdefault(tensor, []).append((index, value))
        return value

    def expression(self, e: Expr, variables: Mapping[Expr, Expr]) -> Expr:
        if isinstance(e, tirx.Var):
            return variables.get(e, e)
        if isinstance(e, tvm.ir.Call) and e.op.name.endswith("if_then_else"):
            # Its sides may read out of bounds, so nothing in them can be computed ahead of it.
            condition, outer = self.expression(e.args[0], variables), self._guarded
            self._guarded = True
            sides = [self.expression(side, variables) for side in list(e.args)[1:]]
            self._guarded = outer
            self._calls.add(e.op.name)
            return tirx.if_then_else(condition, *sides)
        parts = [self.expression(child, variables) for child in _children(e)]
        if _is_load(e):
            return self.element(e.args[0].op, tuple(part.astype("int64") for part in parts))
        if isinstance(e, tvm.ir.Call):
            function = self._forms.get(e.op.name.rpartition(".")[2])
            if function and not self._guarded and tensors.dtype_of(parts[0]) == "float32":
                return function(bind(parts[0]))
            self._calls.add(e.op.name)
            return tirx.call_intrin(e.ty, e.op, *parts)
        if isinstance(e, tirx.Cast):
            return parts[0].astype(tensors.dtype_of(e))
        if type(e) in _FOLDING and tensors.dtype_of(parts[0]) in ("int64", "bool"):
            return _FOLDING[type(e)](*parts)
        if isinstance(e, tirx.NE):  # TVM's own is false for NaN
            return tirx.Not(tirx.EQ(*parts))
        return type(e)(*parts) if parts else e
