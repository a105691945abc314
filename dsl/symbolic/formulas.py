"""TVM expressions as plain data, so that a custom kernel can be compared, hashed and saved.

A formula is a tuple that starts with what it is:

    ("constant", dtype, text)     ("axis", n)        ("size", n)       ("value", n)
    ("load", tensor, *index)      ("cast", dtype, x) ("select", condition, a, b)
    ("call", function, *operands) (operator, *operands), such as ("Add", a, b)
    ("reduce", combiner, start, extents, term)
    ("let", *parts, result), in which ("part", n) is the value of the n-th of those bindings

Axes are the loop variables: a stage's own, followed by those of its reduction. Sizes are those of the
kernel's inputs. Values are the operands of an elementwise function or of a reduction's combiner. Integer
indices are always int64.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from tilery.dsl import formats
from tilery.dsl.errors import DTypeError, UnsupportedError
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index

Formula: TypeAlias = tuple[Any, ...]

DIVISIONS = ("Div", "Mod", "FloorDiv", "FloorMod")
COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
BINARY = ("Add", "Sub", "Mul", "Min", "Max", "And", "Or", *DIVISIONS, *COMPARISONS)
FUNCTIONS = (
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "hypot", "sigmoid"),
    *("erf", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "fabs", "floor", "ceil", "trunc", "round", "nearbyint", "copysign", "isnan"),
)

ZERO: Formula = ("constant", "float32", "0.0")
ONE: Formula = ("constant", "float32", "1.0")

_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Min": dims.minimum,
    "Max": dims.maximum,
}
_ON_TRUTH_VALUES = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "NE", "BitwiseNot": "Not"}
LARGEST_TREE = 500
"""The most nodes in a subformula that is kept inline. A larger one is bound by a "let", since as a tree a
formula would double with each value that is used twice.
"""


def parts_of(formula: Formula) -> Iterator[Formula]:
    """The formula and all its subformulas, in preorder. These are not just the parts that a "let" binds."""
    waiting = [formula]
    while waiting:
        if part := waiting.pop():
            yield part
            waiting += [inner for inner in reversed(part) if isinstance(inner, tuple)]


def loads(formula: Formula) -> Iterator[Formula]:
    return (part for part in parts_of(formula) if part[0] == "load")


def rewritten(formula: Formula, rule: Callable[[Formula], Formula | None]) -> Formula:
    """The formula, rewritten from the top down. A subformula that `rule` replaces is not entered."""
    if formula and (new := rule(formula)) is not None:
        return new
    return tuple([rewritten(part, rule) if isinstance(part, tuple) else part for part in formula])


def substituted(formula: Formula, replacements: Mapping[Any, Formula]) -> Formula:
    """The formula with each subformula that is a key of `replacements` replaced."""
    kinds = {old[0] for old in replacements}
    return rewritten(
        formula, lambda p: replacements.get(p) if isinstance(p[0], str) and p[0] in kinds else None
    )


def with_axes(formula: Formula, indices: Mapping[int, Formula] | Sequence[Formula]) -> Formula:
    """The formula with these indices substituted for its axes: for the first few, or by number."""
    pairs = indices.items() if isinstance(indices, Mapping) else enumerate(indices)
    return substituted(formula, {("axis", axis): index for axis, index in pairs})


def renumbered(formula: Formula, number_of: Callable[[int], int]) -> Formula:
    """The formula with each load reading the tensor `number_of(n)` in place of `n`."""
    return rewritten(
        formula,
        lambda p: ("load", number_of(p[1]), *renumbered(p[2:], number_of)) if p[0] == "load" else None,
    )


def dtype_of(formula: Formula, dtypes: Sequence[str], parts: Sequence[str] = ()) -> str:
    """The formula's element type, given those of the tensors. It must have no ("value", n) leaves."""
    while True:
        match formula:
            case ("constant" | "cast" | "state", dtype, _):
                return str(dtype)
            case ("load" | "part" as kind, number, *_):
                return str((dtypes if kind == "load" else parts)[number])
            case ("axis" | "size", _):
                return "int64"
            case ("call", "isnan", _):
                return "bool"
            case (kind, *_) if kind in (*COMPARISONS, "And", "Or", "Not"):
                return "bool"
            case ("let", *earlier, formula):
                parts = []
                for part in earlier:
                    parts.append(dtype_of(part, dtypes, parts))
            case _:  # a reduction has the type of its start, and all else that of its second operand
                formula = formula[2]


