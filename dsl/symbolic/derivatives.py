"""Forward-mode differentiation of scalar TIR expressions."""

import math
from collections.abc import Callable

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic import tensors
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, ratio, select


def sign(x: Expr) -> Expr:
    """-1, 0 or 1. NaN stays NaN."""
    return select(x > 0, 1, select(x < 0, -1, x))


def _reciprocal(x: Expr) -> Expr:
    return ratio(tensors.constant(1), x)


def _over_squares(a: Expr, b: Expr) -> Expr:
    """`a / (a² + b²)`, and 0 at the origin."""
    squares = a * a + b * b
    return select(squares == 0, 0, ratio(a, squares))


_PIECEWISE_CONSTANT = ("floor", "ceil", "trunc", "round", "nearbyint")

_PARTIALS: dict[str, tuple[Callable[..., Expr], ...]] = {
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * math.log(2),),
    "exp10": (lambda y, x: y * math.log(10),),
    "log": (lambda y, x: _reciprocal(x),),
    "log2": (lambda y, x: _reciprocal(x * math.log(2)),),
    "log10": (lambda y, x: _reciprocal(x * math.log(10)),),
    "log1p": (lambda y, x: _reciprocal(1 + x),),
    "sqrt": (lambda y, x: _reciprocal(y * 2),),
    "rsqrt": (lambda y, x: y * y * y * -0.5,),
    "sigmoid": (lambda y, x: y * (1 - y),),
    "erf": (lambda y, x: tirx.exp(x * x * -1) * (2 / math.sqrt(math.pi)),),
    "sin": (lambda y, x: tirx.cos(x),),
    "cos": (lambda y, x: tirx.sin(x) * -1,),
    "tan": (lambda y, x: 1 + y * y,),
    "asin": (lambda y, x: _reciprocal(tirx.sqrt((1 - x) * (1 + x))),),
    "acos": (lambda y, x: _reciprocal(tirx.sqrt((1 - x) * (1 + x))) * -1,),
    "atan": (lambda y, x: _reciprocal(1 + x * x),),
    "sinh": (lambda y, x: tirx.cosh(x),),
    "cosh": (lambda y, x: tirx.sinh(x),),
    "tanh": (lambda y, x: 1 - y * y,),
    "asinh": (lambda y, x: _reciprocal(tirx.sqrt(x * x + 1)),),
    "acosh": (lambda y, x: _reciprocal(tirx.sqrt((x - 1) * (x + 1))),),
    "atanh": (lambda y, x: _reciprocal((1 - x) * (1 + x)),),
    "fabs": (lambda y, x: sign(x),),
    "pow": (
        lambda y, a, b: select(b == 0, 0, b * tirx.pow(a, b - 1)),
        lambda y, a, b: select(tirx.all(a == 0, b >= 0), 0, y * tirx.log(a)),
    ),
    "hypot": (lambda y, a, b: ratio(a, y), lambda y, a, b: ratio(b, y)),
    "atan2": (lambda y, a, b: _over_squares(b, a), lambda y, a, b: _over_squares(a, b) * -1),
    "copysign": (lambda y, a, b: sign(a) * sign(y), lambda y, a, b: tensors.constant(0)),
    "Mul": (lambda y, a, b: b, lambda y, a, b: a),
    "Div": (lambda y, a, b: _reciprocal(b), lambda y, a, b: ratio(y * -1, b)),
    "Mod": (lambda y, a, b: tensors.constant(1), lambda y, a, b: tirx.trunc(ratio(a, b)) * -1),
}
"""For each function, its partial derivative by each operand, given the result `y` and the operands."""

_SINGULAR = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "asin", "acos", "acosh", "atanh", "pow", "Div")
"""The functions whose derivative is infinite somewhere."""


def tangent(expression: Expr, operand: Expr, seed: Expr, guarded: bool = True) -> Expr:
    """`seed` times the derivative of `expression` by `operand`.

    As in PyTorch, `abs` is flat at zero, and the two sides of a tied maximum get half each.

    Args:
        guarded: Whether the chain rule takes zero times infinity for zero, as `sqrt(max(x, 0))` needs at a
            negative `x`. An expression that avoids singularities by itself can do without.
    """
    known: dict[int, Expr | None] = {}

    def walk(e: Expr) -> Expr | None:
        """The tangent of `e`. None is a structural zero, which no infinite derivative can turn into NaN."""
        if (key := tensors.identity(e)) not in known:
            known[key] = seed if e.same_as(operand) else derive(e)
        return known[key]

    def chained(kind: str, inner: Expr, slope: Expr) -> Expr:
        if guarded and kind in _SINGULAR and not inner.same_as(seed):
            return select(inner == 0, 0, inner * slope)
        return inner * slope

    def derive(e: Expr) -> Expr | None:
        kind, operands = _split(e)
        tangents = [walk(part) for part in operands]
        if all(part is None for part in tangents):
            return None
        if kind in _PARTIALS:
            pairs = zip(tangents, _PARTIALS[kind], strict=True)
            terms = [chained(kind, part, slope(e, *operands)) for part, slope in pairs if part is not None]
            return sum(terms[1:], terms[0])
        a, b = (tensors.constant(0) if part is None else part for part in tangents)
        if kind in ("Add", "Sub"):
            return a + b if kind == "Add" else a - b
        if kind == "Select":
            return select(e.condition, a, b)
        if kind in ("Max", "Min"):
            return select(e.a == e.b, (a + b) * 0.5, select(e.a > e.b if kind == "Max" else e.a < e.b, a, b))
        raise UnsupportedError(f"has no gradient: it uses {kind}")

    found = walk(expression)
    return tensors.constant(0) if found is None else found


def _split(e: Expr) -> tuple[str, list[Expr]]:
    """The name of an expression's operator, and the operands through which a derivative flows."""
    kind = type(e).__name__
    if tensors.dtype_of(e) != "float32" or kind in ("Var", "FloatImm", "Cast"):
        return kind, []
    if kind == "Call":
        name = e.op.name.rpartition(".")[2]
        return name, [] if name in _PIECEWISE_CONSTANT else list(e.args)
    return kind, [e.true_value, e.false_value] if kind == "Select" else [e.a, e.b]
