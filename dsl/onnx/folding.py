"""Operators evaluated at import, on constants and on sizes that may be open."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.dsl.errors import TileryError
from tilery.dsl.limits import MAX_EXPANDED_BYTES
from tilery.dsl.onnx import files
from tilery.dsl.onnx.call import Call, Outputs
from tilery.dsl.onnx.known import Known, Ratio, each
from tilery.dsl.onnx.moves import slice_bounds
from tilery.dsl.onnx.pointwise import gives_bfloat16
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Dim, Size, ceil_div, never_negative

FOLD_LIMIT = 1 << 16
"""The most elements that folding makes out of fewer. A kernel makes larger arrays, in planned memory."""
SIZES_LIMIT = 64
"""An array this small may hold sizes, and is folded however much has been."""
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


class _DeclinedError(Exception):
    """The result is too large, or cannot be written in terms of sizes."""


def fold(call: Call) -> Outputs | None:
    """The outputs of a node whose inputs are all known, or None if a filter must compute them."""
    try:
        with np.errstate(all="ignore"):
            return _FOLDERS[call.proto.op_type](call) if call.proto.op_type in _FOLDERS else None
    except _DeclinedError:
        return None


def evaluate(call: Call) -> list[Known]:
    """The outputs by ONNX's reference code, for a setting that `fold` cannot give."""
    from onnx.reference import ReferenceEvaluator

    inputs = {name: call.array(position) for position, name in enumerate(call.proto.input) if name}
    with np.errstate(all="ignore"):
        outputs = ReferenceEvaluator(call.proto, opsets={"": call.opset}).run(None, inputs)
    return [Known.of(output) for output in outputs]


def _limit(call: Call, count: float) -> None:
    values = (call.value(i) for i in range(len(call.proto.input)) if call.has(i))
    largest = max(value.array.size for value in values if isinstance(value, Known))
    is_spent = count > SIZES_LIMIT and call.scope.folded_bytes > MAX_EXPANDED_BYTES
    if is_spent or count > max(largest, FOLD_LIMIT):
        raise _DeclinedError
    call.scope.folded_bytes += int(count) * max(call.known(0).dtype.itemsize, 4)


def _fixed(call: Call, position: int) -> list[int]:
    if call.has(position) and call.known(position).is_open:
        raise _DeclinedError
    found: list[int] = call.integers(position, default=[])
    return found


def _arrays(call: Call) -> list[np.ndarray]:
    return [call.known(position).array for position in range(len(call.proto.input))]


def _moving(move: Callable[[Call, np.ndarray], Any]) -> Callable[[Call], Known]:
    return lambda call: Known.of(move(call, call.known(0).array), call.known(0).dtype)


def _reshape(call: Call, x: np.ndarray) -> np.ndarray:
    literal = call.attribute("allowzero", 0)
    return x.reshape([x.shape[i] if n == 0 and not literal else n for i, n in enumerate(_fixed(call, 1))])


def _gather(call: Call, x: np.ndarray) -> Any:
    axis = call.attribute("axis", 0)
    _limit(call, len(_fixed(call, 1)) * x.size / max(x.shape[axis], 1))
    return np.take(x, call.array(1), axis)


def _slice(call: Call, x: np.ndarray) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for start, stop, axis, step in zip(*slice_bounds(call), strict=True):
        if isinstance(start, Dim) or isinstance(stop, Dim):
            raise _DeclinedError
        index[axis] = slice(start, stop, step)
    return x[tuple(index)]


def _concat(call: Call, _: np.ndarray) -> np.ndarray:
    _limit(call, sum(array.size for array in _arrays(call)))
    return np.concatenate(_arrays(call), call.attribute("axis"))


def _expand(call: Call, x: np.ndarray) -> np.ndarray:
    shape = np.broadcast_shapes(x.shape, _fixed(call, 1))
    _limit(call, math.prod(shape))
    return np.broadcast_to(x, shape)


def _tile(call: Call, x: np.ndarray) -> np.ndarray:
    _limit(call, x.size * math.prod(_fixed(call, 1)))
    return np.tile(x, _fixed(call, 1))


def _split(call: Call) -> list[Known]:
    x = call.known(0)
    axis = call.attribute("axis", 0)
    count = len(call.proto.output)
    even = [ceil_div(x.array.shape[axis], call.attribute("num_outputs", count))] * count
    ends = np.cumsum(_fixed(call, 1) or call.attribute("split", even))
    return [Known.of(piece, x.dtype) for piece in np.split(x.array, ends[:-1], axis)]


def _product(call: Call, x: np.ndarray) -> Any:
    axes = tuple(call.integers(1, "axes", ()))
    if x.dtype == object and call.known(0).dtype.kind == "f":
        raise _DeclinedError
    chosen = axes if axes or call.attribute("noop_with_empty_axes", 0) else None
    call.ignore("noop_with_empty_axes")
    return np.prod(x, chosen, keepdims=bool(call.attribute("keepdims", 1)))