@dataclass
class Recorder:
    """Turns TIR expressions into formulas. It refuses a variable or a tensor that it was not told of."""

    variables: list[tuple[Expr, Formula]] = field(default_factory=list)
    """Each TIR variable that may occur, and the leaf that it becomes."""
    number_of: Callable[[Any], int] | None = None
    """The number by which formulas read a tensor."""

    def knowing(self, variables: Sequence[tuple[Expr, Formula]]) -> "Recorder":
        """A recorder that also knows these variables."""
        return Recorder([*variables, *self.variables], self.number_of)

    def __call__(self, expression: Expr) -> Formula:
        recording = _Recording(self.variables, self.number_of)
        try:
            result = recording(expression)
        except RecursionError:
            raise UnsupportedError("its expression nests too deeply; split it over several kernels") from None
        return ("let", *recording.parts, result) if recording.parts else result


def _operations(formula: Formula) -> int:
    """The number of nodes in the formula as a tree."""
    return 1 + sum(_operations(part) for part in formula if isinstance(part, tuple))


@dataclass
class _Recording:
    """The walk over one expression, which visits each subexpression once."""

    variables: list[tuple[Expr, Formula]]
    number_of: Callable[[Any], int] | None
    parts: list[Formula] = field(default_factory=list)
    known: dict[int, Formula] = field(default_factory=dict)

    def __call__(self, expression: Expr) -> Formula:
        key = tensors.identity(expression)
        if key not in self.known:
            formula = self._formula(expression)
            if _operations(formula) > LARGEST_TREE:
                self.parts.append(formula)
                formula = ("part", len(self.parts) - 1)
            self.known[key] = formula
        return self.known[key]

    def _formula(self, expression: Expr) -> Formula:
        kind, dtype = type(expression).__name__, tensors.dtype_of(expression)
        if dtype not in formats.DTYPES:
            raise DTypeError(f"computes in {dtype}; kernels have only {', '.join(formats.DTYPES)}")
        if kind in ("IntImm", "FloatImm"):
            return (
                "constant",
                dtype,
                repr(expression.value if kind == "FloatImm" else int(expression.value)),
            )
        if kind == "Var":
            for variable, formula in self.variables:
                if variable.same_as(expression):
                    return formula if dtype == "int64" or formula[0] == "value" else ("cast", dtype, formula)
            raise UnsupportedError(f"uses the variable {expression}, which is not one of its own")
        kind = _ON_TRUTH_VALUES.get(kind, kind) if dtype == "bool" else kind
        if kind in BINARY:
            if dtype == "bool" and kind not in ("And", "Or", *COMPARISONS):
                raise DTypeError("does arithmetic on truth values; use `&` and `|`, or ty.cast them first")
            return (kind, self(expression.a), self(expression.b))
        if kind == "Not":
            return (kind, self(expression.a))
        if kind == "Cast":
            return ("cast", dtype, self(expression.value))
        if kind == "Select":
            return (
                "select",
                *map(self, (expression.condition, expression.true_value, expression.false_value)),
            )
        if kind == "Call":
            return self._call(expression.op.name.split(".", 1)[-1], list(expression.args))
        raise UnsupportedError(f"a custom kernel cannot hold {kind} expressions")

    def _call(self, name: str, operands: list[Any]) -> Formula:
        if name == "tensor_load" and self.number_of:
            return ("load", self.number_of(operands[0]), *map(self, operands[1:]))
        if name == "tensor_load":
            raise UnsupportedError(f"reads the tensor {operands[0].name!r}, which is not one of its inputs")
        if name == "if_then_else":
            return ("select", *map(self, operands))
        if name not in FUNCTIONS:
            raise UnsupportedError(f"a custom kernel cannot call {name}; it can call {', '.join(FUNCTIONS)}")
        return ("call", name, *map(self, operands))


