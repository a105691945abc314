"""Instance and batch normalization.

Both are `(x - mean) * scale + shift` for coefficients that are found first. Subtracting the mean
before scaling is what keeps a large offset from swamping a small spread.
"""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tilery.dsl.data_sources import checked_epsilon, read_role
from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters import arguments
from tilery.dsl.filters.arguments import Values, filter_function
from tilery.dsl.filters.backward import Row, pointwise
from tilery.dsl.filters.layout import Concat, reshaped
from tilery.dsl.filters.norm_gradients import ROWS, NormSums, norm_gradient
from tilery.dsl.filters.reduction import reduced, summed_to
from tilery.dsl.nodes import Filter, ImageNode, ParameterNode
from tilery.dsl.operation import Access, Emit, Op, Part, StateOp, expect_rank, expect_shape
from tilery.dsl.symbolic import dims, tensors
from tilery.dsl.symbolic.dims import Shape, Size
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

DEFAULT_EPSILON = 1e-5
DEFAULT_MOMENTUM = 0.1


def _table_shape(rows: int, x: Shape, images: Size) -> Shape:
    # One axis more than x, so that fusion never takes the table for an operand of x's shape.
    return (rows, images, x[1], *(1,) * (len(x) - 2))


def _pick(row: Expr, values: list[Expr]) -> Expr:
    chosen = values[-1]
    for number in reversed(range(len(values) - 1)):
        chosen = tensors.select(row == number, values[number], chosen)
    return chosen


def _check_per_channel(op: Op, x: Shape, parameters: tuple[Shape, ...]) -> None:
    for role, shape in zip(op.roles, parameters, strict=True):
        expect_shape(role, shape, () if role == "epsilon" else (x[1],))


class Normalize(Op):
    """Applies a table of coefficients."""

    access = Access.POINTWISE
    cheap = True

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, table = inputs

        def element(index: Index) -> Expr:
            mean, scale, shift = (table.broadcast((row, *index)) for row in range(3))
            return (x[index] - mean) * scale + shift

        return tensors.compute(shape, element)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 3 * dims.volume(shape)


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


class InstanceStatistics(StateOp):
    """The table of coefficients for each image and channel."""

    roles = ("gamma", "beta", "epsilon")
    spatial = True
    across_batch: ClassVar[bool] = False

    def shape(self, *shapes: Shape) -> Shape:
        x = shapes[0]
        expect_rank(x, 2 if self.across_batch else 3, "batch, channels, height, width")
        _check_per_channel(self, x, shapes[1:])
        if any(dims.falls_short(size, 1) for size in x[2:]):
            raise ShapeError(f"needs at least one pixel, and got shape {dims.show(x)}")
        return _table_shape(len(ROWS), x, 1 if self.across_batch else x[0])

    @staticmethod
    def rows(first: Expr, offset: Expr, variance: Expr, gamma: Expr, beta: Expr, epsilon: Expr) -> list[Expr]:
        """The coefficients of a channel whose mean is `first + offset`."""
        mean, inv_std = first + offset, 1 / tirx.sqrt(variance + epsilon)
        lost = offset - (mean - first)  # to rounding the mean; the shift makes up for it
        return [mean, gamma * inv_std, beta - lost * gamma * inv_std, inv_std, gamma, beta, variance]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, gamma, beta, epsilon = inputs
        axes = (0,) * self.across_batch + tuple(range(2, len(x.shape)))
        count = tensors.real(dims.volume(tuple(x.shape[axis] for axis in axes)))
        first = tensors.compute(shape[1:], lambda i: x[(*i[:2], *(0,) * len(i[2:]))])
        moved = tensors.compute(x.shape, lambda i: x[i] - first.broadcast(i))
        total = reduced(moved, axes, tensors.sum_over)
        centred = tensors.compute(x.shape, lambda i: moved[i] - total.broadcast(i) / count)
        squares = reduced(tensors.compute(x.shape, lambda i: centred[i] * centred[i]), axes, tensors.sum_over)

        def element(index: Index) -> Expr:
            at, channel = index[1:], index[2:3]
            moments = first[at], total[at] / count, squares[at] / count
            return _pick(index[0], self.rows(*moments, gamma[channel], beta[channel], epsilon[()]))

        return tensors.compute(shape, element)

    def flops(self, shape: Shape, *shapes: Shape) -> Size:
        return 3 * dims.volume(shapes[0])

    @staticmethod
    def unpack(array: np.ndarray, owner: Filter | None) -> InstanceNormState:
        rows = dict(zip(ROWS, array.reshape(array.shape[:3]), strict=True))
        # Every image has the same gamma and beta. An empty batch shows none.
        gamma, beta = (rows[role][:1].reshape(-1) for role in ("gamma", "beta"))
        return InstanceNormState(owner, rows["mean"], rows["inv_std"], GammaAndBeta(gamma, beta))


