"""Expressions as Metal can compute them.

Schedules index in int64, which is slow on a GPU. Whatever provably fits is narrowed to int32.
"""

import math
import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import tirx

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.symbolic.tensors import Expr, dtype_of, identical
from tilery.schedules.common.expressions import COMPARISONS, DIVISIONS

PRECISE = (
    *("exp", "log", "sqrt", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("exp2", "exp10", "log2", "log10", "rsqrt", "atan2", "fmod", "divide"),
)
"""The functions taken from `precise::`. Under fast-math the plain ones lose accuracy, or give NaN."""
_IN_PRELUDE = (
    *("erf", "sigmoid", "pow", "log1p", "hypot", "min", "max"),
    *("isnan", "less", "less_equal", "equal", "opaque"),
)
"""The functions of Tilery's prelude. Each also takes infinity's bits, which fast-math cannot assume away."""
FUNCTIONS = {
    **{name: f"precise::{name}" for name in PRECISE},
    **{name: name for name in ("floor", "ceil", "trunc", "fabs", "copysign")},
    "round": "rint",
    "nearbyint": "rint",
    **{name: f"tilery_{name}" for name in _IN_PRELUDE},
}
"""Metal's name for each float32 function, by TVM's name."""
WRAPPING = {tirx.Add: "tilery_add", tirx.Sub: "tilery_subtract", tirx.Mul: "tilery_multiply"}
"""The prelude's integer arithmetic. With the operators, an overflow would be undefined."""

_INT32, _ANY = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)
_QUIET_NAN_BIT, _LARGEST_FLOAT = 1 << 22, 3.4028235e38
_RANGES = {"bool": (0, 1), "uint8": (0, 255), "int8": (-128, 127), "uint16": (0, 65535), "int32": _INT32}
_MODULAR: dict[type, Callable[[Expr, Expr], Expr]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
}
_AS_CALLS = {
    tirx.Div: "divide",
    tirx.Mod: "fmod",
    tirx.Min: "min",
    tirx.Max: "max",
    tirx.LT: "less",
    tirx.LE: "less_equal",
    tirx.EQ: "equal",
}
_MIRRORED = {tirx.GT: tirx.LT, tirx.GE: tirx.LE}
_SAME_IN_METAL = (
    "if_then_else",
    "reinterpret",
    "shift_",
    "bitwise_",
    "call_extern",
    "tvm_storage_sync",
    "simdgroup",
)


@dataclass(frozen=True)
class Ranged:
    """An int64 value and its bounds. Its expression is int32 if those allow it."""

    expr: Expr
    low: int
    high: int

    @property
    def fits(self) -> bool:
        return _INT32[0] <= self.low and self.high <= _INT32[1]


def constant(value: int) -> Ranged:
    return Ranged(tirx.IntImm("int32" if _INT32[0] <= value <= _INT32[1] else "int64", value), value, value)


def cast(value: Expr, dtype: str) -> Expr:
    return value if dtype_of(value) == dtype else value.astype(dtype)


