"""Evaluating a tensor expression at an index, with the stages that it reads inlined."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tvm
from tvm import tirx

from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.tensors import Expr, Index
from tilery.schedules.common.expressions import (
    COMPARISONS,
    DIVISIONS,
    LARGEST_INDEX,
    TeTensor,
    axes_of,
    body_of,
    children,
    is_load,
    parts_of,
)
from tilery.schedules.common.loops import bind, split_off_lane

Readers: TypeAlias = Mapping[TeTensor, Callable[[Index], Expr]]
"""For each tensor that is not to be inlined, how to get its element."""
Forms: TypeAlias = Mapping[str, Callable[..., Expr]]
"""Replacements by name: for a float32 function such as `exp`, or for integer arithmetic that may overflow."""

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
"""Constant-folding constructors. They are only for integers: on floats they ignore NaN and signed zero."""


_OVERFLOWING: dict[type, str] = {tirx.Add: "add", tirx.Sub: "subtract", tirx.Mul: "multiply"}


class _Term(NamedTuple):
    """An evaluated subexpression, and whether it depends on the values of tensors and not just on indices."""

    expr: Expr
    is_data: bool


class Evaluator:
    """Emits the statements for one element. A value that is used twice is computed once.

    It tells data, which comes from tensors, from indices. Integer data wraps around when it overflows.
    Indices never overflow, and stay plain expressions, from which TVM sees which elements lie side by side.
    """

    def __init__(self, readers: Readers, calls: set[str], forms: Forms) -> None:
        """`calls` is an output: the name of each intrinsic that is emitted is added to it."""
        self._readers, self._calls, self._forms = readers, calls, forms
        self._known: dict[TeTensor, list[tuple[Index, Expr]]] = {}
        self._guarded = False

    def element(self, tensor: TeTensor, index: Index) -> Expr:
        """The value of `tensor` at `index`. Asking for the same element again emits nothing more."""
        index = tuple(map(tensors.size, index))
        for seen, value in self._known.get(tensor, ()):
            if all(map(tensors.identical, seen, index)):
                return value
        if tensor in self._readers:
            value = self._readers[tensor](index)
        else:
            value = self.expression(body_of(tensor), dict(zip(axes_of(tensor), index, strict=True)))
        if not self._guarded:
            value = _computed_once(value)
            self._known.setdefault(tensor, []).append((index, value))
        return value

    def expression(self, e: Expr, variables: Mapping[Expr, Expr], are_data: bool = False) -> Expr:
        """`e` with its variables substituted. The values are taken for indices, unless they `are_data`."""
        return self.expressions([e], variables, are_data)[0]

    def expressions(
        self, several: Sequence[Expr], variables: Mapping[Expr, Expr], are_data: bool = False
    ) -> list[Expr]:
        """As `expression` for several at once, with their common subexpressions computed once."""
        uses = Counter(map(tensors.identity, parts_of(*several)))
        known = {tensors.identity(old): _Term(new, are_data) for old, new in variables.items()}

        def visit(part: Expr) -> _Term:
            if (key := tensors.identity(part)) in known:
                return known[key]
            if isinstance(part, tvm.ir.Call) and part.op.name.endswith("if_then_else"):
                return self._conditional(part, visit)
            term = self._operation(part, [visit(child) for child in children(part)])
            if not self._guarded:
                is_value = term.is_data or tensors.dtype_of(part) in ("float32", "int32")
                if uses[key] > 1 and is_value:
                    term = _Term(_computed_once(term.expr), term.is_data)
                known[key] = term
            return term

        return [visit(e).expr for e in several]

    def _conditional(self, e: Expr, visit: Callable[[Expr], _Term]) -> _Term:
        """An `if_then_else`. Its arms may read out of bounds, so nothing in them is hoisted above it."""
        condition, outer = visit(e.args[0]), self._guarded
        self._guarded = True
        sides = [visit(side).expr for side in list(e.args)[1:]]
        self._guarded = outer
        self._calls.add(e.op.name)
        return _Term(tirx.if_then_else(condition.expr, *sides), True)

    def _operation(self, e: Expr, operands: list[_Term]) -> _Term:
        if not operands and not is_load(e):
            return _Term(e, isinstance(e, tirx.IntImm) and abs(e.value) >= LARGEST_INDEX)
        parts = [operand.expr for operand in operands]
        if is_load(e):
            return _Term(self.element(e.args[0].op, tuple(part.astype("int64") for part in parts)), True)
        dtype = tensors.dtype_of(parts[0])
        is_data = any(operand.is_data for operand in operands)
        if type(e) in _OVERFLOWING and (dtype == "int32" or (dtype == "int64" and is_data)):
            return _Term(self._forms.get(_OVERFLOWING[type(e)], type(e))(*parts), is_data)
        return _Term(self._rebuilt(e, parts, dtype), is_data)

    def _rebuilt(self, e: Expr, parts: list[Expr], dtype: str) -> Expr:
        """The operation `e` over new operands, the first of which has the type `dtype`."""
        if isinstance(e, tvm.ir.Call):
            function = self._forms.get(e.op.name.rpartition(".")[2])
            if function and not self._guarded and dtype == "float32":
                return function(*map(bind, parts))
            self._calls.add(e.op.name)
            return tirx.call_intrin(e.ty, e.op, *parts)
        if isinstance(e, tirx.Cast):
            return parts[0].astype(tensors.dtype_of(e))
        if dtype == "bool" and isinstance(e, COMPARISONS):  # TVM would compare them as floats
            parts, dtype = [tensors.converted(part, "int32") for part in parts], "int32"
        is_by_constant = type(e) in DIVISIONS and dtype == "int64" and isinstance(parts[1], tirx.IntImm)
        if is_by_constant and parts[1].value > 1 and (split := split_off_lane(parts[0], parts[1].value)):
            divided = type(e)(split[0], parts[1])
            return divided + split[1] if isinstance(e, tirx.Mod | tirx.FloorMod) else divided
        if type(e) in _FOLDING and dtype in ("int64", "bool"):
            return _FOLDING[type(e)](*parts)
        if isinstance(e, tirx.NE):  # TVM's own is false for NaN
            return tirx.Not(tirx.EQ(*parts))
        return type(e)(*parts)


def _computed_once(value: Expr) -> Expr:
    """`value` bound to a variable, so that its uses do not repeat it."""
    if tensors.dtype_of(value) != "bool" or isinstance(value, tirx.IntImm):
        return bind(value)
    # TVM's code generator cannot bind a vector of booleans.
    return tirx.NE(bind(tensors.converted(value, "int32")), tensors.constant(0, "int32"))
