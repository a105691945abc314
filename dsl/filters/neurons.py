"""Activation functions."""

import math
from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.checks import number
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Values, apply, filter_function
from tilery.dsl.filters.arithmetic import Maximum, Minimum
from tilery.dsl.filters.reduction import summed_to
from tilery.dsl.filters.reshaping import reshaped
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Access, Emit, Op, Part, Pointwise, expect_rank, expect_shape
from tilery.dsl.symbolic import boxes, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Tensor


class Neuron(Pointwise, stored_as="Neuron"):
    """A function of one floating-point value."""

    def function(self, x: Expr) -> Expr:
        raise NotImplementedError

    def scalar(self, *values: Expr) -> Expr:
        return self.function(*values)

    def in_kernel(self, x: Expr) -> Expr:
        """`function` for a custom kernel, whose gradient follows how it is written and not `derivative`."""
        return self.function(x)


def _activated(op: Neuron, x: ImageNode, name: str | None) -> ImageNode:
    made = apply(op, x, name=name)
    return op.in_kernel(tirx.convert(x)) if arguments.is_scalar(x) else made


class Relu(Neuron, stored_as="Relu"):
    cheap = True

    def function(self, x: Expr) -> Expr:
        return tensors.at_least(x, 0)

    def in_kernel(self, x: Expr) -> Expr:
        return tensors.select(x <= 0, 0, x)

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        return tensors.select(result <= 0, 0, incoming)


