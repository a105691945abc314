"""PyTorch's symbolic sizes as Tilery's."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.onnx.known import Ratio
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size


def _is_positive(value: Ratio) -> Size:
    return dims.minimum(dims.maximum(value.numerator * value.denominator, 0), 1)


def _differs(a: Ratio, b: Ratio) -> Size:
    return _is_positive(a - b) + _is_positive(b - a)


def _remainder(a: Ratio, b: Ratio) -> Size:
    return a.floor() - (a / b).floor() * b.floor()


def _folded(function: Callable[[Ratio, Ratio], Ratio]) -> Callable[..., Ratio]:
    return lambda *values: functools.reduce(function, values)


def _extreme(pick: Callable[[Size, Size], Size]) -> Callable[..., Ratio]:
    return _folded(
        lambda a, b: Ratio(
            pick(a.numerator * b.denominator, b.numerator * a.denominator), a.denominator * b.denominator
        )
    )


def _power(base: Ratio, exponent: Ratio) -> Ratio:
    if exponent == Ratio(1, 2):
        return base.root()
    if exponent.denominator != 1 or not isinstance(exponent.numerator, int):
        raise UnsupportedError("a size cannot be raised to a power that is not a whole number")
    product = functools.reduce(operator.mul, [base] * abs(exponent.numerator), Ratio(1))
    return product if exponent.numerator >= 0 else Ratio(1) / product


_FUNCTIONS: dict[str, Callable[..., Ratio | Size]] = {
    "Add": _folded(operator.add),
    "Mul And": _folded(operator.mul),
    "Max Or": _extreme(dims.maximum),
    "Min": _extreme(dims.minimum),
    "Pow PowByNatural FloatPow": _power,
    "OpaqueUnaryFn_sqrt": Ratio.root,
    "FloorDiv CleanDiv": lambda a, b: (a / b).floor(),
    "Mod PythonMod": _remainder,
    "IntTrueDiv FloatTrueDiv": operator.truediv,
    "ToFloat Identity": lambda a: a,
    "floor FloorToInt": Ratio.floor,
    "ceiling CeilToInt": lambda a: -(-a).floor(),
    "TruncToInt TruncToFloat": Ratio.truncated,
    "Equality": lambda a, b: 1 - _differs(a, b),
    "Unequality": _differs,
    "StrictGreaterThan": lambda a, b: _is_positive(a - b),
    "StrictLessThan": lambda a, b: _is_positive(b - a),
    "GreaterThan": lambda a, b: 1 - _is_positive(b - a),
    "LessThan": lambda a, b: 1 - _is_positive(a - b),
    "Not": lambda a: 1 - a.floor(),
}
_BY_NAME = {name: function for names, function in _FUNCTIONS.items() for name in names.split()}


class Symbols:
    def __init__(self) -> None:
        self._known: dict[Any, Size] = {}

    def learn(self, traced: Any, size: Size) -> None:
        """That one of PyTorch's sizes, which may be a multiple of a new symbol plus a number, is `size`."""
        if isinstance(traced, int):
            return
        expression = traced.node.expr
        if len(new := expression.free_symbols - self._known.keys()) == 1:
            slope, offset = sympy.diff(expression, *new), expression.subs(*new, 0)
            if slope.is_Integer and offset.is_Integer and slope > 0:
                self._known[new.pop()] = (size - int(offset)) // int(slope)

    def value(self, expression: Any) -> Ratio:
        """A truth value is 1 or 0."""
        if expression in (sympy.true, sympy.false):
            return Ratio(int(bool(expression)))
        if expression.is_Number:
            return (
                Ratio(int(expression.p), int(expression.q))
                if expression.is_Rational
                else Ratio.of(float(expression))
            )
        if expression in self._known:
            return Ratio(self._known[expression])
        if expression.is_Symbol:
            raise UnsupportedError(
                "a number that is taken out of a tensor cannot be a size, since it has no bound"
            )
        if type(expression).__name__ not in _BY_NAME:
            raise UnsupportedError(f"the size {expression} is not supported")
        return Ratio.of(_BY_NAME[type(expression).__name__](*map(self.value, expression.args)))

    def assumptions(self, environment: Any) -> Iterator[tuple[Size, str]]:
        """Each thing that tracing took for granted as a truth value, with its text."""
        asserted = (
            check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks
        )
        conditions = [*(guard.expr for guard in environment.guards), *asserted]
        for symbol, bounds in environment.var_to_range.items():
            conditions += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
            conditions += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
        for condition in dict.fromkeys(
            condition.xreplace(environment.replacements) for condition in conditions
        ):
            if (
                condition.free_symbols
                and condition.free_symbols <= self._known.keys()
                and not _is_about_ones(condition)
            ):
                try:
                    truth = self.value(condition).floor()
                except UnsupportedError:
                    continue
                if not dims.counted_in([truth]):
                    yield truth, str(condition)


def _is_about_ones(condition: Any) -> bool:
    """Tracing takes each size to be at least 2, which only spares it some choices of strides."""
    if isinstance(condition, sympy.Or | sympy.And):
        return any(map(_is_about_ones, condition.args))
    if not condition.is_Relational or isinstance(condition, sympy.Equality):
        return False
    if isinstance(condition, sympy.Unequality):
        has_remainder = any(
            type(part).__name__.endswith("Mod") for part in sympy.preorder_traversal(condition)
        )
        return not has_remainder and not any(side.is_Integer and side > 1 for side in condition.args)
    is_strict = isinstance(condition, sympy.StrictGreaterThan | sympy.StrictLessThan)
    return bool(condition.lts.is_Integer and condition.lts + int(is_strict) <= 2)
