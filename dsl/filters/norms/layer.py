"""Layer normalization. It finds the mean first, so a large offset costs no precision."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from tilery.dsl.checks import checked_epsilon
from tilery.dsl.errors import ArgumentError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Values, apply, filter_function
from tilery.dsl.filters.norms.coefficients import DEFAULT_EPSILON
from tilery.dsl.filters.reduction import Reduce, reduced, summed_to
from tilery.dsl.nodes import ImageNode
from tilery.dsl.operation import Emit, Op, Part, broadcast, expect_shape, pointwise
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


def _mean(x: Tensor, axes: tuple[int, ...]) -> Callable[[Index], Expr]:
    share = tensors.ratio(tensors.real(1), tensors.real(dims.volume(tuple(x.shape[a] for a in axes))))
    total = reduced(x, axes, tensors.sum_over)
    return lambda i: total.broadcast(i) * share


def _over_root_mean_square(x: Tensor, axes: tuple[int, ...], epsilon: Callable[[Index], Expr]) -> Tensor:
    square = _mean(tensors.compute(x.shape, lambda i: x[i] * x[i]), axes)
    return tensors.compute(x.shape, lambda i: x[i] * (1 / tirx.sqrt(square(i) + epsilon(i))))


def _standardized(x: Tensor, axes: tuple[int, ...], epsilon: Callable[[Index], Expr]) -> Tensor:
    mean = _mean(x, axes)
    return _over_root_mean_square(tensors.compute(x.shape, lambda i: x[i] - mean(i)), axes, epsilon)


@dataclass(frozen=True)
class Standardize(Op, stored_as="Standardize"):
    """Layer norm with no gamma or beta, and epsilon as its second input. Spelled-out ones become this."""

    axes: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return boxes.whole_along(box, self.axes, shapes[0]), boxes.broadcast(box, shapes[1])

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return _standardized(inputs[0], self.axes, inputs[1].broadcast)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 5 * dims.volume(shape)


class RmsNorm(Standardize, stored_as="RmsNorm"):
    """The same without subtracting the mean."""

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        return _over_root_mean_square(inputs[0], self.axes, inputs[1].broadcast)


@dataclass(frozen=True)
class LayerNorm(Op, stored_as="LayerNorm"):
    axes: tuple[int, ...]
    epsilon: float
    roles = ("gamma", "beta")

    def shape(self, *shapes: Shape) -> Shape:
        expect_shape("gamma and beta, once broadcast,", broadcast(*shapes), shapes[0])
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        x, *others = shapes
        return (boxes.whole_along(box, self.axes, x), *(boxes.broadcast(box, shape) for shape in others))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, gamma, *beta = inputs
        unit = _standardized(x, self.axes, lambda _: self.epsilon)

        def element(i: Index) -> Expr:
            return (
                unit[i] * gamma.broadcast(i) + beta[0].broadcast(i) if beta else unit[i] * gamma.broadcast(i)
            )

        return tensors.compute(shape, element)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 7 * dims.volume(shape)

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        (x, gamma, *_), mean = inputs, Reduce("mean", self.axes, keepdims=True)
        if source == 2:
            return summed_to(emit, incoming, inputs[2].shape)
        centred = pointwise(emit, operator.sub, x, emit(mean, x))
        variance = emit(mean, pointwise(emit, lambda d: d * d, centred))
        inv_std = pointwise(emit, lambda v: 1 / tirx.sqrt(v + self.epsilon), variance)
        unit = pointwise(emit, operator.mul, centred, inv_std)
        if source == 1:
            return summed_to(emit, pointwise(emit, operator.mul, incoming, unit), gamma.shape)
        scaled = pointwise(emit, operator.mul, incoming, gamma)
        means = emit(mean, scaled), emit(mean, pointwise(emit, operator.mul, scaled, unit))
        return pointwise(emit, lambda g, u, s, a, b: (g - a - u * b) * s, scaled, unit, inv_std, *means)


def gamma_and_beta(gamma: Values, beta: Values, shape: Shape) -> list[ImageNode]:
    nodes = [arguments.parameter_node("gamma", gamma, shape, arguments.filled(1))]
    if beta is not False:
        nodes.append(arguments.parameter_node("beta", beta, shape, arguments.filled(0)))
    return nodes


def _is_normalized_shape(gamma: Values, x: Shape, first: int) -> bool:
    """Whether it is what PyTorch takes in gamma's place: the last sizes of `x`, and not a value for each."""
    sizes = gamma if isinstance(gamma, tuple | list) else [gamma]
    if not 0 < len(sizes) <= len(x) or x[first:] == (len(sizes),) or any(type(n) is not int for n in sizes):
        return False
    return all(
        n == size or (n > 1 and not isinstance(size, int))
        for n, size in zip(sizes[::-1], x[::-1], strict=False)
    )


@filter_function
def layer_norm(
    x: ImageNode,
    gamma: Values = None,
    beta: Values = None,
    *,
    axis: int = -1,
    epsilon: float = DEFAULT_EPSILON,
    trainable: bool = True,
    name: str | None = None,
) -> ImageNode:
    """`(x - mean) * gamma / sqrt(variance + epsilon) + beta`, over the axes from `axis` on.

    Gamma and beta have the shape of those axes, and default to ones and zeros. `beta=False` leaves it out.
    """
    first = arguments.axis_of(x, axis)
    if _is_normalized_shape(gamma, x.shape, first):
        raise ArgumentError(
            f"gamma is {gamma}, which looks like PyTorch's normalized_shape; give the first axis to "
            "normalize as axis=, or write gamma as floats"
        )
    op = LayerNorm(tuple(range(first, len(x.shape))), checked_epsilon(epsilon))
    return apply(op, x, *gamma_and_beta(gamma, beta, x.shape[first:]), name=name, trainable=trainable)