class BatchStatistics(InstanceStatistics):
    """One row of coefficients for the whole batch."""

    across_batch = True


class InstanceGradientState(StateOp):
    """The table of coefficients, and below it the sums that are the gradients of beta and gamma."""

    def shape(self, *shapes: Shape) -> Shape:
        return _table_shape(len(ROWS) + 2, shapes[1], shapes[1][0])

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        table = emit(InstanceStatistics(), *inputs[1:])
        return emit(Concat(0), table, emit(NormSums(across_batch=False), *inputs[:2], table))

    @staticmethod
    def unpack(array: np.ndarray, owner: Filter | None) -> InstanceNormState:
        beta, gamma = array[len(ROWS) :].reshape(2, *array.shape[1:3]).sum(1)
        state = InstanceStatistics.unpack(array[: len(ROWS)], owner)
        return dataclasses.replace(state, gradient_for_gamma=gamma, gradient_for_beta=beta)


class InstanceNorm(Op):
    roles = InstanceStatistics.roles
    spatial = True

    def shape(self, *shapes: Shape) -> Shape:
        InstanceStatistics().shape(*shapes)
        return shapes[0]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        table = InstanceStatistics().define(_table_shape(len(ROWS), shape, shape[0]), *inputs)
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


@dataclass(frozen=True)
class RunningStatistics(Op):
    """The table of coefficients for batch norm. It reads only parameters, so it is computed once."""

    rank: int

    def shape(self, *shapes: Shape) -> Shape:
        return _table_shape(3, (1, shapes[0][0], *(1,) * (self.rank - 2)), 1)

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(index: Index) -> Expr:
            gamma, beta, mean, variance = (x[index[2:3]] for x in inputs[:4])
            return _pick(index[0], [mean, gamma / tirx.sqrt(variance + inputs[4][()]), beta])

        return tensors.compute(shape, element)


class BatchNorm(Op):
    """Normalizes by the stored statistics."""

    roles = ("gamma", "beta", "mean", "variance", "epsilon")

    def shape(self, *shapes: Shape) -> Shape:
        expect_rank(shapes[0], 2, "batch, channels, ...")
        _check_per_channel(self, shapes[0], shapes[1:])
        return shapes[0]

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        x, *parameters = inputs
        return emit(Normalize(), x, emit(RunningStatistics(len(x.shape)), *parameters))

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        x, *parameters = inputs
        table = emit(RunningStatistics(len(x.shape)), *parameters)
        mean, scale = (emit(Row(row), table) for row in range(2))
        if source == 0:
            return emit(Rescale(), incoming, table)
        role, (gamma, _, _, variance, epsilon) = self.roles[source - 1], parameters
        terms = (
            incoming
            if role in ("beta", "mean")
            else pointwise(emit, lambda g, v, m: g * (v - m), incoming, x, mean)
        )
        total = reshaped(emit, summed_to(emit, terms, mean.shape), gamma.shape)

        def scaled(g: Expr, scale: Expr, variance: Expr, epsilon: Expr) -> Expr:
            spread = variance + epsilon
            return {
                "gamma": g / tirx.sqrt(spread),
                "beta": g,
                "mean": g * scale * -1,
                "variance": g * scale * -0.5 / spread,
            }[role]

        return pointwise(emit, scaled, total, reshaped(emit, scale, gamma.shape), variance, epsilon)


class Rescale(Op):
    """Applies just the scale in a table of coefficients."""

    access = Access.POINTWISE
    cheap = True

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        x, table = inputs
        return tensors.compute(shape, lambda i: x[i] * table.broadcast((ROWS.index("scale"), *i)))