@dataclass(frozen=True)
class Builder:
    """Turns formulas back into expressions. Equal formulas give one expression, which is computed once."""

    values: Sequence[Expr] = ()
    axes: Index = ()
    sizes: Sequence[Size] = ()
    load: Callable[[Formula, Index], Expr] | None = None
    part: Callable[[int], Expr] | None = None
    built: dict[Formula, Expr] = field(default_factory=dict, init=False)

    def __call__(self, formula: Formula) -> Expr:
        if formula not in self.built:
            self.built[formula] = self._expression(formula)
        return self.built[formula]

    def _expression(self, formula: Formula) -> Expr:
        match formula:
            case ("let", *parts):
                made: list[Expr] = []
                inner = replace(self, part=made.__getitem__)
                for part in parts:
                    made.append(inner(part))
                return made[-1]
            case ("part", number) if self.part:
                return self.part(number)
            case ("constant", dtype, text):
                return tensors.constant(float(text) if dtype == "float32" else int(text), dtype)
            case ("value", number):
                return self.values[number]
            case ("axis", number):
                return self.axes[number]
            case ("size", number):
                return tensors.size(self.sizes[number])
            case ("load", _, *index) if self.load:
                return self.load(formula, tuple(self(part).astype("int64") for part in index))
            case ("cast", dtype, x):
                return tensors.converted(self(x), formats.checked_dtype(dtype))
            case ("select", *operands):
                return tirx.Select(*map(self, operands))
            case ("call", name, *operands) if name in FUNCTIONS:
                return getattr(tirx, "abs" if name == "fabs" else name)(*map(self, operands))
            case ("Not", x):
                return tirx.Not(self(x))
            case (kind, a, b) if kind in BINARY:
                return _binary(kind, self(a), self(b))
        raise UnsupportedError(f"a custom kernel cannot hold {formula[:2]}")


def in_stages(
    formula: Formula, shape: Shape, builder_at: Callable[[Index], Builder]
) -> Callable[[Index], Expr]:
    """A function from an index of `shape` to the formula's expression there.

    Each part that a "let" binds becomes a tensor of its own, since TE walks an expression as a tree.
    """
    *parts, result = formula[1:] if formula[0] == "let" else (formula,)
    stages: list[tensors.Tensor] = []

    def element(part: Formula, index: Index) -> Expr:
        return replace(builder_at(index), part=lambda number: stages[number][index])(part)

    for part in parts:
        stages.append(tensors.compute(shape, partial(element, part)))
    return partial(element, result)


def _binary(kind: str, a: Expr, b: Expr) -> Expr:
    """A binary operator's expression. It is total, so an integer division never traps."""
    dtype = tensors.dtype_of(a)
    if kind == "NE":
        return tensors.differ(a, b)
    if dtype == "float32" and kind in ("FloorDiv", "FloorMod"):
        whole = tirx.floor(tirx.Div(a, b))
        return whole if kind == "FloorDiv" else a - whole * b
    if dtype == "float32" or kind not in DIVISIONS or (isinstance(b, tirx.IntImm) and b.value > 0):
        return getattr(tirx, kind)(a, b)
    # The processor traps on a zero divisor, and on the lowest integer divided by -1.
    traps = tirx.any(b == 0, b.astype("int64") == -1)
    safe = getattr(tirx, kind)(a, tensors.select(traps, 1, b))
    return tensors.select(traps, a * b, safe) if kind.endswith("Div") else safe


def _truncated(a: Size, b: Size) -> Size:
    """The quotient, rounded towards zero as TIR's `Div` does it."""
    if isinstance(b, int) and b < 0:
        return 0 - _truncated(a, -b)
    return dims.maximum(a, 0) // b - dims.maximum(0 - a, 0) // b


def size_of(formula: Formula, sizes: Sequence[Size]) -> Size:
    """The value of a formula whose only leaves are sizes and constants."""
    match formula:
        case ("constant", "int64" | "int32", text):
            return int(text)
        case ("size", number):
            return sizes[int(number)]
        case ("cast", "int64" | "int32", x):
            return size_of(x, sizes)
        case ("Add" | "Sub" | "Mul" | "Min" | "Max" | "Div" | "Mod" | "FloorDiv" | "FloorMod" as kind, x, y):
            a, b = size_of(x, sizes), size_of(y, sizes)
            if kind in DIVISIONS:
                whole = 0 if b == 0 else a // b if kind.startswith("Floor") else _truncated(a, b)
                return whole if kind.endswith("Div") else a - whole * b
            return _ON_SIZES[kind](a, b)
    raise UnsupportedError("a size must be integer arithmetic on the sizes of the inputs")