def _filled(call: Call) -> Known:
    shape, value = _fixed(call, 0), call.attribute("value", None)
    _limit(call, math.prod(shape))
    return Known.of(np.full(shape, np.float32(0) if value is None else files.array_of(value).reshape(())))


def _range(call: Call) -> Known:
    start, limit, step = (_fixed(call, position)[0] for position in range(3))
    count = max(math.ceil((limit - start) / step), 0)
    _limit(call, count)
    call.ignore("stash_type")
    return Known.of(start + step * np.arange(count), call.known(0).dtype)


def _cast(call: Call) -> Known:
    call.ignore("saturate", "round_mode")  # which apply only to 8-bit floats
    x, like = call.known(0), call.proto.op_type == "CastLike"
    dtype = call.scope.type_of(call.proto.input[1]) if like else files.numpy_type(call.attribute("to"))
    _limit(call, x.array.size)
    is_bfloat16 = gives_bfloat16(call)
    if not x.is_open:
        return Known.of(x.array.astype(files.BFLOAT16) if is_bfloat16 else x.array, dtype)
    if dtype.kind == "b":
        return Known.of(each(lambda n: 1 - _equal(Ratio.of(n).excess(Ratio(0)), 0), x.array), dtype)
    if dtype.itemsize < 4 or is_bfloat16:  # a size may not survive it
        raise _DeclinedError
    return Known.of(
        each(lambda n: Ratio.of(n) if dtype.kind == "f" else Ratio.of(n).truncated(), x.array), dtype
    )


def _elementwise(
    constant: Callable[..., Any],
    on_sizes: Callable[..., Any] | None = None,
    on_ratios: Callable[..., Any] | None = None,
    result: type | None = None,
) -> Callable[[Call], Known]:
    def folder(call: Call) -> Known:
        arrays, dtype = _arrays(call), call.known(0).dtype
        _limit(call, np.broadcast(*arrays).size)
        if all(array.dtype != object for array in arrays):
            return Known.of(constant(*arrays), result or dtype)
        function = on_ratios if dtype.kind == "f" else on_sizes
        if dtype == np.float32 and on_ratios in _ARITHMETIC:
            function = lambda a, b: a.in_float32(on_ratios, b)  # noqa: E731
        if function is None:
            raise _DeclinedError
        try:
            arrays = [each(Ratio.of, array) if dtype.kind == "f" else array for array in arrays]
        except TileryError:
            raise _DeclinedError from None
        return Known.of(each(function, *arrays), result or dtype)

    return folder


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _remainder(call: Call) -> Known:
    if call.attribute("fmod", 0):
        return _elementwise(np.fmod, lambda a, b: a - Ratio(a, b).truncated() * b)(call)
    return _elementwise(np.mod, lambda a, b: a - Ratio(a, b).floor() * b)(call)


def _is_positive(size: Size) -> Size:
    """1 or 0, which is what an open truth value is."""
    if never_negative(size - 1) or never_negative(-size):
        return int(never_negative(size - 1))
    return dims.minimum(size if never_negative(size) else dims.maximum(size, 0), 1)


def _equal(a: Size, b: Size) -> Size:
    if -1 in (a, b):  # PyTorch's exporter asks whether a size is -1, which no size is
        return int(a == b)
    return 1 - _is_positive(a - b) - _is_positive(b - a)


def _comparison(constant: Callable[..., Any], truth: Callable[[Size], Size]) -> Callable[[Call], Known]:
    """`truth` is given a size with the sign of the difference."""
    return _elementwise(constant, lambda a, b: truth(a - b), lambda a, b: truth(a.excess(b)), bool)


def _larger(pick: Callable[[Size, Size], Size]) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: a.extreme(pick, b)


def _clip(call: Call) -> Known:
    x = call.known(0)
    if call.opset < 11 or any(call.has(n) and call.known(n).array.size != 1 for n in (1, 2)):
        raise _DeclinedError
    array, is_real = x.array, x.dtype.kind == "f"
    for position, pick in ((1, dims.maximum), (2, dims.minimum)):
        limit = call.known(position).array if call.has(position) else None
        if limit is not None and object not in (array.dtype, limit.dtype):
            array = (np.maximum if position == 1 else np.minimum)(array, limit)
        elif limit is not None and is_real:
            array = each(_larger(pick), each(Ratio.of, array), each(Ratio.of, limit))
        elif limit is not None:
            array = each(pick, array, limit)
    return Known.of(array, x.dtype)


def _reduction(
    on_sizes: Callable[[Any, Any], Any], on_ratios: Callable[[Any, Any], Any] | None
) -> Callable[[Call], Known]:
    """Of a whole vector that holds sizes."""

    def reduce(call: Call, x: np.ndarray) -> Any:
        function = on_ratios if call.known(0).dtype.kind == "f" else on_sizes
        if (
            x.ndim != 1
            or not 0 < x.size <= SIZES_LIMIT
            or not function
            or call.attribute("noop_with_empty_axes", 0)
        ):
            raise _DeclinedError
        if x.dtype != object and x.dtype.kind == "f":
            raise _DeclinedError
        call.integers(1, "axes")
        total = functools.reduce(function, map(Ratio.of, x.tolist()) if function is on_ratios else x.tolist())
        return np.array([total] if call.attribute("keepdims", 1) else total, dtype=object)

    return _moving(reduce)