@dataclass(frozen=True)
class TrainingBatchNorm(Op):
    """Normalizes by the batch's statistics. It has the inputs of `BatchNorm`, and skips the stored ones."""

    unbiased: bool = True
    """Whether the running variance follows the unbiased estimate, as in PyTorch, or not, as in ONNX."""
    roles = BatchNorm.roles
    spatial = True

    @property
    def kind(self) -> str:
        return "batch_norm"

    def shape(self, *shapes: Shape) -> Shape:
        x = BatchNorm().shape(*shapes)
        if dims.falls_short(x[0] * dims.volume(x[2:]), 1 + self.unbiased):
            raise ShapeError(
                f"shape {dims.show(x)} has too few values in each channel for batch statistics; "
                "use a larger batch, or freeze it"
            )
        return x

    @staticmethod
    def table(emit: Emit, *inputs: Part) -> Part:
        return emit(BatchStatistics(), *inputs[:3], inputs[-1])

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return emit(Normalize(), inputs[0], self.table(emit, *inputs))

    def gradient(self, source: int, incoming: ImageNode, forward: Filter) -> ImageNode | None:
        return super().gradient(source, incoming, forward) if source < 3 else None

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return norm_gradient(emit, source, incoming, inputs[0], self.table(emit, *inputs), across_batch=True)


@dataclass(frozen=True)
class BatchMoment(Op):
    """The mean or the variance that `TrainingBatchNorm` finds, from the same inputs."""

    role: str
    unbiased: bool

    def shape(self, *shapes: Shape) -> Shape:
        BatchNorm().shape(*shapes)
        return shapes[1]

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        row = emit(Row(ROWS.index(self.role)), TrainingBatchNorm.table(emit, *inputs))
        row, x = reshaped(emit, row, inputs[1].shape), inputs[0].shape
        if self.role == "mean" or not self.unbiased:
            return row
        count = x[0] * dims.volume(x[2:])
        return pointwise(emit, lambda v: v * tensors.ratio(tensors.real(count), tensors.real(count - 1)), row)


class NormalizationFilter(Filter):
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


class BatchNormFilter(NormalizationFilter):
    """Attributes:
    frozen: Whether training normalizes by the stored statistics, and leaves them as they are.
    """

    settings = (*Filter.settings, "momentum", "frozen")
    frozen = False
    _momentum = DEFAULT_MOMENTUM

    @property
    def momentum(self) -> float:
        """How far each training step moves the stored statistics towards the batch's."""
        return self._momentum

    @momentum.setter
    def momentum(self, value: float) -> None:
        if not 0 <= arguments.number("momentum", value) <= 1:
            raise ArgumentError(f"momentum must be from 0 to 1, and got {value}")
        self._momentum = float(value)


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
    made = NormalizationFilter(
        InstanceNorm(), _sources(x, [gamma, beta], epsilon, data_source), name, trainable
    )
    made.data_source = data_source
    return made.result


@filter_function
def batch_norm(
    x: ImageNode,
    gamma: Values = None,
    beta: Values = None,
    mean: Values = None,
    variance: Values = None,
    *,
    epsilon: float | None = None,
    momentum: float = DEFAULT_MOMENTUM,
    frozen: bool = False,
    data_source: object | None = None,
    trainable: bool = True,
    name: str | None = None,
) -> ImageNode:
    """`(x - mean) * gamma / sqrt(variance + epsilon) + beta`, with stored statistics for each channel.

    Gamma and variance default to ones, beta and mean to zeros, and epsilon to 1e-5. A data source
    has a method for each of the four.

    A training graph uses each batch's own statistics, and moves the stored ones towards them by
    `momentum`. With `frozen` it keeps to the stored ones, and trains only gamma and beta.
    """
    sources = _sources(x, [gamma, beta, mean, variance], epsilon, data_source)
    made = BatchNormFilter(BatchNorm(), sources, name, trainable)
    made.data_source, made.momentum, made.frozen = data_source, momentum, bool(frozen)
    return made.result


def _sources(
    x: ImageNode, values: list[Values], epsilon: float | None, source: object | None
) -> list[ImageNode]:
    expect_rank(arguments.node(x).shape, 2, "batch, channels, ...")
    sources = [x]
    for role, value in zip(BatchNorm.roles, values, strict=False):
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
