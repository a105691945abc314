"""A spelled-out layer norm needs more than fusion, since it reduces twice."""

from collections.abc import Iterator

from tilery.dsl.filters.arithmetic import Add, Divide, Multiply, Subtract
from tilery.dsl.filters.mathematics import FixedPower, Function
from tilery.dsl.filters.norms.layer import Standardize
from tilery.dsl.filters.reduction import Reduce
from tilery.dsl.operation import Op
from tilery.dsl.symbolic import dims
from tilery.schedules.passes.values import Value

_ROOTS, _INVERSE = (Function("sqrt"), FixedPower(0.5)), Function("reciprocal")


def replace_layer_norms(values: list[Value]) -> None:
    """Let each `(x - mean) / sqrt(variance + epsilon)` read `x` itself. What it no longer reads may go."""
    for value in values:
        for centred, shifted in _divisions_by_a_root(value):
            for variance, epsilon in _either_order(shifted, Add()):
                found, square = _centring(centred), _mean_of(variance)
                is_number = dims.volume(epsilon.shape) == 1 and value.shape == centred.shape
                if found and square and is_number and square[1] == found[1] and _squares(square[0], found):
                    value.op, value.sources = Standardize(found[1]), (found[0], epsilon)


def _sources(value: Value, *ops: Op) -> tuple[Value, ...]:
    """Its sources, if it is one of `ops` and only a step on the way."""
    return value.sources if value.is_on_the_way and value.op in ops else ()


def _either_order(value: Value, op: Op) -> Iterator[tuple[Value, Value]]:
    if pair := _sources(value, op):
        yield from ((pair[0], pair[1]), (pair[1], pair[0]))


def _divisions_by_a_root(value: Value) -> Iterator[tuple[Value, Value]]:
    """Each way to read `value` as `a / sqrt(b)`."""
    if value.op == Divide():
        yield from ((value.sources[0], b) for b in _sources(value.sources[1], *_ROOTS))
    elif value.op == Multiply():
        for a, factor in (value.sources, value.sources[::-1]):
            yield from ((a, b) for b in _sources(factor, FixedPower(-0.5)))
            yield from ((a, b) for root in _sources(factor, _INVERSE) for b in _sources(root, *_ROOTS))


def _mean_of(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    op = value.op
    if isinstance(op, Reduce) and op.how == "mean" and op.keepdims and _sources(value, op):
        return value.sources[0], op.axes
    return None


def _centring(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    """`x` and the axes, if `value` is `x - mean(x)`."""
    pair = _sources(value, Subtract())
    mean = _mean_of(pair[1]) if pair else None
    return mean if mean and mean[0] is pair[0] else None


def _squares(value: Value, centring: tuple[Value, tuple[int, ...]]) -> bool:
    factors = _sources(value, Multiply(), FixedPower(2.0))
    return bool(factors) and all(_centring(factor) == centring for factor in factors)