def _power(call: Call) -> Known:
    x, exponent = call.known(0), call.number(1)
    if not x.is_open or call.known(1).array.ndim > x.array.ndim:
        raise _DeclinedError
    if exponent == 0.5 and x.dtype.kind == "f":
        return Known.of(each(lambda n: Ratio.of(n).root(), x.array), x.dtype)
    if exponent != 2:
        raise _DeclinedError
    return Known.of(
        each(
            lambda n: Ratio.of(n).in_float32(operator.mul, Ratio.of(n)) if x.dtype.kind == "f" else n * n,
            x.array,
        ),
        x.dtype,
    )


def _nearest(a: Ratio) -> Ratio:
    """Halves go to the even neighbour."""
    twice = a.in_float32(operator.mul, Ratio(2))
    up, is_tie = (twice.floor() + 1) // 2, _equal(twice.excess(Ratio(twice.floor())), 0) * (twice.floor() % 2)
    return Ratio(up - is_tie * (up % 2))


def _where(call: Call) -> Known:
    _limit(call, np.broadcast(*_arrays(call)).size)
    condition, a, b = _arrays(call)
    if call.known(0).is_open:
        if call.known(1).dtype.kind == "f":
            raise _DeclinedError
        return Known.of(each(lambda c, x, y: c * x + (1 - c) * y, condition, a, b), call.known(1).dtype)
    return Known.of(np.where(condition, a, b), call.known(1).dtype)


def _variadic(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(function, values)


def _extreme(constant: Callable[..., Any], pick: Callable[[Size, Size], Size]) -> Callable[[Call], Known]:
    return _elementwise(_variadic(constant), _variadic(pick), _variadic(_larger(pick)))


_FOLDERS: dict[str, Callable[[Call], Outputs]] = {
    "Add": _elementwise(np.add, operator.add, operator.add),
    "Sub": _elementwise(np.subtract, operator.sub, operator.sub),
    "Mul": _elementwise(np.multiply, operator.mul, operator.mul),
    "Div": _elementwise(_divide, lambda a, b: Ratio(a, b).truncated(), operator.truediv),
    "Mod": _remainder,
    "Neg": _elementwise(np.negative, operator.neg, operator.neg),
    "Abs": _elementwise(np.abs, lambda a: dims.maximum(a, -a)),
    "Floor": _elementwise(np.floor, on_ratios=lambda a: Ratio(a.floor())),
    "Ceil": _elementwise(np.ceil, on_ratios=lambda a: -Ratio((-a).floor())),
    "Round": _elementwise(np.rint, on_ratios=_nearest),
    "Sqrt": _elementwise(np.sqrt, on_ratios=Ratio.root),
    "Reciprocal": _elementwise(np.reciprocal, on_ratios=lambda a: Ratio(1).in_float32(operator.truediv, a)),
    "Pow": _power,
    "Max": _extreme(np.maximum, dims.maximum),
    "Min": _extreme(np.minimum, dims.minimum),
    "Clip": _clip,
    "ReduceMax": _reduction(dims.maximum, _larger(dims.maximum)),
    "ReduceMin": _reduction(dims.minimum, _larger(dims.minimum)),
    "ReduceSum": _reduction(operator.add, None),
    "Equal": _elementwise(np.equal, _equal, lambda a, b: _equal(a.excess(b), 0), bool),
    "Greater": _comparison(np.greater, _is_positive),
    "GreaterOrEqual": _comparison(np.greater_equal, lambda excess: _is_positive(excess + 1)),
    "Less": _comparison(np.less, lambda excess: _is_positive(-excess)),
    "LessOrEqual": _comparison(np.less_equal, lambda excess: _is_positive(1 - excess)),
    "And": _elementwise(np.logical_and, operator.mul),
    "Or": _elementwise(np.logical_or, lambda a, b: a + b - a * b),
    "Not": _elementwise(np.logical_not, lambda a: 1 - a),
    "Where": _where,
    "Cast": _cast,
    "CastLike": _cast,
    "ConstantOfShape": _filled,
    "Range": _range,
    "Split": _split,
    "Identity": _moving(lambda _, x: x),
    "Reshape": _moving(_reshape),
    "Gather": _moving(_gather),
    "Slice": _moving(_slice),
    "Concat": _moving(_concat),
    "Expand": _moving(_expand),
    "Tile": _moving(_tile),
    "ReduceProd": _moving(_product),
    "Transpose": _moving(lambda call, x: x.transpose(call.attribute("perm", None))),
    "Squeeze": _moving(lambda call, x: x.squeeze(tuple(call.integers(1, "axes", ())) or None)),
    "Unsqueeze": _moving(lambda call, x: np.expand_dims(x, tuple(call.integers(1, "axes")))),
}