def _is_zero(value: Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and value.value == 0


def _bounds(kind: type, a: Ranged, b: Ranged) -> tuple[int, int]:
    """The bounds of a binary operation, by interval arithmetic."""
    if kind in (tirx.Min, tirx.Max):
        pick = min if kind is tirx.Min else max
        return pick(a.low, b.low), pick(a.high, b.high)
    if kind in _MODULAR:
        corners = [_MODULAR[kind](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        return (min(corners), max(corners)) if _ANY[0] <= min(corners) and max(corners) <= _ANY[1] else _ANY
    if kind not in DIVISIONS or b.low < 0 or a.low == _ANY[0]:
        return _ANY
    if kind in (tirx.Div, tirx.FloorDiv):
        return min(a.low, 0) // max(b.low, 1), max(a.high, 0) // max(b.low, 1)
    return 1 - b.high if kind is tirx.Mod and a.low < 0 else 0, max(b.high - 1, 0)


def _arithmetic(
    kind: type, a: Expr, b: Expr, is_nonnegative: bool = False, may_overflow: bool = True
) -> Expr:
    """A binary operation on integers, with floor division and wrap-around spelled out as Metal needs them."""
    if kind in WRAPPING and may_overflow:
        return tirx.call_pure_extern(dtype_of(a), WRAPPING[kind], a, b)
    if kind not in DIVISIONS:
        return {**_MODULAR, tirx.Min: tirx.min, tirx.Max: tirx.max}.get(kind, kind)(a, b)
    is_quotient = kind in (tirx.Div, tirx.FloorDiv)
    folds = isinstance(b, tirx.IntImm) and b.value > 0
    quotient, rest = (tirx.truncdiv(a, b), tirx.truncmod(a, b)) if folds else (tirx.Div(a, b), tirx.Mod(a, b))
    if is_nonnegative or kind in (tirx.Div, tirx.Mod):
        return quotient if is_quotient else rest
    rounded_up = tirx.any(tirx.all(rest < 0, b > 0), tirx.all(rest > 0, b < 0))
    return (
        tirx.Select(rounded_up, quotient - 1, quotient)
        if is_quotient
        else tirx.Select(rounded_up, rest + b, rest)
    )


class Scalars:
    """Translates expressions. A subclass says what variables, loads and infinity become."""

    def variable(self, variable: Expr) -> Expr | Ranged:
        raise NotImplementedError

    def load(self, load: Expr) -> Expr:
        raise NotImplementedError

    def infinity_bits(self) -> Expr:
        raise NotImplementedError

    def call(self, e: Expr) -> Expr:
        name = e.op.name.rpartition(".")[2]
        arguments = [self.value(argument) for argument in e.args]
        if name in FUNCTIONS:
            return self._function(name, dtype_of(e), *arguments)
        if not any(part in name for part in _SAME_IN_METAL):
            raise UnsupportedError(f"Metal has no function {name!r}")
        return tirx.call_intrin(e.ty, e.op, *arguments)

    def _function(self, name: str, dtype: str, *arguments: Expr) -> Expr:
        extra = [self.infinity_bits()] if name in _IN_PRELUDE else []
        return tirx.call_pure_extern(dtype, FUNCTIONS[name], *arguments, *extra)

    def address(self, e: Expr) -> Expr:
        """An offset in a buffer as an int32. It fits, because the buffer does."""
        if type(e) in _MODULAR:
            return _MODULAR[type(e)](self.address(e.a), self.address(e.b))
        return cast(self.integer(e).expr if dtype_of(e) == "int64" else self.value(e), "int32")

    def integer(self, e: Expr) -> Ranged:
        """An int64 expression with its bounds, narrowed to int32 if those allow it."""
        if isinstance(e, tirx.IntImm):
            return constant(int(e.value))
        if isinstance(e, tirx.Var):
            found = self.variable(e)
            assert isinstance(found, Ranged)
            return found
        if isinstance(e, tirx.Cast):
            source = dtype_of(e.value)
            if source in _RANGES:
                return Ranged(cast(self.value(e.value), "int32"), *_RANGES[source])
            return (
                self.integer(e.value)
                if source == "int64"
                else Ranged(cast(self.value(e.value), "int64"), *_ANY)
            )
        if isinstance(e, tirx.Select):
            a, b = self.integer(e.true_value), self.integer(e.false_value)
            chosen = tirx.Select(self.value(e.condition), *self._same_width(a, b))
            return Ranged(chosen, min(a.low, b.low), max(a.high, b.high))
        if not hasattr(e, "b"):
            return Ranged(self.call(e) if isinstance(e, tvm.ir.Call) else self.load(e), *_ANY)
        a, b = self.integer(e.a), self.integer(e.b)
        result = Ranged(None, *_bounds(type(e), a, b))
        is_nonnegative, may_overflow = min(a.low, b.low) >= 0, (result.low, result.high) == _ANY
        found = _arithmetic(type(e), *self._same_width(a, b, result.fits), is_nonnegative, may_overflow)
        if isinstance(found, tirx.IntImm):
            return constant(int(found.value))
        return Ranged(cast(found, "int32") if result.fits else found, result.low, result.high)

    @staticmethod
    def _same_width(a: Ranged, b: Ranged, may_be_narrow: bool = True) -> tuple[Expr, Expr]:
        dtype = "int32" if a.fits and b.fits and may_be_narrow else "int64"
        return cast(a.expr, dtype), cast(b.expr, dtype)

    def value(self, e: Expr) -> Expr:
        """Any expression, translated and with its type unchanged."""
        if isinstance(e, tvm.ir.StringImm) or not isinstance(e.ty, tvm.ir.PrimType):
            return self.call(e) if isinstance(e, tvm.ir.Call) else e
        dtype = dtype_of(e)
        if dtype == "int64":
            return cast(self.integer(e).expr, dtype)
        if isinstance(e, tirx.Var):
            return self.variable(e)
        if isinstance(e, tirx.IntImm | tirx.FloatImm):
            return e if isinstance(e, tirx.IntImm) else cast(self._float_constant(float(e.value)), dtype)
        if isinstance(e, tvm.ir.Call):
            return self.call(e)
        if isinstance(e, tirx.Cast):
            return cast(
                self.integer(e.value).expr if dtype_of(e.value) == "int64" else self.value(e.value), dtype
            )
        if isinstance(e, tirx.Select):
            condition, a, b = map(self.value, (e.condition, e.true_value, e.false_value))
            if dtype == "bool":
                return tirx.Or(tirx.And(condition, a), tirx.And(tirx.Not(condition), b))
            return tirx.Select(condition, a, b)
        if isinstance(e, tirx.Not):
            return tirx.Not(self.value(e.a))
        return self._binary(e, dtype) if hasattr(e, "b") else self.load(e)

    def _binary(self, e: Expr, dtype: str) -> Expr:
        if isinstance(e, COMPARISONS) and dtype_of(e.a) == "int64":
            return type(e)(*self._same_width(self.integer(e.a), self.integer(e.b)))
        a, b = self.value(e.a), self.value(e.b)
        if dtype in ("uint8", "int8", "uint16"):  # C++ would widen the result, and not wrap it
            return cast(_arithmetic(type(e), cast(a, "int32"), cast(b, "int32"), is_nonnegative=True), dtype)
        if dtype_of(e.a) == "float32":
            return self._of_floats(type(e), dtype, a, b)
        is_signed_arithmetic = dtype == "int32" and type(e) in WRAPPING
        is_division = "int" in dtype and isinstance(e, DIVISIONS)
        return _arithmetic(type(e), a, b) if is_signed_arithmetic or is_division else type(e)(a, b)

    def _of_floats(self, kind: type, dtype: str, a: Expr, b: Expr) -> Expr:
        """A binary operation on floats.

        Under fast-math, Metal's own comparisons may give either answer for NaN.
        """
        if kind is tirx.NE:
            return tirx.Not(self._of_floats(tirx.EQ, dtype, a, b))
        if kind in _MIRRORED:
            kind, a, b = _MIRRORED[kind], b, a
        if kind in _AS_CALLS:
            return self._function(_AS_CALLS[kind], dtype, a, b)
        # x - x and x * 0 are ways to test for a NaN, and the compiler would make constants of them.
        if kind is tirx.Sub and identical(a, b):
            b = self._function("opaque", dtype, b)
        elif kind is tirx.Mul:
            a, b = (self._function("opaque", dtype, x) if _is_zero(x) else x for x in (a, b))
        return kind(a, b)

    def _float_constant(self, value: float) -> Expr:
        if not math.isfinite(value):
            # Fast-math lets the compiler drop whatever touches a literal infinity or NaN.
            extra = _QUIET_NAN_BIT if math.isnan(value) else -(2**31) * (value < 0)
            return tirx.reinterpret(
                "float32",
                self.infinity_bits() | tirx.IntImm("int32", extra) if extra else self.infinity_bits(),
            )
        packed = struct.pack("f", value)
        printed = float(f"{value:e}")  # TVM prints seven digits
        if abs(printed) < _LARGEST_FLOAT and struct.pack("f", printed) == packed:
            return tirx.FloatImm("float32", value)
        bits = tirx.IntImm("uint32", struct.unpack("I", packed)[0])
        return tirx.call_pure_extern("float32", "as_type<float>", bits)
