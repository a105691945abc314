"""Batch normalization: by stored statistics, or in training by the batch's own."""

from dataclasses import dataclass

from tilery.dsl import checks
from tilery.dsl.errors import ArgumentError, ShapeError
from tilery.dsl.filters.arguments import Values, filter_function
from tilery.dsl.filters.norms.coefficients import (
    ROWS,
    Normalize,
    Rescale,
    check_per_channel,
    norm_gradient,
    parameter_boxes,
    pick_row,
    table_shape,
)
from tilery.dsl.filters.norms.instance import InstanceStatistics, NormalizationFilter, norm_sources
from tilery.dsl.filters.reduction import summed_to
from tilery.dsl.filters.reshaping import Row, reshaped
from tilery.dsl.nodes import Filter, ImageNode
from tilery.dsl.operation import Emit, Op, Part, expect_rank, pointwise
from tilery.dsl.symbolic import boxes, dims, tensors
from tilery.dsl.symbolic.boxes import Box
from tilery.dsl.symbolic.dims import Shape
from tilery.dsl.symbolic.lazy_tvm import tirx
from tilery.dsl.symbolic.tensors import Expr, Index, Tensor

DEFAULT_MOMENTUM = 0.1


@dataclass(frozen=True)
class RunningStatistics(Op, stored_as="RunningStatistics"):
    """The table of coefficients for batch norm. It reads only parameters, so it is computed once."""

    rank: int

    def shape(self, *shapes: Shape) -> Shape:
        return table_shape(3, (1, shapes[0][0], *(1,) * (self.rank - 2)), 1)

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return tuple(parameter_boxes(box[2], shapes))

    def define(self, shape: Shape, *inputs: Tensor) -> Tensor:
        def element(index: Index) -> Expr:
            gamma, beta, mean, variance = (x[index[2:3]] for x in inputs[:4])
            return pick_row(index[0], [mean, gamma / tirx.sqrt(variance + inputs[4][()]), beta])

        return tensors.compute(shape, element)


class BatchNorm(Op, stored_as="BatchNorm"):
    """Normalizes by the stored statistics."""

    roles = ("gamma", "beta", "mean", "variance", "epsilon")

    def shape(self, *shapes: Shape) -> Shape:
        expect_rank(shapes[0], 2, "batch, channels, ...")
        check_per_channel(self, shapes[0], shapes[1:])
        return shapes[0]

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (box, *parameter_boxes(box[1], shapes[1:]))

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


class BatchStatistics(InstanceStatistics, stored_as="BatchStatistics"):
    """One row of coefficients for the whole batch."""

    across_batch = True


@dataclass(frozen=True)
class TrainingBatchNorm(Op, stored_as="TrainingBatchNorm"):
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

    def input_box(self, box: Box, *shapes: Shape) -> tuple[Box, ...]:
        return (boxes.replaced(boxes.whole(shapes[0]), 1, box[1]), *parameter_boxes(box[1], shapes[1:]))

    @staticmethod
    def table(emit: Emit, *inputs: Part) -> Part:
        return emit(BatchStatistics(), *inputs[:3], inputs[-1])

    def parts(self, emit: Emit, *inputs: Part) -> Part:
        return emit(Normalize(), inputs[0], self.table(emit, *inputs))

    def has_zero_gradient(self, source: int, count: int) -> bool:
        return source >= 3

    def backward(self, emit: Emit, source: int, incoming: Part, result: Part, *inputs: Part) -> Part:
        return norm_gradient(emit, source, incoming, inputs[0], self.table(emit, *inputs), across_batch=True)


@dataclass(frozen=True)
class BatchMoment(Op, stored_as="BatchMoment"):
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


class BatchNormFilter(NormalizationFilter, stored_as="BatchNormFilter"):
    """A batch norm, with what training does to its statistics.

    Attributes:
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
        if not 0 <= checks.number("momentum", value) <= 1:
            raise ArgumentError(f"momentum must be from 0 to 1, and got {value}")
        self._momentum = float(value)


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
    values = {"gamma": gamma, "beta": beta, "mean": mean, "variance": variance}
    sources = norm_sources(x, values, epsilon, data_source)
    made = BatchNormFilter(BatchNorm(), sources, name, trainable)
    made.data_source = data_source
    made.momentum = momentum
    made.frozen = bool(frozen)
    return made.result
