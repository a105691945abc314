"""Instance normalization, and its state."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tilery.dsl.checks import checked_epsilon
from tilery.dsl.data_sources import read_role
from tilery.dsl.errors import ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Values, filter_function
from tilery.dsl.filters.norms.coefficients import (
    DEFAULT_EPSILON,
    ROWS,
    Normalize,
    NormSums,
    check_per_channel,
    norm_gradient,
    parameter_boxes,
    pick_row,
    table_shape,
)
from tilery.dsl.filters.reduction import reduced
from tilery.dsl.filters.reshaping import Concat
from tilery.dsl.nodes import Filter, ImageNode, ParameterNode
from tilery.dsl.operation import Emit, Op, Part, StateOp, expect_rank
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor


@dataclass(frozen=True)
class GammaAndBeta:
    """Instance normalization's parameters. `session.reload({filter name: this})` installs them."""

    gamma: np.ndarray
    beta: np.ndarray


@dataclass(frozen=True)
class InstanceNormState:
    """Instance normalization's state.

    Attributes:
        instance_normalization: The filter that made it.
        mean: Of each image and channel, with shape (batch, channels).
        inv_std: `1 / sqrt(variance + epsilon)`, with the same shape.
        gamma_and_beta: The parameters that the run used.
        gradient_for_gamma: Summed over the batch. None in a graph with no backward pass through it.
        gradient_for_beta: Likewise.
    """

    instance_normalization: Filter | None
    mean: np.ndarray
    inv_std: np.ndarray
    gamma_and_beta: GammaAndBeta
    gradient_for_gamma: np.ndarray | None = None
    gradient_for_beta: np.ndarray | None = None


class InstanceStatistics(StateOp, stored_as="InstanceStatistics"):
    """The table of coefficients for each image and channel."""

    roles = ("gamma", "beta", "epsilon")
    spatial = True
    across_batch: ClassVar[bool] = False

    def shape(self, *shapes: Shape) -> Shape:
        x = shapes[0]
        expect_rank(x, 2 if self.across_batch else 3, "batch, channels, height, width")
        check_per_channel(self, x, shapes[1:])
        if any(dims.falls_short(size, 1) for size in x[2:]):
            raise ShapeError(f"needs at least one pixel, and got shape {dims.show(x)}")
        return table_shape(len(ROWS), x, 1 if self.across_batch else x[0])

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        x = shapes[0]
        images = (0, x[0]) if self.across_batch else box[1]
        return ((images, box[2], *boxes.whole(x[2:])), *parameter_boxes(box[2], shapes[1:]))

    @staticmethod
    def rows(first: Expr, offset: Expr, variance: Expr, gamma: Expr, beta: Expr, epsilon: Expr) -> list[Expr]:
        """The coefficients of a channel whose mean is `first + offset`."""
        mean, inv_std = first + offset, 1 / tirx.sqrt(variance + epsilon)
        lost = offset - (mean - first)  # to rounding the mean; the shift makes up for it
        return [mean, gamma * inv_std, beta - lost * gamma * inv_std, inv_std, gamma, beta, variance]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, gamma, beta, epsilon = inputs
        pixels = tuple(range(2, len(x.shape)))
        axes = (0, *pixels) if self.across_batch else pixels
        count = tensors.real(dims.volume(tuple(x.shape[axis] for axis in axes)))
        first = tensors.compute(shape[1:], lambda i: x[(*i[:2], *(0,) * len(i[2:]))])
        moved = tensors.compute(x.shape, lambda i: x[i] - first.broadcast(i))
        total = reduced(moved, axes, tensors.sum_over)
        centred = tensors.compute(x.shape, lambda i: moved[i] - total.broadcast(i) / count)
        squares = reduced(tensors.compute(x.shape, lambda i: centred[i] * centred[i]), axes, tensors.sum_over)

        def element(index: Index) -> Expr:
            at, channel = index[1:], index[2:3]
            moments = first[at], total[at] / count, squares[at] / count
            return pick_row(index[0], self.rows(*moments, gamma[channel], beta[channel], epsilon[()]))

        return tensors.compute(shape, element)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 3 * dims.volume(shapes[0])

    @staticmethod
    def unpack(array: np.ndarray, owner: Filter | None) -> InstanceNormState:
        rows = dict(zip(ROWS, array.reshape(array.shape[:3]), strict=True))
        # Every image has the same gamma and beta. An empty batch shows none.
        gamma, beta = (rows[role][:1].reshape(-1) for role in ("gamma", "beta"))
        return InstanceNormState(owner, rows["mean"], rows["inv_std"], GammaAndBeta(gamma, beta))


