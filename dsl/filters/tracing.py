"""Running a user's function on TVM's symbolic values, so that Python's operators mean what they say."""

import dis
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tilery.dsl.errors import ArgumentError, DTypeError, ShapeError, TileryError
from tilery.dsl.filters.mathematics import absolute, power
from tilery.dsl.symbolic.lazy_tvm import te, tirx, tvm

_FORMS = (
    "In place of `if`, `and`, `or`, `not`, `in`, `max` or NumPy, use ty.where, `&`, `|`, `~`, "
    "ty.maximum, ty.exp and the like, or tvm.tirx"
)
_MISSING_OPERATORS: dict[str, Callable[..., Any]] = {
    "__pow__": power,
    "__rpow__": lambda exponent, base: power(base, exponent),
    "__abs__": absolute,
}
"""What people write in a function of scalars, and TVM's expressions lack."""

SCAN_TAG = "tilery.scan"
"""Marks a result of `te.scan`. Its attributes are the scan's inits, updates and states, and its number."""

_turn = threading.RLock()
"""TVM's classes are changed while a function runs, so one thread traces at a time."""


@contextmanager
def tracing() -> Iterator[None]:
    """Mend the operators of TVM's expressions, and explain what goes wrong in a user's function."""
    with _turn, ExitStack() as changes:
        for kind, name, method in _mended_operators(threading.get_ident()):
            changes.enter_context(_replacing(kind, name, method))
        changes.enter_context(_replacing(te.operation._ffi_api, "ScanOp", _scan_maker(threading.get_ident())))
        try:
            yield
        except TileryError:
            raise
        except Exception as error:  # whatever the user's function, or TVM on its behalf, raises
            raise ArgumentError(
                f"the function failed on TVM's symbolic values ({type(error).__name__}: {error}). {_FORMS}"
            ) from error


@contextmanager
def _replacing(kind: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    old = vars(kind).get(name)
    setattr(kind, name, method)
    try:
        yield
    finally:
        if old is None:
            delattr(kind, name)
        else:
            setattr(kind, name, old)


def _scan_maker(thread: int) -> Callable[..., Any]:
    """TVM's own scan takes no int64 sizes. This one only notes its arguments, on ordinary tensors."""
    original = te.operation._ffi_api.ScanOp

    def make(name: str, tag: str, attrs: Any, axis: Any, *lists: Any) -> Any:
        if threading.get_ident() != thread:
            return original(name, tag, attrs, axis, *lists)
        noted = dict(zip(("inits", "updates", "states"), map(list, lists), strict=False))
        for init, update, state in zip(*noted.values(), strict=True):
            _check_scan(init, update, state, noted["inits"][0].shape[0])

        def output(number: int) -> Any:
            state = noted["states"][number]
            return te.compute(state.shape, lambda *i: state(*i), name, SCAN_TAG, {**noted, "number": number})

        return types.SimpleNamespace(output=output)

    return make


def _check_scan(init: Any, update: Any, state: Any, initial_steps: Any) -> None:
    if not isinstance(state.op, te.PlaceholderOp):
        raise ArgumentError("the state of a scan must be a te.placeholder")
    if not init.dtype == update.dtype == state.dtype:
        raise DTypeError("the init, the update and the state of a scan must have one type")
    pairs = zip((initial_steps, *state.shape[1:], *state.shape), (*init.shape, *update.shape), strict=False)
    known = [pair for pair in pairs if all(isinstance(size, tirx.IntImm) for size in pair)]
    if not init.ndim == update.ndim == state.ndim or any(a.value != b.value for a, b in known):
        raise ShapeError(
            "a scan's update must have its state's shape, and so must its init but for the steps"
        )


def _mended_operators(thread: int) -> list[tuple[type, str, Callable[..., Any]]]:
    """To TVM, `a == b` is true if both are one object, and `a in {0, 1}` is false. Its own code needs it."""
    expression = tvm.ir.expr.ExprWithOp
    plain_hash, variable = tvm.ir.Expr.__hash__, tirx.Var("v", "int64")

    def is_users(frame: types.FrameType) -> bool:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        return threading.get_ident() == thread and package not in ("tvm", "tvm_ffi", "tilery")

    def truth(comparison: Any) -> bool:
        if not is_users(sys._getframe(1)) or _is_same_integer(comparison):
            return bool(comparison.__nonzero__())
        if isinstance(folded := comparison.asobject(), tirx.IntImm):
            return bool(folded.value)
        raise ArgumentError(f"`==` and `!=` on a symbolic value have no truth value yet. {_FORMS}")

    def hashed(value: Any) -> int:
        frame = sys._getframe(1)
        if is_users(frame) and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "CONTAINS_OP":
            raise ArgumentError(f"a symbolic value cannot be looked for in a set or a dict. {_FORMS}")
        return int(plain_hash(value))

    return [
        *(
            (kind, *item)
            for kind in (expression, te.tensor.TensorSlice)
            for item in _MISSING_OPERATORS.items()
        ),
        *((type(comparison), "__bool__", truth) for comparison in (variable == 0, variable != 0)),
        (expression, "__hash__", hashed),
    ]


def _is_same_integer(comparison: Any) -> bool:
    """Such as one open size, in two shapes. A float may be NaN, which differs from itself."""
    a, b = comparison.a, comparison.b
    return bool(tvm.ir.is_prim_expr(a) and a.same_as(b) and "int" in str(a.ty.dtype))
