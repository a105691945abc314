"""Running totals along an axis."""

import math
from dataclasses import dataclass

from tilery.dsl.checks import flag
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import apply, filter_function
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Op, Part, pointwise, same_number_type
from tilery.dsl.symbolic import boxes, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

STARTS = {"sum": 0, "prod": 1, "log_sum_exp": -math.inf}


@dataclass(frozen=True)
class Cumulative(Op, stored_as="Cumulative"):
    how: str
    axis: int
    reverse: bool = False
    exclusive: bool = False
    sequential = True

    @property
    def kind(self) -> str:
        return f"cumulative_{self.how}"

    @property
    def start(self) -> float:
        return STARTS[self.how]

    def combine(self, a: Expr, b: Expr) -> Expr:
        if self.how != "log_sum_exp":
            return a + b if self.how == "sum" else a * b
        gap = tensors.select(a == b, 0, tirx.abs(a - b))  # which two equal infinities would make NaN
        return tensors.larger(a, b) + tensors.log1p(tirx.exp(gap * -1))

    def dtype(self, *dtypes: str) -> str:
        return super().dtype(*dtypes) if self.how == "log_sum_exp" else same_number_type(*dtypes)

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (boxes.whole_along(box, [self.axis], shapes[0]),)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def term(index: Index, k: Index) -> Expr:
            ahead = k[0] - index[self.axis] if self.reverse else index[self.axis] - k[0]
            value = inputs[0][tensors.replaced(index, [self.axis], k)]
            return tensors.select(ahead >= int(self.exclusive), value, self.start)

        length = (shape[self.axis],)
        return tensors.compute(
            shape, lambda i: tensors.fold(self.combine, self.start, length, lambda k: term(i, k))
        )

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        (x,), later = inputs, Cumulative("sum", self.axis, not self.reverse, self.exclusive)
        if self.how == "sum":
            return emit(later, incoming)
        if self.how == "prod":
            return self._product_gradient(emit, later, incoming, result, x)
        later = Cumulative(self.how, self.axis, not self.reverse, self.exclusive)

        def one_sign(sign: int) -> Part:
            def logarithm(g: Expr, y: Expr) -> Expr:
                return tensors.select(g * sign > 0, tirx.log(tirx.abs(g)) - y, -math.inf)

            return emit(later, pointwise(emit, logarithm, incoming, result))

        return pointwise(
            emit, lambda v, a, b: tirx.exp(a + v) - tirx.exp(b + v), x, one_sign(1), one_sign(-1)
        )

    def _product_gradient(self, emit: Emit, later: Op, incoming: Part, result: Part, x: Part) -> Part:
        """Only the first zero has a gradient: that of the products with a 1 in its place."""
        zeros = emit(
            Cumulative("sum", self.axis, self.reverse),
            pointwise(emit, lambda v: tensors.converted(v == 0, "float32"), x),
        )
        lifted = pointwise(emit, lambda v, n: tensors.select(tirx.all(v == 0, n == 1), 1, v), x, zeros)
        plain, at_zero = (
            emit(later, pointwise(emit, lambda g, y: g * y, incoming, y))
            for y in (result, emit(self, lifted))
        )

        def slope(v: Expr, n: Expr, a: Expr, b: Expr) -> Expr:
            return tensors.select(n == 0, a / v, tensors.select(tirx.all(v == 0, n == 1), b, 0))

        return pointwise(emit, slope, x, zeros, plain, at_zero)


def _scan(how: str, x: ImageNode, axis: int, reverse: bool, exclusive: bool, name: str | None) -> ImageNode:
    op = Cumulative(how, arguments.axis_of(x, axis), flag("reverse", reverse), flag("exclusive", exclusive))
    return apply(op, x, name=name)


@filter_function
def cumsum(
    x: ImageNode, axis: int, *, reverse: bool = False, exclusive: bool = False, name: str | None = None
) -> ImageNode:
    """The running sum along an axis. `reverse` starts at its end, and `exclusive` omits the value itself."""
    return _scan("sum", x, axis, reverse, exclusive, name)


@filter_function
def cumprod(
    x: ImageNode, axis: int, *, reverse: bool = False, exclusive: bool = False, name: str | None = None
) -> ImageNode:
    """The running product along an axis. The arguments are those of `cumsum`."""
    return _scan("prod", x, axis, reverse, exclusive, name)


@filter_function
def log_cumsum_exp(
    x: ImageNode, axis: int, *, reverse: bool = False, exclusive: bool = False, name: str | None = None
) -> ImageNode:
    """`log(cumsum(exp(x)))`, without overflow."""
    return _scan("log_sum_exp", x, axis, reverse, exclusive, name)