class InstanceGradientState(StateOp, stored_as="InstanceGradientState"):
    """The table of coefficients, and below it the sums that are the gradients of beta and gamma."""

    def shape(self, *shapes: Shape) -> Shape:
        return table_shape(len(ROWS) + 2, shapes[1], shapes[1][0])

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        table = emit(InstanceStatistics(), *inputs[1:])
        return emit(Concat(0), table, emit(NormSums(across_batch=False), *inputs[:2], table))

    @staticmethod
    def unpack(array: np.ndarray, owner: Filter | None) -> InstanceNormState:
        beta, gamma = array[len(ROWS) :].reshape(2, *array.shape[1:3]).sum(1)
        state = InstanceStatistics.unpack(array[: len(ROWS)], owner)
        return dataclasses.replace(state, gradient_for_gamma=gamma, gradient_for_beta=beta)


class InstanceNorm(Op, stored_as="InstanceNorm"):
    roles = InstanceStatistics.roles
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        InstanceStatistics().shape(*shapes)
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return ((*box[:2], *boxes.whole(shapes[0][2:])), *parameter_boxes(box[1], shapes[1:]))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        table = InstanceStatistics().define(table_shape(len(ROWS), shape, shape[0]), *inputs)
        return Normalize().define(shape, inputs[0], table)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 6 * dims.volume(shape)

    def state(self) -> StateOp:
        return InstanceStatistics()

    def state_after_gradient(self) -> StateOp:
        return InstanceGradientState()

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        table = emit(InstanceStatistics(), *inputs)
        return norm_gradient(emit, source, incoming, inputs[0], table, across_batch=False)


class NormalizationFilter(Filter, stored_as="NormalizationFilter"):
    """A filter whose last source is its epsilon."""

    @property
    def epsilon(self) -> float:
        """What is added to the variance. It is data: changing it needs no new kernel."""
        setting = self.sources[-1]
        assert isinstance(setting, ParameterNode)
        return float(str(setting.value))  # the shortest decimal, so that 1e-5 reads back as 1e-5

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        setting = self.sources[-1]
        assert isinstance(setting, ParameterNode)
        setting.value = checked_epsilon(value)


@filter_function
def instance_norm(
    x: ImageNode,
    gamma: Values = None,
    beta: Values = None,
    *,
    epsilon: float | None = None,
    data_source: object | None = None,
    trainable: bool = True,
    name: str | None = None,
) -> ImageNode:
    """`(x - mean) * gamma / sqrt(variance + epsilon) + beta`, for each image and channel.

    The variance is biased. The filter's state is an `InstanceNormState`.

    Args:
        gamma: One for each channel; ones by default.
        beta: One for each channel; zeros by default.
        epsilon: The data source's, or else 1e-5, by default. `node.filter.epsilon` is writable.
        data_source: An object with `gamma()`, `beta()` and optionally `epsilon`, which
            `session.reload()` reads again.

    Example:
        >>> y = ty.instance_norm(ty.image("x", channels=32), name="norm1")
        >>> y.filter.state.export = True
    """
    sources = norm_sources(x, {"gamma": gamma, "beta": beta}, epsilon, data_source)
    made = NormalizationFilter(InstanceNorm(), sources, name, trainable)
    made.data_source = data_source
    return made.result


def norm_sources(
    x: ImageNode, values: dict[str, Values], epsilon: float | None, source: object | None
) -> list[ImageNode]:
    """`x`, a node for each parameter, given by its role, and epsilon."""
    expect_rank(arguments.node(x).shape, 2, "batch, channels, ...")
    sources = [x]
    for role, value in values.items():
        initial = arguments.filled(1 if role in ("gamma", "variance") else 0)
        sources.append(
            arguments.parameter_node(role, arguments.given(role, value, source), x.shape[1:2], initial)
        )
    if epsilon is None and source is not None:
        epsilon = read_role(source, "epsilon", required=False)
    setting = ParameterNode(np.zeros((), np.float32), (), "epsilon")
    setting.value = DEFAULT_EPSILON if epsilon is None else checked_epsilon(epsilon)
    setting.listed = False
    return [*sources, setting]
