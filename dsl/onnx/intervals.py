"""Bounds on a node's values, by interval arithmetic over the filters that make it.

They size buffers, and each run checks them. So one that fails, as for NaN, gives an error and no wrong value.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilery.dsl.errors import UnsupportedError
from tilery.dsl.filters.arithmetic import Add, Divide, Maximum, Minimum, Multiply, Subtract
from tilery.dsl.filters.control import Choose
from tilery.dsl.filters.counting import Trim
from tilery.dsl.filters.indexing import Expand, Gather, Slice, Split, Tile, Transpose
from tilery.dsl.filters.logic import Cast, Where
from tilery.dsl.filters.mathematics import Function
from tilery.dsl.filters.neurons import Bound, Clip, Relu, Sigmoid
from tilery.dsl.filters.reduction import Reduce
from tilery.dsl.filters.reshaping import Concat, Identity, Reshaping
from tilery.dsl.filters.scattering import TakeAlong
from tilery.dsl.filters.selection import Kept
from tilery.dsl.filters.sizes import Sizes
from tilery.dsl.nodes import ConstantNode, ImageNode, ParameterNode
from tilery.dsl.onnx.known import Ratio
from tilery.dsl.symbolic import dims
from tilery.dsl.symbolic.dims import Size, never_negative

Extent: TypeAlias = Size | None
"""A distance from zero. None is infinite."""

FARTHEST = 2**31
"""A constant beyond this is a stand-in for infinity."""


class Interval(NamedTuple):
    """From `-below` to `above`. It always holds zero, so the signs of its ends are known."""

    below: Extent = None
    above: Extent = None

    def __neg__(self) -> "Interval":
        return Interval(self.above, self.below)


def interval_of(node: ImageNode) -> Interval:
    found: dict[ImageNode, Interval] = {}
    stack = [node]
    while stack:
        last, operands = stack[-1], _operands(stack[-1])
        waiting = [operand for operand in operands if operand not in found]
        stack += waiting
        if not waiting and stack.pop() not in found:
            found[last] = Interval()
            with contextlib.suppress(UnsupportedError):  # a formula that has grown too long
                found[last] = _interval(last, [found[operand] for operand in operands])
    return found[node]


def _operands(node: ImageNode) -> Sequence[ImageNode]:
    """The sources whose intervals give the node's."""
    if node.filter is None:
        return ()
    match node.filter.op:
        case Add() | Subtract() | Multiply() | Maximum() | Minimum() | Bound() | Concat():
            return node.filter.sources
        case Where() | Choose():
            return node.filter.sources[1:]
        case Gather() | TakeAlong() | Kept() | Slice() | Split() | Trim() | Divide() | Clip() | Relu():
            return node.filter.sources[:1]
        case Transpose() | Reshaping() | Expand() | Tile():
            return node.filter.sources
        case Identity() | Cast(to="float32" | "int64" | "int32") | Reduce(how="max" | "min" | "mean"):
            return node.filter.sources
        case Function() if node.filter.kind in ("ceil", "floor", "round"):  # the ends are whole numbers
            return node.filter.sources
    return ()


def _interval(node: ImageNode, given: Sequence[Interval]) -> Interval:
    if isinstance(node, ConstantNode | ParameterNode):
        return _between(float(node.value.min(initial=0)), float(node.value.max(initial=0)))
    if node.filter is None:
        return Interval()
    match node.filter.op:
        case Sizes(values=values):
            return _union([Interval(_positive_part(-size), _positive_part(size)) for size in values])
        case Sigmoid():
            return Interval(0, 1)
        case Add():
            return Interval(*map(_sum, *given))
        case Subtract():
            return Interval(*map(_sum, given[0], -given[1]))
        case Multiply():
            a, b = map(_exact, node.filter.sources)
            if b is not None:
                return _scaled(given[0], b)
            return _product(*given) if a is None else _scaled(given[1], a)
        case Divide():
            divisor = _exact(node.filter.sources[1])
            return Interval() if divisor is None else _scaled(given[0], Ratio(1) / divisor)
        case Maximum() | Bound(lower=True):
            return _maximum(*given)
        case Minimum() | Bound():
            return -_maximum(-given[0], -given[1])
        case Clip(low=low, high=high):
            return -_maximum(-_maximum(given[0], _between(low, low)), -_between(high, high))
        case Relu():
            return Interval(0, given[0].above)
    return _union(given) if given else Interval()


def _exact(node: ImageNode) -> Ratio | None:
    """Its value, if that is one number which follows from sizes."""
    if isinstance(node, ConstantNode | ParameterNode):
        is_number = node.value.size == 1 and abs(node.value.item()) < FARTHEST
        return Ratio.of(node.value.item()) if is_number else None
    if node.filter is None:
        return None
    match node.filter.op:
        case Sizes(values=(size,)):
            return Ratio(size)
        case Cast(to="float32"):
            return _exact(node.filter.sources[0])
        case Divide() if node.dtype == "float32":
            a, b = map(_exact, node.filter.sources)
            return a and b and a / b
    return None


def _between(low: float, high: float) -> Interval:
    return Interval(*(math.ceil(max(end, 0)) if end < FARTHEST else None for end in (-low, high)))


def _positive_part(size: Size) -> Size:
    return size if never_negative(size) else 0 if never_negative(-size) else dims.maximum(size, 0)


def _sum(a: Extent, b: Extent) -> Extent:
    return None if a is None or b is None else a + b


def _larger(a: Extent, b: Extent) -> Extent:
    if a is None or b is None:
        return None
    if b == 0 or never_negative(a - b):
        return a
    return b if a == 0 or never_negative(b - a) else dims.maximum(a, b)


def _smaller(a: Extent, b: Extent) -> Extent:
    if a is None or b is None:
        return b if a is None else a
    larger = _larger(a, b)
    return b if larger == a else a if larger == b else dims.minimum(a, b)


def _union(intervals: Sequence[Interval]) -> Interval:
    return Interval(
        *(functools.reduce(_larger, dict.fromkeys(ends)) for ends in zip(*intervals, strict=True))
    )


def _maximum(a: Interval, b: Interval) -> Interval:
    return Interval(_smaller(a.below, b.below), _larger(a.above, b.above))


def _product(a: Interval, b: Interval) -> Interval:
    def times(x: Extent, y: Extent) -> Extent:
        return 0 if 0 in (x, y) else None if x is None or y is None else x * y

    return Interval(_larger(*map(times, a, -b)), _larger(*map(times, a, b)))


def _scaled(interval: Interval, factor: Ratio) -> Interval:
    if factor.denominator == 0:
        return Interval()
    factor = factor.reduced()
    above, below = (
        _larger(_positive_part(n), _positive_part(-n)) for n in (factor.numerator, factor.denominator)
    )
    assert above is not None and below is not None

    def scaled(end: Extent) -> Extent:
        """One for the quotient's rounding, and one for float32's."""
        return end if end is None or end == 0 else end * above // below + 2

    result = Interval(*map(scaled, interval))
    if (above, below) == (factor.numerator, factor.denominator):
        return result
    return _union([result, -result])