@filter_function
def relu(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """`max(x, 0)`. NaN stays NaN."""
    return _activated(Relu(), x, name)


@dataclass(frozen=True)
class Clip(Neuron, stored_as="Clip"):
    low: float
    high: float
    cheap = True

    def function(self, x: Expr) -> Expr:
        return tensors.at_most(tensors.at_least(x, self.low), self.high)

    def in_kernel(self, x: Expr) -> Expr:
        low, high = tensors.constant(min(self.low, self.high)), tensors.constant(self.high)
        return tensors.select(x <= low, low, tensors.select(x >= high, high, x))

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        low, high = tensors.constant(self.low), tensors.constant(self.high)
        return tensors.select(tirx.any(result <= low, result >= high), 0, incoming)


@filter_function
def clip(
    x: ImageNode, min: float | None = None, max: float | None = None, *, name: str | None = None
) -> ImageNode:
    """`x` limited to the range from `min` to `max`, either of which may be None."""
    low = -math.inf if min is None else number("min", min)
    return _activated(Clip(low, math.inf if max is None else number("max", max)), x, name)


@dataclass(frozen=True)
class Bound(Pointwise, stored_as="Bound"):
    """One side of a `clip` whose limit is a second operand. At the limit, that takes the whole gradient."""

    lower: bool

    @property
    def _extreme(self) -> Pointwise:
        return Maximum() if self.lower else Minimum()

    @property
    def kind(self) -> str:
        return self._extreme.kind

    def scalar(self, *values: Expr) -> Expr:
        return self._extreme.scalar(*values)

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return emit(self._extreme, *inputs)

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        x, limit = values
        is_limited = x <= limit if self.lower else x >= limit
        return tensors.select(is_limited, incoming, 0) if source else tensors.select(is_limited, 0, incoming)


class Sigmoid(Neuron, stored_as="Sigmoid"):
    def function(self, x: Expr) -> Expr:
        return tirx.sigmoid(x)

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        return incoming * result * (1 - result)


@filter_function
def sigmoid(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """`1 / (1 + exp(-x))`."""
    return apply(Sigmoid(), x, name=name)


class Tanh(Neuron, stored_as="Tanh"):
    def function(self, x: Expr) -> Expr:
        return tirx.tanh(x)

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        return incoming * (1 - result * result)


@filter_function
def tanh(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """The hyperbolic tangent."""
    return apply(Tanh(), x, name=name)


@dataclass(frozen=True)
class Linear(Neuron, stored_as="Linear"):
    scale: float
    shift: float
    cheap = True

    def function(self, x: Expr) -> Expr:
        return x * tensors.constant(self.scale) + tensors.constant(self.shift)


@filter_function
def linear(x: ImageNode, scale: float = 1.0, shift: float = 0.0, *, name: str | None = None) -> ImageNode:
    """`scale * x + shift`. For a fully connected layer see `dense`."""
    return apply(Linear(number("scale", scale), number("shift", shift)), x, name=name)


def _leak(x: Expr, slope: Expr) -> Expr:
    return tensors.select(x <= 0, x * slope, x)


@dataclass(frozen=True)
class LeakyRelu(Neuron, stored_as="LeakyRelu"):
    slope: float
    cheap = True

    def function(self, x: Expr) -> Expr:
        return _leak(x, tensors.constant(self.slope))

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        signed = result if self.slope >= 0 else values[0]
        return tensors.select(signed > 0, incoming, incoming * self.slope)


@filter_function
def leaky_relu(x: ImageNode, slope: float = 0.01, *, name: str | None = None) -> ImageNode:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return apply(LeakyRelu(number("slope", slope)), x, name=name)


@filter_function
def capped_relu(x: ImageNode, cap: float = 6.0, slope: float = 0.0, *, name: str | None = None) -> ImageNode:
    """`min(leaky_relu(x, slope), cap)`. By default it is ReLU6."""
    cap = checks.not_inplace("cap", cap)
    if number("slope", slope) == 0:
        return clip(x, 0, cap, name=name)
    return clip(leaky_relu(x, slope), None, cap, name=name)


class Rectify(Pointwise, stored_as="Rectify"):
    """A leaky ReLU whose slope is a second operand."""

    cheap = True

    def scalar(self, *values: Expr) -> Expr:
        return _leak(*values)

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        x, slope = values
        return (
            tensors.select(x > 0, 0, incoming * x)
            if source
            else tensors.select(x > 0, incoming, incoming * slope)
        )


class Prelu(Op, stored_as="Prelu"):
    access = Access.POINTWISE
    cheap = True
    roles = ("weight",)

    def shape(self, *shapes: Shape) -> Shape:
        x, weight = shapes
        expect_shape("weight", weight, (1,) if weight == (1,) else x[1:2])
        return x

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return box, boxes.broadcast(box[1:2], shapes[1])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, weight = inputs
        return tensors.compute(shape, lambda i: _leak(x[i], weight.broadcast(i[1:2])))

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        x, weight = inputs
        slopes = reshaped(emit, weight, (*weight.shape, *(1,) * (len(x.shape) - 2)))
        full = Rectify().backward(emit, source, incoming, result, x, slopes)
        return reshaped(emit, summed_to(emit, full, (x, slopes)[source].shape), inputs[source].shape)


@filter_function
def prelu(
    x: ImageNode, weight: Values = None, *, trainable: bool = True, name: str | None = None
) -> ImageNode:
    """A leaky ReLU whose slope is a parameter, one for each channel or one for all. It starts at 0.25."""
    expect_rank(arguments.node(x).shape, 2, "batch, channels, ...")
    slope = arguments.parameter_node("weight", weight, x.shape[1:2], arguments.filled(0.25))
    return apply(Prelu(), x, slope, name=name, trainable=trainable)


@dataclass(frozen=True)
class Elu(Neuron, stored_as="Elu"):
    alpha: float
    scale: float = 1.0

    def function(self, x: Expr) -> Expr:
        # Near zero `exp(x) - 1` cancels, and three terms of its series are exact to rounding.
        below = tensors.select(x > -0.02, x * (1 + x * (0.5 + x * (1 / 6))), tirx.exp(x) - 1)
        return tensors.select(x <= 0, below * self.alpha, x) * self.scale

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        (x,) = values
        return tensors.select(x > 0, incoming, incoming * tirx.exp(x) * self.alpha) * self.scale


@filter_function
def elu(x: ImageNode, alpha: float = 1.0, scale: float = 1.0, *, name: str | None = None) -> ImageNode:
    """`scale` times `x` where that is positive, and times `alpha * (exp(x) - 1)` elsewhere."""
    return apply(Elu(number("alpha", alpha), checks.not_inplace("scale", scale)), x, name=name)


@dataclass(frozen=True)
class HardSigmoid(Neuron, stored_as="HardSigmoid"):
    scale: float
    shift: float
    cheap = True

    def function(self, x: Expr) -> Expr:
        return Clip(0, 1).function(Linear(self.scale, self.shift).function(x))

    def in_kernel(self, x: Expr) -> Expr:
        return Clip(0, 1).in_kernel(Linear(self.scale, self.shift).function(x))

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        return Clip(0, 1).derivative(source, incoming * self.scale, result)


@filter_function
def hard_sigmoid(
    x: ImageNode, scale: float = 1 / 6, shift: float = 0.5, *, name: str | None = None
) -> ImageNode:
    """`clip(scale * x + shift, 0, 1)`."""
    return _activated(HardSigmoid(checks.not_inplace("scale", scale), number("shift", shift)), x, name)


class HardSwish(Neuron, stored_as="HardSwish"):
    def function(self, x: Expr) -> Expr:
        return x * HardSigmoid(1 / 6, 0.5).function(x)

    def in_kernel(self, x: Expr) -> Expr:
        return x * HardSigmoid(1 / 6, 0.5).in_kernel(x)

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        (x,) = values
        return tensors.select(x <= -3, 0, tensors.select(x < 3, incoming * (x * (1 / 3) + 0.5), incoming))


@filter_function
def hard_swish(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """`x * hard_sigmoid(x)`."""
    return _activated(HardSwish(), x, name)


class Silu(Neuron, stored_as="Silu"):
    def function(self, x: Expr) -> Expr:
        return x * tirx.sigmoid(x)


@filter_function
def silu(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """`x * sigmoid(x)`, also called swish."""
    return apply(Silu(), x, name=name)


class Softplus(Neuron, stored_as="Softplus"):
    def function(self, x: Expr) -> Expr:
        return tensors.at_least(x, 0) + tensors.log1p(tirx.exp(-tirx.abs(x)))

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        return incoming * tirx.sigmoid(values[0])


@filter_function
def softplus(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """`log(1 + exp(x))`. Large inputs do not overflow."""
    return apply(Softplus(), x, name=name)


class Mish(Neuron, stored_as="Mish"):
    def function(self, x: Expr) -> Expr:
        return x * tirx.tanh(Softplus().function(x))

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        (x,) = values
        gate = tirx.tanh(Softplus().function(x))
        return incoming * (gate + x * tirx.sigmoid(x) * (1 - gate * gate))


@filter_function
def mish(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """`x * tanh(softplus(x))`."""
    return apply(Mish(), x, name=name)


class Softsign(Neuron, stored_as="Softsign"):
    def function(self, x: Expr) -> Expr:
        return x / (1 + tirx.abs(x))

    def derivative(self, source: int, incoming: Expr, result: Expr, *values: Expr) -> Expr:
        below = 1 + tirx.abs(values[0])
        return incoming / (below * below)


@filter_function
def softsign(x: ImageNode, *, name: str | None = None) -> ImageNode:
    """`x / (1 + abs(x))`."""
    return apply(Softsign(), x, name=name)


@dataclass(frozen=True)
class Gelu(Neuron, stored_as="Gelu"):
    approximate: str

    def function(self, x: Expr) -> Expr:
        if self.approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
            return x * tirx.sigmoid(x * (1 + x * x * 0.044715) * math.sqrt(8 / math.pi))
        return x * 0.5 * (1 + tirx.erf(x * math.sqrt(0.5)))


@filter_function
def gelu(x: ImageNode, approximate: str = "none", *, name: str | None = None) -> ImageNode:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or with `approximate="tanh"` the usual estimate of it."""
    return apply(Gelu(checks.choice("approximate", approximate, ("none", "tanh"))), x, name=name)
